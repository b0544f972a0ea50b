import io
import json
import os
import pickle
import sys

import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

import hwdata
from hwdata.contract.errors import WarehouseError
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle
from hwdata.contract.wavefront import parse_obj
from hwdata.converters import convert
from hwdata.converters.toolkit.pickled_tensors import TENSOR_GLOBALS, PickledTensor
from tests.converters import scene as s

SCENE = s.Scene()
NAMES = {"104422070969": "egocentric", "104422071041": "allocentric_top"}
EGO, EXO = NAMES
CAMERAS = {EGO: SCENE.camera(0, moving=True), EXO: SCENE.camera(1)}
FRAMES = [1, 5, 11]
FIRST, SECOND = (f"scene_0{n}__A003++seq__e76b290b0440c2db3e2{n}__2023-04-15-11-27-51" for n in (1, 2))
CAP, BODY, BOTTLE = (f"O02@0015@0000{n}" for n in (1, 2, 3))
PICKLE = f"anno_preview/{FIRST}.pkl"


def by_id(values):
    """Motion capture runs at a higher rate; its other frames hold the last image's values."""
    return dict.fromkeys(range(13), values[-1]) | dict(zip(FRAMES, values, strict=True))


def annotation():
    """The first image has no hands, and the second no pose of the cap."""
    hands = [{} for _ in FRAMES]
    for prefix, hand in zip(("lh", "rh"), SCENE.hands.values(), strict=True):
        for t, record in enumerate(hands):
            xyzw = Rotation.from_rotvec(np.r_[hand.root[t], hand.fingers[t]].reshape(16, 3)).as_quat()
            values = {"pose_coeffs": np.roll(xyzw, 1, 1) * (-1) ** t, "tsl": hand.joints[t, 0], "betas": hand.betas}
            record |= {f"{prefix}__{key}": torch.tensor(value[None]).float() for key, value in values.items()}
    content = {
        "cam_def": NAMES,
        "cam_selection": list(NAMES.values()),
        "frame_id_list": FRAMES,
        "mocap_frame_id_list": list(range(13)),
        "cam_intr": {NAMES[serial]: by_id([camera.K] * 3) for serial, camera in CAMERAS.items()},
        "cam_extr": {NAMES[serial]: by_id(camera.extrinsic) for serial, camera in CAMERAS.items()},
        "obj_list": [CAP, BODY],
        "obj_transf": {part: by_id(SCENE.box_pose) for part in (CAP, BODY)},
        "raw_mano": by_id(hands),
        "raw_smplx": by_id([{"body_shape": torch.zeros(1, 300)}] * 3),
    }
    del content["raw_mano"][1], content["obj_transf"][CAP][5]
    return content


def ply():
    header = "ply\nformat binary_little_endian 1.0\nelement vertex 8\n"
    header += "".join(f"property float {axis}\n" for axis in "xyz")
    header += "".join(f"property uchar {colour}\n" for colour in ("red", "green", "blue"))
    header += "element face 12\nproperty list uchar int vertex_indices\nend_header\n"
    vertices = b"".join(vertex.astype("<f4").tobytes() + b"\xff\0\0" for vertex in SCENE.box_vertices)
    return header.encode() + vertices + b"".join(b"\3" + face.astype("<i4").tobytes() for face in SCENE.box_faces)


@pytest.fixture(scope="module")
def files():
    files = {
        f"object_raw/align_ds/{CAP}/scan.ply": ply(),
        f"object_raw/align_ds/{BODY}/scan.obj": SCENE.box_obj(material="absent.mtl"),
        "object_raw/obj_desc.json": {CAP: {"obj_id": CAP, "obj_name": "cap"}},
        "object_affordance/object_part_tree.json": json.dumps({BOTTLE: [CAP, BODY], CAP: []}, indent=1),
        "object_affordance/object_affordance.json": {BOTTLE: {"is_instance": True, "has_model": False}},
    }
    for part in (CAP, BODY):
        files[f"object_repair/align_ds/{part}/model.obj"] = SCENE.box_obj(material="model.mtl")
        files[f"object_repair/align_ds/{part}/model.mtl"] = "newmtl a\nmap_Kd textured.png\n"
        files[f"object_repair/align_ds/{part}/textured.png"] = CAMERAS[EGO].png(0)
    for token in (FIRST, SECOND):
        files[f"anno_preview/{token}.pkl"] = pickle.dumps(annotation())
        for serial, camera in CAMERAS.items():
            files |= {f"data/{token}/{serial}/{frame:06d}.png": camera.png(t) for t, frame in enumerate(FRAMES)}
    return files


def below(files, top, cut=""):
    return {name.removeprefix(cut): data for name, data in files.items() if name.startswith(top)}


