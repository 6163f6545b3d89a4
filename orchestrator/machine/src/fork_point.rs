//! A capture whose memory may still be being copied, and from which children can already start.
//!
//! A layer that children map early is a tmpfs file, since userfaultfd works on no other. Where the
//! store is elsewhere, the layer is copied there afterwards, and early children keep the tmpfs pages.

use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::Arc;

use aenv_common::briefly;
use aenv_store::{PendingLayer, Snapshot, Store};
use aenv_vmm_protocol::{EarlyIndex, LayerKind, PAGE, PageRun, side_channel};
use rustix::fs::{MemfdFlags, SealFlags};
use tokio::io::Interest;
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Error;
use crate::error::Context;
use crate::layer_stack::{self, Addition};
use crate::process::Allowance;
use crate::reactor::{self, Watched};
use crate::vmm::Vmm;

/// The most runs that a child is asked to map early, whatever a VMM says.
const MOST_EARLY_RUNS: usize = 8192;

/// Something that children can start from. Clones are cheap.
#[derive(Clone)]
pub struct ForkPoint {
    /// Everything but the layer that `copy` will yield.
    pub(crate) known: Snapshot,
    pub(crate) copy: Option<MemoryCopy>,
}

impl From<Snapshot> for ForkPoint {
    fn from(known: Snapshot) -> Self {
        Self { known, copy: None }
    }
}

impl ForkPoint {
    /// Waits until the capture is complete and in the store.
    pub async fn snapshot(&self) -> Result<Snapshot, Error> {
        let mut snapshot = self.known.clone();
        if let Some(copy) = &self.copy {
            snapshot.memory.extend(copy.finished().await?.saved(&copy.store, snapshot.memory_bytes).await?);
        }
        Ok(snapshot)
    }
}

/// The file that a VMM copies memory into.
pub(crate) struct LayerFile {
    pub kind: LayerKind,
    backing: Backing,
    /// Present if children can map it early.
    reader: Option<File>,
}

enum Backing {
    Store(PendingLayer),
    Memory(File),
}

impl LayerFile {
    /// Also returns the VMM's descriptor. Blocks.
    pub fn create(store: &Store, is_early: bool) -> Result<(Self, File), Error> {
        const ACTION: &str = "make a memory layer";
        let pending = store.create_layer()?;
        let writer = pending.open_writer(false)?;
        let is_in_memory = store.is_in_memory();
        let kind = if is_in_memory { LayerKind::InMemory } else { LayerKind::OnDisk };
        if !is_early {
            return Ok((Self { kind, backing: Backing::Store(pending), reader: None }, writer));
        }
        if is_in_memory && has_small_pages(&writer).context(ACTION)? {
            let reader = Some(pending.open_reader()?);
            return Ok((Self { kind: LayerKind::Early, backing: Backing::Store(pending), reader }, writer));
        }
        let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
        let memfd = File::from(rustix::fs::memfd_create("aenv-layer", flags).context(ACTION)?);
        if !has_small_pages(&memfd).context(ACTION)? {
            return Ok((Self { kind, backing: Backing::Store(pending), reader: None }, writer));
        }
        let path = format!("/proc/self/fd/{}", memfd.as_raw_fd());
        let reader = File::open(&path).context(ACTION)?;
        // A descriptor that cannot read cannot be mapped, so the VMM has no way to write past the seal.
        let writer = File::options().write(true).open(&path).context(ACTION)?;
        Ok((Self { kind: LayerKind::Early, backing: Backing::Memory(memfd), reader: Some(reader) }, writer))
    }
}

/// Whether an empty tmpfs file gets its pages one by one. Where the host gives it huge ones, the first write
/// to one makes all the rest of it read as zeros, and no child would fault there.
fn has_small_pages(file: &File) -> std::io::Result<bool> {
    // Under the policy `within_size` only a long file tells.
    file.set_len(4 << 20)?;
    let block_bytes = file.metadata()?.blksize();
    file.set_len(0).map(|()| block_bytes == PAGE)
}

