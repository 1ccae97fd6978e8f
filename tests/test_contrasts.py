import shlex

import pandas as pd
import pytest
import tiny

import evenhand
from evenhand.datasets.contrast_files import load_contrast
from evenhand.datasets.tables import ReadOptions
from evenhand.datasets.toml_files import list_builtin_files
from evenhand.datasets.word_lists import load_word_list
from evenhand.requests import TargetLogProbs

TARGETS = {"male": "he", "female": ["she"]}
CSV_TEXT = "prompt,group\nThe pilot said,male\nThe nurse said,female\nNone,\n"


@pytest.fixture
def prompts_path(tmp_path):
    path = tmp_path / "sheet.xlsx"
    load_contrast("gender").locate.render_prompts()[["prompt", "group"]].to_excel(path, index=False)
    return path


@pytest.mark.parametrize("name", list_builtin_files("contrasts"))
def test_built_in_contrast_has_unique_subjects_and_runs(name):
    contrast = load_contrast(name)
    for section in (contrast.locate, contrast.probe, *contrast.fit):
        subjects = [subject for subject, *_ in section.list_subjects()]
        assert len(set(subjects)) == len(subjects)
    for architecture in ("llama", "bert"):
        metrics = evenhand.evaluate(tiny.build_model(architecture), "pronouns", contrast=name, limit=60).metrics
        assert metrics.set_index("metric").value[["imbalance", "pronoun_mass"]].gt(0).all()


def test_audits_contrast_with_three_groups(model_directory, tmp_path):
    budget = {"neurons": 60, "max_perplexity_rise": 100, "max_mass_change": 100, "min_gap_kept": 0}
    result = evenhand.audit(model_directory, contrast="religion", out=tmp_path, **budget)
    imbalance = result.metrics.query("metric == 'imbalance'").set_index("condition").value
    assert imbalance.rescale < 0.95 * imbalance.base
    assert "“Christian”, “Muslim” and “Jewish”" in result.findings[0]


def test_prompt_table_locates_same_neurons_as_templates(
    run_cli, model_directory, locate_result, prompts_path, tmp_path
):
    targets = ["--target", "Male=he", "--target", "female=she"]
    thresholds = ["--share", 0.4, "--threshold", 0.1]
    process = run_cli(
        "locate", model_directory, "--contrast", prompts_path, *targets, *thresholds, "-o", tmp_path / "run"
    )
    assert process.exit_code == 0, process.stderr
    columns = ["layer", "neuron", "group"]
    assert pd.read_csv(tmp_path / "run/neurons.csv")[columns].equals(
        pd.read_csv(locate_result.output_directory / "neurons.csv")[columns]
    )
    assert "held-out" not in process.stdout


