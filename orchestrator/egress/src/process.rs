//! The gateway's process. It gives up its privileges before it starts a thread or reads a byte of a guest's.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;

use aenv_common::{create_private_dir, describe};
use rustix::process::{DumpableBehavior, Gid, Uid};
use rustix::thread::UnshareFlags;

use crate::cache::Cache;
use crate::connection;
use crate::exchange::Shared;
use crate::line::{Line, receive_now};
use crate::protocol::Setup;
use crate::tls::Connectors;

/// Its uid and gid: just below those of the jailed VMMs, in a range that account managers leave unused.
const ACCOUNT: u32 = 0x6FFF_FFFF;

/// The program. Its standard input is the line from its server, and it ends when that closes.
pub fn main() -> ExitCode {
    let Err(error) = run() else { return ExitCode::SUCCESS };
    eprintln!("aenv-egress: {}", describe(&error));
    ExitCode::FAILURE
}

fn run() -> io::Result<()> {
    rustix::thread::set_name(c"aenv-egress")?;
    let server = io::stdin().as_fd().try_clone_to_owned()?;
    let (setup, _) = receive_now::<Setup>(&server)
        .map_err(|_| io::Error::other("the egress gateway is started by aenv-server, not by hand"))?;
    let connectors = Arc::new(Connectors::new(&setup.extra_roots).map_err(io::Error::other)?);
    let threads = aenv_common::processors();
    confine(&setup.dir)?;
    aenv_common::allocator::give_back_freed_memory();
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let cache = Cache::open("/".into(), setup.cache_bytes, setup.keep_free_bytes)?;
    let shared = Arc::new(Shared { connectors, cache, setup });
    let outcome = runtime.block_on(async { tokio::spawn(accept(server, shared.clone())).await? });
    // Dropping the cache would delete its files.
    std::mem::forget((shared, runtime));
    outcome
}

#[allow(unsafe_code)]
fn confine(dir: &Path) -> io::Result<()> {
    create_private_dir(dir)?;
    std::os::unix::fs::chown(dir, Some(ACCOUNT), Some(ACCOUNT))?;
    // SAFETY: the descriptor table stays as it is.
    unsafe { rustix::thread::unshare_unsafe(UnshareFlags::NEWNET | UnshareFlags::NEWIPC) }?;
    rustix::process::chroot(dir)?;
    rustix::process::chdir("/")?;
    rustix::thread::set_thread_groups(&[])?;
    rustix::thread::set_thread_gid(Gid::from_raw(ACCOUNT))?;
    rustix::thread::set_thread_uid(Uid::from_raw(ACCOUNT))?;
    rustix::thread::set_no_new_privs(true)?;
    // Secrets pass through its memory.
    Ok(rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

async fn accept(server: OwnedFd, shared: Arc<Shared>) -> io::Result<()> {
    let server = Line::new(server)?;
    loop {
        let (port, descriptors) = match server.receive::<u16>().await {
            Err(error) if matches!(error.kind(), ErrorKind::UnexpectedEof | ErrorKind::ConnectionReset) => {
                return Ok(());
            }
            message => message?,
        };
        // Some are missing if the process has run out of them. The guest is then reset.
        if let Ok([guest, line]) = <[OwnedFd; 2]>::try_from(descriptors) {
            tokio::spawn(connection::run(guest, line, port, shared.clone()));
        }
    }
}
