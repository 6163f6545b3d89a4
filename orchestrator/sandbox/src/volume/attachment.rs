//! A volume under a running guest, whose flushes must survive whatever dies.
//!
//! They go to the uppers in the volume's [`UpperChain`]. A commit takes those in. Any that are left when the guest
//! is gone are replayed before the volume is next used.

use std::collections::BTreeMap;
use std::sync::atomic::Ordering;

use aenv_common::describe;
use aenv_store::{Stack, UpperChain};

use super::{Contents, Hold, Volume, Volumes};
use crate::blocking;
use crate::error::Result;
use crate::record::GuestSetup;

/// Each hold that writes, and its place among the guest's disks.
pub(crate) fn written<'a>(holds: &'a [Hold], guest: &GuestSetup) -> Vec<(&'a Hold, usize)> {
    let place = |hold: &'a Hold| Some((hold, guest.position_of(hold.id())? + 1));
    holds.iter().filter(|hold| hold.writes()).filter_map(place).collect()
}

/// The volumes of a guest that is starting. Unless this is [kept](Self::keep), nothing that the guest wrote counts.
#[derive(Default)]
pub(crate) struct Attachment {
    /// By its place among the disks: each one's chain, and where that ended before.
    chains: BTreeMap<usize, (UpperChain, u64)>,
    /// What the guest is to have in place of its snapshot's disks.
    replacements: BTreeMap<usize, Stack>,
}

impl Attachment {
    /// Makes each volume what the guest starts with, since its flushes are on top of that.
    pub async fn begin(
        holds: &[Hold],
        guest: &GuestSetup,
        disks: &[Stack],
        replacements: BTreeMap<usize, Stack>,
    ) -> Result<Attachment> {
        let mut chains = BTreeMap::new();
        for (hold, place) in written(holds, guest) {
            let Some(disk) = replacements.get(&place).or(disks.get(place)) else { continue };
            if hold.disk().await? != *disk {
                hold.commit(disk, None).await?;
            }
            hold.volume.is_attached.store(true, Ordering::SeqCst);
            chains.insert(place, (hold.chain().clone(), hold.chain().last()));
        }
        Ok(Attachment { chains, replacements })
    }

    /// Those of the disks that are not about to be replaced.
    pub fn chains_at_start(&self) -> BTreeMap<usize, UpperChain> {
        let kept = self.chains.iter().filter(|(place, _)| !self.replacements.contains_key(place));
        kept.map(|(place, (chain, _))| (*place, chain.clone())).collect()
    }

    pub fn replacements(&self) -> impl Iterator<Item = (usize, &Stack, &UpperChain)> {
        self.replacements
            .iter()
            .filter_map(|(place, stack)| Some((*place, stack, &self.chains.get(place)?.0)))
    }

    pub fn keep(mut self) {
        self.chains.clear();
    }
}

impl Drop for Attachment {
    fn drop(&mut self) {
        self.chains.values().for_each(|(chain, end)| discard_after(chain, *end));
    }
}

fn discard_after(chain: &UpperChain, position: u64) {
    if let Err(error) = chain.discard_after(position) {
        tracing::error!(
            "a power cut could bring back writes of a guest that never started: {}",
            describe(&error)
        );
    }
}

impl Hold {
    pub fn chain(&self) -> &UpperChain {
        &self.volume.chain
    }

    /// For a sandbox that an earlier server left: running, with its upper at `position`, or else paused. Later
    /// uppers are those of a start that was cut short.
    pub async fn rejoin(&self, position: Option<u64>) {
        self.volume.is_attached.store(true, Ordering::SeqCst);
        let chain = self.chain().clone();
        blocking(move || discard_after(&chain, position.unwrap_or(0))).await;
    }

    /// The guest will never run again, and has written nothing since the last commit.
    pub fn release_uppers(&self) {
        self.chain().release(self.chain().last());
    }

    /// The guest has died. Takes in what it had flushed. Must run to its end.
    pub async fn recover(&self) -> Result<()> {
        self.volume.is_attached.store(false, Ordering::SeqCst);
        self.disk().await.map(drop)
    }
}

impl Volume {
    /// `disk` with all that a guest which is gone had flushed.
    pub(super) async fn replay(&self, contents: &mut Contents, mut disk: Stack) -> Result<Stack> {
        if self.is_attached.load(Ordering::SeqCst) || !self.chain.has_writes() {
            return Ok(disk);
        }
        let (chain, bytes, position) = (self.chain.clone(), self.record.bytes, self.chain.last());
        disk.extend(blocking(move || chain.replay(bytes)).await?);
        self.store(contents, &disk, None, Some(position)).await?;
        Ok(disk)
    }
}

impl Volumes {
    /// Takes in what the guests that died with an earlier server had flushed, so that it gets stored.
    pub(crate) async fn recover(&self) {
        for volume in
            self.all().iter().filter(|volume| volume.holders().is_empty() && volume.chain.has_writes())
        {
            if let Err(error) = volume.disk().await {
                tracing::error!("volume '{}' cannot be used yet: {}", volume.record.name, describe(&error));
            }
        }
    }
}
