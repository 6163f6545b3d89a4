//! What a node must compare with etcd or the repository. A subject stays here until that has succeeded.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;

use aenv_common::lock;
use tokio::sync::Notify;

use crate::layout::{Kind, OwnershipRecord};

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Subject {
    Owned(Kind, String),
    /// The ID or the name of a template or a snapshot.
    Snapshot(String),
}

#[derive(Default)]
pub struct ReconcileQueue {
    subjects: Mutex<HashSet<Subject>>,
    added: Notify,
    /// The node's ownership records, as etcd last told it. Most subjects need no more than this.
    pub owned: Mutex<HashMap<Subject, OwnershipRecord>>,
}

impl ReconcileQueue {
    pub fn add(&self, subject: Subject) {
        lock(&self.subjects).insert(subject);
        self.added.notify_one();
    }

    /// Waits for subjects, and takes all that there are.
    pub async fn take(&self) -> HashSet<Subject> {
        self.added.notified().await;
        std::mem::take(&mut *lock(&self.subjects))
    }
}
