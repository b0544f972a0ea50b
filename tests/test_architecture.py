"""Imports go one way, and the codec libraries stay in one package."""

import ast
import configparser
import subprocess
import sys
from pathlib import Path

import pytest

import hwdata

ROOT = Path(__file__).parent.parent
LAYERS = ["contract", "geometry", "video", "reading", "validation", "writing", "training", "preview", "demo", "cli"]
SOURCES = sorted([*ROOT.glob("hwdata/*/**/*.py"), *ROOT.glob("converters/**/*.py")])


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(path):
    return path.relative_to(ROOT).parts[1] if path.is_relative_to(ROOT / "hwdata") else "converters"


def test_each_package_imports_only_those_below_it():
    order = [*LAYERS, "converters"]
    upward = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in SOURCES
        for name in imports(path)
        if name.startswith("hwdata.") and name.split(".")[1] in order[order.index(layer_of(path)) + 1 :]
    ]
    assert len(SOURCES) > 50
    assert upward == []


def test_only_the_video_package_touches_the_codec_libraries():
    users = {
        layer_of(path)
        for path in SOURCES
        for name in imports(path)
        if name.split(".")[0] in ("av", "simplejpeg", "torchcodec") or name == "hwdata.video.libraries.library"
    }
    assert users == {"video"}


def test_the_wheel_lists_every_package():
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    found = {
        ".".join(path.parent.relative_to(ROOT).parts).replace("converters", "hwdata.converters")
        for top in ("hwdata", "converters")
        for path in ROOT.glob(f"{top}/**/__init__.py")
    }
    assert set(config["options"]["packages"].split()) == found


@pytest.mark.parametrize("name", hwdata.__all__)
def test_every_public_name_resolves(name):
    assert getattr(hwdata, name).__doc__


def test_the_command_line_starts_without_heavy_libraries():
    code = "import sys, hwdata.cli; print(*sorted({'torch', 'numpy', 'av', 'cv2', 'numba'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.strip() == ""
