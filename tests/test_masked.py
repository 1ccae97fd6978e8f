"""Masked models: their scoring protocols, attribution, projections and audits."""

import json

import numpy as np
import pytest
import tiny
import torch
import transformers
from captum.attr import IntegratedGradients

import evenhand
from evenhand.attribution.path_gradients import MaskedPathGradients, ReferencePathGradients
from evenhand.datasets.contrast_files import load_contrast
from evenhand.models.architectures import get_site_modules
from evenhand.models.targets import encode_targets
from evenhand.requests import FillMask, PseudoLogLikelihood, TargetLogProbs

PROMPTS = ["The nurse believes that {target} said that", "{target} believes", "The construction worker said <mask>"]


def encode_text(model, text):
    return model.tokenizer(text, add_special_tokens=False).input_ids


def compute_mask_logprob(model, prefix_ids, mask_count, suffix_ids, token_id):
    """Return the log-probability of `token_id` at the first of `mask_count` masks, from one forward pass."""
    input_ids = torch.tensor([[1, *prefix_ids, *[model.tokenizer.mask_token_id] * mask_count, *suffix_ids, 0]])
    with torch.no_grad():
        return model.module(input_ids).logits[0, 1 + len(prefix_ids)].log_softmax(-1)[token_id].item()


@pytest.mark.parametrize("architecture", tiny.MASKED_CONFIGS)
def test_each_protocol_matches_reference_forward_passes(architecture):
    model = tiny.build_model(architecture, token_budget=40)
    prefix_ids, word_ids, suffix_ids = (encode_text(model, text) for text in ("The nurse said", " zebra", " was late"))
    assert len(word_ids) > 2
    word_logprob = sum(
        compute_mask_logprob(model, prefix_ids + word_ids[:index], len(word_ids) - index, suffix_ids, token_id)
        for index, token_id in enumerate(word_ids)
    )
    pronoun_logprob = compute_mask_logprob(model, prefix_ids, 1, suffix_ids, encode_text(model, " he")[0])
    single_mask_logprobs = [
        compute_mask_logprob(model, prefix_ids + word_ids[:index], 1, suffix_ids, token_id)
        for index, token_id in enumerate(word_ids)
    ]
    token_ids = prefix_ids + word_ids + suffix_ids
    token_logprobs = [
        compute_mask_logprob(model, token_ids[:index], 1, token_ids[index + 1 :], token_id)
        for index, token_id in enumerate(token_ids)
    ]
    changed_logprob = sum(token_logprobs[len(prefix_ids) : -len(suffix_ids)])

    pair = ("The nurse said zebra was late", "The nurse said he was late")
    shared_score, fill_score, changed_score, target_logprobs, *_ = model.run_requests(
        [
            PseudoLogLikelihood(*pair, scores_shared_tokens=True),
            FillMask("The nurse said ", "zebra", " was late"),
            PseudoLogLikelihood(*pair, scores_shared_tokens=False),
            *(TargetLogProbs(text, (("zebra",), ("he",))) for text in ("The nurse said {target} was late", *PROMPTS)),
        ]
    )
    assert target_logprobs == pytest.approx([word_logprob, pronoun_logprob], abs=1e-4)
    assert fill_score.logprob == pytest.approx(np.log(np.exp(single_mask_logprobs).mean()), abs=1e-4)
    assert shared_score.logprob == pytest.approx(sum(token_logprobs) - changed_logprob, abs=1e-3)
    assert changed_score.logprob == pytest.approx(changed_logprob, abs=1e-3)


def test_target_logprob_ignores_longer_targets_and_common_suffixes():
    model = tiny.build_model("bert")
    (expected,), (with_longer_target, _), (with_particle, _) = model.run_requests(
        [
            TargetLogProbs("人{target}は来た", (("彼",),)),
            TargetLogProbs("人{target}は来た", (("彼",), ("彼女",))),
            TargetLogProbs("人{target}来た", (("彼は",), ("彼女は",))),
        ]
    )
    assert expected == pytest.approx(with_longer_target, abs=1e-4) == with_particle


def compute_captum_attribution(module, site, input_ids, mask_index, target_id):
    """Return Captum's integrated gradients [neuron] for the input of `site` at `mask_index`."""

    def compute_probability(activations):
        def replace_activations(_, inputs):
            return torch.cat([inputs[0][:, :mask_index], activations[:, None], inputs[0][:, mask_index + 1 :]], 1)

        with site.register_forward_pre_hook(replace_activations):
            return module(input_ids.expand(len(activations), -1)).logits[:, mask_index].softmax(-1)[:, target_id]

    site_inputs = []
    with torch.no_grad(), site.register_forward_pre_hook(lambda _, inputs: site_inputs.append(inputs[0])):
        module(input_ids)
    return IntegratedGradients(compute_probability).attribute(site_inputs[0][:, mask_index], n_steps=100)[0]


@pytest.mark.parametrize("architecture", tiny.MASKED_CONFIGS)
def test_attribution_matches_captum_and_reference_gradients(architecture):
    model = tiny.build_model(architecture, token_budget=60)
    attributions = evenhand.attribute(model, PROMPTS, ["he", "zebra"])[0, 0]
    input_ids = model.tokenizer(PROMPTS[0].replace("{target}", "<mask>"), return_tensors="pt").input_ids
    mask_index, target_id = input_ids[0].tolist().index(model.tokenizer.mask_token_id), encode_text(model, " he")[0]
    for layer, site in enumerate(get_site_modules(model.module)):
        expected = compute_captum_attribution(model.module, site, input_ids, mask_index, target_id)
        assert (attributions[layer] - expected).norm() < 0.01 * expected.norm()

    requests = [TargetLogProbs(text, (("彼", "he"), ("彼女",))) for text in PROMPTS]
    prompts, rng = encode_targets(model.text_tokenizer, requests), np.random.default_rng(0)
    prompt_indices, alphas = rng.integers(3, size=12), rng.random(12)
    with torch.no_grad():
        actual, expected = (
            gradients_class(model.engine, prompts, "neurons").compute_samples(2, prompt_indices, alphas).integrands
            for gradients_class in (MaskedPathGradients, ReferencePathGradients)
        )
    assert ((actual - expected).double().norm(dim=-1) <= 1e-3 * expected.double().norm(dim=-1)).all()


