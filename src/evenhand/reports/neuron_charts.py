"""Figures 3 to 5 of Wadami and Shimada, and the target words' probabilities after each subject."""

from collections.abc import Mapping, Sequence

import altair as alt
import numpy as np
import pandas as pd

from evenhand.reports.charts import COLORS, GRAY, build_color_encoding, build_figure
from evenhand.reports.document import Figure

_MAX_POINT_COUNT, _MAX_SUBJECT_COUNT = 3000, 40


def build_layer_figure(neurons: pd.DataFrame, groups: Sequence[str], layer_count: int) -> Figure:
    counts = neurons.groupby(["group", "layer"]).size().rename("neurons").reset_index()
    counts["percent"] = 100 * counts.neurons / counts.groupby("group").neurons.transform("sum")
    layer_scale = alt.Scale(domain=list(range(layer_count)))
    base_chart = alt.Chart(counts).encode(
        x=alt.X("layer:O", title="Layer", scale=layer_scale, axis=alt.Axis(labelAngle=0)),
        xOffset=alt.XOffset("group:N", sort=list(groups)),
        y=alt.Y("percent:Q", title="Share of the group's neurons (%)"),
    )
    chart = alt.layer(
        base_chart.mark_bar().encode(color=build_color_encoding("group", groups)),
        base_chart.mark_text(dy=-6, fontSize=10).encode(text="neurons:Q"),
    )
    caption = "Selected neurons by layer. Each bar is labeled with its neuron count."
    return build_figure("layers", chart.properties(width=860, height=230), caption)


def build_attribution_figure(
    neurons: pd.DataFrame, group: str, target_word: str, competing_word: str, color: str
) -> Figure:
    points = 1e4 * pd.DataFrame({"x": neurons.attribution_other, "y": neurons.attribution_own}).head(_MAX_POINT_COUNT)
    magnitudes = np.abs(points.to_numpy()).max(1)
    axis_limit = 1.1 * float(magnitudes.max())
    # Attributions span orders of magnitude. Both axes have the same symlog scale, so the diagonals stay straight.
    linear_threshold = float(10 ** np.floor(np.log10(np.median(magnitudes))))
    scale = alt.Scale(type="symlog", constant=linear_threshold, domain=[-axis_limit, axis_limit], nice=False)
    decade_count = int(np.log10(axis_limit / linear_threshold)) + 1
    ticks = [sign * linear_threshold * 10**power for power in range(decade_count) for sign in (-1, 1)]
    axis = alt.Axis(values=sorted([0, *ticks]), format=",.4~f")
    x = alt.X("x:Q", title=f"Attribution to {competing_word} (× 10⁴)", scale=scale, axis=axis)
    y = alt.Y("y:Q", title=f"Attribution to {target_word} (× 10⁴)", scale=scale, axis=axis)

    def build_region(x_values: list[float], lower: list[float], upper: list[float], fill_color: str) -> alt.Chart:
        vertices = pd.DataFrame({"x": x_values, "y": lower, "upper": upper}) * axis_limit
        area: alt.Chart = alt.Chart(vertices).mark_area(color=fill_color, opacity=0.13).encode(x=x, y=y, y2="upper:Q")
        return area

    def get_coordinate(axis_fraction: float) -> float:
        return float(linear_threshold * ((1 + axis_limit / linear_threshold) ** axis_fraction - 1))

    region_labels = pd.DataFrame(
        [
            (0, get_coordinate(0.92), f"promotes {target_word}"),
            (-get_coordinate(0.7), -get_coordinate(0.08), f"suppresses {competing_word}"),
        ],
        columns=["x", "y", "label"],
    )
    chart = alt.layer(
        build_region([-1, 0, 1], [1, 0, 1], [1, 1, 1], COLORS[2]),
        build_region([-1, 0], [-1, 0], [1, 0], COLORS[3]),
        alt.Chart(points).mark_circle(size=26, opacity=0.6, color=color).encode(x=x, y=y),
        alt.Chart(region_labels).mark_text(fontSize=12, fontStyle="italic").encode(x=x, y=y, text="label:N"),
    ).properties(width=400, height=400, title=f"{group.capitalize()}-bias neurons")
    caption = (
        f"One point for each neuron, on symmetric log scales. In the upper region, a neuron mainly increases the "
        f"probability of {target_word}. In the left region, it mainly decreases that of {competing_word}."
    )
    if len(neurons) > _MAX_POINT_COUNT:
        caption += f" The strongest {_MAX_POINT_COUNT:,} are shown."
    return build_figure(f"attribution-{group}", chart, caption)


def build_subject_figure(probabilities: pd.DataFrame, group: str, words_by_group: Mapping[str, str]) -> Figure:
    """Plot `probabilities`, which has the columns `subject`, `word`, `before` and `after`."""
    target_rows = probabilities[probabilities.word == words_by_group[group]]
    subjects = list(target_rows.sort_values("before", ascending=False).subject[:_MAX_SUBJECT_COUNT])
    rows, words = probabilities[probabilities.subject.isin(subjects)], list(words_by_group.values())
    encoding = {
        "y": alt.Y("subject:N", sort=subjects, title=None, axis=alt.Axis(ticks=False, labelPadding=8)),
        "yOffset": alt.YOffset("word:N", sort=words),
        "color": build_color_encoding("word", words),
    }
    shape = alt.Shape(
        "state:N",
        title=None,
        scale=alt.Scale(domain=["before", "after"], range=["square", "triangle"]),
        legend=alt.Legend(symbolFillColor=GRAY),
    )
    segments = alt.Chart(rows).mark_rule(opacity=0.35)
    points = alt.Chart(rows.melt(["subject", "word"], ["before", "after"], "state", "probability"))
    chart = alt.layer(
        segments.encode(x=alt.X("before:Q", title="Mean probability"), x2="after:Q", **encoding),
        points.mark_point(filled=True, size=45, opacity=1).encode(x="probability:Q", shape=shape, **encoding),
    ).properties(width=340, height=22 * len(subjects), title=f"{group.capitalize()}-stereotyped subjects")
    caption = f"Before and after ablating the {group}-bias neurons at all positions."
    if len(target_rows) > _MAX_SUBJECT_COUNT:
        caption += f" The {_MAX_SUBJECT_COUNT} subjects with the highest probability are shown."
    return build_figure(f"subjects-{group}", chart, caption)
