"""What a warehouse holds, from its metainfo and frame tables alone."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

from hwdata.contract.checksums import release_of
from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.files import open_registered
from hwdata.contract.metainfo import METAINFO, OBJECTS, Component
from hwdata.contract.names import check_ref
from hwdata.contract.rows import FrameRow
from hwdata.reading.view import View


@dataclass
class ReleaseSummary:
    """Each counter counts views, but `splits`, which counts frames."""

    path: str
    dataset_id: str = ""
    release_id: str = ""
    sequences: int = 0
    views: int = 0
    frames: int = 0
    bytes: int = 0
    splits: Counter[str] = field(default_factory=Counter)
    view_types: Counter[str] = field(default_factory=Counter)
    cameras: Counter[str] = field(default_factory=Counter)
    image_sizes: Counter[str] = field(default_factory=Counter)
    camera_models: Counter[str] = field(default_factory=Counter)
    components: Counter[str] = field(default_factory=Counter)
    storage_profiles: Counter[str] = field(default_factory=Counter)
    unsupported: Counter[str] = field(default_factory=Counter)
    not_downloaded: list[str] = field(default_factory=list)
    unreadable: list[str] = field(default_factory=list)


def _refs(component: Component) -> set[str]:
    entries = component.entry, *component.attributes.values()
    fields = "data_ref", "valid_ref", "distortion_ref", "instances_ref"
    refs = {check_ref(entry[name], name) for entry in entries for name in fields if entry.get(name)}
    return refs | ({f"{OBJECTS}/{component.owner[0]}/{METAINFO}"} if component.owner[0] else set())


def _add(summary: ReleaseSummary, view: View) -> None:
    info, components = view.info, view.components.values()
    summary.dataset_id, summary.release_id = info.dataset_id, info.release_id
    summary.views, summary.frames = summary.views + 1, summary.frames + len(view)
    summary.view_types[info.view_type] += 1
    summary.cameras[info.camera_id] += 1
    summary.image_sizes["{}x{}".format(*info.camera.image_size)] += 1
    summary.camera_models[info.camera.model] += 1
    summary.components.update({component.schema_id: 1 for component in components if component.supported})
    summary.unsupported.update({component.schema_id: 1 for component in components if not component.supported})
    frames = check_ref(info.sampling.frames_ref, "frames_ref")
    for ref in sorted({frames}.union(*(_refs(component) for component in components if component.supported))):
        try:
            with open_registered(f"{view.folder}/{ref}", ref) as file:
                summary.bytes += file.seek(0, 2)
        except NotDownloadedError:
            summary.not_downloaded.append(f"{view.folder}/{ref}")
    with suppress(NotDownloadedError):  # It is listed already.
        summary.splits.update(row.split or info.split for row in view.rows(frames, FrameRow))
    videos = [component for component in components if component.supported and component.schema.form == "video"]
    summary.storage_profiles.update(view.video_file(component).profile for component in videos)


def summarise(folders: Sequence[str], advance: Callable[[int], None]) -> list[ReleaseSummary]:
    """One summary for each release that the views belong to. A view that cannot be read is listed, not raised."""
    summaries: dict[str, ReleaseSummary] = {}
    sequences = defaultdict(set)
    for folder in folders:
        summary = summaries.setdefault(release_of(folder), ReleaseSummary(release_of(folder)))
        try:
            view = View(folder, None)
            sequences[summary.path].add(view.info.sequence_id)
            summary.sequences = len(sequences[summary.path])
            _add(summary, view)
        except WarehouseError as error:
            error.view = folder
            summary.unreadable.append(str(error))
        advance(1)
    return list(summaries.values())
