"""However a step is laid out, it learns the same."""

import dataclasses
import re
import types

import jax
import numpy as np
import optax
import pytest

from drills.processes import losses, rows
from ginrail import UsageError
from ginrail.base.axes import EXPERT, REPLICA, SEQUENCE, TENSOR, Divided
from ginrail.config import load_config
from ginrail.core import child, splittable
from ginrail.data import Duplication
from ginrail.layers import Dense, Embedding, Experts
from ginrail.parallel import hardware, mesh
from ginrail.parallel.mesh import Workload
from ginrail.training import Trainer, cross_entropy
from ginrail.training.options import Options
from ginrail.training.step.feeding import Feeder
from ginrail.training.step.options import StepOptions
from ginrail_models import DecoderLM, RecurrentLM
from support.toys import toy_trainer

SMALL = DecoderLM(128, 8, 16, n_layers=2, n_heads=2)


def trained(folder, config, *bindings):
    every = ["Trainer.steps=4", "Trainer.log_every=1", "Trainer.eval_examples=19", "Text.pack=True"]
    text = folder.parent / "text.jsonl"
    text.write_text("".join(f'{{"text": "{"word " * (n % 9)}{n}"}}\n' for n in range(600)))
    load_config(config, [*every, *bindings], str(text))
    Trainer(output_dir=folder).train()
    return losses(folder) + losses(folder, "eval")


LSH = [
    "LSHAttention.hard_k=4",
    "LSHAttention.chunk_len=8",
    "LSHAttention.n_buckets=4",
    "LSHAttention.dropout=0.1",
]
WINDOW = ["DotProductAttention.window=9", "DotProductAttention.chunk_size=16"]
MIXED = ["DecoderLM.attention=[@DotProductAttention, @LSHAttention]", *LSH, *WINDOW]
PUBLISHED = ["LSHAttention.published=True", "ReformerLM.n_layers=4", "ReformerLM.ff_chunk_size=40"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "bindings"),
    [
        ("decoder_tiny.gin", [*MIXED, "DecoderLM.recompute='except_products'"]),
        ("reformer_tiny.gin", [*PUBLISHED, "AxialPositions.dropout_shared_axes=[1]"]),
    ],
)
def test_a_packed_sequence_on_two_devices_gives_the_losses_of_one(
    tmp_path, devices, config, bindings
):
    plain = trained(tmp_path / "plain", config, *bindings)
    devices(4)
    mesh = (
        "sequence_parallel=2",
        "sharded=True",
        "replicas=2",
        "microbatches=2",
        "loss_chunk_size=40",
    )
    split = trained(tmp_path / "split", config, *bindings, *(f"Trainer.{x}" for x in mesh))
    np.testing.assert_allclose(split, plain, rtol=0, atol=1e-4)


def test_hosts_that_share_a_sequence_read_the_same_rows(monkeypatch, devices):
    def rows_of(host, hosts_by_device, sequence):
        devices(4)
        options = Options(
            SMALL, Duplication(8), batch_size=8, sequence_parallel=sequence, sharded=True
        )
        steps = Feeder(StepOptions.of(options), jax.devices())
        placed = np.array([types.SimpleNamespace(process_index=h) for h in hosts_by_device])
        steps.layout.mesh = types.SimpleNamespace(devices=placed)
        monkeypatch.setattr(jax, "process_index", lambda: host)
        return steps.host_shard().rows.tolist()

    assert [rows_of(host, [0, 1, 2, 3], 2) for host in range(4)] == [[0, 1, 2, 3]] * 2 + [
        [4, 5, 6, 7]
    ] * 2
    # A TPU's mesh may give a host blocks that aren't adjacent.
    assert [rows_of(host, [0, 1, 1, 0], 1) for host in range(2)] == [[0, 1, 6, 7], [2, 3, 4, 5]]


