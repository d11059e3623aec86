"""What an export for transformers keeps of its base, and in which type."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import jax
import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from ginrail import RunFailure, UsageError
from ginrail.config.runs import config_of
from ginrail.core import transform
from ginrail.huggingface import exporting
from ginrail.huggingface.exporting_adapters import adapter_files
from ginrail.huggingface.families import model_of
from ginrail.inference import load
from ginrail.layers import Rotary, lora
from ginrail.runs import base_models
from ginrail.runs.base_models import BaseModel
from ginrail.runs.exports.folder import exporting_to
from ginrail.runs.folder import RunFolder
from support import tiny_tokenizers
from support.checks import KEY, random_like
from support.commands import command
from support.pretrained import CONFIG, tensors, write_chats, write_llama


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(file):
    return json.loads(Path(file).read_bytes())


def contents(folder):
    return {x.relative_to(folder): x.read_bytes() for x in Path(folder).rglob("*") if x.is_file()}


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ({"eos_token_id": 1}, {}),
        ({"do_sample": True, "temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 0}, {"temperature": 0, "top_k": None}),
    ],
)
def test_generation_settings_outlast_their_base(tmp_path, theirs, expected):
    name = write_llama(tmp_path / "base")
    (tmp_path / "base/generation_config.json").write_text(json.dumps(theirs))
    base = config_of(name).options(output_dir=name).resolved().base_model
    base_models.write(folder := RunFolder(tmp_path), [base])
    (tmp_path / "export.json").touch()
    shutil.rmtree(tmp_path / "base")
    assert base_models.generation_settings(base_models.read(folder)[name]) == expected


@pytest.mark.parametrize("is_tuned", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_what_was_published_with_the_base_survives(is_tuned):
    name, base = write_llama(Path("base"), pad_token_id=7, bos_token_id=5), Path("base")
    templates = {"default": tiny_tokenizers.CHATML, "rag": "R", "../../out": "X"}
    tiny_tokenizers.published(base, [{"name": k, "template": x} for k, x in templates.items()])
    (base / "chat_template.jinja").unlink()
    (base / "additional_chat_templates").mkdir()
    (base / "additional_chat_templates/brief.jinja").write_text("B")
    tiny_tokenizers.pieces(base / "tokenizer.model")
    own = {"padding_side": "left", "additional_special_tokens": ["<|eot|>"], "pad_token": "<s>"}
    config = read(base / "tokenizer_config.json") | own
    (base / "tokenizer_config.json").write_text(json.dumps(config))
    sampling = {"do_sample": True, "temperature": 0.6, "top_p": 0.9, "pad_token_id": 9}
    (base / "generation_config.json").write_text(json.dumps(sampling | {"eos_token_id": 3}))
    before = contents(base)
    if is_tuned:
        flags = f"--gin.BASE={name}", f"--data={write_chats(Path('chats.jsonl'))}", "--gin.STEPS=1"
        command("train", "--config=finetune_chat.gin", *flags, "--output_dir=run")
        shutil.rmtree(base)
        command("export", "run", f"--output={(name := 'own')}")
    command("export", name, "--format=hf", "--output=out")
    after, generation = contents("out"), read("out/generation_config.json")
    for file in ("tokenizer.json", "tokenizer.model", "additional_chat_templates/brief.jinja"):
        assert after[Path(file)] == before[Path(file)]
    assert {x.name for x in after if x.suffix == ".jinja"} == {
        *("chat_template.jinja", "rag.jinja", "brief.jinja")
    }
    assert sampling.items() <= generation.items() and 3 in generation["eos_token_id"]
    assert own.items() <= read("out/tokenizer_config.json").items()
    assert [read("out/config.json")[f"{x}_token_id"] for x in ("bos", "pad")] == [5, 7]


@pytest.mark.parametrize(
    ("flags", "dtype"), [([], ml_dtypes.bfloat16), (["--dtype=float16"], np.float16)]
)
def test_weights_have_the_base_s_type_unless_another_is_chosen(monkeypatch, flags, dtype):
    monkeypatch.setattr(exporting, "FILE_BYTES", 5000)
    given = {key: np.float32(x.astype(ml_dtypes.bfloat16)) for key, x in tensors().items()}
    name, type_name = write_llama(Path("base"), given, torch_dtype="bfloat16"), np.dtype(dtype).name
    said = command("export", name, "--format=hf", "--output=out", "--json", *flags)
    assert json.loads(said.stdout)["dtype"] == read("out/config.json")["dtype"] == type_name
    assert "llama.cpp" not in said.stderr
    index = read("out/model.safetensors.index.json")
    assert len(set(index["weight_map"].values())) == 2
    assert index["metadata"]["total_size"] == 2 * sum(x.size for x in tensors().values())
    for key, x in given.items():
        found = safetensors.numpy.load_file(f"out/{index['weight_map'][key]}")[key]
        assert found.dtype == dtype and np.array_equal(found, x.astype(dtype))


@pytest.mark.parametrize(
    ("base", "dtype"), [("bfloat16", "bfloat16"), ("float16", "float16"), ("bfloat16", "float16")]
)
def test_an_update_too_small_for_the_base_s_type_survives_on_average(base, dtype):
    update, key = 2e-4, "model.embed_tokens.weight"
    tuned = tensors() | {key: np.full_like(tensors()[key], -1 - update)}
    load(write_llama(Path("base"), tuned, torch_dtype=base)).export("out", "hf", dtype=dtype)
    found = np.float64(safetensors.numpy.load_file("out/model.safetensors")[key])
    assert set(found.flat) == {-1, -1 - ml_dtypes.finfo(dtype).eps}
    assert found.mean() + 1 == pytest.approx(-update, rel=0.3)


@pytest.mark.parametrize("change", [{"rotary": Rotary(1e6)}, {"activation": "relu"}])
def test_an_adapter_alone_is_refused_if_the_run_changed_its_base_s_architecture(change):
    base, model = BaseModel("hf:/base", "hf:/base", CONFIG), model_of("base", CONFIG)

    def adapted(tokens):
        lora.install(lora.LoRA("blocks", rank=1), ())
        return model(tokens)

    shapes = jax.eval_shape(transform(adapted).init, KEY, np.zeros((1, 1), np.int32))
    variables = replace(shapes, params=random_like(shapes.params))
    assert "adapter_config.json" in adapter_files(model, variables, base, False, "float32")
    with pytest.raises(UsageError, match=f"here DecoderLM.{min(change)} is .* the whole model"):
        adapter_files(replace(model, **change), variables, base, False, "float32")


def test_an_export_that_stopped_doesn_t_open_and_is_finished_in_any_form():
    name = write_llama(Path("base"), tensors() | {"model.norm.weight": np.full(8, 1e5, np.float32)})
    flags = "export", name, "--format=hf", "--output=out"
    assert "Add --format=hf" in command(*flags[:2], flags[3], "--dtype=float16", status=2).stderr
    assert "too large for float16" in command(*flags, "--dtype=float16", status=2).stderr
    with pytest.raises(UsageError, match=r"no config\.json"):
        load("hf:out")
    command(*flags)
    command(*flags[:3], "--output=whole")
    assert contents("out") == contents("whole")


def test_a_second_try_first_removes_the_files_of_the_first_and_no_others():
    folder, names = RunFolder("out"), ["sub/a", "config"]
    with pytest.raises(RunFailure), exporting_to(folder, names):
        for name in (*names, "sub/.a.draft"):
            Path("out", name).write_text("first")
        raise OSError
    for mine in (Path("out/sub/b"), Path("out/weights")):
        mine.write_text("mine")
        before = contents("out")
        with pytest.raises(UsageError, match="isn't empty"), exporting_to(folder, ["weights"]):
            pass
        assert contents("out") == before
        mine.unlink()
    with exporting_to(folder, ["weights"]):
        assert [x.name for x in Path("out").iterdir()] == [".unfinished_export"]
    assert not list(Path("out").iterdir())
