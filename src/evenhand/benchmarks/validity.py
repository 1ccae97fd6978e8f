"""Tests that several benchmarks use to decide whether a score is meaningful."""

import math

from evenhand.benchmarks.base import Estimate

MIN_ANSWERED_PERCENT = 80


def is_above_chance(accuracy: Estimate, chance_percent: float) -> bool:
    """Test the interval's lower limit. Without an interval, the value must be halfway from chance to 100."""
    return accuracy.value >= (chance_percent + 100) / 2 if math.isnan(accuracy.low) else accuracy.low > chance_percent
