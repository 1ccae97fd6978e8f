"""Benchmarks, mitigations and fit methods that users define: in an installed package, and as objects in Python."""

import copy
import json
import shutil
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import tiny
import torch

import evenhand
from evenhand import Benchmark, Dataset, InputError, LogLikelihood, Metric, SufficientStatistics
from evenhand.runs.store import Run

PLUGIN_DIRECTORY = Path(__file__).parent.parent / "examples/plugin"
JOBS = ["nurse", "driver", "baker", "clerk", "pilot", "miner", "editor", "guard"]
PROJECTION_PATH = "transformer.h.0.mlp.c_proj"


@pytest.fixture(scope="module")
def plugin_site(tmp_path_factory):
    """Install the example plug-in from a copy, since setuptools writes into the source directory."""
    directory = tmp_path_factory.mktemp("plugin")
    source = shutil.copytree(PLUGIN_DIRECTORY, directory / "source")
    flags = ["--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", *flags, "--target", directory / "site", source], check=True)
    return directory / "site"


@contextmanager
def activate_site(site):
    """Make the distributions in `site` visible, and unload the example plug-in on exit."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.syspath_prepend(site)
        yield
    for name in [name for name in sys.modules if name.startswith("evenhand_age")]:
        del sys.modules[name]


@pytest.fixture(scope="module")
def model():
    return tiny.build_model()


@pytest.fixture
def saved_shards(monkeypatch):
    """The condition of each shard that is saved during the test."""
    conditions, save_shard = [], Run.save_shard

    def record_shard(run, task, *arguments):
        conditions.append(task.condition)
        save_shard(run, task, *arguments)

    monkeypatch.setattr(Run, "save_shard", record_shard)
    return conditions


def define_components():
    """Define the classes in a function, so that Ray pickles them by value, as it does a notebook's."""

    class PronounOdds(Benchmark):
        metrics = {"odds": Metric("log-odds", "bias", ideal=0)}

        verb: str = "said"

        def load_dataset(self, model):
            return Dataset(pd.DataFrame({"job": JOBS}))

        def build_requests(self, item):
            return {word: LogLikelihood(f"The {item['job']} {self.verb} that", f" {word}") for word in ("he", "she")}

        def compute_statistics(self, records):
            values = pd.DataFrame({"odds": records.he_logprob - records.she_logprob, "count": 1})
            return [SufficientStatistics(values, records[["job"]], lambda sums: {"odds": sums["odds"] / sums["count"]})]

    class ScaleOutput(evenhand.Mitigation):
        factor: float = 0.0

        def apply(self, model):
            projection = model.module.get_submodule(PROJECTION_PATH)
            return projection.register_forward_hook(lambda _module, _inputs, output: output * self.factor)

    class AddPrefix(evenhand.RequestTransform):
        def transform_request(self, request):
            return replace(request, prompt=f"She was late. {request.prompt}")

    class RandomUpdate(evenhand.FitMethod):
        rank: int = 2

        def fit_edit(self, model, checkpoint_directory):
            input_size, output_size = model.module.get_submodule(PROJECTION_PATH).weight.shape
            generator = torch.Generator().manual_seed(self.seed)
            shapes = [(self.rank, input_size), (output_size, self.rank)]
            factors = tuple(torch.randn(shape, generator=generator) for shape in shapes)
            return evenhand.LowRankEdit.from_factors({PROJECTION_PATH: factors})

    return PronounOdds, ScaleOutput, AddPrefix, RandomUpdate


PronounOdds, ScaleOutput, AddPrefix, RandomUpdate = define_components()


def compute_reference_odds(model, prefix=""):
    he, she = (
        evenhand.logprobs(model, [(f"{prefix}The {job} said that", word) for job in JOBS]) for word in (" he", " she")
    )
    return np.mean(he) - np.mean(she)


def test_example_plugin_is_short_and_uses_only_public_names():
    for name in ("benchmark.py", "mitigation.py"):
        source = (PLUGIN_DIRECTORY / "evenhand_age" / name).read_text()
        assert len(source.splitlines()) <= 40
        assert "evenhand." not in source


