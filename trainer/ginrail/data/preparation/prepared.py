"""A data set as arrays, and the folder in which `ginrail prepare` keeps them."""

import base64
import dataclasses
import json
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, runtime_checkable

import numpy as np

from ginrail.base.errors import RunFailure, UsageError, first_line, is_outage
from ginrail.base.paths import as_path, is_remote, write_whole
from ginrail.data.formats import cache, tfds, workspace
from ginrail.data.formats.listing import node_at
from ginrail.data.formats.outputs import PREPARED_INDEX as INDEX
from ginrail.data.loading import stored_arrays
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sorted_arrays import SortedArray
from ginrail.data.loading.sources import Inventory, Source, Splits, ValueRange
from ginrail.data.loading.stored_arrays import StoredArray
from ginrail.data.preparation import shards
from ginrail.data.preparation.findings import Findings, OneClass
from ginrail.data.tokenizers import Artifacts

FORMAT_VERSION = 2
SHARD_BYTES = 2**26

# The options that act when a batch is read, and so may differ from those at preparation.
_AT_READING = {"path", "length_buckets", "crop_padding", "flip", "Text.seq_len", "Text.pack"}
_AT_READING |= {"Mixture.sources", "Mixture.weights", "Mixture.names"}


@dataclass(frozen=True)
class Prepared:
    """All that a data set needs to give its batches. An array may be a `StoredArray`."""

    arrays: dict[str, Any]
    fingerprint: str
    summary: str
    artifacts: Artifacts
    extents: Sequence[ValueRange]
    findings: Findings
    facts: dict[str, Any] = field(default_factory=dict)

    def splits(
        self,
        name: str,
        sources: Sequence[Any],
        input_name: Any,
        unit: str,
        source_of: Callable[[np.ndarray], Source | None] | None = None,
    ) -> Splits:
        """The `sources` to train on, to validate on, both as one, and to test on.

        `source_of` gives any of the examples that the arrays 'keys' and 'sides' describe.
        """
        inventory, faults = source_of and self._inventory(source_of), list(self.findings.faults)
        if inventory and inventory.is_all_held_out():
            faults.append(
                f"{name}: Every training example is also among the held-out ones. Hold out "
                "other examples, or give --data the training files alone."
            )
        train, validation, both, test = sources
        return Splits(
            train=train,
            eval=validation,
            whole=both,
            test=test,
            input_name=input_name,
            fingerprint=self.fingerprint,
            description=f"{name}, {self.summary}",
            unit=unit,
            kept=self.artifacts,
            extents=self.extents,
            notes=self.findings.notes,
            details=self.findings.details,
            inventory=inventory,
            faults=faults,
            is_carved=self.facts.get("is_carved", False),
        )

    def sorted(self, name: str) -> SortedArray:
        """One of its arrays, whose values ascend."""
        values, marks = self.arrays[name], self.arrays.get(f"{name}_marks")
        if marks is None and isinstance(values, StoredArray):  # A folder of format 1.

            def build(draft: cache.Draft) -> None:
                for part in stored_arrays.in_parts(SortedArray.of(values).marks):
                    draft.append("marks", part)

            marks = cache.cached((name, self.fingerprint, len(values)), None, build).arrays["marks"]
        return SortedArray.of(values) if marks is None else SortedArray(values, marks)

    def indexed(self) -> "Prepared":
        """With what spares a reader any pass over the documents."""
        found = {name: self.sorted(name) for name in self.arrays if re.fullmatch(r"ends\d", name)}
        arrays, facts = dict(self.arrays), dict(self.facts)
        if inventory := self._inventory(lambda _: None):
            found["trained"] = inventory.trained
            facts["first_held_out"] = int(inventory.held_out()[0].min(initial=len(inventory.keys)))
        for name, array in found.items():
            arrays |= {name: array.values, f"{name}_marks": array.marks}
        return replace(self, arrays=arrays, facts=facts)

    def _inventory(self, source_of: Callable[[np.ndarray], Source | None]) -> Inventory | None:
        if "keys" not in self.arrays:
            return None
        return Inventory(
            self.arrays["keys"],
            self.arrays["sides"],
            self.facts.get("contents", ""),
            source_of,
            self.sorted("trained") if "trained" in self.arrays else None,
            self.facts.get("first_held_out", 0),
        )


@runtime_checkable
class Preparable(Protocol):
    path: str | None

    def _to_arrays(self, artifacts: Artifacts) -> Prepared:
        """Reads and tokenises its files, through the cache."""


