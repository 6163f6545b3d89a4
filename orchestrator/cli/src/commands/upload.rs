//! `aenv upload`: one tar stream, whether of a file or of a tree.

use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use clap::Args;
use tokio_util::io::{ReaderStream, SyncIoBridge};
use walkdir::WalkDir;

use super::transfer::{copied_name, progress};
use super::{keeping_alive, running_sandbox};
use crate::client::{Api, Guest, Refusal, streamed_body};
use crate::output;

const CHUNK_BYTES: usize = 256 << 10;

#[derive(Args)]
pub struct Upload {
    /// The sandbox's ID
    sandbox: String,
    /// What to copy; DIR/. copies a directory's contents
    local: String,
    /// Its new path, or a directory to put it in: one that exists, or ends in a slash
    remote: String,
    /// Who owns the copy, and whose home relative paths start at [default: the template's account]
    #[arg(short, long)]
    user: Option<String>,
}

struct Item {
    source: PathBuf,
    name: PathBuf,
    bytes: u64,
}

impl Upload {
    pub async fn run(self, api: &Api) -> Result<()> {
        let source =
            std::fs::canonicalize(&self.local).with_context(|| format!("cannot read {}", self.local))?;
        let sandbox = running_sandbox(api, &self.sandbox).await?;
        keeping_alive(api, &sandbox, self.copy(&api.guest(&sandbox, self.user.clone()), &source)).await
    }

    async fn copy(&self, guest: &Guest, source: &Path) -> Result<()> {
        let (directory, name) = self.destination(guest).await?;
        let items = gather(source, Path::new(name))?;
        let (count, bytes) = (items.len(), items.iter().map(|item| item.bytes).sum());
        let bar = progress(Some(bytes));
        let (reader, writer) = tokio::io::duplex(CHUNK_BYTES);
        let writer =
            std::io::BufWriter::with_capacity(CHUNK_BYTES, bar.wrap_write(SyncIoBridge::new(writer)));
        let packing = tokio::task::spawn_blocking(move || pack(&items, writer));
        let sent = guest
            .write_archive(directory, streamed_body(ReaderStream::with_capacity(reader, CHUNK_BYTES)))
            .await;
        // A file that we could not read explains a refusal; a packer that lost its reader does not.
        if sent.is_ok() || packing.is_finished() {
            match packing.await? {
                Err(error)
                    if error.downcast_ref().map(std::io::Error::kind)
                        == Some(std::io::ErrorKind::BrokenPipe) => {}
                packed => packed?,
            }
        }
        sent?;
        bar.finish_and_clear();
        let noun = if count == 1 { "entry" } else { "entries" };
        output::tell(format!(
            "Uploaded {count} {noun}, {}, to {}.",
            output::bytes(bytes),
            Path::new(directory).join(name).display()
        ));
        Ok(())
    }

    /// The directory to unpack in, and the copy's name there, which is empty for a directory's contents.
    async fn destination(&self, guest: &Guest) -> Result<(&str, &str)> {
        let Some(local_name) = copied_name(&self.local) else { return Ok((&self.remote, "")) };
        let is_directory = self.remote.ends_with('/')
            || match guest.stat(&self.remote).await {
                Err(error) if Refusal::is_not_found(&error) => false,
                found => found?.is_directory(),
            };
        Ok(match self.remote.rsplit_once('/') {
            _ if is_directory => (&self.remote, local_name),
            Some(("", name)) => ("/", name),
            Some(split) => split,
            None => (".", &self.remote),
        })
    }
}

fn gather(source: &Path, name: &Path) -> Result<Vec<Item>> {
    let mut items = Vec::new();
    for entry in WalkDir::new(source).min_depth(name.as_os_str().is_empty().into()).sort_by_file_name() {
        let entry = entry?;
        let kind = entry.file_type();
        if !(kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            output::tell(format!("Skipping {}: it is a socket, a FIFO or a device.", entry.path().display()));
            continue;
        }
        let name = name.components().chain(entry.path().strip_prefix(source)?.components()).collect();
        let bytes = if kind.is_file() { entry.metadata()?.len() } else { 0 };
        items.push(Item { name, bytes, source: entry.into_path() });
    }
    Ok(items)
}

fn pack(items: &[Item], writer: impl Write) -> Result<()> {
    let mut archive = tar::Builder::new(writer);
    archive.follow_symlinks(false);
    for Item { source, name, .. } in items {
        archive
            .append_path_with_name(source, name)
            .with_context(|| format!("cannot send {}", source.display()))?;
    }
    Ok(archive.into_inner()?.flush()?)
}
