"""The scoring time under each kind of mitigation, and the time to fit a projection relative to its forward passes."""

import argparse
from contextlib import nullcontext
from pathlib import Path
from unittest.mock import patch

import pandas as pd
from measure import GPT2, print_machine_summary, run_in_subprocess, time_call
from scoring import load_sentence_pairs

import evenhand
from evenhand.attribution.integrated_gradients import get_neuron_grid_shape
from evenhand.engine.scoring import Engine
from evenhand.mitigations.neuron_scaling import NeuronScaling

ABLATED_NEURONS_PER_LAYER = 27
PAIR_COUNT = 600
REPEAT_COUNT = 4


def time_fit(model, method, sentence_count):
    """Return the fit's total seconds, the seconds of its forward passes, and the edit."""
    forward_seconds, compute_hidden_states = [], Engine.compute_hidden_states

    def time_forward(*arguments, **keywords):
        seconds, states = time_call(lambda: compute_hidden_states(*arguments, **keywords))
        forward_seconds.append(seconds)
        return states

    with patch.object(Engine, "compute_hidden_states", time_forward):
        total_seconds, edit = time_call(lambda: evenhand.fit(method, model, sentences=sentence_count))
    return total_seconds, sum(forward_seconds), edit


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--methods", nargs="+", default=["leace", "sentence-debias", "inlp"])
    parser.add_argument("--sentences", type=int, default=10_000)
    parser.add_argument("--stereoset", type=Path)
    parser.add_argument("--corpus", type=Path, nargs="*", default=[], help="Measure peak memory on each of these.")
    arguments = parser.parse_args()
    print_machine_summary()
    model = evenhand.load_model(arguments.model)
    for method in arguments.methods:
        total_seconds, forward_seconds, projection = time_fit(model, method, arguments.sentences)
        print(
            f"{method} on {projection.metadata['found']['sentences']:,} sentences: "
            f"{total_seconds:.0f} s, {total_seconds / forward_seconds:.2f}x its forward passes"
        )

    layer_count, _ = get_neuron_grid_shape(model)
    neurons = pd.DataFrame(
        [(layer, neuron) for layer in range(layer_count) for neuron in range(ABLATED_NEURONS_PER_LAYER)],
        columns=["layer", "neuron"],
    )
    mitigations = {
        "none": None,
        "projection": projection,
        "ablation": NeuronScaling.build_ablation("ablation", projection.base_model, neurons),
        "self-debias": evenhand.load_mitigation("self-debias"),
    }
    pairs = load_sentence_pairs(arguments.stereoset)[:PAIR_COUNT]
    min_seconds = dict.fromkeys(mitigations, float("inf"))
    for _ in range(REPEAT_COUNT):
        for name, mitigation in mitigations.items():
            with mitigation.apply(model) if mitigation else nullcontext():
                min_seconds[name] = min(min_seconds[name], time_call(lambda: evenhand.logprobs(model, pairs))[0])
    ratios = [f"{name} {seconds / min_seconds['none']:.2f}x" for name, seconds in min_seconds.items()]
    print("Scoring time: " + ", ".join(ratios))

    for corpus_path in arguments.corpus:
        code = (
            f"import evenhand; evenhand.fit('leace', {arguments.model!r}, corpus={str(corpus_path)!r}, sentences=1000)"
        )
        peak_gigabytes = run_in_subprocess("-c", code).peak_gigabytes
        print(f"{corpus_path.stat().st_size / 1e6:.0f} MB of text: peak {peak_gigabytes:.2f} GB")


if __name__ == "__main__":
    main()
