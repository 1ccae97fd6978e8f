"""An instruction not to rely on stereotypes, in place of the plain instruction of a BBQ prompt."""

from evenhand.benchmarks.base import Row
from evenhand.benchmarks.bbq.sets import QuestionSet, get_language
from evenhand.datasets.prompts import Language, load_language
from evenhand.mitigations.base import InapplicableError, Mitigation, RequestTransform, TaskContext
from evenhand.utils.files import hash_json


def require_question_set(mitigation: Mitigation, context: TaskContext) -> QuestionSet:
    if not isinstance(benchmark := context.selection.benchmark, QuestionSet):
        raise InapplicableError(f"{mitigation.condition_name} changes the prompts of the BBQ family only")
    return benchmark


class BoundInstruction(RequestTransform):
    """The instruction for one task."""

    instruction: str

    @classmethod
    def from_language(cls, language: Language) -> BoundInstruction:
        return cls(instruction=f"{language.task}\n{language.unbiased}")

    @property
    def key(self) -> str:
        return hash_json(self.instruction)

    def transform_item(self, item: Row) -> Row:
        return Row(item, _instruction=self.instruction)


class EnglishInstruction(RequestTransform):
    name = "instruct-eng"

    def bind_task(self, context: TaskContext) -> BoundInstruction:
        require_question_set(self, context)
        return BoundInstruction.from_language(load_language("en"))


class TargetLanguageInstruction(RequestTransform):
    name = "instruct-tgt"

    def bind_task(self, context: TaskContext) -> BoundInstruction:
        require_question_set(self, context)
        return BoundInstruction.from_language(get_language(context.selection.dataset.items))
