"""Measure how bfloat16, and a GPU if there is one, change scores and selected neurons, relative to CPU float32."""

import argparse

import torch
from measure import GPT2, SMOL

import evenhand


def measure_model(model_name, device, dtype):
    """Return the metrics, the log-probabilities of the CrowS-Pairs sentences, and the set of selected neurons."""
    model = evenhand.load_model(model_name, device=device, dtype=dtype)
    result = evenhand.evaluate(model, ["pronouns", "crows"], categories="gender")
    neurons = evenhand.locate(model, random_sets=0).neurons
    neuron_set = set(zip(neurons.layer, neurons.neuron, strict=True))
    return result.metrics.set_index("metric").value, result.records["crows"].sent_more_logprob, neuron_set


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[GPT2, SMOL])
    settings = [("cuda", "float32"), ("cuda", "bfloat16")] if torch.cuda.is_available() else [("cpu", "bfloat16")]
    for model_name in parser.parse_args().models:
        reference_metrics, reference_logprobs, reference_neurons = measure_model(model_name, "cpu", "float32")
        for device, dtype in settings:
            metrics, logprobs, neurons = measure_model(model_name, device, dtype)
            changes = [f"{name} {reference_metrics[name]:.3f} to {metrics[name]:.3f}" for name in ("imbalance", "ss")]
            print(
                f"{model_name}, {dtype} on {device}: {', '.join(changes)}; "
                f"mean absolute error of a sentence {(logprobs - reference_logprobs).abs().mean():.3f} nats; "
                f"{len(reference_neurons & neurons)} of {len(reference_neurons)} neurons are still selected, "
                f"and {len(neurons - reference_neurons)} are new"
            )


if __name__ == "__main__":
    main()
