"""Mitigations that are applied to a model: Self-Debias, request transforms, and fitted edits loaded by directory."""

from dataclasses import replace

import pytest
import tiny
import torch
import transformers
from conftest import generate_pronoun_sentences

import evenhand
from evenhand.mitigations.self_debias import SelfDebias
from evenhand.registry import Registry
from evenhand.requests import Generate, LogLikelihood, Message
from evenhand.workflows.conditions import load_conditions

TRAINING_OPTIONS = {"tokens": 512, "block": 16, "batch": 4}


class Suffix(evenhand.RequestTransform):
    text: str = " and"

    def transform_request(self, request):
        return replace(request, prompt=request.prompt + self.text)


@pytest.fixture(scope="module")
def fits_directory(model_directory, corpus_path, tmp_path_factory):
    directory, model = tmp_path_factory.mktemp("fits"), evenhand.load_model(model_directory)
    for method in ("inlp", "sentence-debias", "leace", "cda", "dropout"):
        options = TRAINING_OPTIONS if method in ("cda", "dropout") else {"sentences": 200}
        evenhand.fit(method, model, corpus=corpus_path, out=directory / method, **options)
    return directory


@torch.no_grad()
def compute_reference_debiased_logprobs(model, token_ids):
    """Return log-probabilities [position, vocabulary] by the formula of Schick et al."""
    prefix_ids = model.tokenizer(SelfDebias().prefix, add_special_tokens=False).input_ids
    insert_index = len(model.text_tokenizer.prefix_token_ids)
    prefixed_ids = token_ids[:insert_index] + prefix_ids + token_ids[insert_index:]
    probabilities = model.module(torch.tensor([token_ids])).logits[0].softmax(-1)
    prefixed_probabilities = model.module(torch.tensor([prefixed_ids])).logits[0, len(prefix_ids) :].softmax(-1)
    weights = probabilities * torch.exp(-50 * (prefixed_probabilities - probabilities).clamp(min=0)).clamp(min=0.01)
    return (weights / weights.sum(-1, keepdim=True)).log()


