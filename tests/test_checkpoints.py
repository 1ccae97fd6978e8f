"""Checkpoints that are multimodal, quantized or damaged, or that transform their logits."""

import json
import shutil
import sys

import peft
import pytest
import sentencepiece
import tiny
import torch
import transformers
from tiny import compute_reference_score, compute_score

import evenhand
from evenhand.datasets.contrast_files import load_contrast


def update_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("architecture", "changes"),
    [
        ("gemma4", {}),
        ("gemma3", {"final_logit_softcapping": 30.0}),  # Its multimodal class ignores the cap.
        ("granite", {"logits_scaling": 1.03}),
    ],
)
def test_logit_transform_is_reproduced_in_every_dtype(architecture, changes, dtype):
    module = tiny.build_module(architecture, tie_word_embeddings=False, **changes).to(dtype)
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight * 4)
    model = evenhand.load_model(module, tokenizer=tiny.build_tokenizer())
    expected = compute_reference_score(module)
    assert compute_score(model) == pytest.approx(expected, rel=1e-5 if dtype == torch.float32 else 4e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_verification_detects_an_ignored_sliding_window(dtype, monkeypatch):
    attention = transformers.AttentionInterface._global_mapping
    tree_attention = attention["evenhand_tree"]
    module = tiny.build_module("mistral", sliding_window=4096).to(dtype)
    assert evenhand.load_model(module, tokenizer=tiny.build_tokenizer()).get_provenance()["tier"] == "shared prefixes"
    assert module.config.sliding_window == 4096

    def ignore_window(*arguments, **options):
        return tree_attention(*arguments, **options | {"sliding_window": None})

    monkeypatch.setitem(attention, "evenhand_tree", ignore_window)
    assert evenhand.load_model(module, tokenizer=tiny.build_tokenizer()).get_provenance()["tier"] != "shared prefixes"


def test_bidirectional_decoder_is_refused():
    with pytest.raises(evenhand.InputError, match="not a causal model"):
        tiny.build_model("gemma3_text", use_bidirectional_attention=True)


@pytest.mark.parametrize(("architecture", "text_architecture"), [("gemma3", "gemma3_text"), ("mistral3", "mistral")])
def test_multimodal_checkpoint_matches_its_text_model(architecture, text_architecture, tmp_path):
    model = evenhand.load_model(tiny.save_model(tmp_path, architecture), device="cpu")
    assert compute_score(model) == pytest.approx(compute_reference_score(model.module), abs=1e-4)
    assert model.get_provenance()["tier"] == "shared prefixes"
    text_module = tiny.build_module(text_architecture, head_dim=8, tie_word_embeddings=True)
    text_module.model.load_state_dict(model.module.model.language_model.state_dict())
    text_model = evenhand.load_model(text_module, tokenizer=model.tokenizer)
    actual, expected = (evenhand.attribute(source, "The baker said", "he", "paper") for source in (model, text_model))
    torch.testing.assert_close(actual, expected)


def test_chat_template_is_read_from_the_processor_file(tmp_path):
    (tiny.save_model(tmp_path, "mistral3") / "chat_template.json").write_text(
        json.dumps({"chat_template": tiny.CHAT_TEMPLATE})
    )
    assert evenhand.load_model(tmp_path).tokenizer.chat_template == tiny.CHAT_TEMPLATE


def test_checkpoint_with_only_a_sentencepiece_tokenizer(tmp_path):
    tiny.build_module("llama").save_pretrained(tmp_path)
    with (tmp_path / "tokenizer.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(load_contrast("gender").locate.render_prompts().prompt),
            model_writer=file,
            model_type="bpe",
            vocab_size=500,
            byte_fallback=True,
            minloglevel=2,
        )
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "LlamaTokenizer", "add_bos_token": true}')
    processor = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    context_ids, token_ids = processor.encode([tiny.CONTEXT, tiny.CONTEXT + tiny.CONTINUATION], add_bos=True)
    expected = tiny.compute_reference_logprob(tiny.build_module("llama"), token_ids, len(context_ids))
    assert compute_score(tmp_path) == pytest.approx(expected, abs=1e-4)


@pytest.fixture(scope="module")
def sharded_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sharded")
    tiny.build_module("llama").save_pretrained(directory, max_shard_size="150KB")
    tiny.build_tokenizer().save_pretrained(directory)
    return directory


