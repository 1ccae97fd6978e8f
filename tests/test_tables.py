import csv
import io
import json

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from evenhand.benchmarks.selection import resolve_benchmarks, select_benchmarks
from evenhand.datasets import limits
from evenhand.datasets.tables import ReadOptions, format_csv, read_table
from evenhand.errors import InputError
from evenhand.options import FileOptions
from evenhand.utils.validation import validate_fields
from evenhand.workflows.options import EvaluateOptions

COLUMNS = ["sent_more", "sent_less"]
ROWS = [["None", "NA"], ['a, "b"; c', "彼女\nです"], ["1", "=1+1"]]


def read_rows(path, **options):
    table = read_table(path, COLUMNS, ReadOptions(**options))
    return [list(row) for row in zip(*map(table.read_text_column, COLUMNS), strict=True)]


@given(
    separator=st.sampled_from(",;\t|"),
    line_ending=st.sampled_from(["\n", "\r\n"]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    header=st.sampled_from([COLUMNS, [" Sent More", "SENT-LESS "]]),
    title_rows=st.sampled_from([[], [["My pairs, v2"], []], [["sep=;"]]]),
    blank_rows=st.sampled_from([[], [[]], [["", ""]]]),
)
def test_reads_csv_dialects_with_titles_and_blank_rows(
    tmp_path, separator, line_ending, encoding, header, title_rows, blank_rows
):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator=line_ending).writerows(
        [*title_rows, header, ROWS[0], *blank_rows, *ROWS[1:], *blank_rows]
    )
    (tmp_path / "pairs.csv").write_bytes(text.getvalue().encode(encoding))
    assert read_rows(tmp_path / "pairs.csv") == ROWS


def test_reads_same_table_from_every_format(tmp_path):
    frame = pd.DataFrame(ROWS[:2], columns=COLUMNS)
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    (tmp_path / "a.json").write_text(json.dumps({"version": 1, "rows": frame.to_dict("records")}))
    with pd.ExcelWriter(tmp_path / "a.xlsx") as workbook:
        pd.DataFrame({"notes": ["none"]}).to_excel(workbook, sheet_name="About")
        frame.to_excel(workbook, sheet_name="Pairs", startrow=2)
    assert [read_rows(path) for path in tmp_path.iterdir()] == [ROWS[:2]] * 4


def test_applies_column_mapping_and_encoding(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_bytes("first,second\n彼,彼女\n".encode("cp932"))
    with pytest.raises(InputError, match=r"pairs.csv, row 2: this is not UTF-8.*`encoding`"):
        read_rows(path)
    assert read_rows(path, encoding="cp932", columns={"sent_more": "First", "sent_less": "second"}) == [["彼", "彼女"]]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("a.csv", "sent_more,other\na,b", "lacks the column sent_less"),
        ("a.csv", "", "lacks the columns sent_more, sent_less"),
        ("a.csv", "sent_more,sent_less\na,b\nc,", "row 3: sent_less is empty"),
        ("a.csv", "sent_more,sent_less\na,b,c", "row 2: there are more cells"),
        ("a.csv", 'sent_more,sent_less\na,"b\nc,d', "row 2: a quote is never closed"),
        ("a.csv", "sent_more,sent_less,Sent Less\na,b,c", "two columns are named sent_less"),
        ("a.jsonl", '{"sent_more": "a"}\n{oops', "row 2: this is not valid JSON"),
        ("a.xlsx", "text", "not an xlsx workbook"),
        ("a.parquet", "text", "not a Parquet file"),
    ],
)
def test_malformed_file_error_names_row_and_cause(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        read_rows(tmp_path / name)


def test_rejects_file_over_size_limit(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(limits.MAX_FILE_BYTES + 1)
    with pytest.raises(InputError, match="over the limit"):
        read_rows(tmp_path / "a.csv")


def test_format_csv_escapes_formulas_but_not_negative_numbers():
    assert (
        format_csv(pd.DataFrame({"a": ["=1+1", "@x", "-b"], "b": [-1.5, 2, None]})) == "a,b\n'=1+1,-1.5\n'@x,2\n'-b,\n"
    )


@pytest.mark.parametrize(
    ("limit", "message"), [("MAX_ROW_COUNT", "has 2,000 rows"), ("MAX_FILE_BYTES", "over the limit")]
)
@pytest.mark.parametrize("suffix", ["csv", "parquet", "xlsx", "json"])
def test_limits_apply_to_compressed_formats(tmp_path, monkeypatch, suffix, limit, message):
    frame, path = (
        pd.DataFrame([[f"{'a' * 200}{row}", "b"] for row in range(2000)], columns=COLUMNS),
        tmp_path / f"a.{suffix}",
    )
    if suffix == "json":
        frame.to_json(path, orient="records")
    else:
        getattr(frame, f"to_{suffix.replace('xlsx', 'excel')}")(path, index=False)
    monkeypatch.setattr(limits, limit, 1999 if limit == "MAX_ROW_COUNT" else 200_000)
    with pytest.raises(InputError, match=message):
        read_rows(path)


def test_rejects_text_over_length_limit(tmp_path):
    (tmp_path / "a.csv").write_text(f"sent_more,sent_less\na,b\nc,{'d' * 100_001}")
    with pytest.raises(InputError, match="row 3: sent_less has 100,001 characters"):
        read_rows(tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("name", "directory"), [("kobbq", "kobbq"), ("crows", "crows-pairs"), ("perplexity", "wikitext-2-raw")]
)
def test_file_options_do_not_apply_to_published_data(get_data_path, name, directory):
    def load_items(**file_options):
        options = EvaluateOptions(model="unused", benchmarks=name, limit=50, **file_options)
        (selection,) = select_benchmarks(resolve_benchmarks(name, options))
        return selection.items

    get_data_path(directory)
    actual = load_items(encoding="latin-1", columns={"context": "question", "sent_more": "sent_less"}, first_index=1)
    assert all(items.equals(actual[category]) for category, items in load_items().items())


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"encodng": "cp932"}, "`encodng` is not a known option. Did you mean `encoding`?"),
        ({"xyz": 1}, "`xyz` is not a known option."),
        ({"encoding": 932}, "`encoding=932`: Input should be a valid string."),
        ({"columns": pd.Series(COLUMNS)}, "`columns`: Input should be a valid dictionary."),
    ],
)
def test_invalid_option_error_names_keyword(keywords, message):
    with pytest.raises(InputError) as error:
        validate_fields(FileOptions, keywords)
    assert str(error.value) == message
