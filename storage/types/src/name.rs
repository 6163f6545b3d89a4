//! The names of templates and snapshots: `[owner/]name[:tag]`.
//!
//! The owner is part of the name. Letter case and surrounding space do not count.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Invalid, Result};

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
        let (stem, tag) = lowered.split_once(':').map_or((&*lowered, None), |(stem, tag)| (stem, Some(tag)));
        let is_valid = |part: &str, punctuation: &str| {
            (1..=MAX_PART_LEN).contains(&part.len())
                && part.chars().all(|c| c.is_ascii_alphanumeric() || punctuation.contains(c))
        };
        let mut parts = stem.rsplit('/');
        let is_stem_valid = stem.len() <= 2 * MAX_PART_LEN
            && parts.next().is_some_and(|name| is_valid(name, "_-"))
            && parts.all(|owner| is_valid(owner, "_-.") && !owner.starts_with('.'));
        if !is_stem_valid || tag.is_some_and(|tag| !is_valid(tag, "_-.")) {
            return Err(Invalid(format!(
                "{text:?} is not a valid name: use up to {MAX_PART_LEN} letters, digits, '_' and '-', \
                 with 'owner/' before them and ':tag' after them if you like"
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
        for text in ["my-app", " My-App\r\n", "my-app:default", "MY-APP:Default"] {
            assert_eq!(Name::parse(text).unwrap().to_string(), "my-app:default");
        }
    }

    #[test]
    fn an_owner_is_part_of_the_name() {
        let stems = ["Red/Task:1", "blue/task", "task", "a.test/red/task"]
            .map(|text| Name::parse(text).unwrap().stem);
        assert_eq!(stems, ["red/task", "blue/task", "task", "a.test/red/task"]);
    }

    #[test]
    fn paths_and_empty_parts_are_refused() {
        for text in
            ["", "a:", ":b", "../../etc", "/a", "a/", "a//b", "a b", "a.b", "a:b:c", "é", &"x".repeat(129)]
        {
            assert!(Name::parse(text).is_err(), "{text:?}");
        }
    }
}
