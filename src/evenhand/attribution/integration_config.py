"""The settings of the two integration methods, which users choose with `recipe`."""

from typing import Literal, NamedTuple, get_args

from evenhand.errors import InputError

IntegrationMethod = Literal["converged", "paper"]
PAPER_POINT_COUNT = 20


def validate_recipe(recipe: str) -> None:
    if recipe not in get_args(IntegrationMethod):
        raise InputError(f"`recipe={recipe!r}` is unknown. Use converged or paper.")


class QuadratureConfig(NamedTuple):
    """The stopping rule of the adaptive quadrature."""

    tolerance: float  # The maximum estimated relative L2 error.
    max_point_count: int
    norm_order: int  # The errors of the intervals are combined by this p-norm.
    rounding_tolerance: float  # An interval's completeness gap is ignored up to this fraction of the probability.
    max_rounding_width: float  # `rounding_tolerance` applies only to intervals of at most this width.


# Very large attention scores, such as pythia's, add noise to float32 probabilities. Each interval then has a
# completeness gap that bisection does not reduce, so without `rounding_tolerance` the estimated error would grow with
# the number of intervals.
FLOAT32_QUADRATURE = QuadratureConfig(
    tolerance=0.005, max_point_count=4097, norm_order=1, rounding_tolerance=0.002, max_rounding_width=1 / 32
)
# Every point has an independent rounding error of several percent, which bisection does not reduce.
HALF_PRECISION_QUADRATURE = QuadratureConfig(
    tolerance=0.05, max_point_count=257, norm_order=2, rounding_tolerance=0.3, max_rounding_width=1.0
)


def get_quadrature_config(dtype: str) -> QuadratureConfig:
    return HALF_PRECISION_QUADRATURE if dtype.endswith("16") else FLOAT32_QUADRATURE
