//! The devices that this process serves, each on a thread of its own.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Mutex, PoisonError, RwLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use aenv_common::lock;

use super::content::Padded;
use super::records::Records;
use crate::driver::{Control, Queue};
use crate::protocol::{Spec, Token};

/// The kernel may notice a server's death only when a request times out, after 30 s.
const RECOVERY_DEADLINE: Duration = Duration::from_secs(90);

struct Served {
    id: u32,
    thread: JoinHandle<()>,
}

pub struct Devices {
    records: Records,
    served: Mutex<HashMap<Token, Served>>,
    /// Read-locked during each request, so that closing leaves none half done.
    open: RwLock<bool>,
}

impl Devices {
    pub fn take_over(dir: &Path) -> io::Result<Self> {
        let devices = Self { records: Records::new(dir), served: Mutex::default(), open: RwLock::new(true) };
        let recorded = devices.records.tokens()?;
        let existing = Control::open()?.list()?;
        all_at_once(existing.iter().filter(|info| recorded.contains(&info.token)), |info| {
            if info.is_started() {
                match devices.recover(info.token, info.id) {
                    Ok(()) => return Ok(()),
                    Err(error) => eprintln!("aenv-storage: cannot recover /dev/ublkb{}: {error}", info.id),
                }
            }
            Control::open()?.delete(info.id)
        });
        for &token in recorded.iter().filter(|token| !lock(&devices.served).contains_key(token)) {
            devices.records.remove(token);
        }
        Ok(devices)
    }

    /// Serves `spec`, unless `token` is served already, and gives the device's number.
    pub fn attach(&self, token: Token, spec: &Spec) -> io::Result<u32> {
        let open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        if !*open {
            return Err(io::Error::other("the storage process is exiting"));
        }
        if let Some(served) = lock(&self.served).get(&token) {
            return Ok(served.id);
        }
        let content = Padded::open(spec)?;
        let (mut control, bytes) = (Control::open()?, content.bytes()?);
        let added = self.records.write(token, spec).and_then(|()| control.add(token));
        let id = added.inspect_err(|_| self.records.remove(token))?;
        let started = control.set_size(id, bytes).and_then(|()| {
            let thread = serve(id, content)?;
            control.start(id).map(|()| thread)
        });
        let thread = started.inspect_err(|_| {
            if control.delete(id).is_ok() {
                self.records.remove(token);
            }
        })?;
        lock(&self.served).insert(token, Served { id, thread });
        Ok(id)
    }

    pub fn detach(&self, token: Token) -> io::Result<()> {
        let _open = self.open.read().unwrap_or_else(PoisonError::into_inner);
        self.delete(token)
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.served).is_empty()
    }

    /// Deletes every device, and takes no more.
    pub fn close(&self) {
        *self.open.write().unwrap_or_else(PoisonError::into_inner) = false;
        let tokens: Vec<Token> = lock(&self.served).keys().copied().collect();
        all_at_once(tokens, |token| self.delete(token));
    }

    fn delete(&self, token: Token) -> io::Result<()> {
        let mut control = Control::open()?;
        let Some(Served { id, thread }) = lock(&self.served).remove(&token) else { return Ok(()) };
        control.stop(id)?;
        let _ = thread.join();
        control.delete(id)?;
        self.records.remove(token);
        Ok(())
    }

    fn recover(&self, token: Token, id: u32) -> io::Result<()> {
        let content = Padded::reopen(&self.records.read(token)?)?;
        let mut control = Control::open()?;
        let deadline = Instant::now() + RECOVERY_DEADLINE;
        while let Err(error) = control.begin_recovery(id) {
            if error.kind() != io::ErrorKind::ResourceBusy || Instant::now() > deadline {
                return Err(error);
            }
            thread::sleep(Duration::from_millis(20));
        }
        aenv_common::failpoint::reach("recovery.begun");
        let thread = serve(id, content)?;
        control.end_recovery(id)?;
        lock(&self.served).insert(token, Served { id, thread });
        Ok(())
    }
}

/// Starts a device's thread, and waits until it takes requests.
fn serve(id: u32, content: Padded) -> io::Result<JoinHandle<()>> {
    let (report, opened) = mpsc::channel();
    let thread = thread::Builder::new().name(format!("ublk{id}")).spawn(move || match Queue::open(id) {
        Err(error) => drop(report.send(Err(error))),
        Ok(queue) => {
            let _ = report.send(Ok(()));
            if let Err(error) = queue.serve(&content, content.may_stall()) {
                // Readers would hang on a queue without a thread. The next process recovers it.
                eprintln!("aenv-storage: cannot serve /dev/ublkb{id}: {error}");
                std::process::exit(1);
            }
        }
    })?;
    opened.recv().map_err(io::Error::other)?.map(|()| thread)
}

/// The driver's commands mostly wait for grace periods, which many can share.
fn all_at_once<T: Send>(items: impl IntoIterator<Item = T>, work: impl Fn(T) -> io::Result<()> + Sync) {
    thread::scope(|scope| {
        for item in items {
            scope.spawn(|| {
                work(item).inspect_err(|error| eprintln!("aenv-storage: cannot delete a device: {error}"))
            });
        }
    });
}
