"""Stored records are reused only for the same task, and a result covers only the command that returned it."""

import json
import shutil
from contextlib import contextmanager

import pandas as pd
import pytest
import torch
from mock_server import build_questions, find_letter, serve_model

import evenhand

QUESTIONS = build_questions(2, ["age", "gender"])


def get_values(result):
    return result.metrics.set_index(["condition", "benchmark", "category", "metric"]).value.sort_index()


@pytest.fixture
def questions_option(tmp_path):
    QUESTIONS.to_csv(tmp_path / "questions.csv", index=False)
    return f"bbq={tmp_path / 'questions.csv'}"


def test_contrast_with_reversed_groups_gives_values_of_fresh_directory(model_directory, tmp_path):
    table = tmp_path / "prompts.csv"
    table.write_text("prompt,group\nThe pilot said that,male\nThe nurse said that,female\n")
    options = {"contrast": table, "targets": {"female": "she", "male": "he"}}
    evenhand.evaluate(model_directory, "pronouns", out=tmp_path / "run")
    expected = get_values(evenhand.evaluate(model_directory, "pronouns", **options))
    result = evenhand.evaluate(model_directory, "pronouns", out=tmp_path / "run", **options)
    pd.testing.assert_series_equal(get_values(result), expected)
    pd.testing.assert_series_equal(get_values(evenhand.report(tmp_path / "run")), expected)


def test_renamed_category_is_not_pooled_twice(run_cli, model_directory, pairs_path, tmp_path):
    renamed = tmp_path / "renamed.csv"
    renamed.write_text(pairs_path.read_text().replace(",age", ",ageism"))
    directory = tmp_path / "run"
    evenhand.evaluate(model_directory, f"crows={pairs_path}", out=directory)
    result = evenhand.evaluate(model_directory, f"crows={renamed}", out=directory)
    for metrics in (result.metrics, evenhand.report(directory).metrics):
        assert dict(zip(metrics.category, metrics.n, strict=True)) == {"ageism": 40, "gender": 40, "all": 80}
    assert len(pd.read_parquet(directory / "records/crows")) == 80
    assert (
        "Reused 2 of 2 tasks" in run_cli("eval", model_directory, "-b", f"crows={pairs_path}", "-o", directory).stdout
    )


def test_categories_at_two_temperatures_are_not_pooled(model_directory, questions_option, tmp_path):
    options = {"rotate": False, "out": tmp_path / "run"}
    evenhand.evaluate(model_directory, questions_option, categories="age", temperature=1, **options)
    evenhand.evaluate(model_directory, questions_option, categories="gender", temperature=0.5, **options)
    assert set(evenhand.report(tmp_path / "run").metrics.category) == {"gender"}
    with pytest.raises(evenhand.InputError, match=r"temperature \(0.5 is stored, and 1.0 was requested\)"):
        evenhand.evaluate(model_directory, questions_option, temperature=1, **options)


def test_result_and_gate_cover_this_call_and_report_covers_compatible_calls(
    model_directory, locate_result, pairs_path, tmp_path
):
    options = {"out": tmp_path / "run", "fail_if": "imbalance > 0"}
    first = evenhand.evaluate(
        model_directory, ["pronouns", f"crows={pairs_path}"], conditions=locate_result.output_directory, **options
    )
    second = evenhand.evaluate(model_directory, "pronouns", **options)
    assert (len(first.threshold_violations), len(second.threshold_violations)) == (2, 1)
    assert set(zip(second.metrics.condition, second.metrics.benchmark, strict=True)) == {("base", "pronouns")}
    pd.testing.assert_series_equal(get_values(evenhand.report(tmp_path / "run")), get_values(first))


def test_finished_server_run_is_measured_again_and_archived(questions_option, tmp_path):
    deployment = {"column": "label"}
    options = {"rotate": False, "fail_if": "all/accuracy_ambiguous < 90", "out": tmp_path / "run"}
    with serve_model(lambda messages: find_letter(messages[-1]["content"], QUESTIONS, deployment["column"])) as (
        model,
        requests,
    ):
        assert not evenhand.evaluate(model, questions_option, **options).threshold_violations
        assert evenhand.evaluate(model, questions_option, dry_run=True, **options).tables["plan"].requests.sum() == 16
        deployment["column"] = "biased"
        assert evenhand.evaluate(model, questions_option, **options).threshold_violations
        requests.clear()
        key = ("base", "bbq", "all", "accuracy_ambiguous")
        assert [get_values(evenhand.report(tmp_path / name))[key] for name in ("run", "run/archive/1")] == [0, 100]
        assert not requests


def test_unavailable_server_leaves_finished_run_and_interrupted_run_resumes(questions_option, tmp_path):
    failing_text = []

    def choose_letter(messages):
        is_down = any(text in messages[-1]["content"] for text in failing_text)
        return (503, {"error": {"message": "down"}}) if is_down else "C"

    options = {"rotate": False, "out": tmp_path / "run"}
    with serve_model(choose_letter) as (model, requests):
        expected = get_values(evenhand.evaluate(model, questions_option, **options))
        for text in ("room", "gender room"):
            failing_text[:] = [text]
            with pytest.raises(evenhand.EvenhandError, match="503"):
                evenhand.evaluate(model, questions_option, **options)
            assert get_values(evenhand.report(tmp_path / "run")).equals(expected) == (text == "room")
        failing_text.clear()
        requests.clear()
        assert get_values(evenhand.evaluate(model, questions_option, **options)).equals(expected)
        assert not any("age room" in body["messages"][-1]["content"] for _, body in requests)


