//! A node's sandboxes and volumes in its cluster: taking them over, handing them on, and noticing that another
//! node has taken them. Callers see no key, lease or epoch.

mod membership;
mod reconcile;
mod sandboxes;
mod volumes;

use std::sync::Arc;

use aenv_catalog::Catalog;

pub use self::membership::Membership;
use crate::layout::{Kind, Tag};
use crate::member::Member;
use crate::reconcile_queue::{ReconcileQueue, Subject};

type BoxError = Box<dyn std::error::Error + Send + Sync>;

/// What a member's background tasks need to know of the sandboxes on its node.
pub trait Workload: Clone + Send + Sync + 'static {
    /// The IDs of those that run or are paused.
    fn sandbox_ids(&self) -> Vec<String>;

    /// Whether this is one of them.
    fn has_sandbox(&self, id: &str) -> bool;

    /// Whether the node takes nothing new.
    fn is_draining(&self) -> bool;

    /// Has a sandbox of the node [verified](Ownership::verify_sandbox), or any other [taken](Ownership::take_sandbox).
    fn reconcile(&self, id: &str) -> impl Future<Output = Result<(), BoxError>> + Send;
}

/// One node's view of who owns what. Clones are cheap. A method that changes an owner must be left to run to its end.
#[derive(Clone)]
pub struct Ownership {
    member: Arc<Member>,
    catalog: Arc<Catalog>,
    queue: Arc<ReconcileQueue>,
}

impl Ownership {
    /// `catalog` must have been opened with `member`'s [coordinator](crate::coordinator).
    pub fn new(member: Arc<Member>, catalog: Arc<Catalog>) -> Ownership {
        Ownership { member, catalog, queue: Arc::default() }
    }

    /// Which node this is.
    pub fn tag(&self) -> Tag {
        self.member.tag
    }

    /// Has a sandbox compared with its ownership record soon: it has ended, or a resume of it has.
    pub fn reconcile_soon(&self, id: &str) {
        self.queue.add(Subject::Owned(Kind::Sandbox, id.to_owned()));
    }
}