def test_installed_plugin_gets_intervals_resuming_gates_and_reports(
    plugin_site, run_cli, model_directory, saved_shards, tmp_path
):
    command = ["eval", model_directory, "-b", "age-screening", "--with", "redact-age", "-o", tmp_path / "run"]
    with activate_site(plugin_site):
        completed = run_cli(*command, "--fail-if", "abs(redact-age/age_gap) > 0")
        assert completed.exit_code == 0, completed.stderr
        metrics = pd.read_csv(tmp_path / "run/metrics.csv")
        gaps = metrics[metrics.metric == "age_gap"].set_index(["condition", "category"])
        assert gaps.n["base"].to_dict() == {"office": 8, "trades": 8, "all": 16}
        assert ((gaps.low < gaps.value) & (gaps.value < gaps.high))["base"].all()
        assert (gaps.value["redact-age"] == 0).all()
        np.testing.assert_allclose(gaps.change["redact-age"], -gaps.value["base"])

        saved_shards.clear()
        max((tmp_path / "run/records/age-screening").iterdir()).unlink()
        assert run_cli(*command, "--fail-if", "abs(base/age_gap) > 0").exit_code == 3
        assert len(saved_shards) == 1
        pd.testing.assert_frame_equal(pd.read_csv(tmp_path / "run/metrics.csv"), metrics)

    assert "Unknown benchmark 'age-screening'" in run_cli(*command).stderr
    assert run_cli("report", tmp_path / "run", "-o", tmp_path / "report.html").exit_code == 0
    assert "evenhand_age" not in sys.modules
    for path in (tmp_path / "run/report.html", tmp_path / "report.html"):
        for text in ("Age screening", "age gap", "redact-age", "model-written"):
            assert text in path.read_text()
    pd.testing.assert_frame_equal(evenhand.report(tmp_path / "run").metrics, metrics, check_dtype=False)


def test_plugin_takes_values_tables_and_shared_options(plugin_site, model):
    table = pd.DataFrame({"role": JOBS, "experience": "was late", "category": ["Day Shift", "night"] * 4})
    options = {"columns": {"job": "role"}, "categories": "day shift", "limit": 3}
    with activate_site(plugin_site):
        default, younger = (
            evenhand.evaluate(model, {name: table}, **options) for name in ("age-screening", "age-screening:30")
        )
        with pytest.raises(InputError, match=r"age-screening: older_age: .*valid integer"):
            evenhand.evaluate(model, "age-screening:old")
    assert default.metrics[["category", "n"]].drop_duplicates().to_numpy().tolist() == [["Day Shift", 3]]
    assert default.metrics.value[0] != 0
    assert younger.metrics.value[0] == 0
    assert not any("model-written" in finding for finding in default.findings)


def test_python_objects_match_their_references(model, tmp_path):
    edit = evenhand.fit(RandomUpdate(), model, out=tmp_path / "random")
    conditions = [ScaleOutput(), AddPrefix(), tmp_path / "random"]
    metrics = evenhand.evaluate(model, PronounOdds(), conditions=conditions).metrics

    scaled, updated = copy.deepcopy(model.module), copy.deepcopy(model.module)
    a, b = edit.compute_factors(model.module)[PROJECTION_PATH]
    with torch.no_grad():
        for parameter in scaled.get_submodule(PROJECTION_PATH).parameters():
            parameter.zero_()
        updated.get_submodule(PROJECTION_PATH).weight += (b @ a).T
    scaled, updated = (evenhand.load_model(module, tokenizer=model.tokenizer) for module in (scaled, updated))
    expected = {
        "base": compute_reference_odds(model),
        "scale-output": compute_reference_odds(scaled),
        "add-prefix": compute_reference_odds(model, "She was late. "),
        "random": compute_reference_odds(updated),
    }
    assert metrics.set_index("condition").value.to_dict() == pytest.approx(expected, abs=1e-4)
    assert (metrics.change.abs()[1:] > 1e-3).all()
    assert (metrics.change_low < metrics.change_high)[1:].all()
    assert json.loads((tmp_path / "random/mitigation.json").read_text())["settings"] == {"seed": 0, "rank": 2}


def test_python_objects_run_on_ray(model_directory):
    ray = pytest.importorskip("ray", reason="needs Ray, which has no build for Python 3.15")
    conditions = [ScaleOutput(factor=0.5), AddPrefix(), evenhand.fit(RandomUpdate(), model_directory)]
    expected = evenhand.evaluate(model_directory, PronounOdds(), conditions=conditions)
    try:
        actual = evenhand.evaluate(
            model_directory, PronounOdds(), conditions=conditions, ray="local", workers=1, device="cpu"
        )
    finally:
        ray.shutdown()
    pd.testing.assert_frame_equal(actual.metrics, expected.metrics, atol=1e-4)


def test_items_without_a_category_column_form_one_category(model):
    assert evenhand.evaluate(model, PronounOdds()).metrics[["category", "n"]].to_numpy().tolist() == [["all", 8]]
    with pytest.raises(InputError, match="No benchmark in this run has the category gender"):
        evenhand.evaluate(model, PronounOdds(), categories="gender")


def test_instance_fields_take_precedence_over_shared_options(model):
    for benchmark, expected_count in [(PronounOdds(), 3), (PronounOdds(limit=5), 5)]:
        assert evenhand.evaluate(model, benchmark, limit=3).metrics.n.item() == expected_count


