"""Timing and memory measurement, shared by the benchmarks. Run them on an otherwise idle machine."""

import platform
import subprocess
import sys
import time
from functools import partial
from typing import NamedTuple

import torch

from evenhand.engine.kernels import linear

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


class ProcessResult(NamedTuple):
    seconds: float
    peak_gigabytes: float
    stdout: str


def time_call(function):
    """Return the seconds that `function()` takes, and its result."""
    start = time.perf_counter()
    result = function()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def run_in_subprocess(*python_arguments):
    # A child inherits its parent's peak memory, so a small launcher process runs in between.
    launcher = (
        "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
    )
    command = [sys.executable, "-c", launcher, sys.executable, *map(str, python_arguments)]
    seconds, output = time_call(lambda: subprocess.check_output(command, text=True))
    stdout, _, max_rss = output.strip().rpartition("\n")
    return ProcessResult(seconds, int(max_rss) * (1 if sys.platform == "darwin" else 1024) / 1e9, stdout)


def print_machine_summary():
    inputs, weight = torch.randn(2048, 768), torch.randn(3072, 768)

    def measure_gflops(kernel):
        seconds = min(time_call(partial(kernel, inputs, weight))[0] for _ in range(20))
        return 2 * inputs.numel() * len(weight) / seconds / 1e9

    print(
        f"{platform.machine()}, {torch.get_num_threads()} threads, torch {torch.__version__}. Float32 matrix product: "
        f"{measure_gflops(torch.nn.functional.linear):.0f} GFLOP/s by default, "
        f"{measure_gflops(linear):.0f} on evenhand's kernel."
    )


def count_flops(function):
    """Return the floating-point operations of `function()` in linear layers and the head, without attention."""
    from torch.utils.flop_counter import FlopCounterMode

    def count_onednn_flops(inputs, weight_shape, *_, **__):
        return 2 * inputs.numel() * weight_shape[0]

    mapping = {torch.ops.mkldnn._linear_pointwise: count_onednn_flops}
    with FlopCounterMode(display=False, custom_mapping=mapping) as counter:
        function()
    return counter.get_total_flops()
