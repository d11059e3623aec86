"""The state from which a command starts: new, resumed, or only the weights."""

import json
from dataclasses import replace

import gin
import jax
import numpy as np

from ginrail.training import changes, console, hosts
from ginrail.training.program import Program
from ginrail.training.recipe import Recipe
from ginrail.training.record import Record, described
from ginrail.training.rehearsal import Rehearsal
from ginrail.training.restoring import restore
from ginrail.training.run_folder import RunFolder, devices_at_hand
from ginrail.training.settings import settings_of
from ginrail.training.state import TrainState


class Start:
    """Making one checks that the hosts agree."""

    def __init__(self, recipe: Recipe, program: Program, rehearsal: Rehearsal) -> None:
        self._recipe, self._program, self.splits = recipe, program, rehearsal.splits
        self._batch, self._shapes, self._gift = rehearsal.batch, rehearsal.shapes, rehearsal.gift
        self._settings = settings_of(recipe)
        self._changes: list[str] = []
        portable = {
            k: v for k, v in self._settings.items() if not k.endswith(("path", "_dir", "folders"))
        }
        hosts.require_alike("config", json.dumps(portable, sort_keys=True))
        hosts.require_alike("data", self.splits.fingerprint)

    def in_folder(self, folder: RunFolder, accept_changes: bool) -> tuple[TrainState, Record]:
        recipe, fingerprint = self._recipe, self.splits.fingerprint

        def reviewed(stored: Record) -> TrainState:
            self._changes = changes.review(stored, self._settings, fingerprint, accept_changes)
            return self._shapes

        state, record = restore(folder.checkpoints, reviewed, tidy=True) or (None, Record())
        if state is not None and record.step >= recipe.steps:
            console.say(
                f"The run in {folder.path} is already finished, at step {record.step}. "
                "To train it further, raise Trainer.steps."
            )
            return state, record
        devices = devices_at_hand()
        console.say(console.summary(recipe, self._shapes, self.splits.description, devices))
        if state is None:
            given, account = self._gift or (None, "")
            state, self._gift = self._program.initialize(self._shapes, self._batch, given), None
            if account:
                console.say(account)
        else:
            if accept_changes and self._changes:
                state = self._with_default_controls(state)
            self._announce(record, folder)
        with hosts.together():
            if hosts.is_primary():
                folder.describe(config_text(), record.step, fingerprint, self.splits.kept)
        inputs = described(self._batch.inputs)
        return state, replace(
            record, settings=self._settings, fingerprint=fingerprint, inputs=inputs
        )

    def _with_default_controls(self, state: TrainState) -> TrainState:
        """The config may have changed a rate, or dropped the schedule that set it."""
        defaults = {key: np.float32(x) for key, x in state.control_defaults().items()}
        placed = jax.device_put(defaults, self._program.layout.everywhere)
        return state.with_model_state(state.variables.state | placed)

    def _announce(self, record: Record, folder: RunFolder) -> None:
        lines, devices = self._changes, devices_at_hand()
        if (before := folder.description().get("devices", devices)) != devices:
            lines.append(
                "devices: " + " -> ".join(map(console.describe_devices, [before, devices]))
            )
        if lines:
            upcoming = self._program.controls.entries(record.history, record.step + 1)
            lines += changes.jumps(record.entries, upcoming)
        console.say(
            f"Resuming from step {record.step}, with its optimizer state and place in the data."
            + "".join(f"\n  {line}" for line in lines)
        )


def config_text() -> str:
    text = gin.config_str(max_line_length=100)
    lines = [line for line in text.splitlines() if not line.startswith("#")]
    if not any(line.startswith("Trainer.model ") for line in lines):
        lines.insert(0, "# This run was set up in Python, so these bindings don't reproduce it.")
    return "\n".join(lines).strip() + "\n"
