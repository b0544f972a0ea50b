"""The Rendered Hand Pose Dataset v1.1: unrelated renderings of a character with two hands."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from hwdata.contract.errors import WarehouseError
from hwdata.writing.release import ReleaseWriter
from hwdata.writing.view import ViewWriter

from .toolkit import (
    SHARD_CAMERA,
    SIDES,
    Converter,
    Failure,
    Unit,
    check_residual,
    depth_to_metres,
    project,
    reading,
    say,
    shard_option,
    shard_view,
    shards,
    with_background,
)

_SPLITS = {"training": "train", "evaluation": "test"}
_BASE_TO_TIP = [0, 4, 3, 2, 1, 8, 7, 6, 5, 12, 11, 10, 9, 16, 15, 14, 13, 20, 19, 18, 17]
_FINGERS = ("thumb", "index", "middle", "ring", "little")
_PARTS = (*(f"{finger}_{bone}" for finger in _FINGERS for bone in ("distal", "middle", "proximal")), "palm")
_REGIONS: dict[int, dict[str, Any]] = {
    1: {"category_id": "person"},
    **{
        2 + slot * len(_PARTS) + number: {"category_id": "hand", "entity_id": f"hand_{side}", "part_id": part}
        for slot, side in enumerate(SIDES)
        for number, part in enumerate(_PARTS)
    },
}

# A joint lies this far behind its skin, in metres. The two meanings of depth are told apart where they differ by more.
_UNDER_THE_SKIN = -0.01, 0.02
_TELLING_GAP = 0.04
_DEPTH_MAPS_TO_PROBE = 64
_UNDECIDED = "no visible keypoint is far enough from the image's centre to tell Z from ray length"


class _Subset(NamedTuple):
    """One row for each of `ids`, with hands as `[2,21]` in the contract's order."""

    name: str
    folder: str
    ids: list[int]
    intrinsic: np.ndarray
    xyz: np.ndarray
    uv: np.ndarray
    visible: np.ndarray

    @property
    def annotations(self) -> str:
        return f"{self.folder}anno_{self.name}.pickle"

    def file(self, kind: str, row: int) -> str:
        return f"{self.folder}{kind}/{self.ids[row]:05d}.png"


def _ray_lengths(intrinsic: np.ndarray, height: int, width: int) -> np.ndarray:
    """`[H,W]`: each pixel's distance from the camera at a Z of 1."""
    (fx, _, cx), (_, fy, cy), _ = intrinsic
    return np.sqrt(1 + ((np.arange(width) - cx) / fx) ** 2 + ((np.arange(height)[:, None] - cy) / fy) ** 2)


