"""Runs clang-tidy on the named C++ files: tidy.py BUILD_FOLDER FILE...

Most of its time for one file goes on the standard library and the headers, so it is given several joined end to end.
A file that it then objects to is checked again alone, and only that verdict counts. A file that passed is passed over
until it, a header of ours or the settings change.
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from bisect import bisect_right
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from itertools import accumulate
from pathlib import Path

# From version 22 on it skips the system's headers, and takes less than half the time.
CLANG_TIDY = shutil.which("clang-tidy-22") or "clang-tidy-19"
PASSED = Path(os.environ.get("COTAN_CACHE", Path.home() / ".cache/cotan"), "lint")
SETTINGS = [Path(".clang-tidy"), *sorted(Path().glob("*/.clang-tidy"))]
INCLUDE_FOLDERS = [Path(name) for name in ("include", "src", "tests", "cli")]
JOINED, FAILED = "joined.cpp", "clang-tidy failed"
MOST_BATCH_LINES = 4000  # Past this the headers are a small part, and a batch that must be done again is a large loss.

PROSE = re.compile(r'R"(\w*)\(.*?\)\1"|"(?:\\.|[^"\\\n])*"|\'(?:\\.|[^\'\\\n])\'|//[^\n]*', re.DOTALL)
UNNAMED_NAMESPACE = re.compile(r"^namespace \{$.*?^\}  // namespace$", re.DOTALL | re.MULTILINE)
DEFINITION = re.compile(r"^(?:template <.*?> )?(?=\w)[^(={\n]*? [*&]?(\w+)(?: ?[(={;[]| : | final\b)", re.MULTILINE)
LATER_CONSTANT = re.compile(r",\s+(k[A-Z]\w*)(?: =|\{)")
NOT_NAMES = {"namespace", "operator", "void", "int", "bool"}


@cache
def text_of(path: Path) -> str:
    return path.read_text()


@cache
def code_of(path: Path) -> str:
    return PROSE.sub("", text_of(path))


@cache
def words_in(path: Path) -> frozenset[str]:
    return frozenset(re.findall(r"\w+", code_of(path)))


@cache
def included_by(path: Path) -> list[Path]:
    names = re.findall(r'^#\s*include ["<](.+?)[">]', text_of(path), re.MULTILINE)
    places = (folder / name for name in names for folder in (path.parent, *INCLUDE_FOLDERS))
    return [Path(os.path.normpath(place)) for place in places if place.is_file()]


def headers_of(path: Path) -> list[Path]:
    found = list(dict.fromkeys(included_by(path)))
    for header in found:
        found += [other for other in included_by(header) if other not in found]
    return found


class Source:
    def __init__(self, path: Path, flags: tuple[str, ...], settings: str) -> None:
        self.path, self.flags, self.text = path, flags, text_of(path)
        self.lines, self.headers = self.text.count("\n"), headers_of(path)
        everything = "".join([settings, self.text, *map(text_of, self.headers)])
        self.mark = PASSED / hashlib.sha256(everything.encode()).hexdigest()

    def kind(self) -> object:
        """Only files of one kind can be joined. One with macros, as for Highway's targets, is of its own."""
        if re.search(r"^#\s*(define|undef)|^int main\(", code_of(self.path), re.MULTILINE):
            return self.path
        return self.path.parts[0], self.flags

    @cached_property
    def private_names(self) -> set[str]:
        code = PROSE.sub("", "\n".join(UNNAMED_NAMESPACE.findall(self.text)))
        return {*DEFINITION.findall(code), *LATER_CONSTANT.findall(code)} - NOT_NAMES

    @cached_property
    def fixed_names(self) -> set[str]:
        """The private names that also mean something else, and so cannot be changed."""
        members = re.findall(r"(?:\.|->|\b[a-z]+::)(\w+)", code_of(self.path))
        return self.private_names & set(members).union(*map(words_in, self.headers))

    def renamed(self, number: int) -> str:
        """With a number after its private names, which other files may have too."""
        names = self.private_names - self.fixed_names
        return re.sub(r"#include.*|\w+", lambda word: word[0] + f"_{number}" * (word[0] in names), self.text)

    def can_join(self, batch: list["Source"]) -> bool:
        has_room = sum(source.lines for source in batch) + self.lines <= MOST_BATCH_LINES
        return has_room and not any(self.fixed_names & source.fixed_names for source in batch)


