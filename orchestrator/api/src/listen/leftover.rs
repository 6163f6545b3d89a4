//! What remains of a request's body when its answer did not need it.
//!
//! Left unread, it makes hyper close an HTTP/1.1 connection without saying so, under the client's next
//! request. So a short remainder is read and thrown away, and a refusal of a long one says that it closes.

use std::pin::Pin;
use std::task::{Context, Poll};
use std::time::Duration;

use axum::http::HeaderValue;
use axum::http::header::CONNECTION;
use axum::response::Response;
use bytes::Bytes;
use http_body_util::{BodyExt, Limited};
use hyper::body::{Body, Frame, Incoming, SizeHint};
use tokio::runtime::Handle;

const MAX_LEFTOVER_BYTES: usize = 1 << 20;

/// A body whose remainder is read when it is dropped, if that is short and comes within `time_limit`.
pub(super) struct Draining {
    /// Taken only by the drop.
    body: Option<Incoming>,
    time_limit: Duration,
}

impl Draining {
    pub(super) fn new(body: Incoming, time_limit: Duration) -> Draining {
        Draining { body: Some(body), time_limit }
    }
}

pub(super) fn may_be_long(body: &Incoming) -> bool {
    body.size_hint().upper().is_none_or(|bytes| bytes > MAX_LEFTOVER_BYTES as u64)
}

pub(super) fn close_if_refused(response: &mut Response) {
    if response.status().as_u16() >= 400 {
        response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
    }
}

impl Body for Draining {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        self.body.as_mut().map_or(Poll::Ready(None), |body| Pin::new(body).poll_frame(context))
    }

    fn is_end_stream(&self) -> bool {
        self.body.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.body.as_ref().map(Body::size_hint).unwrap_or_default()
    }
}

impl Drop for Draining {
    fn drop(&mut self) {
        if !self.is_end_stream()
            && self.size_hint().lower() <= MAX_LEFTOVER_BYTES as u64
            && let (Some(body), Ok(runtime)) = (self.body.take(), Handle::try_current())
        {
            let (mut rest, time_limit) = (Limited::new(body, MAX_LEFTOVER_BYTES), self.time_limit);
            let discard = async move { while let Some(Ok(_)) = rest.frame().await {} };
            runtime.spawn(async move { tokio::time::timeout(time_limit, discard).await });
        }
    }
}
