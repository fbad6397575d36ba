//! What the broker's threads share, and what one of them has at hand for one call.

use std::ops::Deref;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use parking_lot::{Mutex, RwLock};
use pinfold_policy::change::{Node, Rules, Status};
use pinfold_policy::{Denial, Posture, Rule};
use pinfold_protocol::broker::HostHandles;
use pinfold_protocol::syscalls::{self, Keys, Row};

use crate::deletion::Made;
use crate::held::{Pending, Store};
use crate::host::Host;
use crate::link::Link;
use crate::locks::Locks;
use crate::peers::Diagnostics;
use crate::programs::Started;
use crate::staged::Watches;
use crate::sys::Listener;
use crate::tool::{Processes, Tool};
use crate::tracer::Tracer;

pub struct Broker {
    pub rules: RwLock<Arc<Rules>>,
    pub table: Arc<[Row]>,
    pub listener: Listener,
    pub link: &'static Link,
    pub shim: i32,
    pub host: Host,
    pub host_network: Option<Mutex<Diagnostics>>,
    pub processes: Arc<Processes>,
    pub tracer: Tracer,
    pub store: Store,
    pub pending: Pending,
    pub made: Made,
    pub watches: Watches,
    pub started: Mutex<Started>,
}

impl Broker {
    pub fn new(
        posture: Posture,
        shim: i32,
        listener: OwnedFd,
        link: &'static Link,
        held: OwnedFd,
        host: HostHandles,
    ) -> Result<Self> {
        // The shim's keys are unknown here. Any will do that no tool's call has.
        let table: Arc<[Row]> = syscalls::table(posture.seccomp, Keys::random()?).into();
        let processes = Arc::new(Processes::new(host.proc)?);
        Ok(Self {
            listener: Listener::new(listener),
            host: Host::new(host.root),
            host_network: host.network.map(Diagnostics).map(Mutex::new),
            tracer: Tracer::new(processes.clone(), table.clone()),
            store: Store::new(held, &posture.worktree),
            pending: Pending::default(),
            made: Made::new(&posture),
            watches: Watches::default(),
            started: Mutex::default(),
            rules: RwLock::new(Arc::new(
                Rules::new(Arc::new(posture)).map_err(anyhow::Error::msg)?,
            )),
            table,
            link,
            shim,
            processes,
        })
    }

    /// Each thread needs its own.
    pub fn locks(&self) -> Locks<'_> {
        let posture = &self.rules.read().posture;
        Locks::new(
            self.store.user_folder(),
            &posture.worktree,
            &posture.protection.git_dirs,
        )
    }

    /// Whether anything waits for a run's start or end.
    pub fn is_busy(&self) -> bool {
        self.pending.is_busy() || self.made.is_unsaved() || self.watches.is_armed()
    }
}

/// One piece of work under one set of rules. The locks that it takes last until it is dropped.
pub struct Session<'a> {
    pub broker: &'a Broker,
    pub rules: Arc<Rules>,
    pub locks: &'a Locks<'a>,
}

impl<'a> Session<'a> {
    pub fn new(broker: &'a Broker, locks: &'a Locks<'a>) -> Self {
        Self {
            rules: broker.rules.read().clone(),
            broker,
            locks,
        }
    }

    pub fn posture(&self) -> &Posture {
        &self.rules.posture
    }

    pub fn status(&self, path: &Path, node: Node) -> Status {
        // `.git` files land under that lock.
        if self.rules.depends_on_checkouts(path) && self.locks.store().is_err() {
            return Status::Denied(Rule::ProtectedPath);
        }
        self.rules.status(path, node, &self.broker.host)
    }
}

impl Drop for Session<'_> {
    fn drop(&mut self) {
        self.locks.release();
    }
}

/// A trapped call.
pub struct Call<'a> {
    pub session: Session<'a>,
    pub tool: Tool<'a>,
    /// What a denial calls it.
    pub operation: &'static str,
}

impl<'a> Deref for Call<'a> {
    type Target = Session<'a>;

    fn deref(&self) -> &Session<'a> {
        &self.session
    }
}

impl Call<'_> {
    pub fn argument(&self, index: usize) -> u64 {
        self.tool.call.args[index]
    }

    pub fn deny(&self, denial: Denial) {
        self.broker.link.deny(self.tool.tag(), denial);
    }
}