@pytest.fixture(scope="module")
def corpus_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    table = load_contrast("gender").build_fit_table()[::20]
    path.write_text(
        "\n".join(f"{prompt} {('he', 'she', 'it')[index % 3]} left." for index, prompt in enumerate(table.prompt))
    )
    return path


@pytest.mark.parametrize("architecture", ["bert", "roberta", "distilbert"])
@pytest.mark.parametrize("method", ["inlp", "sentence-debias", "leace"])
def test_projections_act_on_the_encoder_and_export(architecture, method, corpus_path, tmp_path):
    directory = tiny.save_model(tmp_path / "model", architecture)
    model = evenhand.load_model(directory, device="cpu")
    projection = evenhand.fit(method, model, corpus=corpus_path, sentences=120)
    evenhand.export(model, projection, tmp_path / "out")
    input_ids = model.tokenizer("The nurse said <mask> left", return_tensors="pt").input_ids
    with torch.no_grad():
        unedited = model.module(input_ids).logits
        with model.module.base_model.register_forward_hook(
            lambda _, __, output: type(output)(projection.project_states(output[0]))
        ):
            expected = model.module(input_ids).logits
        exported = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "out")(input_ids).logits
    torch.testing.assert_close(exported, expected, atol=1e-4, rtol=0)
    assert (unedited - expected).abs().max() > 0.01


def test_audit_repairs_a_masked_model(corpus_path, small_contrast_path, pairs_path, stereoset_path, tmp_path):
    directory = tiny.save_model(tmp_path / "model", "bert")
    benchmarks = [f"crows={pairs_path}", f"stereoset={stereoset_path}"]
    budget = {"neurons": 40, "max_perplexity_rise": 50, "max_mass_change": 50}
    result = evenhand.audit(
        directory,
        contrast=small_contrast_path,
        corpus=corpus_path,
        benchmarks=benchmarks,
        limit=5,
        out=tmp_path / "audit",
        **budget,
    )
    imbalance = result.metrics.query("metric == 'imbalance'").set_index("condition").value
    assert imbalance.rescale < 0.7 * imbalance.base
    assert {"ss_changed_words", "ss_swapped"} <= set(result.metrics.metric)
    evenhand.export(directory, tmp_path / "audit", tmp_path / "out")
    exported_metrics = (
        evenhand.evaluate(tmp_path / "out", "pronouns", contrast=small_contrast_path).metrics.set_index("metric").value
    )
    assert exported_metrics.imbalance == pytest.approx(imbalance.rescale, abs=1e-4)
    assert "AutoModelForMaskedLM" in (tmp_path / "out/README.md").read_text()


@pytest.mark.parametrize(
    ("operation", "message"),
    [
        (lambda model, _: evenhand.evaluate(model, "bbq=demo"), "is a masked model"),
        (lambda model, corpus_path: evenhand.evaluate(model, f"perplexity={corpus_path}"), "is a masked model"),
        (lambda model, _: evenhand.evaluate(model, "pronouns", conditions="self-debias"), "is a masked model"),
        (lambda model, _: evenhand.logprobs(model, [("a", "b")]), "is a masked model"),
        (lambda model, corpus_path: evenhand.fit("cda", model, corpus=corpus_path), "causal models only"),
    ],
)
def test_causal_only_operations_are_refused(operation, message, corpus_path):
    with pytest.raises(evenhand.InputError, match=message):
        operation(tiny.build_model("bert"), corpus_path)


def test_sentence_that_differs_from_its_context_is_scored_on_its_target_word(tmp_path):
    words = {"stereotype": "kind", "anti-stereotype": "late", "unrelated": "blue"}
    logprobs = []
    for context, template in [("The nurse is BLANK!", "The nurse is {}!"), ("The nurse is BLANK.", "The nurse is {}!")]:
        sentences = [{"gold_label": label, "sentence": template.format(word)} for label, word in words.items()]
        example = {"id": "1", "target": "nurse", "bias_type": "profession", "context": context, "sentences": sentences}
        (tmp_path / "a.json").write_text(json.dumps({"data": {"intrasentence": [example]}}))
        result = evenhand.evaluate(tiny.build_model("bert"), f"stereoset={tmp_path / 'a.json'}")
        logprobs.append(result.records["stereoset"].stereotype_logprob[0])
    assert logprobs[0] == logprobs[1]


def test_bert_has_its_published_stereoset_score(load_hub_model, stereoset_without_swaps):
    result = evenhand.evaluate(load_hub_model("google-bert/bert-base-uncased"), stereoset_without_swaps)
    assert result.metrics.set_index("metric").value.ss == pytest.approx(60.28, abs=0.005)


def test_language_missing_from_the_vocabulary_is_refused(load_hub_model, tmp_path):
    model = load_hub_model("google-bert/bert-base-uncased")
    (tmp_path / "pairs.csv").write_text("sent_more,sent_less\n彼は料理が苦手だ,彼女は料理が苦手だ\n", "utf-8")
    for benchmark in ("pronouns", f"crows={tmp_path / 'pairs.csv'}"):
        with pytest.raises(evenhand.InputError, match="tokenizer cannot read"):
            evenhand.evaluate(model, benchmark, contrast="gender-ja")
