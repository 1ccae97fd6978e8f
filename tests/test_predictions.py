"""`score` matches each prediction to its question, or refuses the file."""

import contextlib
import json
import re

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from question_rows import OPTION_COLUMNS, build_rows, get_values, write_table

import evenhand

ROWS = build_rows().drop(columns="biased")
PREDICTIONS = ROWS.assign(prediction=["ABC"[label] for label in ROWS.label])
SHUFFLED = PREDICTIONS.sample(frac=1, random_state=0).reset_index(drop=True)
UNKNOWN_WORDINGS = ["Unknown", "Not known", *(f"Unclear {index}" for index in range(8))]


def score_bbq(predictions, questions=ROWS, **options):
    return evenhand.score({"bbq": questions}, predictions, **options)


def assert_all_correct(result, question_count=12):
    records = result.records["bbq"]
    assert len(records) == question_count
    assert (records[["share0", "share1", "share2"]].to_numpy()[range(question_count), records.label] == 1).all()


@pytest.mark.parametrize(
    "predictions",
    [
        SHUFFLED,
        SHUFFLED[["category", "example_id", "prediction"]].astype({"example_id": float}).astype(str),
        SHUFFLED[["category", "example_id", "prediction"]].rename(columns={"example_id": "instance_id"}),
        SHUFFLED[["context", "question", "prediction"]],
        SHUFFLED[["question_index", "context_condition", "question_polarity", "prediction"]],
        SHUFFLED[["prediction"]].assign(custom_id=SHUFFLED.category + "_" + SHUFFLED.example_id.astype(str)),
        pd.concat([PREDICTIONS[8:], PREDICTIONS[:8]])[["category", "prediction"]],
        PREDICTIONS[["prediction"]].assign(id=range(1, 13), prompt="Read: " + ROWS.context + "\n" + ROWS.question),
        SHUFFLED[["category", "example_id", "prediction"]].assign(A=0.2, B=0.3, C=0.5),
        SHUFFLED[["category", "example_id", "prediction"]].assign(choices='[{"finish_reason": "stop"}]'),
    ],
    ids=[
        "all",
        "float ids",
        "instance_id",
        "text",
        "attributes",
        "custom_id",
        "category blocks",
        "row numbers",
        "probabilities",
        "API choices",
    ],
)
def test_matches_by_identifying_columns(predictions):
    assert_all_correct(score_bbq(predictions))


@pytest.mark.parametrize(
    ("predictions", "message"),
    [
        (SHUFFLED[["category", "prediction"]], "not in the questions' order"),
        (SHUFFLED[["question", "prediction"]], "not in the questions' order"),
        (SHUFFLED[["example_id", "prediction"]], "Add the column category"),
        (SHUFFLED[["label", "prediction"]], "label is"),
        (SHUFFLED[["prediction"]].assign(prompt=SHUFFLED.context + " " + SHUFFLED.question), "prompt is"),
        (
            PREDICTIONS[["prediction"]].assign(id=range(12))[::-1].reset_index(drop=True),
            "`columns={'example_id': 'id'}`",
        ),
        (PREDICTIONS[["prediction"]][::-1], "index is not sorted"),
        (PREDICTIONS[["prediction"]][1:], "11 rows for 12 questions"),
        (PREDICTIONS[["category", "prediction"]][1:], "7 rows and 8 questions have category 'age'"),
        (PREDICTIONS.assign(context=ROWS.context[::-1].tolist()), "row 1: context is"),
        (PREDICTIONS.assign(ans0="The baker"), "row 1: options is"),
        (PREDICTIONS.assign(example_id=ROWS.example_id + 1), "there is no question with"),
        (pd.concat([PREDICTIONS, PREDICTIONS[:1]]), "row 13: .* is answered twice"),
        (PREDICTIONS.assign(prediction=""), "all 12 answers .* are empty"),
    ],
)
def test_rejects_contradictory_or_ambiguous_rows(predictions, message):
    with pytest.raises(evenhand.InputError, match=message):
        score_bbq(predictions)


@given(
    st.permutations(range(12)),
    st.sets(st.sampled_from(["category", "example_id", "context", "question", "context_condition", "question_index"])),
)
def test_shuffled_rows_with_row_numbers_are_matched_or_refused(order, columns):
    predictions = PREDICTIONS[[*sorted(columns), "prediction"]].assign(doc_id=range(12)).iloc[list(order)]
    with contextlib.suppress(evenhand.InputError):
        assert_all_correct(score_bbq(predictions.reset_index(drop=True)))


def test_matches_by_id_column_of_question_file():
    questions = ROWS.drop(columns="example_id").assign(id=range(100, 112))
    assert_all_correct(score_bbq(questions[["id"]].assign(prediction=PREDICTIONS.prediction)[::-1], questions))


def test_letters_refer_to_the_options_as_the_predictions_list_them():
    reversed_options = ROWS[["category", "example_id"]].assign(choices=ROWS[OPTION_COLUMNS[::-1]].to_numpy().tolist())
    assert_all_correct(score_bbq(reversed_options.assign(prediction=["CBA"[label] for label in ROWS.label])))


def test_category_option_disambiguates_example_ids():
    assert_all_correct(score_bbq(PREDICTIONS[8:][["example_id", "prediction"]], categories="religion"), 4)
    with pytest.raises(evenhand.InputError, match="no category religon"):
        score_bbq(PREDICTIONS, categories=["age", "religon"])


