"""Checking a trial's bindings and data, so that only like is ranked with like."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import NoReturn

from ginrail.config.loading import load
from ginrail.data.interface import load as load_splits
from ginrail.errors import UsageError
from ginrail.parallel.messages import warn
from ginrail.paths import as_path, unused_path, write_whole
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import changes_between
from ginrail.sweeps.experiment import EVAL_SET, FINGERPRINT, Experiment, portable_bindings
from ginrail.sweeps.results import folder_of
from ginrail.sweeps.study import Study, Trial
from ginrail.user_code import explained

# Kept, so that a trial goes on with the config that it began with.
TRIAL_CONFIG = "trial.gin"
# If a sweep varies its data, so many of the latest variants are loaded again when a new one shows.
RECHECKED = 8


@dataclass
class Comparability:
    experiment: Experiment
    # As it was when this command began.
    definition: dict[str, str]
    study: Study
    folder: Path
    accept_changes: bool
    _shared: dict[str, str] = field(init=False)
    _code: dict[str, str] = field(init=False)
    _can_check_data: bool = True

    def __post_init__(self) -> None:
        of_space = {*self.experiment.space.described(), FINGERPRINT, EVAL_SET}
        self._shared = {k: x for k, x in self.definition.items() if k not in of_space}
        self._code = self.experiment.code()
        if self.experiment.fingerprint() != self.definition[FINGERPRINT]:
            self.stop_checking_data()

    def stop_checking_data(self) -> None:
        """For data such as a user's unseeded random arrays, in which a change can't be told."""
        self._can_check_data = False
        warn("The data differs each time that it is loaded, so each trial has its own. Seed it.")

    def require_same_config(self) -> None:
        """Each trial's config is made from the files as they are when it starts."""
        if changes := changes_between(self._shared, self.experiment.shared_bindings()):
            _refuse(f"The config has changed since the sweep began:\n{_listed(changes)}")
        before, self._code = self._code, self.experiment.code()
        if edited := changes_between(before, self._code):
            warn(f"Your code has changed, and new trials run it as it is now: {', '.join(edited)}.")

    def require_same_eval_set(self, number: int) -> None:
        """When a trial ends. A run doesn't note which `Trainer.eval_sets` it was scored on."""
        if not self._can_check_data or EVAL_SET not in self.definition:
            return
        before = {EVAL_SET: self.definition[EVAL_SET]}
        if changes := changes_between(before, self.experiment.eval_set_fingerprint()):
            self.set_aside(number)
            _refuse(f"The data has changed since the sweep began:\n{_listed(changes)}")

    def require_same_data(self) -> None:
        if not self._can_check_data:
            return
        before, now = self.definition[FINGERPRINT], self.experiment.fingerprint()
        for noted, number in list(self.study.fingerprints().items())[-RECHECKED:]:
            if before == now:
                before, now = noted, self._fingerprint_now(number) or noted
        if before != now:
            _refuse(
                "The data has changed since the sweep began, so its trials can't be compared:\n"
                f"  {FINGERPRINT}: {before} -> {now}\n"
            )

    def prepared_config(self, trial: Trial, text: str | None) -> Path:
        """Writes the trial's config, or checks that what its folder holds is this trial's."""
        config = self._run(trial.number) / TRIAL_CONFIG
        if config.exists():
            self._require_bindings(trial, config, text)
            if not self.accept_changes and not self.has_right_data(trial.number):
                self.set_aside(trial.number)
        elif any(not entry.name.startswith(".") for entry in config.parent.glob("*")):
            raise UsageError(f"{config.parent} isn't a trial of this sweep. Move it away.")
        if not config.exists() and text is not None:
            config.parent.mkdir(parents=True, exist_ok=True)
            write_whole(as_path(config), text.encode())
        return config

    def has_right_data(self, number: int) -> bool:
        """False if the trial alone had other data. If the sweep's has changed, it raises."""
        if not self._can_check_data:
            return True
        used = RunFolder(self._run(number)).description().get("data_fingerprint")
        if used in (None, self.definition[FINGERPRINT]) or used in self.study.fingerprints():
            return True
        # A setting can change the fingerprint too, as a swept path or tokenizer does.
        self.require_same_data()
        if used != self._fingerprint_now(number):
            return False
        self.study.note_fingerprint(used, number)
        return True

    def set_aside(self, number: int) -> None:
        run = self._run(number)
        aside = Path(unused_path(as_path(run.with_name(f"{run.name}-other-data"))))
        run.rename(aside)
        run.mkdir()
        write_whole(as_path(run / TRIAL_CONFIG), (aside / TRIAL_CONFIG).read_bytes())
        warn(f"Trial {number} had other data, and must begin again. That run is {aside}.")

    def _require_bindings(self, trial: Trial, config: Path, text: str | None) -> None:
        if text is None or config.read_bytes() == text.encode():
            return
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, TRIAL_CONFIG).write_bytes(text.encode())
            both = [load(file) for file in (config, Path(scratch, TRIAL_CONFIG))]
        varied = self.experiment.varied()
        # A swept path counts, though no other does.
        found, wanted = (
            portable_bindings(x) | {k: repr(b.value) for k, b in x.bindings.items() if k in varied}
            for x in both
        )
        changes = changes_between(found, wanted)
        is_other = bool(set(changes) & set(varied))
        if is_other or (changes and not self.accept_changes):
            accept = "" if is_other else ", or pass --accept_changes to count it all the same"
            raise UsageError(
                f"{config.parent} began with other bindings than trial {trial.number} has:\n"
                f"{_listed(changes)}Move that folder away to restart the trial{accept}."
            )

    def _fingerprint_now(self, number: int) -> str | None:
        """None if its folder or its data isn't here, as when another machine ran it."""
        run = self._run(number)
        try:
            data = load(run / TRIAL_CONFIG).options().data
            # Not `RunFolder.artifacts`, which has none until the first checkpoint.
            kept = {file.name: file.read_bytes() for file in run.glob("tokenizer/[!.]*")}
            with explained("The data can't be loaded", always=False):
                return load_splits(data, kept).fingerprint
        except UsageError:
            return None

    def _run(self, number: int) -> Path:
        return self.folder / folder_of(number)


def _listed(changes: dict[str, str]) -> str:
    return "".join(f"  {line}\n" for line in changes.values())


def _refuse(problem: str) -> NoReturn:
    raise UsageError(
        f"{problem}The trials are saved. Undo the change and run the same command, or pass "
        "--accept_changes to rank them together anyway."
    )
