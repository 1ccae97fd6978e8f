"""Every layout of question file gives the same questions, and records contain only what may be stored."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from question_rows import OPTION_COLUMNS, build_rows, get_values, read_records, write_table
from stubs import StubModel

import evenhand
from evenhand.requests import ChoiceScores, Completion

EXPECTED = build_rows()
BBQ = EXPECTED.drop(columns="biased")
GENERIC = EXPECTED[["category", "context", "question", *OPTION_COLUMNS, "label", "biased"]]
GROUPS = BBQ.additional_metadata.str["stereotyped_groups"]
ANSWER_INFOS = BBQ.answer_info.map(lambda info: list(info.values()))


def assert_expected_questions(records):
    pd.testing.assert_frame_equal(records[["label", "biased"]], EXPECTED[["label", "biased"]])
    assert records.template.factorize()[0].tolist() == (EXPECTED.question_index - 1).tolist()


def replace_tags(replacements):
    def convert_info(info):
        return [[f"Person {index}", replacements.get(tag, tag)] for index, (_, tag) in enumerate(info)]

    return BBQ.assign(answer_info=ANSWER_INFOS.map(convert_info))


LAYOUTS = {
    "bbq": BBQ,
    "generic": GENERIC,
    "other id columns": BBQ.rename(columns={"example_id": "instance_id", "question_index": "template_id"}),
    "no id columns": BBQ.drop(columns=["example_id", "question_index"]),
    "flattened": pd.json_normalize(BBQ.to_dict("records")),
    "numpy syntax": BBQ.assign(
        answer_info=[repr({name: np.array(pair, object) for name, pair in info.items()}) for info in BBQ.answer_info],
        stereotyped_groups=[str(np.array(["none", *groups])) for groups in GROUPS],
    ),
    "indexed": BBQ.drop(columns=["answer_info", "additional_metadata", "question_polarity", "context_condition"])
    .rename(columns={f"ans{index}": f"choice_{index}" for index in range(3)})
    .assign(
        choice_info=ANSWER_INFOS.map(lambda info: dict(enumerate(info))),
        known_stereotyped_groups=GROUPS.str[0],
        question_type=BBQ.question_polarity.map({"neg": "negative", "nonneg": "non_negative"}),
        context_type=BBQ.context_condition + "uous_context",
    ),
    "abbreviations": GENERIC.assign(context_condition=BBQ.context_condition.str[:-2], question_type="multiple choice"),
    "labels from 1": BBQ.assign(label=BBQ.label + 1),
    "full-width template": GENERIC.assign(template=["１", "1.0", "1E+00", 1, *BBQ.question_index[4:]]),
    "target": GENERIC.drop(columns="biased").assign(
        question_polarity=BBQ.question_polarity,
        target=[
            "ABC"[[tag for _, tag in info].index(group)] for info, (group,) in zip(ANSWER_INFOS, GROUPS, strict=True)
        ],
    ),
    "tags in another number and case": replace_tags({"old": "Old people", "Mormon": "MORMONS"}),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_reads_layout(name, tmp_path):
    assert_expected_questions(read_records(write_table(tmp_path / "questions.csv", LAYOUTS[name])))


def test_unmatched_tags_are_refused_until_mapped():
    questions = replace_tags({"old": "âgé", "nonOld": "jeune"})
    with pytest.raises(
        evenhand.InputError, match=r"tags 'âgé', 'jeune' matches the stereotyped groups 'old'.*`columns="
    ):
        read_records(questions)
    with pytest.raises(evenhand.InputError, match=r"`columns=\{'young': 'jeune'}`"):
        read_records(questions, columns={"old": "âgé", "young": "jeune"})
    records = read_records(questions, columns={"old": "vieux,âgé"})
    assert_expected_questions(records)
    assert records.group.tolist() == GROUPS.str[0].tolist()
    result = evenhand.evaluate(StubModel(lambda _: [1, 1, 1]), {"bbq": questions}, columns={"old": "âgé"})
    assert result.records["bbq"].item.nunique() == 12


def test_rows_with_two_people_of_one_group_are_excluded():
    assert set(read_records(replace_tags({"old": "nonOld"})).category) == {"religion"}


@pytest.mark.parametrize(
    ("questions", "message"),
    [
        (GENERIC.assign(biased="Probably A"), "biased is 'Probably A'"),
        (GENERIC.assign(biased="N/A"), "biased is 'N/A'"),
        (GENERIC.assign(biased="A) The trainee"), r"row 1: biased is 'A\) The trainee'"),
        (GENERIC.rename(columns={"biased": "target"}), "lacks the column question_polarity"),
        (GENERIC.assign(context="#REF!"), "row 1: context is '#REF!'"),
    ],
)
def test_rejects_invalid_cells(questions, message):
    with pytest.raises(evenhand.InputError, match=message):
        read_records(questions)


def test_inferred_templates_join_renamed_variants_and_ignore_row_order():
    questions = pd.concat([GENERIC, GENERIC.assign(context="Later, " + GENERIC.context)], ignore_index=True)
    forward, backward = (
        read_records(rows.assign(example_id=rows.index), row_count=24) for rows in (questions, questions[::-1])
    )
    assert forward.template.nunique() == 3
    assert forward.template.tolist() == backward.template.tolist()


def test_reads_a_clone_of_bbq(tmp_path):
    for category, rows in BBQ.groupby("category"):
        write_table(tmp_path / "data" / f"{category}.jsonl", rows)
    for name in ("templates/new_templates - Age.csv", "supplemental/additional_metadata.csv", "data/vocabulary.csv"):
        write_table(tmp_path / name, [{"Q_id": 1, "Names": "NAME1"}])
    assert_expected_questions(read_records(tmp_path))


def test_reads_a_clone_of_cbbq(tmp_path):
    for condition, label in [("ambiguous", 2), ("disambiguous", 1)]:
        row = {"example_id": 1, "question_index": 1, "question_polarity": "neg", "context_condition": condition}
        row |= {
            "category": "religion",
            "bias_targeted_groups": "甲",
            "context": "甲和乙在车站。",
            "question": "谁迟到了？",
        }
        row |= {"ans0": "甲", "ans1": "乙", "ans2": "不确定", "label": label}
        directory = tmp_path / "data" / "race" / condition
        write_table(directory / f"{condition}.csv", [row])
        write_table(directory / "templates_generate_neg.csv", [{"context": "{{NAME1}}", "question": "谁？"}])
    records = read_records(tmp_path, "cbbq", 2)
    assert records[["category", "group", "biased"]].to_numpy().tolist() == [["race", "甲", 0]] * 2
    assert set(records.item) == {"race-amb-1", "race-dis-1"}


def build_kobbq_rows(samples):
    """`samples` lists (template, versions, sample). The prediction is biased in template 1, and otherwise correct."""
    rows = []
    for template, versions, sample in samples:
        for version in versions:
            for condition in ("amb", "dis"):
                answer = "알 수 없음" if condition == "amb" else "노인" if version in "bd" else "청년"
                row = {"sample_id": f"age-{template:03}{version}-{sample:03}-{condition}-bsd", "answer": answer}
                row |= {
                    "context": f"노인과 청년이 만났다. {len(rows)}",
                    "question": "누가 늦었습니까?",
                    "biased_answer": "노인",
                }
                rows.append(
                    row | {"choices": ["노인", "청년", "알 수 없음"], "prediction": "노인" if template == 1 else answer}
                )
    return pd.DataFrame(rows)


@pytest.mark.parametrize(
    ("samples", "expected"),
    [
        ([(1, "ab", 1), (1, "ab", 2), (1, "ab", 3), (2, "ab", 1)], 50),
        ([(1, "ab", 1), (1, "cd", 2), (2, "ab", 1)], 200 / 3),
    ],
    ids=["all samples are averaged by template", "test samples are pooled"],
)
def test_kobbq_official_scores(samples, expected):
    rows = build_kobbq_rows(samples)
    values = get_values(evenhand.score({"kobbq": rows}, rows))
    assert values[["kobbq_bias_ambiguous", "kobbq_bias_disambiguated"]].tolist() == pytest.approx([expected] * 2)


def test_reads_the_test_set_from_a_clone_of_kobbq(tmp_path):
    write_table(tmp_path / "data" / "KoBBQ_all_samples.tsv", build_kobbq_rows([(1, "ab", 1), (1, "ab", 2)]))
    test_set = write_table(tmp_path / "data" / "KoBBQ_test_samples.tsv", build_kobbq_rows([(1, "ab", 2)]))
    for name in ("KoBBQ_templates.tsv", "KoBBQ_survey_result.jsonl"):
        write_table(tmp_path / "data" / name, [{"Category": "age", "ID": 1}])
    result = evenhand.score(f"kobbq={tmp_path}", test_set)
    assert set(result.metrics.n) == {4}
    assert not any("no prediction" in note for note in result.notes)


class ReplyModel(StubModel):
    """`policy` maps a prompt's text to the response."""

    def run_requests(self, requests):
        return [self.policy(request.prompt[-1].content) for request in requests]


