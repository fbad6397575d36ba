//! Joins the caller's standard streams to pipes, the only descriptors that may enter a cell.
//!
//! A stream is relayed even when it is a pipe already. A tool could otherwise open it the other way,
//! and write into a shell's script; and a background process would keep `$(...)` from returning.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use anyhow::Result;
use pinfold_client::protocol::Attach;
use rustix::buffer::spare_capacity;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::fs::{FileType, SeekFrom, Stat};
use rustix::io::{Errno, ioctl_fionread};
use rustix::net::{SendFlags, send};
use rustix::pipe::{PipeFlags, SpliceFlags, fcntl_setpipe_size, pipe_with, splice, tee};
use rustix::stdio::{stderr, stdin, stdout};

use super::terminal::Screen;

const PAGE: usize = 4096;
const USUAL_PIPE: usize = 64 << 10;
const LARGE_PIPE: usize = 1 << 20;

pub struct Plumbing {
    pub stdio: [Attach; 3],
    pub passed: Vec<OwnedFd>,
    pub relays: Vec<Relay>,
    pub screen: Option<Screen>,
}

impl Plumbing {
    pub fn new() -> Result<Self> {
        let mut plumbing = Self {
            stdio: [Attach::Descriptor; 3],
            passed: Vec::new(),
            relays: Vec::new(),
            screen: Screen::find(),
        };
        let mut last_output: Option<Stat> = None;
        for (index, host) in [stdin(), stdout(), stderr()].into_iter().enumerate() {
            let stat = rustix::fs::fstat(host)?;
            let kind = FileType::from_raw_mode(stat.st_mode);
            if kind == FileType::CharacterDevice && stat.st_rdev == rustix::fs::makedev(1, 3) {
                plumbing.stdio[index] = Attach::Null;
            } else if kind == FileType::CharacterDevice && rustix::termios::isatty(host) {
                plumbing.stdio[index] = Attach::Terminal;
            } else if let (Some(pipe), true) = (
                plumbing.passed.last(),
                last_output
                    .is_some_and(|last| (last.st_dev, last.st_ino) == (stat.st_dev, stat.st_ino)),
            ) {
                // One pipe for both keeps their order.
                plumbing.passed.push(pipe.try_clone()?);
            } else {
                let (read, write) = pipe_with(PipeFlags::CLOEXEC)?;
                let unread = (index == 0).then(|| read.try_clone()).transpose()?;
                let (ours, theirs) = if index == 0 {
                    (write, read)
                } else {
                    (read, write)
                };
                let way = match (index, kind) {
                    (0, FileType::Fifo) => fcntl_setpipe_size(&ours, PAGE).map(|_| Way::Lend(0))?,
                    (0, FileType::Socket) | (1.., FileType::RegularFile) => Way::Copy,
                    (1.., FileType::Socket) => Way::Send,
                    _ => Way::Splice,
                };
                plumbing.relays.push(Relay {
                    host,
                    pipe: Some(ours),
                    unread,
                    way,
                    moved: 0,
                    is_full: false,
                    buffer: Vec::new(),
                    has_lost: false,
                });
                plumbing.passed.push(theirs);
                last_output = (index > 0).then_some(stat);
            }
        }
        Ok(plumbing)
    }
}

pub struct Relay {
    host: BorrowedFd<'static>,
    /// Closed at the end, which the tool sees as the end of its input, or as a broken pipe.
    pipe: Option<OwnedFd>,
    /// For input: the tool's end of the pipe.
    unread: Option<OwnedFd>,
    way: Way,
    moved: usize,
    is_full: bool,
    /// What has been read, and not yet written.
    buffer: Vec<u8>,
    /// Bytes were dropped, for another reason than that their reader left.
    pub has_lost: bool,
}

#[derive(Clone, Copy)]
enum Way {
    Splice,
    /// Splicing cannot append, and would overwrite what others write to a shared file.
    Copy,
    /// Splicing to a socket blocks with the pipe locked, and then even a kill cannot end the tool.
    Send,
    /// This many bytes are in the tool's one-page pipe, and still in the caller's too. What a tool
    /// does not read so stays for the next program, as in a `while read` loop.
    Lend(usize),
}

fn is_ready(fd: BorrowedFd, flags: PollFlags) -> bool {
    poll(
        &mut [PollFd::from_borrowed_fd(fd, flags)],
        Some(&Default::default()),
    ) == Ok(1)
}

/// Takes from the caller's pipe what the tool has read of its loan.
fn consume(host: BorrowedFd, count: usize) {
    if count > 0 && is_ready(host, PollFlags::IN) {
        _ = rustix::io::read(host, &mut vec![0; count]);
    }
}

/// Waits even where the caller has made the descriptor non-blocking.
pub fn write_all(to: BorrowedFd, mut bytes: &[u8]) -> Result<(), Errno> {
    while !bytes.is_empty() {
        match rustix::io::write(to, bytes) {
            Err(Errno::AGAIN) => _ = poll(&mut [PollFd::new(&to, PollFlags::OUT)], None),
            Err(Errno::INTR) => {}
            written => bytes = &bytes[written?..],
        }
    }
    Ok(())
}