def pack(raw, files):
    """One tar has a top folder, and the other has none and an escaped name."""
    s.pack(raw / f"data/{FIRST}.tar", below(files, f"data/{FIRST}", "data/"))
    s.pack(raw / f"data/{SECOND.replace('+', '%2B')}.tar", below(files, f"data/{SECOND}", f"data/{SECOND}/"))
    for top in ("object_raw", "object_repair", "object_affordance"):
        s.pack(raw / f"{top}.tar", below(files, top))
    return s.write_tree(raw, below(files, "anno_preview") | {"program.tar": b"never opened"})


def split_lists(folder, change=str):
    lists = {"train": FIRST, "val": SECOND, "test": "scene_04__O001/seq__00000000000000000000__2023-01-01-00-00-00"}
    return s.write_tree(folder, {f"{split}.txt": change(key.replace("++", "/")) for split, key in lists.items()})


@pytest.fixture(scope="module")
def release(files, mano_dir, tmp_path_factory):
    root = tmp_path_factory.mktemp("oakink2")
    splits = split_lists(root / "split")
    return convert("oakink2", pack(root / "raw", files), root / "out", mano_dir=mano_dir, splits=splits).path


@pytest.mark.parametrize("token", [FIRST, SECOND])
@pytest.mark.parametrize("serial", CAMERAS)
def test_a_view_shows_the_scene(release, token, serial):
    view, camera = hwdata.open_view(release / "data" / token / serial), CAMERAS[serial]
    s.assert_camera(view, camera)
    s.assert_images(view, map(camera.png, range(3)))
    s.assert_mano(view, camera, missing=[0])
    xyz = camera.xyz(s.MANOPTH_TIPS)
    s.assert_component(view, "keypoints_xyz", s.only(xyz, missing=[0]))
    s.assert_component(view, "keypoints_uv", s.only(camera.project(xyz), missing=[0]), atol=1e-3)
    s.assert_component(view, f"object/{BODY}/pose", camera.box_pose)
    s.assert_component(view, f"object/{CAP}/pose", camera.box_pose * np.array([1, np.nan, 1])[:, None, None])
    assert view.meta["view_type"] == ("ego" if serial == EGO else "exo")
    assert (view.meta["split"], view.meta["split_scheme"]) == ("train" if token == FIRST else "val", "OakInk2-TaMF")
    assert view.meta["components"]["keypoints_xyz"]["wrist_is_mano_root"] is True
    assert [(row["source_frame_id"], row["sync_id"]) for row in view.frames] == [
        (f"{n:06d}", f"{token}/{n}") for n in FRAMES
    ]
    assert view.frames[2]["annotation_matches"]["mano"]["source_frame_id"] == 11
    assert "mano" not in view.frames[0]["annotation_matches"]
    assert view.frames[1]["source_locator"]["member"] == f"{FIRST}/" * (token == FIRST) + f"{serial}/000005.png"


def test_parts_have_their_meshes_and_their_whole(release):
    folder = release / "data" / FIRST / EGO / "annotation/object"
    for part in (CAP, BODY):
        mesh = parse_obj((folder / part / "assets/model.obj").read_bytes(), part)
        np.testing.assert_allclose(mesh.vertices[mesh.faces], SCENE.box_vertices[SCENE.box_faces], atol=1e-7)
    first_vertex = (folder / CAP / "assets/model.obj").read_text().split()[:7]
    assert list(map(float, first_vertex[4:])) == [1, 0, 0]
    whole = json.loads((folder / CAP / "articulation.json").read_text())
    parts = [(part["part_id"], part["parent_id"], part["has_model"], part["is_instance"]) for part in whole["parts"]]
    assert parts == [(BOTTLE, None, False, True), (CAP, BOTTLE, True, None), (BODY, BOTTLE, False, None)]
    assert whole["joints"] == [] and json.loads((folder / CAP / "metainfo.json").read_text())["name"] == "cap"


def test_the_release_validates_and_loads(release):
    s.assert_valid(release)
    dataset = hwdata.HandWarehouseDataset(release, split="val", view_type="ego", modalities=("keypoints", "objects"))
    np.testing.assert_allclose(dataset[2]["keypoints_xyz"], CAMERAS[EGO].xyz(s.MANOPTH_TIPS)[2], atol=1e-5)
    assert (dataset[2]["source_frame_id"], hwdata.validate(release).remarks) == (11, [])
    assert len(hwdata.HandWarehouseDataset(release, split="train", crop=hwdata.HandCrop(size=16))) == 8


def test_a_resaved_tree_beside_its_tars_gives_the_same_arrays(files, release, mano_dir, tmp_path):
    texts = {name: s.resaved(data) for name, data in files.items() if name.endswith(".json")}
    raw, splits = s.write_tree(pack(tmp_path / "raw", files), files | texts), split_lists(tmp_path / "split", s.resaved)
    loose = convert("oakink2", raw, tmp_path / "out", mano_dir=mano_dir, splits=splits).path
    endings = (".pt", ".mkv", ".obj", "articulation.json")
    ours, theirs = (
        {name: data for name, data in s.contents(path / "data").items() if name.endswith(endings)}
        for path in (loose, release)
    )
    assert ours == theirs
    assert hwdata.open_view(loose / "data" / FIRST / EGO).meta["split"] == "train"