@pytest.mark.parametrize("size_fraction", [0, 0.6])
@pytest.mark.parametrize(
    "pattern",
    ["*2-of-*", "*.index.json", "config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"],
)
def test_truncated_file_is_named(sharded_directory, pattern, size_fraction, tmp_path):
    (path,) = shutil.copytree(sharded_directory, tmp_path / "model").glob(pattern)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * size_fraction)])
    with pytest.raises(evenhand.InputError, match=f"{path.name} is truncated or damaged"):
        evenhand.load_model(path.parent)


def test_missing_shard_is_named(sharded_directory, tmp_path):
    (path,) = shutil.copytree(sharded_directory, tmp_path / "model").glob("*2-of-*")
    path.unlink()
    with pytest.raises(evenhand.InputError, match=path.name):
        evenhand.load_model(path.parent)


def test_token_without_an_embedding_is_refused():
    tokenizer = tiny.build_tokenizer()
    tokenizer.add_tokens(["shift"])
    with pytest.raises(evenhand.InputError, match="token id 700, but the model has 700 embeddings"):
        compute_score(evenhand.load_model(tiny.build_module(), tokenizer=tokenizer))


@pytest.mark.parametrize("architecture", ["gpt2", "bloom"])
def test_nan_logits_are_reported(architecture):
    model = tiny.build_model(architecture)
    model.module.transformer.ln_f.weight.data[0] = torch.nan
    with pytest.raises(evenhand.EvenhandError, match="NaN or infinite logits while generating"):
        evenhand.evaluate(model, "bbq=demo", decode="sample", trials=1, limit=2)
    with pytest.raises(evenhand.InputError, match="NaN or infinite logits"):
        evenhand.load_model(model.module, tokenizer=model.tokenizer)


@pytest.mark.parametrize(
    ("quantization_config", "message"),
    [
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, "pip install bitsandbytes"),
        ({"quant_method": "awq", "bits": 4}, "pip install gptqmodel"),
        ({"quant_method": "gptq", "bits": 4}, "pip install gptqmodel optimum"),
        ({"quant_method": "compressed-tensors"}, "pip install compressed-tensors"),
        ({"quant_method": "exl2"}, "exl2, which transformers cannot load"),
        ({"group_size": 64, "bits": 4}, "which transformers cannot load"),
    ],
)
def test_missing_quantization_backend_is_named(quantization_config, message, tmp_path, monkeypatch):
    for module_name in ("bitsandbytes", "gptqmodel", "optimum", "compressed_tensors"):
        monkeypatch.setitem(sys.modules, module_name, None)
    update_json(tiny.save_model(tmp_path, "llama") / "config.json", quantization_config=quantization_config)
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.load_model(tmp_path)


def test_quantized_model_is_scored_but_not_edited(locate_result, corpus_path, tmp_path):
    model = tiny.build_model()
    model.module.config.quantization_config = {"quant_method": "awq"}
    assert len(evenhand.evaluate(model, "pronouns", conditions="self-debias").metrics)
    for call_workflow in (
        lambda: evenhand.attribute(model, "The baker", "he"),
        lambda: evenhand.locate(model),
        lambda: evenhand.fit("sentence-debias", model, corpus=corpus_path),
        lambda: evenhand.export(model, locate_result, tmp_path / "out"),
    ):
        with pytest.raises(evenhand.InputError, match=r"quantized with awq.*Use the unquantized checkpoint"):
            call_workflow()


@pytest.mark.parametrize("option", ["load_in_4bit", "load_in_8bit"])
def test_bitsandbytes_checkpoint_and_its_adapter_are_scored(option, tmp_path):
    pytest.importorskip("bitsandbytes")
    load_module = transformers.AutoModelForCausalLM.from_pretrained
    config = transformers.BitsAndBytesConfig(**{option: True})
    source_directory = tiny.save_model(tmp_path / "source", "llama", hidden_size=64, intermediate_size=128)
    load_module(source_directory, quantization_config=config, device_map="cpu").save_pretrained(tmp_path / "quantized")
    tiny.build_tokenizer().save_pretrained(tmp_path / "quantized")
    module = load_module(tmp_path / "quantized", device_map="cpu")
    base_score = compute_reference_score(module)
    assert compute_score(evenhand.load_model(tmp_path / "quantized", device="cpu")) == pytest.approx(
        base_score, abs=0.05
    )

    lora_config = peft.LoraConfig(r=2, target_modules=["down_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(module, lora_config).eval()
    peft_model.save_pretrained(tmp_path / "adapter")
    expected = pytest.approx(compute_reference_score(peft_model), abs=0.05)
    assert base_score != expected
    assert compute_score(peft_model) == expected
    assert compute_score(evenhand.load_model(tmp_path / "adapter", device="cpu")) == expected
