//! Making a cell.

use std::fs::File;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use pinfold_policy::posture::Network;
use pinfold_protocol::api::{Code, Error};
use pinfold_protocol::shim::{Notice, Plan};
use pinfold_protocol::wire::{self, Inbox};
use pinfold_shim::guards::clone_tree;
use rustix::process::Pid;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::monitor::{Monitor, Setup};
use super::process::{Child, Started};
use super::{Cell, Cgroup, Link, News};
use crate::gates::Asker;
use crate::gateway::Gateway;
use crate::ledger::Ledger;
use crate::line::Line;
use crate::quota::Share;
use crate::store::{StoredSpace, Subject};
use crate::survey::Survey;
use crate::{Supervisor, api, held};

/// What a cell is made from.
pub struct Commission<'a> {
    pub supervisor: &'a Arc<Supervisor>,
    pub survey: &'a Arc<Survey>,
    pub space: Option<&'a StoredSpace>,
}

/// What the cell's thread hands back once the shim is confined.
struct Ready {
    control: UnixStream,
    inbox: Inbox,
    shim: Arc<OwnedFd>,
    pid: Pid,
    sockets: Vec<OwnedFd>,
    held: held::Probe,
}

impl Cell {
    pub(super) async fn launch(order: &Commission<'_>, share: Share) -> Result<Self, Error> {
        Self::try_launch(order, share).await.map_err(|error| {
            let within = order
                .survey
                .posture
                .limits
                .memory
                .map(|most| format!(" within {most} of memory"));
            Code::CANNOT_CONFINE.because(error.context(format!(
                "cannot build the cell{}",
                within.unwrap_or_default()
            )))
        })
    }

    async fn try_launch(
        &Commission {
            supervisor,
            survey,
            space,
        }: &Commission<'_>,
        share: Share,
    ) -> Result<Self> {
        let (posture, settings) = (&survey.posture, supervisor.settings());
        let blank = supervisor
            .pool
            .spare
            .take(&supervisor.image()?, posture.network != Network::Host)?;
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
            files: gateway
                .as_deref()
                .map(Gateway::files)
                .transpose()?
                .unwrap_or_default(),
            listeners: gateway
                .as_deref()
                .map(Gateway::listeners)
                .unwrap_or_default(),
            resolver: gateway.as_ref().map(|_| Gateway::RESOLVER),
            scratch_bytes: settings.policy.per_user.scratch.map(|bytes| bytes.get()),
            open_files: supervisor.open_files,
        };
        let setup = Setup {
            posture: posture.clone(),
            ledger: ledger.clone(),
            gateway: gateway.clone(),
            space: space.map(|space| space.id),
        };
        let (handle, monitor, for_broker) = Monitor::new(setup)?;
        let build = Build {
            plan,
            state: supervisor.home.state.clone(),
            cgroup: cgroup.clone(),
            monitor,
            for_broker,
        };
        let ((tell_ready, ready), (tell_why, why)) = (oneshot::channel(), oneshot::channel());
        blank.fill(move |started| _ = tell_why.send(build.run(started, tell_ready)));
        let Ready {
            control,
            inbox,
            shim,
            pid,
            mut sockets,
            held,
        } = ready.await??;

        let (closing, ended) = (CancellationToken::new(), CancellationToken::new());
        let link = Arc::new(Link {
            line: Line::new(control)?,
            shim,
            monitor: handle,
            empty: true.into(),
            swept: Default::default(),
            closing,
            ended,
        });
        let cell = Self {
            link: link.clone(),
            ledger: ledger.clone(),
            held,
            cgroup: cgroup.clone(),
            survey: Mutex::new(survey.clone()),
            patrolled: Mutex::new(survey.clone()),
            visit: Mutex::default(),
            last_used: Mutex::new(Instant::now()),
            retired: false.into(),
            _share: share,
        };
        tokio::spawn(async move {
            let heard = link
                .listen(inbox, &ledger)
                .await
                .unwrap_or_else(|error| error.to_string());
            link.kill();
            let why = why
                .await
                .ok()
                .flatten()
                .map_or(heard, |failure| format!("{failure:#}"));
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
            gateway.serve(pid, sockets, cell.closing())?;
        }
        Ok(cell)
    }
}

/// What the cell's thread does, from sending the plan to reaping the processes.
struct Build {
    plan: Plan,
    state: PathBuf,
    cgroup: Option<Arc<Cgroup>>,
    monitor: Monitor,
    for_broker: [UnixStream; 2],
}

impl Build {
    /// Returns why the cell ended, if that was a failure.
    fn run(
        self,
        started: Result<Started>,
        tell: oneshot::Sender<Result<Ready>>,
    ) -> Option<anyhow::Error> {
        let (broker, control) = match started {
            Ok(started) => started,
            Err(error) => return tell.send(Err(error)).ok().and(None),
        };
        let mut shim = None;
        let failure = match self.confine(control, &mut shim) {
            Ok((ready, monitor, mount_table)) => tell
                .send(Ok(ready))
                .ok()
                .zip(shim.as_ref())
                .and_then(|((), shim)| monitor.serve(shim, &mount_table).err()),
            Err(error) => tell.send(Err(error)).ok().and(None),
        };
        // The shim cannot end while the broker traces a process of the cell and does not reap it.
        shim.iter().for_each(Child::kill);
        drop((broker, shim));
        failure
    }

    fn confine(
        self,
        control: UnixStream,
        shim: &mut Option<Child>,
    ) -> Result<(Ready, Monitor, File)> {
        let Self {
            plan,
            state,
            cgroup,
            mut monitor,
            for_broker,
        } = self;
        let held = held::user_folder(&state, &plan.posture.user)?;
        let held_mount = clone_tree(&held).context("mounting the held copies")?;
        // A process that failed early has said why, and that is worth more than the broken pipe.
        _ = wire::send(
            &control,
            &plan,
            &[
                held_mount.as_fd(),
                for_broker[0].as_fd(),
                for_broker[1].as_fd(),
            ],
        );
        drop((held_mount, for_broker));
        *shim = monitor.shim()?;
        let mut inbox = Inbox::new(1 << 20);
        match inbox.receive(&control)? {
            Notice::Ready => {}
            Notice::Broken(why) => bail!(why),
            other => bail!("the shim said {other:?} before it was ready"),
        }
        let shim = shim.as_ref().context("the broker ended")?;
        // The broker stays outside, where a tool that meets a limit cannot starve it.
        if let Some(cgroup) = cgroup {
            cgroup.admit(shim.pid)?;
        }
        let count = 1
            + usize::from(plan.posture.agent_socket)
            + plan.listeners.len()
            + usize::from(plan.resolver.is_some());
        let mut sockets = inbox
            .take_fds(count)
            .context("the shim's descriptors did not arrive")?;
        let mount_table = monitor
            .enter(shim, sockets.remove(0))
            .context("entering it to watch")?;
        let held = held::Probe::new(held, &plan.posture.worktree);
        Ok((
            Ready {
                control,
                inbox,
                shim: shim.handle.clone(),
                pid: shim.pid,
                sockets,
                held,
            },
            monitor,
            mount_table,
        ))
    }
}
