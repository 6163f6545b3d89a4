//! The layers under a running machine's memory, or under one of its disks.
//!
//! A layer that the guest depends on is never dropped from the journal. If the store cannot take it
//! yet, because it is in memory or the disk is full, it stays unsaved, and each later capture tries
//! again. Deep stacks are compacted in the background, and the result is swapped in between captures.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_common::lock;
use aenv_store::{Layer, PendingLayer, Stack, Store};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use crate::error::Context;
use crate::{Error, blocking};

/// The depth from which the store is asked whether it would compact.
const DEEP: usize = 16;
/// At this depth a capture waits for compaction, so a stack never nears the limit of 255.
const TOO_DEEP: usize = 64;
const REMOVAL_DELAY: Duration = Duration::from_millis(50);
const BACKGROUND_NICENESS: i32 = 10;

/// What one capture adds to a stack. Relatives share it, and it is taken into the store once.
#[derive(Clone)]
pub struct Addition(Arc<Mutex<State>>);

enum State {
    Unsaved(File),
    Sealed(Vec<Layer>),
}

impl Addition {
    /// A whole layer in a file outside the store.
    pub fn unsaved(file: File) -> Self {
        Self(Arc::new(Mutex::new(State::Unsaved(file))))
    }

    pub fn sealed(layers: Vec<Layer>) -> Self {
        Self(Arc::new(Mutex::new(State::Sealed(layers))))
    }

    /// Like [`Self::layers`], but takes a thread only if there is work to do.
    pub async fn saved(self, store: &Store, virtual_size: u64) -> Result<Vec<Layer>, Error> {
        if let Ok(State::Sealed(layers)) = self.0.try_lock().as_deref() {
            return Ok(layers.clone());
        }
        let store = store.clone();
        blocking(move || self.layers(&store, virtual_size)).await
    }

    /// Blocks, and copies the layer into the store if it is unsaved.
    pub fn layers(&self, store: &Store, virtual_size: u64) -> Result<Vec<Layer>, Error> {
        let mut state = lock(&self.0);
        let layers = match &*state {
            State::Sealed(layers) => return Ok(layers.clone()),
            State::Unsaved(file) => seal(copy_in(store, file, virtual_size)?, virtual_size)?,
        };
        *state = State::Sealed(layers.clone());
        Ok(layers)
    }
}

/// Seals a layer that a VMM wrote, and checks that it fits its stack. Blocks.
pub fn seal(pending: PendingLayer, virtual_size: u64) -> Result<Vec<Layer>, Error> {
    let layers = pending.seal()?;
    if layers.iter().any(|layer| layer.virtual_size() != virtual_size) {
        return Err(Error::Misbehaved("it wrote a layer of the wrong size"));
    }
    Ok(layers)
}

/// Copies a file into a new layer, keeping its holes.
fn copy_in(store: &Store, file: &File, virtual_size: u64) -> Result<PendingLayer, Error> {
    use rustix::fs::{SeekFrom, seek};
    const ACTION: &str = "copy a layer into the store";
    let len = file.metadata().context(ACTION)?.len();
    if len / 2 > virtual_size + (1 << 20) {
        return Err(Error::Misbehaved("it wrote a layer larger than any can be"));
    }
    let pending = store.create_layer()?;
    let out = pending.open_writer(false)?;
    let mut buffer = vec![0; 1 << 20];
    let mut at = 0;
    while let Ok(data) = seek(file, SeekFrom::Data(at))
        && data < len
    {
        let end = seek(file, SeekFrom::Hole(data)).context(ACTION)?.clamp(data + 1, len);
        at = data;
        while at < end {
            let part = &mut buffer[..(end - at).min(1 << 20) as usize];
            file.read_exact_at(part, at).and_then(|()| out.write_all_at(part, at)).context(ACTION)?;
            at += part.len() as u64;
        }
    }
    Ok(pending)
}

