"""The weights of a run or an export. Reading changes nothing, so the run may still be training."""

from ginrail.errors import UsageError
from ginrail.training import exported
from ginrail.training.devices import Layout
from ginrail.training.recipe import Checkpoint
from ginrail.training.record import Record
from ginrail.training.restoring import restore, stored_shapes
from ginrail.training.run_folder import RunFolder
from ginrail.training.state import TrainState


def weights_in(
    folder: RunFolder, layout: Layout, checkpoint: Checkpoint
) -> tuple[TrainState, Record]:
    def read(step: int | None) -> tuple[TrainState, Record]:
        found = restore(
            folder.checkpoints, lambda r: stored_shapes(r).placed_shapes(layout), False, step
        )
        if found is None:
            raise UsageError(f"{folder.path} has no checkpoint yet. Train there first.")
        return found

    if folder.is_export:
        state, record = exported.read(folder, layout)
        if checkpoint not in ("latest", record.step):
            raise UsageError(
                f"{folder.path} is an export of step {record.step} alone. Choose none."
            )
        return state, record
    folder.description()
    if checkpoint != "best":
        return read(None if checkpoint == "latest" else checkpoint)
    state, record = read(None)
    if record.best_evaluation is None:
        raise UsageError(f"{folder.path} has no best checkpoint, since none was evaluated yet.")
    best = int(record.best_evaluation["step"])
    return (state, record) if best == record.step else read(best)
