"""A run as the model of lm-evaluation-harness. `python -m` on this module is its command."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ginrail.base.errors import UsageError
from ginrail.data.datasets.questions import Answer, first_token
from ginrail.data.tokenizers import prompt_tokens
from ginrail.decoding import Sampler
from ginrail.inference.model import load
from ginrail.parallel.messages import warn
from ginrail.runs.stored import Checkpoint

try:
    from lm_eval.api.model import LM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs
    from lm_eval.utils import get_rolling_token_windows
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"{error}. Run pip install 'ginrail[harness]'.") from None


@register_model("ginrail")
class HarnessModel(LM):
    """The arguments are those of `load`. The harness adds the last three, which have no effect."""

    def __init__(
        self,
        path: str,
        checkpoint: Checkpoint = "latest",
        bindings: Sequence[str] = (),
        trust_code: bool = False,
        batch_size: Any = None,
        max_batch_size: Any = None,
        device: Any = None,
    ) -> None:
        super().__init__()
        self._model = load(str(path), checkpoint, bindings, trust_code)
        self._context = self._model.context

    def loglikelihood(self, requests: Sequence[Any]) -> list[tuple[float, bool]]:
        answers = [Answer.of(self._model.vocabulary, *request.args) for request in requests]
        if (longest := max((x.count for x in answers), default=0)) > self._context:
            raise UsageError(
                f"An answer has {longest:,} tokens, and the model reads {self._context:,}. If it "
                "can read more, raise its length in `bindings`."
            )
        ends = _ends([x.tokens for x in answers], self._context + 1)
        answers = list(map(Answer, ends, (x.count for x in answers)))
        log_probs, is_greedy = self._model.likelihoods(answers)
        return list(zip(log_probs.tolist(), is_greedy.tolist(), strict=True))

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[float]:
        vocabulary, owners, answers = self._model.vocabulary, [], []
        for index, request in enumerate(requests):
            tokens, first = vocabulary.encode(request.args[0]), first_token(vocabulary)
            for given, scored in get_rolling_token_windows(tokens, first, self._context, 1):
                owners.append(index)
                answers.append(Answer(np.array([*given, scored[-1]], np.int32), len(scored)))
        log_probs, _ = self._model.likelihoods(answers)
        return np.bincount(np.array(owners, int), log_probs, len(requests)).tolist()

    def generate_until(self, requests: Sequence[Any]) -> list[str]:
        vocabulary = self._model.vocabulary
        first = [first_token(vocabulary)]
        prompts = [prompt_tokens(vocabulary, request.args[0]) or first for request in requests]
        settings = [normalize_gen_kwargs(request.args[1]) for request in requests]
        seeds = range(len(requests))
        return list(map(self._generated, _ends(prompts, self._context), settings, seeds))

    def _generated(self, prompt: list[int], settings: Any, seed: int) -> str:
        temperature = settings.get("temperature", 1.0) if settings["do_sample"] else 0
        top_k, top_p = settings.get("top_k") or None, settings.get("top_p", 1)
        penalty, text = settings.get("repetition_penalty", 1), ""
        sampler = Sampler(temperature, top_k, top_p, seed, repetition_penalty=penalty)
        for piece in self._model.continued(prompt, settings["max_gen_toks"], sampler):
            text += piece
            if stops := [text.index(x) for x in settings["until"] if x and x in text]:
                return text[: min(stops)]
        return text


def _ends(sequences: Sequence[Any], most: int) -> list[Any]:
    """The harness's tasks count on their models to drop the start of what is too long."""
    if count := sum(len(x) > most for x in sequences):
        warn(f"{count:,} of {len(sequences):,} requests lose their start, to fit the model.")
    return [x[-most:] for x in sequences]


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
