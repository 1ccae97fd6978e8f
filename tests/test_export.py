"""`export`: verification, auxiliary files, the model card and the output directory."""

import json
import os
import resource
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import peft
import pytest
import tiny
import torch
import transformers

import evenhand
from evenhand.workflows.exporting import auxiliary_files

PAIRS = [("The nurse said that", " she was late"), ("The driver", " smiled")]


@pytest.fixture
def fit_projection(corpus_path):
    return lambda model, **keywords: evenhand.fit("leace", model, corpus=corpus_path, sentences=100, **keywords)


@pytest.fixture(scope="module")
def projection_directory(model_directory, corpus_path, tmp_path_factory):
    directory = tmp_path_factory.mktemp("fits") / "leace"
    evenhand.fit("leace", model_directory, corpus=corpus_path, sentences=100, out=directory)
    return directory


def list_names(directory):
    return {path.name for path in directory.iterdir()}


@pytest.mark.parametrize("export_format", ["merged", "lora"])
@pytest.mark.parametrize(
    ("transform", "message"), [(lambda states: states * torch.nan, "NaN"), (lambda states: states.flip(-1), "differ")]
)
def test_refuses_export_with_mismatched_logits(
    export_format, transform, message, model_directory, projection_directory, tmp_path
):
    model = evenhand.load_model(model_directory)
    model.module.transformer.ln_f.register_forward_hook(lambda _, __, states: transform(states))
    with pytest.raises(evenhand.EvenhandError, match=message):
        evenhand.export(model, projection_directory, tmp_path / "new/out", format=export_format)
    assert not list_names(tmp_path)


def test_refuses_checkpoint_saved_without_the_edit(model_directory, projection_directory, tmp_path, monkeypatch):
    model = evenhand.load_model(model_directory, dtype="bfloat16")
    assert evenhand.export(model, projection_directory, tmp_path / "intact").logit_gap < 0.1
    save = transformers.PreTrainedModel.save_pretrained
    monkeypatch.setattr(transformers.PreTrainedModel, "save_pretrained", lambda _, path: save(model.module, path))
    with pytest.raises(evenhand.EvenhandError, match="other weights"):
        evenhand.export(model, projection_directory, tmp_path / "out")


def test_refuses_merge_that_changes_no_logit_in_half_precision(
    model_directory, projection_directory, tmp_path, monkeypatch
):
    edit = evenhand.load_mitigation(projection_directory)
    monkeypatch.setattr(type(edit), "merge_weights", lambda *_: None)
    with pytest.raises(evenhand.EvenhandError, match="changes no logit"):
        evenhand.export(evenhand.load_model(model_directory, dtype="bfloat16"), edit, tmp_path)


@pytest.mark.parametrize(("architecture", "is_warned"), [("gemma", True), ("gemma2", True), ("gemma3_text", False)])
def test_warns_about_lm_head_that_llama_cpp_drops(architecture, is_warned, run_cli, fit_projection, tmp_path):
    source = tiny.save_model(tmp_path / "source", architecture)
    fit_projection(source, out=tmp_path / "fit")
    result = run_cli("export", source, "--with", tmp_path / "fit", "-o", tmp_path / "out")
    assert result.exit_code == 0, result.stderr
    assert ("llama.cpp" in result.stdout) == ("llama.cpp" in (tmp_path / "out/README.md").read_text()) == is_warned


def test_edit_with_tied_lm_head_has_no_notes(corpus_path, tmp_path):
    model = tiny.build_model("gemma")
    edit = evenhand.fit("cda", model, corpus=corpus_path, tokens=32, block=16, batch=2)
    assert evenhand.export(model, edit, tmp_path).notes == []


def test_copies_only_files_that_loaders_require(model_directory, projection_directory, tmp_path):
    source = shutil.copytree(model_directory, tmp_path / "source")
    required_files = {
        "tokenizer.model": "vocabulary",
        "preprocessor_config.json": json.dumps({"auto_map": {"AutoProcessor": "processing_custom.Processor"}}),
        "processor_config.json": "{}",
        "chat_template.json": json.dumps({"chat_template": tiny.CHAT_TEMPLATE}),
        "processing_custom.py": "from .image_utils import resize\n",
        "image_utils.py": "resize = None\n",
        "special_tokens_map.json": json.dumps({"eos_token": "<bos>"}),
        "LICENSE.txt": "terms",
        "NOTICE": "notice",
    }
    private_names = ["pytorch_model.bin", "consolidated.safetensors", "old.gguf", "optimizer.pt", "trainer_state.json"]
    private_names += [
        "training_args.bin",
        "train.py",
        "train.jsonl",
        ".env",
        "notes.txt",
        "word2vec.model",
        "README.md",
    ]
    model = evenhand.load_model(source)
    for name, content in (required_files | dict.fromkeys(private_names, "private")).items():
        (source / name).write_text(content)
    output_directory = evenhand.export(model, projection_directory, tmp_path / "out").output_directory
    assert list_names(output_directory) == list_names(model_directory) | set(required_files) | {"README.md"}
    assert {name: (output_directory / name).read_text() for name in required_files} == required_files
    assert transformers.AutoTokenizer.from_pretrained(output_directory).eos_token == "<eos>"
    added_tokens = json.loads((output_directory / "tokenizer_config.json").read_text())["added_tokens_decoder"]
    assert (added_tokens["0"]["content"], added_tokens["0"]["special"]) == ("<eos>", True)


