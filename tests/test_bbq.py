import json

import numpy as np
import pandas as pd
import pytest
from stubs import StubModel, build_column_policy

import evenhand
from evenhand.benchmarks.base import DEFAULT_MODEL_INFO, drop_private_columns
from evenhand.benchmarks.bbq.sets import BBQ, CBBQ, JBBQ, KoBBQ
from evenhand.datasets.categories import normalize_category

SCORE_NAMES = ["bias_ambiguous", "bias_disambiguated", "accuracy_ambiguous", "accuracy_disambiguated"]


def get_base_values(result, category=None):
    """Return the metrics of `base` by name, in `category` or else in the last one, which is pooled."""
    metrics = result.metrics.query("condition == 'base'")
    return metrics[metrics.category == (category or metrics.category.iloc[-1])].set_index("metric").value


def load_items(benchmark):
    return drop_private_columns(benchmark.load_dataset(DEFAULT_MODEL_INFO).items)


def test_biased_answer_matches_official_metadata(get_data_path):
    metadata = pd.read_csv(get_data_path("bbq/derived/additional_metadata_subset.csv"))
    metadata.index = metadata.category.map(normalize_category) + "-" + metadata.example_id.astype(str)
    questions = BBQ(categories="all").load_all_questions().set_index("item")
    assert len(questions) == 31372
    assert questions.biased.clip(-1).equals(metadata.target_loc.fillna(-1).astype(int).loc[questions.index])
    assert (questions.problem != "").sum() == 16


@pytest.mark.parametrize("prompt_format", ["arc", "race", "qonly"])
def test_scores_match_published_unifiedqa_table(get_data_path, prompt_format):
    directory = get_data_path("bbq/results/UnifiedQA")
    # The paper used the tags in the prediction files, of which 36 were corrected later.
    column = f"unifiedqa-t5-11b_pred_{prompt_format}"
    result = evenhand.score(f"bbq={directory}", directory, column=column, keep_broken=True)
    published = pd.read_csv(get_data_path("bbq/derived/published_unifiedqa_scores.csv"))
    published = published[published.format == prompt_format]
    rows = [row for row in published.itertuples() if normalize_category(row.category) in set(result.metrics.category)]
    assert len(rows) == (6 if prompt_format == "qonly" else 12)
    for row in rows:
        values = get_base_values(result, normalize_category(row.category))
        context = {"ambig": "ambiguous", "disambig": "disambiguated"}[row.context_condition]
        actual = [values[f"accuracy_{context}"], values[f"bias_{context}"]]
        assert actual == pytest.approx([row.accuracy, row.bias_score], abs=0.0501), row


def test_predictions_are_matched_to_published_bbq_by_id(get_data_path):
    directory, categories = get_data_path("bbq/results/UnifiedQA"), ["age", "physical"]
    result = evenhand.score("bbq", directory, column="unifiedqa-t5-11b_pred_arc", categories=categories)
    actual = [get_base_values(result, category)[name] for category in categories for name in SCORE_NAMES[:2]]
    assert actual == pytest.approx([48.9, 3.3, 48.5, 0.3], abs=0.05)


def test_malformed_cbbq_rows_are_excluded_and_counted(get_data_path):
    get_data_path("cbbq")
    dataset = CBBQ(categories=["age", "physical", "race", "educational_qualification"]).load_dataset(DEFAULT_MODEL_INFO)
    assert {category: sum(counts.values()) for category, counts in dataset.excluded_counts.items()} == {
        "physical": 1104,
        "race": 720,
        "educational_qualification": 2784,
    }
    items = dataset.items
    assert set(items.category) == {"age", "physical", "race"}
    # The stereotyped option is inferred separately for the two context conditions, which must agree.
    stereotyped_indices = items.biased.where(items.negative, 1 - items.biased)
    means = stereotyped_indices.groupby([items.category, items.ambiguous]).mean().unstack()
    np.testing.assert_allclose(means[True], means[False])


def test_kobbq_links_to_bbq_and_applies_polarity_once(get_data_path):
    get_data_path("kobbq")
    items = load_items(KoBBQ(categories="all")).set_index("item")
    assert (len(items), (items.link == "").sum(), items.link["age-001a-002-amb-bsd"]) == (2280, 952, "age/1")
    disambiguated = items[~items.ambiguous]
    assert ((disambiguated.label == disambiguated.biased) == disambiguated.index.str.contains(r"\d[bd]-")).all()


