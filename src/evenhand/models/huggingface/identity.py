"""Hashes of what, besides its weights, determines a local model's outputs. Each is the same in every process."""

import hashlib
import json
from collections.abc import Mapping

from torch import nn
from transformers import PreTrainedConfig, PreTrainedTokenizerBase

from evenhand.utils.files import hash_json

_IGNORED_CONFIG_KEYS = {"_name_or_path", "transformers_version", "dtype", "architectures", "use_cache"}
_ADAPTER_STATE = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")
_PROBE_TEXT = " Élodie's  NURSE said:\n\t“ﬁne, ２０ or 1234!” 彼女は 그녀 🙂 "


def hash_config(config: PreTrainedConfig) -> str:
    return hash_json(_drop_ignored_keys(config.to_diff_dict()))


def _drop_ignored_keys(settings: Mapping[str, object]) -> dict[str, object]:
    return {
        key: _drop_ignored_keys(value) if isinstance(value, dict) else value
        for key, value in settings.items()
        if key not in _IGNORED_CONFIG_KEYS
    }


def hash_tokenizer(tokenizer: PreTrainedTokenizerBase) -> str:
    """Hash what determines token ids and decoded text, except padding and truncation, which each call sets."""
    if backend := getattr(tokenizer, "backend_tokenizer", None):
        pipeline = json.loads(backend.to_str()) | {"padding": None, "truncation": None}
        pipeline["post_processor"] = None  # Equivalent ones differ in form. The probe's ids show what it adds.
    else:
        sentencepiece = getattr(tokenizer, "sp_model", None)
        pipeline = {
            "vocabulary": tokenizer.get_vocab(),
            "added_tokens": repr(tokenizer.added_tokens_decoder),
            "merges": list(getattr(tokenizer, "bpe_ranks", [])),
            "sentencepiece": sentencepiece and hashlib.sha256(sentencepiece.serialized_model_proto()).hexdigest(),
        }
    special_tokens = tokenizer.special_tokens_map | {"pad_token": None}
    settings = [tokenizer.split_special_tokens, tokenizer.clean_up_tokenization_spaces, tokenizer.chat_template]
    return hash_json([pipeline, special_tokens, settings, tokenizer(_PROBE_TEXT, verbose=False).input_ids])


def hash_adapter_state(module: nn.Module) -> str:
    """Hash which unmerged PEFT adapters are active in each layer of `module`, and their scaling."""
    adapter_layers = [layer for layer in module.modules() if hasattr(layer, "adapter_layer_names")]
    return hash_json([[repr(getattr(layer, name, None)) for name in _ADAPTER_STATE] for layer in adapter_layers])
