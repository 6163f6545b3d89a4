//! VMMs made ahead, by shape, so that a start only has to map layers and load state.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, Weak};
use std::time::Duration;

use aenv_common::{lock, processors};
use aenv_jailer::Jailer;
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

    /// A prepared VMM: a warm one if there is one, else a new one.
    pub async fn take(&self, shape: Shape) -> Result<Vmm, Error> {
        let warm = lock(&self.shelves).get_mut(&shape).and_then(|shelf| {
            self.demand.send_replace(());
            shelf.ready.retain(|vmm| !vmm.process.is_gone());
            shelf.ready.pop()
        });
        match warm {
            Some(vmm) => Ok(vmm),
            None => Vmm::prepare(self.jailer.clone(), self.vmm_dir.clone(), shape).await,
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
        while self.add_some().await? {}
        Ok(())
    }

    /// Makes VMMs on up to half the processors at once. Returns whether any was lacking.
    async fn add_some(&self) -> Result<bool, Error> {
        let _turn = self.refilling.lock().await;
        let lacking = |(shape, shelf): (&Shape, &Shelf)| {
            std::iter::repeat_n(*shape, shelf.wanted.saturating_sub(shelf.ready.len()))
        };
        let shapes =
            Vec::from_iter(lock(&self.shelves).iter().flat_map(lacking).take(processors().div_ceil(2)));
        let prepare = |shape: &Shape| Vmm::prepare(self.jailer.clone(), self.vmm_dir.clone(), *shape);
        for vmm in JoinSet::from_iter(shapes.iter().map(prepare)).join_all().await {
            let vmm = vmm?;
            if let Some(shelf) =
                lock(&self.shelves).get_mut(&vmm.shape).filter(|shelf| shelf.ready.len() < shelf.wanted)
            {
                shelf.ready.push(vmm);
            }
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
            match pool.add_some().await {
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
