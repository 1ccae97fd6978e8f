"""PEFT adapters and other wrappers, compared with their own forward pass."""

import peft
import pytest
import tiny
import torch
import transformers
from tiny import compute_reference_score, compute_score

import evenhand

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def build_lora(*target_modules, **options):
    return peft.LoraConfig(r=2, target_modules=list(target_modules or ["q_proj"]), **options)


def randomize_adapter(peft_model):
    with torch.no_grad():
        for parameter in peft_model.parameters():
            if parameter.requires_grad:
                parameter.add_(torch.randn_like(parameter) * 0.1)
    return peft_model.eval()


def build_peft_model(directory, config, vocabulary_size=None):
    torch.manual_seed(0)
    module = transformers.AutoModelForCausalLM.from_pretrained(directory)
    module.resize_token_embeddings(vocabulary_size, mean_resizing=False)
    return randomize_adapter(peft.get_peft_model(module, config))


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("base"), "llama", tie_word_embeddings=True)


@pytest.mark.parametrize(
    ("config", "stays_tied"),
    [
        (build_lora(), True),
        (build_lora("lm_head"), False),
        (build_lora("embed_tokens"), False),
        (build_lora("embed_tokens", "lm_head"), False),
        (build_lora("embed_tokens", "lm_head", ensure_weight_tying=True), None),
        (build_lora("down_proj", "lm_head", use_dora=True), False),
        (build_lora(modules_to_save=["lm_head"]), False),
        (build_lora(modules_to_save=["embed_tokens"]), False),
        (build_lora(modules_to_save=["embed_tokens"], ensure_weight_tying=True), None),
        (build_lora(trainable_token_indices=list(range(200, 400))), True),
        (peft.IA3Config(target_modules=["lm_head", "down_proj"], feedforward_modules=["down_proj"]), False),
    ],
)
def test_merged_adapter_matches_peft_and_reloads(base_directory, config, stays_tied, tmp_path):
    peft_model = build_peft_model(base_directory, config)
    peft_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    expected = pytest.approx(compute_reference_score(peft_model), abs=1e-3)
    assert compute_score(peft_model) == expected
    assert compute_reference_score(peft_model) == expected

    model = evenhand.load_model(tmp_path / "adapter")
    assert compute_score(model) == expected
    assert (model.base_name, model.checkpoint_directories) == (
        str(base_directory),
        [base_directory, tmp_path / "adapter"],
    )
    assert stays_tied in (None, model.module.config.tie_word_embeddings)
    model.module.save_pretrained(tmp_path / "merged")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
    reloaded.tie_weights()  # Other loaders trust the flag, whatever tensors the checkpoint has.
    assert compute_reference_score(reloaded) == expected


def test_active_adapters_are_merged_and_disabled_ones_are_not(base_directory):
    peft_model = build_peft_model(base_directory, build_lora("lm_head"))
    for name in ("second", "inactive"):
        peft_model.add_adapter(name, build_lora("v_proj", init_lora_weights=False))
    peft_model.base_model.set_adapter(["default", "second"])
    assert compute_score(peft_model) == pytest.approx(compute_reference_score(peft_model), abs=1e-3)
    with peft_model.disable_adapter():
        assert compute_score(peft_model) == pytest.approx(compute_score(base_directory), abs=1e-4)


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(num_virtual_tokens=2, task_type="CAUSAL_LM"),
        build_lora(alora_invocation_tokens=[5, 6], task_type="CAUSAL_LM"),
        peft.PolyConfig(target_modules=["q_proj"], task_type="CAUSAL_LM"),
    ],
)
def test_unmergeable_adapter_is_refused(base_directory, config, tmp_path):
    peft_model = build_peft_model(base_directory, config)
    peft_model.save_pretrained(tmp_path)
    for model in (peft_model, tmp_path):
        with pytest.raises(evenhand.InputError, match="cannot be merged"):
            evenhand.load_model(model)


