"""A feed-forward of the user's own, in both models that take one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from ginrail import UsageError
from ginrail.config import load_config
from ginrail.core import add_loss, child, splittable, transform
from ginrail.data.tokenizers import SpecialTokens
from ginrail.decoding import Decoder
from ginrail.huggingface import exporting
from ginrail.layers import (
    Conv,
    Dense,
    Dropout,
    Experts,
    FeedForward,
    LayerNorm,
    LocalAttention,
    Rotary,
)
from ginrail.training import Trainer
from ginrail_models import DecoderLM, ReformerLM
from support.checks import KEY, assert_close, random_variables, run
from support.commands import CASES

TOKENS = np.random.default_rng(0).integers(11, size=(2, 6), dtype=np.int32)
SIZES = {"vocab_size": 11, "d_model": 8, "n_layers": 2, "n_heads": 2}
DECODER = DecoderLM(**SIZES, init_stddev=0.5)
REFORMER = ReformerLM(**SIZES, attention=LocalAttention(3), ff_chunk_size=4)
both = pytest.mark.parametrize("model", [DECODER, REFORMER], ids=["decoder", "reformer"])


@splittable
def own(x):
    """With the names that the block around it has too."""
    y = child("dense", Dense(x.shape[-1]))(child("norm", LayerNorm())(x))
    add_loss("size", jnp.square(y))
    return Dropout(0.1)(y)


def running_sum(x):
    return x.cumsum(1)


def shapes_of(model):
    return jax.eval_shape(transform(model).init, KEY, TOKENS)


@both
def test_the_layers_take_a_list_in_turn_and_none_is_the_default(model):
    given = [None, own, FeedForward(5)]
    params = shapes_of(replace(model, n_layers=4, d_ff=7, dropout=0.1, feed_forward=given)).params
    kernels = ["0/feed_forward/up", "1/feed_forward/layer/dense", "2/feed_forward/up"]
    widths = [params[f"blocks/{x}/kernel"].shape[1] for x in [*kernels, "3/feed_forward/up"]]
    assert widths == [7, 8, 5, 7]


def test_a_reformer_cuts_no_unknown_layer_into_chunks():
    model = replace(REFORMER, n_layers=1, feed_forward=running_sum)
    assert_close(run(model, TOKENS)[0], run(replace(model, ff_chunk_size=99), TOKENS)[0])


@pytest.mark.slow
def test_a_layer_that_mixes_positions_with_no_cache_is_decoded_by_full_passes():
    model = transform(replace(DECODER, n_layers=1, feed_forward=Conv(8)))
    variables = random_variables(model.layer, TOKENS)
    decoder = Decoder(model, variables, capacity=6)
    logits, _ = decoder.step(decoder.prefill(TOKENS[:, :3].tolist())[1], TOKENS[:, 3])
    assert_close(logits, jax.jit(model.apply)(variables, None, TOKENS[:, :4])[0][:, -1], 1e-4)


@pytest.mark.parametrize(("given", "message"), [(Dense(1), "input's shape"), ([], "is empty")])
def test_what_is_no_feed_forward_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        shapes_of(replace(DECODER, feed_forward=given))


def test_an_option_that_a_given_layer_leaves_idle_is_named_once(capsys):
    for d_ff, given in [(12, [None, own]), (13, own), (13, FeedForward(5))]:
        shapes_of(replace(DECODER, d_ff=d_ff, feed_forward=given))
    (line,) = capsys.readouterr().err.splitlines()
    assert "DecoderLM.d_ff = 13 has no effect" in line


def test_only_the_chosen_layers_of_a_decoder_are_rotary():
    def sines(rotary):
        model = transform(replace(DECODER, rotary=rotary))
        return str(jax.make_jaxpr(model.init_with_output)(KEY, TOKENS)).count(" sin ")

    assert [sines(x) for x in ([True, Rotary(5)], [False, True], [False])] == [4, 2, 0]


def exported(model):
    variables = shapes_of(model)
    params = {path: np.ones(x.shape) for path, x in variables.params.items()}
    special = SpecialTokens(0, None, (1,))
    files = exporting.model_files(model, replace(variables, params=params), special, 8, None)
    return {name: b"".join(chunks) for name, chunks in files.items()}


def test_an_export_is_the_same_however_the_model_was_spelt():
    spelt = replace(DECODER, feed_forward=FeedForward(5, "silu", False, gated=True))
    found = exported(replace(spelt, rotary=[Rotary(5), Rotary(5)]))
    assert found == exported(replace(DECODER, d_ff=5, rotary=Rotary(5)))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"feed_forward": own}, "the same FeedForward in every layer"),
        ({"feed_forward": [None, own]}, "the same FeedForward in every layer"),
        ({"feed_forward": [None, FeedForward(5)]}, "the same FeedForward in every layer"),
        ({"rotary": [True, Rotary(5)]}, r"fits no family.* rotary\[1\].base is 5, not 10000"),
        ({"feed_forward": Experts(4, n_shared=1)}, "mixtral, but feed_forward.n_shared is 1"),
    ],
)
def test_an_export_refuses_what_transformers_cannot_express(changes, message):
    with pytest.raises(UsageError, match=message):
        exported(replace(DECODER, **changes))


@pytest.mark.parametrize("name", ["decoder", "reformer"])
def test_it_takes_adapters_packing_and_split_sequences_if_it_can(tmp_path, devices, name):
    devices(2)
    data = f"Text.path='{CASES / 'prose.txt'}'", "Text.pack=True", "SEQ_LEN=8"
    load_config(f"{name}_tiny.gin", [*data, "Trainer.lora=@LoRA()", "Trainer.sequence_parallel=2"])

    def step_with(layer):
        model = replace(Trainer().model, feed_forward=layer)
        return Trainer(model, output_dir=tmp_path).preflight().steps.shapes

    assert "blocks/1/feed_forward/layer/dense/lora_b" in step_with(own).variables.params
    with pytest.raises(UsageError, match="running_sum may need all of it"):
        step_with(running_sum)
