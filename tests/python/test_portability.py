"""What macOS lacks stays out of the sources, or in the few files that have an answer for it."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
PLATFORM_FILES = {"src/platform/system.cpp", "src/platform/topology.cpp", "cli/measure.cpp", "bench/system.py"}

ONLY_ON_LINUX = r"""
    __linux__ | __GLIBC__ | ["']/(proc|sys)/ | <(linux/\w+|malloc|endian|sys/(auxv|epoll|eventfd|prctl|sysinfo))\.h>
  | \b(sched_[gs]et\w+ | CPU_(SET|COUNT) | pthread_\w+_np | pthread_(barrier|spin)_\w+ | SYS_\w+ | st_[amc]tim
     | MADV_\w*HUGEPAGE | MADV_POPULATE\w+ | MAP_(POPULATE|HUGETLB) | O_(TMPFILE|DIRECT|PATH) | RTLD_DEEPBIND
     | RUSAGE_THREAD | CLOCK_BOOTTIME | dlinfo | dlmopen | renameat2 | mallopt | malloc_trim | mremap | memfd_create
     | pipe2 | accept4 | prctl | getauxval | secure_getenv | fdatasync | (posix_)?fallocate | posix_fadvise
     | copy_file_range | sigtimedwait)\b
"""
NOT_IN_APPLES_LIBRARY = r"""
    std::(jthread | atomic_ref | execution | osyncstream | move_only_function | atomic<std::shared_ptr)
  | <bits/ | __gnu_cxx
"""


def uses(pattern, allowed=()):
    paths = [path for folder in ("include", "src", "cli", "python", "bench") for path in (ROOT / folder).rglob("*")]
    sources = {str(path.relative_to(ROOT)): path.read_text() for path in paths if path.suffix in {".h", ".cpp", ".py"}}
    return {
        (name, found[0])
        for name, text in sources.items()
        for found in re.finditer(pattern, text, re.VERBOSE)
        if name not in allowed
    }


def test_linux_only_calls_stay_in_the_platform_files():
    assert {name for name, _ in uses(ONLY_ON_LINUX)} >= PLATFORM_FILES
    assert uses(ONLY_ON_LINUX, allowed=PLATFORM_FILES) == set()


def test_nothing_needs_what_apples_standard_library_lacks():
    assert uses(NOT_IN_APPLES_LIBRARY) == set()
