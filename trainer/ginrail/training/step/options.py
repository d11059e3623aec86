"""The options that shape the compiled steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any

from ginrail.base.patterns import as_list
from ginrail.base.stages import at_step
from ginrail.core import Layer
from ginrail.data.datasets.mixture import has_chats
from ginrail.data.interface import spec_of
from ginrail.data.tokenizers import Artifacts, PretrainedTokenizer, Tokenizer
from ginrail.layers.attention.kernels.choice import Kernel
from ginrail.layers.lora import LoRA
from ginrail.training.metrics import Metric
from ginrail.training.objectives.base import Objective, companions_in
from ginrail.training.options import Options


@dataclass(frozen=True)
class StepOptions:
    """The steps see no others, so runs that agree in these can share them."""

    model: Layer
    objective: Objective | None
    loss: Metric
    metrics: Mapping[str, Metric]
    optimizer: Any
    clip_norm: float | None
    ema_decay: float | None
    frozen: str | Sequence[str]
    lora: LoRA | None
    precision: str
    frozen_precision: str
    matmul_precision: str
    # The first stage's.
    batch_size: int
    microbatches: int
    loss_chunk_size: int | None
    sharded: bool
    replicas: int
    sequence_parallel: int
    tensor_parallel: int
    expert_parallel: int
    attention_kernel: Kernel
    splash_block_size: int
    deterministic: bool
    train_metrics: bool
    log_norms: bool
    loss_by_position: bool
    step_version: int
    # Of the data: whether a row may hold several documents, and what tells each token's bytes.
    is_packed: bool = False
    tokenizer: Tokenizer | None = None
    artifacts: Artifacts = field(default_factory=dict, repr=False)
    # Of a pretrained tokenizer: what it pads with, and the tokens that the first weights never saw.
    padding: int = 0
    new_tokens: tuple[int, ...] = ()

    @classmethod
    def of(cls, options: Options, artifacts: Artifacts | None = None) -> "StepOptions":
        spec = spec_of(options.data)
        given: dict[str, Any] = {
            "batch_size": at_step(options.batch_size, 1),
            "lora": _with_new_layers(options.lora, options.model),
            "is_packed": spec.is_packed,
            "tokenizer": (tokenizer := spec.tokenizer),
            "artifacts": (artifacts := artifacts or {}),
            "padding": 0,
            "new_tokens": (),
        }
        if isinstance(tokenizer, PretrainedTokenizer) and tokenizer.file_name in artifacts:
            vocabulary, base = tokenizer.open(artifacts[tokenizer.file_name]), options.base_model
            new = tokenizer.new_tokens(
                vocabulary, base.ends if base else (), has_chats(options.data)
            )
            given |= {"padding": vocabulary.special_token_ids.padding, "new_tokens": new}
        own = {x.name: getattr(options, x.name) for x in fields(cls) if x.name not in given}
        return cls(**own, **given)

    @property
    def adapters_off(self) -> list[str]:
        """The companions that need no weights: the model as it began, where only adapters learn."""
        return self._first_selves() if self.lora and not self.lora.also_train else []

    @property
    def copies(self) -> list[str]:
        """The companions whose weights are the model's first ones."""
        return [] if self.adapters_off else self._first_selves()

    def _first_selves(self) -> list[str]:
        return [name for name, x in companions_in(self.objective).items() if x.is_first_self]


def _with_new_layers(lora: LoRA | None, model: Layer) -> LoRA | None:
    """No pretrained weights are for the layers that a model lists as new, so all of those learn."""
    new = getattr(model, "new_layers", ())
    return replace(lora, also_train=(*as_list(lora.also_train), *new)) if lora and new else lora
