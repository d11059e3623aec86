"""Reading the steps' outputs, a step behind so that the devices never wait."""

import contextlib
import itertools
import math
import time
from collections import Counter, deque
from collections.abc import Iterator, Sequence

import jax
import numpy as np

from ginrail.base.errors import Diverged, UsageError
from ginrail.data.interface import spec_of
from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers import PADDING
from ginrail.parallel.hardware import peak_flops, peak_memory_bytes
from ginrail.parallel.messages import warn
from ginrail.runs.record import Record, Row
from ginrail.training.options import Options
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.stacked import StackedState
from ginrail.training.step.update import StepOutputs, trained, watched

# The share of a long run's updates that may be skipped, beyond Trainer.max_skipped.
RARE = 0.01


class Monitor:
    """Counts skipped updates, notes spikes, and measures the speed of training alone."""

    def __init__(
        self, record: Record, options: Options, steps: CompiledSteps, state: StackedState, unit: str
    ) -> None:
        self._record, self._options, self._unit = record, options, unit
        # What the loss's weight counts.
        self._weighed = "examples" if (own := options.objective) and own.counts_examples else unit
        self._has_sources = spec_of(options.data).task == "translation"
        self._watched = watched(state, steps.traced.frozen)
        self._layers = [
            path.rpartition("/")[0] or path for path in trained(state, steps.traced.frozen)
        ]
        # The last step whose update is known to have been made.
        self.last_update = 0
        self._empty_in_a_row = 0
        self._peak_flops = peak_flops(steps.layout.devices)
        self._local_devices = steps.layout.mesh.local_devices
        self._unread: deque[tuple[int, StepOutputs]] = deque()
        self._first_fault = ""
        # Since when the clock has run, if it is running.
        self._since: float | None = None
        self._restart()

    def add(self, step: int, outputs: StepOutputs, flops: int) -> None:
        self._flops += flops
        self._unread.append((step, outputs))
        self._read(leaving=1)

    def count_tokens(self, batch: Batch, global_rows: int) -> None:
        """Those that the model reads, scored or not. This host's rows stand for the others'."""
        if self._unit == "tokens":
            sources = np.count_nonzero(batch.inputs[0] != PADDING) if self._has_sources else 0
            self._tokens += int(sources + _unpadded(batch)) * global_rows / len(batch.target)

    def row(self) -> Row:
        """The last step's figures, and the peaks and the speed since the last row."""
        with self.paused():
            seconds, read = self._seconds, self._tokens if self._unit == "tokens" else self._targets
        peaks, self._record.peaks = self._record.peaks, {}
        row = {
            "loss": float(self._last.loss) if self._last.weight else math.nan,
            **{
                name: float(x / weight) for name, (x, weight) in self._last.totals.items() if weight
            },
            "gradient_norm": float(self._last.gradient_norm),
            **peaks,
            "skipped_updates": self._record.skipped,
            "steps_per_second": self._steps / seconds,
            f"{self._unit}_per_second": read / seconds,
            "input_wait": self._waited / seconds,
            f"{self._weighed}_seen": self._record.targets_seen or 0,
            "model_flops_per_second": self._flops / seconds,
            "peak_memory_bytes": peak_memory_bytes(self._local_devices),
        }
        if self._peak_flops:
            row["mfu"] = self._flops / seconds / self._peak_flops
        if self._last.squares is not None:
            row |= self._norms_by_layer(self._last.squares)
        self._restart()
        return row

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Waits for the steps under way, then stops the clock."""
        was_running = self._run_clock(False)
        yield
        self._run_clock(was_running)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._run_clock(True)
        yield
        self._run_clock(False)

    @contextlib.contextmanager
    def waiting_for_input(self) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self._waited += time.perf_counter() - start

    def _norms_by_layer(self, squares: np.ndarray) -> Row:
        row: Row = {}
        for kind, of_arrays in zip(["gradient", "weight", "update"], squares.tolist(), strict=True):
            sums: Counter[str] = Counter()
            for layer, square in zip(self._layers, of_arrays, strict=True):
                sums[layer] += square
            row |= {f"{kind}_norm/{layer}": math.sqrt(x) for layer, x in sorted(sums.items())}
        return row

    def _run_clock(self, runs: bool) -> bool:
        """Returns whether it was running."""
        self._read(leaving=0)
        now, since = time.perf_counter(), self._since
        self._seconds += 0 if since is None else now - since
        self._since = now if runs else None
        return since is not None

    def _restart(self) -> None:
        self._seconds, self._waited, self._targets, self._tokens = 0.0, 0.0, 0.0, 0.0
        self._steps, self._flops = 0, 0

    def _read(self, leaving: int) -> None:
        while len(self._unread) > leaving:
            step, outputs = self._unread.popleft()
            self._last: StepOutputs = jax.device_get(outputs)
            self._steps += 1
            weight, seen = float(self._last.weight), self._record.targets_seen
            self._targets += weight
            # A record of format 1 has no count, so its steps are taken to be like this one.
            self._record.targets_seen = ((step - 1) * weight if seen is None else seen) + weight
            self._note_targets(step, weight)
            if weight:
                self._note_peak("max/loss", float(self._last.loss), step)
            self._note_peak("max/gradient_norm", float(self._last.gradient_norm), step)
            if self._last.finite.all():
                self._record.skipped_in_a_row, self._first_fault, self.last_update = 0, "", step
            else:
                self._skip(step, list(itertools.compress(self._watched, ~self._last.finite)))
            if step == self._options.steps and 2 * self._record.skipped > step:
                raise self._too_many_skipped(step)

    def _note_peak(self, name: str, value: float, step: int) -> None:
        """The first that isn't finite outranks all others."""
        peak = self._record.peaks.get(name)
        if peak is None or (math.isfinite(peak) and (value > peak or not math.isfinite(value))):
            # A new dict, since a save under way may hold the old one.
            self._record.peaks = self._record.peaks | {name: value, f"{name}_step": step}

    def _note_targets(self, step: int, weight: float) -> None:
        self._empty_in_a_row = 0 if weight else self._empty_in_a_row + 1
        if self._empty_in_a_row >= min(self._options.max_skipped, self._options.steps):
            raise UsageError(
                f"At step {step}, {self._empty_in_a_row} batches in a row had every target masked, "
                "so nothing is learnt. Correct the data's mask, or if targets really are that "
                "rare, raise Trainer.max_skipped."
            )
        if self._empty_in_a_row == 1:
            warn(f"Every target of step {step} is masked, so it has no loss.")

    def _skip(self, step: int, bad: Sequence[str]) -> None:
        record = self._record
        record.skipped += 1
        record.skipped_in_a_row += 1
        fault = " and in ".join(bad[:2]) + (f", among {len(bad)} tensors" if len(bad) > 2 else "")
        if not self._first_fault:
            self._first_fault = f"step {step}, in {fault}"
            warn(f"Skipped the update of step {step}: non-finite values in {fault}.")
        if record.skipped_in_a_row >= self._options.max_skipped:
            raise Diverged(
                f"Training diverged: at step {step}, {record.skipped_in_a_row} updates in a row "
                f"had non-finite values. They began at {self._first_fault}.\n"
                "None reached the weights. Lower the learning rate, set Trainer.clip_norm, or "
                "check that the data is finite and its labels are within the model's range."
            )
        if record.skipped >= max(self._options.max_skipped, RARE * step):
            raise self._too_many_skipped(step)

    def _too_many_skipped(self, step: int) -> Diverged:
        return Diverged(
            f"{self._record.skipped} of the first {step} updates had non-finite values, and were "
            "skipped.\nCheck that the data is finite and its labels are within the model's range, "
            "or lower the learning rate. To train on regardless, raise Trainer.max_skipped."
        )


def _unpadded(batch: Batch) -> int:
    """How many targets there are up to each row's last scored one."""
    scored = batch.mask != 0
    if scored.ndim < batch.target.ndim:
        return int(scored.sum()) * math.prod(batch.target.shape[scored.ndim :])
    return int(np.logical_or.accumulate(scored[..., ::-1], axis=-1).sum())
