//! The names of templates and snapshots: `[team/]name[:tag]`.
//!
//! A node has one team, so that part is dropped. Letter case and surrounding space do not count.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

const DEFAULT_TAG: &str = "default";
const MAX_PART_LEN: usize = 128;

/// A name with its tag.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Name {
    /// The part before the colon; in a reference it may also be an ID.
    pub stem: String,
    /// The part after the colon, if there was one.
    tag: Option<String>,
}

impl Name {
    /// Reads a name as a client wrote it.
    pub fn parse(text: &str) -> Result<Name> {
        let lowered = text.trim().to_ascii_lowercase();
        let unteamed = lowered.split_once('/').map_or(lowered.as_str(), |(_, rest)| rest);
        let (stem, tag) = unteamed.split_once(':').map_or((unteamed, None), |(stem, tag)| (stem, Some(tag)));
        let is_valid = |part: &str, punctuation: &str| {
            (1..=MAX_PART_LEN).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        if !is_valid(stem, "_-") || tag.is_some_and(|tag| !is_valid(tag, "_-.")) {
            return Err(Error::Invalid(format!(
                "{text:?} is not a valid name: use up to {MAX_PART_LEN} letters, digits, '_' and '-', \
                 then ':tag' if you like"
            )));
        }
        Ok(Name { stem: stem.into(), tag: tag.map(Into::into) })
    }

    /// The tag, which is `default` where none was given.
    pub fn tag(&self) -> &str {
        self.tag.as_deref().unwrap_or(DEFAULT_TAG)
    }

    /// Whether this, used as a filter, takes in `name`: without a tag it takes in every tag.
    pub fn covers(&self, name: &Name) -> bool {
        self.stem == name.stem && self.tag.as_ref().is_none_or(|tag| tag == name.tag())
    }
}

impl fmt::Display for Name {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}", self.stem, self.tag())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn spellings_of_one_name_agree() {
        for text in ["my-app", " My-App\r\n", "team/my-app", "my-app:default", "Team/MY-APP:Default"] {
            assert_eq!(Name::parse(text).unwrap().to_string(), "my-app:default");
        }
    }

    #[test]
    fn paths_and_empty_parts_are_refused() {
        for text in ["", "a:", ":b", "../../etc", "a/b/c", "a b", "a.b", "a:b:c", "é", &"x".repeat(129)] {
            assert!(Name::parse(text).is_err(), "{text:?}");
        }
    }
}
