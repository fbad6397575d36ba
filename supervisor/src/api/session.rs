//! One caller, and what they may touch.

use std::collections::HashMap;
use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use parking_lot::Mutex;
use pinfold_policy::OsText;
use pinfold_policy::host::Identity;
use pinfold_protocol::api::{Code, Error};
use rustix::event::{PollFd, PollFlags, poll};
use serde::Serialize;
use serde_json::Value;
use tokio_util::sync::CancellationToken;

use crate::line::Line;
use crate::run::Remote;
use crate::store::StoredSpace;
use crate::{Supervisor, accounts};

pub struct Session {
    pub supervisor: Arc<Supervisor>,
    pub user: Identity,
    pub pid: i32,
    /// For a caller inside a cell: its space, the only one that it may name.
    pub(super) bound: Option<i64>,
    pub(super) line: Line,
    /// By the id of the `run` call.
    pub(super) runs: Mutex<HashMap<Value, Remote>>,
    pub gone: CancellationToken,
}

#[derive(Serialize)]
struct Notification<'a, P> {
    jsonrpc: &'static str,
    method: &'static str,
    params: &'a P,
}

impl Session {
    pub(super) fn new(
        supervisor: &Arc<Supervisor>,
        socket: UnixStream,
        user: Identity,
        pid: i32,
        bound: Option<i64>,
    ) -> io::Result<Arc<Self>> {
        // The kernel would otherwise drop such a byte, and close any descriptor with it, as it is read past.
        rustix::net::sockopt::set_socket_oobinline(&socket, true)?;
        let (supervisor, line) = (supervisor.clone(), Line::new(socket)?);
        Ok(Arc::new(Self {
            supervisor,
            user,
            pid,
            bound,
            line,
            runs: Mutex::default(),
            gone: CancellationToken::new(),
        }))
    }

    pub(super) async fn send(&self, line: &[u8]) {
        if self.line.send(line, &[]).await.is_err() {
            self.gone.cancel();
        }
    }

    pub async fn notify(&self, method: &'static str, params: &impl Serialize) {
        match pinfold_protocol::wire::encode(&Notification {
            jsonrpc: "2.0",
            method,
            params,
        }) {
            Ok(line) => self.send(&line).await,
            Err(_) => self.gone.cancel(),
        }
    }

    pub fn has_hung_up(&self) -> bool {
        poll(
            &mut [PollFd::new(&self.line, PollFlags::empty())],
            Some(&Default::default()),
        ) == Ok(1)
    }

    /// Root, or the one user of a supervisor that is not root's.
    pub(super) fn is_administrator(&self) -> bool {
        self.bound.is_none() && self.user.uid == rustix::process::getuid().as_raw()
    }

    /// Whose spaces and approvals the caller sees. `None` is everyone's.
    pub(super) fn as_operator(&self) -> Option<u32> {
        (!self.is_administrator()).then_some(self.user.uid)
    }

    /// Whose events the caller sees. `None` is everyone's.
    pub(super) fn as_reader(&self) -> Option<u32> {
        self.as_operator()
            .filter(|_| !self.supervisor.settings().is_auditor(&self.user))
    }

    /// Whom a run is for. In another's space, the administrator runs as its owner.
    pub fn identity_in<'a>(&'a self, space: Option<&'a StoredSpace>) -> &'a Identity {
        space
            .map(|space| &space.definition.owner)
            .filter(|owner| owner.uid != self.user.uid)
            .unwrap_or(&self.user)
    }

    pub fn space(&self, name: &str) -> Result<StoredSpace, Error> {
        let store = &self.supervisor.store;
        let Some((user, name)) = name.split_once('/') else {
            return store.space(self.user.uid, name);
        };
        if !self.is_administrator() {
            return Err(
                Code::FORBIDDEN.because("only the administrator may name a space as USER/NAME")
            );
        }
        store.space(
            accounts::uid_of(user).ok_or_else(|| {
                Code::NOT_FOUND.because(format_args!("there is no user {user:?}"))
            })?,
            name,
        )
    }

    /// The space of a call that names either one or a worktree.
    pub fn space_or_worktree(
        &self,
        space: Option<&str>,
        worktree: Option<&OsText>,
    ) -> Result<Option<StoredSpace>, Error> {
        match (space, worktree) {
            (Some(name), None) => self.space(name).map(Some),
            (None, Some(worktree)) if worktree.as_bytes().len() >= libc::PATH_MAX as usize => {
                Err(Code::INVALID_PARAMS.because("worktree: it is longer than a path can be"))
            }
            (None, Some(worktree)) if worktree.is_absolute() => Ok(None),
            (None, Some(worktree)) => Err(Code::INVALID_PARAMS
                .because(format_args!("worktree: {worktree} is not an absolute path"))),
            _ => Err(Code::INVALID_PARAMS.because("give either a space or a worktree")),
        }
    }

    /// The space that a call names, or inside a cell, that cell's.
    pub(super) fn space_in_view(&self, name: Option<&str>) -> Result<Option<StoredSpace>, Error> {
        let Some(id) = self.bound else {
            return name.map(|name| self.space(name)).transpose();
        };
        let space = self.supervisor.store.space_by_id(id)?;
        match name.is_none_or(|name| *name == *space.name) {
            true => Ok(Some(space)),
            false => Err(Code::FORBIDDEN.because(format_args!(
                "this socket is bound to the space {:?}",
                space.name
            ))),
        }
    }
}
