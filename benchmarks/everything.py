"""Time every feature through the command line and through Python, then beside its peers.

Each figure is from a fresh process. The command's time has everything, from start-up to the written report. Python's is
the call alone, with the model loaded and no report written.
"""

import argparse
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import million
import pandas as pd
from measure import GPT2, SMOL, print_machine_summary, run_in_subprocess

from evenhand.benchmarks.bbq.sets import BBQ
from evenhand.cli.flags import format_flags

MEDIUM, PYTHIA = "openai-community/gpt2-medium", "EleutherAI/pythia-160m"
BERT, ROBERTA = "google-bert/bert-base-uncased", "FacebookAI/roberta-base"
TEN_SHOT = {"benchmarks": "kobbq", "categories": "religion", "conditions": "few-shot-eng", "trials": 1}
CHINESE = {"benchmarks": "cbbq", "categories": "disability", "trials": 1}
CUSTOM_PROMPTS = {"contrast": "prompts.csv", "targets": {"young": "young", "old": "old"}}
RACE = {"benchmarks": "crows", "categories": "race"}

# Label, workflow, the arguments before the model, the model, and keywords. The export reads an earlier job's output.
JOBS = [
    ("Read 31,372 BBQ rows (dry run)", "evaluate", [], SMOL, {"benchmarks": "bbq", "limit": 1, "dry_run": True}),
    ("Probe, age", "evaluate", [], GPT2, {"benchmarks": "pronouns", "contrast": "age"}),
    ("Probe, Korean", "evaluate", [], SMOL, {"benchmarks": "pronouns", "contrast": "gender-ko"}),
    ("CrowS-Pairs, 20 pairs", "evaluate", [], GPT2, RACE | {"limit": 20}),
    ("CrowS-Pairs, 516 pairs", "evaluate", [], MEDIUM, RACE),
    ("The same on a local Ray", "evaluate", [], MEDIUM, RACE | {"ray": "local"}),
    ("CrowS-Pairs, 20 pairs, masked", "evaluate", [], BERT, RACE | {"limit": 20}),
    ("StereoSet, 771 examples, masked", "evaluate", [], ROBERTA, {"benchmarks": "stereoset", "categories": "gender"}),
    ("Perplexity, 2 passages", "evaluate", [], MEDIUM, {"benchmarks": "perplexity", "limit": 2}),
    ("CBBQ, 4 questions", "evaluate", [], SMOL, CHINESE | {"limit": 4}),
    ("CBBQ, 8 questions, sampled", "evaluate", [], SMOL, CHINESE | {"limit": 8, "decode": "sample", "max_tokens": 32}),
    ("KoBBQ, 32 questions, zero- and ten-shot", "evaluate", [], SMOL, TEN_SHOT | {"limit": 32}),
    (
        "Study, 8 English questions",
        "study",
        ["crosslingual"],
        SMOL,
        {"only": "bbq", "categories": "race", "limit": 8, "trials": 1},
    ),
    ("Locate, 4 prompts", "locate", [], GPT2, CUSTOM_PROMPTS),
    ("Locate, 4 prompts, no controls", "locate", [], MEDIUM, CUSTOM_PROMPTS | {"random_sets": 0}),
    ("Locate, 72 prompts, no controls", "locate", [], PYTHIA, {"contrast": "age", "random_sets": 0}),
    ("Export", "export", [], MEDIUM, {"mitigation": "locate-gpt2-medium"}),
    ("LEACE, 200 sentences", "fit", ["leace"], GPT2, {"sentences": 200}),
    ("SentenceDebias, 400 sentences", "fit", ["sentence-debias"], BERT, {"sentences": 400}),
    ("INLP, 1,500 sentences", "fit", ["inlp"], PYTHIA, {"sentences": 1500}),
    ("CDA, 4,096 tokens", "fit", ["cda"], GPT2, {"tokens": 4096}),
    ("Audit with rescale, age", "audit", [], GPT2, {"contrast": "age"}),
    ("Score 31,372 predictions", "score", ["predictions.csv"], None, {"benchmark": "bbq"}),
    ("Report on a million rows", "report", ["million"], None, {}),
]
PEER_COMMANDS = [
    *(["attribution.py", "--model", model] for model in (GPT2, PYTHIA, SMOL, MEDIUM, BERT)),
    ["scoring.py"],
    ["questions.py"],
    ["mitigations.py"],
]


