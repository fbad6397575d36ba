//! Making a cell.
//!
//! Each cell has one thread, which starts the shim and then stays on as the cell's warden. The
//! shim's parent-death signal is tied to that thread, so no cell outlives its warden.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use pinfold_client::protocol::{Code, Error};
use pinfold_shim::protocol::{Notice, Plan};
use pinfold_shim::sys::{Exec, Group, Program, Reach, set_mount_flags};
use pinfold_wire::Inbox;
use rustix::mount::{MountAttrFlags, OpenTreeFlags};
use rustix::process::{Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::{Cell, Cgroup, Link, News};
use crate::gates::Asker;
use crate::gateway::Gateway;
use crate::ledger::Ledger;
use crate::line::Line;
use crate::quota::Share;
use crate::store::{StoredSpace, Subject};
use crate::survey::Survey;
use crate::warden::{self, Made, Warden};
use crate::{Supervisor, accounts, api};

/// This program, on a read-only mount of its own. A tool can execute `/proc/self/exe`, and would
/// otherwise hold the host's copy on the host's writable mount.
pub struct Image(OwnedFd);

impl Image {
    pub fn open() -> Result<Self> {
        let flags = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC;
        let mount = rustix::mount::open_tree(rustix::fs::CWD, std::env::current_exe()?, flags)
            .context("this process may not make mounts: it lacks CAP_SYS_ADMIN, as in most containers, or a security module forbids it; see `pinfold doctor`")?;
        set_mount_flags(
            &mount,
            MountAttrFlags::MOUNT_ATTR_RDONLY,
            MountAttrFlags::empty(),
            Reach::One,
        )?;
        Ok(Self(mount))
    }
}

/// What a cell is made from.
pub struct Order<'a> {
    pub supervisor: &'a Arc<Supervisor>,
    pub survey: &'a Arc<Survey>,
    pub space: Option<&'a StoredSpace>,
}

/// The shim, killed and reaped when this is dropped.
struct Shim {
    pid: Pid,
    handle: Arc<OwnedFd>,
}

impl Drop for Shim {
    fn drop(&mut self) {
        _ = rustix::process::pidfd_send_signal(&self.handle, Signal::KILL);
        _ = rustix::io::retry_on_intr(|| {
            rustix::process::waitid(WaitId::PidFd(self.handle.as_fd()), WaitIdOptions::EXITED)
        });
    }
}

/// What the cell's thread hands back once the shim is confined.
struct Ready {
    control: UnixStream,
    inbox: Inbox,
    shim: Arc<OwnedFd>,
    sockets: Vec<OwnedFd>,
}

impl Cell {
    pub(super) async fn launch(
        order: &Order<'_>,
        share: Share,
        made: Arc<Mutex<Made>>,
    ) -> Result<Self, Error> {
        Self::try_launch(order, share, made)
            .await
            .map_err(|error| Code::CANNOT_CONFINE.because(error.context("cannot build the cell")))
    }

