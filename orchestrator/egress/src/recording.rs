//! Recording an exchange, and answering from one.
//!
//! A recording holds nothing of a request but its method, its URL without the query's values, and a hash. A guest
//! sees the end of an answer only once that answer is stored, so whatever has worked can be replayed.

mod masks;

use std::fs::File;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use aenv_common::blocking;
use bytes::Bytes;
use futures_util::stream;
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Body as _, Frame};
use hyper::header::{self, HeaderMap};
use hyper::http::request;
use hyper::{Method, Response, StatusCode};
use sha2::{Digest, Sha256};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};

use self::masks::Masks;
use crate::body::{self, Body, BoxError, Observer};
use crate::broker::{Broker, unexpected};
use crate::failure::Failure;
use crate::headers::{from_pairs, to_pairs};
use crate::protocol::{Answer, Call, Exchange, Grant};

const MAX_BODY_BYTES: u64 = 4 << 30;
const MAX_URL_CHARS: usize = 2000;
/// How long an answer is read on after its guest has left, as one does at the last event of a stream.
const GRACE: Duration = Duration::from_secs(2);
/// The same for an answer whose length is known, and that will therefore end.
const LONG_GRACE: Duration = Duration::from_secs(60);
/// The headers by which two requests for one URL get different answers. With the method, the URL and the body they
/// make a request's key, which is stored: so this list never changes.
const KEYED: [&str; 4] = ["accept", "accept-encoding", "git-protocol", "range"];

/// Has taken in all of a request's key but the body.
fn hasher(head: &request::Parts) -> Sha256 {
    let mut hasher = Sha256::new_with_prefix(format!("{} {}\n", head.method, head.uri));
    for name in KEYED {
        for value in head.headers.get_all(name) {
            hasher.update([name.as_bytes(), b":", value.as_bytes(), b"\n"].concat());
        }
    }
    hasher.chain_update(b"\n")
}

/// A query's values may be credentials. Only a part with no `=` could be one too.
fn url_without_values(head: &request::Parts) -> String {
    let url = head.uri.to_string();
    let Some((path, query)) = url.split_once('?') else { return url };
    let names =
        query.split('&').map(|part| part.split_once('=').map_or("*".into(), |(name, _)| format!("{name}=*")));
    format!("{path}?{}", Vec::from_iter(names).join("&"))
}

pub async fn replay(
    name: &str,
    head: &request::Parts,
    mut body: Body,
    broker: &Broker,
) -> Result<Response<Body>, Failure> {
    let mut hasher = hasher(head);
    while let Some(frame) = body.frame().await {
        let frame = frame.map_err(|error| Failure::of("the request was cut short", &*error))?;
        hasher.update(frame.data_ref().map_or(&[][..], |bytes| bytes));
    }
    match broker.call(Call::Replay(format!("{:x}", hasher.finalize())), None).await? {
        (Answer::Replayed(Some(exchange)), Some(file)) => {
            let mut response = Response::new(body::of_file(file.into(), exchange.bytes));
            *response.status_mut() = StatusCode::from_u16(exchange.status).unwrap_or(StatusCode::BAD_GATEWAY);
            *response.headers_mut() = from_pairs(&exchange.headers);
            Ok(response)
        }
        (Answer::Replayed(None), _) => {
            let message =
                format!("{} {} is not in the recording {name}", head.method, url_without_values(head));
            // Not 404, which a package manager takes for an answer; and not 5xx, which it tries again for minutes.
            Err(Failure::new(StatusCode::FAILED_DEPENDENCY, message))
        }
        _ => Err(unexpected()),
    }
}

pub struct Recorder {
    method: Method,
    url: String,
    masks: Arc<Masks>,
    hashing: Option<Hashing>,
    key: oneshot::Receiver<String>,
}

struct Hashing(Sha256, Option<oneshot::Sender<String>>);

impl Observer for Hashing {
    fn data(&mut self, bytes: &Bytes) {
        self.0.update(bytes);
    }

    fn end(&mut self) {
        let _ = self.1.take().map(|key| key.send(format!("{:x}", self.0.finalize_reset())));
    }
}

impl Recorder {
    /// Changes the request so that its answer is whole, and can be searched for credentials.
    pub fn new(head: &mut request::Parts, grant: &Grant) -> Recorder {
        let (sender, key) = oneshot::channel();
        let (hashing, masks) = (Some(Hashing(hasher(head), Some(sender))), Masks::of(&head.headers, grant));
        if !masks.is_empty() {
            head.headers.remove(header::ACCEPT_ENCODING);
        }
        // The guest that replays may not have what this one has cached.
        if matches!(head.method, Method::GET | Method::HEAD) {
            head.headers.remove(header::IF_NONE_MATCH);
            head.headers.remove(header::IF_MODIFIED_SINCE);
        }
        let url = format!("{:.MAX_URL_CHARS$}", masks.text(&url_without_values(head)));
        Recorder { method: head.method.clone(), url, masks: masks.into(), hashing, key }
    }

    pub fn watch_request(&mut self, body: Body) -> Body {
        match self.hashing.take() {
            Some(hashing) => body::observed(body, hashing),
            None => body,
        }
    }

