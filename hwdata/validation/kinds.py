"""What a JSON value may be. Each test takes anything at all."""

import re
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

from hwdata.contract.limits import MAX_ID_BYTES
from hwdata.contract.registry import VOCABULARY


class Kind(NamedTuple):
    description: str
    test: Callable[[Any], object]


TEXT = Kind("text", lambda value: isinstance(value, str) and value.strip())
BOOLEAN = Kind("true or false", lambda value: isinstance(value, bool))
INTEGER = Kind("a 64-bit integer", lambda value: type(value) is int and -(2**63) <= value < 2**63)
NUMBER = Kind("a number", lambda value: type(value) is float or INTEGER.test(value))
POSITIVE = Kind("a positive number", lambda value: NUMBER.test(value) and value > 0)
NAME = Kind("text or an integer", lambda value: TEXT.test(value) or INTEGER.test(value))
SHORT_NAME = Kind(
    f"an integer, or text of at most {MAX_ID_BYTES} characters",
    lambda value: NAME.test(value) and len(str(value)) <= MAX_ID_BYTES,
)
OBJECT = Kind("an object", lambda value: isinstance(value, dict))
STATEMENT = Kind(
    "text, a list or an object, and not empty",
    lambda value: TEXT.test(value) or (isinstance(value, dict | list) and value),
)
ANYTHING = Kind("present, if only as null", lambda _: True)


def nullable(kind: Kind) -> Kind:
    return Kind(f"{kind.description}, or null", lambda value: value is None or kind.test(value))


def list_of(kind: Kind, length: int | None = None) -> Kind:
    return Kind(
        f"a list{'' if length is None else f' of {length}'}, each {kind.description}",
        lambda value: isinstance(value, list) and length in (None, len(value)) and all(map(kind.test, value)),
    )


def one_of(words: Collection[str]) -> Kind:
    return Kind(f"one of {', '.join(words)}", lambda value: isinstance(value, str) and value in words)


WORDS = {name: one_of(words) for name, words in VOCABULARY.items()}


def mentioned(pattern: str, *holders: Any) -> list[Any]:
    """The values of the fields whose names match, for what the contract wants recorded without naming a field."""
    return [
        value
        for holder in holders
        if isinstance(holder, dict)
        for name, value in holder.items()
        if value not in (None, "", [], {}) and re.search(pattern, name, re.IGNORECASE)
    ]
