"""Every rule by its stable id. A breach breaks the contract; a remark is worth a look but breaks nothing."""

from typing import Literal, NamedTuple

Severity = Literal["breach", "remark"]


class Rule(NamedTuple):
    severity: Severity
    section: str
    summary: str


_BREACHES = {
    "not-downloaded": ("2.5", "A registered or listed file is absent, or is only a Git LFS pointer."),
    "checksum": ("2.1", "A file differs from its recorded checksum."),
    "manifest": ("2.1", "The manifest, its digest or a view's checksums.json is damaged or incomplete."),
    "unreadable": ("2.5", "A JSON or JSONL file cannot be parsed, or is above a limit."),
    "metainfo": ("2.1", "A top-level field is missing or wrong."),
    "folder-id": ("2.1", "The release, sequence or camera id is not the name of its folder."),
    "sampling": ("2.2", "sample_type, sampling and num_frames do not fit together."),
    "sample-id": ("2.2", "An independent image has no sample_id, or shares it with another of the release."),
    "camera": ("2.3", "The camera's model, schema id or size is wrong, or disagrees with the intrinsic."),
    "split": ("2.4", "A split is not a known one, or has no scheme or source."),
    "split-scheme": ("2.4", "A release uses several split schemes."),
    "component": ("2.5", "A component's entry lacks a field, or its axes or unit are wrong."),
    "component-key": ("2.5", "A key is written twice, or names different things within a release."),
    "duplicate": ("2.5", "A view has two components where the contract allows one."),
    "schema-id": ("2.5", "A schema id is not registered."),
    "ref": ("2.5", "A reference is missing or leaves the view."),
    "provenance": ("2.5", "provenance or source_locator is missing or says too little."),
    "tensor": ("2.5", "A .pt file is damaged, is not one CPU tensor, or has the wrong shape or dtype."),
    "nan": ("2.5", "A valid value is not finite, or an invalid one is not NaN."),
    "forbidden": ("1", "Something that the contract rules out is present, such as entities.json."),
    "storage": ("3.1.2", "A storage record is incomplete, or disagrees with its video."),
    "video": ("3.1.2", "A video is damaged, does not fit its profile, or does not hold T frames."),
    "lossy": ("3.1.1", "An H.264 stream that is declared lossless is not."),
    "depth": ("3.2", "depth_type or depth_origin is missing or wrong."),
    "depth-pixels": ("3.2.2", "Depth is not positive and finite where it is valid, or not NaN elsewhere."),
    "rows": ("4.1", "A JSONL file does not have one row for each frame, in order."),
    "frame": ("4.1", "A frame's time, clock or source is missing or wrong."),
    "annotation-match": ("4.1", "An entry of annotation_matches is incomplete, or its delta_ns is wrong."),
    "sync-id": ("4.1", "A sync_id repeats in a video, or two cameras show the same ids in different orders."),
    "intrinsic": ("4.3", "The calibration does not have its model's form."),
    "extrinsic": ("4.4", "An extrinsic is not a rigid transform."),
    "valid-policy": ("5.1.1", "valid_policy is missing, or a frame that it excludes is still valid."),
    "visibility": ("5.1.2", "A visibility is declared wrongly, stored twice, or outside 0 to 1."),
    "mano-profile": ("5.2", "model_profile does not fix the version, the flat hand mean and the shapedirs fix."),
    "keypoint-schema": ("5.3", "keypoint_schema is not registered, or differs between uv and xyz."),
    "object": ("5.4.1", "An object's identity is incomplete, or its data lies outside its folder."),
    "mesh": ("5.4.2", "A mesh is unreadable or misplaced, or has_model disagrees with mesh_ref."),
    "pose": ("5.4.3", "An object's or a part's pose is not a rigid transform."),
    "articulation": ("5.4.4", "Parts or joints are incomplete, repeated, unregistered or cyclic."),
    "joint-state": ("5.4.4", "Joint states lack their order or their kinematic definition."),
    "joint-pose": ("5.4.4", "Joint states disagree with the part poses."),
    "dimensions": ("5.4.5", "Dimensions are negative, or have no dimensions_semantics."),
    "object-keypoints": ("5.4.5", "An object's keypoints lack their own schema, names or unit."),
    "vertex-part-ids": ("5.4.5", "Vertex labels do not fit their mesh, or name no registered part."),
    "segmentation": ("5.5", "A segmentation's type, coverage or foreground is missing or wrong."),
    "segmentation-choice": ("5.5", "The views of one split use different kinds of segmentation."),
    "label": ("5.5.1", "A label is incomplete or repeated, uses a reserved code, or names nothing registered."),
    "mask-code": ("5.5.1", "A mask or a polygon uses a code that has no label on its frame."),
    "polygon": ("5.5.2", "An instance's polygons are not lists of points."),
    "intensity": ("5.5.3", "A foreground intensity is above 255."),
    "relation": ("5.6.1", "A relation is incomplete, contradictory, on an invalid frame, or names no entity."),
    "vertex-contact": ("5.6.2", "Per-vertex contact does not fit its pair, its geometry or its definition."),
}
_REMARKS = {
    "unsupported": ("2.5", "A later 1.x, or the release's schema.json, adds something that this hwdata cannot check."),
    "undeclared": ("2.5", "Something that the contract wants recorded, in no fixed field, was not found."),
    "unusual": ("2.5", "The data is allowed, but looks like a mistake."),
    "layout": ("1", "A view is outside the standard folders, or dataset_id is not its folder's name."),
    "documents": ("1", "The release has no doc/, or no RAW_TO_SHARED.md in it."),
    "no-manifest": ("2.1", "There is no manifest in a form that hwdata knows."),
    "unlisted": ("2.1", "A file has no recorded checksum, though those around it do."),
}
RULES = {name: Rule("breach", *rule) for name, rule in _BREACHES.items()} | {
    name: Rule("remark", *rule) for name, rule in _REMARKS.items()
}
