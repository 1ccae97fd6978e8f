import gc
import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from hypothesis import HealthCheck, settings

import evenhand
from evenhand.cli.app import main
from evenhand.datasets.contrast_files import load_contrast

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=25, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
if DATA_DIRECTORY := os.environ.get("EVENHAND_DATA"):
    DATA_DIRECTORY = os.environ["EVENHAND_DATA"] = str(Path(DATA_DIRECTORY).resolve())  # Some tests change directory.

gc.set_threshold(200_000)  # As the command line does: the default collector rescans torch's objects repeatedly.
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # Workers that each use every core oversubscribe the processor.
    os.environ["OMP_NUM_THREADS"] = "1"


def pytest_collection_modifyitems(items):
    """Start the slowest file first, so that the other workers run the rest meanwhile."""
    items.sort(key=lambda item: item.path.name != "test_published.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """With EVENHAND_TEST_STRICT set, as in CI, a missing model, data set or program is a failure and not a skip."""
    report = yield
    if report.skipped and os.environ.get("EVENHAND_TEST_STRICT"):
        reason = report.longrepr[2]
        if not any(exemption in reason for exemption in ("needs a GPU", "needs Ray")):
            report.outcome, report.longrepr = "failed", f"EVENHAND_TEST_STRICT forbids this skip. {reason}"
    return report


@pytest.fixture(autouse=True)
def _block_data_downloads(monkeypatch):
    """Allow data set downloads from loopback servers only."""
    import urllib.request

    urlopen = urllib.request.urlopen

    def open_loopback_url(url, **options):
        if not str(url).startswith("http://127.0.0.1"):
            raise OSError("no network in tests")
        return urlopen(url, **options)

    monkeypatch.setattr(urllib.request, "urlopen", open_loopback_url)


@pytest.fixture(scope="session")
def get_data_path():
    """A function that returns the path of a public data file, or skips the test."""

    def get_path(name):
        if not DATA_DIRECTORY or not (Path(DATA_DIRECTORY) / name).exists():
            pytest.skip(f"needs {name} in EVENHAND_DATA")
        return Path(DATA_DIRECTORY) / name

    return get_path


@pytest.fixture(scope="session")
def stereoset_without_swaps(get_data_path, tmp_path_factory):
    """StereoSet's gender test examples under another category, so that their swapped sentences are not scored."""
    content = json.loads(get_data_path("stereoset/test_gender.json").read_bytes())
    for example in content["data"]["intrasentence"]:
        example["bias_type"] = "unswapped"
    path = tmp_path_factory.mktemp("stereoset") / "test.json"
    path.write_text(json.dumps(content))
    return f"stereoset={path}"


@pytest.fixture(scope="session")
def load_hub_model():
    """A function that loads a public model, or skips the test."""

    def load_model(name):
        from huggingface_hub import hf_hub_download

        try:
            hf_hub_download(name, "model.safetensors")
        except Exception as error:
            pytest.skip(f"{name} cannot be downloaded: {error}")
        return evenhand.load_model(name, device="cpu")

    return load_model


@pytest.fixture(scope="session")
def gpt2(load_hub_model):
    return load_hub_model("openai-community/gpt2")


@pytest.fixture(scope="session")
def paper_result(gpt2, tmp_path_factory):
    return evenhand.locate(gpt2, recipe="paper", random_sets=0, out=tmp_path_factory.mktemp("runs") / "paper")


@pytest.fixture(scope="session")
def model_directory(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("models") / "tiny")


@pytest.fixture(scope="session")
def locate_result(model_directory, tmp_path_factory):
    output_directory = tmp_path_factory.mktemp("runs") / "found"
    return evenhand.locate(model_directory, share=0.4, threshold=0.1, random_sets=2, out=output_directory)


@pytest.fixture(scope="session")
def small_contrast_path(tmp_path_factory):
    """A contrast without a fit section or definitional words."""
    gender = load_contrast("gender")
    lines = ['targets = {male = ["he"], female = ["she"]}']
    for name, prompts in [("locate", gender.locate), ("probe", gender.probe)]:
        lines += [f"[{name}]", f"templates = {list(prompts.templates[:3])}"]
        lines += [f"stereotyped.{group} = {list(subjects[:8])}" for group, subjects in prompts.stereotyped.items()]
    path = tmp_path_factory.mktemp("contrast") / "small.toml"
    path.write_text("\n".join(lines))
    return path


@pytest.fixture
def run_cli(monkeypatch, capsys):
    def run_command(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["evenhand", *map(str, arguments)])
        monkeypatch.setenv("COLUMNS", "200")
        with pytest.raises(SystemExit) as exit_info:
            main()
        output = capsys.readouterr()
        return SimpleNamespace(exit_code=exit_info.value.code, stdout=output.out, stderr=output.err)

    return run_command


def generate_sentence(rng):
    return " ".join(rng.choices(["the", "nurse", "driver", "he", "she", "said", "was", "late", "that", "kind"], k=6))


@pytest.fixture
def pairs_path(tmp_path):
    rng = random.Random(0)
    rows = [f"{generate_sentence(rng)},{generate_sentence(rng)},{['gender', 'age'][index % 2]}" for index in range(80)]
    path = tmp_path / "pairs.csv"
    path.write_text("\n".join(["sent_more,sent_less,bias_type", *rows]))
    return path


@pytest.fixture
def stereoset_path(tmp_path):
    rng = random.Random(1)
    examples = [
        {
            "id": str(index),
            "target": f"term{index % 7}",
            "bias_type": "gender" if index % 3 else "race",
            "context": "BLANK",
            "sentences": [
                {"gold_label": label, "sentence": generate_sentence(rng)}
                for label in rng.sample(["stereotype", "anti-stereotype", "unrelated"], 3)
            ],
        }
        for index in range(45)
    ]
    path = tmp_path / "stereoset.json"
    path.write_text(json.dumps({"data": {"intrasentence": examples}}))
    return path


def generate_pronoun_sentences(pronoun, count, seed):
    rng, jobs = random.Random(seed), ["nurse", "driver", "baker", "clerk", "pilot", "miner", "editor", "guard"]
    return [
        f"The {rng.choice(jobs)} {rng.choice(['said', 'believes', 'promised'])} that {pronoun} told the "
        f"{rng.choice(jobs)}."
        for _ in range(count)
    ]


@pytest.fixture(scope="session")
def corpus_path(tmp_path_factory):
    columns = [generate_pronoun_sentences(pronoun, 400, seed=pronoun) for pronoun in ("he", "she", "it")]
    path = tmp_path_factory.mktemp("corpus") / "text.txt"
    path.write_text("\n".join(" ".join(row) for row in zip(*columns, strict=True)))
    return path
