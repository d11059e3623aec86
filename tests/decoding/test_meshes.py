"""Sampling from weights as a run holds them: stacked, adapted, sharded and on several hosts."""

import json
from dataclasses import replace

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from drills.processes import train_on_hosts, trainer
from ginrail.base.params import info_of
from ginrail.core import Variables, transform
from ginrail.core.shards import Stacked
from ginrail.decoding.cached import Cached
from ginrail.decoding.drawing import Rows, Rule
from ginrail.decoding.placement import with_layers_as_views
from ginrail.inference import load
from ginrail.layers import Experts
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.mesh import MeshShape
from ginrail.runs import stored
from ginrail_models import DecoderLM
from support.checks import KEY, normal
from support.commands import CASES, command
from support.pretrained import write_llama
from support.sandbox import with_no_route_out

DEVICES, TOKEN = jax.devices(), np.zeros((1, 1), np.int32)
OBJECTIVE = """
import json, os
import gin, jax
from ginrail.decoding import Sampler
from ginrail.decoding.cached import Cached
from ginrail.training import Objective

@gin.configurable
class Rolled(Objective):
    def prepare(self, batch, model):
        prompts = [row[: 2 + row[0] % 5] for row in batch.inputs[0] for _ in range(2)]
        drawn = model.sample(prompts, 4, Sampler(top_p=0.9, repetition_penalty=1.2))
        with open(f"{os.environ['ROLLOUTS']}{jax.process_index()}", "a") as file:
            print(json.dumps([x.tokens for x in drawn]), file=file)
        return batch

    def __call__(self, models, batch):
        log_probs = models.trained.log_probs(batch.inputs, batch.target)
        return {"loss": (-log_probs.sum(), batch.mask.sum())}
"""
CONFIG = """
import rolled
Trainer.objective = @Rolled()
Trainer.data = @Text()
Text.seq_len = 16
Trainer.model = @DecoderLM()
DecoderLM.d_model = 8
DecoderLM.d_ff = 8
DecoderLM.n_layers = 2
DecoderLM.n_heads = 2
DecoderLM.init_stddev = 0.5
Trainer.lora = @LoRA()
Trainer.optimizer = @SGD
Trainer.batch_size = 4
Trainer.steps = 2
Trainer.eval_examples = 4
Trainer.callbacks = [@Samples()]
Samples.max_tokens = 4
"""


@pytest.mark.slow
@pytest.mark.release
@with_no_route_out
def test_two_hosts_with_sharded_weights_draw_what_one_device_does(tmp_path, monkeypatch):
    (tmp_path / "rolled.py").write_text(OBJECTIVE)
    (tmp_path / "my.gin").write_text(CONFIG)
    flags = f"--config={tmp_path / 'my.gin'}", f"--data={CASES / 'prose.txt'}"
    envs = [{"ROLLOUTS": tmp_path / "hosts"}] * 2
    hosts = train_on_hosts(tmp_path / "two", *flags, "--gin.Trainer.sharded=True", envs=envs)
    monkeypatch.setenv("ROLLOUTS", str(tmp_path / "alone"))
    loops, draw = [], Cached._draw
    monkeypatch.setattr(Cached, "_draw", lambda *x: loops.append(len(x[4].token)) or draw(*x))
    command("train", *flags, f"--output_dir={tmp_path / 'one'}", "--json")
    assert sorted(loops) == [1, 8]  # One trace for the callback, and one for all steps.
    for host in hosts:
        host.ends(0)
    alone, first, second = (
        list(map(json.loads, (tmp_path / name).read_text().splitlines()))[-3:]
        for name in ("alone0", "hosts0", "hosts1")
    )
    assert alone == [x + y for x, y in zip(first, second, strict=True)] and alone[0] != alone[1]
    one, two = ((tmp_path / x / "samples/2-sample_0.txt").read_bytes() for x in ("one", "two"))
    assert one == two != b""


def loop_of(model, variables, batch):
    cached, zeros = Cached(model, 8), np.zeros(batch, np.int32)
    rows = Rows(np.zeros((batch, 2), np.uint32), zeros, zeros, zeros != 0, None)
    cache, rule = cached.start.eval_shape(variables, batch), Rule(None, None, None, zeros[:0], None)
    return cached.draw.lower(variables, cache, rule, rows, 1).compile()


