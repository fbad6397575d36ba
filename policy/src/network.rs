//! The `[network]` keys, and the gateway's decisions about hosts and addresses.

use std::collections::BTreeMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::serde_as_text;

/// Where Docker's daemon listens when it is offered over TCP.
pub const MANAGER_PORTS: [u16; 2] = [2375, 2376];

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct NetworkPolicy {
    pub(crate) allow: Vec<HostPattern>,
    pub(crate) deny: Vec<HostPattern>,
    pub(crate) reads: Vec<ReadPattern>,
    pub(crate) tunnels: Vec<Endpoint>,
    pub(crate) resolve: BTreeMap<HostName, SocketAddr>,
    pub ca_files: Vec<PathBuf>,
    /// The upstream proxy. It may hold a password, so it stays out of the posture.
    pub proxy: Option<String>,
    pub no_proxy: Option<String>,
}

impl Default for NetworkPolicy {
    fn default() -> Self {
        Self {
            allow: vec![HostPattern::ANY],
            deny: Vec::new(),
            reads: Vec::new(),
            tunnels: Vec::new(),
            resolve: BTreeMap::new(),
            ca_files: Vec::new(),
            proxy: None,
            no_proxy: None,
        }
    }
}

impl NetworkPolicy {
    pub(crate) fn restricts_hosts(&self) -> bool {
        !self.allow.contains(&HostPattern::ANY) || !self.deny.is_empty()
    }
}

/// What the gateway of one cell lets through, apart from the effect classes.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct GatewayRules {
    pub allow: Vec<HostPattern>,
    pub deny: Vec<HostPattern>,
    pub reads: Vec<ReadPattern>,
    /// Endpoints whose bytes pass unread.
    pub tunnels: Vec<Endpoint>,
    pub resolve: BTreeMap<HostName, SocketAddr>,
}

impl GatewayRules {
    pub fn admits(&self, to: &Endpoint) -> bool {
        !self.deny.iter().any(|pattern| pattern.matches(to))
            && (self.allow.iter().any(|pattern| pattern.matches(to)) || self.tunnels.contains(to))
    }

    /// Whether the gateway may dial `address`, which `to` resolved to.
    ///
    /// An address of the host itself or its link must be named: by itself, or as `localhost`. A
    /// name in `allow` does not do, since whoever runs that name's zone chooses its address.
    pub fn may_dial(&self, to: &Endpoint, address: IpAddr) -> bool {
        let literal = Endpoint {
            host: HostName::Address(address.to_canonical()),
            port: to.port,
        };
        let named = |endpoint: &Endpoint| {
            self.tunnels.contains(endpoint)
                || self.allow.iter().any(|pattern| {
                    matches!(pattern.hosts, Hosts::One(_)) && pattern.matches(endpoint)
                })
        };
        !self.deny.iter().any(|pattern| pattern.matches(&literal))
            && (!is_host_local(address) || named(&literal) || (to.host.is_localhost() && named(to)))
    }

    pub fn is_read(&self, method: &str, to: &Endpoint, path: &str) -> bool {
        self.reads
            .iter()
            .any(|pattern| pattern.matches(method, to, path))
    }
}

/// Addresses that mean this machine or its link, in any spelling. Cloud metadata services count.
pub fn is_host_local(address: IpAddr) -> bool {
    const METADATA_V4: Ipv4Addr = Ipv4Addr::new(100, 100, 100, 200);
    const METADATA_V6: Ipv6Addr = Ipv6Addr::new(0xfd00, 0xec2, 0, 0, 0, 0, 0, 0x254);
    match address.to_canonical() {
        IpAddr::V4(v4) => {
            v4.is_loopback()
                || v4.is_link_local()
                || v4.is_multicast()
                || v4.is_broadcast()
                || v4.octets()[0] == 0
                || v4 == METADATA_V4
        }
        IpAddr::V6(v6) => match v6.segments() {
            // IPv4-compatible addresses, which include :: and ::1, and the NAT64 prefix.
            [0, 0, 0, 0, 0, 0, ..] | [0x64, 0xff9b, 0, 0, 0, 0, ..] => {
                is_host_local(Ipv4Addr::from_bits(v6.to_bits() as u32).into())
            }
            _ => v6.is_unicast_link_local() || v6.is_multicast() || v6 == METADATA_V6,
        },
    }
}

/// A host in its one spelling: lower case, no trailing dot, addresses in standard form.
#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum HostName {
    Name(String),
    Address(IpAddr),
}

impl HostName {
    pub fn is_localhost(&self) -> bool {
        matches!(self, Self::Name(name) if name == "localhost")
    }

    /// In a cell, `localhost` and 127.0.0.1 are one address, so a connection could be to either.
    pub fn is_same(&self, other: &Self) -> bool {
        let is_loopback =
            |host: &Self| host.is_localhost() || *host == Self::Address(Ipv4Addr::LOCALHOST.into());
        self == other || (is_loopback(self) && is_loopback(other))
    }

    /// The host as a resolver or a certificate wants it: an IPv6 address has no brackets.
    pub fn bare(&self) -> String {
        match self {
            Self::Name(name) => name.clone(),
            Self::Address(address) => address.to_string(),
        }
    }
}

