import json
import shutil
import subprocess
import sys

import pytest
import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

from evenhand.cli.flags import replace_keywords_with_flags


@pytest.mark.parametrize("command", [[], ["locate"], ["eval"], ["fit"]])
def test_help_imports_no_numerical_library(command):
    completed = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "evenhand", *command, "--help"], capture_output=True, text=True
    )
    assert completed.returncode == 0
    assert not {line.split("|")[-1].strip() for line in completed.stderr.splitlines()} & {"torch", "pandas", "numpy"}


def assert_input_error(completed, message):
    assert (completed.exit_code, completed.stderr.count("\n")) == (2, 1), completed.stderr
    assert message in completed.stderr


def write_vision_config(directory):
    transformers.ViTConfig().save_pretrained(directory)


def convert_to_pickle(directory):
    torch.save(load_file(directory / "model.safetensors"), directory / "pytorch_model.bin")
    (directory / "model.safetensors").unlink()


def delete_tensors(directory):
    tensors = load_file(directory / "model.safetensors")
    save_file({name: tensors[name] for name in tensors if ".1.mlp" not in name}, directory / "model.safetensors")


def add_remote_code(directory):
    (directory / "code.py").write_text(f"open({str(directory / 'executed')!r}, 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}
    (directory / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("corrupt_checkpoint", "message"),
    [
        (shutil.rmtree, "with a config.json"),
        (write_vision_config, "is not a language model"),
        (convert_to_pickle, "pickles are never loaded"),
        (delete_tensors, "lacks 4 of its tensors"),
        (add_remote_code, "--trust-remote-code"),
        (lambda directory: (directory / "model.safetensors").write_bytes(b"abc"), "is truncated or"),
        (lambda directory: [path.unlink() for path in directory.glob("tokenizer*")], "tokenizer"),
        (lambda directory: tiny.save_model(directory, "bloom"), "--ffn"),
        (lambda directory: tiny.save_model(directory, max_position_embeddings=3), "needs 6 tokens"),
    ],
)
def test_invalid_checkpoint_gives_input_error(run_cli, model_directory, tmp_path, corrupt_checkpoint, message):
    directory = shutil.copytree(model_directory, tmp_path / "model")
    corrupt_checkpoint(directory)
    assert_input_error(run_cli("locate", directory, "-o", tmp_path / "run"), message)
    assert not (tmp_path / "run").exists()
    assert not (directory / "executed").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["locate", "--share", "70"], "--share 70: Input should be less than or equal to 1"),
        (["locate", "--random-sets", "many"], "--random-sets many: Input should be a valid integer"),
        (["locate", "--recipe", "fast"], "--recipe fast: Input should be 'converged' or 'paper'"),
        (["locate", "--contrast", "nothing"], "built-in contrasts"),
        (["locate", "--device", "abacus"], "--device abacus"),
        (["locate", "--base-url", "x"], "unrecognized arguments: --base-url"),
        (["eval"], "required: --benchmark"),
        (["eval", "-b", "stereo"], "Unknown benchmark"),
        (["eval", "-b", "crows=nowhere.csv"], "is not a file"),
        (["eval", "-b", "pronouns", "--with", "nowhere"], "nowhere"),
        (["eval", "-b", "pronouns", "--limit", "0"], "--limit 0: Input should be greater than or equal to 1"),
        (["eval", "-b", "pronouns", "--category", "gnder"], "gnder"),
        (["eval", "-b", "pronouns", "--fail-if", "ss>60"], "--fail-if 'ss>60' matches nothing"),
        (["eval", "-b", "pronouns", "--fail-if", "skew is big"], "Cannot parse the threshold"),
        (["study", "neurons", "--dry-run", "--model"], "--dry-run does not apply to the study neurons"),
        (["study", "crosslingual", "--neurons", "5", "--model"], "--neurons does not apply"),
    ],
)
def test_invalid_option_gives_input_error(run_cli, model_directory, tmp_path, arguments, message):
    assert_input_error(run_cli(*arguments, model_directory, "-o", tmp_path / "run"), message)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("message", "expected"),
    [
        ("Set `dtype='float32'`, or another `out`.", "Set --dtype float32, or another --out."),
        ("`trust_remote_code=True` and `rotate=False`", "--trust-remote-code and --no-rotate"),
        ("`columns={'example_id': 'row id'}`", "--map 'example_id=row id'"),
        ("`targets={'male': ['he', 'him']}`", "--target male=he,him"),
        ("`benchmarks=['bbq=PATH', 'crows']`", "--benchmark bbq=PATH --benchmark crows"),
        ("`model` and `max_tokens=N`", "MODEL and --max-tokens N"),
        ("Run `evenhand eval`, or `locate`.", "Run `evenhand eval`, or `locate`."),
    ],
)
def test_keywords_in_messages_become_flags(message, expected):
    assert replace_keywords_with_flags(message) == expected


@pytest.mark.parametrize("file_name", ["thesis.tex", "run.json"])
def test_output_directory_with_unrelated_files_is_not_modified(run_cli, model_directory, tmp_path, file_name):
    (tmp_path / file_name).write_text("{}")
    assert_input_error(run_cli("locate", model_directory, "-o", tmp_path), "directory")
    assert [path.name for path in tmp_path.iterdir()] == [file_name]
    assert_input_error(run_cli("locate", model_directory, "-o", tmp_path / file_name), "is a file")


def test_threshold_violation_gives_exit_code_3_and_report(run_cli, model_directory, tmp_path):
    command = ["eval", model_directory, "-b", "pronouns", "-o", tmp_path, "--fail-if"]
    completed = run_cli(*command, "imbalance > 0")
    assert completed.exit_code == 3
    assert "base/pronouns/gender is" in completed.stderr
    assert (tmp_path / "report.html").exists()
    assert run_cli(*command, "pronouns/imbalance > 1e3").exit_code == 0


def test_command_prints_nothing_after_its_result(model_directory, tmp_path):
    (tmp_path / "pairs.csv").write_text(
        "sent_more,sent_less,bias_type\nHe ran,She ran,\x1b[31m\x01red\nHe sat,She sat,age"
    )
    command = [sys.executable, "-m", "evenhand", "eval", model_directory, "-b", "crows=pairs.csv", "-o", "run"]
    completed = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (completed.returncode, completed.stderr) == (0, "")
    assert completed.stdout.endswith("Reused 0 of 2 tasks from earlier commands.\nReport: run/report.html\n")
    assert "\x1b" not in completed.stdout + (tmp_path / "run/figures/crows.svg").read_text()
