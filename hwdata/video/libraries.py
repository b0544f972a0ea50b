"""Late import of the codec libraries, so that annotations load even where one of them is broken."""

from importlib import import_module
from types import ModuleType

from hwdata.contract.errors import UnsupportedError


def library(name: str) -> ModuleType:
    """`av` or `simplejpeg`."""
    try:
        return import_module(name)
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"reading or writing video needs the package {name}, which failed to load: {error}. Its wheel carries "
            f"its own codecs, so `pip install --force-reinstall {name}` should repair it. Annotations load without it."
        ) from error
