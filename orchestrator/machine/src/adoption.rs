//! Taking over the VMMs that an earlier server left running.
//!
//! What a machine may use is decided by its books, which its VMM cannot reach. The VMM only says which
//! of the outcomes that they allow came about, and by lying harms none but its own guest.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use aenv_jailer::Launcher;
use aenv_store::{LayerNote, Stack, Store};
use aenv_vmm_protocol::{Descriptors, Standing};
use serde::de::DeserializeOwned;
use tokio::task::JoinSet;

use crate::berth::{Berths, Found, Log};
use crate::books::{Books, DiskEntry, Entry};
use crate::error::Context;
use crate::lineage::{Addition, Lineage};
use crate::machine::{Disk, OpenUpper};
use crate::vmm::{Vmm, keepsake};
use crate::{Error, Machine, blocking};

/// A machine that has outlived its server.
pub struct Survivor<T> {
    /// What [`Machine::entrust`] was last given.
    pub owner: T,
    /// The machine, which stays entrusted.
    pub machine: Machine,
    /// Whether its guest stands still, until [`Machine::resume`].
    pub is_frozen: bool,
    /// [`crate::Attachments::keepsake`], as its VMM gave it back.
    pub keepsake: Option<OwnedFd>,
}

/// A living VMM, and its books if it has any.
pub(crate) type Candidate = (Found, Option<Entry>);

/// The VMMs of `berths`. Nothing is done to any of them.
pub(crate) fn search(berths: &Berths) -> Result<Vec<Candidate>, Error> {
    let read = |found: Found| match Entry::last(&found.log) {
        Ok(entry) => Ok((found, entry)),
        Err(version) => Err(Error::NewerBooks { path: berths.books(found.pid), version }),
    };
    berths.search().context("look for the VMMs of an earlier server")?.into_iter().map(read).collect()
}

/// Takes over each VMM that has books, and ends the others.
pub(crate) async fn adopt_all<T: DeserializeOwned>(
    found: Vec<Candidate>,
    launcher: &Launcher,
    berths: &Arc<Berths>,
    store: &Store,
) -> Vec<Survivor<T>> {
    let mut greetings = JoinSet::new();
    for (found, entry) in found {
        let (pid, shape) = (found.pid, entry.as_ref().map(|entry| entry.shape));
        let greeting = Vmm::adopt(launcher.adopt(pid, found.pidfd), berths.take(pid), found.socket, shape);
        greetings.spawn(async move { (pid, entry, greeting.await) });
    }
    // A VMM greets only once its writer has ended, so from here on every early layer is whole, or never will be.
    let mut survivors = Vec::new();
    for (pid, entry, greeted) in greetings.join_all().await {
        let Some(entry) = entry else {
            if let Ok((vmm, ..)) = greeted {
                vmm.process.kill();
                vmm.process.gone().await;
            }
            continue;
        };
        let adopt = async {
            let (vmm, standing, descriptors) = greeted?;
            let owner = serde_json::from_str(entry.owner.get()).context("read its books")?;
            let (store, log) = (store.clone(), Log::open(berths.books(pid)).context("open its books")?);
            let is_frozen = standing.is_frozen;
            let (machine, keepsake) =
                blocking(move || rebuild(vmm, standing, descriptors, entry, log, store)).await?;
            Ok::<_, Error>(Survivor { owner, machine, is_frozen, keepsake })
        };
        match adopt.await {
            Ok(survivor) => survivors.push(survivor),
            Err(error) => tracing::error!("the guest of VMM {pid} cannot be adopted, and is lost: {error}"),
        }
    }
    survivors
}

fn reclaim(store: &Store, notes: &[LayerNote]) -> Result<Stack, Error> {
    Ok(notes.iter().map(|note| store.reclaim(note)).collect::<Result<_, _>>()?)
}

/// Blocks.
fn rebuild(
    mut vmm: Vmm,
    standing: Standing,
    mut descriptors: Descriptors,
    entry: Entry,
    log: Log,
    store: Store,
) -> Result<(Machine, Option<OwnedFd>), Error> {
    let mut kept = |name| descriptors.take::<File>(*standing.keepsakes.get(name)?).ok();
    let (mapped, booked) = (reclaim(&store, &entry.mapped)?, reclaim(&store, &entry.memory)?);
    let mut memory = Lineage::new(booked.clone(), entry.shape.memory_bytes);
    if entry.inherits {
        let file = kept(keepsake::EARLY_LAYER).ok_or(Error::Misbehaved("it lost a layer of its memory"))?;
        // This fails if the writer died before the end, and the guest may then have read zeros.
        memory.add_sealed(Addition::loose(file).layers(&store, entry.shape.memory_bytes)?);
    }
    if standing.seals.len() != entry.disks.len() {
        return Err(Error::Misbehaved("it has another number of drives than its books"));
    }
    let disks =
        entry.disks.iter().zip(&standing.seals).map(|(entry, seals)| rebuild_disk(&store, entry, *seals));
    let disks = disks.collect::<Result<Vec<_>, _>>()?;

    let lowers: Stack = disks.iter().flat_map(|disk| disk.lowers.sealed()).cloned().collect();
    let modules = reclaim(&store, entry.modules.as_slice())?;
    vmm.process.hold(store.reclaim_devices(&[mapped, lowers.clone(), modules.clone()].concat()));
    vmm.ram_address = entry.ram_address;
    let books = Some(Books::share(log, entry, booked, lowers));
    // Whether the last memory layer reached the store is not known, so the next one covers it.
    let (unsettled, previous_kept, working_set) = (None, false, Arc::default());
    let modules = modules.into_iter().next();
    let machine =
        Machine { vmm, store, memory, unsettled, previous_kept, disks, modules, working_set, books };
    Ok((machine, kept(keepsake::OWNERS).map(Into::into)))
}

fn rebuild_disk(store: &Store, entry: &DiskEntry, seals: u64) -> Result<Disk, Error> {
    let open = |id| {
        let layer = store.reclaim_pending(id)?;
        Ok::<_, Error>(OpenUpper { reader: layer.open_reader()?, layer })
    };
    let stack = reclaim(store, &entry.lowers)?;
    let size = stack.last().map_or(0, |top| top.virtual_size());
    let mut lowers = Lineage::new(stack, size);
    let upper = match entry.next {
        _ if seals == entry.seals => entry.upper,
        Some(next) if seals == entry.seals + 1 => {
            lowers.add_sealed(store.reclaim_sealed(entry.upper)?);
            next
        }
        _ => return Err(Error::Misbehaved("it has sealed other layers than its books allow")),
    };
    if lowers.sealed().last().is_some_and(|top| top.virtual_size() != size) {
        return Err(Error::Misbehaved("it wrote a layer of the wrong size"));
    }
    Ok(Disk { lowers, upper: open(upper)?, seals })
}
