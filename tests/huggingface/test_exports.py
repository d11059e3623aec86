"""What an export for transformers keeps of its base, and in which type."""

import json
import shutil

import pytest

from ginrail.config.runs import config_of
from ginrail.runs import base_models
from ginrail.runs.folder import RunFolder
from support.pretrained import write_llama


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
