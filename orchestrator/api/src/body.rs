//! Requests' bodies, within bounds of size and time.

use std::io;
use std::time::Duration;

use axum::body::{Body, HttpBody};
use axum::http::StatusCode;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use tokio::time::timeout;

use crate::error::{ApiError, ApiResult};

const MAX_BODY_BYTES: usize = 1 << 20;
/// For all of a JSON body, and for each piece of an upload.
pub(crate) const BODY_TIMEOUT: Duration = Duration::from_secs(60);

/// The whole body of a request to the API.
pub async fn read_body(body: Body) -> ApiResult<Bytes> {
    read_within(body, BODY_TIMEOUT).await
}

pub(crate) async fn read_within(body: Body, time_limit: Duration) -> ApiResult<Bytes> {
    let check = |bytes: u64| {
        let too_large = || {
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {MAX_BODY_BYTES} bytes"))
        };
        if bytes > MAX_BODY_BYTES as u64 { Err(too_large()) } else { Ok(()) }
    };
    check(body.size_hint().lower())?;
    let read = async {
        let (mut pieces, mut whole) = (body.into_data_stream(), Vec::new());
        while let Some(piece) = pieces.next().await {
            let piece =
                piece.map_err(|error| ApiError::invalid(format!("the body could not be read: {error}")))?;
            check((whole.len() + piece.len()) as u64)?;
            whole.extend_from_slice(&piece);
        }
        Ok(whole.into())
    };
    let late = |_| {
        ApiError::new(StatusCode::REQUEST_TIMEOUT, format!("the body did not arrive within {time_limit:?}"))
    };
    timeout(time_limit, read).await.map_err(late)?
}

/// An upload, which may take any time but fails once its client keeps it waiting for `time_limit`.
pub(crate) fn unstalled(
    body: Body,
    time_limit: Duration,
) -> impl Stream<Item = io::Result<Bytes>> + Send + Unpin {
    let pieces = stream::try_unfold(body.into_data_stream(), move |mut pieces| async move {
        let stalled = |_| io::Error::other(format!("nothing of the upload arrived for {time_limit:?}"));
        let piece = timeout(time_limit, pieces.next()).await.map_err(stalled)?;
        Ok(piece.transpose().map_err(io::Error::other)?.map(|piece| (piece, pieces)))
    });
    Box::pin(pieces.fuse())
}