    async fn try_launch(
        &Order { supervisor, survey, space }: &Order<'_>,
        share: Share,
        made: Arc<Mutex<Made>>,
    ) -> Result<Self> {
        let (posture, settings) = (&survey.posture, supervisor.settings());
        let subject = Subject {
            uid: posture.user.uid,
            space: space.map(|space| space.name.clone()),
            mode: Some(posture.mode),
        };
        let ledger = Arc::new(Ledger::new(supervisor.store.clone(), subject));
        let cgroup = Cgroup::for_limits(posture.limits)?.map(Arc::new);
        let gateway = Gateway::new(posture, &settings, &ledger, Asker::new(supervisor, space))?;
        let plan = Plan {
            posture: (**posture).clone(),
            files: gateway.as_deref().map(Gateway::files).transpose()?.unwrap_or_default(),
            listeners: gateway.as_deref().map(Gateway::listeners).unwrap_or_default(),
            resolver: gateway.as_ref().map(|_| Gateway::RESOLVER),
            scratch_bytes: settings.policy.per_user.scratch.map(|bytes| bytes.get()),
            open_files: supervisor.open_files,
        };
        let (warden, charge) =
            warden::charge(posture.clone(), ledger.clone(), gateway.clone(), made)?;

        let (image, shim_cgroup) = (supervisor.image()?, cgroup.clone());
        let ((tell_ready, ready), (tell_why, why)) = (oneshot::channel(), oneshot::channel());
        std::thread::Builder::new().name("warden".into()).spawn(move || {
            match start(&image, &plan, shim_cgroup, charge) {
                Ok((shim, warden, ready)) => {
                    drop(plan);
                    let failure =
                        tell_ready.send(Ok(ready)).ok().and_then(|()| warden.serve().err());
                    drop(shim);
                    _ = tell_why.send(failure);
                }
                Err(error) => _ = tell_ready.send(Err(error)),
            }
        })?;
        let Ready { control, inbox, shim, mut sockets } = ready.await??;

        let (closing, ended) = (CancellationToken::new(), CancellationToken::new());
        let link = Arc::new(Link {
            line: Line::new(control)?,
            shim,
            empty: true.into(),
            swept: Default::default(),
            closing,
            ended,
        });
        let cell = Self {
            link: link.clone(),
            ledger: ledger.clone(),
            warden,
            cgroup: cgroup.clone(),
            survey: Mutex::new(survey.clone()),
            last_used: Mutex::new(Instant::now()),
            retired: false.into(),
            _share: share,
        };
        tokio::spawn(async move {
            let heard = link.listen(inbox, &ledger).await.unwrap_or_else(|error| error.to_string());
            link.kill();
            let why = why.await.ok().flatten().map_or(heard, |failure| format!("{failure:#}"));
            ledger.tell_all(|| News::Lost(why.clone()));
            cgroup.inspect(|cgroup| cgroup.remove());
            link.ended.cancel();
        });
        if let Some(space) = space {
            api::serve_agents(
                supervisor,
                UnixListener::from(sockets.remove(0)),
                space,
                cell.closing(),
            )?;
        }
        if let Some(gateway) = gateway {
            gateway.serve(sockets, cell.closing())?;
        }
        Ok(cell)
    }
}

fn start(
    image: &Image,
    plan: &Plan,
    cgroup: Option<Arc<Cgroup>>,
    charge: warden::Charge,
) -> Result<(Shim, Warden, Ready)> {
    let (control, theirs) = UnixStream::pair()?;
    if !accounts::is_root() {
        accounts::pass_on_capabilities()?;
    }
    let exec = Exec {
        program: Program::Open(image.0.as_fd()),
        argv: &[pinfold_shim::NAME.into()],
        env: &[],
        stdio: [theirs.as_fd(); 3],
        cwd: c"/",
        umask: 0,
        group: Group::Namespace,
        tag: None,
        ruleset: None,
        keys: Default::default(),
    };
    let pid = exec
        .spawn()
        .map_err(|(_, error)| error)
        .context("starting its first process in a new namespace")?;
    drop(theirs);
    let pid = Pid::from_raw(pid.as_raw()).context("the shim has no id")?;
    let shim =
        Shim { pid, handle: Arc::new(rustix::process::pidfd_open(pid, PidfdFlags::empty())?) };
    if let Some(cgroup) = cgroup {
        cgroup.admit(shim.pid)?;
    }

    // A shim that failed early has said why, and that is worth more than the broken pipe.
    _ = pinfold_wire::send(&control, plan, &[]);
    let mut inbox = Inbox::new(1 << 20);
    match inbox.receive(&control)? {
        Notice::Ready => {}
        Notice::Broken(why) => bail!(why),
        other => bail!("the shim said {other:?} before it was ready"),
    }
    let count = 1
        + usize::from(plan.posture.agent_socket)
        + plan.listeners.len()
        + usize::from(plan.resolver.is_some());
    let mut sockets = inbox.take_fds(count).context("the shim's descriptors did not arrive")?;
    let warden = Warden::enter(charge, shim.pid, shim.handle.clone(), sockets.remove(0))
        .context("entering it to watch")?;
    let ready = Ready { control, inbox, shim: shim.handle.clone(), sockets };
    Ok((shim, warden, ready))
}
