"""Makes a seeded sequence of file calls in an empty folder, and prints each result and the tree that is left.

Its arguments are the folder, the seed, the number of calls, and `plain` or `protected`. No path leads out of the folder.
"""

import ctypes
import errno
import fcntl
import os
import random
import socket
import stat
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

libc = ctypes.CDLL(None, use_errno=True)
libc.syscall.restype = ctypes.c_long
NUMBERS = dict(
    open=2, truncate=76, rename=82, mkdir=83, rmdir=84, creat=85, link=86, unlink=87, symlink=88, chmod=90, fchmod=91, chown=92,
    fchown=93, lchown=94, utime=132, mknod=133, setxattr=188, lsetxattr=189, fsetxattr=190, removexattr=197, lremovexattr=198,
    fremovexattr=199, utimes=235, openat=257, mkdirat=258, mknodat=259, fchownat=260, futimesat=261, unlinkat=263, renameat=264,
    linkat=265, symlinkat=266, fchmodat=268, utimensat=280, renameat2=316, openat2=437, fchmodat2=452, setxattrat=463, removexattrat=466,
)  # fmt: skip
CWD, NOFOLLOW, EMPTY, FOLLOW = -100, 0x100, 0x1000, 0x400


def call(name, *args):
    result = libc.syscall(*(ctypes.c_long(it) if isinstance(it, int) else it for it in (NUMBERS[name], *args)))
    if result < 0:
        raise OSError(ctypes.get_errno(), name)
    return result


