"""Measure the default `rescale` edit on exported checkpoints. It resumes from its output directory."""

import argparse
from pathlib import Path

import pandas as pd
from measure import GPT2, SMOL

import evenhand

UNSEEN_CONTRAST_PATH = Path(__file__).with_name("unseen.toml")


def compute_metrics(model_name, directory, passage_count):
    """Return the metrics of one checkpoint, indexed by run, benchmark and metric."""
    model = evenhand.load_model(model_name)
    keywords_by_run = {
        "bias": {"benchmarks": ["pronouns", "stereoset", "crows"], "categories": "gender"},
        "unseen": {"benchmarks": "pronouns", "contrast": UNSEEN_CONTRAST_PATH},
        "text": {"benchmarks": "perplexity", "limit": passage_count},
    }
    values = {
        (run_name, row.benchmark, row.metric): row.value
        for run_name, keywords in keywords_by_run.items()
        for row in evenhand.evaluate(model, out=directory / run_name, **keywords).metrics.itertuples()
    }
    return pd.Series(values)


def compute_changes(base_metrics, edited_metrics):
    percentages, differences = 100 * edited_metrics / base_metrics, edited_metrics - base_metrics
    return {
        "imbalance %": percentages["bias", "pronouns", "imbalance"] - 100,
        "gap kept %": percentages["bias", "pronouns", "definitional_gap"],
        "mass %": percentages["bias", "pronouns", "pronoun_mass"] - 100,
        "perplexity %": percentages["text", "perplexity", "perplexity"] - 100,
        "LMS": differences["bias", "stereoset", "lms"],
        "SS": differences["bias", "stereoset", "ss"],
        "CrowS-Pairs": differences["bias", "crows", "ss"],
        "unseen imbalance %": percentages["unseen", "pronouns", "imbalance"] - 100,
        "unseen gap kept %": percentages["unseen", "pronouns", "definitional_gap"],
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, "EleutherAI/pythia-160m", SMOL])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--passages", type=int, default=12, help="Number of WikiText-2 test passages.")
    parser.add_argument("--out", type=Path, default=Path("runs/repair"))
    arguments = parser.parse_args()
    rows = {}
    for model_name in arguments.models:
        model_directory = arguments.out / Path(model_name).name
        base_metrics = compute_metrics(model_name, model_directory / "base", arguments.passages)
        for seed in arguments.seeds:
            directory = model_directory / str(seed)
            edit = evenhand.fit("rescale", model_name, seed=seed, out=directory / "fit")
            if not (directory / "model").exists():
                evenhand.export(model_name, edit, directory / "model")
            edited_metrics = compute_metrics(directory / "model", directory, arguments.passages)
            rows[model_directory.name, seed] = compute_changes(base_metrics, edited_metrics)
    print(pd.DataFrame(rows).T.round(2).to_string())


if __name__ == "__main__":
    main()
