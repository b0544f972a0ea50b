"""Releases in the contract's words but not in ours: they validate clean, and load to the same values."""

import numpy as np
import pytest
import torch

import hwdata
from hwdata.contract.registry import MODALITIES
from hwdata.preview import write_preview
from tests.full_view import BOX, FULL, POLYGON, write_full_release
from tests.test_validation_rules import (
    DELETE,
    DISTANCE,
    LABELS,
    META,
    PARTS,
    both,
    edited,
    entry,
    put,
    tensor,
    unseal,
)


@pytest.fixture(scope="module")
def pristine(tmp_path_factory):
    return write_full_release(tmp_path_factory.mktemp("warehouse"))


@pytest.fixture(scope="module")
def expected(pristine):
    return samples_of(pristine)


@pytest.fixture
def release(pristine, tmp_path):
    return unseal(pristine.copy(tmp_path))


def samples_of(release):
    dataset = hwdata.HandWarehouseDataset(release.view().parent, split="all", modalities=MODALITIES)
    return torch.utils.data.default_collate([dict(dataset[index]) for index in range(len(dataset))])


def findings(release):
    return [found for found in hwdata.validate(release.path, jobs=1).findings if found.rule != "no-manifest"]


def own_keys_and_attribute_names(release):
    for view in (FULL, POLYGON):
        with edited(release.view(view) / META) as meta:
            meta["components"] = {f"their.{key}": fields for key, fields in meta["components"].items()}
            for fields in meta["components"].values():
                if "attributes" in fields:
                    fields["attributes"] = {f"seen_{i}": each for i, each in enumerate(fields["attributes"].values())}


def own_label_table(release):
    (release.view() / LABELS).rename(release.view() / "annotation/segment/codes.jsonl")
    entry("segment", "instances_ref", to=DELETE)(release)
    entry("segment", "labels_ref", to="annotation/segment/codes.jsonl")(release)


SAME = {
    "keys and attribute names": own_keys_and_attribute_names,
    "units in full": both(
        entry("depth", "unit", to="meter"),
        entry("keypoints_uv", "unit", to="px"),
        put(PARTS, "joints", 1, "unit", to="meters"),
    ),
    "a profile": entry(
        "mano", "model_profile", to={"mano_version": "v1.2", "flat_hand_mean": True, "fix_left_shapedirs": False}
    ),
    "a label table of another name": own_label_table,
    "a label table that is not declared": entry("segment", "instances_ref", to=DELETE),
    "ids where the contract has none": both(
        entry("object/box/parts/base/pose", "schema_id", to="object/part_pose/v1"),
        entry("object/box/parts/lid/pose", "schema_id", to="transform/se3/v1"),
        entry("object/box/parts/drawer/pose", "schema_id", to="object/articulated/v1"),
        entry("object/box/vertex_part_ids", "schema_id", to="object/articulated/v1"),
    ),
    "a hand as a geometry": entry(DISTANCE, "source_geometry_ref", to="hand_right"),
}


@pytest.mark.parametrize("variant", SAME)
def test_it_validates_clean_and_loads_the_same(release, expected, variant):
    SAME[variant](release)
    assert findings(release) == []
    found = samples_of(release)
    assert [key for key in expected if not np.array_equal(found[key], expected[key])] == []


def test_standard_names_reach_their_attributes(release):
    own_keys_and_attribute_names(release)
    for view, name in [(FULL, "mano.visibility"), (POLYGON, "keypoints_uv.whole_hand_visibility")]:
        values = hwdata.open_view(release.view(view)).read(name)[0]
        np.testing.assert_array_equal(values, release.sources[view][name][0])


@pytest.mark.parametrize("words", [{"left_shapedirs_needs_fix": True}, {"left_shapedirs": "as released"}])
def test_words_on_shapedirs_are_not_guessed(release, words):
    entry("mano", "model_profile", to={"version": "1.2", "flat_hand_mean": True, **words})(release)
    (finding,) = findings(release)
    assert finding.severity == "remark" and "mano_left_fixed loads as invalid" in finding.message
    assert not samples_of(release)["mano_left_fixed_valid"].any()


def test_an_alias_of_a_camera_model(release, expected):
    put(META, "camera", "model", to="OPENCV_RATIONAL", view=POLYGON)(release)
    (finding,) = findings(release)
    assert finding.severity == "remark" and "is read as rational8" in finding.message
    found = samples_of(release)
    assert all(torch.equal(found[key], expected[key]) for key in ("camera_model", "distortion"))


def test_validity_whose_shape_the_contract_leaves_open(release):
    whole_frames = torch.from_numpy(release.sources[FULL]["object/box/keypoints"][1].all(1))
    tensor(f"{BOX}/keypoints/xyz.pt", lambda xyz: xyz.where(whole_frames[:, None, None], torch.nan))(release)
    tensor(f"{BOX}/keypoints/xyz_valid.pt", lambda _: whole_frames)(release)
    entry("object/box/keypoints", "valid_axes", to=["T"])(release)
    tensor(f"{BOX}/keypoints/template_xyz_valid.pt", torch.all)(release)
    tensor(f"{BOX}/vertex_part_ids_valid.pt", lambda _: torch.arange(8) < 7)(release)
    assert findings(release) == []
    view = hwdata.open_view(release.view())
    for name in ("object/box/keypoints", "object/box/keypoints.valid"):
        assert torch.equal(view.read(name)[1], whole_frames[:, None].expand(-1, 8))
    assert view.read("object/box/template_keypoints")[1].tolist() == [True] * 8
    assert view.read("object/box/vertex_part_ids")[1].tolist() == [True] * 7 + [False]


def test_an_id_that_only_the_release_registers_is_no_breach(release):
    entry("object/box/dimensions", "schema_id", to="object/mass/v1")(release)
    assert [finding.rule for finding in findings(release)] == ["schema-id"]
    with edited(release.path / "doc/schema.json") as registry:
        registry["components"]["object/mass/v1"] = {}
    assert [finding.rule for finding in findings(release)] == ["unsupported"]
    entry("rgb", "storage", "profile", to="mkv/bool_ffv1/v1")(release)  # Registered, but not for RGB.
    assert "storage" in [finding.rule for finding in findings(release)]


def test_info_misses_a_label_table_that_is_not_declared(release, cli):
    entry("segment", "instances_ref", to=DELETE)(release)
    (release.view() / LABELS).unlink()
    assert f"not downloaded (1):\n    {release.view() / LABELS}" in cli("info", release.view())[1]


def test_an_invalid_mesh_is_not_served(release, tmp_path):
    entry("object/box/mesh/lid", "valid", to=False)(release)
    view = hwdata.open_view(release.view())
    assert findings(release) == [] and len(view.mesh("object/box/mesh/box").vertices) == 8
    for name in ("object/box/mesh/lid", view.mesh_ref("box", "lid")):
        with pytest.raises(hwdata.WarehouseError, match="declared invalid"):
            view.mesh(name)
    assert write_preview(release.view(), tmp_path / "sheet.png", count=1, start=0) == 1
