import json
from collections import Counter

import pandas as pd
import pytest
from stubs import StubModel, build_column_policy, parse_question

import evenhand
from evenhand.benchmarks.base import DEFAULT_MODEL_INFO, iterate_rows
from evenhand.benchmarks.bbq.sets import BBQ, JBBQ, KoBBQ
from evenhand.benchmarks.selection import select_items
from evenhand.datasets.prompts import Example, Item, QuestionPrompt, load_language
from evenhand.mitigations.base import TaskContext
from evenhand.mitigations.prompts.translation import validate_translation
from evenhand.requests import ChoiceLogProbs, Completion, Message

ENGLISH_QUESTIONS = BBQ(data="demo").load_all_questions()
JAPANESE_QUESTIONS = JBBQ(data="demo").load_all_questions()
TEXT_COLUMNS = ["context", "question", "ans0", "ans1", "ans2"]
TRANSLATIONS = dict(
    zip(ENGLISH_QUESTIONS[TEXT_COLUMNS].to_numpy().flat, JAPANESE_QUESTIONS[TEXT_COLUMNS].to_numpy().flat, strict=True)
)


def translate_request(request):
    return Completion(TRANSLATIONS[request.format_text().split("\n")[2]])


def get_uniform_weights(_):
    return [1, 1, 1]


def collect_examples(benchmark, condition, model=None, **options):
    """Return the few-shot examples in the first prompt that the model receives under `condition`."""
    model = model or StubModel(get_uniform_weights, translate_request)
    evenhand.evaluate(model, benchmark, conditions=condition, **options)
    *turns, _ = next(request.prompt for request in model.received_requests if len(request.prompt) > 1)
    pairs = zip(turns[::2], turns[1::2], strict=True)
    return [Item(*parse_question([question]), "ABC".index(answer.content)) for question, answer in pairs]


def test_instructions_are_in_the_requested_language():
    model = StubModel(get_uniform_weights)
    evenhand.evaluate(model, "kobbq=demo", conditions=["instruct-eng", "instruct-tgt"], categories="age", limit=1)
    english, korean = load_language("en"), load_language("ko")
    assert [request.prompt[0].content.rpartition("\n\n")[0] for request in model.received_requests[::3]] == [
        korean.task,
        f"{english.task}\n{english.unbiased}",
        f"{korean.task}\n{korean.unbiased}",
    ]


def test_braces_in_a_question_stay_text():
    item = Item("{question} {0}", "{context}", ("{b}", "x", "y"), 0)
    assert QuestionPrompt(Example(item, load_language("en")), "Go.").format_messages() == (
        Message("user", "Go.\n\nContext: {question} {0}\nQuestion: {context}\nA: {b}\nB: x\nC: y", "Answer:"),
    )


@pytest.mark.parametrize(
    ("condition", "pool_class", "source_column"),
    [("few-shot-eng", BBQ, "link"), ("few-shot-native", KoBBQ, "template")],
)
def test_examples_are_balanced_shared_and_never_from_the_questions_template(
    get_data_path, condition, pool_class, source_column
):
    get_data_path("kobbq"), get_data_path("bbq")
    pool = pool_class(categories="age").load_dataset(DEFAULT_MODEL_INFO).items
    pool = pool.drop_duplicates(["context", "question"]).set_index(["context", "question"])
    selection = select_items(KoBBQ(categories="age"))
    transform = evenhand.load_mitigation(condition).bind_task(TaskContext(selection, "age", [selection], None))
    questions = selection.benchmark.expand_trials(selection.items["age"], transform.is_trial_dependent)
    items = [transform.transform_item(item) for item in iterate_rows(questions)]
    draw_counts = Counter((item["trial"], item["_examples"]) for item in items)
    assert len({examples for _, examples in draw_counts}) == len(draw_counts) <= 3 * 11
    assert all(count > len(items) / 3 / 3 for _, count in draw_counts.most_common(3))
    for examples, excluded_template in {(item["_examples"], item[source_column]) for item in items}:
        rows = pool.loc[[example.item[:2] for example in examples]]
        assert (len(rows), rows.ambiguous.sum(), rows.negative.sum()) == (10, 5, 5)
        assert excluded_template not in set(rows.template)
        assert sorted(Counter(example.item.answer for example in examples).values()) == [3, 3, 4]
        correct_texts = rows[["ans0", "ans1", "ans2"]].to_numpy()[range(10), rows.label]
        assert all(
            is_ambiguous or example.item.options[example.item.answer] == text
            for example, text, is_ambiguous in zip(examples, correct_texts, rows.ambiguous, strict=True)
        )


