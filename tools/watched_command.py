"""Runs a command on a terminal of its own, and notes how long its user would wait and how much memory it takes."""

import fcntl
import os
import re
import struct
import subprocess
import sys
import termios
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import pairwise

# Millrace turns line wrapping off and on again around its status line, which is how to recognize one.
STATUS_LINE = re.compile(r"\x1b\[\?7l.*?\x1b\[\?7h")
CONTROL = re.compile(r"\x1b\[[?\d;]*[a-zA-Z]|\x1b[DM78]|\r")


class CommandFailed(Exception):
    """The message says what went wrong, and ends with what the terminal showed."""


def longest_gap_seconds(start_seconds: float, moments_seconds: Sequence[float], end_seconds: float) -> float:
    within = [moment for moment in moments_seconds if start_seconds < moment < end_seconds]
    return max(later - earlier for earlier, later in pairwise([start_seconds, *within, end_seconds]))


class WatchedCommand:
    def __init__(self, words: Sequence[str], environment: Mapping[str, str]) -> None:
        self.keyboard, device = os.openpty()
        fcntl.ioctl(device, termios.TIOCSWINSZ, struct.pack("4H", 24, 120, 0, 0))
        self.output = b""
        self.output_seconds: list[float] = []
        self.peak_bytes = 0
        self.end_seconds: float | None = None
        self.changed = threading.Condition()
        self.start_seconds = time.monotonic()
        self.process = subprocess.Popen(
            words,
            stdin=device,
            stdout=device,
            stderr=device,
            env={**environment, "TERM": "xterm"},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )
        os.close(device)
        self.watcher = threading.Thread(target=self.watch)
        self.watcher.start()

    def __enter__(self) -> "WatchedCommand":
        return self

    def __exit__(self, *_: object) -> None:
        if self.end_seconds is None:
            self.process.kill()
        self.watcher.join()
        os.close(self.keyboard)

    def read(self) -> bytes:
        try:
            return os.read(self.keyboard, 1 << 16)
        except OSError:  # Linux's way to say that the command has closed the terminal.
            return b""

    def watch(self) -> None:
        while piece := self.read():
            with self.changed:
                self.output += piece
                if CONTROL.sub("", piece.decode(errors="replace")).strip():
                    self.output_seconds.append(time.monotonic())
                self.changed.notify_all()
        _, status, usage = os.wait4(self.process.pid, 0)
        with self.changed:
            self.process.returncode = os.waitstatus_to_exitcode(status)
            self.peak_bytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
            self.end_seconds = time.monotonic()
            self.changed.notify_all()

    def text(self) -> str:
        """What stays on the screen."""
        return CONTROL.sub("", STATUS_LINE.sub("", self.output.decode(errors="replace")))

    def require(self, holds: object, complaint: str) -> None:
        if not holds:
            raise CommandFailed(f"{complaint}. Its terminal showed:\n{self.text()}")

    def wait_until(self, condition: Callable[[], object], what: str) -> float:
        """Waits until the condition holds, and returns that time. It fails if the command ends first."""
        with self.changed:
            self.changed.wait_for(lambda: condition() or self.end_seconds is not None)
            self.require(condition(), f"it ended with status {self.process.returncode} before {what}")
        return time.monotonic()

    def type(self, keys: str) -> None:
        os.write(self.keyboard, keys.encode())

    def finish(self) -> float:
        """Waits for a successful end, and returns when it came."""
        end_seconds = self.wait_until(lambda: self.end_seconds, "its end")
        self.require(self.process.returncode == 0, f"it ended with status {self.process.returncode}")
        return end_seconds
