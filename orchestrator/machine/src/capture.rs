//! The server's half of a capture: it provides the files, and records the outcome in the journal.
//!
//! Whatever fails, the guest runs on, and every change is either in a layer that the journal names, or still
//! counted as changed by the VMM.

use std::fs::File;
use std::time::Duration;

use aenv_common::{briefly, processors};
use aenv_store::{PendingLayer, Snapshot, Stack};
use aenv_vmm_protocol::{Capture, Descriptors, Frozen, MemoryTarget, Reply, Request, Upper, side_channel};

use crate::error::Context;
use crate::exit::printable;
use crate::fork_point::{LayerFile, MemoryCopy};
use crate::layer_stack::{self, Addition};
use crate::machine::{Disk, Unsettled, create_upper, open_lower};
use crate::{Error, ForkPoint, Machine, blocking};

/// A child that starts early takes a detour through the writer for each of the thousand or so pages that
/// it first touches. That costs as much time as copying this many pages.
const EARLY_START_COST_PAGES: u64 = 40 << 10;

/// What the guest does once it has been captured.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum AfterCapture {
    /// It runs on, as a rule before its memory has been copied.
    Resume,
    /// It stands still until [`Machine::resume`].
    StayFrozen,
}

/// What the children of a fork do while its memory is copied.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Children {
    Wait,
    StartEarly,
}

/// The uppers that take over at a capture, as the server and the VMM each know them.
struct NextUppers {
    open: Vec<PendingLayer>,
    /// Of the uppers before them. They keep the data within reach if sealing fails, which removes a file's name.
    readers: Vec<File>,
    uppers: Vec<Upper>,
    descriptors: Descriptors,
}

impl Machine {
    /// Puts what changed since the previous capture into one new layer on each stack.
    pub async fn capture(&mut self, after: AfterCapture) -> Result<Snapshot, Error> {
        let outcome = async { self.capture_memory(after, None).await?.snapshot().await }.await;
        self.resume_if_failed(after, outcome).await
    }

    /// Like a capture after which the guest runs on, but returns before the memory has been copied.
    pub async fn begin_capture(&mut self) -> Result<ForkPoint, Error> {
        self.capture_memory(AfterCapture::Resume, None).await
    }

    /// The same for a fork. If that is quicker for so many `children`, they can start before the copy has ended.
    pub async fn fork_point(&mut self, children: usize) -> Result<ForkPoint, Error> {
        let (pages, _) = self.vmm.written(0).await?;
        let detours = children.div_ceil(processors()) as u64;
        let is_early = pages > detours.saturating_mul(EARLY_START_COST_PAGES);
        self.capture_memory(
            AfterCapture::Resume,
            Some(if is_early { Children::StartEarly } else { Children::Wait }),
        )
        .await
    }

    /// Captures the disks alone. What the guest has not written to them is not part of it.
    pub async fn capture_disks(&mut self, after: AfterCapture) -> Result<Snapshot, Error> {
        let next = briefly(|| self.create_uppers())?;
        let outcome = async { self.freeze(None, next, after).await.and(self.disk_stacks().await) }.await;
        let disks = self.resume_if_failed(after, outcome).await?;
        let _ = self.write_journal(&[], false);
        let (vcpus, memory_bytes) = (self.vmm.shape.vcpus, self.vmm.shape.memory_bytes);
        Ok(Snapshot::of_disks(vcpus, memory_bytes, disks))
    }

    /// The disks of a machine that has ended: whole if its guest stopped, and as of the last capture if
    /// its VMM died.
    pub async fn last_disks(&mut self) -> Result<Vec<Stack>, Error> {
        let mut stacks = Vec::new();
        for Disk { mut lowers, upper, .. } in std::mem::take(&mut self.disks) {
            let size = lowers.virtual_size();
            lowers.add_sealed(blocking(move || layer_stack::seal(upper, size)).await.unwrap_or_default());
            stacks.push(lowers.stack(&self.store).await?);
        }
        Ok(stacks)
    }

    async fn resume_if_failed<T>(
        &mut self,
        after: AfterCapture,
        outcome: Result<T, Error>,
    ) -> Result<T, Error> {
        if outcome.is_err() && after == AfterCapture::StayFrozen {
            let _ = self.resume().await;
        }
        outcome
    }

    async fn capture_memory(
        &mut self,
        after: AfterCapture,
        children: Option<Children>,
    ) -> Result<ForkPoint, Error> {
        self.settle_memory().await?;
        let is_early = children == Some(Children::StartEarly);
        let ((file, writer), mut next) =
            briefly(|| Ok::<_, Error>((LayerFile::create(&self.store, is_early)?, self.create_uppers()?)))?;
        let (channel, far_channel) = side_channel::pair().context("make a socket pair")?;
        let target = MemoryTarget {
            layer: next.descriptors.add(writer),
            channel: next.descriptors.add(far_channel),
            previous_kept: self.previous_kept,
            kind: file.kind,
            is_for_fork: children.is_some(),
        };
        let frozen = self.freeze(Some(target), next, after).await?;
        let copy = MemoryCopy::follow(&self.vmm, &self.store, file, channel, frozen.early_index)?;
        self.unsettled = Some(Unsettled::Own(copy.clone()));
        let (vcpus, memory_bytes) = (self.vmm.shape.vcpus, self.vmm.shape.memory_bytes);
        let disks = self.disk_stacks().await?;
        self.memory.take_compaction(&self.store).await?;
        let parents = self.memory.stack(&self.store).await?;
        // If this fails, the journal from before the capture is still valid.
        let _ = self.write_journal(&[], true);
        let known = Snapshot {
            vcpus,
            memory_bytes,
            memory: parents,
            disks,
            modules: self.modules.clone(),
            machine_state: frozen.state.into(),
            working_set: self.working_set.clone(),
        };
        Ok(ForkPoint { known, copy: Some(copy) })
    }

