//! The server's own port, and the identity that it hands over after each boot and restore.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::rc::Rc;

use aenv_guest_protocol::{Init, MAX_LINE_BYTES, Reply, Request, VERSION};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

use crate::Daemon;
use crate::accounts::{Account, Accounts};
use crate::error::{Code, Result};

/// Who this sandbox is.
pub struct Identity {
    pub access_token: Option<String>,
    pub variables: BTreeMap<String, String>,
    default_user: Option<String>,
    default_workdir: Option<String>,
}

impl From<Init> for Identity {
    fn from(init: Init) -> Self {
        let mut variables = init.env;
        variables.insert("E2B_SANDBOX".into(), "true".into());
        variables.insert("E2B_SANDBOX_ID".into(), init.sandbox_id);
        variables.insert("E2B_TEMPLATE_ID".into(), init.template_id);
        Self {
            access_token: init.access_token,
            variables,
            default_user: init.default_user.filter(|user| !user.is_empty()),
            default_workdir: init.default_workdir.filter(|directory| !directory.is_empty()),
        }
    }
}

/// A request's sandbox and account.
pub struct Caller {
    pub identity: Rc<Identity>,
    pub account: Account,
}

impl Caller {
    pub fn new(identity: Rc<Identity>, user: Option<&str>) -> Result<Self> {
        let accounts = Accounts::load();
        let user = user.filter(|user| !user.is_empty()).or(identity.default_user.as_deref());
        let account = match user {
            Some(user) => accounts.find(user),
            None => accounts.find("user").or_else(|| accounts.find("root")),
        };
        let unknown =
            || Code::Unauthenticated.because(format!("invalid username: '{}'", user.unwrap_or("user")));
        Ok(Self { account: account.ok_or_else(unknown)?, identity })
    }

    /// The absolute path that a request means; an empty one is the working directory.
    pub fn resolve(&self, path: &str) -> PathBuf {
        let workdir = self.identity.default_workdir.as_deref().unwrap_or_default();
        self.account.resolve(if path.is_empty() { workdir } else { path })
    }
}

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
            tokio::task::spawn_blocking(rustix::fs::sync).await?;
            Ok(Reply::Done)
        }
        Request::ReleaseDrives { positions } => {
            daemon.drives.release(positions, daemon.machine.as_ref()).await.map(|()| Reply::Done)
        }
        Request::SyncDrives => daemon.drives.sync().await.map(|()| Reply::Done),
    }
}
