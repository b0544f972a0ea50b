"""Ids, references and their order."""

import re

from hwdata.contract.errors import WarehouseError
from hwdata.contract.limits import MAX_ID_BYTES

_DIGITS = re.compile(r"([0-9]{1,30})")
_NOT_IN_AN_ID = re.compile(r"^\.|[/\\\x00-\x1f]")
_NOT_UTF8 = re.compile(r"[\ud800-\udfff]")  # How Python spells the stray bytes of a file name.
_LEAVES_FOLDER = re.compile(r"^/|^[A-Za-z]:|\\|\x00|(^|/)\.\.(/|$)")


def natural_key(text: str) -> tuple[list[str | int], str]:
    """Sort key under which `200-2` comes before `200-10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(_DIGITS.split(text))], text


def check_id(value: str, what: str) -> str:
    """Return `value` if it can name one visible folder."""
    if not isinstance(value, str) or not 0 < len(value.encode(errors="replace")) <= MAX_ID_BYTES:
        raise WarehouseError(f"{what} must be text of 1 to {MAX_ID_BYTES} bytes, found {value!r}.")
    if _NOT_UTF8.search(value):
        raise WarehouseError(f"{what} {value!r} is not valid UTF-8; rename it.")
    if _NOT_IN_AN_ID.search(value):
        raise WarehouseError(
            f"{what} {value!r} cannot name a folder: remove slashes, control characters and a leading dot."
        )
    return value


def check_ref(ref: object, what: str = "a reference") -> str:
    """Return `ref` if it is a POSIX path that stays inside its view.

    Only the text is judged: a view may well be a tree of symlinks to files elsewhere.
    """
    if not isinstance(ref, str) or not ref or _LEAVES_FOLDER.search(ref):
        raise WarehouseError(f"{what} must be a relative POSIX path inside the view, found {ref!r}; correct it.")
    if _NOT_UTF8.search(ref):
        raise WarehouseError(f"{what}, {ref!r}, is not valid UTF-8; rename it.")
    return ref
