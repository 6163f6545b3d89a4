//! Whether the node has room for one more running guest.
//!
//! Guests share most of their memory and touch little of the rest, so their nominal sizes say nothing.
//! What counts is the memory that the host really has left. A guest that has only just been admitted
//! does not show in that yet, so some is set aside for it until it has settled.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;

use crate::disk_reserve::DiskReserve;
use crate::error::{Error, Result};
use crate::host_memory::HostMemory;

/// What a starting guest is expected to touch.
const PROMISED_BYTES: u64 = 32 << 20;
/// How long after it is ready a guest is taken to have done so.
const SETTLING: Duration = Duration::from_secs(5);
/// A burst shares one reading.
const READING_LIFETIME: Duration = Duration::from_millis(50);
/// The host is thrashing when all work waits for memory this much of the time, in percent.
const MOST_STALLED: f32 = 20.0;

#[derive(Default)]
struct Ledger {
    seated: usize,
    /// The seats that still hold a promise.
    unsettled: u64,
    reading: Option<(Instant, HostMemory)>,
    is_closed: bool,
    /// Like `is_closed`, but it can be undone.
    is_cordoned: bool,
}

impl Ledger {
    fn memory(&mut self) -> HostMemory {
        self.reading.take_if(|(taken, _)| taken.elapsed() > READING_LIFETIME);
        self.reading.get_or_insert_with(|| (Instant::now(), HostMemory::read())).1
    }
}

pub(crate) struct Admission {
    ledger: Arc<Mutex<Ledger>>,
    max_running: Option<usize>,
    reserve_bytes: Option<u64>,
    pub disk: Arc<DiskReserve>,
}

/// A running sandbox's place on the node. A rewind's two guests share one.
#[derive(Clone)]
pub(crate) struct Seat(Arc<Place>);

struct Place {
    ledger: Arc<Mutex<Ledger>>,
    is_settled: std::sync::Once,
}

impl Admission {
    pub fn new(max_running: Option<usize>, reserve_bytes: Option<u64>, disk: Arc<DiskReserve>) -> Admission {
        Admission { ledger: Arc::default(), max_running, reserve_bytes, disk }
    }

    pub fn take_seat(&self) -> Result<Seat> {
        let mut ledger = lock(&self.ledger);
        let memory = ledger.memory();
        self.check(&ledger, memory)?;
        Ok(self.seat(&mut ledger))
    }

    /// How many more guests would be admitted now.
    pub fn room(&self) -> u64 {
        let mut ledger = lock(&self.ledger);
        let memory = ledger.memory();
        self.check(&ledger, memory).map_or(0, |()| {
            let seats = self.max_running.map_or(u64::MAX, |max| (max - ledger.seated) as u64);
            seats.min((memory.available_bytes - self.reserve(memory)) / PROMISED_BYTES - ledger.unsettled)
        })
    }

    fn reserve(&self, memory: HostMemory) -> u64 {
        self.reserve_bytes.unwrap_or(memory.total_bytes / 10)
    }

    /// A seat for the guest without which the node cannot start.
    pub fn insist(&self) -> Seat {
        self.seat(&mut lock(&self.ledger))
    }

    fn seat(&self, ledger: &mut Ledger) -> Seat {
        ledger.seated += 1;
        ledger.unsettled += 1;
        Seat(Arc::new(Place { ledger: self.ledger.clone(), is_settled: std::sync::Once::new() }))
    }

    fn check(&self, ledger: &Ledger, memory: HostMemory) -> Result<()> {
        let needed = self.reserve(memory) + (ledger.unsettled + 1) * PROMISED_BYTES;
        if ledger.is_closed || ledger.is_cordoned {
            Err(Error::Draining)
        } else if self.max_running.is_some_and(|max| ledger.seated >= max) {
            Err(Error::Full(format!("{} are running", ledger.seated)))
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
    pub fn seated(&self) -> usize {
        lock(&self.ledger).seated
    }

    pub fn cordon(&self, is_cordoned: bool) {
        lock(&self.ledger).is_cordoned = is_cordoned;
    }

    pub fn is_cordoned(&self) -> bool {
        lock(&self.ledger).is_cordoned
    }

    /// Admits nobody from now on.
    pub fn close(&self) {
        lock(&self.ledger).is_closed = true;
    }
}

impl Seat {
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
        self.is_settled.call_once(|| lock(&self.ledger).unsettled -= 1);
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.settle();
        lock(&self.ledger).seated -= 1;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn admission(reserve_bytes: Option<u64>) -> Admission {
        let dir = tempfile::tempdir().unwrap();
        Admission::new(None, reserve_bytes, DiskReserve::open(dir.path(), Some(0)).unwrap())
    }

    fn admits(admission: &Admission, available_bytes: u64, stalled_percent: f32) -> bool {
        let memory = HostMemory { total_bytes: 10 * GIB, available_bytes, stalled_percent };
        admission.check(&lock(&admission.ledger), memory).is_ok()
    }

    #[tokio::test]
    async fn a_burst_stops_at_the_reserve_before_any_of_it_has_touched_memory() {
        let (admission, mut seats) = (admission(None), Vec::new());
        while admits(&admission, 2 * GIB, 0.0) {
            seats.push(admission.insist());
        }
        assert_eq!(seats.len() as u64, GIB / PROMISED_BYTES);
        seats[0].0.settle();
        assert!(admits(&admission, 2 * GIB, 0.0) && !admits(&admission, 2 * GIB - 1, 0.0));
        seats.clear();
        assert_eq!((admission.seated(), admits(&admission, GIB + PROMISED_BYTES, 0.0)), (0, true));
    }

    #[tokio::test]
    async fn a_thrashing_host_is_full() {
        let admission = admission(Some(0));
        assert!(admits(&admission, 3 * GIB, 5.0) && !admits(&admission, 3 * GIB, 50.0));
    }
}
