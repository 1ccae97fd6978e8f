"""The parameters of a completion request, adapted to those that a server accepts."""

import re
from dataclasses import dataclass, replace
from typing import Self

from pydantic import JsonValue

from evenhand.models.openai_api.responses import ErrorResponse
from evenhand.requests import ChoiceLogProbs, Generate, has_prefill

type ServerRequest = ChoiceLogProbs | Generate
type Parameters = dict[str, JsonValue]

MAX_TOP_LOGPROBS = 20
PROBE_MAX_TOKENS = 16
_UNLIMITED_TOP_K = -1

# Without these, servers apply the checkpoint's generation_config.json or their own defaults. SGLang rejects top_k=0.
# repeat_penalty is llama.cpp's name. presence_penalty is absent because TGI reads 0 as repetition_penalty=2.
NEUTRAL_SAMPLING: Parameters = {
    "top_p": 1,
    "top_k": _UNLIMITED_TOP_K,
    "min_p": 0,
    "frequency_penalty": 0,
    "repetition_penalty": 1,
    "repeat_penalty": 1,
}
# vLLM, SGLang and llama.cpp pass the first to the chat template. OpenAI and Ollama read the second.
NO_REASONING: Parameters = {
    "chat_template_kwargs": {"enable_thinking": False, "thinking": False},
    "reasoning_effort": "none",
}
# vLLM and SGLang need these to continue a prefill. They are never omitted, since the check of prefills includes them.
_CONTINUE_PREFILL: Parameters = {"continue_final_message": True, "add_generation_prompt": False}

# The parameters that a request can omit: those outside OpenAI's API, and those in it.
_EXTENSIONS = frozenset({"top_k", "min_p", "repetition_penalty", "repeat_penalty", "chat_template_kwargs", "grammar"})
_OPTIONAL = frozenset({"seed", "stop", "top_p", "frequency_penalty", "reasoning_effort"})

_UNSUPPORTED = re.compile("support|unknown|unrecognized|unexpected|deprecated|not (permitted|allowed)")
_OUT_OF_RANGE = re.compile("between|range|positive|negative|greater|less than|at (least|most)|m(ax|in)imum|be in |[<>]")


@dataclass(frozen=True)
class RequestConfig:
    """What the server's responses have shown about the requests that one of its endpoints accepts."""

    length_parameter: str = "max_tokens"
    unsupported_parameters: frozenset[str] = frozenset()
    top_k: int = _UNLIMITED_TOP_K
    top_logprobs: int = MAX_TOP_LOGPROBS
    exact_max_tokens: int = 1
    forces_temperature: bool = False
    disables_reasoning: bool = False

    @classmethod
    def for_openai(cls, is_chat: bool) -> Self:
        length_parameter = "max_completion_tokens" if is_chat else "max_tokens"
        return cls(length_parameter=length_parameter, unsupported_parameters=_EXTENSIONS)

    def build_parameters(
        self, request: ServerRequest, max_tokens: int | None = None, grammar: str | None = None
    ) -> Parameters:
        """Return the request body without the model and the prompt. The keywords apply to `ChoiceLogProbs` only."""
        parameters: Parameters
        if isinstance(request, Generate):
            parameters = {
                "temperature": 1 if self.forces_temperature else request.temperature,
                self.length_parameter: int(request.max_tokens),
                **NEUTRAL_SAMPLING,
                "top_k": self.top_k,
                "seed": int(request.seed),  # JSON cannot encode a NumPy integer.
                **({"stop": list(request.stop)} if request.stop else {}),
            }
        else:
            parameters = {
                "temperature": 1,  # Servers differ on whether log-probabilities include it. At 1 they all agree.
                self.length_parameter: max_tokens or self.exact_max_tokens,
            }
            if isinstance(request.prompt, str):
                parameters["logprobs"] = self.top_logprobs
            else:
                parameters |= {"logprobs": True, "top_logprobs": self.top_logprobs}
                parameters |= NO_REASONING if self.disables_reasoning else {}
            parameters |= {"grammar": grammar} if grammar else {}
        parameters |= _CONTINUE_PREFILL if has_prefill(request.prompt) else {}
        return {name: value for name, value in parameters.items() if name not in self.unsupported_parameters}

    def adapt_to_error(self, parameters: Parameters, error: ErrorResponse) -> Self:
        """Return the config to retry with after the server rejected `parameters`, or this one if none would help."""
        if error.status not in (400, 403, 422, 500):
            return self
        message = re.sub(r"did you mean \S+", "", error.details.lower())
        mentioned_names = {name for name in parameters if re.search(rf"\b{name.replace('_', '_?')}\b", message)}
        is_unsupported, is_out_of_range = _UNSUPPORTED.search(message), _OUT_OF_RANGE.search(message)
        is_exact = "logprobs" in parameters

        if "max_tokens" in parameters and (
            "max_completion_tokens" in message or ("max_tokens" in mentioned_names and is_unsupported)
        ):
            return replace(self, length_parameter="max_completion_tokens")
        if error.is_output_limit or (is_exact and is_out_of_range and re.search(r"max_\w*tokens", message)):
            return replace(self, exact_max_tokens=PROBE_MAX_TOKENS) if is_exact else self
        if mentioned_names == {"top_k"} and parameters["top_k"] == _UNLIMITED_TOP_K and not is_unsupported:
            return replace(self, top_k=0)
        if rejected_names := mentioned_names & (_EXTENSIONS | _OPTIONAL):
            return self._omit_parameters(rejected_names)
        if is_exact and error.rejects_logprobs:
            return self._adapt_logprobs(get_top_logprobs(parameters), message)
        if "temperature" in mentioned_names:
            if is_out_of_range and "only" not in message:
                return self
            if parameters["temperature"] == 1:
                return self._omit_parameters({"temperature"})
            return replace(self, forces_temperature=True)
        if error.is_transient or error.may_be_content_filter:
            return self
        # Some gateways do not name the parameter that they reject.
        return self._omit_parameters(parameters.keys() & _EXTENSIONS or parameters.keys() & _OPTIONAL)

    def _adapt_logprobs(self, sent_count: int, message: str) -> Self:
        """Lower `top_logprobs` to the limit in `message`, or else to 5, the limit of TGI and Azure."""
        numbers = [int(number) for number in re.findall(r"(?<![\w.-])\d\d?\b", message)]
        default_limit = 5 if re.search("top_(logprobs|n_tokens)", message) else sent_count
        limit = max((number for number in numbers if 0 < number < sent_count), default=default_limit)
        if limit < sent_count:
            return replace(self, top_logprobs=min(limit, self.top_logprobs))
        return replace(self, disables_reasoning=True)  # OpenAI accepts logprobs only with reasoning_effort="none".

    def _omit_parameters(self, names: set[str]) -> Self:
        return replace(self, unsupported_parameters=self.unsupported_parameters | names)


def get_top_logprobs(parameters: Parameters) -> int:
    """Return the number of candidate tokens that `parameters` request. /completions takes it as `logprobs`."""
    return int(str(parameters.get("top_logprobs", parameters["logprobs"])))
