"""Saves, resumes and exports hold a few arrays at a time."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import safetensors.numpy

from drills.processes import losses, saved_arrays, saved_bytes, train_on_hosts, trainer
from ginrail import RunFailure, UsageError
from ginrail.base.paths import write_whole
from ginrail.data import Duplication
from ginrail.huggingface import exporting
from ginrail.inference import load
from ginrail.layers import lora
from ginrail.runs import lazy, stored
from ginrail.runs.checkpoints import batched
from ginrail.runs.exports import tensor_files, weights
from ginrail.training import Trainer
from ginrail.training.startup import pretrained
from support.checks import assert_close, slow
from support.commands import MICRO, command
from support.pretrained import write_llama
from support.toys import Stack, toy_trainer


@pytest.fixture
def tiny_batches(monkeypatch):
    monkeypatch.setattr(lazy, "LEAST_BATCH_BYTES", 16)


def live_bytes():
    buffers = {
        shard.data.unsafe_buffer_pointer(): shard.data.nbytes
        for x in jax.live_arrays()
        if x.dtype == np.float32
        for shard in x.addressable_shards
    }
    return sum(buffers.values())


def watched(monkeypatch, owner, name):
    """The bytes on the devices at each call."""
    function, seen = getattr(owner, name), []

    def watching(*arguments, **options):
        seen.append(live_bytes())
        return function(*arguments, **options)

    monkeypatch.setattr(owner, name, watching)
    return seen


def stack_trainer(folder, steps):
    options = {"batch_size": 4, "eval_examples": 4, "log_every": 1, "checkpoint_every": 2}
    return Trainer(Stack(64), Duplication(8, 16), folder, steps=steps, sharded=True, **options)


# Where it has room, as an accelerator's host does, training goes on while batches are written.
@pytest.mark.slow
@pytest.mark.parametrize("has_room", [False, True])
def test_a_save_and_a_resume_copy_one_stack_at_most(tmp_path, devices, monkeypatch, has_room):
    devices(2)
    stack_trainer(tmp_path / "whole", 6).train()
    monkeypatch.setattr(lazy, "LEAST_BATCH_BYTES", 16)
    monkeypatch.setattr(batched, "_host_has_room", lambda: has_room)
    layer = 64 * 64 * 4
    with stack_trainer(tmp_path / "parts", 6).open() as run:
        run.advance(1)
        state, saving = (
            live_bytes(),
            watched(monkeypatch, ocp.type_handlers.ArrayHandler, "serialize"),
        )
        run.advance(3)
    assert len(saving) >= 2 * 6 and (has_room or max(saving) < state + 2 * layer)
    before, reading = live_bytes(), watched(monkeypatch, ocp.PyTreeCheckpointHandler, "restore")
    with stack_trainer(tmp_path / "parts", 6).open() as run:
        assert len(reading) >= 6 and max(reading) - before <= 2 * lazy.bytes_per_device(
            run.loop.state
        )
        run.advance()
    assert losses(tmp_path / "parts") == losses(tmp_path / "whole")
    for step in (4, 6):
        assert saved_bytes(tmp_path / "parts", step) == saved_bytes(tmp_path / "whole", step)


GREEDY = """
import gin, jax
from ginrail.runs import lazy
from ginrail.training import Callback

lazy.LEAST_BATCH_BYTES = 16

@gin.configurable
class Greedy(Callback):
    def after_step(self, run):
        if run.step == 2 and jax.process_index() == 1:
            raise MemoryError
