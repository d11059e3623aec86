"""The trials of a sweep, in Optuna. A kill between any two lines leaves them in order."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import optuna
from optuna.samplers import RandomSampler, TPESampler
from optuna.trial import FrozenTrial, TrialState

from ginrail.runs.migrations import old_defaults
from ginrail.runs.record import require_known_format
from ginrail.sweeps.definition import Definition
from ginrail.sweeps.population.evolution import next_member
from ginrail.sweeps.results import FORMAT_VERSION, Result, Summary
from ginrail.sweeps.search.space import Setting, Space
from ginrail.sweeps.storage import Storage

# A trial's group, seed and setting, as the study stores them.
_Start = dict[str, Any]
_STATES = {
    "running": TrialState.RUNNING,
    "complete": TrialState.COMPLETE,
    "pruned": TrialState.PRUNED,
    "paused": TrialState.PRUNED,
    "failed": TrialState.FAIL,
}


@dataclass(frozen=True)
class Trial:
    number: int
    setting: Setting
    seed: int | None
    # As in a Result.
    parent: int | None = None
    after: int = 0


class Study:
    """Each setting has a group of trials, one for each seed. `limit` counts the groups."""

    def __init__(self, storage: Storage, space: Space, limit: int | None) -> None:
        self._storage, self._space, self._limit = storage, space, limit
        stopping = space.early_stopping
        with storage.exclusive():
            self._study = optuna.create_study(
                storage=storage.optuna,
                study_name=storage.study_name,
                direction=space.direction,
                pruner=stopping.pruner() if stopping else optuna.pruners.NopPruner(),
                load_if_exists=True,
            )
        self._study_id = storage.optuna.get_study_id_from_name(storage.study_name)

    def agree_on(self, definition: Definition, accept: bool, command: Sequence[str]) -> list[str]:
        """Returns what has changed since the sweep began, or refuses that."""
        with self._storage.exclusive():
            stored = self._study.user_attrs.get("ginrail") or {"format_version": FORMAT_VERSION}
            require_known_format(stored["format_version"], "The sweep's study", FORMAT_VERSION)
            now = {"definition": definition.texts, "defaults": definition.defaults}
            began = stored if self._trials() and "definition" in stored else now
            old = began["definition"], began.get("defaults", old_defaults())
            changes = definition.changes_since(*old)
            if changes and not (accept and definition.may_accept(changes)):
                raise definition.refusal(*old, command)
            forgotten: dict[str, Any] = {"fingerprints": {}} if accept else {}
            self._study.set_user_attr("ginrail", stored | now | forgotten)
        return list(changes.values())

    def fingerprints(self) -> dict[str, int]:
        """Those of the data that trials have been checked against, each with one such trial."""
        return self._study.user_attrs["ginrail"].get("fingerprints", {})

    def code(self) -> dict[str, str]:
        """The digests of the user's files, as they were when last found to compute the same."""
        return self._study.user_attrs["ginrail"].get("code", {})

    def note(self, **findings: Any) -> None:
        with self._storage.exclusive():
            self._study.set_user_attr("ginrail", self._study.user_attrs["ginrail"] | findings)

    def __len__(self) -> int:
        return len(self._trials())

    def take(self, own: Collection[int]) -> Trial | None:
        """An interrupted trial, or else a new one; None if all have an owner or an end."""
        with self._storage.exclusive():
            trials = self._trials()
            for trial in trials:
                is_open = trial.state == TrialState.RUNNING and trial.number not in own
                if is_open and self._storage.claim(trial.number):
                    return self._filled(trial.number)
            is_ours = self._add(trials) and self._storage.claim(len(trials))
            return self._filled(len(trials)) if is_ours else None

    def should_stop(self, number: int, step: int, value: float) -> bool:
        """Notes an evaluation. One that a resumed trial repeats counts once."""
        trial = self._live(number)
        if step not in self._frozen(number).intermediate_values:
            trial.report(value, step)
        return trial.should_prune()

    def end(
        self, number: int, state: str, steps: int, value: float | None, cause: str, **scale: Any
    ) -> None:
        """The `scale` is for sweeps on other machines, which may not see the trial's folder."""
        with self._storage.exclusive():
            trial = self._live(number)
            trial.set_user_attr("end", {"steps": steps, "cause": cause, **scale})
            trial.set_user_attr("is_by_best", self._space.is_by_best)
            self._study.tell(number, value if state == "complete" else None, _STATES[state])
        self._storage.release(number)

    def results(self) -> list[Result]:
        def result(trial: FrozenTrial) -> Result:
            state = next(name for name, state in _STATES.items() if state == trial.state)
            state = "paused" if state == "pruned" and self._space.population else state
            step, latest = max(trial.intermediate_values.items(), default=(0, None))
            end = trial.user_attrs.get("end", {"steps": step, "cause": ""})
            value = None if state == "failed" else latest if trial.value is None else trial.value
            # One that ended before the sweep went by the best has noted its last.
            has_noted_last = state == "complete" and not trial.user_attrs.get("is_by_best")
            if has_noted_last and self._space.is_by_best:
                value = self._space.best_of([value, *trial.intermediate_values.values()])
            return Result(trial.number, state, value, **trial.user_attrs["start"], **end)

        return [result(trial) for trial in self._trials() if "start" in trial.user_attrs]

    def summary(self) -> Summary:
        space = self._space
        return Summary(
            self.results(),
            space.metric,
            space.direction,
            is_checked=True,
            population=space.population,
        )

    def _add(self, trials: list[FrozenTrial]) -> bool:
        """False if none is left. One with fixed parameters is added in one transaction."""
        missing = self._next_member if self._space.population else self._missing
        for params, start in missing(trials):
            template = optuna.trial.create_trial(
                state=TrialState.RUNNING,
                params=params,
                distributions={axis.name: axis.distribution for axis in self._space.axes},
                user_attrs={"start": start},
            )
            self._study.add_trial(template)
            return True
        if has_room := self._space.sampler != "grid" and self._has_room(trials):
            self._study.ask()
        return has_room

    def _has_room(self, trials: list[FrozenTrial]) -> bool:
        """A group has the number of its first trial."""
        groups = {x.user_attrs.get("start", {}).get("group", x.number) for x in trials}
        return len(groups) < self._limit if self._limit else self._space.sampler == "grid"

    def _missing(self, trials: list[FrozenTrial]) -> Iterator[tuple[dict[str, Any], _Start]]:
        """The seeds that a group still lacks, and then the rest of the grid."""
        begun = [(t.params, t.user_attrs["start"]) for t in trials if "start" in t.user_attrs]
        done = {(start["group"], start["seed"]) for _, start in begun}
        names = {axis.name for axis in self._space.axes}
        for params, start in begun:
            for seed in self._space.seeds:
                if (start["group"], seed) not in done and set(params) == names:
                    yield params, start | {"seed": seed}
        if self._space.sampler == "grid" and self._has_room(trials):
            tried = {frozenset(start["setting"].items()) for _, start in begun}
            for params in self._space.grid():
                if frozenset(self._space.setting(params).items()) not in tried:
                    yield params, self._first_of(len(trials), params)

    def _next_member(self, trials: list[FrozenTrial]) -> Iterator[tuple[dict[str, Any], _Start]]:
        if member := next_member(self._space, self.results(), [x.params for x in trials]):
            start = self._first_of(len(trials), member.params)
            if member.parent:
                start |= {"parent": member.parent.trial, "after": member.parent.steps}
            yield member.params, start

    def _first_of(self, group: int, params: dict[str, Any]) -> _Start:
        setting = self._space.setting(params)
        return {"group": group, "seed": self._space.seeds[0], "setting": setting}

    def _filled(self, number: int) -> Trial:
        """Draws what a new trial lacks. Seeded by its number, a restart repeats no earlier draw."""
        if "start" not in self._frozen(number).user_attrs:
            kind = TPESampler if self._space.sampler == "tpe" else RandomSampler
            self._study.sampler = kind(seed=number)
            trial = self._live(number)
            params = {axis.name: axis.suggest(trial) for axis in self._space.axes}
            trial.set_user_attr("start", self._first_of(number, params))
        start = self._frozen(number).user_attrs["start"]
        return Trial(number, **{key: x for key, x in start.items() if key != "group"})

    def _trials(self) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False)

    def _live(self, number: int) -> optuna.Trial:
        return optuna.Trial(self._study, self._id(number))

    def _frozen(self, number: int) -> FrozenTrial:
        return self._storage.optuna.get_trial(self._id(number))

    def _id(self, number: int) -> int:
        return self._storage.optuna.get_trial_id_from_study_id_trial_number(self._study_id, number)
