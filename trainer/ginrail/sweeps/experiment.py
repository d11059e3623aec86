"""A sweep's config and flags, checked with each value before any trial starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ginrail.config.loading import Config, load
from ginrail.config.reading import read_flag
from ginrail.data.interface import load as load_splits
from ginrail.direction import is_higher_better
from ginrail.errors import UsageError, did_you_mean
from ginrail.ranges import Trait
from ginrail.sweeps.space import Setting, Space
from ginrail.training import Trainer
from ginrail.training.held_out import load_data, named_sets
from ginrail.training.settings import config_text
from ginrail.training.startup.dependencies import code_digests
from ginrail.user_code import explained

FINGERPRINT, EVAL_SET = "the data's fingerprint", "the evaluation set's fingerprint"


@dataclass(frozen=True)
class Experiment:
    space: Space
    configs: Sequence[str]
    flags: Sequence[str]
    data: str | None

    def checked_definition(self) -> dict[str, str]:
        """The search space, the bindings that all trials share, and the data's fingerprint."""
        for key in {read_flag(flag).key for flag in self.flags} & set(self.varied()):
            raise UsageError(f"--gin.{key} sets what the sweep varies. Drop the flag.")
        settings = list(self.space.landmarks())
        for setting in settings[::-1]:
            config, trainer = self._built(setting)
        splits = load_data(trainer.data, {})
        if splits.eval is None and self.space.metric in ("loss", *trainer.metrics):
            raise UsageError("The data has no held-out split to compare trials on. Give it one.")
        definition = self._shared(config) | self.space.described()
        return definition | {FINGERPRINT: splits.fingerprint} | self.eval_set_fingerprint()

    def with_direction_of_config(self) -> "Experiment":
        """If the sweep file states none, and the config does for this metric."""
        _, trainer = self._built(next(self.space.landmarks()))
        if self.space.is_direction_stated or trainer.best_metric != self.space.metric:
            return self
        is_rising = is_higher_better(self.space.metric, trainer.higher_is_better)
        return replace(
            self, space=replace(self.space, direction="maximize" if is_rising else "minimize")
        )

    def shared_bindings(self) -> dict[str, str]:
        """As the config files have them now."""
        return self._shared(self._built(next(self.space.landmarks()))[0])

    def fingerprint(self) -> str:
        """Of the data as it is now."""
        _, trainer = self._built(next(self.space.landmarks()))
        with explained("The data can't be loaded", always=False):
            return load_splits(trainer.data, {}).fingerprint

    def eval_set_fingerprint(self) -> dict[str, str]:
        """As it is now, if the metric comes from one of `Trainer.eval_sets`."""
        if "/" not in self.space.metric:
            return {}
        _, trainer = self._built(next(self.space.landmarks()))
        with explained("The data can't be loaded", always=False):
            sets = named_sets(trainer, load_splits(trainer.data, {}).kept, None)
        scored = next((x for x in sets if self.space.metric.startswith(x.prefix)), None)
        return {EVAL_SET: scored.splits.fingerprint} if scored else {}

    def code(self) -> dict[str, str]:
        """A digest of each of the user's modules, as its file is now."""
        return code_digests(self._built(next(self.space.landmarks()))[0].modules)

    def config_text(self, setting: Setting, seed: int | None) -> str:
        """All of a trial's config, in one file."""
        self._built(setting | ({} if seed is None else {"Trainer.seed": str(seed)}))
        return config_text()

    def varied(self) -> list[str]:
        return [*self.space.places, *([] if self.space.seeds == [None] else ["Trainer.seed"])]

    def _shared(self, config: Config) -> dict[str, str]:
        return {k: x for k, x in portable_bindings(config).items() if k not in self.varied()}

    def _built(self, setting: Setting) -> tuple[Config, Trainer]:
        own = [
            replace(read_flag(f"{key}={value}"), where=self.space.places.get(key, "seeds"))
            for key, value in setting.items()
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
        return config, trainer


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
    if metric not in names and not is_of_set and not trainer.callbacks:
        names += [f"{name}/loss" for name in sets]
        hint = did_you_mean(metric, names) or f" It has {', '.join(names)}."
        raise UsageError(f"The config evaluates no metric '{metric}'.{hint}")
