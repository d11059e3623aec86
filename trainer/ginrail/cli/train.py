"""`train`, which is also `ginrail train`."""

import shlex
from pathlib import PurePath
from typing import TYPE_CHECKING

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags

if TYPE_CHECKING:
    from ginrail.training import Trainer

USAGE = "train --config=FILE [--data=PATH] [--output_dir=DIR] [--gin.Trainer.steps=N ...]"
FLAGS = new_flags(config=True, data=True, hosts=True)
flags.DEFINE_string(
    "output_dir", None, "The run folder, by default runs/<config name>. A run there resumes.", FLAGS
)
flags.DEFINE_bool(
    "accept_changes", False, "Resume even if the config or data change what is learnt.", FLAGS
)

SAMPLE_TOKENS = 300


def run(arguments: Arguments) -> None:
    import gin

    from ginrail.cli.runs import join_hosts, print_metrics
    from ginrail.config.loading import load
    from ginrail.training import Trainer

    options = arguments.flags
    config = load(options.config, options.gin_param, options.data)
    join_hosts(options)
    output_dir = options.output_dir or gin.get_bindings(Trainer, False).get("output_dir")
    output_dir = output_dir or f"runs/{PurePath(options.config[-1]).stem}"
    trainer = config.trainer(output_dir=output_dir)
    config.require_effect(trainer)
    with config.locating():
        print_metrics(trainer.train(options.accept_changes), options.json)
    if not options.json:
        _show_what_next(trainer)


def _show_what_next(trainer: "Trainer") -> None:
    from ginrail.cli.sample import continuation, is_language_model
    from ginrail.decoding import Sampler
    from ginrail.errors import UsageError
    from ginrail.training import hosts
    from ginrail.training.console import say

    folder = shlex.quote(str(trainer.output_dir))
    if not is_language_model(trainer):
        say(f"To score it again: ginrail eval {folder}")
        return
    # Weights that are sharded over several hosts are too big to sample on one.
    if hosts.is_alone() or (hosts.is_primary() and not trainer.sharded):
        try:
            text = "".join(continuation(trainer, "", SAMPLE_TOKENS, Sampler(temperature=0.8)))
        except UsageError as error:
            say(f"This model can't be sampled: {error}")
            return
        print(f"\nA sample:\n{text}\n", flush=True)
    if hosts.is_primary():
        print(f"For more: ginrail sample {folder} --prompt='The ' --max_tokens=500")
