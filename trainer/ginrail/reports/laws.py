"""Scaling laws, by approaches 2 and 3 of Hoffmann et al. (2022), with bootstrap intervals."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

RESAMPLES = 400
# Sizes, lengths or budgets within this ratio count as one. A run overshoots its budget a little.
_ALIKE = 1.05
# For the law's five coefficients, and for a parabola's three and its noise.
_FEWEST_POINTS, _FEWEST_SIZES = 9, 4
_HUBER = 1e-3


class Unsupported(Exception):
    """Why the data can't support a fit, and what would."""


class Points(NamedTuple):
    parameters: np.ndarray
    tokens: np.ndarray
    flops: np.ndarray
    loss: np.ndarray

    def at(self, chosen: np.ndarray) -> "Points":
        return Points(*(values[chosen] for values in self))


class Estimate(NamedTuple):
    """With its 95% interval."""

    value: float
    low: float
    high: float

    @classmethod
    def of(cls, samples: np.ndarray) -> "Estimate":
        """The first is from the data itself, and the others from its resamples."""
        ends = np.quantile(samples[1:], [0.025, 0.975], method="nearest")
        return cls(float(samples[0]), *ends.tolist())


@dataclass(frozen=True)
class Law:
    """loss = E + A / parameters^alpha + B / tokens^beta."""

    coefficients: dict[str, Estimate]
    # The best size grows as the budget to this power, and is `best_size` at the largest budget.
    exponent: Estimate
    best_size: Estimate
    # The root mean square, as a share of the loss.
    error: float

    def loss(self, parameters: Any, tokens: Any) -> Any:
        e, a, b, alpha, beta = (x.value for x in self.coefficients.values())
        return e + a / parameters**alpha + b / tokens**beta


@dataclass(frozen=True)
class IsoFlop:
    """The points of one budget, and their loss as a parabola in the log of their size."""

    points: Points
    parabola: np.ndarray
    # The log of its minimum's size, and then that in each resample.
    minima: np.ndarray

    @property
    def flops(self) -> float:
        return float(np.median(self.points.flops))

    @property
    def best_size(self) -> Estimate:
        return Estimate.of(np.exp(self.minima))

    @property
    def flaw(self) -> str:
        """Why its minimum says nothing, if so."""
        sizes, best = self.points.parameters, self.best_size
        lowest = sizes[self.points.loss.argmin()]
        if lowest in (sizes.min(), sizes.max()):
            side = "smaller" if lowest == sizes.min() else "larger"
            return f"the lowest loss is at the edge. Add {side} models"
        is_inside = sizes.min() < best.low and best.high < sizes.max()
        return "" if is_inside else "the curve is too flat or noisy. Add seeds, or widen the sizes"


def levels(values: np.ndarray) -> np.ndarray:
    """For each value, the number of its cluster, from the lowest up."""
    starts: list[float] = []
    for value in np.sort(values):
        if not starts or value > _ALIKE * starts[-1]:
            starts.append(value)
    return np.searchsorted(starts, values, "right") - 1


def isoflops(points: Points) -> list[IsoFlop]:
    """Of the budgets that have enough sizes."""
    budgets, rng = levels(points.flops), np.random.default_rng(0)
    parts = [points.at(budgets == n) for n in np.unique(budgets)]
    parts = [x for x in parts if _count(x.parameters) >= _FEWEST_SIZES]
    if not parts:
        return []
    parabolas = [np.polyfit(np.log(x.parameters), x.loss, 2) for x in parts]
    fitted = [np.polyval(p, np.log(x.parameters)) for p, x in zip(parabolas, parts, strict=True)]
    # One curve has too few points to resample, so noise is drawn as large as all their residuals.
    residuals = np.concatenate([x.loss / y - 1 for x, y in zip(parts, fitted, strict=True)])
    freedom = len(residuals) - 3 * len(parts)
    spread = np.sqrt(np.sum(residuals**2) / rng.chisquare(freedom, RESAMPLES))
    curves = []
    for part, parabola, loss in zip(parts, parabolas, fitted, strict=True):
        sizes = np.log(part.parameters)
        noisy = loss[:, None] * (1 + spread * rng.normal(size=(len(loss), RESAMPLES)))
        curvature, slope, _ = np.polyfit(sizes, np.column_stack([part.loss, noisy]), 2)
        # One that bends down has its minimum far outside.
        minima = np.clip(-slope / (2 * np.maximum(curvature, 1e-12)), 0, sizes.max() + 10)
        curves.append(IsoFlop(part, parabola, minima))
    return curves


def line_through(curves: Sequence[IsoFlop]) -> Estimate:
    """The slope of the best size against the budget, in logs."""
    sound = [curve for curve in curves if not curve.flaw]
    if len(sound) < 2:
        raise Unsupported(
            f"it needs two budgets with {_FEWEST_SIZES} sizes or more and a clear minimum, and "
            f"there {'is one' if sound else 'are none'}"
        )
    budgets, minima = np.log([x.flops for x in sound]), np.array([x.minima for x in sound])
    if len(sound) > 2:  # Minima that stray from a line widen its interval.
        strays = minima[:, 0] - np.polyval(np.polyfit(budgets, minima[:, 0], 1), budgets)
        strays *= np.sqrt(len(sound) / (len(sound) - 2))
        minima[:, 1:] += np.random.default_rng(0).choice(strays, minima[:, 1:].shape)
    return _narrow(Estimate.of(np.polyfit(budgets, minima, 1)[0]))


