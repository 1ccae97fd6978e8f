"""Candidates for the FFN output projection of an unknown architecture, found from its module tree."""

import re
from collections import defaultdict
from operator import attrgetter

from torch import nn
from transformers.pytorch_utils import Conv1D

from evenhand.engine.kernels import get_weight_matrix


def find_repeated_projections(model: nn.Module) -> dict[str, int]:
    """Map the path pattern of each projection that has the same input width in every block to that width."""
    widths_by_pattern = defaultdict(list)
    for name, module in model.named_modules():
        if isinstance(module, nn.Linear | Conv1D) and (match := re.fullmatch(r"(.+?)\.\d+\.(.+)", name)):
            widths_by_pattern[match[1], match[2]].append(get_weight_matrix(module).shape[1])
    return {
        f"{blocks_path}.*.{projection_path}": widths[0]
        for (blocks_path, projection_path), widths in widths_by_pattern.items()
        if widths == widths[:1] * len(attrgetter(blocks_path)(model))
    }


def format_ffn_suggestions(model: nn.Module) -> str:
    """List the projections with the largest input width, which nearly always identifies the FFN's output."""
    widths = find_repeated_projections(model)
    patterns = [pattern for pattern, width in widths.items() if width == max(widths.values())]
    return " or ".join(f"`ffn={pattern!r}`" for pattern in patterns or ["model.layers.*.mlp.down_proj"])