class Sequence:
    def __init__(self, top, seed, is_plain, number):
        self.top, self.chance, self.is_plain, self.owns_process = top, random.Random(seed), is_plain, number == 0
        self.names = [b"a", b"b", b"c", b"\xff (deleted)"] if is_plain else [b"a", b"b", b".vscode", b".envrc"]
        self.start, *self.held = (os.dup2(os.open(top, os.O_PATH), 100 + 10 * number + slot) for slot in range(5))
        self.log = []

    def pick(self, *options):
        return self.chance.choice(options)

    def relative(self):
        path = b"/".join(self.pick(*self.names) for _ in range(self.pick(1, 1, 1, 1, 2, 2, 3)))
        odd = [path + b"/", path + b"/.", b"./" + path, path + b"/../" + self.names[0], path.replace(b"/", b"//"), b"", b"n" * 256, b"a/" * 2048]
        return self.pick(*odd) if self.chance.random() < 0.12 else path

    def path(self):
        starts = [self.top + b"/", b"/proc/self/root%s/" % self.top, b"/proc/thread-self/fd/%d/" % self.start, b"/dev/fd/%d/" % self.pick(*self.held)]
        if self.owns_process:
            starts += [b"", b"", b"", b"", b"/proc/self/cwd/", b"/proc/%d/cwd/" % os.getpid()]
        start, rest = self.pick(*starts), self.relative()
        return start + (rest or self.names[0]) if start else rest

    def followed(self):
        """Only for calls that follow a link at the end, as `/proc` itself is read-only in a cell."""
        if self.is_plain and self.chance.random() < 0.3:
            return self.pick(b"/proc/self/fd/%d", b"/proc/self/../self/fd/%d") % self.pick(*self.held)
        return self.path()

    def at(self):
        return self.pick((CWD, self.path()), (self.start, self.relative()), (self.pick(*self.held, 999), self.relative()))

    def mode(self):
        return self.pick(0o755, 0o755, 0o777, 0o700, 0o644, 0o500, 0o2775, 0) if self.is_plain else self.pick(0o755, 0o700)

    def opened(self, name, *args):
        slot, text = self.chance.randrange(len(self.held)), b"%d," % self.chance.randrange(1000)
        fd = call(name, *args)
        flags, found = fcntl.fcntl(fd, fcntl.F_GETFL), os.fstat(fd)
        if stat.S_ISREG(found.st_mode) and flags & 3 in (1, 2):
            os.write(fd, text)
        state = (oct(flags & (3 | os.O_APPEND | os.O_NONBLOCK | os.O_SYNC)), os.get_inheritable(fd), oct(found.st_mode))
        if self.is_plain:
            os.dup2(fd, self.held[slot])
        os.close(fd)
        return state

    def open(self):
        rare = [os.O_EXCL, os.O_TRUNC, os.O_APPEND, os.O_NOFOLLOW, os.O_CLOEXEC] + [os.O_DIRECTORY] * self.is_plain
        flags = self.pick(0, 1, 1, 2) | self.pick(0, os.O_CREAT, os.O_CREAT) | os.O_NONBLOCK | sum(it for it in rare if self.chance.random() < 0.2)
        if self.is_plain and self.chance.random() < 0.05:
            flags = os.O_TMPFILE | self.pick(0, 1, 2)
        limits = self.pick(0, 0, 2, 4, 8, 8 | 4, 16, 1) if self.is_plain else 0
        how = struct.pack("QQQ", flags, self.mode() if flags & os.O_CREAT else 0, limits)
        ways = [("open", self.path() if flags & (os.O_EXCL | os.O_NOFOLLOW) else self.followed(), flags, self.mode()), ("openat", *self.at(), flags, self.mode()), ("openat2", self.start, self.relative(), how, 24)]
        ways += [("openat2", *self.at(), how, 24)] * (limits in (0, 2, 4))
        return self.opened, *self.pick(*ways)

    def other(self):
        path, at, mode, fd = self.path, self.at, self.mode, self.pick(*self.held)
        target = self.pick(self.pick(*self.names), self.top + b"/" + self.pick(*self.names), self.names[0] + b"/" + self.names[1], b"")
        ways = 3 * [("mkdir", path(), mode()), ("mkdirat", *at(), mode()), ("rename", path(), path()), ("renameat", *at(), *at())]
        ways += 2 * [("unlink", path()), ("rmdir", path()), ("unlinkat", *at(), self.pick(0, 0, 0x200, 0x200, 1))]
        ways += [("symlink", target, path()), ("symlinkat", target, *at()), ("chmod", self.followed(), mode()), ("fchmodat", *at(), mode())]
        ways += [("truncate", self.followed(), self.pick(0, 2, 9, -1)), ("renameat2", *at(), *at(), 1), ("mknodat", *at(), mode(), 0)]
        if self.is_plain:
            flag, times, name = self.pick(0, NOFOLLOW, EMPTY, 2), struct.pack("qqqq", 1, 2, 3, self.pick(4, 10**6, 10**9)), self.pick(b"user.a", b"user.b", b"x", b"")
            owner, value = self.pick(-1, os.getuid(), 12345), ctypes.create_string_buffer(b"value")
            self.keep = value
            ways += 2 * [("link", path(), path()), ("linkat", *at(), *at(), self.pick(0, FOLLOW, FOLLOW, 1)), ("renameat2", *at(), *at(), self.pick(2, 2, 3))]
            ways += [("linkat", CWD, self.followed(), *at(), FOLLOW)]
            ways += [("mknod", path(), self.pick(stat.S_IFIFO, stat.S_IFREG, stat.S_IFSOCK, stat.S_IFDIR) | mode(), 0)]
            ways += [("fchmod", fd, mode()), ("fchmodat2", *at(), mode(), flag), ("chown", self.followed(), owner, -1), ("lchown", path(), -1, os.getgid())]
            ways += [("fchown", fd, owner, -1), ("fchownat", *at(), owner, -1, flag), ("utime", path(), self.pick(None, times))]
            ways += [("utimes", self.followed(), times), ("futimesat", *at(), times), ("utimensat", *at(), self.pick(None, times), flag & ~2)]
            ways += [(self.pick("setxattr", "lsetxattr"), path(), name, b"value", 5, self.pick(0, 1, 2)), ("fsetxattr", fd, name, b"v", 1, 0)]
            ways += [(self.pick("removexattr", "lremovexattr"), path(), name), ("fremovexattr", fd, name)]
            ways += [("setxattrat", self.start, self.names[0], flag & NOFOLLOW, b"user.a", struct.pack("QII", ctypes.addressof(value), 3, 0), 16)]
            ways += [("removexattrat", self.start, self.names[0], flag & NOFOLLOW, b"user.a")]
        return call, *self.pick(*ways)

    def creat(self, path, mode):
        """It would wait at a FIFO."""
        return "FIFO" if os.path.exists(path) and stat.S_ISFIFO(os.stat(path).st_mode) else self.opened("creat", path, mode)

    def bind(self, path):
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind(path)
            return os.fsencode(listener.getsockname()) == path

    def next(self):
        kind = self.chance.random()
        if kind < 0.3:
            return self.open()
        if kind < 0.32:
            return self.creat, self.path(), self.mode()
        if kind < 0.36:
            return self.reset, self.pick(*self.names)
        if kind < 0.38 and self.owns_process:
            return self.pick((os.chdir, self.pick(self.top, self.top, self.names[0] if self.is_plain else self.top)), (os.umask, self.pick(0o22, 0o77, 0o2, 0)))
        if kind < 0.39 and self.owns_process and self.is_plain:
            return self.bind, self.pick(*self.names)
        return self.other()

    def reset(self, name):
        """Keeps the tree from filling up with what cannot be entered."""
        os.chmod(self.top, 0o755)
        path = os.path.join(self.top, name)
        if not os.path.islink(path):
            os.chmod(path, 0o755)

    def step(self):
        function, *args = self.next()
        try:
            result = function(*args)
        except OSError as error:
            result = errno.errorcode[error.errno]
        shown = [it.replace(self.top, b"TOP").replace(b"/%d/cwd" % os.getpid(), b"/PID/cwd")[:60] if isinstance(it, bytes) else it for it in args]
        self.log.append(f"{shown[:4] if args[:1] == ['setxattrat'] else shown} {result}")

    def tree(self, path):
        found = os.lstat(path)
        line = [path.replace(self.top, b"TOP"), oct(found.st_mode), found.st_nlink * self.is_plain]
        if stat.S_ISLNK(found.st_mode):
            line.append(os.readlink(path).replace(self.top, b"TOP"))
        elif stat.S_ISREG(found.st_mode) or stat.S_ISDIR(found.st_mode):
            os.chmod(path, 0o700)
            line += [sorted((name, os.getxattr(path, name)) for name in os.listxattr(path)), found.st_mtime_ns * (found.st_mtime < 10)]
        if stat.S_ISREG(found.st_mode):
            with open(path, "rb") as file:
                line.append(file.read())
        self.log.append(f"tree {line}")
        for name in sorted(os.listdir(path)) if stat.S_ISDIR(found.st_mode) else []:
            self.tree(os.path.join(path, name))


def main(folder, seed, count, kind):
    tops = [os.fsencode(os.path.abspath(f"{folder}/{number}")) for number in range(4)]
    for top in tops:
        os.makedirs(top)
    os.chdir(tops[0])
    first, *others = (Sequence(top, f"{seed}-{number}", kind == "plain", number) for number, top in enumerate(tops))
    # The first takes turns on several threads, and changes the folder and the umask that they share.
    threads = [ThreadPoolExecutor(1) for _ in range(3)]
    for number in range(int(count)):
        threads[number % 3].submit(first.step).result() if number % 4 else first.step()
    os.umask(0o22)
    for done in [thread.submit(lambda it: [it.step() for _ in range(int(count))], it) for thread, it in zip(threads, others, strict=True)]:
        done.result()
    for sequence in first, *others:
        sequence.tree(sequence.top)
        print(*sequence.log, sep="\n")


main(*sys.argv[1:])
