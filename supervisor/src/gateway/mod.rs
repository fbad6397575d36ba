//! A cell's only way out. It reads each request, judges it, and sends on the one that it judged.
//!
//! `inbound` finds out where a connection is going, `exchange` handles each request on it,
//! `verdict` decides, and `upstream` reaches the real server.

mod authority;
mod body;
mod exchange;
mod inbound;
mod lenient;
mod names;
mod presence;
mod refusal;
mod upstream;
mod verdict;

use std::collections::HashMap;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use anyhow::{Context, Result};
use authority::Authority;
use names::Names;
use parking_lot::Mutex;
use pinfold_policy::network::{Endpoint, GatewayRules, HostName};
use pinfold_policy::posture::{CellFile, GATEWAY_ADDRESS, GATEWAY_PORT, Network};
use pinfold_policy::{Posture, Rule};
use pinfold_protocol::shim::Tag;
use presence::Presence;
use rustix::process::Pid;
use tokio::net::{TcpListener, UdpSocket};
use tokio::runtime::Runtime;
use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
pub use upstream::Upstream;

use crate::gates::Asker;
use crate::ledger::Ledger;
use crate::settings::Settings;

/// For each cell: connections, and request bodies that are held in memory to be read.
const MOST_CONNECTIONS: usize = 512;
const MOST_BODIES: usize = 16;

/// How long a client may take over a handshake, a request's head, or the part of a body that is read.
const PATIENCE: Duration = Duration::from_secs(10);

const PROXY: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, GATEWAY_PORT);
/// Taken on every address, for clients that ignore the proxy variables.
const WEB_PORTS: [u16; 2] = [80, 443];

/// Traffic has threads of its own, so that a download never delays a run.
static TRAFFIC: LazyLock<std::io::Result<Runtime>> = LazyLock::new(|| {
    let threads = std::thread::available_parallelism()
        .map_or(1, usize::from)
        .min(4);
    tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_name("gateway")
        .enable_all()
        .build()
});

/// ring, although it has no post-quantum key exchange: each cell makes a key as it starts, and
/// aws-lc takes longer to seed its generator than a whole embedded run may.
#[allow(deprecated)]
pub fn tls_provider() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub struct Gateway {
    posture: Arc<Posture>,
    rules: GatewayRules,
    settings: Arc<Settings>,
    ledger: Arc<Ledger>,
    asker: Asker,
    authority: Authority,
    names: Mutex<Names>,
    /// The endpoints that the policy names with a port, at their addresses in the cell.
    doors: Vec<(SocketAddrV4, Endpoint)>,
    /// The run behind each source port that is about to connect.
    expected: Mutex<HashMap<u16, Tag>>,
    connections: Arc<Semaphore>,
    bodies: Semaphore,
}

/// One connection from a tool.
#[derive(Clone)]
struct Client {
    gateway: Arc<Gateway>,
    tag: Option<Tag>,
    presence: Presence,
}

impl Gateway {
    pub const RESOLVER: SocketAddrV4 = SocketAddrV4::new(GATEWAY_ADDRESS, 53);

    pub fn new(
        posture: &Arc<Posture>,
        settings: &Arc<Settings>,
        ledger: &Arc<Ledger>,
        asker: Asker,
    ) -> Result<Option<Arc<Self>>> {
        let Network::Gateway(rules) = &posture.network else {
            return Ok(None);
        };
        let mut names = Names::default();
        let mut doors: Vec<(SocketAddrV4, Endpoint)> = Vec::new();
        for endpoint in rules
            .tunnels
            .iter()
            .cloned()
            .chain(rules.allow.iter().filter_map(|pattern| pattern.endpoint()))
        {
            let address = match &endpoint.host {
                host if host.is_localhost() => Ipv4Addr::LOCALHOST,
                HostName::Name(name) => names.address_of(name),
                HostName::Address(IpAddr::V4(address)) => *address,
                HostName::Address(IpAddr::V6(_)) => continue,
            };
            let address = SocketAddrV4::new(address, endpoint.port);
            if doors.iter().all(|(other, _)| *other != address) {
                doors.push((address, endpoint));
            }
        }
        Ok(Some(Arc::new(Self {
            posture: posture.clone(),
            rules: rules.clone(),
            settings: settings.clone(),
            ledger: ledger.clone(),
            authority: Authority::new().context("making the cell's certificate authority")?,
            names: Mutex::new(names),
            expected: Mutex::default(),
            connections: Arc::new(Semaphore::new(MOST_CONNECTIONS)),
            bodies: Semaphore::new(MOST_BODIES),
            asker,
            doors,
        })))
    }

