"""`Trainer.init_from`: starting with the weights of another run."""

import contextlib
import re
import zlib
from collections.abc import Callable, Collection
from typing import Any

import gin
import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base import hub
from ginrail.base.errors import UsageError
from ginrail.base.patterns import as_list, covers, matching
from ginrail.base.rounding import rounded_at_random
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.data.datasets import labels
from ginrail.data.interface import spec_of
from ginrail.data.tokenizers import Artifacts, PretrainedTokenizer
from ginrail.huggingface.importing import (
    as_stored_run,
    body_of,
    differences,
    fetch_config,
    read_variables,
    tokenizer_files,
)
from ginrail.layers import lora
from ginrail.parallel.layouts import Layout
from ginrail.parallel.messages import say
from ginrail.runs.base_models import BaseModel
from ginrail.runs.folder import RunFolder
from ginrail.runs.stored import Checkpoint, StoredRun, run_and_step
from ginrail.training.defaults import defaults_of
from ginrail.training.options import Options
from ginrail.training.settings import settings_of
from ginrail.training.startup import class_names
from ginrail.training.startup.dependencies import check_dependencies

# In Trainer.init_skip, it stands for the vocabulary.
TOKENIZER = "tokenizer"


def stored_run(
    options: Options,
    layout: Layout,
    checkpoint: Checkpoint,
    accept_changes: bool,
    with_companions: bool = False,
    read: Callable[[StoredRun], StoredRun] | None = None,
) -> StoredRun:
    """The run, the export or the pretrained model that `output_dir` names. `read` is as in
    `StoredRun.open`."""
    read = read or (lambda run: run.in_memory(layout, run.is_averaged(options.ema_decay)))

    def check(run: StoredRun) -> None:
        check_dependencies(options, run, accept_changes)

    if not str(options.output_dir).startswith(hub.PREFIX):
        folder, goal = RunFolder(options.output_dir), options.goal
        return StoredRun.open(folder, layout, checkpoint, goal, with_companions, read, check)
    if checkpoint != "latest":
        raise UsageError(f"{options.output_dir} has no checkpoints. Choose none, or NAME@REVISION.")
    base = fetch_config(str(options.output_dir))
    return read(as_stored_run(base, layout, spec_of(options.data).tokenizer))


def weights_named(
    binding: str, name: str, checkpoint: Checkpoint, layout: Layout
) -> tuple[StoredRun, str]:
    """The run or the export, and how to speak of it."""
    folder, step = run_and_step(name)
    if not folder.has_weights():
        raise UsageError(f"{binding} is {name}, which has no weights. Name a run or an export.")
    run = StoredRun.open(folder, layout, step or checkpoint)
    return run, f"{folder.path} at step {run.record.step}"