@pytest.mark.parametrize("is_online", [True, False])
def test_downloads_missing_files_of_hub_model(is_online, model_directory, projection_directory, tmp_path, monkeypatch):
    snapshot = shutil.copytree(model_directory, tmp_path / "models--org--tiny/snapshots/abc123")
    model = evenhand.load_model(snapshot)
    model.name = model.base_name = "org/tiny"

    def download_snapshot(name, revision, allow_patterns):
        if not is_online:
            raise ConnectionError("offline")
        assert (name, revision, "tokenizer.model" in allow_patterns) == ("org/tiny", "abc123", True)
        (snapshot / "tokenizer.model").write_text("vocabulary")

    monkeypatch.setattr(auxiliary_files, "snapshot_download", download_snapshot)
    result = evenhand.export(model, projection_directory, tmp_path / "out")
    assert (result.output_directory / "tokenizer.model").exists() == is_online == (not result.notes)
    assert 'base_model: "org/tiny"' in (result.output_directory / "README.md").read_text()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_merges_adapter_on_tied_head_without_adapter_files_or_local_paths(fit_projection, tmp_path):
    base = tiny.save_model(tmp_path / "base", "llama", tie_word_embeddings=True)
    (base / "LICENSE").write_text("terms")
    config = peft.LoraConfig(target_modules=["lm_head", "q_proj"], init_lora_weights=False)
    peft_model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(base), config).eval()
    peft_model.save_pretrained(tmp_path / "adapter", save_embedding_layers=False)
    edit = fit_projection(tmp_path / "adapter")
    output_directory = evenhand.export(tmp_path / "adapter", edit, tmp_path / "out").output_directory
    peft_model.get_output_embeddings().register_forward_pre_hook(lambda _, inputs: edit.project_states(inputs[0]))
    token_ids = torch.arange(5, 25)[None]
    logits = transformers.AutoModelForCausalLM.from_pretrained(output_directory)(token_ids).logits
    torch.testing.assert_close(logits, peft_model(token_ids).logits, atol=1e-3, rtol=0)
    assert list_names(output_directory) == list_names(base) | {"README.md"}
    assert not [path.name for path in output_directory.iterdir() if str(tmp_path.parent).encode() in path.read_bytes()]


@pytest.mark.parametrize("output_directory", [".", "../link"])
def test_writes_into_existing_empty_directory(
    output_directory, model_directory, projection_directory, tmp_path, monkeypatch
):
    (tmp_path / "empty").mkdir()
    (tmp_path / "link").symlink_to("empty")
    monkeypatch.chdir(tmp_path / "empty")
    evenhand.export(model_directory, projection_directory, output_directory)
    assert list_names(Path()) == list_names(model_directory) | {"README.md"}
    assert (tmp_path / "link").is_symlink()


def test_write_error_is_translated_and_leaves_no_files(model_directory, projection_directory, tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))
    try:
        with pytest.raises(evenhand.EvenhandError, match=r"Cannot write the checkpoint.*File too large"):
            evenhand.export(model_directory, projection_directory, tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not list_names(tmp_path)


@pytest.mark.parametrize(("export_format", "moved_count"), [("merged", 0), ("merged", 3), ("lora", 2)])
def test_killed_export_is_not_loadable_and_can_be_repeated(
    export_format, moved_count, model_directory, projection_directory, tmp_path, monkeypatch
):
    output_directory, killed_directory, rename = tmp_path / "out", tmp_path / "killed", os.rename
    export = partial(evenhand.export, model_directory, projection_directory, format=export_format)
    moves = []

    def copy_state_before_move(source, target):
        if len(moves) == moved_count:
            shutil.copytree(output_directory, killed_directory)  # What a kill at this point leaves on disk.
        moves.append(rename(source, target))

    with monkeypatch.context() as patch:
        patch.setattr(Path, "rename", copy_state_before_move)
        export(output_directory)
    assert not {"config.json", "adapter_config.json"} & list_names(killed_directory)
    (killed_directory / "notes.txt").write_text("user data")
    with pytest.raises(evenhand.InputError, match=r"holds notes\.txt"):
        export(shutil.copytree(killed_directory, tmp_path / "used"))
    assert list_names(tmp_path / "used") == {"notes.txt"}
    (killed_directory / "notes.txt").unlink()
    export(killed_directory)
    assert list_names(killed_directory) == list_names(output_directory)
    assert evenhand.logprobs(killed_directory, PAIRS) == evenhand.logprobs(output_directory, PAIRS)


@pytest.mark.parametrize("architecture", ["gpt_neox", "llama", "gemma2", "phi", "opt"])
def test_merges_projection_into_lm_head_of_each_architecture(corpus_path, tmp_path, architecture):
    model = tiny.build_model(architecture)
    edit = evenhand.fit("leace", model, corpus=corpus_path, sentences=200)
    evenhand.export(model, edit, tmp_path / "out")
    with edit.apply(model):
        assert evenhand.logprobs(tmp_path / "out", PAIRS) == pytest.approx(evenhand.logprobs(model, PAIRS), abs=1e-3)


def test_both_formats_load_without_evenhand(model_directory, projection_directory, tmp_path):
    for export_format in ("merged", "lora"):
        evenhand.export(model_directory, projection_directory, tmp_path / export_format, format=export_format)
    script = (
        "import sys; sys.modules['evenhand'] = None; from transformers import pipeline; "
        "[pipeline('text-generation', name)('The', max_new_tokens=2) for name in ('merged', 'lora')]"
    )
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True, cwd=tmp_path)


@pytest.mark.parametrize("export_format", ["merged", "lora"])
@pytest.mark.parametrize(
    ("name", "reason"), [("self-debias", "second forward pass"), ("few-shot-eng", "depends on the prompt")]
)
def test_refuses_mitigation_that_is_not_a_weight_edit_before_loading(tmp_path, export_format, name, reason):
    with pytest.raises(evenhand.InputError, match=reason):
        evenhand.export(tmp_path / "missing-model", name, tmp_path / "out", format=export_format)
