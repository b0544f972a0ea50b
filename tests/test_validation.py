"""The validator as a whole: its report, the command, checksums, the writer's use of it, and malformed input."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import hwdata
from hwdata.reading.video import Video
from hwdata.reading.view import View
from hwdata.validation.rules import RULES
from hwdata.validation.run import count_frames
from hwdata.validation.view import require_conformance
from hwdata.writing.seal import seal
from tests.full_view import FULL, IMAGES, POLYGON, FullRelease, H, K, T, W, write_full_release
from tests.test_validation_rules import (
    DELETE,
    DEPTH_VALID,
    FRAMES,
    MASK,
    META,
    assign,
    cell,
    edited,
    entry,
    file,
    pixel,
    put,
    tensor,
    unseal,
)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("warehouse"))


@pytest.fixture
def release(pristine, tmp_path):
    return pristine.copy(tmp_path)


def files_of(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def rules_of(report):
    return sorted({finding.rule for finding in report.breaches})


class TestReport:
    @pytest.mark.parametrize("jobs", [1, 3])
    def test_clean_release(self, pristine, tmp_path, monkeypatch, jobs):
        monkeypatch.setenv("HWDATA_CACHE", str(tmp_path / "cache"))
        before, steps = files_of(pristine.path), []
        report = hwdata.validate(pristine.path.parent.parent, jobs=jobs, progress=steps.append)
        assert report.ok and not report.findings
        assert (report.covered.views, report.covered.videos, report.covered.decoded_frames) == (5, 9, 9 * T)
        assert report.covered.checksummed_files == len(before) - 2
        assert sum(steps) == count_frames(pristine.path) == 5 * T
        assert files_of(pristine.path) == before and not (tmp_path / "cache").exists()

    def test_foreign_release(self, samples):
        report = hwdata.validate(samples / "foreign_release")
        assert report.ok and [finding.rule for finding in report.findings] == ["documents"]
        assert report.covered.decoded_frames == 42

    @pytest.mark.parametrize("view", [FULL, POLYGON])
    def test_uv_error_is_a_figure(self, release, view):
        tensor("annotation/keypoints/uv.pt", lambda uv: uv + uv.new_tensor([3, 4]), view)(unseal(release))
        report, sources = hwdata.validate(release.view(view)), release.sources[view]
        seen = sources["keypoints_uv"][1] & sources["keypoints_xyz"][1] & sources["intrinsic"][1][:, None, None]
        expected = {"points": seen.sum(), "mean": 5, "median": 5, "max": 5}
        assert report.ok and report.figures[str(release.view(view))]["uv_error_px"] == pytest.approx(expected, abs=1e-3)

    def test_one_fault_hides_no_other(self, release):
        plants = {
            "metainfo": put(META, "num_frames", to="six"),
            "camera": put(META, "camera", "image_size", to=None),
            "not-downloaded": file("observation/rgb.mkv", lambda _: None),
            "tensor": file("annotation/mano/motion.pt", lambda data: data[:100]),
            "visibility": cell("annotation/mano/visibility.pt", (1, 0), 80),
            "video": pixel(DEPTH_VALID, (1, 0, 0), 9),
            "depth-pixels": pixel(DEPTH_VALID, (5, 0, 0), 0),
            "mask-code": pixel(MASK, (2, 0, 0), 77),
            "unreadable": file(META, lambda _: b"", POLYGON),
        }
        for plant in plants.values():
            plant(release)
        report = hwdata.validate(unseal(release).path, jobs=2)
        assert rules_of(report) == sorted(plants)
        assert report == hwdata.validate(release.path, jobs=1)

    def test_frames_collapse(self, release):
        for frame in range(T):
            put(FRAMES, frame, "timestamp_ns", to=frame / 2)(release)
        (finding,) = hwdata.validate(unseal(release).path).breaches
        assert (finding.view, finding.component, finding.section) == (str(release.view()), "frames", "4.1")
        assert (finding.frame, finding.frames, finding.count) == (0, [0, 1, 2, 3, 4], T)
        assert "6 frames (0, 1, 2, 3, 4, ...)" in str(finding)

    def test_long_video_is_shared_among_threads(self, tmp_path):
        with hwdata.ReleaseWriter(tmp_path, "Long") as writer, writer.view("a", "b") as view:
            view.write("depth", np.ones((70, 8, 8), np.float32))
        pixel(DEPTH_VALID, ([7, 8, 69], 0, 0), 0, view="a/b")(FullRelease(writer.path, {}))
        report = hwdata.validate(tmp_path, jobs=2)
        assert [finding.frames for finding in report.breaches if finding.rule == "depth-pixels"] == [[7, 8, 69]]
        assert report.covered.decoded_frames == 140

    def test_view_outside_a_release(self, pristine, tmp_path):
        report = hwdata.validate(shutil.copytree(pristine.view(), tmp_path / "loose"))
        assert report.ok and [finding.rule for finding in report.findings] == ["layout"]

    def test_wrong_calls(self, tmp_path):
        with pytest.raises(hwdata.WarehouseError, match="no view under"):
            hwdata.validate(tmp_path)
        with pytest.raises(ValueError, match="jobs must be at least 1"):
            hwdata.validate(tmp_path, jobs=0)

    def test_pinhole_views_need_no_torch(self, pristine):
        code = "import hwdata, sys; assert hwdata.validate(sys.argv[1]).ok and 'torch' not in sys.modules"
        subprocess.run([sys.executable, "-c", code, pristine.view()], check=True)

    def test_every_rule_is_documented(self):
        page = (Path(__file__).parent.parent / "docs/validation.md").read_text()
        rows = [f"| `{name}` | {rule.section} | {rule.summary} |" for name, rule in RULES.items()]
        assert [row for row in rows if row not in page] == []


class TestCommand:
    def test_text_and_json(self, cli, release):
        status, output = cli("validate", release.path, "--jobs", 1)
        assert status == 0 and "54 video frames decoded" in output and "OK: 0 breaches, 0 remarks." in output
        pixel(MASK, (2, 0, 0), 77)(unseal(release))
        status, output = cli("validate", release.path)
        assert status == 1 and "breach [mask-code, §5.5.1] component segment, frame 2:" in output
        status, output = cli("validate", release.view(), "--json")
        report = json.loads(output)
        assert (status, report["ok"], report["findings"][-1]["rule"]) == (1, False, "mask-code")
        status, output = cli("validate", release.path, "--no-decode")
        assert status == 0 and "no pixel was checked" in output

    def test_wrong_calls(self, cli, tmp_path):
        assert cli("validate", tmp_path / "absent")[0] == cli("validate", tmp_path, "--jobs", 0)[0] == 2
        assert cli("validate", tmp_path)[0] == 1


class TestChecksums:
    def test_any_damage_to_any_file_is_a_breach(self, release):
        for name in set(release.sources) - {POLYGON}:
            shutil.rmtree(release.view(name))
        seal(release.path)
        assert hwdata.validate(release.path).ok
        rng, paths = random.Random(0), files_of(release.path)
        for path in paths:
            data = path.read_bytes()
            other = rng.choice([other for other in paths if other.read_bytes() != data])
            other_data, flipped = other.read_bytes(), bytearray(data)
            flipped[rng.randrange(len(data))] ^= 1 << rng.randrange(8)
            for damage in ({path: flipped}, {path: data[:-1]}, {path: None}, {path: other_data, other: data}):
                for target, content in damage.items():
                    target.unlink() if content is None else target.write_bytes(content)
                assert not hwdata.validate(release.path, jobs=1, decode=False).ok, list(damage)
                path.write_bytes(data)
                other.write_bytes(other_data)

    def test_part_of_a_release(self, release):
        file("checksums.json", lambda data: data + b"\n")(release)
        shutil.rmtree(release.view(POLYGON))
        assert rules_of(hwdata.validate(release.view())) == ["checksum"]
        assert rules_of(hwdata.validate(release.view().parent)) == ["checksum", "not-downloaded"]
        assert hwdata.validate(release.view(IMAGES)).ok

    def test_views_are_checked_without_doc(self, release):
        shutil.rmtree(release.path / "doc")
        assert hwdata.validate(release.path).ok
        put(META, "note", to="edited")(release)
        assert rules_of(hwdata.validate(release.path)) == ["checksum"]

    def test_seal_accepts_an_edit(self, release):
        put(META, "note", to="edited")(release)
        seal(release.path)
        assert not hwdata.validate(release.path).findings

    def test_listed_files_stay_inside(self, release):
        put("checksums.json", "../side/metainfo.json", to={"size": 1, "sha256": ""})(release)
        assert any("inside the view" in finding.message for finding in hwdata.validate(release.view()).breaches)

    def test_pipe_in_place_of_a_file(self, release):
        (release.view() / FRAMES).unlink()
        os.mkfifo(release.view() / FRAMES)
        assert "not a regular file" in str(hwdata.validate(release.view()))


class TestWriter:
    def test_breaches_are_listed_and_nothing_is_published(self, tmp_path):
        expected = r"(?s)breaks the contract.*\[extrinsic.*\[mask-code, §5.5.1\] component segment, frame 0"
        with (
            pytest.raises(hwdata.WarehouseError, match=expected),
            hwdata.ReleaseWriter(tmp_path, "Bad") as writer,
            writer.view("a", "b") as view,
        ):
            view.append(mask=np.ones((H, W), np.uint8), labels=[], intrinsic=K, extrinsic=2 * np.eye(4))
        assert not files_of(tmp_path)

    def test_labels_may_name_parts_of_objects_that_are_left_out(self, tmp_path):
        with hwdata.ReleaseWriter(tmp_path, "Parts", without=["objects"]) as writer, writer.view("a", "b") as view:
            view.add_object("box").articulate([{"part_id": "lid"}])
            view.append(
                mask=np.ones((H, W), np.uint8), labels=[{"mask_value": 1, "entity_id": "box", "part_id": "lid"}]
            )
        assert hwdata.validate(tmp_path).ok

    def test_only_the_given_pixels_are_read(self, pristine, monkeypatch):
        def failing():
            yield pristine.sources[FULL]["segment"][0][0]
            raise hwdata.NotDownloadedError("from the iterator")

        monkeypatch.delattr(Video, "_decode")
        view = View(pristine.view(), None)
        assert require_conformance(view, {})["uv_error_px"]["max"] < 1e-3
        with pytest.raises(hwdata.NotDownloadedError, match="from the iterator"):
            require_conformance(view, {"segment": failing()})


JUNK = [
    *(DELETE, None, True, False, 0, -1, 2, 1.5, 1e308, 2**70, "", " ", "x", "..", "/", ".", "\0", "é" * 300),
    *("hand_left", "box", "lid", "mano/left", "unknown", "metainfo.json", "camera/intrinsic.pt", FRAMES, MASK),
    *("object/articulated/v1", "contact/vertex_region/v1", "segment/instance_polygons/v1", "rgb/uint8/v1"),
    *([], [[]], [None], [{}], [1, 2], ["a", "a"], [1e308] * 3, {}, {"a": {}}, {"kind": []}, {"valid": {}}),
    json.loads("[" * 400 + "]" * 400),
]


def places(value, keys=()):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield (*keys, key)
        if len(keys) < 5:
            yield from places(value[key], (*keys, key))


@pytest.mark.parametrize("view", [FULL, POLYGON, IMAGES])
def test_fuzzed_values_never_crash(release, view):
    rng, folder = random.Random(view), unseal(release).view(view)
    put(FRAMES, 0, "annotation_matches", to={"rgb": {"match_method": "nearest", "delta_ns": 0}}, view=view)(release)
    entry("segment", "valid_policy", "local_excluded_frame_indices", to=[4], view=view)(release)
    originals = {path: path.read_bytes() for path in sorted(folder.rglob("*.json*"))}
    for _ in range(int(os.environ.get("HWDATA_FUZZ_ROUNDS", 40))):
        for path, data in originals.items():
            path.write_bytes(data)
            with edited(path) as document:
                for _ in range(rng.randrange(25 if path == folder / META else 4)):
                    if choices := list(places(document)):
                        junk = rng.choice(JUNK)
                        assign(document, rng.choice(choices), junk if junk is DELETE else json.loads(json.dumps(junk)))
        report = hwdata.validate(folder, jobs=1)
        assert str(report) and json.dumps(report.to_dict(), allow_nan=False)


def test_huge_declared_frame_count(release):
    put(META, "num_frames", to=10_000_000)(unseal(release))
    assert rules_of(hwdata.validate(release.view())) == ["rows", "tensor", "video"]


@pytest.mark.parametrize("field", ["data_ref", "schema_id", "attributes", "storage"])
def test_nesting_around_the_parsers_limit(release, field):
    entry("rgb", field, to="NESTED", view=IMAGES)(unseal(release))
    path = release.view(IMAGES) / META
    text, depth, findings = path.read_text(), sys.getrecursionlimit() - 150, []
    while not any("metainfo.json is nested too deeply" in finding.message for finding in findings):
        path.write_text(text.replace('"NESTED"', "[" * depth + "]" * depth))
        findings = hwdata.validate(path.parent, jobs=1, decode=False).breaches
        assert findings
        depth += 1 if depth < sys.getrecursionlimit() else depth
