"""Writing one view."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.contract.limits import MAX_FRAMES, check_limit
from hwdata.contract.metainfo import METAINFO
from hwdata.contract.names import check_id
from hwdata.contract.registry import CAMERAS
from hwdata.contract.text import json_document, json_line
from hwdata.video.source import SourceVideo
from hwdata.writing.completion import KEYPOINTS, complete_components
from hwdata.writing.draft import Draft, Locator, locator
from hwdata.writing.files import COMMAND
from hwdata.writing.inputs import INPUTS, Inputs
from hwdata.writing.objects import ObjectWriter
from hwdata.writing.rasters import ImageSize, RgbTrack
from hwdata.writing.tracks import Spool, as_array


class CopiedVideo(NamedTuple):
    """What `ViewWriter.copy_video` found: `source.times_ns` has one entry for each frame taken."""

    source: SourceVideo
    encoded_anew_because: str | None


class ViewWriter:
    """From `ReleaseWriter.view`. Give it frames with `append`, whole arrays with `write`, or both.

    Attributes:
        report: Anything put here, such as residuals or counts of excluded frames, joins the verification report.
    """

    def __init__(
        self,
        draft: Draft,
        meta: dict[str, Any],
        *,
        source: Locator | None,
        image_size: Sequence[int] | None,
        clock_domain: str,
        rgb_candidates: Sequence[str],
    ) -> None:
        self.report: dict[str, Any] = {}
        self._draft, self._meta, self._source, self._clock_domain = draft, meta, source, clock_domain
        self._first_source: Locator | None = None
        self._copying: SourceVideo | None = None
        self._size = ImageSize(image_size)
        self._inputs = Inputs(draft, meta["camera"]["model"], self._size, rgb_candidates)
        self._rows, self._count = Spool(draft.workspace.target(meta["sampling"]["frames_ref"])), 0
        self._objects: dict[str, ObjectWriter] = {}
        self._unavailable = {
            key: "left out of this release on request"
            for modality, key in INPUTS.values()
            if modality in draft.without and key not in ("distortion", "labels", "keypoints_visibility")
        }

    def __len__(self) -> int:
        """The number of frames appended so far."""
        return self._count

    @property
    def progress(self) -> int:
        """The most frames that any input has reached. Another thread may ask."""
        counts = [track.count for track in list(self._draft.tracks.values())]
        return max(self._count, len(self._copying.times_ns) if self._copying else 0, *counts)

    def append(
        self,
        *,
        timestamp_ns: int | None = None,
        source: Locator | None = None,
        source_frame_id: int | str | None = None,
        sample_id: str | None = None,
        sync_id: str | int | None = None,
        split: str | None = None,
        annotation_matches: Mapping[str, Any] | None = None,
        fields: Mapping[str, Any] | None = None,
        **values: Any,
    ) -> None:
        """Add one frame. Whatever is left out, or None, is invalid on this frame.

        Args:
            timestamp_ns: The capture time as an integer, in the view's `clock_domain`.
            source: Where the frame came from: a file name, or a dict such as `{"file": ..., "member": ...}`.
            source_frame_id: The source's own number or name for it.
            sample_id: A stable, unique name. Independent images get `<sequence>/<camera>/<index>` by default.
            sync_id: Equal for the frames of one sequence that were taken at the same instant.
            split: Overrides the view's.
            annotation_matches: How each component's record was matched to this frame (§4.1).
            fields: More for the frame's row, such as `image_variant`.
            values: Any input of `write`, for one frame, and `<name>_valid` to mark more of it invalid.
        """
        unknown = [name for name in values if name.removesuffix("_valid") not in INPUTS]
        if unknown:
            raise TypeError(f"append() does not take {', '.join(unknown)}; it takes {', '.join(INPUTS)}")
        if timestamp_ns is not None and not isinstance(timestamp_ns, int | np.integer):
            raise TypeError(f"timestamp_ns must be an integer or None, found {timestamp_ns!r}")
        frame = self._count
        where = self._frame_source(source, frame)
        for name, value in values.items():
            if value is not None and name in INPUTS and INPUTS[name][0] not in self._draft.without:
                with self._draft.step(INPUTS[name][1], frame):
                    self._inputs.put(name, frame, value, values.get(f"{name}_valid"), where)
        if sample_id is None and self._meta["sampling"]["type"] == "independent":
            sample_id = f"{self._meta['sequence_id']}/{self._meta['camera_id']}/{frame}"
        optional = {
            "sample_id": sample_id,
            "sync_id": sync_id,
            "split": split,
            "annotation_matches": annotation_matches,
        }
        row = {
            "frame_index": frame,
            "timestamp_ns": timestamp_ns,
            "clock_domain": None if timestamp_ns is None else self._clock_domain,
            "source_frame_id": source_frame_id,
            "source_locator": where,
        }
        with self._draft.step("frames", frame):
            check_limit("the number of frames", frame + 1, MAX_FRAMES)
            given = {name: value for name, value in optional.items() if value is not None}
            self._rows.write(json_line(row | given | dict(fields or {}) | {"frame_index": frame}))
        self._count += 1

    def _frame_source(self, source: Locator | None, frame: int) -> dict[str, Any]:
        if source is None:
            return locator(self._view_source) | {"frame": frame}
        self._first_source = self._first_source or source
        return locator(source)

    @property
    def _view_source(self) -> Locator:
        return self._source or self._first_source or COMMAND

    def write(self, name: str, values: Any, valid: Any = None) -> None:
        """Add many frames of one input; a further call adds further frames. In the end there must be exactly T.

        Args:
            name: One of these, each with the shape of one frame.
                `rgb`: JPEG bytes (copied), PNG bytes, or uint8 `[H,W,3]`. `depth`: float `[H,W]`, metres.
                `intrinsic` and `distortion`: as the view's `camera_model` stores them. `extrinsic`: `[4,4]`,
                `T_camera_from_world`. `mano`: `[2,61]`. `keypoints_uv`, `keypoints_xyz`: `[2,21,2]`, `[2,21,3]`.
                `keypoints_visibility` `[2,21]` and `hand_visibility` `[2]`: bool, or ratios as floats.
                `mask`: integer codes `[H,W]`; or `foreground`: 0 to 255 `[H,W]`; or `polygons`: a list of
                `{"mask_value", "polygons"}`. `labels`: a list of `{"mask_value", "category_id", "entity_id", ...}`.
                `relations`: a list of `{"relation_type", "subject_id", "object_id", "status"}`.
            values: An array `[N, ...]`; for images and lists, any iterable, in which None is an invalid frame.
                Floats that are not finite become NaN and invalid; unless an entry was all NaN, the report counts it.
            valid: Bool, with the leading axes of the input's validity: marks more as invalid.
        """
        if name not in INPUTS:
            raise ValueError(f"name is {name!r}; it must be one of {', '.join(INPUTS)}")
        if INPUTS[name][0] not in self._draft.without:
            with self._draft.step(INPUTS[name][1]):
                self._inputs.extend(name, values, valid, lambda frame: self._frame_source(None, frame))

    def copy_video(self, path: str | os.PathLike[str]) -> CopiedVideo:
        """Take the view's RGB from a video file: frame i is the i-th that a sequential, unrotated decode shows.

        The stream is copied if the copy proves to show the same frames, and is encoded losslessly if not. Call `append`
        without `rgb` once for each frame, before or after this, to give the frames their times and labels.
        """
        with self._draft.step("rgb"):
            source, reason = SourceVideo(path), None
            self._copying = source
            self._first_source = self._first_source or source.path.name
            track = self._inputs.track("rgb", None)
            if isinstance(track, RgbTrack):
                reason = track.copy_video(source)
        return CopiedVideo(source, reason)

    def declare(self, name: str, **fields: Any) -> None:
        """Set fields of a component's entry, such as `provenance`, `source_locator`, `valid_policy`, `source_lossy`,
        `depth_origin`, `model_profile`, `keypoint_schema`, `segmentation_type` or `coverage`.

        `name` is an input of `write`, `segment`, `contact`, or `keypoints` for both uv and xyz.
        """
        known = {name: (key,) for name, (_, key) in INPUTS.items()} | {key: (key,) for _, key in INPUTS.values()}
        keys = KEYPOINTS if name == "keypoints" else known.get(name)
        if keys is None:
            raise ValueError(f"name is {name!r}; it must be keypoints or one of {', '.join(known)}")
        for key in keys:
            self._draft.declared[key] |= fields

    def unavailable(self, name: str, reason: str) -> None:
        """Record why a component is not provided."""
        self._unavailable[name] = reason

    def add_object(
        self,
        object_id: str,
        *,
        identity_scope: str = "sequence",
        scope_id: str | None = None,
        source: Locator | None = None,
        **fields: Any,
    ) -> ObjectWriter:
        """Register an object, so that masks and contact can name it; a second call returns the same writer.

        Args:
            object_id: The name of its folder.
            identity_scope: Where the id means one object: `frame`, `subsequence` or `sequence`.
            scope_id: Which one; the view's sequence by default.
            source: Where its identity came from.
            fields: More for its metainfo, such as `category_id` and `source_object_id`.
        """
        if object_id not in self._objects:
            scope = {"identity_scope": identity_scope, "scope_id": scope_id or self._meta["sequence_id"]}
            with self._draft.step():
                self._objects[object_id] = ObjectWriter(
                    self._draft, object_id, scope | fields | {"source_locator": source}
                )
        return self._objects[object_id]

    def write_vertex_contact(
        self,
        subject_id: str,
        object_id: str,
        kind: Literal["region", "distance"],
        values: Any,
        valid: Any = None,
        **fields: Any,
    ) -> None:
        """Add `[N,V]` per-vertex contact of one pair, as `contact/<subject>__<object>/<kind>`: bool, or metres.

        `fields` must give `topology_id` and, for a region, `geometry_ref`; for a distance, `source_geometry_ref`,
        `target_geometry_ref` and `distance_definition`. A geometry is a `mesh_ref`, `mano/left` or `mano/right`.
        """
        if kind not in ("region", "distance"):
            raise ValueError(f"kind is {kind!r}; it must be region or distance")
        if "contact" in self._draft.without or "objects" in self._draft.without:
            return
        key = f"contact/{check_id(f'{subject_id}__{object_id}', 'the pair')}/{kind}"
        with self._draft.step(key):
            track = self._draft.tensor(key, f"annotation/{key}.pt", f"contact/vertex_{kind}/v1")
            track.extend(as_array(values), valid)
        self._draft.declared[key] |= {"subject_id": subject_id, "object_id": object_id, **fields}

    # The rest is for `ReleaseWriter`.

    def abandon(self) -> None:
        self._draft.closed = True
        for track in self._draft.tracks.values():
            track.abandon()

    def finish(self) -> None:
        """Bring every track to T frames and write the metainfo."""
        draft = self._draft
        if draft.failed:
            raise WarehouseError("an earlier call failed and left the view incomplete, so it was not published.")
        if not self._count:
            for _ in range(max((track.count for track in draft.tracks.values() if not track.static), default=0)):
                self.append()
        if not self._count or self._size.value is None:
            raise WarehouseError(
                "the view has no frames, or neither an image nor an image_size=, so it was not published."
            )
        self._rows.flushed()
        components = complete_components(draft, self._count, self._view_source)
        for writer in self._objects.values():
            writer.finish(components, self._view_source)
        reasons = {name: {"available": False, "reason": why} for name, why in self._unavailable.items()}
        meta: dict[str, Any] = self._meta | {"num_frames": self._count, "components": reasons | components}
        model = (
            meta["camera"]["model"] if "intrinsic" in components or meta["camera"]["model"] != "pinhole" else "unknown"
        )
        meta["camera"] = {"model": model, "schema_id": CAMERAS[model].schema_id, "image_size": self._size.value}
        if meta["sampling"]["type"] == "independent" and self._count == 1:
            meta["sampling"]["type"] = "single"
        draft.workspace.target(METAINFO).write_bytes(json_document(meta))
