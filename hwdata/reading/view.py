"""One view, exactly as the contract defines it."""

import operator
import os
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from hwdata.contract.checksums import CHECKSUMS, Checksum, Place, check_unharmed
from hwdata.contract.errors import NotProvidedError, UnsupportedError, WarehouseError, located
from hwdata.contract.files import Signature, read_registered, signature
from hwdata.contract.limits import MAX_DOCUMENT_BYTES, MAX_FILE_BYTES
from hwdata.contract.metainfo import METAINFO, OBJECTS, Component, parse_metainfo
from hwdata.contract.names import check_ref, natural_key
from hwdata.contract.registry import DEPTH_BITS, LABELS, POLYGONS
from hwdata.contract.text import convert, parse_json, parse_jsonl
from hwdata.contract.wavefront import Mesh, parse_obj
from hwdata.reading.arrays import is_depth, read_array
from hwdata.reading.cache import Cache
from hwdata.reading.video import Request, Video, VideoFile
from hwdata.video.ffv1 import Region
from hwdata.video.pixels import new_frame

if TYPE_CHECKING:
    import torch


def open_view(path: str | os.PathLike[str], *, cache_dir: str | os.PathLike[str] | None = None) -> "View":
    """Open the folder that holds a view's `metainfo.json`. Nothing else is read until it is asked for.

    Args:
        path: The view's folder, `<release>/data/<sequence>/<camera>`.
        cache_dir: Where packet tables are kept; else `$HWDATA_CACHE`, else the user's cache folder.
    """
    path = os.path.expanduser(path)
    if not os.path.lexists(os.path.join(path, METAINFO)):
        raise WarehouseError(
            f"{path} has no {METAINFO}: it is not a view, or is not fully downloaded. A view is "
            "<release>/data/<sequence>/<camera>; `hwdata info` lists them."
        )
    return View(path, Cache(cache_dir))


