"""`ginrail sample`."""

import contextlib
import json
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from absl.flags import FloatParser, IntegerParser

from ginrail.base.errors import UsageError, first_line
from ginrail.base.user_code import explained
from ginrail.cli.arguments import CHECKPOINT, JSON, Flag
from ginrail.cli.streams import printable

if TYPE_CHECKING:
    from ginrail.decoding import Sampler
    from ginrail.inference import TrainedModel

USAGE = "ginrail sample RUN [--prompt=TEXT | --input=FILE] [--output=FILE] [--checkpoint=best]"
_USUAL = "Default: the base model's, or"
FLAGS = [
    *CHECKPOINT,
    Flag("prompt=TEXT", "The text to continue, translate or classify.", ""),
    Flag("max_tokens=N", "How many tokens to generate.", 256, IntegerParser(0)),
    Flag("temperature=X", f"0 is greedy. {_USUAL} 1.", None, FloatParser(0)),
    Flag("top_k=N", f"Draw from the k likeliest tokens. {_USUAL} 0, all.", None, IntegerParser(0)),
    Flag("top_p=X", f"Draw from this much of the probability. {_USUAL} 1.", None, FloatParser()),
    Flag("repetition_penalty=X", f"Over 1, repeats are rarer. {_USUAL} 1.", None, FloatParser()),
    Flag("seed=N", "The same seed gives the same sample.", 0, IntegerParser(0)),
    Flag("input=PATH", "Prompts, lines to translate or classify, or pictures. - is stdin."),
    Flag("batch_size=N", "How many of those prompts to decode at once.", 32, IntegerParser(1)),
    Flag("beams=N", "The beam width for translation.", 4, IntegerParser(1)),
    Flag("count=N", "How many images to generate.", 64, IntegerParser(1)),
    Flag("output=FILE", "Where images go, else samples.png; or replies to --input, else stdout."),
    Flag("chat", "Reply to --prompt, or to each line, in the chat template."),
    JSON,
]

_SAMPLING = "temperature", "top_k", "top_p", "repetition_penalty", "seed"
_FLAGS_BY_KIND = {
    "language model": ["prompt", "max_tokens", *_SAMPLING, "chat", "input", "batch_size", "output"],
    "translator": ["prompt", "input", "beams"],
    "text classifier": ["prompt", "input"],
    "image classifier": ["input"],
    "image generator": ["count", "output", "temperature", "seed"],
}
# The Exif tag that says what wrote a picture.
_SOFTWARE = 0x0131


def run(flags: Any, folder: str) -> None:
    from ginrail.inference import load

    model = load(folder, flags.checkpoint, flags.gin_param, flags.trust_code, flags.accept_changes)
    if (own := _FLAGS_BY_KIND.get(model.kind)) is None:
        raise UsageError(
            "`sample` supports language models, translators, classifiers and flows, "
            f"and {folder} is none of those. Use `ginrail eval` to score it."
        )
    for name in {name for names in _FLAGS_BY_KIND.values() for name in names} - set(own):
        if flags[name].present:
            raise UsageError(
                f"--{name} doesn't apply to this {model.kind}. It takes --{', --'.join(own)}."
            )
    serve = {"language model": _continue, "image generator": _draw}.get(model.kind, _answer)
    with explained("The model can't be sampled", always=False):
        serve(model, flags)


def _continue(model: "TrainedModel", flags: Any) -> None:
    given: dict[str, Any] = {x: flags[x].value for x in _SAMPLING if flags[x].present}
    if given.get("top_k") == 0:
        given["top_k"] = None
    sampler = replace(model.sampler, **given)
    if flags.input:
        _reply_to_all(model, flags, sampler)
        return
    if flags.output or flags["batch_size"].present:
        raise UsageError("--output and --batch_size are for a file of prompts. Give --input.")
    if flags.chat:
        _converse(model, flags, sampler)
        return
    pieces = model.stream(flags.prompt, flags.max_tokens, sampler)
    if flags.json:
        print(json.dumps({"prompt": flags.prompt, "continuation": "".join(pieces)}))
        return
    print(flags.prompt, end="", flush=True)
    for piece in pieces:
        print(printable(piece), end="", flush=True)
    print()