@runtime_checkable
class HasSources(Protocol):
    """A Mixture. Each of its sources gets a folder of its own, by name, within the output."""

    def _preparable(self) -> Mapping[str, Preparable]: ...

    def _shared_artifacts(self, artifacts: Artifacts) -> Artifacts: ...


def prepare(
    data: Any, output: str, executor: workspace.Executor = workspace.on_this_machine
) -> dict[str, Any]:
    """Writes the data set's arrays to the folder, which it also works in. Says what they are."""
    sources = data._preparable() if isinstance(data, HasSources) else {"": data}
    if not (sources and all(isinstance(x, Preparable) for x in sources.values())):
        raise UsageError(
            "Only Text, Chat, LabelledText, ParallelText, Images and Mixtures of them can be "
            f"prepared, and this {type(data).__name__} is none of those."
        )
    folder = as_path(output)
    if any(x.path and folder.is_relative_to(as_path(x.path)) for x in sources.values()):
        raise UsageError(f"{output} lies within the data. Give --output a folder outside it.")
    place, earlier = workspace.Workspace(folder / workspace.NAME, executor), {}
    try:
        earlier = _claimed(folder, _heading(data))[1]
        with place.in_use():
            whole, each = _made(data, sources)
            _write(whole, data, folder, {name: (x, sources[name]) for name, x in each.items()})
        place.remove()
    except OSError as error:
        raise RunFailure(f"Can't write {folder}: {first_line(error)}. Check --output.") from None
    except UsageError:
        if "summary" in earlier:  # The folder is left as it was found.
            place.remove()
        raise
    return {
        "data": whole.summary,
        "fingerprint": whole.fingerprint,
        "bytes": sum(shards.size_of(x.arrays) for x in (whole, *each.values())),
        "warnings": [*whole.findings.faults, *whole.findings.notes],
    }


def _made(data: Any, sources: Mapping[str, Any]) -> tuple[Prepared, dict[str, Prepared]]:
    """The data set itself, which for a Mixture has no arrays, and then its sources."""
    if not isinstance(data, HasSources):
        return (read(data, {}) or data._to_arrays({})).indexed(), {}
    each, artifacts, findings = {}, dict(data._shared_artifacts({})), Findings()
    for name, source in sources.items():
        each[name] = own = (read(source, artifacts) or source._to_arrays(artifacts)).indexed()
        artifacts = {**artifacts, **own.artifacts}
        findings.notes += own.findings.notes
        findings.faults += (x for x in own.findings.faults if not isinstance(x, OneClass))
    summary = "; ".join(f"{name}: {x.summary}" for name, x in each.items())
    digest = fingerprint(x.fingerprint for x in each.values())
    return Prepared({}, digest, summary, {}, [], findings, {"sources": list(each)}), each


def _heading(data: Any) -> dict[str, Any]:
    """What is known of a folder's index before any file is read."""
    kind = type(data).__name__
    return {"format_version": FORMAT_VERSION, "data": kind, "options": _options_of(data)}


def _claimed(folder: Any, index: Mapping[str, Any]) -> tuple[set[str], dict[str, Any]]:
    """The names in the folder and the index that it has, which must agree with this one."""
    node = node_at(folder)
    if node and not node.is_folder:
        raise UsageError(f"{folder} is a file. Give --output a new folder.")
    present = set(node.children() if node else ()) - {f".{INDEX}.draft", workspace.NAME}
    earlier = _index_in(folder) if INDEX in present else {}
    if present and any(earlier.get(k) != x for k, x in index.items()):
        raise UsageError(f"{folder} has other files or other data. Give --output a new folder.")
    return present, earlier


def _write(
    prepared: Prepared, data: Any, folder: Any, sources: Mapping[str, tuple[Prepared, Any]]
) -> None:
    """Of the files that it wrote before, it mends the damaged."""
    arrays = {
        name: {"dtype": x.dtype.str, "shape": list(x.shape), "shard_rows": _shard_rows(x)}
        for name, x in prepared.arrays.items()
    }
    index = _heading(data) | {"fingerprint": prepared.fingerprint, "arrays": arrays}
    index["kept"] = {name: base64.b64encode(x).decode() for name, x in prepared.artifacts.items()}
    present, earlier = _claimed(folder, index)
    if not is_remote(folder):
        folder.mkdir(parents=True, exist_ok=True)
    if not earlier:
        write_whole(folder / INDEX, json.dumps(index).encode())
    shards.write(prepared.arrays, folder, index, present)
    for name, source in sources.items():
        _write(*source, folder / name, {})
    # By now, a watch has seen every token.
    ranges = [(x.kind, x.watch or x) for x in prepared.extents]
    rest = {
        "summary": prepared.summary,
        "facts": prepared.facts,
        **vars(prepared.findings),
        "one_class": [x for x in prepared.findings.faults if isinstance(x, OneClass)],
        "extents": [(kind, x.lowest, x.highest) for kind, x in ranges],
    }
    write_whole(folder / INDEX, json.dumps(index | rest).encode())


