"""The object library: GLB files as OBJ in metres."""

import io
import json
import re
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError

from ..toolkit import Raw, move_points, provenance, reading

_GLB = re.compile(r"(?:.*/)?(?:obj_(?P<bop>\d+)|(?P<uid>\d+))\.glb")


class Model(NamedTuple):
    """`arguments` are for `add_mesh`."""

    vertices: np.ndarray
    arguments: dict[str, Any]


def clip_object_id(bop_id: int | str) -> str:
    return f"obj_{int(bop_id):06d}"


def _has_plain_textures(glb: bytes) -> bool:
    """trimesh gives only the first set of texture coordinates, and does not transform them."""
    materials = json.loads(glb[20 : 20 + int.from_bytes(glb[12:16], "little")]).get("materials", ())
    textures = [material.get("pbrMetallicRoughness", {}).get("baseColorTexture", {}) for material in materials]
    return not any(texture.get("extensions") or texture.get("texCoord") for texture in textures)


def _convert(glb: bytes) -> Model:
    """The vertices are millimetres; the scene graph scales, and may turn and shift, them."""
    import trimesh

    scene: Any = trimesh.load(io.BytesIO(glb), file_type="glb", force="scene", process=False)
    textured, files = _has_plain_textures(glb), {"model.mtl": b""}
    lines, parts, first_vertex, first_uv = ["mtllib model.mtl"], [], 1, 1
    for number, node in enumerate(sorted(scene.graph.nodes_geometry)):
        transform, geometry = scene.graph[node]
        mesh, material = scene.geometry[geometry], f"newmtl part{number}\n"
        parts.append(move_points(transform, mesh.vertices))
        lines += [f"usemtl part{number}", *(f"v {x:.9g} {y:.9g} {z:.9g}" for x, y, z in parts[-1].tolist())]
        image = getattr(getattr(mesh.visual, "material", None), "baseColorTexture", None)
        corners = (mesh.faces + first_vertex).astype(str)
        if textured and image is not None and mesh.visual.uv is not None:
            name = f"part{number}.{image.format.lower()}"
            files[name] = image.fp.getvalue()  # Not yet decoded, so these are the embedded bytes.
            material += f"map_Kd {name}\n"
            lines += [f"vt {u:.9g} {v:.9g}" for u, v in mesh.visual.uv.tolist()]
            corners = corners + "/" + (mesh.faces + first_uv).astype(str)
            first_uv += len(mesh.vertices)
        lines += [f"f {a} {b} {c}" for a, b, c in corners.tolist()]
        files["model.mtl"] += material.encode()
        first_vertex += len(mesh.vertices)
    method = "the GLB's scene graph applied" + ("" if textured else "; its transformed texture is left out")
    arguments = {"obj": "\n".join([*lines, ""]).encode(), "read": files.__getitem__}
    return Model(np.concatenate(parts), arguments | {"provenance": provenance("format_conversion", method)})


class Models:
    """By object id: a recording's uid, or a clip's `obj_<BOP id>`. A worker converts each model once."""

    def __init__(self, raw: Raw) -> None:
        self._raw, self._files, self._converted = raw, dict[str, str](), dict[str, Model]()
        for name in sorted(raw.glob("**/*.glb"), key=lambda name: "object_models_eval" in name):
            if match := _GLB.fullmatch(name):
                self._files.setdefault(match["uid"] or clip_object_id(match["bop"]), name)

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, object_id: str) -> Model:
        if object_id not in self._files:
            raise NotDownloadedError(
                f"there is no {object_id}.glb in {self._raw.root}. Put the assets, or for clips object_models, there; "
                "or go on with --without objects."
            )
        if object_id not in self._converted:
            name = self._files[object_id]
            with reading(name):
                glb = self._raw.read(name)
                if not glb.startswith(b"glTF") or int.from_bytes(glb[8:12], "little") != len(glb):
                    raise WarehouseError("it is not a whole GLB file; download it again.")
                self._converted[object_id] = _convert(glb)
            self._converted[object_id].arguments["source_locator"] = self._raw.locator(name)
        return self._converted[object_id]