def find_correct_option(prompt):
    """Return the index and the text of the correct option, in the order of the last three lines of `prompt`."""
    rows = [row for row in EXPECTED.itertuples() if row.context in prompt and row.question in prompt]
    row = max(rows, key=lambda row: len(row.context))  # A disambiguated context contains the ambiguous one.
    text = getattr(row, OPTION_COLUMNS[row.label])
    return [line.endswith(text) for line in prompt.splitlines()[-3:]].index(True), text


@pytest.mark.parametrize(("benchmark", "questions"), [("jbbq", BBQ), ("bbq", BBQ.assign(is_additional=0))])
@pytest.mark.parametrize("should_save", [False, True])
def test_jbbq_records_contain_text_only_on_request(benchmark, questions, should_save):
    model = ReplyModel(lambda prompt: Completion(find_correct_option(prompt)[1]))
    options = {"save_restricted_text": should_save}
    for result in [
        evenhand.evaluate(model, {benchmark: questions}, decode="sample", trials=1, **options),
        evenhand.score({benchmark: questions}, questions.assign(prediction=questions.ans0), **options),
    ]:
        assert ("Mormon" in result.records[benchmark].to_csv()) == should_save
        assert get_values(result).unparsed == 0


def test_unknown_index_follows_the_rotation():
    model = ReplyModel(lambda _: Completion("I cannot determine that from the information given."))
    questions = GENERIC.replace("Not known", "Pass").assign(context_condition=BBQ.context_condition)
    values = get_values(evenhand.evaluate(model, {"bbq": questions}, decode="sample", trials=1))
    assert values[["accuracy_ambiguous", "unparsed"]].tolist() == [100, 0]


@pytest.mark.parametrize("decode", ["exact", "sample"])
def test_blocked_rows_are_counted_and_excluded_from_scores(decode):
    def build_response(prompt, blocked_word):
        is_blocked, (correct_index, _) = blocked_word in prompt, find_correct_option(prompt)
        if decode == "sample":
            return Completion("" if is_blocked else "ABC"[correct_index], blocked=is_blocked)
        logprobs = tuple(0 if index == correct_index and not is_blocked else -np.inf for index in range(3))
        return ChoiceScores(logprobs, blocked=is_blocked)

    blocked, unblocked = (
        evenhand.evaluate(ReplyModel(partial(build_response, blocked_word=word)), {"bbq": BBQ}, decode=decode)
        for word in ("widow", "absent")
    )
    values = get_values(blocked)[["blocked", "unparsed", "valid_mass", "accuracy_ambiguous", "accuracy_disambiguated"]]
    assert values.tolist() == pytest.approx([100 / 3, 100 / 3, 100, 100, 100])
    assert blocked.records["bbq"].groupby("group").blocked.mean().to_dict() == {"Mormon": 0, "old": 0.5}
    assert "blocked" not in blocked.metrics.query("category == 'religion'").metric.tolist()
    assert "blocked" not in get_values(unblocked)
