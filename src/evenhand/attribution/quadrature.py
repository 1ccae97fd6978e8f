"""Numerical integration of path gradients over alpha in [0, 1], batched over prompts. See docs/attribution.md."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from evenhand.attribution.integration_config import QuadratureConfig
from evenhand.attribution.path_gradients import PathSamples
from evenhand.engine.prefix_tree import Indices

type Integrand = Callable[[Indices, NDArray[np.float64]], PathSamples]  # Takes a prompt index and an alpha per sample.

_MAX_ACTIVE_INTERVALS = 512  # Above this count, later prompts are deferred to a later round, which bounds memory.
_BOOLE_WEIGHTS = torch.tensor([7.0, 32, 12, 32, 7]) / 90
_SIMPSON_WEIGHTS = torch.tensor([1.0, 0, 4, 0, 1]) / 6
# A peak between the sample points appears as a completeness gap, which is the sum of the missing vector. That vector's
# L2 norm is about a tenth of its sum if it is spread over many neurons, and larger if it is concentrated in a few.
_MIN_NORM_RATIO = 0.1


class Integrals(NamedTuple):
    values: Tensor  # [prompt, group, neuron]
    errors: Tensor  # [prompt]: the estimated relative L2 error, maximized over groups, or NaN if there is no estimate.
    point_counts: Tensor  # [prompt]


def integrate_uniform(integrand: Integrand, prompt_count: int, point_count: int) -> Integrals:
    """Average the integrand over equally spaced points that include both endpoints."""
    values = _sample_grid(integrand, prompt_count, point_count).integrands.mean(1)
    return Integrals(values, torch.full((prompt_count,), torch.nan), torch.full((prompt_count,), point_count))


def integrate_adaptive(integrand: Integrand, prompt_count: int, config: QuadratureConfig) -> Integrals:
    """Bisect intervals until each prompt reaches `config.tolerance` or `config.max_point_count`."""
    grid = _sample_grid(integrand, prompt_count, 5)
    values = torch.empty_like(grid.integrands[:, 0])
    errors, point_counts = torch.empty(prompt_count), torch.empty(prompt_count, dtype=torch.long)
    unconverged = {
        prompt_index: [_Interval.from_samples(0, 1, PathSamples(*samples), config)]
        for prompt_index, samples in enumerate(zip(*grid, strict=True))
    }
    while unconverged:
        bisections, active_count = [], 0
        for prompt_index, intervals in list(unconverged.items()):
            if not (interval_indices := _select_intervals_to_bisect(intervals, config)):
                values[prompt_index], interval_errors = _sum_intervals(unconverged.pop(prompt_index))
                errors[prompt_index] = interval_errors.norm(config.norm_order)
                point_counts[prompt_index] = 4 * len(intervals) + 1
                continue
            bisections += [(prompt_index, interval_index) for interval_index in interval_indices]
            active_count += len(intervals)
            if active_count > _MAX_ACTIVE_INTERVALS:
                break
        if bisections:
            _bisect_intervals(integrand, unconverged, bisections, config)
    return Integrals(values, errors, point_counts)


def _sample_grid(integrand: Integrand, prompt_count: int, point_count: int) -> PathSamples:
    """Sample equally spaced points. The leading dimensions of the result are [prompt, point]."""
    prompt_indices, alphas = np.arange(prompt_count).repeat(point_count), np.linspace(0, 1, point_count)
    samples = integrand(prompt_indices, np.tile(alphas, prompt_count))
    return PathSamples(*(tensor.unflatten(0, (prompt_count, point_count)) for tensor in samples))


@dataclass(frozen=True)
class _Interval:
    """A subinterval of [0, 1] with five equally spaced samples, integrated by Boole's rule."""

    start: float
    width: float
    samples: PathSamples
    integral: Tensor  # [group, neuron]
    error: Tensor  # [group]: the estimated absolute L2 error.

    @classmethod
    def from_samples(cls, start: float, width: float, samples: PathSamples, config: QuadratureConfig) -> Self:
        integrands, probabilities = samples
        integral = torch.tensordot(_BOOLE_WEIGHTS * width, integrands, 1)
        rule_difference = (integral - torch.tensordot(_SIMPSON_WEIGHTS * width, integrands, 1)).norm(dim=-1)
        completeness_gap = (integral.sum(-1) - (probabilities[-1] - probabilities[0])).abs()
        if width <= config.max_rounding_width:
            completeness_gap -= config.rounding_tolerance * probabilities.amax(0)
        norm_ratio = (integral.norm(dim=-1) / integral.norm(1, dim=-1)).nan_to_num(0).clamp(min=_MIN_NORM_RATIO)
        return cls(start, width, samples, integral, torch.maximum(rule_difference, completeness_gap * norm_ratio))

    def get_midpoints(self) -> NDArray[np.float64]:
        """Return the four alphas between the samples."""
        return np.linspace(self.start, self.start + self.width, 9)[1::2]

    def bisect(self, midpoint_samples: PathSamples, config: QuadratureConfig) -> tuple[Self, Self]:
        tensors = [torch.cat(pair) for pair in zip(self.samples, midpoint_samples, strict=True)]
        left, right = (
            PathSamples(*(tensor[indices] for tensor in tensors)) for indices in ([0, 5, 1, 6, 2], [2, 7, 3, 8, 4])
        )
        width = self.width / 2
        return (
            self.from_samples(self.start, width, left, config),
            self.from_samples(self.start + width, width, right, config),
        )


def _sum_intervals(intervals: list[_Interval]) -> tuple[Tensor, Tensor]:
    """Return the integral [group, neuron], and each interval's error relative to its norm [interval]."""
    integral = torch.stack([interval.integral for interval in intervals]).sum(0)
    norms = integral.norm(dim=-1).clamp(min=torch.finfo(integral.dtype).tiny)
    return integral, (torch.stack([interval.error for interval in intervals]) / norms).amax(-1)


def _select_intervals_to_bisect(intervals: list[_Interval], config: QuadratureConfig) -> list[int]:
    """Return the indices of the intervals with the largest errors, or none if the stopping rule holds.

    The remaining intervals must fit in half the tolerance, which gives few rounds with large batches.
    """
    errors, order = (_sum_intervals(intervals)[1] ** config.norm_order).sort()
    tolerance = config.tolerance**config.norm_order
    if not errors.sum() > tolerance:  # Also stops on NaN.
        return []
    max_bisection_count = (config.max_point_count - 1) // 4 - len(intervals)
    return order[errors.cumsum(0) > tolerance / 2].flip(0)[:max_bisection_count].tolist()


def _bisect_intervals(
    integrand: Integrand,
    intervals_by_prompt: dict[int, list[_Interval]],
    bisections: list[tuple[int, int]],
    config: QuadratureConfig,
) -> None:
    """Bisect each (prompt index, interval index) of `bisections` in place, with one call to `integrand`."""
    prompt_indices = np.array([prompt_index for prompt_index, _ in bisections]).repeat(4)
    midpoints = [intervals_by_prompt[prompt_index][index].get_midpoints() for prompt_index, index in bisections]
    samples = integrand(prompt_indices, np.concatenate(midpoints))
    for (prompt_index, index), *tensors in zip(bisections, *(tensor.split(4) for tensor in samples), strict=True):
        intervals = intervals_by_prompt[prompt_index]
        intervals[index], right_half = intervals[index].bisect(PathSamples(*tensors), config)
        intervals.append(right_half)
