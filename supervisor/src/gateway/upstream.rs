//! Reaching the real server, directly or through the operator's proxy, and verifying it.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use hyper::body::Incoming;
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, Response, header};
use hyper_util::client::proxy::matcher::{Intercept, Matcher};
use hyper_util::rt::TokioIo;
use pinfold_policy::OsText;
use pinfold_policy::network::{Endpoint, HostName, NetworkPolicy, is_host_local};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::{ClientConfig, RootCertStore};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_rustls::TlsConnector;

use super::Client;
use super::body::Payload;
use super::exchange::Target;
use super::inbound::{BUFFER, Stream};
use super::refusal::Refusal;

const CONNECTING: Duration = Duration::from_secs(30);
/// Each of a name's addresses gets this head start over the next.
const HEAD_START: Duration = Duration::from_millis(250);

/// What all cells under one policy share.
pub struct Upstream {
    roots: Vec<CertificateDer<'static>>,
    tls: TlsConnector,
    proxies: Matcher,
}

fn own_roots(policy: &NetworkPolicy) -> Result<Vec<CertificateDer<'static>>> {
    let mut roots = Vec::new();
    for file in &policy.ca_files {
        let name = || format!("[network] ca_files: {}", OsText::from(file));
        ensure!(file.is_absolute(), "{} is not an absolute path", name());
        let found: Vec<_> = CertificateDer::pem_file_iter(file)
            .and_then(Iterator::collect)
            .with_context(name)?;
        ensure!(
            !found.is_empty(),
            "{} holds no certificate in PEM form",
            name()
        );
        roots.extend(found);
    }
    Ok(roots)
}

/// The policy's proxy, or else the one in the supervisor's own environment.
fn proxies(policy: &NetworkPolicy) -> Result<Matcher> {
    let Some(proxy) = &policy.proxy else {
        return Ok(Matcher::from_env());
    };
    let matcher = Matcher::builder()
        .all(proxy.as_str())
        .no(policy.no_proxy.as_deref().unwrap_or_default())
        .build_strict();
    let is_http = proxy.starts_with("http://") || proxy.starts_with("https://");
    matcher
        .ok()
        .filter(|_| is_http)
        .context("[network] proxy must be an http:// or https:// URL")
}

impl Upstream {
    pub fn check(policy: &NetworkPolicy) -> Result<()> {
        own_roots(policy)?;
        policy
            .proxy
            .as_ref()
            .map_or(Ok(()), |_| proxies(policy).map(drop))
    }

    pub fn new(policy: &NetworkPolicy) -> Result<Self> {
        crate::use_built_in_name_services();
        let roots = [
            rustls_native_certs::load_native_certs().certs,
            own_roots(policy)?,
        ]
        .concat();
        let mut store = RootCertStore::empty();
        store.add_parsable_certificates(roots.iter().cloned());
        let mut config = ClientConfig::builder_with_provider(super::tls_provider())
            .with_safe_default_protocol_versions()?
            .with_root_certificates(store)
            .with_no_client_auth();
        config.alpn_protocols = vec![b"http/1.1".into()];
        Ok(Self {
            roots,
            tls: Arc::new(config).into(),
            proxies: proxies(policy)?,
        })
    }

    pub fn roots_as_text(&self) -> String {
        let block = |root: &CertificateDer| {
            let lines: Vec<String> = root
                .chunks(48)
                .map(|line| BASE64_STANDARD.encode(line))
                .collect();
            format!(
                "-----BEGIN CERTIFICATE-----\n{}\n-----END CERTIFICATE-----\n",
                lines.join("\n")
            )
        };
        self.roots.iter().map(block).collect()
    }

    async fn secure(&self, stream: Box<dyn Stream>, host: &HostName) -> Result<Box<dyn Stream>> {
        let secured = timeout(
            CONNECTING,
            self.tls.connect(ServerName::try_from(host.bare())?, stream),
        )
        .await?;
        Ok(Box::new(secured.context("its certificate or TLS was not accepted (the operator can add an authority under [network] ca_files)")?))
    }