"""


@pytest.mark.slow
@pytest.mark.release
def test_hosts_save_together_when_one_runs_out_of_memory_and_resume(tmp_path):
    (tmp_path / "greedy.py").write_text(GREEDY)
    (tmp_path / "greedy.gin").write_text("import greedy\nTrainer.callbacks = [@Greedy()]")
    flags = *MICRO, f"--config={tmp_path / 'greedy.gin'}", *trainer(sharded=True, steps=4)
    for status, said in [(1, "Step 2 is saved"), (0, "Resuming from step 2")]:
        hosts = [x.ends(status) for x in train_on_hosts(tmp_path / "run", *flags, envs=[{}, {}])]
        assert said in hosts[0].stderr
    command("train", *MICRO, *trainer(steps=4), f"--output_dir={tmp_path / 'alone'}", "--json")
    assert_close(*(saved_arrays(tmp_path / name, 4) for name in ("run", "alone")), 1e-4)


def swap_arrays(run, sound, damaged):
    shutil.rmtree(run / f"checkpoints/{damaged}/arrays")
    shutil.copytree(run / f"checkpoints/{sound}/arrays", run / f"checkpoints/{damaged}/arrays")


def test_damage_that_shows_in_a_later_batch_is_damage_too(toy_run, monkeypatch, capsys):
    monkeypatch.setattr(lazy, "LEAST_BATCH_BYTES", 0)  # Only the dropout rate is read at once.
    swap_arrays(toy_run, 5, 10)
    reader = toy_trainer(toy_run)
    reader.restore()
    assert reader.step == 5 and "'params/" in capsys.readouterr().err


@pytest.mark.slow
def test_an_export_streams_from_the_newest_sound_checkpoint(tmp_path, tiny_batches, monkeypatch):
    flags = "--gin.Trainer.steps=2", "--gin.Trainer.checkpoint_every=1", "--json"
    command("train", *MICRO, *flags, f"--output_dir={(run := tmp_path / 'run')}")
    swap_arrays(run, 1, 2)
    expected = {k: x for k, x in saved_arrays(run, 1).items() if not k.startswith("optimizer/")}
    monkeypatch.setattr(stored, "memory_bytes", lambda _: 1)  # It needs no room for them all.
    before, reading = live_bytes(), watched(monkeypatch, ocp.PyTreeCheckpointHandler, "restore")
    for source, name in [(run, "first"), (tmp_path / "first", "second")]:
        said = command("export", source, f"--output={tmp_path / name}", "--json").stdout
        assert json.loads(said)["step"] == 1
        found = safetensors.numpy.load_file(tmp_path / name / "weights.safetensors")
        assert_close(found, expected, 0)
    sizes = [x.nbytes for x in expected.values()]
    assert len(reading) > 4 and max(reading) - before <= 1.1 * max(sizes) < sum(sizes) / 2


@pytest.mark.parametrize("form", ["hf", slow("ginrail")])
def test_an_export_that_was_cut_short_is_finished(tmp_path, tiny_batches, monkeypatch, form):
    def full_disk(trees):
        yield from lazy.streamed(trees[:3])
        raise OSError("No space left on device")

    flags = write_llama(tmp_path / "base"), f"--format={form}"
    with monkeypatch.context() as patch:
        patch.setattr(exporting if form == "hf" else weights, "streamed", full_disk)
        command("export", *flags, f"--output={tmp_path / 'cut'}", status=RunFailure.exit_status)
    assert not {"config.json", "export.json"} & {x.name for x in (tmp_path / "cut").iterdir()}
    for name in ("cut", "whole"):
        command("export", *flags, f"--output={tmp_path / name}")
    cut, whole = (
        {x.name: x.read_bytes() for x in (tmp_path / name).glob("*.safetensors")}
        for name in ("cut", "whole")
    )
    assert cut == whole != {} and not list(tmp_path.glob("cut/.*"))


def test_weights_that_can_t_fit_are_refused_before_they_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr(stored, "memory_bytes", lambda _: 2000)
    monkeypatch.setattr(stored, "fetched", None)
    model = write_llama(tmp_path / "base")
    assert "on each of 4 device(s)" in command("sample", model, status=2).stderr
    assert "--gin.Trainer.sharded=True" in command("eval", model, MICRO[1], status=2).stderr


def test_arrays_of_any_type_and_layout_are_read_by_the_library_and_back(tmp_path):
    arrays = {
        "strided": np.arange(6, dtype=np.float32).reshape(2, 3).T,
        "scalar": np.array(7, np.int32),
        "empty": np.zeros((0, 3), np.float32),
        "half": np.ones(3, jax.numpy.bfloat16),
        "flags": np.array([True, False]),
    }
    write_whole(tmp_path / "x", tensor_files.serialised(arrays, arrays.values(), {}))
    ours = dict(zip(arrays, tensor_files.read(tmp_path / "x", arrays), strict=True))
    with safetensors.safe_open(tmp_path / "x", "numpy") as file:
        for name, x in arrays.items():
            for found in (file.get_tensor(name), ours[name]):
                assert found.dtype == x.dtype and np.array_equal(found, x)


def test_an_average_has_the_mean_weights_and_each_checkpoint_s_checks(toy_run, monkeypatch):
    monkeypatch.setattr(lazy, "LEAST_BATCH_BYTES", 0)
    reader, (a, b) = toy_trainer(toy_run), (saved_arrays(toy_run, step) for step in (5, 10))
    reader.restore([10, 5])
    expected = {k[7:]: (a[k] + b[k]) / 2 for k in a if k.startswith("params/")}
    assert_close(reader.variables.params, expected, 0)
    assert reader.step == 10
    for wrong, message in [("5,7", "has no step 7"), ("5,5", "each once"), ("5,best", "'best'")]:
        with pytest.raises(UsageError, match=message):
            reader.restore(wrong)
    checked = []
    monkeypatch.setattr(pretrained, "check_dependencies", lambda _, x, __: checked.append(x.record))
    swap_arrays(toy_run, 5, 10)
    with pytest.raises(RunFailure, match="checkpoints/10 is damaged"):
        reader.restore("5,10")
    assert [record.step for record in checked] == [5, 10]


@pytest.mark.slow
def test_an_average_of_adapters_is_that_of_the_merged_weights_and_streams(
    tmp_path, tiny_batches, monkeypatch
):
    flags = ["Trainer.steps=3", "Trainer.checkpoint_every=1", "Adam.learning_rate=0.3"]
    flags += ["Trainer.lora=@LoRA()", "LoRA.rank=1", "LoRA.also_train=embedding"]
    run, export, chosen = tmp_path / "run", tmp_path / "export", "--checkpoint=1,2,3"
    command("train", *MICRO, *(f"--gin.{x}" for x in flags), f"--output_dir={run}")
    each = [lora.merged(load(run, step).variables).params for step in (1, 2, 3)]
    expected = jax.tree.map(lambda *x: np.mean(x, 0), *each)
    before, reading = live_bytes(), watched(monkeypatch, ocp.PyTreeCheckpointHandler, "restore")
    command("export", run, chosen, f"--output={export}")
    sizes = [x.nbytes for x in expected.values()]
    assert max(reading) - before <= 1.5 * max(sizes) < sum(sizes)
    assert_close(lora.merged(load(export).variables).params, expected, 1e-6)
    ways = [run, chosen], [export], [run]
    averaged, exported_, last = (json.loads(command("eval", *x, "--json").stdout) for x in ways)
    assert averaged["loss"] == exported_["loss"] != last["loss"]
    assert (
        averaged["scored"]["averaged_steps"] == exported_["scored"]["averaged_steps"] == [1, 2, 3]
    )
    samples = [command("sample", *x, "--max_tokens=8").stdout for x in ways[:2]]
    assert samples[0] == samples[1]
