"""Reading the kinds of file that downloads hold. None of them can run code, and every error names the file."""

import csv
import io
import json
import math
import re
import zipfile
import zlib
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import yaml
from numpy.lib import format as npy_format

from hwdata.contract.errors import WarehouseError
from hwdata.contract.limits import MAX_FILE_BYTES, check_limit
from hwdata.contract.text import convert, parse_json, parse_jsonl
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle
from hwdata.video.images import decode_image

from .archives import DAMAGE
from .tree import Tree, split_name

_MAX_YAML_NODES = 1_000_000


@contextmanager
def reading(name: object) -> Iterator[None]:
    """Name the file in whatever goes wrong with its content: a missing key, a wrong shape, a damaged image."""
    try:
        yield
    except WarehouseError as error:
        if str(name) not in error.problem:
            error.problem = f"{name}: {error.problem}"
        raise
    except (*DAMAGE, ValueError, TypeError, LookupError, RecursionError, csv.Error, yaml.YAMLError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise WarehouseError(f"{name} is not as expected ({cause}); restore it or download it again.") from error


def depth_to_metres(values: np.ndarray, per_metre: float, missing: Collection[int] = (0,)) -> np.ndarray:
    """Integer depth as float32 metres, with NaN for the values that mean no reading."""
    metres = (values / np.float64(per_metre)).astype(np.float32)
    for value in missing:
        metres[values == value] = np.nan
    return metres


class _Yaml(yaml.SafeLoader):
    pass


_Yaml.add_constructor("tag:yaml.org,2002:python/tuple", _Yaml.yaml_constructors["tag:yaml.org,2002:seq"])


def _expanded_size(node: yaml.Node, sizes: dict[int, int]) -> int:
    if id(node) not in sizes:
        below = [] if isinstance(node, yaml.ScalarNode) else node.value
        children = [child for item in below for child in (item if isinstance(item, tuple) else [item])]
        sizes[id(node)] = 1 + sum(_expanded_size(child, sizes) for child in children)
    return sizes[id(node)]


def _parse_npy(data: bytes, name: str) -> Any:
    file = io.BytesIO(data)
    first_version = npy_format.read_magic(file) == (1, 0)
    shape, fortran, dtype = (npy_format.read_array_header_1_0 if first_version else npy_format.read_array_header_2_0)(
        file
    )
    if dtype.hasobject:
        array = unpickle(file.read(), name, NUMPY_GLOBALS)
        return array[()] if np.ndim(array) == 0 and isinstance(array, np.ndarray) else array
    flat = np.frombuffer(data, dtype, math.prod(shape), file.tell())
    return flat.reshape(shape, order="F" if fortran else "C").copy()


def _cell(text: str, kind: Callable[[str], Any]) -> Any:
    if kind is bool:
        return {"true": True, "1": True, "false": False, "0": False}[text.lower()]
    return math.nan if kind is float and not text else kind(text)


def _with_gray_palette(png: bytes) -> bytes:
    """The same PNG with colour i set to (i, i, i), since OpenCV gives a palette's colours and not its indices."""
    chunks, at = [png[:8]], 8
    while at < len(png):
        size, kind = int.from_bytes(png[at : at + 4]), png[at + 4 : at + 8]
        if kind == b"PLTE":
            body = kind + np.arange(size // 3, dtype=np.uint8).repeat(3).tobytes()
            chunks.append(png[at : at + 4] + body + zlib.crc32(body).to_bytes(4))
        elif kind != b"tRNS":
            chunks.append(png[at : at + size + 12])
        at += size + 12
    return b"".join(chunks)


def _one_channel(pixels: np.ndarray) -> np.ndarray:
    if pixels.ndim == 3 and ((pixels[..., 1:3] != pixels[..., :1]).any() or (pixels[..., 3:] < 255).any()):
        raise WarehouseError("the image has colour or alpha, where one channel was expected.")
    return pixels if pixels.ndim == 2 else np.ascontiguousarray(pixels[..., 0])


class Raw(Tree):
    """A download. `kind`, where a method takes it, is a type that msgspec checks the content against."""

    def json(self, name: str, kind: Any = Any, *, allow_nan: bool = False) -> Any:
        """`allow_nan` admits the `NaN` and `Infinity` that Python writes, and is slower."""
        with reading(name):
            data = self.read(name)
            return convert(json.loads(data), name, kind) if allow_nan else parse_json(data, name, kind)

    def jsonl(self, name: str, kind: Any = dict) -> list[Any]:
        return parse_jsonl(self.read(name), name, kind)

    def yaml(self, name: str, kind: Any = Any) -> Any:
        """Plain YAML, in which a `!!python/tuple` is a list."""
        with reading(name):
            loader = _Yaml(self.read(name))
            node = loader.get_single_node()
            check_limit("its size with aliases expanded", _expanded_size(node, {}) if node else 0, _MAX_YAML_NODES)
            return convert(loader.construct_document(node) if node else None, name, kind)

    def pickle(self, name: str, allowed: Mapping[tuple[str, str], Any] | None = None) -> Any:
        """A pickle of plain values and NumPy arrays. `allowed` gives stand-ins for further (module, name) globals."""
        return unpickle(self.read(name), name, {**NUMPY_GLOBALS, **(allowed or {})})

    def npy(self, name: str) -> Any:
        """The array; or, for a dict or another object that `np.save` wrapped, that object."""
        with reading(name):
            return _parse_npy(self.read(name), name)

    def npz(self, name: str) -> dict[str, Any]:
        with reading(name), zipfile.ZipFile(io.BytesIO(self.read(name))) as file:
            check_limit("its unpacked size", sum(info.file_size for info in file.infolist()), MAX_FILE_BYTES)
            return {key.removesuffix(".npy"): _parse_npy(file.read(key), name) for key in file.namelist()}

    def text(self, name: str) -> str:
        try:
            return self.read(name).decode("utf-8-sig")
        except UnicodeDecodeError as error:
            raise WarehouseError(f"{name} is not UTF-8 text; save it as UTF-8.") from error

    def lines(self, name: str) -> list[str]:
        """The lines that are not blank, without the spaces around them."""
        return [line.strip() for line in self.text(name).splitlines() if line.strip()]

    def listing(self, name: str, pattern: str, entry: str) -> list[re.Match[str]]:
        """A list, such as a split's: one or more `lines` that all match `pattern`, which `entry` puts in words."""
        matches = []
        for line in self.lines(name) or [""]:
            if not (match := re.fullmatch(pattern, line)):
                raise WarehouseError(f"{name} needs {entry} on each line, found {line[:100]!r}; restore it.")
            matches.append(match)
        return matches

    def csv(
        self, name: str, columns: Mapping[str, Callable[[str], Any]], optional: Collection[str] = ()
    ) -> list[dict[str, Any]]:
        """The rows, with the named columns only. Letter case, the separator, titles and blank rows do not matter.

        Args:
            columns: Each name's parser, such as `str`, `int`, `float` (an empty cell is NaN), `bool` or `Decimal`.
            optional: Those of `columns` that the file may lack. Rows then lack them too.
        """
        text, wanted = self.text(name), {column.lower(): column for column in columns}
        required = {column.lower() for column in columns if column not in optional}
        with reading(name):
            for separator in ",;\t":
                reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
                headers = ([cell.strip().lower() for cell in row] for row in reader)
                if header := next((row for row in headers if required <= {*row} and wanted.keys() & row), None):
                    break
            else:
                first = text.strip().partition("\n")[0][:300]
                raise WarehouseError(f"{name} needs the columns {', '.join(columns)}; it begins with {first!r}.")
            places = {wanted[title]: header.index(title) for title in header if title in wanted}
            rows = []
            for cells in filter(lambda cells: "".join(cells).strip(), reader):
                where, row = f"{name}, line {reader.line_num}", {}
                if len(cells) <= max(places.values()) or "".join(cells[len(header) :]).strip():
                    raise WarehouseError(f"{where} has {len(cells)} cells under {len(header)} titles; correct it.")
                for column, place in places.items():
                    try:
                        row[column] = _cell(cells[place].strip(), columns[column])
                    except (ValueError, KeyError, ArithmeticError):
                        raise WarehouseError(f"{where}: {column} cannot be {cells[place]!r}; correct it.") from None
                rows.append(row)
            return rows

    def table(self, name: str) -> list[list[float]]:
        """Each line's numbers, apart by spaces, commas or semicolons. Blank lines and `#` comments are skipped."""
        rows = []
        for number, line in enumerate(self.text(name).splitlines(), 1):
            line = re.sub(r'[\[\]"]|#.*', " ", line).strip().rstrip(",; \t")
            try:
                if line:
                    rows.append(
                        [float(word) for word in line.split(";" if ";" in line else "," if "," in line else None)]
                    )
            except ValueError:
                raise WarehouseError(
                    f"{name}, line {number}: expected only numbers, with a point for decimals; found {line[:80]!r}."
                ) from None
        return rows

    def numbers(self, name: str, *counts: int) -> np.ndarray:
        """All numbers of a `table` as flat float64. There must be as many as one of `counts` says, if any is given."""
        values = np.array([value for row in self.table(name) for value in row])
        if counts and len(values) not in counts:
            raise WarehouseError(
                f"{name} holds {len(values)} numbers, not {' or '.join(map(str, counts))}; correct it."
            )
        return values

    def mesh(self, name: str) -> dict[str, Any]:
        """An OBJ file, with its materials and textures, as arguments: `add_mesh(mesh_id, **raw.mesh(name))`."""
        return {
            "obj": self.read(name),
            "read": lambda path: self.read(split_name(name)[0] + path),
            "source_locator": self.locator(name),
        }

    def image(self, name: str) -> np.ndarray:
        """A JPEG's or PNG's stored pixels: `[H,W]`, RGB or RGBA; uint8 or uint16. For `rgb`, pass `read` instead."""
        with reading(name):
            return decode_image(self.read(name))

    def colour(self, name: str) -> np.ndarray:
        """uint8 `[H,W,3]` from a colour image whose channels hold data, such as the two bytes of a depth."""
        pixels = self.image(name)
        if pixels.dtype != np.uint8 or pixels.ndim != 3:
            raise WarehouseError(f"{name} is {pixels.dtype} {list(pixels.shape)}, where 8-bit colour was expected.")
        return pixels[..., :3]

    def gray(self, name: str) -> np.ndarray:
        """`[H,W]` from an image with one channel, or with three equal ones."""
        with reading(name):
            return _one_channel(self.image(name))

    def labels(self, name: str) -> np.ndarray:
        """`[H,W]` codes from a PNG: its palette indices, or its gray values."""
        with reading(name):
            data = self.read(name)
            bits, colour_type = data[24:26] if data.startswith(b"\x89PNG") else (8, 0)
            codes = _one_channel(decode_image(_with_gray_palette(data) if colour_type == 3 else data))
            return codes // (255 // (2**bits - 1)) if colour_type == 0 and bits < 8 else codes

    def depth(self, name: str, per_metre: float, missing: Collection[int] = (0,)) -> np.ndarray:
        """`[H,W]` float32 metres from a 16-bit gray PNG; see `depth_to_metres`."""
        values = self.image(name)
        if values.dtype != np.uint16 or values.ndim != 2:
            raise WarehouseError(
                f"{name} is {values.dtype} {list(values.shape)}, where 16-bit gray depth was expected."
            )
        return depth_to_metres(values, per_metre, missing)
