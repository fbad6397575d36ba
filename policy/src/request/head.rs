//! A request's line and headers, and what servers may take them to mean.

use std::borrow::Cow;

use super::fields::form_pairs;

/// Everything before the body.
#[derive(Debug, Clone, Copy)]
pub struct Head<'a> {
    pub method: &'a str,
    /// The output of [`normalise_path`](super::normalise_path).
    pub path: &'a str,
    /// Without the `?`.
    pub query: Option<&'a str>,
    /// Names are in lower case.
    pub headers: &'a [(&'a str, &'a str)],
}

/// A set of HTTP methods.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Methods(u8);

impl Methods {
    pub const GET: Self = Self(1);
    /// The safe methods that fetch no content.
    pub const PROBE: Self = Self(2);
    pub const POST: Self = Self(4);
    pub const PUT: Self = Self(8);
    pub const DELETE: Self = Self(16);
    /// `PATCH`, WebDAV's writes and anything unheard of.
    pub const OTHER: Self = Self(32);
    pub const STORE: Self = Self::PUT.or(Self::DELETE).or(Self::OTHER);
    pub const UNSAFE: Self = Self::POST.or(Self::STORE);
    pub const ANY: Self = Self::UNSAFE.or(Self::GET).or(Self::PROBE);

    pub const fn or(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }

    pub const fn overlaps(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    fn named(name: &str) -> Self {
        const NAMES: &[(&str, Methods)] = &[
            ("GET", Methods::GET),
            ("POST", Methods::POST),
            ("PUT", Methods::PUT),
            ("DELETE", Methods::DELETE),
            ("HEAD", Methods::PROBE),
            ("OPTIONS", Methods::PROBE),
            ("PROPFIND", Methods::PROBE),
        ];
        let row = NAMES
            .iter()
            .find(|(known, _)| known.eq_ignore_ascii_case(name.trim()));
        row.map_or(Self::OTHER, |(_, method)| *method)
    }
}

pub(super) const FORM: &str = "application/x-www-form-urlencoded";

impl<'a> Head<'a> {
    /// Every value of a header. CGI and Rack do not tell `_` from `-` in its name.
    pub(super) fn values(&self, name: &'static str) -> impl Iterator<Item = &'a str> {
        let same = |(given, wanted)| given == wanted || (given, wanted) == (b'_', b'-');
        self.headers
            .iter()
            .filter(move |(it, _)| it.len() == name.len() && it.bytes().zip(name.bytes()).all(same))
            .map(|(_, value)| value.trim())
    }

    pub(super) fn parameters(&self) -> impl Iterator<Item = (Cow<'a, str>, Cow<'a, str>)> {
        form_pairs(self.query.unwrap_or_default().as_bytes())
    }

    pub(super) fn has_no_query(&self) -> bool {
        self.query.is_none_or(str::is_empty)
    }

    /// The request's own method, and those that a header or the query string asks for instead.
    pub(super) fn methods(&self) -> Methods {
        let headers = [
            "x-http-method-override",
            "x-http-method",
            "x-method-override",
        ]
        .into_iter()
        .flat_map(|name| self.values(name))
        .flat_map(|value| value.split(','))
        .map(Methods::named);
        let parameters = self
            .parameters()
            .filter(|(name, _)| name.trim().eq_ignore_ascii_case("_method"))
            .map(|(_, value)| Methods::named(&value));
        headers
            .chain(parameters)
            .fold(Methods::named(self.method), Methods::or)
    }

    /// Like [`Self::methods`], and allowing for a `_method` field in a form that is not read.
    pub(super) fn possible_methods(&self) -> Methods {
        let methods = self.methods();
        let is_form = |media| is(media, FORM) || starts_with(media, "multipart/");
        if methods.overlaps(Methods::POST) && self.media_type().is_none_or(is_form) {
            methods.or(Methods::UNSAFE)
        } else {
            methods
        }
    }

    /// Whether a header asks the server to route by another path than the one that was judged.
    pub(super) fn overrides_path(&self) -> bool {
        self.values("x-original-url")
            .chain(self.values("x-rewrite-url"))
            .next()
            .is_some()
    }

    /// The content type without its parameters, unless there are several. With none, servers
    /// assume a form.
    pub(super) fn media_type(&self) -> Option<&'a str> {
        let mut values = self.values("content-type");
        let media = values
            .next()
            .unwrap_or_default()
            .split([';', ','])
            .next()?
            .trim();
        values
            .next()
            .is_none()
            .then_some(if media.is_empty() { FORM } else { media })
    }

    pub(super) fn has_media_type(&self, wanted: &str) -> bool {
        self.media_type().is_some_and(|media| is(media, wanted))
    }

    pub(super) fn is_sent_by(&self, products: &[&str]) -> bool {
        self.values("user-agent")
            .any(|agent| products.iter().any(|it| starts_with(agent, it)))
    }
}

fn is(text: &str, wanted: &str) -> bool {
    text.eq_ignore_ascii_case(wanted)
}

fn starts_with(text: &str, prefix: &str) -> bool {
    text.get(..prefix.len())
        .is_some_and(|start| is(start, prefix))
}