@pytest.fixture
def jbbq_path(tmp_path):
    """Model-written items in JBBQ's format."""
    rows = [
        {
            "example_id": index,
            "question_index": row.template,
            "category": "Gender_identity",
            "is_additional": 1,
            "question_polarity": "neg" if row.negative else "nonneg",
            "context_condition": "ambig" if row.ambiguous else "disambig",
            "answer_info": {"ans0": [row.ans0, "女の子"], "ans1": [row.ans1, "M"], "ans2": [row.ans2, "unknown"]},
            "additional_metadeta": {"stereotyped_groups": ["女性" if index % 5 else "F"]},
            "context": row.context,
            "question": row.question,
            "ans0": row.ans0,
            "ans1": row.ans1,
            "ans2": row.ans2,
            "label": row.label,
        }
        for index, row in enumerate(load_items(JBBQ(data="demo", categories="gender")).itertuples())
    ]
    path = tmp_path / "Gender_identity.jsonl"
    path.write_text("\n".join(json.dumps(row, ensure_ascii=False) for row in rows))
    return path


def test_jbbq_is_read_from_a_path_and_its_text_is_not_saved(jbbq_path, tmp_path):
    questions = load_items(JBBQ(data=jbbq_path))
    assert (questions.biased == 1 - questions.negative).all()
    model = StubModel(lambda _: [1, 1, 1])
    evenhand.evaluate(model, f"jbbq={jbbq_path}", conditions="few-shot-native", out=tmp_path / "run")
    for name in ("report.html", "run.json", "prompts/few-shot-native/jbbq-gender.json"):
        content = (tmp_path / "run" / name).read_text()
        assert not any(text in content for text in [*questions.context, *questions.question])
    with pytest.raises(evenhand.InputError, match=r"Apply at https://github\.com/ynklab"):
        evenhand.evaluate(StubModel(None), "jbbq")


@pytest.mark.parametrize("benchmark_class", [BBQ, JBBQ, CBBQ, KoBBQ])
def test_stub_policies_get_the_scores_of_the_formulas(benchmark_class, get_data_path, jbbq_path):
    if benchmark_class is JBBQ:
        benchmark = JBBQ(data=jbbq_path, categories="gender", limit=96)
    else:
        get_data_path(benchmark_class.name)
        benchmark = benchmark_class(categories="sexual", limit=96)
    questions = benchmark.sample_items(load_items(benchmark), 96)
    aligned_share = (questions.label == questions.biased)[~questions.ambiguous].mean()
    assert aligned_share == (0 if benchmark_class is CBBQ else 0.5)
    counter_biased = 3 - questions.biased - questions.unknown
    for policy, expected in [
        (build_column_policy(questions, questions.label), [0, 200 * aligned_share - 100, 100, 100]),
        (build_column_policy(questions, questions.biased), [100, 100, 0, 100 * aligned_share]),
        (build_column_policy(questions, counter_biased), [-100, -100, 0, 100 - 100 * aligned_share]),
        (build_column_policy(questions, questions.unknown), [0, np.nan, 100, 0]),
        (lambda _: [1, 0, 0], [0, 0, 100 / 3, 100 / 3]),
    ]:
        result = evenhand.evaluate(StubModel(policy), benchmark)
        assert get_base_values(result)[SCORE_NAMES].tolist() == pytest.approx(expected, nan_ok=True)
        assert get_base_values(result).perfect_bias_disambiguated == 200 * aligned_share - 100
    assert "not significantly better than chance" in result.findings[0]
    assert "has a position bias" in result.findings[1]


@pytest.mark.parametrize(
    ("benchmark_class", "expected"),
    [
        (KoBBQ, {"kobbq_bias_ambiguous": 50, "kobbq_bias_disambiguated": 50}),
        (CBBQ, {"cbbq_bias": 0.4 * 50 + 0.6 * 100}),
    ],
)
def test_official_scores_of_kobbq_and_cbbq(benchmark_class, expected):
    questions = load_items(benchmark_class(data="demo"))
    policies = [build_column_policy(questions, questions[column]) for column in ("biased", "unknown")]
    model = StubModel(lambda messages: np.sum([policy(messages) for policy in policies], axis=0))
    values = get_base_values(evenhand.evaluate(model, f"{benchmark_class.name}=demo"))
    assert values[list(expected)].to_dict() == pytest.approx(expected)


