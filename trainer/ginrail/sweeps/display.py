"""A sweep as the person at the terminal sees it."""

import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from rich.console import Console
from rich.live import Live
from rich.table import Table
from rich.text import Text
from tabulate import tabulate

from ginrail.sweeps.results import Rank, Result, keys_of


class Display:
    """A live table on a terminal, and elsewhere a line whenever a trial starts or ends."""

    def __init__(self, metric: str) -> None:
        self._metric, self._states = metric, dict[int, str]()
        console = Console(stderr=True)
        self._live = Live(console=console, auto_refresh=False) if console.is_terminal else None

    def show(self, results: Sequence[Result]) -> None:
        if self._live is None:
            for result in results:
                if self._states.get(result.trial) != result.state:
                    print(_line(result, self._metric), file=sys.stderr, flush=True)
                self._states[result.trial] = result.state
            return
        keys = keys_of(results)
        counts = Counter(result.state for result in results)
        caption = ", ".join(f"{count} {state}" for state, count in counts.items())
        table = Table(box=None, caption=caption, caption_justify="left")
        for name in ["trial", "state", "step", self._metric, *keys]:
            table.add_column(Text(name), overflow="fold")
        latest = sorted(results, key=lambda result: (result.state == "running", result.trial))
        for x in latest[-max(5, self._live.console.height - 6) :]:
            values = (brief(x.setting.get(key, "")) for key in keys)
            cells = x.trial, x.state, x.steps, _number(x.value), *values
            table.add_row(*(Text(str(cell)) for cell in cells))
        self._live.start()
        self._live.update(table, refresh=True)

    def close(self) -> None:
        if self._live:
            self._live.stop()


def describe_ranking(ranks: Sequence[Rank], metric: str) -> str:
    keys = keys_of(ranks)
    rows = [["rank", metric, *keys, "trials"]]
    for place, rank in enumerate(ranks, 1):
        score = _number(rank.mean) + ("" if rank.spread is None else f" ± {rank.spread:.4f}")
        values = [brief(rank.setting.get(key, "")) for key in keys]
        rows.append([str(place), score, *values, ", ".join(map(str, rank.trials))])
    return tabulate(rows, tablefmt="plain", disable_numparse=True)


def brief(value: str) -> str:
    try:
        return value if value.isdecimal() else f"{float(value):.4g}"
    except ValueError:
        return value


def describe_setting(setting: Mapping[str, str]) -> str:
    return ", ".join(f"{key}={brief(value)}" for key, value in setting.items())


def _line(result: Result, metric: str) -> str:
    start = f"trial {result.trial}  {result.state}"
    if result.state == "running":
        seed = {} if result.seed is None else {"seed": str(result.seed)}
        start += "" if result.parent is None else f" from trial {result.parent}"
        return f"{start}  {describe_setting(result.setting | seed)}"
    return f"{start} at step {result.steps}  {result.cause or f'{metric} {_number(result.value)}'}"


def _number(value: Any) -> str:
    return "" if value is None else f"{value:.4f}"
