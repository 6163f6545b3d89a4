//! The state from which a sandbox was last resumed, which is kept in case the sandbox is lost.
//!
//! It is a snapshot with the sandbox's own ID, hidden for as long as the sandbox lives. It goes when a later
//! pause is as safe as it is, or when the sandbox is ended on purpose.

use std::sync::Arc;

use aenv_common::describe;
use aenv_store::Snapshot;

use crate::catalog::{Entry, SnapshotRecord};
use crate::error::Result;
use crate::lifecycle::{Cause, State};
use crate::node::{Node, Services};
use crate::record::Record;

impl Services {
    /// Must be done before the record of a paused sandbox is removed, and must run to its end.
    pub async fn keep_for_recovery(&self, paused: &Record, snapshot: Snapshot) -> Result<()> {
        let mut record = SnapshotRecord::of(paused.id.clone(), paused, &snapshot);
        if let State::Paused { since, .. } = paused.lifecycle.state {
            record.created_at = since;
        }
        self.paused.add_heir(&paused.id, record, snapshot).await
    }

    /// Offers that state if the sandbox has died, and removes it otherwise.
    pub async fn settle_recovery(&self, id: &str, cause: &Cause) {
        let archive = self.catalog.archive();
        let settled = match (archive.contains(id), cause) {
            (false, _) => {
                self.catalog.set_hidden(id, false);
                Ok(())
            }
            (true, Cause::Crashed(_)) => {
                self.catalog.set_hidden(id, false);
                self.catalog.find_by_id(id).await.map(drop)
            }
            (true, _) => archive.remove(id).await.inspect(|()| self.catalog.set_hidden(id, false)),
        };
        if let Err(error) = settled {
            tracing::warn!(sandbox = id, "the next start offers its last paused state: {}", describe(&error));
        }
    }
}

impl Node {
    /// The snapshot that is left of the sandbox with this ID, if that was lost after a resume.
    pub async fn remains_of(&self, id: &str) -> Option<Arc<Entry>> {
        let entry = self.0.catalog.find_by_id(id).await.ok()??;
        matches!(&entry.record.kind, crate::Kind::Snapshot { sandbox_id } if sandbox_id == id)
            .then_some(entry)
    }
}
