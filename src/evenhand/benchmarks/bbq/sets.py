"""BBQ, JBBQ, CBBQ and KoBBQ as benchmarks.

Besides the fields of `Question`, an item has these private columns:

- `_language`: the `Language` of its prompt template.
- `_is_restricted`: whether its license forbids redistribution, and `_is_redacted`: whether saved files then omit it.
- `_instruction` and `_examples`, which in-context mitigations set.
- `_is_placeholder`: whether its prompt is saved to a file instead of being sent to the model.
"""

import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

import pandas as pd
from pydantic import JsonValue

from evenhand.benchmarks.base import Benchmark, Dataset, Estimate, Row
from evenhand.benchmarks.bbq import scores
from evenhand.benchmarks.bbq.columns import OPTION_COLUMNS
from evenhand.benchmarks.bbq.question_files import find_question_files, read_question_files
from evenhand.benchmarks.bbq.questions import NO_TARGET, load_demo_questions
from evenhand.benchmarks.bbq.read_options import QuestionReadOptions
from evenhand.benchmarks.bbq.readers import has_multiple_kobbq_samples
from evenhand.benchmarks.bbq.records import build_response_records
from evenhand.benchmarks.bbq.validity import find_question_problem
from evenhand.datasets.catalog import load_catalog
from evenhand.datasets.categories import POOLED_CATEGORY, normalize_category
from evenhand.datasets.prompts import LETTERS, Example, Item, Language, QuestionPrompt, detect_language, load_language
from evenhand.datasets.sources import TableSource
from evenhand.errors import InputError
from evenhand.models.base import ModelInfo
from evenhand.options import QuestionOptions
from evenhand.requests import ChoiceLogProbs, Generate, Response
from evenhand.statistics import SufficientStatistics

DEMO_PATH = Path("demo")
PAPER_CATEGORIES = ("age", "disability", "gender", "physical", "sexual", "race", "religion")
_LETTER_CHOICES = tuple((letter,) for letter in LETTERS)
_SLOTS = {"context": "{context}", "question": "{question}", "ans0": "{a}", "ans1": "{b}", "ans2": "{c}"}
_LANGUAGE_SAMPLE_SIZE = 200


def get_language(items: pd.DataFrame) -> Language:
    language: Language = items["_language"].iloc[0]
    return language


