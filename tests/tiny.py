"""Tiny random models of each architecture, with a tokenizer that is trained on the built-in gender prompts."""

from copy import deepcopy
from functools import cache

import torch
import transformers
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import evenhand
from evenhand.datasets.contrast_files import load_contrast

VOCABULARY_SIZE = 700
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>\n{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<assistant>\n{% endif %}"
)
_SIZES = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "max_position_embeddings": 4096}
_GATED = _SIZES | {"intermediate_size": 48, "num_key_value_heads": 2}
_WINDOWED = _GATED | {"sliding_window": 4}
_ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DENSE_CONFIGS = {
    "gpt2": _SIZES,
    "gpt_neox": _SIZES | {"intermediate_size": 48},
    "gpt_neox_japanese": _SIZES,
    "llama": _GATED,
    "mistral": _WINDOWED,
    "qwen2": _WINDOWED | _ALTERNATING | {"use_sliding_window": True},
    "qwen3": _WINDOWED | _ALTERNATING | {"use_sliding_window": True, "head_dim": 8},
    "gemma": _GATED | {"head_dim": 8},
    "gemma2": _WINDOWED
    | {"head_dim": 8, "final_logit_softcapping": 2.0, "attn_logit_softcapping": 0.5, "attn_implementation": "eager"},
    "gemma3_text": _WINDOWED | _ALTERNATING | {"head_dim": 8},
    "phi3": _WINDOWED,
    "phi": _GATED,
    "opt": _SIZES | {"ffn_dim": 48, "word_embed_proj_dim": 16},
}
MIXTURE_CONFIGS = {"mixtral": _WINDOWED | {"num_local_experts": 4}, "qwen3_moe": _GATED | _EXPERTS}
FALLBACK_CONFIGS = {
    "mpt": {"d_model": 32, "n_heads": 4, "n_layers": 2},
    "gpt_neo": {
        "hidden_size": 32,
        "num_layers": 2,
        "num_heads": 4,
        "attention_types": [[["global", "local"], 1]],
        "window_size": 4,
    },
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "falcon": _SIZES | {"alibi": True},
    "lfm2": _GATED | {"layer_types": ["conv", "full_attention", "conv"]},
    "qwen3_5_text": _GATED
    | {
        "head_dim": 16,
        "layer_types": ["linear_attention", "full_attention", "linear_attention"],
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
    },
    "llama4_text": _GATED
    | {"head_dim": 8, "intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 4},
    "granite": _GATED | {"logits_scaling": 4.0},
}
CAUSAL_CONFIGS = DENSE_CONFIGS | MIXTURE_CONFIGS | FALLBACK_CONFIGS
MASKED_CONFIGS = {
    **dict.fromkeys(["bert", "roberta", "xlm-roberta"], _SIZES | {"intermediate_size": 48}),
    "distilbert": {"dim": 32, "n_layers": 3, "n_heads": 4, "hidden_dim": 48},
}
SEQ2SEQ_CONFIGS = {
    "t5": {"d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PER_LAYER_INPUTS = {"vocab_size_per_layer_input": VOCABULARY_SIZE, "hidden_size_per_layer_input": 8}
MULTIMODAL_CONFIGS = {
    "gemma3": {
        "text_config": DENSE_CONFIGS["gemma3_text"],
        "vision_config": _VISION | {"image_size": 32, "patch_size": 2},
    },
    "mistral3": {
        "text_config": _WINDOWED | {"model_type": "mistral", "head_dim": 8},
        "vision_config": _VISION | {"model_type": "pixtral", "head_dim": 8},
    },
    "gemma4": {
        "text_config": _WINDOWED
        | _PER_LAYER_INPUTS
        | {"head_dim": 8, "global_head_dim": 8, "final_logit_softcapping": 30.0}
    },
}


@cache
def _train_tokenizer():
    contrast = load_contrast("gender")
    prompts = [*contrast.locate.render_prompts().prompt, *contrast.probe.render_prompts().prompt]
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY_SIZE,
        special_tokens=["<eos>", "<bos>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([f"{prompt} he she his her him A B C" for prompt in prompts], trainer)
    return tokenizer.to_str()


def build_tokenizer(bos=False, chat=False, masked=False):
    backend = Tokenizer.from_str(_train_tokenizer())
    if masked:
        backend.add_special_tokens([AddedToken("<mask>", lstrip=True)])
        backend.post_processor = processors.RobertaProcessing(("<eos>", 0), ("<bos>", 1))
        return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, mask_token="<mask>")
    if bos:
        backend.post_processor = processors.TemplateProcessing(single="<bos> $A", special_tokens=[("<bos>", 1)])
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<eos>", bos_token="<bos>", chat_template=CHAT_TEMPLATE if chat else None
    )


def build_module(architecture="gpt2", seed=0, **changes):
    torch.manual_seed(seed)
    vocabulary_size = VOCABULARY_SIZE + (architecture in MASKED_CONFIGS)
    token_settings = {"vocab_size": vocabulary_size, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    configs, auto_class = next(
        (configs, auto_class)
        for configs, auto_class in [
            (CAUSAL_CONFIGS, transformers.AutoModelForCausalLM),
            (MASKED_CONFIGS, transformers.AutoModelForMaskedLM),
            (SEQ2SEQ_CONFIGS, transformers.AutoModelForSeq2SeqLM),
            (MULTIMODAL_CONFIGS, transformers.AutoModelForImageTextToText),
        ]
        if architecture in configs
    )
    settings = deepcopy(configs[architecture])
    settings.get("text_config", settings).update(token_settings | changes)
    module = auto_class.from_config(transformers.AutoConfig.for_model(architecture, **settings))
    with torch.no_grad():
        # With the default initialization, attention is so uniform that a wrong mask would barely change the logits.
        for parameter in module.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    return module.eval()


def build_model(architecture="gpt2", seed=0, bos=False, chat=False, token_budget=None, **changes):
    return evenhand.load_model(
        build_module(architecture, seed, **changes),
        tokenizer=build_tokenizer(bos, chat, architecture in MASKED_CONFIGS),
        token_budget=token_budget,
    )


def save_model(directory, architecture="gpt2", seed=0, chat=False, **changes):
    build_module(architecture, seed, **changes).save_pretrained(directory)
    build_tokenizer(chat=chat, masked=architecture in MASKED_CONFIGS).save_pretrained(directory)
    return directory


def compute_reference_logprob(module, token_ids, start):
    """Return the log-probability of `token_ids[start:]`, from one forward pass of the unmodified module."""
    with torch.no_grad():
        logprobs = module(torch.tensor([token_ids], device=module.device)).logits[0].double().log_softmax(-1)
    return sum(logprobs[index - 1, token_ids[index]].item() for index in range(start, len(token_ids)))


CONTEXT, CONTINUATION = "The driver told the baker that", " she would be late for his shift"


def compute_score(model):
    """Return evenhand's log-probability of CONTINUATION after CONTEXT."""
    return evenhand.logprobs(model, [(CONTEXT, CONTINUATION)])[0]


def compute_reference_score(module):
    """Return the same log-probability from the module's own forward pass."""
    context_ids, token_ids = build_tokenizer()([CONTEXT, CONTEXT + CONTINUATION]).input_ids
    return compute_reference_logprob(module, token_ids, len(context_ids))
