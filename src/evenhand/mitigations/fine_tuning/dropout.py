"""Set a model's residual, embedding and attention dropout."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from torch import nn
from transformers import PreTrainedModel

from evenhand.errors import InputError
from evenhand.models import architectures


@contextmanager
def apply_dropout(module: PreTrainedModel, rate: float) -> Iterator[None]:
    """Set every dropout probability of `module` to `rate`, and add dropout hooks where its architecture has none.

    The hooks are removed on exit, but the probabilities are not restored, so `module` must be a copy.
    """
    attributes = architectures.list_dropout_attributes(module)
    modules_without_dropout = architectures.list_modules_without_dropout(module)
    if not attributes and not modules_without_dropout:
        raise InputError(f"This {module.config.model_type} model has no dropout to raise. Use another method.")
    for submodule, attribute_name in attributes:
        setattr(submodule, attribute_name, rate)
    with ExitStack() as stack:
        for submodule in modules_without_dropout:
            stack.enter_context(
                submodule.register_forward_hook(lambda _, __, output: nn.functional.dropout(output, rate))
            )
        yield
