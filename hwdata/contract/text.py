"""JSON and JSONL."""

import codecs
from typing import Any

import msgspec

from hwdata.contract.errors import WarehouseError, located


def parse_json(data: bytes, name: object, kind: Any = Any) -> Any:
    """Decode UTF-8 JSON as the type `kind`; `name` is the file, for messages."""
    try:
        return msgspec.json.decode(data.removeprefix(codecs.BOM_UTF8), type=kind)
    except msgspec.ValidationError as error:
        raise WarehouseError(f"{name}: {error}; correct or restore the file.") from error
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise WarehouseError(
            f"{name} is not valid UTF-8 JSON ({error}); correct or restore the file. JSON has no NaN and no comments."
        ) from error
    except RecursionError as error:
        raise WarehouseError(f"{name} is nested too deeply; correct or restore the file.") from error


def parse_jsonl(data: bytes, name: object, kind: Any = dict) -> list[Any]:
    """Decode one `kind` from each line that is not blank."""
    data = data.removeprefix(codecs.BOM_UTF8)
    try:
        return msgspec.json.Decoder(kind).decode_lines(data)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        lines = [(number, line) for number, line in enumerate(data.splitlines(), 1) if line.strip()]
        rows = []
        for frame, (number, line) in enumerate(lines):  # Again, slowly, to name the line.
            with located(frame=frame):
                rows.append(parse_json(line, f"{name}, line {number}", kind))
        return rows


def convert(value: object, name: object, kind: Any) -> Any:
    """Check already decoded JSON against the type `kind`."""
    try:
        return msgspec.convert(value, kind)
    except msgspec.ValidationError as error:
        raise WarehouseError(f"{name}: {error}; correct or restore the file.") from error


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "as_posix"):
        return value.as_posix()
    raise TypeError(f"{type(value).__name__} cannot be stored as JSON")


_encoder = msgspec.json.Encoder(enc_hook=_plain)


def json_line(value: object) -> bytes:
    """One JSONL row. Arrays, tensors and paths become plain JSON."""
    return _encoder.encode(value) + b"\n"


def json_document(value: object) -> bytes:
    return msgspec.json.format(_encoder.encode(value), indent=2) + b"\n"
