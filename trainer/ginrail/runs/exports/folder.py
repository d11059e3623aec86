"""Writing an export so that a second try finishes a killed one, and nobody's files are lost."""

import contextlib
import json
from collections.abc import Iterator, Sequence

from etils import epath

from ginrail.base.errors import UsageError
from ginrail.base.paths import names_in, write_whole
from ginrail.runs.folder import RunFolder

# It lists the files that are being written, and is there until they all are.
UNFINISHED = ".unfinished_export"
FORMAT_VERSION = 1


@contextlib.contextmanager
def exporting_to(folder: RunFolder, names: Sequence[str]) -> Iterator[None]:
    """To write these files. The last must be the one without which the export doesn't open."""
    path = folder.path
    files, folders = _left_in(path, names)
    with folder.writing():
        # A second try may have other files, or another checkpoint's.
        for name in reversed(files):
            (path / name).unlink()
        for name in folders:
            with contextlib.suppress(FileNotFoundError):  # In a bucket it went with its files.
                (path / name).rmdir()
        path.mkdir(parents=True, exist_ok=True)
        note = {"format_version": FORMAT_VERSION, "files": list(names)}
        write_whole(path / UNFINISHED, json.dumps(note).encode())
        for name in names:
            (path / name).parent.mkdir(exist_ok=True)
        yield
        (path / UNFINISHED).unlink()


def _left_in(path: epath.Path, names: Sequence[str]) -> tuple[list[str], set[str]]:
    """An earlier try's files, in the order of writing, and its folders. There must be no others."""
    listed: Sequence[str] = []
    if (path / UNFINISHED).exists():
        try:
            listed = json.loads((path / UNFINISHED).read_bytes())["files"]
        except (ValueError, KeyError, TypeError):
            listed = names  # Release 0.2 left the note empty.
    ours = [*map(_draft_of, [UNFINISHED, *listed]), *listed]
    found = set(names_in(path))
    folders = {name.rpartition("/")[0] for name in listed} & found
    found = found - folders | {f"{name}/{x}" for name in folders for x in names_in(path / name)}
    if found - {UNFINISHED, *ours} or (path.exists() and not path.is_dir()):
        raise UsageError(f"{path} isn't empty. Export to a new folder, or remove that one.")
    return [name for name in ours if name in found], folders


def _draft_of(name: str) -> str:
    """As `write_whole` names it."""
    folder, slash, file = name.rpartition("/")
    return f"{folder}{slash}.{file}.draft"
