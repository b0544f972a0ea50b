"""Tiles, each a sample's panels with a caption and what cannot be drawn put in words, and the legend."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np

from hwdata.preview import paint
from hwdata.preview.paint import ALARM, FAINT, HAND_COLOURS, INK, LINE, Colour
from hwdata.preview.panels import Panel, has_camera, keypoint_states, mano_is_placed
from hwdata.preview.tracks import Arrays, Track
from hwdata.reading.columns import is_hidden
from hwdata.reading.entities import RELATIONS, STATUSES

GAP = 10

_SIDES = ("left", "right")
_LEAST_SIDE, _LEAST_TILE = 320, 400
_STATUS_WORDS = {
    "positive": "{}",
    "target_unannotated": "{}, target unannotated",
    "unknown": "{} unknown",
    "negative": "no {}",
}

Words = tuple[str, Colour]


def _relations(track: Track, sample: Arrays, slot: int) -> Iterator[Words]:
    """A record about the whole hand stands for its objects', except that a positive one names them."""
    for relation in RELATIONS:
        whole, each = STATUSES[sample[f"hand_{relation}_status"][slot]], sample[f"{relation}_status"][slot]
        for status, wording in _STATUS_WORDS.items():
            names = [info.object_id for at, info in track.objects(sample) if STATUSES[each[at]] == status]
            colour = INK if status == "positive" else FAINT
            if status == whole and not (names and status == "positive"):
                yield wording.format(relation), colour
            elif names:
                yield f"{wording.format(relation)}: {', '.join(names)}", colour


def _hand_words(track: Track, sample: Arrays, slot: int) -> Iterator[Words]:
    if "contact_status" in sample and track.view.find("contact"):
        yield from list(_relations(track, sample, slot)) or [("no contact record", ALARM)]
    if "mano" in sample and track.view.find("mano") and not mano_is_placed(sample, slot):
        parts = [part for part in ("betas", "translation") if not sample[f"mano_{part}_valid"][slot]]
        yield f"MANO {', '.join(parts)} invalid" if sample["mano_valid"][slot] else "MANO invalid", ALARM
    if "hand_visibility" in sample and is_hidden(sample, "hand_visibility")[slot]:
        yield "invisible", FAINT


def _notes(track: Track, sample: Arrays) -> Iterator[Words]:
    if track.missing:
        yield f"not downloaded: {', '.join(track.missing)}", ALARM
    if not track.view.find("rgb"):
        yield "no RGB", FAINT
    in_space = ("keypoints_xyz_valid", "mano_valid", "object_pose_valid", "part_pose_valid")
    if not has_camera(sample) and any(sample[key].any() for key in in_space if key in sample):
        yield "no valid camera, so 3D labels are not drawn", ALARM
    for slot, info in track.objects(sample) if "object_pose" in sample else ():
        invalid = [part for at, part in enumerate(info.part_ids) if not sample["part_pose_valid"][slot, at]]
        posed = [part for part in invalid if track.view.find("pose", (info.object_id, part))]
        if track.view.find("pose", (info.object_id, None)) and not sample["object_pose_valid"][slot]:
            yield f"{info.object_id}: pose invalid", ALARM
        elif posed:
            yield f"{info.object_id}: pose of {', '.join(posed)} invalid", ALARM


def _label(image: np.ndarray, words: Words, line: int = 0) -> None:
    image[line * LINE : (line + 1) * LINE, : paint.text_width(words[0]) + 8] //= 4
    paint.text(image, words[0], 4, line * LINE, words[1])


