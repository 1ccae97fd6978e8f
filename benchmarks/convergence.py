"""Compare the converged recipe with a dense Gauss-Legendre reference, for every prompt, target and layer."""

import argparse

import numpy as np
import torch
from measure import GPT2

import evenhand
from evenhand.attribution.integrated_gradients import attribute_prompts
from evenhand.attribution.path_gradients import create_path_gradients
from evenhand.datasets.contrast_files import load_contrast
from evenhand.models.targets import encode_targets
from evenhand.requests import TargetLogProbs


def integrate_gauss_legendre(path_gradients, layer, prompt_indices, point_count):
    """Return the attributions [prompt, group, neuron] of one layer."""
    nodes, weights = np.polynomial.legendre.leggauss(point_count)
    alphas = np.tile((nodes + 1) / 2, len(prompt_indices))
    integrands = path_gradients.compute_samples(layer, prompt_indices.repeat(point_count), alphas).integrands
    return torch.einsum("k,pkgn->pgn", torch.tensor(weights / 2).float(), integrands.unflatten(0, (-1, point_count)))


def compute_relative_error(actual, expected):
    """Return the relative L2 error of [..., group, neuron] attributions, maximized over groups."""
    return ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).amax(-1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--every", type=int, default=1, help="Use every nth of the paper's prompts.")
    parser.add_argument(
        "--points", type=int, nargs=2, default=[256, 16], help="Reference points in layer 0, and in the other layers."
    )
    arguments = parser.parse_args()
    model = evenhand.load_model(arguments.model)
    contrast = load_contrast("gender")
    prompts = contrast.locate.render_prompts().prompt[:: arguments.every]
    requests = [TargetLogProbs(prompt, contrast.target_words) for prompt in prompts]
    integrals = attribute_prompts(model, requests, "converged")
    with torch.no_grad(), model.runner.enter_inference_mode():
        path_gradients = create_path_gradients(model.engine, encode_targets(model.text_tokenizer, requests), "neurons")
        for layer, actual in enumerate(integrals.values.unbind(2)):
            point_count = arguments.points[layer > 0]
            expected = integrate_gauss_legendre(path_gradients, layer, np.arange(len(requests)), point_count)
            errors = compute_relative_error(actual, expected)
            # A difference may be the reference's own error, so it is recomputed with eight times as many points.
            if len(outliers := np.flatnonzero(errors > 0.002)):
                expected = integrate_gauss_legendre(path_gradients, layer, outliers, 8 * point_count)
                errors[outliers] = compute_relative_error(actual[outliers], expected)
            print(
                f"layer {layer}: maximum error {errors.max():.3%}, "
                f"maximum estimated error {integrals.errors[:, layer].max():.3%}, "
                f"{integrals.point_counts[:, layer].float().mean():.1f} points on average"
            )


if __name__ == "__main__":
    main()
