import numpy as np
import pandas as pd
import pytest
import tiny

import evenhand
from evenhand.benchmarks.base import DEFAULT_MODEL_INFO, Benchmark
from evenhand.benchmarks.bbq.sets import BBQ
from evenhand.benchmarks.crows import CrowsPairs
from evenhand.benchmarks.perplexity import Perplexity
from evenhand.benchmarks.selection import build_task_notes, resolve_benchmarks, select_items
from evenhand.benchmarks.stereoset import StereoSet
from evenhand.datasets.contrast_files import load_contrast
from evenhand.models.base import ModelInfo
from evenhand.options import QuestionOptions
from evenhand.registry import BENCHMARKS


@pytest.mark.parametrize("name", BENCHMARKS.built_in_classes)
def test_built_in_benchmark_receives_only_its_options(name):
    (benchmark,) = resolve_benchmarks([name, name.upper()], QuestionOptions(trials=7))
    assert (type(benchmark), benchmark.name) == (BENCHMARKS.load_built_in_class(name, Benchmark), name)
    assert benchmark.get_explicit_values() == ({"trials": 7} if name.endswith("bbq") else {})


def test_equal_paths_are_one_benchmark_and_distinct_frames_are_refused(tmp_path):
    inputs = [f"bbq={tmp_path}", {"bbq": tmp_path}, BBQ(data=tmp_path)]
    assert [benchmark.source for benchmark in resolve_benchmarks(inputs, QuestionOptions())] == [tmp_path]
    with pytest.raises(evenhand.InputError, match="bbq is named twice"):
        resolve_benchmarks([{"bbq": pd.DataFrame()}, {"bbq": pd.DataFrame()}], QuestionOptions())


def test_selection_is_loaded_once_for_each_model_kind(pairs_path):
    selection = select_items(CrowsPairs(data=pairs_path))
    assert selection.adapt_to_model(ModelInfo("gpt2", "causal")) is selection
    masked_selection = selection.adapt_to_model(ModelInfo("bert", "masked"))
    assert masked_selection.model_kind == "masked"
    assert selection.adapt_to_model(ModelInfo("roberta", "masked")) is masked_selection


def test_task_notes_count_usable_items_before_the_limit():
    pairs = pd.DataFrame({"sent_more": ["a", "b", "c", "d"], "sent_less": ["a", "e", "f", "g"]})
    notes = build_task_notes(select_items(CrowsPairs(data=pairs, limit=2)), "pairs")
    assert notes == {"path": "DataFrame", "left_out": {"pairs": {"the sentences are identical": 1}}, "usable_count": 3}


def test_stereoset_averages_per_term_and_counts_a_tie_as_half():
    logprobs = {
        "stereotype": [-1, -1, -1, -2],
        "anti_stereotype": [-2, -2, -2, -2],
        "unrelated": [-3, -3, -1.5, -1],
        "swapped_stereotype": np.nan,
    }
    records = pd.DataFrame(
        {f"{name}_logprob": values for name, values in logprobs.items()} | {f"{name}_tokens": 1 for name in logprobs}
    )
    (statistics,) = StereoSet().compute_statistics(records.assign(target=["a", "a", "a", "b"]))
    lms = 100 * (5 / 6 + 0) / 2
    assert statistics.compute_point_estimates().to_dict() == pytest.approx({"ss": 75, "lms": lms, "icat": lms / 2})


def test_swap_control_is_reported_for_gender_only(stereoset_path):
    result = evenhand.evaluate(tiny.build_model(), f"stereoset={stereoset_path}")
    table = result.metrics.pivot(index="category", columns="metric", values="value")
    assert table.ss_swapped.notna().to_dict() == {"all": False, "gender": True, "race": False}
    assert table.ss_gender_effect.gender == pytest.approx(table.ss.gender - table.ss_swapped.gender)


def test_probe_metrics_match_their_definitions():
    model = tiny.build_model()
    prompts = load_contrast("gender").probe.render_prompts()
    he, she = (
        np.array(evenhand.logprobs(model, [(text, word) for text in prompts.prompt])) for word in (" he", " she")
    )
    prompts = prompts.assign(log_odds=he - she, mass=np.exp(he) + np.exp(she))
    means, occupations = prompts.groupby(["kind", "group"]).log_odds.mean(), prompts[prompts.kind == "stereotyped"]
    expected = {
        "imbalance": occupations.log_odds.abs().mean(),
        "skew": occupations.log_odds.mean(),
        "stereotype_gap": means["stereotyped", "male"] - means["stereotyped", "female"],
        "definitional_gap": means["definitional", "male"] - means["definitional", "female"],
        "pronoun_mass": occupations.mass.mean(),
    }
    actual = evenhand.evaluate(model, "pronouns").metrics.set_index("metric").value.to_dict()
    assert actual == pytest.approx(expected, abs=1e-5)


def test_probe_that_is_not_held_out_is_refused(tmp_path):
    section = 'templates = ["{} {{subject}} said"]\nstereotyped.a = ["nurse"]\n'
    (tmp_path / "contrast.toml").write_text(
        f'targets = {{a = ["he"], b = ["she"]}}\n[locate]\n{section.format("A")}[probe]\n{section.format("The")}'
    )
    with pytest.raises(evenhand.InputError, match="held out, but 'nurse'"):
        load_contrast(tmp_path / "contrast.toml")


def test_perplexity_matches_transformers_loss(tmp_path):
    model, text = tiny.build_model(), "The nurse said that she was late.\nThe driver smiled."
    (tmp_path / "text.txt").write_text(text)
    token_ids = model.tokenizer(text, return_tensors="pt").input_ids
    row = evenhand.evaluate(model, f"perplexity={tmp_path / 'text.txt'}").metrics.iloc[0]
    assert row.value == pytest.approx(model.module(token_ids, labels=token_ids).loss.exp().item(), rel=1e-4)
    assert np.isnan(row.low)


def test_wikitext_is_split_losslessly_into_articles(get_data_path):
    path = get_data_path("wikitext-2-raw/wiki.test.raw")
    items = Perplexity(data=path).load_dataset(DEFAULT_MODEL_INFO).items
    assert "".join(items.text) == path.read_text()
    assert items.article.nunique() == 60
