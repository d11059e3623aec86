"""Where `ginrail prepare` works: a folder in its output, which stands in for the cache."""

import contextlib
import functools
import operator
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from etils import epath

from ginrail.base.errors import UsageError
from ginrail.base.paths import configure_buckets, is_remote
from ginrail.data.formats import workers

NAME = ".ginrail_work"

# A task may be sent to another machine, and may be run twice.
Task = Callable[[], Any]
# From tasks, and the bytes that they work on in all, to their results in order.
Executor = Callable[[Sequence[Task], int], Iterator[Any]]


def incomplete(folder: epath.Path) -> UsageError:
    return UsageError(f"{folder} isn't complete. Run `ginrail prepare` again to finish it.")


def on_this_machine(tasks: Sequence[Task], size: int, most: int | None = None) -> Iterator[Any]:
    count = min(most or len(tasks), len(tasks), workers.count_for(size))
    return workers.results(lambda: operator.call, tasks, count)


class Workspace(NamedTuple):
    folder: epath.Path
    executor: Executor = on_this_machine

    def results(self, tasks: Sequence[Task], size: int) -> Iterator[Any]:
        return self.executor([functools.partial(_in, self.folder, x) for x in tasks], size)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        _entered.append(self)
        try:
            yield
        finally:
            _entered.pop()

    def remove(self) -> None:
        if not is_remote(self.folder):
            shutil.rmtree(self.folder, ignore_errors=True)
            return
        import fsspec

        # One by one, since `rm` would take the folder's name for a pattern.
        system = fsspec.filesystem(str(self.folder).partition("://")[0])
        with ThreadPoolExecutor(32) as pool:
            list(pool.map(system.rm_file, system.find(f"{self.folder}/")))


_entered: list[Workspace] = []


def current() -> Workspace | None:
    return _entered[-1] if _entered else None


def _in(folder: epath.Path, task: Task) -> Any:
    configure_buckets()
    with Workspace(folder).in_use():
        return task()
