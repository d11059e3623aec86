import json

import jax
import pytest

from drills.processes import Process
from ginrail.config import load_config
from ginrail.layers import Dense
from ginrail.training import Trainer
from ginrail.training.plan import example_batch, plan
from ginrail.training.program import Program
from support.sandbox import with_no_route_out
from support.toys import toy_trainer

DEEP = ["--config=reformer_tiny.gin", "--gin.ReformerLM.n_layers=12", "--gin.Trainer.batch_size=16"]
DEEP += ["--gin.ReformerLM.d_model=512", "--gin.ReformerLM.d_ff=2048"]


def planned(*flags, devices=1):
    return json.loads(Process("plan", "--json", *flags, devices=devices).ends(0).stdout)


@pytest.mark.parametrize("sharded", [False, True])
def test_the_counts_are_those_worked_out_by_hand(tmp_path, devices, sharded):
    devices(2)
    figures = plan(toy_trainer(tmp_path, model=Dense(3), microbatches=2, sharded=sharded))
    # A product of [8, 8] and [8, 3] forward, and one for the kernel's gradient.
    assert (figures["parameters"], figures["flops_per_step"]) == (27, 2 * (2 * 8 * 8 * 3))
    assert figures["fits"] and not list(tmp_path.iterdir())


@pytest.mark.slow
def test_on_8_devices_each_holds_under_a_sixth_and_never_the_whole_model():
    replicated, sharded = (
        planned(*DEEP, f"--gin.Trainer.sharded={s}", devices=8) for s in (False, True)
    )
    assert sharded["state_bytes_per_device"] < replicated["state_bytes_per_device"] / 6
    assert sharded["peak_bytes_per_device"] < replicated["peak_bytes_per_device"] / 3


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
@with_no_route_out
def test_a_reformer_step_compiles_for_16_tpu_chips(sharded):
    figures = planned(*DEEP, "--topology=v5e:4x4", f"--gin.Trainer.sharded={sharded}")
    assert (figures["devices"], figures["device_kind"], figures["fits"]) == (
        16,
        "TPU v5 lite",
        True,
    )
    assert figures["peak_bytes_per_device"] > figures["state_bytes_per_device"]


@pytest.mark.slow
@with_no_route_out
def test_a_step_that_is_too_big_for_a_tpu_is_reported():
    flags = ["--config=reformer_tiny.gin", "--gin.ReformerLM.d_ff=40000000", "--topology=v5e:2x2"]
    figures = planned(*flags)
    assert not figures["fits"] and figures["peak_bytes_per_device"] > 16 * 2**30


@pytest.mark.parametrize("sharded", [False, True])
def test_a_reformer_step_lowers_for_cuda(devices, sharded):
    devices(2)
    load_config("reformer_tiny.gin", [f"Trainer.sharded={sharded}"])
    trainer = Trainer()
    step, arguments = Program(trainer, jax.devices()).update_shapes(example_batch(trainer))
    exported = jax.export.export(jax.jit(step), platforms=["cuda"])(*arguments)
    assert exported.platforms == ("cuda",) and "all_reduce" in exported.mlir_module()
