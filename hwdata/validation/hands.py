"""MANO and hand keypoints (§5.2, §5.3), and how well the two forms of keypoints agree."""

import numpy as np

from hwdata.contract.metainfo import Component
from hwdata.contract.registry import CAMERAS, KEYPOINT_SCHEMAS, MODELS
from hwdata.validation.calibration import usable
from hwdata.validation.inspection import Inspection
from hwdata.validation.kinds import BOOLEAN, OBJECT, Kind, mentioned
from hwdata.validation.log import Log, shown

_LONGEST_HAND_M = 1.0


def check_mano(inspection: Inspection, component: Component, log: Log) -> None:
    profile = log.need("mano-profile", component.entry, "model_profile", OBJECT)
    if profile is None:
        return
    log.need("mano-profile", profile, "flat_hand_mean", Kind("true", lambda value: value is True), "model_profile.")
    for name, pattern in {"version": "version|^model$|^name$", "left_shapedirs_fix": "shape_?dirs"}.items():
        if not mentioned(pattern, profile):
            log.flag("mano-profile", f"model_profile must state {name}, or the like.")
    if mentioned("shape_?dirs", profile) and not BOOLEAN.test(profile.get("left_shapedirs_fix")):
        message = "model_profile's words on shapedirs are not understood, so mano_left_fixed loads as invalid."
        log.flag("undeclared", f"{message} Add left_shapedirs_fix: true or false.", section="5.2")


def check_keypoints(inspection: Inspection, component: Component, log: Log) -> None:
    schema = inspection.registered(log, "keypoint-schema", component.entry, "keypoint_schema", list(KEYPOINT_SCHEMAS))
    if component.role != "keypoints_xyz":
        return
    log.allow("component", component.entry, "wrist_is_mano_root", BOOLEAN)
    uv = inspection.find("keypoints_uv")
    if schema and uv and uv.entry.get("keypoint_schema") not in (None, schema):
        message = f"uv and xyz are one set of keypoints, so {uv.key} must use {schema} too"
        log.flag("keypoint-schema", message, found=shown(uv.entry["keypoint_schema"]))
    if stored := inspection.array(component):
        far = np.abs(stored[0] - stored[0][:, :, :1]) > _LONGEST_HAND_M
        log.flag_where("unusual", "a hand is over a metre long; is it in millimetres?", far, section="5.3")


def uv_error(inspection: Inspection) -> dict[str, float] | None:
    """The distances in pixels from uv to the projection of xyz, over the points that have both."""
    intrinsic = inspection.find("intrinsic")
    uv, xyz = (inspection.array(inspection.find(role)) for role in ("keypoints_uv", "keypoints_xyz"))
    camera = inspection.array(intrinsic)
    if not (uv and xyz and camera and intrinsic):
        return None
    model, count = MODELS[intrinsic.schema_id], len(camera[0])
    points = xyz[0].reshape(count, -1, 3).astype(np.float64)
    if model == "pinhole":  # The common case, which need not wait for torch.
        projected, seen = (points / points[..., 2:] @ camera[0].mT)[..., :2], points[..., 2] > 0
    else:
        import torch

        from hwdata.geometry import project, unpack_intrinsic

        distortion = inspection.array(intrinsic, "distortion") if CAMERAS[model].distortion else camera
        if distortion is None:
            return None
        calibration = unpack_intrinsic(model, torch.from_numpy(camera[0]), torch.from_numpy(distortion[0]))
        projected, seen = (result.numpy() for result in project(torch.from_numpy(points), *calibration, model))
    errors = np.linalg.norm(projected - uv[0].reshape(count, -1, 2), axis=-1)
    both = (usable(uv) & usable(xyz)).reshape(count, -1) & usable(camera)[:, None]
    errors = errors[both & seen & np.isfinite(errors)]
    if not len(errors):
        return None
    measures = {"mean": errors.mean(), "median": np.median(errors), "max": errors.max()}
    return {"points": len(errors)} | {name: float(value) for name, value in measures.items()}
