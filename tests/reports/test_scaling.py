"""Scaling laws, on made-up runs whose losses follow a known law."""

import csv
import io
import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize

from ginrail.reports import laws
from ginrail.reports.ownership import is_ours
from ginrail.runs.record import Record
from support.commands import command

TRUE = {"E": 1.69, "A": 406.4, "B": 410.7, "alpha": 0.34, "beta": 0.28}
EXPONENT = 0.28 / (0.34 + 0.28)
BUDGETS = 1e19, 1e20, 1e21


def true_loss(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def made_up(parameters, tokens, noise=0.0, seed=0, loss=true_loss):
    parameters, tokens = (x.ravel() for x in np.broadcast_arrays(parameters, tokens))
    factors = np.exp(noise * np.random.default_rng(seed).normal(size=len(tokens)))
    return laws.Points(
        parameters, tokens, 6 * parameters * tokens, loss(parameters, tokens) * factors
    )


def study(budgets=BUDGETS, sizes=5, middle=6.5e8, **options):
    """The sizes span a factor of 25, and follow the best one only roughly."""
    flops = np.array(budgets)[:, None]
    parameters = np.geomspace(1 / 5, 5, sizes) * middle * (flops / 1e20) ** 0.5
    return made_up(parameters, flops / 6 / parameters, **options)


def test_the_law_is_recovered_past_a_run_that_went_wrong_and_is_scipy_s_fit():
    points = study(sizes=7, noise=1e-3)
    points.loss[10] *= 1.3
    found = [x.value for x in laws.law_of(points).coefficients.values()]
    np.testing.assert_allclose(found[3:], [0.34, 0.28], atol=0.015)

    def residuals(x):
        e, a, b, alpha, beta = *np.exp(x[:3]), *x[3:]
        return np.log((e + a / points.parameters**alpha + b / points.tokens**beta) / points.loss)

    start = [0.5, 6, 6, 0.34, 0.28]
    fit = optimize.least_squares(residuals, start, loss="huber", f_scale=1e-3, xtol=1e-14).x
    np.testing.assert_allclose([*np.log(found[:3]), *found[3:]], fit, rtol=1e-3)


def test_the_best_size_goes_by_what_a_token_really_costs():
    points = study()
    law = laws.law_of(points._replace(flops=points.parameters**1.2 * points.tokens))
    most = (points.parameters**1.2 * points.tokens).max()
    sizes = np.geomspace(1e6, 1e12, 50_000)
    small, large = (sizes[true_loss(sizes, x / sizes**1.2).argmin()] for x in (most / 100, most))
    assert law.best_size.value == pytest.approx(large, rel=1e-3)
    assert law.exponent.value == pytest.approx(np.log(large / small) / np.log(100), abs=1e-3)


@pytest.mark.slow
def test_the_intervals_cover_the_truth_and_are_no_wider_than_they_need_be():
    truth, found = TRUE | {"by law": EXPONENT, "by curves": EXPONENT}, []
    for seed in range(60):
        points = study(noise=2e-3, seed=seed)
        law, slope = laws.law_of(points), laws.line_through(laws.isoflops(points))
        found.append(law.coefficients | {"by law": law.exponent, "by curves": slope})
    covered = Counter(k for own in found for k, x in own.items() if x.low < truth[k] < x.high)
    # True 95% intervals would fall below this 3 times in 1,000.
    assert min(covered[name] for name in truth) >= 52, covered
    for name in ("alpha", "beta", "by law", "by curves"):
        values, lows, highs = np.array([own[name] for own in found]).T
        assert np.median(highs - lows) < 2.5 * 2 * 1.96 * values.std(), name


SIZES, TOKENS = np.geomspace(1e7, 1e9, 10), np.geomspace(1e9, 1e11, 4)[:, None]


@pytest.mark.parametrize(
    ("points", "why"),
    [
        (made_up(SIZES[::9], TOKENS), "needs 3 sizes, and the runs have 2"),
        (made_up(SIZES, 1e10), "needs 3 numbers of tokens, and the runs have 1"),
        (study([1e20], 12), "at one budget"),
        (made_up(SIZES, 20 * SIZES), "tokens follow from the size"),
        (made_up(SIZES, 20 * SIZES * np.tile([1, 1.2], 5)), "tokens follow from the size"),
        (study(BUDGETS[:2], 4), "needs 9 pairs"),
        (made_up(SIZES[::3], TOKENS, 3e-3, loss=lambda _, d: true_loss(1e9, d)), "with the size"),
        (study(noise=0.1), "doesn't clearly fall|could be anything"),
    ],
)
def test_no_law_is_fitted_to_data_that_cannot_support_one(points, why):
    with pytest.raises(laws.Unsupported, match=why):
        laws.law_of(points)


@pytest.mark.parametrize(
    ("points", "flaws"),
    [
        (study(middle=5e7), ["Add larger models"] * 3),
        (study(middle=1e10), ["Add smaller models"] * 3),
        (study(sizes=3), []),
        (study([1e20]), [""]),
        (study([1e20])._replace(loss=np.array([2, 1.9, 2.1, 1.95, 2])), ["widen the sizes"]),
    ],
)
def test_an_exponent_needs_two_clear_minima(points, flaws):
    curves = laws.isoflops(points)
    assert [x.flaw.rpartition(". ")[2].rpartition("or ")[2] for x in curves] == flaws
    with pytest.raises(laws.Unsupported, match="needs two budgets"):
        laws.line_through(curves)


@pytest.fixture
def run(tmp_path, monkeypatch):
    def write(size, tokens, loss, seed=0, steps=100, data="d", lines=""):
        folder = Path(f"r{len(list(Path().glob('r*')))}")
        (folder / f"checkpoints/{steps}/record").mkdir(parents=True)
        (folder / "config.gin").write_text(
            f"Trainer.model = @MLP()\nMLP.size = {size}\nTrainer.tokens = {tokens}\n"
            f"Trainer.seed = {seed}\nTrainer.data = @Text()\n"
            f"Trainer.metrics = {{'bpb_loss': @bits_per_byte}}\n{lines}"
        )
        description = {"format_version": 1, "data_fingerprint": data, "steps": 100}
        (folder / "run.json").write_text(json.dumps(description | {"exit_status": 0}))
        names = "params/w", "params/_companions/teacher/w", "optimizer/mu/w"
        record = Record(steps, arrays={name: {"shape": [int(size), 1]} for name in names})
        (folder / f"checkpoints/{steps}/record/metadata").write_text(json.dumps(record.sealed()))
        speed = {"steps_per_second": 3, "model_flops_per_second": 3 * 6 * size * tokens / 100}
        rows = [
            {"step": steps, "split": "train", "tokens_seen": tokens * steps / 100, **speed},
            {"step": steps, "split": "eval", "loss": loss, "bpb_loss": loss, "accuracy": 0.5},
        ]
        (folder / "metrics.jsonl").write_text("".join(f"{json.dumps(x)}\n" for x in rows))
        return folder

    monkeypatch.chdir(tmp_path)
    return write


def test_a_report_averages_seeds_takes_the_best_rate_and_leaves_out_the_unfinished(run):
    points = [(size, tokens, loss) for size, tokens, _, loss in np.array(study()).T.tolist()]
    (size, tokens, loss), *others = points
    folders = [run(*point) for point in others]
    folders += [run(size, tokens, loss + shift, seed) for seed, shift in enumerate([-0.5, 0.5])]
    folders += [run(size, tokens, 9, lines="Adam.learning_rate = 1"), run(1e5, 1e5, 0.1, steps=50)]
    said = command("report", *folders, "--scaling", "--json", "--output=fit.md").stdout
    found = json.loads(said)["scaling"]
    assert {name: found["law"][name]["value"] for name in TRUE} == pytest.approx(TRUE, rel=1e-3)
    assert found["exponent"]["low"] < EXPONENT < found["exponent"]["high"]
    assert [x["flops"] for x in found["isoflops"]] == pytest.approx(BUDGETS)
    assert found["notes"] == [
        "Left out 1 setting(s) that didn't finish.",
        "Left out 1 setting(s) that a better one of that size and length beat.",
    ]
    assert "| alpha | 0.34 | 0.34 to 0.34 |" in Path("fit.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize(("count", "other"), [(1, "png"), (15, "pdf")])
def test_figures_are_drawn_with_or_without_a_fit(run, count, other):
    folders = [run(n, d, x) for n, d, _, x in np.array(study()).T.tolist()[:count]]
    for ending in ("html", other):
        said = command("report", *folders, "--scaling", f"--output=fit.{ending}").stdout
    page = Path("fit.html").read_text()
    assert is_ours(Path(f"fit.{other}").read_bytes())
    if count == 1:
        assert "supports no law of size and tokens: it needs 3 sizes" in said
        assert "it needs 3 sizes" in page and "No law is supported" in page
    else:
        assert "exponent, by the law" in said and "exponent, by the law" in page
        assert "Exponent 0.4" in page and "supports no" not in said


@pytest.mark.parametrize(
    ("other", "flag", "message"),
    [
        ({"data": "e", "lines": "Text.path = 'b'"}, "loss", "with different held-out data"),
        ({"data": "e", "lines": "Text.tokenizer = @Characters()"}, "bpb_loss", "tokenizers"),
        ({}, "accuracy", "fits a held-out loss, not accuracy"),
    ],
)
def test_runs_that_measure_different_things_are_refused(run, other, flag, message):
    folders = run(100, 1e4, 3), run(200, 1e4, 2, **other)
    assert message in command("report", *folders, "--scaling", f"--metrics={flag}", status=2).stderr


def test_tables_have_parameters_tokens_and_flops(run):
    folders = run(1000, 1e4, 3), run(2000, 1e4, 2)
    command("report", *folders, "--output=t.md", "--metrics=loss")
    text = Path("t.md").read_text()
    assert "| 2,000 | 1.20e+08 | **2.000** |" in text and "With 10,000 tokens." in text
    command("report", *folders, "--output=t.csv")
    row = next(csv.DictReader(io.StringIO(Path("t.csv").read_text())))
    assert [row[x] for x in ("parameters", "tokens", "flops")] == ["1000", "10000", "60000000"]
    said = command("report", run(10, 10, 1, steps=50), "--scaling", status=2).stderr
    assert "no run to fit. Left out 1 setting(s) that didn't finish." in said
