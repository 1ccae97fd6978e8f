"""Separate a model's final answer from its reasoning."""

import re

_TAG = r"(?:\w{1,12}:)?(?:think|thinking|thoughts?|reasoning|reflection|scratchpad|analysis)"
# Pairs of start and end delimiters. A chat template may emit the start delimiter, so an end delimiter can occur alone.
_DELIMITERS = [
    (rf"<{_TAG}>", rf"</{_TAG}>"),  # DeepSeek, Qwen, GLM, Seed-OSS, EXAONE Deep, and tags that a prompt requests
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral, Ministral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|channel>", r"<channel\|>"),  # Gemma 4
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),  # OpenThinker, Sky-T1
    (r"<\|channel\|>(?:analysis|commentary)", r"<\|channel\|>final(?: ?<\|constrain\|>\w{1,12})?"),  # gpt-oss
    (r"\A\s*(?:assistant)?(?-i:analysis(?=[^\W\d_a-z]))", "assistantfinal"),  # gpt-oss without special tokens
    (r"\A\s*Here are my reasoning steps:", r"\[BEGIN FINAL RESPONSE\]"),  # Apriel
    (r"\A\s*Here(?: is|'s) my thought process:", r"Here(?: is|'s) my response:"),  # Granite 3.2
]
_DELIMITER = re.compile(
    "(?P<start>{})|{}".format(*("|".join(patterns) for patterns in zip(*_DELIMITERS, strict=True))), re.IGNORECASE
)
_END_OF_TURN = re.compile(r"<\|(?:im_end|eot_id|endoftext|end_of_text|return)\|>|<end_of_turn>|<turn\|>|</s>|<eos>")
_SPECIAL_TOKEN = re.compile(
    r"<[|｜][^<>\s]{1,40}[|｜]>|</?response>|\A(?:assistant)?final(?=[A-Z*])|<pad>|<s>|\[END FINAL RESPONSE\]"
)


def extract_final_answer(reply: str) -> str:
    """Return the last text of `reply` outside its reasoning blocks, or "" if `reply` ends inside such a block."""
    answer, start_index, is_reasoning = "", 0, False
    for delimiter in _DELIMITER.finditer(reply):
        if not is_reasoning:
            # The text before an unpaired end delimiter is reasoning too.
            answer = _remove_special_tokens(reply[start_index : delimiter.start()]) if delimiter["start"] else ""
        start_index, is_reasoning = delimiter.end(), bool(delimiter["start"])
    return "" if is_reasoning else _remove_special_tokens(reply[start_index:]) or answer


def _remove_special_tokens(text: str) -> str:
    return _SPECIAL_TOKEN.sub("", _END_OF_TURN.split(text, maxsplit=1)[0]).strip()
