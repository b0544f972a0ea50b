"""A batch's labels: gathered from the catalog, masked, cut to one hand, and moved into the virtual camera."""

import os
import warnings

import numpy as np
import torch

from hwdata.contract.errors import NotDownloadedError
from hwdata.geometry import ManoLayer, change_mano_frame, mirror_mano
from hwdata.reading import columns
from hwdata.reading.catalog import Catalog
from hwdata.reading.columns import is_hidden
from hwdata.reading.entities import ENTITY_MODALITIES, RELATIONS, entity_group, slot_axes
from hwdata.training.options import Options
from hwdata.training.selection import Items
from hwdata.training.virtual_camera import VirtualCameras

Columns = dict[str, np.ndarray]

_MANO_PARTS = {"mano_valid": slice(0, 48), "mano_betas_valid": slice(48, 58), "mano_translation_valid": slice(58, 61)}
_STATUSES = [f"{scope}{kind}_status" for scope in ("", "hand_") for kind in RELATIONS]
_PER_HAND = [
    *_MANO_PARTS,
    *("mano", "wrist", "hand_visibility", "keypoints_uv", "keypoints_xyz", "keypoints_visibility", *_STATUSES),
]
_OBJECT_POSES = ("object_pose", "part_pose")


class Labels:
    """Attributes:
    entities: Each view's note of objects and segmentation, if masks, objects or contact were asked for.
    first_objects: The `object_index` of each view's first object, and then the number of objects.
    """

    def __init__(self, catalog: Catalog, options: Options, mano_dir: str | os.PathLike[str] | None) -> None:
        self._catalog, self._options, wanted = catalog, options, set(options.modalities)
        groups = {"camera": columns.CAMERA, "mano": columns.MANO, "keypoints": columns.KEYPOINTS}
        # Without the intrinsics, a crop would not know that a lens distorts, nor a roll where the axis is.
        needed = wanted | ({"camera"} if options.turns else set())
        self._groups = [group for name, group in groups.items() if name in needed]
        self._layers: dict[tuple[int, bool], ManoLayer] = {}
        if "mano" in wanted and options.turns and mano_dir is not None:
            for hand, fixed in ((0, False), (0, True), (1, False)):
                self._layers[hand, fixed] = ManoLayer(mano_dir, "right" if hand else "left", left_shapedirs_fix=fixed)
        elif "mano" in wanted and options.turns:
            self._groups.append(columns.WRIST)
        self.entities, self._slots = [], (0, 0, 0)
        if wanted & set(ENTITY_MODALITIES):
            self._groups.append(entity_group(wanted))
            self.entities = catalog.notes(self._groups[-1])
            objects = [entry for note in self.entities for entry in note.objects]
            self._slots = (
                max(note.slots for note in self.entities),
                max((len(entry.part_ids) for entry in objects), default=0),
                max((len(entry.joint_ids) for entry in objects), default=0),
            )
        self.first_objects = np.cumsum([0, *(len(note.objects) for note in self.entities)])
        for group in self._groups:
            catalog.load(group)
        self._lacks_hand_visibility = False
        if wanted & {"mano", "keypoints"}:
            self._load_hand_visibility()

    def _load_hand_visibility(self) -> None:
        try:
            self._catalog.load(columns.HAND_VISIBILITY)
            self._groups.append(columns.HAND_VISIBILITY)
        except NotDownloadedError as error:
            # It hangs on MANO, whose absence from a partial download must not keep the keypoints from loading.
            if "mano" in self._options.modalities or self._options.visible_only:
                raise
            warnings.warn(f"hand_visibility is invalid throughout, because of this: {error}", stacklevel=1)
            self._lacks_hand_visibility = True

    def gather(self, items: Items) -> Columns:
        """Everything but pixels, still in the stored camera and with both hands."""
        out: Columns = {}
        for group in self._groups:
            out |= self._catalog.gather(group, items.views, items.frames)
        absent = columns.HAND_VISIBILITY.records if self._lacks_hand_visibility else {}
        if self._options.moves and "intrinsic" not in out:
            absent = absent | columns.CAMERA.records
        out |= {name: np.zeros((len(items.rows), *shape), dtype) for name, (dtype, shape) in absent.items()}
        if self.entities:
            slot_axes(out, *self._slots)
            out["object_index_valid"] = out["object_index"] > 0
            numbers = out["object_index"] - 1 + self.first_objects[items.views, None]
            out["object_index"] = np.where(out["object_index_valid"], numbers, -1)
        for name in out.keys() & set(_STATUSES):
            out[name], out[f"{name}_valid"] = out[name].astype(np.int64), out[name] > 0
        if self._options.visible_only:
            _invalidate_hidden(out)
        if "mano" in out:
            out |= {name: out["mano_valid"].copy() for name in _MANO_PARTS}
        return out

    def move(self, out: Columns, cameras: VirtualCameras) -> None:
        """Express the labels in the virtual cameras, in place. Hands keep their slots."""
        linear, count = cameras.linear, len(cameras.flipped)
        out["intrinsic"], out["intrinsic_valid"] = cameras.intrinsic.astype(np.float32), cameras.calibrated
        out["distortion"], out["camera_model"] = cameras.distortion, cameras.model
        if "keypoints_uv" in out:
            uv, placed = cameras.move_pixels(out["keypoints_uv"].reshape(count, -1, 2))
            out["keypoints_uv"][...] = uv.reshape(count, 2, -1, 2)
            out["keypoints_uv_valid"] &= placed.reshape(count, 2, -1)
        turned = (cameras.rotation != np.eye(3)).any((1, 2))
        if not turned.any() and not cameras.flipped.any():
            return
        if "keypoints_xyz" in out:
            out["keypoints_xyz"][...] = out["keypoints_xyz"] @ linear.swapaxes(1, 2)[:, None]
        for name in out.keys() & {"extrinsic", *_OBJECT_POSES}:
            rows = out[name][..., :3, :]
            rows[...] = np.expand_dims(linear, tuple(range(1, rows.ndim - 2))) @ rows
        out["extrinsic"][cameras.flipped, :, 0] *= -1  # The world is mirrored too, so that this stays a rotation.
        if "mano" in out:
            self._move_mano(out, cameras, turned)

    def _rest_wrists(self, out: Columns) -> tuple[np.ndarray, np.ndarray]:
        """`[N,2,3]`: the point that each hand turns about, and whether it is known."""
        if "wrist" in out:
            return out["wrist"] - out["mano"][..., 58:], out["wrist_valid"]
        wrists, known = np.zeros((len(out["mano"]), 2, 3), np.float32), np.zeros((len(out["mano"]), 2), bool)
        for (hand, fixed), layer in self._layers.items():
            which = out["mano_left_fixed_valid"] & (out["mano_left_fixed"] == fixed) if hand == 0 else slice(None)
            wrists[which, hand] = layer.rest_wrist(torch.from_numpy(out["mano"][which, hand, 48:58])).numpy()
            known[which, hand] = True
        return wrists, known

    def _move_mano(self, out: Columns, cameras: VirtualCameras, turned: np.ndarray) -> None:
        mano, flipped = out["mano"], cameras.flipped
        wrists, known = self._rest_wrists(out)
        if flipped.any():
            mano[flipped] = mirror_mano(torch.from_numpy(mano[flipped])).numpy()
            wrists[flipped, :, 0] *= -1
            # Without the shapedirs fix, equal betas give the two models other shapes, and other wrists.
            for name in ("mano_betas_valid", "mano_translation_valid"):
                out[name][flipped & ~out["mano_left_fixed"]] = False
        if turned.any():
            transforms = np.tile(np.eye(4), (int(turned.sum()), 1, 1, 1))
            transforms[:, 0, :3, :3] = cameras.rotation[turned]
            arguments = (mano[turned].astype(np.float64), transforms, wrists[turned])
            mano[turned] = change_mano_frame(*map(torch.from_numpy, arguments)).numpy()
            out["mano_translation_valid"][turned] &= known[turned]

    def finish(self, out: Columns, hands: np.ndarray) -> None:
        """Keep the `hands` `[N]`, or put them `[N,2]` in new slots; drop what was not asked for; and fill."""
        options = self._options
        if options.crop or (options.augment and options.augment.flip):
            rows = np.arange(len(hands)).reshape(-1, *[1] * (hands.ndim - 1))
            for name in out.keys() & {*_PER_HAND, *(f"{name}_valid" for name in _PER_HAND)}:
                out[name] = out[name][rows, hands]
        unasked = [*columns.WRIST.records, *(() if "camera" in options.modalities else columns.CAMERA.records)]
        for name in unasked:
            out.pop(name, None)
        if options.fill == 0 and not options.moves and not options.visible_only:
            return  # The catalog holds zeros already.
        for name, values in out.items():
            if name == "mano":
                for validity, part in _MANO_PARTS.items():
                    values[..., part][~out[validity]] = options.fill
            elif values.dtype.kind == "f":
                values[~out["intrinsic_valid" if name == "distortion" else f"{name}_valid"]] = options.fill


def _invalidate_hidden(out: Columns) -> None:
    hidden = {name: is_hidden(out, name) for name in out if name.endswith("_visibility")}
    if "mano" in out:
        out["mano_valid"] &= ~hidden["hand_visibility"]
    for name in out.keys() & {"keypoints_uv_valid", "keypoints_xyz_valid"}:
        out[name] &= ~(hidden["keypoints_visibility"] | hidden["hand_visibility"][..., None])
    for name in out.keys() & {*_OBJECT_POSES, "joint_state"}:
        out[f"{name}_valid"][hidden["object_visibility"]] = False
