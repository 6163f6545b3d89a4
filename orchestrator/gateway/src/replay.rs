//! A request's body that can be sent again, as long as little of it has been read.
//!
//! Nothing is read ahead, so a slow guest still slows its client.

use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use aenv_common::lock;
use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Body as HttpBody, Frame};

const MOST_BYTES: usize = 64 << 10;

struct Tape {
    /// All that has been read; `None` once that is too much.
    read: Option<Vec<Bytes>>,
    bytes: usize,
    rest: Body,
    /// Only the latest reader may go on.
    readers: usize,
}

pub struct Recording(Arc<Mutex<Tape>>);

pub struct Reader {
    tape: Arc<Mutex<Tape>>,
    number: usize,
    position: usize,
}

impl Recording {
    pub fn of(body: Body) -> Recording {
        Recording(Arc::new(Mutex::new(Tape { read: Some(Vec::new()), bytes: 0, rest: body, readers: 0 })))
    }

    /// One that can always be sent again.
    pub fn whole(bytes: Bytes) -> Recording {
        let recording = Recording::of(Body::empty());
        lock(&recording.0).read = Some(Vec::from_iter((!bytes.is_empty()).then_some(bytes)));
        recording
    }

    /// The body from its start, unless that is gone.
    pub fn rewind(&self) -> Option<Reader> {
        let mut tape = lock(&self.0);
        tape.read.as_ref()?;
        tape.readers += 1;
        Some(Reader { tape: self.0.clone(), number: tape.readers, position: 0 })
    }
}

impl HttpBody for Reader {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let reader = self.get_mut();
        let tape = &mut *lock(&reader.tape);
        let frame = match tape.read.as_ref().and_then(|read| read.get(reader.position)) {
            Some(data) => Some(Ok(Frame::data(data.clone()))),
            None if tape.rest.is_end_stream() && tape.read.is_some() => None,
            None if tape.readers != reader.number => Some(Err(axum::Error::new("it was sent elsewhere"))),
            None => {
                let frame = ready!(Pin::new(&mut tape.rest).poll_frame(context));
                match frame.as_ref().map(|frame| frame.as_ref().ok().and_then(Frame::data_ref)) {
                    Some(Some(data)) if tape.bytes + data.len() <= MOST_BYTES => {
                        tape.bytes += data.len();
                        tape.read.iter_mut().for_each(|read| read.push(data.clone()));
                    }
                    Some(_) => tape.read = None,
                    None => tape.rest = Body::empty(),
                }
                frame
            }
        };
        reader.position += 1;
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        let tape = lock(&self.tape);
        tape.rest.is_end_stream() && tape.read.as_ref().is_some_and(|read| self.position >= read.len())
    }
}

#[cfg(test)]
mod tests {
    use http_body_util::BodyExt;

    use super::*;

    fn of_parts(sizes: &[usize]) -> (Recording, Vec<u8>) {
        let parts: Vec<_> = (0..).zip(sizes).map(|(byte, size)| vec![byte; *size]).collect();
        let stream = futures_util::stream::iter(parts.clone().into_iter().map(Ok::<_, std::io::Error>));
        (Recording::of(Body::from_stream(stream)), parts.concat())
    }

    #[tokio::test]
    async fn a_second_reader_gets_all_of_it_and_the_first_no_more() {
        let (recording, whole) = of_parts(&[3, 5, MOST_BYTES, 7]);
        let mut first = recording.rewind().unwrap();
        first.frame().await.unwrap().unwrap();
        let second = recording.rewind().unwrap();
        assert!(first.frame().await.unwrap().is_err());
        assert_eq!(second.collect().await.unwrap().to_bytes(), whole);
        assert!(recording.rewind().is_none());
    }

    #[tokio::test]
    async fn a_short_one_is_sent_any_number_of_times() {
        let (recording, whole) = of_parts(&[3, 5]);
        for _ in 0..3 {
            assert_eq!(recording.rewind().unwrap().collect().await.unwrap().to_bytes(), whole);
        }
        assert!(Recording::whole(Bytes::new()).rewind().unwrap().is_end_stream());
    }
}
