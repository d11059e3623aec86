"""The meshes and the choices of recomputation that fit some devices, the cheapest first."""

import copy
import math
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any, get_args

from tabulate import tabulate

from ginrail.base.axes import AXES, MODEL_AXES, REPLICA, SEQUENCE
from ginrail.base.errors import UsageError
from ginrail.base.user_code import is_our_module
from ginrail.checks.estimates import Estimator
from ginrail.checks.plan import example_batch, plan, staged, steps_for, topology_of
from ginrail.checks.remedies import model_selector, usable_axes
from ginrail.checks.rollouts import sampling_of
from ginrail.core.transforms.recomputation import Recompute
from ginrail.data.interface import spec_of
from ginrail.parallel.mesh import OPTIONS, Sizes, Workload
from ginrail.parallel.topologies import Topology
from ginrail.training.callbacks.console import describe_bytes
from ginrail.training.options import Options
from ginrail.training.startup.soundness import workload_of
from ginrail.training.step.division import require_divisible

# What a byte of traffic costs. An H100 does 989 TFLOP in the time that NVLink sends it 450 GB.
FLOPS_PER_BYTE = 2000
MOST_COMPILED, MOST_SHOWN = 3, 12

Row = dict[str, Any]


def search(options: Options, topology: str | None = None) -> dict[str, Any]:
    """All are estimated. The best are then compiled in turn, until one fits."""
    found = topology_of(topology)
    with options.active():
        tried = sorted(_estimated(options, found), key=lambda x: _cost(x[0]))
    chosen = [x for x in tried if x[0]["fits"]]
    # An estimate may be too high.
    chosen = chosen or sorted(tried, key=lambda x: x[0]["peak_bytes_per_device"])[:1]
    for row, own in chosen[:MOST_COMPILED]:
        figures = plan(own, topology)
        names = "peak_bytes_per_device", "collective_bytes", "fits", "sized_without_cudnn"
        row["compiled"] = {name: figures[name] for name in (*names, "not_counted")}
        row["fits"] = figures["fits"]
        if row["fits"]:
            break
    return {
        "topology": topology or "local",
        "devices": len(found.devices),
        "device_kind": found.devices[0].device_kind,
        "memory_bytes_per_device": found.memory_bytes,
        "choices": [row for row, _ in chosen],
    }


def _cost(row: Row) -> int:
    return row["flops_per_device"] + FLOPS_PER_BYTE * row["collective_bytes"]


def _estimated(options: Options, topology: Topology) -> Iterator[tuple[Row, Options]]:
    """For the stage with the most tokens, and only what divides every stage."""
    base = _changed(options, sharded=True, microbatches=1, **dict.fromkeys(OPTIONS.values(), 1))
    # An objective may lay out its rows for the mesh. Those for the most parts suit any fewer.
    parts = math.gcd(len(topology.devices), spec_of(options.data).length or 1)
    stages = list(staged(base, example_batch(_changed(base, sequence_parallel=parts))).values())
    own, batch = max(stages, key=lambda x: x[0].batch_size * x[1].target.size / len(x[1].target))
    steps = steps_for(own, topology.devices, batch, are_attached=False)
    workload = workload_of(own, steps, batch)._replace(
        batch_size=math.gcd(*(x.batch_size for x, _ in stages)),
        length=math.gcd(*(workload_of(x, steps, y).length for x, y in stages)),
    )
    if not (meshes := _meshes(own, workload, topology.node_size or workload.devices)):
        workload.require_divided(dict.fromkeys(OPTIONS, 1))
    sampling = sampling_of(own, steps, batch)
    estimator = Estimator(steps, batch, sampling.cache_bytes if sampling else 0)
    selector, models = model_selector(options), _recomputing(options.model)
    for mesh in meshes:
        rows, sizes = workload.batch_size // workload.row_blocks(mesh), _by_option(mesh)
        counts = (
            [1] if steps.traced.poolings else [n + 1 for n in range(rows) if not rows % (n + 1)]
        )
        for recompute, model in models.items():
            try:
                require_divisible(steps.traced.poolings, 1, mesh[SEQUENCE])
                step = replace(steps.options, model=model, **sizes)
                estimate = estimator.of(step, counts, topology.memory_bytes)
            except UsageError:  # Such as a layer that isn't splittable.
                if mesh[SEQUENCE] == 1:
                    raise
                break
            if estimate is None:
                break
            changes = {"sharded": True, **sizes, "microbatches": estimate.microbatches}
            bindings = {f"Trainer.{name}": x for name, x in changes.items()}
            bindings |= {f"{selector}.recompute": recompute} if recompute else {}
            fits = estimate.peak_bytes_per_device <= topology.memory_bytes
            row = {"bindings": bindings, **estimate._asdict(), "fits": fits, "compiled": None}
            yield row, _changed(options, model=model, **changes)


