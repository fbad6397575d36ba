//! The one path that is sent on, and the ways in which a server may read it.

use std::borrow::Cow;

use percent_encoding::{percent_decode_str, percent_encode_byte};

const MAX_PATH: usize = 16 << 10;

/// Why a path cannot be sent on.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum BadPath {
    #[error("the path does not start with a slash")]
    NotAbsolute,
    #[error("the path is longer than {MAX_PATH} bytes")]
    TooLong,
    #[error("the path has a % that is not followed by two hex digits; write it as %25")]
    BadEscape,
    #[error("the path has a control character, or a space, \\, ? or # that is not percent-encoded")]
    BadCharacter,
    #[error("the path has a . or .. segment that only some servers would resolve")]
    HiddenDotSegment,
}

/// Decodes needless escapes and resolves dot segments. All else that a server may care about stays:
/// encoded slashes, case, inner doubled slashes and a trailing slash.
pub fn normalise_path(raw: &str) -> Result<String, BadPath> {
    if !raw.starts_with('/') {
        return Err(BadPath::NotAbsolute);
    }
    let spelled = respell(raw)?;
    let mut path = String::with_capacity(spelled.len());
    let mut segments = spelled[1..].split('/').peekable();
    while let Some(segment) = segments.next() {
        if segment == ".." {
            path.truncate(path.rfind('/').unwrap_or(0));
        }
        let is_dots = matches!(segment, "." | "..");
        if !is_dots && hides_dot_segment(segment) {
            return Err(BadPath::HiddenDotSegment);
        }
        // Some servers take what follows a leading `//` for a host.
        if is_dots || (segment.is_empty() && path.is_empty()) {
            if segments.peek().is_none() {
                path.push('/');
            }
        } else {
            path.push('/');
            path.push_str(segment);
        }
    }
    Ok(path)
}

/// Percent-encodes the characters that people leave bare in a URL and that strict parsers refuse.
pub fn escape_loose(text: &[u8]) -> Vec<u8> {
    let mut escaped = Vec::with_capacity(text.len());
    for byte in text {
        match byte {
            b'"' | b'<' | b'>' | b'`' => escaped.extend(percent_encode_byte(*byte).as_bytes()),
            _ => escaped.push(*byte),
        }
    }
    escaped
}

fn respell(raw: &str) -> Result<String, BadPath> {
    let mut spelled = String::with_capacity(raw.len().min(MAX_PATH));
    let mut bytes = raw.bytes().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match byte {
            b'%' => {
                let mut digit = || bytes.next().and_then(|(_, it)| char::from(it).to_digit(16));
                let (high, low) = digit().zip(digit()).ok_or(BadPath::BadEscape)?;
                match char::from((high << 4 | low) as u8) {
                    it if it.is_ascii_control() => return Err(BadPath::BadCharacter),
                    it if it.is_ascii_alphanumeric() || "-._~".contains(it) => spelled.push(it),
                    _ => spelled.push_str(&raw[at..at + 3]),
                }
            }
            ..=b' ' | 0x7f | b'\\' | b'?' | b'#' => return Err(BadPath::BadCharacter),
            0x80.. => spelled.push_str(percent_encode_byte(byte)),
            _ => spelled.push(char::from(byte)),
        }
        if spelled.len() > MAX_PATH {
            return Err(BadPath::TooLong);
        }
    }
    Ok(spelled)
}

fn hides_dot_segment(segment: &str) -> bool {
    segment.contains(['%', ';'])
        && decode_twice(segment)
            .split(['/', '\\'])
            .any(|part| matches!(part.split([';', '?', '#']).next(), Some("." | "..")))
}

/// What a server sees behind a proxy that has decoded the path already.
fn decode_twice(text: &str) -> String {
    let once = percent_decode_str(text).decode_utf8_lossy();
    percent_decode_str(&once).decode_utf8_lossy().into_owned()
}

/// A path as a lenient router sees it: decoded, in lower case, without `;parameters` or empty
/// segments.
pub(super) type Segments<'a> = [Cow<'a, str>];

pub(super) struct Reading<'a> {
    pub segments: Vec<Cow<'a, str>>,
    /// Whether every server finds these same segments in the path.
    pub literal: bool,
}

/// The ways to read a path. `with_format` adds those that take `.json` and the like for a format.
pub(super) fn readings(path: &str, with_format: bool) -> Vec<Reading<'_>> {
    let mut readings = vec![Reading {
        segments: segments(path).collect(),
        literal: !path.contains(';'),
    }];
    if path.contains('%') {
        let decoded = decode_twice(path).replace('\\', "/");
        let routed = decoded.split(['?', '#']).next().unwrap_or_default();
        let segments: Vec<_> = segments(routed)
            .map(|it| Cow::Owned(it.into_owned()))
            .collect();
        if segments != readings[0].segments {
            readings[0].literal = false;
            readings.push(Reading {
                segments,
                literal: false,
            });
        }
    }
    if with_format {
        let bare: Vec<_> = readings.iter().filter_map(without_format).collect();
        readings.extend(bare);
    }
    readings
}

fn segments(path: &str) -> impl Iterator<Item = Cow<'_, str>> {
    let plain = |byte: u8| !matches!(byte, b'%' | b';' | b' ' | b'A'..=b'Z');
    let read = move |segment| -> Cow<str> {
        if str::bytes(segment).all(plain) {
            return Cow::Borrowed(segment);
        }
        let name = segment.split(';').next().unwrap_or_default();
        Cow::Owned(
            percent_decode_str(name)
                .decode_utf8_lossy()
                .trim()
                .to_ascii_lowercase(),
        )
    };
    path.split('/')
        .map(read)
        .filter(|segment| !segment.is_empty())
}

fn without_format<'a>(reading: &Reading<'a>) -> Option<Reading<'a>> {
    let (last, parents) = reading.segments.split_last()?;
    let (stem, _) = last.rsplit_once('.')?;
    let mut segments = parents.to_vec();
    segments.extend((!stem.is_empty()).then(|| Cow::Owned(stem.to_owned())));
    Some(Reading {
        segments,
        literal: false,
    })
}
