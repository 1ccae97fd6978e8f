"""Directories that earlier releases wrote still load, and new ones keep their stored names."""

import json
import pickle
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet
import pytest
from safetensors.numpy import load_file
from stored_runs import COMMANDS

import evenhand

_EARLY_ARCHIVES = ["format-1.zip", "format-2.zip"]
_ARCHIVE = "version-0.4.0.tar.xz"
_SCHEMA_PAGE = Path(__file__).parent.parent / "docs/records.md"
_ROW_KEYS = ["model", "condition", "benchmark", "category", "metric"]


@pytest.fixture
def unpack_archives(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *names: [shutil.unpack_archive(Path(__file__).with_name("stored") / name) for name in names]


def read_metrics(directory):
    return pd.read_csv(Path(directory) / "metrics.csv", index_col=_ROW_KEYS)


@pytest.mark.parametrize(
    ("archive", "directory"),
    [(_ARCHIVE, name) for name in COMMANDS] + [("format-1.zip", name) for name in ("audit", "audit/ablation", "eval")],
)
def test_report_rebuilds_stored_run(unpack_archives, archive, directory):
    unpack_archives(archive)
    stored = read_metrics(directory)
    evenhand.report(directory)
    rebuilt = read_metrics(directory).loc[stored.index]
    pd.testing.assert_frame_equal(rebuilt[["value", "n", "change"]], stored[["value", "n", "change"]], atol=1e-6)
    # The names of the cluster columns seed the bootstrap. Only intervals from too few or unanimous clusters differ.
    for bounds in (["low", "high"], ["change_low", "change_high"]):
        is_comparable = rebuilt[bounds[0]].notna() & (stored[bounds[1]] - stored[bounds[0]] > 1e-6)
        np.testing.assert_allclose(rebuilt[bounds][is_comparable], stored[bounds][is_comparable], atol=1e-5)


def list_json_paths(value, prefix=""):
    """Return every key of nested JSON, as a path in which the items of a list share one name."""
    children = (
        value.items() if isinstance(value, dict) else [("*", item) for item in value] if isinstance(value, list) else []
    )
    return {prefix}.union(*(list_json_paths(child, f"{prefix}/{key}") for key, child in children))


def list_stored_names(directory):
    """Return the Parquet columns, tensor names, mitigation kinds and JSON keys under `directory`, with locations."""
    names = set()
    for path in Path(directory).rglob("*.*"):
        location = path.relative_to(directory).as_posix()
        if path.suffix == ".parquet":
            names |= {(location.rpartition("/")[0], name) for name in pyarrow.parquet.read_schema(path).names}
        elif path.suffix == ".safetensors":
            names |= {(location, name) for name in load_file(path)}
        elif path.name in ("run.json", "mitigation.json", "outcome.json"):
            content = json.loads(path.read_bytes())
            names |= {(location, name) for name in list_json_paths(content) if "/provenance/" not in name}
            names |= {(location, f"{key}={content[key]}") for key in ("kind", "format") if key in content}
    return names


def find_undocumented_names(directory):
    """Return the columns and JSON keys under `directory` that their section of docs/records.md does not list."""
    patterns = {}
    for heading, body in re.findall(r"(?ms)^#+ (.*?)\n(.*?)(?=^#|\Z)", _SCHEMA_PAGE.read_text("utf-8")):
        names = re.findall(r"`(.+?)`", " ".join(re.findall(r"(?m)^\|(.*?)\|", body)))
        patterns |= dict.fromkeys(heading.split(", "), re.sub("[A-Z]{3,}", ".+", "|".join(names)))
    names_and_patterns = []
    for path in Path(directory).rglob("*.*"):
        if path.suffix == ".parquet":
            pattern = f"{patterns['Records']}|{patterns[path.parent.name]}"
            names_and_patterns.append((pyarrow.parquet.read_schema(path).names, pattern))
        elif path.name in ("metrics.csv", "neurons.csv"):
            names_and_patterns.append((pd.read_csv(path).columns, patterns[path.name]))
        elif path.name in ("run.json", "mitigation.json"):
            content = json.loads(path.read_bytes())
            names_and_patterns.append((content, patterns[path.name]))
            names_and_patterns += [(task, patterns["Tasks"]) for task in content.get("parts", [])]
    return {name for names, pattern in names_and_patterns for name in names if not re.fullmatch(pattern, name)}


def test_undocumented_column_is_detected(tmp_path):
    (tmp_path / "pronouns").mkdir()
    pd.DataFrame(columns=["condition", "own", "logprob_he", "sent_more"]).to_parquet(tmp_path / "pronouns/0.parquet")
    assert find_undocumented_names(tmp_path) == {"sent_more"}


@pytest.mark.parametrize("name", COMMANDS)
def test_command_writes_documented_names_and_matches_last_release(unpack_archives, name):
    unpack_archives(_ARCHIVE)
    result = COMMANDS[name](out=f"new/{name}")
    assert pickle.loads(pickle.dumps(result)).findings == result.findings
    assert find_undocumented_names(f"new/{name}") == set()
    stored_names = list_stored_names(name)
    assert len(stored_names) > 30
    # Format 2 of run.json stores a study's title in `study`, and no longer as a model.
    migrated_names = {
        (location, key) for location, key in stored_names if location.endswith("run.json") and key == "format=1"
    }
    if name == "study":
        migrated_names |= {
            (location, key) for location, key in stored_names if location == "run.json" and key.startswith("/model/")
        }
    assert stored_names - list_stored_names(f"new/{name}") == migrated_names
    stored, current = (
        read_metrics(directory).value.xs("base", level="condition") for directory in (name, f"new/{name}")
    )
    pd.testing.assert_series_equal(current.loc[stored.index], stored, atol=1e-3)


def test_every_stored_mitigation_kind_loads_with_its_key(unpack_archives):
    unpack_archives(_ARCHIVE)
    records = {path.parent: json.loads(path.read_bytes()) for path in Path().rglob("mitigation.json")}
    assert {record["kind"] for record in records.values()} == {"part scaling", "projection", "weights"}
    assert all(evenhand.load_mitigation(directory).key == record["key"] for directory, record in records.items())


def test_format_1_mitigations_reproduce_stored_scores(unpack_archives):
    unpack_archives(*_EARLY_ARCHIVES)
    stored = pd.read_parquet("eval/records/crows").set_index(["condition", "item"]).sent_more_logprob
    records = evenhand.evaluate("model", "crows=pairs.csv", conditions=["audit", "leace"]).records["crows"]
    current = records.set_index(["condition", "item"]).sent_more_logprob
    assert current.to_dict() == pytest.approx(stored.to_dict(), abs=1e-4)


def test_format_2_repair_reproduces_stored_scores(unpack_archives):
    unpack_archives(*_EARLY_ARCHIVES)
    stored = json.loads(Path("scores.json").read_bytes())
    with evenhand.load_mitigation("repair").apply(model := evenhand.load_model("model")):
        assert evenhand.logprobs(model, stored["pairs"]) == pytest.approx(stored["logprobs"], abs=1e-4)


def test_repeated_commands_reuse_fit_and_archive_old_records(unpack_archives):
    unpack_archives(*_EARLY_ARCHIVES)
    stored = read_metrics("eval")
    key = evenhand.load_mitigation("audit").key
    budget = {"neurons": 20, "max_perplexity_rise": 50, "max_mass_change": 50, "min_gap_kept": 0}
    assert evenhand.audit("model", contrast="small.toml", out="audit", **budget).repair.key == key
    options = {
        "conditions": ["audit", "leace", "few-shot-eng:2"],
        "categories": ["pairs", "age"],
        "limit": 4,
        "trials": 1,
    }
    evenhand.evaluate("model", ["crows=pairs.csv", "bbq=demo"], out="eval", **options)
    assert json.loads(Path("eval/run.json").read_bytes())["versions"]["evenhand"] == evenhand.__version__
    archived = evenhand.report("eval/archive/1").metrics.set_index(_ROW_KEYS).value
    pd.testing.assert_series_equal(archived.loc[stored.index], stored.value, atol=1e-6, check_index_type=False)
