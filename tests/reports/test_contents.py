"""Reports of folders that are written by hand, so that the right numbers are known."""

import csv
import html
import io
import json
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest
from markdown_it import MarkdownIt
from matplotlib.figure import Figure
from PIL import Image

from ginrail.base.paths import as_path
from ginrail.reports.figures.curves import Curves
from ginrail.reports.figures.drawing import drawn
from ginrail.reports.report import Report, View
from ginrail.reports.tables import all_differences
from ginrail.runs.folder import STAMP
from ginrail.sweeps.results import Result, Summary, write_results
from support.commands import command

NAME = "=_$a^b$ <b>|*[0.01]* 50% & --x\\"


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train(step, **values):
    return {"step": step, "split": "train", "loss": 1.0} | values


def losses(*values, **others):
    return [{"step": 10 * n, "split": "eval", "loss": x, **others} for n, x in enumerate(values, 1)]


def run(name, rows=None, seed=0, starts=(0,), data="d", **bindings):
    """A binding's dot is written as two underscores."""
    folder = Path(name)
    folder.mkdir(parents=True)
    bindings = {"Trainer__model": "@MLP()", "Trainer__seed": seed, "Trainer__steps": 10} | bindings
    lines = [f"{key.replace('__', '.')} = {value}\n" for key, value in bindings.items()]
    (folder / "config.gin").write_text("".join(lines))
    devices = {"kind": "cpu", "count": 1, "hosts": 1}
    starts = [{"step": step, "time": "noon", "devices": devices} for step in starts]
    description = {"format_version": 1, "starts": starts, "data_fingerprint": data}
    (folder / "run.json").write_text(json.dumps(description))
    (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows or losses(1)))
    return name


def sweep(values, direction="minimize", failed=()):
    """`values` has each setting's last loss for each seed."""
    results = []
    for group, (width, own) in enumerate(values.items()):
        for seed, value in enumerate(own):
            trial, setting = len(results), {"MLP.width": str(width), "MLP.inner": str(4 * width)}
            state = "failed" if trial in failed else "complete"
            results.append(Result(trial, state, value, group, seed, setting, 20, ""))
            run(f"s/{results[-1].folder}", losses(9, value), seed, **setting)
    write_results(as_path("s"), Summary(results, "loss", direction))
    return "s"


def settings(*arguments):
    return json.loads(command("report", *arguments, "--output=r.csv", "--json").stdout)["settings"]


def written(file, *arguments):
    command("report", *arguments, f"--output={file}")
    return Path(file).read_text()


def cells(page):
    rows = re.findall(r"<tr>(.*?)</tr>", page.partition("</table>")[0], re.S)
    return [list(map(html.unescape, re.findall(r"<t[hd].*?>(.*?)</t[hd]>", x))) for x in rows]


def panels(paths, **view):
    figure = Figure()
    Curves(Report(paths, View(**view))).draw(figure)
    return figure.axes, [text.get_text() for text in figure.legends[0].get_texts()]


def test_the_ranking_leads_the_page_and_a_setting_with_a_failed_seed_has_no_rank():
    page = written("r.html", sweep({1: [3, 5], 2: [1, 2], 3: [0.5, 1.5]}, failed=[5]))
    assert page.index("Ranking of s by lowest loss") < page.index("<svg")
    assert cells(page) == [
        ["rank", "width", "loss", "note", "trials"],
        ["1", "2", "<strong>1.500 ± 0.707</strong>", "", "2, 3"],
        ["2", "1", "4.000 ± 1.414", "", "0, 1"],
        ["", "3", "1.000 ± 0.707", "1 failed", "4, 5"],
    ]


