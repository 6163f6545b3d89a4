//! Paging a running guest's memory out to its layers, and in again.
//!
//! A capture puts the guest's changes in a layer, and the VMM then maps that layer in place of its own copies. The
//! host may drop those pages whenever it needs room, and the guest gets them back on touch. No page is shared that
//! was not shared before: the layer is this guest's own.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::ops::Range;

use aenv_store::{Layer, Mapping, MemoryPatch, WeakLayer};
use aenv_vmm_protocol::{self as protocol, Descriptors, PAGE, PageRun, REMAPS_SINCE, Request, pagemap};
use tokio::sync::OnceCell;

use crate::error::Context;
use crate::process::Process;
use crate::{AfterCapture, Error, Machine, blocking};

/// A quarter of what Linux allows a process. The rest is for the pages that the guest frees.
const MOST_MAPPINGS: usize = 16 << 10;
/// The guest stands still during each request, for about a millisecond.
const BATCH_MAPPINGS: usize = 128;
const BATCH_BYTES: u64 = 16 << 20;
/// A guest that wakes mostly writes where it wrote before, so up to this much is copied back ahead of it. That saves it
/// a fault for each page, and puts them all in its next capture.
const MOST_COPIED_BACK_BYTES: u64 = 48 << 20;

/// How many mappings a process has, and which parts of the RAM at `address` keep a file that the store has let go.
fn examine_mappings(maps: &str, address: u64, bytes: u64) -> (usize, Vec<Range<u64>>) {
    let is_stale = |line: &&str| line.ends_with(".lsmt (deleted)") || line.contains("/memfd:aenv-layer");
    let range = |line: &str| {
        let (start, end) = line.split(' ').next()?.split_once('-')?;
        let offset = |text| u64::from_str_radix(text, 16).ok()?.checked_sub(address);
        Some(offset(start)?..offset(end)?).filter(|range| range.end <= bytes)
    };
    (maps.lines().count(), maps.lines().filter(is_stale).filter_map(range).collect())
}

struct Plan {
    sources: Vec<(File, Layer)>,
    parts: Vec<Mapping>,
    present: Vec<PageRun>,
}

/// Where `stack` has the pages that the VMM holds for itself, the longest runs if not all can be mapped. Blocks.
fn plan(pid: u32, address: u64, bytes: u64, stack: &[Layer]) -> Result<Plan, Error> {
    const ACTION: &str = "find a guest's private pages";
    let maps = fs::read_to_string(format!("/proc/{pid}/maps")).context(ACTION)?;
    let (mappings, mut ranges) = examine_mappings(&maps, address, bytes);
    // Each new mapping may cut an old one in two, unless it takes a stale one's place.
    let most = MOST_MAPPINGS.saturating_sub(mappings) / 2 + ranges.len();
    let file = File::open(format!("/proc/{pid}/pagemap")).context(ACTION)?;
    let private = pagemap::private_runs(&file, address, bytes).context(ACTION)?;
    let mut present = pagemap::present_runs(&file, address, bytes).context(ACTION)?;
    present.truncate(MOST_MAPPINGS);
    ranges.extend(private.iter().map(|run| run.offset()..run.offset() + run.bytes()));
    let MemoryPatch { layers, parts, .. } = MemoryPatch::new(stack, ranges, None, stack)?;
    // A remote layer's pages would come back only while the repository answers.
    let (mut sources, mut positions) = (Vec::new(), Vec::new());
    for layer in layers {
        let is_local = !layer.is_remote();
        positions.push(is_local.then_some(sources.len()));
        if is_local {
            sources.push((layer.open_for_mapping()?, layer));
        }
    }
    let local = |(part, _): (Mapping, bool)| match part.source {
        Some((layer, start)) => Some(Mapping { source: Some((positions[layer]?, start)), ..part }),
        None => Some(part),
    };
    let mut parts = Vec::from_iter(parts.into_iter().filter_map(local));
    parts.sort_unstable_by_key(|part| Reverse(part.len));
    parts.truncate(most);
    parts.sort_unstable_by_key(|part| part.offset);
    Ok(Plan { sources, parts, present })
}

/// The same ranges as requests that are each quickly done.
fn batches(parts: &[Mapping]) -> Vec<Vec<protocol::Mapping>> {
    let (mut batches, mut bytes) = (Vec::<Vec<_>>::new(), BATCH_BYTES);
    for part in parts {
        for done in (0..part.len).step_by(BATCH_BYTES as usize) {
            let (len, source) =
                (BATCH_BYTES.min(part.len - done), part.source.map(|(at, start)| (at, start + done)));
            let mapping = protocol::Mapping(part.offset + done, len, source);
            match batches.last_mut() {
                Some(batch) if batch.len() < BATCH_MAPPINGS && bytes + len <= BATCH_BYTES => {
                    batch.push(mapping)
                }
                _ => {
                    batches.push(vec![mapping]);
                    bytes = 0;
                }
            }
            bytes += len;
        }
    }
    batches
}

