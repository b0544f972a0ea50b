"""A release that hwdata 0.1.0 wrote, which every later version must read to the same values.

Never write it, or its digests, again. A new version of the format gets a folder of its own beside it.
"""

import json
from pathlib import Path

import pytest

import hwdata
from hwdata.contract.registry import MODALITIES
from tests import videos
from tests.reliability.reads import digest, view_reads

FROZEN = Path(__file__).parent / "frozen"
RELEASE = FROZEN / "v1.0/Full/shared-v1.0"
DIGESTS = json.loads((FROZEN / "v1.0.json").read_text())


def test_it_validates():
    report = hwdata.validate(RELEASE)
    assert report.ok, report
    assert (report.covered.views, report.covered.frames) == (5, 30)


@pytest.mark.parametrize("name", DIGESTS)
def test_it_reads_to_the_pinned_values(name):
    view = hwdata.open_view(RELEASE / "data" / name)
    reads = view_reads(view)
    assert {key: digest(reads[key](view)) for key in DIGESTS[name]} == DIGESTS[name]


def test_its_lossy_video_reads_as_a_plain_decode_does():
    """FFmpeg's YUV to RGB rounds differently on different processors, so this one has no digest."""
    folder = RELEASE / "data/clip/head"
    assert videos.same_bits(hwdata.open_view(folder).read("rgb")[0], videos.sequential(folder / "observation/rgb.mkv"))


def test_the_dataset_serves_it():
    dataset = hwdata.HandWarehouseDataset(FROZEN / "v1.0", split="all", modalities=MODALITIES)
    assert len(dataset.__getitems__(range(len(dataset)))) == 29  # One frame's RGB is a placeholder.


def test_it_uses_every_schema_id_and_storage_profile_of_its_day():
    registry = json.loads((RELEASE / "doc/schema.json").read_text())
    text = "".join(path.read_text() for path in RELEASE.glob("data/*/*/metainfo.json"))
    assert [name for name in [*registry["components"], *registry["storage_profiles"]] if f'"{name}"' not in text] == []
