//! VMMs made ahead, by shape, so that a start only has to map layers and load state.
//!
//! Memory that was started from twice in a row is likely to be wanted again, so half of the warm VMMs map it ahead.
//! They touch none of it, can still start any other guest, and let go of it when its last user does.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_common::{lock, processors};
use aenv_jailer::Jailer;
use aenv_store::MemoryMap;
use aenv_vmm_protocol::Shape;
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::Error;
use crate::vmm::Vmm;
use crate::vmm_files::VmmDir;

/// Refilling waits until no VMM has been taken for this long, so as not to slow a burst of starts.
const QUIET: Duration = Duration::from_millis(20);
/// Under steady demand it waits no longer than this.
const LONGEST_WAIT: Duration = Duration::from_millis(250);

#[derive(Default)]
struct Shelf {
    wanted: usize,
    ready: Vec<Vmm>,
    /// The memory of the last start.
    last: Weak<MemoryMap>,
    /// The memory to map ahead.
    popular: Weak<MemoryMap>,
}

impl Shelf {
    /// The best VMM for `map`: one that has it, or else one that has nothing to unmap.
    fn take(&mut self, map: &Weak<MemoryMap>) -> Option<Vmm> {
        self.ready.retain(|vmm| !vmm.process.is_gone());
        let fit = |(_, vmm): &(usize, &Vmm)| (vmm.has_mapped(map), vmm.mapped.is_none());
        let (place, _) = self.ready.iter().enumerate().max_by_key(fit)?;
        Some(self.ready.remove(place))
    }

    /// Takes out a VMM that should map something else than it has, with what that is.
    fn take_misfit(&mut self) -> Option<(Vmm, Option<Arc<MemoryMap>>)> {
        let has_popular = |vmm: &Vmm| vmm.has_mapped(&self.popular);
        let count = self.ready.iter().filter(|vmm| has_popular(vmm)).count();
        let lacking = self.popular.upgrade().filter(|_| count < self.wanted.div_ceil(2));
        let is_stale =
            |vmm: &Vmm| vmm.mapped.is_some() && !(has_popular(vmm) && self.popular.strong_count() > 0);
        let blank = || self.ready.iter().position(|vmm| vmm.mapped.is_none()).filter(|_| lacking.is_some());
        let place = self.ready.iter().position(is_stale).or_else(blank)?;
        Some((self.ready.remove(place), lacking))
    }
}

/// Has the pool looked at again when it is dropped.
struct Reminder(watch::Sender<()>);

impl Drop for Reminder {
    fn drop(&mut self) {
        self.0.send_replace(());
    }
}

pub struct Pool {
    pub jailer: Arc<Jailer>,
    /// Present if VMMs are to outlive the server.
    pub vmm_dir: Option<Arc<VmmDir>>,
    shelves: Mutex<HashMap<Shape, Shelf>>,
    demand: watch::Sender<()>,
    /// One refill at a time, so that none overshoots.
    refilling: tokio::sync::Mutex<()>,
    refiller: std::sync::Once,
}

impl Pool {
    pub fn new(jailer: Arc<Jailer>, vmm_dir: Option<Arc<VmmDir>>) -> Arc<Self> {
        let (shelves, demand, refilling) = Default::default();
        Arc::new(Self { jailer, vmm_dir, shelves, demand, refilling, refiller: std::sync::Once::new() })
    }

    pub fn count(&self) -> usize {
        lock(&self.shelves).values().map(|shelf| shelf.ready.len()).sum()
    }

    /// A prepared VMM: a warm one if there is one, else a new one. `memory` is what it is for, if that is known.
    pub async fn take(&self, shape: Shape, memory: Option<&Arc<MemoryMap>>) -> Result<Vmm, Error> {
        let map = memory.map(Arc::downgrade).unwrap_or_default();
        let warm = lock(&self.shelves).get_mut(&shape).and_then(|shelf| {
            self.demand.send_replace(());
            if let Some(memory) = memory
                && std::mem::replace(&mut shelf.last, map.clone()).ptr_eq(&map)
                && !std::mem::replace(&mut shelf.popular, map.clone()).ptr_eq(&map)
            {
                memory.drop_along(Reminder(self.demand.clone()));
            }
            shelf.take(&map)
        });
        match warm {
            Some(vmm) => Ok(vmm),
            None => Vmm::prepare(self.jailer.clone(), self.vmm_dir.clone(), shape, false).await,
        }
    }

    /// Takes in a VMM that has had no guest.
    pub fn put_back(&self, vmm: Vmm) {
        lock(&self.shelves).entry(vmm.shape).or_default().ready.push(vmm);
    }

    /// Sets how many VMMs of `shape` are kept, and returns once there are that many.
    pub async fn keep(self: &Arc<Self>, shape: Shape, wanted: usize) -> Result<(), Error> {
        self.refiller.call_once(|| drop(tokio::spawn(refill(Arc::downgrade(self), self.demand.subscribe()))));
        let surplus = {
            let mut shelves = lock(&self.shelves);
            let shelf = shelves.entry(shape).or_default();
            shelf.wanted = wanted;
            shelf.ready.split_off(wanted.min(shelf.ready.len()))
        };
        surplus.iter().for_each(|vmm| vmm.process.kill());
        for vmm in surplus {
            vmm.process.gone().await;
        }
        while self.refill_some().await? {}
        Ok(())
    }

    /// Returns whether there was anything to do.
    async fn refill_some(&self) -> Result<bool, Error> {
        let _turn = self.refilling.lock().await;
        Ok(self.add_some().await? || self.map_one_ahead().await?)
    }

    async fn map_one_ahead(&self) -> Result<bool, Error> {
        let misfit = lock(&self.shelves).values_mut().find_map(Shelf::take_misfit);
        let Some((mut vmm, map)) = misfit else { return Ok(false) };
        vmm.map_ahead(map.as_ref()).await?;
        self.shelve(vmm);
        Ok(true)
    }

    fn shelve(&self, vmm: Vmm) {
        if let Some(shelf) =
            lock(&self.shelves).get_mut(&vmm.shape).filter(|shelf| shelf.ready.len() < shelf.wanted)
        {
            shelf.ready.push(vmm);
        }
    }

    /// Makes VMMs on up to half the processors at once.
    async fn add_some(&self) -> Result<bool, Error> {
        let lacking = |(shape, shelf): (&Shape, &Shelf)| {
            std::iter::repeat_n(*shape, shelf.wanted.saturating_sub(shelf.ready.len()))
        };
        let shapes =
            Vec::from_iter(lock(&self.shelves).iter().flat_map(lacking).take(processors().div_ceil(2)));
        let prepare = |shape: &Shape| Vmm::prepare(self.jailer.clone(), self.vmm_dir.clone(), *shape, true);
        for vmm in JoinSet::from_iter(shapes.iter().map(prepare)).join_all().await {
            self.shelve(vmm?);
        }
        Ok(!shapes.is_empty())
    }
}

/// A failure is not retried until there is demand again, so a host in trouble is not hammered.
async fn refill(pool: Weak<Pool>, mut demand: watch::Receiver<()>) {
    while demand.changed().await.is_ok() {
        let burst = async { while let Ok(Ok(())) = timeout(QUIET, demand.changed()).await {} };
        let _ = timeout(LONGEST_WAIT, burst).await;
        while let Some(pool) = pool.upgrade() {
            match pool.refill_some().await {
                Ok(true) => {}
                Ok(false) => break,
                Err(error) => {
                    tracing::warn!("cannot refill the warm pool: {error}");
                    break;
                }
            }
        }
    }
}
