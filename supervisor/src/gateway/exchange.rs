//! One request: made unambiguous, judged in that form, and sent on in that form.

use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use hyper::body::{Body as _, Incoming};
use hyper::header::{self, HeaderMap, HeaderName, HeaderValue};
use hyper::http::request::Parts;
use hyper::{Method, Request, Response, StatusCode, Version};
use parking_lot::Mutex;
use pinfold_policy::network::Endpoint;
use pinfold_policy::request::{self, Head, Verdict};
use tokio::time::timeout;

use super::body::Payload;
use super::lenient::Turn;
use super::refusal::Refusal;
use super::upstream::Link;
use super::{Client, PATIENCE};

/// Past this size a body is classified away from the threads that carry traffic.
const SMALL_BODY: usize = 16 << 10;

const LONGEST_METHOD: usize = 32;

/// These are about one connection, so they are not passed on.
const HOP_BY_HOP: [&str; 11] = [
    "connection",
    "keep-alive",
    "proxy-connection",
    "proxy-authenticate",
    "proxy-authorization",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
    "http2-settings",
    "expect",
];

#[derive(Clone, PartialEq, Eq)]
pub struct Target {
    pub to: Endpoint,
    pub tls: bool,
}

impl Target {
    fn default_port(&self) -> u16 {
        if self.tls { 443 } else { 80 }
    }

    /// As in a `Host` header.
    pub fn authority(&self) -> String {
        if self.to.port == self.default_port() {
            self.to.host.to_string()
        } else {
            self.to.to_string()
        }
    }
}

/// The requests of one connection.
pub struct Exchange {
    client: Client,
    /// Unset on the proxy, where each request's URL says.
    target: Option<Target>,
    link: Mutex<Option<Link>>,
    admitted: Mutex<Option<Endpoint>>,
    pub turn: Turn,
}

fn drop_hop_by_hop(headers: &mut HeaderMap) {
    let listed = headers
        .get_all(header::CONNECTION)
        .iter()
        .filter_map(|value| value.to_str().ok());
    let listed: Vec<HeaderName> = listed
        .flat_map(|value| value.split(','))
        .filter_map(|name| name.trim().parse().ok())
        .collect();
    listed
        .iter()
        .map(HeaderName::as_str)
        .chain(HOP_BY_HOP)
        .for_each(|name| _ = headers.remove(name));
}

fn with_head<T>(parts: &Parts, work: impl FnOnce(&Head) -> T) -> T {
    let values: Vec<_> = parts
        .headers
        .iter()
        .map(|(name, value)| (name.as_str(), String::from_utf8_lossy(value.as_bytes())))
        .collect();
    let headers: Vec<(&str, &str)> = values
        .iter()
        .map(|(name, value)| (*name, &**value))
        .collect();
    work(&Head {
        method: parts.method.as_str(),
        path: parts.uri.path(),
        query: parts.uri.query(),
        headers: &headers,
    })
}

impl Exchange {
    pub fn new(client: Client, target: Option<Target>) -> Self {
        Self {
            client,
            target,
            link: Mutex::default(),
            admitted: Mutex::default(),
            turn: Turn::new(),
        }
    }

