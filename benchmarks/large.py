"""Compare evenhand with batched transformers, on a GPU, for a model of Llama-3.1-8B's shape with random weights.

It needs about 40 GB of GPU memory and downloads only a small tokenizer. `--tiny` shrinks the model until its compute is
negligible, which runs on any machine and measures the host's overhead in tokens per second.
"""

import argparse
from functools import partial
from itertools import batched

import torch
import transformers
from measure import SMOL, time_call
from questions import build_requests

import evenhand
from evenhand.benchmarks.bbq.sets import BBQ
from evenhand.engine.prefix_tree import PrefixTree, Span

LLAMA_8B_SIZES = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
HEAD_COUNTS = {"num_attention_heads": 32, "num_key_value_heads": 8}
TINY_SIZES = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "vocab_size": 49152}


def build_random_model(is_tiny):
    sizes = TINY_SIZES | dict.fromkeys(HEAD_COUNTS, 1) if is_tiny else LLAMA_8B_SIZES | HEAD_COUNTS
    config = transformers.LlamaConfig(max_position_embeddings=131072, **sizes)
    dtype = torch.float32 if is_tiny else torch.bfloat16
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    return evenhand.load_model(module.eval(), tokenizer=transformers.AutoTokenizer.from_pretrained(SMOL))


def score_with_transformers(model, requests, batch_size):
    """Run left-padded batches, with the LM head on the last position only."""
    tokenizer, logprobs = model.tokenizer, []
    letter_ids = tokenizer.convert_tokens_to_ids(["A", "B", "C"])
    for batch in batched(requests, batch_size, strict=False):
        chats = [[message._asdict() for message in request.prompt] for request in batch]
        texts = tokenizer.apply_chat_template(chats, tokenize=False, add_generation_prompt=True)
        inputs = tokenizer(texts, padding=True, padding_side="left", add_special_tokens=False, return_tensors="pt")
        with torch.inference_mode():
            logits = model.module(**inputs.to(model.module.device), logits_to_keep=1, use_cache=False).logits
        logprobs.append(logits[:, -1].float().log_softmax(-1)[:, letter_ids])
    return torch.cat(logprobs).cpu()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--questions", type=int, default=1000)
    arguments = parser.parse_args()
    if not (arguments.tiny or torch.cuda.is_available()):
        parser.error("no GPU is available; use --tiny")
    model = build_random_model(arguments.tiny)
    device_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    print(f"{device_name}: {model.module.num_parameters():,} parameters, token budget {model.runner.token_budget}")

    requests = build_requests(model, BBQ(categories="age", limit=arguments.questions, trials=1), "few-shot-eng")
    model.run_requests(requests[:64])
    with model.open_inference_session():
        seconds = time_call(lambda: model.run_requests(requests))[0]
    spans = [Span(token_ids, len(token_ids) - 1) for token_ids in model.chat_formatter.encode(requests)]
    tokens_per_second = len(PrefixTree.from_spans(spans)) / seconds
    print(f"ten-shot: {len(requests)} prompts in {seconds:.1f} s, {tokens_per_second:,.0f} distinct tokens per second")
    sample = requests[:: max(1, len(requests) // 64)]
    for batch_size in (8, 32):
        score_sample = partial(score_with_transformers, model, sample, batch_size)
        score_sample()  # A warm-up, since the attention kernel plans each new shape.
        baseline_seconds = time_call(score_sample)[0] / len(sample) * len(requests)
        print(f"  padded batches of {batch_size}: {baseline_seconds:.1f} s, {baseline_seconds / seconds:.1f}x as long")
    print(f"locate, 120 prompts: {time_call(lambda: evenhand.locate(model))[0]:.0f} s")
    if torch.cuda.is_available():
        print(f"peak GPU memory: {torch.cuda.max_memory_allocated() / 1e9:.1f} GB")


if __name__ == "__main__":
    main()
