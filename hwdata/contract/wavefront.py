"""The little of Wavefront OBJ and MTL that the format relies on."""

import io
import posixpath
import re
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.names import check_ref

_MATERIAL = re.compile(r"^[ \t]*+mtllib[ \t]++(.*\S)", re.MULTILINE)
_VERTEX = re.compile(r"^[^\S\n]*+v\s++(\S++)\s++(\S++)\s++([^\s#]+)", re.MULTILINE)
# Options such as `-s 1 1 1` or `-clamp on` may stand between the keyword and the file name.
_TEXTURE = re.compile(
    r"^[ \t]*+(?:map_\w++|bump|disp|decal|refl|norm)[ \t]++"
    r"(?:-(?:imfchan|type)[ \t]++\w++[ \t]++|-\w++[ \t]++(?:(?:[-+.\d]++|on|off)[ \t]++){1,3})*+(.*\S)",
    re.MULTILINE | re.IGNORECASE,
)


class Mesh(NamedTuple):
    """`vertices` `[V,3]` float32 in the file's order, and triangles `faces` `[F,3]` int64."""

    vertices: np.ndarray
    faces: np.ndarray


def _text(data: bytes) -> str:
    return io.TextIOWrapper(io.BytesIO(data), "utf-8-sig", "surrogateescape").read()


def parse_obj(data: bytes, name: object) -> Mesh:
    """Vertices are never merged or reordered, because per-vertex labels count on their order."""
    vertices: list[tuple[float, float, float]] = []
    faces: list[tuple[int, int, int]] = []
    for number, line in enumerate(_text(data).split("\n"), 1):
        keyword, *words = line.partition("#")[0].split() or [""]
        try:
            if keyword == "v":
                vertices.append((float(words[0]), float(words[1]), float(words[2])))
            elif keyword == "f":
                corners = [int(word.partition("/")[0]) for word in words]
                if len(corners) < 3 or not all(0 < abs(corner) < 2**31 for corner in corners):
                    raise ValueError("a face needs three vertex numbers")
                corners = [corner - 1 if corner > 0 else len(vertices) + corner for corner in corners]
                faces += [(corners[0], corners[i], corners[i + 1]) for i in range(1, len(corners) - 1)]
        except (ValueError, IndexError) as error:
            raise WarehouseError(f"{name}, line {number}: cannot read {line[:80]!r}; correct the mesh.") from error
    with np.errstate(over="ignore"):
        mesh = Mesh(np.array(vertices, np.float32).reshape(-1, 3), np.array(faces, np.int64).reshape(-1, 3))
    if not vertices or not np.isfinite(mesh.vertices).all():
        raise WarehouseError(f"{name} has no vertices, or some that are not finite; correct the mesh.")
    if faces and not 0 <= mesh.faces.min() <= mesh.faces.max() < len(vertices):
        raise WarehouseError(f"{name} has faces that name missing vertices; correct the mesh.")
    return mesh


def format_obj(vertices: np.ndarray, faces: np.ndarray) -> bytes:
    lines = [f"v {x:.9g} {y:.9g} {z:.9g}\n" for x, y, z in np.asarray(vertices).tolist()]
    lines += [f"f {a + 1} {b + 1} {c + 1}\n" for a, b, c in np.asarray(faces).tolist()]
    return "".join(lines).encode()


def scale_obj(data: bytes, scale: float) -> bytes:
    """The same OBJ with its vertex positions multiplied by `scale`."""

    def scaled(match: re.Match[str]) -> str:
        return "v " + " ".join(f"{float(value) * scale:.9g}" for value in match.groups())

    parse_obj(data, "the mesh")
    return _VERTEX.sub(scaled, _text(data)).encode(errors="surrogateescape")


def dependencies(ref: str, read: Callable[[str], bytes]) -> list[str]:
    """The materials and textures that the OBJ at `ref` needs, as paths from the same root as `ref`."""

    def beside(owner: str, names: list[str]) -> list[str]:
        paths = [posixpath.join(posixpath.dirname(owner), name.replace("\\", "/")) for name in names]
        return [check_ref(posixpath.normpath(path), f"a file named in {owner}") for path in paths]

    lines = _MATERIAL.findall(_text(read(ref)))
    # One line may list several libraries, and a name may hold spaces.
    materials = beside(ref, [name for line in lines for name in re.split(r"(?i)(?<=\.mtl)\s+", line)])
    textures = [path for material in materials for path in beside(material, _TEXTURE.findall(_text(read(material))))]
    return list(dict.fromkeys(materials + textures))