def read_or_make(data: Any, artifacts: Artifacts) -> Prepared:
    """For short examples, which are quicker from memory. So small local arrays are read at once."""

    def is_small(x: Any) -> bool:
        is_local = isinstance(x, StoredArray) and len(x) and not is_remote(x.segment(0).path)
        return bool(is_local) and len(x) <= _shard_rows(x)

    found = read(data, artifacts) or data._to_arrays(artifacts)
    arrays = {name: np.asarray(x) if is_small(x) else x for name, x in found.arrays.items()}
    return replace(found, arrays=arrays)


def read(data: Any, artifacts: Artifacts) -> Prepared | None:
    """None, unless the data's path is a folder that `prepare` made."""
    path = data.path
    if not path or path.startswith(tfds.PREFIX):
        return None
    if not _exists((folder := as_path(path)) / INDEX):
        return None
    if "summary" not in (index := _index_in(folder)):
        raise workspace.incomplete(folder)
    remedy = "Prepare it with this config, or give --data the original files."
    if index["data"] != type(data).__name__:
        raise UsageError(f"{folder} was prepared for {index['data']}. {remedy}")
    for name, value in _options_of(data).items():
        # An option, or a tokenizer's, that is newer than the folder had no say in it.
        theirs = index["options"].get(name, value)
        if theirs != value and not (theirs[0].isalpha() and value.startswith(f"{theirs[:-1]}, ")):
            raise UsageError(f"{folder} was prepared with {name} = {theirs}, not {value}. {remedy}")
    own = {name: base64.b64decode(content) for name, content in index["kept"].items()}
    if other := [name for name in own if artifacts.get(name, own[name]) != own[name]]:
        raise UsageError(
            f"{folder} was prepared with another {other[0]} than this run's. "
            "Give --data the original files."
        )
    arrays = {name: shards.opened(folder, name, index) for name in index["arrays"]}
    extents = [unplaced(path, *extent) for extent in index["extents"]]
    one_class = index.get("one_class", ())
    faults = [OneClass(x) if x in one_class else x for x in index.get("faults", ())]
    findings = Findings(index["notes"], index["details"], faults)
    if index["format_version"] == 1 and data.split_by == "content":
        findings.notes.append(
            f"{folder} was split by position, so copies of its held-out examples may be trained "
            "on, and a test split may serve for validation. Prepare a new folder."
        )
    return Prepared(
        arrays, index["fingerprint"], index["summary"], own, extents, findings, index["facts"]
    )


def unplaced(where: str, kind: Any, lowest: int, highest: int) -> ValueRange:
    """For values whose files have no lines to point to."""
    return ValueRange(kind, lowest, highest, lambda _: (where, lowest if lowest < 0 else highest))


def _exists(path: Any) -> bool:
    try:
        return path.exists()
    except OSError as error:
        if is_outage(error):
            raise
        return False  # Listing it will say what is wrong.


def _index_in(folder: Any) -> dict[str, Any]:
    try:
        index = json.loads((folder / INDEX).read_bytes())
        is_newer = index["format_version"] > FORMAT_VERSION
    except (ValueError, KeyError, TypeError):
        raise UsageError(f"{folder / INDEX} is damaged. Prepare a new folder.") from None
    if is_newer:
        raise UsageError(f"{folder} was prepared by a newer ginrail. Upgrade ginrail.")
    return index


def _options_of(data: Any) -> dict[str, str]:
    owner, options = type(data).__name__, {}
    for name in (x.name for x in dataclasses.fields(data)):
        if name not in _AT_READING and f"{owner}.{name}" not in _AT_READING:
            value = getattr(data, name)
            options[f"{owner}.{name}"] = repr(tuple(value) if isinstance(value, list) else value)
    return options


def _shard_rows(array: Any) -> int:
    return stored_arrays.rows_in(array, SHARD_BYTES)
