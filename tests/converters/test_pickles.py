"""Crafted pickles, read in a child so that a crash fails the test and not the run."""

import pickle
import subprocess
import sys

import numpy as np
import pytest

from hwdata import WarehouseError
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle

DEEP = 200_000
CHILD = """
import sys
from hwdata.contract.errors import WarehouseError
from hwdata.contract.unpickle import NUMPY_GLOBALS, unpickle
for path in sys.argv[1:]:
    try:
        print(type(unpickle(open(path, "rb").read(), "it", NUMPY_GLOBALS)).__name__)
    except WarehouseError as error:
        print(error)
"""
TOO_MANY = "it nests more tuples than the limit of 1,000"
# Memo 0 is the innermost value so far, and each repeat wraps it in an array of one object.
ARRAYS = b"\x80\x02Nq\0cnumpy.core.multiarray\n_reconstruct\nq\1cnumpy\ndtype\nU\2O8\x85Rq\2"
ARRAYS += b"h\1)R(K\1K\1\x85h\2\x89]h\0atbq\0000" * (DEEP // 2) + b"h\0."
CRAFTED = [
    (ARRAYS, "_Array"),
    (b"\x80\x02})" + b"\x85" * 10 * DEEP + b"Ns.", TOO_MANY),
    (b"}" + b"(" * DEEP + b"t" * DEEP + b"Ns.", TOO_MANY),
    (b"\x80\x02})" + b"2\x86" * 60 + b"Ns.", TOO_MANY),
    (b"\x80\x02})" + b"q\x000h\x00NN\x87" * DEEP + b"Ns.", TOO_MANY),
    (b"\x80\x04" + b"(" * DEEP + b"\x91" * DEEP + b".", TOO_MANY),
    (b"\x80\x02" + b"]" * DEEP + b"a" * (DEEP - 1) + b".", "list"),
    (b"\x80\x02Nr\xff\xff\xff\xff.", "NoneType"),
    (b"\x80\x05\x96" + (2**40).to_bytes(8, "little") + b".", "it is damaged (EOFError"),
]


def test_crafted_pickles_neither_crash_nor_hang(tmp_path):
    paths = [tmp_path / str(number) for number in range(len(CRAFTED))]
    for path, (data, _) in zip(paths, CRAFTED, strict=True):
        path.write_bytes(data)
    child = subprocess.run(
        [sys.executable, "-c", CHILD, *paths], capture_output=True, text=True, timeout=60, check=True
    )
    for line, (_, expected) in zip(child.stdout.splitlines(), CRAFTED, strict=True):
        assert line.startswith(expected)


@pytest.mark.parametrize("protocol", range(6))
def test_many_ordinary_tuples_are_read(protocol):
    value = {(n, (n, "é")): [(n, n), tuple(range(n % 7))] for n in range(2000)} | {"long": tuple(range(5000))}
    assert unpickle(pickle.dumps(value, protocol), "it", {}) == value


@pytest.mark.parametrize("protocol", range(6))
def test_every_cut_is_damage(protocol):
    data = pickle.dumps({"a": np.arange(3.0), "b": ("text", 2**70)}, protocol)
    for end in range(len(data)):
        with pytest.raises(WarehouseError, match="it is damaged"):
            unpickle(data[:end], "it", NUMPY_GLOBALS)
