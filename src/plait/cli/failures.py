"""How a command fails. Any `plait.Error` ends it with one line and exit status 1."""

from plait.errors import Invalid


class Misuse(Invalid):
    """The command was typed or configured wrongly: exit status 2."""


class BadInput(Invalid):
    """A line of the input cannot become a record."""

    def __init__(self, line: int, cause: str) -> None:
        super().__init__(f"line {line}: {cause}")


class Unreadable(Invalid):
    """An input failed, and the message names it."""


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.strerror:
        reason = error.strerror[0].lower() + error.strerror[1:]
        return f"{error.filename}: {reason}" if error.filename else reason
    return str(error)