def test_json_has_the_numbers_and_follows_the_sweep_s_direction():
    arguments = sweep({1: [1, 2], 2: [3, 5], 3: [0, 1]}, "maximize"), "s/trials/000", "--json"
    result = json.loads(command("report", *arguments, "--output=r.md").stdout)
    assert (result["runs"], result["output"]) == (6, "r.md")
    best = result["settings"][0]
    assert (best["label"], best["rank"], best["bindings"]) == ("width=2", 1, {"MLP.width": "2"})
    score = {"mean": 4, "spread": pytest.approx(2**0.5), "values": [3, 5], "subset": None}
    assert best["metrics"] == {"loss": score}
    assert "**4.0000 ± 1.4142**" in Path("r.md").read_text()


def test_seeds_are_one_curve_with_a_band_that_goes_on_after_one_ends():
    values = [[5, 4, 3], [7, 5, 1], [9, 3]]
    paths = [run(f"r{seed}", losses(*own), seed) for seed, own in enumerate(values)]
    (only,) = settings(*paths)
    curve = only["curves"]["loss"]
    assert (only["label"], curve["mean"], curve["seeds"]) == ("r*", [7, 4, 2], [3, 3, 2])
    np.testing.assert_allclose(curve["spread"], [2, 1, 2**0.5])
    (axes,), legend = panels(paths)
    lines = [(line.get_linestyle(), list(line.get_ydata())) for line in axes.lines]
    assert lines == [("-", [7, 4]), (":", [4, 2])] and legend == ["r*", "after a seed ended"]
    assert {(10, 5), (10, 9), (20, 3), (20, 5)} <= set(
        map(tuple, axes.collections[0].get_paths()[0].vertices)
    )


def test_runs_that_began_under_other_defaults_are_not_seeds_of_one_setting():
    defaults = {"a": 0.9, "b": 0.9, "c": 0.5}
    for seed, (name, value) in enumerate(defaults.items()):
        run(name, seed=seed, **{"by_default/Adam.b1": value, STAMP: 3})
    assert [len(x["runs"]) for x in settings(*defaults)] == [2, 1]
    assert all_differences(Report(list(defaults), View())).lines == [
        ["", "Adam.b1"],
        ["a, b", "0.9"],
        ["c", "0.5"],
    ]


def test_a_seed_that_diverged_leaves_its_setting_without_a_score():
    (only,) = settings(run("a", losses(2, 1)), run("b", losses(2, None), seed=1))
    assert only["metrics"] == {}


@pytest.mark.parametrize(
    ("bindings", "labels"),
    [
        # Two changes at once are both shown, and a repeated seed is no new seed.
        ([{"A__x": 1, "A__y": 5}, {"A__x": 2, "A__y": 7}], ["x=1, y=5", "x=2, y=7"]),
        ([{}, {}], ["0", "1"]),
        ([{"A__path": repr(x * 90)} for x in "ab"], ["0", "1"]),
        ([{"A__x": 1}, {}], ["x=1", "x=default"]),
        ([{"A__x": 1, "B__x": 5}, {"A__x": 2, "B__x": 3}], ["A.x=1, B.x=5", "A.x=2, B.x=3"]),
        ([{"A__x": 0.123456}, {"A__x": 0.123457}], ["x=0.123456", "x=0.123457"]),
        ([{"seed": "%S", "S": s} for s in (1, 2)], ["0, 1"]),
        # What follows: from a macro, as a copy, in proportion, in a grid, and from a choice.
        ([{"N": n, "A__x": "%N", "A__y": "[%N]"} for n in (1, 2)], ["N=1", "N=2"]),
        ([{"A__cycle": n, "Trainer__steps": n} for n in (1, 2)], ["steps=1", "steps=2"]),
        ([{"A__x": n, "A__y": 4 * n} for n in (1, 2, 3)], ["x=1", "x=2", "x=3"]),
        (
            [{"A__x": x, "A__y": 7 - x, "A__z": z} for x in (1, 2) for z in (3, 4)],
            ["x=1, z=3", "x=1, z=4", "x=2, z=3", "x=2, z=4"],
        ),
        (
            [{"Trainer__optimizer": "@Adam", "Adam__b2": 0.9}, {"Trainer__optimizer": "@SM3"}],
            ["optimizer=Adam", "optimizer=SM3"],
        ),
    ],
)
def test_a_label_has_the_bindings_that_differ_and_do_not_follow(bindings, labels):
    paths = [run(str(n), **own) for n, own in enumerate(bindings)]
    assert [x["label"] for x in settings(*paths)] == labels


