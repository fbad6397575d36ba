//! Connections: explains those that cannot leave the cell, and where Landlock cannot guard Unix
//! sockets, makes each one for the tool.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;

use pinfold_policy::host::{Entry, Resolved};
use pinfold_policy::network::MANAGER_PORTS;
use pinfold_policy::posture::{CELL_FILES, Network};
use pinfold_policy::{EffectClass, OsText, Rule};
use pinfold_protocol::broker::{Reply, Request};
use rustix::fs::{Access, AtFlags, FileType, OFlags, ResolveFlags};
use rustix::io::{Errno, Result};

use crate::call::Call;
use crate::peers::{self, Name};
use crate::place::{Last, Walk};
use crate::sys::{Answer, connect_raw};

/// Sockets that libc and common libraries try unasked, and do without.
const PROBED: [&str; 5] = [
    "/run/nscd",
    "/var/run/nscd",
    "/run/systemd/userdb",
    "/run/systemd/resolve",
    "/var/lib/sss",
];

fn family(address: &[u8]) -> Option<i32> {
    Some(u16::from_ne_bytes(*address.first_chunk()?).into())
}

pub fn unix_path(address: &[u8]) -> Option<Vec<u8>> {
    let path = address
        .get(2..)
        .filter(|_| family(address) == Some(libc::AF_UNIX))?
        .split(|byte| *byte == 0)
        .next()?;
    (!path.is_empty()).then(|| path.into())
}

