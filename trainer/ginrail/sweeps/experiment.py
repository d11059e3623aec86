"""A sweep's config and flags, as they are now, with any of its settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ginrail.base.errors import UsageError, did_you_mean
from ginrail.base.ranges import Trait
from ginrail.base.user_code import explained
from ginrail.config.loading import Config, load
from ginrail.config.reading import read_files, read_flag
from ginrail.config.statements import Binding
from ginrail.data.loading.sources import Splits
from ginrail.sweeps.definition import EVAL_SET, FINGERPRINT, Definition
from ginrail.sweeps.search.formulas import Derivation
from ginrail.sweeps.search.space import Setting, Space
from ginrail.training import Trainer
from ginrail.training.held_out import HeldOut, load_data, sets_of
from ginrail.training.options import BUDGETS
from ginrail.training.settings import config_text
from ginrail.training.trained_on import TrainedOn


@dataclass(frozen=True)
class Experiment:
    space: Space
    configs: Sequence[str]
    flags: Sequence[str]
    data: str | None

    def built(self, setting: Setting | None = None) -> tuple[Config, Trainer]:
        """The first setting stands for what all of them share."""
        setting = self._derivation.completed(setting or next(self.space.landmarks()))
        own = [
            replace(read_flag(f"{key}={value}"), where=self._place_of(key))
            for key, value in setting.items()
            if not self._is_only_for_formulas(key)
        ]
        config = load(self.configs, [*self.flags, *own], self.data)
        # Unlike a base file's binding, a swept one is never excused for being idle.
        for binding in own:
            if not any(used.where == binding.where for used in config.bindings.values()):
                raise UsageError(
                    f"{binding.where}: {binding.key} has no effect with {setting}. Bind it in "
                    "the config, where a trial may leave it unused, or sweep it apart."
                )
        trainer = config.trainer(output_dir="unused")
        _require_metric(self.space.metric, trainer)
        self._require_length(setting, trainer)
        return config, trainer

    def config_text(self, setting: Setting, seed: int | None) -> str:
        """All of a trial's config, in one file."""
        self.built(setting | ({} if seed is None else {"Trainer.seed": str(seed)}))
        return config_text()

    def definition(self) -> Definition:
        _, trainer = self.built()
        splits = load_data(trainer.data, {})
        if splits.eval is None and self.space.metric in ("loss", *trainer.metrics):
            raise UsageError("The data has no held-out split to compare trials on. Give it one.")
        fingerprints = {FINGERPRINT: splits.fingerprint} | self.eval_set_fingerprint()
        return Definition(self.shared_bindings(), self.space.described(), fingerprints)

    def shared_bindings(self) -> dict[str, str]:
        bindings = portable_bindings(self.built()[0])
        return {key: x for key, x in bindings.items() if key not in self.space.varied}

    def fingerprint(self) -> str:
        return splits_of(self.built()[1].data, {}).fingerprint

    def eval_set_fingerprint(self) -> dict[str, str]:
        """If the metric comes from one of `Trainer.eval_sets`."""
        if "/" not in self.space.metric:
            return {}
        _, trainer = self.built()
        sets = sets_of(trainer, splits_of(trainer.data, {}), TrainedOn())
        scored = scored_by(self.space.metric, sets)
        return {EVAL_SET: scored.splits.fingerprint} if scored and scored.prefix else {}

    @cached_property
    def _written(self) -> dict[str, str]:
        """The config's values, unchecked: it may be whole only with a setting."""
        statements = [*read_files(self.configs), *map(read_flag, self.flags)]
        return {
            re.sub(r"(\w+\.)+(?=\w+\.\w+$)", "", x.key): repr(x.value)  # Without its module.
            for x in statements
            if isinstance(x, Binding)
        }

    @cached_property
    def _derivation(self) -> Derivation:
        return Derivation(self.space.derived, list(self.space.places), self._written)

    def _place_of(self, key: str) -> str:
        return self.space.places.get(key, "seeds" if key == "Trainer.seed" else "an earlier sweep")

    def _is_only_for_formulas(self, key: str) -> bool:
        if "." in key or not any(key in x.values() for x in self._derivation.inputs.values()):
            return False
        values = [*self._written.values(), *self.space.described().values()]
        return not any(re.search(rf"%{re.escape(key)}\b", value) for value in values)

    def _require_length(self, setting: Setting, trainer: Trainer) -> None:
        """Only one of the steps and the budgets counts, so nothing may rest on another."""
        deciding = self._derivation.source_of(f"Trainer.{trainer.length_option}")
        for name in ("steps", *BUDGETS):
            key = self._derivation.source_of(f"Trainer.{name}")
            if name == trainer.length_option:
                continue
            if setting.get(key, "None") != "None":
                raise UsageError(
                    f"{self._place_of(key)}: {key} has no effect, since {deciding} decides how "
                    "long a trial is. Drop one of them."
                )
            for formula, inputs in self._derivation.inputs.items():
                if key in inputs.values():
                    raise formula.error(f"uses {key}, which {deciding} overrules. Use that instead")


def splits_of(data: Any, tokenizer_files: Mapping[str, bytes]) -> Splits:
    """Without the data's warnings, which are told once."""
    with explained("The data can't be loaded", always=False):
        return data.load(tokenizer_files)


def scored_by(metric: str, sets: Sequence[HeldOut]) -> HeldOut | None:
    fitting = [x for x in sets if not x.is_test and metric.startswith(x.prefix)]
    return max(fitting, key=lambda x: len(x.prefix), default=None)


def portable_bindings(config: Config) -> dict[str, str]:
    """All but those that say where something lies."""
    return {
        key: repr(binding.value)
        for key, binding in config.bindings.items()
        if Trait.LOCATION not in config.traits(binding)
    }


def _require_metric(metric: str, trainer: Trainer) -> None:
    """Named evaluation sets log as NAME/..., and a callback may log anything."""
    names, sets = ["loss", *trainer.metrics], list(trainer.eval_sets)
    is_of_set = any(metric.startswith(f"{name}/") for name in sets)
    if metric.startswith("test/") and not is_of_set:
        raise UsageError(
            f"The sweep's metric is '{metric}', but the test split chooses nothing. To let it, set "
            f"{type(trainer.data).__name__}.eval_split = 'test', and drop 'test/' from the name."
        )
    if metric not in names and not is_of_set and not trainer.callbacks:
        names += [f"{name}/loss" for name in sets]
        hint = did_you_mean(metric, names) or f" It has {', '.join(names)}."
        raise UsageError(f"The config evaluates no metric '{metric}'.{hint}")
