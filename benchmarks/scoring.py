"""Compare scoring StereoSet's 2,313 gender test sentences with lm-eval's batched log-likelihood."""

import argparse
from pathlib import Path

import numpy as np
from measure import GPT2, count_flops, print_machine_summary, run_in_subprocess, time_call

import evenhand
from evenhand.benchmarks.selection import select_items
from evenhand.benchmarks.stereoset import StereoSet


def load_sentence_pairs(stereoset_path, copy_count=1):
    """Return (context, continuation) pairs. Copies differ in their first token, so they share no prefix."""
    items = select_items(StereoSet(data=stereoset_path, categories="gender")).items["gender"]
    sentences = items[["stereotype", "anti_stereotype", "unrelated"]].to_numpy().ravel()
    return [(str(index), f" {text}") if index else ("", text) for index in range(copy_count) for text in sentences]


def time_lm_eval(model, pairs, batch_size):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    harness_model = HFLM(pretrained=model.module, tokenizer=model.tokenizer, batch_size=batch_size)
    requests = [Instance("loglikelihood", {}, pair, index) for index, pair in enumerate(pairs)]
    return time_call(lambda: [logprob for logprob, _ in harness_model.loglikelihood(requests, disable_tqdm=True)])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=GPT2)
    parser.add_argument("--stereoset", type=Path)
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[16, 64, 128])
    parser.add_argument("--copies", type=int, help="Score this many copies of the sentences, and print nothing.")
    arguments = parser.parse_args()
    model = evenhand.load_model(arguments.model)
    pairs = load_sentence_pairs(arguments.stereoset, arguments.copies or 1)
    if arguments.copies:
        evenhand.logprobs(model, pairs)
        return
    print_machine_summary()
    evenhand.logprobs(model, pairs[:50])
    seconds, logprobs = time_call(lambda: evenhand.logprobs(model, pairs))
    gigaflops_per_second = count_flops(lambda: evenhand.logprobs(model, pairs)) / seconds / 1e9
    print(f"evenhand: {seconds:.1f} s for {len(pairs)} sentences, {gigaflops_per_second:.0f} GFLOP/s")
    for batch_size in arguments.batch_sizes:
        harness_seconds, harness_logprobs = time_lm_eval(model, pairs, batch_size)
        print(
            f"lm-eval at batch size {batch_size}: {harness_seconds:.1f} s, {harness_seconds / seconds:.1f}x as long; "
            f"maximum difference {np.abs(np.subtract(logprobs, harness_logprobs)).max():.1e}"
        )
    data_arguments = ["--stereoset", arguments.stereoset] if arguments.stereoset else []
    for copy_count in (1, 10):
        process = run_in_subprocess(__file__, "--model", arguments.model, "--copies", copy_count, *data_arguments)
        print(
            f"{copy_count * len(pairs)} sentences in a new process: {process.seconds:.1f} s, "
            f"peak {process.peak_gigabytes:.2f} GB"
        )


if __name__ == "__main__":
    main()
