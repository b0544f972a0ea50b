"""`schema.json`, typed. Shapes, dtypes and vocabularies come from here and nowhere else."""

from pathlib import Path
from typing import Literal

import msgspec

SCHEMA_PATH = Path(__file__).parent.parent / "schema.json"
RELEASE_SCHEMA = "doc/schema.json"  # A release's own copy, from its folder.

# A number is a fixed length; a letter is one that the view (T, H, W) or the file (J, K, V) sets.
Shape = tuple[int | str, ...]


class Schema(msgspec.Struct, frozen=True):
    """What a `schema_id` decodes to. `name` is shared by the ids that play the same role."""

    name: str
    form: Literal["video", "tensor", "records", "document", "mesh"]
    section: str
    dtype: str = ""
    shape: Shape = ()
    axes: tuple[str, ...] = ()
    valid_shape: Shape | None = None
    unit: str | None = None
    profiles: tuple[str, ...] = ()
    valid_profile: str | None = None


class Profile(msgspec.Struct, frozen=True):
    """How a video stores its values. `None` leaves the codec or the pixel format to the source."""

    section: str
    codec: str | None
    pixel_formats: tuple[str, ...] | None
    width_factor: int = 1


class CameraModel(msgspec.Struct, frozen=True):
    schema_id: str | None
    distortion: tuple[str, ...] = ()


class KeypointSchema(msgspec.Struct, frozen=True):
    names: tuple[str, ...]
    source_index: dict[str, tuple[int, ...]]


class _Registry(msgspec.Struct):
    schema_version: str
    components: dict[str, Schema]
    storage_profiles: dict[str, Profile]
    camera_models: dict[str, CameraModel]
    keypoint_schemas: dict[str, KeypointSchema]
    vocabulary: dict[str, tuple[str, ...]]


_registry = msgspec.json.decode(SCHEMA_PATH.read_bytes(), type=_Registry)
SCHEMA_VERSION = _registry.schema_version
SCHEMAS = _registry.components
PROFILES = _registry.storage_profiles
CAMERAS = _registry.camera_models
MODELS = {model.schema_id: name for name, model in CAMERAS.items()}  # A camera model's name, by its schema id.
KEYPOINT_SCHEMAS = _registry.keypoint_schemas
VOCABULARY = _registry.vocabulary

HANDS = VOCABULARY["hand_entities"]
MJPEG_COPY, SOURCE_COPY, H264_RGB, FFV1_RGB = SCHEMAS["rgb/uint8/v1"].profiles
DEPTH_BITS = "mkv/depth_float32_bits/v1"
BOOL_FFV1 = "mkv/bool_ffv1/v1"
UINT16_FFV1 = "mkv/uint16_ffv1/v1"
LABELS = "segment/uint16_labels/v1"
POLYGONS = "segment/instance_polygons/v1"
INTENSITY = "segment/foreground_intensity/v1"
JOINT_UNITS = {"revolute": "rad", "prismatic": "m"}  # A fixed joint has none.
UNASSIGNED, IGNORE = 0, 65535
BACKGROUND = "background"  # The `category_id` that marks a label as true background.

MODALITIES = ("rgb", "depth", "camera", "mano", "keypoints", "masks", "objects", "contact")
