"""What counts as a text."""

from retro_mem.errors import InvalidInput

MAX_CHARACTERS = 200_000_000


def require_text(text: object, what: str) -> None:
    if not isinstance(text, str):
        raise InvalidInput(f"{what} must be a string, not {type(text).__name__}.")
    if len(text) > MAX_CHARACTERS:
        raise InvalidInput(f"{what} has over {MAX_CHARACTERS:,} characters. Split it into several documents.")
    if not text or text.isspace():
        raise InvalidInput(f"{what} is empty.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidInput(f"{what} is not valid Unicode at character {error.start}.") from error