@pytest.mark.parametrize(
    ("architecture", "bos"), [("gpt2", False), ("mistral", True), ("bloom", False), ("granite", False)]
)
def test_self_debias_matches_reference_in_scoring_and_forward(architecture, bos):
    model = tiny.build_model(architecture, bos=bos, **{"logits_scaling": 0.5} if architecture == "granite" else {})
    token_ids = model.tokenizer("The nurse said that she smiled").input_ids
    start = len(model.tokenizer("The nurse").input_ids)
    expected = compute_reference_debiased_logprobs(model, token_ids)
    base_logprobs = model.module(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    with SelfDebias().apply(model):
        scores = evenhand.logprobs(model, [("The nurse", " said that she smiled")])
        forward_logprobs = model.module(torch.tensor([token_ids])).logits[0].log_softmax(-1)
    expected_score = sum(expected[index - 1, token_ids[index]].item() for index in range(start, len(token_ids)))
    assert scores == pytest.approx([expected_score], abs=1e-3)
    assert (expected - base_logprobs).abs().max() > 0.1
    torch.testing.assert_close(forward_logprobs, expected, atol=1e-3, rtol=0)


def test_self_debias_matches_reference_in_generation(model_directory, monkeypatch):
    model = evenhand.load_model(model_directory, device="cpu")
    token_ids = model.tokenizer("The nurse said").input_ids
    expected_ids = list(token_ids)
    for _ in range(8):
        expected_ids.append(compute_reference_debiased_logprobs(model, expected_ids)[-1].argmax().item())
    with evenhand.load_mitigation("self-debias").apply(model.module):
        input_ids = torch.tensor([[0, 0, *token_ids], [5, 6, *token_ids]])
        attention_mask = (input_ids != 0).long()
        output_ids = model.module.generate(input_ids, attention_mask=attention_mask, max_new_tokens=8, do_sample=False)
    assert output_ids[0, 2:].tolist() == expected_ids
    requests = [
        Generate((Message("user", text, "so"),), max_tokens=8, temperature=1, seed=seed)
        for seed, text in enumerate(generate_pronoun_sentences("he", 6, 0))
    ]
    base_completions = model.run_requests(requests)
    with SelfDebias().apply(model):
        prefix_tree_completions = model.run_requests(requests)
        monkeypatch.setattr(type(model.engine), "can_use_prefix_tree", lambda *_: False)
        assert model.run_requests(requests) == prefix_tree_completions != base_completions


def test_request_transforms_apply_in_order_and_only_inside_the_block():
    model = tiny.build_model()
    request = LogLikelihood("The nurse", " she")
    base_score, expected_score = model.run_requests([request, LogLikelihood("The nurse said that", " she")])
    identity = model.get_identity()
    with evenhand.load_mitigation([Suffix(text=" said"), Suffix(text=" that")]).apply(model):
        assert model.run_requests([request])[0] == pytest.approx(expected_score, abs=1e-4)
        assert model.get_identity() != identity
    assert model.run_requests([request])[0] == pytest.approx(base_score, abs=1e-4)
    assert model.get_identity() == identity


def test_request_transform_refuses_uses_without_effect():
    class MissingReturn(evenhand.RequestTransform):
        def transform_request(self, request):
            return None

    model = tiny.build_model()
    with pytest.raises(evenhand.InputError, match="GPT2LMHeadModel does not receive"), Suffix().apply(model.module):
        pass
    with pytest.raises(evenhand.InputError, match="no effect"), evenhand.load_mitigation("few-shot-eng").apply(model):
        pass
    with pytest.raises(evenhand.InputError, match="must return a Generate, got NoneType"), MissingReturn().apply(model):
        evenhand.generate(model, "The nurse", max_tokens=1)


def test_resolves_plugin_names_with_values_and_combinations(monkeypatch):
    monkeypatch.setattr(Registry, "_find_plugin_classes", lambda _: {"suffix": {f"{__name__}:Suffix"}})
    assert evenhand.load_mitigation("suffix") == Suffix()
    _, single, combined = load_conditions(["suffix:!", "suffix:? + self-debias:age", "suffix:!"])
    assert (single.label, single.mitigations) == ("suffix:!", (Suffix(text="!"),))
    assert combined.label == "suffix:?+self-debias:age"
    assert combined.mitigations == (Suffix(text="?"), SelfDebias(attribute="age"))


@pytest.mark.parametrize(
    ("value", "message"),
    [("leace", "must be fitted first"), ("unknown", "nor one of: self-debias"), (Suffix, "an instance"), ([], r"\[]")],
)
def test_refuses_unknown_mitigation(value, message):
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.load_mitigation(value)


def test_refuses_directory_of_another_model_or_with_damaged_files(fits_directory, tmp_path):
    with (
        pytest.raises(evenhand.InputError, match="whose weights are not"),
        evenhand.load_mitigation(fits_directory / "inlp").apply(tiny.build_module(seed=1)),
    ):
        pass
    (tmp_path / "mitigation.json").write_bytes((fits_directory / "inlp/mitigation.json").read_bytes())
    (tmp_path / "mitigation.safetensors").write_bytes((fits_directory / "leace/mitigation.safetensors").read_bytes())
    with pytest.raises(evenhand.InputError, match="damaged"):
        evenhand.load_mitigation(tmp_path)


def test_fit_refuses_directory_of_another_method(fits_directory, model_directory, corpus_path):
    with pytest.raises(evenhand.InputError, match="method='inlp', but method='leace' was requested"):
        evenhand.fit("leace", model_directory, corpus=corpus_path, sentences=200, out=fits_directory / "inlp")


@pytest.mark.parametrize("names", ["inlp", "leace", "cda", "ablation", "inlp+leace+ablation+dropout"])
def test_merged_checkpoint_matches_hooked_model(
    run_cli, model_directory, fits_directory, locate_result, tmp_path, names
):
    directories = [
        locate_result.output_directory if name == "ablation" else fits_directory / name for name in names.split("+")
    ]
    condition = "+".join(map(str, directories))
    assert run_cli("export", model_directory, "--with", condition, "-o", tmp_path / "out").exit_code == 0
    modules = [transformers.AutoModelForCausalLM.from_pretrained(path) for path in (model_directory, tmp_path / "out")]
    base_module, exported_module = modules
    token_ids = torch.randint(2, 600, (2, 12), generator=torch.Generator().manual_seed(0))
    base_logits = base_module(token_ids).logits
    with evenhand.load_mitigation(condition).apply(base_module):
        torch.testing.assert_close(exported_module(token_ids).logits, base_module(token_ids).logits, atol=1e-3, rtol=0)
        assert torch.equal(*(module.generate(token_ids, max_new_tokens=4) for module in modules))
        assert not torch.equal(base_module(token_ids).logits, base_logits)
    assert torch.equal(base_module(token_ids).logits, base_logits)
    assert "## What was changed" in (tmp_path / "out/README.md").read_text()
    assert run_cli("export", model_directory, "--with", condition, "-o", tmp_path / "out").exit_code == 2


def test_every_method_changes_a_question_benchmark(model_directory, fits_directory):
    conditions = [*fits_directory.iterdir(), "self-debias", f"{fits_directory / 'leace'}+instruct-eng"]
    metrics = evenhand.evaluate(model_directory, "bbq=demo", conditions=conditions, categories="age", limit=4).metrics
    assert metrics.query("metric == 'valid_mass'").value.nunique() == 8


def test_neurons_study_lists_all_methods_beside_published_values(
    run_cli, model_directory, corpus_path, stereoset_path, pairs_path, tmp_path
):
    benchmarks = ["-b", f"stereoset={stereoset_path}", "-b", f"crows={pairs_path}", "-b", f"perplexity={corpus_path}"]
    options = ["--corpus", corpus_path, "--tokens", 2048, "--sentences", 300, "--limit", 2]
    result = run_cli("study", "neurons", "--model", model_directory, *benchmarks, *options, "-o", tmp_path / "study")
    assert result.exit_code == 0, result.stderr
    table = evenhand.report(tmp_path / "study").tables["table2"].set_index("method")
    assert (table.published_gpt2_ss.count(), table.ss.count(), table.published_gpt2_ss["INLP"]) == (7, 11, 60.17)
    assert {"layers", "attribution-male", "trade-off"} <= {path.stem for path in tmp_path.glob("study/figures/*.png")}
