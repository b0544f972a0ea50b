"""What the campaigns share: their size, and running something in a forked child that can be capped or killed."""

import os
import resource
import select
import signal
import sys
import time
import traceback
from contextlib import suppress
from typing import NamedTuple

import pytest

from hwdata.cli import main

FULL = os.environ.get("HWDATA_CAMPAIGN", "quick") == "full"

needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it forks, and sets Linux's resource limits")


def cases(quick, full):
    return full if FULL else quick


def tell(title, counts):
    """The campaign's figures, which `pytest -s` shows."""
    print(f"\n{title}: {', '.join(f'{name} {count:,}' for name, count in sorted(counts.items()))}")


class Ended(NamedTuple):
    """`status` is the exit status, or minus the signal."""

    status: int
    output: str


class Child:
    """Runs `work` in a process group of its own. Forking spares each case the imports."""

    def __init__(self, work, prepare=lambda: None):
        self._output, theirs = os.pipe()
        self.pid = os.fork()
        if self.pid:
            os.close(theirs)
            return
        status = 0
        try:
            os.setsid()
            signal.signal(signal.SIGINT, signal.default_int_handler)
            for descriptor in (1, 2):
                os.dup2(theirs, descriptor)
            sys.stdout = sys.stderr = os.fdopen(theirs, "w", buffering=1)
            prepare()
            work()
        except SystemExit as stop:
            status = stop.code or 0
        except BaseException:
            status = 99
            traceback.print_exc()
        finally:
            os._exit(status)

    def wait(self, seconds=120):
        """Until it and all its workers have gone."""
        deadline, output = time.monotonic() + seconds, b""
        while ready := select.select([self._output], [], [], max(deadline - time.monotonic(), 0))[0]:
            if not (more := os.read(self._output, 2**16)):
                break
            output += more
        if not ready:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)
            output += b"\nIt was stopped because it hung."
        os.close(self._output)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        return Ended(status if ready else 98, output.decode(errors="replace"))


def command(*arguments):
    def run():
        sys.argv = ["hwdata", *map(str, arguments)]
        main()

    return run


def limit(kind, value):
    resource.setrlimit(kind, (value, value))