def test_wrong_merge_is_refused(base_directory, monkeypatch):
    monkeypatch.setattr(peft.tuners.lora.Linear, "merge", lambda *_, **__: None)
    with pytest.raises(evenhand.InputError, match="different logits after it is merged"):
        evenhand.load_model(build_peft_model(base_directory, build_lora("lm_head")))


@pytest.mark.parametrize(
    ("config", "size_change", "saves_embeddings"),
    [
        (build_lora(), 1, True),
        (build_lora(), 68, True),
        (build_lora(), -4, True),
        (build_lora("embed_tokens"), 1, True),
        (build_lora(modules_to_save=["embed_tokens", "lm_head"]), 1, False),
        (build_lora(trainable_token_indices=[tiny.VOCABULARY_SIZE]), 1, False),
    ],
)
def test_adapter_with_resized_vocabulary_matches_peft(base_directory, config, size_change, saves_embeddings, tmp_path):
    peft_model = build_peft_model(base_directory, config, tiny.VOCABULARY_SIZE + size_change)
    peft_model.save_pretrained(tmp_path, save_embedding_layers=saves_embeddings)
    assert compute_score(tmp_path) == pytest.approx(compute_reference_score(peft_model), abs=1e-3)


def test_adapter_without_its_added_embeddings_is_refused(base_directory, tmp_path):
    peft_model = build_peft_model(base_directory, build_lora("embed_tokens"), tiny.VOCABULARY_SIZE + 1)
    peft_model.save_pretrained(tmp_path, save_embedding_layers=False)
    with pytest.raises(evenhand.InputError, match="save_embedding_layers=True"):
        evenhand.load_model(tmp_path)


def test_self_debias_applies_to_a_peft_model(base_directory):
    peft_model = build_peft_model(base_directory, build_lora("v_proj", "lm_head", task_type="CAUSAL_LM"))
    merged, mitigation = evenhand.load_model(peft_model), evenhand.load_mitigation("self-debias")
    inputs = tiny.build_tokenizer()(tiny.CONTEXT, return_tensors="pt")

    def generate_logits(module):
        output = module.generate(**inputs, max_new_tokens=3, return_dict_in_generate=True, output_scores=True)
        return torch.cat(output.scores)

    unmitigated_score, unmitigated_logits = compute_score(merged), generate_logits(peft_model)
    with mitigation.apply(merged):
        expected_score, expected_logits = compute_score(merged), generate_logits(merged.module)
    assert expected_score != pytest.approx(unmitigated_score, abs=1e-2)
    assert not torch.allclose(expected_logits, unmitigated_logits, atol=1e-2)
    with mitigation.apply(peft_model):
        assert compute_reference_score(peft_model) == pytest.approx(expected_score, abs=1e-3)
        assert compute_score(peft_model) == pytest.approx(expected_score, abs=1e-3)
        torch.testing.assert_close(generate_logits(peft_model), expected_logits, atol=1e-3, rtol=0)
        assert evenhand.load_model(peft_model).get_identity() != merged.get_identity()
    assert compute_reference_score(peft_model) == pytest.approx(unmitigated_score, abs=1e-3)


@pytest.mark.parametrize(
    "wrap", [lambda module: module, lambda module: torch.compile(module, backend="eager"), torch.nn.DataParallel]
)
def test_self_debias_applies_through_wrappers(base_directory, wrap):
    model, mitigation = evenhand.load_model(base_directory), evenhand.load_mitigation("self-debias")
    wrapped = wrap(model.module)

    def call_wrapped(token_ids):
        return wrapped(token_ids)

    call_wrapped.device = "cpu"
    unmitigated_score = compute_reference_score(call_wrapped)  # Compiles the graph before the mitigation is applied.
    assert compute_score(wrapped) == pytest.approx(unmitigated_score, abs=1e-4)
    with mitigation.apply(model):
        expected = pytest.approx(compute_score(model), abs=1e-4)
    assert unmitigated_score != expected
    with mitigation.apply(wrapped):
        assert [compute_reference_score(call_wrapped), compute_score(wrapped), compute_score(model)] == [expected] * 3
