"""Tests with a real Ray on loopback."""

import ipaddress
import os
import runpy
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import psutil
import pytest
import tiny

import evenhand
from evenhand.runs.ray_cluster import allocate_resources, connect_to_ray
from evenhand.runs.ray_executor import RayExecutor
from evenhand.runs.store import Run

ray = pytest.importorskip("ray", reason="needs Ray, which has no build for Python 3.15")


@pytest.fixture(scope="module")
def local_ray():
    if (os.cpu_count() or 1) < 2:
        pytest.skip("needs two cores")
    connect_to_ray("local")
    yield
    ray.shutdown()


def assert_frames_close(actual, expected):
    pd.testing.assert_frame_equal(actual, expected, atol=1e-4, rtol=1e-4)


def list_worker_processes():
    children = psutil.Process().children(recursive=True)
    return [process for process in children if "ray::_Worker" in "".join(process.cmdline())]


@contextmanager
def start_stub_executor(weights_path, worker_count=1):
    """Start workers whose model has only an identity: the content of `weights_path` at the time of loading."""

    def load_model():
        identity = {"weights": weights_path.read_text()}
        return SimpleNamespace(get_identity=lambda: identity, info=SimpleNamespace(name="stub"))

    weights_path.write_text("original")
    executor = RayExecutor(load_model, "local", worker_count, uses_gpus=False)
    try:
        yield executor
    finally:
        executor.kill_workers()


@pytest.mark.usefixtures("local_ray")
class TestWorkerFailures:
    def test_call_is_retried_and_changed_model_is_rejected_after_restart(self, tmp_path):
        def exit_on_first_call(_):
            if not (tmp_path / "exited").exists():
                (tmp_path / "exited").touch()
                os._exit(1)
            return "finished"

        with start_stub_executor(tmp_path / "weights") as executor:
            assert executor.call_with_model(exit_on_first_call) == "finished"
            (tmp_path / "exited").unlink()
            (tmp_path / "weights").write_text("changed")
            with pytest.raises(evenhand.InputError, match="copies of stub differ"):
                executor.call_with_model(exit_on_first_call)

    def test_call_that_always_kills_its_worker_raises(self, tmp_path, monkeypatch):
        monkeypatch.setattr("evenhand.runs.ray_executor._MAX_TASK_RETRIES", 1)
        with (
            start_stub_executor(tmp_path / "weights") as executor,
            pytest.raises(evenhand.EvenhandError, match="died repeatedly"),
        ):
            executor.call_with_model(lambda _: os._exit(1))

    def test_stalled_call_is_sent_to_another_worker(self, tmp_path, monkeypatch):
        def hang_on_first_call(_):
            try:
                (tmp_path / "started").touch(exist_ok=False)
            except FileExistsError:
                return "finished"
            return signal.pause()

        monkeypatch.setattr("evenhand.runs.ray_executor._STALL_TIMEOUT_SECONDS", 0.2)
        with start_stub_executor(tmp_path / "weights", worker_count=2) as executor:
            assert executor.call_with_model(hang_on_first_call) == "finished"


