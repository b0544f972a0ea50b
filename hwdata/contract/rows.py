"""The rows of the JSONL files, as far as reading depends on them."""

from typing import Annotated, Any

import msgspec

from hwdata.contract.limits import MAX_ENTITIES, MAX_ID_BYTES

_Int64 = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_BYTES)]
_Code = Annotated[int, msgspec.Meta(ge=0, le=65535)]
_Coordinate = Annotated[float, msgspec.Meta(ge=-1e6, le=1e6)]


class FrameRow(msgspec.Struct, gc=False):
    frame_index: int
    timestamp_ns: _Int64 | None = None
    source_frame_id: Any = None
    sample_id: _Id | int | None = None
    sync_id: str | int | None = None
    split: str | None = None


class Label(msgspec.Struct, gc=False):
    mask_value: _Code
    category_id: str | int | None = None
    entity_id: str | None = None
    part_id: str | int | None = None


class LabelsRow(msgspec.Struct):
    frame_index: int
    labels: Annotated[list[Label], msgspec.Meta(max_length=MAX_ENTITIES)]


class Outline(msgspec.Struct):
    mask_value: _Code
    polygons: list[list[tuple[_Coordinate, _Coordinate]]]


class PolygonsRow(msgspec.Struct):
    frame_index: int
    instances: Annotated[list[Outline], msgspec.Meta(max_length=MAX_ENTITIES)]


class Relation(msgspec.Struct, gc=False):
    relation_type: str
    subject_id: str
    status: str
    object_id: str | None = None


class RelationsRow(msgspec.Struct):
    frame_index: int
    relations: list[Relation]
