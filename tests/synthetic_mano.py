"""A made-up pair of hand models with the structure, the file format and the left-hand quirk of MANO v1.2."""

import contextlib
import functools
import io
import pickle
import struct
from pathlib import Path

import numpy as np

PARENTS = [-1, 0, 1, 2, 0, 4, 5, 0, 7, 8, 0, 10, 11, 0, 13, 14]
# In MANO's finger order (index, middle, little, ring, thumb): the tip vertices that various datasets use.
TIPS = [(320, 317), (443, 444, 445), (671, 672, 673), (554, 555, 556), (744, 745)]
PROFILE = {"version": "1.2", "flat_hand_mean": True, "left_shapedirs_fix": True}


@functools.cache
def _right_hand():
    rng = np.random.default_rng(778)
    wrist = np.array([0.09, 0.006, 0.006])
    bases = wrist + np.array([[-88, 0, 22], [-94, 0, 0], [-72, -5, -42], [-84, -2, -23], [-24, -14, 26]]) / 1000
    steps = np.array([[-26, 0, 2], [-28, 0, -1], [-17, 0, -9], [-26, 0, -5], [-18, -2, 19]]) / 1000
    joints = np.vstack([wrist, (bases[:, None] + np.arange(3)[:, None] * steps[:, None]).reshape(15, 3)])
    ends = np.vstack([wrist, joints[1:] + steps.repeat(3, 0)])

    # Vertices lie around the bones; the first 128 form a ring of 8 about each joint, which the regressor averages.
    owner = np.concatenate([np.arange(16).repeat(8), rng.integers(-6, 16, 650).clip(0)])
    targets = np.where(owner[:, None] == 0, bases[rng.integers(0, 5, 778)], ends[owner])
    along = np.concatenate([np.zeros(128), rng.random(650)])[:, None]
    around = rng.normal(size=(778, 3))
    around *= 0.007 / np.linalg.norm(around, axis=1, keepdims=True)
    around[1:128:2] = -around[0:128:2]
    vertices = joints[owner] + along * (targets - joints[owner]) + around
    for finger, tips in enumerate(TIPS):
        owner[list(tips)] = 3 * finger + 3
        vertices[list(tips)] = ends[3 * finger + 3] + around[list(tips)] / 4
    regressor = np.zeros((16, 778))
    regressor[owner[:128], np.arange(128)] = 1 / 8
    weights = np.exp(-((np.linalg.norm(vertices[:, None] - joints, axis=-1) / 0.012) ** 2)) + np.eye(16)[owner]
    stretches = rng.normal(0, 0.008, (3, 3, 10))
    stretches[..., 0] += 0.04 * np.eye(3)
    neighbours = np.linalg.norm(vertices[:, None] - vertices, axis=-1).argsort(1)
    return {
        "v_template": vertices,
        "shapedirs": np.einsum("ijk,vj->vik", stretches, vertices) + rng.normal(0, 1e-4, (778, 3, 10)),
        "posedirs": rng.normal(0, 2e-4, (778, 3, 135)),
        "J_regressor": regressor,
        "J": regressor @ vertices,
        "weights": weights / weights.sum(1, keepdims=True),
        "hands_components": np.linalg.qr(rng.normal(size=(45, 45)))[0] * np.linspace(1.2, 0.1, 45)[:, None],
        "hands_mean": (rng.normal(0, 0.1, (15, 3)) + np.array([0, 0, 0.4])).ravel(),
        "hands_coeffs": rng.normal(size=(20, 45)),
        "kintree_table": np.array([[2**32 - 1, *PARENTS[1:]], range(16)]),
        "f": np.vstack([neighbours[:, :3], neighbours[:760, [0, 3, 4]]]).astype(np.uint32),
    }


def model_arrays(side, *, left_shapedirs_fix=False):
    """One side's dense arrays under the official keys. As in MANO, the left shapedirs are not mirrored."""
    model = {key: array.copy() for key, array in _right_hand().items()}
    if side == "left":
        flip = np.array([-1.0, 1, 1])
        model["v_template"] *= flip
        model["J"] *= flip
        model["posedirs"] *= flip[:, None] * np.tile(np.outer(flip, flip).ravel(), 15)
        model["hands_components"] *= np.tile(-flip, 15)
        model["hands_mean"] *= np.tile(-flip, 15)
        model["f"] = model["f"][:, ::-1].copy()
        if left_shapedirs_fix:
            model["shapedirs"] *= flip[:, None]
    return model


def _foreign(module, name, **state):
    instance = type(name, (), {"pickled_as": f"{module}\n{name}\n"})()
    instance.__dict__.update(state)
    return instance


class _Python2Pickler(pickle._Pickler):
    """Writes byte strings, and the names of classes that are not installed, as Python 2 did."""

    def save(self, value, save_persistent_id=True):
        if isinstance(value, bytes):
            self.write(pickle.BINSTRING + struct.pack("<i", len(value)) + value)
        elif isinstance(value, type) and hasattr(value, "pickled_as"):
            self.write(pickle.GLOBAL + value.pickled_as.encode())
        else:
            super().save(value, save_persistent_id)


def official_pickle(model, protocol=2):
    """The bytes of a model file with the chumpy and SciPy objects of the official ones."""
    common = {"_dirty_vars": {"x"}, "_itr": None, "_depends_on_deps": {}}
    wide = np.concatenate([model["shapedirs"], np.ones((778, 3, 10))], -1)
    columns, rows = model["J_regressor"].T.nonzero()
    content = model | {
        "bs_style": b"lbs",
        "bs_type": b"lrotmin",
        "shapedirs": _foreign(
            "chumpy.reordering",
            "Select",
            a=_foreign("chumpy.ch", "Ch", x=wide, **common),
            idxs=np.arange(wide.size).reshape(wide.shape)[..., :10].ravel(),
            preferred_shape=(778, 3, 10),
            **common,
        ),
        "J_regressor": _foreign(
            "scipy.sparse.csc",
            "csc_matrix",
            data=model["J_regressor"][rows, columns],
            indices=rows.astype(np.int32),
            indptr=np.searchsorted(columns, np.arange(779)).astype(np.int32),
            _shape=(16, 778),
            format=b"csc",
            maxprint=50,
        ),
    }
    stream = io.BytesIO()
    _Python2Pickler(stream, protocol).dump(content)
    return stream.getvalue().replace(b"cnumpy._core.", b"cnumpy.core.")


def write_mano_dir(path):
    """Write MANO_LEFT.pkl and MANO_RIGHT.pkl into `path`, and return it."""
    path = Path(path)
    path.mkdir(parents=True, exist_ok=True)
    for side in ("left", "right"):
        (path / f"MANO_{side.upper()}.pkl").write_bytes(official_pickle(model_arrays(side)))
    return path


def smplx_layer(side, *, left_shapedirs_fix, **smplx_kwargs):
    """An smplx MANO on the same arrays; its `joints` are the 16 of the chain.

    The defaults are the contract's (`use_pca=False`, `flat_hand_mean=True`), not smplx's. smplx ignores `use_pca`
    when `num_pca_comps` is 45, and rounds the model to float32 whatever `dtype` is.
    """
    import smplx
    from smplx.utils import Struct

    model = Struct(**model_arrays(side, left_shapedirs_fix=left_shapedirs_fix))
    options = {"use_pca": False, "flat_hand_mean": True} | smplx_kwargs
    with contextlib.redirect_stdout(io.StringIO()):  # It warns that there are only 10 betas.
        return smplx.MANO("", is_rhand=side == "right", data_struct=model, **options)
