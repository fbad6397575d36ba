//! The gateway's own answers, worded so that each client shows them to its user.

use hyper::ext::ReasonPhrase;
use hyper::header::{self, HeaderMap, HeaderValue};
use hyper::{Response, StatusCode};
use pinfold_policy::Denial;

use super::body::Payload;

pub enum Refusal {
    /// It is in the run's report already.
    Denied(Box<Denial>),
    Malformed(String),
    Slow,
    /// The server's fault or the network's, so no denial.
    Unreachable(String),
}

impl Refusal {
    /// The headers that [`Self::response`] goes by.
    pub fn style_of(headers: &HeaderMap) -> HeaderMap {
        [header::ACCEPT, header::CONTENT_TYPE, header::USER_AGENT]
            .into_iter()
            .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())))
            .collect()
    }

    /// pip shows the reason phrase, git a plain body, and npm and gh a member of a JSON body.
    pub fn response(self, request: &HeaderMap) -> Response<Payload> {
        let (status, text) = match self {
            Self::Denied(denial) => (
                StatusCode::FORBIDDEN,
                format!(
                    "Pinfold denied {} ({}). {}",
                    denial.rule, denial.operation, denial.hint
                ),
            ),
            Self::Malformed(why) => (
                StatusCode::BAD_REQUEST,
                format!("Pinfold's gateway cannot read this request: {why}"),
            ),
            Self::Slow => (
                StatusCode::REQUEST_TIMEOUT,
                "Pinfold's gateway waited too long for this request's body".into(),
            ),
            Self::Unreachable(why) => (StatusCode::BAD_GATEWAY, format!("Pinfold's gateway {why}")),
        };
        let text = pinfold_policy::printable(&text);
        let says = |name, word| {
            request
                .get(name)
                .is_some_and(|value| value.to_str().is_ok_and(|value| value.contains(word)))
        };
        let wants_json = says(header::ACCEPT, "json")
            || says(header::CONTENT_TYPE, "json")
            || says(header::USER_AGENT, "npm/");
        let (kind, body) = match wants_json {
            true => (
                "application/json",
                serde_json::json!({ "error": text, "message": text }).to_string(),
            ),
            false => ("text/plain; charset=utf-8", text.clone()),
        };
        let mut response = Response::new(Payload::whole(body + "\n"));
        *response.status_mut() = status;
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
        _ = ReasonPhrase::try_from(text).map(|reason| response.extensions_mut().insert(reason));
        response
    }
}
