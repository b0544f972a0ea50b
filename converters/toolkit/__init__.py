"""What converters share: the runner, access to RAW, and geometry. docs/writing-a-converter.md shows how they fit."""

from .converter import Converter, Failure, Option, Unit, UsageError, require, safe_id, say
from .declarations import provenance, valid_policy
from .geometry import (
    axis_angle,
    check_residual,
    invert,
    move_points,
    nan_where,
    pinhole,
    project,
    quaternion_matrix,
    repeat,
    rigid,
    rotation_matrix,
    take_rows,
    two_slots,
)
from .hands import MANOPTH_TIPS, SIDES, SMPLX_TIPS, Mano, join_motion, model_profile
from .indexer import archive_stem
from .meshes import obj_mesh, ply_mesh, ply_vertices
from .mocap import index_matches, write_world_hands
from .raw import Raw, depth_to_metres, reading
from .regions import BACKGROUND_CODE, with_background
from .stills import SHARD_CAMERA, shard_option, shard_view, shards
from .timing import Nearest
from .tree import split_name

__all__ = [
    "BACKGROUND_CODE",
    "MANOPTH_TIPS",
    "SHARD_CAMERA",
    "SIDES",
    "SMPLX_TIPS",
    "Converter",
    "Failure",
    "Mano",
    "Nearest",
    "Option",
    "Raw",
    "Unit",
    "UsageError",
    "archive_stem",
    "axis_angle",
    "check_residual",
    "depth_to_metres",
    "index_matches",
    "invert",
    "join_motion",
    "model_profile",
    "move_points",
    "nan_where",
    "obj_mesh",
    "pinhole",
    "ply_mesh",
    "ply_vertices",
    "project",
    "provenance",
    "quaternion_matrix",
    "reading",
    "repeat",
    "require",
    "rigid",
    "rotation_matrix",
    "safe_id",
    "say",
    "shard_option",
    "shard_view",
    "shards",
    "split_name",
    "take_rows",
    "two_slots",
    "valid_policy",
    "with_background",
    "write_world_hands",
]
