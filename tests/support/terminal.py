"""An interactive shell on a pseudo-terminal, driven as a person would."""

import fcntl
import os
import select
import struct
import termios
import time

from support.world import PATIENCE


class Terminal:
    def __init__(self, world):
        self.master, slave = os.openpty()
        world.cleanup.callback(os.close, self.master)
        os.fchown(slave, world.uid, -1)
        self.resize(24, 200)
        shell = ["setsid", "--ctty", "bash", "--norc", "--noediting", "-i"]
        world.start(shell, stdin=slave, stdout=slave, stderr=slave, env={"PS1": "host$ ", "TERM": "xterm"})
        os.close(slave)
        self.unread = ""
        self.expect("host$ ")

    def resize(self, rows, columns):
        fcntl.ioctl(self.master, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def type(self, text):
        os.write(self.master, text.encode())

    def expect(self, text):
        """Returns what came before it."""
        deadline = time.monotonic() + PATIENCE / 3
        while text not in self.unread:
            assert time.monotonic() < deadline, f"{text!r} is not in {self.unread!r}"
            if select.select([self.master], [], [], 0.1)[0]:
                self.unread += os.read(self.master, 65536).decode(errors="replace")
        before, self.unread = self.unread.split(text, 1)
        return before

    def command(self, line):
        self.type(line + "\n")
        self.expect("\n")
        return self.expect("host$ ")
