//! A cell's broker: the process that answers the cell's trapped system calls, as the caller.
//!
//! Landlock gives tools no right to change a writable worktree. The broker copies a call's
//! arguments once, finds the name that it is about (`place`), asks the policy (`judge`), and makes
//! the call itself (`make`) or turns it to a copy (`held`). What it lets continue meets the kernel's
//! own refusal, so a raced argument gains nothing. For those calls it only explains (`explain`).

mod call;
mod deletion;
mod dispatch;
mod explain;
mod held;
mod host;
mod judge;
mod link;
mod locks;
mod make;
mod peers;
mod place;
mod programs;
mod sockets;
mod staged;
#[allow(unsafe_code)]
mod sys;
mod tool;
mod tracer;
mod workers;

use std::os::fd::OwnedFd;
use std::sync::Arc;

use anyhow::{Context, Result};
pub use held::owner::serve as serve_owner;
use nix::sys::signal::SigSet;
use pinfold_policy::change::Rules;
use pinfold_protocol::broker::{Handover, Order};
use pinfold_protocol::shim::MAX_ORDER;
use pinfold_protocol::wire::Inbox;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Pid, PidfdFlags, Resource, Rlimit};

use crate::call::{Broker, Session};
use crate::link::Link;
use crate::locks::Scope;
use crate::tool::Ended;

/// Serves until the cell has ended, and returns the exit status.
pub fn serve(handover: Handover) -> u8 {
    let Handover {
        posture,
        shim,
        listener,
        orders,
        reports,
        held,
        host,
    } = handover;
    let link: &'static Link = Box::leak(Box::new(Link::new(reports)));
    // With a worker gone, calls would wait for good. Ending the process ends the cell.
    std::panic::set_hook(Box::new(|panic| link.fail(panic)));
    let served = prepare_process()
        .and_then(|()| Broker::new(posture, shim, listener, link, held, host))
        .and_then(|broker| follow_orders(Box::leak(Box::new(broker)), orders));
    served.map_or_else(|error| link.fail(format_args!("{error:#}")), |()| 0)
}

fn prepare_process() -> Result<()> {
    // No signal concerns the broker, but for those that its threads wait for by name.
    SigSet::all().thread_block()?;
    for resource in [Resource::Nofile, Resource::Fsize] {
        let limit = rustix::process::getrlimit(resource);
        rustix::process::setrlimit(
            resource,
            Rlimit {
                current: limit.maximum,
                ..limit
            },
        )?;
    }
    Ok(())
}

fn follow_orders(broker: &'static Broker, orders: OwnedFd) -> Result<()> {
    let shim = rustix::process::pidfd_open(
        Pid::from_raw(broker.shim).context("the shim has no id")?,
        PidfdFlags::empty(),
    )?;
    workers::start(broker)?;
    let (mut inbox, locks) = (Inbox::new(MAX_ORDER), broker.locks());
    loop {
        let mut fds = [
            PollFd::new(&orders, PollFlags::IN),
            PollFd::new(&shim, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut fds, None))?;
        if !fds[1].revents().is_empty() || inbox.fill(&orders)?.0 == 0 {
            break;
        }
        while let Some(order) = inbox.message()? {
            if let Order::Prepare(Some(posture)) = &order {
                *broker.rules.write() =
                    Arc::new(Rules::new(posture.clone()).map_err(anyhow::Error::msg)?);
            }
            let session = Session::new(broker, &locks);
            match order {
                Order::Prepare(_) => {
                    held::views::refresh(&session).context("showing the held copies")?
                }
                Order::Settle(tag) => settle(&session, Ended::Run(tag))?,
            }
            drop(session);
            broker.link.done(|| broker.is_busy());
        }
    }
    if broker.is_busy() {
        settle(&Session::new(broker, &locks), Ended::Cell)?;
    }
    Ok(())
}

/// Judges and reports what a run has left.
fn settle(session: &Session, ended: Ended) -> Result<()> {
    let broker = session.broker;
    broker.made.save(broker.link);
    session.locks.tree(Scope::Shared)?;
    held::removals::finish(session, |removal| ended.covers(removal.origin));
    let kept = held::drafts::land_after(session, ended);
    session.locks.release();
    let mut staged = staged::differences(session, ended);
    held::drafts::report(session, kept, &mut staged);
    held::removals::report(session, ended);
    staged::report(session, staged);
    Ok(())
}
