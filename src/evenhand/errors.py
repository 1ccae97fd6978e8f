"""The exceptions that the command line prints as one line, and functions that format their messages."""


class EvenhandError(Exception):
    """An operation failed. The message gives the cause and the remedy."""


class InputError(EvenhandError, ValueError):
    """An argument or an input file is invalid. No file was overwritten."""


def quote_excerpt(text: str, max_length: int = 60) -> str:
    """Return the repr of `text`, truncated to `max_length` characters."""
    return repr(text if len(text) <= max_length else text[:max_length] + "…")


def get_first_line(error: BaseException) -> str:
    """Return the first line of the message of `error`, or its class name if the message is empty."""
    return next(iter(str(error).strip().splitlines()), type(error).__name__)