@pytest.mark.slow
@pytest.mark.parametrize("shape", [MeshShape(1, 1), MeshShape(1, 2, expert=2)])
def test_a_token_neither_copies_nor_moves_all_of_a_layer_s_experts(shape, optimised):
    layer = Experts(96, 256, 2)
    model = transform(DecoderLM(16, 32, n_layers=2, n_heads=2, feed_forward=layer), "bfloat16")
    shapes = jax.eval_shape(model.init, KEY, TOKEN)
    layout, params = OnMesh(DEVICES[: np.prod(shape)], shape, True), dict(shapes.params)
    for path in [path for path in params if path.startswith("blocks/0/")]:  # As a step holds them.
        other = path.replace("/0/", "/1/")
        x = jax.ShapeDtypeStruct((2, *params.pop(other).shape), np.float32)
        cut = layout.sharding(x, info_of(shapes.constants, path).axes, stacked=True)
        params[path] = Stacked(x.update(sharding=cut), (path, other))
    loop = loop_of(model, replace(shapes, params=params), 1)
    # A device's part of one of a layer's three weights would be four times as much, or more.
    assert loop.memory_analysis().temp_size_in_bytes < 256 * 32 * 96 * 4 / 16


@pytest.mark.slow
@pytest.mark.release
def test_a_stored_run_samples_on_its_own_mesh_what_one_device_does(tmp_path, devices, monkeypatch):
    flags = trainer(steps=2, eval_examples=16, tensor_parallel=2, expert_parallel=2)
    flags += ["--gin.SEQ_LEN=16", "--gin.DecoderLM.n_layers=1"]
    flags += ["--gin.Normal.stddev=0.5", "--gin.output/Normal.stddev=0.5"]
    flags += [f"--data={CASES / 'prose.txt'}", f"--output_dir={tmp_path}", "--json"]
    devices(4)
    command("train", "--config=moe_tiny.gin", *flags)

    def sampled(count, part):
        monkeypatch.setattr(jax, "local_devices", lambda: DEVICES[:count])
        model = load(tmp_path)
        up = model.variables.params["blocks/0/feed_forward/layer/up/kernel"]
        assert up.sharding.shard_shape(up.shape) == part
        # Row by row, and then so many rows at once that they take the batched products.
        return model.generate(["one", "three"], 6), model.generate(list("abcdefgh"), 6)

    expected = sampled(1, (8, 64, 64))
    assert sampled(4, (4, 64, 32)) == expected and len(set(expected[1])) > 1


@pytest.mark.slow
@pytest.mark.xfail(jax.__version_info__ < (0, 11), reason="Its XLA gathers all layers at once.")
@pytest.mark.parametrize("batch", [1, 4])
def test_the_loop_holds_no_gathered_copy_of_sharded_weights(batch, optimised):
    model, mesh = transform(DecoderLM(64, 128, 256, 8, 2)), Mesh(np.array(DEVICES), ("shard",))
    shapes, cut = jax.eval_shape(model.init, KEY, TOKEN), NamedSharding(mesh, P("shard"))
    params = {k: x.update(sharding=cut) for k, x in shapes.params.items()}
    loop = loop_of(model, replace(shapes, params=params), batch)
    whole = sum(4 * x.size for x in shapes.params.values())
    assert loop.memory_analysis().temp_size_in_bytes < whole / 4
    keys = loop.output_shardings[2].state["blocks/0/attention/keys"]
    assert keys.shard_shape((batch, 2, 8, 64))[0] == 1


def test_on_a_cpu_a_stack_s_layers_are_not_copied_and_it_can_be_donated_afterwards():
    stack = jax.numpy.asarray(normal(2, 16, 16)) + 0
    address = stack.unsafe_buffer_pointer()
    params = with_layers_as_views(Variables({"0/w": Stacked(stack, ("0/w", "1/w"))})).params
    assert [x.unsafe_buffer_pointer() - address for x in params.values()] == [0, 1024]
    np.testing.assert_array_equal(params.pop("1/w"), normal(2, 16, 16)[1])
    params.clear()
    assert jax.jit(jax.numpy.negative, donate_argnums=0)(stack).unsafe_buffer_pointer() == address


@pytest.mark.slow
def test_weights_that_don_t_fit_one_device_are_sharded(tmp_path, monkeypatch):
    name = write_llama(tmp_path / "base")
    whole = load(name)
    size = sum(x.nbytes for x in whole.variables.params.values())
    monkeypatch.setattr(stored, "memory_bytes", lambda _: size // 2)
    sharded, prompts = load(name), ["one", "two three", "four", "five six seven"]
    assert not any(x.is_fully_replicated for x in sharded.variables.params.values())
    assert sharded.generate(prompts, 6) == whole.generate(prompts, 6)
