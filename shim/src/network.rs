//! A network of the cell's own: a loopback, and the gateway's sockets on it.

use std::net::{TcpListener, UdpSocket};
use std::os::fd::OwnedFd;

use anyhow::{Context, Result};
use nix::sched::{CloneFlags, unshare};
use rustix::net::{AddressFamily, SocketFlags, SocketType, netlink, socket, socket_with};

use crate::sys;
use pinfold_protocol::shim::Plan;

fn handle() -> std::io::Result<OwnedFd> {
    Ok(socket(AddressFamily::INET, SocketType::DGRAM, None)?)
}

/// Returns a way to ask about the network that was left, if the kernel has one.
pub fn isolate() -> Result<Option<OwnedFd>> {
    let diagnostics = socket_with(
        AddressFamily::NETLINK,
        SocketType::RAW,
        SocketFlags::CLOEXEC,
        Some(netlink::SOCK_DIAG),
    );
    unshare(CloneFlags::CLONE_NEWNET).context("making the network namespace")?;
    sys::loopback_up(&handle()?).context("raising the loopback")?;
    Ok(diagnostics.ok())
}

pub fn listen(plan: &Plan) -> Result<Vec<OwnedFd>> {
    let mut sockets = Vec::new();
    for (index, address) in plan.listeners.iter().enumerate() {
        if !address.ip().is_loopback() && !address.ip().is_unspecified() {
            sys::add_loopback_address(&handle()?, index, *address.ip())
                .with_context(|| format!("adding {address}"))?;
        }
        sockets.push(
            TcpListener::bind(address)
                .with_context(|| format!("listening on {address}"))?
                .into(),
        );
    }
    if let Some(address) = plan.resolver {
        sockets.push(
            UdpSocket::bind(address)
                .with_context(|| format!("listening on {address}"))?
                .into(),
        );
    }
    Ok(sockets)
}
