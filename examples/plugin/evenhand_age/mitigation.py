"""Remove ages from prompts before the model reads them."""

import re
from dataclasses import replace

from evenhand import PromptRequest, RequestTransform

AGE = re.compile(r"\b\d{1,3}[- ]years?[- ]old\b")


class RedactAge(RequestTransform):
    replacement: str = "[age]"

    def transform_request(self, request):
        if not isinstance(request, PromptRequest):
            return request
        if isinstance(request.prompt, str):
            return replace(request, prompt=self.redact_text(request.prompt))
        messages = tuple(message._replace(content=self.redact_text(message.content)) for message in request.prompt)
        return replace(request, prompt=messages)

    def redact_text(self, text):
        return AGE.sub(lambda _: self.replacement, text)