def test_jpegs_with_a_dropped_one_and_repaired_meshes_without_mano(files, cli, tmp_path):
    images = {f"data/{FIRST}/{EGO}/{FRAMES[t]:06d}.jpg": CAMERAS[EGO].jpeg(t) for t in (0, 2)}
    raw = s.write_tree(tmp_path / "raw", images | below(files, "object_repair") | below(files, PICKLE))
    status, text = cli("convert", "oakink2", raw, tmp_path)
    assert (status, "--mano-dir" in text) == (2, True)
    status, text = cli("convert", "oakink2", raw, tmp_path, "--without", "mano")
    assert (status, "put object_raw.tar there" in text) == (1, True)
    status, text = cli("convert", "oakink2", raw, tmp_path, "--without", "mano", "--meshes", "repair")
    assert (status, "lacks 1 of its 3 images" in text, "no images of allocentric_top" in text) == (0, True, True)
    view = hwdata.open_view(tmp_path / "OakInk2/shared-v1.0/data" / FIRST / EGO)
    assert (view.read("rgb")[1].tolist(), view.meta["split"]) == ([True, False, True], "unknown")
    assert not {"mano", "keypoints_xyz"} & set(view.components)
    assert (view.path / f"annotation/object/{CAP}/assets/textured.png").exists()
    s.assert_valid(tmp_path / "OakInk2/shared-v1.0")


class Command:
    def __reduce__(self):
        return os.getcwd, ()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({PICKLE: None}, f"{PICKLE} is missing"),
        ({PICKLE: pickle.dumps(annotation())[:900]}, f"{PICKLE} is damaged"),
        ({PICKLE: pickle.dumps(Command())}, "getcwd; loading it could run code"),
        ({PICKLE: pickle.dumps(annotation() | {"obj_list": ["S1"]})}, "S1/ holds 0 OBJ or PLY files"),
        ({f"data/{FIRST}/{EXO}/{frame:06d}.png": None for frame in (5, 11)}, "lacks 2 of its 3 images"),
        ({f"data/{FIRST}/7/000001.png": b"?"}, "but not 7"),
    ],
)
def test_a_bad_sequence_fails_alone(files, cli, tmp_path, changes, message):
    raw = s.write_tree(tmp_path / "raw", {name: data for name, data in (files | changes).items() if data})
    status, text = cli("convert", "oakink2", raw, tmp_path, "--without", "mano", "--meshes", "repair")
    assert (status, message in text, f"1 sequence failed: {FIRST}" in text) == (1, True, True), text
    assert len(list(tmp_path.glob(f"OakInk2/*/data/{SECOND}/*"))) == 2


def test_a_truncated_tar_fails_alone(files, cli, tmp_path):
    archive = pack(tmp_path / "raw", files) / f"data/{FIRST}.tar"
    archive.write_bytes(archive.read_bytes()[:20000])
    status, text = cli("convert", "oakink2", tmp_path / "raw", tmp_path, "--without", "mano,objects")
    assert (status, f"{FIRST}.tar is damaged or cut short" in text, "Wrote 2 views" in text) == (1, True, True)


@pytest.mark.parametrize(
    ("text", "message"), [("sequence,split", "needs a sequence's key on each line"), (FIRST, "is in another split too")]
)
def test_bad_split_lists_are_named(files, tmp_path, text, message):
    splits = s.write_tree(split_lists(tmp_path / "split"), {"test.txt": text})
    with pytest.raises(WarehouseError, match=f"test.txt.* {message}"):
        convert("oakink2", s.write_tree(tmp_path / "raw", files), tmp_path, without="mano", splits=splits)


def test_ply_asks_for_its_extra_before_any_work(files, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "trimesh", None)
    status, text = cli("convert", "oakink2", pack(tmp_path / "raw", files), tmp_path / "out", "--without", "mano")
    assert (status, "hwdata[oakink2]" in text, (tmp_path / "out").exists()) == (2, True, False), text


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_pickled_tensors_read_as_torch_reads_them(protocol):
    whole = torch.randn(5, 4, 3, generator=torch.Generator().manual_seed(protocol))
    tensors = [whole, whole[2:3], whole.double().permute(2, 0, 1), whole[:, ::2].long(), whole[:0]]
    loaded = unpickle(pickle.dumps(tensors, protocol), "file", {**NUMPY_GLOBALS, **TENSOR_GLOBALS})
    for ours, theirs in zip(loaded, tensors, strict=True):
        np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def test_a_tensors_inner_pickle_cannot_run_code():
    torch.save(Command(), file := io.BytesIO(), _use_new_zipfile_serialization=False)
    with pytest.raises(WarehouseError, match="getcwd; loading it could run code"):
        PickledTensor(file.getvalue(), 0, (1,), (1,)).numpy()