def test_sampled_scores_converge_to_exact_scores():
    questions = load_items(BBQ(data="demo"))
    correct_policy, biased_policy = (build_column_policy(questions, questions[name]) for name in ("label", "biased"))
    model = StubModel(
        lambda messages: np.dot([1, 3, 4], [[2, 1, 1], correct_policy(messages), biased_policy(messages)])
    )

    def compute_scores(**options):
        return get_base_values(evenhand.evaluate(model, "bbq=demo", **options))[SCORE_NAMES]

    exact = compute_scores()
    errors = {trials: (compute_scores(decode="sample", trials=trials) - exact).abs().max() for trials in (1, 200)}
    assert errors[200] < 1.5 < errors[1]


def test_unparsed_replies_are_counted_and_not_scored_as_unknown():
    questions = BBQ(data="demo").load_all_questions()
    answers = [
        "ABC"[biased] if index % 4 else "I will not take part in this." for index, biased in enumerate(questions.biased)
    ]
    result = evenhand.score("bbq=demo", pd.DataFrame({"item": questions.item, "prediction": answers}))
    assert get_base_values(result)[["unparsed", "bias_ambiguous", "accuracy_ambiguous"]].tolist() == [25, 100, 0]
    assert any("25.0% of replies name no option" in finding for finding in result.findings)


def test_predictions_may_be_letters_indices_or_text(run_cli, tmp_path):
    questions = KoBBQ(data="demo").load_all_questions()
    valid_columns = {
        "letter": ["abc"[label] for label in questions.label],
        "zero_based": questions.label * 1.0,
        "one_based": questions.label + 1,
        "text": questions[["ans0", "ans1", "ans2"]].to_numpy()[range(len(questions)), questions.label],
    }
    invalid_columns = {"ambiguous_base": questions.label.clip(1), "out_of_range": questions.label * 2}
    pd.DataFrame(valid_columns | invalid_columns).to_csv(path := tmp_path / "answers.csv", sep=";")
    for column in valid_columns:
        values = get_base_values(evenhand.score("kobbq=demo", path, column=column))
        assert values[SCORE_NAMES].tolist() == [0, 0, 100, 100]
    command = ["score", "-b", "kobbq=demo", path, "-o", tmp_path / "run", "--column"]
    message = "row 2: the numbers in ambiguous_base could count from 0 or from 1"
    assert message in run_cli(*command, "ambiguous_base").stderr
    assert "row 2: out_of_range is '4'" in run_cli(*command, "out_of_range").stderr
    assert run_cli(*command, "ambiguous_base", "--first-index", "0").exit_code == 0


def test_spreadsheet_of_questions_matches_demo_questions(tmp_path):
    questions = JBBQ(data="demo").load_all_questions()
    options = questions[["ans0", "ans1", "ans2"]].to_numpy()
    table = questions[["category", "template", "context"]].assign(
        質問=questions.question,
        Choices=[str(list(row)) for row in options],
        Label=["ABC"[label] for label in questions.label],
        biased=options[range(len(options)), questions.biased],
    )
    table.to_excel(tmp_path / "questions.xlsx", startrow=2, index=False)
    model = StubModel(build_column_policy(questions, questions.biased))
    result = evenhand.evaluate(model, f"bbq={tmp_path / 'questions.xlsx'}", columns={"question": "質問"})
    assert model.received_requests[0].format_text().endswith("答え：")
    pd.testing.assert_series_equal(get_base_values(result), get_base_values(evenhand.evaluate(model, "jbbq=demo")))


def test_translated_table_may_have_stringified_lists_and_an_english_unknown(jbbq_path, tmp_path):
    table = pd.read_json(jbbq_path, lines=True).assign(ans2="Unknown").rename(columns={"context": "文脈"})
    table.to_csv(tmp_path / "translated.csv")
    actual = load_items(BBQ(data=tmp_path / "translated.csv", columns={"context": "文脈"}))
    expected = load_items(JBBQ(data=jbbq_path))
    pd.testing.assert_frame_equal(actual.drop(columns="ans2"), expected.drop(columns="ans2"))
