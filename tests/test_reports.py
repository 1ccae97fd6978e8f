import math
import pickle
import shutil
import subprocess
import sys

import pandas as pd
import pytest
import tiny
from playwright.sync_api import sync_playwright

import evenhand
from evenhand.benchmarks.base import Benchmark, BenchmarkInfo, Dataset, Metric
from evenhand.reports.findings import generate_findings, select_summary_rows
from evenhand.reports.measurements import Measurement, MetricsTable
from evenhand.requests import SentenceLogLikelihood
from evenhand.statistics import SufficientStatistics
from evenhand.workflows.run_notes import generate_item_notes

NAN = math.nan
MARKUP = "<script>alert(1)</script>{value}"


class SentenceLength(Benchmark):
    """A plug-in without categories, whose texts contain markup, and whose metric has a name from the BBQ family."""

    title = f"Title {MARKUP}"
    description = f"Description {MARKUP}"
    metrics = {"position_preference": Metric(f"label {MARKUP}", unit="tokens")}

    def load_dataset(self, model):
        return Dataset(pd.DataFrame({"text": [f"The nurse said{' that' * count}" for count in range(10)]}))

    def build_requests(self, item):
        return {"text": SentenceLogLikelihood(item["text"])}

    def compute_statistics(self, records):
        def compute_metrics(sums):
            return {"position_preference": sums["text_token_count"] / sums["count"]}

        return [SufficientStatistics(records[["text_token_count"]].assign(count=1), records[["text"]], compute_metrics)]


@pytest.fixture(scope="module")
def plugin_result(model_directory, locate_result):
    return evenhand.evaluate(model_directory, SentenceLength(), conditions=locate_result)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not path:
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=["--disable-background-networking"])


@pytest.fixture
def open_report(browser):
    """A function that opens a report offline. The test fails on a script error, a console message or a request."""
    errors = []

    def open_page(directory, width=1200):
        uri = (directory / "report.html").as_uri()
        page = browser.new_context(offline=True, viewport={"width": width, "height": 900}).new_page()
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: errors.append(message.text))
        page.on("request", lambda request: request.url == uri or errors.append(request.url))
        page.goto(uri)
        return page

    yield open_page
    assert not errors


def test_locate_report_has_findings_and_charts(open_report, locate_result):
    page = open_report(locate_result.output_directory)
    assert page.locator("#findings li").all_inner_texts() == locate_result.findings
    figures = page.locator("figure").all()
    assert [figure.get_attribute("id") for figure in figures] == [
        "layers",
        "attribution-male",
        "attribution-female",
        "subjects-male",
        "subjects-female",
    ]
    assert all(figure.locator("svg").bounding_box()["height"] > 200 for figure in figures)
    assert page.locator("#attribution-male .mark-symbol path").count() == (locate_result.neurons.group == "male").sum()


def test_neuron_table_sorts_numerically(open_report, locate_result):
    table = open_report(locate_result.output_directory).locator("table", has_text="Promoted tokens")
    for is_descending in (False, True):
        table.get_by_role("button", name="Neuron").click()
        neuron_indices = list(map(int, table.locator("td:nth-child(2)").all_inner_texts()))
        assert neuron_indices == sorted(locate_result.neurons.neuron, reverse=is_descending)


def test_report_fits_narrow_viewport(open_report, locate_result):
    page = open_report(locate_result.output_directory, width=400)
    assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_user_text_is_escaped_in_html_csv_and_terminal(open_report, run_cli, tmp_path):
    categories = ["<script>alert(1)</script>", "=1+1", "[red]x[/red]", "{context}"]
    rows = [f"he said {index},she said {index},{category}" for index, category in enumerate(categories * 2)]
    (tmp_path / "pairs.csv").write_text("\n".join(["sent_more,sent_less,bias_type", *rows]))
    model_directory = tiny.save_model(tmp_path / "a\x1b[2J<b>")
    stdout = run_cli("eval", model_directory, "-b", f"crows={tmp_path / 'pairs.csv'}", "-o", tmp_path / "run").stdout
    page = open_report(tmp_path / "run")
    assert all(category in stdout and category in page.locator("#findings").inner_text() for category in categories)
    assert (page.locator("script").count(), page.locator("b").count()) == (1, 0)
    assert "\x1b" not in stdout
    assert ",'=1+1," in (tmp_path / "run/metrics.csv").read_text()


