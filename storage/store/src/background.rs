//! The thread that waits for the disk, so that pause and fork do not.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, Receiver, Sender};

use crate::error::failed;
use crate::{Error, Result};

enum Job {
    Sync { path: PathBuf, marker: Option<PathBuf> },
    Close(File),
    Report(Sender<Option<Error>>),
}

/// Runs jobs in the order given. The thread ends with its owner.
pub struct Background(Sender<Job>);

impl Background {
    pub fn start() -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel();
        std::thread::Builder::new().name("store-sync".into()).spawn(move || run(queue))?;
        Ok(Self(jobs))
    }

    /// Syncs a file or a directory, and then removes `marker`, which says that it is not synced.
    pub fn sync(&self, path: PathBuf, marker: Option<PathBuf>) {
        let _ = self.0.send(Job::Sync { path, marker });
    }

    pub fn close(&self, file: File) {
        let _ = self.0.send(Job::Close(file));
    }

    /// Waits for all jobs so far, and gives the first failure since the last wait.
    pub fn wait(&self) -> Result<()> {
        let (report, done) = mpsc::channel();
        let _ = self.0.send(Job::Report(report));
        done.recv().ok().flatten().map_or(Ok(()), Err)
    }
}

fn run(queue: Receiver<Job>) {
    let mut first_failure = None;
    for job in queue {
        match job {
            Job::Sync { path, marker } => {
                if let Err(error) = sync(&path, marker.as_deref()) {
                    tracing::error!("{error}");
                    first_failure.get_or_insert(error);
                }
            }
            Job::Close(file) => drop(file),
            Job::Report(report) => drop(report.send(first_failure.take())),
        }
    }
}

fn sync(path: &Path, marker: Option<&Path>) -> Result<()> {
    let synced = File::open(path).and_then(|file| file.sync_all());
    match synced.and_then(|()| marker.map_or(Ok(()), fs::remove_file)) {
        // Deleted in the meantime, or synced before.
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other.map_err(failed("sync", path)),
    }
}