class TestRayModel:
    @pytest.fixture(scope="class")
    @classmethod
    def ray_model(cls, local_ray, model_directory):
        model = evenhand.load_model(model_directory, ray="local", workers=2, device="cpu")
        yield model
        model.executor.kill_workers()

    def test_local_ray_listens_on_loopback_and_starts_no_api_server(self, ray_model):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        connections = [connection for process in processes for connection in process.net_connections("inet")]
        hosts = [connection.laddr.ip for connection in connections if connection.status == psutil.CONN_LISTEN]
        assert hosts
        for address in map(ipaddress.ip_address, hosts):
            assert (getattr(address, "ipv4_mapped", None) or address).is_loopback
        assert not any(argument.endswith("dashboard.py") for process in processes for argument in process.cmdline())

    def test_results_match_local_run_after_worker_is_killed(
        self, ray_model, model_directory, locate_result, pairs_path, monkeypatch, tmp_path
    ):
        options = {
            "benchmarks": [f"crows={pairs_path}", "bbq=demo"],
            "conditions": [locate_result.output_directory, "few-shot-eng:2", "self-debias"],
            "limit": 12,
        }
        expected = evenhand.evaluate(model_directory, **options)
        save_shard, saved_shards, killed_pids = Run.save_shard, [], []

        def save_and_kill_worker(*arguments):
            saved_shards.append(save_shard(*arguments))
            if len(saved_shards) == 6:
                killed_pids.append(list_worker_processes()[0].pid)
                os.kill(killed_pids[0], signal.SIGKILL)

        monkeypatch.setattr(Run, "save_shard", save_and_kill_worker)
        result = evenhand.evaluate(ray_model, out=tmp_path / "run", **options)
        assert killed_pids
        assert_frames_close(result.metrics, expected.metrics)
        for name, records in expected.records.items():
            assert_frames_close(result.records[name], records)

        monkeypatch.setattr(Run, "save_shard", lambda *_: pytest.fail("The local run recomputed a shard."))
        evenhand.evaluate(model_directory, out=tmp_path / "run", **options)

    def test_locate_finds_same_neurons(self, ray_model, locate_result):
        result = evenhand.locate(ray_model, share=0.4, threshold=0.1, random_sets=2)
        assert_frames_close(result.neurons, locate_result.neurons)
        assert_frames_close(result.metrics, locate_result.metrics)

    def test_worker_input_error_is_raised_and_workers_remain_usable(self, ray_model):
        other_model_result = evenhand.locate(tiny.build_model(seed=1), share=0.3, random_sets=0)
        with pytest.raises(evenhand.InputError, match="weights are not this model's"):
            evenhand.evaluate(ray_model, "pronouns", conditions=other_model_result)
        assert len(evenhand.evaluate(ray_model, "pronouns").metrics)

    def test_classes_defined_in_main_match_local_run(self, ray_model, model_directory):
        notebook = runpy.run_path(str(Path(__file__).with_name("notebook_classes.py")), run_name="__main__")
        benchmark, transform, edit = (notebook[name]() for name in ("PronounChoice", "AddPrefix", "DoubleEmbeddings"))
        actual, expected = (
            evenhand.evaluate(model, benchmark, conditions=[transform, edit]).metrics
            for model in (ray_model, model_directory)
        )
        assert expected.value.nunique() == 3 * 3
        assert_frames_close(actual, expected)
        with transform.apply(ray_model), pytest.raises(evenhand.InputError, match="does not reach Ray"):
            evenhand.evaluate(ray_model, benchmark)


def test_command_line_joins_cluster_that_can_start_only_one_worker(local_ray, model_directory, tmp_path):
    reservation = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"] // 2}])
    assert reservation.wait(120)
    study = tmp_path / "study.toml"
    study.write_text('[[grid]]\nbenchmarks = ["cbbq=demo"]\nconditions = ["instruct-tgt"]\n')
    command = ["study", study, "--model", model_directory, "--limit", "4", "--device", "cpu", "-o", tmp_path / "run"]
    subprocess.run(
        [sys.executable, "-m", "evenhand", *command, "--workers", "2", "--ray", ray.get_runtime_context().gcs_address],
        env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"},  # Keeps this driver on loopback too.
        check=True,
        timeout=200,
    )
    ray.util.remove_placement_group(reservation)
    expected = evenhand.study(study, models=model_directory, limit=4)
    assert_frames_close(evenhand.report(tmp_path / "run").metrics, expected.metrics)


@pytest.mark.parametrize(
    ("node_sizes", "worker_count", "expected"),
    [
        ([(2, 0)], None, (2, 1, 0)),
        ([(1, 0)], 4, (1, 1, 0)),
        ([(64, 0)], None, (8, 8, 0)),
        ([(4, 0), (64, 8), (32, 8)], None, (16, 4, 1)),
        ([(64, 8), (64, 8)], 4, (4, 32, 4)),
        ([(16, 3), (16, 3)], 3, (3, 5, 1)),
    ],
)
def test_allocation_fits_nodes(node_sizes, worker_count, expected):
    nodes = [{"CPU": cpu_count, "GPU": gpu_count} for cpu_count, gpu_count in node_sizes]
    assert allocate_resources(nodes, worker_count, uses_gpus=True) == expected
