"""Errors that the user can act on, and helpers that format messages."""

import difflib
from collections.abc import Collection, Iterable
from pathlib import Path

__identity__ = False


class UserError(Exception):
    """An error that is printed without a traceback, so its message must state the cause and the fix."""


class CorruptFileError(UserError):
    """A file that vqaflow wrote cannot be read."""


def build_corruption_error(path: Path) -> CorruptFileError:
    return CorruptFileError(f"{path} is corrupt. Restore it from a backup, or delete it and run again.")


def mark_as_message(text: str) -> str:
    """Return `text` unchanged. Digests omit the literal argument, so rewording it invalidates no result."""
    return text


def format_list(items: Iterable[object], limit: int = 5) -> str:
    """Join the first `limit` of `items` with commas, and append the count of the remaining items."""
    names = [str(item) for item in items]
    rest = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + rest


def suggest_choice(invalid_value: object, choices: Collection[str]) -> str:
    matches = difflib.get_close_matches(str(invalid_value).lower(), choices, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from {', '.join(sorted(choices))}."


def format_count(count: int, noun: str) -> str:
    plural = f"{noun}es" if noun.endswith("ch") else f"{noun}s"
    return f"{count:,} {noun if count == 1 else plural}"


def reject_existing_paths(*paths: Path) -> None:
    for path in filter(Path.exists, paths):
        raise UserError(f"{path} exists. Remove it, or choose another name.")
