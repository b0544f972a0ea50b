"""FreiHAND v2: unrelated photos of one right hand."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import (
    SHARD_CAMERA,
    Converter,
    Failure,
    Mano,
    Unit,
    archive_stem,
    join_motion,
    project,
    provenance,
    reading,
    say,
    shard_option,
    shard_view,
    shards,
    two_slots,
    with_background,
)

_SPLITS = {"training": "train", "evaluation": "test"}
_VARIANTS = ("gs", "hom", "sample", "auto")
_SHAPES = {"K": (3, 3), "xyz": (21, 3), "mano": (61,)}
_TIPS = ((744, 320, 443, 555, 672),) * 2
_ANCHOR = 9  # The middle finger's base, by which the source places the hand.
_UNLABELLED = "their labels are in FreiHAND_pub_v2_eval.zip, which RAW lacks"


class _Subset(NamedTuple):
    """`folder` holds the JSON files, whose arrays are `labels`; `masks` is empty if the subset has none."""

    name: str
    folder: str
    masks: str
    labels: dict[str, np.ndarray]

    def file(self, key: str) -> str:
        return f"{self.folder}{self.name}_{key}.json"

    def image(self, number: int) -> str:
        return f"{self.folder}{self.name}/rgb/{number:08d}.jpg"

    def mask(self, number: int) -> str:
        return f"{self.masks}{self.row(number):08d}.{'jpg' if self.name == 'training' else 'png'}"

    def row(self, number: Any) -> Any:
        return number % len(self.labels["K"])


def _motion(mano: Mano, values: np.ndarray, intrinsic: np.ndarray) -> np.ndarray:
    """The source's last three values are no translation, but the anchor's pixel and its focal length over its Z."""
    pose = mano.pose("right", values[:, :3], values[:, 3:48], pca=False, flat_hand_mean=False)
    motion = two_slots(right=join_motion(pose, values[:, 48:58], np.zeros(3)))
    focal = (intrinsic[:, 0, 0] + intrinsic[:, 1, 1]) / 2
    anchor = np.column_stack([values[:, 58:60] - intrinsic[:, :2, 2], focal]) / values[:, 60:]
    motion[:, 1, 58:] = anchor - mano.keypoints(motion, _TIPS, regress=True)[:, 1, _ANCHOR]
    return motion


class FreiHAND(Converter):
    """FreiHAND: FreiHAND_pub_v2.zip, FreiHAND_pub_v2_eval.zip or both, or their unpacked tree."""

    dataset_id = "FreiHAND"
    mano_sides = ("right",)
    left_shapedirs_fix = True  # There is no left hand for it to change.
    shard_size = shard_option(4096)

    notes = """
The photos are unrelated, so a sequence is only a shard of `training` (split `train`) or `evaluation` (`test`). Each
training photo comes with four backgrounds, which share its labels and mask; `image_variant` in `frames.jsonl` names
them. The cameras are those of a fixed rig, so `view_type` is `exo`.

| raw | shared |
|---|---|
| `rgb/*.jpg` | `rgb`, copied |
| `*_K.json` | `intrinsic`, for each photo |
| `*_xyz.json` | keypoints, `mano21/v1`; uv is their projection |
| `*_mano.json` | `mano`: the mean pose added, and a translation in place of keypoint 9's pixel and scale |
| `training/mask` | `segment`, as the JPEG's foreground intensity |
| `evaluation/segmap` | `segment`, with background moved from 0 to 254. The other codes are parts of the hand, unnamed |

All hands are right hands, so the left shapedirs fix has no effect; it is declared as applied. Without
`FreiHAND_pub_v2_eval.zip`, the evaluation photos have only intrinsics.

