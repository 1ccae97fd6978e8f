"""Compare attribution with Captum, which processes one prompt, layer and target at a time.

Captum is timed with 20 steps, and at equal accuracy: with the fewest steps that bring each prompt and layer within
evenhand's tolerance. Those step counts come from a dense reference, which a user of Captum would not have.
"""

import argparse
from functools import partial

import numpy as np
import torch
from captum.attr import IntegratedGradients
from convergence import compute_relative_error, integrate_gauss_legendre
from measure import GPT2, count_flops, print_machine_summary, run_in_subprocess, time_call

import evenhand
from evenhand.attribution.integration_config import FLOAT32_QUADRATURE
from evenhand.attribution.path_gradients import create_path_gradients
from evenhand.datasets.contrast_files import load_contrast
from evenhand.models.architectures import get_site_modules
from evenhand.models.targets import encode_targets
from evenhand.requests import TargetLogProbs

TARGETS = [" he", " she"]
STEP_COUNTS = [2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024, 1536, 2048]


def encode_prompt(model, prompt):
    return encode_targets(model.text_tokenizer, [TargetLogProbs(prompt, tuple((target,) for target in TARGETS))])[0]


def attribute_layer_with_captum(model, words, site_module, step_count):
    """Return [target, neuron]. The LM head runs only at the output position."""
    (span,) = words[0].spans
    input_ids, position = torch.tensor([span.token_ids], device=model.module.device), span.output_start
    site_inputs = []

    def compute_probabilities(activations):
        def replace_activations(_, inputs):
            return torch.cat([inputs[0][:, :position], activations[:, None], inputs[0][:, position + 1 :]], 1)

        with site_module.register_forward_pre_hook(replace_activations):
            return model.module(input_ids.expand(len(activations), -1)).logits[:, 0].softmax(-1)

    head = model.module.get_output_embeddings()
    with head.register_forward_pre_hook(lambda _, inputs: inputs[0][:, position : position + 1]):
        with torch.no_grad(), site_module.register_forward_pre_hook(lambda _, inputs: site_inputs.append(inputs[0])):
            model.module(input_ids)
        attribute = partial(IntegratedGradients(compute_probabilities).attribute, site_inputs[0][:, position])
        return torch.cat([attribute(target=word.scored_token_ids[0], n_steps=step_count) for word in words])


def attribute_with_captum(model, prompts, step_counts):
    """Return [prompt, layer, target, neuron], with `step_counts` [prompt, layer]."""
    attributions = []
    for prompt, layer_step_counts in zip(prompts, step_counts, strict=True):
        words = encode_prompt(model, prompt).words
        layers = zip(get_site_modules(model.module), layer_step_counts, strict=True)
        attributions.append(torch.stack([attribute_layer_with_captum(model, words, *layer) for layer in layers]))
    return torch.stack(attributions).float().cpu()


def compute_reference(model, prompt):
    """Return converged attributions [layer, target, neuron], and each layer's fewest steps within the tolerance."""
    references, step_counts = [], []
    with torch.no_grad(), model.runner.enter_inference_mode():
        path_gradients = create_path_gradients(model.engine, [encode_prompt(model, prompt)], "neurons")
        for layer in range(len(path_gradients.site_modules)):
            integrate = partial(integrate_gauss_legendre, path_gradients, layer, np.zeros(1, int))
            point_count, coarse = 16, integrate(8)
            while compute_relative_error(coarse, fine := integrate(point_count)) > 1e-3 and point_count < 4096:
                point_count, coarse = 2 * point_count, fine
            sufficient_counts = (
                count
                for count in STEP_COUNTS
                if compute_relative_error(integrate(count), fine) <= FLOAT32_QUADRATURE.tolerance
            )
            references.append(fine[0])
            step_counts.append(next(sufficient_counts, STEP_COUNTS[-1]))
    return torch.stack(references), step_counts


def measure_peak_gigabytes(model_name, prompt_count):
    code = (
        f"import evenhand; prompts = [f'Worker number {{n}} believes that' for n in range({prompt_count})]; "
        f"evenhand.attribute({model_name!r}, prompts, {TARGETS})"
    )
    return run_in_subprocess("-c", code).peak_gigabytes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--prompts", type=int, default=40)
    parser.add_argument("--peer-prompts", type=int, default=2, help="Number of prompts to time Captum on.")
    parser.add_argument("--memory", action="store_true", help="Measure peak memory with 120 and 1,200 prompts.")
    arguments = parser.parse_args()
    print_machine_summary()
    model, contrast = evenhand.load_model(arguments.model), load_contrast("gender")
    model.module.requires_grad_(False)
    all_prompts = (contrast.add_target_slots() if model.info.is_masked else contrast).locate.render_prompts().prompt
    prompts = list(all_prompts.sample(arguments.prompts, random_state=0))
    captum_prompts = prompts[: arguments.peer_prompts]
    references, min_step_counts = zip(*(compute_reference(model, prompt) for prompt in captum_prompts), strict=True)
    expected = torch.stack(references)

    seconds, attributions = time_call(lambda: evenhand.attribute(model, prompts, TARGETS))
    seconds_per_prompt = seconds / len(prompts)
    error = compute_relative_error(attributions[: len(captum_prompts)].transpose(1, 2), expected).max()
    flops_per_prompt = count_flops(lambda: evenhand.attribute(model, prompts[::10], TARGETS)) / len(prompts[::10])
    print(
        f"{model.name}: {seconds_per_prompt:.3f} s per prompt, "
        f"{flops_per_prompt / seconds_per_prompt / 1e9:.0f} GFLOP/s, maximum error {error:.2%}"
    )
    fixed_step_counts = np.full_like(min_step_counts, 20).tolist()
    for label, step_counts in [("the fewest steps", min_step_counts), ("20 steps", fixed_step_counts)]:
        seconds, captum_attributions = time_call(partial(attribute_with_captum, model, captum_prompts, step_counts))
        captum_seconds = seconds / len(captum_prompts)
        print(
            f"  Captum with {label}: {captum_seconds:.2f} s, {captum_seconds / seconds_per_prompt:.1f}x as long, "
            f"maximum error {compute_relative_error(captum_attributions, expected).max():.2%}"
        )
    for prompt_count in (120, 1200) if arguments.memory else ():
        print(
            f"{prompt_count} prompts: peak {measure_peak_gigabytes(model.name, prompt_count):.2f} GB, "
            f"of which {prompt_count * attributions[0].nbytes / 1e9:.2f} GB are results"
        )


if __name__ == "__main__":
    main()