def _meshes(options: Options, workload: Workload, node: int) -> list[Sizes]:
    usable = {REPLICA, *usable_axes(options, workload)}

    def span(mesh: Sizes, axis: str) -> int:
        """Over how many neighbours a group lies."""
        return math.prod(mesh[x] for x in AXES[AXES.index(axis) :]) if mesh[axis] > 1 else 1

    return [
        mesh
        for mesh in workload.meshes()
        if all(axis in usable or size == 1 for axis, size in mesh.items())
        and all(node % span(mesh, name) == 0 for name, x in MODEL_AXES.items() if x.is_local)
    ]


def _recomputing(model: Any) -> dict[str | None, Any]:
    """Another's option of that name may mean anything."""
    if not (is_our_module(type(model).__module__) and hasattr(model, "recompute")):
        return {None: model}
    return {choice: replace(model, recompute=choice) for choice in get_args(Recompute)}


def _by_option(mesh: Sizes) -> dict[str, Any]:
    return {OPTIONS[axis]: size for axis, size in mesh.items()}


def _changed(options: Options, **changes: Any) -> Options:
    vars(own := copy.copy(options)).update(changes)
    return own


def describe_search(found: Mapping[str, Any]) -> str:
    choices, memory = found["choices"], describe_bytes(found["memory_bytes_per_device"])
    lines = [f"{found['devices']} x {found['device_kind']}, with {memory} usable on each"]
    if choices:
        rows = list(map(_cells, choices[:MOST_SHOWN]))
        lines += ["", tabulate(rows, "keys", disable_numparse=True), ""]
    if not (fitting := [x for x in choices if x["fits"]]):
        return "\n".join([*lines, "No mesh fits. `ginrail plan` lists what else would take less."])
    best = fitting[0]
    flags = (f"--gin.{name}={x}" for name, x in best["bindings"].items())
    how = "compiled" if best["compiled"] else "only estimated"
    if best["compiled"] and best["compiled"]["sized_without_cudnn"]:
        how += ", with XLA's attention for cuDNN's"
    if best["compiled"] and best["compiled"]["not_counted"]:
        how += f", without what {best['compiled']['not_counted']} runs or samples"
    return "\n".join([*lines, f"{len(fitting)} fit. The first is {how}:", " ".join(flags)])


def _cells(row: Row) -> dict[str, Any]:
    figures = row["compiled"] or row
    names = (x.partition(".")[2].removesuffix("_parallel") for x in row["bindings"])
    cells = dict(zip(names, row["bindings"].values(), strict=True))
    del cells["sharded"]
    return cells | {
        "FLOPs": f"{row['flops_per_device']:.3g}",
        "traffic": describe_bytes(figures["collective_bytes"] or 0),
        "memory": describe_bytes(figures["peak_bytes_per_device"]),
        "figures": ("compiled" if row["compiled"] else "estimated")
        + ", too big" * (not row["fits"]),
    }
