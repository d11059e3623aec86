"""Parameters' axes and roles, and weights that lie stacked or apart."""

import fnmatch
import re
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from ginrail import UsageError
from ginrail.base.params import info_of
from ginrail.base.shipped import SHIPPED
from ginrail.config import load_config
from ginrail.core import add_loss, child, param, scan_layers, transform
from ginrail.core.shards import Stacked
from ginrail.data import Batch
from ginrail.layers import (
    Constant,
    Dense,
    Embedding,
    Orthogonal,
    ReversibleBlock,
    ReversibleStack,
    VarianceScaling,
)
from ginrail.optim import (
    SGD,
    SM3,
    Adafactor,
    AdamW,
    Muon,
    ParameterGroups,
    described_by,
    per_tensor,
)
from ginrail.parallel.layouts import OnMesh
from ginrail.parallel.mesh import MeshShape
from ginrail.training import Objective, PretrainedLM, Trainer
from ginrail.training.step.flops import count_flops
from ginrail.training.step.optimizer import Optimizer
from ginrail.training.step.passes import StepInputs
from ginrail.training.step.stacked import unstacked
from support.checks import KEY, assert_close, normal
from support.steps import stepped, steps_of

TOKENS, TARGET = np.random.default_rng(0).integers(16, size=(2, 4, 8), dtype=np.int32)
BATCH = Batch((TOKENS,), TARGET, np.ones((4, 8), np.float32))
IMAGES = (np.zeros((1, 8, 8, 1), np.float32),)
INPUTS = dict.fromkeys(["MLP", "LeNet", "ResNet", "ImageFlow"], IMAGES)
INPUTS |= {"Translator": (TOKENS, TOKENS), "Transducer": (normal(1, 4, 9),)}
USUAL = ["table", "*embed*", "positions", "head", "logits"]


def shapes_of(layer, *inputs):
    return jax.eval_shape(transform(layer).init, KEY, *inputs)


def muon_takes(variables, **options):
    with described_by(variables.constants):
        return set(jax.eval_shape(Muon(**options).init, variables.params)[0][0].mu)


def decayed(variables):
    ones = {path: np.ones((1,) * x.ndim, np.float32) for path, x in variables.params.items()}
    optimizer, zeros = SGD(1.0, weight_decay=1.0), jax.tree.map(np.zeros_like, ones)
    with described_by(variables.constants):
        updates, _ = optimizer.update(zeros, optimizer.init(ones), ones)
    return {path for path, x in updates.items() if np.any(np.asarray(x))}


def shipped_models():
    """One of each architecture. The fine-tuning configs have a DecoderLM. Experts go by neither
    rank nor name."""
    found = {}
    for path in sorted(SHIPPED.glob("*.gin")):
        load_config(path)
        model = Trainer().model
        if not isinstance(getattr(model, "body", model), PretrainedLM) and "moe" not in path.name:
            if depths := {"n_layers", "depth"} & vars(model).keys():
                model = replace(model, **dict.fromkeys(depths, 1))
            found[re.sub(r"[\d.]+", "", repr(model))] = model
    return found.values()


def test_shipped_models_are_treated_as_their_ranks_and_names_say(devices):
    devices(4)
    layout = OnMesh(jax.devices(), MeshShape(1, 4), sharded=True)
    for model in shipped_models():
        variables = shapes_of(model, *INPUTS.get(type(model).__name__, (TOKENS,)))
        matrices = {path for path, x in variables.params.items() if x.ndim > 1}
        assert decayed(variables) == matrices
        for names in (USUAL, ["table"]):
            named = {p for p in matrices for name in names if fnmatch.filter(p.split("/"), name)}
            assert muon_takes(variables, adam_for=names) == matrices - named
        for path, sharding in layout.shardings(variables.params, variables.constants).items():
            # Nothing but experts changes what an initializer is given.
            assert not info_of(variables.constants, path).has_experts
            shape = list(variables.params[path].shape)
            if fitting := [size for size in shape if size % 4 == 0]:
                shape[shape.index(max(fitting))] //= 4
            assert list(sharding.shard_shape(variables.params[path].shape)) == shape


def test_a_role_decides_where_no_name_does():
    def layer():
        for role in ("input", "hidden", "output", "vector", None):
            param(str(role), (2, 2), Constant(), role=role)
        child("head", lambda: param("w", (2, 2), Constant(), role="hidden"))()

    variables = shapes_of(layer)
    assert muon_takes(variables) == {"hidden", "None"}
    assert decayed(variables) == variables.params.keys() - {"vector"}


