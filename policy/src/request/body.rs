//! A request's body, and undoing its content encoding within a bound.

use std::borrow::Cow;
use std::io::{ErrorKind, Read};

use flate2::bufread::{GzDecoder, ZlibDecoder};

use super::head::Head;

/// The most of a body that is read, both before and after decompression.
pub const MAX_BODY: usize = 1 << 20;

/// The start of a body: de-chunked, but still content-encoded.
#[derive(Debug, Clone, Copy)]
pub struct Body<'a> {
    pub bytes: &'a [u8],
    /// Whether nothing follows `bytes`.
    pub complete: bool,
}

pub(super) struct Decoded<'a> {
    pub bytes: Cow<'a, [u8]>,
    pub complete: bool,
}

impl<'a> Body<'a> {
    /// `None` for an encoding that is unknown, stacked or corrupt.
    pub(super) fn decode(self, head: &Head) -> Option<Decoded<'a>> {
        let mut rest = &self.bytes[..self.bytes.len().min(MAX_BODY)];
        let complete = self.complete && self.bytes.len() <= MAX_BODY;
        let mut codings = head
            .values("content-encoding")
            .filter(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case("identity"));
        let Some(coding) = codings.next().filter(|_| !rest.is_empty()) else {
            return Some(Decoded {
                bytes: Cow::Borrowed(rest),
                complete,
            });
        };
        let mut bytes = Vec::new();
        let limit = MAX_BODY as u64 + 1;
        let result = match (coding.to_ascii_lowercase().as_str(), codings.next()) {
            ("gzip" | "x-gzip", None) => GzDecoder::new(&mut rest)
                .take(limit)
                .read_to_end(&mut bytes),
            ("deflate", None) => ZlibDecoder::new(&mut rest)
                .take(limit)
                .read_to_end(&mut bytes),
            _ => return None,
        };
        if result.is_err_and(|error| complete || error.kind() != ErrorKind::UnexpectedEof) {
            return None;
        }
        // Some servers go on to a second compressed stream, so what is left over counts as unseen.
        let complete = complete && rest.is_empty() && bytes.len() <= MAX_BODY;
        Some(Decoded {
            bytes: Cow::Owned(bytes),
            complete,
        })
    }
}
