"""What a validation found, and what it looked at."""

from typing import Any

import msgspec

from hwdata.validation.rules import Severity


class Finding(msgspec.Struct):
    """One rule, broken in one way, in one place.

    Attributes:
        rule: A stable id, a key of `hwdata.validation.rules.RULES`.
        section: Of the contract.
        view: The view's folder, or the release's for a finding about the release.
        component: Its key, if the finding is about one.
        frame: The first frame concerned, if any; `frames` lists the first few, and `count` says how many there are.
    """

    rule: str
    severity: Severity
    section: str
    message: str
    view: str
    component: str | None = None
    frame: int | None = None
    frames: list[int] = []
    count: int = 1

    def __str__(self) -> str:
        places = [] if self.component is None else [f"component {self.component}"]
        if self.frames:
            listed = ", ".join(map(str, self.frames)) + (", ..." if self.count > len(self.frames) else "")
            places.append(f"frame {listed}" if self.count == 1 else f"{self.count:,} frames ({listed})")
        where = f"{', '.join(places)}: " if places else ""
        return f"{self.severity} [{self.rule}, §{self.section}] {where}{self.message}"


class Coverage(msgspec.Struct):
    """`videos` had their packets and container checked; `decoded_frames` counts the frames of all of them."""

    views: int = 0
    frames: int = 0
    components: int = 0
    videos: int = 0
    decoded_frames: int = 0
    checksummed_files: int = 0

    def add(self, other: "Coverage") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(self, name) + getattr(other, name))


class Report(msgspec.Struct):
    """The result of `hwdata.validate`. `str(report)` is what the command prints.

    Attributes:
        figures: By view folder: `num_frames`, each component's `valid_fraction`, and `uv_error_px`, the distance from
            `keypoints_uv` to the projected `keypoints_xyz`, where the view has both and a camera.
    """

    findings: list[Finding]
    covered: Coverage
    figures: dict[str, dict[str, Any]]

    @property
    def breaches(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "breach"]

    @property
    def remarks(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.severity == "remark"]

    @property
    def ok(self) -> bool:
        return not self.breaches

    def to_dict(self) -> dict[str, Any]:
        """As plain JSON."""
        return {"ok": self.ok, **msgspec.to_builtins(self)}

    def __str__(self) -> str:
        notes: dict[str, list[object]] = {}
        for finding in self.findings:
            notes.setdefault(finding.view, []).append(finding)
        for view, figures in self.figures.items():
            if error := figures.get("uv_error_px"):
                figure = (
                    "uv to projected xyz: mean {mean:.3g} px, median {median:.3g}, max {max:.3g} ({points:,} points)"
                )
                notes.setdefault(view, []).append(figure.format(**error))
        lines = [line for view, noted in notes.items() for line in (view, *(f"  {note}" for note in noted))]
        covered = self.covered
        decoded = f"{covered.decoded_frames:,} video frames decoded"
        if covered.videos and not covered.decoded_frames:
            decoded = "no video frame decoded, so no pixel was checked"
        lines += [
            f"Covered {_counted(covered.views, 'view')}, {_counted(covered.frames, 'frame')}, "
            f"{_counted(covered.components, 'component')} and {_counted(covered.videos, 'video')}; {decoded}; "
            f"{_counted(covered.checksummed_files, 'checksum')} compared.",
            f"{'OK' if self.ok else 'FAILED'}: {_counted(len(self.breaches), 'breach', 'es')}, "
            f"{_counted(len(self.remarks), 'remark')}.",
        ]
        return "\n".join(lines)


def _counted(count: int, noun: str, plural: str = "s") -> str:
    return f"{count:,} {noun}{'' if count == 1 else plural}"
