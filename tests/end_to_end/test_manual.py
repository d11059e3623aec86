"""The manual's code and configs."""

import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

from ginrail.config import load_config
from ginrail.training import Trainer
from ginrail.training.plan import example_batch
from ginrail.training.program import Program

DOCS = Path(__file__).parents[2] / "docs"


def blocks(page, language):
    found = re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / page).read_text(), re.M | re.S)
    return [text for kind, text in found if kind == language]


@pytest.mark.slow
@pytest.mark.parametrize("page", ["configs.md", "data.md", "models.md"])
def test_a_page_s_python_runs(tmp_path, page):
    subprocess.run(
        [sys.executable, "-c", "\n".join(blocks(page, "python"))], cwd=tmp_path, check=True
    )
    assert list(tmp_path.glob("runs/*/checkpoints/20"))


@pytest.mark.parametrize("page", ["configs.md", "schedules.md"])
def test_a_page_s_config_builds_its_model(tmp_path, page):

    (text,) = blocks(page, "")
    (tmp_path / "page.gin").write_text(text)
    load_config(tmp_path / "page.gin")
    trainer = Trainer()
    assert (
        Program(trainer, jax.devices()).shapes(example_batch(trainer)).count_parameters() > 10_000
    )


def test_every_binding_of_the_trainer_is_in_the_manual():
    manual = (DOCS / "configs.md").read_text()
    assert [name for name in Trainer.__dataclass_fields__ if f"`{name}`" not in manual] == [
        "output_dir"
    ]
