"""Taking a folder for a run, without harm to another run or to anyone's files."""

import contextlib
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from ginrail.base.errors import Stop, UsageError, first_line, is_outage
from ginrail.base.paths import is_remote, names_in
from ginrail.data.formats.outputs import SWEEP_MARK
from ginrail.parallel import hosts
from ginrail.parallel.messages import say
from ginrail.runs.folder import BASE_MODEL, EXPORT, LOG, TRAINED_ON, RunFolder

# What a run overwrites, deletes or trusts. Its other files get names that are new.
_OWN_NAMES = {"config.gin", LOG, BASE_MODEL, "checkpoints", "tokenizer", "samples", "wandb.json"}
_OWN_NAMES |= {TRAINED_ON}
# NFS remembers for up to a minute that a file was missing.
VISIBLE_SECONDS = 70


@contextlib.contextmanager
def claimed(folder: RunFolder) -> Iterator[None]:
    """Makes the folder, and keeps other runs out of it."""
    with contextlib.ExitStack() as stack:
        with hosts.together():
            if hosts.is_primary():
                _claim(folder, stack)
        if not hosts.is_alone():
            _wait_until_all_see(folder)
        yield


def _claim(folder: RunFolder, stack: contextlib.ExitStack) -> None:
    try:
        _require_ours(folder)
        if is_remote(folder.path):
            folder.logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        else:
            folder.path.mkdir(parents=True, exist_ok=True)
        stack.enter_context(folder.lock.held())
    except Stop:
        raise
    except Exception as error:  # A bucket's client has error types of its own.
        if is_outage(error):
            with folder.writing():
                raise
        raise UsageError(
            f"Can't use {folder.path} as a run folder: {first_line(error)}. "
            "Check it, or choose another --output_dir."
        ) from None


def require_plain_name(path: epath.Path) -> None:
    if is_remote(path) and (odd := re.search(r"[][*?#%\\\x00-\x1f\ud800-\udfff]", str(path))):
        raise UsageError(
            f"A bucket's clients misread the {odd[0]!r} in {path}. "
            "Choose an --output_dir without it."
        )


def _require_ours(folder: RunFolder) -> None:
    """Other files may lie there, as long as the run has no use for their names."""
    require_plain_name(path := folder.path)
    names = set(names_in(path))
    if EXPORT in names:
        raise UsageError(f"{path} is an export. To fine-tune it, name it in Trainer.init_from.")
    if folder.description() or folder.latest_record():
        return
    if names & {SWEEP_MARK, "study.db"} or {"sweep.json", "results.csv"} <= names:
        raise UsageError(f"{path} is a sweep's folder. Choose another --output_dir.")
    for name in sorted(names & _OWN_NAMES):
        if not (path / name).is_dir() or names_in(path / name):
            raise UsageError(
                f"{path} isn't a run folder, but has '{name}', which a run would overwrite. "
                "Choose another --output_dir, or move that away."
            )


def _wait_until_all_see(folder: RunFolder) -> None:
    for waited in range(VISIBLE_SECONDS):
        seen = folder.lock.owner(), names_in(folder.checkpoints)
        with contextlib.suppress(UsageError):
            hosts.require_alike("folder", repr(seen))
            return
        if waited == 3:
            say(f"Waiting up to {VISIBLE_SECONDS} s for all hosts to see {folder.path}.")
        time.sleep(1)
    raise UsageError(
        f"Not all hosts see the folder {folder.path}. Give --output_dir a bucket, such "
        "as gs://name/run, or a folder on a shared disk."
    )
