"""What a dataset can be asked for. Everything is checked on construction, before any file is opened."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral, Real
from typing import Any, Literal

from hwdata.contract.limits import MAX_SIDE


def check_integer(name: str, value: object, least: int = 1, most: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, Integral) or not least <= int(value) <= most:
        bounds = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} is {value!r}; it must be an integer {bounds}")


def _check_number(name: str, value: object, least: float, most: float) -> None:
    if not isinstance(value, Real) or not least <= float(value) <= most:
        raise ValueError(f"{name} is {value!r}; it must be a number from {least} to {most}")


def check_choices(name: str, given: str | Iterable[str], allowed: Collection[str]) -> tuple[str, ...]:
    """One word or several, as a tuple."""
    words = (given,) if isinstance(given, str) else tuple(given)
    for word in words:
        if word not in allowed:
            raise ValueError(f"{name} has {word!r}; the choices are {', '.join(allowed)}")
    return words


@dataclass(frozen=True)
class HandCrop:
    """One sample for each hand: a square around it, seen through a pinhole camera of its own.

    The box comes from the hand's uv, else its projected xyz, else its mask. Only that part of the frame is decoded.

    Args:
        size: The side of the output, in pixels.
        padding: The square's side, as a multiple of the unrolled box's longer side.
        mirror_left: Mirror left hands, so that every sample shows a right hand.
        side: Keep only hands of this side.
        boxes: Your own boxes instead, such as a detector's. Maps a `sample_id`, or `(dataset_id, sample_id)`, to
            `[2,4]`: `(x0, y0, x1, y1)` in source pixels for the left and the right hand, NaN where there is none.
        aspect: The share of the output's width that the padded box must fit in; HaMeR's backbone sees 0.75.
        min_box: Leave out hands whose box's longer side is shorter than this many pixels.
        min_keypoints: Leave out hands with fewer valid keypoints than this inside the image.
    """

    size: int = 256
    padding: float = 2.0
    mirror_left: bool = False
    side: Literal["left", "right"] | None = None
    boxes: Mapping[Any, Any] | None = field(default=None, repr=False)
    _: KW_ONLY
    aspect: float = 1.0
    min_box: float = 0.0
    min_keypoints: int = 0

    def __post_init__(self) -> None:
        check_integer("HandCrop.size", self.size, 1, MAX_SIDE)
        check_integer("HandCrop.min_keypoints", self.min_keypoints, 0, 21)
        _check_number("HandCrop.padding", self.padding, 0.1, 100)
        _check_number("HandCrop.aspect", self.aspect, 0.1, 1)
        _check_number("HandCrop.min_box", self.min_box, 0, math.inf)
        check_choices("HandCrop.side", [] if self.side is None else [self.side], ("left", "right"))
        if self.boxes is not None and not isinstance(self.boxes, Mapping):
            raise TypeError(f"HandCrop.boxes must map sample ids to [2,4] boxes, found {type(self.boxes).__name__}")


@dataclass(frozen=True)
class Augment:
    """One random draw for each sample, which moves its pixels and all its labels together. The defaults are HaMeR's.

    Args:
        scale: The field of view is multiplied by 1 + this times a normal draw clipped to 1.
        shift: The centre moves by this share of the side, times such a draw.
        roll_degrees: The standard deviation of the turn about the optical axis, clipped to twice that.
        color: Each channel's gain is uniform within 1 plus or minus this.
        flip: The probability of a left-right mirror.
        roll_probability: The share of samples that are rolled at all.
    """

    scale: float = 0.3
    shift: float = 0.02
    roll_degrees: float = 30.0
    color: float = 0.2
    flip: float = 0.0
    _: KW_ONLY
    roll_probability: float = 0.6

    def __post_init__(self) -> None:
        for name, most in {"scale": 0.95, "shift": 1, "roll_degrees": 360, "color": 1, "flip": 1}.items():
            _check_number(f"Augment.{name}", getattr(self, name), 0, most)
        _check_number("Augment.roll_probability", self.roll_probability, 0, 1)


@dataclass(frozen=True)
class Clip:
    """A time axis: `length` frames of one view, `stride` apart. Independent images give no clips.

    Every window that fits is a sample. A view too short for any gives one, padded at its end with invalid frames.

    Args:
        length: The number of frames.
        stride: The distance between them, in stored frames.
        step: The distance between the starts of clips.
        complete: Keep only clips whose every frame is valid and passes `require`.
    """

    length: int
    stride: int = 1
    _: KW_ONLY
    step: int = 1
    complete: bool = False

    def __post_init__(self) -> None:
        for name in ("length", "stride", "step"):
            check_integer(f"Clip.{name}", getattr(self, name), 1, 100_000)


@dataclass(frozen=True, kw_only=True)
class Options:
    """The options of `HandWarehouseDataset` that shape its samples."""

    modalities: tuple[str, ...]
    require: tuple[str, ...]
    size: tuple[int, int] | None
    crop: HandCrop | None
    augment: Augment | None
    clip: Clip | None
    multiview: bool
    visible_only: bool
    fill: float

    def __post_init__(self) -> None:
        for name, kind in {"crop": HandCrop, "augment": Augment, "clip": Clip}.items():
            if not isinstance(value := getattr(self, name), kind | None):
                raise TypeError(f"{name} must be a hwdata.{kind.__name__} or None, found {value!r}")
        if self.size is not None:
            if not isinstance(self.size, Collection) or len(self.size) != 2:
                raise ValueError(f"size is {self.size!r}; it must be (height, width)")
            for length in self.size:
                check_integer("each of size", length, 1, MAX_SIDE)
            object.__setattr__(self, "size", tuple(map(int, self.size)))
        if not isinstance(self.fill, Real):
            raise TypeError(f"fill must be a number, found {self.fill!r}")
        if self.size and self.crop:
            raise ValueError("size and crop both set the output's size; drop size, and use HandCrop(size=...)")
        mirrors, flips = bool(self.crop and self.crop.mirror_left), bool(self.augment and self.augment.flip)
        if mirrors and flips:
            raise ValueError("mirror_left makes every hand a right one, which Augment(flip) would undo; drop one")
        if (mirrors or flips) and "objects" in self.modalities:
            raise ValueError(
                "a mirrored object is another shape, so its pose cannot follow a flip; drop the objects modality, or "
                "set mirror_left=False and flip=0"
            )

    @property
    def moves(self) -> bool:
        """Whether samples are seen through a camera other than the stored one."""
        return bool(self.size or self.crop or self.augment)

    @property
    def turns(self) -> bool:
        """Whether that camera may point, or be rolled, another way."""
        return bool(self.crop or (self.augment and self.augment.roll_degrees and self.augment.roll_probability))
