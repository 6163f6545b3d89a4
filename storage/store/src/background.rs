//! A thread for slow work on files, so that pause and fork do not wait for it.

use std::io;
use std::sync::mpsc::{self, Sender};

/// Runs jobs in the order given. The thread ends with its owner.
pub struct Background(Sender<Box<dyn FnOnce() + Send>>);

impl Background {
    pub fn start(name: &str) -> io::Result<Self> {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        std::thread::Builder::new()
            .name(name.into())
            .spawn(move || queue.into_iter().for_each(|job| job()))?;
        Ok(Self(jobs))
    }

    pub fn run(&self, job: impl FnOnce() + Send + 'static) {
        let _ = self.0.send(Box::new(job));
    }
}
