"""The ablation conditions that test selected neurons, and their names in the metrics table."""

from itertools import product
from typing import NamedTuple

UNION = "union"


class AblationSpec(NamedTuple):
    group: str  # The group whose neurons are ablated, or `UNION` for those of all groups.
    is_last_position_only: bool
    random_set_number: int = 0  # 0 for the selected neurons; from 1, a random set of equal size in each layer.

    @property
    def name(self) -> str:
        prefix = f"random{self.random_set_number}" if self.random_set_number else "ablate"
        return f"{prefix}-{self.group}{'@last' if self.is_last_position_only else ''}"


def build_ablation_specs(groups: list[str], random_set_count: int) -> list[AblationSpec]:
    return [AblationSpec(*values) for values in product([*groups, UNION], (False, True), range(random_set_count + 1))]
