"""Finding the user's files."""

import contextlib
import fnmatch
import re
from collections.abc import Iterator, Sequence
from typing import TypeAlias

from etils import epath

from ginrail.base.errors import UsageError, did_you_mean, first_line, is_outage
from ginrail.base.paths import as_path, cache_folder, names_in
from ginrail.data.formats import archives, compression, outputs, workspace
from ginrail.data.formats.listing import Node, node_at

File: TypeAlias = "epath.Path | archives.Member"

_CLUTTER = re.compile(r"\..*|~\$.*|.*~|__MACOSX|__pycache__|thumbs\.db|desktop\.ini", re.IGNORECASE)


def files_at(path: str, with_logs: bool = False) -> list[epath.Path]:
    """The file, or those under a folder or a glob, in order of name.

    Clutter, logs and ginrail's own outputs are left out. A name that exists is never a pattern.
    """
    root = as_path(path)
    try:
        top, parts = (node, ()) if (node := node_at(root)) else _glob_at(root)
        files = sorted(set(_matching(top, parts, is_top=True)))
    except OSError as error:
        if is_outage(error):
            raise
        raise UsageError(f"Can't list {root}: {first_line(error)}. Check the folder.") from None
    if not files and workspace.NAME in top.children():
        raise workspace.incomplete(root)
    if not files:
        raise UsageError(f"{root} has no files. Give --data a folder or a glob that has some.")
    if with_logs or not top.is_folder:
        return files
    if data := outputs.without_logs(files, is_glob=bool(parts)):
        return data
    raise UsageError(f"{root} has only logs and gin files, such as {files[0].name}. Check --data.")


def unpacked_at(path: str, with_logs: bool = False) -> list[File]:
    """As `files_at`, with each archive's files in its place."""
    found: list[File] = []
    for file in files_at(path, with_logs):
        if not archives.is_archive(file):
            found.append(file)
            continue
        inside = ((x, x.parts[len(file.parts) :]) for x in archives.members(file))
        found += (x for x, names in inside if not any(map(_CLUTTER.fullmatch, names)))
    if not found:
        raise UsageError(f"{path} has only an empty archive. Give --data other files.")
    return found


def unzipped_name(file: File) -> str:
    name = file.name.lower()
    return name.rpartition(".")[0] if compression.is_compressed(file) else name


def ending(file: File) -> str:
    """Such as 'csv', also for DATA.CSV.GZ."""
    return unzipped_name(file).rpartition(".")[2]


def _glob_at(pattern: epath.Path) -> tuple[Node, Sequence[str]]:
    """The deepest folder that exists, and the rest of the pattern."""
    base = next((parent for parent in pattern.parents if parent.exists()), pattern.parent)
    parts = pattern.parts[len(base.parts) :]
    if re.search(r"[*?[]", parts[0]) and (top := node_at(base)):
        return top, parts
    beside = names_in(base)
    hint = did_you_mean(parts[0], beside) or " Give --data a file, a folder or tfds:NAME."
    raise UsageError(f"The data {pattern} doesn't exist.{hint}")


def _matching(node: Node, parts: Sequence[str], is_top: bool = False) -> Iterator[epath.Path]:
    """The files at and under what the parts of a glob match below this node."""
    if not node.is_folder:
        if not parts:
            yield node.path
        return
    if not parts:
        for child in _data_in(node, is_top).values():
            yield from _matching(child, ())
        return
    part, children = parts[0], {}
    with contextlib.suppress(PermissionError):  # As in a shell.
        children = _data_in(node, is_top)
    if part == "**":
        yield from _matching(node, parts[1:], is_top)
        for child in children.values() if parts[1:] else ():
            yield from _matching(child, parts)
        return
    for name in [part] if part in children else fnmatch.filter(children, part):
        if children[name].is_folder or not parts[1:]:
            yield from _matching(children[name], parts[1:])


def _data_in(folder: Node, is_top: bool) -> dict[str, Node]:
    """The folder that the user named may also be a run's. Any other such folder is left out."""
    children = folder.children()
    ours = outputs.written_among(children)
    if not is_top and (ours or folder.location == str(as_path(cache_folder()))):
        return {}
    return {k: x for k, x in children.items() if k not in ours and not _CLUTTER.fullmatch(k)}
