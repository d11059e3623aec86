"""The first weights of companions, and of pretrained models within a user's own."""

from collections.abc import Iterator

from ginrail.base.errors import UsageError
from ginrail.core import Variables
from ginrail.core.frame import ByPath
from ginrail.core.shards import moved
from ginrail.data.datasets import labels
from ginrail.data.datasets.mixture import has_chats
from ginrail.data.interface import spec_of
from ginrail.data.tokenizers import Artifacts, PretrainedTokenizer
from ginrail.data.tokenizers.chat import ChatFormat
from ginrail.data.tokenizers.interface import vocabulary_of
from ginrail.huggingface.importing import (
    PretrainedLM,
    fetch_config,
    read_variables,
    tokenizer_files,
)
from ginrail.layers import lora
from ginrail.parallel.layouts import Layout
from ginrail.runs.state import COMPANIONS, companion_prefix
from ginrail.training.objectives.base import companions_in
from ginrail.training.options import Options
from ginrail.training.settings import model_changes
from ginrail.training.startup.pretrained import as_wanted, loadable, other_bindings, weights_named
from ginrail.training.step.compiled import CompiledSteps

# Two tokenizers that give this the same numbers are taken to be the same.
_PROBE = "The 12 quick foxes didn't jump:\n\tdef naïve(x): return x ** 2  # 你好, мир"
_EXCHANGE = [{"role": role, "content": "Hello"} for role in ("user", "assistant")]


class OtherWeights:
    def __init__(self, options: Options, layout: Layout) -> None:
        self._options, self._layout = options, layout
        self._companions = companions_in(options.objective)
        self._runs = {
            name: weights_named("Companion.init_from", x.init_from, x.init_checkpoint, layout)
            for name, x in self._companions.items()
            if x.init_from
        }

    def artifacts(self) -> Artifacts:
        """A teacher's outputs mean nothing with other numbers for tokens or classes. A tokenizer
        that is set otherwise than the teacher's makes its own files, which must then be equal."""
        return {
            name: content
            for run, _ in self._runs.values()
            for name, content in run.artifacts.items()
            if name == labels.FILE_NAME or other_bindings(self._options, run) is None
        }

    def load(self, steps: CompiledSteps, given: Variables) -> list[str]:
        """Adds to what is `given` already, and says from where."""
        wanted, lines = steps.shapes.variables, []
        shapes = loadable(wanted)
        for prefix, origin, found in self._sources(steps, given):
            taken = {
                path: found[path]
                for path, x in shapes.items()
                if path in found and found[path].shape == x.shape and path not in given.params
            }
            taken = as_wanted(self._options, taken, shapes)
            given.params.update({k: x for k, x in taken.items() if k in wanted.params})
            given.state.update({k: x for k, x in taken.items() if k in wanted.state})
            what = prefix.replace(COMPANIONS, "companion ").rstrip("/") or "the model"
            lines.append(f"The weights of {what} are those of {origin}.")
        for name in self._companions.keys() - set(steps.options.copies):
            own = moved(shapes, companion_prefix(name), "")
            if absent := own.keys() - moved(loadable(given), companion_prefix(name), "").keys():
                raise UsageError(
                    f"The companion '{name}' has no weights for '{min(absent)}' of shape "
                    f"{list(own[min(absent)].shape)}. Name a run of that model in "
                    "Companion.init_from."
                )
        return lines

    def _sources(self, steps: CompiledSteps, given: Variables) -> Iterator[tuple[str, str, ByPath]]:
        """Each one's prefix, its origin, and its arrays under that prefix."""
        artifacts, wanted = steps.options.artifacts, steps.shapes.variables.params
        for name, (run, origin) in self._runs.items():
            self._require_fit(name, artifacts)
            prefix = companion_prefix(name)
            yield prefix, origin, moved(loadable(lora.merged(run.variables())), "", prefix)
        copies = tuple(map(companion_prefix, steps.options.copies))
        for prefix, model in steps.traced.structure.pretrained.items():
            if prefix.startswith(copies) or f"{prefix}embedding/table" in given.params:
                continue
            base = fetch_config(model.name)
            self._require_tokenizer(model, artifacts, prefix.startswith(COMPANIONS))
            dtypes = {path: x.dtype for path, x in moved(wanted, prefix, "").items()}
            params = read_variables(base, self._layout, dtypes).params
            yield prefix, base.name, moved(params, "", prefix)

    def _require_fit(self, name: str, artifacts: Artifacts) -> None:
        (run, origin), tokenizer = self._runs[name], spec_of(self._options.data).tokenizer
        model = self._companions[name].model or self._options.model
        model = model.decoder() if isinstance(model, PretrainedLM) else model
        if changes := model_changes(model, run.record):
            raise UsageError(
                f"The companion '{name}' isn't the model of {origin}: {'; '.join(changes[:4])}. "
                "Give Companion.model that run's bindings, under a scope such as teacher/."
            )
        files = run.artifacts.keys() - {labels.FILE_NAME}
        has_other_files = tokenizer is not None and files != {tokenizer.file_name} - {""}
        if has_other_files or any(artifacts.get(k, x) != x for k, x in run.artifacts.items()):
            theirs = other_bindings(self._options, run)
            raise UsageError(
                f"The companion '{name}', from {origin}, has other tokens or classes than this "
                f"run's data. Use that run's tokenizer{f', with {theirs}' if theirs else ''}."
            )

    def _require_tokenizer(
        self, model: PretrainedLM, artifacts: Artifacts, is_companion: bool
    ) -> None:
        if (tokenizer := spec_of(self._options.data).tokenizer) is None:
            return
        base, ours = fetch_config(model.name), vocabulary_of(tokenizer, artifacts, "It")
        theirs = vocabulary_of(PretrainedTokenizer(model.name), tokenizer_files(base), "It")

        def differs(text: str) -> bool:
            return list(ours.encode(text)) != list(theirs.encode(text))

        if differs(_PROBE):
            raise UsageError(
                f"{model.name} was trained with another tokenizer than the data's {tokenizer}. "
                "Give the data @PretrainedTokenizer() of that name."
            )
        # A frozen model can't learn a token. The run's own base is only where the run began.
        if is_companion and base != self._options.base_model:
            added = tokenizer.all_added if isinstance(tokenizer, PretrainedTokenizer) else ()
            turns = ChatFormat(ours).render(_EXCHANGE) if has_chats(self._options.data) else ""
            if unknown := next(filter(differs, [*added, *turns.split()]), None):
                raise UsageError(
                    f"{model.name} lacks the data's token in {unknown!r}, and would never predict "
                    "it. Use a model that has it, or a chat template and tokens that both know."
                )
