import pickle

import numpy as np
import pytest
import scipy.sparse

from hwdata.contract.errors import NotDownloadedError, WarehouseError
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle
from hwdata.geometry.mano_file import load_mano
from tests.synthetic_mano import model_arrays, official_pickle, write_mano_dir


def check(mano_dir, side, fix=False):
    expected = model_arrays(side, left_shapedirs_fix=fix)
    for key, array in load_mano(mano_dir, side, left_shapedirs_fix=fix).items():
        np.testing.assert_array_equal(array, expected[key])


class Call:
    """Pickles as a call of `function`, optionally followed by a state."""

    def __init__(self, *reduced):
        self.reduced = reduced

    def __reduce__(self):
        return self.reduced


@pytest.mark.parametrize("folder", ["", "models", "mano", "mano_v1_2/models"])
def test_folder_layouts(tmp_path, folder):
    write_mano_dir(tmp_path / folder)
    check(str(tmp_path), "left")
    check(tmp_path, "right", fix=True)


def test_official_file_in_protocol_1(tmp_path):
    (tmp_path / "MANO_RIGHT.pkl").write_bytes(official_pickle(model_arrays("right"), protocol=1))
    check(tmp_path, "right")


@pytest.mark.parametrize(
    ("form", "protocol"),
    [(np.asarray, 5), (scipy.sparse.csc_matrix, 0), (scipy.sparse.csc_matrix, 4), (scipy.sparse.csr_array, 2)],
)
def test_chumpy_free_resaves(tmp_path, form, protocol):
    model = model_arrays("right")
    model["J_regressor"] = form(model["J_regressor"])
    (tmp_path / "MANO_RIGHT.pkl").write_bytes(pickle.dumps(model, protocol))
    check(tmp_path, "right")


def test_npz_resave(tmp_path):
    np.savez(tmp_path / "MANO_RIGHT.npz", **model_arrays("right"))
    check(tmp_path, "right")


@pytest.mark.parametrize("baked", [False, True])
@pytest.mark.parametrize("wanted", [False, True])
def test_the_fix_is_as_asked_whatever_the_file_holds(tmp_path, baked, wanted):
    write_mano_dir(tmp_path)
    (tmp_path / "MANO_LEFT.pkl").write_bytes(pickle.dumps(model_arrays("left", left_shapedirs_fix=baked)))
    check(tmp_path, "left", wanted)


def test_a_lone_left_file_must_be_the_official_one(tmp_path):
    (write_mano_dir(tmp_path) / "MANO_RIGHT.pkl").unlink()
    check(tmp_path, "left", fix=True)
    (tmp_path / "MANO_LEFT.pkl").write_bytes(pickle.dumps(model_arrays("left")))
    with pytest.raises(NotDownloadedError, match="Put that file beside it"):
        check(tmp_path, "left")


def test_missing_file(tmp_path):
    with pytest.raises(NotDownloadedError, match=r"no MANO_LEFT.pkl .*mano.is.tue.mpg.de"):
        check(tmp_path, "left")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda model: official_pickle(model)[:5000], "damaged"),
        (lambda model: b"version https://git-lfs.github.com/spec/v1\n", "LFS pointer"),
        (lambda model: pickle.dumps(7), "cannot be read"),
        (lambda model: pickle.dumps({"f": model["f"]}), "lacks v_template"),
        (lambda model: pickle.dumps(model | {"weights": np.zeros((6890, 24))}), r"weights has shape \(6890, 24\)"),
        (lambda model: pickle.dumps(model | {"hands_mean": np.full(45, np.nan)}), "not finite"),
        (lambda model: pickle.dumps(model | {"kintree_table": np.zeros((2, 16))}), "not that of a hand"),
    ],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "MANO_RIGHT.pkl").write_bytes(content(model_arrays("right")))
    with pytest.raises(WarehouseError, match=f"MANO_RIGHT.pkl.*{message}"):
        check(tmp_path, "right")


def test_code_in_a_model_file_does_not_run(tmp_path):
    marker = tmp_path / "ran"
    model = model_arrays("right") | {"bs_style": Call(open, (str(marker), "w"))}
    (tmp_path / "MANO_RIGHT.pkl").write_bytes(pickle.dumps(model))
    with pytest.raises(WarehouseError, match="could run code"):
        check(tmp_path, "right")
    assert not marker.exists()


@pytest.mark.parametrize("protocol", range(6))
def test_numpy_globals_read_what_numpy_writes(protocol):
    block = np.arange(24.0).reshape(2, 3, 4)
    values = [block, block.T, block.transpose(1, 0, 2), block[:, ::2], block.astype(">i2"), block > 3, np.zeros((0, 3))]
    values += [np.array(["ab", "ü"]), np.array([b"ab"]), np.array({"a": 1}), np.float32(1.5), np.str_("x"), np.str_("")]
    for actual, expected in zip(unpickle(pickle.dumps(values, protocol), "x", NUMPY_GLOBALS), values, strict=True):
        assert actual.shape == expected.shape and actual.tolist() == expected.tolist()
        assert actual.dtype.kind == expected.dtype.kind and actual.itemsize == expected.itemsize


def test_unpickled_arrays_behave_as_plain_ones():
    array = unpickle(pickle.dumps(np.arange(3.0), 4), "x", NUMPY_GLOBALS)
    assert type(array + 1) is type(pickle.loads(pickle.dumps(array))) is np.ndarray
    assert type(array.sum()) is np.float64


@pytest.mark.parametrize(
    "forged",
    [
        Call(np.ndarray, ((1,), np.dtype(object), bytes(8))),
        Call(*np.zeros(1).__reduce__()[:2], (1, (1,), np.dtype(object), False, bytes(8))),
        Call(*np.zeros(1).__reduce__()[:2], (1, (9,), np.dtype(object), False, [None])),
        np.zeros(1, [("pointer", object)]),
    ],
)
def test_bytes_never_become_pointers(forged):
    with pytest.raises(WarehouseError):
        unpickle(pickle.dumps(forged), "x", NUMPY_GLOBALS)
