//! The command's connection during a run. Sending never blocks, so a supervisor that has stopped
//! reading cannot keep the command from its signals and its timeout.

use std::collections::VecDeque;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;

use pinfold_client::protocol::Call;
use pinfold_client::{Client, ClientError, Incoming, Outgoing};
use rustix::event::{PollFd, PollFlags};

/// With this many bytes waiting, the keyboard is left unread.
const MOST_UNSENT: usize = 1 << 20;

pub struct Connection {
    client: Client,
    unsent: VecDeque<u8>,
    /// They go with the next bytes, which is never later than their own message.
    descriptors: Vec<OwnedFd>,
}

impl Connection {
    pub fn over(socket: UnixStream) -> io::Result<Self> {
        socket.set_nonblocking(true)?;
        Ok(Self {
            client: Client::over(socket),
            unsent: VecDeque::new(),
            descriptors: Vec::new(),
        })
    }

    /// A call without an id gets no answer.
    pub fn send(
        &mut self,
        id: Option<u64>,
        call: &impl Call,
        descriptors: Vec<OwnedFd>,
    ) -> io::Result<()> {
        self.unsent.extend(Outgoing::new(id, call).line()?);
        self.descriptors.extend(descriptors);
        self.flush()
    }

    pub fn notify(&mut self, call: &impl Call) -> io::Result<()> {
        self.send(None, call, Vec::new())
    }

    /// Sends what the socket has room for.
    pub fn flush(&mut self) -> io::Result<()> {
        while !self.unsent.is_empty() {
            let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
            let bytes = self.unsent.as_slices().0;
            match self.client.send_some(bytes, &descriptors) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => break,
                sent => drop(self.unsent.drain(..sent?)),
            }
            self.descriptors.clear();
        }
        Ok(())
    }

    pub fn has_room(&self) -> bool {
        self.unsent.len() < MOST_UNSENT
    }

    pub fn awaited(&self) -> PollFd<'_> {
        let mut flags = PollFlags::IN;
        flags.set(PollFlags::OUT, !self.unsent.is_empty());
        PollFd::new(&self.client, flags)
    }

    /// Reads once, if anything has come.
    pub fn fill(&mut self) -> Result<(), ClientError> {
        match self.client.fill() {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(()),
            filled => Ok(filled?),
        }
    }

    pub fn arrived(&mut self) -> io::Result<Option<Incoming>> {
        self.client.arrived()
    }
}
