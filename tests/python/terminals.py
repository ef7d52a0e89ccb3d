"""Programs on a pseudo-terminal, and what its screen then shows."""

import codecs
import fcntl
import os
import re
import select
import struct
import subprocess
import termios
import unicodedata

from daemons import wait_until


def width(text):
    return sum(
        0 if unicodedata.combining(letter) else 1 + (unicodedata.east_asian_width(letter) in "WF")
        for letter in text
    )


class Terminal:
    """A context manager that kills the program at its end."""

    def __init__(self, command, columns=80, rows=24, cwd=None, **environment):
        self.master, self.slave = os.openpty()
        self.resize(columns, rows)
        self.modes = termios.tcgetattr(self.slave)
        self.output = ""
        self.decoder = codecs.getincrementaldecoder("utf-8")()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *command],
            stdin=self.slave,
            stdout=self.slave,
            stderr=self.slave,
            cwd=cwd,
            env=os.environ | {"TERM": "xterm", "LC_ALL": "C.UTF-8", "NO_COLOR": ""} | environment,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, columns, rows):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))
        self.rows = rows

    def type(self, keys):
        os.write(self.master, keys.encode())

    def read(self):
        while select.select([self.master], [], [], 0)[0]:
            self.output += self.decoder.decode(os.read(self.master, 1 << 16))
        return self.output

    def screen(self):
        """The last whole frame of a program that draws each of its lines in place."""
        frames = self.read().split("\x1b[1H")[1:]
        whole = [frame for frame in frames if f"\x1b[{self.rows}H" in frame]
        lines = re.split(r"\x1b\[\d+H", whole[-1]) if whole else []
        return [re.sub(r"\x1b\[[?\d;]*[mKhl]", "", line) for line in lines]

    def shows(self, pattern):
        """Waits for a frame with this in it."""

        def matching():
            lines = self.screen()
            return len(lines) == self.rows and re.search(pattern, "\n".join(lines)) and lines

        return wait_until(matching, f"{pattern} on the screen")

    def ends(self):
        """The exit status, once it has checked that the terminal is as it was."""
        wait_until(lambda: self.read() is not None and self.process.poll() is not None, "its end")
        assert not re.search("Sanitizer|runtime error", self.read()), self.output
        assert termios.tcgetattr(self.slave) == self.modes
        return self.process.returncode
