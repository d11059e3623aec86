"""The manual's commands, code and configs."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import reference
from drills.processes import rows
from ginrail.config import load_config
from ginrail.training import Trainer
from support import samples

DOCS = Path(__file__).parents[2] / "docs"
# In this order, since later pages use the first one's runs. Blocks marked `text` aren't run.
PAGES = ["first-day", "configs", "data", "models", "core", "library", "extending", "after-training"]
PAGES += ["sampling", "exports", "other-libraries", "callbacks", "objectives", "study"]


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", (DOCS / f"{page}.md").read_text(), re.M | re.S)


def run_as_written(pages, folder):
    (folder / "my.txt").write_text("\n".join(samples.sentences(1000)))
    (folder / "other.txt").write_text("\n".join(samples.sentences(300, 1)).title())
    (folder / "third.txt").write_text("\n".join(samples.sentences(300, 2)).upper())
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    environment["XLA_FLAGS"] = ""
    for language, text in [block for page in pages for block in blocks(page)]:
        if name := re.match(r"# (\S+\.\w+)\n", text):
            (folder / name[1]).write_text(text)
        elif command := {"sh": ["sh", "-exc"], "python": [sys.executable, "-c"]}.get(language):
            subprocess.run([*command, text], cwd=folder, env=environment, check=True)


@pytest.mark.slow
def test_a_long_run_is_steered_past_its_planted_spike(tmp_path):
    run_as_written(["long-run"], tmp_path)
    shown = (tmp_path / "batch.txt").read_text()
    worst = max(shown.split("\nrow ")[1:], key=lambda row: float(row.split()[2]))
    assert "from scraped" in worst and re.search(r"[#$%&*+<=>@^|~]{8}", worst)
    spike = int(shown.split()[1])
    first, mended = (
        {row["step"]: row for row in rows(tmp_path / "runs" / name) if "max/loss" in row}
        for name in ("long", "mended")
    )
    after = -(-spike // 10) * 10
    assert mended[after]["max/loss"] < first[after]["max/loss"] - 0.3
    assert max(mended) == 120 and mended[120]["learning_rate"] == 0
    average = json.loads((tmp_path / "average.json").read_text())
    assert average["scored"]["averaged_steps"] == [100, 110, 120]
    assert average["source/scraped/loss"] < 1.5


@pytest.mark.slow
def test_a_new_user_s_day_and_the_other_pages_run_as_written(tmp_path):
    run_as_written(PAGES, tmp_path)
    assert "Resumes" in (tmp_path / "report.html").read_text()
    assert "mean_logit" in (tmp_path / "runs/own/metrics.jsonl").read_text()
    assert (tmp_path / "runs/own/steps.txt").read_text().split()[-1] == "30"
    assert "largest_weight" in (tmp_path / "runs/watched/metrics.jsonl").read_text()
    parent = json.loads((tmp_path / "runs/cooldown/run.json").read_text())["starts"][0]["step"]
    cooled = rows(tmp_path / "runs/cooldown")
    assert parent == 60 and cooled[-1]["learning_rate"] == 0 and cooled[-1]["balance"] > 0
    table = (tmp_path / "results.tex").read_text()
    assert len(re.findall(r"\d \$\\pm", table)) == 3 * 2 and (
        tmp_path / "loss.pdf"
    ).read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize("page", ["configs", "schedules"])
def test_a_page_s_config_builds_its_model(tmp_path, page):
    (text,) = [text for language, text in blocks(page) if language == "gin"]
    (tmp_path / "page.gin").write_text(text)
    load_config(tmp_path / "page.gin")
    assert Trainer(output_dir=tmp_path).preflight().steps.shapes.count_parameters() > 10_000


def test_no_page_has_commands_that_nothing_runs():
    for page in {file.stem for file in DOCS.glob("*.md")} - {*PAGES, "long-run"}:
        assert not {language for language, _ in blocks(page)} & {"sh", "python", ""}, page


def test_every_link_leads_somewhere():
    for file in [*DOCS.parent.glob("*.md"), *DOCS.rglob("*.md")]:
        prose = re.sub(r"^```.*?^```", "", file.read_text(), flags=re.M | re.S)
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            page = file.parent / target if target else file
            assert page.exists(), (file.name, target)
            if anchor:
                heads = re.findall(r"^#+ (.*)", page.read_text().lower(), re.M)
                assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in heads], (
                    anchor
                )


@pytest.mark.parametrize("file", ["README.md", "docs/index.md"])
def test_the_contents_list_every_page_in_the_site_s_groups(file):
    _, *groups, _ = yaml.safe_load((DOCS.parent / "mkdocs.yml").read_text())["nav"]
    site = {title: pages for group in groups for title, pages in group.items()}
    table = re.findall(r"^\| (\w[^|]*) \| (\[.*) \|$", (DOCS.parent / file).read_text(), re.M)
    assert {title: re.findall(r"[\w-]+\.md", links) for title, links in table} == site
    assert {"index.md"}.union(*site.values()) == {page.name for page in DOCS.glob("*.md")}


def test_the_reference_is_up_to_date_for_every_public_package():
    """scripts/reference.py writes it, and refuses an argument that has no meaning."""
    assert {file.stem: file.read_text() for file in reference.FOLDER.iterdir()} == reference.pages()
    inits = [*DOCS.parent.glob("*/*/__init__.py"), *DOCS.parent.glob("trainer/*/*/__init__.py")]
    public = {file.parent.name for file in inits if "__all__" in file.read_text()}
    assert public == {package.rpartition(".")[2] for package in reference.PACKAGES.values()}


def test_every_binding_of_the_trainer_is_in_the_manual():
    manual = (DOCS / "reference/training.md").read_text()
    assert [name for name in Trainer.__dataclass_fields__ if f"`{name}`" not in manual] == []
