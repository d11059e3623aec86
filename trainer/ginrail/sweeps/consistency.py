"""While trials run: that their bindings, data and code are those that the sweep began with."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import NoReturn

from etils import epath

from ginrail.base.errors import UsageError
from ginrail.base.paths import is_remote, names_in, unused_path, write_whole
from ginrail.base.signals import abandonable
from ginrail.config.loading import load
from ginrail.config.reading import read_files
from ginrail.data.loading.sources import Splits
from ginrail.parallel.messages import warn
from ginrail.runs.folder import RunFolder
from ginrail.runs.record import Record, changes_between, differ
from ginrail.sweeps.definition import EVAL_SET, FINGERPRINT, Definition, changed_bindings
from ginrail.sweeps.experiment import Experiment, portable_bindings, splits_of
from ginrail.sweeps.results import folder_of
from ginrail.sweeps.study import Study, Trial
from ginrail.sweeps.workers.messages import TRIAL_CONFIG
from ginrail.training.options import Options
from ginrail.training.settings import config_text
from ginrail.training.startup import computation

# If a sweep varies its data, so many of the latest variants are loaded again when a new one shows.
RECHECKED = 8
UNSEEDED = "The data differs each time that it is loaded, so trials can't be compared. Seed it."
_OTHER_DATA = "The data has changed since the sweep began, so its trials can't be compared:\n"


@dataclass
class Consistency:
    experiment: Experiment
    # As it was when this command began.
    definition: Definition
    study: Study
    folder: epath.Path
    accept_changes: bool

    def __post_init__(self) -> None:
        self._checked_statements = ""
        # The digests of the user's files, as this process imported them.
        self._code = computation.code_in_use(self.experiment.built()[0].modules)
        if self._fingerprint() != self.definition.fingerprints[FINGERPRINT]:
            raise UsageError(UNSEEDED)

    def folder_of(self, number: int) -> epath.Path:
        return self.folder / folder_of(number)

    def require_same_config(self) -> None:
        """Each trial's config is made from the files as they are when it starts."""
        if (statements := repr(read_files(self.experiment.configs))) == self._checked_statements:
            return
        if changes := changes_between(self.definition.bindings, self.experiment.shared_bindings()):
            _refuse(f"The config has changed since the sweep began:\n{_listed(changes)}")
        self._checked_statements = statements

    def require_same_code(self) -> None:
        """When a sweep starts again: its trials so far must compute today what they did."""
        noted = self.study.code()
        if self._code and self._code != noted and not self.accept_changes:
            begun = [x.trial for x in self.study.results() if x.state != "failed"]
            records = {n: x for n in begun if (x := RunFolder(self.folder_of(n)).latest_record())}
            # One trial for each computation, since tracing takes a while.
            for number in {repr(x.computation or n): n for n, x in records.items()}.values():
                if edits := self._edits(number, records[number]):
                    _refuse(f"Since trial {number} ran, {edits}.\n")
            is_elsewhere = begun and not any(self.folder_of(number).exists() for number in begun)
            if is_elsewhere and (edited := self._edited(noted)):
                _refuse(f"Your {edited} isn't the one that the sweep's other trials ran.\n")
        self.study.note(code=self._code)

    def require_same_code_in(self, number: int) -> None:
        """When a trial ends. It imported the files as they were when it started."""
        if not self._code or self.accept_changes:
            return
        record = RunFolder(self.folder_of(number)).latest_record()
        if record and (edits := self._edits(number, record)):
            self.set_aside(number, "code")
            _refuse(f"Since the sweep began, {edits}.\n")

    def require_same_eval_set(self, number: int) -> None:
        """When a trial ends. A run doesn't note which `Trainer.eval_sets` it was scored on."""
        if EVAL_SET not in self.definition.fingerprints:
            return
        before = {EVAL_SET: self.definition.fingerprints[EVAL_SET]}
        with abandonable():
            now = self.experiment.eval_set_fingerprint()
        if changes := changes_between(before, now):
            self.set_aside(number)
            _refuse(_OTHER_DATA + _listed(changes))

    def require_same_data(self) -> None:
        before = self.definition.fingerprints[FINGERPRINT]
        now = self._fingerprint()
        for noted, number in list(self.study.fingerprints().items())[-RECHECKED:]:
            if not differ(before, now):
                before, now = noted, self._fingerprint_now(number) or noted
        if differ(before, now):
            _refuse(f"{_OTHER_DATA}  {FINGERPRINT}: {before} -> {now}\n")

    def prepared_config(self, trial: Trial, text: str | None) -> epath.Path:
        """Writes the trial's config, or checks that what its folder holds is this trial's."""
        config = self.folder_of(trial.number) / TRIAL_CONFIG
        if config.exists():
            if text is not None:
                self._require_bindings(trial, changes := self._changes(config, text))
                differs_in_paths = not changes and config.read_bytes() != text.encode()
                if differs_in_paths and not self._fingerprint_now(trial.number):
                    _write_config(config, text.encode())  # Its data has moved.
            if not self.accept_changes and not self.has_right_data(trial.number):
                self.set_aside(trial.number)
        elif any(not name.startswith(".") for name in names_in(config.parent)):
            raise UsageError(f"{config.parent} isn't a trial of this sweep. Move it away.")
        if not config.exists() and text is not None:
            _write_config(config, text.encode())
        return config

    def other_config_of(self, number: int, text: str | None) -> str | None:
        """The config that a trial ran, if an accepted change has made that other than `text`."""
        config = self.folder_of(number) / TRIAL_CONFIG
        if not config.exists():
            return None
        try:
            if text is not None and not self._changes(config, text):
                return None
            load(config)
        except UsageError:  # It names code that the change has removed.
            return config.read_text()
        return config_text()  # With the defaults of its day, which releases 0.1 and 0.2 left out.

    def has_right_data(self, number: int) -> bool:
        """False if the trial alone had other data. If the sweep's has changed, it raises."""
        used = RunFolder(self.folder_of(number)).description().get("data_fingerprint", "")
        if used in ("", self.definition.fingerprints[FINGERPRINT], *self.study.fingerprints()):
            return True
        # A setting can change the fingerprint too, as a swept path or tokenizer does.
        self.require_same_data()
        if not (now := self._fingerprint_now(number)) or differ(used, now):
            return False
        self.study.note(fingerprints=self.study.fingerprints() | {used: number})
        return True

    def set_aside(self, number: int, other: str = "data") -> None:
        run = self.folder_of(number)
        aside = unused_path(run.with_name(f"{run.name}-other-{other}"))
        run.rename(aside)
        _write_config(run / TRIAL_CONFIG, (aside / TRIAL_CONFIG).read_bytes())
        warn(f"Trial {number} had other {other}, and must begin again. That run is {aside}.")

    def _changes(self, config: epath.Path, text: str) -> dict[str, str]:
        """From a trial's stored config to `text`."""
        if config.read_bytes() == text.encode():
            return {}
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, TRIAL_CONFIG).write_bytes(text.encode())
            both = [load(file) for file in (config, Path(scratch, TRIAL_CONFIG))]
        varied = self.experiment.space.varied
        # A swept path counts, though no other does.
        found, wanted = (
            portable_bindings(x) | {k: repr(b.value) for k, b in x.bindings.items() if k in varied}
            for x in both
        )
        defaults = self.definition.defaults
        return changed_bindings(found, defaults, wanted, defaults)

    def _require_bindings(self, trial: Trial, changes: dict[str, str]) -> None:
        is_other = bool(changes.keys() & self.experiment.space.varied)
        if is_other or (changes and not self.accept_changes):
            accept = "" if is_other else ", or pass --accept_changes to count it all the same"
            raise UsageError(
                f"{self.folder_of(trial.number)} began with other bindings than trial "
                f"{trial.number} has:\n{_listed(changes)}Move that folder away to restart the "
                f"trial{accept}."
            )

    def _fingerprint(self) -> str:
        with abandonable():  # Changed data is prepared anew, which may take hours.
            return self.experiment.fingerprint()

    def _fingerprint_now(self, number: int) -> str | None:
        """None if its folder or its data isn't here, as when another machine ran it."""
        try:
            with abandonable():
                return self._loaded(number)[1].fingerprint
        except UsageError:
            return None

    def _edited(self, code: dict[str, str]) -> str:
        now = computation.code_digests(code) | self._code
        return ", ".join(f"{name}.py" for name, x in code.items() if now.get(name, x) != x)

    def _edits(self, number: int, record: Record) -> str:
        """What a trial computed otherwise than the code that this process has, if anything."""
        if not (files := self._edited(record.code)):
            return ""
        with abandonable():  # It reads the data's first batch, and traces the step.
            options, splits = self._loaded(number)
            now = computation.of_model(options, record.inputs)
            now |= computation.of_training(options, splits)
        is_by_loss = self.experiment.space.metric.rpartition("/")[2] == "loss"
        parts = computation.differences(record.computation, now, [computation.METRICS] * is_by_loss)
        verb = "changes" if record.computation else "may change"
        return f"your edit of {files} {verb} {' and '.join(parts)}" if parts else ""

    def _loaded(self, number: int) -> tuple[Options, Splits]:
        run = self.folder_of(number)
        # Not `RunFolder.artifacts`, which has none until the first checkpoint.
        names = [name for name in names_in(run / "tokenizer") if not name.startswith(".")]
        files = {name: (run / "tokenizer" / name).read_bytes() for name in names}
        options = load(run / TRIAL_CONFIG).options()
        return options, splits_of(options.data, files)


def _write_config(file: epath.Path, content: bytes) -> None:
    if not is_remote(file):
        file.parent.mkdir(parents=True, exist_ok=True)
    write_whole(file, content)


def _listed(changes: dict[str, str]) -> str:
    return "".join(f"  {line}\n" for line in changes.values())


def _refuse(problem: str) -> NoReturn:
    raise UsageError(
        f"{problem}The trials are saved. Undo the change and run the same command, or pass "
        "--accept_changes to rank them together anyway."
    )
