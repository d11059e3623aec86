"""From what the user gives as data to a TFDS builder that is ready to read."""

import contextlib
import fnmatch
import re
import sys
from typing import Any

from etils import epath

from ginrail.base.errors import UsageError, did_you_mean, first_line
from ginrail.base.paths import as_path
from ginrail.data.formats.layout import SplitBy
from ginrail.data.formats.listing import Node, node_at
from ginrail.data.formats.tfds.dataset import Dataset
from ginrail.data.formats.tfds.downloads import prepare
from ginrail.data.lazy_tensorflow import tensorflow_datasets

PREFIX = "tfds:"

# What follows the last colon is a split, unless it is a version.
_NAME_AND_SPLIT = re.compile(r"(.*?)(?::([A-Za-z_][^/]*))?")


def find(path: str, eval_split: str | None, split_by: SplitBy = "content") -> Dataset | None:
    """None if the path is that of other files. It downloads what isn't there yet."""
    match: Any = _NAME_AND_SPLIT.fullmatch(path.removeprefix(PREFIX))
    name, split = match.groups() if path.startswith(PREFIX) else (path, None)
    if not path.startswith(PREFIX) or name.startswith("/") or "://" in name:
        if folder := _prepared_folder(as_path(name)):
            return Dataset(_builder_in(folder), split or "train", eval_split, split_by)
        if not path.startswith(PREFIX):
            return None
    return Dataset(_builder_of(name), split or "train", eval_split, split_by)


def _prepared_folder(path: epath.Path) -> epath.Path | None:
    """The folder of a version, which may also be the only one up to two levels down."""
    top = node_at(path)
    below = _folders_in(top) if top else []
    nested = below + [folder for parent in below for folder in _folders_in(parent)]
    versions = [node for node in nested if fnmatch.fnmatch(node.path.name, "*.*.*")]
    found = sorted(
        node.path
        for node in filter(None, [top, *versions])
        if {"features.json", "dataset_info.json"} <= set(_children_of(node))
    )
    if len(found) > 1:
        raise UsageError(f"{path} has several prepared data sets. Name one, such as {found[-1]}.")
    return found[0] if found else None


def _folders_in(node: Node) -> list[Node]:
    return [x for name, x in _children_of(node).items() if x.is_folder and not name.startswith(".")]


def _children_of(node: Node) -> dict[str, Node]:
    try:
        return node.children()
    except OSError:  # Listing it as data will say what is wrong.
        return {}


def _builder_in(folder: epath.Path) -> Any:
    try:
        return tensorflow_datasets().builder_from_directory(str(folder))
    except Exception as error:
        raise UsageError(
            f"TFDS can't open {folder}: {first_line(error)}. Prepare it again."
        ) from None


def _builder_of(name: str) -> Any:
    tfds = tensorflow_datasets()
    known = tfds.list_builders(with_community_datasets=False)
    try:
        builder = tfds.builder(name)
    except Exception as error:
        is_known = re.split("[/:]", name)[0] in known
        reason = f" {first_line(error)}." if is_known else did_you_mean(name, known)
        raise UsageError(f"TFDS has no data set '{name}'.{reason}") from None
    if builder.is_prepared():
        return builder
    with contextlib.redirect_stdout(sys.stderr):
        prepare(builder)
    return tfds.builder(name)  # If another process prepared it, this builder lacks its splits.
