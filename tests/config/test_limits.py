"""Numbers that are far too large, or aren't numbers."""

import inspect
import math

import pytest

import ginrail_models
from drills.processes import saved_steps
from ginrail import UsageError, data, layers, optim, training
from ginrail.base.ranges import checked
from support.commands import command
from support.toys import toy_trainer

HUGE = 10**20
# Where a huge number means never, or all.
UNLIMITED = {"steps", "log_every", "eval_every", "checkpoint_every", "keep_every", "max_skipped"}
UNLIMITED |= {"eval_examples", "keep_checkpoints", "loss_chunk_size"}
INFINITE = {"clip_norm", "checkpoint_seconds", "checkpoint_timeout", "reward_timeout"}


def takes(annotation, value):
    try:
        return isinstance(checked("It", value, annotation), int | float)
    except UsageError:
        return False


def test_every_size_has_a_limit_and_every_rate_is_finite():
    huge, infinite = set(), set()
    for package in (ginrail_models, data, layers, optim, training):
        for name in filter(lambda x: callable(getattr(package, x)), package.__all__):
            for key, x in inspect.signature(getattr(package, name)).parameters.items():
                if not any(bound in str(x.annotation) for bound in ("Ge(", "Gt(")):
                    continue
                assert not takes(x.annotation, math.nan), (name, key)
                if takes(x.annotation, math.inf):
                    infinite.add(key)
                elif takes(x.annotation, HUGE) and not takes(x.annotation, 1.5):
                    huge.add(key)
    of_steps = {"warmup_steps", "steps_per_decay", "steps_per_cycle", "patience"}
    assert (huge, infinite) == (UNLIMITED | of_steps | {"samples"}, INFINITE)


@pytest.mark.parametrize(
    ("binding", "limit"),
    [
        (f"Trainer.batch_size={HUGE}", "16777216"),
        ("Trainer.microbatches=1000000", "65536"),
        ("DecoderLM.n_layers=1000000", "1024"),
        ("DecoderLM.n_layers=inf", "finite"),
        ("DecoderLM.init_stddev=inf", "finite"),
        ("MultifactorSchedule.constant=inf", "finite"),
    ],
)
def test_a_number_past_its_limit_is_refused_with_that_limit(binding, limit):
    error = command("check", "--config=decoder_tiny.gin", f"--gin.{binding}", status=2).stderr
    assert binding.partition("=")[0] in error and limit in error


@pytest.mark.slow
def test_a_run_with_every_limit_lifted_trains_and_saves(tmp_path):
    lifted = dict.fromkeys(UNLIMITED, HUGE) | dict.fromkeys(INFINITE, math.inf)
    del lifted["reward_timeout"]  # It is GRPO's.
    with toy_trainer(tmp_path, **lifted).open() as run:
        run.advance(2)
        assert math.isfinite(run.evaluate()["loss"]) and run.loop.record.skipped == 0
    assert saved_steps(tmp_path) == [2]
