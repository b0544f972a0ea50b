"""The parts of `metainfo.json` that reading depends on. The validator checks the rest."""

import posixpath
import re
from dataclasses import dataclass
from functools import cached_property
from typing import Annotated, Any

import msgspec

from hwdata.contract.errors import UnsupportedError, WarehouseError
from hwdata.contract.limits import MAX_FRAMES, check_image_size, check_limit
from hwdata.contract.names import check_ref
from hwdata.contract.registry import SCHEMA_VERSION, SCHEMAS, VOCABULARY, Schema
from hwdata.contract.text import convert

METAINFO = "metainfo.json"
OBJECTS = "annotation/object"

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_IN_OBJECT = re.compile(rf"{OBJECTS}/([^/]+)/(?:parts/([^/]+)/)?")
# A later revision of a known id, such as `mano/axis_angle61/v2`, still plays that id's role.
_ROLES = {schema_id.rpartition("/")[0]: schema.name for schema_id, schema in SCHEMAS.items()}
_FAMILIES = {"rgb": "rgb", "depth": "depth", "camera": "intrinsic", "mano": "mano", "segment": "segment"}


class Sampling(msgspec.Struct):
    type: str
    frames_ref: str = "camera/frames.jsonl"
    source_fps: float | None = None


class Camera(msgspec.Struct):
    model: str
    image_size: tuple[_Positive, _Positive]


class Metainfo(msgspec.Struct):
    dataset_id: str
    release_id: str
    sequence_id: str
    camera_id: str
    num_frames: _Positive
    sampling: Sampling
    camera: Camera
    components: dict[str, dict[str, Any]]
    split: str
    view_type: str


def check_word(value: object, vocabulary: str) -> str:
    """Return `value` if the registry lists it under `vocabulary`."""
    if not isinstance(value, str) or value not in VOCABULARY[vocabulary]:
        raise WarehouseError(f"{vocabulary} is {value!r}; it must be one of {', '.join(VOCABULARY[vocabulary])}.")
    return value


def parse_metainfo(document: dict[str, Any]) -> Metainfo:
    version = document.get("schema_version")
    if not isinstance(version, str) or not re.fullmatch(r"hand-warehouse/1\.\d+", version):
        raise UnsupportedError(f"schema_version is {version!r}; this hwdata reads {SCHEMA_VERSION} and any later 1.x.")
    info: Metainfo = convert(document, METAINFO, Metainfo)
    check_limit("num_frames", info.num_frames, MAX_FRAMES)
    check_image_size(*info.camera.image_size)
    return info


@dataclass(frozen=True)
class Component:
    """One available entry of `components`: its `key` and its `entry`, exactly as written."""

    key: str
    entry: dict[str, Any]

    @cached_property
    def schema_id(self) -> str:
        schema_id = str(self.entry.get("schema_id"))
        # The contract names no id for a part's pose, so some writers file it under the articulation's.
        if schema_id == "object/articulated/v1" and str(self.entry.get("data_ref")).endswith(".pt"):
            return "object/rigid/v1"
        return schema_id

    @property
    def supported(self) -> bool:
        return self.schema_id in SCHEMAS

    @property
    def schema(self) -> Schema:
        if not self.supported:
            raise UnsupportedError(
                f"schema_id {self.schema_id!r} is unsupported by this hwdata; upgrade it, or leave the modality out.",
                component=self.key,
            )
        return SCHEMAS[self.schema_id]

    @cached_property
    def role(self) -> str | None:
        """The registry's name for what this is, such as `rgb` or `pose`, even if its id is too new to read."""
        return _ROLES.get(self.schema_id.rpartition("/")[0]) or _FAMILIES.get(self.schema_id.partition("/")[0])

    @cached_property
    def owner(self) -> tuple[str | None, str | None]:
        """The object and the part whose folder holds the data."""
        match = _IN_OBJECT.match(posixpath.normpath(str(self.entry.get("data_ref"))))
        return (match[1], match[2]) if match else (None, None)

    @property
    def attributes(self) -> dict[str, dict[str, Any]]:
        return convert(self.entry.get("attributes") or {}, f"attributes of {self.key}", dict[str, dict[str, Any]])

    @property
    def instances_ref(self) -> str:
        """The label table of a segmentation: declared, or `instances.jsonl` beside the data."""
        if "instances_ref" in self.entry:
            return self.ref("instances_ref")
        return posixpath.join(posixpath.dirname(self.ref()), "instances.jsonl")

    def ref(self, field: str = "data_ref") -> str:
        return check_ref(self.entry.get(field), f"{field} of {self.key}")
