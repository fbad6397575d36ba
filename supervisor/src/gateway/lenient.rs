//! Percent-encodes the few characters that servers take in a request line and hyper does not, as in
//! `?q=stars:>100`. It comes before the parser, so what is judged is still what is sent on.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use pinfold_policy::request::escape_loose;
use tokio::io::{AsyncBufRead, AsyncRead, BufReader, ReadBuf};

use super::inbound::Stream;

/// Set while the next bytes from the client are known to be a request line.
#[derive(Clone)]
pub struct Turn(Arc<AtomicBool>);

impl Turn {
    pub fn new() -> Self {
        Self(Arc::new(true.into()))
    }

    pub fn set(&self, is_due: bool) {
        self.0.store(is_due, Relaxed);
    }

    pub fn wrap<S: Stream>(&self, stream: S) -> impl Stream + use<S> {
        let (reader, writer) = tokio::io::split(stream);
        let reader = BufReader::with_capacity(4096, reader);
        tokio::io::join(
            Lenient {
                reader,
                turn: self.clone(),
                is_midway: false,
                escaped: Vec::new(),
            },
            writer,
        )
    }
}

fn opens_request(bytes: &[u8]) -> bool {
    let method = bytes
        .iter()
        .take_while(|byte| byte.is_ascii_uppercase())
        .count();
    method > 0
        && [&b" /"[..], b" http"]
            .iter()
            .any(|target| bytes[method..].starts_with(target))
}

struct Lenient<R> {
    reader: R,
    turn: Turn,
    /// The request line has begun, and not ended.
    is_midway: bool,
    /// What is still to be handed on.
    escaped: Vec<u8>,
}

impl<R: AsyncBufRead + Unpin> AsyncRead for Lenient<R> {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let Self {
            reader,
            turn,
            is_midway,
            escaped,
        } = self.get_mut();
        let mut reader = Pin::new(reader);
        if escaped.is_empty() {
            if !turn.0.load(Relaxed) {
                return reader.poll_read(cx, buffer);
            }
            let bytes = ready!(reader.as_mut().poll_fill_buf(cx))?;
            let end = bytes.iter().position(|byte| *byte == b'\n');
            // A client that pipelines may be in the middle of its headers by now.
            let is_line = *is_midway || opens_request(bytes);
            *is_midway = is_line && end.is_none();
            let (line, rest) = bytes.split_at(if is_line {
                end.unwrap_or(bytes.len())
            } else {
                0
            });
            *escaped = [&escape_loose(line), rest].concat();
            turn.set(*is_midway);
            let taken = bytes.len();
            reader.consume(taken);
        }
        buffer.put_slice(
            escaped
                .drain(..escaped.len().min(buffer.remaining()))
                .as_slice(),
        );
        Poll::Ready(Ok(()))
    }
}
