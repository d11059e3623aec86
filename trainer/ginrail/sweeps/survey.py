"""Before any trial starts: one pass over the settings, to see that they can be ranked, and how."""

import itertools
from dataclasses import replace

import numpy as np

from ginrail.base.direction import agreed_direction
from ginrail.base.errors import UsageError
from ginrail.base.user_code import explained
from ginrail.config import registry
from ginrail.config.reading import read_flag
from ginrail.data.interface import spec_of
from ginrail.data.loading.indexed import fingerprint
from ginrail.data.loading.sources import HostShard
from ginrail.runs.basis import Basis, Difference, named_set, stated_directions, written_out
from ginrail.runs.record import digests
from ginrail.sweeps.display import describe_setting
from ginrail.sweeps.experiment import Experiment, scored_by
from ginrail.sweeps.search.space import Setting, Space
from ginrail.training import EarlyStopping, Trainer
from ginrail.training.held_out import sets_of
from ginrail.training.trained_on import TrainedOn

# So many held-out examples tell one data set from another.
_SAMPLE = 256
_ADVICE = {
    Difference.FUNCTION: "Rank by one of Trainer.metrics that all compute alike, as in "
    "`metric: accuracy`.",
    Difference.SUBSET: "Give all the same Trainer.eval_examples, and a set that none trains on or "
    "leaves long questions out of.",
    Difference.TOKENIZER: "Put `metric: bits_per_byte` in the sweep file, and that in "
    "Trainer.metrics.",
    Difference.DATA: "Rank by one of Trainer.eval_sets, as in `metric: wiki/loss`. If these are "
    "the same examples in another form, pass --accept_changes.",
}


def surveyed(experiment: Experiment, accept_other_data: bool) -> Experiment:
    """With what the config says of the metric's direction, and of stopping early."""
    space, metric = experiment.space, experiment.space.metric
    for key in {read_flag(flag).key for flag in experiment.flags} & space.varied:
        raise UsageError(f"--gin.{key} sets what the sweep varies. Drop the flag.")
    bases: dict[Basis, Setting] = {}
    scored: dict[str, tuple[str, dict[str, str], str]] = {}
    directions: set[bool] = set()
    for setting in space.landmarks():
        config, trainer = experiment.built(setting)
        bindings = {key: repr(binding.value) for key, binding in config.bindings.items()}
        directions |= stated_directions(metric, bindings)
        if any(isinstance(x, EarlyStopping) for x in trainer.callbacks):
            space = replace(space, is_by_best=True)
        data = written_out(f"{bindings['Trainer.data']} {named_set(metric, bindings)}", bindings)
        if config.modules:  # The user's data may call any of their configurables.
            data += repr({k: x for k, x in setting.items() if not _is_of_library(k)})
        if data not in scored:
            scored[data] = _held_out(trainer, metric)
        examples, files, omission = scored[data]
        basis = Basis.of(metric, bindings, examples, _subset(trainer, metric), files, omission)
        bases.setdefault(basis, setting)
    space = space if space.is_direction_stated else _with_direction(space, directions)
    for (one, first), (other, second) in itertools.combinations(bases.items(), 2):
        difference = one.difference(other)
        if difference and not (accept_other_data and difference is Difference.DATA):
            raise UsageError(
                f"'{metric}' can't rank {describe_setting(first)} against "
                f"{describe_setting(second)}, since they have different {difference}. "
                + _ADVICE[difference]
            )
    return replace(experiment, space=_for_population(space, trainer) if space.population else space)


def _for_population(space: Space, trainer: Trainer) -> Space:
    if space.is_by_best:
        raise UsageError("All of a population's members train to the end. Drop EarlyStopping.")
    if trainer.branch_from:
        raise UsageError("A population starts at step 0. Name its weights in Trainer.init_from.")
    if trainer.length_option == "steps" and trainer.eval_every >= trainer.steps:
        raise UsageError(
            f"A population changes at evaluations, and has none before step {trainer.steps}, its "
            "last. Lower Trainer.eval_every."
        )
    (seed,) = space.seeds
    return replace(space, population_seed=trainer.seed if seed is None else seed)


def _with_direction(space: Space, stated: set[bool]) -> Space:
    if (is_rising := agreed_direction(space.metric, stated)) is None:
        raise UsageError(
            f"Nothing settles whether a higher '{space.metric}' is better. Add "
            "`direction: maximize` or `direction: minimize` to the sweep file."
        )
    return replace(space, direction="maximize" if is_rising else "minimize")


def _subset(trainer: Trainer, metric: str) -> int | None:
    if not metric.startswith("generated/"):
        return trainer.eval_examples
    return next(filter(None, (getattr(x, "examples", 0) for x in trainer.callbacks)), None)


def _held_out(trainer: Trainer, metric: str) -> tuple[str, dict[str, str], str]:
    """Digests of what the metric scores, of the tokenizer's files, and of what is left out."""
    with explained("The data can't be loaded", always=False):
        splits = trainer.data.load({})
        # A named set is scored without what the run trains on.
        trained = TrainedOn.of(splits) if "/" in metric else TrainedOn()
        held_out = scored_by(metric, sets_of(trainer, splits, trained))
        batches = replace(held_out, limit=_SAMPLE).batches(HostShard(32)) if held_out else ()
        # A language model's inputs are its targets, but for their padding.
        is_text = spec_of(trainer.data).task == "language modelling"
        arrays = (
            np.asarray(x)
            for batch in batches
            for x in (batch.target[batch.mask != 0], *(() if is_text else batch.inputs))
        )
        return fingerprint(arrays), digests(splits.kept), held_out.omission if held_out else ""


def _is_of_library(key: str) -> bool:
    name = key.rpartition("/")[2].rpartition(".")[0]
    return name == "Trainer" or name in registry.LIBRARY
