//! The framing of Connect's streams: each message has a flag byte and a big-endian length before it.

/// The content type of a stream of JSON messages.
pub const STREAM_TYPE: &str = "application/connect+json";
/// The size of a [`Header`].
pub const HEADER_BYTES: usize = 5;
const END_OF_STREAM: u8 = 2;

/// What comes before a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    /// Whether the message is the stream's last, which holds the error if there was one.
    pub is_end: bool,
    /// The size of the message.
    pub length: usize,
}

impl Header {
    /// The header that `bytes` begin with, once all of it is there.
    pub fn parse(bytes: &[u8]) -> Option<Header> {
        let [flags, length @ ..] = *bytes.first_chunk::<HEADER_BYTES>()?;
        Some(Header { is_end: flags & END_OF_STREAM != 0, length: u32::from_be_bytes(length) as usize })
    }

    /// The size of the whole frame.
    pub fn frame_bytes(self) -> usize {
        HEADER_BYTES + self.length
    }
}

fn encode(flags: u8, pieces: &[&str]) -> Vec<u8> {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    let mut frame = Vec::with_capacity(HEADER_BYTES + length);
    frame.push(flags);
    frame.extend((length as u32).to_be_bytes());
    pieces.iter().for_each(|piece| frame.extend_from_slice(piece.as_bytes()));
    frame
}

/// The frame of a message that is these pieces in a row.
pub fn frame(pieces: &[&str]) -> Vec<u8> {
    encode(0, pieces)
}

/// A stream's last frame.
pub fn end_frame(message: &str) -> Vec<u8> {
    encode(END_OF_STREAM, &[message])
}

/// The message that `bytes` begin with and the bytes after it, once all of its frame is there.
pub fn split(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    bytes.get(HEADER_BYTES..)?.split_at_checked(Header::parse(bytes)?.length)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_are_as_connect_defines_them_and_split_only_when_whole() {
        let stream = [frame(&["{", "}"]), end_frame("[1]")].concat();
        assert_eq!(stream, b"\0\0\0\0\x02{}\x02\0\0\0\x03[1]");
        assert!((0..7).all(|length| split(&stream[..length]).is_none()));
        let (message, rest) = split(&stream).unwrap();
        assert_eq!((message, Header::parse(rest)), (&b"{}"[..], Some(Header { is_end: true, length: 3 })));
    }
}