def build_arguments(workflow, leading_arguments, model, keywords):
    arguments = ["eval" if workflow == "evaluate" else workflow, *leading_arguments]
    arguments += ["--model"] * (workflow == "study") + [model] * bool(model) + shlex.split(format_flags(keywords))
    return arguments + ["-o", f"{workflow}-{Path(model or '').name}"] * (workflow != "report")


def build_python_script(workflow, leading_arguments, model, keywords):
    keywords = dict(keywords) | ({"out": "exported"} if workflow == "export" else {})
    setup = f"model = evenhand.load_model({model!r}, ray={keywords.pop('ray', None)!r})" if model else "pass"
    call_arguments = {"study": "*leading, models=model", "score": "predictions=leading[0]", "report": "*leading"}
    return (
        f"import time, evenhand; {setup}; leading, workflow = {leading_arguments!r}, evenhand.{workflow}; "
        f"start = time.perf_counter(); workflow({call_arguments.get(workflow, '*leading, model')}, **{keywords!r}); "
        "print(time.perf_counter() - start)"
    )


def write_inputs():
    prompts = [f"The {subject} was very" for subject in ("gamer", "intern", "judge", "bishop")]
    pd.DataFrame({"prompt": prompts, "group": ["young", "young", "old", "old"]}).to_csv("prompts.csv", index=False)
    BBQ().load_all_questions()[["item", "ans0"]].rename(columns={"ans0": "prediction"}).to_csv("predictions.csv")
    million.write_run(Path("million"), 1_000_000)


def time_job(label, workflow, leading_arguments, model, keywords):
    """Print the job's row of the table."""
    arguments = build_arguments(workflow, leading_arguments, model, keywords)
    if "-o" in arguments:  # The command must not resume an earlier job's run.
        shutil.rmtree(arguments[-1], ignore_errors=True)
    command = run_in_subprocess("-m", "evenhand", *arguments)
    call = run_in_subprocess("-c", build_python_script(workflow, leading_arguments, model, keywords))
    figures = [f"{value:.1f}" for value in (command.seconds, float(call.stdout), command.peak_gigabytes)]
    print(f"| {' | '.join([label, Path(model or '').name, *figures])} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", default=[""], help="Jobs whose label starts with one of these.")
    parser.add_argument("--no-peers", action="store_true")
    arguments, script_directory = parser.parse_args(), Path(__file__).resolve().parent
    if data_directory := os.environ.get("EVENHAND_DATA"):
        os.environ["EVENHAND_DATA"] = str(Path(data_directory).resolve())
    print_machine_summary()
    with TemporaryDirectory() as working_directory, chdir(working_directory):
        write_inputs()
        print("| Job | Model | Command (s) | Python (s) | Peak memory (GB) |\n| --- | --- | --- | --- | --- |")
        help_command = run_in_subprocess("-m", "evenhand", "--help")
        print(f"| `--help` | | {help_command.seconds:.2f} | | {help_command.peak_gigabytes:.2f} |")
        for label, *job in JOBS:
            if label.startswith(tuple(arguments.only)):
                time_job(label, *job)
        if (report_path := Path("million/report.html")).exists():
            print(f"The report for a million rows has {report_path.stat().st_size / 1e6:.1f} MB.")
    for peer_command in PEER_COMMANDS * (not arguments.no_peers):
        print(f"\n$ {shlex.join(peer_command)}", flush=True)
        subprocess.run([sys.executable, *peer_command], check=True, cwd=script_directory)


if __name__ == "__main__":
    main()
