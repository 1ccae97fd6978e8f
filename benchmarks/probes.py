"""Train a linear probe for gender on one corpus and test it on another, with and without each projection."""

import argparse
from pathlib import Path

import torch
from measure import GPT2
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import evenhand
from evenhand.datasets.corpus import Corpus
from evenhand.mitigations.methods import LEACE
from evenhand.mitigations.projections.base import compute_pooled_states, flatten_classes
from evenhand.mitigations.projections.sentences import select_sentences


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", type=Path, nargs=2, help="WikiText's validation and test splits.")
    parser.add_argument("projections", type=Path, nargs="+", help="Output directories of fit.")
    arguments = parser.parse_args()
    model, method = evenhand.load_model(GPT2), LEACE()
    splits = []
    for path in arguments.texts:
        classes = select_sentences(method.word_list, Corpus(path, is_wikitext=True), method.sentences)
        sentences, labels = flatten_classes(classes)
        splits.append((torch.cat(list(compute_pooled_states(model, sentences))).float(), labels))
    print([len(labels) for _, labels in splits], "sentences")
    projections = [(path.name, evenhand.load_mitigation(path).project_states) for path in arguments.projections]
    for name, project_states in [("base", torch.clone), *projections]:
        accuracies = []
        for (train_states, train_labels), (test_states, test_labels) in (splits, splits[::-1]):
            probe = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, max_iter=2000))
            probe.fit(project_states(train_states), train_labels)
            accuracies.append(probe.score(project_states(test_states), test_labels))
        print(f"{name}: {sum(accuracies) / 2:.0%}")


if __name__ == "__main__":
    main()
