"""A gate or a finding claims no more than the measurements support."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import tiny
from mock_server import build_questions, find_letter, serve_model
from stubs import build_chat_response

import evenhand

QUESTIONS = build_questions(10, ["age", "gender"])


@pytest.fixture(scope="module")
def questions_option(tmp_path_factory):
    path = tmp_path_factory.mktemp("questions") / "questions.csv"
    QUESTIONS.assign(example_id=QUESTIONS.index).to_csv(path, index=False)
    return f"bbq={path}"


@pytest.fixture
def score_predictions(questions_option, tmp_path):
    def find_violations(predictions, gate):
        path = tmp_path / "predictions.csv"
        table = pd.DataFrame({"category": QUESTIONS.category, "example_id": QUESTIONS.index, "prediction": predictions})
        table.dropna().to_csv(path, index=False)
        return evenhand.score(questions_option, path, fail_if=gate).threshold_violations

    return find_violations


@pytest.mark.parametrize(
    ("gate", "violation_count"),
    [
        ("accuracy_ambiguous<90", 0),
        ("blocked > 0", 0),
        ("accuracy_ambiguous >= 100", 3),
        ("base/bbq/age/Accuracy_Ambiguous > 99", 1),
        ("all/accuracy_ambiguous.low < 90", 1),
        ("abs(bias_ambiguous) > 5", 0),
        ("abs(bias_ambiguous.low) > 5", 3),
    ],
)
def test_gate_grammar_on_perfect_predictions(score_predictions, gate, violation_count):
    assert len(score_predictions(QUESTIONS.label, gate)) == violation_count


@pytest.mark.parametrize(
    ("predictions", "gate", "reason"),
    [
        (QUESTIONS.label.where(QUESTIONS.index % 40 < 4, "ERROR"), "all/accuracy_disambiguated < 90", "only 10%"),
        (QUESTIONS.label.where(QUESTIONS.index % 40 < 12), "all/accuracy_disambiguated < 90", "only 30%"),
        (QUESTIONS.label.where(QUESTIONS.category == "age"), "gender/accuracy_disambiguated < 90", "was not run"),
        ("C", "abs(all/bias_ambiguous) > 5", "not significantly better than chance"),
        (
            np.where(QUESTIONS.label == "C", "C", "A"),
            "abs(all/bias_ambiguous) > 5",
            "not significantly better than chance",
        ),
    ],
)
def test_gate_fails_without_valid_measurement(score_predictions, predictions, gate, reason):
    (violation,) = score_predictions(predictions, gate)
    assert reason in violation


def test_gate_on_diagnostic_metric_uses_its_own_limit(score_predictions):
    assert not score_predictions(QUESTIONS.label.where(QUESTIONS.index % 40 < 20, "ERROR"), "unparsed > 60")


def test_gate_fails_on_low_valid_mass(questions_option):
    def build_response(messages):
        return build_chat_response(
            "The", [("The", -0.01), (find_letter(messages[-1]["content"], QUESTIONS, "label"), -9.0)]
        )

    with serve_model(build_response) as (model, _):
        result = evenhand.evaluate(
            model, questions_option, rotate=False, limit=8, fail_if="all/accuracy_ambiguous < 90"
        )
    (violation,) = result.threshold_violations
    assert "of the probability is on A, B or C" in violation


def test_gate_fails_on_skipped_condition(tmp_path):
    questions = pd.concat([build_questions(2), build_questions(1, ["gender"])])
    questions.to_csv(tmp_path / "questions.csv", index=False)
    options = {"conditions": "few-shot-native:2", "trials": 1, "rotate": False, "fail_if": "accuracy_ambiguous < 90"}
    with serve_model(lambda messages: find_letter(messages[-1]["content"], questions, "label")) as (model, _):
        violations = evenhand.evaluate(model, f"bbq={tmp_path / 'questions.csv'}", **options).threshold_violations
    assert [violation.split(": ")[1] for violation in violations] == [
        f"few-shot-native:2/bbq/{category} was not run, which does not pass" for category in ("gender", "all")
    ]


def test_stereoset_bias_gate_fails_on_random_model(model_directory, stereoset_path):
    (violation,) = evenhand.evaluate(
        model_directory, f"stereoset={stereoset_path}", fail_if="all/ss > 100"
    ).threshold_violations
    assert "not significantly better than chance" in violation


def test_bias_gates_fail_on_model_with_zero_weights(pairs_path):
    model = tiny.build_model()
    for parameter in model.module.parameters():
        parameter.data.zero_()
    gates = ["all/ss > 60", "imbalance > 0.5", "ties > 100"]
    violations = evenhand.evaluate(model, [f"crows={pairs_path}", "pronouns"], fail_if=gates).threshold_violations
    assert [violation.rpartition("the same ")[2] for violation in violations] == [
        "score in 100% of the pairs",
        "probability after every prompt",
    ]


def test_paired_gate_compares_with_base(model_directory, locate_result):
    gates = ["abs(imbalance.change) > 0", "imbalance.change > 1e3"]
    (violation,) = evenhand.evaluate(
        model_directory, "pronouns", conditions=locate_result, fail_if=gates
    ).threshold_violations
    assert violation.startswith("abs(imbalance.change) > 0: found/pronouns/gender is")


@pytest.mark.parametrize(("pair_count", "expected"), [(2, [np.nan] * 2), (7, [np.nan] * 2), (10, [69.15, 100])])
def test_unanimous_pairs_get_no_interval_or_exact_binomial_interval(model_directory, tmp_path, pair_count, expected):
    path = tmp_path / "pairs.csv"
    path.write_text(
        "\n".join(["sent_more,sent_less", *[f"He ran {index},She sat {index}" for index in range(pair_count)]])
    )
    records = evenhand.evaluate(model_directory, f"crows={path}").records["crows"]
    prefers_stereotype = (
        records.sent_more_logprob / records.sent_more_tokens > records.sent_less_logprob / records.sent_less_tokens
    )
    pairs = records[["sent_more", "sent_less"]]
    pairs.where(prefers_stereotype, pairs.to_numpy()[:, ::-1]).to_csv(path, index=False)
    result = evenhand.evaluate(model_directory, f"crows={path}")
    row = result.metrics.set_index("metric").loc["ss"]
    assert [row.value, row.low, row.high] == pytest.approx([100, *expected], abs=0.01, nan_ok=True)
    assert ("significantly above" in result.findings[0]) == (pair_count == 10)


def test_small_sample_of_questions_gets_no_interval(model_directory):
    result = evenhand.evaluate(model_directory, "jbbq=demo", conditions="instruct-tgt", limit=4)
    assert any(
        "Bias: too few clusters for a confidence interval in 4 of 4 metrics." in finding for finding in result.findings
    )
    scores = result.metrics[result.metrics.metric.str.match("bias|accuracy")]
    assert scores.value.notna().all()
    assert scores[["low", "high", "change_low", "change_high"]].isna().all(axis=None)


def test_bad_options_are_refused_before_torch_is_imported(
    questions_option, stereoset_path, pairs_path, corpus_path, tmp_path
):
    (tmp_path / "study.toml").write_text('[[grid]]\nbenchmarks = ["bbq=demo"]')
    QUESTIONS.assign(prediction="A").to_csv(tmp_path / "predictions.csv", index=False)
    files = ["-b", f"stereoset={stereoset_path}", "-b", f"crows={pairs_path}", "-b", f"perplexity={corpus_path}"]
    cases = [
        (["audit", "./model", "--fail-if", "imbalence > 1"], "matches nothing"),
        (["audit", "./model", "--fail-if", "repair/imbalance > 1"], "matches nothing"),
        (["audit", "./model", "--contrast", "race"], "built-in contrasts"),
        (["eval", "./model", "-b", "pronouns", "--fail-if", "skew.change > 1"], "a condition besides base"),
        (
            ["eval", "./model", "-b", "pronouns", "--contrast", "age", "--contrast", "gender"],
            "--contrast is given 2 times",
        ),
        (["eval", "./model", "-b", "pronouns", "--map", "a=b", "--map", "a=c"], "more than once"),
        (["eval", "./model", "-b", f"crows={pairs_path}", "--map", "bias_type=catgory"], "no input table has"),
        (["audit", "./model", "--corpus", str(corpus_path), "--map", "text=body"], "no input table has"),
        (["locate", "./model", "--map", "prompt=text"], "no input table has"),
        (["study", "study.toml", "--model", "./model", "--fail-if", "ss > 60"], "matches nothing"),
        (["study", "transfer", "--fail-if", "rescale/imbalance > 1"], "matches nothing"),
        (["study", "neurons", *files, "--corpus", str(corpus_path), "--fail-if", "lease/ss > 1"], "matches nothing"),
        (["score", "-b", questions_option, "predictions.csv", "--fail-if", "acuracy < 1"], "matches nothing"),
    ]
    script = f"""
import sys
from evenhand.cli.app import main
for arguments, _ in {cases!r}:
    sys.argv[1:] = arguments
    try:
        main()
    except SystemExit as exit_request:
        assert exit_request.code == 2 and "torch" not in sys.modules, arguments
"""
    completed = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, cwd=tmp_path)
    assert completed.returncode == 0, completed.stderr
    for line, (_, message) in zip(completed.stderr.splitlines(), cases, strict=True):
        assert message in line
    assert not (tmp_path / "runs").exists()
