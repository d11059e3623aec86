"""The axes of the mesh of devices, which layers, layouts and plans all name."""

from typing import NamedTuple

# From the slowest links to the fastest. A weight's axis of experts has that name too.
AXES = "replica", "shard", "expert", "sequence", "tensor"
REPLICA, SHARD, EXPERT, SEQUENCE, TENSOR = AXES
# A batch's rows are divided over these, which must be the first.
ROWS = REPLICA, SHARD, EXPERT
# A sharded weight is cut over these, and gathered while its layer runs. Experts stay apart, though.
FSDP = SHARD, EXPERT, SEQUENCE


class Axis(NamedTuple):
    # The Trainer's option that gives its size.
    option: str
    # For a run's header.
    phrase: str
    # Whether its collectives are too many for the links between GPU nodes.
    is_local: bool = False


# Those that divide the model's own work. Replicas and shards take the devices that they leave.
MODEL_AXES = {
    EXPERT: Axis("expert_parallel", "the experts on {}", is_local=True),
    SEQUENCE: Axis("sequence_parallel", "each sequence on {}"),
    TENSOR: Axis("tensor_parallel", "each layer on {}", is_local=True),
}


class Divided(NamedTuple):
    """So many of something, which these axes divide among them."""

    size: int
    what: str
    axes: tuple[str, ...]