@pytest.mark.parametrize(
    ("axis", "is_released", "expected"),
    [
        ("time", False, [5, 6, 8]),
        ("flops", False, [50, 60, 80]),
        ("tokens", False, [1000, 1300, 1900]),
        ("tokens", True, [1000, 1300, 1900]),
    ],
)
def test_evaluations_take_their_x_from_the_training_rows(axis, is_released, expected):
    rows = [
        train(10, steps_per_second=2, tokens_per_second=200),
        train(20, steps_per_second=5, tokens_per_second=300),
    ]
    for row, seen in zip([] if is_released else rows, [1000, 1600], strict=False):
        row |= {"tokens_seen": seen, "model_flops_per_second": 10, "tokens_per_second": 1}
    rows += [{"step": step, "split": "eval", "loss": 1} for step in (10, 15, 25)]
    curve = settings(run("a", rows), f"--x={axis}")[0]["curves"]["loss"]
    np.testing.assert_allclose(curve["x"], expected)


def test_smoothing_is_a_weighted_mean_of_the_past_and_spares_evaluations():
    values = [4.0, 1.0, 3.0, 2.0]
    rows = [train(n, loss=x) for n, x in enumerate(values, 1)] + losses(*values)
    curves = settings(run("a", rows), "--smoothing=0.6")[0]["curves"]
    means = [np.average(values[:n], weights=0.6 ** np.arange(n)[::-1]) for n in range(1, 5)]
    np.testing.assert_allclose(curves["train/loss"]["mean"], means)
    assert curves["loss"]["mean"] == values


def test_layers_stay_off_the_page_until_they_are_chosen():
    norms = {f"weight_norm/blocks/{n}": 1 for n in range(100)}
    run("a", [train(10, **norms), *losses(1, **{"wiki/loss": 2, "wiki/subset": 8})])
    assert list(settings("a")[0]["curves"]) == ["train/loss", "loss", "wiki/loss"]
    axes, _ = panels(["a"], metrics=["weight_norm/*/[12]", "wiki/*"], log_x=True, log_y=True)
    assert [x.get_ylabel() for x in axes] == [
        "weight_norm/blocks/1",
        "weight_norm/blocks/2",
        "wiki/loss\n(subset of 8 examples)",
    ]
    assert (axes[0].get_xscale(), axes[0].get_yscale()) == ("log", "log")
    assert "holds 60" in command("report", "a", "--metrics=weight_norm/*", status=2).stderr


def test_only_a_figure_from_a_subset_says_so():
    run("a", losses(1, subset=8, **{"wiki/loss": 2, "moe/load": 3}))
    text = written("r.md", "a")
    assert "| 1.000† | 2.000 | 3.000† |" in text and "8 examples: loss, moe/load." in text
    (row,) = csv.DictReader(io.StringIO(written("r.csv", "a")))
    assert row["loss subset"] == "8" and "wiki/loss subset" not in row


def test_a_branch_is_drawn_from_where_it_leaves_its_parent_and_was_not_resumed():
    origin = repr(str(Path("a/checkpoints/20").absolute()))
    run("a", losses(4, 3, 2))
    run("cooled", losses(4, 3, 1), starts=[20], Trainer__branch_from=origin)
    (axes,), legend = panels(["a", "cooled"])
    assert [list(line.get_xdata()) for line in axes.lines] == [[10, 20, 30], [20, 30]]
    assert legend == ["a", "cooled"]
    assert list(panels(["cooled"])[0][0].lines[0].get_xdata()) == [10, 20, 30]


