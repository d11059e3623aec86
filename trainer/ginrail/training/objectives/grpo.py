"""Group relative policy optimisation (Shao et al., 2024)."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any

import jax
import jax.numpy as jnp
import numpy as np
from annotated_types import Ge

from ginrail.base.errors import UsageError
from ginrail.base.ranges import AnyPositive, Count, MayChange, NonNegative, Positive, check_fields
from ginrail.core import mode, splittable
from ginrail.core.log_probs import log_probs_of
from ginrail.core.slices import logits_of
from ginrail.core.transforms.chunks import sum_chunks
from ginrail.data.loading.batches import Batch
from ginrail.data.tokenizers import special_tokens_of
from ginrail.decoding import Completion, Sampler
from ginrail.training.metrics import Total
from ginrail.training.objectives.base import Companion, Objective
from ginrail.training.objectives.current_model import CurrentModel
from ginrail.training.objectives.models import Models
from ginrail.training.objectives.rollouts import in_rows, on_replies
from ginrail.training.rewards import Reward, RewardFailure, exact_match, name_of, rewarded


@splittable
@dataclass(frozen=True)
class GRPO(Objective):
    """Samples a group of replies to each of some `Prompts`, and makes the better ones likelier.

    A reply's advantage is its reward less its group's mean, over the group's standard deviation.
    The loss is a mean over all the batch's reply tokens. On held-out data it is minus the reward.

    Args:
        reward: a function `(reply, row) -> float` of a reply's text and its prompt's record, or a
            list of them.
        group_size: how many replies each prompt gets.
        max_tokens: the most of a reply, with its end token.
        reward_weights: one for each reward in the list. By default all are 1.
        temperature: divides the logits, in sampling and in the loss.
        beta: the weight of the KL divergence from the model as it began. At 0 that model isn't
            kept or run.
        reward_timeout: the most seconds that one call of a reward may take.
    """

    reward: Reward | Sequence[Reward] = exact_match
    group_size: Annotated[Count, Ge(2)] = 8
    max_tokens: Count = 256
    reward_weights: Sequence[float] | None = None
    temperature: Positive = 1.0
    beta: NonNegative = 0.0
    reward_timeout: MayChange[AnyPositive] = 60.0

    features = ("row",)
    samples_targets = True

    def __post_init__(self) -> None:
        check_fields(self)
        if not self._rewards or not all(map(callable, self._rewards)):
            raise UsageError(
                "GRPO.reward must be a function, as in @exact_match, or a list of them."
            )
        if len(self._weights) != len(self._rewards) or not np.isfinite(self._weights).all():
            raise UsageError("GRPO.reward_weights must have a finite number for each reward.")

    @property
    def companions(self) -> Mapping[str, Companion]:
        return {"reference": Companion()} if self.beta else {}

    def prepare(self, batch: Batch, model: CurrentModel) -> Batch:
        marked = zip(batch.inputs[0], batch.mask != 0, strict=True)
        # A row that only fills a batch up has no mask.
        prompts = [tokens[: max(1, mask.sum())].tolist() for tokens, mask in marked]
        groups, is_real = self._sampled(prompts, model), batch.mask.any(1)
        texts = [["".join(model.vocabulary.decode(x.tokens)) for x in group] for group in groups]
        each = self._judged(texts, batch.features["row"], is_real, model)
        rewards = each @ self._weights
        spread = rewards.std(1, ddof=1, keepdims=True)
        advantages = (rewards - rewards.mean(1, keepdims=True)) / (spread + 1e-4)

        replies = [[[*x.tokens, x.stop_token][: _length(x)] for x in group] for group in groups]
        rows = in_rows(batch.inputs[0], prompts, replies, advantages, self.max_tokens, model)
        figures = {
            "reward": rewards,
            "reward_std": spread,
            "reply_tokens": [list(map(_length, group)) for group in groups],
            "cut_short": [[x.stop_token is None for x in group] for group in groups],
            **dict(zip(self._names, np.moveaxis(each, 2, 0), strict=False)),
        }
        features: dict[str, Any] = {name: np.mean(x, 1, np.float32) for name, x in figures.items()}
        features["sample"] = [
            f"{''.join(model.vocabulary.decode(prompt))}{own[0]}\nReward: {reward:g}"
            for prompt, own, reward in zip(prompts, texts, rewards[:, 0], strict=True)
        ]
        features |= {"is_real": is_real, **rows.features}
        return rows._replace(mask=rows.mask * is_real[:, None], features=features)

    def __call__(self, models: Models, batch: Batch) -> dict[str, Total]:
        is_real = batch.features["is_real"]
        figures = {
            name: (jnp.where(is_real, batch.features[name], 0).sum(), is_real.sum())
            for name in ["reward", "reward_std", "reply_tokens", "cut_short", *self._names]
        }
        if mode() != "train":  # The loss below tells nothing of how good a model is.
            return {"loss": (-figures["reward"][0], is_real.sum()), **figures}
        called = [models.trained, *(models[name] for name in self.companions)]

        def of_chunk(chunk: Any) -> tuple[jax.Array, jax.Array]:
            features, target, mask, advantage = chunk
            ours, *theirs = (
                log_probs_of(self._tempered(logits_of(head, x)), target)
                for head, x in zip(heads, features, strict=True)
            )
            kl = jnp.expm1(gap := jnp.where(mask, theirs[0] - ours, 0)) - gap if theirs else 0
            # It is 1, since these very weights drew the replies. So nothing needs clipping.
            ratio = jnp.exp(ours - jax.lax.stop_gradient(ours))
            return jnp.where(mask, ratio * (self.beta * kl - advantage), 0).sum(), jnp.sum(kl)

        with on_replies(called, batch) as (heads, arrays):
            loss, kl = sum_chunks(of_chunk, arrays, models.trained.chunk_size)
        count = batch.mask.sum()
        return {"loss": (loss, count), **figures} | ({"kl": (kl, count)} if self.beta else {})

    @property
    def _rewards(self) -> Sequence[Reward]:
        return self.reward if isinstance(self.reward, Sequence) else [self.reward]

    @property
    def _weights(self) -> Sequence[float]:
        return [1.0] * len(self._rewards) if self.reward_weights is None else self.reward_weights

    @property
    def _names(self) -> list[str]:
        """Of each reward's own figure. A lone one needs none."""
        names = [f"reward/{name_of(x)}" for x in self._rewards if len(self._rewards) > 1]
        return [x + f"_{n + 1}" * (names.count(x) > 1) for n, x in enumerate(names)]

    def _sampled(self, prompts: list[list[int]], model: CurrentModel) -> list[list[Completion]]:
        size, ends = self.group_size, special_tokens_of(model.vocabulary).ends
        sampler = Sampler(self.temperature, stop_tokens=ends)
        most = min(self.max_tokens, model.context)
        found = iter(model.sample([x for x in prompts for _ in range(size)], most, sampler))

        def within(room: int, reply: Completion) -> Completion:
            return reply if _length(reply) <= room else Completion(reply.tokens[:room])

        return [[within(model.context - len(x), next(found)) for _ in range(size)] for x in prompts]

    def _judged(
        self, texts: list[list[str]], rows: np.ndarray, is_real: np.ndarray, model: CurrentModel
    ) -> np.ndarray:
        """[rows, replies, rewards]"""
        found, failure = np.zeros((len(rows), self.group_size, len(self._rewards))), ""
        try:
            for row, reply, n in np.ndindex(found.shape) if model.has_weights else ():
                if is_real[row]:  # Each call has a record of its own, which it may change.
                    given = texts[row][reply], json.loads(rows[row]), self.reward_timeout
                    found[row, reply, n] = rewarded(self._rewards[n], *given)
        except RewardFailure as error:
            failure = error.message
        if failure := max(model.of_all_hosts(failure)):
            raise RewardFailure(failure)
        return found

    def _tempered(self, logits: Any) -> Any:
        return jax.tree.map(lambda x: x.astype(jnp.float32) / self.temperature, logits)


def _length(reply: Completion) -> int:
    return len(reply.tokens) + (reply.stop_token is not None)