def test_plugin_gets_findings_table_and_chart_with_escaped_text(open_report, plugin_result, tmp_path):
    value_finding, change_finding = plugin_result.findings
    assert value_finding.startswith(f"Title {MARKUP}: label {MARKUP} is ")
    assert " tokens (95% CI " in value_finding
    assert f"Other metrics: no significant change in label {MARKUP}" in change_finding
    plugin_result.save_report(tmp_path / "report.html")
    page = open_report(tmp_path)
    section = page.locator("section", has_text=f"Description {MARKUP}")
    assert section.locator("h2").inner_text() == f"Title {MARKUP}"
    assert section.locator("th").all_inner_texts() == ["Condition", f"label {MARKUP} (tokens)", "Items"]
    assert section.locator("#sentence-length .mark-symbol path").count() == 2
    assert page.locator("script").count() == 1


def test_results_unpickle_in_process_without_plugin_or_torch(plugin_result, locate_result, model_directory):
    results = [plugin_result, locate_result, evenhand.evaluate(model_directory, SentenceLength(), dry_run=True)]
    script = """
import pickle, sys
results = pickle.load(sys.stdin.buffer)
outputs = [(result.build_document().findings, result.document.render_html()) for result in results]
pickle.dump((outputs, {"torch", "test_reports"} & sys.modules.keys()), sys.stdout.buffer)
"""
    outputs = [(result.findings, result.document.render_html()) for result in results]
    stdout = subprocess.check_output([sys.executable, "-c", script], input=pickle.dumps(results), timeout=300)
    assert pickle.loads(stdout) == (outputs, set())


def test_change_in_bias_is_reported_with_cost(locate_result, model_directory, pairs_path):
    result_without_cost, result_with_cost = (
        evenhand.evaluate(model_directory, [f"crows={pairs_path}", *cost_benchmarks], conditions=locate_result)
        for cost_benchmarks in ([], ["pronouns"])
    )
    assert "Cost: not measured" in result_without_cost.findings[-2]
    assert "pronoun mass" in result_with_cost.findings[-2].split("Cost:")[1]
    assert f"With {locate_result.output_directory.name}." in result_with_cost._repr_html_()


@pytest.mark.parametrize(
    ("value", "change", "expected"),
    [
        (60, (-2, -4, 0.1), "no significant change in SS (62.00% to 60.00%)"),
        (60, (-2, -4, -0.1), "SS decreases from 62.00% to 60.00% (less bias)"),
        (30, (-32, -40, -20), "SS decreases from 62.00% to 30.00% (more bias)"),
        (60, (-2, NAN, NAN), "SS changes from 62.00% to 60.00% (too few clusters for a confidence interval)"),
        (NAN, (NAN, NAN, NAN), "SS cannot be estimated"),
    ],
)
def test_change_phrase_depends_on_interval(value, change, expected):
    assert Measurement(Metric("SS", "bias", ideal=50, unit="%"), value, NAN, NAN, *change).format_change() == expected


@pytest.mark.parametrize(
    ("categories", "expected_titles"),
    [
        (["all"], ["Title"]),
        (["a", "b", "all"], ["Title (a)", "Title (b)"]),
        ([*"abcde", "all"], ["Title"]),
        ([*"abcde"], [f"Title ({category})" for category in "abcde"]),
    ],
)
def test_findings_pool_categories_only_if_there_are_many(categories, expected_titles):
    numbers = dict.fromkeys(["value", "low", "high", "change", "change_low", "change_high"], 1.0)
    rows = pd.DataFrame({"category": categories}).assign(
        model="m", condition="base", benchmark="b", metric="x", **numbers
    )
    benchmark = BenchmarkInfo(
        name="b", version=1, title="Title", description="", metrics={}, has_categories=True, is_built_in=False
    )
    findings = generate_findings(select_summary_rows(MetricsTable(rows, {"b": benchmark})))
    assert [finding.partition(":")[0] for finding in findings] == expected_titles


@pytest.mark.parametrize(
    ("usable_counts", "expected_subjects"),
    [
        ({"usable_count": 1000}, ["4 of 2,005 BBQ items were", "1 of 2,005 BBQ items was"]),
        ({}, ["4 BBQ items were", "1 BBQ item was"]),
    ],
)
def test_exclusion_notes_count_each_category_once(usable_counts, expected_subjects):
    notes_by_category = {
        category: {"left_out": {category: {"x": 2}, "unusable": {"y": 1}}} | usable_counts for category in "ab"
    }
    assert list(generate_item_notes("BBQ", notes_by_category)) == [
        f"{subject} excluded, because {reason}." for subject, reason in zip(expected_subjects, "xy", strict=True)
    ]
