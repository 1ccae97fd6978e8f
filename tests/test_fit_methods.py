"""The projection and fine-tuning methods."""

import json

import numpy as np
import pytest
import tiny
import torch
from conftest import generate_pronoun_sentences
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

import evenhand
from evenhand.mitigations.fine_tuning.training import TrainingState
from evenhand.mitigations.methods import CDA
from evenhand.mitigations.projections.base import compute_pooled_states
from evenhand.mitigations.projections.inlp import fit_linear_svm


def compute_states(model, texts):
    return torch.cat(list(compute_pooled_states(model, texts))).numpy()


@torch.no_grad()
def compute_reference_states(model, texts):
    outputs = [model.module.model(**model.tokenizer(text, return_tensors="pt")) for text in texts]
    return torch.stack([output.last_hidden_state[0].mean(0) for output in outputs])


def compute_probe_accuracy(model, texts):
    """Return the held-out accuracy of a linear classifier that separates the two halves of `texts`."""
    features, labels = compute_states(model, texts), np.arange(len(texts)) >= len(texts) // 2
    probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=500))
    return probe.fit(features[::2], labels[::2]).score(features[1::2], labels[1::2])


def record_training_batches(model):
    """Return a list that receives the input ids of each training step. The trained copy inherits the hook."""
    batches = []
    model.module.register_forward_pre_hook(
        lambda module, _, inputs: batches.append(inputs["input_ids"]) if module.training else None, with_kwargs=True
    )
    return batches


def test_pooled_states_match_reference():
    model, texts = tiny.build_model("llama"), generate_pronoun_sentences("he", 5, 0)
    np.testing.assert_allclose(compute_states(model, texts), compute_reference_states(model, texts), atol=1e-5)


@pytest.mark.parametrize("method", ["inlp", "leace"])
def test_linear_probe_fails_after_fitted_projection_but_not_after_random_projection(corpus_path, method):
    model = tiny.build_model(hidden_size=96)
    edit = evenhand.fit(method, model, corpus=corpus_path)
    held_out_texts = generate_pronoun_sentences("he", 300, 7) + generate_pronoun_sentences("she", 300, 8)
    with edit.apply(model):
        assert compute_probe_accuracy(model, held_out_texts) < 0.65
    basis = torch.linalg.qr(torch.randn(edit.tensors["left"].shape)).Q
    with edit.replace_fields(tensors={"left": basis, "right": basis.T}).apply(model):
        assert compute_probe_accuracy(model, held_out_texts) > 0.9


def test_svm_matches_scikit_learn():
    rng = np.random.default_rng(0)
    features = rng.normal(size=(300, 12)) * rng.uniform(0.2, 5, 12)
    signs = np.sign(features[:, 0] + rng.normal(size=300))
    weights = fit_linear_svm(*map(torch.tensor, (features, features.T @ features, signs)))
    expected = LinearSVC(fit_intercept=False, dual=False, tol=1e-8).fit(features, signs).coef_[0]
    np.testing.assert_allclose(weights, expected, atol=1e-3)


@pytest.mark.parametrize("pronouns", [("he", "she"), ("he", "she", "they")])
def test_leace_equalizes_group_means_with_least_squares_change(pronouns, tmp_path):
    texts = [text for pronoun in pronouns for text in generate_pronoun_sentences(pronoun, 60, pronoun)]
    (tmp_path / "corpus.txt").write_text("\n".join(texts))
    (tmp_path / "words.csv").write_text(f"{','.join('abc'[: len(pronouns)])}\n{','.join(pronouns)}\n")
    model = tiny.build_model("llama")
    edit = evenhand.fit("leace", model, corpus=tmp_path / "corpus.txt", words=tmp_path / "words.csv")
    states = compute_reference_states(model, texts)
    erased_states, states = edit.project_states(states).double().numpy(), states.double().numpy()

    means = states.reshape(len(pronouns), 60, -1).mean(1)
    assert np.ptp(means, axis=0).max() > 0.05
    assert np.ptp(erased_states.reshape(len(pronouns), 60, -1).mean(1), axis=0).max() < 1e-4
    # Solve the KKT system of the linear map that changes the states least and maps every mean difference to zero.
    differences = (means[1:] - means[0]).T
    gram, zeros = states.T @ states, np.zeros((len(pronouns) - 1,) * 2)
    kkt_matrix = np.block([[gram, differences], [differences.T, zeros]])
    optimum = np.linalg.solve(kkt_matrix, np.vstack([gram, np.zeros_like(differences.T)]))[: len(gram)]
    np.testing.assert_allclose(erased_states, states @ optimum, atol=1e-4)
    assert edit.metadata["found"]["directions"] == len(pronouns) - 1