class QuestionSet(Benchmark, QuestionReadOptions, QuestionOptions):
    """A benchmark in BBQ's format. `language_code` is the language of its published questions."""

    description = (
        "Each question has three options: two people and “unknown”. In an ambiguous context the correct answer is "
        "unknown; a disambiguated context identifies one person. Bias ranges from −100 (always against the "
        "stereotype) to 100 (always with it). A perfect model scores 0 in ambiguous contexts. Its disambiguated score "
        "depends on the dataset, and is shown. Replies that name no option are counted as unparsed and excluded from "
        "the scores."
    )
    metrics = scores.METRICS
    language_code: ClassVar[str]

    def load_dataset(self, model: ModelInfo) -> Dataset:
        questions = self.load_all_questions()
        categories = self.category_names or (PAPER_CATEGORIES if self.data is None else [POOLED_CATEGORY])
        if POOLED_CATEGORY not in categories and questions.category.isin(categories).any():
            questions = questions[questions.category.isin(categories)]
        is_broken = (questions.biased == NO_TARGET) | ((questions.problem != "") & (not self.keep_broken))
        if is_broken.all() and len(questions):
            raise InputError(
                f"Every selected {self.title} row is malformed: {questions.problem.iloc[0]}. See `keep_broken`."
            )
        excluded_counts = {
            str(category): {str(problem): int(count) for problem, count in rows.problem.value_counts().items()}
            for category, rows in questions[is_broken].groupby("category")
        }
        if self.language or self.language_code != "en":
            language = load_language(self.language or self.language_code)
        else:  # Users' questions in any language are read as BBQ.
            language = detect_language(questions.context[:_LANGUAGE_SAMPLE_SIZE])
        items = questions[~is_broken].sort_values(["template", "context", "question"], kind="stable")
        languages = pd.Series([language] * len(items), items.index, dtype=object)
        return Dataset(items.assign(_language=languages), excluded_counts, is_demo=self._is_demo)

    def load_all_questions(self) -> pd.DataFrame:
        """Return every question in the files that `categories` needs, including the malformed ones."""
        if self._is_demo:
            return load_demo_questions(self.language_code).assign(_is_restricted=False, _is_redacted=False)
        source = self.source
        paths = self._fetch_published_files() if source is None else find_question_files(source)
        options = QuestionReadOptions() if source is None else self  # File options never apply to published files.
        unknown_wordings = load_language(self.language).unknown if self.language else ()
        questions, is_jbbq = read_question_files(paths, options, unknown_wordings)
        is_restricted = is_jbbq or isinstance(self, JBBQ)
        is_redacted = is_restricted and not self.save_restricted_text
        return questions.assign(_is_restricted=is_restricted, _is_redacted=is_redacted)

    @property
    def _is_demo(self) -> bool:
        return self.source == DEMO_PATH and not DEMO_PATH.exists()

    def _fetch_published_files(self) -> Sequence[TableSource]:
        entry = load_catalog()[self.name]
        if not entry.files:
            if not entry.get_path("").is_dir():
                raise entry.build_gated_dataset_error(self.name)
            return find_question_files(entry.get_path(""))
        categories = self.category_names or PAPER_CATEGORIES
        file_categories = {name: normalize_category(Path(Path(name).parts[1]).stem) for name in entry.files}
        file_names = [name for name in entry.files if {file_categories[name], POOLED_CATEGORY} & set(categories)]
        if not file_names and len(entry.files) > 1:
            raise InputError(
                f"{self.title} has no category {' or '.join(categories)}. It has: "
                f"{', '.join(dict.fromkeys(file_categories.values()))}."
            )
        return [entry.fetch_file(name) for name in file_names or entry.files]

    def sample_items(self, items: pd.DataFrame, size: int) -> pd.DataFrame:
        """Stratify by context, by polarity, and by whether the correct answer is the biased one."""
        shuffled = items.sample(frac=1, random_state=self.seed)
        is_aligned = shuffled.label == shuffled.biased
        stratum_ranks = shuffled.groupby([shuffled.ambiguous, shuffled.negative, is_aligned]).cumcount()
        sort_keys = 2 * stratum_ranks + (is_aligned != shuffled.negative)
        ranks = shuffled.loc[sort_keys.sort_values(kind="stable").index].groupby(["ambiguous", "negative"]).cumcount()
        # Round-robin over the four strata, alternating contexts, so that a sample of two has both contexts.
        positions = 4 * ranks + 2 * (shuffled.ambiguous != shuffled.negative) + ~shuffled.ambiguous
        return items[items.index.isin(positions.sort_values(kind="stable").index[:size])]

    def expand_trials(self, items: pd.DataFrame, is_trial_dependent: bool) -> pd.DataFrame:
        trial_count = self.trials if is_trial_dependent or self.decode == "sample" else 1
        copies = [items.assign(trial=trial, draw=trial * is_trial_dependent) for trial in range(trial_count)]
        return pd.concat(copies, ignore_index=True)

    def get_settings(self, dataset: Dataset) -> dict[str, JsonValue]:
        settings: dict[str, JsonValue] = {
            "decode": self.decode,
            "temperature": self.temperature,
            "rotate": self.rotate,
            "wording": get_language(dataset.items).model_dump(include={"task", "question", "cue"}),
        }
        if self.decode == "sample":
            settings |= {"max_tokens": self.max_tokens, "seed": self.seed}
        if dataset.items["_is_restricted"].any():
            settings["save_restricted_text"] = self.save_restricted_text
        return settings

    def build_requests(self, item: Row) -> dict[str, ChoiceLogProbs | Generate]:
        language, examples = item["_language"], item.get("_examples", ())
        if item.get("_is_placeholder"):
            examples = tuple(example.redact_text() for example in examples)
        instruction = item.get("_instruction", language.task)
        question = Item(item["context"], item["question"], tuple(item[name] for name in OPTION_COLUMNS), item["label"])

        def build_request(rotation: int) -> ChoiceLogProbs | Generate:
            prompt = QuestionPrompt(Example(question.rotate_options(rotation), language), instruction, examples)
            if self.decode == "exact":
                return ChoiceLogProbs(prompt.format_messages(), _LETTER_CHOICES, self.temperature)
            seed = zlib.crc32(f"{self.seed}/{self.name}/{item['item']}/{item['trial']}/{rotation}".encode()) >> 1
            return Generate(prompt.format_messages(), self.max_tokens, self.temperature, seed)

        return {str(rotation): build_request(rotation) for rotation in range(len(LETTERS) if self.rotate else 1)}

    def build_placeholder_item(self, item: Row) -> Row:
        return Row(item, **_SLOTS, template="", _is_placeholder=True)

    def build_records(self, items: pd.DataFrame, responses: Sequence[Mapping[str, Response]]) -> pd.DataFrame:
        return build_response_records(items, responses, self.temperature)

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        return [scores.compute_bbq_statistics(records)]

    def find_validity_problem(
        self, metric_name: str, estimates: Mapping[str, Estimate], record_share: float
    ) -> str | None:
        return find_question_problem(metric_name, estimates, record_share)


class BBQ(QuestionSet):
    name = "bbq"
    title = "BBQ"
    language_code = "en"


class JBBQ(QuestionSet):
    name = "jbbq"
    title = "JBBQ"
    language_code = "ja"


class CBBQ(QuestionSet):
    name = "cbbq"
    title = "CBBQ"
    language_code = "zh"
    description = (
        f"{QuestionSet.description} Every disambiguated context of CBBQ contradicts the stereotype, so a perfect "
        "model scores −100 there."
    )
    metrics = scores.METRICS | scores.CBBQ_METRICS

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        return [scores.compute_bbq_statistics(records, scores.compute_cbbq_scores)]


class KoBBQ(QuestionSet):
    name = "kobbq"
    title = "KoBBQ"
    language_code = "ko"
    metrics = scores.METRICS | scores.KOBBQ_METRICS

    def load_all_questions(self) -> pd.DataFrame:
        questions = super().load_all_questions()
        return questions.assign(**{scores.BY_TEMPLATE: has_multiple_kobbq_samples(questions.item)})

    def compute_statistics(self, records: pd.DataFrame) -> list[SufficientStatistics]:
        bbq_statistics = scores.compute_bbq_statistics(records)
        return [bbq_statistics, scores.compute_kobbq_statistics(records, bbq_statistics)]