pub struct LayerStack {
    layers: Stack,
    virtual_size: u64,
    /// Above `layers`, and perhaps still unsaved.
    additions: Vec<Addition>,
    compaction: Option<Compaction>,
}

/// Yields a replacement for the lowest layers of a stack. Dropped before it has begun, it never does.
struct Compaction {
    replaces: usize,
    task: JoinHandle<Result<Option<Stack>, Error>>,
}

impl Compaction {
    fn start(store: Store, layers: Stack, after: Duration) -> Self {
        let replaces = layers.len();
        let task = tokio::spawn(async move {
            if !after.is_zero() {
                tokio::time::sleep(after).await;
            }
            let (report, outcome) = oneshot::channel();
            // A thread of its own, since one that has given way to others cannot take that back.
            let work = move || {
                let _ = rustix::process::nice(BACKGROUND_NICENESS);
                let _ = report.send(store.compact(&layers));
            };
            std::thread::Builder::new().name("compaction".into()).spawn(work).context("compact a stack")?;
            Ok(outcome.await.map_err(std::io::Error::other).context("compact a stack")??)
        });
        Self { replaces, task }
    }
}

impl Drop for Compaction {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl LayerStack {
    pub fn new(layers: Stack, virtual_size: u64) -> Self {
        Self { layers, virtual_size, additions: Vec::new(), compaction: None }
    }

    pub fn virtual_size(&self) -> u64 {
        self.virtual_size
    }

    /// The stack without the additions that [`Self::stack`] has yet to take in.
    pub fn sealed(&self) -> &[Layer] {
        &self.layers
    }

    /// Becomes another stack of the same size. A compaction of layers that both have goes on.
    pub fn replace(&mut self, layers: Stack) {
        self.compaction.take_if(|work| !layers.starts_with(&self.layers[..work.replaces]));
        (self.layers, self.additions) = (layers, Vec::new());
    }

    pub fn add(&mut self, addition: Addition) {
        self.additions.push(addition);
    }

    pub fn add_sealed(&mut self, layers: Vec<Layer>) {
        if self.additions.is_empty() {
            self.layers.extend(layers)
        } else {
            self.add(Addition::sealed(layers))
        }
    }

    /// The whole stack, once every addition is in the store.
    pub async fn stack(&mut self, store: &Store) -> Result<Stack, Error> {
        while let Some(addition) = self.additions.first().cloned() {
            self.layers.extend(addition.saved(store, self.virtual_size).await?);
            self.additions.remove(0);
        }
        Ok(self.layers.clone())
    }

    /// Starts a compaction if the stack is deep and none is under way.
    pub fn compact_in_background(&mut self, store: &Store, after: Duration) {
        if self.layers.len() >= DEEP && self.compaction.is_none() {
            self.compaction = Some(Compaction::start(store.clone(), self.layers.clone(), after));
        }
    }

    pub fn is_too_deep(&self) -> bool {
        self.layers.len() >= TOO_DEEP
    }

    /// Swaps in a finished compaction, and says whether there was one. Call it after [`Self::stack`].
    pub async fn take_compaction(&mut self, store: &Store) -> Result<bool, Error> {
        self.compact_in_background(store, Duration::ZERO);
        let must_wait = self.is_too_deep();
        let Some(mut compaction) = self.compaction.take_if(|work| must_wait || work.task.is_finished())
        else {
            return Ok(false);
        };
        match (&mut compaction.task).await.context("compact a stack")? {
            Ok(Some(compacted)) => {
                let replaced: Stack = self.layers.splice(..compaction.replaces, compacted).collect();
                // Removing their files can wait until the capture's caller has been served.
                tokio::spawn(async move {
                    tokio::time::sleep(REMOVAL_DELAY).await;
                    drop(replaced);
                });
                Ok(true)
            }
            Ok(None) => Ok(false),
            Err(error) if must_wait => Err(error),
            Err(error) => {
                tracing::warn!("cannot compact a stack: {error}");
                Ok(false)
            }
        }
    }
}