def batches_of(sources: list[Source]) -> list[list[Source]]:
    by_kind: dict[object, list[list[Source]]] = {}
    for source in sources:
        batches = by_kind.setdefault(source.kind(), [])
        if batch := next(filter(source.can_join, batches), None):
            batch.append(source)
        else:
            batches.append([source])
    return [batch for batches in by_kind.values() for batch in batches]


def objections(path: Path, flags: tuple[str, ...]) -> str:
    run = subprocess.run([CLANG_TIDY, "--quiet", path, "--", *flags], capture_output=True, text=True, check=False)
    return "" if run.returncode == 0 else run.stdout or f"{path}: {FAILED}\n{run.stderr}"


def joined_objections(batch: list[Source]) -> str:
    with tempfile.TemporaryDirectory() as folder:
        texts = {path: text_of(path) for path in SETTINGS}
        joined = Path(batch[0].path.parts[0], JOINED)  # where the same settings apply
        texts[joined] = "".join(source.renamed(number) for number, source in enumerate(batch))
        for path, text in texts.items():
            (folder / path).parent.mkdir(exist_ok=True)
            (folder / path).write_text(text)
        beside = sorted({f"-iquote{source.path.parent.resolve()}" for source in batch})
        return objections(folder / joined, (*batch[0].flags, *beside, "-ferror-limit=0"))


def blamed_in(report: str, batch: list[Source]) -> list[Source]:
    """The files with errors, or else those that the notes on a header's error point to. Otherwise none."""
    starts = list(accumulate((source.lines for source in batch[:-1]), initial=1))
    for severity in ("error", "note"):
        if lines := re.findall(rf"/{JOINED}:(\d+):\d+: {severity}", report):
            return [batch[index - 1] for index in {bisect_right(starts, int(line)) for line in lines}]
    return batch if "clang-diagnostic-error" in report or FAILED in report else []


def check(batch: list[Source]) -> str:
    """Gives the objections, and marks the files that pass."""
    if len(batch) < 2:
        report = "".join(objections(source.path, source.flags) for source in batch)
    elif blamed := blamed_in(report := joined_objections(batch), batch):
        return "".join(check([source]) for source in blamed) + check([each for each in batch if each not in blamed])
    if not report:
        for source in batch:
            source.mark.touch()
    return report


def flags_by_file(build: Path) -> dict[Path, tuple[str, ...]]:
    """Without optimising, and without the build's precompiled headers, which are the compiler's own."""
    unwanted = (
        r" -Winvalid-pch( -Xclang -include-pch -Xclang \S+)?( -Xclang)? -include( -Xclang)? \S+| -[oc] \S+| -O\S+"
    )
    entries = json.loads((build / "compile_commands.json").read_text())
    return {Path(each["file"]): tuple(shlex.split(re.sub(unwanted, "", each["command"]))[1:]) for each in entries}


def main(build: Path, paths: list[Path]) -> int:
    PASSED.mkdir(parents=True, exist_ok=True)
    version = subprocess.check_output([CLANG_TIDY, "--version"], text=True).partition("Host CPU")[0]
    settings, flags = "".join([version, *map(text_of, SETTINGS)]), flags_by_file(build)
    # For the users' programs in tests, with the build's warnings.
    outside_build = (
        "-std=c++20",
        "-Wall",
        "-Wextra",
        "-Wno-missing-field-initializers",
        f"-I{Path('include').resolve()}",
    )
    sources = [Source(path, flags.get(path.resolve(), outside_build), settings) for path in paths]
    batches = batches_of([source for source in sources if not source.mark.exists()])
    batches.sort(key=lambda batch: -sum(source.lines for source in batch))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        reports = set(pool.map(check, batches)) - {""}
    print(*sorted(reports), sep="", end="")
    return bool(reports)


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1]), [Path(name) for name in sys.argv[2:]]))