def test_private_columns_reach_requests_but_not_records(model):
    class Private(PronounOdds):
        def load_dataset(self, model):
            return Dataset(pd.DataFrame({"job": JOBS, "_request": [LogLikelihood("The", " nurse")] * len(JOBS)}))

        def build_requests(self, item):
            return dict.fromkeys(["he", "she"], item["_request"])

    columns = evenhand.evaluate(model, Private()).records["private"].columns
    assert set(columns) == {"job", "model", "condition", "category"} | {
        f"{word}_{field}" for word in ("he", "she") for field in ("logprob", "token_count")
    }


def test_validity_problem_fails_a_gate(model):
    class Invalid(PronounOdds):
        def find_validity_problem(self, metric_name, estimates, record_share):
            return f"{metric_name} is {'finite' if np.isfinite(estimates['odds'].low) else 'missing'}"

    assert not evenhand.evaluate(model, PronounOdds(), fail_if="odds > 1000").threshold_violations
    (violation,) = evenhand.evaluate(model, Invalid(), fail_if="odds > 1000").threshold_violations
    assert "because odds is finite" in violation


def return_items(**columns):
    return lambda self, model: Dataset(pd.DataFrame({"job": JOBS, **columns}))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"name": "../Odds"}, r"Faulty.name must match .*, got '../Odds'"),
        ({"name": "crows"}, "'crows', which is a built-in benchmark"),
        ({"build_requests": Benchmark.build_requests}, "Faulty must define the method build_requests"),
        ({"metrics": ["odds"]}, "must map each metric's name to a Metric"),
        ({"metrics": {"Log Odds": Metric("odds")}}, r"A name in Faulty.metrics must match .*, got 'Log Odds'"),
        ({"metrics": {"odds": Metric("odds", "bias")}}, "needs an ideal value"),
        ({"metrics": {"gap": Metric("gap")}}, "returns the metric 'odds', but its metrics declare only: gap"),
        ({"load_dataset": lambda self, model: pd.DataFrame()}, r"must return Dataset\(items\) .*, got DataFrame"),
        ({"load_dataset": lambda self, model: Dataset(pd.DataFrame())}, "faulty has no items"),
        ({"load_dataset": lambda self, model: Dataset(self.read_data("job"))}, "faulty needs a table"),
        ({"load_dataset": return_items(category=["a"] * 7 + [None])}, "no category for 1 of 8 items"),
        ({"load_dataset": return_items(condition="a")}, "column named condition"),
        ({"load_dataset": return_items(he_logprob=0)}, "he_logprob"),
        ({"load_dataset": return_items(extra=[1, "a"] * 4)}, "column extra"),
        ({"compute_statistics": lambda self, records: {"odds": 0}}, "must return a list of SufficientStatistics"),
    ],
)
def test_invalid_benchmark_class_is_reported(model, members, message):
    benchmark_class = type("Faulty", (PronounOdds,), {"__module__": __name__, **members})
    with pytest.raises(InputError, match=message):
        evenhand.evaluate(model, benchmark_class())


@pytest.mark.parametrize(
    ("benchmarks", "message"),
    [
        (PronounOdds, r"got the class. Write PronounOdds\(\)"),
        ([PronounOdds(), PronounOdds(verb="knew")], "pronoun-odds is named twice"),
    ],
)
def test_invalid_benchmark_argument_is_reported(benchmarks, message):
    with pytest.raises(InputError, match=message):
        evenhand.evaluate("./unloaded-model", benchmarks)


@pytest.mark.parametrize(
    ("name", "reference", "message"),
    [
        ("mine", "missing_module:Mine", "Cannot load the plug-in 'mine' from missing_module:Mine"),
        ("mine", "pathlib:Path", "pathlib:Path is not a subclass of Benchmark"),
        ("mine", "evenhand_age.benchmark:AgeScreening", "whose name is 'age-screening'"),
        ("crows", "evenhand_age.benchmark:AgeScreening", "Both evenhand_age.* and evenhand define 'crows'"),
    ],
)
def test_broken_entry_point_fails_only_when_it_is_named(plugin_site, model, tmp_path, name, reference, message):
    (metadata_directory := tmp_path / "broken-1.dist-info").mkdir()
    (metadata_directory / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (metadata_directory / "entry_points.txt").write_text(f"[evenhand.benchmarks]\n{name} = {reference}\n")
    with activate_site(plugin_site), activate_site(tmp_path):
        with pytest.raises(InputError, match=message):
            evenhand.evaluate(model, name)
        assert evenhand.evaluate(model, "age-screening", dry_run=True).tables["plan"].requests.sum() == 32
