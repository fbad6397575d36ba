//! The named parameters of a request. Frameworks merge the query string with the body, and either
//! may win, so all are kept.

use std::borrow::Cow;

use super::body::Body;
use super::head::{FORM, Head};
use super::json::{Field, Json};
use super::multipart;

/// The name under which Rails offers a body that is a JSON list.
pub(super) const LIST: &str = "_json";

const MAX_FORM_FIELDS: usize = 4096;

pub(super) struct Fields {
    /// What the client meant to send.
    pub stated: Vec<Field>,
    /// What a server finds that believes the content type and reads a JSON body as a form. `curl -d`
    /// sends such bodies, and GitHub reads them as JSON.
    pub accidental: Vec<Field>,
}

impl Fields {
    /// `None` if some of the body cannot be read.
    pub fn read(head: &Head, body: Body) -> Option<Self> {
        let decoded = body.decode(head).filter(|decoded| decoded.complete)?;
        let bytes = &*decoded.bytes;
        let mut fields = Self {
            stated: head.parameters().map(field).collect(),
            accidental: vec![],
        };
        if bytes.is_empty() {
            return Some(fields);
        }
        head.media_type()?;
        let content_type = head.values("content-type").next().unwrap_or_default();
        if !is_utf8(content_type) {
            return None;
        }
        let is_form = head.has_media_type(FORM);
        let is_encoded = matches!(decoded.bytes, Cow::Owned(_));
        if content_type.to_ascii_lowercase().starts_with("multipart/") {
            fields
                .stated
                .extend(multipart::parse(content_type, bytes).filter(|_| !is_encoded)?);
        } else if let Some(json) = Json::parse(bytes) {
            match json {
                Json::Object(members) => fields.stated.extend(members),
                Json::List(_) => fields.stated.push((LIST.to_owned(), json)),
                _ => return None,
            }
            if is_form {
                fields.accidental = form(body.bytes)?;
            }
        } else if head.has_media_type("application/graphql") {
            fields
                .stated
                .push(field(("query".into(), str::from_utf8(bytes).ok()?.into())));
        } else if is_form && !is_encoded && starts_like_a_form(bytes) {
            fields.stated.extend(form(bytes)?);
        } else {
            return None;
        }
        Some(fields)
    }

    pub fn all(&self) -> impl Iterator<Item = &Field> {
        self.stated.iter().chain(&self.accidental)
    }
}

/// The pairs of a form or query string. Some servers also split at `;`, so a pair with one is
/// given both whole and in pieces.
pub(super) fn form_pairs(form: &[u8]) -> impl Iterator<Item = (Cow<'_, str>, Cow<'_, str>)> {
    form.split(|byte| *byte == b'&')
        .flat_map(|pair| {
            let pieces = pair
                .contains(&b';')
                .then(|| pair.split(|byte| *byte == b';'));
            std::iter::once(pair).chain(pieces.into_iter().flatten())
        })
        .flat_map(form_urlencoded::parse)
}

/// The words of a name such as `_json[][query]`.
pub(super) fn words(name: &str) -> impl Iterator<Item = &str> {
    name.split(['[', ']'])
        .map(str::trim)
        .filter(|word| !word.is_empty())
}

fn form(bytes: &[u8]) -> Option<Vec<Field>> {
    let mut pairs = form_pairs(bytes).filter(|(_, value)| !value.is_empty());
    let fields = pairs.by_ref().take(MAX_FORM_FIELDS).map(field).collect();
    pairs.next().is_none().then_some(fields)
}

fn field((name, value): (Cow<str>, Cow<str>)) -> Field {
    (name.into_owned(), Json::Text(value.into_owned()))
}

/// Anything else may be JSON to a parser that forgives comments, a byte order mark or trailing text.
fn starts_like_a_form(bytes: &[u8]) -> bool {
    bytes
        .first()
        .is_some_and(|byte| byte.is_ascii_alphabetic() || *byte == b'_')
}

pub(super) fn is_utf8(content_type: &str) -> bool {
    content_type
        .to_ascii_lowercase()
        .split("charset")
        .skip(1)
        .all(|rest| {
            let name = rest
                .split(';')
                .next()
                .unwrap_or_default()
                .trim_matches(['=', '"', ' ']);
            matches!(name, "utf-8" | "utf8" | "us-ascii" | "iso-8859-1")
        })
}
