//! A node in a cluster: taking over the sandboxes that it is given, or that a node which is gone had stored.

mod doubts;
mod steward;

use aenv_cluster::{Deed, Kind, Member, Tag, Title};

pub(crate) use self::doubts::{Doubts, Subject};
pub use self::steward::Membership;
use crate::error::{Error, Result};
use crate::lifecycle::Cause;
use crate::record::Record;
use crate::volume::Hold;
use crate::{Node, Sandbox, driver};

impl Node {
    /// Finds a sandbox that this node has no driver for. Must run to its end.
    pub(crate) async fn claim(&self, member: &Member, id: &str) -> Result<Sandbox> {
        let _turn = self.0.claims.of(id.to_owned()).lock_owned().await;
        let unknown = || Error::NoSandbox { id: id.to_owned(), cause: None };
        loop {
            if let Ok(sandbox) = self.sandbox(id) {
                return Ok(sandbox);
            }
            let deed = member.read(Kind::Sandbox, id).await?;
            let owner =
                deed.title.as_ref().map(|title| title.node).or(Tag::ending(id)).ok_or_else(unknown)?;
            if owner == member.tag {
                return self.take_up(member, deed).await?.ok_or_else(unknown);
            }
            match member.is_present(owner).await? {
                Some(true) => return Err(Error::gone(id, Cause::Moved)),
                None if deed.title.is_none() => return Err(unknown()),
                _ => self.take_over(member, deed, owner).await?,
            }
        }
    }

    /// Removes the title of a sandbox that is lost, unless its owner is back.
    pub(crate) async fn write_off(&self, id: &str) -> Result<()> {
        let member = self.member().ok_or(aenv_cluster::Error::NotEnrolled)?;
        let deed = member.read(Kind::Sandbox, id).await?;
        let Some(owner) = deed.title.as_ref().map(|title| title.node) else { return Ok(()) };
        Ok(member.change(vec![(deed, None)], Some(owner)).await.map(drop)?)
    }

    /// Tries to get the titles of a stored sandbox and its volumes from an owner that is gone.
    async fn take_over(&self, member: &Member, deed: Deed, owner: Tag) -> Result<()> {
        // Without a manifest, the only copy is the owner's, and must stay its own in case it comes back.
        let stored = match &deed.title {
            Some(title) => self.0.paused.offered::<Record>(&deed.id, title).await?,
            None => None,
        };
        let record = stored.ok_or_else(|| Error::gone(&deed.id, Cause::Lost))?;
        let mut transfers = vec![deed.conveyed_to(member.tag)];
        for (_, volume) in record.guest.written_volumes() {
            let deed = member.read(Kind::Volume, &volume).await?;
            if let Some(title) = deed.title.as_ref().filter(|title| title.node == owner)
                && self.0.volumes.archive.offered::<serde::de::IgnoredAny>(&volume, title).await?.is_some()
            {
                transfers.push(deed.conveyed_to(member.tag));
            }
        }
        Ok(member.change(transfers, Some(owner)).await.map(drop)?)
    }

    /// Gives a driver to the sandbox of a title that is this node's. A title that offers nothing is all that
    /// is left of a sandbox, and is removed.
    async fn take_up(&self, member: &Member, deed: Deed) -> Result<Option<Sandbox>> {
        let stored = match &deed.title {
            Some(title @ Title { since: Some(_), .. }) => {
                self.0.paused.take_up_own(&deed.id, title.clone()).await?
            }
            Some(_) => None,
            None => return Ok(None),
        };
        let Some(mut record) = stored else {
            return Ok(member.change(vec![(deed, None)], None).await.map(|_| None)?);
        };
        let holds = self.hold_volumes(&mut record).await?;
        let sandbox = driver::spawn(&self.0, record, None, holds)?;
        let arriving = sandbox.clone();
        // A failure is logged, and traffic tries again.
        tokio::spawn(async move { arriving.arrive().await });
        Ok(Some(sandbox))
    }

    /// Holds the volumes of a sandbox that has come from another node. Of one that somebody else has had
    /// since, it keeps a copy.
    async fn hold_volumes(&self, record: &mut Record) -> Result<Vec<Hold>> {
        let (written, mut holds) = (record.guest.written_volumes(), Vec::new());
        let disks =
            if written.is_empty() { Vec::new() } else { self.0.paused.snapshot(&record.id).await?.disks };
        for (at, volume) in &written {
            let hold =
                self.volumes().take_up(volume).await?.and_then(|volume| volume.hold_for(&record.id).ok());
            match hold.zip(disks.get(at + 1)) {
                Some((hold, disk)) if hold.is_behind(disk).await? => holds.push(hold),
                _ => record.guest.drives[*at].volume = None,
            }
        }
        if holds.len() < written.len() {
            tracing::warn!(sandbox = record.id, "it keeps a copy of a volume that another has had meanwhile");
            self.0.paused.update(&record.id, record.clone()).await?;
        }
        let shared = self.0.volumes.inherit(&record.id, &mut record.guest.drives, &holds);
        Ok(holds.into_iter().chain(shared).collect())
    }
}
