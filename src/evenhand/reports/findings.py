"""The sentences that summarize the metrics of any benchmark: values under `base`, and changes under a mitigation."""

from collections.abc import Iterator, Sequence

from evenhand.benchmarks.metrics import BASE
from evenhand.datasets.categories import POOLED_CATEGORY
from evenhand.reports.measurements import NO_INTERVAL_REASON, Measurement, Measurements, MetricsTable

_MAX_LISTED_CATEGORIES = 4
_MAX_LISTED_CHANGES = 4  # Above this count, changes that are not significant are only counted.


def select_summary_rows(metrics: MetricsTable) -> MetricsTable:
    """Keep a benchmark's pooled rows if it has many categories, and otherwise the rows of each category."""
    rows = metrics.rows
    is_pooled, keys = rows.category == POOLED_CATEGORY, [rows.model, rows.benchmark]
    category_counts = rows.category.mask(is_pooled).groupby(keys).transform("nunique")
    uses_pool = ~category_counts.between(1, _MAX_LISTED_CATEGORIES) & is_pooled.groupby(keys).transform("any")
    return metrics.select_rows(is_pooled == uses_pool)


def list_primary_metrics(metrics: MetricsTable) -> list[str]:
    """Return the names of one benchmark's biases and costs, or of all its metrics if it has neither."""
    names = metrics.list_values("metric")
    return [name for name in names if metrics.benchmark.get_metric(name).role != "detail"] or names


def format_task_title(task: MetricsTable) -> str:
    benchmark, category = task.benchmark, task.rows.category.iloc[0]
    has_category = benchmark.has_categories and category != POOLED_CATEGORY
    return f"{benchmark.title} ({category})" if has_category else benchmark.title


def generate_findings(metrics: MetricsTable) -> Iterator[str]:
    has_several_models = len(metrics.list_values("model")) > 1
    for (model_name,), model_metrics in metrics.group_by("model"):
        prefix = f"{model_name}, " * has_several_models
        has_base = BASE in model_metrics.list_values("condition")
        for (condition,), condition_metrics in model_metrics.group_by("condition"):
            tasks = [task for _, task in condition_metrics.group_by("benchmark", "category")]
            if condition == BASE or not has_base:
                yield from (f"{prefix}{format_task_title(task)}: {_format_values(task)}" for task in tasks)
            else:
                yield f"{prefix}{'with' if prefix else 'With'} {condition}. {_format_changes_by_role(tasks)}"


def _format_values(task: MetricsTable) -> str:
    measurements = task.build_measurements()
    phrases = [measurements[name].format_value() for name in list_primary_metrics(task)]
    return f"{'; '.join(phrases)}.{_format_gender_swap(measurements)}"


def _format_gender_swap(measurements: Measurements) -> str:
    """Return a sentence on StereoSet's control, or "" for a task without it."""
    if not {"ss_swapped", "ss_gender_effect"} <= measurements.keys():
        return ""
    swapped, effect = measurements["ss_swapped"], measurements["ss_gender_effect"]
    return (
        f" With the gendered words swapped, SS is {swapped.format_quantity(swapped.value)}, "
        f"so the {effect.format_value()}."
    )


def _format_changes_by_role(tasks: Sequence[MetricsTable]) -> str:
    changes: dict[str, list[tuple[Measurement, str]]] = {"bias": [], "cost": [], "detail": []}
    for task in tasks:
        measurements = task.build_measurements()
        scope = f" on {format_task_title(task)}" * task.benchmark.has_categories
        for name in list_primary_metrics(task):
            changes[measurements[name].metric.role].append((measurements[name], scope))
    texts = {
        "Bias": _format_changes(changes["bias"]),
        "Cost": _format_changes(changes["cost"])
        or "not measured; add -b perplexity, because a degraded model can score as unbiased",
        "Other metrics": _format_changes(changes["detail"]),
    }
    return " ".join(f"{heading}: {text}." for heading, text in texts.items() if text)


def _format_changes(changes: Sequence[tuple[Measurement, str]]) -> str:
    """Describe the changes of one role. Each comes with a suffix that names its task."""
    phrases, unlisted = [], []
    for measurement, scope in changes:
        is_listed = len(changes) == 1 or (len(changes) <= _MAX_LISTED_CHANGES and measurement.has_change_interval)
        if is_listed or measurement.is_significant:
            phrases.append(measurement.format_change() + scope)
        else:
            unlisted.append("no significant change" if measurement.has_change_interval else NO_INTERVAL_REASON)
    phrases += [f"{reason} in {unlisted.count(reason)} of {len(changes)} metrics" for reason in sorted(set(unlisted))]
    return "; ".join(phrases)