fn ip_address(address: &[u8]) -> Option<SocketAddr> {
    let ip = match family(address)? {
        libc::AF_INET => IpAddr::from(*address.get(4..)?.first_chunk::<4>()?),
        libc::AF_INET6 => IpAddr::from(*address.get(8..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(
        ip.to_canonical(),
        u16::from_be_bytes([address[2], address[3]]),
    ))
}

/// The address of a `connect` or `bind`.
pub fn address_of(call: &Call) -> Result<Vec<u8>> {
    let length = Some(call.argument(2) as u32 as usize)
        .filter(|length| *length <= size_of::<libc::sockaddr_storage>());
    call.tool
        .bytes(call.argument(1), length.ok_or(Errno::INVAL)?)
}

/// An address that may be connected to, and the open socket file that it leads through.
struct Cleared(Vec<u8>, Option<OwnedFd>);

pub fn connect(call: &Call) -> Result<Answer> {
    let (broker, tool) = (call.broker, &call.tool);
    let cleared = address_of(call).and_then(|address| clear(call, address));
    let socket = || tool.descriptor(call.argument(0) as i32);
    if !call.posture().seccomp.mediate_connect {
        let blocks = || {
            socket()
                .and_then(rustix::fs::fcntl_getfl)
                .is_ok_and(|flags| !flags.contains(OFlags::NONBLOCK))
        };
        if broker.tracer.is_traced(tool.call.thread) && blocks() {
            broker.tracer.may_block(&tool.call);
        }
        return if matches!(cleared, Err(Errno::PERM)) {
            Err(Errno::PERM)
        } else {
            Ok(Answer::Continue)
        };
    }
    let (socket, Cleared(address, file)) = (socket()?, cleared?);
    if let Some(file) = &file {
        rustix::process::fchdir(broker.processes.link_to(file).0)?;
    }
    // Even a socket that does not block now could be switched by the tool.
    broker
        .tracer
        .interruptibly(tool, &broker.listener, || connect_raw(socket, &address))
        .map(|()| Answer::DONE)
}

fn clear(call: &Call, address: Vec<u8>) -> Result<Cleared> {
    if let Some(path) = unix_path(&address) {
        let file = clear_path(call, path)?;
        let through = [
            &address[..2],
            call.broker.processes.link_to(&file).1.as_bytes(),
            b"\0",
        ]
        .concat();
        return Ok(Cleared(through, Some(file)));
    }
    if family(&address) == Some(libc::AF_UNIX) {
        clear_abstract(call, &address[2..])?;
    } else if let Some(to) = ip_address(&address) {
        clear_ip(call, to)?;
    }
    Ok(Cleared(address, None))
}

fn clear_path(call: &Call, path: Vec<u8>) -> Result<OwnedFd> {
    let posture = call.posture();
    let place =
        Walk::new(&call.tool, ResolveFlags::empty()).resolve(libc::AT_FDCWD, &path, Last::Follow);
    let file = place.and_then(|(place, _)| Ok((place.handle()?, place.path)));
    let (file, path) = file.inspect_err(|_| explain_socket(call, &OsText::from_bytes(path)))?;
    let stat = rustix::fs::fstat(&file)?;
    let is_socket = FileType::from_raw_mode(stat.st_mode) == FileType::Socket;
    // One tmpfs is behind all the cell's own folders.
    let is_in_scratch = stat.st_dev == rustix::fs::stat(CELL_FILES)?.st_dev;
    if is_socket
        && (is_in_scratch
            || posture
                .landlock
                .sockets
                .iter()
                .any(|exposed| **exposed == path))
    {
        return Ok(file);
    }
    let owners = peers::listeners(&Name::File {
        device: stat.st_dev,
        inode: stat.st_ino,
    })
    .unwrap_or_default();
    if is_socket
        && !owners.is_empty()
        && owners.iter().all(|socket| peers::is_held_in_cell(*socket))
    {
        return Ok(file);
    }
    // On the host's network every listener is in sight, so a socket with none is only stale.
    if is_socket
        && owners.is_empty()
        && posture.network == Network::Host
        && posture.refuses(&path).is_none()
    {
        return Err(Errno::CONNREFUSED);
    }
    explain_socket(call, &path);
    Err(if is_socket {
        Errno::ACCESS
    } else {
        Errno::CONNREFUSED
    })
}

/// Reports a socket that the caller could have reached on the host.
fn explain_socket(call: &Call, path: &Path) {
    let is_reachable = call.broker.host.find(path).is_ok_and(|file| {
        let (folder, name) = call.broker.processes.link_to(&file);
        rustix::fs::fstat(&file)
            .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Socket)
            && rustix::fs::accessat(folder, name, Access::WRITE_OK, AtFlags::EACCESS).is_ok()
    });
    if is_reachable && !PROBED.iter().any(|folder| path.starts_with(folder)) {
        let is_manager = Resolved {
            path: path.into(),
            entry: Entry::Socket,
            links: Vec::new(),
        }
        .is_enclosure();
        let rule = match is_manager && call.posture().denies(EffectClass::EnclosureControl) {
            true => EffectClass::EnclosureControl.into(),
            false => Rule::HiddenPath,
        };
        call.deny(call.posture().denial(rule, "connect", OsText::from(path)));
    }
}

/// Abstract names belong to a network namespace, so only the host's needs guarding.
fn clear_abstract(call: &Call, name: &[u8]) -> Result<()> {
    if call.posture().network != Network::Host {
        return Ok(());
    }
    let owners = peers::listeners(&Name::Abstract(name)).map_err(|_| Errno::ACCESS)?;
    if owners.iter().all(|socket| peers::is_held_in_cell(*socket)) {
        return if owners.is_empty() {
            Err(Errno::CONNREFUSED)
        } else {
            Ok(())
        };
    }
    let target = format!("@{}", OsText::from_bytes(name.get(1..).unwrap_or_default()));
    let advice = "The host's abstract sockets are out of reach. If the service has a socket file, the operator can list it under [files] expose.";
    call.deny(
        call.posture()
            .denial_with(Rule::HiddenPath, "connect", target, advice),
    );
    Err(Errno::ACCESS)
}

fn only_host_listens(call: &Call, port: u16) -> bool {
    call.broker
        .host_network
        .as_ref()
        .is_some_and(|host| host.lock().has_tcp_listener(port))
        && peers::Diagnostics::open().is_ok_and(|cell| !cell.has_tcp_listener(port))
}

/// `EPERM` is the broker's own refusal, and stands even where it does not make the call.
fn clear_ip(call: &Call, to: SocketAddr) -> Result<()> {
    let (posture, link) = (call.posture(), call.broker.link);
    let (egress, is_local) = (
        EffectClass::NetworkEgress.into(),
        to.ip().is_loopback() || to.ip().is_unspecified(),
    );
    let has_gateway = match posture.network {
        Network::Host
            if MANAGER_PORTS.contains(&to.port())
                && posture.denies(EffectClass::EnclosureControl) =>
        {
            call.deny(posture.denial(EffectClass::EnclosureControl.into(), "connect", to));
            return Err(Errno::PERM);
        }
        Network::Host => return Ok(()),
        // Resolvers connect to port 0 or 65535 only to rank addresses.
        _ if matches!(to.port(), 0 | u16::MAX) => return Ok(()),
        Network::Loopback => false,
        Network::Gateway(_) => true,
    };
    let name = match has_gateway.then(|| link.ask(Request::Address(to), &[])) {
        Some(Reply::Yes) => {
            let port = call
                .tool
                .descriptor(call.argument(0) as i32)
                .ok()
                .and_then(|socket| source_port(&socket));
            _ = port
                .zip(call.tool.tag())
                .map(|(port, tag)| link.ask(Request::Expect(port, tag), &[]));
            return Ok(());
        }
        Some(Reply::Name(name)) => Some(name),
        _ => None,
    };
    call.deny(match name {
        Some(name) => posture.unreadable(format_args!("{name}:{}", to.port()), to.port()),
        None if is_local && to.port() != 53 && only_host_listens(call, to.port()) => {
            let advice = "This cell has a loopback of its own, and the server is on the host's. Start it in the cell, or ask the operator to name the address and port under [network] allow.";
            posture.denial_with(egress, "connect", to, advice)
        }
        None if !has_gateway && to.port() == 53 => posture.denial(egress, "resolve a name", to),
        None if is_local => return Ok(()),
        None if has_gateway => posture.unreadable(to, to.port()),
        None => posture.denial(egress, "connect", to),
    });
    Ok(())
}

/// Gives the socket its port now, so that the gateway can tell which run a connection is from.
fn source_port(socket: &OwnedFd) -> Option<u16> {
    let own = || SocketAddr::try_from(rustix::net::getsockname(socket).ok()?).ok();
    let unbound = own()?;
    if unbound.port() == 0 {
        let any = if unbound.is_ipv4() {
            IpAddr::from(Ipv4Addr::UNSPECIFIED)
        } else {
            Ipv6Addr::UNSPECIFIED.into()
        };
        rustix::net::bind(socket, &SocketAddr::new(any, 0)).ok()?;
    }
    Some(own()?.port())
}
