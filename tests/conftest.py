import os
from pathlib import Path

import pytest

os.environ.setdefault("OMP_NUM_THREADS", "1")


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    os.environ["HWDATA_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def samples():
    """The folder of real third-party files. Tests that need it skip without it."""
    if not os.environ.get("HWDATA_SAMPLES"):
        pytest.skip("set HWDATA_SAMPLES to a folder of real sample files")
    return Path(os.environ["HWDATA_SAMPLES"]).absolute()


@pytest.fixture(scope="session")
def mano_dir(tmp_path_factory):
    from tests.synthetic_mano import write_mano_dir

    return write_mano_dir(tmp_path_factory.mktemp("mano"))


@pytest.fixture
def cli(capfd, monkeypatch):
    """Runs the `hwdata` command in this process, and gives its exit status and everything it printed."""
    from hwdata.cli import main

    def run(*arguments):
        monkeypatch.setattr("sys.argv", ["hwdata", *map(str, arguments)])
        capfd.readouterr()
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code or 0, "".join(capfd.readouterr())

    return run