    /// Finds out what came of the last memory layer, and makes room for the next.
    pub(crate) async fn settle_memory(&mut self) -> Result<(), Error> {
        match &self.unsettled {
            Some(Unsettled::Inherited(copy)) => self.memory.add(copy.finished().await?),
            Some(Unsettled::Own(copy)) => {
                self.previous_kept = copy.finished().await.map(|addition| self.memory.add(addition)).is_ok();
            }
            None => {}
        }
        let was_inherited = matches!(self.unsettled.take(), Some(Unsettled::Inherited(_)));
        let stack = self.memory.stack(&self.store).await?;
        if was_inherited {
            self.started = Some(stack);
        }
        if self.memory.is_too_deep() {
            self.memory.take_compaction(&self.store).await?;
        }
        Ok(())
    }

    async fn disk_stacks(&mut self) -> Result<Vec<Stack>, Error> {
        let mut stacks = Vec::new();
        for disk in &mut self.disks {
            stacks.push(disk.lowers.stack(&self.store).await?);
            disk.lowers.compact_in_background(&self.store, Duration::ZERO);
        }
        aenv_common::failpoint::reach("capture.sealed");
        Ok(stacks)
    }

    /// Gives the VMM each disk's compacted layers, so that it can close the old ones.
    async fn swap_compacted_disks(&mut self) -> Result<(), Error> {
        for (drive, disk) in (0..).zip(&mut self.disks) {
            disk.lowers.stack(&self.store).await?;
            if disk.lowers.take_compaction(&self.store).await? {
                let stack = disk.lowers.stack(&self.store).await?;
                let ((lowers, checksums), descriptors) = blocking(move || {
                    let mut descriptors = Descriptors::default();
                    let opened = stack.iter().map(|layer| open_lower(layer, &mut descriptors));
                    Ok((opened.collect::<Result<(Vec<_>, Vec<_>), _>>()?, descriptors))
                })
                .await?;
                self.vmm.call(&Request::ReplaceLowers { drive, lowers, checksums }, descriptors).await?;
            }
        }
        Ok(())
    }

    /// Creates the upper that each disk is to go on with. Blocks.
    fn create_uppers(&self) -> Result<NextUppers, Error> {
        let mut descriptors = Descriptors::default();
        let created =
            self.disks.iter().map(|disk| create_upper(&self.store, disk.chain.as_ref(), &mut descriptors));
        let (open, uppers) = created.collect::<Result<_, _>>()?;
        let readers = self.disks.iter().map(|disk| disk.upper.open_reader()).collect::<Result<_, _>>()?;
        Ok(NextUppers { open, readers, uppers, descriptors })
    }

    /// Makes the request, and records the disk layers that it sealed, even if it then failed.
    async fn freeze(
        &mut self,
        memory: Option<MemoryTarget>,
        NextUppers { open: next, readers, uppers: next_uppers, descriptors }: NextUppers,
        after: AfterCapture,
    ) -> Result<Frozen, Error> {
        self.swap_compacted_disks().await?;
        self.write_journal(&next, memory.is_some())?;
        aenv_common::failpoint::reach("capture.journaled");
        // From here the VMM has heard of the previous layer; until this one is known to be whole, it is lost.
        self.previous_kept &= memory.is_none();
        let request =
            Request::Capture(Capture { memory, next_uppers, resume: after == AfterCapture::Resume });
        let (Reply::Captured(captured), _) = self.vmm.call(&request, descriptors).await? else {
            return Err(self.vmm.misbehaved("it gave the wrong answer"));
        };
        aenv_common::failpoint::reach("capture.frozen");
        for (((disk, next), reader), is_sealed) in
            self.disks.iter_mut().zip(next).zip(readers).zip(captured.sealed)
        {
            if !is_sealed {
                disk.chain.iter().for_each(|chain| chain.withdraw(next.id()));
                continue;
            }
            let layer = std::mem::replace(&mut disk.upper, next);
            disk.seals += 1;
            let size = disk.lowers.virtual_size();
            match briefly(|| layer_stack::seal(layer, size)) {
                Ok(layers) => disk.lowers.add_sealed(layers),
                Err(error) => {
                    tracing::warn!("a disk's layer will be copied, since it cannot be sealed: {error}");
                    disk.lowers.add(Addition::unsaved(reader));
                }
            }
        }
        captured.frozen.map_err(|why| Error::Refused(printable(&why)))
    }
}
