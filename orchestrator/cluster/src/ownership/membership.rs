//! Being a member of the cluster: the node's lease, and taking over from nodes that are gone.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_common::describe;
use tokio::task::JoinSet;

use super::volumes::ownership_of;
use super::{BoxError, Ownership, Workload};
use crate::error::Result;
use crate::etcd::Pair;
use crate::layout::{Key, Kind, OwnershipRecord, Registration, Tag};
use crate::member::{Member, OwnershipEntry};

const PAUSE: Duration = Duration::from_secs(1);

/// A node's membership. If it is dropped, it lapses with its lease.
pub struct Membership {
    member: Arc<Member>,
    tasks: JoinSet<()>,
}

impl Membership {
    /// Ends it at once.
    pub async fn leave(mut self) -> Result<()> {
        self.tasks.shutdown().await;
        self.member.leave().await
    }
}

impl Ownership {
    /// Joins the cluster as soon as etcd answers. Gateways must be able to reach the node by now.
    pub fn join(&self, workload: impl Workload) -> Membership {
        let mut tasks = JoinSet::new();
        tasks.spawn(self.clone().stay_present(workload.clone()));
        tasks.spawn(self.clone().follow_ownership(workload.clone()));
        tasks.spawn(self.clone().follow_snapshots());
        tasks.spawn(self.clone().reconcile_all(workload.clone()));
        tasks.spawn(self.clone().inherit_when_due(workload));
        Membership { member: self.member.clone(), tasks }
    }

    async fn stay_present(self, workload: impl Workload) {
        let mut complaint = String::new();
        loop {
            match self.enter(&workload).await {
                Ok(lease) => {
                    tracing::info!("a member of the cluster as {}", self.tag());
                    complaint.clear();
                    self.member.stay(lease).await;
                    tracing::warn!("the node's lease has run out; others may have taken what it had stored");
                }
                Err(error) if describe(&error) == complaint => tokio::time::sleep(PAUSE).await,
                Err(error) => {
                    complaint = describe(&error);
                    tracing::warn!("cannot join the cluster yet: {complaint}");
                    tokio::time::sleep(PAUSE).await;
                }
            }
        }
    }

    /// An etcd that does not know the node, because one of the two is new, is first told what it owns.
    async fn enter(&self, workload: &impl Workload) -> Result<i64> {
        let (member, catalog) = (&self.member, &self.catalog);
        member.agree_on(&catalog.repository_identity().await?).await?;
        if !member.is_enrolled().await? {
            let fresh = || OwnershipEntry::blank(Kind::Sandbox, "").next_epoch();
            for id in workload.sandbox_ids() {
                // It does not count as released, so a paused one is released and stored again.
                let epoch = Some(catalog.paused.epoch(&id)).filter(|epoch| *epoch > 0).unwrap_or_else(fresh);
                let ownership = OwnershipRecord { node: member.tag, epoch, since: None, volume: None };
                member.assert(Kind::Sandbox, &id, ownership).await?;
            }
            for volume in catalog.volumes.all() {
                let (record, epoch) = (&volume.record, catalog.volumes.table().epoch(&volume.record.id));
                member
                    .assert(Kind::Volume, &record.id, ownership_of(record, member.tag, epoch.max(1)))
                    .await?;
            }
        }
        member.enter().await
    }

    /// What an absent node had stored is used on demand, but must also be listed and expire. So one member
    /// takes it all over after a while. Each waits longer than the one before it, and finds that done.
    async fn inherit_when_due(self, workload: impl Workload) {
        let (member, mut absences) = (&self.member, HashMap::<Tag, usize>::new());
        loop {
            tokio::time::sleep(2 * member.lease).await;
            let Ok((nodes, members)) =
                tokio::try_join!(member.nodes(Key::REGISTRATIONS), member.nodes(Key::MEMBERS))
            else {
                continue;
            };
            let Some(rank) = members.iter().position(|(tag, _)| *tag == member.tag) else { continue };
            let mut earlier = std::mem::take(&mut absences);
            for (tag, node) in nodes {
                if node.is_inherited || members.iter().any(|(present, _)| *present == tag) {
                    continue;
                }
                let rounds = *absences.entry(tag).or_insert(earlier.remove(&tag).unwrap_or(0) + 1);
                if rounds > 1 + 2 * rank
                    && !workload.is_draining()
                    && let Err(error) = self.inherit(&workload, tag, node, &members).await
                {
                    tracing::warn!("cannot take over what node {tag} has left: {}", describe(&*error));
                }
            }
        }
    }

    /// Volumes that no stored sandbox has are left until they are needed: their node may only be cut off.
    async fn inherit(
        &self,
        workload: &impl Workload,
        absent: Tag,
        node: Registration,
        members: &[(Tag, Registration)],
    ) -> Result<(), BoxError> {
        let is_released =
            |pair: &&Pair| pair.parse().is_ok_and(|ownership: OwnershipRecord| ownership.since.is_some());
        let mut outcome = Ok(());
        for pair in self.member.etcd.list(&Key::held_by(absent)).await?.0.iter().filter(is_released) {
            if let Some(Key::Held(_, Kind::Sandbox, id)) = Key::parse(&pair.key) {
                // One that is damaged must not keep the others back.
                outcome = outcome.and(workload.reconcile(&id).await);
            }
        }
        self.catalog
            .snapshots
            .fetch_orphans(members.iter().map(|(_, node)| node.name.clone()).collect())
            .await?;
        outcome?;
        tracing::info!("took over what node {} ({absent}) had stored", node.name);
        Ok(self.member.note_inherited(absent, node).await?)
    }
}
