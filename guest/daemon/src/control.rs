//! The server's own port.

use std::io;
use std::rc::Rc;

use aenv_guest_protocol::{MAX_LINE_BYTES, Reply, Request, VERSION};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::Daemon;
use crate::system::empty_root_journal;
use crate::trust::{self, Trusted};

pub async fn serve(daemon: Rc<Daemon>, mut stream: UnixStream) -> io::Result<()> {
    let mut line = Vec::new();
    BufReader::new((&mut stream).take(MAX_LINE_BYTES as u64)).read_until(b'\n', &mut line).await?;
    let reply =
        answer(&daemon, &line).await.unwrap_or_else(|error| Reply::Failed { message: error.to_string() });
    let mut line = serde_json::to_vec(&reply)?;
    line.push(b'\n');
    stream.write_all(&line).await
}

async fn answer(daemon: &Daemon, line: &[u8]) -> io::Result<Reply> {
    match serde_json::from_slice(line)? {
        Request::Init(init) => {
            if let Some(machine) = &daemon.machine {
                machine.set_clock(init.unix_time_ns)?;
                machine.reseed(init.entropy)?;
                if let Some(Err(error)) =
                    machine.id_files.as_ref().map(|files| files.write(&init.sandbox_id, &init.template_id))
                {
                    eprintln!("aenv-guest: cannot write /run/e2b: {error}");
                }
                if machine.has_network
                    && let Err(error) = crate::system::outbound::abort_all()
                {
                    eprintln!("aenv-guest: outbound connections are reset only when they next send: {error}");
                }
            }
            daemon.drives.mount(&init.mounts, daemon.machine.as_ref()).await?;
            daemon.page_cache.note_restore();
            daemon.identity.replace(Some(Rc::new(init.into())));
            Ok(Reply::Ready { version: VERSION })
        }
        Request::Sync => {
            let is_guest = daemon.machine.is_some();
            let sync = move || {
                rustix::fs::sync();
                // A journal that stays only takes time to replay.
                let _ = is_guest.then(empty_root_journal);
            };
            tokio::task::spawn_blocking(sync).await?;
            Ok(Reply::Done)
        }
        Request::ReleaseDrives { positions } => {
            daemon.drives.release(positions, daemon.machine.as_ref()).await.map(|()| Reply::Done)
        }
        Request::Trust { .. } if daemon.machine.is_none() => Ok(Reply::Done),
        Request::Trust { authority, roots } => {
            Ok(match tokio::task::spawn_blocking(|| trust::set(authority, roots)).await?? {
                Trusted::Done => Reply::Done,
                Trusted::NeedsRoots => Reply::NeedsRoots,
            })
        }
        Request::SyncDrives => daemon.drives.sync().await.map(|()| Reply::Done),
    }
}