impl FromStr for HostName {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let unbracketed = text
            .strip_prefix('[')
            .and_then(|rest| rest.strip_suffix(']'))
            .unwrap_or(text);
        if let Ok(address) = unbracketed.parse::<IpAddr>() {
            return Ok(Self::Address(address.to_canonical()));
        }
        let name = text.strip_suffix('.').unwrap_or(text).to_ascii_lowercase();
        let label = |label: &str| {
            (1..64).contains(&label.len())
                && label
                    .bytes()
                    .all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        };
        // Resolvers read 2130706433 and 0x7f.1 as addresses, which would slip past a pattern.
        let numeric =
            |last: &str| last.starts_with("0x") || last.bytes().all(|byte| byte.is_ascii_digit());
        if name.len() > 253
            || !name.split('.').all(label)
            || name.rsplit('.').next().is_some_and(numeric)
        {
            return Err(format!(
                "{text:?} is not a host name or address; write it without scheme or path, as in \"forge.test\""
            ));
        }
        Ok(Self::Name(name))
    }
}

impl fmt::Display for HostName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Address(IpAddr::V6(address)) => write!(f, "[{address}]"),
            other => f.write_str(&other.bare()),
        }
    }
}

fn split_port(text: &str) -> Result<(&str, Option<u16>), String> {
    match text.rsplit_once(':') {
        Some((host, port))
            if !text.contains('/') && (!host.contains(':') || host.ends_with(']')) =>
        {
            match port.parse() {
                Ok(number @ 1..) => Ok((host, Some(number))),
                _ => Err(format!("{text:?} has no valid port")),
            }
        }
        _ => Ok((text, None)),
    }
}

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Endpoint {
    pub host: HostName,
    pub port: u16,
}

impl Endpoint {
    /// Parses `host` or `host:port`.
    pub fn parse(text: &str, default_port: Option<u16>) -> Result<Self, String> {
        let (host, port) = split_port(text)?;
        let host = host.parse()?;
        let port = port
            .or(default_port)
            .ok_or_else(|| format!("{text:?} needs a port, as in \"forge.test:22\""))?;
        Ok(Self { host, port })
    }
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        Self::parse(text, None)
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.host, self.port)
    }
}

/// `*`, `*.domain` or a host, each with an optional port.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct HostPattern {
    hosts: Hosts,
    port: Option<u16>,
}

#[derive(Debug, Clone, PartialEq, Eq, Hash)]
enum Hosts {
    Any,
    Beneath(String),
    One(HostName),
}

impl HostPattern {
    const ANY: Self = Self {
        hosts: Hosts::Any,
        port: None,
    };

    pub fn matches(&self, to: &Endpoint) -> bool {
        self.port.is_none_or(|port| port == to.port)
            && match (&self.hosts, &to.host) {
                (Hosts::Any, _) => true,
                (Hosts::Beneath(domain), HostName::Name(name)) => name
                    .strip_suffix(domain)
                    .is_some_and(|rest| rest.ends_with('.')),
                (Hosts::Beneath(_), HostName::Address(_)) => false,
                (Hosts::One(host), other) => host == other,
            }
    }

    /// The one endpoint that this pattern names, if it names a host and a port.
    pub fn endpoint(&self) -> Option<Endpoint> {
        match (&self.hosts, self.port) {
            (Hosts::One(host), Some(port)) => Some(Endpoint {
                host: host.clone(),
                port,
            }),
            _ => None,
        }
    }
}

impl FromStr for HostPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (host, port) = split_port(text)?;
        let hosts = match (host, host.strip_prefix("*.").map(str::parse)) {
            ("*", _) => Hosts::Any,
            (_, Some(Ok(HostName::Name(domain)))) => Hosts::Beneath(domain),
            _ if host.contains('*') => {
                return Err(format!(
                    "{text:?} is not a host pattern; write \"*\" or \"*.domain\""
                ));
            }
            _ => Hosts::One(host.parse()?),
        };
        Ok(Self { hosts, port })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.hosts {
            Hosts::Any => f.write_str("*"),
            Hosts::Beneath(domain) => write!(f, "*.{domain}"),
            Hosts::One(host) => host.fmt(f),
        }?;
        self.port.map_or(Ok(()), |port| write!(f, ":{port}"))
    }
}

/// A request with an unsafe method that changes nothing: `POST search.test/v1/*`.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct ReadPattern {
    method: String,
    host: HostPattern,
    path: String,
}

impl ReadPattern {
    fn matches(&self, method: &str, to: &Endpoint, path: &str) -> bool {
        self.method == method
            && self.host.matches(to)
            && self
                .path
                .strip_suffix('*')
                .map_or(self.path == path, |prefix| path.starts_with(prefix))
    }
}

impl FromStr for ReadPattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let bad = || {
            format!(
                "{text:?} is not a read pattern; write METHOD host/path with * only at the end, as in \"POST search.test/v1/*\""
            )
        };
        let [method, target] = text.split_whitespace().collect::<Vec<_>>()[..] else {
            return Err(bad());
        };
        let (host, path) = target.split_at(target.find('/').ok_or_else(bad)?);
        if path.strip_suffix('*').unwrap_or(path).contains(['*', '?']) || host.ends_with(':') {
            return Err(bad());
        }
        let method = method.to_ascii_uppercase();
        const METHODS: [&str; 8] = [
            "POST", "PUT", "PATCH", "DELETE", "PROPFIND", "QUERY", "REPORT", "SEARCH",
        ];
        if !METHODS.contains(&method.as_str()) {
            return Err(crate::UnknownName::new("method", &method, METHODS).to_string());
        }
        Ok(Self {
            method,
            host: host.parse()?,
            path: path.to_owned(),
        })
    }
}

impl fmt::Display for ReadPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}{}", self.method, self.host, self.path)
    }
}

serde_as_text!(HostName);
serde_as_text!(Endpoint);
serde_as_text!(HostPattern);
serde_as_text!(ReadPattern);