def own_model(tokens):
    return child("head", Dense(128))(child("embedding", Embedding(128, 4))(tokens))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"sequence_parallel": 3}, "doesn't divide 4 device.* nearest .*sequence_parallel=2"),
        ({"sequence_parallel": 4}, "doesn't divide 2 heads.* nearest .*sequence_parallel=2"),
        (
            {"sequence_parallel": 4, "model": DecoderLM(n_layers=1), "data": Duplication(6)},
            "6 positions",
        ),
        ({"tensor_parallel": 2}, "parallel x Trainer.tensor_parallel is 4, .* 2 heads.* nearest"),
        (
            {"tensor_parallel": 4, "sequence_parallel": 1, "model": DecoderLM(128, 8, 6, 1)},
            "6 hidden units. The nearest that fits is --gin.Trainer.tensor_parallel=2",
        ),
        (
            {"expert_parallel": 2, "model": DecoderLM(n_layers=1, feed_forward=Experts(4, 3))},
            "doesn't divide 3 experts. The nearest that fits is --gin.Trainer.expert_parallel=1",
        ),
        ({"batch_size": 3}, r"2 group\(s\) of 2 devices.*batch_size=4"),
        ({"sharded": True, "replicas": 3}, "replicas is 3.* nearest .*replicas=2"),
        ({"replicas": 2}, "Set Trainer.sharded = True"),
        ({"model": RecurrentLM()}, "RecurrentLM may need all of it"),
        ({"model": own_model}, "own_model may need all of it.*splittable"),
        ({"model": splittable(lambda x: child("rnn", RecurrentLM())(x))}, "RecurrentLM may need"),
        ({"loss": lambda *args: cross_entropy(*args)}, "<lambda> may need all of it"),
    ],
)
def test_what_cannot_be_divided_is_refused_before_anything_is_written(
    tmp_path, devices, changes, message
):
    devices(4)
    options = {"model": SMALL, "data": Duplication(8), "sequence_parallel": 2, "batch_size": 4}
    with pytest.raises(UsageError, match=message):
        Trainer(output_dir=tmp_path / "run", **options | changes).train()
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("seed", range(20))
def test_the_nearest_mesh_always_fits(seed):
    rng = np.random.default_rng(seed)
    heads, hidden, experts = map(int, rng.integers(1, 17, 3))
    sizes = Divided(heads, "heads", (SEQUENCE, TENSOR)), Divided(hidden, "units", (TENSOR,))
    sizes += (Divided(experts, "experts", (EXPERT,)),)
    workload = Workload(*map(int, rng.integers(1, [25, 40, 3, 50])), sizes)
    wanted = int(rng.integers(1, 5)), *rng.permutation([29, 2, 4]).tolist()
    wanted = dict(zip((REPLICA, EXPERT, SEQUENCE, TENSOR), wanted, strict=True))
    with pytest.raises(UsageError) as error:
        workload.require_divided(wanted)
    asked = {mesh.OPTIONS[x]: n for x, n in wanted.items()} | {"batch_size": workload.batch_size}
    asked |= {k: int(x) for k, x in re.findall(r"--gin\.Trainer\.(\w+)=(\d+)", str(error.value))}
    replicas, expert, sequence, tensor, batch_size = asked.values()
    groups, over = divmod(workload.devices, expert * sequence * tensor)
    assert over == heads % (sequence * tensor) == hidden % tensor == workload.length % sequence == 0
    assert experts % expert == groups % replicas == 0
    assert batch_size % (groups * expert * workload.microbatches) == 0


def test_rows_have_the_cost_of_a_step_and_count_on_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setitem(hardware._PEAK_TFLOPS, jax.devices()[0].device_kind, 1e-6)
    for steps in (2, 4):
        toy_trainer(tmp_path, model=Dense(3), steps=steps, optimizer=optax.sgd).train()
    assert [row["examples_seen"] for row in rows(tmp_path)] == [8, 16, 24, 32]
    for row in rows(tmp_path):
        flops = row["model_flops_per_second"]
        assert flops / row["steps_per_second"] == pytest.approx(
            6 * 24 * 8
        )  # 6 x weights x examples
        assert row["mfu"] == pytest.approx(flops / 1e6) and row["peak_memory_bytes"] > 2**20


def test_a_device_s_peak_goes_by_its_kind():
    def peak(kind):
        return hardware.peak_flops([types.SimpleNamespace(device_kind=kind)] * 2)

    tpus = {"TPU v5 lite": 197, "TPU v5e": 197, "TPU v5": 459, "TPU v5p": 459, "TPU7x": 2307 / 2}
    gpus = {"A10": 125, "A100-SXM4-40GB": 312, "A100 80GB PCIe": 312, "L4": 121, "L40S": 362}
    gpus |= {"H100 80GB HBM3": 989, "H200": 989, "GH200 480GB": 989, "GH200 144G HBM3e": 989}
    gpus |= {"H200 NVL": 835, "B200": 2250, "GB200": 2500, "GeForce RTX 4090": 165.2}
    for kind, teraflops in (tpus | {f"NVIDIA {name}": x for name, x in gpus.items()}).items():
        assert peak(kind) == pytest.approx(2e12 * teraflops), kind
    parts = "H100 80GB HBM3 MIG 1g.10gb", "A100-SXM4-40GB MIG 1g.5gb", "GeForce RTX 4090 Laptop GPU"
    assert not any(map(peak, ["cpu", *(f"NVIDIA {name}" for name in parts)]))


@dataclasses.dataclass(frozen=True)
class Chip:
    """One of 8 in a node, or in a TPU slice of 2 x 4."""

    id: int
    platform: str
    device_kind = "made up"
    core_on_chip = 0
    slice_index = property(lambda self: self.id // 8)
    process_index = property(lambda self: self.id // 4)
    coords = property(lambda self: (self.id % 2, self.id % 8 // 2, 0))


@pytest.mark.parametrize("platform", ["gpu", "tpu"])
@pytest.mark.parametrize(
    ("nodes", "replicas", "sequence", "spanned"),
    [(16, 8, 1, 2), (16, 8, 8, 2), (16, 16, 2, 1), (2, 8, 2, 1), (6, 2, 4, 3), (4, 1, 8, 4)],
)
def test_a_replica_spans_as_few_nodes_as_it_can(
    monkeypatch, platform, nodes, replicas, sequence, spanned
):
    monkeypatch.setattr(mesh, "Mesh", lambda grid, _: grid)
    chips = [Chip(number, platform) for number in reversed(range(8 * nodes))]
    grid = mesh.MeshShape.of(len(chips), True, {REPLICA: replicas, SEQUENCE: sequence}).arranged(
        chips
    )
    assert set(grid.flat) == set(chips) and grid.shape[::3] == (replicas, sequence)
    assert {len({x.slice_index for x in replica.flat}) for replica in grid} == {spanned}
    assert all(len({x.slice_index for x in group}) == 1 for group in grid.reshape(-1, sequence))
