//! A fuzzing harness for the first bytes that a guest sends.
#![allow(clippy::unwrap_used)]

use aenv_fuzz_kit::{Harness, allocating_at_most};

use crate::sniff::{Opening, sniff};

/// However an opening is cut up, it gives one name, which is in it.
pub const OPENINGS: Harness = Harness { seeds: openings, run: opening };

/// A TLS client's first words, in records of at most `record_bytes`.
pub(crate) fn client_hello(name: &str, record_bytes: usize) -> Vec<u8> {
    let sized = |bytes: &[u8]| [&(bytes.len() as u16).to_be_bytes(), bytes].concat();
    let server_name = [&[0, 0], &sized(&sized(&[&[0], &sized(name.as_bytes())[..]].concat()))[..]].concat();
    let extensions = sized(&[&server_name[..], &[0, 13, 0, 4, 0, 2, 4, 3]].concat());
    let hello = [&[3, 3][..], &[7; 32], &[0, 0, 2, 0xC0, 0x2B, 1, 0], &extensions].concat();
    let message = [&[1, 0], &sized(&hello)[..]].concat();
    message.chunks(record_bytes).flat_map(|part| [&[0x16, 3, 1], &sized(part)[..]].concat()).collect()
}

fn openings() -> Vec<Vec<u8>> {
    let request = b"POST /a HTTP/1.1\r\nHost: a.TEST:8080\r\nContent-Length: 1\r\n\r\nb";
    vec![client_hello("a.test", 1000), client_hello("A.test", 30), request.into()]
}

fn opening(input: &[u8]) -> bool {
    let whole = allocating_at_most(1 << 20, || sniff(input));
    for quarter in 1..4 {
        let early = sniff(&input[..input.len() * quarter / 4]);
        let is_named =
            |opening: &Option<Opening>| opening.as_ref().is_some_and(|opening| opening.name.is_some());
        assert!(!is_named(&early) || !is_named(&whole) || early == whole);
    }
    let Some(Opening { name: Some(name), .. }) = whole else { return false };
    // The headers of TLS records may lie within it.
    let mut rest = input.iter().map(u8::to_ascii_lowercase);
    assert!(name.as_str().bytes().all(|byte| rest.any(|other| other == byte)));
    assert!(name.as_str().parse::<std::net::IpAddr>().is_err());
    true
}

#[test]
fn seeded_egress() {
    aenv_fuzz_kit::target(&[(OPENINGS, 3000)]);
}
