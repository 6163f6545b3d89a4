//! Ends a Connect stream properly when its guest goes away in the middle.
//!
//! The SDKs raise a useful error only from a well-formed last frame, so a frame is passed on only once it is whole.

use std::io;

use aenv_guest_protocol::connect::{self, Header};
use aenv_sandbox::GuestClient;
use axum::body::Body;
use bytes::{Bytes, BytesMut};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use serde_json::{Value, json};

use super::refusal::stream_error;
use super::steps::Step;

/// A longer frame is passed on in pieces, so that a guest cannot make the server hold it.
const MAX_HELD_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(super) struct Framer {
    /// The start of a frame.
    held: BytesMut,
    /// What is still to come of a long frame that has been begun.
    owed: usize,
    has_ended: bool,
    /// That of a command whose last event has been among the frames.
    exit_code: Option<i32>,
}

impl Framer {
    /// Takes the stream's next bytes, and gives those that can be passed on.
    pub fn push(&mut self, bytes: &[u8]) -> Bytes {
        self.held.extend_from_slice(bytes);
        let mut ready = self.owed.min(self.held.len());
        self.owed -= ready;
        while let Some(header) = Header::parse(&self.held[ready..]) {
            let (whole, present) = (header.frame_bytes(), self.held.len() - ready);
            if present < whole && whole <= MAX_HELD_BYTES {
                break;
            }
            self.has_ended |= header.is_end;
            self.exit_code = self.exit_code.or_else(|| exit_code(connect::split(&self.held[ready..])?.0));
            self.owed = whole.saturating_sub(present);
            ready += whole.min(present);
        }
        self.held.split_to(ready).freeze()
    }
}

/// Only a message that begins like a command's last event is parsed.
fn exit_code(message: &[u8]) -> Option<i32> {
    let event: Value =
        serde_json::from_slice(Some(message).filter(|it| it.starts_with(br#"{"event":{"end":"#))?).ok()?;
    event["event"]["end"]["exitCode"].as_i64()?.try_into().ok()
}

fn end_frame(message: &str) -> Bytes {
    let json = json!({ "error": { "code": "unavailable", "message": message } }).to_string();
    connect::end_frame(&json).into()
}

/// The guest's stream, with a last frame of ours if it breaks off without one.
pub(super) fn ending_cleanly(body: Incoming, guest: GuestClient, command: Option<Step>) -> Body {
    Body::from_stream(futures_util::stream::unfold(
        Some((body, guest, Framer::default(), command)),
        |state| async {
            let (mut body, guest, mut framer, mut command) = state?;
            while let Some(Ok(frame)) = body.frame().await {
                let ready = frame.data_ref().map(|bytes| framer.push(bytes)).unwrap_or_default();
                if let Some(command) = command.take_if(|_| framer.exit_code.is_some()) {
                    command.end(&guest, framer.exit_code);
                }
                if !ready.is_empty() {
                    return Some((Ok(ready), Some((body, guest, framer, command))));
                }
            }
            match framer {
                Framer { owed: 0, has_ended: true, .. } => None,
                Framer { owed: 0, .. } => Some((Ok(end_frame(&stream_error(guest.ending().await))), None)),
                _ => Some((Err(io::Error::from(io::ErrorKind::UnexpectedEof)), None)),
            }
        },
    ))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn a_stream_cut_anywhere_stops_between_frames_unless_one_is_long(
            lengths in prop::collection::vec(prop_oneof![9 => 0..40usize, 1 => Just(MAX_HELD_BYTES)], 1..8),
            cuts in prop::collection::vec(any::<prop::sample::Index>(), 1..8),
        ) {
            let (mut stream, mut boundaries) = (Vec::new(), vec![0]);
            for length in lengths {
                stream.extend(connect::frame(&[&"\x02".repeat(length)]));
                boundaries.push(stream.len());
            }
            let mut cuts: Vec<usize> = cuts.iter().map(|cut| cut.index(stream.len())).chain([0, stream.len()]).collect();
            cuts.sort();
            let (mut framer, mut passed) = (Framer::default(), Vec::new());
            for piece in cuts.windows(2) {
                passed.extend(framer.push(&stream[piece[0]..piece[1]]));
                prop_assert_eq!(boundaries.contains(&passed.len()), framer.owed == 0);
                prop_assert!(framer.held.len() < MAX_HELD_BYTES && !framer.has_ended);
            }
            prop_assert!(passed == stream);
            framer.push(&end_frame("over"));
            prop_assert!(framer.has_ended);
        }
    }
}
