"""Public functions give the same results inside `torch.inference_mode()` and `torch.no_grad()`."""

import pytest
import tiny
import torch
import transformers

import evenhand

pytestmark = pytest.mark.parametrize("grad_mode", [torch.inference_mode, torch.no_grad])


def compute_attributions(model):
    return evenhand.attribute(model, "The baker said that", "she")


@pytest.mark.parametrize("load_model", [evenhand.load_model, transformers.AutoModelForCausalLM.from_pretrained])
def test_model_loaded_in_grad_mode_works_inside_and_outside_it(grad_mode, load_model, model_directory):
    expected = compute_attributions(model_directory)
    with grad_mode():
        model = load_model(model_directory)
        torch.testing.assert_close(compute_attributions(model), expected)
        assert tiny.compute_score(model) == pytest.approx(tiny.compute_score(model_directory))
        assert not torch.is_grad_enabled()
    torch.testing.assert_close(compute_attributions(model), expected)


def test_module_created_in_grad_mode_is_differentiable(grad_mode):
    with grad_mode():
        module = tiny.build_module("llama", tie_word_embeddings=True)
    model = evenhand.load_model(module, tokenizer=tiny.build_tokenizer())
    expected = compute_attributions(tiny.build_model("llama", tie_word_embeddings=True))
    torch.testing.assert_close(compute_attributions(model), expected)
    assert module.lm_head.weight is module.model.embed_tokens.weight


def test_audit_and_repair_work_in_grad_mode(grad_mode, model_directory, small_contrast_path):
    budget = {"neurons": 20, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
    model = evenhand.load_model(model_directory)
    with grad_mode():
        repair = evenhand.audit(model, contrast=small_contrast_path, **budget).repair
        with repair.apply(model):
            attributions = compute_attributions(model)
    with repair.apply(model):
        torch.testing.assert_close(attributions, compute_attributions(model))