def _reply_to_all(model: "TrainedModel", flags: Any, sampler: "Sampler") -> None:
    from tqdm import tqdm

    from ginrail.data.preparation.chats.prompts import requests_in
    from ginrail.generation.model import json_line, written

    if flags.prompt:
        raise UsageError("Give either --prompt or --input.")
    with _input(flags, normalizes=False) as (found, reader):
        requests = [x for file in found for x in requests_in(file, reader)]
    if not requests:
        raise UsageError(f"{flags.input} has no prompts. Give one on each line, or in each record.")
    requests = [replace(x, is_chat=x.is_chat or flags.chat) for x in requests]
    rows = model.replies(requests, flags.max_tokens, sampler, batch_size=flags.batch_size)
    rows = written(rows, flags.output) if flags.output else rows
    for row in tqdm(rows, "Sampling", len(requests), leave=False, disable=None, unit="prompt"):
        if not flags.output:
            tqdm.write(json_line(row))


def _converse(model: "TrainedModel", flags: Any, sampler: "Sampler") -> None:
    messages = []
    for text in [flags.prompt] if flags.prompt else _typed_lines():
        messages.append({"role": "user", "content": text})
        reply = ""
        for piece in model.stream(messages, flags.max_tokens, sampler):
            reply += piece
            if not flags.json:
                print(printable(piece), end="", flush=True)
        messages.append({"role": "assistant", "content": reply})
        if not flags.json:
            print(flush=True)
    if flags.json:
        print(json.dumps({"messages": messages}))


def _typed_lines() -> Iterator[str]:
    """Each as it is entered, until Ctrl-D."""
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if line.strip():
            yield line.strip()


def _answer(model: "TrainedModel", flags: Any) -> None:
    """A line out for each line in."""
    from ginrail.data.formats.files import files_at

    is_pictures, is_translator = model.kind == "image classifier", model.kind == "translator"
    items = list(map(str, files_at(flags.input))) if is_pictures and flags.input else _lines(flags)
    answers = model.translate(items, flags.beams) if is_translator else model.classify(items)
    if flags.json:
        print(json.dumps({"inputs": items, "outputs": answers}))
        return
    for item, answer in zip(items, answers, strict=True):
        line = f"{item}\t{answer}" if is_pictures else str(answer).replace("\n", " ")
        print(printable(line) if item.strip() else "")


def _lines(flags: Any) -> list[str]:
    if flags.prompt:
        return flags.prompt.splitlines()
    with _input(flags) as (found, reader):
        return [line for file in found for _, line in reader.lines(file)]


@contextlib.contextmanager
def _input(flags: Any, normalizes: bool = True) -> Iterator[tuple[list[Any], Any]]:
    """The files of --input, or a copy of stdin, and their reader."""
    from ginrail.base.paths import as_path
    from ginrail.data.formats.files import unpacked_at
    from ginrail.data.formats.text_files import TextReader
    from ginrail.parallel.messages import say, warn

    reader = TextReader("the data's", normalizes=normalizes)
    with tempfile.NamedTemporaryFile(prefix="stdin-") as copy:
        if is_piped := flags.input in (None, "-"):
            if sys.stdin.isatty():
                say("Type the lines, and then Ctrl-D.")
            copy.write(sys.stdin.buffer.read())
            copy.flush()
        elif not as_path(flags.input).exists():
            raise UsageError(f"{flags.input} doesn't exist. Give --input a file, or - for stdin.")
        yield [as_path(copy.name)] if is_piped else unpacked_at(flags.input), reader
    for note in reader.notes:
        warn(f"{note.partition(' If ')[0]} If that is wrong, save it as UTF-8.")


def _draw(model: "TrainedModel", flags: Any) -> None:
    from ginrail.data.formats.pictures import contact_sheet

    output = flags.output or "samples.png"
    if Path(output).exists() and not _is_our_picture(output):
        raise UsageError(
            f"{output} exists, and `sample` didn't write it. Give --output another name."
        )
    temperature = 1.0 if flags.temperature is None else flags.temperature
    sheet = contact_sheet(model.draw(flags.count, temperature, flags.seed))
    exif = sheet.getexif()
    exif[_SOFTWARE] = "ginrail"
    try:
        sheet.save(output, exif=exif)
    except (OSError, ValueError) as error:
        raise UsageError(f"Can't write {output}: {first_line(error)}. Name a .png file.") from None
    result = {"count": flags.count, "output": output}
    print(json.dumps(result) if flags.json else f"Wrote {flags.count} images to {output}")


def _is_our_picture(path: str) -> bool:
    from PIL import Image

    try:
        with Image.open(path) as picture:
            return picture.getexif().get(_SOFTWARE) == "ginrail"
    except (OSError, ValueError, Image.DecompressionBombError):
        return False
