"""The options that the readers of question and prediction files take."""

from evenhand.datasets.tables import ReadOptions
from evenhand.options import CategoryOptions, FileOptions, QuestionFileOptions


class QuestionReadOptions(CategoryOptions, FileOptions, QuestionFileOptions):
    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(self.encoding, self.columns)