/// Nothing checks a mapping's reads, so layers that the host has dropped are checked before the guest gets new work.
pub struct MemoryCheck {
    layers: Vec<WeakLayer>,
    process: Process,
    done: OnceCell<()>,
}

impl MemoryCheck {
    /// Returns once the layers are known to be whole, or else the guest has been ended. It checks only once.
    pub async fn pass(&self) {
        let check = async || {
            let layers = self.layers.iter().filter_map(WeakLayer::upgrade).filter(|layer| !layer.is_remote());
            let layers = Vec::from_iter(layers);
            let is_damage = |error: &aenv_store::Error| {
                matches!(error, aenv_store::Error::Layer { cause: aenv_overlaybd::Error::Damaged(_), .. })
            };
            let find =
                move || layers.iter().filter_map(|layer| layer.open_for_mapping().err()).find(is_damage);
            if let Ok(Some(error)) = tokio::task::spawn_blocking(find).await {
                self.process.end(format!("its memory was damaged on the host's disk: {error}"));
            }
        };
        self.done.get_or_init(check).await;
    }
}

impl Machine {
    /// Whether [`Self::page_out`] would free any of the host's memory.
    pub fn can_page_out(&self) -> bool {
        self.vmm.revision >= REMAPS_SINCE && !self.store.is_in_memory()
    }

    /// Captures the guest, and gives back what it then need not hold. With [`AfterCapture::StayFrozen`] it stands
    /// still until that is done, and so takes no more memory meanwhile. Either way it runs afterwards.
    pub async fn page_out(&mut self, meanwhile: AfterCapture) -> Result<(), Error> {
        let stack = self.capture(meanwhile).await?.memory;
        let remapped = self.remap(stack).await;
        if meanwhile == AfterCapture::StayFrozen {
            self.resume().await?;
        }
        remapped
    }

    async fn remap(&mut self, stack: Vec<Layer>) -> Result<(), Error> {
        self.settle_memory().await?;
        // From here on the VMM forgets which pages that layer has.
        self.write_journal(&[], true)?;
        let (pid, address, bytes) = (self.pid(), self.vmm.ram_address, self.vmm.shape.memory_bytes);
        let Plan { sources, parts, present } = blocking(move || plan(pid, address, bytes, &stack)).await?;
        self.paged_out
            .layers
            .retain(|layer| layer.upgrade().is_some_and(|old| sources.iter().all(|new| new.1 != old)));
        self.paged_out.layers.extend(sources.iter().map(|(_, layer)| layer.downgrade()));
        let is_small = parts.iter().map(|part| part.len).sum::<u64>() <= MOST_COPIED_BACK_BYTES;
        let run = |part: &Mapping| PageRun((part.offset / PAGE) as u32, (part.len / PAGE) as u32);
        (self.paged_out.read, self.paged_out.written) =
            (present, parts.iter().filter(|_| is_small).map(run).collect());
        for mappings in batches(&parts) {
            let mut descriptors = Descriptors::default();
            let shared = sources.iter().map(|(file, _)| file.try_clone().map(|file| descriptors.add(file)));
            let sources = shared.collect::<Result<_, _>>().context("share a memory layer")?;
            self.vmm
                .call(&Request::Remap { sources, mappings, previous_kept: self.previous_kept }, descriptors)
                .await?;
        }
        Ok(())
    }

    /// The check of what has been paged out so far.
    pub fn memory_check(&self) -> MemoryCheck {
        let (layers, process) = (self.paged_out.layers.clone(), self.vmm.process.clone());
        MemoryCheck { layers, process, done: OnceCell::new() }
    }

    /// Brings back what was paged out, ahead of a guest that is about to work.
    pub async fn page_in(&mut self) -> Result<(), Error> {
        let (read, write) =
            (std::mem::take(&mut self.paged_out.read), std::mem::take(&mut self.paged_out.written));
        // Only pages that are fetched for reading go into KVM's tables, so the copies are named in both.
        for (read, write) in [(Vec::new(), write), (read, Vec::new())] {
            self.vmm.call(&Request::Prefetch { read, write }, Descriptors::default()).await?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mappings_of_layers_that_have_gone_are_found() {
        let maps = "1000-3000 rw-p 0 08:01 7 /s/layers/a.lsmt (deleted)\n3000-4000 rw-p 0 08:01 8 /s/layers/b.lsmt\n\
                    4000-5000 rw-p 0 00:01 9 /memfd:aenv-layer (deleted)\n9000-a000 r--p 0 08:01 7 /s/c.lsmt (deleted)\n";
        assert_eq!(examine_mappings(maps, 0x1000, 0x8000), (4, vec![0..0x2000, 0x3000..0x4000]));
    }

    #[test]
    fn a_long_run_is_cut_into_short_requests() {
        let parts = [Mapping { offset: PAGE, len: BATCH_BYTES + PAGE, source: Some((0, 0)) }];
        let rest = protocol::Mapping(PAGE + BATCH_BYTES, PAGE, Some((0, BATCH_BYTES)));
        assert_eq!(batches(&parts), [[protocol::Mapping(PAGE, BATCH_BYTES, Some((0, 0)))], [rest]]);
    }
}
