//! Parsers for the values of flags.

pub use aenv_common::units::{mebibytes, seconds};

/// In MiB. A bare number is in GiB.
pub fn node_memory(text: &str) -> Result<u32, String> {
    let size = text
        .trim()
        .parse::<u32>()
        .map_or_else(|_| mebibytes(text).ok(), |gibibytes| gibibytes.checked_mul(1 << 10));
    size.filter(|size| (1 << 10..=1 << 20).contains(size))
        .ok_or_else(|| "expected a size from 1GiB to 1TiB".into())
}

pub fn pair(text: &str) -> Result<(String, String), String> {
    let pair = text.split_once('=').filter(|(name, _)| !name.is_empty());
    pair.map(|(name, value)| (name.to_owned(), value.to_owned()))
        .ok_or_else(|| "expected NAME=VALUE".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pair_is_cut_at_its_first_equals_sign() {
        assert_eq!(pair("A=b=c"), Ok(("A".into(), "b=c".into())));
        assert!(pair("=b").is_err());
    }
}
