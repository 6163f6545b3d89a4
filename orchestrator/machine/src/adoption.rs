//! Taking over the VMMs that an earlier server left running.
//!
//! What a machine may use is decided by its journal, which its VMM cannot reach. The VMM only says which
//! of the outcomes that the journal allows came about. If it lies, it harms only its own guest.
//!
//! All that can fail comes first, and touches no VMM. A guest is ended only for a fault of its own: for any
//! other error, every guest is left to the next server.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_common::{in_parallel, processors};
use aenv_jailer::Jailer;
use aenv_overlaybd::{LayerIndex, MAX_ENTRIES, PAGE};
use aenv_store::{LayerNote, Stack, Store, stack_size};
use aenv_vmm_protocol::{Descriptors, Shape, Standing};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::error::Context;
use crate::journal::{DiskEntry, Entry, Journal};
use crate::layer_stack::{Addition, LayerStack};
use crate::machine::Disk;
use crate::repairer::Repairer;
use crate::vmm::{Channels, Vmm, stored_fd};
use crate::vmm_files::{Found, Log, VmmDir};
use crate::{Error, Machine, blocking};

/// A machine that has outlived its server.
pub struct Survivor<T> {
    /// What [`Machine::make_adoptable`] was last given.
    pub owner: T,
    /// The machine, which stays adoptable.
    pub machine: Machine,
    /// Whether its guest stands still, until [`Machine::resume`].
    pub is_frozen: bool,
    /// Whether its server died during [`Machine::rewind`]. The machine is then good only for being killed.
    pub is_torn: bool,
    /// [`crate::Attachments::stored_fd`], as its VMM gave it back.
    pub stored_fd: Option<OwnedFd>,
}

/// A living VMM, and its journal if it has one.
pub(crate) type Candidate = (Found, Option<Entry>);

/// The VMMs of `vmm_dir`. Nothing is done to any of them.
pub(crate) fn search(vmm_dir: &VmmDir) -> Result<Vec<Candidate>, Error> {
    let read = |found: Found| match Entry::last(&found.log) {
        Ok(entry) => Ok((found, entry)),
        Err(version) => Err(Error::NewerJournal { path: vmm_dir.journal(found.pid), version }),
    };
    let found =
        vmm_dir.search().context("look for an earlier server's VMMs now, so all guests are left running")?;
    found.into_iter().map(read).collect()
}

/// Stands in for the shape of a VMM without a journal, which is only greeted so that its writer has ended.
const NO_SHAPE: Shape = Shape { vcpus: 1, memory_bytes: 0, drives: 0 };

/// A machine without its VMM.
struct Rebuilt {
    standing: Standing,
    entry: Entry,
    log: Log,
    mapped: Stack,
    journaled: Stack,
    memory: LayerStack,
    disks: Vec<Disk>,
    modules: Stack,
    stored_fd: Option<OwnedFd>,
}

/// Whether another attempt would come to the same.
fn is_the_guests_fault(error: &Error) -> bool {
    use aenv_store::Error as Store;
    match error {
        Error::Store(Store::Layer { cause, .. }) => !matches!(cause, aenv_overlaybd::Error::Io(_)),
        Error::Store(error) => matches!(error, Store::Gone(_) | Store::Lost(_) | Store::StillWritable(_)),
        error => matches!(error, Error::Misbehaved(_)),
    }
}

/// Takes over each VMM that has a journal, and ends the others.
pub(crate) async fn adopt_all<T: DeserializeOwned + Send + 'static>(
    found: Vec<Candidate>,
    jailer: &Jailer,
    vmm_dir: &Arc<VmmDir>,
    store: &Store,
) -> Result<Vec<Survivor<T>>, Error> {
    let mut greetings = JoinSet::new();
    for (Found { pid, pidfd, socket, .. }, entry) in found {
        greetings.spawn(async move {
            let shape = entry.as_ref().map_or(NO_SHAPE, |entry| entry.shape);
            // The server before may have stopped it for want of memory.
            let _ = rustix::process::pidfd_send_signal(&pidfd, rustix::process::Signal::CONT);
            let pidfd = Arc::new(pidfd);
            (Channels::greet(pidfd.clone(), socket, shape).await, pid, pidfd, entry)
        });
    }
    // A VMM greets only once its writer has ended, so from here on every early layer is whole, or never will be.
    let greeted = greetings.join_all().await;
    let (store_for_all, journals) = (store.clone(), vmm_dir.clone());
    let examine = move |(greeted, pid, pidfd, entry): (Result<_, Error>, u32, _, Option<Entry>)| {
        let outcome = greeted.and_then(|(channels, standing, descriptors)| {
            let Some(entry) = entry else { return Ok((channels, None)) };
            let owner: T = serde_json::from_str(entry.owner.get()).context("read its journal")?;
            let log = Log::open(journals.journal(pid)).context("open its journal")?;
            Ok((channels, Some((owner, rebuild(standing, descriptors, entry, log, &store_for_all)?))))
        });
        match outcome {
            Err(error) if !is_the_guests_fault(&error) => Err(Error::NotAdopted { pid, cause: error.into() }),
            outcome => Ok((pid, pidfd, outcome)),
        }
    };
    let examined = blocking(move || in_parallel(greeted, processors(), examine)).await?;
    let mut survivors = Vec::new();
    for (pid, pidfd, outcome) in examined {
        let (child, vmm_files) = (jailer.adopt(pid, pidfd), vmm_dir.take(pid));
        match outcome {
            Ok((channels, Some((owner, rebuilt)))) => {
                let vmm = Vmm::adopt(child, vmm_files, channels, rebuilt.entry.shape);
                survivors.push(rebuilt.join(vmm, owner, store));
            }
            Ok((channels, None)) => {
                let vmm = Vmm::adopt(child, vmm_files, channels, NO_SHAPE);
                vmm.process.kill();
                vmm.process.gone().await;
            }
            Err(error) => tracing::error!("the guest of VMM {pid} cannot be adopted, and is lost: {error}"),
        }
    }
    Ok(survivors)
}

