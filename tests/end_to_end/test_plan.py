import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import jax
import pytest

from drills.processes import Process, trainer
from ginrail.base.errors import UsageError
from ginrail.checks import plan as planning
from ginrail.checks import programs
from ginrail.checks import search as searching
from ginrail.checks.plan import describe, example_batch, plan
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.layers import Dense
from ginrail.parallel import hardware, topologies
from ginrail.training import Trainer
from ginrail.training.step.compiled import CompiledSteps
from ginrail.training.step.flops import count_flops
from support.commands import CASES
from support.sandbox import with_no_route_out
from support.toys import toy_trainer

DEEP = ["--config=reformer_tiny.gin", "--gin.ReformerLM.n_layers=12", "--gin.Trainer.batch_size=16"]
DEEP += ["--gin.ReformerLM.d_model=512", "--gin.ReformerLM.d_ff=2048"]
needs_libtpu = pytest.mark.skipif(not find_spec("libtpu"), reason="needs ginrail[tpu]")
needs_cuda = pytest.mark.skipif(not find_spec("jax_cuda13_plugin"), reason="needs ginrail[cuda13]")

REFUSED = {"refusal": "It is too big.", "peaks": {}, "peak_bytes_per_device": 0}


def planned(*flags, devices=1):
    return json.loads(Process("plan", "--json", *flags, devices=devices).ends(0).stdout)


@pytest.mark.slow
def test_a_last_stage_that_does_not_fit_shows(monkeypatch):
    def planned_for(*bindings):
        load_config(CASES / "micro.gin", bindings)
        return plan(Trainer())

    alone = planned_for("SEQ_LEN=512", "Trainer.batch_size=8")
    smaller = topologies.local_topology()._replace(memory_bytes=alone["peaks"]["step"] - 1)
    monkeypatch.setattr(planning, "local_topology", lambda: smaller)
    figures = planned_for("SEQ_LEN={1:8,900:512}", "Trainer.batch_size={1:4,900:8}")
    assert [x["fits"] for x in figures["stages"]] == [True, False] and not figures["fits"]
    assert figures["peaks"]["step"] == alone["peaks"]["step"]
    assert "from step 900, batches of 8 x 512" in describe(figures)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_counts_are_those_worked_out_by_hand(tmp_path, devices, sharded):
    devices(2)
    layout = {"sharded": sharded, "deterministic": sharded}  # which has options for the compiler
    figures = plan(toy_trainer(tmp_path, model=Dense(3), microbatches=2, **layout))
    # A product of [8, 8] and [8, 3] forward, and one for the kernel's gradient.
    assert (figures["parameters"], figures["flops_per_step"]) == (27, 2 * (2 * 8 * 8 * 3))
    assert figures["fits"] and not list(tmp_path.iterdir())
    # The gradients are summed once. Or the kernel is gathered, and each microbatch scatters its
    # gradient. The rest is the bias and a few scalars.
    assert 0 <= figures["collective_bytes"] - 4 * 24 * (3 if sharded else 1) < 4 * 24
    peaks = figures["peaks"]
    assert figures["peak_bytes_per_device"] == max(peaks.values())
    assert min(peaks[x] for x in ("step", "evaluation", "save")) > figures["state_bytes_per_device"]


def test_collectives_are_counted_whole_for_each_turn_of_their_loops():
    text = """HloModule step

%test (a: (s32[], bf16[4,8])) -> pred[] {
  %limit = s32[]{:T(128)} constant(5)
  ROOT %less = pred[] compare(%i, %limit), direction=LT
}

%inner (b: bf16[4,8]) -> bf16[4,8] {
  %part = bf16[4,8]{1,0:T(8,128)(2,1)} parameter(0)
  %start = (bf16[4,8]{1,0}, bf16[16,8]{1,0}) all-gather-start(%part), dimensions={0}
  %whole = bf16[16,8]{1,0} all-gather-done(%start)
  ROOT %sum = bf16[4,8]{1,0} reduce-scatter(%whole), to_apply=%add, metadata={op_name="f(x)"}
}

%outer (c: f32[3]) -> f32[3] {
  %x = f32[3]{0} parameter(0)
  %both = (f32[3]{0}, /*index=1*/f32[3]{0}) all-reduce-start(%x, %x), to_apply=%add
  ROOT %loop = (s32[], bf16[4,8]{1,0}) while(%y), condition=%test, body=%inner
}

ENTRY %main (d: f32[3]) -> f32[3] {
  ROOT %w = f32[3] while(%d), condition=%test, body=%outer, backend_config={"known_trip_count":{"n":"3"}}
}
"""  # noqa: E501
    assert programs.collective_bytes(text) == 3 * (2 * 12 + 5 * (256 + 256))


