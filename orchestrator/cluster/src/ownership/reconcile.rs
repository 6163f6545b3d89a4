//! Bringing the node into line with etcd and the repository, by following their changes.

use std::time::Duration;

use aenv_common::{describe, lock};
use tokio::task::JoinSet;

use super::{BoxError, Ownership, Workload};
use crate::etcd::Change;
use crate::layout::{Key, Kind, OwnershipRecord};
use crate::reconcile_queue::Subject;

const AT_ONCE: usize = 16;
const PAUSE: Duration = Duration::from_secs(1);

impl Ownership {
    pub(super) async fn follow_ownership(self, workload: impl Workload) {
        let (queue, mut changes) = (&self.queue, self.member.etcd.follow(&Key::held_by(self.tag())));
        let note = |key: &str, ownership: Option<OwnershipRecord>| {
            let Some(Key::Held(_, kind, id)) = Key::parse(key) else { return };
            let subject = Subject::Owned(kind, id);
            match ownership {
                Some(ownership) => lock(&queue.owned).insert(subject.clone(), ownership),
                None => lock(&queue.owned).remove(&subject),
            };
            queue.add(subject);
        };
        loop {
            match changes.next().await {
                Change::Put(pair) => note(&pair.key, pair.parse().ok()),
                Change::Delete(key) => note(&key, None),
                Change::All(pairs) => {
                    lock(&queue.owned).clear();
                    pairs.iter().for_each(|pair| note(&pair.key, pair.parse().ok()));
                    workload.sandbox_ids().iter().for_each(|id| self.reconcile_soon(id));
                    for volume in self.catalog.volumes.all() {
                        queue.add(Subject::Owned(Kind::Volume, volume.record.id.clone()));
                    }
                }
            }
        }
    }

    pub(super) async fn follow_snapshots(self) {
        let mut changes = self.member.etcd.follow(&Key::Changed.to_string());
        loop {
            let changed = if let Change::Put(pair) = changes.next().await { pair.parse().ok() } else { None };
            for id_or_name in self.catalog.snapshots.invalidate(changed) {
                self.queue.add(Subject::Snapshot(id_or_name));
            }
        }
    }

    /// Works off the queue, for ever.
    pub(super) async fn reconcile_all(self, workload: impl Workload) {
        loop {
            let (mut subjects, mut tasks) = (self.queue.take().await.into_iter(), JoinSet::new());
            let mut has_failed = false;
            loop {
                for subject in subjects.by_ref().take(AT_ONCE - tasks.len()) {
                    let (this, workload) = (self.clone(), workload.clone());
                    tasks.spawn(async move { (this.reconcile(&workload, &subject).await, subject) });
                }
                let Some(outcome) = tasks.join_next().await else { break };
                if let Ok((Err(error), subject)) = outcome {
                    tracing::debug!("{subject:?} is not reconciled yet: {}", describe(&*error));
                    self.queue.add(subject);
                    has_failed = true;
                }
            }
            if has_failed {
                tokio::time::sleep(PAUSE).await;
            }
        }
    }

    async fn reconcile(&self, workload: &impl Workload, subject: &Subject) -> Result<(), BoxError> {
        let ownership = lock(&self.queue.owned).get(subject).cloned();
        let released = ownership.as_ref().and_then(OwnershipRecord::grant).map(|grant| grant.epoch);
        match subject {
            Subject::Snapshot(id_or_name) => Ok(self.catalog.snapshots.refresh(id_or_name).await?),
            Subject::Owned(Kind::Volume, id) => {
                let epoch = self.catalog.volumes.table().epoch(id);
                match self.catalog.volumes.get(id) {
                    Err(_) if ownership.is_none() => Ok(()),
                    Ok(_) if released.is_some_and(|released| epoch == 0 || released == epoch) => Ok(()),
                    _ => Ok(self.refresh_volume(id).await.map(drop)?),
                }
            }
            Subject::Owned(Kind::Sandbox, id) => {
                match (workload.has_sandbox(id), self.catalog.paused.epoch(id)) {
                    (false, _) if ownership.is_none() => Ok(()),
                    (true, epoch) if epoch == 0 || released == Some(epoch) => Ok(()),
                    _ => workload.reconcile(id).await,
                }
            }
        }
    }
}
