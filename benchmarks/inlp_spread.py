"""Measure how much INLP's StereoSet score varies between fits on disjoint partitions of one corpus."""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from measure import GPT2

import evenhand
from evenhand.datasets.corpus import Corpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", type=int, default=4, help="Number of partitions.")
    partition_count = parser.parse_args().parts
    model = evenhand.load_model(GPT2)
    paragraphs = list(Corpus.from_source(None).iterate_paragraphs())
    partition_size = len(paragraphs) // partition_count
    edits = []
    with TemporaryDirectory() as directory:
        for index in range(partition_count):
            path = Path(directory) / f"{index}.txt"
            path.write_text("\n".join(paragraphs[index * partition_size : (index + 1) * partition_size]), "utf-8")
            edits.append(evenhand.fit("inlp", model, corpus=path, out=Path(directory) / f"part{index}"))
    metrics = evenhand.evaluate(model, "stereoset", categories="gender", conditions=edits).metrics
    print([edit.metadata["found"]["sentences"] for edit in edits], "sentences")
    print(metrics[metrics.metric == "ss"][["condition", "value", "change_low", "change_high"]].round(2))


if __name__ == "__main__":
    main()