Left out: `*_verts.json` (hand meshes are not published), `*_scale.json` (follows from xyz), `evaluation_errors.json`
and `anno/` (undocumented), and `colormap`, `facemap` and `verts_offset_map` (no component).
"""

    def mount(self, archive: str) -> str:
        """Both archives hold the evaluation photos. Apart, they cannot clash."""
        return archive_stem(archive)

    def units(self) -> Iterator[Unit | Failure]:
        self._subsets: dict[str, _Subset] = {}
        for name in _SPLITS:
            try:
                subset = self._find_subset(name)
                count = self._count_images(subset) if subset else 0
            except WarehouseError as error:
                yield Failure(name, str(error))
                continue
            if subset is None:
                continue
            self._subsets[name] = subset
            for sequence_id, numbers in shards(name, count, self.shard_size):
                inputs = [*map(subset.file, subset.labels), *map(subset.image, numbers)]
                inputs += map(subset.mask, numbers) if subset.masks else ()
                yield Unit(sequence_id, [SHARD_CAMERA], inputs, (name, numbers), len(numbers))

    def _find_subset(self, name: str) -> _Subset | None:
        """Of several copies, the one with labels is taken."""
        raw = self.raw
        folders = [found.removesuffix(f"{name}/rgb/") for found in raw.glob(f"**/{name}/rgb/")]
        labelled = [found.removesuffix(f"{name}_xyz.json") for found in raw.glob(f"**/{name}_xyz.json")]
        if not folders and not labelled:
            return None
        folder = next((found for found in folders if found in labelled), (labelled or folders)[0])
        if folder not in folders:
            raise NotDownloadedError(f"{folder}{name}/rgb is missing from {raw.root}; the download is incomplete.")
        keys, masks = [key for key in _SHAPES if key != "mano" or self.mano], "mask" if name == "training" else "segmap"
        if name == "evaluation" and not labelled:
            say(f"The evaluation photos get only intrinsics: {_UNLABELLED}.")
            keys, masks = ["K"], ""
        subset = _Subset(name, folder, f"{folder}{name}/{masks}/" if masks and "masks" not in self.without else "", {})
        for key in keys:
            with reading(subset.file(key)):
                rows = raw.json(subset.file(key), list[list[list[float]]])
                subset.labels[key] = np.reshape(rows, (len(rows), *_SHAPES[key]))
            if len(rows) != len(subset.labels["K"]):
                raise WarehouseError(
                    f"{subset.file(key)} has {len(rows):,} rows, but {subset.file('K')} has "
                    f"{len(subset.labels['K']):,}; download them again."
                )
        return subset

    def _count_images(self, subset: _Subset) -> int:
        """The number of rows decides which photo has which label, so no photo may lie beyond it."""
        rows = len(subset.labels["K"])
        count = rows * (len(_VARIANTS) if subset.name == "training" else 1)
        photos = self.raw.glob("[0-9]*.jpg", f"{subset.folder}{subset.name}/rgb")
        if photos and photos[-1] >= subset.image(count):
            raise WarehouseError(f"{subset.file('K')} has {rows:,} rows, too few for {photos[-1]}; download it again.")
        return count

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        subset, numbers = self._subsets[unit.data[0]], unit.data[1]
        photos = self.raw.locator(f"{subset.folder}{subset.name}/rgb")
        split, selection = _SPLITS[subset.name], f"the {subset.name} photos {numbers[0]} to {numbers[-1]}"
        with shard_view(release, unit, photos, view_type="exo", split=split, selection=selection) as view:
            self._write_labels(view, subset, subset.row(np.array(numbers)))
            for number in numbers:
                fields: dict[str, Any] = {"annotation_row": subset.row(number)}
                if subset.name == "training":
                    fields["image_variant"] = _VARIANTS[number // len(subset.labels["K"])]
                mask, image = self._read_mask(subset, number), subset.image(number)
                with reading(image):
                    view.append(
                        rgb=self.raw.read(image),
                        source=self.raw.locator(image),
                        source_frame_id=number,
                        sample_id=f"{subset.name}/{number:08d}",
                        fields=fields,
                        **mask,
                    )
            view.declare("rgb", provenance=provenance("source", "the JPEGs, copied"))
            if subset.masks:
                self._declare_masks(view, subset)

    def _read_mask(self, subset: _Subset, number: int) -> dict[str, Any]:
        if not subset.masks:
            return {}
        if subset.name == "training":
            return {"foreground": self.raw.gray(subset.mask(number))}
        hand = {"category_id": "hand", "entity_id": "hand_right"}
        return with_background(self.raw.labels(subset.mask(number)), lambda _: hand)

    def _declare_masks(self, view: ViewWriter, subset: _Subset) -> None:
        coverage = {"kind": "selected_entities", "entities": ["hand_right"]}
        if subset.name == "training":
            method = "the decoded gray values of the mask's JPEG"
            fields: dict[str, Any] = {"entity_id": "hand_right", "source_lossy": True}
        else:
            method, fields = "segmap, with 0 recoded as 254", {"segmentation_type": "semantic", "source_lossy": False}
        self.declare(view, "segment", subset.masks, method, coverage=coverage, **fields)

    def _write_labels(self, view: ViewWriter, subset: _Subset, rows: np.ndarray) -> None:
        def write(name: str, values: np.ndarray, key: str, kind: str, method: str, **fields: Any) -> None:
            source = self.raw.locator(subset.file(key), row="each frame's annotation_row")
            view.write(name, values)
            self.declare(view, name, source, method, kind=kind, **fields)

        intrinsic = subset.labels["K"][rows]
        write("intrinsic", intrinsic, "K", "source", "as stored")
        if "xyz" not in subset.labels:
            for name in ("mano", "keypoints_xyz", "keypoints_uv", "segment"):
                view.unavailable(name, _UNLABELLED)
            return
        xyz = two_slots(right=subset.labels["xyz"][rows])
        write("keypoints_xyz", xyz, "xyz", "source", f"regressed from the MANO mesh, with the tips {list(_TIPS[1])}")
        write("keypoints_uv", project(xyz, intrinsic), "xyz", "derived", "xyz, projected by K")
        if self.mano:
            motion = _motion(self.mano, subset.labels["mano"][rows], intrinsic)
            self.mano.check(view, motion, xyz, _TIPS, limit=0.01, regress=True)
            method = "the mean pose added; the translation puts keypoint 9 where its pixel and scale say"
            write("mano", motion, "mano", "format_conversion", method, model_profile=self.mano.profile)