class RHD(Converter):
    """Rendered Hand Pose Dataset: RHD_v1-1.zip, or its unpacked tree."""

    dataset_id = "RHD"
    shard_size = shard_option(1024)

    notes = """
The images are unrelated, so a sequence is only a shard of `training` (split `train`) or `evaluation` (`test`). The
source calls its virtual cameras neither ego nor exo, so `view_type` is `unknown`.

| raw | shared |
|---|---|
| `color` | `rgb`, encoded losslessly |
| `depth` | `depth`: (256 red + green) / 65535 * 5 m. 0 and the saturated 65535 are invalid |
| `K` | `intrinsic`, for each image, as stored |
| `xyz`, `uv_vis` | both hands' keypoints, `rhd21/v1`, with each finger turned to run from base to tip |
| `uv_vis`, last column | the keypoints' visibility, as the source flags it. It does not affect validity |
| `mask` | `segment`, semantic, with background moved from 0 to 254 |

The source does not say whether its depth is Z or the length of the ray. The converter compares both with the keypoints
that are far from the image's centre, and takes the one that fits; each view's report has the figures.

Left out: the example viewers and any second copy of the annotations. The source has no MANO, objects or extrinsics.
"""

    def units(self) -> Iterator[Unit | Failure]:
        self._subsets: dict[str, _Subset] = {}
        for name in _SPLITS:
            try:
                if self.raw.glob(f"**/{name}/"):
                    self._subsets[name] = self._read_subset(name)
            except WarehouseError as error:
                yield Failure(name, str(error))
        self._depth = self._find_depth_meaning() if self._subsets and "depth" not in self.without else None
        kinds = ["color", *(["depth"] if self._depth else []), *([] if "masks" in self.without else ["mask"])]
        for name, subset in self._subsets.items():
            for sequence_id, rows in shards(name, len(subset.ids), self.shard_size):
                inputs = [subset.annotations, *(subset.file(kind, row) for kind in kinds for row in rows)]
                yield Unit(sequence_id, [SHARD_CAMERA], inputs, (name, rows), len(rows))

    def _read_subset(self, name: str) -> _Subset:
        file = self.raw.find(f"anno_{name}.pickle")
        with reading(file):
            samples = self.raw.pickle(file)
            ids = sorted(map(int, samples))
            intrinsic, xyz, flagged = (
                np.array([samples[number][key] for number in ids], np.float64).reshape(len(ids), *shape)
                for key, shape in (("K", (3, 3)), ("xyz", (2, 21, 3)), ("uv_vis", (2, 21, 3)))
            )
        xyz, flagged = xyz[:, :, _BASE_TO_TIP], flagged[:, :, _BASE_TO_TIP]
        folder = file.removesuffix(f"anno_{name}.pickle")
        return _Subset(name, folder, ids, intrinsic, xyz, flagged[..., :2], flagged[..., 2] == 1)

    def _stored_depth(self, name: str) -> np.ndarray:
        pixels = self.raw.colour(name)
        return depth_to_metres(pixels[..., 0].astype(np.uint16) << 8 | pixels[..., 1], 65535 / 5, (0, 65535))

    def _probe_depth(self, subset: _Subset) -> Iterator[tuple[float, float]]:
        """For each keypoint that can tell them apart, how far its Z and its ray's length exceed the stored depth."""
        z, ray = subset.xyz[..., 2], np.linalg.norm(subset.xyz, axis=-1)
        telling = subset.visible & (z > 0) & (ray - z > _TELLING_GAP) & np.isfinite(subset.uv).all(-1)
        for row in np.flatnonzero(telling.any((1, 2)))[:_DEPTH_MAPS_TO_PROBE].tolist():
            try:
                depth = self._stored_depth(subset.file("depth", row))
            except WarehouseError:
                continue  # Its shard reports it.
            for point in map(tuple, np.argwhere(telling[row])):
                u, v = np.rint(subset.uv[row][point]).astype(int)
                if 0 <= v < depth.shape[0] and 0 <= u < depth.shape[1] and np.isfinite(depth[v, u]):
                    yield z[row][point] - depth[v, u], ray[row][point] - depth[v, u]

    def _find_depth_meaning(self) -> dict[str, Any] | None:
        """Whatever hides a joint only adds to its excess, so the lower quartile belongs to joints that show."""
        excesses = [pair for subset in self._subsets.values() for pair in self._probe_depth(subset)]
        if not excesses:
            say(f"Depth is left out: it is missing, or {_UNDECIDED}.")
            return None
        z, ray = np.quantile(excesses, 0.25, axis=0).tolist()
        for meaning, excess in (("Z", z), ("ray length", ray)):
            if _UNDER_THE_SKIN[0] <= excess <= _UNDER_THE_SKIN[1]:
                return {"stored_as": meaning, "points": len(excesses), "z_excess_m": z, "ray_excess_m": ray}
        raise WarehouseError(
            f"the depth maps hold neither Z nor ray length: the keypoints would lie {z:.3f} m or {ray:.3f} m behind "
            "their skin. Check that these are the official, unedited files, or go on with --without depth."
        )

    def convert(self, unit: Unit, release: ReleaseWriter) -> None:
        subset, rows = self._subsets[unit.data[0]], unit.data[1]
        source = self.raw.locator(subset.annotations)
        selection = f"the {subset.name} images {subset.ids[rows[0]]} to {subset.ids[rows[-1]]}"
        with shard_view(release, unit, source, split=_SPLITS[subset.name], selection=selection) as view:
            self._write_labels(view, subset, rows)
            for row in rows:
                depth, image = self._read_depth(subset, row), subset.file("color", row)
                mask = {} if "masks" in self.without else self._read_mask(subset.file("mask", row))
                with reading(image):
                    view.append(
                        rgb=self.raw.read(image),
                        depth=depth,
                        source=self.raw.locator(image),
                        source_frame_id=subset.ids[row],
                        sample_id=f"{subset.name}/{subset.ids[row]:05d}",
                        **mask,
                    )
            self._declare_images(view, subset)

    def _read_depth(self, subset: _Subset, row: int) -> np.ndarray | None:
        if not self._depth:
            return None
        depth = self._stored_depth(subset.file("depth", row))
        return depth if self._depth["stored_as"] == "Z" else depth / _ray_lengths(subset.intrinsic[row], *depth.shape)

    def _read_mask(self, name: str) -> dict[str, Any]:
        codes = self.raw.labels(name)
        if codes.max() > max(_REGIONS):
            raise WarehouseError(f"{name} holds the code {codes.max()}, which RHD does not have; download it again.")
        return with_background(codes, _REGIONS.__getitem__)

    def _declare_images(self, view: ViewWriter, subset: _Subset) -> None:
        def declare(name: str, kind: str, method: str, **fields: Any) -> None:
            self.declare(view, name, subset.folder + kind, method, source_lossy=False, **fields)

        declare("rgb", "color", "the PNGs' pixels")
        declare("segment", "mask", "0 recoded as 254", segmentation_type="semantic", coverage={"kind": "full"})
        if self._depth:
            method = f"(256 R + G) / 65535 * 5 m, read as {self._depth['stored_as']}; 0 and 65535 are invalid"
            declare("depth", "depth", method, depth_origin="rendered")
            view.report["depth_against_keypoints"] = self._depth
        elif "depth" not in self.without:
            view.unavailable("depth", f"it is missing, or {_UNDECIDED}")

    def _write_labels(self, view: ViewWriter, subset: _Subset, rows: range) -> None:
        intrinsic, xyz, uv = subset.intrinsic[rows], subset.xyz[rows], subset.uv[rows]
        check_residual(view, "uv against projected xyz", uv, project(xyz, intrinsic), limit=2, unit="px")
        reordered = "format_conversion", "each finger reversed, to run from base to tip"
        for name, key, values in (
            ("intrinsic", "K", intrinsic),
            ("keypoints_xyz", "xyz", xyz),
            ("keypoints_uv", "uv_vis", uv),
            ("keypoints_visibility", "uv_vis", subset.visible[rows]),
        ):
            view.write(name, values)
            kind, method = ("source", "as stored") if key == "K" else reordered
            self.declare(view, name, self.raw.locator(subset.annotations, key=key), method, kind=kind)
        view.declare("keypoints", keypoint_schema="rhd21/v1")
