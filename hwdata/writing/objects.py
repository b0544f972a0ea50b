"""Writing one object of a view (§5.4)."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from hwdata.contract.errors import WarehouseError
from hwdata.contract.metainfo import METAINFO, OBJECTS
from hwdata.contract.names import check_id
from hwdata.contract.registry import JOINT_UNITS
from hwdata.contract.text import json_document
from hwdata.contract.wavefront import dependencies, format_obj, scale_obj
from hwdata.writing.draft import Draft, Locator, locator
from hwdata.writing.tracks import as_array

_ARRAYS = {
    "pose": ("pose.pt", "object/rigid/v1"),
    "dimensions": ("dimensions.pt", "object/dimensions/v1"),
    "joint_state": ("joint_state.pt", "object/joint_state/v1"),
    "keypoints": ("keypoints/xyz.pt", "object_keypoints/camera/v1"),
    "template_keypoints": ("keypoints/template_xyz.pt", "object_keypoints/template/v1"),
    "vertex_part_ids": ("vertex_part_ids.pt", "object/vertex_part_ids/v1"),
}


class ObjectWriter:
    """From `ViewWriter.add_object`. Its components get the keys `object/<id>/<name>`."""

    def __init__(self, draft: Draft, object_id: str, meta: dict[str, Any]) -> None:
        self._draft, self._meta = draft, {"object_id": check_id(object_id, "object_id"), "has_model": False, **meta}
        self._key, self._folder = f"object/{object_id}", f"{OBJECTS}/{object_id}"
        self._wanted = "objects" not in draft.without  # Its identity stays in any case: masks and contact name it.

    def _declare(self, key: str, fields: dict[str, Any]) -> None:
        if self._meta["source_locator"]:
            self._draft.declared[key].setdefault("source_locator", self._meta["source_locator"])
        self._draft.declared[key] |= fields

    def write(self, name: str, values: Any, valid: Any = None, *, part: str | None = None, **fields: Any) -> None:
        """Add an array; a further call adds further frames.

        Args:
            name: `pose` `[T,4,4]` (`T_camera_from_object`, metres), `visibility` `[T]` (ratio), `dimensions` `[T,3]`,
                `joint_state` `[T,J]`, `keypoints` `[T,K,3]`, `template_keypoints` `[K,3]` or `vertex_part_ids` `[V]`.
            values: NaN marks what is invalid.
            valid: Marks more as invalid.
            part: The part that the array describes, if not the whole object.
            fields: Go into the component's entry, such as `provenance`, `joint_order` or `keypoint_names`.
        """
        if name not in (*_ARRAYS, "visibility"):
            raise ValueError(f"name is {name!r}; it must be visibility or one of {', '.join(_ARRAYS)}")
        if not self._wanted:
            return
        below = "" if part is None else f"/parts/{check_id(part, 'part_id')}"
        key, folder = f"{self._key}{below}/{name}", self._folder + below
        with self._draft.step(key):
            values = as_array(values)
            if name == "visibility":
                track = self._draft.visibility(key, f"{folder}/visibility.pt", values, {})
            else:
                track = self._draft.tensor(key, f"{folder}/{_ARRAYS[name][0]}", _ARRAYS[name][1])
            track.extend(values, valid)
        self._declare(key, fields)

    def add_mesh(
        self,
        mesh_id: str,
        obj: str | os.PathLike[str] | bytes | None = None,
        *,
        vertices: Any = None,
        faces: Any = None,
        read: Callable[[str], bytes] | None = None,
        scale: float = 1.0,
        main: bool = True,
        **fields: Any,
    ) -> str:
        """Store `assets/<mesh_id>.obj` with the materials and textures that it names, and return its `mesh_ref`.

        Args:
            mesh_id: The asset's name.
            obj: An OBJ file's path or bytes. Its vertex order is kept.
            vertices: `[V,3]`, with `faces` `[F,3]`, instead of `obj`.
            faces: Triangles, counted from 0.
            read: Gives the bytes of a file by its path from the OBJ's folder. By default, files beside `obj`.
            scale: Brings the vertices to metres.
            main: Whether this is the whole object's `mesh_ref`; pass False for a part or another topology.
            fields: Go into the component's entry. `topology_id` is `<object>/<mesh_id>` unless given.
        """
        name, key = f"{check_id(mesh_id, 'mesh_id')}.obj", f"{self._key}/mesh/{mesh_id}"
        ref = f"{self._folder}/assets/{name}"
        if (obj is None) == (vertices is None or faces is None):
            raise ValueError("pass either obj, or vertices and faces")
        if not self._wanted:
            return ref

        def content(path: str) -> bytes:
            if path == name and (obj is None or isinstance(obj, bytes)):
                return format_obj(as_array(vertices), as_array(faces)) if obj is None else obj
            if read and path != name:
                return read(path)
            if obj is None or isinstance(obj, bytes):
                raise WarehouseError(f"the mesh names {path}; pass read= to supply it.")
            beside = Path(obj) if path == name else Path(obj).parent / path
            if not beside.is_file():
                raise WarehouseError(f"{beside} is missing; the mesh needs it.")
            return beside.read_bytes()

        with self._draft.step(key):
            for path in [name, *dependencies(name, content)]:
                data, target = content(path), self._draft.workspace.target(f"{self._folder}/assets/{path}")
                data = scale_obj(data, scale) if path == name and scale != 1 else data
                if target.exists() and target.read_bytes() != data:
                    raise WarehouseError(f"two different assets of this object are named {path}; rename one.")
                target.write_bytes(data)
        self._draft.schema_ids[key] = "mesh/obj/v1"
        self._draft.entries[key] = {"data_ref": ref, "axes": [], "valid": True}
        self._declare(key, {"topology_id": f"{self._meta['object_id']}/{mesh_id}", **fields})
        if main:
            self._meta |= {"has_model": True, "mesh_ref": ref}
        return ref

    def articulate(self, parts: Sequence[dict[str, Any]], joints: Sequence[dict[str, Any]] = (), **fields: Any) -> None:
        """Write `articulation.json`.

        Args:
            parts: Each has `part_id`, and may have `parent_id` and `mesh_ref`.
            joints: Each has `joint_id`, `parent_part`, `child_part` and `type`, and may have `limits`. For
                `joint_state` it also needs `axis` and `origin` in the parent's frame, and `zero_transform`. Without
                joints, the tree only says which part contains which.
            fields: Go into the component's entry.
        """
        if not self._wanted:
            self._meta["parts"] = [part["part_id"] for part in parts]  # Labels may still name them.
            return
        key, ref = f"{self._key}/articulation", f"{self._folder}/articulation.json"
        direction = {"positive_direction": "right-handed about, or along, axis"}
        document = {
            "hierarchy_semantics": "kinematic" if joints else "containment",
            "parts": [
                {"parent_id": None, "has_model": bool(part.get("mesh_ref")), "mesh_ref": None, **part} for part in parts
            ],
            "joints": [
                {
                    "unit": JOINT_UNITS.get(joint.get("type", "")),
                    "limits": None,
                    **(direction if "axis" in joint else {}),
                    **joint,
                }
                for joint in joints
            ],
        }
        with self._draft.step(key):
            self._draft.workspace.target(ref).write_bytes(json_document(document))
        self._draft.schema_ids[key], self._draft.entries[key] = "object/articulated/v1", {"data_ref": ref, "axes": []}
        self._meta["articulation_ref"] = ref
        self._declare(key, fields)

    def finish(self, components: dict[str, dict[str, Any]], source: Locator) -> None:
        """Write the object's metainfo, and hang its visibility on its pose."""
        self._meta["source_locator"] = locator(self._meta["source_locator"] or source)
        self._draft.workspace.target(f"{self._folder}/{METAINFO}").write_bytes(json_document(self._meta))
        for key in self._draft.tracks:
            if key.startswith(f"{self._key}/") and key.endswith("/visibility"):
                host = components.get(key.removesuffix("visibility") + "pose")
                if host is None:
                    raise WarehouseError(
                        "an object's visibility is an attribute of its pose; write that too.", component=key
                    )
                host["attributes"] = {"visibility": self._draft.attribute(key, "object", source)}
