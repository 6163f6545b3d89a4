//! `aenv docker`: Docker's Engine API on a private socket, as a client of a node.
//!
//! An image is a template, and a container is a sandbox with one main process. A container that has stopped is a
//! paused sandbox that keeps only its disk. Names and settings that the node does not know are kept in a directory
//! beside the socket. Whatever cannot be honoured is refused by name, never ignored.

mod archive;
mod builds;
mod container;
mod containers;
mod execs;
mod images;
mod ports;
mod records;
mod routes;
mod spec;
mod streams;
mod wire;

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::convert::Infallible;
use std::fs::{self, File, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::rc::{Rc, Weak};
use std::time::Duration;

use anyhow::{Context, Result};
use clap::Args;
use hyper_util::rt::TokioIo;
use tokio::net::UnixListener;
use tokio::task::{LocalSet, spawn_local};

use self::container::Container;
use self::execs::Exec;
use self::images::Images;
use self::records::Records;
use super::attach::Interruptions;
use super::values;
use crate::client::{Api, Credentials};
use crate::output;

const ACCEPT_PAUSE: Duration = Duration::from_millis(100);

#[derive(Args)]
pub struct Docker {
    /// Where the socket, and the names of images and containers, are kept [default: ~/.config/aenv/docker]
    #[arg(long, value_name = "DIR")]
    dir: Option<PathBuf>,
    /// The vCPUs of a container that sets no limit [default: the node's]
    #[arg(long, value_name = "N")]
    cpu: Option<u32>,
    /// Its memory, in MiB or as in 2GiB [default: the node's]
    #[arg(long, value_name = "SIZE", value_parser = values::mebibytes)]
    memory: Option<u32>,
}

/// All that requests share.
struct Engine {
    api: Api,
    settings: Docker,
    images: Images,
    /// The turn of each name that is being pulled.
    pulls: RefCell<HashMap<String, Weak<tokio::sync::Mutex<Option<String>>>>>,
    /// By their IDs.
    containers: RefCell<BTreeMap<String, Rc<Container>>>,
    container_records: Records,
    execs: RefCell<HashMap<String, Rc<Exec>>>,
}

impl Docker {
    pub async fn run(self, api: &Api) -> Result<()> {
        let directory = self
            .dir
            .clone()
            .map_or_else(|| Credentials::path().map(|path| path.with_file_name("docker")), Ok)?;
        let directory = std::path::absolute(directory)?;
        // Whoever reaches the socket has the node's key at their service.
        let private = directory.join("run");
        fs::create_dir_all(&private)
            .and_then(|()| fs::set_permissions(&private, Permissions::from_mode(0o700)))
            .with_context(|| format!("cannot make {}", private.display()))?;
        let lock = File::create(private.join("lock"))?;
        lock.try_lock()
            .ok()
            .with_context(|| format!("another `aenv docker` uses {}; choose a --dir", directory.display()))?;
        api.get::<serde::de::IgnoredAny>("/v2/sandboxes", &[("limit", "1")]).await?;

        // Each connection, and each published port, takes descriptors.
        let _ = aenv_common::raise_open_files_limit();

        let (pulls, containers, execs) = Default::default();
        let images = Images::open(Records::open(directory.join("images"))?)?;
        let container_records = Records::open(directory.join("containers"))?;
        let engine = Rc::new(Engine {
            api: api.clone(),
            settings: self,
            images,
            pulls,
            containers,
            container_records,
            execs,
        });
        let socket = private.join("docker.sock");
        // The lock says that it is a dead server's.
        let _ = fs::remove_file(&socket);
        let listener =
            UnixListener::bind(&socket).with_context(|| format!("cannot listen on {}", socket.display()))?;
        let serve = async {
            let mut interruptions = Interruptions::catch()?;
            engine.recover_containers().await?;
            output::line(format!(
                "export DOCKER_HOST='unix://{}'",
                socket.to_string_lossy().replace('\'', r"'\''")
            ))?;
            let _ = interruptions.unless_stopped(accept(&engine, listener)).await;
            output::tell("Stopping the containers.");
            let _ = interruptions.unless_stopped(engine.stop_containers()).await;
            Ok(fs::remove_file(&socket)?)
        };
        LocalSet::new().run_until(serve).await
    }
}

async fn accept(engine: &Rc<Engine>, listener: UnixListener) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(ACCEPT_PAUSE).await;
            continue;
        };
        let engine = engine.clone();
        let service = hyper::service::service_fn(move |request| {
            // A task of its own, so that a client who leaves cannot stop a change halfway.
            let answer = spawn_local(routes::answer(engine.clone(), request));
            async { Ok::<_, Infallible>(answer.await.unwrap_or_else(|error| wire::refusal(&error.into()))) }
        });
        spawn_local(
            hyper::server::conn::http1::Builder::new()
                .serve_connection(TokioIo::new(stream), service)
                .with_upgrades(),
        );
    }
}
