"""One writer at a time for each release."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from hwdata.contract.errors import WarehouseError
from hwdata.writing.files import STAGING


@contextmanager
def sole_writer(release: Path) -> Iterator[None]:
    """Lock the release, and keep its staging folder free of whatever a crash, or this writer, leaves."""
    staging = release / STAGING
    lock = FileLock(staging / "lock", blocking=False)

    def clear() -> None:
        for path in set(staging.iterdir()) - {staging / "lock"}:
            shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()

    try:
        staging.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise WarehouseError(f"another process is writing {release}; wait for it, or use another release id.") from None
    try:
        clear()
        yield
    finally:
        clear()
        (staging / "lock").unlink(missing_ok=True)
        lock.release()
        for folder in (staging, release, release.parent):
            with suppress(OSError):  # Only those that are empty.
                folder.rmdir()
