//! The storage process.
//!
//! Its standard input is a listening socket for requests. Its standard output is a socket to its
//! supervisor: it writes a byte there when it is ready, and when it reads one, it deletes its devices
//! and exits. If the supervisor dies instead, it serves on until a successor takes over. It never opens its own block devices.

mod content;
mod devices;
mod layer_file;
pub(crate) mod records;
mod remote;

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::Path;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

pub use self::layer_file::cached_pages;
use rustix::process::configure_io_flusher_behavior;
use rustix::thread::{CapabilitySet, capabilities};

use self::devices::Devices;
pub use self::remote::{Connect, cache, configure_fetching, enable_fetching};
use crate::protocol::{Reply, Request};

/// Serves the devices recorded in `dir` until it is told to stop.
pub fn run(dir: &Path) -> io::Result<()> {
    let listener = UnixListener::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut supervisor = UnixStream::from(io::stdout().as_fd().try_clone_to_owned()?);
    // A predecessor may still be there.
    let lock = File::open(dir)?;
    lock.lock()?;
    claim_resources();

    let devices = Arc::new(Devices::take_over(dir)?);
    let served = devices.clone();
    thread::Builder::new().name("requests".into()).spawn(move || accept(&listener, &served))?;
    let is_dismissed = supervisor.write_all(b"\n").and_then(|()| supervisor.read_exact(&mut [0])).is_ok();
    if !is_dismissed && !devices.is_empty() {
        loop {
            thread::park();
        }
    }
    devices.close();
    Ok(())
}

/// Every guest's page faults wait for this process, so it must not wait for memory itself.
/// All of this needs privileges, and the process works without it.
fn claim_resources() {
    let _ = configure_io_flusher_behavior(true);
    if capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK)) {
        aenv_common::allocator::lock_memory();
    }
    aenv_common::allocator::use_one_arena();
    aenv_common::allocator::give_back_freed_memory();
    let _ = aenv_common::raise_open_files_limit();
}

fn accept(listener: &UnixListener, devices: &Arc<Devices>) {
    for stream in listener.incoming() {
        let devices = devices.clone();
        if let Err(error) =
            stream.and_then(|stream| thread::Builder::new().spawn(move || answer(stream, &devices)))
        {
            eprintln!("aenv-storage: cannot take a request: {error}");
            thread::sleep(Duration::from_millis(100));
        }
    }
}

fn answer(mut stream: UnixStream, devices: &Devices) -> io::Result<()> {
    let mut request = Vec::new();
    stream.read_to_end(&mut request)?;
    let outcome = match serde_json::from_slice(&request)? {
        Request::Attach(token, spec) => devices.attach(token, &spec).map(Some),
        Request::Yield => std::process::exit(0),
        Request::Detach(token) => devices.detach(token).map(|()| None),
        Request::CachedMebibytes => remote::cache().map(|cache| Some(cache.bytes().div_ceil(1 << 20) as u32)),
        Request::Prefetch(path, ranges) => {
            remote::open_layer(&path).map(|(layer, _)| layer.lsmt().prefetch(&ranges)).map(|()| None)
        }
    };
    let reply: Reply = outcome.map_err(|error| error.to_string());
    stream.write_all(&serde_json::to_vec(&reply)?)
}
