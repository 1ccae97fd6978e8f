"""Task keys, skipped tasks and stored metrics for benchmarks and mitigations that are not built in."""

import notebook_classes
import pandas as pd
import pytest
from notebook_classes import AddPrefix, PronounChoice
from stubs import StubModel

import evenhand
from evenhand.runs.metrics import load_metrics
from evenhand.runs.store import Run


@pytest.fixture
def model():
    return StubModel(lambda prompt: [len(prompt), 20])


@pytest.fixture(autouse=True)
def _skip_report_files(monkeypatch):
    monkeypatch.setattr(evenhand.Result, "write_files", lambda *_: None)


def test_stored_metrics_cover_all_commands_and_result_covers_latest(model, tmp_path):
    first = evenhand.evaluate(model, PronounChoice(), conditions=AddPrefix(), out=tmp_path)
    model.received_requests.clear()
    second = evenhand.evaluate(model, PronounChoice(), out=tmp_path)
    assert not model.received_requests
    pd.testing.assert_frame_equal(second.metrics, first.metrics.query("condition == 'base'").reset_index(drop=True))
    stored = load_metrics(Run.load(tmp_path))
    assert len(stored.metrics) == 2 * 3
    pd.testing.assert_frame_equal(
        *(metrics.set_index(["condition", "category"]).sort_index() for metrics in (stored.metrics, first.metrics))
    )
    assert stored.benchmarks == {"pronoun-choice": PronounChoice().build_info()}


def test_interrupted_command_leaves_no_metrics_of_replaced_tasks(model, tmp_path):
    evenhand.evaluate(model, PronounChoice(), conditions=AddPrefix(), out=tmp_path)

    def fail_in_second_category(prompt):
        if "driver" in prompt:
            raise evenhand.EvenhandError("Interrupted.")
        return [1, 1]

    with pytest.raises(evenhand.EvenhandError, match="Interrupted"):
        evenhand.evaluate(
            StubModel(fail_in_second_category), PronounChoice(), conditions=AddPrefix(prefix="Today "), out=tmp_path
        )
    run = Run.load(tmp_path)
    assert ("add-prefix", "pronoun-choice", "first") in [task.task_id for task in run.list_finished_tasks()]
    assert list(load_metrics(run).metrics.condition) == ["base"] * 3


@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (notebook_classes, "TEMPLATE", "A {job} said that"),
        (PronounChoice, "version", 2),
        (PronounChoice, "build_records", lambda self, items, responses: items),
    ],
)
def test_edited_benchmark_does_not_reuse_records(model, tmp_path, monkeypatch, owner, name, value):
    evenhand.evaluate(model, PronounChoice(), out=tmp_path)
    monkeypatch.setattr(owner, name, value)
    with pytest.raises(evenhand.InputError, match="another version of the benchmark"):
        evenhand.evaluate(model, PronounChoice(), out=tmp_path)


def test_edited_metric_is_recomputed_from_stored_records(model, tmp_path, monkeypatch):
    evenhand.evaluate(model, PronounChoice(), out=tmp_path)
    model.received_requests.clear()
    monkeypatch.setattr(notebook_classes, "compute_metrics", lambda sums: {"he_share": sums["count"]})
    assert list(evenhand.evaluate(model, PronounChoice(), out=tmp_path).metrics.value) == [4, 4, 8]
    assert not model.received_requests


def test_transform_that_changes_no_request_is_skipped(model):
    class PrefixNurse(AddPrefix):
        def transform_request(self, request):
            return super().transform_request(request) if "nurse" in request.prompt else request

    result = evenhand.evaluate(model, PronounChoice(), conditions=PrefixNurse())
    assert list(result.metrics.query("condition != 'base'").category) == ["first"]
    assert any("(second), because it changes no request" in finding for finding in result.findings)
    with pytest.raises(evenhand.InputError, match="cannot be used on anything in this run: it changes no request"):
        evenhand.evaluate(model, PronounChoice(), conditions=AddPrefix(prefix=""))


@pytest.mark.parametrize(
    ("name", "method", "message"),
    [
        ("build_requests", lambda self, item: {"pronoun": item["job"]}, "must be a Request, got str"),
        ("build_records", lambda self, items, _: items.assign(value=[1, "a"] * 2), "cannot be saved as Parquet"),
    ],
)
def test_invalid_requests_and_records_raise_input_error(model, monkeypatch, name, method, message):
    monkeypatch.setattr(PronounChoice, name, method)
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.evaluate(model, PronounChoice())
