"""What the benchmarks need that only Linux has. Elsewhere memory reads as 0, and no process is held to its cores."""

import os
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def status_bytes(field: str) -> int:
    found = sys.platform == "linux" and re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return int(found[1]) * 1024 if found else 0


def resident_bytes() -> int:
    return status_bytes("VmRSS")


def peak_bytes() -> int:
    return status_bytes("VmHWM")


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0) if sys.platform == "linux" else range(os.cpu_count() or 1))


@contextmanager
def held_to(threads: int) -> Iterator[None]:
    """Keeps this process, and so those that it starts, on that many cores."""
    before, hold = cores(), getattr(os, "sched_setaffinity", lambda *_: None)
    hold(0, before[:threads])
    yield
    hold(0, before)
