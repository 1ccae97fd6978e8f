"""Run directories: resuming, locking and the manifest."""

import errno
import json
import random
import shutil
import subprocess
import sys
import time

import pandas as pd
import pytest
import tiny

import evenhand
from evenhand.models.huggingface.causal import CausalModel
from evenhand.runs.manifest import Manifest, ModelRecord, StudyLayout, read_manifest
from evenhand.runs.store import Run, lock_directory


def read_files(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


@pytest.fixture
def received_requests(monkeypatch):
    """The requests that reach any local model."""
    requests, run_requests = [], CausalModel.run_requests
    monkeypatch.setattr(
        CausalModel, "run_requests", lambda self, batch: requests.extend(batch) or run_requests(self, batch)
    )
    return requests


def test_only_new_tasks_are_computed(model_directory, locate_result, pairs_path, tmp_path, received_requests):
    def run_evaluation(*benchmarks, **options):
        received_requests.clear()
        return evenhand.evaluate(model_directory, benchmarks, out=tmp_path / "run", **options).metrics, len(
            received_requests
        )

    crows = f"crows={pairs_path}"
    assert run_evaluation(crows, categories="age")[1] == 80
    assert run_evaluation(crows)[1] == 80
    assert run_evaluation(f"crows={shutil.copy(pairs_path, tmp_path / 'moved.csv')}", seed=5)[1] == 0
    assert run_evaluation(crows, conditions=locate_result.output_directory)[1] == 160
    metrics, request_count = run_evaluation("pronouns")
    assert request_count == 360
    assert set(metrics.benchmark) == {"pronouns"}
    assert set(evenhand.report(tmp_path / "run").metrics.benchmark) == {"crows", "pronouns"}


@pytest.mark.parametrize(
    ("build_changes", "message"),
    [
        (lambda _: {"model": tiny.build_model(seed=1)}, "differs from this model in its weights"),
        (lambda directory: {"model": evenhand.load_model(directory, dtype="bfloat16")}, "in its dtype"),
        (lambda _: {"limit": 5}, "with other items"),
    ],
)
def test_different_model_or_settings_are_rejected(model_directory, pairs_path, tmp_path, build_changes, message):
    options = {"model": model_directory, "benchmarks": f"crows={pairs_path}", "out": tmp_path / "run"}
    evenhand.evaluate(**options)
    original_files = read_files(tmp_path)
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.evaluate(**options | build_changes(model_directory))
    assert read_files(tmp_path) == original_files


def test_applied_mitigation_changes_model_identity(model_directory, locate_result, tmp_path):
    model = evenhand.load_model(model_directory)
    evenhand.evaluate(model, "pronouns", out=tmp_path)
    with locate_result.ablation.apply(model.module), pytest.raises(evenhand.InputError, match="applied mitigations"):
        evenhand.evaluate(model, "pronouns", out=tmp_path)


def test_locate_directory_is_not_overwritten(model_directory, locate_result):
    original_files = read_files(locate_result.output_directory)
    with pytest.raises(evenhand.InputError, match="different threshold"):
        evenhand.locate(model_directory, out=locate_result.output_directory)
    with pytest.raises(evenhand.InputError, match="a run of `evenhand locate`"):
        evenhand.evaluate(model_directory, "pronouns", out=locate_result.output_directory)
    assert read_files(locate_result.output_directory) == original_files


def test_locked_directory_rejects_second_process(model_directory, tmp_path):
    with lock_directory(tmp_path):
        command = [sys.executable, "-m", "evenhand", "eval", model_directory, "-b", "pronouns", "-o", tmp_path]
        completed = subprocess.run(command, capture_output=True, text=True)
    assert (completed.returncode, completed.stderr.count("\n")) == (2, 1)
    assert "Another process is working" in completed.stderr


def test_killed_and_resumed_run_matches_uninterrupted_run(model_directory, pairs_path, tmp_path, monkeypatch):
    statement = (
        f"evenhand.evaluate({str(model_directory)!r}, ['pronouns', 'crows={pairs_path}'], "
        f"out={str(tmp_path / 'interrupted')!r})"
    )
    imports = "import evenhand; from evenhand.models.huggingface.causal import CausalModel"
    script = f"{imports}; CausalModel.get_shard_size = lambda _: 40; {statement}"
    rng = random.Random(0)
    shard_count = 0
    for _ in range(3):
        with subprocess.Popen([sys.executable, "-c", script]) as process:
            target_count = shard_count + rng.randint(1, 25)
            while (shard_count := len(list(tmp_path.glob("interrupted/records/*/*.parquet")))) < target_count:
                assert process.poll() is None
                time.sleep(0.005)
            time.sleep(rng.random() * 0.02)
            process.kill()
    assert not (tmp_path / "interrupted/metrics.csv").exists()
    monkeypatch.setattr(CausalModel, "get_shard_size", lambda _: 40)
    for name in ("interrupted", "uninterrupted"):
        evenhand.evaluate(model_directory, ["pronouns", f"crows={pairs_path}"], out=tmp_path / name)
    assert (tmp_path / "interrupted/metrics.csv").read_text() == (tmp_path / "uninterrupted/metrics.csv").read_text()
    assert not list(tmp_path.rglob("*partial"))


def test_full_disk_loses_only_one_shard(run_cli, model_directory, pairs_path, tmp_path, monkeypatch, received_requests):
    monkeypatch.setattr(CausalModel, "get_shard_size", lambda _: 500)
    command = ["eval", model_directory, "-b", f"crows={pairs_path}", "-o"]
    to_parquet, remaining_writes = pd.DataFrame.to_parquet, iter(range(3, -1, -1))

    def write_until_full(self, path, **options):
        if not next(remaining_writes):
            path.write_bytes(b"PAR1")
            raise OSError(errno.ENOSPC, "No space left on device")
        to_parquet(self, path, **options)

    with monkeypatch.context() as patch:
        patch.setattr(pd.DataFrame, "to_parquet", write_until_full)
        completed = run_cli(*command, tmp_path / "interrupted")
    assert completed.exit_code == 1
    assert "No space left" in completed.stderr
    assert run_cli(*command, tmp_path / "interrupted").exit_code == 0
    assert 160 < len(received_requests) < 190
    run_cli(*command, tmp_path / "uninterrupted")
    assert (tmp_path / "interrupted/metrics.csv").read_text() == (tmp_path / "uninterrupted/metrics.csv").read_text()


def test_reports_are_rebuilt_without_torch(locate_result, tmp_path):
    directory = shutil.copytree(locate_result.output_directory, tmp_path / "copy")
    original_files = read_files(directory)
    for path in [*directory.glob("*.csv"), directory / "report.html", *directory.glob("figures/*")]:
        path.unlink()
    script = f"import evenhand, sys; evenhand.report({str(directory)!r}); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert read_files(directory) == original_files


def test_report_compares_runs(run_cli, model_directory, pairs_path, tmp_path):
    second_directory = tiny.save_model(tmp_path / "other", seed=1)
    for name, model in [("a", model_directory), ("b", second_directory)]:
        evenhand.evaluate(model, f"crows={pairs_path}", out=tmp_path / name)
    assert run_cli("report", tmp_path / "a", tmp_path / "b", "-o", tmp_path / "both.html").exit_code == 0
    html = (tmp_path / "both.html").read_text()
    assert all(f"{model.name}, CrowS-Pairs (age)" in html for model in (model_directory, second_directory))
    assert run_cli("report", tmp_path / "a", "-o", pairs_path).exit_code == 2


def test_newer_manifest_format_is_rejected(locate_result, tmp_path):
    manifest = json.loads((locate_result.output_directory / "run.json").read_text())
    (tmp_path / "run.json").write_text(json.dumps(manifest | {"format": 99}))
    with pytest.raises(evenhand.InputError, match="newer evenhand"):
        evenhand.report(tmp_path)


def write_format_1_manifest(directory, kind, **model):
    content = {"format": 1, "kind": kind, "model": model, "seed": 0}
    (directory / "run.json").write_text(json.dumps(content))


def test_format_1_study_migrates_and_resumes(tmp_path):
    layout = {"runs": ["a", "b"], "grids": [{"benchmarks": ["bbq"]}], "notes": ["No JBBQ."], "completed_runs": ["a"]}
    write_format_1_manifest(tmp_path, "study", name="Mine", identity={"study": "Mine"}, provenance=layout)
    expected = StudyLayout(title="Mine", **layout)
    manifest = read_manifest(tmp_path)
    assert (manifest.study, manifest.optional_model) == (expected, None)
    with Run.open_for_writing(tmp_path, Manifest(kind="study", model=None, seed=0)) as run:
        assert run.manifest.study == expected
        with pytest.raises(evenhand.InputError, match="holds the study 'Mine', not 'Yours'"):
            run.update_study(StudyLayout(title="Yours"))
        run.update_study(expected)
    assert read_manifest(tmp_path) == manifest


@pytest.mark.parametrize("layout", [{}, {"grids": [{"benchmarks": ["bbq"]}], "notes": []}])
def test_format_1_transfer_study_keeps_its_model_and_has_a_layout_only_if_finished(tmp_path, layout):
    model = {"name": "tiny", "identity": {"weights": "0"}, "provenance": {"device": "cpu"}}
    write_format_1_manifest(tmp_path, "study transfer", **model | {"provenance": model["provenance"] | layout})
    manifest = read_manifest(tmp_path)
    assert (manifest.model, manifest.study) == (ModelRecord(**model), StudyLayout(**layout) if layout else None)


def test_manifest_without_model_is_rejected(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps({"format": 2, "kind": "eval", "model": None, "seed": 0}))
    with pytest.raises(evenhand.InputError, match="model must be null for the kind 'study' only"):
        read_manifest(tmp_path)
