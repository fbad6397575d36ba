//! The framing on every socket: one JSON message a line, with descriptors beside it.

use std::collections::VecDeque;
use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, ReturnFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags,
};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most descriptors that one message carries, or that may wait to be claimed.
pub const MAX_FDS: usize = 64;

const SMALL: usize = 8 << 10;

/// A line that ran past the limit. The rest of it is dropped as it arrives.
#[derive(Debug, PartialEq, Eq)]
pub struct TooLong;

/// The receiving side. Descriptors queue in the order sent, and each message says how many are its.
pub struct Inbox {
    buffer: Vec<u8>,
    /// The unread bytes are `start..end`, and `start..scanned` holds no newline.
    start: usize,
    scanned: usize,
    end: usize,
    dropping: bool,
    limit: usize,
    fds: VecDeque<OwnedFd>,
}

impl Inbox {
    pub fn new(limit: usize) -> Self {
        Self {
            buffer: Vec::new(),
            start: 0,
            scanned: 0,
            end: 0,
            dropping: false,
            limit,
            fds: VecDeque::new(),
        }
    }

    /// Reads once. Says how many bytes came (0 at the end), and whether more may be waiting.
    pub fn fill(&mut self, socket: impl AsFd) -> io::Result<(usize, bool)> {
        self.make_room();
        // Room for all that the kernel lets one message carry, as it closes what does not fit.
        let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(253))];
        let mut control = RecvAncillaryBuffer::new(&mut space);
        let room = &mut self.buffer[self.end..];
        let wanted = room.len();
        let got = rustix::io::retry_on_intr(|| {
            rustix::net::recvmsg(
                &socket,
                &mut [IoSliceMut::new(room)],
                &mut control,
                RecvFlags::CMSG_CLOEXEC,
            )
        })?;
        let queued = self.fds.len();
        for message in control.drain() {
            if let RecvAncillaryMessage::ScmRights(fds) = message {
                self.fds.extend(fds);
            }
        }
        if got.flags.contains(ReturnFlags::CTRUNC) || self.fds.len() > 4 * MAX_FDS {
            return Err(io::Error::other("too many descriptors"));
        }
        self.end += got.bytes;
        // The kernel cuts a read short after a message that carries descriptors.
        Ok((got.bytes, got.bytes == wanted || self.fds.len() > queued))
    }

    fn make_room(&mut self) {
        if self.start > 0 {
            self.buffer.copy_within(self.start..self.end, 0);
            (self.scanned, self.end, self.start) =
                (self.scanned - self.start, self.end - self.start, 0);
        }
        if self.end == 0 && self.buffer.len() > 32 * SMALL {
            self.buffer = Vec::new();
        }
        if self.end == self.buffer.len() {
            self.buffer.resize(SMALL.max(2 * self.end), 0);
        }
    }

    /// The next whole line, without its newline.
    pub fn line(&mut self) -> Option<Result<&[u8], TooLong>> {
        loop {
            let newline = memchr::memchr(b'\n', &self.buffer[self.scanned..self.end])
                .map(|at| self.scanned + at);
            let line = self.start..newline.unwrap_or(self.end);
            self.scanned = newline.map_or(self.end, |at| at + 1);
            if !self.dropping && line.len() <= self.limit {
                self.start = newline? + 1;
                return Some(Ok(&self.buffer[line]));
            }
            self.start = self.scanned;
            if !std::mem::replace(&mut self.dropping, newline.is_none()) {
                return Some(Err(TooLong));
            }
            newline?;
        }
    }

    /// Ends a last line that came without its newline.
    pub fn close(&mut self) {
        self.make_room();
        self.buffer[self.end] = b'\n';
        self.end += 1;
    }

    /// The next `count` descriptors, if that many came.
    pub fn take_fds(&mut self, count: usize) -> Option<Vec<OwnedFd>> {
        (count <= self.fds.len()).then(|| self.fds.drain(..count).collect())
    }

    /// Takes out the descriptors that are not pipes.
    pub fn sift(&mut self) -> Vec<OwnedFd> {
        let (pipes, others): (Vec<_>, _) = self
            .fds
            .drain(..)
            .partition(|fd| rustix::pipe::fcntl_getpipe_size(fd).is_ok());
        self.fds = pipes.into();
        others
    }

    /// The next message that has arrived whole.
    pub fn message<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let Some(line) = self.line() else {
            return Ok(None);
        };
        Ok(Some(serde_json::from_slice(line.map_err(|_| {
            io::Error::other("the message is too long")
        })?)?))
    }

    /// Waits for a message on a blocking socket.
    pub fn receive<T: DeserializeOwned>(&mut self, socket: impl AsFd) -> io::Result<T> {
        loop {
            if let Some(message) = self.message()? {
                return Ok(message);
            }
            // Waiting in the read itself would also be woken each time the peer reads.
            _ = poll(&mut [PollFd::new(&socket, PollFlags::IN)], None);
            if self.fill(&socket)?.0 == 0 {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "the other side closed the connection",
                ));
            }
        }
    }
}

pub fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let mut line = Vec::with_capacity(1024);
    serde_json::to_writer(&mut line, message)?;
    line.push(b'\n');
    Ok(line)
}

/// Writes once. If any bytes went, so did the descriptors.
pub fn send_some(socket: impl AsFd, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors"));
    }
    Ok(rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(
            &socket,
            &[IoSlice::new(bytes)],
            &mut control,
            SendFlags::NOSIGNAL,
        )
    })?)
}

/// Sends a whole message on a blocking socket.
pub fn send(socket: impl AsFd, message: &impl Serialize, mut fds: &[BorrowedFd]) -> io::Result<()> {
    let line = encode(message)?;
    let mut rest = &line[..];
    while !rest.is_empty() {
        rest = &rest[send_some(&socket, rest, std::mem::take(&mut fds))?..];
    }
    Ok(())
}
