"""A sweep's folder: making sure that what the sweep will write or resume there is its own."""

import contextlib
from collections.abc import Iterator

from etils import epath

from ginrail.base.errors import UsageError, first_line
from ginrail.base.paths import is_remote, names_in
from ginrail.data.formats.outputs import SWEEP_MARK
from ginrail.runs.claim import require_plain_name
from ginrail.runs.folder import RunFolder
from ginrail.runs.lock import Lock
from ginrail.sweeps.results import SUMMARY, read_results
from ginrail.sweeps.study import Study

_WRITTEN = SUMMARY, "results.csv", "best.gin", "study.db", "trials", "slurm"


@contextlib.contextmanager
def claimed(path: epath.Path, is_exclusive: bool) -> Iterator[Lock]:
    require_plain_name(path)
    run = RunFolder(path)
    if (path / "run.json").exists() or run.is_export or run.latest_record():
        raise UsageError(f"{path} is a run folder. Give the sweep another --output_dir.")
    with contextlib.ExitStack() as stack:
        try:
            present = [name for name in _WRITTEN if (path / name).exists()]
            if present and not _is_sweep(path):
                raise UsageError(
                    f"{path} has {', '.join(present)}, which no sweep wrote, and which this one "
                    "would change. Give it another --output_dir."
                )
            if not is_remote(path):
                path.mkdir(parents=True, exist_ok=True)
            (path / SWEEP_MARK).write_bytes(b"")
            if is_exclusive:
                stack.enter_context(run.lock.held())
        except OSError as error:
            raise UsageError(
                f"Can't use {path}: {first_line(error)}. Choose another --output_dir."
            ) from None
        yield run.lock


def require_trials_of(study: Study, path: epath.Path) -> None:
    """Otherwise new trials would resume the folders of old ones that had their numbers."""
    noted = read_results(path).trials if (path / SUMMARY).exists() else []
    known = {x.trial: x.setting for x in study.results()}
    names = names_in(path / "trials")
    last = max((int(name) for name in names if name.isdecimal()), default=-1)
    if any(known.get(x.trial) != x.setting for x in noted) or last >= len(study):
        raise UsageError(
            f"{path} has the trials of another study. Give the same --storage and --study as "
            "before, or another --output_dir."
        )


def _is_sweep(path: epath.Path) -> bool:
    """Release 0.1 left no mark, and may have been killed before its first summary."""
    if (path / SWEEP_MARK).exists() or all((path / x).exists() for x in ("study.db", ".lock")):
        return True
    summary = path / SUMMARY
    return summary.exists() and summary.read_bytes().startswith(b'{\n "format_version"')
