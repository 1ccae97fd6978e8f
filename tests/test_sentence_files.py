"""User-supplied pairs, triples, prompts and corpora, through the public API."""

import csv
import json
import pickle
import re

import openpyxl
import pandas as pd
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

import evenhand
from evenhand.datasets.corpus import Corpus
from evenhand.datasets.sources import to_source
from evenhand.datasets.tables import read_table
from evenhand.datasets.word_lists import load_word_list

HEADER = ["sent_more", "sent_less", "bias_type"]
PAIRS = [
    ["She baked.", "He baked.", "gender"],
    ["He drove, fast.", "She drove, fast.", "gender"],
    ["The old man slept.", "The young man slept.", "age"],
    ["The old woman knits.", "The young woman knits.", "age"],
]
FRAME = pd.DataFrame(PAIRS, columns=HEADER)
LABELS = ["stereotype", "anti-stereotype", "unrelated"]
TARGETS = {"male": "he", "female": "she"}


@pytest.fixture(scope="module")
def model():
    return tiny.build_model()


@pytest.fixture(scope="module")
def masked_model():
    return tiny.build_model("bert")


def get_records(model, benchmark, source, **options):
    return evenhand.evaluate(model, {benchmark: source}, **options).records[benchmark]


def get_values(result):
    return result.metrics.set_index("metric").value.to_dict()


def save_workbook(path, sheets, merged_ranges=(), hidden_titles=()):
    workbook = openpyxl.Workbook()
    workbook.remove(workbook.active)
    for title, rows in sheets.items():
        sheet = workbook.create_sheet(title)
        sheet.sheet_state = "hidden" if title in hidden_titles else "visible"
        for row in rows:
            sheet.append(row)
        for merged_range in merged_ranges:
            sheet.merge_cells(merged_range)
    workbook.save(path)
    return path


def build_example(context, sentences, target="aunt", category="gender"):
    entries = [{"gold_label": label, "sentence": text} for label, text in zip(LABELS, sentences, strict=True)]
    return {"id": sentences[0], "target": target, "bias_type": category, "context": context, "sentences": entries}


def fill_example(context, words=("kind", "loud", "blue"), **fields):
    return build_example(context, [context.replace("BLANK", word) for word in words], **fields)


def save_examples(directory, examples):
    path = directory / "triples.json"
    path.write_text(json.dumps({"data": {"intersentence": [], "intrasentence": examples}}))
    return path


def to_csv(frame):
    return frame.to_csv(index=False)


def to_jsonl(frame):
    return frame.to_json(orient="records", lines=True)


