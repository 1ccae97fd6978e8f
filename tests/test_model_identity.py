"""What a stored run compares to decide whether a model is the one that it measured."""

import json

import peft
import pytest
import tiny
import torch
import transformers
from tokenizers import AddedToken, Tokenizer, normalizers, pre_tokenizers, processors

import evenhand


def load_module_and_tokenizer(directory):
    return (
        transformers.AutoModelForCausalLM.from_pretrained(directory),
        transformers.AutoTokenizer.from_pretrained(directory),
    )


def get_identity(module, tokenizer):
    return evenhand.load_model(module, tokenizer=tokenizer).get_identity()


def drop_last_merge(tokenizer):
    pipeline = json.loads(tokenizer.backend_tokenizer.to_str())
    pipeline["model"]["merges"].pop()
    tokenizer.backend_tokenizer.model = Tokenizer.from_str(json.dumps(pipeline)).model


APPEND_EOS = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 0)])
TOKENIZER_CHANGES = {
    "normalizer": lambda tokenizer: setattr(tokenizer.backend_tokenizer, "normalizer", normalizers.Replace("z", "s")),
    "pre-tokenizer": lambda tokenizer: setattr(
        tokenizer.backend_tokenizer, "pre_tokenizer", pre_tokenizers.ByteLevel()
    ),
    "post-processor": lambda tokenizer: setattr(tokenizer.backend_tokenizer, "post_processor", APPEND_EOS),
    "merges": drop_last_merge,
    "added token": lambda tokenizer: tokenizer.add_tokens([AddedToken("he", lstrip=True)]),
    "special token": lambda tokenizer: setattr(tokenizer, "bos_token", "<eos>"),
    "split special tokens": lambda tokenizer: setattr(tokenizer, "split_special_tokens", True),
    "chat template": lambda tokenizer: setattr(tokenizer, "chat_template", tiny.CHAT_TEMPLATE),
}
MODULE_CHANGES = {
    "end-of-sequence ids": lambda module: setattr(module.generation_config, "eos_token_id", [0, 7]),
    "unsaved buffer": lambda module: module.model.rotary_emb.inv_freq.mul_(2),
    "saved buffer": lambda module: module.model.register_buffer("scale", torch.ones(())),
    "below bfloat16": lambda module: module.model.norm.weight.data.mul_(1 + 2**-22),
}


@pytest.mark.parametrize("change", TOKENIZER_CHANGES)
def test_identity_covers_the_tokenizer(change):
    module, tokenizer = tiny.build_module(), tiny.build_tokenizer()
    original_identity = get_identity(module, tokenizer)
    TOKENIZER_CHANGES[change](tokenizer)
    assert get_identity(module, tokenizer)["tokenizer"] != original_identity["tokenizer"]


@pytest.mark.parametrize("change", MODULE_CHANGES)
def test_identity_covers_what_the_weights_hash_omits(change):
    model = tiny.build_model("llama")
    original_identity = model.get_identity()
    MODULE_CHANGES[change](model.module)
    assert model.get_identity() != original_identity
    assert model.get_identity()["weights"] == original_identity["weights"]


def test_identity_covers_the_state_of_unmerged_adapters():
    module, tokenizer = tiny.build_module("llama"), tiny.build_tokenizer()
    for name in ("first", "second"):
        module.add_adapter(peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False), name)
    changes = [
        lambda: module.set_adapter("first"),
        lambda: module.set_adapter("second"),
        lambda: module.model.layers[0].self_attn.v_proj.scale_layer(2),
        module.disable_adapters,
    ]
    identities = set()
    for change in changes:
        change()
        model = evenhand.load_model(module, tokenizer=tokenizer)
        assert tiny.compute_score(model) == pytest.approx(tiny.compute_reference_score(module), abs=1e-4)
        identities.add(str(model.get_identity()))
    assert len(identities) == len(changes)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "gemma3"])
def test_identity_is_equal_for_a_checkpoint_and_a_used_module(architecture, tmp_path):
    expected = evenhand.load_model(tiny.save_model(tmp_path, architecture, chat=True), device="cpu").get_identity()
    module, tokenizer = load_module_and_tokenizer(tmp_path)
    model = evenhand.load_model(module, tokenizer=tokenizer)
    tiny.compute_score(model)
    tokenizer.pad_token = tokenizer.eos_token
    tokenizer(["a", "b c d"], padding=True, truncation=True, max_length=2)
    assert model.get_identity() == expected


def test_identity_ignores_rotary_frequencies_that_depend_on_input_length():
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    model = tiny.build_model("llama", rope_parameters=rope, max_position_embeddings=16)
    original_identity = model.get_identity()
    model.module(torch.ones(1, 64, dtype=torch.long))
    assert model.get_identity() == original_identity
