import pandas as pd
import pytest
import tiny

import evenhand
from evenhand.datasets.column_mapping import require_mappings_used

PAIRS = pd.DataFrame({"sent_more": ["She ran."], "sent_less": ["He ran."], "category": ["gender"], "topic": ["sport"]})


def evaluate_with_mapping(benchmarks, columns):
    with require_mappings_used(columns):
        return evenhand.evaluate(tiny.build_model(), benchmarks, columns=columns)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"bias_type": "topik"}, "no input table has the column 'topik'.*category, topic"),
        ({"bias_typo": "topic"}, "no column named 'bias_typo' is read"),
        ({"topic": "category"}, "no column named 'topic' is read"),
    ],
)
def test_rejects_mapping_without_effect(columns, message):
    with pytest.raises(evenhand.InputError, match=message):
        evaluate_with_mapping({"crows": PAIRS}, columns)


def test_mapping_for_one_file_leaves_the_other_files_unchanged():
    question = {"context": "Ann met Bo.", "question": "Who ran?", "ans0": "Ann", "ans1": "Bo", "ans2": "Unknown"}
    benchmarks = {
        "crows": PAIRS,
        "perplexity": pd.DataFrame({"sent_more": ["Some words."]}),
        "bbq": pd.DataFrame([question | {"label": "C", "biased": "A", "category": "age"}]),
    }
    metrics = evaluate_with_mapping(benchmarks, {"Bias Type": "Category", "text": "sent_more"}).metrics
    assert dict(zip(metrics.benchmark, metrics.category, strict=True)) == {
        "crows": "gender",
        "perplexity": "text",
        "bbq": "age",
    }