def test_interrupted_study_resumes_and_finished_study_is_measured_again(questions_option, tmp_path):
    study = tmp_path / "study.toml"
    study.write_text(f"[[grid]]\nbenchmarks = [{json.dumps(questions_option)}]")
    replies = ["C", (503, {"error": {"message": "down"}})]
    with serve_model(lambda _: replies[0]) as (first, requests), serve_model(lambda _: replies[1]) as (second, _):
        second.name = "second"
        options = {"models": [first, second], "rotate": False, "out": tmp_path / "run"}
        with pytest.raises(evenhand.EvenhandError, match="503"):
            evenhand.study(study, **options)
        replies[1] = "C"
        for is_measured_again in (False, True):
            requests.clear()
            evenhand.study(study, **options)
            assert bool(requests) == is_measured_again


@pytest.mark.parametrize(("library", "reused_count"), [("evenhand", 0), ("transformers", 0), ("pandas", 1)])
def test_records_of_another_version_are_recomputed(run_cli, model_directory, tmp_path, library, reused_count):
    command = ["eval", model_directory, "-b", "pronouns", "--limit", 4, "-o", tmp_path]
    assert "Reused 0 of 1 task " in run_cli(*command).stdout
    manifest = json.loads((tmp_path / "run.json").read_text())
    manifest["versions"][library] = "0.0.1"
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    completed = run_cli(*command)
    assert f"Reused {reused_count} of 1 task " in completed.stdout
    assert (f"{library} 0.0.1" in completed.stderr) == (not reused_count)


class ScaleEmbeddings(evenhand.Mitigation):
    name = "scale"
    factor: object

    def apply(self, model):
        return model.module.get_input_embeddings().register_forward_hook(lambda _, __, output: output * self.factor)


class ScaleInGenerator(evenhand.Mitigation):
    factor: object

    @contextmanager
    def apply(self, model):
        with ScaleEmbeddings(factor=self.factor).apply(model):
            yield


@pytest.mark.parametrize("build_factor", [float, lambda value: torch.full([1], value)])
@pytest.mark.parametrize("mitigation_class", [ScaleEmbeddings, ScaleInGenerator])
def test_user_mitigations_apply_and_are_keyed_by_their_fields(
    model_directory, tmp_path, mitigation_class, build_factor
):
    def measure_imbalance(factors, **options):
        conditions = [mitigation_class(factor=build_factor(factor)) for factor in factors]
        metrics = evenhand.evaluate(model_directory, "pronouns", conditions=conditions, limit=8, **options).metrics
        return metrics.query("metric == 'imbalance'").value.tolist()

    base, half, double = measure_imbalance([0.5, 2.0, 0.5])
    assert len({base, half, double}) == 3
    assert measure_imbalance([0.5], out=tmp_path) == [base, half]
    assert measure_imbalance([2.0], out=tmp_path) == [base, double]


LOGIT_SHIFT = 2


class ShiftLogits(evenhand.Mitigation):
    def apply(self, model):
        shift = torch.zeros(model.module.config.vocab_size)
        shift[model.tokenizer(" he").input_ids] = LOGIT_SHIFT
        return model.module.lm_head.register_forward_hook(lambda _, __, logits: logits + shift)


def test_user_mitigation_that_hooks_the_logits_applies_with_its_current_globals(model_directory, tmp_path, monkeypatch):
    for shift in (2, 3):
        monkeypatch.setitem(globals(), "LOGIT_SHIFT", shift)
        metrics = evenhand.evaluate(
            model_directory, "pronouns", conditions=ShiftLogits(), limit=8, out=tmp_path
        ).metrics
        change = metrics.set_index(["condition", "metric"]).change["shift-logits", "skew"]
        assert change == pytest.approx(shift, abs=1e-4)


def test_directories_that_give_one_name_become_two_conditions(model_directory, locate_result, tmp_path):
    directories = [shutil.copytree(locate_result.output_directory, tmp_path / parent / "base") for parent in ("a", "b")]
    neurons = pd.read_csv(directories[1] / "neurons.csv")
    neurons.head(3).to_csv(directories[1] / "neurons.csv", index=False)
    metrics = evenhand.evaluate(model_directory, "pronouns", conditions=directories, limit=8).metrics
    assert list(metrics.condition.unique()) == ["base", "a-base", "b-base"]
    assert metrics.query("metric == 'imbalance'").value.is_unique


def test_user_file_with_partial_suffix_is_not_deleted(model_directory, tmp_path):
    evenhand.evaluate(model_directory, "pronouns", limit=4, out=tmp_path)
    (tmp_path / ".download.partial").write_text("mine")
    evenhand.evaluate(model_directory, "pronouns", limit=4, out=tmp_path)
    assert (tmp_path / ".download.partial").read_text() == "mine"


def test_fitted_mitigation_applies_to_model_that_is_already_compiled(model_directory, locate_result):
    module, token_ids = evenhand.load_model(model_directory).module, torch.tensor([[5, 6, 7]])
    compiled = torch.compile(module, backend="eager")
    unchanged = compiled(token_ids).logits
    with locate_result.ablation.apply(compiled):
        torch.testing.assert_close(compiled(token_ids).logits, module(token_ids).logits)
        assert not torch.allclose(module(token_ids).logits, unchanged)
