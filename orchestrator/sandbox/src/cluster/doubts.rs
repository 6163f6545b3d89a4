//! Bringing the node into line with etcd and the repository.
//!
//! Whatever may be out of line is *doubted*, and stays so until it has been settled. Most doubts are settled
//! from the node's copy of its own titles, without a request.

use std::collections::{HashMap, HashSet};
use std::sync::Mutex;
use std::time::Duration;

use aenv_cluster::{Kind, Member, Title};
use aenv_common::{describe, lock};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::Node;
use crate::driver::Operation;
use crate::error::{Error, Result};

const AT_ONCE: usize = 16;
const PAUSE: Duration = Duration::from_secs(1);

/// What can be doubted.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Subject {
    Sandbox(String),
    Volume(String),
    /// The ID or the name of a template or a snapshot.
    Entry(String),
}

impl Subject {
    pub fn titled(kind: Kind, id: String) -> Subject {
        if kind == Kind::Sandbox { Subject::Sandbox(id) } else { Subject::Volume(id) }
    }
}

pub(crate) struct Doubts {
    is_clustered: bool,
    open: Mutex<HashSet<Subject>>,
    raised: Notify,
    /// The node's titles, as etcd last told it.
    pub(super) titles: Mutex<HashMap<Subject, Title>>,
}

impl Doubts {
    pub fn new(is_clustered: bool) -> Doubts {
        Doubts { is_clustered, open: Mutex::default(), raised: Notify::new(), titles: Mutex::default() }
    }

    pub fn raise(&self, subject: Subject) {
        if self.is_clustered {
            lock(&self.open).insert(subject);
            self.raised.notify_one();
        }
    }
}

impl Node {
    /// Settles doubts, for ever.
    pub(super) async fn settle_doubts(self, member: std::sync::Arc<Member>) {
        let doubts = &self.0.doubts;
        loop {
            doubts.raised.notified().await;
            let (mut open, mut tasks) =
                (std::mem::take(&mut *lock(&doubts.open)).into_iter(), JoinSet::new());
            let mut has_failed = false;
            loop {
                for subject in open.by_ref().take(AT_ONCE - tasks.len()) {
                    let (node, member) = (self.clone(), member.clone());
                    tasks.spawn(async move { (node.settle(&member, &subject).await, subject) });
                }
                let Some(outcome) = tasks.join_next().await else { break };
                if let Ok((Err(error), subject)) = outcome {
                    tracing::debug!("{subject:?} stays in doubt: {}", describe(&error));
                    doubts.raise(subject);
                    has_failed = true;
                }
            }
            if has_failed {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    async fn settle(&self, member: &Member, subject: &Subject) -> Result<()> {
        let title = lock(&self.0.doubts.titles).get(subject).cloned();
        let offered = title.as_ref().filter(|title| title.since.is_some()).map(|title| title.epoch);
        let outcome = match subject {
            Subject::Entry(id_or_stem) => self.0.catalog.look_again(id_or_stem).await,
            Subject::Volume(id) => match (self.0.volumes.get(id), self.0.volumes.archive.epoch(id)) {
                (Err(_), _) if title.is_none() => Ok(()),
                (Ok(_), epoch) if offered.is_some_and(|offered| epoch == 0 || offered == epoch) => Ok(()),
                _ => self.volumes().take_up(id).await.map(drop),
            },
            Subject::Sandbox(id) => match (self.sandbox(id), self.0.paused.epoch(id)) {
                (Err(_), _) if title.is_none() => Ok(()),
                (Err(_), _) => self.claim(member, id).await.map(drop),
                (Ok(_), epoch) if epoch == 0 || offered == Some(epoch) => Ok(()),
                // If it has to leave, that raises the doubt again.
                (Ok(sandbox), _) => sandbox.run(Operation::CheckTitle).await.map(drop),
            },
        };
        match outcome {
            Err(Error::NoSandbox { .. }) => Ok(()),
            outcome => outcome,
        }
    }
}