def test_axes_and_a_role_change_no_initial_weight():
    plain, marked = (
        transform(dense).init(KEY, normal(1, 3)).params
        for dense in (Dense(2), Dense(2, axes=("model", "hidden"), role="hidden"))
    )
    assert_close(marked, plain, 0)


@pytest.mark.parametrize(
    ("marks", "message"),
    [
        ({"role": "head"}, "Choose from"),
        ({"axes": ("model",)}, "Give each axis a name"),
        ({"axes": ("model", "expert")}, "Put 'expert' first"),
    ],
)
def test_a_wrong_mark_is_explained(marks, message):
    with pytest.raises(UsageError, match=message):
        shapes_of(lambda: param("w", (2, 2), Constant(), **marks))


def test_each_expert_is_initialised_alone():
    def layer():
        for name, init in {"uniform": VarianceScaling(), "orthogonal": Orthogonal()}.items():
            param(name, (4, 32, 32), init, axes=("expert", "model", "hidden"))

    params = jax.device_get(jax.jit(transform(layer).init)(KEY).params)
    np.testing.assert_allclose(params["uniform"].var((1, 2)), 1 / 32, rtol=0.1)
    assert len({x.tobytes() for x in params["uniform"]}) == 4
    for x in params["orthogonal"]:
        assert_close(x @ x.T, np.eye(32))


def experts(x):
    kernel = param("kernel", (4, 8, 8), VarianceScaling(), axes=("expert", "model", None))
    bias = param("bias", (4, 8), jax.random.normal, axes=("expert", "model"))
    return x + jnp.tanh(jnp.einsum("...i,eio->...eo", x, kernel) + bias).mean(-2)


def with_experts(tokens):
    embedding = child("embedding", Embedding(16, 8))
    return embedding.logits(scan_layers([experts] * 2, embedding(tokens)))


def split(arrays):
    """With a parameter for each expert."""
    parts = {k: [x] if k.endswith("table") else x for k, x in jax.device_get(arrays).items()}
    return {f"{path}/{n}": x for path, own in parts.items() for n, x in enumerate(own)}


@pytest.mark.parametrize(
    "optimizer",
    [
        AdamW(0.1, weight_decay=0.5),
        SM3(),
        Adafactor(min_dim_size_to_factor=2),
        per_tensor(optax.chain(optax.clip_by_block_rms(0.1), SM3())),
    ],
    ids=["AdamW", "SM3", "Adafactor", "a user's"],
)
def test_each_expert_is_updated_alone(optimizer):
    def second_update(params, gradients):
        _, state = optimizer.update(params, optimizer.init(params), params)
        return optimizer.update(gradients, state, params)[0]

    variables = shapes_of(experts, normal(1, 8))
    params, gradients = (
        {path: normal(*x.shape, seed=seed) for path, x in variables.params.items()}
        for seed in (0, 1)
    )
    expected = jax.jit(second_update)(split(params), split(gradients))
    with described_by(variables.constants):
        assert_close(split(jax.jit(second_update)(params, gradients)), expected)


def test_muon_orthogonalises_each_expert_of_stacked_and_sharded_layers(devices):
    devices(4)
    steps = steps_of(with_experts, BATCH, optimizer=Muon, sharded=True)
    state = steps.initialize(steps.first, BATCH)
    before = jax.device_get(unstacked(state.variables))
    state, _, _ = steps.update(state, StepInputs.of(0, 1), BATCH)
    of_experts = [x for x in jax.tree.leaves(state.stacks) if x.ndim > 2]
    assert {x.sharding.shard_shape(x.shape) for x in of_experts} == {(2, 1, 8, 8), (2, 1, 8)}

    def loss(params):
        logits, _ = transform(with_experts).apply(replace(before, params=params), None, TOKENS)
        return optax.softmax_cross_entropy_with_integer_labels(logits, TARGET).mean()

    @jax.jit
    def by_hand(params, gradients):
        return optax.apply_updates(params, Muon().update(gradients, Muon().init(params), params)[0])

    expected = by_hand(split(before.params), split(jax.jit(jax.grad(loss))(before.params)))
    assert_close(split(unstacked(state.variables).params), expected, 1e-4)


