//! The uppers that a volume's writer has been given since the volume last took them in.
//!
//! Each gets a second name, `uppers/KEY.POSITION.ID`, durably, before a VMM can write to it. So what a guest has
//! flushed is found again whatever dies. The volume's record has the position up to which its stack holds them;
//! names up to there mean nothing, and their removal need not be durable.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use aenv_common::{lock, sync_path};

use crate::error::{failed, in_layer};
use crate::layer::StoreDir;
use crate::{Layer, LayerId, PendingLayer, Result};

/// One volume's chain. Clones share it.
#[derive(Clone)]
pub struct UpperChain(Arc<Inner>);

struct Inner {
    root: Arc<StoreDir>,
    key: String,
    state: Mutex<State>,
}

struct State {
    uppers: BTreeSet<(u64, LayerId)>,
    /// The highest position that has been given out.
    last: u64,
    is_closed: bool,
}

impl UpperChain {
    pub(crate) fn open(root: &Arc<StoreDir>, key: &str, position: u64) -> Result<Self> {
        let parse = |name: &str| {
            let (position, id) = name.strip_prefix(key)?.strip_prefix('.')?.split_once('.')?;
            Some((position.parse().ok()?, LayerId::parse(id)?))
        };
        let uppers = BTreeSet::from_iter(
            crate::recover::list(&root.uppers)?.iter().filter_map(|(name, _)| parse(name)),
        );
        let last = uppers.last().map_or(0, |(last, _)| *last).max(position);
        let state = Mutex::new(State { uppers, last, is_closed: false });
        let chain = Self(Arc::new(Inner { root: root.clone(), key: key.to_owned(), state }));
        chain.release(position);
        Ok(chain)
    }

    fn path(&self, (position, id): &(u64, LayerId)) -> PathBuf {
        self.0.root.uppers.join(format!("{}.{position}.{id}", self.0.key))
    }

    fn paths(&self) -> Vec<PathBuf> {
        lock(&self.0.state).uppers.iter().map(|upper| self.path(upper)).collect()
    }

    fn sync(&self) -> Result<()> {
        sync_path(&self.0.root.uppers).map_err(failed("sync", &self.0.root.uppers))
    }

    /// Puts an empty upper at the end.
    pub fn add(&self, layer: &PendingLayer) -> Result<()> {
        let mut state = lock(&self.0.state);
        if state.is_closed {
            return Ok(());
        }
        let upper = (state.last + 1, layer.id());
        fs::hard_link(layer.path(), self.path(&upper)).map_err(failed("create", &self.path(&upper)))?;
        state.last += 1;
        state.uppers.insert(upper);
        drop(state);
        self.sync()
    }

    /// The highest position so far.
    pub fn last(&self) -> u64 {
        lock(&self.0.state).last
    }

    /// The position of an upper, if it is in the chain.
    pub fn position_of(&self, id: LayerId) -> Option<u64> {
        lock(&self.0.state).uppers.iter().find(|(_, other)| *other == id).map(|(position, _)| *position)
    }

    /// Whether anything has been written to its uppers.
    pub fn has_writes(&self) -> bool {
        self.paths().iter().any(|path| !fs::metadata(path).is_ok_and(|file| file.len() == 0))
    }

    /// Says whether there was any to remove.
    fn remove(&self, is_chosen: impl Fn(&(u64, LayerId)) -> bool) -> bool {
        let removed = Vec::from_iter(lock(&self.0.state).uppers.extract_if(.., |upper| is_chosen(upper)));
        removed.iter().for_each(|upper| self.0.root.discard(&self.path(upper)));
        !removed.is_empty()
    }

    /// Drops an upper that was offered to a VMM, and not taken.
    pub fn withdraw(&self, id: LayerId) {
        self.remove(|(_, other)| *other == id);
    }

    /// Drops the uppers up to `position`, which the volume has taken in.
    pub fn release(&self, position: u64) {
        self.remove(|(other, _)| *other <= position);
    }

    /// Drops the uppers after `position`, whose guest does not count, and sees that they never come back.
    pub fn discard_after(&self, position: u64) -> Result<()> {
        if self.remove(|(other, _)| *other > position) { self.sync() } else { Ok(()) }
    }

    /// Drops every upper, and takes no more: the volume is not this node's any longer.
    pub fn close(&self) -> Result<()> {
        lock(&self.0.state).is_closed = true;
        self.discard_after(0)
    }

    /// All that was flushed to its uppers, as layers for the top of the volume's stack. No writer may be left.
    pub fn replay(&self, virtual_size: u64) -> Result<Vec<Layer>> {
        let open = |path: PathBuf| File::open(&path).map_err(failed("open", &path));
        let uppers = self.paths().into_iter().map(open).collect::<Result<Vec<_>>>()?;
        let pending = PendingLayer::create(&self.0.root)?;
        let replayed = aenv_overlaybd::replay_flushes(&uppers, virtual_size, &pending.open_writer(false)?);
        if replayed.map_err(in_layer(pending.path()))? { pending.seal() } else { Ok(Vec::new()) }
    }
}

impl std::fmt::Debug for UpperChain {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "UpperChain({})", self.0.key)
    }
}
