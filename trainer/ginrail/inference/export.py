"""Writing an export in our own format, whose forward pass runs with JAX alone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ginrail.base.paths import write_whole
from ginrail.base.user_code import explained
from ginrail.core import Variables, transform
from ginrail.core.frame import ByPath
from ginrail.runs import base_models
from ginrail.runs.exports import weights
from ginrail.runs.exports.folder import exporting_to
from ginrail.runs.folder import BASE_MODEL, EXPORT, TRAINED_ON, RunFolder
from ginrail.runs.record import described
from ginrail.runs.state import TrainState
from ginrail.runs.stored import StoredRun
from ginrail.training.options import Options
from ginrail.training.settings import modules_of
from ginrail.training.startup import computation

FORWARD = "forward.jax"


def write_export(
    folder: RunFolder,
    options: Options,
    run: StoredRun,
    example: Sequence[np.ndarray],
    config: str,
) -> None:
    variables = run.variables()
    like = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), variables)
    if options.frozen_precision != "float32":  # Plain NumPy has no bfloat16 to read them in.
        like = replace(like, params={k: x.update(dtype=np.float32) for k, x in like.params.items()})
    with explained("The model can't be exported"):
        forward = _forward(options, like, example)
    inputs = described(example)
    record = replace(
        run.record,
        # Only a checkpoint's record has these already, and adapters apply by them.
        constants=variables.constants,
        inputs=inputs,
        code=computation.code_in_use(modules_of(options.model)),
        computation=computation.of_model(options, inputs),
    )
    names = [weights.FILE, FORWARD, folder.config.name, BASE_MODEL, TRAINED_ON]
    with exporting_to(folder, [*names, *(f"tokenizer/{name}" for name in run.artifacts), EXPORT]):
        record.arrays = weights.write_weights(folder, variables, like)
        write_whole(folder.path / FORWARD, forward)
        folder.write_config(config, run.artifacts)
        base_models.write(folder, options.base_models.values())
        if (hashes := RunFolder(options.output_dir).path / TRAINED_ON).exists():
            write_whole(folder.path / TRAINED_ON, hashes.read_bytes())
        weights.write_record(folder, record)


def _forward(options: Options, like: Variables, example: Sequence[np.ndarray]) -> bytes:
    """(the weights by name, *inputs) -> the output, for a batch of any size."""
    model, state = transform(options.model, options.precision), TrainState(like)

    def forward(arrays: ByPath, *inputs: jax.Array) -> Any:
        def one(item: Any) -> Any:
            index, *row = item
            output, _ = model.apply(
                state.filled(arrays).variables,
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
    exporter = jax.export.export(jax.jit(forward), platforms=["cpu", "cuda", "tpu"])
    # Otherwise the file would hold the paths of the source code on this machine.
    setting = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, setting)
    jax.config.update(setting, 0)
    try:
        return bytes(exporter(state.by_name(), *shapes).serialize())
    finally:
        jax.config.update(setting, before)