@pytest.mark.parametrize("part", ["evaluation", "save", "refusal"])
def test_a_step_that_fits_is_not_enough(tmp_path, monkeypatch, part):
    def refuse(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Used 17.0M of 16.0M vmem")

    if part == "refusal":
        monkeypatch.setattr(CompiledSteps, "compile", refuse)
    else:
        peaks = iter([1, 2**60 if part == "evaluation" else 1])
        monkeypatch.setattr(planning, "_needs", lambda *_: planning.Needs(next(peaks)))
        monkeypatch.setattr(planning, "save_bytes", lambda _: 2**60 * (part == "save"))
    figures = plan(toy_trainer(tmp_path, model=Dense(3)))
    assert not figures["fits"] and "It doesn't fit" in describe(figures)
    assert ("16.0M vmem" in describe(figures)) == (part == "refusal")


def test_a_container_s_limit_is_the_usable_memory(tmp_path, monkeypatch, devices):
    devices(2)
    monkeypatch.setattr(hardware, "CONTAINER_LIMIT", tmp_path / "memory.max")
    hardware.CONTAINER_LIMIT.write_text("1000\n")
    assert topologies.local_topology().memory_bytes == 500


@pytest.mark.parametrize("name", ["h100", "h100:8", "h100:0x8", "h100:2x2x2", "v100:1x8"])
def test_a_topology_that_is_written_wrongly_is_refused(name):
    with pytest.raises(UsageError, match="hosts x GPUs, as in h100:2x8"):
        topologies.named_topology(name)


@pytest.mark.slow
@needs_cuda
@pytest.mark.parametrize(("gpu", "gib"), [("a100", 80), ("h100", 80), ("h200", 141), ("b200", 180)])
def test_a_decoder_is_sized_for_gpus_that_are_not_here(optimised, gpu, gib):
    flags = trainer(precision="bfloat16", sharded=gpu != "a100")
    flags += ["--config=decoder_tiny.gin", "--gin.DotProductAttention.dropout=None"]
    figures = planned(*flags, f"--topology={gpu}:2x8")
    assert figures["devices"] == 16 and gpu.upper() in figures["device_kind"] and figures["fits"]
    assert figures["memory_bytes_per_device"] == pytest.approx(0.75 * gib * 2**30, rel=0.02)
    assert figures["attention_kernels"] == ["cudnn"]
    assert figures["collective_bytes"] > 2 * figures["parameters"]
    assert ("XLA's attention" in describe(figures)) == figures["sized_without_cudnn"]


@pytest.mark.slow
def test_each_large_config_lowers_with_its_fused_kernel_for_gpus_and_tpus(
    optimised, tmp_path, monkeypatch
):
    # All that lowering asks of the CUDA plugin.
    (tmp_path / "jax_cuda13_plugin").mkdir()
    (tmp_path / "jax_cuda13_plugin/_versions.py").write_text("cudnn_get_version = lambda: 92302")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    monkeypatch.setenv("XLA_FLAGS", "--xla_force_host_platform_device_count=8")
    configs = ["decoder_1b.gin", "decoder_8b.gin", "decoder_70b.gin", "reformer_enwik8.gin"]
    script = Path(__file__).parents[1] / "support/lowering.py"
    found = json.loads(subprocess.check_output([sys.executable, script, *configs]))
    for config in configs:
        gpu, tpu = found[config]["gpu"], found[config]["tpu"]
        assert (gpu["chosen"], tpu["chosen"]) == (["cudnn"], ["splash"]), config
        kernel = "__cudnn$fmha" + ("ScaleBiasSoftmax" if "decoder" in config else "Softmax")
        assert {kernel, f"{kernel}Backward"} <= set(gpu["calls"]), config
        assert tpu["calls"].count("tpu_custom_call") >= 3, config  # The backward pass has two.


@pytest.mark.slow
def test_on_8_devices_each_holds_under_a_sixth_and_never_the_whole_model():
    replicated, sharded = (
        planned(*DEEP, f"--gin.Trainer.sharded={s}", devices=8) for s in (False, True)
    )
    assert sharded["state_bytes_per_device"] < replicated["state_bytes_per_device"] / 6
    assert sharded["peak_bytes_per_device"] < replicated["peak_bytes_per_device"] / 3


@pytest.mark.slow
@needs_libtpu
@with_no_route_out
def test_a_billion_parameters_fit_16_tpu_chips_in_6_gib_each(optimised):
    figures = planned("--config=decoder_1b.gin", "--topology=v5e:4x4")
    assert figures["peak_bytes_per_device"] <= 6 * 2**30 and figures["parameters"] == 1_100_048_384
    assert figures["attention_kernels"] == ["splash"]
    # 6 for each weight of a product and token, and attention's 12 x layers x width x length.
    per_token = 6 * (figures["parameters"] - 32000 * 2048) + 12 * 22 * 2048 * 4096
    assert figures["model_flops_per_step"] == pytest.approx(per_token * 4096 * 64, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "mesh",
    [{}, {"sharded": True, "sequence_parallel": 2, "replicas": 2}],
    ids=["replicated", "split"],
)
@needs_libtpu
@with_no_route_out
def test_a_reformer_step_compiles_for_16_tpu_chips(optimised, mesh):
    figures = planned(*DEEP, "--topology=v5e:4x4", *trainer(**mesh))
    assert (figures["devices"], figures["device_kind"], figures["fits"]) == (
        16,
        "TPU v5 lite",
        True,
    )
    assert figures["peak_bytes_per_device"] > figures["state_bytes_per_device"]


@pytest.mark.slow
@needs_libtpu
@with_no_route_out
def test_a_step_that_is_too_big_for_a_tpu_is_reported(optimised):
    flags = ["--config=reformer_tiny.gin", "--gin.ReformerLM.d_ff=40000000", "--topology=v5e:2x2"]
    figures = planned(*flags)
    assert not figures["fits"] and figures["peak_bytes_per_device"] > 16 * 2**30


def update_of(options):
    batch = example_batch(options)
    return planning.steps_for(options, jax.devices(), batch).update_shapes(batch)


@pytest.mark.parametrize("sharded", [pytest.param(False, marks=pytest.mark.slow), True])
def test_a_reformer_step_lowers_for_cuda(devices, sharded):
    devices(2)
    load_config("reformer_tiny.gin", [f"Trainer.sharded={sharded}"])
    options = Trainer()
    step, arguments = update_of(options)
    exported = jax.export.export(jax.jit(step), platforms=["cuda"])(*arguments)
    module = exported.mlir_module()
    assert exported.nr_devices == 2 and "stablehlo.all_reduce" in module
    assert ("stablehlo.all_gather" in module) == ("stablehlo.reduce_scatter" in module) == sharded


def test_only_remedies_that_are_not_in_use_are_suggested(tmp_path, monkeypatch, devices):
    devices(2)
    monkeypatch.setattr(planning, "_figures", lambda *_: REFUSED)

    def remedies(*bindings):
        load_config("decoder_tiny.gin", bindings)
        return plan(Trainer())["remedies"][:-1]

    first = remedies("Trainer.batch_size=4")
    assert first == [
        "Trainer.sharded = True",
        "Trainer.precision = 'bfloat16'",
        "DecoderLM.recompute = 'layers'",
        "DecoderLM.residual_precision = 'bfloat16'",
        "Trainer.microbatches = 2",
    ]
    last = [
        f"Trainer.{x}_parallel = 2, with Trainer.microbatches = 4" for x in ("sequence", "tensor")
    ]
    assert remedies("Trainer.batch_size=4", *first) == last
    assert remedies("Trainer.batch_size=4", *first, *last[0].split(", with ")) == []


@pytest.mark.slow
@pytest.mark.parametrize(("size", "is_suggested"), [(None, False), (4096, True)])
def test_chunks_are_suggested_only_if_smaller_than_those_in_use(monkeypatch, size, is_suggested):
    monkeypatch.setattr(planning, "_figures", lambda *_: REFUSED)
    load_config("decoder_tiny.gin", ["SEQ_LEN=2048", f"Trainer.loss_chunk_size={size}"])
    assert ("Trainer.loss_chunk_size = 1024" in plan(Trainer())["remedies"]) == is_suggested


WIDE = [
    "DecoderLM.d_model=256",
    "DecoderLM.d_ff=1024",
    "DecoderLM.n_layers=6",
    "Trainer.batch_size=8",
]


@pytest.mark.slow
def test_a_search_lists_what_fits_and_its_estimates_are_near_the_compiler_s(monkeypatch, devices):
    devices(2)
    load_config("decoder_tiny.gin", WIDE)
    # Too little for two copies of the weights, with their gradients and Adam's moments.
    small = topologies.Topology(jax.devices(), 72 * 2**20)
    monkeypatch.setattr(planning, "local_topology", lambda: small)
    found = searching.search(Trainer())
    best, *others = found["choices"]
    assert best["fits"] and not any(x["compiled"] for x in others)
    assert {x["bindings"]["Trainer.replicas"] for x in others} == {1}
    for axis in ("sequence", "tensor"):
        assert {x["bindings"][f"Trainer.{axis}_parallel"] for x in others} == {1, 2}
    for name, tolerance in {"collective_bytes": 0.1, "peak_bytes_per_device": 0.3}.items():
        assert best[name] == pytest.approx(best["compiled"][name], rel=tolerance)
    *table, flags = searching.describe_search(found).splitlines()
    assert table[4].endswith("compiled") and table[5].endswith("estimated")
    # Its flags give a mesh, which divides, and the step that was counted.
    load_config("decoder_tiny.gin", WIDE + flags.replace("--gin.", "").split())
    update, arguments = update_of(Trainer())
    assert count_flops(update.trace(*arguments).jaxpr.jaxpr) == 2 * best["flops_per_device"]


def test_a_search_says_so_if_nothing_fits(tmp_path, monkeypatch, devices):
    monkeypatch.setattr(planning, "local_topology", lambda: topologies.Topology(jax.devices(), 9))
    found = searching.search(toy_trainer(tmp_path, model=Dense(3)))
    assert not found["choices"] and "No mesh fits" in searching.describe_search(found)


def test_the_program_does_not_grow_with_depth():
    def products_and_roots(depth):
        load_config("decoder_tiny.gin", [f"DecoderLM.n_layers={depth}"])
        options = Trainer()
        step, arguments = update_of(options)
        text = step.lower(*arguments).as_text()
        return text.count("stablehlo.dot_general"), text.count("stablehlo.sqrt")

    assert products_and_roots(4) == products_and_roots(48) > (0, 0)


@pytest.mark.parametrize(("size", "parameters"), [("8b", 8_030_261_248), ("70b", 70_553_706_496)])
def test_the_large_decoders_have_llama_3_s_parameters(size, parameters):
    load_config(f"decoder_{size}.gin", ["SEQ_LEN=16"])
    options = Trainer()
    batch = example_batch(options)
    shapes = jax.eval_shape(transform(options.model).init, jax.random.key(0), *batch.inputs)
    assert (
        batch.target.shape == (1, 16) and sum(x.size for x in shapes.params.values()) == parameters
    )