def test_of_many_settings_the_best_are_named_and_divergence_does_not_flatten_them():
    paths = [run(f"r{n}", losses(1, accuracy=n / 20), A__x=n) for n in range(20)]
    (axes,), legend = panels(paths, metrics=["accuracy"])
    assert legend == [*(f"x={n}" for n in range(14, 20)), "14 other settings"]
    assert len(axes.lines) == 20
    (axes,), _ = panels([run("calm", losses(3, 2)), run("wild", losses(3, 1e6))])
    assert 3 < axes.get_ylim()[1] < 4


@pytest.mark.parametrize(
    ("count", "name", "is_for_paper"),
    [
        (12, "SEQ_LEN_WINDOW_OF_MY_WIDE_MODEL", True),
        pytest.param(12, "W" * 65, False, marks=pytest.mark.slow),
        pytest.param(12, "W" * 240, True, marks=pytest.mark.slow),
        pytest.param(40, "M" * 30, True, marks=pytest.mark.slow),
    ],
)
def test_a_legend_stays_within_its_figure(count, name, is_for_paper):
    paths = [run(f"{n}{name}", data=str(n)) for n in range(count)]
    figure = Curves(Report(paths, View()), is_for_paper)
    pixels = np.array(Image.open(io.BytesIO(drawn([figure], "png"))).convert("L"))
    assert figure.width == (3.25 if is_for_paper else 12)
    assert min(pixels[0].min(), pixels[-1].min(), pixels[:, [0, -1]].min()) == 255


def test_names_stay_text_in_every_format():
    paths = run(NAME, losses(1, **{NAME: 1})), run("b")
    markdown = MarkdownIt("commonmark").enable("table").render(written("r.md", *paths))
    header, first, _ = cells(markdown.replace("\n", "").replace("<thead>", ""))
    assert header[-1] == first[0] == NAME and "<b>" not in markdown
    header, first, _ = csv.reader(io.StringIO(written("r.csv", *paths)))
    assert f"'{NAME}" in header and first[1] == f"'{NAME}"
    escaped = (
        r"=\_\$a\textasciicircum{}b\$ \textless{}b\textgreater{}\textbar{}{*}{[}0.01]{*} "
        r"50\% \& -{}-x\textbackslash{}"
    )
    assert f"\n{escaped} & " in written("r.tex", *paths)
    svg = ElementTree.fromstring(written("r.svg", *paths, "--metrics=loss", "--log_x"))
    texts = [x.text for x in svg.iter("{http://www.w3.org/2000/svg}text")]
    assert NAME in texts and "10" in texts


@pytest.mark.parametrize("ending", ["html", "png", "pdf", "svg", "csv", "md", "tex"])
def test_only_a_report_s_own_file_is_replaced(ending):
    file, arguments = Path(f"r.{ending}"), ["report", run("a"), f"--output=r.{ending}"]
    command(*arguments)
    first = file.read_bytes()
    command(*arguments, run("b"))
    assert file.read_bytes() != first
    if ending in ("png", "pdf"):
        Figure().savefig(file, metadata={"Title": "ginrail report"})
    else:
        file.write_bytes(b"My thesis\n" + first)
    theirs = file.read_bytes()
    assert "didn't write it" in command(*arguments, status=2).stderr
    assert file.read_bytes() == theirs


def test_someone_s_picture_of_a_report_s_size_is_left_alone():
    Figure((12, 1)).savefig("r.png", dpi=90)
    assert "didn't write it" in command("report", run("a"), "--output=r.png", status=2).stderr


def bold(*arguments):
    return re.findall(r"\*\*(.*?)\*\*", written("r.md", *arguments))


def test_an_unfinished_run_is_marked_and_not_ranked():
    killed = run("killed", losses(*[1] * 13), Trainer__steps="%STEPS", STEPS=100_000)
    assert bold(killed, run("a", losses(2), A__x=1), run("b", losses(3), A__x=2)) == ["2.000"]
    assert "unfinished: step 130 of 100,000" in Path("r.md").read_text()


TEXT = {"Trainer__data": "@Text()", "Trainer__metrics": "{'bpb': @bits_per_byte}"}


