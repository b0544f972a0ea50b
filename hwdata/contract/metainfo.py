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
from hwdata.contract.registry import CAMERAS, MODELS, SCHEMA_VERSION, SCHEMAS, VOCABULARY, Schema
from hwdata.contract.spellings import respelled
from hwdata.contract.text import convert

METAINFO = "metainfo.json"
FRAMES = "camera/frames.jsonl"
OBJECTS = "annotation/object"

_Positive = Annotated[int, msgspec.Meta(gt=0)]
_IN_OBJECT = re.compile(rf"{OBJECTS}/([^/]+)/(?:parts/([^/]+)/)?")
# A later revision of a known id, such as `mano/axis_angle61/v2`, still plays that id's role.
_ROLES = {schema_id.rpartition("/")[0]: schema.name for schema_id, schema in SCHEMAS.items()}
_FAMILIES = {"rgb": "rgb", "depth": "depth", "camera": "intrinsic", "mano": "mano", "segment": "segment"}


class Sampling(msgspec.Struct):
    type: str
    frames_ref: str = FRAMES
    source_fps: float | None = None


class Camera(msgspec.Struct):
    model: str
    image_size: tuple[_Positive, _Positive]
    schema_id: Any = None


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


def is_readable_version(version: object) -> bool:
    return isinstance(version, str) and re.fullmatch(r"hand-warehouse/1\.\d+", version) is not None


def aliased_model(model: object, schema_id: object) -> str | None:
    """Our name for a camera model that has a registered schema id under a name of the writer's own (§4.3)."""
    is_alias = isinstance(model, str) and model not in CAMERAS and isinstance(schema_id, str)
    return MODELS.get(str(schema_id)) if is_alias else None


def parse_metainfo(document: dict[str, Any]) -> Metainfo:
    if not is_readable_version(version := document.get("schema_version")):
        raise UnsupportedError(f"schema_version is {version!r}; this hwdata reads {SCHEMA_VERSION} and any later 1.x.")
    info: Metainfo = convert(document, METAINFO, Metainfo)
    check_limit("num_frames", info.num_frames, MAX_FRAMES)
    check_image_size(*info.camera.image_size)
    for key, entry in info.components.items():
        if isinstance(word := entry.get("available"), str):  # Even "false" would count as true.
            raise WarehouseError(f"available is the text {word!r}; write true or false, unquoted.", component=key)
    info.camera.model = aliased_model(info.camera.model, info.camera.schema_id) or info.camera.model
    return info


@dataclass(frozen=True)
class Component:
    """One entry of `components`: its `key`, and its fields exactly as they are `written`."""

    key: str
    written: dict[str, Any]

    @cached_property
    def entry(self) -> dict[str, Any]:
        """Its fields, under our names where the contract gives none."""
        return respelled(self.written)

    @cached_property
    def schema_id(self) -> str:
        return str(self.entry.get("schema_id"))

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
        """The label table of a label map or of polygons."""
        return self.ref("instances_ref")

    def ref(self, field: str = "data_ref") -> str:
        return check_ref(self.entry.get(field), f"{field} of {self.key}")
