"""Writing an export, whose forward pass runs with JAX alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.core import Variables, transform
from ginrail.core.frame import Arrays
from ginrail.errors import UsageError
from ginrail.paths import write_whole
from ginrail.training import Trainer, exported
from ginrail.training.record import described
from ginrail.training.run_folder import RunFolder
from ginrail.training.state import TrainState
from ginrail.training.trainer import record_of
from ginrail.user_code import explained

FORWARD = "forward.jax"


def write_export(
    folder: RunFolder,
    trainer: Trainer,
    variables: Variables,
    example: Sequence[np.ndarray],
    config: str,
) -> None:
    is_unfinished = (folder.path / exported.WEIGHTS).exists() and not folder.is_export
    if (
        folder.path.exists()
        and not is_unfinished
        and (not folder.path.is_dir() or any(folder.path.iterdir()))
    ):
        raise UsageError(f"{folder.path} isn't empty. Export to a new folder, or remove that one.")
    with explained("The model can't be exported"):
        forward = _forward(trainer, variables, example)
    record = replace(record_of(trainer), inputs=described(example))
    with folder.writing():
        folder.path.mkdir(parents=True, exist_ok=True)
        exported.write_weights(folder, variables)
        write_whole(folder.path / FORWARD, forward)
        folder.write_config(config, RunFolder(trainer.output_dir).kept())
        exported.write_record(folder, record, variables)


def _forward(trainer: Trainer, variables: Variables, example: Sequence[np.ndarray]) -> bytes:
    """(the weights by name, *inputs) -> the output, for a batch of any size."""
    model, state = transform(trainer.model, trainer.precision), TrainState(variables)

    def forward(weights: Arrays, *inputs: jax.Array) -> Any:
        def one(item: Any) -> Any:
            index, *row = item
            output, _ = model.apply(
                state.filled(weights).variables,
                jax.random.key(0),
                *(x[None] for x in row),
                first_example=index,
            )
            return jax.tree.map(lambda y: y[0], output)

        # One by one, since layers cut a batch into tiles and so must know its size.
        return jax.lax.map(one, (jnp.arange(inputs[0].shape[0]), *inputs))

    (batch,) = jax.export.symbolic_shape("batch")
    shapes = [
        jax.ShapeDtypeStruct((batch, *x.shape[1:]), jax.dtypes.canonicalize_dtype(x.dtype))
        for x in example
    ]
    weights = {name: jax.ShapeDtypeStruct(x.shape, x.dtype) for name, x in state.by_name().items()}
    exporter = jax.export.export(jax.jit(forward), platforms=["cpu", "cuda", "tpu"])
    # Otherwise the file would hold the paths of the source code on this machine.
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        return bytes(exporter(weights, *shapes).serialize())
    finally:
        jax.config.update(setting, before)
