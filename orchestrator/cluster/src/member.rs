//! One node's dealings with etcd: being a member, and changing ownership records.
//!
//! Every change of an ownership record is conditional on the revision at which it was read.

use std::time::Duration;

use aenv_common::since_1970;
use serde_json::json;

use crate::etcd::Step;
use crate::{Error, Etcd, Key, Kind, OwnershipRecord, Pair, Registration, Result, Tag};

/// An ownership record as it was read.
#[derive(Clone, Debug)]
pub struct OwnershipEntry {
    /// What it is for.
    pub kind: Kind,
    /// Which.
    pub id: String,
    /// Absent if there is none.
    pub ownership: Option<OwnershipRecord>,
    revision: i64,
}

/// An ownership record, and what is to become of it.
pub type Transfer = (OwnershipEntry, Option<OwnershipRecord>);

impl OwnershipEntry {
    /// The entry of something new.
    pub fn blank(kind: Kind, id: &str) -> OwnershipEntry {
        OwnershipEntry { kind, id: id.to_owned(), ownership: None, revision: 0 }
    }

    /// An epoch after all that it has had. The clock keeps that true when etcd has lost its data.
    pub fn next_epoch(&self) -> u64 {
        let now = since_1970().as_micros() as u64;
        self.ownership.as_ref().map_or(0, |ownership| ownership.epoch.saturating_add(1)).max(now)
    }

    /// The change that makes `node` the owner.
    pub fn transferred_to(self, node: Tag) -> Transfer {
        let ownership = self.ownership.clone().map(|ownership| OwnershipRecord {
            node,
            epoch: self.next_epoch(),
            ..ownership
        });
        (self, ownership)
    }

    /// Whether it is `node`'s, whose own copy is of `epoch`. A copy of epoch 0 has never been released.
    pub fn belongs_to(&self, node: Tag, epoch: u64) -> bool {
        self.ownership
            .as_ref()
            .is_some_and(|ownership| ownership.node == node && (epoch == 0 || ownership.epoch == epoch))
    }
}

/// A node in its cluster.
pub struct Member {
    /// The cluster's etcd.
    pub etcd: Etcd,
    /// Which node this is.
    pub tag: Tag,
    /// Where it is.
    pub registration: Registration,
    /// How long after its last word it is taken to be gone.
    pub lease: Duration,
}

impl std::fmt::Debug for Member {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{} ({})", self.registration.name, self.tag)
    }
}

impl Member {
    /// Takes a tag for a new node, and says whether it was free.
    pub async fn reserve(etcd: &Etcd, tag: Tag) -> Result<bool> {
        let key = Key::Reserved(tag);
        Ok(etcd.transact(&[(key.clone(), 0)], &[Step::Put(key, json!(true), 0)]).await?.is_some())
    }

    /// Whether etcd has ever had all this node's ownership records.
    pub async fn is_enrolled(&self) -> Result<bool> {
        Ok(self.etcd.get([Key::Registration(self.tag)]).await?[0].is_some())
    }

    /// Tells an etcd that does not know this node of something that it owns. The later epoch wins.
    pub async fn assert(&self, kind: Kind, id: &str, ownership: OwnershipRecord) -> Result<()> {
        let (entry, _) = self.read_unchecked(kind, id).await?;
        let is_outdone = entry.ownership.as_ref().is_some_and(|other| other.epoch >= ownership.epoch);
        if is_outdone || self.change(vec![(entry, Some(ownership.clone()))], None).await? {
            return Ok(());
        }
        Err(Error::Invalid(match ownership.volume {
            Some(volume) => format!("the cluster has another volume called '{}'", volume.name),
            None => format!("another node claims {id}"),
        }))
    }

    /// Refuses a repository other than the first node's: what is handed over must be found.
    pub async fn agree_on(&self, repository: &str) -> Result<()> {
        let first = [Step::Put(Key::Repository, json!(repository), 0)];
        self.etcd.transact(&[(Key::Repository, 0)], &first).await?;
        match self.etcd.get([Key::Repository]).await? {
            [Some(theirs)] if theirs.parse::<String>()? == repository => Ok(()),
            _ => Err(Error::Invalid("the cluster's nodes have another repository than this one".into())),
        }
    }

    /// Makes the node a member, and gives its lease.
    pub async fn enter(&self) -> Result<i64> {
        let (lease, registration) = (self.etcd.grant(self.lease).await?, json!(self.registration));
        let steps = [
            Step::Put(Key::Reserved(self.tag), json!(true), 0),
            Step::Put(Key::Registration(self.tag), registration.clone(), 0),
            Step::Put(Key::Member(self.tag), registration, lease),
        ];
        self.etcd.transact(&[], &steps).await.map(|_| lease)
    }

    /// Keeps a lease alive. Returns only when etcd says that it has run out.
    pub async fn stay(&self, lease: i64) {
        let interval = self.lease / 4;
        let mut pause = interval;
        loop {
            tokio::time::sleep(pause).await;
            pause = match self.etcd.renew(lease, interval).await {
                Ok(true) => interval,
                Ok(false) => return,
                // The next endpoint must be asked while there is still time.
                Err(_) => interval / 10,
            };
        }
    }

