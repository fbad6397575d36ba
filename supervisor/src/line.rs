//! The wire's framing on a socket that the runtime drives.

use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_protocol::wire::Inbox;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::Mutex;

use crate::sys;

pub struct Line {
    socket: AsyncFd<OwnedFd>,
    /// Held for a whole message, so that two never interleave.
    writing: Mutex<()>,
}

impl Line {
    pub fn new(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        // Waiting to write is rare, and would wake the runtime each time the peer reads.
        Ok(Self {
            socket: sys::watch(socket.into(), Interest::READABLE)?,
            writing: Mutex::new(()),
        })
    }

    /// Reads what has come. False at the end of the stream.
    pub async fn fill(&self, inbox: &mut Inbox) -> io::Result<bool> {
        loop {
            let mut ready = self.socket.readable().await?;
            if let Ok(filled) = ready.try_io(|socket| inbox.fill(socket)) {
                let (bytes, more) = filled?;
                if !more {
                    ready.clear_ready();
                }
                return Ok(bytes > 0);
            }
        }
    }

    /// Must not be cancelled midway, which would leave half a message on the socket.
    pub async fn send(&self, line: &[u8], mut fds: &[BorrowedFd<'_>]) -> io::Result<()> {
        let _turn = self.writing.lock().await;
        let (mut rest, mut waiter) = (line, None);
        while !rest.is_empty() {
            match pinfold_protocol::wire::send_some(&self.socket, rest, fds) {
                Ok(sent) => (rest, fds) = (&rest[sent..], &[]),
                Err(error) if error.kind() != io::ErrorKind::WouldBlock => return Err(error),
                Err(_) => match &waiter {
                    None => waiter = Some(self.for_writing()?),
                    Some(waiter) => waiter.writable().await?.clear_ready(),
                },
            }
        }
        Ok(())
    }

    fn for_writing(&self) -> io::Result<AsyncFd<OwnedFd>> {
        sys::watch(self.socket.get_ref().try_clone()?, Interest::WRITABLE)
    }

    /// Waits until the peer has closed its reading side too.
    pub async fn hung_up(&self) -> io::Result<()> {
        let waiter = self.for_writing()?;
        loop {
            let mut ready = waiter.writable().await?;
            if ready.ready().is_write_closed() {
                return Ok(());
            }
            ready.clear_ready();
        }
    }
}

impl AsFd for Line {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