/// Sends what the socket takes without waiting. The rest stays in `buffer`.
fn send_some(from: BorrowedFd, to: BorrowedFd, buffer: &mut Vec<u8>) -> Result<usize, Errno> {
    if buffer.is_empty() {
        buffer.reserve_exact(USUAL_PIPE);
        if rustix::io::read(from, spare_capacity(buffer))? == 0 {
            return Ok(0);
        }
    }
    let sent = send(to, buffer, SendFlags::DONTWAIT | SendFlags::NOSIGNAL)?;
    buffer.drain(..sent);
    Ok(sent)
}

impl Relay {
    fn ends(&self) -> Option<(BorrowedFd<'_>, BorrowedFd<'_>)> {
        let pipe = self.pipe.as_ref()?.as_fd();
        Some(if self.unread.is_some() {
            (self.host, pipe)
        } else {
            (pipe, self.host)
        })
    }

    pub fn awaited(&self) -> Option<PollFd<'_>> {
        let (from, to) = self.ends()?;
        Some(if self.is_full {
            PollFd::from_borrowed_fd(to, PollFlags::OUT)
        } else {
            PollFd::from_borrowed_fd(from, PollFlags::IN)
        })
    }

    /// Call it when what [`Self::awaited`] gave is ready. Returns how many bytes it moved.
    pub fn step(&mut self) -> usize {
        let mut buffer = std::mem::take(&mut self.buffer);
        let Some((from, to)) = self.ends() else {
            return 0;
        };
        let moved = match self.way {
            Way::Lend(0) => tee(from, to, PAGE, SpliceFlags::NONBLOCK),
            Way::Lend(read) => {
                consume(from, read);
                (self.way, self.is_full) = (Way::Lend(0), false);
                return self.count(read);
            }
            Way::Splice => splice(from, None, to, None, LARGE_PIPE, SpliceFlags::NONBLOCK),
            Way::Copy if is_ready(from, PollFlags::IN) && is_ready(to, PollFlags::OUT) => {
                // All of the output at once, as a cut could tear a write that others append between.
                buffer.reserve_exact(if self.unread.is_some() {
                    PAGE
                } else {
                    LARGE_PIPE
                });
                rustix::io::read(from, spare_capacity(&mut buffer))
                    .and_then(|count| write_all(to, buffer.drain(..).as_slice()).map(|()| count))
            }
            Way::Send if !buffer.is_empty() || is_ready(from, PollFlags::IN) => {
                send_some(from, to, &mut buffer)
            }
            Way::Copy | Way::Send => Err(Errno::AGAIN),
        };
        self.buffer = buffer;
        match moved {
            Ok(count @ 1..) if matches!(self.way, Way::Lend(_)) => {
                (self.way, self.is_full) = (Way::Lend(count), true)
            }
            Ok(count @ 1..) => {
                self.is_full = !self.buffer.is_empty();
                return self.count(count);
            }
            // Some devices cannot be spliced.
            Err(Errno::INVAL) if matches!(self.way, Way::Splice) => self.way = Way::Copy,
            // One side was ready, so it is the other's turn to be waited for.
            Err(Errno::AGAIN) => self.is_full = !self.is_full || !self.buffer.is_empty(),
            Ok(0) | Err(Errno::PIPE | Errno::CONNRESET) => self.pipe = None,
            Err(errno) => {
                crate::output::remark(format_args!("cannot relay a standard stream: {errno}"));
                (self.pipe, self.has_lost) = (None, true);
            }
        }
        0
    }

    /// A stream that has carried this much is likely to carry more, and gets the fastest way.
    fn count(&mut self, bytes: usize) -> usize {
        if (self.moved..self.moved + bytes).contains(&USUAL_PIPE) {
            self.ends().inspect(|(from, to)| {
                _ = [from, to].map(|pipe| fcntl_setpipe_size(pipe, LARGE_PIPE))
            });
            self.way = if let Way::Lend(_) = self.way {
                Way::Splice
            } else {
                self.way
            };
        }
        self.moved += bytes;
        bytes
    }

    /// After the run. Returns the pipe, if a background process may still write to it.
    pub fn finish(&mut self) -> Option<OwnedFd> {
        if let Some(unread) = &self.unread {
            // As without Pinfold, the next program reads on from where the tool stopped.
            let unread = ioctl_fionread(unread).ok()? as usize;
            match self.way {
                Way::Lend(lent) => consume(self.host, lent.saturating_sub(unread)),
                _ => {
                    _ = rustix::fs::seek(
                        self.host,
                        SeekFrom::Current(-(unread.min(self.moved) as i64)),
                    )
                }
            }
            return None;
        }
        let mut left = ioctl_fionread(self.pipe.as_ref()?).ok()? as usize + self.buffer.len();
        while left > 0 {
            _ = poll(&mut [self.awaited()?], None);
            left = left.saturating_sub(self.step());
        }
        let has_writer = |pipe: &OwnedFd| {
            let mut fds = [PollFd::new(pipe, PollFlags::IN)];
            poll(&mut fds, Some(&Default::default())).is_ok()
                && !fds[0].revents().contains(PollFlags::HUP)
        };
        self.pipe.take().filter(has_writer)
    }
}
