"""Rewards: plain Python functions from a reply's text and its prompt's record to a number."""

import contextlib
import math
import re
import signal
import threading
from collections.abc import Callable, Mapping
from decimal import Decimal
from typing import Any, SupportsFloat

from ginrail.base.background import started
from ginrail.base.errors import Stop, UsageError
from ginrail.base.user_code import explained, notes_of

Reward = Callable[[str, Mapping[str, Any]], float]

# A minus after a digit or a bracket is a subtraction.
_NUMBER = re.compile(r"(?:(?<![\w)])-\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+)")


class RewardFailure(UsageError):
    """All hosts raise it together, while the run's state is whole. So the run is saved."""


def exact_match(reply: str, row: Mapping[str, Any], column: str = "answer") -> float:
    """A reward of 1 if the reply is the answer, but for the spaces around them, and otherwise 0.

    Args:
        reply, row: what `GRPO` gives every reward.
        column: the one with the answer, or with a list of answers that are all right.
    """
    answers = x if isinstance(x := _answer(row, column), list) else [x]
    return float(reply.strip() in [str(answer).strip() for answer in answers])


def final_number(reply: str, row: Mapping[str, Any], column: str = "answer") -> float:
    """A reward of 1 if the reply's last number equals the answer's, as for GSM8K, and otherwise 0.

    Args:
        reply, row: what `GRPO` gives every reward.
        column: the one with the answer, which is a number or a text that ends in one.
    """
    answer = _answer(row, column)
    expected = _last_number(f"{Decimal(str(answer)):f}" if type(answer) is float else str(answer))
    if expected is None:
        raise UsageError(f"The column '{column}' has no number in {answer!r:.60}. Correct it.")
    return float(_last_number(reply) == expected)


def name_of(reward: Reward) -> str:
    reward = getattr(reward, "func", reward)
    return getattr(reward, "__name__", type(reward).__name__).strip("<>")


def rewarded(reward: Reward, reply: str, row: Mapping[str, Any], seconds: float) -> float:
    """Calls it, and makes a RewardFailure of whatever goes wrong."""
    try:
        with explained("It raises an error"):
            value = _within(seconds, lambda: reward(reply, row))
            if isinstance(value, SupportsFloat) and math.isfinite(value):
                return float(value)
        problem = f"It gives {value!r:.60}. Return a finite number."
    except _Overdue:
        problem = f"It takes over {seconds:g} s. Mend it, or raise GRPO.reward_timeout."
    except SystemExit:
        problem = "It exits the program. Run a reply's code in a process of its own."
    except Stop as error:
        problem = "\n".join([error.message, *notes_of(error)])
    raise RewardFailure(
        f"The reward {name_of(reward)} fails on the reply {reply[:80]!r}. {problem}"
    )


class _Overdue(BaseException):
    """Like KeyboardInterrupt, it passes all code that handles errors."""


def _within(seconds: float, action: Callable[[], Any]) -> Any:
    """By an alarm, since no thread can outwait a regular expression, which holds Python's lock."""

    def ring(*_: Any) -> None:
        raise _Overdue

    seconds = min(seconds, 1e8)
    if threading.current_thread() is not threading.main_thread():  # Only that gets signals.
        outcome = started(action)
        with contextlib.suppress(TimeoutError):
            outcome.exception(seconds)
        return outcome.result() if outcome.done() else ring()
    handler = signal.signal(signal.SIGALRM, ring)
    timer = signal.setitimer(signal.ITIMER_REAL, seconds, seconds)
    try:
        return action()
    finally:
        signal.setitimer(signal.ITIMER_REAL, *timer)
        signal.signal(signal.SIGALRM, handler or signal.SIG_DFL)


def _answer(row: Mapping[str, Any], column: str) -> Any:
    if row.get(column) is None:
        raise UsageError(
            f"There is no '{column}' in a record with: {', '.join(row)}. Add it, or bind the "
            "reward's `column`."
        )
    return row[column]


def _last_number(text: str) -> Decimal | None:
    found = _NUMBER.findall(text)
    return Decimal(re.sub("[$,]", "", found[-1])) if found else None
