//! Talks to a Pinfold supervisor.
//!
//! ```no_run
//! use pinfold_client::{Client, protocol::Run};
//!
//! let mut client = Client::connect("/run/pinfold/pinfold.sock")?;
//! let argv = vec!["git".into(), "status".into()];
//! let done = client.call(&Run { space: Some("work".into()), argv, ..Run::default() })?;
//! println!("{}", done.stdout);
//! # Ok::<(), pinfold_client::ClientError>(())
//! ```
#![forbid(unsafe_code)]

pub use pinfold_protocol::api as protocol;

use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;

use pinfold_protocol::wire::Inbox;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use crate::protocol::{Call, Error};

#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The supervisor answered with an error.
    #[error(transparent)]
    Refused(#[from] Error),
    #[error("lost the supervisor: {0}")]
    Io(io::Error),
}

impl From<io::Error> for ClientError {
    fn from(error: io::Error) -> Self {
        Self::Io(error)
    }
}

/// An answer, or a notification about a call in progress.
#[derive(Debug, Deserialize)]
pub struct Incoming {
    pub id: Option<u64>,
    pub method: Option<String>,
    params: Option<Box<RawValue>>,
    result: Option<Box<RawValue>>,
    error: Option<Error>,
}

impl Incoming {
    /// The result of an answer, or the parameters of a notification.
    pub fn body<T: DeserializeOwned>(self) -> Result<T, ClientError> {
        if let Some(error) = self.error {
            return Err(error.into());
        }
        let body = self.result.or(self.params);
        Ok(
            serde_json::from_str(body.as_deref().map_or("null", RawValue::get))
                .map_err(io::Error::from)?,
        )
    }
}

/// One connection, with one call in progress at a time.
pub struct Client {
    socket: UnixStream,
    inbox: Inbox,
    last_id: u64,
}

/// A call as it goes over the socket.
#[derive(Serialize)]
pub struct Outgoing<'a, C> {
    jsonrpc: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<u64>,
    method: &'static str,
    params: &'a C,
}

impl<'a, C: Call> Outgoing<'a, C> {
    pub fn new(id: Option<u64>, params: &'a C) -> Self {
        Self {
            jsonrpc: "2.0",
            id,
            method: C::METHOD,
            params,
        }
    }

    /// The bytes to send, for [`Client::send_some`].
    pub fn line(&self) -> io::Result<Vec<u8>> {
        pinfold_protocol::wire::encode(self)
    }
}

impl Client {
    pub fn connect(socket: impl AsRef<Path>) -> io::Result<Self> {
        UnixStream::connect(socket).map(Self::over)
    }

    pub fn over(socket: UnixStream) -> Self {
        Self {
            socket,
            inbox: Inbox::new(usize::MAX),
            last_id: 0,
        }
    }

    pub fn call<C: Call>(&mut self, call: &C) -> Result<C::Answer, ClientError> {
        self.call_with(call, |_| Ok(()))
    }

    /// Calls, and hands each notification that comes before the answer to `notified`.
    pub fn call_with<C: Call>(
        &mut self,
        call: &C,
        mut notified: impl FnMut(Incoming) -> Result<(), ClientError>,
    ) -> Result<C::Answer, ClientError> {
        self.begin(call, &[])?;
        loop {
            let incoming = self.receive()?;
            if incoming.method.is_none() {
                return incoming.body();
            }
            notified(incoming)?;
        }
    }

    /// Sends a call and returns its id. Read what follows with [`Self::fill`] and [`Self::arrived`].
    pub fn begin<C: Call>(&mut self, call: &C, fds: &[BorrowedFd]) -> io::Result<u64> {
        self.last_id += 1;
        self.send(Some(self.last_id), call, fds)
            .map(|()| self.last_id)
    }

    /// Sends a call that gets no answer.
    pub fn notify<C: Call>(&self, call: &C, fds: &[BorrowedFd]) -> io::Result<()> {
        self.send(None, call, fds)
    }

    fn send<C: Call>(&self, id: Option<u64>, params: &C, fds: &[BorrowedFd]) -> io::Result<()> {
        match pinfold_protocol::wire::send(&self.socket, &Outgoing::new(id, params), fds) {
            // A supervisor that turns a connection away says why first, and that is still to be read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
            sent => sent,
        }
    }

    /// Writes once, for a caller that has made the socket non-blocking. Returns how many bytes it is
    /// done with. The descriptors go with the first of them.
    pub fn send_some(&self, bytes: &[u8], fds: &[BorrowedFd]) -> io::Result<usize> {
        match pinfold_protocol::wire::send_some(&self.socket, bytes, fds) {
            // The supervisor's reason for closing is still to be read.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(bytes.len()),
            sent => sent,
        }
    }

    /// Waits for the next answer or notification.
    pub fn receive(&mut self) -> Result<Incoming, ClientError> {
        Ok(self.inbox.receive(&self.socket)?)
    }

    /// Waits for the answer to a call that brings no notification, and parses it in one pass.
    pub fn answer<T: DeserializeOwned>(&mut self) -> Result<T, ClientError> {
        #[derive(Deserialize)]
        struct Answer<T> {
            result: Option<T>,
            error: Option<Error>,
        }
        let Answer { result, error } = self.inbox.receive(&self.socket)?;
        result.ok_or_else(|| error.map_or(io::Error::other("it sent no result").into(), Into::into))
    }

    /// Reads once from the socket.
    pub fn fill(&mut self) -> io::Result<()> {
        match self.inbox.fill(&self.socket)?.0 {
            0 => Err(io::Error::new(
                io::ErrorKind::UnexpectedEof,
                "it closed the connection",
            )),
            _ => Ok(()),
        }
    }

    pub fn arrived(&mut self) -> io::Result<Option<Incoming>> {
        self.inbox.message()
    }
}

impl AsFd for Client {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}