def _paste(target: np.ndarray, image: np.ndarray) -> None:
    y, x = (np.subtract(target.shape, image.shape) // 2)[:2]
    target[y : y + image.shape[0], x : x + image.shape[1]] = image


class Layout:
    """One size of tile for all these tracks, whose picture's longer side is at most `longest`. All sizes are even."""

    def __init__(self, tracks: Sequence[Track], longest: int) -> None:
        crop = tracks[0].request.crop
        sizes = np.array([(crop.size, crop.size) if crop else track.view.info.camera.image_size for track in tracks])
        typical = sizes[np.argsort(sizes[:, 0] / sizes[:, 1])[len(sizes) // 2]]
        fitted = typical * np.clip(sizes.max(), _LEAST_SIDE, longest) / typical.max()
        self._width, self._height = (4 * np.rint(fitted.clip(160) / 4).astype(int)).tolist()
        self._panels = [name for name in ("depth", "masks") if any(name in track.panels for track in tracks)]
        roles = {"keypoints": ("keypoints_uv", "keypoints_xyz"), "mano": ("mano",), "contact": ("contact",)}
        self._layers = {
            layer
            for track in tracks
            for layer in track.request.layers
            if (track.view.objects if layer == "objects" else any(map(track.view.find, roles.get(layer, ()))))
        }
        self._has_vertices = "mano" in self._layers and tracks[0].request.mano_dir is not None
        self._rows = (1 if crop else 2) if self._layers & roles.keys() else 0
        self.tile_width = max(self._width + (self._width // 2 if self._panels else 0), _LEAST_TILE)
        self.tile_height = LINE + self._height + 2 + self._rows * LINE

    def tile(self, track: Track, position: int) -> np.ndarray:
        sample, tile = track.sample(position), paint.blank(self.tile_height, self.tile_width)
        frame = f"frame {sample['frame_index']}"
        if "is_right" in sample:
            frame += f", {_SIDES[int(sample['is_right'])]}{' mirrored' if sample['flipped'] else ''}"
        name = "/".join(sample[key] for key in ("dataset_id", "sequence_id", "camera_id"))
        paint.text(
            tile,
            frame,
            paint.text(tile, name, 0, 0, room=self.tile_width - paint.text_width(frame) - 12) + 10,
            0,
            FAINT,
        )

        pictures, half = tile[LINE : LINE + self._height], self._height // 2
        image = Panel(sample, self._width, self._height).rgb(track)
        for line, words in enumerate(_notes(track, sample)):
            _label(image, words, line)
        _paste(pictures[:, : self._width], image)
        small = Panel(sample, self._width // 2, half)
        for row, name in enumerate(self._panels):
            if name in track.panels:
                image, title = small.depth() if name == "depth" else small.masks()
                _label(image, (title, INK))
                _paste(pictures[row * half : (row + 1) * half, self._width : self._width * 3 // 2], image)
        for slot, side in enumerate(sample["hands"] if self._rows else ()):
            self._hand_row(tile[LINE + self._height + 2 + slot * LINE :], track, sample, slot, side)
        return tile

    @staticmethod
    def _hand_row(row: np.ndarray, track: Track, sample: Arrays, slot: int, side: int) -> None:
        """An invalid keypoint has no place in the picture, so all 21 are listed here, finger by finger."""
        words, listed, x = list(_hand_words(track, sample, slot)), sample.get("keypoint_schema_valid", False), 18
        if words or listed:
            paint.text(row, _SIDES[side][0].upper(), 2, 0, HAND_COLOURS[side])
        if listed:
            for joint, state in enumerate(keypoint_states(sample, slot)):
                centre = np.array([20 + 8 * joint + 4 * ((joint + 3) // 4), LINE // 2])
                paint.keypoint(row, centre, HAND_COLOURS[side], state)
            x = int(centre[0]) + 12
        for word, colour in words:
            x = paint.text(row, word, x, 0, colour) + 10

    def _legend_entries(self) -> Iterator[tuple[str, Callable[[np.ndarray], object]]]:
        """Each entry's words, and what draws its mark on a small swatch."""
        line, middle = np.array([[1, 5.5], [18, 5.5]]), np.array([9.5, 5.5])
        if self._layers & {"keypoints", "mano"} or "masks" in self._panels:
            for side, colour in zip(_SIDES, HAND_COLOURS, strict=True):
                yield f"{side} hand", partial(paint.stroke, points=line, colour=colour)
        if "keypoints" in self._layers:
            yield "valid", partial(paint.keypoint, centre=middle, colour=FAINT, state="valid")
            yield "valid but invisible", partial(paint.keypoint, centre=middle, colour=FAINT, state="invisible")
            yield "invalid", partial(paint.keypoint, centre=middle, colour=FAINT, state="invalid")
        if self._layers & {"keypoints", "objects"}:
            yield "invisible", partial(paint.stroke, points=line, colour=INK, state="invisible")
        if "objects" in self._layers:
            yield "object or part", partial(paint.stroke, points=line, colour=paint.object_colour(0))
        if self._has_vertices:
            yield "MANO vertex", partial(paint.disc, centre=middle, radius=0.2, colour=INK)
        if "masks" in self._panels:
            yield "background", partial(np.copyto, src=np.array(paint.BACKGROUND, np.uint8))
        if self._panels:
            yield "invalid pixels", paint.hatch

    def legend(self, width: int) -> np.ndarray:
        lines: list[np.ndarray] = []
        x = width
        for words, draw in self._legend_entries():
            if x + 24 + paint.text_width(words) > width:
                lines.append(paint.blank(LINE, width))
                x = 0
            draw(swatch := paint.blank(12, 20))
            lines[-1][3:15, x : x + 20] = swatch
            x = paint.text(lines[-1], words, x + 24, 0, FAINT) + 16
        return np.vstack([paint.blank(0, width), *lines])

    def page(self, tiles: Sequence[np.ndarray], columns: int) -> np.ndarray:
        """The tiles in a grid, over the legend."""
        across, down = self.tile_width + GAP, self.tile_height + GAP
        legend = self.legend(columns * across - GAP)
        bottom = GAP + -(-len(tiles) // columns) * down
        page = paint.blank(bottom + len(legend) + (GAP if len(legend) else 0), GAP + columns * across)
        page[bottom : bottom + len(legend), GAP:-GAP] = legend
        for number, tile in enumerate(tiles):
            y, x = GAP + number // columns * down, GAP + number % columns * across
            page[y : y + self.tile_height, x : x + self.tile_width] = tile
        return page