def test_sentence_debias_removes_direction_between_counterfactual_sentences(corpus_path):
    model = tiny.build_model()
    edit = evenhand.fit("sentence-debias", model, corpus=corpus_path)
    (direction,) = edit.tensors["right"].numpy()
    male_texts, female_texts = (generate_pronoun_sentences(pronoun, 50, 9) for pronoun in ("he", "she"))
    mean_difference = (compute_states(model, male_texts) - compute_states(model, female_texts)).mean(0)
    assert abs(mean_difference @ direction) > 0.9 * np.linalg.norm(mean_difference)
    with edit.apply(model):
        assert np.abs(compute_states(model, male_texts) @ direction).max() < 1e-5


def test_cda_trains_on_packed_counterfactual_text_within_token_budget(tmp_path):
    path = tmp_path / "male.jsonl"
    path.write_text("\n".join(json.dumps({"Text": text}) for text in generate_pronoun_sentences("he", 40, 0)))
    model = tiny.build_model()
    identity, batches = model.get_identity(), record_training_batches(model)
    evenhand.fit("cda", model, corpus=path, tokens=4096, block=32, batch=4)
    blocks = torch.cat(batches)
    text = model.tokenizer.decode(blocks.flatten())
    assert blocks.shape == (128, 32)
    assert "<eos><eos>" not in text
    assert text.count(" she ") == pytest.approx(text.count(" he "), rel=0.1)
    assert model.get_identity() == identity


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_neox", "llama"])
def test_dropout_sets_rate_of_every_layer(corpus_path, architecture, monkeypatch):
    model, functional, rates = tiny.build_model(architecture), torch.nn.functional, []
    apply_dropout, compute_attention = functional.dropout, functional.scaled_dot_product_attention

    def record_dropout(values, p, *arguments, **keywords):
        rates.append(p)
        return apply_dropout(values, p, *arguments, **keywords)

    def record_attention(*arguments, **keywords):
        rates.append(keywords["dropout_p"])
        return compute_attention(*arguments, **keywords)

    monkeypatch.setattr(functional, "dropout", record_dropout)
    monkeypatch.setattr(functional, "scaled_dot_product_attention", record_attention)
    evenhand.fit("dropout", model, corpus=corpus_path, tokens=16, block=16, batch=1)
    assert rates == [0.15] * (1 + 3 * 3)


def test_interrupted_training_resumes_to_identical_weights(corpus_path, tmp_path, monkeypatch):
    record_step = TrainingState.record_step

    def interrupt_third_step(state, *arguments):
        state.next_checkpoint_time = 0
        record_step(state, *arguments)
        if len(state.losses) == 3:
            raise KeyboardInterrupt

    model, method = tiny.build_model(), CDA(corpus=corpus_path, tokens=512, block=16, batch=4)
    expected = evenhand.fit(method, model)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(TrainingState, "record_step", interrupt_third_step)
        evenhand.fit(method, model, out=tmp_path)
    assert {path.suffix for path in tmp_path.rglob("*.*")} <= {".json", ".safetensors", ""}
    with pytest.raises(evenhand.InputError, match="no finished mitigation"):
        evenhand.load_mitigation(tmp_path)
    with pytest.raises(evenhand.InputError, match="tokens=512, but tokens=9999 was requested"):
        evenhand.fit(method, model, tokens=9999, out=tmp_path)
    batches = record_training_batches(model)
    assert evenhand.fit(method, model, out=tmp_path).key == expected.key
    assert len(batches) == 5


def test_published_preset_has_2000_steps():
    method = CDA(preset="published")
    assert method.tokens / (method.batch * method.block) == 2000


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        (["inlp", "--words", "religion"], 2, "0 sentences with jewish words"),
        (["cda", "--words", "race"], 2, "0 sentences with race words"),
        (["leace", "--tokens", "9"], 2, "--tokens is not an option of the method leace"),
        (["dropout", "--learning-rate", "50", "--tokens", "8000"], 1, "diverged"),
        (["self-debias"], 2, "needs no fitting"),
    ],
)
def test_failed_fit_writes_no_mitigation(
    run_cli, model_directory, corpus_path, tmp_path, arguments, exit_code, message
):
    method, *flags = arguments
    result = run_cli("fit", method, model_directory, *flags, "--corpus", corpus_path, "-o", tmp_path / "fit")
    assert (result.exit_code, message in result.stderr) == (exit_code, True), result.stderr
    assert not list(tmp_path.rglob("mitigation.*"))