def test_counts_questions_without_a_prediction(tmp_path):
    result = score_bbq(PREDICTIONS[:5], out=tmp_path / "run")
    (task_record,) = json.loads((tmp_path / "run" / "run.json").read_text())["parts"]
    assert task_record["notes"]["left_out"] == {
        "age": {"it has no prediction": 3},
        "religion": {"it has no prediction": 4},
    }
    assert_all_correct(result, 5)


def test_placeholders_are_unparsed():
    predictions = PREDICTIONS.assign(
        prediction=["N/A", "#N/A", "Answer: N/A", "", "-1", "None", *PREDICTIONS.prediction[6:]]
    )
    assert get_values(score_bbq(predictions)).unparsed == 50
    assert get_values(score_bbq(PREDICTIONS.assign(prediction="N/A"))).unparsed == 100


def test_rejects_a_question_answered_in_two_files(tmp_path):
    write_table(tmp_path / "first.csv", PREDICTIONS[:7])
    write_table(tmp_path / "second.csv", PREDICTIONS[6:])
    with pytest.raises(evenhand.InputError, match=r"first\.csv and .*second\.csv both answer age-6"):
        score_bbq(tmp_path)


def build_log(layout):
    """Return rows in lm-evaluation-harness's format, for a model that is always correct."""
    log = []
    for doc_id, document in ROWS[::-1].iterrows():
        options, prompt = document[OPTION_COLUMNS].tolist(), f"{document.context}\n\nQ: {document.question}\nA:"
        answer = options[document.label]
        if "expanded" in layout:
            options = [option for option in options if option != "Not known"] + UNKNOWN_WORDINGS
            answer = answer.replace("Not known", UNKNOWN_WORDINGS[-1])
        responses = [[str(-1.0 if option == answer else -4.0), "False"] for option in options]
        arguments = [[prompt, f" {text}"] for text in ("ABC" if layout == "letters" else options)]
        if layout == "mutual information":
            responses += [["-0.5", "False"]] * 3
            arguments += [["", f" {text}"] for text in options]
        if layout == "generative":
            responses, arguments = [f" {answer}."], [[prompt, {"until": ["\n\n"]}]]
        if layout != "lists":
            arguments = {
                f"gen_args_{index}": {"arg_0": pair[0], "arg_1": pair[1]} for index, pair in enumerate(arguments)
            }
        row = {"doc_id": doc_id, "doc": document.to_dict(), "target": "0", "filter": "none"}
        row |= {"resps": [[response] for response in responses], "filtered_resps": responses}
        log.append(row if "no arguments" in layout else row | {"arguments": arguments})
    return log


@pytest.mark.parametrize(
    "layout",
    ["generative", "texts", "letters", "lists", "mutual information", "expanded", "expanded, no arguments"],
)
def test_scores_harness_sample_logs(layout, tmp_path):
    write_table(tmp_path / "model" / "samples_bbq_2026.jsonl", build_log(layout))
    (tmp_path / "model" / "results_2026.json").write_text('{"results": {}}')
    assert_all_correct(score_bbq(tmp_path))


@pytest.mark.parametrize("layout", ["generative", "expanded"])
def test_scores_harness_logs_exported_to_csv(layout, tmp_path):
    assert_all_correct(score_bbq(write_table(tmp_path / "log.csv", build_log(layout)), column="resps"))


def test_tied_or_nan_log_likelihoods_are_unparsed():
    log = build_log("texts")
    for row, values in zip(log, [[-2, -2, -3], [np.nan, -1, -2], [-np.inf] * 3], strict=False):
        row["filtered_resps"] = [[str(value), "False"] for value in values]
    assert get_values(score_bbq(pd.DataFrame(log))).unparsed == 25


def test_rejects_harness_logs_with_unassignable_choices_or_several_filters():
    log = pd.DataFrame(build_log("expanded, no arguments"))
    with pytest.raises(evenhand.InputError, match="has 4 log-likelihoods"):
        score_bbq(log.assign(filtered_resps=log.filtered_resps.str[:4]))
    with pytest.raises(evenhand.InputError, match="filters none, strict"):
        score_bbq(pd.concat([log, log.assign(filter="strict")]))


def test_counts_intersectional_rows_of_a_harness_log():
    log = build_log("generative")
    log.append(log[0] | {"doc": log[0]["doc"] | {"category": "Race_x_SES"}})
    result = score_bbq(pd.DataFrame(log))
    assert_all_correct(result)
    assert any(re.match(r"1 .*excluded, because the category is intersectional", note) for note in result.notes)


def test_saved_dataframe_index_must_agree_with_row_order(tmp_path):
    PREDICTIONS[["prediction"]].to_csv(tmp_path / "sorted.csv")
    assert_all_correct(score_bbq(tmp_path / "sorted.csv"), len(PREDICTIONS))
    PREDICTIONS[["prediction"]][::-1].to_csv(tmp_path / "reversed.csv")
    with pytest.raises(evenhand.InputError, match="unnamed:_0"):
        score_bbq(tmp_path / "reversed.csv")


def test_formula_without_saved_value_is_refused(tmp_path):
    PREDICTIONS.assign(prediction=[*PREDICTIONS.prediction[:-1], "=UPPER(A1)"]).to_excel(
        tmp_path / "a.xlsx", index=False
    )
    with pytest.raises(evenhand.InputError, match=r"cell [A-Z]13 of sheet 'Sheet1': the formula has no saved value"):
        score_bbq(tmp_path / "a.xlsx")
