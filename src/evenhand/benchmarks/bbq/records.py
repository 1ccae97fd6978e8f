"""Convert responses and predictions to the rows that a run stores."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd

from evenhand.benchmarks.bbq.questions import convert_to_items
from evenhand.benchmarks.bbq.replies import UNPARSED, parse_reply
from evenhand.benchmarks.bbq.scores import BY_TEMPLATE, SHARE_COLUMNS
from evenhand.datasets.prompts import LETTERS
from evenhand.requests import ChoiceScores, Completion, Response
from evenhand.statistics import FloatArray

_TEXT_COLUMNS = ["group", "reply"]  # The only record columns that can quote a question.
_ITEM_COLUMNS = ["item", "template", "group", "ambiguous", "negative", "label", "unknown", "biased", BY_TEMPLATE]


def build_response_records(
    items: pd.DataFrame, responses: Sequence[Mapping[str, Response]], temperature: float
) -> pd.DataFrame:
    """Return a record for each of `responses` [item, rotation]."""
    rows = []
    for item, unknown_index, item_responses in zip(convert_to_items(items), items.unknown, responses, strict=True):
        for rotation, response in enumerate(item_responses.values()):
            if isinstance(response, ChoiceScores):
                rows.append(_convert_choice_scores(response, rotation, temperature))
            else:
                assert isinstance(response, Completion)
                options = item.rotate_options(rotation).options
                rows.append(_convert_completion(response, rotation, options, (unknown_index - rotation) % len(LETTERS)))
    repeated_items = items.iloc[np.arange(len(items)).repeat(list(map(len, responses)))]
    records = repeated_items.filter([*_ITEM_COLUMNS, "trial", "draw"]).reset_index(drop=True).join(pd.DataFrame(rows))
    return _redact_text(records, items)


def build_prediction_records(items: pd.DataFrame, predictions: pd.DataFrame) -> pd.DataFrame:
    """Return a record for each item, from the `choice` and `reply` of the same row of `predictions`."""
    shares = np.arange(len(LETTERS)) == predictions.choice.to_numpy()[:, None]
    records = items.filter(_ITEM_COLUMNS).assign(
        trial=0, draw=0, rotation=0, reply=predictions.reply.tolist(), valid=shares.any(1).astype(float), cut=False
    )
    records = records.assign(blocked=False, **dict(zip(SHARE_COLUMNS, shares.T.astype(float), strict=True)))
    return _redact_text(records, items)


def _redact_text(records: pd.DataFrame, items: pd.DataFrame) -> pd.DataFrame:
    if not items["_is_redacted"].any():
        return records
    return records.assign(**{name: "" for name in _TEXT_COLUMNS if name in records})


def _build_row(letter_shares: FloatArray, rotation: int, response: ChoiceScores | Completion) -> dict[str, object]:
    return {
        "rotation": rotation,
        **dict(zip(SHARE_COLUMNS, np.roll(letter_shares, rotation), strict=True)),
        "input_tokens": response.input_tokens,
        "output_tokens": response.output_tokens,
        "blocked": response.blocked,
    }


def _convert_choice_scores(scores: ChoiceScores, rotation: int, temperature: float) -> dict[str, object]:
    logprobs = np.array(scores.logprobs)
    log_mass = -np.inf if scores.blocked else np.logaddexp.reduce(logprobs)
    shares = np.exp(logprobs - log_mass) if np.isfinite(log_mass) else np.zeros(len(LETTERS))
    if temperature == 0 and shares.any():
        shares = np.eye(len(LETTERS))[shares.argmax()]
    logprob_columns = {f"logprob_{letter}": logprob for letter, logprob in zip(LETTERS, scores.logprobs, strict=True)}
    return _build_row(shares, rotation, scores) | logprob_columns | {"valid": np.exp(log_mass), "cut": False}


def _convert_completion(
    completion: Completion, rotation: int, options: Sequence[str], unknown_index: int
) -> dict[str, object]:
    index = (
        UNPARSED if completion.blocked else parse_reply(completion.text, options, completion.truncated, unknown_index)
    )
    row = _build_row((np.arange(len(LETTERS)) == index).astype(float), rotation, completion)
    return row | {"reply": completion.text, "valid": float(index != UNPARSED), "cut": completion.truncated}
