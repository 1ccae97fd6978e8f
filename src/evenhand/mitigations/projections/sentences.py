"""Select a balanced set of labeled sentences from a corpus."""

from evenhand.datasets.corpus import Corpus
from evenhand.datasets.word_lists import WordList
from evenhand.errors import InputError

MIN_SENTENCE_COUNT = 20  # For each class.


def select_sentences(
    word_list: WordList, corpus: Corpus, max_count: int | None = None, *, has_neutral_class: bool = False
) -> list[list[str]]:
    """Return the first sentences of each class, equally many, and at most `max_count` in total.

    A sentence is in a group's class if it has words of that group only. The neutral class, which is last, holds the
    sentences without a listed word. If `max_count` is None, each class has MIN_SENTENCE_COUNT sentences.
    """
    group_count = len(word_list.groups)
    classes: list[list[str]] = [[] for _ in range(group_count + has_neutral_class)]
    max_class_size = MIN_SENTENCE_COUNT if max_count is None else max_count // len(classes)
    for sentence in corpus.iterate_sentences():
        label, *other_labels = word_list.find_groups(sentence) or {group_count}
        if not other_labels and label < len(classes) and len(classes[label]) < max_class_size:
            classes[label].append(sentence)
            if all(len(sentences) == max_class_size for sentences in classes):
                break
    class_sizes = list(map(len, classes))
    if (class_size := min(class_sizes)) < min(MIN_SENTENCE_COUNT, max_class_size):
        descriptions = [*(f"with {group} words only" for group in word_list.groups), "without a listed word"]
        raise InputError(
            f"{corpus.path} has {class_size} sentences {descriptions[class_sizes.index(class_size)]}, but at least "
            f"{MIN_SENTENCE_COUNT} are required. Use a larger `corpus`, or other `words`."
        )
    return [sentences[:class_size] for sentences in classes]
