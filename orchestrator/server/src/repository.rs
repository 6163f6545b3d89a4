//! The repository's settings, and its upkeep.

use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use aenv_common::blocking;
use aenv_common::units::{mebibytes, seconds, some_seconds};
use aenv_sandbox::Node;
use aenv_store::{CacheConfig, RemoteConfig, Store};
use anyhow::{Context, Result, bail};
use clap::Args;

const TIDY_INTERVAL: Duration = Duration::from_secs(30);
/// A repository that is down does not keep the node from starting. It is checked before the first upload.
const CHECK_TIMEOUT: Duration = Duration::from_secs(5);

#[derive(Args)]
pub struct RepositorySettings {
    /// Where captures outlive the node: a directory, or s3://BUCKET/PREFIX [default: repository/ in the data directory]
    #[arg(long, env = "AENV_REPOSITORY", value_name = "DIR|URL")]
    repository: Option<String>,
    /// The most room for the parts of remote layers that have been read
    #[arg(long, env = "AENV_CACHE_SIZE", value_name = "SIZE", default_value = "20G", value_parser = mebibytes)]
    cache_size: u32,
    /// The most room for whole local layers that are in the repository too
    #[arg(long, env = "AENV_LAYERS_SIZE", value_name = "SIZE", default_value = "50G", value_parser = mebibytes)]
    layers_size: u32,
    /// How long a read, or a request with wait=stored, waits for a repository or a registry that keeps failing
    #[arg(long, env = "AENV_FETCH_TIMEOUT", value_name = "TIME", default_value_t = 60, value_parser = some_seconds)]
    fetch_timeout: u32,
    /// How long after a capture its upload begins, unless a client waits for it
    #[arg(long, env = "AENV_UPLOAD_DELAY", value_name = "TIME", default_value_t = 5, value_parser = seconds)]
    upload_delay: u32,
    /// How often the node collects the repository's garbage; 0 for never
    #[arg(long, env = "AENV_GC_INTERVAL", value_name = "TIME", default_value_t = 3600, value_parser = seconds)]
    gc_interval: u32,
}

impl RepositorySettings {
    fn chosen(&self) -> Option<&str> {
        self.repository.as_deref().filter(|location| !location.trim().is_empty())
    }

    pub fn is_chosen(&self) -> bool {
        self.chosen().is_some()
    }

    pub fn config(&self, data_dir: &Path, node: String) -> Result<RemoteConfig> {
        let default = data_dir.join("repository");
        let repository = aenv_storage::repository(self.chosen().unwrap_or(&default.to_string_lossy()))
            .context("--repository")?;
        Ok(RemoteConfig {
            origins: aenv_storage::origins(repository.clone(), data_dir.join("store")),
            repository,
            node,
            cache: CacheConfig {
                dir: std::path::absolute(data_dir.join("cache"))?,
                bytes: u64::from(self.cache_size) << 20,
                deadline: Duration::from_secs(self.fetch_timeout.into()),
            },
            layers_bytes: u64::from(self.layers_size) << 20,
            upload_delay: Duration::from_secs(self.upload_delay.into()),
        })
    }

    pub fn can_be_shared(&self) -> bool {
        self.chosen().is_some_and(aenv_storage::can_be_shared)
    }

    /// Refuses a repository that would lose what it is given.
    pub async fn check(&self, store: &Store) -> Result<()> {
        let Some(location) = self.chosen().map(str::trim) else { return Ok(()) };
        // A store that has used a repository takes no other for it.
        if !location.contains("://")
            && !store.is_bound()
            && let Some(dir) = crate::mount_point::missing_below(&std::path::absolute(location)?)
        {
            let dir = dir.display();
            bail!(
                "--repository: is a file system missing on {dir}? Mount it; or, for a new repository, create {location}"
            );
        }
        let (store, (report, outcome)) = (store.clone(), tokio::sync::oneshot::channel());
        std::thread::spawn(move || report.send(store.repository_identity()));
        match tokio::time::timeout(CHECK_TIMEOUT, outcome).await {
            Ok(Ok(Err(aenv_store::Error::Repository(error)))) if is_unsupported(&error) => {
                Err(error).context("--repository")
            }
            Ok(Ok(Err(error))) => {
                tracing::warn!("the repository cannot be used yet: {error}");
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// Keeps the local layers within their bound, and the repository free of garbage.
    pub fn keep_up(&self, store: &Store) {
        tokio::spawn(every(TIDY_INTERVAL, "release holds", store.clone(), |store| {
            store.evict();
            store.release_holds()
        }));
        if self.gc_interval > 0 {
            let interval = Duration::from_secs(self.gc_interval.into());
            tokio::spawn(every(interval, "collect garbage", store.clone(), |store| {
                store.collect(false, None).map(drop)
            }));
        }
    }

    /// A node that stops may never come back. The default repository would not outlive it anyway.
    pub async fn finish_uploads(&self, node: &Node) {
        if self.is_chosen()
            && let Err(error) = node.catalog().wait_all_stored().await
        {
            tracing::error!("some captures stay on this node alone until it starts again: {error}");
        }
    }
}

fn is_unsupported(error: &aenv_repo::Error) -> bool {
    matches!(error, aenv_repo::Error::Io { cause, .. } if cause.kind() == ErrorKind::Unsupported)
}

async fn every(interval: Duration, what: &str, store: Store, chore: fn(&Store) -> aenv_store::Result<()>) {
    loop {
        tokio::time::sleep(interval).await;
        let store = store.clone();
        if let Err(error) = blocking(move || chore(&store)).await {
            tracing::warn!("cannot {what}: {error}");
        }
    }
}
