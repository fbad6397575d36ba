//! A tool's connection, up to the point where requests can be read from it.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use hyper::body::Incoming;
use hyper::{Method, Request, Response};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use pinfold_policy::EffectClass;
use pinfold_policy::network::{Endpoint, HostName, MANAGER_PORTS};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, BufReader};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::LazyConfigAcceptor;

use super::body::Payload;
use super::exchange::{Exchange, Target};
use super::refusal::Refusal;
use super::{Client, PATIENCE, PROXY, WEB_PORTS};

/// Bounds a request's head, and what is held of a body in transit.
pub const BUFFER: usize = 256 << 10;

/// SSH and git's own protocol. Refused at `CONNECT`, where the client can still be told why.
const NEVER_HTTP: [u16; 2] = [22, 9418];

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send + 'static {}
impl<T: AsyncRead + AsyncWrite + Unpin + Send + 'static> Stream for T {}

enum Opening {
    Tls,
    Http,
    Other,
    Nothing,
}

async fn sniff(stream: &mut BufReader<impl Stream>) -> Opening {
    let first = match timeout(PATIENCE, stream.fill_buf()).await {
        Ok(Ok(first @ [_, ..])) => first,
        _ => return Opening::Nothing,
    };
    let method = first
        .iter()
        .take_while(|byte| byte.is_ascii_alphabetic())
        .count();
    match &first[method..] {
        [0x16, ..] if method == 0 => Opening::Tls,
        [] | [b' '] | [b' ', b'/' | b'*' | b'h', ..]
            if method > 0 && !first.starts_with(b"PRI ") =>
        {
            Opening::Http
        }
        _ => Opening::Other,
    }
}

impl Client {
    pub async fn serve(self, stream: std::net::TcpStream) -> Result<()> {
        stream.set_nodelay(true)?;
        let (address, stream) = (stream.local_addr()?, TcpStream::from_std(stream)?);
        if address == PROXY.into() {
            return self.proxy(stream).await;
        }
        let Some(to) = self.gateway.endpoint_at(address) else {
            return Ok(());
        };
        let tunnel = self
            .tunnel(&to)
            .await
            .map_err(|_| anyhow::anyhow!("the tunnel was refused"))?;
        self.carry(stream, to, tunnel).await
    }

    /// Serves requests with absolute URLs, until one asks to `CONNECT`.
    async fn proxy(self, stream: TcpStream) -> Result<()> {
        let (exchange, connected) = (
            Arc::new(Exchange::new(self.clone(), None)),
            Arc::new(Mutex::new(None)),
        );
        let stream = exchange.turn.wrap(stream);
        let answer = |mut request: Request<Incoming>| {
            exchange.turn.set(false);
            let (client, exchange, connected) = (self.clone(), exchange.clone(), connected.clone());
            async move {
                if request.method() != Method::CONNECT {
                    return exchange.answer(request).await;
                }
                Ok::<_, Infallible>(match client.connect(&request).await {
                    Ok((to, tunnel)) => {
                        *connected.lock() = Some((hyper::upgrade::on(&mut request), to, tunnel));
                        Response::new(Payload::default())
                    }
                    Err(refusal) => refusal.response(request.headers()),
                })
            }
        };
        server()
            .serve_connection(TokioIo::new(stream), hyper::service::service_fn(answer))
            .with_upgrades()
            .await?;
        let Some((upgrade, to, tunnel)) = connected.lock().take() else {
            return Ok(());
        };
        self.carry(TokioIo::new(upgrade.await?), to, tunnel).await
    }

    async fn connect(
        &self,
        request: &Request<Incoming>,
    ) -> Result<(Endpoint, Option<Box<dyn Stream>>), Refusal> {
        let to = Endpoint::parse(
            request
                .uri()
                .authority()
                .map_or("", |authority| authority.as_str()),
            None,
        )
        .map_err(Refusal::Malformed)?;
        let tunnel = self.tunnel(&to).await?;
        if tunnel.is_none() && NEVER_HTTP.contains(&to.port) {
            return Err(self.unreadable(&to));
        }
        Ok((to, tunnel))
    }

