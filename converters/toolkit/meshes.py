"""Meshes that `Raw.mesh` cannot pass on as they are."""

import io
import re
from typing import Any

import numpy as np

from hwdata.contract.errors import NotDownloadedError
from hwdata.contract.wavefront import dependencies, format_obj, parse_obj

from .converter import say
from .declarations import provenance
from .raw import Raw, reading
from .tree import split_name


def obj_mesh(raw: Raw, name: str) -> dict[str, Any]:
    """Like `raw.mesh`, with a provenance, for a source that may not ship the materials that its OBJ files name."""
    mesh = raw.mesh(name)
    with reading(name):
        try:
            for path in dependencies(split_name(name)[1], mesh["read"]):
                mesh["read"](path)
        except NotDownloadedError:
            say(f"{name} names a material or texture that RAW lacks, so only its vertices and faces are kept.")
            geometry = format_obj(*parse_obj(mesh["obj"], name))
            return mesh | {"obj": geometry, "provenance": provenance("format_conversion", "vertices and faces only")}
    return mesh | {"provenance": provenance("source", "copied, unscaled")}


def ply_mesh(raw: Raw, name: str) -> dict[str, Any]:
    """Like `raw.mesh`, for a PLY file. Vertex colours are kept. It needs trimesh."""
    import trimesh

    mesh = raw.mesh(name)
    with reading(name):
        ply: Any = trimesh.load(io.BytesIO(mesh["obj"]), "ply", process=False, fix_texture=False, skip_materials=True)
        if not len(getattr(ply, "faces", ())):
            raise ValueError("it has no faces")
        obj = ply.export(file_type="obj", include_normals=False, include_texture=False, header=None).encode()
    return mesh | {"obj": obj, "provenance": provenance("format_conversion", "PLY to OBJ")}


def ply_vertices(data: bytes) -> np.ndarray:
    """`[V,3]` from a PLY file that begins with its vertices' x, y and z. It spares a mere check the extra trimesh."""
    header, body = re.split(rb"end_header *\r?\n", data, maxsplit=1)
    encoding, count, properties = re.findall(
        r"format (\w+).*?element vertex (\d+)\s+((?:property \w+ \w+\s+)+)", header.decode("latin1"), re.DOTALL
    )[0]
    kinds = [{"float": "f4", "uchar": "u1"}.get(kind, kind) for kind in properties.split()[1::3]]
    if encoding == "ascii":
        return np.array(body.split()[: int(count) * len(kinds)], float).reshape(-1, len(kinds))[:, :3]
    order: Any = "<" if encoding == "binary_little_endian" else ">"
    rows = np.frombuffer(body, np.dtype([("", kind) for kind in kinds]).newbyteorder(order), int(count))
    return np.stack([rows[f"f{axis}"] for axis in range(3)], 1)