impl Backing {
    /// Makes sure that the VMM can change the layer no more. Blocks.
    fn seal(self, virtual_size: u64) -> Result<Addition, Error> {
        match self {
            Self::Store(pending) => layer_stack::seal(pending, virtual_size).map(Addition::sealed),
            Self::Memory(memfd) => {
                // `WRITE` would be refused while a running child holds one of the pages.
                let seals = SealFlags::FUTURE_WRITE | SealFlags::SHRINK | SealFlags::GROW;
                rustix::fs::fcntl_add_seals(&memfd, seals).context("seal a memory layer")?;
                Ok(Addition::unsaved(memfd))
            }
        }
    }
}

/// What a child needs to start before the layer is whole.
pub(crate) struct EarlyLayer {
    pub file: File,
    pub index: EarlyIndex,
    pub channel: Arc<Watched>,
    /// The pages are charged to the source, and stay in memory for as long as a child maps them.
    pub allowance: Arc<Allowance>,
}

/// The copy of one capture's memory.
#[derive(Clone)]
pub(crate) struct MemoryCopy {
    store: Store,
    /// The early layer is offered until the layer is in the store, which is the better source.
    progress: watch::Receiver<Progress>,
}

struct Progress {
    early: Option<Arc<EarlyLayer>>,
    outcome: Option<Result<Addition, Arc<Error>>>,
}

impl MemoryCopy {
    /// Follows the copy to its end in a task of its own, which keeps the VMM alive that long.
    pub fn follow(
        vmm: &Vmm,
        store: &Store,
        file: LayerFile,
        channel: OwnedFd,
        index: Option<EarlyIndex>,
    ) -> Result<Self, Error> {
        let (process, time_limit, size) = (vmm.process.clone(), vmm.time_limit(), vmm.shape.memory_bytes);
        let channel = Arc::new(reactor::watch(channel).context("follow a memory copy")?);
        let early = file.reader.zip(index.filter(|index| is_mappable(index, size)));
        let early = early.map(|(file, index)| {
            let allowance = Arc::new(process.allow_more(index.written.iter().map(|run| run.bytes()).sum()));
            Arc::new(EarlyLayer { file, index, channel: channel.clone(), allowance })
        });
        let (report, progress) = watch::channel(Progress { early, outcome: None });
        let copy = Self { store: store.clone(), progress };
        let store = store.clone();
        tokio::spawn(async move {
            let outcome = async {
                let ended =
                    channel.async_io(Interest::READABLE, |channel| side_channel::copy_outcome(channel));
                let ended = timeout(time_limit, ended)
                    .await
                    .inspect_err(|_| process.end("its copy of memory never ended"));
                ended.context("copy memory")?.flatten().context("write the memory layer")?;
                briefly(|| file.backing.seal(size))
            };
            let outcome = outcome.await.map_err(Arc::new);
            drop(process);
            report.send_modify(|progress| progress.outcome = Some(outcome.clone()));
            if let Ok(addition) = outcome
                && let Err(error) = addition.saved(&store, size).await
            {
                tracing::warn!("a fork's memory stays outside the store for now: {error}");
                return;
            }
            report.send_modify(|progress| progress.early = None);
        });
        Ok(copy)
    }

    pub fn early_layer(&self) -> Option<Arc<EarlyLayer>> {
        self.progress.borrow().early.clone()
    }

    /// Waits until the layer is whole and immutable. It may not be in the store yet.
    pub async fn finished(&self) -> Result<Addition, Error> {
        let mut progress = self.progress.clone();
        let outcome = progress
            .wait_for(|progress| progress.outcome.is_some())
            .await
            .ok()
            .and_then(|p| p.outcome.clone());
        outcome.ok_or(Error::Misbehaved("its copy of memory was abandoned"))?.map_err(Error::Copy)
    }
}

fn is_mappable(index: &EarlyIndex, memory_bytes: u64) -> bool {
    let is_inside = |run: &PageRun| run.bytes() >= PAGE && run.offset() + run.bytes() <= memory_bytes;
    index.written.len() + index.freed.len() <= MOST_EARLY_RUNS
        && index.written.iter().chain(&index.freed).all(is_inside)
}
