"""The figure of a finished run."""

from collections.abc import Callable
from pathlib import Path

from drills.processes import rows
from ginrail.config import load_config
from ginrail.core import transform
from ginrail.data.padded import pad
from ginrail.data.tokenizers import END
from ginrail.decoding import Beams, Decoder, beam_search
from ginrail.training import Trainer


def opened(folder: Path, *bindings: str) -> Trainer:
    load_config(folder / "config.gin", bindings)
    return Trainer(output_dir=folder)


def logged(metric: str, form: str) -> Callable[[Path], str]:
    """At the last step, and not the best one."""
    return lambda folder: form.format(rows(folder, "eval")[-1][metric])


def accuracy_by_hashes(folder: Path) -> str:
    results = [opened(folder, f"LSHAttention.n_hashes={n}").evaluate() for n in (1, 2, 4, 8)]
    return " / ".join(f"{100 * result['accuracy']:.2f}" for result in results) + "%"


def bleu(folder: Path, batch_size: int = 39, max_tokens: int = 64) -> str:
    import sacrebleu

    trainer = opened(folder)
    vocabulary, pairs = trainer.vocabulary, trainer.data.held_out_pairs()
    pairs.sort(key=lambda pair: len(pair[0]))
    sources = [[*vocabulary.encode(source), END] for source, _ in pairs]
    decoder = Decoder(transform(trainer.model), trainer.variables, max_tokens)
    beams, width, translations = Beams(4, stop_tokens=[END]), max(map(len, sources)), []
    for start in range(0, len(sources), batch_size):
        batch = sources[start : start + batch_size]
        limit = min(max_tokens, 3 * max(map(len, batch)) // 2 + 5)
        found = beam_search(decoder, [[END]] * len(batch), limit, beams, [pad(batch, width)])
        translations += ["".join(vocabulary.decode(tokens)).strip() for tokens in found]
    score = sacrebleu.corpus_bleu(translations, [[target for _, target in pairs]]).score
    return f"sacreBLEU {score:.1f}"
