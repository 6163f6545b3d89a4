//! The replication worker: it takes tasks from the queue, and has their tables carry them out.

use std::sync::Arc;

use aenv_common::describe;
use tokio::task::JoinSet;

use crate::queue::{Lane, Queue};
use crate::table::{Table, WeakTable};

/// Of each lane.
const AT_ONCE: usize = 4;

/// Stops the replication when it is dropped. An attempt that has begun still ends.
pub struct Replicator {
    _tasks: JoinSet<Option<()>>,
}

impl Replicator {
    /// `tables` are in the order of their kinds.
    pub fn start(queue: &Arc<Queue>, tables: [&Table; 3]) -> Replicator {
        let lanes = [[Lane::Upload; AT_ONCE], [Lane::Removal; AT_ONCE]].concat().into_iter();
        Replicator {
            _tasks: lanes.map(|lane| work(queue.clone(), lane, tables.map(Table::downgrade))).collect(),
        }
    }
}

/// Holds a table only during an attempt, so that a node can close.
async fn work(queue: Arc<Queue>, lane: Lane, tables: [WeakTable; 3]) -> Option<()> {
    loop {
        let key = queue.next(lane).await;
        let table = tables[key.0 as usize].upgrade()?;
        match table.prerequisite(&key.1) {
            Some(first) => queue.postpone(&key, &first),
            None => {
                queue.conclude(&key, table.replicate(key.1.clone()).await.err().map(|error| describe(&error)))
            }
        }
    }
}
