"""`ginrail sample`."""

import json
import re
from collections.abc import Iterator
from typing import TYPE_CHECKING

from absl import flags

from ginrail.cli.arguments import Arguments, new_flags
from ginrail.errors import UsageError

if TYPE_CHECKING:
    from ginrail.decoding import Sampler
    from ginrail.training import Trainer

USAGE = "ginrail sample RUN [--prompt=TEXT] [--max_tokens=N] [--temperature=T] [--seed=S]"
FLAGS = new_flags()
flags.DEFINE_string("prompt", "", "The text to continue.", FLAGS)
flags.DEFINE_integer("max_tokens", 256, "How many tokens to draw.", 0, flag_values=FLAGS)
flags.DEFINE_float("temperature", 1.0, "Lower is safer, and 0 is greedy.", 0, flag_values=FLAGS)
flags.DEFINE_integer("top_k", None, "Draw from this many likeliest tokens.", 1, flag_values=FLAGS)
flags.DEFINE_float(
    "top_p", 1.0, "Draw from the likeliest tokens of this total mass.", flag_values=FLAGS
)
flags.DEFINE_integer("seed", 0, "The same seed gives the same text.", 0, flag_values=FLAGS)

# All but tab and newline. A young model draws bytes that would command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def run(arguments: Arguments) -> None:
    from ginrail.cli.runs import open_run
    from ginrail.decoding import Sampler

    options = arguments.flags
    sampler = Sampler(options.temperature, options.top_k, options.top_p, options.seed)
    trainer = open_run(arguments.run, options.gin_param)
    if not is_language_model(trainer):
        raise UsageError(f"{arguments.run} is no language model. Use `ginrail eval` to score it.")
    pieces = continuation(trainer, options.prompt, options.max_tokens, sampler, options.json)
    if options.json:
        print(json.dumps({"prompt": options.prompt, "continuation": "".join(pieces)}))
        return
    print(options.prompt, end="", flush=True)
    for piece in pieces:
        print(piece, end="", flush=True)
    print()


def is_language_model(trainer: "Trainer") -> bool:
    from ginrail.data.mixture import leading

    return all(hasattr(leading(trainer.data), name) for name in ("tokenizer", "seq_len"))


def continuation(
    trainer: "Trainer", prompt: str, max_tokens: int, sampler: "Sampler", raw: bool = False
) -> Iterator[str]:
    """The text as it is drawn. An empty prompt stands for the start of a line."""
    import jax

    from ginrail.core import transform
    from ginrail.data.mixture import leading
    from ginrail.decoding import Decoder, stream

    data = leading(trainer.data)
    variables, vocabulary = trainer.variables, trainer.vocabulary
    if not trainer.sharded:
        variables = jax.tree.map(lambda x: x.addressable_data(0), variables)
    decoder = Decoder(transform(trainer.model, trainer.precision), variables, data.seq_len)
    drawn = stream(decoder, [vocabulary.encode(prompt or "\n")], max_tokens, sampler)
    pieces = vocabulary.decode(token for _, token in drawn)
    return pieces if raw else (_CONTROL.sub("\ufffd", piece) for piece in pieces)
