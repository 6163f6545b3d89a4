//! What a client asks of a rewind, and what is noted of one that is under way.

use serde::{Deserialize, Serialize};

use crate::lifecycle::Seconds;

/// How to rewind a sandbox.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Rewind {
    /// Its new lifetime. Without one a deadline stays.
    pub ttl: Option<Seconds>,
    /// Whether its volumes go back too.
    pub volumes: bool,
}

/// A rewind in place that has begun. If its server dies, the next one does it again.
#[derive(Serialize, Deserialize)]
pub(crate) struct UnfinishedRewind {
    pub target: String,
    pub how: Rewind,
}
