import json

import cv2
import numpy as np
import pytest

import hwdata
from hwdata.converters import convert
from hwdata.converters.visor import CORRECTED_TARGETS
from tests.converters import scene as s

CAMERA = s.Scene(4).camera()
TOP, VIDEO, FRAMES = "GroundTruth-SparseAnnotations", "P02_03", (140, 298, 3199, 10000)
JSON, ZIP = f"{TOP}/annotations/train/{VIDEO}.json", f"{TOP}/rgb_frames/train/P02/{VIDEO}.zip"
RING = [[[2, 2], [20.5, 2], [20.5, 20], [2, 20]], [[8, 8], [14, 8], [14, 14], [8, 14]]]


def name_of(frame, video=VIDEO):
    return f"{video}_frame_{frame:010d}.jpg"


def outline(code):
    contours = cv2.findContours(np.uint8(CAMERA.regions(0) == code), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
    return [contour[:, 0].tolist() for contour in contours]


def mask(mask_id, name, segments=RING, **more):
    class_id = {"left hand": 300, "right hand": 301}.get(name, 1)
    return {"id": mask_id, "name": name, "class_id": class_id, "segments": segments, "exhaustive": "y", **more}


def document(**image):
    frames = [
        [
            mask("a", "right hand", outline(s.RIGHT), in_contact_object="c"),
            mask("b", "left hand", [[], [[1, 1], [2, 2]]], in_contact_object="hand-not-in-contact"),
            mask("c", "pan/pot"),
            mask("d", "Pan pot", []),
        ],
        [
            mask("e", "left hand", in_contact_object="f"),
            mask("f", "glove", in_contact_object="none-of-the-above", on_which_hand=["left hand", "rigth hand"]),
            mask("g", "right hand", in_contact_object="c"),
            mask("h", "oven glove", in_contact_object="glove-not-in-contact", on_which_hand=["right hand"]),
            mask("i", "rubber glove", in_contact_object=None, on_which_hand=["left hand"]),
        ],
        [
            mask("j", "right hand", in_contact_object="inconclusive"),
            mask("k", "left hand", in_contact_object="inconclusive"),
            mask("92449332813fe5fae6dd91d273fb41dd", "pan/pot"),
        ],
        [mask("l", "gloves")],
    ]
    records = [
        {"image": {"name": name_of(n), "subsequence": f"{VIDEO}_seq_{1 + i // 2:05d}", **image}, "annotations": masks}
        for i, (n, masks) in enumerate(zip(FRAMES, frames, strict=True))
    ]
    return {"info": {}, "video_annotations": records[::-1]}


IMAGES = {name_of(frame): CAMERA.jpeg(i) for i, frame in enumerate(FRAMES)}
EXTRAS = {
    "EPIC_100_noun_classes_v2.csv": '"id","key","instances","category"\n1,"spoon","[\'a\', \'b\']","cutlery"\n',
    "frames_to_timestamps.json": {"timestamps": {name_of(frame): (frame - 1) / 50 for frame in FRAMES}},
}


def download(raw):
    s.pack(raw / ZIP, IMAGES)
    s.pack(raw / f"{TOP}/rgb_frames/test/P01/P01_107.zip", {name_of(1, "P01_107"): CAMERA.jpeg(0)})
    dense = {f"Interpolations-DenseAnnotations/train/{VIDEO}_interpolations.zip": b"never opened"}
    return s.write_tree(raw, {JSON: document()} | dense | EXTRAS)


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    root = tmp_path_factory.mktemp("visor")
    return convert("visor", download(root / "raw"), root / "out").path


@pytest.fixture(scope="module")
def view(release):
    return hwdata.open_view(release / "data" / VIDEO / "ego")


def test_frames_and_polygons(view):
    s.assert_images(view, IMAGES.values())
    assert (view.meta["split"], view.meta["sampling"]["type"]) == ("train", "sparse")
    assert [(row["source_frame_id"], row["timestamp_ns"]) for row in view.frames] == [
        (frame, (frame - 1) * 20_000_000) for frame in FRAMES
    ]
    assert view.frames[0]["source_locator"] == {"file": ZIP, "member": name_of(140)}
    row = json.loads((view.path / "annotation/segment/polygons.jsonl").read_text().splitlines()[0])
    assert [instance["polygons"] for instance in row["instances"]][1:] == [[], RING, []]
    counts = s.report_of(view)["annotations"]
    assert (counts["contacts_corrected"], counts["contact_targets_not_found"]) == (1, 1)
    assert counts["masks_with_nested_polygons"] == 10


def test_contact(view):
    first, second = "p02_03_seq_00001", "p02_03_seq_00002"
    rows = [row["relations"] for row in view.records("contact")]
    assert [[(r["subject_id"], r["status"], r["object_id"]) for r in row] for row in rows] == [
        [("hand_right", "positive", f"{first}_pan_pot"), ("hand_left", "negative", None)],
        [
            ("hand_left", "positive", f"{first}_glove"),
            (f"{first}_glove", "target_unannotated", None),
            ("hand_right", "unknown", None),
            (f"{first}_oven_glove", "negative", None),
            (f"{first}_rubber_glove", "unknown", None),
        ],
        [("hand_right", "positive", f"{second}_pan_pot"), ("hand_left", "unknown", None)],
        [],
    ]
    assert rows[2][0]["source_value"] == "inconclusive"
    assert "rigth" not in (view.path / "annotation/segment/instances.jsonl").read_text()
    twin = json.loads((view.path / f"annotation/object/{first}_pan_pot-2/metainfo.json").read_text())
    assert (twin["source_object_id"], twin["scope_id"], twin["category_name"]) == (
        "Pan pot",
        first.capitalize(),
        "spoon",
    )


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    dataset = hwdata.HandWarehouseDataset(release, split="train", modalities=("rgb", "masks", "contact"))
    assert np.array_equal(dataset[0]["hand_mask"][1], CAMERA.regions(0) == s.RIGHT)
    assert dataset[1]["hand_mask"][0, [4, 11], 11].tolist() == [True, False]
    assert [dataset[t]["hand_contact_status"].tolist() for t in (0, 3)] == [[2, 1], [0, 0]]
    test = hwdata.open_view(release / "data/P01_107/ego")
    assert (test.meta["split"], list(test.components)) == ("test", ["rgb"])


def test_an_unpacked_and_resaved_tree_gives_the_same(view, tmp_path):
    texts = {JSON: json.dumps(document(), indent=1)} | EXTRAS
    files = {f"{ZIP[:-4]}/{name}": data for name, data in IMAGES.items()} | {n: s.resaved(t) for n, t in texts.items()}
    path = convert("visor", s.write_tree(tmp_path / "raw", files), tmp_path, without=["mano"]).path
    assert s.contents(path / "data" / VIDEO / "ego/annotation") == s.contents(view.path / "annotation")


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda raw: (raw / ZIP).unlink(), f"download {VIDEO}.zip"),
        (lambda raw: (raw / JSON).unlink(), f"{VIDEO}.json is missing"),
        (lambda raw: (raw / ZIP).write_bytes((raw / ZIP).read_bytes()[:999]), "damaged or cut short"),
        (lambda raw: (raw / JSON).write_bytes((raw / JSON).read_bytes()[:999]), f"{VIDEO}.json is not valid"),
        (lambda raw: s.pack(raw / ZIP, dict(list(IMAGES.items())[1:])), f"{name_of(140)}, which"),
        (lambda raw: s.write_tree(raw, {JSON: document(interpolation="x")}), "holds dense interpolations"),
    ],
)
def test_a_bad_video_fails_alone(cli, tmp_path, spoil, message):
    spoil(download(tmp_path / "raw"))
    status, text = cli("convert", "visor", tmp_path / "raw", tmp_path)
    assert (status, message in text) == (1, True), text
    assert [path.name for path in tmp_path.glob("VISOR/*/data/*")] == ["P01_107"]


def test_the_official_nouns_and_corrections(samples, tmp_path):
    ours = {
        name_of(frame, video): {f"{side} hand": target for side, target in zip(s.SIDES, targets, strict=True) if target}
        for (video, frame), targets in CORRECTED_TARGETS.items()
    }
    assert ours == json.loads((samples / "visor/correct.json").read_text())
    nouns = "EPIC_100_noun_classes_v2.csv"
    raw = s.write_tree(download(tmp_path / "raw"), {nouns: (samples / "visor" / nouns).read_bytes()})
    thing = next(convert("visor", raw, tmp_path).path.glob("data/*/ego/annotation/object/*/metainfo.json"))
    assert json.loads(thing.read_text())["category_name"] == "spoon"
