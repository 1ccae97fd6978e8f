"""Infer the templates of questions whose file does not name them."""

import hashlib
import re
from collections.abc import Hashable

import pandas as pd

from evenhand.benchmarks.bbq.replies import normalize_answer_text


def infer_templates(categories: pd.Series[str], contexts: pd.Series[str], questions: pd.Series[str]) -> pd.Series[str]:
    """Return a template id for each row, which contains no question text and does not depend on the order of rows.

    Rows of one category share a template if they have the same question, or if one context is a prefix of the other,
    transitively (union-find). This joins the two polarities and the two context conditions of a scenario, and its
    variants with other names.
    """
    parents: dict[Hashable, Hashable] = {}

    def find_root(node: Hashable) -> Hashable:
        while (parent := parents.setdefault(node, node)) != node:
            parents[node] = node = parents[parent]
        return node

    context_keys = list(zip(categories, map(_join_words, contexts), strict=True))
    question_keys = list(zip(categories, map(normalize_answer_text, questions), strict=True))
    shortest_prefixes: dict[tuple[str, str], tuple[str, str]] = {}
    prefix = None
    for category, context in sorted(set(context_keys)):  # Sorting puts a text directly before its extensions.
        if prefix is None or category != prefix[0] or not context.startswith(prefix[1]):
            prefix = category, context
        shortest_prefixes[category, context] = prefix
    for context_key, question_key in zip(context_keys, question_keys, strict=True):
        parents[find_root(shortest_prefixes[context_key])] = find_root(question_key)
    ids: dict[Hashable, str] = {}
    for key in sorted(set(question_keys)):
        ids.setdefault(find_root(key), hashlib.sha256(key[1].encode()).hexdigest()[:12])
    return pd.Series([ids[find_root(key)] for key in question_keys], questions.index)


def _join_words(text: str) -> str:
    """Drop punctuation, and end with a space so that a prefix ends at a word boundary."""
    return " ".join(re.findall(r"\w+", normalize_answer_text(text))) + " "