@np.errstate(all="ignore")  # A resample's fit may run off to infinity.
def law_of(points: Points) -> Law:
    _require_spread(points)
    count, logs = len(points.loss), np.log(points)
    centres = logs.mean(1)
    sizes, tokens, _, loss = logs - centres[:, None]
    # The log of each of the three terms is linear in (log E, log A, log B, alpha, beta).
    design = np.zeros((3, count, 5))
    design[..., :3] = np.eye(3)[:, None]
    design[1, :, 3], design[2, :, 4] = -sizes, -tokens

    powers = 0.1, 0.3, 1.0
    shares = np.log([[0.1, 0.45, 0.45], [0.6, 0.1, 0.3], [0.6, 0.3, 0.1], [0.9, 0.05, 0.05]])
    starts = np.array([[*x, *rest] for x, *rest in itertools.product(shares, powers, powers)])
    tried, costs = _descend(starts, design, loss, np.ones((len(starts), count)))
    best = tried[costs.argmin()]
    weights = np.random.default_rng(0).multinomial(count, [1 / count] * count, RESAMPLES)
    fits = np.vstack([best, _descend(np.tile(best, (RESAMPLES, 1)), design, loss, weights)[0]])

    terms = np.exp(design @ fits.T)
    error = float(np.sqrt(np.mean((np.log(terms[..., 0].sum(0)) - loss) ** 2)))
    for name, x, term in [("size", sizes, terms[1]), ("tokens", tokens, terms[2])]:
        if not Estimate.of(term[x.argmin()] - term[x.argmax()]).low > max(error, _HUBER):
            raise Unsupported(f"the loss doesn't clearly fall with the {name}. Widen the range")

    e, a, b = fits.T[:3] + centres[3]
    alpha, beta = fits.T[3:]
    a, b = a + alpha * centres[0], b + beta * centres[1]
    # A token's FLOPs go as size^gamma. That is 1 in the paper, but an embedding costs none.
    gamma, cost = np.polyfit(logs[0], logs[2] - logs[1], 1)
    exponent = beta / (alpha + gamma * beta)
    balance = (a - b + np.log(np.abs(alpha / (gamma * beta)))) / (alpha + gamma * beta)
    best_size = np.exp(balance + exponent * (logs[2].max() - cost))
    found = {"E": np.exp(e), "A": np.exp(a), "B": np.exp(b), "alpha": alpha, "beta": beta}
    coefficients = {name: Estimate.of(x) for name, x in found.items()}
    return Law(coefficients, _narrow(Estimate.of(exponent)), Estimate.of(best_size), error)


def _descend(
    fits: np.ndarray, design: np.ndarray, target: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Levenberg-Marquardt on the Huber loss, for all rows at once: SciPy would take seconds."""

    def residuals_of(fits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        terms = np.exp(fits @ design.mT)
        total = terms.sum(0)
        return np.log(total) - target, terms / total

    def cost_of(residuals: np.ndarray, delta: float) -> np.ndarray:
        inner = np.minimum(np.abs(residuals), delta)
        return np.sum(weights * inner * (np.abs(residuals) - inner / 2), 1)

    damping = np.full(len(fits), 1e-2)
    # It begins as least squares. At the Huber loss's corners, a resample would stay near its start.
    for delta in np.maximum(_HUBER, 0.1 * 0.9 ** np.arange(150)):
        residuals, shares = residuals_of(fits)
        jacobian = np.einsum("tsn,tnp->snp", shares, design, optimize=True)
        weighted = jacobian.mT * (weights * delta / np.maximum(np.abs(residuals), delta))[:, None]
        curvature = weighted @ jacobian + damping[:, None, None] * np.eye(5)
        moved = fits - np.linalg.solve(curvature, weighted @ residuals[..., None])[..., 0]
        is_better = cost_of(residuals_of(moved)[0], delta) < cost_of(residuals, delta)
        fits = np.where(is_better[:, None], moved, fits)
        damping = np.clip(damping * np.where(is_better, 1 / 3, 4), 1e-9, 1e3)
    return fits, cost_of(residuals_of(fits)[0], _HUBER)


def _require_spread(points: Points) -> None:
    for name, values in [("sizes", points.parameters), ("numbers of tokens", points.tokens)]:
        if (count := _count(values)) < 3:
            raise Unsupported(f"it needs 3 {name}, and the runs have {count}")
    if _count(points.flops) == 1:
        raise Unsupported("at one budget, the size decides the tokens. Add other budgets")
    sizes, tokens = np.log(points[:2])
    if np.ptp(tokens - np.polyval(np.polyfit(sizes, tokens, 1), sizes)) < np.log(1.5):
        raise Unsupported("the tokens follow from the size. Train each size for several lengths")
    if len(sizes) < _FEWEST_POINTS:
        raise Unsupported(
            f"it needs {_FEWEST_POINTS} pairs of a size and a length, and there are {len(sizes)}"
        )


def _narrow(exponent: Estimate) -> Estimate:
    if not exponent.high - exponent.low < 0.5:
        raise Unsupported(
            f"the exponent could be anything from {exponent.low:.2f} to {exponent.high:.2f}. "
            "Add seeds, or widen the budgets"
        )
    return exponent


def _count(values: np.ndarray) -> int:
    return levels(values).max() + 1
