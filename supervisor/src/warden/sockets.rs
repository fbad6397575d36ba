//! Connections: explains those that cannot leave the cell, and where Landlock cannot guard Unix
//! sockets, makes each one for the tool.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;

use pinfold_policy::host::{Entry, Resolved};
use pinfold_policy::network::MANAGER_PORTS;
use pinfold_policy::posture::Network;
use pinfold_policy::{EffectClass, OsText, Rule};
use rustix::fs::{FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::Warden;
use super::paths::own_descriptor;
use super::peers::{self, Name};
use super::tool::Tool;
use crate::sys::{Answer, connect_raw};

/// Blocking connections that may be under way for one cell, a thread each.
const MOST_WAITING: usize = 256;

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

impl Tool {
    /// The address of a `connect` or `bind`.
    pub fn socket_address(&self) -> Result<Vec<u8>, Errno> {
        let length = Some(self.call.args[2] as u32 as usize)
            .filter(|length| *length <= size_of::<libc::sockaddr_storage>());
        let mut address = vec![0; length.ok_or(Errno::INVAL)?];
        (self.memory(self.call.args[1], &mut address)? == address.len())
            .then_some(address)
            .ok_or(Errno::FAULT)
    }
}

/// An address that may be connected to, and the open socket file that it leads through.
struct Cleared(Vec<u8>, Option<OwnedFd>);

impl Warden {
    /// `None` if another thread will answer.
    pub(super) fn connect(&self, tool: &Tool) -> Option<Answer> {
        let cleared = tool
            .socket_address()
            .and_then(|address| self.clear(tool, address));
        if !self.posture.seccomp.mediate_connect {
            return Some(if matches!(cleared, Err(Errno::PERM)) {
                Answer::Return(Err(Errno::PERM))
            } else {
                Answer::Continue
            });
        }
        let (socket, Cleared(address, file)) =
            match tool.descriptor(0).and_then(|socket| Ok((socket, cleared?))) {
                Ok(both) if self.listener.is_waiting(&tool.call) => both,
                other => return Some(Answer::Return(Err(other.err().unwrap_or(Errno::SRCH)))),
            };
        if Arc::strong_count(&self.listener) > MOST_WAITING {
            return Some(Answer::Return(Err(Errno::AGAIN)));
        }
        // Even a socket that does not block now could be switched by the tool, and stall the warden.
        let (listener, call) = (self.listener.clone(), tool.call);
        let connect = move || {
            listener.answer(&call, Answer::Return(connect_raw(socket, &address)));
            drop(file);
        };
        std::thread::Builder::new()
            .stack_size(64 << 10)
            .spawn(connect)
            .err()
            .map(|_| Answer::Return(Err(Errno::AGAIN)))
    }

    fn clear(&self, tool: &Tool, address: Vec<u8>) -> Result<Cleared, Errno> {
        if let Some(path) = unix_path(&address) {
            let file = self.clear_path(tool, path)?;
            let through = [
                &(libc::AF_UNIX as u16).to_ne_bytes(),
                own_descriptor(&file).as_bytes(),
                b"\0",
            ]
            .concat();
            return Ok(Cleared(through, Some(file)));
        }
        if family(&address) == Some(libc::AF_UNIX) {
            self.clear_abstract(tool, &address[2..])?;
        } else if let Some(to) = ip_address(&address) {
            self.clear_ip(tool, to)?;
        }
        Ok(Cleared(address, None))
    }

    fn clear_path(&self, tool: &Tool, path: Vec<u8>) -> Result<OwnedFd, Errno> {
        let asked = OsText::from_bytes(path.clone());
        let place = tool
            .place_of(libc::AT_FDCWD, path, true)
            .map_err(|lost| lost.errno);
        let file = place.and_then(|place| Ok((place.open(OFlags::PATH)?, place.path)));
        let (file, path) = file.inspect_err(|_| self.explain_socket(tool, &asked))?;
        let stat = rustix::fs::fstat(&file)?;
        let is_socket = FileType::from_raw_mode(stat.st_mode) == FileType::Socket;
        if is_socket
            && (stat.st_dev == self.scratch
                || self
                    .posture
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
            && self.posture.network == Network::Host
            && self
                .posture
                .refuses(&path, pinfold_policy::Change::Write)
                .is_none()
        {
            return Err(Errno::CONNREFUSED);
        }
        self.explain_socket(tool, &path);
        Err(if is_socket {
            Errno::ACCESS
        } else {
            Errno::CONNREFUSED
        })
    }

    /// Reports a socket that the caller could have reached on the host.
    fn explain_socket(&self, tool: &Tool, path: &Path) {
        let on_host = rustix::fs::openat2(
            &self.host_root,
            path,
            OFlags::PATH | OFlags::CLOEXEC,
            Mode::empty(),
            ResolveFlags::IN_ROOT,
        );
        let reachable = on_host.is_ok_and(|file| {
            rustix::fs::fstat(&file)
                .is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode) == FileType::Socket)
                && rustix::fs::accessat(
                    rustix::fs::CWD,
                    own_descriptor(&file),
                    rustix::fs::Access::WRITE_OK,
                    rustix::fs::AtFlags::EACCESS,
                )
                .is_ok()
        });
        if reachable && !PROBED.iter().any(|folder| path.starts_with(folder)) {
            let is_manager = Resolved {
                path: path.into(),
                entry: Entry::Socket,
                links: Vec::new(),
            }
            .is_enclosure();
            let rule = if is_manager && self.posture.denies(EffectClass::EnclosureControl) {
                EffectClass::EnclosureControl.into()
            } else {
                Rule::HiddenPath
            };
            self.deny(
                tool,
                self.posture.denial(rule, "connect", OsText::from(path)),
            );
        }
    }

    /// Abstract names belong to a network namespace, so only the host's needs guarding.
    fn clear_abstract(&self, tool: &Tool, name: &[u8]) -> Result<(), Errno> {
        if self.posture.network != Network::Host {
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
        self.deny(
            tool,
            self.posture
                .denial_with(Rule::HiddenPath, "connect", target, advice),
        );
        Err(Errno::ACCESS)
    }

    fn name_at(&self, address: SocketAddr) -> Option<String> {
        self.gateway.as_ref()?.name_at(address.ip())
    }

    fn only_host_listens(&self, port: u16) -> bool {
        self.host_network
            .as_ref()
            .is_some_and(|host| host.has_tcp_listener(port))
            && peers::Diagnostics::open().is_ok_and(|cell| !cell.has_tcp_listener(port))
    }

    /// `EPERM` is the warden's own refusal, and stands even where it does not make the call.
    fn clear_ip(&self, tool: &Tool, to: SocketAddr) -> Result<(), Errno> {
        let is_local = to.ip().is_loopback() || to.ip().is_unspecified();
        match (&self.posture.network, &self.gateway) {
            (Network::Host, _)
                if MANAGER_PORTS.contains(&to.port())
                    && self.posture.denies(EffectClass::EnclosureControl) =>
            {
                self.deny(
                    tool,
                    self.posture
                        .denial(EffectClass::EnclosureControl.into(), "connect", to),
                );
                return Err(Errno::PERM);
            }
            (Network::Host, _) => {}
            (_, Some(gateway)) if gateway.listens_at(to) => {
                if let (Some(port), Some(tag)) = (
                    tool.descriptor(0)
                        .ok()
                        .and_then(|socket| source_port(&socket)),
                    tool.tag(),
                ) {
                    gateway.expect(port, tag);
                }
            }
            // Resolvers connect to port 0 or 65535 only to rank addresses.
            _ if matches!(to.port(), 0 | u16::MAX) => {}
            _ if is_local
                && to.port() != 53
                && self.name_at(to).is_none()
                && self.only_host_listens(to.port()) =>
            {
                let advice = "This cell has a loopback of its own, and the server is on the host's. Start it in the cell, or ask the operator to name the address and port under [network] allow.";
                self.deny(
                    tool,
                    self.posture.denial_with(
                        EffectClass::NetworkEgress.into(),
                        "connect",
                        to,
                        advice,
                    ),
                );
            }
            (_, Some(_)) => match self.name_at(to) {
                Some(name) => self.deny(
                    tool,
                    self.posture
                        .unreadable(format_args!("{name}:{}", to.port()), to.port()),
                ),
                None if !is_local => self.deny(tool, self.posture.unreadable(to, to.port())),
                None => {}
            },
            _ if to.port() == 53 => self.deny(
                tool,
                self.posture
                    .denial(EffectClass::NetworkEgress.into(), "resolve a name", to),
            ),
            _ if !is_local => self.deny(
                tool,
                self.posture
                    .denial(EffectClass::NetworkEgress.into(), "connect", to),
            ),
            _ => {}
        }
        Ok(())
    }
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