    async fn reach_proxy(&self, proxy: &Intercept) -> Result<Box<dyn Stream>> {
        let (at, tls) = proxy_endpoint(proxy)?;
        let stream = connect(resolve(&at).await?)
            .await
            .context("the upstream proxy does not answer")?;
        if tls {
            self.secure(stream, &at.host).await
        } else {
            Ok(stream)
        }
    }

    async fn tunnel(&self, proxy: &Intercept, to: &Endpoint) -> Result<Box<dyn Stream>> {
        let mut request = Request::connect(to.to_string())
            .header(header::HOST, to.to_string())
            .body(Payload::default())?;
        request.headers_mut().extend(
            proxy
                .basic_auth()
                .map(|login| (header::PROXY_AUTHORIZATION, login.clone())),
        );
        let response = timeout(
            CONNECTING,
            speak_http(self.reach_proxy(proxy).await?)
                .await?
                .send_request(request),
        )
        .await??;
        ensure!(
            response.status().is_success(),
            "the upstream proxy answered {}",
            response.status()
        );
        Ok(Box::new(TokioIo::new(hyper::upgrade::on(response).await?)))
    }
}

/// Where a proxy is, and whether it speaks TLS.
fn proxy_endpoint(proxy: &Intercept) -> Result<(Endpoint, bool)> {
    let tls = proxy.uri().scheme_str() == Some("https");
    ensure!(
        tls || proxy.uri().scheme_str() == Some("http"),
        "the upstream proxy is not an HTTP proxy"
    );
    let authority = proxy
        .uri()
        .authority()
        .context("the upstream proxy has no host")?;
    Ok((
        Endpoint::parse(authority.as_str(), Some(if tls { 443 } else { 80 }))
            .map_err(anyhow::Error::msg)?,
        tls,
    ))
}

async fn resolve(to: &Endpoint) -> Result<Vec<SocketAddr>> {
    Ok(timeout(
        CONNECTING,
        tokio::net::lookup_host((to.host.bare(), to.port)),
    )
    .await??
    .collect())
}

async fn connect(addresses: Vec<SocketAddr>) -> Result<Box<dyn Stream>> {
    let (mut attempts, mut addresses) = (JoinSet::new(), addresses.into_iter());
    let mut failure = anyhow::anyhow!("the name has no address");
    loop {
        _ = addresses
            .next()
            .map(|address| attempts.spawn(timeout(CONNECTING, TcpStream::connect(address))));
        match timeout(HEAD_START, attempts.join_next()).await {
            Ok(Some(Ok(Ok(Ok(stream))))) => {
                return Ok(stream.set_nodelay(true).map(|()| Box::new(stream))?);
            }
            Ok(Some(attempt)) => {
                failure = attempt?.map_or_else(Into::into, |attempt| {
                    attempt.err().map_or(failure, Into::into)
                })
            }
            Ok(None) => return Err(failure),
            Err(_) => {}
        }
    }
}

