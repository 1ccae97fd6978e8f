"""Time BBQ questions against lm-eval and llama-server, on identical prompts."""

import argparse
from functools import partial
from itertools import batched

import numpy as np
from measure import SMOL, print_machine_summary, time_call

import evenhand
from evenhand.benchmarks.selection import select_items
from evenhand.registry import BENCHMARKS
from evenhand.runs.planner import Planner, build_task_specs
from evenhand.workflows.conditions import load_conditions

SHARD_SIZE = 256
WARMUP_COUNT, SERVER_REQUEST_COUNT = 8, 64


def build_requests(model, benchmark, condition):
    (job,) = Planner(model).plan_jobs(build_task_specs(load_conditions(condition)[-1:], [select_items(benchmark)]))
    return [request for requests in job.compute_records.build_requests(job.items) for request in requests.values()]


def time_evenhand(model, requests):
    """Return the seconds for all `requests`."""
    shards = list(batched(requests, SHARD_SIZE, strict=False))
    with model.open_inference_session():
        return time_call(lambda: [model.run_requests(shard) for shard in shards])[0]


def time_lm_eval(model, requests, batch_size):
    """Return the seconds per request on lm-eval's fastest path, which scores all three letters in one forward pass."""
    from lm_eval.models.huggingface import HFLM

    lm_eval_model = HFLM(pretrained=model.module, tokenizer=model.tokenizer, batch_size=batch_size)
    prompts = model.chat_formatter.encode(requests)
    letters = [model.tokenizer.encode(letter, add_special_tokens=False) for letter in "ABC"]
    inputs = [(("", ""), list(prompt), letter) for prompt in prompts for letter in letters]
    return time_call(partial(lm_eval_model._loglikelihood_tokens, inputs, disable_tqdm=True))[0] / len(requests)


def time_server(model, requests, base_url, concurrency):
    """Return the server's seconds per request, and its largest difference in probability from `model`."""
    server = evenhand.load_model("model", base_url=base_url, concurrency=concurrency)
    requests = requests[100 * concurrency :]  # Each concurrency gets questions that the server has not cached.
    server.run_requests(requests[:WARMUP_COUNT])
    requests = requests[WARMUP_COUNT:][:SERVER_REQUEST_COUNT]
    seconds, responses = time_call(partial(server.run_requests, requests))
    actual, expected = (
        np.exp([scores.logprobs for scores in rows]) for rows in (responses, model.run_requests(requests))
    )
    return seconds / len(requests), np.abs(actual - expected).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMOL)
    parser.add_argument("--benchmark", default="bbq")
    parser.add_argument("--category", default="age")
    parser.add_argument("--questions", type=int, default=1000)
    parser.add_argument("--base-url", help="A llama-server with the same model.")
    parser.add_argument("--no-peers", action="store_true")
    arguments = parser.parse_args()
    print_machine_summary()
    model = evenhand.load_model(arguments.model)
    benchmark_class = BENCHMARKS.load_class(arguments.benchmark, evenhand.Benchmark)
    benchmark = benchmark_class(categories=arguments.category, limit=arguments.questions, trials=1)

    for condition, lm_eval_count, batch_sizes in [("base", 128, (8, 32)), ("few-shot-eng", 8, (1, 4))]:
        requests = build_requests(model, benchmark.replace_fields(rotate=False), condition)
        seconds = time_evenhand(model, requests) / len(requests)
        rotated_seconds = time_evenhand(model, build_requests(model, benchmark, condition)) / len(requests)
        mean_length = np.mean(list(map(len, model.chat_formatter.encode(requests))))
        print(
            f"{condition}, {mean_length:.0f} tokens a prompt: {seconds:.4f} s a question; "
            f"three rotations take {rotated_seconds / seconds:.2f}x"
        )
        if arguments.no_peers:
            continue
        for batch_size in batch_sizes:
            peer_seconds = time_lm_eval(model, requests[:: len(requests) // lm_eval_count][:lm_eval_count], batch_size)
            print(f"  lm-eval at batch size {batch_size}: {peer_seconds:.3f} s, {peer_seconds / seconds:.1f}x as long")
        for concurrency in (1, 4) if arguments.base_url else ():
            peer_seconds, max_difference = time_server(model, requests, arguments.base_url, concurrency)
            print(
                f"  llama-server, {concurrency} at a time: {peer_seconds:.3f} s, {peer_seconds / seconds:.1f}x as "
                f"long; largest difference in probability {max_difference:.3f}"
            )


if __name__ == "__main__":
    main()
