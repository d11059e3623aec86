"""`Trainer.init_from`: starting with the weights of another run."""

from collections.abc import Collection

from ginrail.core import Variables
from ginrail.core.frame import Arrays
from ginrail.data import labels
from ginrail.data.mixture import leading
from ginrail.data.tokenizers import Kept
from ginrail.errors import UsageError
from ginrail.training.devices import Layout
from ginrail.training.patterns import matching
from ginrail.training.recipe import Recipe
from ginrail.training.run_folder import RunFolder
from ginrail.training.settings import settings_of
from ginrail.training.stored import weights_in

# In Trainer.init_skip, it stands for the vocabulary.
TOKENIZER = "tokenizer"


class Donor:
    """The run or export that Trainer.init_from names."""

    def __init__(self, recipe: Recipe, layout: Layout) -> None:
        self._recipe, self._folder = recipe, RunFolder(recipe.init_from)
        checkpoint, path = recipe.init_checkpoint, self._folder.path
        if path.parent.name == "checkpoints" and path.name.isdecimal():
            checkpoint, self._folder = int(path.name), RunFolder(path.parent.parent)
        if not self._folder.has_weights():
            raise UsageError(
                f"Trainer.init_from is {path}, which has no weights. Name a run or an export."
            )
        state, self._record = weights_in(self._folder, layout, checkpoint)
        self._variables = state.averaged()
        self._skip = [recipe.init_skip] if isinstance(recipe.init_skip, str) else recipe.init_skip

    def vocabulary(self) -> Kept:
        """The weights mean nothing with other token numbers, so the new run takes these."""
        tokenizer = getattr(leading(self._recipe.data), "tokenizer", None)
        if tokenizer is None or TOKENIZER in self._skip:
            return {}
        name, kept = type(tokenizer).__name__, self._folder.kept()
        ours, theirs = (
            {key: value for key, value in settings.items() if key.startswith(f"{name}.")}
            for settings in (settings_of(self._recipe), self._record.settings)
        )
        files = set(kept) - {labels.FILE_NAME}
        if ours != theirs or files != {tokenizer.file_name} - {""}:
            other = ", ".join(f"{k} = {v}" for k, v in theirs.items()) or min(
                files, default="bytes"
            )
            raise UsageError(
                f"Trainer.init_from was trained with another tokenizer ({other}) than {tokenizer}. "
                f"Use the same, or list '{TOKENIZER}' and the layers that read or score tokens in "
                "Trainer.init_skip."
            )
        return {file: kept[file] for file in files}

    def gift(self, wanted: Variables) -> tuple[Variables, str]:
        """Those of the `wanted` variables that it has, by name; and an account of them."""
        ours, theirs = _learnt(wanted), _learnt(self._variables)
        patterns = [pattern for pattern in self._skip if pattern != TOKENIZER]
        loaded = (ours.keys() & theirs.keys()) - matching(
            "Trainer.init_skip", patterns, ours | theirs
        )
        if wrong := sorted(path for path in loaded if ours[path].shape != theirs[path].shape):
            path, layers = wrong[0], sorted({path.rpartition("/")[0] or path for path in wrong})
            raise UsageError(
                f"Trainer.init_from has '{path}' as {list(theirs[path].shape)}, but this model "
                f"needs {list(ours[path].shape)} ({len(wrong)} differ). Use the same sizes, or "
                f"start those anew with Trainer.init_skip = {[*self._skip, *layers[:4]]}."
            )
        if not loaded:
            raise UsageError(
                "Trainer.init_from has no variable to load into this model. Use the same model."
            )
        params, state = (
            {path: theirs[path].astype(x.dtype) for path, x in arrays.items() if path in loaded}
            for arrays in (wanted.params, wanted.state)
        )
        account = (
            f"Starting from the weights of {self._folder.path} at step {self._record.step}, "
            "with a fresh optimizer, at step 0.\n"
            f"  loaded   {_listed(loaded, ours)}\n"
            f"  skipped  {_listed(theirs.keys() - loaded, theirs)}\n"
            f"  new      {_listed(ours.keys() - loaded, ours)}"
        )
        return Variables(params, state), account


def _learnt(variables: Variables) -> Arrays:
    """Without controls, such as dropout rates, which the new config sets."""
    state = {path: x for path, x in variables.state.items() if path not in variables.constants}
    return variables.params | state


def _listed(paths: Collection[str], among: Collection[str]) -> str:
    """Each by the shortest start of its path that covers nothing else."""

    def start(path: str) -> str:
        parts, others = path.split("/"), [other for other in among if other not in paths]
        starts = ("/".join(parts[:end]) for end in range(1, len(parts) + 1))
        return next((s for s in starts if not any(o.startswith(f"{s}/") for o in others)), path)

    names = sorted(set(map(start, paths)))
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"{len(paths)} arrays: {', '.join(names[:8])}{more}" if paths else "nothing"
