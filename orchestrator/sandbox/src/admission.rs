//! Whether the node has room for one more running guest.
//!
//! Guests share most of their memory and touch little of the rest, so their nominal sizes say nothing.
//! What counts is the memory that the host really has left. A guest that has only just been admitted
//! does not show in that yet, so some is set aside for it until it has settled.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;
use rustix::process::{Resource, getrlimit};

use crate::disk_reserve::DiskReserve;
use crate::error::{Error, Result};
use crate::host_memory::HostMemory;
use crate::machine::Brake;

/// What a starting guest is expected to touch.
pub const PROMISED_BYTES: u64 = 32 << 20;
/// How long after it is ready a guest is taken to have done so.
const SETTLING: Duration = Duration::from_secs(5);
/// A burst shares one reading.
const READING_LIFETIME: Duration = Duration::from_millis(50);
/// The host is thrashing when all work waits for memory this much of the time, in percent.
const MOST_STALLED: f32 = 20.0;

/// What a running sandbox keeps open in the server.
const DESCRIPTORS_PER_SANDBOX: u64 = 8;
/// What is set aside for each pause that is under way.
const DESCRIPTORS_PER_PAUSE: u64 = 32;

/// How many sandboxes a server can run that may have so many files open. An eighth of them is left for requests.
pub fn sandboxes_within(open_files: u64) -> u64 {
    (open_files - open_files / 8) / DESCRIPTORS_PER_SANDBOX
}

#[derive(Default)]
struct Counters {
    admitted: usize,
    /// The permits that still hold a promise.
    unsettled: u64,
    /// The VMMs of all guests, by PID, and of some that have ended.
    vmms: HashMap<u32, Brake>,
    reading: Option<(Instant, HostMemory)>,
    is_closed: bool,
    /// Like `is_closed`, but it can be undone.
    is_cordoned: bool,
}

impl Counters {
    fn memory(&mut self) -> HostMemory {
        self.reading.take_if(|(taken, _)| taken.elapsed() > READING_LIFETIME);
        self.reading.get_or_insert_with(|| (Instant::now(), HostMemory::read())).1
    }
}

pub(crate) struct Admission {
    counters: Arc<Mutex<Counters>>,
    max_running: Option<usize>,
    open_files: u64,
    reserve_bytes: Option<u64>,
    pub disk: Arc<DiskReserve>,
}

/// A running sandbox's place on the node. A rewind's two guests share one.
#[derive(Clone)]
pub(crate) struct Permit(Arc<Place>);

struct Place {
    counters: Arc<Mutex<Counters>>,
    is_settled: std::sync::Once,
}

impl Admission {
    pub fn new(
        max_running: Option<usize>,
        open_files: Option<u64>,
        reserve_bytes: Option<u64>,
        disk: Arc<DiskReserve>,
    ) -> Admission {
        let open_files = open_files.or(getrlimit(Resource::Nofile).current).unwrap_or(u64::MAX);
        Admission { counters: Arc::default(), max_running, open_files, reserve_bytes, disk }
    }

    /// How many pauses the files that are left for requests allow at once.
    pub fn pauses_at_once(&self) -> usize {
        (self.open_files / 8 / DESCRIPTORS_PER_PAUSE).max(1) as usize
    }

    pub fn acquire(&self) -> Result<Permit> {
        let mut counters = lock(&self.counters);
        let memory = counters.memory();
        self.check(&counters, memory)?;
        Ok(self.permit(&mut counters))
    }

    /// How many more guests would be admitted now.
    pub fn room(&self) -> u64 {
        let mut counters = lock(&self.counters);
        let memory = counters.memory();
        self.check(&counters, memory).map_or(0, |()| {
            let most =
                self.max_running.map_or(u64::MAX, |max| max as u64).min(sandboxes_within(self.open_files));
            let permits = most - counters.admitted as u64;
            permits.min((memory.available_bytes - self.reserve(memory)) / PROMISED_BYTES - counters.unsettled)
        })
    }

    pub fn reserve(&self, memory: HostMemory) -> u64 {
        self.reserve_bytes.unwrap_or(memory.default_reserve())
    }

    /// A permit for the guest without which the node cannot start.
    pub fn force_acquire(&self) -> Permit {
        self.permit(&mut lock(&self.counters))
    }

    fn permit(&self, counters: &mut Counters) -> Permit {
        counters.admitted += 1;
        counters.unsettled += 1;
        Permit(Arc::new(Place { counters: self.counters.clone(), is_settled: std::sync::Once::new() }))
    }

