//! Giving back the memory of a guest that has gone quiet, and fetching it again when traffic comes.

use std::future::pending;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use aenv_common::lock;

use super::Driver;
use crate::error::{Error, Result};
use crate::idle::{Traffic, Watch};
use crate::lifecycle::Event;
use crate::machine::{AfterCapture, MemoryCheck};
use crate::sandbox_log::Level;
use crate::timings::Timings;
use crate::usage::private_bytes;

/// By then the guest has itself given up its cold page cache, which need not be written anywhere.
const QUIET_PERIOD: Duration = Duration::from_secs(40);
const LOOK_INTERVAL: Duration = Duration::from_secs(5);
const TURN_INTERVAL: Duration = Duration::from_millis(500);
/// Less is not worth a layer.
pub(crate) const LEAST_PAGED_OUT_BYTES: u64 = 8 << 20;

/// What is known of a running guest's memory.
pub(super) struct Paging {
    watch: Watch,
    /// Its private memory at the last look, and after it was last paged out.
    seen_bytes: u64,
    left_bytes: u64,
    /// When it was paged out, unless it has been paged in since.
    paged_out_at: Option<Instant>,
    /// When to look again, if it is waiting for its turn.
    retry_at: Option<Instant>,
    /// What the first request after a page-out waits for.
    _check: Option<Arc<MemoryCheck>>,
}

impl Paging {
    pub fn begin(pid: u32) -> Paging {
        Paging {
            watch: Watch::begin(pid, LOOK_INTERVAL),
            seen_bytes: 0,
            left_bytes: 0,
            paged_out_at: None,
            retry_at: None,
            _check: None,
        }
    }
}

/// Waits until it is time to look at the guest again.
pub(super) async fn next_look(paging: Option<&Paging>, traffic: &Traffic) {
    let Some(paging) = paging else { return pending().await };
    let arrival = traffic.arrivals.notified();
    if paging.paged_out_at.is_none_or(|then| traffic.active_at() <= then) {
        tokio::select! {
            () = arrival, if paging.paged_out_at.is_some() => {}
            () = tokio::time::sleep_until(paging.retry_at.unwrap_or(paging.watch.due).into()) => {}
        }
    }
}

impl Driver {
    pub(super) async fn look_at_memory(&mut self) {
        let (Some(instance), Some(paging)) = (&mut self.instance, &mut self.paging) else { return };
        paging.retry_at = None;
        let traffic = &self.shared.traffic;
        let was_quiet = traffic.active_at().elapsed() >= QUIET_PERIOD;
        if paging.watch.due <= Instant::now()
            && paging.watch.has_worked(if was_quiet { 3 * LOOK_INTERVAL } else { LOOK_INTERVAL })
        {
            traffic.note_work();
        }
        if paging.paged_out_at.take_if(|then| traffic.active_at() > *then).is_some() {
            self.shared.check_memory().await;
            // Only a VMM that has ended fails, and the driver sees that next.
            let _ = instance.machine.page_in().await;
        }
        let bytes = private_bytes(instance.machine.pid());
        let is_shrinking = bytes + LEAST_PAGED_OUT_BYTES < std::mem::replace(&mut paging.seen_bytes, bytes);
        paging.left_bytes = paging.left_bytes.min(bytes);
        let node = self.node.clone();
        if traffic.active_at().elapsed() >= QUIET_PERIOD
            && !is_shrinking
            && bytes >= paging.left_bytes + LEAST_PAGED_OUT_BYTES
            && instance.machine.can_page_out()
        {
            // Waiting for a turn would hold up the sandbox's operations.
            let Ok(_turn) = node.quiet_page_outs.try_acquire() else {
                paging.retry_at = Some(Instant::now() + TURN_INTERVAL);
                return;
            };
            // After a failure, which is logged, it is left alone until it has grown.
            paging.left_bytes = bytes;
            let _ = self.step(Event::PageOut { is_urgent: false }).await;
        }
    }

    pub(super) async fn page_out(&mut self, is_urgent: bool, timings: &mut Timings) -> Result<()> {
        let node = self.node.clone();
        let machine = &mut self.running()?.machine;
        if !machine.can_page_out() {
            return Err(Error::Conflict("its memory cannot be paged out".into()));
        }
        let (pid, before) = (machine.pid(), private_bytes(machine.pid()));
        node.launcher.admission.disk.check_room_for(before)?;
        machine.page_out(if is_urgent { AfterCapture::StayFrozen } else { AfterCapture::Resume }).await?;
        let check = Arc::new(machine.memory_check());
        *lock(&self.shared.memory_check) = Arc::downgrade(&check);
        timings.lap("capture");
        let left_bytes = private_bytes(pid);
        // Under pressure, fetching it all again at the next request would undo this.
        let paged_out_at = (!is_urgent).then(Instant::now);
        self.paging = Some(Paging { left_bytes, paged_out_at, _check: Some(check), ..Paging::begin(pid) });
        node.page_outs.fetch_add(1, Ordering::Relaxed);
        let (level, why) = if is_urgent {
            (Level::Warn, "the node is short of memory")
        } else {
            (Level::Debug, "it is quiet")
        };
        self.log(level, &format!("paged out {} MiB: {why}", before.saturating_sub(left_bytes) >> 20));
        Ok(())
    }
}