    /// The connection reads the body before it polls the answer, so the turn ends at once.
    pub fn answer(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> impl Future<Output = Result<Response<Payload>, Infallible>> {
        self.turn.set(false);
        let (parts, body) = request.map(Payload::streaming).into_parts();
        async move {
            let ended = body.ended.clone();
            let response = self.respond(parts, body).await;
            self.turn.set(ended.load(Relaxed));
            Ok(response)
        }
    }

    async fn respond(&self, mut parts: Parts, mut body: Payload) -> Response<Payload> {
        let holds_back = parts.headers.contains_key(header::EXPECT);
        let refusal = match self.clear(&mut parts, &mut body).await {
            Ok(target) => {
                let headers = Refusal::style_of(&parts.headers);
                return self
                    .forward(&target, Request::from_parts(parts, body))
                    .await
                    .unwrap_or_else(|refusal| refusal.response(&headers));
            }
            Err(refusal) => refusal,
        };
        if matches!(refusal, Refusal::Denied(_)) && !holds_back {
            _ = timeout(PATIENCE / 5, body.discard()).await;
        }
        refusal.response(&parts.headers)
    }

    /// The one host that the tunnel, the TLS name, the URL and the header all name.
    fn target(&self, parts: &Parts) -> Result<Target, Refusal> {
        let named = parts.uri.authority().map(|authority| authority.as_str());
        let target = match (&self.target, named, parts.uri.scheme_str()) {
            (Some(target), ..) => target.clone(),
            (None, Some(named), Some(scheme @ ("http" | "https"))) => {
                let tls = scheme == "https";
                Target {
                    to: Endpoint::parse(named, Some(if tls { 443 } else { 80 }))
                        .map_err(Refusal::Malformed)?,
                    tls,
                }
            }
            _ => {
                return Err(Refusal::Malformed(
                    "a request to the proxy needs an http:// or https:// URL".into(),
                ));
            }
        };
        let headers = parts
            .headers
            .get_all(header::HOST)
            .iter()
            .map(|value| value.to_str().unwrap_or("?"));
        match named.into_iter().chain(headers).find(|name| {
            !Endpoint::parse(name, Some(target.to.port)).is_ok_and(|named| {
                named.port == target.to.port && named.host.is_same(&target.to.host)
            })
        }) {
            Some(other) => Err(self.client.mismatch(&target.to, other)),
            None => Ok(target),
        }
    }

    async fn clear(&self, parts: &mut Parts, body: &mut Payload) -> Result<Target, Refusal> {
        let target = self.target(parts)?;
        // An offer of HTTP/2 can simply be declined.
        let upgrades = parts
            .headers
            .get_all(header::UPGRADE)
            .iter()
            .any(|protocol| protocol != "h2c");
        if upgrades || parts.method == Method::CONNECT {
            return Err(self.client.unreadable(&target.to));
        }
        if parts
            .headers
            .get_all(header::TRANSFER_ENCODING)
            .iter()
            .any(|coding| !coding.as_bytes().eq_ignore_ascii_case(b"chunked"))
        {
            return Err(Refusal::Malformed(
                "the only transfer coding that the gateway takes is chunked".into(),
            ));
        }
        if parts.method.as_str().len() > LONGEST_METHOD {
            return Err(Refusal::Malformed(format!(
                "a method has at most {LONGEST_METHOD} letters"
            )));
        }
        let malformed = |error: &dyn std::fmt::Display| Refusal::Malformed(error.to_string());
        let path = request::normalise_path(parts.uri.path()).map_err(|error| malformed(&error))?;
        let with_query = parts.uri.query().map(|query| format!("{path}?{query}"));
        parts.uri = with_query
            .unwrap_or(path)
            .try_into()
            .map_err(|error| malformed(&error))?;
        parts.version = Version::HTTP_11;
        drop_hop_by_hop(&mut parts.headers);
        parts.headers.insert(
            header::HOST,
            target
                .authority()
                .try_into()
                .map_err(|error| malformed(&error))?,
        );

        if self.admitted.lock().as_ref() != Some(&target.to) {
            self.client.admit(&target.to).await?;
            *self.admitted.lock() = Some(target.to.clone());
        }
        let verdict = self.classify(parts, body).await?;
        // git opens a push with two requests that change nothing. The third names the refs.
        let is_preamble = with_head(parts, |head| request::is_push_preamble(head, body.so_far()));
        self.client
            .judge(&target, parts, verdict, is_preamble)
            .await?;

        let had_length = parts.headers.remove(header::CONTENT_LENGTH).is_some();
        match body.size_hint().exact() {
            Some(0) if !had_length => None,
            Some(length) => parts.headers.insert(header::CONTENT_LENGTH, length.into()),
            None => parts.headers.insert(
                header::TRANSFER_ENCODING,
                HeaderValue::from_static("chunked"),
            ),
        };
        Ok(target)
    }

    async fn classify(&self, parts: &Parts, body: &mut Payload) -> Result<Verdict, Refusal> {
        let mut _held = None;
        if body.rest.is_some() && with_head(parts, request::needs_body) {
            _held = Some(self.client.gateway.bodies.acquire().await);
            timeout(PATIENCE, body.read_start())
                .await
                .map_err(|_| Refusal::Slow)?
                .map_err(|error| Refusal::Malformed(error.to_string()))?;
        }
        let classify = || with_head(parts, |head| request::classify(head, body.so_far()));
        Ok(if body.start.len() > SMALL_BODY {
            tokio::task::block_in_place(classify)
        } else {
            classify()
        })
    }

    async fn forward(
        &self,
        target: &Target,
        mut request: Request<Payload>,
    ) -> Result<Response<Payload>, Refusal> {
        let kept = self
            .link
            .lock()
            .take()
            .filter(|link| link.target == *target);
        // The server may have closed a kept connection. A request that never left is tried afresh.
        let (link, response) = 'sent: {
            if let Some(mut link) = kept {
                match link.send(request).await {
                    Ok(response) => break 'sent (link, response),
                    Err((_, Some(unsent))) => request = unsent,
                    Err((refusal, None)) => return Err(refusal),
                }
            }
            let mut link = self.client.link(target).await?;
            let response = link.send(request).await.map_err(|(refusal, _)| refusal)?;
            (link, response)
        };
        *self.link.lock() = Some(link);
        if response.status() == StatusCode::SWITCHING_PROTOCOLS {
            return Err(self.client.unreadable(&target.to));
        }
        let (mut parts, body) = response.into_parts();
        if parts.headers.contains_key(header::TRANSFER_ENCODING) {
            parts.headers.remove(header::CONTENT_LENGTH);
        }
        drop_hop_by_hop(&mut parts.headers);
        // It would send the client to HTTP/3, which cannot leave the cell.
        parts.headers.remove(header::ALT_SVC);
        parts.version = Version::HTTP_11;
        Ok(Response::from_parts(parts, Payload::streaming(body)))
    }
}
