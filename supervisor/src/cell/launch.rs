//! Making a cell.

use std::os::fd::OwnedFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::Arc;
use std::time::Instant;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use pinfold_policy::posture::Network;
use pinfold_protocol::api::{Code, Error};
use pinfold_protocol::shim::{Notice, Plan};
use pinfold_protocol::wire::Inbox;
use pinfold_shim::Pins;
use rustix::process::Pid;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::shim::{Shim, Started};
use super::{Cell, Cgroup, Link, News};
use crate::gates::Asker;
use crate::gateway::Gateway;
use crate::ledger::Ledger;
use crate::line::Line;
use crate::quota::Share;
use crate::store::{StoredSpace, Subject};
use crate::survey::Survey;
use crate::warden::{self, Made, Warden};
use crate::{Supervisor, api};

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
}

impl Cell {
    pub(super) async fn launch(
        order: &Commission<'_>,
        share: Share,
        made: Arc<Mutex<Made>>,
    ) -> Result<Self, Error> {
        Self::try_launch(order, share, made).await.map_err(|error| {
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
        made: Arc<Mutex<Made>>,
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
        let (warden, charge) =
            warden::charge(posture.clone(), ledger.clone(), gateway.clone(), made)?;

        let shim_cgroup = cgroup.clone();
        let ((tell_ready, ready), (tell_why, why)) = (oneshot::channel(), oneshot::channel());
        blank.fill(move |started| {
            match started.and_then(|started| confine(started, &plan, shim_cgroup, charge)) {
                Ok((shim, warden, ready)) => {
                    drop(plan);
                    let failure = tell_ready
                        .send(Ok(ready))
                        .ok()
                        .and_then(|()| warden.serve().err());
                    drop(shim);
                    _ = tell_why.send(failure);
                }
                Err(error) => _ = tell_ready.send(Err(error)),
            }
        });
        let Ready {
            control,
            inbox,
            shim,
            pid,
            mut sockets,
        } = ready.await??;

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

fn confine(
    (shim, control): Started,
    plan: &Plan,
    cgroup: Option<Arc<Cgroup>>,
    charge: warden::Charge,
) -> Result<(Shim, Warden, Ready)> {
    if let Some(cgroup) = cgroup {
        cgroup.admit(shim.pid)?;
    }

    // A shim that failed early has said why, and that is worth more than the broken pipe.
    _ = pinfold_protocol::wire::send(&control, plan, &[]);
    let mut inbox = Inbox::new(1 << 20);
    match inbox.receive(&control)? {
        Notice::Ready => {}
        Notice::Broken(why) => bail!(why),
        other => bail!("the shim said {other:?} before it was ready"),
    }
    let count = 2
        + usize::from(plan.posture.agent_socket)
        + plan.listeners.len()
        + usize::from(plan.resolver.is_some());
    let mut sockets = inbox
        .take_fds(count)
        .context("the shim's descriptors did not arrive")?;
    let (listener, pins) = (sockets.remove(0), Pins(sockets.remove(0)));
    let warden = Warden::enter(charge, shim.pid, shim.handle.clone(), listener, pins)
        .context("entering it to watch")?;
    let ready = Ready {
        control,
        inbox,
        shim: shim.handle.clone(),
        pid: shim.pid,
        sockets,
    };
    Ok((shim, warden, ready))
}
