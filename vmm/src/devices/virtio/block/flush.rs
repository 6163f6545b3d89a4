//! Flushing a durable disk: its upper is synced, its log gets what has changed, and it is synced again.
//!
//! One flush is under way at a time, and serves all who asked before it began. An upper is flushed before it
//! is sealed, so the logs of all uppers together hold all that was ever flushed. Once a flush has failed,
//! every later one does: the host may have dropped the data.

use std::fs::File;
use std::io;

use aenv_overlaybd::{DiskMap, FlushLog, Piece};

use super::requests::{Requests, Ticket, status};

pub struct Flusher {
    log: FlushLog,
    /// Whether anything has changed since the last flush began.
    is_dirty: bool,
    has_failed: bool,
    /// Those whom the flush under way serves, and the changes that it has yet to log.
    served: Vec<Ticket>,
    unlogged: Vec<Piece>,
}

impl Flusher {
    pub fn new(map: &mut DiskMap) -> Self {
        let (served, unlogged) = Default::default();
        Self { log: FlushLog::begin(map), is_dirty: false, has_failed: false, served, unlogged }
    }

    /// Goes on with the new upper that `map` has.
    pub fn begin_upper(&mut self, map: &mut DiskMap) {
        self.log = FlushLog::begin(map);
    }

    /// Takes note of a piece that is about to be committed.
    pub fn note(&mut self, map: &DiskMap, piece: Piece) {
        self.is_dirty = true;
        self.log.note(map, piece);
    }

    /// The room that the next flush needs.
    pub fn pending_bytes(&self) -> u64 {
        self.log.pending_bytes()
    }

    /// Moves on, given how the last sync ended if it just has. Says whether the upper is to be synced now.
    pub fn advance<R>(
        &mut self,
        synced: Option<io::Result<()>>,
        map: &mut DiskMap,
        upper: &File,
        requests: &mut Requests<R>,
    ) -> bool {
        if let Some(synced) = synced {
            let changes = std::mem::take(&mut self.unlogged);
            let logged = synced.and_then(|()| self.log.append(map, upper, &changes));
            self.conclude(logged);
            if !changes.is_empty() && !self.has_failed {
                return true;
            }
            self.answer(requests);
        }
        if !self.served.is_empty() || requests.unflushed.is_empty() {
            return false;
        }
        self.served = std::mem::take(&mut requests.unflushed);
        if self.has_failed || !std::mem::take(&mut self.is_dirty) {
            self.answer(requests);
            return false;
        }
        self.unlogged = self.log.take_changes();
        true
    }

    /// A whole flush, while nothing is in flight. Blocks.
    pub fn flush_now(&mut self, map: &mut DiskMap, upper: &File) {
        if std::mem::take(&mut self.is_dirty) && !self.has_failed {
            let changes = self.log.take_changes();
            let logged = upper.sync_data().and_then(|()| self.log.append(map, upper, &changes));
            self.conclude(logged.and_then(|()| upper.sync_data()));
        }
    }

    fn conclude(&mut self, outcome: io::Result<()>) {
        if let Err(error) = outcome {
            eprintln!("aenv-vmm: a volume cannot be flushed any more: {error}");
            self.has_failed = true;
        }
    }

    fn answer<R>(&mut self, requests: &mut Requests<R>) {
        self.served.drain(..).for_each(|ticket| requests.release(ticket, status(!self.has_failed)));
    }
}
