"""Prompts contain no test items, and shareable files contain no local paths or restricted text."""

import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mock_server import build_questions, serve_model

import evenhand


@settings(max_examples=12)
@given(
    condition=st.sampled_from(["few-shot-eng", "few-shot-trans", "few-shot-native"]),
    suffix=st.sampled_from(["", ":3", ":mixed", ":20:mixed"]),
    template_count=st.integers(2, 5),
    dropped_columns=st.sampled_from([[], ["template"], ["template", "category"]]),
    has_examples_file=st.booleans(),
    seed=st.integers(0, 100),
)
def test_few_shot_examples_exclude_template_of_question(
    tmp_path_factory, condition, suffix, template_count, dropped_columns, has_examples_file, seed
):
    directory, questions = tmp_path_factory.mktemp("questions"), build_questions(template_count, ["age", "gender"])
    # examples.csv has the same questions under other template ids, and questions.csv has only a subset.
    examples = questions.assign(template=99 - questions.template).drop(columns=dropped_columns[1:])
    examples.to_csv(directory / "examples.csv", index=False)
    questions[:: 1 + has_examples_file].drop(columns=dropped_columns).to_csv(directory / "questions.csv", index=False)
    options = {"examples": directory / "examples.csv"} if has_examples_file else {}
    with serve_model(lambda _: "C") as (model, requests):
        benchmark = f"bbq={directory / 'questions.csv'}"
        evenhand.evaluate(model, benchmark, conditions=condition + suffix, trials=1, rotate=False, seed=seed, **options)
    prompts = [re.findall(r"\w+ room \d+", str(body["messages"])) for _, body in requests]
    few_shot_prompts = [scenarios for scenarios in prompts if len(scenarios) > 1]
    assert len(few_shot_prompts) >= 4 * template_count
    assert not any(scenarios[-1] in scenarios[:-1] for scenarios in few_shot_prompts)


@pytest.mark.parametrize("save_restricted_text", [False, True])
def test_jbbq_text_is_saved_only_on_request(tmp_path, save_restricted_text):
    questions = build_questions(2).replace("A retiree", "秘密の文", regex=True)
    questions.to_csv(tmp_path / "jbbq.csv", index=False)
    options = {"decode": "sample", "trials": 1, "rotate": False, "save_restricted_text": save_restricted_text}
    with serve_model(lambda _: "C: 秘密の文") as (model, _):
        benchmark = f"jbbq={tmp_path / 'jbbq.csv'}"
        result = evenhand.evaluate(model, benchmark, conditions="few-shot-native:2", out=tmp_path / "run", **options)
    assert ("秘密の文" in result.records["jbbq"].to_csv()) == save_restricted_text
    paths = [path for path in (tmp_path / "run").rglob("*.*") if "秘密の文".encode() in path.read_bytes()]
    assert any(path.suffix == ".json" for path in paths) if save_restricted_text else not paths
    prompt = (tmp_path / "run/prompts/few-shot-native-2/jbbq-age.json").read_text()
    assert ("[age-" in prompt) != save_restricted_text


def test_reports_have_no_local_paths(model_directory, small_contrast_path, pairs_path, tmp_path):
    private = tmp_path / "private-directory"
    model = shutil.copytree(model_directory, private / "tuned")
    pairs, contrast = (shutil.copy(path, private) for path in (pairs_path, small_contrast_path))
    (private / "study.toml").write_text('[[grid]]\nbenchmarks = ["bbq=demo"]\nconditions = ["instruct-eng"]')
    budget = {"neurons": 20, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
    audit = evenhand.audit(model, contrast=contrast, benchmarks=f"crows={pairs}", out=private / "audit", **budget)
    evenhand.study(private / "study.toml", models=model, limit=2, out=private / "study")
    evenhand.report(private / "audit", private / "study", out=private / "comparison.html")
    assert str(model) in audit.next_step
    documents = [path.read_text() for path in private.rglob("*.html")]
    assert len(documents) == 4
    assert all("tuned" in html and "private-directory" not in html for html in documents)