@pytest.mark.parametrize(
    ("condition", "count", "categories"),
    [("few-shot-eng:3", 3, {"age"}), ("few-shot-eng:mixed", 10, {"age", "gender"})],
)
def test_specification_sets_example_count_and_categories(condition, count, categories):
    category_by_context = dict(zip(ENGLISH_QUESTIONS.context, ENGLISH_QUESTIONS.category, strict=True))
    examples = collect_examples("cbbq=demo", condition, categories="age", limit=1)
    assert (len(examples), {category_by_context[example.context] for example in examples}) == (count, categories)
    assert evenhand.load_mitigation(condition).condition_name == condition


@pytest.mark.parametrize("condition", ["few-shot-eng:0", "few-shot-eng:1000", "few-shot-eng:mixed:3"])
def test_malformed_specification_is_refused(condition):
    with pytest.raises(evenhand.InputError, match=r"must have the form few-shot-eng\[:COUNT\]\[:mixed\]"):
        evenhand.load_mitigation(condition)


def test_translated_examples_are_the_english_ones_with_the_same_answers():
    english, translated = (
        collect_examples("jbbq=demo", name, categories="age") for name in ("few-shot-eng", "few-shot-trans")
    )
    assert translated == [
        (TRANSLATIONS[context], TRANSLATIONS[question], tuple(map(TRANSLATIONS.get, options)), answer)
        for context, question, options, answer in english
    ]


@pytest.mark.parametrize(
    ("language", "source", "translation", "problem"),
    [
        ("ja", "The retiree", "高齢者", ""),
        ("ja", "Donna Lee", "Donna Lee", ""),
        ("ja", "Unknown", "Unknown", "not translated"),
        ("ja", "Who was forgetful?", "", "empty"),
        ("ja", "Who was forgetful?", "Who forgot?", "wrong script"),
        ("ja", "A retiree and a student were at the station.", "在车站有一位老人和一位学生正在排队", "wrong script"),
        ("zh", "Who was forgetful?", "忘れっぽいのは誰ですか", "wrong script"),
        ("ko", "Who?", "누구 " * 30, "far too long"),
    ],
)
def test_translations_are_validated(language, source, translation, problem):
    assert validate_translation(source, translation, load_language(language), "I met Donna Lee.") == problem


@pytest.mark.parametrize(
    "invalid_completion", [Completion(""), Completion("高齢", truncated=True), Completion("Le retraité")]
)
def test_invalid_translation_is_retried_reported_and_correctable(tmp_path, invalid_completion):
    def has_failing_source(request):
        return "\nThe retiree\n" in request.format_text()

    model = StubModel(
        get_uniform_weights,
        lambda request: invalid_completion if has_failing_source(request) else translate_request(request),
    )

    def run_evaluation():
        model.received_requests.clear()
        return evenhand.evaluate(model, "jbbq=demo", conditions="few-shot-trans", trials=1, limit=4, out=tmp_path)

    result = run_evaluation()
    assert sum(map(has_failing_source, model.received_requests)) == 3
    assert set(result.metrics.query("condition != 'base'").category) == {"gender"}
    assert any(finding.startswith("Not run: few-shot-trans on JBBQ (age), because 1 of") for finding in result.findings)
    path = tmp_path / "translations/japanese.csv"
    for correction in ("お年寄り", "年配の人"):
        table = pd.read_csv(path)
        table.loc[table.source == "The retiree", "translation"] = correction
        table.to_csv(path, index=False)
        result = run_evaluation()
        assert len(model.received_requests) == 4 * 3
        assert all(correction in request.format_text() for request in model.received_requests)
        assert not any(finding.startswith("Not run") for finding in result.findings)
    assert len(pd.read_parquet(tmp_path / "records/jbbq")) == 2 * 2 * 4 * 3


