"""Shows how far the download of an hf: name has come."""

import sys
import time

SECONDS_BETWEEN_DRAWINGS = 0.2
BAR_COLUMNS = 24


class Display:
    """A bar on standard error, if that is a terminal or a notebook. A quick download shows nothing."""

    def __init__(self) -> None:
        self.is_watched = bool(sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules
        self.drawn_at = time.monotonic()
        self.is_drawn = False

    def show(self, file: str, done: int, total: int) -> None:
        ends = self.is_drawn and done == total
        if not (self.is_watched and total and (ends or time.monotonic() - self.drawn_at > SECONDS_BETWEEN_DRAWINGS)):
            return
        self.drawn_at, self.is_drawn = time.monotonic(), done < total
        bar = "#" * (BAR_COLUMNS * done // total)
        line = f"\r{file!r}  [{bar:{BAR_COLUMNS}}]  {done >> 20}/{total >> 20} MiB"
        print(line, end="" if self.is_drawn else "\n", file=sys.stderr, flush=True)
