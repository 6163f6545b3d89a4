//! The node's sandboxes by ID, and for a while what became of the dead ones.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::ops::Bound::{Excluded, Unbounded};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::lock;
use aenv_types::Time;

use crate::error::{Error, Result};
use crate::lifecycle::Cause;
use crate::record::Record;
use crate::sandbox::{Sandbox, Shared};
use crate::sandbox_log::SandboxLog;

const TOMBSTONE_LIFETIME: Duration = Duration::from_secs(3600);
const MAX_TOMBSTONES: usize = 2000;

#[derive(Default)]
struct Tables {
    alive: HashMap<String, Sandbox>,
    /// The same, by when they started, which never changes.
    by_age: BTreeMap<(Time, String), Sandbox>,
    dead: HashMap<String, (Cause, Arc<SandboxLog>)>,
    /// Oldest first.
    deaths: VecDeque<(Instant, String)>,
    closed: bool,
}

#[derive(Default)]
pub(crate) struct Registry(Mutex<Tables>);

fn age(sandbox: &Sandbox) -> (Time, String) {
    let record = sandbox.record();
    (record.started_at, record.id.clone())
}

impl Registry {
    pub fn add(&self, sandbox: &Sandbox) -> Result<()> {
        let mut tables = lock(&self.0);
        if tables.closed {
            return Err(Error::Draining);
        }
        tables.dead.remove(&sandbox.record().id);
        if let Some(old) = tables.alive.insert(sandbox.record().id.clone(), sandbox.clone()) {
            tables.by_age.remove(&age(&old));
        }
        tables.by_age.insert(age(sandbox), sandbox.clone());
        Ok(())
    }

    /// Takes no more sandboxes.
    pub fn close(&self) {
        lock(&self.0).closed = true;
    }

    pub fn is_closed(&self) -> bool {
        lock(&self.0).closed
    }

    pub fn get(&self, id: &str) -> Result<Sandbox> {
        let tables = lock(&self.0);
        tables.alive.get(id).cloned().ok_or_else(|| Error::NoSandbox {
            id: id.to_owned(),
            cause: tables.dead.get(id).map(|(cause, _)| cause.clone()),
        })
    }

    pub fn count(&self) -> usize {
        lock(&self.0).alive.len()
    }

    pub fn all(&self) -> Vec<Sandbox> {
        lock(&self.0).alive.values().cloned().collect()
    }

    /// It looks at no more sandboxes than it takes to find `count`.
    pub fn in_order(
        &self,
        after: Option<(Time, &str)>,
        is_ascending: bool,
        count: usize,
        is_wanted: impl Fn(&Record) -> bool,
    ) -> Vec<Arc<Record>> {
        let (tables, after) =
            (lock(&self.0), after.map_or(Unbounded, |(time, id)| Excluded((time, id.to_owned()))));
        let mut rest =
            tables.by_age.range(if is_ascending { (after, Unbounded) } else { (Unbounded, after) });
        let ordered = std::iter::from_fn(|| if is_ascending { rest.next() } else { rest.next_back() });
        ordered.map(|(_, sandbox)| sandbox.record()).filter(|record| is_wanted(record)).take(count).collect()
    }

    pub fn log_of_ended(&self, id: &str) -> Option<Arc<SandboxLog>> {
        lock(&self.0).dead.get(id).map(|(_, journal)| journal.clone())
    }

    /// Moves a sandbox to the dead, unless it is there already, or has come back from another node since.
    pub fn retire(&self, id: &str, shared: &Arc<Shared>, cause: Cause) {
        let tables = &mut *lock(&self.0);
        if !tables.alive.get(id).is_some_and(|sandbox| Arc::ptr_eq(&sandbox.shared, shared)) {
            return;
        }
        tables.alive.remove(id).and_then(|old| tables.by_age.remove(&age(&old)));
        tables.dead.insert(id.to_owned(), (cause, shared.log.clone()));
        tables.deaths.push_back((Instant::now(), id.to_owned()));
        while let Some((died, id)) = tables.deaths.front()
            && (tables.deaths.len() > MAX_TOMBSTONES || died.elapsed() > TOMBSTONE_LIFETIME)
        {
            tables.dead.remove(id);
            tables.deaths.pop_front();
        }
    }
}
