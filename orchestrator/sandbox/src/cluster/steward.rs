//! What a node does in the background to be a member of its cluster.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use aenv_cluster::{Change, Deed, Home, Key, Kind, Member, Pair, Tag, Title};
use aenv_common::{describe, lock};
use tokio::task::JoinSet;

use super::Subject;
use crate::error::{Error, Result};
use crate::{Node, blocking};

const PAUSE: Duration = Duration::from_secs(1);

/// A node's membership. If it is dropped, it lapses with its lease.
pub struct Membership {
    member: Arc<Member>,
    chores: JoinSet<()>,
}

impl Membership {
    /// Ends it at once.
    pub async fn leave(mut self) -> Result<()> {
        self.chores.shutdown().await;
        Ok(self.member.leave().await?)
    }
}

impl Node {
    /// The node's place in its cluster, if it is in one.
    pub fn member(&self) -> Option<&Member> {
        self.0.paused.member().map(Arc::as_ref)
    }

    /// Joins the node's cluster as soon as etcd answers. Gateways must be able to reach the node by now.
    pub fn join(&self) -> Option<Membership> {
        let (member, mut chores) = (self.0.paused.member()?.clone(), JoinSet::new());
        chores.spawn(self.clone().stay_present(member.clone()));
        chores.spawn(self.clone().follow_titles(member.clone()));
        chores.spawn(self.clone().follow_catalog(member.clone()));
        chores.spawn(self.clone().settle_doubts(member.clone()));
        chores.spawn(self.clone().inherit_when_due(member.clone()));
        Some(Membership { member, chores })
    }

    async fn stay_present(self, member: Arc<Member>) {
        let mut complaint = String::new();
        loop {
            match self.enter(&member).await {
                Ok(lease) => {
                    tracing::info!("a member of the cluster as {}", member.tag);
                    complaint.clear();
                    member.stay(lease).await;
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
    async fn enter(&self, member: &Member) -> Result<i64> {
        let store = self.layer_store().clone();
        member.agree_on(&blocking(move || store.repository_identity()).await?).await?;
        if !member.is_enrolled().await? {
            let fresh = || Deed::blank(Kind::Sandbox, "").next_epoch();
            for id in self.sandboxes().iter().map(|sandbox| sandbox.record().id.clone()) {
                // Without an offer in its title, a paused one is offered and stored again.
                let epoch = Some(self.0.paused.epoch(&id)).filter(|epoch| *epoch > 0).unwrap_or_else(fresh);
                member
                    .assert(Kind::Sandbox, &id, Title { node: member.tag, epoch, since: None, volume: None })
                    .await?;
            }
            for volume in self.volumes().all() {
                let epoch = self.0.volumes.archive.epoch(&volume.record.id).max(1);
                member
                    .assert(Kind::Volume, &volume.record.id, volume.record.title(member.tag, epoch))
                    .await?;
            }
        }
        Ok(member.enter().await?)
    }

    async fn follow_titles(self, member: Arc<Member>) {
        let (doubts, mut titles) = (&self.0.doubts, member.etcd.follow(&Key::held_by(member.tag)));
        let note = |key: &str, title: Option<Title>| {
            let Some(Key::Held(_, kind, id)) = Key::parse(key) else { return };
            let subject = Subject::titled(kind, id);
            match title {
                Some(title) => lock(&doubts.titles).insert(subject.clone(), title),
                None => lock(&doubts.titles).remove(&subject),
            };
            doubts.raise(subject);
        };
        loop {
            match titles.next().await {
                Change::Put(pair) => note(&pair.key, pair.parse().ok()),
                Change::Delete(key) => note(&key, None),
                Change::All(pairs) => {
                    lock(&doubts.titles).clear();
                    pairs.iter().for_each(|pair| note(&pair.key, pair.parse().ok()));
                    self.sandboxes()
                        .iter()
                        .for_each(|own| doubts.raise(Subject::Sandbox(own.record().id.clone())));
                    self.volumes()
                        .all()
                        .iter()
                        .for_each(|own| doubts.raise(Subject::Volume(own.record.id.clone())));
                }
            }
        }
    }

    async fn follow_catalog(self, member: Arc<Member>) {
        let mut changes = member.etcd.follow(&Key::Changed.to_string());
        loop {
            let subject = if let Change::Put(pair) = changes.next().await { pair.parse().ok() } else { None };
            for doubted in self.0.catalog.doubt(subject) {
                self.0.doubts.raise(Subject::Entry(doubted));
            }
        }
    }

    /// What an absent node had stored is used on demand, but must also be listed and expire. So one member
    /// takes it all up after a while. Each waits longer than the one before it, and finds that done.
    async fn inherit_when_due(self, member: Arc<Member>) {
        let mut absences = HashMap::<Tag, usize>::new();
        loop {
            tokio::time::sleep(2 * member.lease).await;
            let Ok((homes, members)) = tokio::try_join!(member.nodes(Key::HOMES), member.nodes(Key::MEMBERS))
            else {
                continue;
            };
            let Some(rank) = members.iter().position(|(tag, _)| *tag == member.tag) else { continue };
            let mut earlier = std::mem::take(&mut absences);
            for (tag, home) in homes {
                if home.is_inherited || members.iter().any(|(present, _)| *present == tag) {
                    continue;
                }
                let rounds = *absences.entry(tag).or_insert(earlier.remove(&tag).unwrap_or(0) + 1);
                if rounds > 1 + 2 * rank
                    && !self.is_draining()
                    && let Err(error) = self.inherit(&member, tag, home, &members).await
                {
                    tracing::warn!("cannot take up what node {tag} has left: {}", describe(&error));
                }
            }
        }
    }

    /// Volumes that no stored sandbox has are left until they are needed: their node may only be cut off.
    async fn inherit(&self, member: &Member, absent: Tag, home: Home, members: &[(Tag, Home)]) -> Result<()> {
        let is_on_offer = |pair: &&Pair| pair.parse().is_ok_and(|title: Title| title.since.is_some());
        let mut outcome = Ok(());
        for pair in member.etcd.list(&Key::held_by(absent)).await?.0.iter().filter(is_on_offer) {
            if let Some(Key::Held(_, Kind::Sandbox, id)) = Key::parse(&pair.key) {
                match self.find_sandbox(&id).await {
                    Ok(_) | Err(Error::NoSandbox { .. }) => {}
                    // One that is damaged must not keep the others back.
                    Err(error) => outcome = Err(error),
                }
            }
        }
        self.0.catalog.inherit(members.iter().map(|(_, home)| home.name.clone()).collect()).await?;
        outcome?;
        tracing::info!("took up what node {} ({absent}) had stored", home.name);
        Ok(member.note_inherited(absent, home).await?)
    }
}