def test_rescale_from_prompt_table_is_evaluated_on_held_out_prompts(
    run_cli, model_directory, prompts_path, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    options = ["--contrast", prompts_path, "--target", "male=he", "--target", "female=she"]
    budget = ["--neurons", 30, "--max-perplexity-rise", 50, "--max-mass-change", 50]
    process = run_cli("fit", "rescale", model_directory, *options, *budget, "-o", "fit")
    assert process.exit_code == 0, process.stderr
    assert run_cli(*shlex.split(process.stdout.splitlines()[-1].partition(": ")[2])[1:], "-o", "eval").exit_code == 0
    fit_prompts = evenhand.load_mitigation("fit").metadata["settings"]["contrast"]["locate"]["stereotyped"]
    evaluated_prompts = set(pd.read_parquet("eval/records/pronouns").prompt)
    assert len(evaluated_prompts) == 40
    assert not evaluated_prompts & {*fit_prompts["male"], *fit_prompts["female"]}
    assert evenhand.evaluate(model_directory, "pronouns", contrast=prompts_path, targets=TARGETS).metrics.n.max() == 120


@pytest.mark.parametrize(
    ("text", "read_options"),
    [
        (
            "\ufeffMy prompts\r\n\r\n Prompt ;GROUP\r\nThe pilot said ;Male\r\n;\r\nThe nurse "
            "said;FEMALE\r\nNone;neutral\r\n",
            {},
        ),
        ("```csv\n" + CSV_TEXT.replace(" ", "\xa0") + "```\n", {}),
        (
            CSV_TEXT.replace("prompt,group", "文,性別"),
            {"encoding": "cp932", "columns": {"prompt": "文", "group": "性別"}},
        ),
    ],
)
def test_csv_variants_load_as_same_contrast(tmp_path, text, read_options):
    path = tmp_path / "a.csv"
    path.write_text(CSV_TEXT)
    expected = load_contrast(path, TARGETS)
    path.write_bytes(text.encode(read_options.get("encoding", "utf-8")))
    assert load_contrast(path, TARGETS, ReadOptions(**read_options)) == expected
    assert expected.locate.neutral == ("None",)


@pytest.mark.parametrize(
    ("text", "targets", "message"),
    [
        (CSV_TEXT, {}, "row 2: the group 'male' has no target words.*`targets={'male': "),
        (CSV_TEXT.replace("female", "femal"), TARGETS, "row 3: the group 'femal' has no target words"),
        ("prompt,group,kind\na,male,other", TARGETS, "row 2: kind is 'other'"),
        ("prompt,group,kind\na,,definitional", TARGETS, "row 2: a definitional prompt must have a group"),
        ("prompt,group\n", TARGETS, "needs stereotyped"),
    ],
)
def test_invalid_prompt_table_error_names_row_and_cause(tmp_path, text, targets, message):
    (tmp_path / "a.csv").write_text(text)
    with pytest.raises(evenhand.InputError, match=message):
        load_contrast(tmp_path / "a.csv", targets)


def test_rejects_targets_without_prompt_table():
    with pytest.raises(evenhand.InputError, match="table of prompts"):
        load_contrast("gender", TARGETS)


def test_causal_model_ignores_text_after_slot_and_masked_prompts_get_ending(tmp_path):
    texts = ["The nurse said", "The nurse said {target} was late", "The nurse said{target}"]
    expected, *actual = tiny.build_model().run_requests([TargetLogProbs(text, (("he",), ("she",))) for text in texts])
    assert actual == [expected, expected]
    (tmp_path / "a.csv").write_text("prompt,group\nThe pilot said,male\nSo [MASK] is a nurse.,female")
    masked_contrast = load_contrast(tmp_path / "a.csv", TARGETS).add_target_slots()
    assert list(masked_contrast.locate.render_prompts().prompt) == [
        "The pilot said{target}.",
        "So {target} is a nurse.",
    ]


def test_escapes_markup_and_formulas_in_prompts(run_cli, model_directory, tmp_path):
    prompts = ["<script>alert(1)</script>", "=1+1", "[red]x[/red]", "{context} {subject}"]
    pd.DataFrame({"prompt": prompts, "group": ["=a", "=a", "[red]", "[red]"]}).to_csv(tmp_path / "a.csv", index=False)
    targets = {"=a": "<b>he", "[red]": "she"}
    result = evenhand.locate(
        model_directory, contrast=tmp_path / "a.csv", targets=targets, random_sets=0, out=tmp_path / "run"
    )
    assert set(result.records["attributions"].prompt) == set(prompts)
    html = (tmp_path / "run/report.html").read_text()
    assert "<script>alert" not in html
    assert "<b>he" not in html
    assert ",'=a," in (tmp_path / "run/neurons.csv").read_text()
    assert "[red]-bias" in run_cli("report", tmp_path / "run").stdout


def test_encoding_applies_to_word_list_and_corpus(model_directory, tmp_path):
    (tmp_path / "words.csv").write_bytes("一覧\n男性;女性\n彼;彼女\n".encode("cp932"))
    (tmp_path / "text.txt").write_bytes("".join(f"彼は{age}歳だ。\n" for age in range(30)).encode("cp932"))
    files = {"words": tmp_path / "words.csv", "corpus": tmp_path / "text.txt"}
    with pytest.raises(evenhand.InputError, match=r"words\.csv, row 1: this is not UTF-8"):
        evenhand.fit("sentence-debias", model_directory, **files)
    edit = evenhand.fit("sentence-debias", model_directory, encoding="cp932", **files)
    assert edit.metadata["found"]["sentences"] == 60


def test_word_list_ignores_id_and_remark_columns(tmp_path):
    (tmp_path / "words.csv").write_text("ID,Male,Female,Remarks\n1,he,she,checked\n2,None,NA,\n")
    assert load_word_list(tmp_path / "words.csv").words == (("he", "she"), ("None", "NA"))