    /// Lets the others take over without waiting for the lease.
    pub async fn leave(&self) -> Result<()> {
        self.etcd.transact(&[], &[Step::Delete(Key::Member(self.tag))]).await.map(drop)
    }

    /// Whether a node is a member now; `None` if there never was such a node.
    pub async fn is_present(&self, node: Tag) -> Result<Option<bool>> {
        let [registration, member] = self.etcd.get([Key::Registration(node), Key::Member(node)]).await?;
        Ok(registration.map(|_| member.is_some()))
    }

    /// The nodes in the folder [`Key::REGISTRATIONS`] or [`Key::MEMBERS`], in order.
    pub async fn nodes(&self, folder: &str) -> Result<Vec<(Tag, Registration)>> {
        let node = |pair: &Pair| Some((Tag::ending(&pair.key)?, pair.parse().ok()?));
        Ok(self.etcd.list(folder).await?.0.iter().filter_map(node).collect())
    }

    /// Notes that what a node had stored has been taken up, unless it is back.
    pub async fn note_inherited(&self, node: Tag, registration: Registration) -> Result<()> {
        let note =
            Step::Put(Key::Registration(node), json!(Registration { is_inherited: true, ..registration }), 0);
        self.etcd.transact(&[(Key::Member(node), 0)], &[note]).await.map(drop)
    }

    async fn read_unchecked(&self, kind: Kind, id: &str) -> Result<(OwnershipEntry, bool)> {
        let [pair, registration] =
            self.etcd.get([Key::Owner(kind, id.into()), Key::Registration(self.tag)]).await?;
        let (ownership, revision) = match pair {
            Some(pair) => (Some(pair.parse()?), pair.revision),
            None => (None, 0),
        };
        Ok((OwnershipEntry { kind, id: id.to_owned(), ownership, revision }, registration.is_some()))
    }

    /// An ownership record as it is now.
    pub async fn read(&self, kind: Kind, id: &str) -> Result<OwnershipEntry> {
        let (entry, is_enrolled) = self.read_unchecked(kind, id).await?;
        if is_enrolled { Ok(entry) } else { Err(Error::NotEnrolled) }
    }

    /// The ownership record of the volume with this ID or name.
    pub async fn read_volume(&self, reference: &str) -> Result<OwnershipEntry> {
        self.read(Kind::Volume, &self.etcd.volume_id(reference).await?).await
    }

    /// Makes all the changes or none. It makes none if an ownership record has changed since it was read, a new volume's
    /// name is taken, or the node `absent` is a member.
    pub async fn change(&self, transfers: Vec<Transfer>, absent: Option<Tag>) -> Result<bool> {
        let mut unchanged = Vec::from_iter(absent.map(|node| (Key::Member(node), 0)));
        let mut steps = Vec::new();
        for (OwnershipEntry { kind, id, ownership: old, revision }, new) in transfers {
            let (key, held) = (Key::Owner(kind, id.clone()), |node| Key::Held(node, kind, id.clone()));
            let name = |ownership: &Option<OwnershipRecord>| {
                Some(Key::VolumeName(ownership.as_ref()?.volume.as_ref()?.name.clone()))
            };
            unchanged.push((key.clone(), revision));
            match (name(&old), name(&new)) {
                (None, Some(name)) => {
                    unchanged.push((name.clone(), 0));
                    steps.push(Step::Put(name, json!(id), 0));
                }
                (Some(name), None) => steps.push(Step::Delete(name)),
                _ => {}
            }
            let former =
                old.map(|old| old.node).filter(|node| new.as_ref().is_none_or(|new| new.node != *node));
            steps.extend(former.map(|node| Step::Delete(held(node))));
            match new {
                Some(new) => steps.extend([held(new.node), key].map(|key| Step::Put(key, json!(new), 0))),
                None => steps.push(Step::Delete(key)),
            }
        }
        Ok(self.etcd.transact(&unchanged, &steps).await?.is_some())
    }

    /// Releases a paused sandbox of this node's, and gives the epoch for its manifest.
    pub async fn release(&self, id: &str) -> Result<u64> {
        loop {
            let entry = self.read(Kind::Sandbox, id).await?;
            if entry.ownership.as_ref().is_some_and(|ownership| ownership.node != self.tag) {
                return Err(Error::Invalid(format!("another node owns {id}")));
            }
            let epoch = entry.next_epoch();
            let ownership = OwnershipRecord { node: self.tag, epoch, since: Some(epoch), volume: None };
            if self.change(vec![(entry, Some(ownership))], None).await? {
                return Ok(epoch);
            }
        }
    }

    /// Acquires a released sandbox again, and says whether this node's copy, of `epoch`, is still the one that counts.
    pub async fn acquire(&self, id: &str, epoch: u64) -> Result<bool> {
        loop {
            let entry = self.read(Kind::Sandbox, id).await?;
            let Some(ownership) = entry.ownership.clone().filter(|_| entry.belongs_to(self.tag, epoch))
            else {
                return Ok(false);
            };
            if ownership.since.is_none()
                || self
                    .change(vec![(entry, Some(OwnershipRecord { since: None, ..ownership }))], None)
                    .await?
            {
                return Ok(true);
            }
        }
    }
}
