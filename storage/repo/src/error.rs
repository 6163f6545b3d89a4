//! The repository's errors. Each message is complete, and names the object at fault.

use std::io;
use std::sync::Arc;

/// An operation on the repository failed. Trying again is always safe.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The back end failed, or did not answer.
    #[error("cannot {action} {key} in the repository {location}: {cause}")]
    Io {
        /// What was tried.
        action: &'static str,
        /// On what.
        key: String,
        /// Where.
        location: Arc<str>,
        /// What came of it.
        cause: io::Error,
    },
    /// An object is damaged, missing, or of a newer release.
    #[error("{key} in the repository {problem}")]
    Unreadable {
        /// Which.
        key: String,
        /// What is wrong with it.
        problem: String,
    },
    /// A collection has chosen a layer that is needed again.
    #[error("{0} cannot be used until the collection that chose it has ended")]
    BeingCollected(String),
    /// Another node's write counts instead.
    #[error("another node has stored a later {0}")]
    Superseded(String),
    /// Text cannot be part of a key.
    #[error("{0:?} is not a name of letters, digits, '-' and '_'")]
    BadName(String),
}

impl Error {
    pub(crate) fn unreadable(key: &str) -> impl FnOnce(String) -> Self {
        move |problem| Self::Unreadable { key: key.to_owned(), problem }
    }
}