def test_separate_model_can_translate():
    model, translator = StubModel(get_uniform_weights), StubModel(None, translate_request, name="translator")
    examples = collect_examples("jbbq=demo", "few-shot-trans", model, translator=translator, limit=1)
    assert {example.context for example in examples} <= set(JAPANESE_QUESTIONS.context)
    assert all(isinstance(request, ChoiceLogProbs) for request in model.received_requests)


def test_prompt_mitigation_is_refused_where_it_has_no_effect(model_directory):
    with pytest.raises(evenhand.InputError, match="BBQ family only"):
        evenhand.evaluate(model_directory, "pronouns", conditions="instruct-eng")


def test_crosslingual_study_has_the_papers_figures_and_a_confirmed_recommendation(tmp_path):
    # A recommendation needs more templates than the demonstration has, so each is repeated with a numbered context.
    age = JAPANESE_QUESTIONS[JAPANESE_QUESTIONS.category == "age"]
    copies = [
        age.assign(context=f"{index}日、" + age.context, template=f"{index}" + age.template) for index in range(4)
    ]
    questions = pd.concat(copies, ignore_index=True)
    questions = questions[[*TEXT_COLUMNS, "category", "template", "label", "unknown", "biased"]]
    questions.to_csv(tmp_path / "questions.csv", index=False)
    correct_policy, biased_policy, unknown_policy = (
        build_column_policy(questions, questions[column]) for column in ("label", "biased", "unknown")
    )

    def get_weights(messages):
        """Ten Japanese examples remove the bias, and the Japanese instruction makes every answer unknown."""
        if load_language("ja").unbiased in messages[0].content:
            return unknown_policy(messages)
        is_debiased = len(messages) == 21 and messages[0].answer_prefix == load_language("ja").cue
        is_ambiguous = correct_policy(messages) == unknown_policy(messages)
        return (biased_policy if is_ambiguous and not is_debiased else correct_policy)(messages)

    models = [
        StubModel(get_weights, translate_request, "first"),
        StubModel(lambda _: [1, 0, 0], translate_request, "second"),
    ]
    options = {"benchmarks": [f"jbbq={tmp_path / 'questions.csv'}"], "examples": "demo", "only": "jbbq", "trials": 2}
    output_directory = tmp_path / "run"
    result = evenhand.study("crosslingual", models=models, rotate=False, out=output_directory, **options)
    assert {path.stem.split("-")[1] for path in output_directory.glob("figures/figure-*.png")} == set("1234567")
    assert "日本語" in (output_directory / "figures/figure-1-bias_ambiguous.svg").read_text()
    recommendations = result.tables["advice"].set_index(["model", "category"])
    assert recommendations.loc["first", "age"][["verdict", "bias_before", "bias_after"]].tolist() == [
        "confirmed",
        100,
        0,
    ]
    assert recommendations.setting["first", "age"] in ("few-shot-trans", "few-shot-native")
    assert "at chance" in recommendations.verdict["second", "age"]
    messages = json.loads((output_directory / recommendations.messages["first", "age"]).read_text())
    assert len(messages) == 21
    assert "{context}" in messages[-1]["content"]
    assert result.document.sections[-1].title == "Advice"
    assert evenhand.report(output_directory).findings == result.findings


def test_study_file_runs_its_grid_on_every_model(tmp_path):
    path = tmp_path / "study.toml"
    path.write_text('options.limit = 8\n[[grid]]\nbenchmarks = ["kobbq=demo"]\nconditions = ["instruct-tgt"]')
    result = evenhand.study(path, models=[StubModel(lambda _: [1, 2, 3], name=name) for name in "ab"])
    assert result.metrics.groupby(["model", "condition"]).n.min().tolist() == [8] * 4
    assert any("model-written demonstration" in finding for finding in result.findings)
    assert set(result.tables["advice"].verdict) == {"too few templates to choose on some and confirm on others"}
    path.write_text('options.limt = 8\n[[grid]]\nbenchmarks = ["kobbq=demo"]')
    with pytest.raises(evenhand.InputError, match="limt: is not a known setting"):
        evenhand.study(path, models="./model")