def test_flops_count_each_token_s_own_expert():
    def routed(x, kernel):
        return jax.lax.ragged_dot(x, kernel, jnp.array([4, 0, 6])).sum()

    arguments, by_hand = (normal(10, 5), normal(3, 5, 7)), 2 * 10 * 5 * 7
    assert count_flops(jax.make_jaxpr(routed)(*arguments).jaxpr) == by_hand
    assert count_flops(jax.make_jaxpr(jax.grad(routed, (0, 1)))(*arguments).jaxpr) == 3 * by_hand
    every_expert = 2 * 32 * (2 * 4 * 8 * 8 + 8 * 16)
    assert steps_of(with_experts, BATCH).model_flops(BATCH) == 3 * every_expert


def lion(learning_rate=0.1):
    return per_tensor(optax.lion(learning_rate))


@pytest.mark.parametrize(
    ("optimizer", "is_stacked"),
    [
        (lion, True),
        (AdamW(), True),
        (optax.chain(optax.clip_by_global_norm(1), AdamW()), False),
        (optax.inject_hyperparams(AdamW), False),
        (ParameterGroups([{"params": "*/bias"}], lion), True),
        (ParameterGroups([{"params": "1"}], lion), False),
    ],
)
def test_layers_stay_stacked_for_an_optimizer_that_says_so(optimizer, is_stacked):
    assert bool(steps_of(with_experts, BATCH, optimizer=optimizer).traced.groups) == is_stacked


def test_a_mark_on_an_optimizer_with_other_dicts_is_refused():
    optimizer = Optimizer(per_tensor(optax.inject_hyperparams(optax.sgd)(0.1)))
    with pytest.raises(UsageError, match="a dict that isn't by path"):
        optimizer.require_fit({}, {"w": normal(2)}, frozen=())


def temporary_bytes(function, *arguments):
    return jax.jit(function).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


def bytes_of(variables):
    return sum(4 * x.size for x in jax.tree.leaves(variables.params))


def random_variables(layer, x):
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: np.float32(rng.normal(0, 0.1, x.shape)), shapes_of(layer, x))


def plain_stack(x):
    return scan_layers([Dense(x.shape[-1])] * 8, x)


def reversible_stack(x):
    return sum(ReversibleStack([ReversibleBlock(*[Dense(x.shape[-1])] * 2)] * 8)(x))


@pytest.mark.parametrize("layer", [plain_stack, reversible_stack])
def test_evaluation_makes_no_stack_of_weights_that_lie_apart(layer):
    model, x = transform(layer), normal(1, 2, 64)
    variables = random_variables(layer, x)
    assert temporary_bytes(model.apply, variables, KEY, x) < bytes_of(variables) / 3

    def in_mode(mode):
        def total(variables):
            return jnp.sin(model.apply(variables, KEY, x, mode=mode)[0]).sum()

        return jax.jit(lambda x: (total(x), jax.grad(total)(x)))(variables)

    assert_close(in_mode("eval"), in_mode("train"))


@pytest.mark.xfail(jax.__version_info__ < (0, 11), reason="Its XLA slices all layers out at once.")
@pytest.mark.parametrize("layer", [plain_stack, reversible_stack])
def test_a_decoding_step_holds_no_copy_of_all_stacked_weights(layer):
    def step(variables):
        return transform(layer).apply(variables, None, normal(1, 1, 64), mode="decode")[0]

    variables, stacks = random_variables(layer, normal(1, 1, 64)), {}
    for path in (path for path in variables.params if path.startswith("0/")):
        paths = tuple(f"{n}{path[1:]}" for n in range(8))
        stacks[path] = Stacked(np.stack([variables.params[own] for own in paths]), paths)
    stacked = replace(variables, params=stacks)
    assert temporary_bytes(step, stacked) < bytes_of(variables) / 3
    assert_close(jax.jit(step)(stacked), jax.jit(step)(variables))


class Twice(Objective):
    def __call__(self, models, batch):
        first, second = (models.trained(x).sum() for x in (*batch.inputs, batch.target))
        return {"loss": (first - second, batch.mask.sum())}


def test_a_stack_that_adds_a_loss_can_be_called_twice():
    def penalised(x):
        add_loss("size", jnp.full(len(x), param("w", (), Constant(0.5))))
        return x

    def model(tokens):
        return scan_layers([penalised] * 3, jnp.float32(tokens))

    (outputs,), _ = stepped(steps_of(model, BATCH, objective=Twice()), BATCH, count=1)
    assert_close(np.divide(*outputs.totals["size"]), 2 * 3 * 0.5)
