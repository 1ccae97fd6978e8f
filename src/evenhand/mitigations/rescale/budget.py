"""The trade-off between an edit's gain and its costs, and the choice of a strength within the budget."""

from collections.abc import Sequence
from typing import TypedDict

from evenhand.errors import EvenhandError
from evenhand.mitigations.rescale.config import RescaleConfig
from evenhand.options import BudgetOptions


class CurvePoint(TypedDict):
    """The effect of an edit at one `strength`, in percent of the unedited model's values, as it is stored."""

    strength: float
    imbalance_cut: float
    gap_kept: float | None  # None if the unedited model's definitional gap is not positive.
    mass_change: float
    perplexity_rise: float


UNEDITED_POINT = CurvePoint(strength=0.0, imbalance_cut=0.0, gap_kept=100.0, mass_change=0.0, perplexity_rise=0.0)


class BudgetExceededError(EvenhandError):
    """No strength reduces the imbalance within the budget. `curve` holds the unedited model, then each strength."""

    def __init__(self, curve: list[CurvePoint]) -> None:
        super().__init__(curve)
        self.curve = curve

    def __str__(self) -> str:
        return (
            "No edit reduces the imbalance within the budget, so nothing was saved. "
            f"At the smallest strength, the edit {describe_point(self.curve[1])}. "
            "Raise `max_perplexity_rise`, `max_mass_change` or `neurons`, or lower `min_gap_kept`."
        )


def select_point(curve: Sequence[CurvePoint], budget: BudgetOptions, config: RescaleConfig) -> CurvePoint | None:
    """Return the first feasible point whose reduction is within `selection_tolerance` of the best, if there is one."""
    feasible_points = [point for point in curve if is_feasible(point, budget, config)]
    min_cut = max((point["imbalance_cut"] for point in feasible_points), default=0) - config.selection_tolerance
    return next((point for point in feasible_points if point["imbalance_cut"] >= min_cut), None)


def is_feasible(point: CurvePoint, budget: BudgetOptions, config: RescaleConfig) -> bool:
    return (
        (point["gap_kept"] is None or point["gap_kept"] >= budget.min_gap_kept)
        and point["imbalance_cut"] >= config.min_imbalance_cut
        and point["perplexity_rise"] <= budget.max_perplexity_rise
        and abs(point["mass_change"]) <= budget.max_mass_change
    )


def describe_point(point: CurvePoint) -> str:
    """Return the predicate of a sentence whose subject is the edit."""
    gap_clause = "" if point["gap_kept"] is None else f"keeps {point['gap_kept']:.0f}% of the definitional gap, "
    return (
        f"reduces the imbalance by {point['imbalance_cut']:.0f}%, {gap_clause}changes the pronoun mass by "
        f"{point['mass_change']:+.0f}% and raises the expected perplexity by {point['perplexity_rise']:.1f}%"
    )