impl Rebuilt {
    fn join<T>(self, mut vmm: Vmm, owner: T, store: &Store) -> Survivor<T> {
        let Self { standing, entry, log, mapped, journaled, memory, disks, modules, stored_fd } = self;
        let lowers: Stack = disks.iter().flat_map(|disk| disk.lowers.sealed()).cloned().collect();
        vmm.process.hold(store.reclaim_devices(&[mapped, lowers.clone(), modules.clone()].concat()));
        (vmm.ram_address, vmm.revision) = (entry.ram_address, standing.revision);
        vmm.repairer = Some(Repairer::new(store.clone()));
        let is_torn = entry.is_torn;
        let journal = Some(Journal::share(log, entry, journaled, lowers));
        // Whether the last memory layer reached the store is not known, so the next one covers it.
        let (unsettled, previous_kept, working_set) = (None, false, Arc::default());
        let (store, modules) = (store.clone(), modules.into_iter().next());
        let machine = Machine {
            vmm,
            store,
            memory,
            started: None,
            unsettled,
            previous_kept,
            disks,
            modules,
            paged_out: Default::default(),
            working_set,
            journal,
        };
        Survivor { owner, machine, is_frozen: standing.is_frozen, is_torn, stored_fd }
    }
}

fn reclaim(store: &Store, notes: &[LayerNote]) -> Result<Stack, Error> {
    Ok(notes.iter().map(|note| store.reclaim(note)).collect::<Result<_, _>>()?)
}

/// Blocks.
fn rebuild(
    standing: Standing,
    mut descriptors: Descriptors,
    entry: Entry,
    log: Log,
    store: &Store,
) -> Result<Rebuilt, Error> {
    let mut kept = |name| descriptors.take::<File>(*standing.stored_fds.get(name)?).ok();
    let (mapped, journaled) = (reclaim(store, &entry.mapped)?, reclaim(store, &entry.memory)?);
    let mut memory = LayerStack::new(journaled.clone(), entry.shape.memory_bytes);
    if entry.inherits {
        let file = kept(stored_fd::EARLY_LAYER).ok_or(Error::Misbehaved("it lost a layer of its memory"))?;
        // The guest may have read zeros if the writer died before the end.
        LayerIndex::read_up_to(&file, entry.shape.memory_bytes / PAGE + MAX_ENTRIES)
            .map_err(|_| Error::Misbehaved("it was forked from a capture that never ended"))?;
        // A full disk must not keep the server away, so its next capture takes this into the store.
        memory.add(Addition::unsaved(file));
    }
    if standing.seals.len() != entry.disks.len() {
        return Err(Error::Misbehaved("it has another number of drives than its journal"));
    }
    // A torn guest may have either of two sets of disks.
    let disks = entry.disks.iter().zip(&standing.seals).filter(|_| !entry.is_torn);
    let disks = disks.map(|(entry, seals)| rebuild_disk(store, entry, *seals));
    let disks = disks.collect::<Result<Vec<_>, _>>()?;
    let (modules, stored_fd) =
        (reclaim(store, entry.modules.as_slice())?, kept(stored_fd::OWNERS).map(Into::into));
    Ok(Rebuilt { standing, entry, log, mapped, journaled, memory, disks, modules, stored_fd })
}

fn rebuild_disk(store: &Store, entry: &DiskEntry, seals: u64) -> Result<Disk, Error> {
    let stack = reclaim(store, &entry.lowers)?;
    let size = stack_size(&stack);
    let mut lowers = LayerStack::new(stack, size);
    let upper = match entry.next {
        _ if seals == entry.seals => entry.upper,
        Some(next) if seals == entry.seals + 1 => {
            lowers.add_sealed(store.reclaim_sealed(entry.upper)?);
            next
        }
        _ => return Err(Error::Misbehaved("it has sealed other layers than its journal allows")),
    };
    if lowers.sealed().last().is_some_and(|top| top.virtual_size() != size) {
        return Err(Error::Misbehaved("it wrote a layer of the wrong size"));
    }
    Ok(Disk { lowers, upper: store.reclaim_pending(upper)?, seals, chain: None })
}