async fn speak_http(stream: Box<dyn Stream>) -> Result<SendRequest<Payload>> {
    let (sender, connection) = http1::Builder::new()
        .max_buf_size(BUFFER)
        .title_case_headers(true)
        .handshake(TokioIo::new(stream))
        .await?;
    // It ends when the sender and the response in progress have been dropped.
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

fn unreachable(to: &Endpoint, error: impl Into<anyhow::Error>) -> Refusal {
    Refusal::Unreachable(format!("cannot reach {to}: {:#}", error.into()))
}

/// An open connection on which requests for one target can be sent.
pub struct Link {
    pub target: Target,
    sender: SendRequest<Payload>,
    /// Plain HTTP goes to a proxy as requests with whole URLs.
    proxy: Option<Intercept>,
}

impl Link {
    /// An error comes with the request, if nothing of it was sent.
    pub async fn send(
        &mut self,
        mut request: Request<Payload>,
    ) -> Result<Response<Incoming>, (Refusal, Option<Request<Payload>>)> {
        let to = &self.target.to;
        if let Err(error) = self.sender.ready().await {
            return Err((unreachable(to, error), Some(request)));
        }
        if let Some(proxy) = &self.proxy {
            let path = request
                .uri()
                .path_and_query()
                .map_or("/", |path| path.as_str());
            *request.uri_mut() = format!("http://{}{path}", self.target.authority())
                .parse()
                .map_err(|error| (unreachable(to, error as hyper::http::uri::InvalidUri), None))?;
            request.headers_mut().extend(
                proxy
                    .basic_auth()
                    .map(|login| (header::PROXY_AUTHORIZATION, login.clone())),
            );
        }
        self.sender
            .try_send_request(request)
            .await
            .map_err(|mut error| {
                let unsent = error.take_message();
                (unreachable(to, error.into_error()), unsent)
            })
    }
}

enum Way {
    Direct(Vec<SocketAddr>),
    Proxy(Intercept),
}

impl Client {
    /// The addresses that are checked here are the ones that are dialled.
    async fn way(&self, upstream: &Upstream, target: &Target) -> Result<Way, Refusal> {
        let (to, rules) = (&target.to, &self.gateway.rules);
        if let Some(address) = rules.resolve.get(&to.host) {
            return Ok(Way::Direct(vec![*address]));
        }
        let is_local = |host: &HostName| {
            host.is_localhost()
                || matches!(host, HostName::Address(address) if is_host_local(*address))
        };
        let url = format!("{}://{to}/", if target.tls { "https" } else { "http" })
            .parse()
            .ok();
        let proxy = url
            .and_then(|url| upstream.proxies.intercept(&url))
            .filter(|_| !is_local(&to.host));
        // A proxy resolves names itself, which matters only if it shares this host's loopback.
        let is_remote = |proxy| proxy_endpoint(proxy).is_ok_and(|(at, _)| !is_local(&at.host));
        let found = match &proxy {
            None => resolve(to).await.map_err(|error| unreachable(to, error))?,
            Some(proxy) if is_remote(proxy) => Vec::new(),
            Some(_) => timeout(Duration::from_secs(2), resolve(to))
                .await
                .ok()
                .and_then(Result::ok)
                .unwrap_or_default(),
        };
        let (allowed, refused): (Vec<_>, Vec<_>) = found
            .into_iter()
            .partition(|address| rules.may_dial(to, address.ip()));
        if let Some(address) = refused
            .first()
            .filter(|_| allowed.is_empty() || proxy.is_some())
        {
            let advice = format!(
                "{} is the host's own, link-local or denied. The operator can name the address and port under [network] allow.",
                address.ip()
            );
            return Err(self.keep_in(to, &advice));
        }
        Ok(proxy.map_or(Way::Direct(allowed), Way::Proxy))
    }

    pub(super) async fn dial(&self, to: &Endpoint) -> Result<Box<dyn Stream>, Refusal> {
        let upstream = self
            .gateway
            .upstream()
            .map_err(|error| unreachable(to, error))?;
        let stream = match self
            .way(
                upstream,
                &Target {
                    to: to.clone(),
                    tls: true,
                },
            )
            .await?
        {
            Way::Direct(addresses) => connect(addresses).await,
            Way::Proxy(proxy) => upstream.tunnel(&proxy, to).await,
        };
        stream.map_err(|error| unreachable(to, error))
    }

    pub(super) async fn link(&self, target: &Target) -> Result<Link, Refusal> {
        let failed = |error: anyhow::Error| unreachable(&target.to, error);
        let upstream = self.gateway.upstream().map_err(failed)?;
        let (stream, proxy) = match target.tls {
            true => (
                upstream
                    .secure(self.dial(&target.to).await?, &target.to.host)
                    .await,
                None,
            ),
            false => match self.way(upstream, target).await? {
                Way::Direct(addresses) => (connect(addresses).await, None),
                Way::Proxy(proxy) => (upstream.reach_proxy(&proxy).await, Some(proxy)),
            },
        };
        Ok(Link {
            target: target.clone(),
            sender: speak_http(stream.map_err(failed)?).await.map_err(failed)?,
            proxy,
        })
    }
}
