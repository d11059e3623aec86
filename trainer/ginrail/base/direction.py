"""Which of a run's evaluations is better: one rule for checkpoints, stopping and schedules.

Sweeps and reports take a metric's direction from here too.
"""

import math
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeVar

from ginrail.base.errors import UsageError, did_you_mean

Evaluation = TypeVar("Evaluation", bound=Mapping[str, float])

# In a row, the number of examples that its figures come from, if there are more.
SUBSET = "subset"
# In a row, before the name of one of a Mixture's sources and its figures.
SOURCE = "source/"
# In a row, how often the run's data or loss has changed since.
CHANGES = "changes_since"

_RISING = (
    "accuracy|acc|exact match|em|f [12]|f ?(score|beta|measure)|precision|recall|specificity|auc|"
    "auroc|auprc|ap|map|mrr|ndcg|hits?|iou|miou|jaccard|dice|mcc|kappa|r 2|r squared|correlation|"
    "pearson|spearman|bleu|sacrebleu|chrf|rouge(l|lsum)?|meteor|cider|bertscore|psnr|ssim|"
    "rewards?|returns?|win|success|pass|likelihood|margin"
)
_FALLING = (
    "loss|error|err|cross entropy|crossentropy|xent|nll|negative log likelihood|perplexity|ppl|"
    "bits|nats|bpb|bpc|bpd|mse|rmse|mae|mape|wer|cer|ter|fid|kl|kl divergence|ece|brier|regret"
)
# After a name these leave its direction as it is, and before it those may turn it round.
_QUALIFIERS = (
    r"\d+|at|top|k|l|lsum|score|rate|macro|micro|weighted|mean|avg|norm|val|eval|test|per \w+"
    "|position|length|depth"
)
_NEGATIONS = r"\b(neg|negative|negated|minus|inv|inverse|non|not|no|false|drop|delta)\b|^(1 )?-"


def is_higher_better(metric: str, stated: bool | None = None) -> bool | None:
    """What the user `stated`, or else what the name ends with. None if that isn't known."""
    if stated is not None:
        return stated
    name = re.sub(r"(?<=[a-z]{2})(?=[A-Z])", " ", metric.rpartition("/")[2]).lower()
    words = " ".join(re.findall(r"^-|(?<=^1)-|[a-z]+|\d+", name))
    # The shortest start, so that `dice_loss` is a loss and `exact_match` one name.
    found = re.fullmatch(rf"(.*?)\b(?:({_RISING})|{_FALLING})(?: (?:{_QUALIFIERS}))*", words)
    return None if not found or re.search(_NEGATIONS, found[1]) else bool(found[2])


def agreed_direction(metric: str, stated: set[bool]) -> bool | None:
    """The same for several runs. None also if they state both."""
    return None if len(stated) > 1 else is_higher_better(metric, next(iter(stated), None))


def without_source(metric: str) -> str:
    """The figure of all of a Mixture, given that of one source."""
    return re.sub(f"(^|(?<=/)){SOURCE}[^/]+/", "", metric)


def subset_in(row: Mapping[str, float], metric: str) -> float | None:
    """The number of examples behind a row's metric, if they were not all."""
    parts = without_source(metric).split("/")
    # A slash may also be part of a name that a layer or a callback logs.
    for prefix in ("/".join(parts[:end]) + "/" for end in range(len(parts) - 1, 0, -1)):
        if prefix == "generated/" or f"{prefix}loss" in row or prefix + SUBSET in row:
            return row.get(prefix + SUBSET)
    return row.get(SUBSET)


def outdated(row: Mapping[str, float]) -> dict[str, float]:
    """An evaluation from before a change of the data or the loss, which no later one is like."""
    return {**row, CHANGES: row.get(CHANGES, 0) + 1}


class Goal(NamedTuple):
    metric: str
    higher_is_better: bool

    @classmethod
    def of(cls, metric: str, stated: bool | None = None, owner: str = "Trainer") -> "Goal":
        """`owner` is the configurable whose `higher_is_better` states it."""
        if (is_rising := is_higher_better(metric, stated)) is None:
            known = [x.replace(" ", "_") for x in f"{_RISING}|{_FALLING}".split("|")]
            hint = did_you_mean(metric.rpartition("/")[2], filter(str.isidentifier, known), 0.85)
            raise UsageError(
                f"The name '{metric}' doesn't say whether higher is better. If it is spelt right, "
                f"bind {owner}.higher_is_better to True or False.{hint}"
            )
        return cls(metric, is_rising)

    def __str__(self) -> str:
        return f"{'highest' if self.higher_is_better else 'lowest'} {self.metric}"

    def cost(self, row: Mapping[str, float]) -> float:
        """Lower is better. It is infinite if the row has no finite value."""
        value = row.get(self.metric, math.nan)
        return (-value if self.higher_is_better else value) if math.isfinite(value) else math.inf

    def are_alike(self, *rows: Mapping[str, float]) -> bool:
        """Whether these evaluations scored the same examples in the same way."""
        return len({(subset_in(row, self.metric), row.get(CHANGES)) for row in rows}) <= 1

    def rivals(self, rows: Iterable[Evaluation]) -> list[Evaluation]:
        """Those that have the metric, and are like the last that does."""
        scored = [row for row in rows if self.metric in row]
        return [row for row in scored if self.are_alike(row, scored[-1])]

    def best(self, rows: Iterable[Evaluation]) -> Evaluation | None:
        """Among the rivals. The first of equals."""
        finite = (row for row in self.rivals(rows) if self.cost(row) < math.inf)
        return min(finite, key=self.cost, default=None)
