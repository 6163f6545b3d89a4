//! Keeping running guests from outgrowing the host, so that the kernel never has to kill one.
//!
//! Below three quarters of the reserve, guests are paged out, the idlest first. One that has taken its memory back
//! soon after is paused instead, until traffic comes or there is room again. Guests can allocate faster than any of
//! that frees memory, so below half of the reserve all but the small ones are stopped until it has. That includes
//! guests that are starting, and those of builds.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use aenv_common::processors;
use tokio::runtime::Handle;
use tokio::task::JoinHandle;

use crate::driver::Drivers;
use crate::driver::paging::LEAST_PAGED_OUT_BYTES;
use crate::host_memory::HostMemory;
use crate::lifecycle::Event;
use crate::machine::Brake;
use crate::operation::Operation;
use crate::sandbox::Sandbox;
use crate::usage::private_bytes;

/// About the most that one core can allocate.
const BYTES_PER_SECOND: u64 = 2 << 30;
const SHORTEST_INTERVAL: Duration = Duration::from_millis(5);
const LONGEST_INTERVAL: Duration = Duration::from_secs(1);
/// A guest that is among the last to hold memory again within this time needs it.
const REGAINED_WITHIN: Duration = Duration::from_secs(30);
/// How long there must have been room before a paused sandbox is resumed.
const CALM: Duration = Duration::from_secs(5);

/// A running guest that holds memory.
struct Holder {
    sandbox: Sandbox,
    bytes: u64,
}

struct Watchdog {
    runtime: Handle,
    /// Those that have been set, by PID.
    brakes: HashMap<u32, Brake>,
    /// When each sandbox was last paged out, and last asked to pause.
    paged_out: HashMap<String, Instant>,
    asked_to_pause: HashMap<String, Instant>,
    /// With the memory that each held.
    paused: VecDeque<(Sandbox, u64)>,
    under_way: Vec<JoinHandle<()>>,
    short_at: Instant,
}

/// Watches for as long as `drivers` last, on a thread of its own: the runtime's may all be waiting for the disk.
pub(super) fn watch(drivers: Weak<Drivers>) -> std::io::Result<()> {
    let (brakes, paged_out, asked_to_pause, paused, under_way) = Default::default();
    let (runtime, short_at) = (Handle::current(), Instant::now());
    let mut watchdog = Watchdog { runtime, brakes, paged_out, asked_to_pause, paused, under_way, short_at };
    let run = move || {
        // It must get a core ahead of the guests that it is to stop.
        let _ = rustix::process::nice(-20);
        while let Some(drivers) = drivers.upgrade() {
            let (began, interval) = (Instant::now(), watchdog.look(&drivers));
            drop(drivers);
            // Among thousands of guests a look takes a while.
            std::thread::sleep(interval.max(SHORTEST_INTERVAL).max(began.elapsed()).min(LONGEST_INTERVAL));
        }
    };
    std::thread::Builder::new().name("memory".into()).spawn(run).map(drop)
}

impl Watchdog {
    /// Gives the time in which guests could use up what is left.
    fn look(&mut self, drivers: &Arc<Drivers>) -> Duration {
        let memory = HostMemory::read();
        let reserve =
            drivers.launcher.admission.reserve(memory).clamp(memory.total_bytes / 20, memory.total_bytes / 4);
        let (available, low, critical) = (memory.available_bytes, reserve / 4 * 3, reserve / 2);
        self.under_way.retain(|task| !task.is_finished());
        if available >= low {
            self.brakes.drain().for_each(|(_, brake)| brake.set(false));
            self.resume_one(available.saturating_sub(reserve + reserve / 2));
        } else {
            if available < critical || !self.brakes.is_empty() {
                self.stop_guests(drivers, available);
            }
            self.short_at = Instant::now();
            self.free_memory(drivers);
        }
        let rate = BYTES_PER_SECOND * processors() as u64;
        let interval = Duration::from_secs_f64(available.saturating_sub(low) as f64 / rate as f64);
        if drivers.launcher.admission.admitted() == 0 {
            interval.max(20 * SHORTEST_INTERVAL)
        } else {
            interval
        }
    }

    fn stop_guests(&mut self, drivers: &Drivers, available: u64) {
        let were_running = self.brakes.is_empty();
        for (pid, brake) in drivers.launcher.admission.vmms() {
            let is_large = private_bytes(pid) >= LEAST_PAGED_OUT_BYTES;
            brake.set(is_large);
            if is_large {
                self.brakes.insert(pid, brake)
            } else {
                self.brakes.remove(&pid)
            };
        }
        if were_running && !self.brakes.is_empty() {
            tracing::warn!("only {} MiB of memory are left, so guests stand still", available >> 20);
        }
    }

    fn free_memory(&mut self, drivers: &Drivers) {
        // What is under way has yet to show in the reading.
        if !self.under_way.is_empty() {
            return;
        }
        self.paged_out.retain(|_, then| then.elapsed() < REGAINED_WITHIN);
        self.asked_to_pause.retain(|_, then| then.elapsed() < CALM);
        let holders = holders(drivers);
        let id = |holder: &Holder| holder.sandbox.record().id.clone();
        let fresh = holders.iter().filter(|holder| !self.paged_out.contains_key(&id(holder)));
        let fresh = Vec::from_iter(fresh.take(processors().div_ceil(2)));
        for holder in &fresh {
            self.paged_out.insert(id(holder), Instant::now());
            self.send(&holder.sandbox, Event::PageOut { is_urgent: true });
        }
        if fresh.is_empty()
            && let Some(holder) = holders.iter().find(|holder| !self.asked_to_pause.contains_key(&id(holder)))
        {
            self.asked_to_pause.insert(id(holder), Instant::now());
            self.paused.push_back((holder.sandbox.clone(), holder.bytes));
            self.send(&holder.sandbox, Event::MemoryShort);
        }
    }

    /// Resumes the sandbox that has waited longest, if it fits in `room`.
    fn resume_one(&mut self, room: u64) {
        if !self.under_way.is_empty() || self.short_at.elapsed() < CALM {
            return;
        }
        self.paused.retain(|(sandbox, _)| sandbox.record().lifecycle.waits_for_memory());
        if let Some((sandbox, _)) = self.paused.iter().find(|(_, bytes)| *bytes <= room).cloned() {
            // It takes its memory back only by and by.
            self.short_at = Instant::now() - CALM + LONGEST_INTERVAL;
            self.send(&sandbox, Event::MemoryFree);
        }
    }

    /// The driver logs a failure. One that is busy with something slow is not waited for.
    fn send(&mut self, sandbox: &Sandbox, event: Event) {
        let sandbox = sandbox.clone();
        let run = async move {
            drop(tokio::time::timeout(REGAINED_WITHIN, sandbox.run(Operation::Plain(event))).await)
        };
        self.under_way.push(self.runtime.spawn(run));
    }
}

/// The idlest first.
fn holders(drivers: &Drivers) -> Vec<Holder> {
    let holder = |sandbox: Sandbox| {
        let bytes = private_bytes(sandbox.pid()?);
        (bytes >= LEAST_PAGED_OUT_BYTES).then_some(Holder { sandbox, bytes })
    };
    let mut holders = Vec::from_iter(drivers.registry.all().into_iter().filter_map(holder));
    holders.sort_by_cached_key(|holder| holder.sandbox.shared.traffic.active_at());
    holders
}
