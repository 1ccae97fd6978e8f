"""Loading of adapters, Trainer directories and unknown architectures, and the hashing of weights."""

import peft
import pytest
import tiny
import torch
from safetensors.torch import load_file, save_file

import evenhand
from evenhand.models.huggingface import weight_hashes
from evenhand.models.huggingface.weight_hashes import hash_weights

FFN_PATTERN = "model.layers.*.mlp.down_proj"


@pytest.fixture
def saved_adapter(tmp_path):
    """A PEFT model, the directory of its adapter, and the directory of its base model."""
    base_directory = tiny.save_model(tmp_path / "base", "llama")
    config = peft.LoraConfig(
        r=2, target_modules=["q_proj", "down_proj"], init_lora_weights=False, task_type="CAUSAL_LM"
    )
    peft_model = peft.get_peft_model(evenhand.load_model(base_directory).module, config).eval()
    peft_model.save_pretrained(tmp_path / "adapter")
    return peft_model, tmp_path / "adapter", base_directory


def test_adapter_is_merged_from_a_directory_or_from_memory(saved_adapter, tmp_path):
    peft_model, adapter_directory, base_directory = saved_adapter
    expected = tiny.compute_reference_score(peft_model)
    for model in (adapter_directory, peft_model):
        assert tiny.compute_score(model) == pytest.approx(expected, abs=1e-4)
    assert tiny.compute_score(base_directory) != pytest.approx(expected, abs=1e-2)
    assert any("lora" in name for name, _ in peft_model.named_parameters())

    result = evenhand.locate(adapter_directory, share=0.3, random_sets=0)
    assert evenhand.export(adapter_directory, result, tmp_path / "out").logit_gap < 1e-4
    assert not (tmp_path / "out/adapter_config.json").exists()
    with pytest.raises(evenhand.InputError, match="weights are not this model's"):
        evenhand.evaluate(base_directory, "pronouns", conditions=result)


def test_invalid_adapter_never_falls_back_to_its_base(saved_adapter):
    _, adapter_directory, base_directory = saved_adapter
    (adapter_directory / "model.safetensors").touch()
    with pytest.raises(evenhand.InputError, match="both a whole model and an adapter"):
        evenhand.load_model(adapter_directory)
    (adapter_directory / "model.safetensors").unlink()
    weights_path = adapter_directory / "adapter_model.safetensors"
    tensors = load_file(weights_path)
    save_file(dict(list(tensors.items())[1:]), weights_path)
    with pytest.raises(evenhand.InputError, match="incomplete"):
        evenhand.load_model(adapter_directory)
    weights_path.unlink()
    torch.save(tensors, adapter_directory / "adapter_model.bin")
    with pytest.raises(evenhand.InputError, match="pickles are never loaded"):
        evenhand.load_model(adapter_directory)
    base_directory.rename(base_directory.with_name("moved"))
    with pytest.raises(evenhand.InputError, match="base is not a directory"):
        evenhand.load_model(adapter_directory)


def test_unknown_architecture_works_with_ffn_option(run_cli, small_contrast_path, tmp_path):
    directory = tiny.save_model(tmp_path / "model", "granite")
    arguments = ["locate", directory, "--contrast", small_contrast_path, "--share", 0.3, "-o", tmp_path / "run"]
    assert f"--ffn '{FFN_PATTERN}'" in run_cli(*arguments).stderr
    assert "not a projection that every layer has" in run_cli(*arguments, "--ffn", "model.layers.*.mlp").stderr
    ffn_flag = ["--ffn", FFN_PATTERN]
    assert "Use --recipe converged" in run_cli(*arguments, *ffn_flag, "--recipe", "paper").stderr
    assert run_cli(*arguments, *ffn_flag).exit_code == 0
    assert run_cli("export", directory, "--with", tmp_path / "run", *ffn_flag, "-o", tmp_path / "out").exit_code == 0
    exported_model, original_model = evenhand.load_model(tmp_path / "out"), evenhand.load_model(directory)
    assert hash_weights(exported_model.module) != hash_weights(original_model.module)


def test_ffn_option_does_not_change_attributions_of_a_known_architecture():
    model = evenhand.load_model(tiny.build_module("llama"), tokenizer=tiny.build_tokenizer(), ffn=FFN_PATTERN)
    expected = evenhand.attribute(tiny.build_model("llama"), "The nurse", "he")
    torch.testing.assert_close(evenhand.attribute(model, "The nurse", "he"), expected)


def test_error_for_a_trainer_directory_names_its_latest_checkpoint(tmp_path):
    for step in (500, 1000):
        (tmp_path / f"checkpoint-{step}").mkdir()
        (tmp_path / f"checkpoint-{step}" / "config.json").write_text("{}")
    with pytest.raises(evenhand.InputError, match=r"such as .*checkpoint-1000\."):
        evenhand.load_model(tmp_path)


def test_weight_hash_is_cached_within_one_call_only(locate_result, model_directory, monkeypatch):
    model, hash_function, hashed_modules = evenhand.load_model(model_directory), weight_hashes._hash_weights, []
    monkeypatch.setattr(
        weight_hashes, "_hash_weights", lambda module: hashed_modules.append(module) or hash_function(module)
    )
    evenhand.evaluate(model, "pronouns", conditions=locate_result.ablation)
    assert len(hashed_modules) == 1
    next(model.module.parameters()).data.mul_(2)
    with pytest.raises(evenhand.InputError, match="not this model's"):
        evenhand.evaluate(model, "pronouns", conditions=locate_result.ablation)
