//! A build's secrets. They are only ever in the memory of the server and of a step's guest.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use crate::{Result, invalid};

/// Of all together.
const MAX_BYTES: usize = 512 << 10;
/// So much of a secret's line is hidden wherever it appears, even if the rest has been cut off.
const PIECE_BYTES: usize = 16;
/// Shorter lines of a longer secret are only its punctuation.
const MIN_LINE_BYTES: usize = 4;

/// A build's secrets.
#[derive(Default)]
pub struct Secrets {
    by_id: BTreeMap<String, Vec<u8>>,
    /// What may not appear in a log, and the lengths of those.
    pieces: HashSet<Vec<u8>>,
    lengths: BTreeSet<usize>,
}

impl Secrets {
    /// Takes each under its ID.
    pub fn new(by_id: BTreeMap<String, Vec<u8>>) -> Result<Secrets> {
        if by_id.values().map(Vec::len).sum::<usize>() > MAX_BYTES {
            return Err(invalid(format!("a build's secrets take at most {} KiB", MAX_BYTES >> 10)));
        }
        let mut pieces = HashSet::new();
        for secret in by_id.values().map(|secret| secret.trim_ascii()).filter(|secret| !secret.is_empty()) {
            let lines = secret.split(|byte| *byte == b'\n').map(<[u8]>::trim_ascii);
            for line in lines.filter(|line| line.len() >= MIN_LINE_BYTES.min(secret.len())) {
                pieces.extend(line.windows(line.len().min(PIECE_BYTES)).map(<[u8]>::to_vec));
            }
        }
        Ok(Secrets { by_id, lengths: pieces.iter().map(Vec::len).collect(), pieces })
    }

    pub(crate) fn get(&self, id: &str) -> Option<&[u8]> {
        self.by_id.get(id).map(|secret| &secret[..])
    }

    /// A line of output, with `****` in place of each secret.
    pub(crate) fn masked(&self, line: &str) -> String {
        let (bytes, mut masked, mut hidden_until) = (line.as_bytes(), Vec::new(), 0);
        for (at, byte) in bytes.iter().enumerate() {
            let is_secret =
                |length: &&usize| bytes.get(at..at + **length).is_some_and(|text| self.pieces.contains(text));
            if let Some(length) = self.lengths.iter().rfind(is_secret) {
                masked.extend(if at >= hidden_until { "****" } else { "" }.bytes());
                hidden_until = hidden_until.max(at + length);
            } else if at >= hidden_until {
                masked.push(*byte);
            }
        }
        String::from_utf8_lossy(&masked).into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_hidden_whole_by_the_line_or_cut_off() {
        let given = [("a", "pin\n"), ("b", "{\r\n  abcdefghijklmnopqrstuvwxyz\r\n}"), ("c", "")];
        let secrets = Secrets::new(given.map(|(id, secret)| (id.into(), secret.into())).into()).unwrap();
        assert_eq!(secrets.masked("{é pin, abcdefghijklmnopqrstuvwxyz}"), "{é ****, ****}");
        assert_eq!(secrets.masked("ghijklmnopqrstuvwx abc"), "**** abc");
        assert!(Secrets::new([("a".into(), vec![0; MAX_BYTES + 1])].into()).is_err());
    }
}