    /// The way to an endpoint whose bytes pass unread, if `to` is one.
    async fn tunnel(&self, to: &Endpoint) -> Result<Option<Box<dyn Stream>>, Refusal> {
        let posture = &self.gateway.posture;
        if MANAGER_PORTS.contains(&to.port) && posture.denies(EffectClass::EnclosureControl) {
            return Err(self.deny(posture.denial(
                EffectClass::EnclosureControl.into(),
                "connect",
                to,
            )));
        }
        if !self.gateway.rules.tunnels.contains(to) {
            return Ok(None);
        }
        self.admit(to).await?;
        self.record_tunnel(to);
        self.dial(to).await.map(Some)
    }

    async fn carry(
        self,
        mut stream: impl Stream,
        to: Endpoint,
        tunnel: Option<Box<dyn Stream>>,
    ) -> Result<()> {
        if let Some(mut tunnel) = tunnel {
            tokio::io::copy_bidirectional_with_sizes(&mut stream, &mut tunnel, 64 << 10, 64 << 10)
                .await?;
            return Ok(());
        }
        let mut stream = BufReader::with_capacity(1024, stream);
        match sniff(&mut stream).await {
            Opening::Http => {
                self.read_requests(stream, Target { to, tls: false })
                    .await?
            }
            Opening::Tls => self.terminate(stream, to).await?,
            // Browsers open connections that they never use. Other protocols wait for the server.
            Opening::Nothing if WEB_PORTS.contains(&to.port) => {}
            _ => _ = self.unreadable(&to),
        }
        Ok(())
    }

    async fn terminate(self, stream: impl Stream, to: Endpoint) -> Result<()> {
        let hello = timeout(
            PATIENCE,
            LazyConfigAcceptor::new(Default::default(), stream),
        )
        .await??;
        if let Some(name) = hello.client_hello().server_name().filter(|name| {
            !name
                .parse::<HostName>()
                .is_ok_and(|named| named.is_same(&to.host))
        }) {
            self.mismatch(&to, name);
            return Ok(());
        }
        let accepted = timeout(
            PATIENCE,
            hello.into_stream(self.gateway.authority.server(&to.host)?),
        )
        .await?;
        let stream = accepted.inspect_err(|error| self.explain_handshake(&to, error))?;
        let mut stream = BufReader::with_capacity(1024, stream);
        match sniff(&mut stream).await {
            Opening::Http => self.read_requests(stream, Target { to, tls: true }).await?,
            Opening::Nothing => {}
            _ => _ = self.unreadable(&to),
        }
        Ok(())
    }

    fn explain_handshake(&self, to: &Endpoint, error: &std::io::Error) {
        use rustls::{AlertDescription as Alert, Error};
        match error.get_ref().and_then(|inner| inner.downcast_ref()) {
            Some(Error::NoApplicationProtocol) => _ = self.unreadable(to),
            Some(Error::AlertReceived(
                Alert::UnknownCA | Alert::BadCertificate | Alert::CertificateUnknown,
            )) => {
                let mut denial = self.gateway.posture.unreadable(to, to.port);
                denial.hint = "The program does not trust the gateway's certificate. Give it the authority in the file that SSL_CERT_FILE names.".into();
                self.deny(denial);
            }
            _ => {}
        }
    }

    async fn read_requests(self, stream: impl Stream, target: Target) -> Result<()> {
        let exchange = Arc::new(Exchange::new(self, Some(target)));
        let stream = exchange.turn.wrap(stream);
        let answer = hyper::service::service_fn(move |request| exchange.clone().answer(request));
        Ok(server()
            .serve_connection(TokioIo::new(stream), answer)
            .await?)
    }
}

fn server() -> hyper::server::conn::http1::Builder {
    let mut builder = hyper::server::conn::http1::Builder::new();
    builder
        .timer(TokioTimer::new())
        .header_read_timeout(PATIENCE)
        .max_buf_size(BUFFER)
        .auto_date_header(false);
    builder
}
