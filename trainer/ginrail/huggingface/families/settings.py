"""Reading a config.json so that no setting is passed over without a word."""

import re
from collections.abc import Mapping
from typing import Any

from ginrail.base.errors import UsageError

ACTIVATIONS = {
    "silu": "silu",
    "gelu_new": "gelu",
    "gelu": "exact_gelu",
    "relu": "relu",
    "relu2": "squared_relu",
    "tanh": "tanh",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu",
}
# They say nothing of the logits. How it is trained is the new config's to choose.
_IDLE = """
    _.* architectures (torch_)?dtype model_type transformers(.js_config|_version) unsloth_.*
    is_llama_config tokenizer_class .*_token_id max_sequence_length n_ctx n_special
    predict_special_tokens id2label label2id num_labels problem_type finetuning_task summary_.*
    task_specific_params

    attention_dropout (attn|embd|resid)_pdrop initializer_range router_aux_loss_coef
    router_jitter_noise tf_legacy_loss

    attn_implementation cache_implementation chunk_size_feed_forward gradient_checkpointing
    output_(attentions|hidden_states|past|router_logits|scores) pretraining_tp
    reorder_and_upcast_attn return_dict(_in_generate)? torchscript use_bfloat16 use_cache is_decoder
    tie_encoder_decoder

    bad_words_ids (begin_)?suppress_tokens (diversity|length|repetition)_penalty do_sample
    early_stopping (encoder_)?no_repeat_ngram_size (max|min)_length num_beam(s|_groups)
    num_return_sequences remove_invalid_values temperature top_[kp] typical_p
"""
# Any config may have these, which have no effect while they are off.
_OFF = "add_cross_attention", "is_encoder_decoder", "pruned_heads"


class ConfigReader:
    def __init__(self, name: str, config: Mapping[str, Any]) -> None:
        self._name, self._config, self._read = name, config, set[str]()

    def within(self, config: Mapping[str, Any]) -> "ConfigReader":
        """For a value that has keys of its own."""
        return ConfigReader(self._name, dict(config))

    def get(self, key: str, default: Any = None) -> Any:
        """A key that is there and null stays None."""
        self._read.add(key)
        return self._config.get(key, default)

    def size(self, key: str, default: int | None = None) -> int:
        value = self.get(key) or default
        if type(value) is not int or value < 1:
            raise UsageError(
                f"{self._name}: Its config.json needs a positive '{key}', and has {value}."
            )
        return value

    def require(self, key: str, *allowed: Any) -> Any:
        """The first is the default."""
        if (value := self.get(key, allowed[0])) not in allowed:
            raise self.refusal(key, value)
        return value

    def activation(self, key: str, default: str) -> Any:
        return ACTIVATIONS[self.require(key, default, *ACTIVATIONS)]

    def require_all_read(self) -> None:
        for key in sorted(self._config.keys() - self._read):
            value = self._config[key]
            is_off = value is None or (key in _OFF and not value)
            if not is_off and not re.fullmatch("|".join(_IDLE.split()), key):
                raise self.refusal(key, value)

    def refusal(self, key: str, value: Any) -> UsageError:
        return UsageError(
            f"{self._name}: Its config.json sets '{key}' to {str(value)[:80]}, which ginrail "
            "doesn't implement. Use another model; or if that has no effect, remove it from a "
            "copy, and name hf:FOLDER."
        )


def activation_name(ours: str) -> str:
    return next(theirs for theirs, own in ACTIVATIONS.items() if own == ours)