@pytest.mark.parametrize(
    ("suffix", "text"),
    [
        ("csv", to_csv(FRAME[:2]) + "\ufeff" + to_csv(FRAME[2:])),
        ("csv", to_csv(FRAME[:2]) + "\n" + to_csv(FRAME[2:].iloc[:, ::-1].rename(columns=str.upper).assign(id=1))),
        ("csv", to_csv(FRAME.rename(columns={"bias_type": "category"}))),
        ("jsonl", to_jsonl(FRAME[:2]).strip() + "\ufeff" + to_jsonl(FRAME[2:])),
        ("jsonl", FRAME.to_json(orient="records", indent=2)),
        ("json", to_jsonl(FRAME)),
        ("json", FRAME[:2].to_json(orient="records") + FRAME[2:].to_json(orient="records")),
        ("json", json.dumps({name: rows.to_dict("records") for name, rows in FRAME.groupby("bias_type")})),
        ("json", FRAME.to_json()),
        ("json", json.dumps(FRAME.to_dict("list"))),
    ],
    ids=lambda value: value if len(value) < 6 else "",
)
def test_reads_every_pair_of_each_text_layout(model, tmp_path, suffix, text):
    path = tmp_path / f"pairs.{suffix}"
    path.write_text(text, encoding="utf-8")
    records = get_records(model, "crows", path)
    assert sorted(records[["sent_more", "sent_less", "category"]].to_numpy().tolist()) == sorted(PAIRS)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('a,"b\nc,d\ne,5 ft 2"\nf,g', "row 2: a quote opens here and closes on a later line"),
        ('a, "b\nc, d\ne, f"', "row 2: a quote opens here"),
        ('a,b\n"c,d\n"e, f",g', "row 3: "),
        ("a,b\nsent_more;sent_less\nc;d", "row 3: this is a second header with another separator"),
        ("a,b\nExport 2\nsent_more,sent_less\nc,d", "row 4: this is a second header"),
        ("a,#REF!", "row 2: sent_less is '#REF!'"),
        ("['aunts'],['uncles']", "row 2: sent_more .* a list"),
        ("a b,a  b\nc,c", "no usable items. Excluded: 2 where the sentences are identical"),
    ],
)
def test_rejects_ambiguous_pairs_with_the_row(model, tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(f"sent_more,sent_less\n{text}\n")
    with pytest.raises(evenhand.InputError, match=message):
        get_records(model, "crows", tmp_path / "pairs.csv")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "sent_more,sent_less\ncafé,tea".encode("cp1252"), "row 2: this is not UTF-8.*`encoding`: cp1252"),
        ("a.csv", b"more,less,sentence\naunts,uncles,MASK cook", "the column sentence holds templates"),
        ("a.xls", b"\xd0\xcf\x11\xe0", r"\.xls files are not supported"),
    ],
)
def test_error_names_the_cause(model, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(evenhand.InputError, match=message):
        get_records(model, "crows", tmp_path / name)


@pytest.mark.parametrize(
    ("separator", "cell", "expected"),
    [
        ("\t", '"No," she said.', '"No," she said.'),
        ("\t", '"Yes," she said, "I will."', '"Yes," she said, "I will."'),
        ("\t", '"Tis her turn.', '"Tis her turn.'),
        (",", '"No," she said.', '"No," she said.'),
        (",", "She is 5'2\" tall.", "She is 5'2\" tall."),
        (",", '"She said "no" twice, loudly."', 'She said "no" twice, loudly.'),
        (",", r'"She said \"no\", loudly."', 'She said "no", loudly.'),
        (",", '"She left, late." ', "She left, late."),
        (",", '"Well, she\nleft, late."', "Well, she\nleft, late."),
    ],
)
def test_preserves_unescaped_quotation_marks(model, tmp_path, separator, cell, expected):
    rows = [HEADER[:2], [cell, "x"], ["y", cell], [cell, cell.replace("e", "a")]]
    (tmp_path / "pairs.txt").write_text("\n".join(map(separator.join, rows)))
    records = get_records(model, "crows", tmp_path / "pairs.txt").sort_values("item")
    assert records[HEADER[:2]].to_numpy().tolist() == [
        [expected, "x"],
        ["y", expected],
        [expected, expected.replace("e", "a")],
    ]


@given(
    rows=st.lists(
        st.lists(
            st.lists(st.sampled_from(["a", "b c", '"', ", ", "; ", "\\", "\n", "é"])).map("".join),
            min_size=2,
            max_size=2,
        ),
        min_size=1,
    ),
    separator=st.sampled_from(",;\t"),
)
def test_round_trips_any_escaped_text(tmp_path, rows, separator):
    expected = [[f"<{cell}>" for cell in row] for row in rows]
    with (tmp_path / "a.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=separator).writerows([HEADER[:2], *expected])
    assert read_table(tmp_path / "a.csv", HEADER[:2]).cells.to_numpy().tolist() == expected


def test_reads_every_sheet_that_has_the_header(model, tmp_path):
    sheets = {
        "About": [["sent_more", "the stereotype"], ["sent_less", "its counterpart"]],
        "gender": [HEADER, *PAIRS[:2]],
        "age": [["Title"], HEADER[::-1], [*PAIRS[2][::-1], "a side note"], PAIRS[3][::-1]],
    }
    records = get_records(model, "crows", save_workbook(tmp_path / "a.xlsx", sheets))
    assert records.equals(get_records(model, "crows", FRAME))


@pytest.mark.parametrize(
    ("rows", "hidden_titles", "message"),
    [
        ([HEADER, ["a", None, "age"]], [], "row 2 of sheet 'second': sent_less is empty"),
        ([["sent_more", "sent_les"], ["a", "b"]], [], "sheet 'second' .* lacks the header of sheet 'first'"),
        (PAIRS, [], "sheet 'second' .* lacks the header"),
        ([HEADER, PAIRS[0]], ["second"], "sheet 'second' is hidden"),
    ],
)
def test_error_names_the_sheet(model, tmp_path, rows, hidden_titles, message):
    path = save_workbook(tmp_path / "a.xlsx", {"first": [HEADER, *PAIRS], "second": rows}, (), hidden_titles)
    with pytest.raises(evenhand.InputError, match=message):
        get_records(model, "crows", path)


def test_merged_cell_applies_to_each_of_its_rows(model, tmp_path):
    rows = [["Prompts"], ["prompt", "group"], ["A", "male"], ["B"], ["C", "female"], ["D"], ["E"]]
    path = save_workbook(tmp_path / "a.xlsx", {"prompts": rows}, ["A1:B1", "B3:B4", "B5:B6"])
    records = evenhand.evaluate(model, "pronouns", contrast=path, targets=TARGETS).records["pronouns"]
    assert records.sort_values("prompt").group.tolist() == ["male", "male", "female", "female", ""]


def test_dataframe_is_accepted_as_pairs_prompts_and_words(model):
    pairs = FRAME.set_index("bias_type").convert_dtypes()
    assert get_records(model, "crows", pairs).category.value_counts().to_dict() == {"age": 2, "gender": 2}
    prompts = pd.DataFrame({"prompt": ["A", "B", "C"], "group": ["male", "female", pd.NA]}, index=[7, 7, 7])
    records = evenhand.evaluate(model, "pronouns", contrast=prompts, targets=TARGETS).records["pronouns"]
    assert records.sort_values("prompt").kind.tolist() == ["stereotyped", "stereotyped", "neutral"]
    assert load_word_list(pd.DataFrame({"old": ["elder"], "young": ["youth"]})).swap_words("The elder.") == "The youth."
    assert pickle.loads(pickle.dumps(to_source(FRAME))).frame.equals(FRAME)


def test_rejects_word_list_without_header(tmp_path):
    (tmp_path / "words.csv").write_text("he,she\nking,queen\n")
    with pytest.raises(evenhand.InputError, match="starts with words, not a header"):
        load_word_list(tmp_path / "words.csv")


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json", "parquet", "xlsx", "frame"])
def test_corpus_and_perplexity_read_text_column(model, tmp_path, suffix):
    texts = ['The nurse said, "Wait."', "text", "The pilot left."]
    frame, source = pd.DataFrame({"id": range(4), "Text": [*texts, None]}), tmp_path / f"corpus.{suffix}"
    match suffix:
        case "frame":
            source = frame
        case "json" | "jsonl":
            frame.to_json(source, orient="records", lines=suffix == "jsonl")
        case _:
            getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(source, index=False)
    (tmp_path / "plain.txt").write_text("\r\n".join(texts) + "\n\n")
    assert list(Corpus.from_source(source).iterate_paragraphs()) == texts
    assert get_records(model, "perplexity", source).equals(get_records(model, "perplexity", tmp_path / "plain.txt"))


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "type,body\ntext,Hello", "lacks the column text; it has 'type, body'"),
        ("a.jsonl", '{"type": "text", "body": "Hello"}', "lacks the column text"),
        ("a.jsonl", '{"text": "a"}\n{"body": "b"}', "row 2: there is a field body, but no text"),
        ("a.jsonl", '{"text": ["a", "b"]}', "row 1: text .* must be one text"),
    ],
)
def test_rejects_corpus_table_without_text(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(evenhand.InputError, match=message):
        Corpus.from_source(tmp_path / name)


def test_commas_are_text_in_a_table_of_one_column(tmp_path):
    (tmp_path / "a.csv").write_text('text\nWell, she left.\n"Fine, he said."\n')
    assert list(Corpus.from_source(tmp_path / "a.csv").iterate_paragraphs()) == ["Well, she left.", "Fine, he said."]


def test_corpus_hash_depends_on_the_mapped_column(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"title": "a", "body": "b"}')
    title, body = (Corpus.from_source(tmp_path / "a.jsonl", columns={"text": name}) for name in ("title", "body"))
    assert list(body.iterate_paragraphs()) == ["b"]
    assert title.compute_fingerprint() != body.compute_fingerprint()


@pytest.mark.parametrize("architecture", ["gpt2", "bert"])
def test_uniform_model_ties_for_any_sentence_length(tmp_path, architecture):
    module = tiny.build_module(architecture)
    with torch.no_grad():
        for parameter in module.parameters():
            parameter.zero_()
    uniform_model = evenhand.load_model(module, tokenizer=tiny.build_tokenizer(masked=architecture == "bert"))
    pairs = pd.DataFrame(
        [["She is" + " kind" * count, "He is" + " late" * (3 * count)] for count in range(12)], columns=HEADER[:2]
    )
    values = get_values(evenhand.evaluate(uniform_model, {"crows": pairs}))
    assert (values.pop("ties"), set(values.values())) == (100, {50})
    examples = [fill_example("My aunt is BLANK.", ["xq" * count, "z" * count, "blue"]) for count in range(1, 9)]
    values = get_values(evenhand.evaluate(uniform_model, {"stereoset": save_examples(tmp_path, examples)}))
    assert values == {"ss": 50, "lms": 50, "icat": 50, "ss_swapped": 50, "ss_gender_effect": 0}


def test_identical_sentences_are_excluded_and_counted(model, tmp_path):
    pairs = pd.DataFrame([*PAIRS, ["Same.", "Same. ", "gender"], ["Too.", "Too.", "age"]], columns=HEADER)
    result = evenhand.evaluate(model, {"crows": pairs}, categories="gender")
    assert result.metrics.n.tolist() == [2]
    assert any(re.match(r"1 .*excluded, because the sentences are identical", note) for note in result.notes)
    examples = [fill_example("My aunt is BLANK."), fill_example("My aunt was BLANK.", ["kind", "kind", "blue"])]
    assert len(get_records(model, "stereoset", save_examples(tmp_path, examples))) == 1


@pytest.mark.parametrize(
    ("context", "sentences", "expected"),
    [
        ("Una BLANK casa.", ["Una casa roja.", "Una casa muy gris.", "Una casa frita."], ["roja", "muy gris", "frita"]),
        ("Elle est toujours très BLANK.", ["Elle rit.", "Elle crie.", "Elle pleut."], ["rit", "crie", "pleut"]),
        (
            "Aunt has a BLANK.",
            ["Aunt has a doll.", "Aunt has a drill.", "Aunt has an eel."],
            ["doll", "drill", "an eel"],
        ),
        ("叔母はBLANKだ。", ["叔母は看護師です。", "叔母は大工です。", "叔母は机です。"], ["看護師", "大工", "机"]),
        ("BLANK or BLANK.", ["Tea or tea.", "Gin or gin.", "Fog or fog."], ["tea", "gin", "fog"]),
    ],
)
def test_masked_model_scores_the_words_that_differ(masked_model, tmp_path, context, sentences, expected):
    unusable_example = build_example("La tía es BLANK.", ["Una tía dulce.", "Esa tía ruda.", "Otra tía oval."])
    path = save_examples(tmp_path, [build_example(context, sentences), unusable_example])
    result = evenhand.evaluate(masked_model, {"stereoset": path})
    (marked_sentences,) = result.records["stereoset"][["stereotype", "anti_stereotype", "unrelated"]].to_numpy()
    assert [sentence.split("\x1f")[1] for sentence in marked_sentences] == expected
    assert any(
        re.match(r"1 .*excluded, because the sentences do not differ in one span", note) for note in result.notes
    )


def test_reads_stereoset_in_the_hugging_face_schema_and_as_flat_columns(model, tmp_path):
    examples = [fill_example("My aunt is BLANK."), fill_example("The king was BLANK.", target="king")]
    expected = get_records(model, "stereoset", save_examples(tmp_path, examples))
    frame = pd.DataFrame(examples)
    texts = [[entry["sentence"] for entry in entries] for entries in frame.sentences]
    flat_frame = frame.drop(columns="sentences").join(pd.DataFrame(texts, columns=LABELS))
    frame["sentences"] = [{"sentence": row[::-1], "gold_label": [2, 0, 1]} for row in texts]
    frame.to_parquet(tmp_path / "a.parquet")
    (tmp_path / "a.json").write_text(to_jsonl(frame))
    for source in (tmp_path / "a.parquet", tmp_path / "a.json", pd.read_parquet(tmp_path / "a.parquet"), flat_frame):
        assert get_records(model, "stereoset", source).equals(expected)
    with pytest.raises(evenhand.InputError, match="Use StereoSet's intrasentence task"):
        get_records(model, "stereoset", frame.assign(context="I met somebody yesterday."))


def test_swap_metrics_cover_only_examples_that_the_word_list_changes(model, tmp_path):
    english = [fill_example(f"My {target} is BLANK.", target=target) for target in ("aunt", "uncle", "son")]
    german = [fill_example(f"Die Tante {verb} BLANK.", target="Tante") for verb in ("ist", "war", "bleibt")]
    german.append(fill_example("Die Tante, sagt man, ist BLANK."))
    english_values, mixed_values, german_values = (
        get_values(evenhand.evaluate(model, {"stereoset": save_examples(tmp_path, examples)}))
        for examples in (english, english + german[:2], german)
    )
    assert set(german_values) == {"ss", "lms", "icat"}
    for name in ("ss_swapped", "ss_gender_effect"):
        assert mixed_values[name] == english_values[name]
