//! The volumes of a guest that is starting, whose flushes must survive whatever dies.

use std::collections::BTreeMap;

use aenv_catalog::Attachment;
use aenv_common::describe;
use aenv_store::{Stack, UpperChain};
use aenv_types::GuestSetup;

use crate::error::Result;

/// Each attachment that writes, and its place among the guest's disks.
pub(crate) fn written<'a>(attachments: &'a [Attachment], guest: &GuestSetup) -> Vec<(&'a Attachment, usize)> {
    let place = |attachment: &'a Attachment| Some((attachment, guest.position_of(attachment.id())? + 1));
    attachments.iter().filter(|attachment| attachment.writes()).filter_map(place).collect()
}

/// Unless this is [kept](Self::keep), nothing that the guest wrote counts.
#[derive(Default)]
pub(crate) struct StartingVolumes {
    /// By its place among the disks: each one's chain, and where that ended before.
    chains: BTreeMap<usize, (UpperChain, u64)>,
    /// What the guest is to have in place of its snapshot's disks.
    replacements: BTreeMap<usize, Stack>,
}

impl StartingVolumes {
    /// Makes each volume what the guest starts with, since its flushes are on top of that.
    pub async fn begin(
        attachments: &[Attachment],
        guest: &GuestSetup,
        disks: &[Stack],
        replacements: BTreeMap<usize, Stack>,
    ) -> Result<StartingVolumes> {
        let mut chains = BTreeMap::new();
        for (attachment, place) in written(attachments, guest) {
            let Some(disk) = replacements.get(&place).or(disks.get(place)) else { continue };
            attachment.begin_guest(disk).await?;
            chains.insert(place, (attachment.chain().clone(), attachment.chain().last()));
        }
        Ok(StartingVolumes { chains, replacements })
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

impl Drop for StartingVolumes {
    fn drop(&mut self) {
        for error in self.chains.values().filter_map(|(chain, end)| chain.discard_after(*end).err()) {
            tracing::error!(
                "a power cut could bring back writes of a guest that never started: {}",
                describe(&error)
            );
        }
    }
}
