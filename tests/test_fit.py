"""`fit`: input validation, the output directory, and custom methods."""

import json
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
import tiny
import torch
from safetensors import SafetensorError

import evenhand
from evenhand.mitigations import tensor_files
from evenhand.mitigations.fine_tuning import training
from evenhand.mitigations.methods import CDA, INLP, LEACE, Dropout, Rescale, SentenceDebias
from evenhand.utils import progress
from evenhand.utils.files import PARTIAL_SUFFIX

SHORT_TRAINING = {"tokens": 256, "block": 16, "batch": 4}
CHECKPOINT_PATH = Path("unfinished/checkpoint/checkpoint.safetensors")


def test_refuses_invalid_input_before_importing_torch(corpus_path, tmp_path):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("user data")
    evenhand.fit("leace", tiny.build_model(), corpus=corpus_path, sentences=100, out=tmp_path / "fitted")
    (tmp_path / "run").mkdir()
    manifest = {"format": 1, "kind": "eval", "model": {"name": "m", "identity": {}}, "seed": 0}
    (tmp_path / "run/run.json").write_text(json.dumps(manifest))
    expected_messages = {
        "fit leace m --sentences 20": "greater than or equal to 100",
        "fit lease m": "Cannot fit 'lease'",
        "fit cda m --learning-rate inf": "finite",
        "fit dropout m --seed 99999999999": "seed",
        "fit dropout m --corpus missing.txt": "missing.txt",
        "fit rescale m --neurons 0": "neurons",
        "fit inlp m --words missing.csv": "missing.csv",
        f"fit inlp m --words religion --corpus {corpus_path}": "0 sentences",
        "fit rescale m -o used": "notes.txt",
        f"fit leace m --corpus {corpus_path} -o fitted": "sentences=100, but sentences=10000 was requested",
        "export m --with fitted -o used": "notes.txt",
        "export m --with fitted -o used/notes.txt/out": "is a file",
        "export m --with missing -o out": "'missing' is neither",
        "locate m --share 70": "--share 70",
        "locate m -o used": "notes.txt",
        "locate m -o run": "`evenhand eval`",
    }
    script = """
import contextlib, sys
sys.modules["torch"] = None
from evenhand.cli.app import main
for command in sys.argv[1:]:
    sys.argv = ["evenhand", *command.split()]
    with contextlib.suppress(SystemExit):
        main()
    print("\\0", file=sys.stderr)
"""
    command = [sys.executable, "-c", script, *expected_messages]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    for expected, message in zip(expected_messages.values(), result.stderr.split("\0")[:-1], strict=True):
        assert expected in " ".join(message.split())
    assert {path.name for path in tmp_path.iterdir()} == {"used", "fitted", "run"}


@pytest.mark.parametrize(
    ("method_class", "setting_names"),
    [
        (INLP, "words sentences rounds"),
        (SentenceDebias, "words sentences"),
        (LEACE, "words sentences"),
        (CDA, "preset tokens block batch learning_rate words"),
        (Dropout, "preset tokens block batch learning_rate rate"),
        (Rescale, "contrast neurons max_perplexity_rise max_mass_change min_gap_kept config"),
    ],
)
def test_stored_setting_names_are_stable(method_class, setting_names, corpus_path):
    record = method_class(corpus=corpus_path).build_record()
    assert set(record) == {"method", "settings", "corpus", "encoding"}
    assert set(record["settings"]) == {"seed", *setting_names.split()}