    fn check(&self, counters: &Counters, memory: HostMemory) -> Result<()> {
        let needed = self.reserve(memory) + (counters.unsettled + 1) * PROMISED_BYTES;
        if counters.is_closed || counters.is_cordoned {
            Err(Error::Draining)
        } else if self.max_running.is_some_and(|max| counters.admitted >= max) {
            Err(Error::Full(format!("{} are running", counters.admitted)))
        } else if counters.admitted as u64 >= sandboxes_within(self.open_files) {
            let (running, limit) = (counters.admitted, self.open_files);
            Err(Error::Full(format!(
                "{running} are running, and the server may open only {limit} files (ulimit -Hn)"
            )))
        } else if memory.available_bytes < needed {
            let (available, needed) = (memory.available_bytes >> 20, needed >> 20);
            Err(Error::Full(format!("{available} MiB of memory are available, and another needs {needed}")))
        } else if memory.stalled_percent > MOST_STALLED && memory.available_bytes < memory.total_bytes / 2 {
            // Pages that guests map count as available, even while they are being fought over.
            Err(Error::Full(format!("work waits for memory {:.0}% of the time", memory.stalled_percent)))
        } else {
            self.disk.check()
        }
    }

    /// Guests that run or are starting.
    pub fn admitted(&self) -> usize {
        lock(&self.counters).admitted
    }

    /// The VMM of each, a sandbox's or not.
    pub fn vmms(&self) -> Vec<(u32, Brake)> {
        lock(&self.counters).vmms.iter().map(|(pid, brake)| (*pid, brake.clone())).collect()
    }

    pub fn cordon(&self, is_cordoned: bool) {
        lock(&self.counters).is_cordoned = is_cordoned;
    }

    pub fn is_cordoned(&self) -> bool {
        lock(&self.counters).is_cordoned
    }

    /// Admits nobody from now on.
    pub fn close(&self) {
        lock(&self.counters).is_closed = true;
    }
}

impl Permit {
    pub fn note_vmm(&self, pid: u32, brake: Brake) {
        let counters = &mut *lock(&self.0.counters);
        if counters.vmms.len() > 2 * counters.admitted {
            counters.vmms.retain(|_, brake| !brake.is_gone());
        }
        counters.vmms.insert(pid, brake);
    }

    /// Says that the guest is ready, so that what was set aside for it is soon given up.
    pub fn settle_soon(&self) {
        let place = Arc::downgrade(&self.0);
        tokio::spawn(async move {
            tokio::time::sleep(SETTLING).await;
            if let Some(place) = place.upgrade() {
                place.settle();
            }
        });
    }
}

impl Place {
    fn settle(&self) {
        self.is_settled.call_once(|| lock(&self.counters).unsettled -= 1);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.settle();
        lock(&self.counters).admitted -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn admission(reserve_bytes: Option<u64>) -> Admission {
        let dir = tempfile::tempdir().unwrap();
        Admission::new(None, None, reserve_bytes, DiskReserve::open(dir.path(), Some(0)).unwrap())
    }

    fn admits(admission: &Admission, available_bytes: u64, stalled_percent: f32) -> bool {
        let memory = HostMemory { total_bytes: 10 * GIB, available_bytes, stalled_percent };
        admission.check(&lock(&admission.counters), memory).is_ok()
    }

    #[tokio::test]
    async fn a_burst_stops_at_the_reserve_before_any_of_it_has_touched_memory() {
        let (admission, mut permits) = (admission(None), Vec::new());
        while admits(&admission, 2 * GIB, 0.0) {
            permits.push(admission.force_acquire());
        }
        assert_eq!(permits.len() as u64, GIB / PROMISED_BYTES);
        permits[0].0.settle();
        assert!(admits(&admission, 2 * GIB, 0.0) && !admits(&admission, 2 * GIB - 1, 0.0));
        permits.clear();
        assert_eq!((admission.admitted(), admits(&admission, GIB + PROMISED_BYTES, 0.0)), (0, true));
    }

    #[tokio::test]
    async fn a_server_that_could_open_no_more_files_is_full() {
        let admission = Admission { open_files: 1024, ..admission(Some(0)) };
        let permits = Vec::from_iter(std::iter::from_fn(|| {
            admits(&admission, 9 * GIB, 0.0).then(|| admission.force_acquire())
        }));
        assert_eq!(permits.len(), 112);
    }

    #[tokio::test]
    async fn a_thrashing_host_is_full() {
        let admission = admission(Some(0));
        assert!(admits(&admission, 3 * GIB, 5.0) && !admits(&admission, 3 * GIB, 50.0));
    }
}
