"""`train`, which is also `ginrail train`."""

import gc
import itertools
import re
import shlex
from collections.abc import Callable
from pathlib import PurePath
from typing import TYPE_CHECKING, Any

from ginrail.base.errors import UsageError
from ginrail.base.signals import stop_requests
from ginrail.cli.arguments import CONFIG, HOSTS, JSON, Flag
from ginrail.cli.streams import printable

if TYPE_CHECKING:
    from ginrail.training import Trainer

USAGE = "train --config=FILE [--data=PATH] [--output_dir=DIR] [--gin.Trainer.steps=N ...]"
FLAGS = [
    *CONFIG,
    Flag("output_dir=DIR", "The run folder, by default runs/<config name>. A run there resumes."),
    Flag("accept_changes", "Resume even if the config, data or code change what is learnt."),
    Flag("profile=FIRST:LAST", "The steps to write a JAX trace of."),
    JSON,
    *HOSTS,
]

SAMPLE_TOKENS = 300


def run(flags: Any) -> None:
    # What is imported lives to the end, so the collector needn't go over it again and again.
    gc.disable()
    import gin

    from ginrail.cli.runs import join_hosts, print_metrics
    from ginrail.config.loading import load
    from ginrail.parallel import hosts
    from ginrail.runs.folder import RunFolder
    from ginrail.training import Trainer
    from ginrail.training.startup.changes import advice_on_upgrade

    gc.freeze()
    gc.enable()

    profile = profiled_steps(flags.profile)
    config = load(flags.config, flags.gin_param, flags.data)
    join_hosts(flags)
    output_dir = flags.output_dir or gin.get_bindings(Trainer, False).get("output_dir")
    output_dir = output_dir or f"runs/{PurePath(flags.config[-1]).stem}"
    with advice_on_upgrade(RunFolder(output_dir), flags.config):
        trainer = config.trainer(output_dir=output_dir)
        config.require_effect(trainer)
        # Once the run has finished, a signal only cuts its sample short.
        with stop_requests() as signalled:
            with config.locating():
                print_metrics(trainer.train(flags.accept_changes, profile), flags.json)
            if not flags.json:
                _print_sample(trainer, signalled.is_set)
            hosts.leave()


def profiled_steps(text: str | None) -> tuple[int, int] | None:
    if text is None:
        return None
    match = re.fullmatch(r"(\d+):(\d+)", text)
    if not match or not 0 < int(match[1]) <= int(match[2]):
        raise UsageError(f"--profile is '{text}'. Give a first and a last step, as in 10:12.")
    return int(match[1]), int(match[2])


def _print_sample(trainer: "Trainer", is_signalled: Callable[[], bool]) -> None:
    from ginrail.data.interface import spec_of
    from ginrail.decoding import Sampler
    from ginrail.inference import TrainedModel
    from ginrail.parallel import hosts
    from ginrail.parallel.messages import only_warning, say
    from ginrail.runs.folder import RunFolder
    from ginrail.training import BradleyTerry

    folder, spec = shlex.quote(str(trainer.output_dir)), spec_of(trainer.data)
    if isinstance(trainer.objective, BradleyTerry):
        say(f"To use it: ginrail export {folder} --format=hf --output=FOLDER")
        return
    # Weights that are sharded over several hosts may be too big for one.
    if spec.is_chat or spec.is_plain or (trainer.spreads_weights and not hosts.is_alone()):
        flag = " --chat" * spec.is_chat + " --prompt=TEXT" * spec.is_plain
        say(f"To use it: ginrail sample {folder}{flag}")
        return
    with only_warning("sample this model"):
        model = TrainedModel(trainer)
        hosts.leave()  # The others needn't wait for host 0's sample.
        if model.kind != "language model":
            say(f"To use it: ginrail {'eval' if model.kind == 'other' else 'sample'} {folder}")
        elif hosts.is_primary():
            pieces = model.stream("", SAMPLE_TOKENS, Sampler(temperature=0.8))
            text = printable("".join(itertools.takewhile(lambda _: not is_signalled(), pieces)))
            print(f"\nA sample:\n{text}\n")
            print(f"For more: ginrail sample {folder} --prompt='The ' --max_tokens=500")
            with only_warning("keep the sample"):
                RunFolder(trainer.output_dir).write_sample(text)