class Pretrained:
    """The run, the export or the pretrained model that Trainer.init_from names."""

    def __init__(self, options: Options, layout: Layout) -> None:
        self._options, self._layout, self._skip = options, layout, as_list(options.init_skip)
        name = str(options.init_from)
        self._source: BaseModel | StoredRun
        if name.startswith(hub.PREFIX):
            self._source = fetch_config(name)
            self._origin = self._source.name
        else:
            checkpoint = options.init_checkpoint
            self._source, self._origin = weights_named(
                "Trainer.init_from", name, checkpoint, layout
            )

    def vocabulary(self) -> Artifacts:
        """The weights mean nothing with other numbers for tokens or classes, so the new run
        takes these."""
        kept, source = self._tokenizer_files(), self._source
        if not isinstance(source, StoredRun) or not (names := labels.names_in(source.artifacts)):
            return kept
        stored = source.variables().params

        def is_loaded(path: str) -> bool:
            return path in stored and not any(covers(pattern, path) for pattern in self._skip)

        return {**kept, **class_names.inherited(self._options, names, kept, is_loaded)}

    def _tokenizer_files(self) -> Artifacts:
        tokenizer = spec_of(self._options.data).tokenizer
        if tokenizer is None or TOKENIZER in self._skip:
            return {}
        if isinstance(self._source, BaseModel):
            if not isinstance(tokenizer, PretrainedTokenizer):
                raise _other_tokenizer(
                    f"@PretrainedTokenizer() of {self._source.requested}", tokenizer
                )
            is_its_own = hub.absolute(tokenizer.path) == self._source.requested
            return tokenizer_files(self._source, tokenizer) if is_its_own else {}
        kept, theirs = self._source.artifacts, other_bindings(self._options, self._source)
        files = set(kept) - {labels.FILE_NAME}
        if theirs is not None or files != {tokenizer.file_name} - {""}:
            raise _other_tokenizer(theirs or min(files, default="bytes"), tokenizer)
        return {file: kept[file] for file in files}

    def load(self, wanted: Variables) -> tuple[Variables, str]:
        """Those of the `wanted` variables that it has, by name; and a summary of them."""
        ours, theirs = loadable(wanted), loadable(self._variables(wanted))
        patterns = [pattern for pattern in self._skip if pattern != TOKENIZER]
        loaded = (ours.keys() & theirs.keys()) - matching(
            "Trainer.init_skip", patterns, ours | theirs
        )
        if wrong := sorted(path for path in loaded if ours[path].shape != theirs[path].shape):
            path, layers = wrong[0], sorted({path.rpartition("/")[0] or path for path in wrong})
            raise UsageError(
                f"Trainer.init_from has '{path}' as {list(theirs[path].shape)}, but this model "
                f"needs {list(ours[path].shape)} ({len(wrong)} differ). Use the same sizes, or "
                f"reinitialise those with Trainer.init_skip = {[*self._skip, *layers[:4]]}."
            )
        if not loaded:
            raise UsageError(
                "Trainer.init_from has no variable to load into this model. Use the same model."
            )
        params, state = (
            as_wanted(self._options, {k: theirs[k] for k in arrays if k in loaded}, arrays)
            for arrays in (wanted.params, wanted.state)
        )
        summary = (
            f"Starting from the weights of {self._origin}, "
            "with a fresh optimizer, at step 0.\n"
            f"  loaded   {_listed(loaded, ours)}\n"
            f"  skipped  {_listed(theirs.keys() - loaded, theirs)}\n"
            f"  new      {_listed(ours.keys() - loaded, ours)}"
        )
        return Variables(params, state), summary

    def _variables(self, wanted: Variables) -> Variables:
        if isinstance(self._source, StoredRun):
            return lora.merged(self._source.variables())
        if found := differences(self._options.model, self._source):
            self._require_chosen(found, self._source)
        dtypes = {path: x.dtype for path, x in wanted.params.items()}
        return read_variables(self._source, self._layout, dtypes)

    def _require_chosen(self, found: dict[str, str], base: BaseModel) -> None:
        """To change the architecture is the user's choice. To forget a part of it isn't."""
        model = body_of(self._options.model)
        chosen = {k for k, x in defaults_of(type(model)).items() if getattr(model, k) != x}
        with contextlib.suppress(ValueError):  # Gin knows no model until a config is loaded.
            chosen |= gin.get_bindings(type(model), resolve_references=False).keys()
        if forgotten := [line for option, line in found.items() if option not in chosen]:
            raise UsageError(
                f"{base.requested} was trained as another model: by default, "
                f"{'; '.join(forgotten[:4])}. Bind each to the value that you mean, or set "
                "Trainer.model = @PretrainedLM()."
            )
        say(f"{base.requested} was trained as another model: {'; '.join(found.values())}.")


def other_bindings(options: Options, run: StoredRun) -> str | None:
    """The run's, if it has any, for the options of the data's tokenizer that differ. None if no
    option does."""
    name, theirs = type(spec_of(options.data).tokenizer).__name__, run.record.settings
    changes = settings_of(options).changes_since(run.record)
    if not (changed := [x for x in changes if x.startswith(f"{name}.")]):
        return None
    return ", ".join(f"{x} = {theirs[x]}" for x in changed if x in theirs)


def _other_tokenizer(theirs: str, ours: Any) -> UsageError:
    return UsageError(
        f"Trainer.init_from was trained with another tokenizer ({theirs}) than {ours}. "
        f"Use the same, or list '{TOKENIZER}' and the layers that read or score tokens in "
        "Trainer.init_skip."
    )


def loadable(variables: Variables) -> ByPath:
    """Without controls, such as dropout rates, which the new config sets."""
    state = {path: x for path, x in variables.state.items() if path not in variables.constants}
    return variables.params | state


def as_wanted(options: Options, found: ByPath, wanted: ByPath) -> ByPath:
    """In the `wanted` types. The nearest bfloat16 to a pretrained model's tuned weight is mostly
    the untuned one, so those are rounded up or down at random, as in an export."""

    def cast(path: str, x: jax.Array) -> jax.Array:
        if options.base_models and (x.dtype, wanted[path].dtype) == (jnp.float32, jnp.bfloat16):
            return _halved_at_random(x, np.uint32(zlib.crc32(path.encode())))
        return x.astype(wanted[path].dtype)

    return {path: cast(path, x) for path, x in found.items()}


@jax.jit
def _halved_at_random(x: jax.Array, seed: Any) -> jax.Array:
    bits = jax.random.bits(jax.random.key(seed), x.shape, jnp.uint32)
    return rounded_at_random(x, jnp.bfloat16, lambda n: bits % 2**n)


def _listed(paths: Collection[str], among: Collection[str]) -> str:
    """Each by the shortest start of its path that covers nothing else."""

    others = [other for other in among if other not in paths]

    def start(path: str) -> str:
        parts = path.split("/")
        starts = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next((s for s in starts if not any(o.startswith(f"{s}/") for o in others)), path)

    names = sorted(set(map(start, paths)))
    if len(names) > 8:
        names = sorted({re.sub(r"/\d+/", "/*/", name) for name in names})
    more = f" and {len(names) - 4} more" if len(names) > 4 else ""
    return f"{len(paths)} arrays: {', '.join(names[:4])}{more}" if paths else "nothing"
