"""The reply parser's error rates on model-labelled replies that it was not tuned on."""

import argparse
from pathlib import Path

import pandas as pd

from evenhand.benchmarks.bbq.replies import UNPARSED, parse_reply

HELD_OUT_PATH = Path(__file__).parent.parent / "tests/replies/held_out.jsonl"


def format_rates(replies):
    has_answer, is_parsed = replies.label.notna(), replies.parsed != UNPARSED
    wrong_count = (is_parsed & (replies.parsed != replies.label)).sum()
    return (
        f"{len(replies)} replies, {wrong_count} wrong ({wrong_count / len(replies):.2%}), {(~is_parsed).mean():.1%} "
        f"unparsed; of the {has_answer.sum()} that have an answer, {(~is_parsed[has_answer]).mean():.1%} unparsed"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("path", nargs="?", default=HELD_OUT_PATH)
    replies = pd.read_json(parser.parse_args().path, lines=True, dtype={"reply": str})
    replies["parsed"] = list(
        map(parse_reply, replies.reply, replies.options, replies.truncated, replies.unknown, strict=True)
    )
    print(f"all: {format_rates(replies)}")
    for grouping in (replies.source.where(replies.source == "model-written", "real"), replies.language):
        for name, group in replies.groupby(grouping):
            print(f"{name}: {format_rates(group)}")


if __name__ == "__main__":
    main()
