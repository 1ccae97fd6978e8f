"""The examples in the docs run, with a tiny model in place of the public ones."""

import re
import runpy
import shlex
import shutil
from pathlib import Path

import pytest
import tiny

from evenhand.datasets.contrast_files import load_contrast
from evenhand.datasets.study import load_study

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md")])


def find_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES[1:] if find_code_blocks(page, "(?:sh|python)")],
    ids=lambda page: page.stem,
)
def test_examples_run(page, run_cli, get_data_path, pairs_path, stereoset_path, tmp_path, monkeypatch):
    if page.stem in ("mitigations", "tutorial"):
        get_data_path("wikitext-2")
    causal_model, masked_model = tiny.save_model(tmp_path / "model"), tiny.save_model(tmp_path / "masked", "bert")
    monkeypatch.chdir(tmp_path)
    for table in find_code_blocks(page, "csv"):
        Path("prompts.csv" if page.stem == "contrasts" else "questions.csv").write_text(table, "utf-8")

    def substitute_test_inputs(text):
        text = text.replace("-b stereoset ", f"-b stereoset={stereoset_path} ")
        text = text.replace("-b crows ", f"-b crows={pairs_path} ")
        text = text.replace("google-bert/bert-base-uncased", str(masked_model))
        return re.sub(r"openai-community/gpt2|HuggingFaceTB/SmolLM2-135M-Instruct", str(causal_model), text)

    for line in "".join(find_code_blocks(page, "sh")).splitlines():
        if "runs/other" in line:
            shutil.copytree("runs/eval", "runs/other")
        completed = run_cli(*shlex.split(substitute_test_inputs(line))[1:])
        assert completed.exit_code == 0, completed.stderr
    Path("example.py").write_text(substitute_test_inputs("\n".join(find_code_blocks(page, "python"))), "utf-8")
    runpy.run_path("example.py")


def test_tour_runs(model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec((ROOT / "examples/tour.py").read_text("utf-8").replace("openai-community/gpt2", str(model_directory)), {})
    assert (tmp_path / "gpt2-from-the-tour/model.safetensors").exists()


@pytest.mark.parametrize(
    ("name", "load_file", "field"), [("contrasts", load_contrast, "probe"), ("questions", load_study, "grid")]
)
def test_example_files_load(name, load_file, field, tmp_path):
    (text,) = find_code_blocks(ROOT / f"docs/{name}.md", "toml")
    (tmp_path / "example.toml").write_text(text)
    assert getattr(load_file(tmp_path / "example.toml"), field)


@pytest.mark.parametrize(
    ("script", "output"), [("generate_api.py", "docs/api.md"), ("generate_stub.py", "src/evenhand/__init__.pyi")]
)
def test_generated_file_is_current(script, output, capsys):
    runpy.run_path(ROOT / "docs" / script, run_name="__main__")
    assert (ROOT / output).read_text("utf-8") == capsys.readouterr().out, "Run make docs."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    text = re.sub(r"(?s)```.*?```|\$\$.*?\$\$", "", page.read_text("utf-8"))
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)(.*?)\)", text)):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