class View:
    """T frames of one camera and their annotations.

    Attributes:
        path: The view's folder.
        meta: `metainfo.json` as written, extra fields included.
        info: The fields of `meta` that reading depends on, typed.
        components: The available components, by key.
        videos: The videos opened so far, by key and by whether it is the validity video.
        touched: The signature that each file had just before it was first read.
    """

    def __init__(self, path: str | os.PathLike[str], cache: Cache | None, *, check_checksums: bool = True) -> None:
        self.folder = os.path.abspath(path)
        self.cache = cache
        self.touched: dict[str, Signature | None] = {}
        self.videos: dict[tuple[str, bool], Video] = {}
        self._arrays: dict[str, tuple[np.ndarray, np.ndarray]] = {}
        self._checksums: dict[str, Checksum] = {}
        self.components: dict[str, Component] = {}
        with located(self.folder):
            if check_checksums and self.touch(CHECKSUMS):
                self._checksums = parse_json(self.content(CHECKSUMS), CHECKSUMS, dict[str, Checksum])
            self.meta: dict[str, Any] = self.document(METAINFO)
            self.info = parse_metainfo(self.meta)
        entries = self.info.components.items()
        self.components = {key: Component(key, entry) for key, entry in entries if entry.get("available")}

    @property
    def path(self) -> Path:
        return Path(self.folder)

    def __len__(self) -> int:
        return self.info.num_frames

    def __repr__(self) -> str:
        names = [key if component.supported else f"{key} (unsupported)" for key, component in self.components.items()]
        return "View({!r}, {} frames of {}x{}: {})".format(
            self.folder, len(self), *self.info.camera.image_size, ", ".join(names)
        )

    # Files

    def touch(self, ref: str) -> Signature | None:
        """Note that what is being read depends on this file, whether or not it exists."""
        return self.touched.setdefault(ref, signature(f"{self.folder}/{ref}"))

    def content(self, ref: str) -> bytes:
        """A file of the view, within the limits and checked against its recorded checksum."""
        place = Place(self.folder, check_ref(ref), self._checksums.get(ref))
        self.touch(ref)
        with located(self.folder):
            data = read_registered(self.folder, ref, MAX_DOCUMENT_BYTES if ref.endswith(".json") else MAX_FILE_BYTES)
            if place.recorded:
                check_unharmed(place, Checksum.of(data))
            return data

    def document(self, ref: str) -> dict[str, Any]:
        """A JSON file of the view."""
        owners = (key for key, component in self.components.items() if component.entry.get("data_ref") == ref)
        with located(self.folder, next(owners, None)):
            return parse_json(self.content(ref), ref, dict)

    def rows(self, ref: str, kind: Any = dict) -> list[Any]:
        """A JSONL file of the view, which must hold one row for each frame, in order."""
        with located(self.folder):
            rows = parse_jsonl(self.content(ref), ref, kind)
            if len(rows) != len(self):
                raise WarehouseError(f"{ref} has {len(rows)} rows, but num_frames is {len(self)}; restore the file.")
            found = [row.get("frame_index") for row in rows] if kind is dict else [row.frame_index for row in rows]
            if found != list(range(len(rows))):
                frame = next(expected for expected, index in enumerate(found) if index != expected)
                raise WarehouseError(f"{ref} has frame_index {found[frame]!r} here; restore the file.", frame=frame)
        return rows

    @cached_property
    def frames(self) -> list[dict[str, Any]]:
        """The rows of `frames.jsonl`."""
        with located(component="frames"):
            return self.rows(self.info.sampling.frames_ref)

    @cached_property
    def objects(self) -> dict[str, dict[str, Any]]:
        """Each object's own `metainfo.json`, by the name of its folder."""
        names = {component.owner[0] for component in self.components.values()}
        names |= {ref.split("/")[2] for ref in self._checksums if ref.startswith(f"{OBJECTS}/") and ref.count("/") > 2}
        if self.touch(OBJECTS):
            names |= {folder.name for folder in (self.path / OBJECTS).glob("[!.]*/")}
        ordered = sorted(filter(None, names), key=natural_key)
        return {name: self.document(f"{OBJECTS}/{name}/{METAINFO}") for name in ordered}

    # Components

    def find(self, role: str, owner: tuple[str | None, str | None] = (None, None)) -> Component | None:
        """The one component that plays a role of the registry, for the view or for an (object, part)."""
        found = [
            component for component in self.components.values() if (component.role, component.owner) == (role, owner)
        ]
        found = [component for component in found if component.supported] or found
        if len(found) > 1:
            keys = ", ".join(component.key for component in found)
            raise WarehouseError(f"{keys} all claim to be {role}; keep one, or read them by key.", view=self.folder)
        return found[0] if found else None

    def component(self, name: str) -> Component:
        """The component with this key, or else this standard name."""
        component = self.components.get(name) or self.find(name)
        if component is None:
            entries = self.info.components.items()
            absent = (entry for key, entry in entries if name in (key, Component(key, entry).role))
            reason = next(absent, {}).get("reason")
            raise NotProvidedError(
                f"not provided{f' ({reason})' if reason else ''}; this view has: {', '.join(self.components)}.",
                view=self.folder,
                component=name,
            )
        return component

    def _split(self, name: str) -> tuple[Component, str | None]:
        if name in self.components or "." not in name:
            return self.component(name), None
        name, _, attribute = name.rpartition(".")
        return self.component(name), attribute

    def video_file(self, component: Component, *, validity: bool = False) -> VideoFile:
        """What the component declares about its video, or about its validity video."""
        with located(self.folder, component.key):
            field, allowed = "storage", component.schema.profiles
            if validity:
                field, allowed = "valid_storage", (str(component.schema.valid_profile),)
            storage = component.entry.get(field)
            if not isinstance(storage, dict):
                raise UnsupportedError(
                    f"the video declares no `{field}`, so its pixels have no defined meaning; it predates "
                    "lossless-video-2026-09-18 and must be converted again."
                )
            if storage.get("profile") not in allowed:
                raise UnsupportedError(
                    f"{field}.profile is {storage.get('profile')!r}; known are {', '.join(allowed)}."
                )
            ref = component.ref("valid_ref" if validity else "data_ref")
        size = self.info.camera.image_size
        return VideoFile(component.key, ref, storage["profile"], len(self), *size, self._checksums.get(ref))

    def video(self, name: str, *, validity: bool = False) -> Video:
        component = self.component(name)
        if (component.key, validity) not in self.videos:
            file = self.video_file(component, validity=validity)
            self.videos[component.key, validity] = Video(self.folder, file, self.cache)
        return self.videos[component.key, validity]

    def array(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """All of a `.pt` component or attribute, and its validity. For `<name>.valid`, both are the validity."""
        if name not in self._arrays:
            component, attribute = self._split(name)
            with located(self.folder, name):
                self._arrays[name] = read_array(component, attribute, len(self), self.content)
        return self._arrays[name]

    def read(
        self, name: str, frames: Iterable[int] | None = None, *, region: Region | None = None
    ) -> tuple["torch.Tensor", "torch.Tensor"]:
        """Values and their validity, with the contract's axes, dtypes, units and NaNs.

        Args:
            name: A key of `components`, or a standard name: `rgb`, `depth`, `intrinsic`, `extrinsic`, `mano`,
                `keypoints_uv`, `keypoints_xyz`, `segment`. Add `.visibility` or `.distortion` for an attribute.
            frames: Indices in any order, repeats allowed; None reads all. Static components take None.
            region: `(x0, y0, x1, y1)` inside the image. The result equals `full[:, y0:y1, x0:x1]`, but for JPEG and
                FFV1 only that part is decoded.
        """
        import torch

        component, attribute = self._split(name)
        with located(self.folder):
            schema = component.schema
        indices = self._indices(frames)
        if schema.form == "video" and attribute is None:
            values, valid = self._read_video(component, indices, region)
        elif schema.valid_profile and attribute == "valid":
            values = valid = self._read_video(component, indices, region)[1]
        elif region is not None:
            raise ValueError(f"region applies only to rgb, depth and raster masks, not to {name}")
        elif schema.form != "tensor" and attribute is None:
            raise ValueError(
                f"{name} is not an array; use view.{schema.form}(), and view.read('{name}.valid') for validity"
            )
        elif attribute in (None, "valid") and "T" not in (schema.valid_shape or ()):
            if frames is not None:
                raise ValueError(f"{name} is static, so it takes no frames")
            values, valid = (array.copy() for array in self.array(name))
        else:
            values, valid = (array[indices] for array in self.array(name))
        return torch.from_numpy(values), torch.from_numpy(valid)

    def _indices(self, frames: Iterable[int] | None) -> list[int]:
        if frames is None:
            return list(range(len(self)))
        listed = frames.tolist() if hasattr(frames, "tolist") else list(frames)
        if any(isinstance(frame, bool) for frame in listed):
            raise TypeError("frames must be integer indices, not a mask")
        indices = [operator.index(frame) for frame in listed]
        for frame in indices:
            if not 0 <= frame < len(self):
                raise IndexError(f"frame {frame} is outside 0..{len(self) - 1} of view {self.folder}")
        return indices

    def _read_video(
        self, component: Component, indices: list[int], region: Region | None
    ) -> tuple[np.ndarray, np.ndarray]:
        width, height = self.info.camera.image_size
        x0, y0, x1, y1 = (0, 0, width, height) if region is None else map(operator.index, region)
        if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
            raise ValueError(f"region must be (x0, y0, x1, y1) inside {width}x{height} and not empty, found {region}")
        region = None if (x1 - x0, y1 - y0) == (width, height) else (x0, y0, x1, y1)
        video = self.video(component.key)
        _ = video.table  # Refuses a false frame count or size before any memory is spent on it.
        one = new_frame(video.file.profile, x1 - x0, y1 - y0)
        values = np.empty((len(indices), *one.shape), one.dtype)
        for _ in video.read([Request(frame, region, out) for frame, out in zip(indices, values, strict=True)]):
            pass
        if video.file.profile == DEPTH_BITS:
            return values, is_depth(values)
        return values, self.array(f"{component.key}.valid")[1][indices]

    def records(self, name: str) -> list[dict[str, Any]]:
        """The rows of a JSONL component: `contact`, `segment` (polygons, else labels) or `segment.instances`."""
        component, attribute = self._split(name)
        with located(self.folder, name):
            if component.schema_id == LABELS or (component.schema_id == POLYGONS and attribute == "instances"):
                return self.rows(component.instances_ref)
            if component.schema.form != "records" or attribute:
                raise ValueError(f"{name} ({component.schema_id}) has no JSONL rows; use view.read()")
            return self.rows(component.ref())

    def mesh_ref(self, object_id: str, part: str | None = None) -> str | None:
        """The mesh that an object, or one of its parts, declares as its own."""
        holders = [self.objects[object_id]]
        if part is not None:
            articulation = self.find("articulation", (object_id, None))
            parts = self.document(articulation.ref()).get("parts") if articulation else []
            holders = [entry for entry in convert(parts, "parts", list[dict]) if str(entry.get("part_id")) == part]
        return next((check_ref(holder["mesh_ref"], "mesh_ref") for holder in holders if holder.get("mesh_ref")), None)

    def mesh_is_valid(self, ref: str) -> bool:
        """False if a component registers the mesh at `ref`, and declares it invalid."""
        meshes = (component for component in self.components.values() if component.role == "mesh")
        return all(self.array(f"{mesh.key}.valid")[1] for mesh in meshes if mesh.entry.get("data_ref") == ref)

    def mesh(self, name: str) -> Mesh:
        """A mesh, in metres, by its component's key or by a `mesh_ref`. One that is declared invalid is refused."""
        ref = self.components[name].ref() if name in self.components else name
        with located(self.folder, name):
            if not self.mesh_is_valid(ref):
                raise WarehouseError("the mesh is declared invalid, so it cannot be used; skip this object.")
            return parse_obj(self.content(ref), ref)
