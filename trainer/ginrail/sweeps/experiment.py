"""A sweep's config and flags, checked with each value before any trial starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ginrail.config.loading import Config, load
from ginrail.config.reading import read_flag
from ginrail.errors import UsageError, did_you_mean
from ginrail.sweeps.space import Setting, Space
from ginrail.training import Trainer
from ginrail.training.rehearsal import loaded
from ginrail.training.starting import config_text


@dataclass(frozen=True)
class Experiment:
    space: Space
    configs: Sequence[str]
    flags: Sequence[str]
    data: str | None

    def checked_definition(self) -> dict[str, str]:
        """The search space, the bindings that all trials share, and the data's fingerprint."""
        for key in {read_flag(flag).key for flag in self.flags} & set(self._varied()):
            raise UsageError(f"--gin.{key} sets what the sweep varies. Drop the flag.")
        settings = list(self.space.landmarks())
        for setting in settings[::-1]:
            config, trainer = self._built(setting)
        if (splits := loaded(trainer.data, {})).eval is None:
            raise UsageError("The data has no held-out split to compare trials on. Give it one.")
        shared = {
            key: repr(binding.value)
            for key, binding in config.bindings.items()
            if key not in self._varied() and not key.endswith(("path", "_dir"))
        }
        return shared | self.space.described() | {"the data's fingerprint": splits.fingerprint}

    def config_text(self, setting: Setting, seed: int | None) -> str:
        """All of a trial's config, in one file."""
        self._built(setting | ({} if seed is None else {"Trainer.seed": str(seed)}))
        return config_text()

    def _varied(self) -> list[str]:
        return [*self.space.places, *([] if self.space.seeds == [None] else ["Trainer.seed"])]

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
                    f"{binding.where}: {binding.key} has no effect with {setting}. List it and "
                    "what it depends on under `together`, or sweep them apart."
                )
        trainer = config.trainer(output_dir="unused")
        metrics = ["loss", *trainer.metrics]
        if self.space.metric not in metrics:
            hint = did_you_mean(self.space.metric, metrics) or f" It has {', '.join(metrics)}."
            raise UsageError(f"The config evaluates no metric '{self.space.metric}'.{hint}")
        return config, trainer
