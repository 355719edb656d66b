"""Parses, compares and looks up question ids and image ids. Ids are strings, so 42 and "42" are the same id.

The question table stores numeric ids without leading zeros, unless that would merge two ids, and their order determines
the training order. The `read_ids` stage stores the original ids.
"""

import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from pathlib import PurePosixPath

from vqaflow.errors import UserError, format_list

IMAGE_SUFFIXES = {".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"}
COCO_FILE_NAME_PATTERN = re.compile(r"(?:.*/)?COCO_[a-z]+\d{4}_(\d+)", re.IGNORECASE)


def parse_question_id(value: object) -> str:
    """Return `value` as a string, without the ".0" that a spreadsheet appends to an integer."""
    text = str(value).strip()
    return digits if (digits := text.removesuffix(".0")).isdecimal() else text


def normalise_id(value: object) -> str:
    """Apply `parse_question_id` to `value`, and remove a number's leading zeros, which COCO's file names have."""
    text = parse_question_id(value)
    return (text.lstrip("0") or "0") if text.isdecimal() else text


def has_leading_zeros(ids: Iterable[str]) -> bool:
    """Return whether any of `ids` is a number with leading zeros, such as "007". Non-numeric ids are ignored."""
    return any(id_[:1] == "0" and id_ != normalise_id(id_) for id_ in ids)


def has_leading_zero_collision(ids: Collection[str]) -> bool:
    """Return whether removing leading zeros would merge two of `ids`."""
    return has_leading_zeros(ids) and len(set(map(normalise_id, ids))) < len(set(ids))


def match_id_format(ids: Iterable[str], stored_ids: Iterable[str]) -> list[str]:
    """Return `ids` without leading zeros, or unchanged if any of `stored_ids` has leading zeros."""
    return list(ids) if has_leading_zeros(stored_ids) else list(map(normalise_id, ids))


def parse_image_id(file_name: object) -> str:
    """Return the image id in `file_name`: the number in a COCO name, or else the name without its image suffix."""
    text = unicodedata.normalize("NFC", str(file_name).strip())  # macOS stores accents in decomposed form
    if not text.isdecimal():
        suffix = PurePosixPath(text).suffix
        text = text.removesuffix(suffix) if suffix.lower() in IMAGE_SUFFIXES else text
        if coco_match := COCO_FILE_NAME_PATTERN.fullmatch(text):
            text = coco_match[1]
    return normalise_id(text)


def make_id_sort_key(id_: str) -> tuple[int, str]:
    """Return a sort key for `id_` that puts numeric ids in numeric order."""
    return len(id_), id_


def are_integer_ids(ids: list[str]) -> bool:
    """Return whether all `ids` can be converted to int64 and back without loss."""
    return all(id_.isascii() and id_.isdecimal() and len(id_) < 19 for id_ in ids) and not has_leading_zeros(ids)


def check_unique_ids(ids: Collection[str], location: object, description: str = "") -> None:
    """Raise a UserError if `ids` has duplicates. It names the file `location`, and calls the ids `description`."""
    if len(set(ids)) < len(ids):
        duplicates = format_list(id_ for id_, count in Counter(ids).items() if count > 1)
        raise UserError(f"{location}: repeated {description or 'question ids'}: {duplicates}. Remove the duplicates.")


def align_question_ids(expected_ids: Iterable[str], actual_ids: Iterable[str], error_message: str) -> list[int]:
    """Return the index in `actual_ids` of each of `expected_ids`. Raise a UserError if the two sets differ."""
    unmatched = {id_: index for index, id_ in enumerate(actual_ids)}
    indices, missing_ids = [], []
    for id_ in expected_ids:
        if (index := unmatched.pop(id_, None)) is None:
            missing_ids.append(id_)
        else:
            indices.append(index)
    if missing_ids or unmatched:
        raise UserError(
            error_message
            + (f" Missing question ids: {format_list(missing_ids)}." if missing_ids else "")
            + (f" Extra question ids: {format_list(unmatched)}." if unmatched else "")
            + " Check that both are from the same split."
        )
    return indices


class ImageIdIndex:
    """Looks up image ids in `stored_ids`. Either id may have extra leading directories, if the match is unique."""

    def __init__(self, stored_ids: Sequence[str]) -> None:
        self._index_by_suffix: dict[str, int] = {}
        for index, stored_id in enumerate(stored_ids):
            for suffix in _list_path_suffixes(stored_id)[1:]:
                self._index_by_suffix[suffix] = -1 if suffix in self._index_by_suffix else index
        self._index_by_id = {stored_id: index for index, stored_id in enumerate(stored_ids)}
        self._index_by_suffix |= self._index_by_id

    def find_indices(self, image_ids: Sequence[str]) -> list[int]:
        """Return the index of each of `image_ids` among the stored ids, or -1 if it is missing or ambiguous."""
        direct = self._index_by_suffix
        fallback = {image_id: self._find_by_suffix(image_id) for image_id in image_ids if image_id not in direct}
        # a/x and b/x are different images, so neither matches a stored x.
        match_counts = Counter(fallback.values())
        fallback = {image_id: index for image_id, index in fallback.items() if match_counts[index] == 1}
        return [direct[image_id] if image_id in direct else fallback.get(image_id, -1) for image_id in image_ids]

    def require_indices(self, image_ids: Sequence[str], content_description: str, suggested_fix: str = "") -> list[int]:
        """Return `find_indices(image_ids)`, or raise a UserError saying which images have no `content_description`."""
        indices = self.find_indices(image_ids)
        if missing_ids := dict.fromkeys(id_ for id_, index in zip(image_ids, indices, strict=True) if index < 0):
            raise UserError(
                f"Some questions are about images that have no {content_description}: {format_list(missing_ids, 10)}. "
                f"Add these images to the data, or remove their questions.{suggested_fix}"
            )
        return indices

    def _find_by_suffix(self, image_id: str) -> int:
        """Return the index of the longest path suffix of `image_id` that is a stored id, or -1."""
        suffixes = _list_path_suffixes(image_id)
        return next((self._index_by_id[suffix] for suffix in suffixes if suffix in self._index_by_id), -1)


def _list_path_suffixes(path: str) -> list[str]:
    """Return the suffixes of `path`, longest first: "a/b/c" gives "a/b/c", "b/c" and "c"."""
    components = path.split("/")
    return [path, *(normalise_id("/".join(components[start:])) for start in range(1, len(components)))]