    pub fn files(&self) -> Result<Vec<(CellFile, String)>> {
        let mut bundle = self.authority.certificate();
        // Through a tunnel, a tool meets the real server.
        if !self.rules.tunnels.is_empty() {
            bundle += &self.upstream()?.roots_as_text();
        }
        let host = rustix::system::uname()
            .nodename()
            .to_string_lossy()
            .into_owned();
        Ok(vec![
            (CellFile::Authority, bundle),
            (
                CellFile::Resolver,
                format!("nameserver {GATEWAY_ADDRESS}\n"),
            ),
            (
                CellFile::Hosts,
                format!("127.0.0.1 localhost {host}\n::1 localhost\n"),
            ),
        ])
    }

    /// A door on a web port needs only its address to exist, so it takes any free port.
    pub fn listeners(&self) -> Vec<SocketAddrV4> {
        let web = WEB_PORTS.map(|port| SocketAddrV4::new(Ipv4Addr::UNSPECIFIED, port));
        let door = |(address, _): &(SocketAddrV4, _)| {
            if WEB_PORTS.contains(&address.port()) {
                SocketAddrV4::new(*address.ip(), 0)
            } else {
                *address
            }
        };
        [PROXY]
            .into_iter()
            .chain(web)
            .chain(self.doors.iter().map(door))
            .collect()
    }

    pub fn listens_at(&self, address: SocketAddr) -> bool {
        address == PROXY.into() || self.endpoint_at(address).is_some()
    }

    /// What a tool means by an address in the cell.
    fn endpoint_at(&self, address: SocketAddr) -> Option<Endpoint> {
        let door = self
            .doors
            .iter()
            .find(|(door, _)| address == (*door).into());
        door.map(|(_, endpoint)| endpoint.clone()).or_else(|| {
            let host = HostName::Name(self.name_at(address.ip())?);
            WEB_PORTS.contains(&address.port()).then_some(Endpoint {
                host,
                port: address.port(),
            })
        })
    }

    pub fn name_at(&self, address: IpAddr) -> Option<String> {
        self.names.lock().name_at(address)
    }

    pub fn expect(&self, source_port: u16, tag: Tag) {
        self.expected.lock().insert(source_port, tag);
    }

    fn upstream(&self) -> Result<&Upstream> {
        if let Some(upstream) = self.settings.upstream.get() {
            return Ok(upstream);
        }
        let upstream = Upstream::new(&self.settings.policy.network)?;
        Ok(self.settings.upstream.get_or_init(|| upstream))
    }

    /// Takes the sockets for [`Self::listeners`], then the resolver's.
    pub fn serve(
        self: Arc<Self>,
        shim: Pid,
        mut sockets: Vec<OwnedFd>,
        closing: CancellationToken,
    ) -> Result<()> {
        let resolver =
            std::net::UdpSocket::from(sockets.pop().context("the resolver's socket is missing")?);
        resolver.set_nonblocking(true)?;
        tokio::spawn(
            closing.clone().run_until_cancelled_owned(names::serve(
                self.clone(),
                UdpSocket::from_std(resolver)?,
            )),
        );
        for listener in sockets.into_iter().map(std::net::TcpListener::from) {
            listener.set_nonblocking(true)?;
            let accept =
                self.clone()
                    .accept(shim, TcpListener::from_std(listener)?, closing.clone());
            tokio::spawn(closing.clone().run_until_cancelled_owned(accept));
        }
        Ok(())
    }

    async fn accept(self: Arc<Self>, shim: Pid, listener: TcpListener, closing: CancellationToken) {
        let own_port = listener.local_addr().map_or(0, |address| address.port());
        loop {
            let accepted = listener
                .accept()
                .await
                .and_then(|(stream, from)| Ok((stream.into_std()?, from)));
            let (Ok((stream, from)), Ok(traffic)) = (accepted, &*TRAFFIC) else {
                tokio::time::sleep(Duration::from_millis(50)).await;
                continue;
            };
            let client = Client {
                tag: self.expected.lock().remove(&from.port()),
                gateway: self.clone(),
                presence: Presence {
                    shim,
                    ports: [from.port(), own_port],
                },
            };
            match self.connections.clone().try_acquire_owned() {
                Ok(held) => {
                    _ = traffic.spawn(closing.clone().run_until_cancelled_owned(async move {
                        (client.serve(stream).await, held)
                    }))
                }
                Err(_) => self.ledger.deny(
                    client.tag,
                    self.posture.denial(
                        Rule::Limit,
                        "connect",
                        format_args!("open connections ({MOST_CONNECTIONS})"),
                    ),
                ),
            }
            tokio::task::yield_now().await;
        }
    }
}
