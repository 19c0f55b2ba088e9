"""Errors that a user can put right. Each message says what was found and what to do."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager


class RetroMemError(Exception):
    """Base of every error that retro-mem raises on purpose."""


class InvalidInput(RetroMemError, ValueError):
    """An argument, a text or a file cannot be used."""


class UnknownDocument(RetroMemError, LookupError):
    """The store has no document with that id."""


class StoreError(RetroMemError):
    """A store is missing, damaged, closed or from a later release."""


class NoSpace(StoreError):
    """The job does not fit on the disk."""


class ModelError(RetroMemError):
    """A model cannot be loaded, or has a design that retro-mem cannot run correctly."""


class ModelMismatch(ModelError):
    """The store was built with another model."""


def require_known_options(given: Iterable[str], known: Sequence[str], owner: str) -> None:
    for name in given:
        if name not in known:
            raise InvalidInput(f"{owner} has no option {name!r}. It has {', '.join(known)}.")


@contextmanager
def needs_extra(what: str, extra: str, kind: type[RetroMemError] = RetroMemError) -> Iterator[None]:
    """Around an import that only an extra provides."""
    try:
        yield
    except ImportError as error:
        missing = error.name or "a package"
        raise kind(f'{what} needs {missing}. In a clone of retro-mem, run: pip install ".[{extra}]"') from error