    /// The same answer, which is stored as it passes. `place` is held until then, even if the guest has left.
    pub async fn keep(
        self,
        response: Response<Body>,
        broker: &Broker,
        keep_free: u64,
        place: impl Send + 'static,
    ) -> Result<Response<Body>, Failure> {
        let (head, body) = response.into_parts();
        if body.size_hint().lower() > MAX_BODY_BYTES {
            return Err(too_large());
        }
        let (Answer::Spooled, Some(file)) = broker.call(Call::Spool, None).await? else {
            return Err(unexpected());
        };
        let length =
            head.headers.get(header::CONTENT_LENGTH).and_then(|value| value.to_str().ok()?.parse().ok());
        let is_empty = body.is_end_stream() || length == Some(0) || self.method == Method::HEAD;
        let (status, headers, broker) = (head.status, head.headers.clone(), broker.clone());
        let mut spool = Spool { file: Arc::new(file.into()), bytes: 0, keep_free };
        if is_empty {
            self.store(status, headers, spool, &broker).await?;
            return Ok(Response::from_parts(head, body));
        }
        let (sender, mut frames) = mpsc::channel(1);
        tokio::spawn(async move {
            let _place = place;
            let work = async {
                let last = spool.copy(body, length, &sender).await?;
                self.store(status, headers, spool, &broker).await?;
                Ok(last)
            };
            let ended: Result<Vec<_>, BoxError> = tokio::select! {
                ended = work => ended,
                () = broker.closed() => return,
            };
            for frame in
                ended.map_or_else(|error| vec![Err(error)], |last| last.into_iter().map(Ok).collect())
            {
                let _ = sender.send(frame).await;
            }
        });
        Ok(Response::from_parts(
            head,
            body::boxed(StreamBody::new(stream::poll_fn(move |cx| frames.poll_recv(cx)))),
        ))
    }

    async fn store(
        self,
        status: StatusCode,
        mut headers: HeaderMap,
        spool: Spool,
        broker: &Broker,
    ) -> Result<(), Failure> {
        let unread = || {
            Failure::bad_gateway("it cannot be recorded: the server answered before it had read the request")
        };
        let key = timeout(GRACE, self.key).await.ok().and_then(Result::ok).ok_or_else(unread)?;
        let (file, masks) = (spool.file.clone(), self.masks.clone());
        let finish = move || io::Result::Ok((masks.file(&file, spool.bytes)?, file.try_clone()?));
        let (digest, file) =
            blocking(finish).await.map_err(|error| Failure::of("it cannot be recorded", &error))?;
        headers.remove(header::SET_COOKIE);
        let headers =
            to_pairs(&headers).into_iter().map(|(name, value)| (name, self.masks.text(&value))).collect();
        let (method, status) = (format!("{:.32}", self.method.as_str()), status.as_u16());
        let exchange = Exchange { method, url: self.url, status, headers, bytes: spool.bytes, digest };
        broker.call(Call::Record { key, exchange }, Some(file.into())).await.map(drop)
    }
}

fn too_large() -> Failure {
    Failure::bad_gateway(format!("an answer of over {} GiB cannot be recorded", MAX_BODY_BYTES >> 30))
}

struct Spool {
    file: Arc<File>,
    bytes: u64,
    keep_free: u64,
}

impl Spool {
    /// Writes the body, and passes it on but for the frames by which the guest would know that it has ended.
    async fn copy(
        &mut self,
        mut body: Body,
        length: Option<u64>,
        guest: &mpsc::Sender<Result<Frame<Bytes>, BoxError>>,
    ) -> Result<Vec<Frame<Bytes>>, BoxError> {
        let copy = async {
            let mut last = Vec::new();
            while let Some(frame) = body.frame().await.transpose()? {
                if let Some(bytes) = frame.data_ref().cloned() {
                    let (file, offset, keep_free) = (self.file.clone(), self.bytes, self.keep_free);
                    self.bytes += bytes.len() as u64;
                    if self.bytes > MAX_BODY_BYTES {
                        return Err(too_large().into());
                    }
                    blocking(move || body::write_if_room(&file, offset, &bytes, keep_free)).await?;
                }
                if frame.is_trailers() || length == Some(self.bytes) {
                    last.push(frame);
                } else {
                    let _ = guest.send(Ok(frame)).await;
                }
            }
            Ok(last)
        };
        let left = async {
            guest.closed().await;
            sleep(if length.is_some() { LONG_GRACE } else { GRACE }).await;
        };
        tokio::select! {
            last = copy => last,
            () = left => Err("the guest has left".into()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_stay_as_recordings_have_them() {
        let request = hyper::Request::get("https://a.test/x?token=t&flag").header("accept", "*/*");
        let head = request.header("authorization", "b").body(()).unwrap().into_parts().0;
        let expected = aenv_common::sha256("GET https://a.test/x?token=t&flag\naccept:*/*\n\n");
        assert_eq!(format!("{:x}", hasher(&head).finalize()), expected);
        assert_eq!(url_without_values(&head), "https://a.test/x?token=*&*");
    }
}