@pytest.mark.parametrize(
    ("other", "expected", "note"),
    [
        ({"data": "e"}, [], "different held-out data: loss, bpb"),
        ({"data": "e", "Text__path": "'b.txt'"}, [], "different held-out data"),
        ({"Text__path": "'moved.txt'"}, ["1.000", "3.000"], ""),
        ({"data": "e", "Text__seq_len": 8}, ["1.000", "3.000"], ""),
        ({"data": "e", "Text__tokenizer": "@Characters()"}, ["3.000"], "tokenizers: loss."),
        ({"Trainer__loss": "@smoothed_cross_entropy"}, ["3.000"], "functions: loss."),
        ({"rows": losses(2, bpb=3, subset=8)}, [], "different subsets"),
    ],
)
def test_only_comparable_figures_have_a_best(other, expected, note):
    paths = (
        run("a", losses(1, bpb=4), **TEXT),
        run("b", **{"rows": losses(2, bpb=3)} | TEXT | other),
    )
    assert bold(*paths) == expected and note in Path("r.md").read_text()


def test_an_unchecked_sweep_over_tokenizers_has_no_ranks():
    results = []
    for n, kind in enumerate(["@Bytes()", "@Characters()"]):
        results.append(Result(n, "complete", n + 1, n, None, {"Text.tokenizer": kind}, 10, ""))
        run(f"s/{results[-1].folder}", losses(n + 1), data=kind, Text__tokenizer=kind, **TEXT)
    write_results(as_path("s"), Summary(results, "loss", "minimize"))
    assert [x["rank"] for x in settings("s")] == [None, None] and not bold("s")


def test_a_best_needs_a_direction_and_test_figures_have_one_only_if_asked():
    tests = {n: [{"step": 10, "split": "test", "test/loss": n + 6}] for n in (1, 2)}
    paths = [run(f"r{n}", losses(n, f1=n, mine=n + 4) + tests[n]) for n in tests]
    assert bold(*paths) == ["1.000", "2.000"]
    assert "no known direction: mine" in Path("r.md").read_text()
    assert bold(*paths, "--metrics=test/loss") == ["7.000"]
    stating = run(
        "c", losses(3, mine=9), Trainer__best_metric="'mine'", Trainer__higher_is_better=True
    )
    assert bold(*paths, stating, "--metrics=mine") == ["9.000"]


@pytest.mark.parametrize(
    ("file", "content", "status"),
    [
        ("trials/000/checkpoints/10/record/metadata", '{"step": 10, "sha256": ""}', 0),
        ("trials/000/checkpoints/10/record/metadata", "[1]", 0),
        ("trials/000/checkpoints/10/record/metadata", "\0\0", 0),
        ("trials/000/metrics.jsonl", '["step", "split"]\n{"step": "x", "split": []}', 0),
        ("trials/000/metrics.jsonl", '{"step": 10, "split": "eval", "loss": "x", "subset": []}', 0),
        ("trials/000/run.json", '{"format_version": 1, "starts": [{"step": 1}]}', 2),
        ("sweep.json", '{"format_version": 1, "trials": [], "metric": "loss"}', 2),
    ],
)
def test_damage_gives_no_traceback(file, content, status):
    path = Path(sweep({1: [1], 2: [2]}), file)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content)
    said = command("report", "s", "--output=r.md", "--json", status=status).stderr
    assert ("is damaged" in said) == bool(status)


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--metrics=los", "Did you mean 'loss'"),
        ("--x=epochs", "Choose from steps, tokens"),
        ("--x=flops", "a didn't log its flops. Use --x=examples"),
        ("--smoothing=1", "from 0 to below 1"),
        ("--output=a/run.json/r.md", "Can't write"),
    ],
)
def test_a_bad_flag_names_its_fix(flag, message):
    run("a", [train(1, steps_per_second=1, examples_per_second=1)])
    assert message in command("report", "a", flag, status=2).stderr