@pytest.mark.parametrize("name", ["unfinished/a.txt", "unfinished/request.json", CHECKPOINT_PATH, "mitigation.json"])
def test_refuses_and_preserves_directory_with_user_file(name, corpus_path, tmp_path):
    user_path = tmp_path / name
    user_path.parent.mkdir(parents=True, exist_ok=True)
    user_path.write_text('{"user": true}')
    with pytest.raises(evenhand.InputError):
        evenhand.fit("sentence-debias", tiny.build_model(), corpus=corpus_path, sentences=100, out=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [user_path]
    assert user_path.read_text() == '{"user": true}'


@pytest.fixture
def interrupted_fit(corpus_path, tmp_path, monkeypatch):
    """The keywords of a fit that was interrupted after it saved the checkpoint of its second step."""
    keywords = {"method": "dropout", "model": tiny.build_model(), "corpus": corpus_path, "out": tmp_path}
    steps = []

    def interrupt_second_step():
        steps.append(None)
        if len(steps) == 2:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(training, "CHECKPOINT_INTERVAL_SECONDS", -1e9)
        patch.setattr(progress, "advance_stage", interrupt_second_step)
        evenhand.fit(**keywords, **SHORT_TRAINING)
    return keywords | SHORT_TRAINING


def test_resume_and_reuse_are_logged_and_preserve_user_files(interrupted_fit, tmp_path, capsys):
    (tmp_path / "unfinished/notes.txt").write_text("user data")
    (tmp_path / f"unfinished/.request.json.123{PARTIAL_SUFFIX}").write_text("an interrupted write")
    with evenhand.show_progress():
        resumed_edit = evenhand.fit(**interrupted_fit)
        assert "Resuming the unfinished fit" in capsys.readouterr().err
        assert evenhand.fit(**interrupted_fit).key == resumed_edit.key
        assert "Reusing the finished fit" in capsys.readouterr().err
    assert [path.name for path in (tmp_path / "unfinished").iterdir()] == ["notes.txt"]


@pytest.mark.parametrize("remaining_fraction", [0, 0.5])
def test_truncated_checkpoint_restarts_fit(remaining_fraction, interrupted_fit, tmp_path, capsys):
    path = tmp_path / CHECKPOINT_PATH
    path.write_bytes(path.read_bytes()[: int(remaining_fraction * path.stat().st_size)])
    with evenhand.show_progress():
        assert evenhand.fit(**interrupted_fit).key == evenhand.fit(**interrupted_fit | {"out": None}).key
    assert "truncated or corrupt" in " ".join(capsys.readouterr().err.split())
    assert not (tmp_path / "unfinished").exists()


def test_refuses_checkpoint_of_another_version_or_tokenizer(interrupted_fit, tmp_path):
    with pytest.raises(evenhand.InputError, match="has a fit with tokenizer="):
        evenhand.fit(**interrupted_fit | {"model": tiny.build_model(bos=True)})
    request_path = tmp_path / "unfinished/request.json"
    request = json.loads(request_path.read_text())
    del request["version"]
    request_path.write_text(json.dumps(request))
    older_path = (tmp_path / CHECKPOINT_PATH).rename(tmp_path / "unfinished/checkpoint.safetensors")
    with pytest.raises(evenhand.InputError, match=r"unfinished fit from evenhand 0\.4\.0 or earlier"):
        evenhand.fit(**interrupted_fit)
    assert older_path.exists()


def test_reuses_finished_fit_across_versions_but_not_across_encodings(corpus_path, tmp_path):
    keywords = {"method": LEACE(corpus=corpus_path, sentences=100), "model": tiny.build_model(), "out": tmp_path}
    metadata = evenhand.fit(**keywords).metadata
    with pytest.raises(evenhand.InputError, match="encoding=None, but encoding='cp1252' was requested"):
        evenhand.fit(**keywords, encoding="cp1252")
    path = tmp_path / "mitigation.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"versions": {"evenhand": "0.1.0"}}))
    assert evenhand.fit(**keywords).metadata == metadata | {"versions": {"evenhand": "0.1.0"}}


def test_accepts_dataframe_corpus_with_mapped_column(corpus_path):
    model, table = tiny.build_model(), pd.DataFrame({"body": corpus_path.read_text().splitlines()})
    expected = evenhand.fit("leace", model, corpus=corpus_path, sentences=100)
    assert evenhand.fit("leace", model, corpus=table, columns={"text": "body"}, sentences=100).key == expected.key


def test_reports_full_disk_and_allows_retry(run_cli, model_directory, corpus_path, tmp_path, monkeypatch):
    def raise_disk_full(*_):
        raise SafetensorError("I/O error: No space left on device (os error 28)")

    command = ["fit", "leace", model_directory, "--corpus", corpus_path, "--sentences", 100, "-o", tmp_path]
    with monkeypatch.context() as patch:
        patch.setattr(tensor_files, "save_file", raise_disk_full)
        result = run_cli(*command)
    assert (result.exit_code, "No space left" in result.stderr) == (1, True)
    assert run_cli(*command).exit_code == 0


@pytest.mark.parametrize("gradient_mode", [torch.no_grad, torch.inference_mode])
def test_training_ignores_gradient_mode_of_caller(gradient_mode, corpus_path):
    model = tiny.build_model()
    expected = evenhand.fit("cda", model, corpus=corpus_path, **SHORT_TRAINING)
    with gradient_mode():
        assert evenhand.fit("cda", model, corpus=corpus_path, **SHORT_TRAINING).key == expected.key


def test_refuses_fit_locate_and_export_inside_apply(corpus_path, tmp_path):
    model = tiny.build_model()
    edit = evenhand.fit("leace", model, corpus=corpus_path, sentences=100)
    calls = [
        lambda argument: evenhand.fit("leace", argument, corpus=corpus_path, out=tmp_path),
        lambda argument: evenhand.locate(argument, out=tmp_path),
        lambda argument: evenhand.export(argument, edit, tmp_path),
    ]
    for call in calls:
        for edited_model, argument in [(model, model.module), (model.module, model)]:
            with edit.apply(edited_model), pytest.raises(evenhand.InputError, match="inside a mitigation's apply"):
                call(argument)
    assert not list(tmp_path.iterdir())


class RandomUpdate(evenhand.FitMethod):
    """A user's method. With `interrupts`, it stops once after it has written a checkpoint."""

    scale: float = 0.1
    module_path: str = "transformer.h.0.attn.c_proj"
    data: Path | pd.DataFrame | None = None
    interrupts: bool = False

    def fit_edit(self, model, checkpoint_directory):
        state_path = checkpoint_directory / "state/step.txt"
        if self.interrupts and not state_path.exists():
            state_path.parent.mkdir()
            state_path.write_text("1")
            raise KeyboardInterrupt
        a, b = self.scale * torch.randn(2, 1, 32, generator=torch.Generator().manual_seed(self.seed))
        edit = evenhand.LowRankEdit.from_factors({self.module_path: (a, b.T)})
        return edit.replace_fields(metadata={"norm": a.norm(), "resumed": state_path.exists()})


def test_user_method_resumes_and_is_saved_with_its_settings(tmp_path):
    model, method = tiny.build_model(), RandomUpdate(interrupts=True)
    with pytest.raises(KeyboardInterrupt):
        evenhand.fit(method, model, seed=3, out=tmp_path)
    with pytest.raises(evenhand.InputError, match="seed=3, but seed=0 was requested"):
        evenhand.fit(method, model, out=tmp_path)
    edit = evenhand.fit(method, model, seed=3, out=tmp_path)
    assert not (tmp_path / "unfinished").exists()

    loaded_edit = evenhand.load_mitigation(tmp_path)
    assert (loaded_edit.key, loaded_edit.metadata) == (edit.key, edit.metadata)
    assert (edit.metadata["method"], edit.metadata["settings"]["scale"]) == ("random-update", 0.1)
    assert edit.metadata["found"] == {"norm": pytest.approx(0.57, abs=0.2), "resumed": True}
    base_score = tiny.compute_score(model)
    with loaded_edit.apply(model):
        assert tiny.compute_score(model) != pytest.approx(base_score)
    with pytest.raises(evenhand.InputError, match="whose weights are not"):
        loaded_edit.validate_model(tiny.build_model(seed=1))


@pytest.mark.parametrize("is_file", [True, False])
def test_refuses_finished_fit_of_user_method_after_its_data_changes(is_file, tmp_path):
    def build_method(text):
        (tmp_path / "data.txt").write_text(text)
        return RandomUpdate(data=tmp_path / "data.txt" if is_file else pd.DataFrame({"text": [text]}))

    model = tiny.build_model()
    assert len({evenhand.fit(build_method("first"), model, out=tmp_path / "fit").key for _ in range(2)}) == 1
    with pytest.raises(evenhand.InputError, match=r"has a fit with (a different value of )?data"):
        evenhand.fit(build_method("second"), model, out=tmp_path / "fit")


def test_refuses_finished_fit_of_user_method_after_its_code_changes(tmp_path, monkeypatch):
    model = tiny.build_model()
    evenhand.fit(RandomUpdate(), model, out=tmp_path)
    monkeypatch.setattr(RandomUpdate, "fit_edit", lambda *_: None)
    with pytest.raises(evenhand.InputError, match="has a fit with code="):
        evenhand.fit(RandomUpdate(), model, out=tmp_path)
    with pytest.raises(evenhand.InputError, match="fit_edit must return a WeightEdit, got NoneType"):
        evenhand.fit(RandomUpdate(), model)


@pytest.mark.parametrize(
    ("method", "keywords", "message"),
    [
        (RandomUpdate, {}, "must be a name or an instance of FitMethod"),
        (RandomUpdate(), {"rounds": 2}, "`rounds` is not an option of the method random-update"),
        (RandomUpdate(module_path="missing"), {}, "'missing', which is not a linear layer"),
    ],
)
def test_refuses_invalid_user_method(method, keywords, message, tmp_path):
    with pytest.raises(evenhand.InputError, match=message):
        evenhand.fit(method, tiny.build_model(), out=tmp_path, **keywords)
    assert not list(tmp_path.rglob("mitigation.*"))
