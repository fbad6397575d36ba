//! A body on its way through: what was read of it to judge it, then the rest as it comes.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use pinfold_policy::request::{self, MAX_BODY};

#[derive(Default)]
pub struct Payload {
    pub start: Bytes,
    pub rest: Option<Incoming>,
    /// Set once all of it has been taken from its connection.
    pub ended: Arc<AtomicBool>,
}

impl Payload {
    pub fn streaming(body: Incoming) -> Self {
        let ended = Arc::new(body.is_end_stream().into());
        Self {
            start: Bytes::new(),
            rest: (!body.is_end_stream()).then_some(body),
            ended,
        }
    }

    pub fn so_far(&self) -> request::Body<'_> {
        request::Body {
            bytes: &self.start,
            complete: self.rest.is_none(),
        }
    }

    /// Trailers are dropped, as they come too late to be judged.
    fn poll_rest(&mut self, cx: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some(rest) = &mut self.rest else {
            return Poll::Ready(None);
        };
        let frame = ready!(Pin::new(&mut *rest).poll_frame(cx))
            .filter(|frame| !frame.as_ref().is_ok_and(Frame::is_trailers));
        if frame.is_none() || rest.is_end_stream() {
            self.rest = None;
            self.ended.store(true, Relaxed);
        }
        Poll::Ready(frame)
    }

    pub fn whole(bytes: impl Into<Bytes>) -> Self {
        Self {
            start: bytes.into(),
            ..Self::default()
        }
    }

    /// Reads as much as the classifier looks at.
    pub async fn read_start(&mut self) -> hyper::Result<()> {
        let mut start = Vec::new();
        while start.len() <= MAX_BODY
            && let Some(frame) = std::future::poll_fn(|cx| self.poll_rest(cx))
                .await
                .transpose()?
        {
            start.extend_from_slice(&frame.into_data().unwrap_or_default());
        }
        self.start = start.into();
        Ok(())
    }

    /// A client that is still sending would see a broken connection, and not the refusal.
    pub async fn discard(mut self) {
        while let Some(Ok(_)) = self.frame().await {}
    }
}

impl Body for Payload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        if !self.start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(&mut self.start)))));
        }
        self.poll_rest(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self
            .rest
            .as_ref()
            .map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map_or_else(SizeHint::new, |rest| {
            SizeHint::with_exact(rest.saturating_add(self.start.len() as u64))
        })
    }
}
