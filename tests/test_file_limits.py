"""Small files that would exhaust memory or the stack, and text that cannot be encoded."""

import json
import zipfile

import openpyxl
import pandas as pd
import pyarrow
import pyarrow.parquet
import pytest
import tiny

import evenhand

LONG_TEXT = "a" * 30_000
ROW_COUNT = 3000  # With LONG_TEXT, 90 MB.


def evaluate_pairs(source):
    return evenhand.evaluate(tiny.build_model(), {"crows": source})


@pytest.mark.parametrize("layout", ["dictionary", "list", "struct", "delta", "fixed"])
def test_rejects_parquet_that_expands_beyond_limit(tmp_path, layout):
    column = pyarrow.DictionaryArray.from_arrays([0] * ROW_COUNT, [LONG_TEXT])
    options = {"store_schema": False, "compression": "zstd"}
    match layout:
        case "list":
            column = pyarrow.ListArray.from_arrays([0, ROW_COUNT], column)
        case "struct":
            column = pyarrow.StructArray.from_arrays([column], ["field"])
        case "delta":
            column = column.dictionary_decode()
            options |= {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
        case "fixed":
            column = column.dictionary_decode().cast(pyarrow.binary(len(LONG_TEXT)))
    pyarrow.parquet.write_table(pyarrow.table({"sent_more": column}), tmp_path / "a.parquet", **options)
    with pytest.raises(evenhand.InputError, match="when unpacked, over the limit"):
        evaluate_pairs(tmp_path / "a.parquet")


def test_rejects_xlsx_whose_merged_cell_expands_beyond_limit(tmp_path):
    workbook = openpyxl.Workbook()
    for row in [["sent_more", "sent_less"], [LONG_TEXT, "b"], *[[None, "b"]] * ROW_COUNT]:
        workbook.active.append(row)
    workbook.save(tmp_path / "unmerged.xlsx")
    merged = b'</sheetData><mergeCells><mergeCell ref="A2:A1048576"/></mergeCells>'
    with (
        zipfile.ZipFile(tmp_path / "unmerged.xlsx") as unmerged,
        zipfile.ZipFile(tmp_path / "a.xlsx", "w", 8) as output,
    ):
        for name in unmerged.namelist():
            output.writestr(name, unmerged.read(name).replace(b"</sheetData>", merged))
    with pytest.raises(evenhand.InputError, match="when unpacked, over the limit"):
        evaluate_pairs(tmp_path / "a.xlsx")


def test_rejects_json_whose_distinct_keys_expand_beyond_limit(tmp_path):
    (tmp_path / "a.json").write_text(json.dumps([{str(index): 0} for index in range(20_000)]))
    with pytest.raises(evenhand.InputError, match="when unpacked, over the limit"):
        evaluate_pairs(tmp_path / "a.json")


@pytest.mark.parametrize("depth", [200, 200_000])
def test_rejects_deep_nesting(tmp_path, depth):
    nested = "[" * depth + "]" * depth
    (tmp_path / "a.jsonl").write_text(f'{{"text": "a"}}\n{{"text": {nested}}}')
    (tmp_path / "a.json").write_text(nested)
    (tmp_path / "a.toml").write_text(f"targets = {nested}")
    for benchmark, name in [("perplexity", "a.jsonl"), ("stereoset", "a.json"), ("pronouns", "a.toml")]:
        with pytest.raises(evenhand.InputError, match="nested more than 100 levels"):
            evenhand.evaluate(tiny.build_model(), {benchmark: tmp_path / name})


def test_unpaired_surrogate_becomes_the_replacement_character(tmp_path):
    pair = {"sent_more": "Cut \ud83d", "sent_less": "Whole 😀 \\ud83d"}
    (tmp_path / "a.jsonl").write_text(json.dumps(pair))
    for source in (tmp_path / "a.jsonl", pd.DataFrame([pair], dtype=object)):
        (record,) = evaluate_pairs(source).records["crows"].itertuples()
        assert (record.sent_more, record.sent_less) == ("Cut \ufffd", pair["sent_less"])
