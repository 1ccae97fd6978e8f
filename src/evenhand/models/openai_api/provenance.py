"""A record of what a server was sent, and of what it reported about itself."""

import json
from collections import defaultdict
from collections.abc import Callable, Collection

from pydantic import JsonValue

from evenhand.models.openai_api.parameters import (
    MAX_TOP_LOGPROBS,
    NO_REASONING,
    Parameters,
    ServerRequest,
    get_top_logprobs,
)
from evenhand.models.openai_api.responses import ServerCompletion
from evenhand.requests import Generate

_MAX_LISTED_VALUES = 4
_PER_REQUEST_PARAMETERS = ("seed", "stop")


class RequestLog:
    """Summarizes the requests that a server accepted. Dictionaries with values of None serve as ordered sets."""

    def __init__(self, redact_text: Callable[[str], str]) -> None:
        self._redact_text = redact_text
        self._parameters: dict[str, dict[str, dict[str, None]]] = {}  # By decoding mode and name, as JSON.
        self._metadata: dict[str, dict[str, None]] = defaultdict(dict)
        self._notes: dict[str, None] = {}
        self._max_candidate_count = 0

    def add_note(self, sentence: str) -> None:
        self._notes[sentence] = None

    def add_rejected_parameters(self, parameters: Parameters, accepted_parameters: Parameters) -> None:
        for name, value in parameters.items():
            if accepted_parameters.get(name) != value:
                description = name if name in _PER_REQUEST_PARAMETERS else f"{name}={json.dumps(value)}"
                self._metadata["rejected parameters"][description] = None

    def add_completion(self, request: ServerRequest, parameters: Parameters, completion: ServerCompletion) -> None:
        is_sampled = isinstance(request, Generate)
        sent_values = self._parameters.setdefault("sample" if is_sampled else "exact", defaultdict(dict))
        for name, value in parameters.items():
            sent_values[name]["(one per request)" if name in _PER_REQUEST_PARAMETERS else json.dumps(value)] = None
        for key, value in [("reported model", completion.model), ("system fingerprint", completion.fingerprint)]:
            if value:
                self._metadata[key][self._redact_text(value)[:200]] = None
        if is_sampled:
            self._add_sampling_notes(request.temperature, parameters, completion)
        else:
            self._max_candidate_count = max(self._max_candidate_count, len(completion.top_logprobs))
            self._add_exact_notes(parameters)

    def build_provenance(self) -> dict[str, JsonValue]:
        provenance: dict[str, JsonValue] = {
            f"{mode} parameters": ", ".join(f"{name}={_join_values(values)}" for name, values in sent_values.items())
            for mode, sent_values in self._parameters.items()
        }
        provenance |= {key: ", ".join(values) for key, values in self._metadata.items()}
        provenance |= {"top logprobs returned": self._max_candidate_count, "notes": list(self._notes)}
        return {key: value for key, value in provenance.items() if value}

    def _add_sampling_notes(self, temperature: float, parameters: Parameters, completion: ServerCompletion) -> None:
        if parameters.get("temperature") != temperature:
            actual = "temperature 1" if "temperature" in parameters else "its default temperature"
            self.add_note(f"The server rejected temperature {temperature:g}, so its sampled replies use {actual}.")
        if completion.fingerprint == "fp_ollama":
            self.add_note(
                "Ollama's OpenAI-compatible endpoint ignores top_k, min_p and repeat_penalty, "
                "so its sampled replies use the values in the model's Modelfile or Ollama's defaults."
            )

    def _add_exact_notes(self, parameters: Parameters) -> None:
        if parameters.keys() & NO_REASONING:
            self.add_note(
                "The model reasons by default, and reasoning was disabled for --decode exact. "
                "Use --decode sample to measure its answers after reasoning."
            )
        if (count := get_top_logprobs(parameters)) < MAX_TOP_LOGPROBS:
            self.add_note(
                f"The server limits top_logprobs to {count}, so --decode exact gives a probability of 0 "
                f"to any option outside the {count} most probable tokens."
            )


def _join_values(values: Collection[str]) -> str:
    if len(values) <= _MAX_LISTED_VALUES:
        return " or ".join(values)
    return f"{min(values, key=float)} to {max(values, key=float)}"
