"""The axes of the mesh of devices, which layers, layouts and plans all name."""

from typing import NamedTuple

# From the slowest links to the fastest.
REPLICA, SHARD, SEQUENCE, TENSOR = AXES = "replica", "shard", "sequence", "tensor"
# A batch's rows are divided over these, which must be the first.
ROWS = REPLICA, SHARD
# A weight that is cut over these is gathered while its layer runs.
FSDP = SHARD, SEQUENCE


class Axis(NamedTuple):
    # The Trainer's option that gives its size.
    option: str
    # For a run's header.
    phrase: str
    # Whether its collectives are too many for the links between GPU nodes.
    is_local: bool = False


# Those that divide the model's own work. Replicas and shards take the devices that they leave.
MODEL_AXES = {
    SEQUENCE: Axis("sequence_parallel", "each sequence on {}"),
    TENSOR: Axis("tensor_parallel", "each layer on {}", is_local=True),
}


class Divided(NamedTuple):
    """So many of something, which these axes divide among them."""

    size: int
    what: str
    axes: tuple[str, ...]
