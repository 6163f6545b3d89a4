//! Bringing a data directory of release 0.1.0 into the catalog.
//!
//! That release kept a record in three files: `KIND/ID.json`, a manifest in the store's folder `snapshots`, and a
//! receipt `stored/KIND/ID.json`. The new files are written beside them. Then, in one step, that folder becomes a
//! file, which says that the catalog counts. So a kill leaves one of the two whole, and the next start goes on.
//!
//! The file also keeps release 0.1.0 from starting here. It would find no manifest, and delete every layer.

use std::collections::{BTreeSet, HashMap};
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use aenv_common::failpoint::reach;
use aenv_common::{create_private_dir, parse_versioned, replace_file, sync_path};
use rustix::fs::{CWD, RenameFlags, renameat_with};
use serde::Deserialize;
use serde_json::value::{RawValue, to_raw_value};

use crate::error::{Error, Result};
use crate::record_file::{Head, RecordFile, RecordKind, Replication, Version};

const MARKER: &[u8] = b"This node's records are in the folder catalog of its data directory.\n";

#[derive(Deserialize)]
struct OldFile<T> {
    #[serde(default)]
    head: OldHead,
    record: T,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct OldHead {
    revision: u64,
    epoch: u64,
    /// Which of the ID's manifests is the record's.
    generation: u64,
    filing: Replication,
}

#[derive(Deserialize)]
struct Receipt {
    #[serde(default)]
    epoch: u64,
    revision: u64,
    is_confirmed: bool,
}

/// Sees that the catalog's directory is there and counts, and gives it.
pub fn prepare(data_dir: &Path, store_dir: &Path) -> Result<PathBuf> {
    let (dir, manifests, leftover) =
        (data_dir.join("catalog"), store_dir.join("snapshots"), store_dir.join("snapshots.old"));
    if !manifests.is_file() {
        migrate(data_dir, &dir, &manifests, &leftover).map_err(Error::file(&dir))?;
    }
    if leftover.exists() {
        // The leftover goes last, since it says that the others may be there.
        let folders = RecordKind::ALL.map(RecordKind::folder).into_iter().chain(["stored"]);
        for old in folders.map(|folder| data_dir.join(folder)).chain([leftover]) {
            reach("catalog.write");
            remove_tree(&old).map_err(Error::file(&old))?;
        }
    }
    Ok(dir)
}

fn remove_tree(path: &Path) -> io::Result<()> {
    match fs::symlink_metadata(path) {
        Ok(found) if found.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}

fn migrate(data_dir: &Path, dir: &Path, manifests: &Path, leftover: &Path) -> io::Result<()> {
    let is_old = manifests.is_dir();
    if is_old {
        // What an earlier attempt wrote is out of date if the older release has run since.
        remove_tree(dir)?;
        let mut by_key = manifests_by_key(manifests)?;
        RecordKind::ALL.into_iter().try_for_each(|kind| convert_all(data_dir, dir, kind, &mut by_key))?;
    }
    create_private_dir(dir)?;
    replace_file(&leftover.with_extension("draft"), leftover, MARKER, true)?;
    if is_old {
        rustix::fs::syncfs(File::open(dir)?)?
    } else {
        sync_path(data_dir)?
    }
    reach("catalog.write");
    renameat_with(
        CWD,
        leftover,
        CWD,
        manifests,
        if is_old { RenameFlags::EXCHANGE } else { RenameFlags::empty() },
    )?;
    sync_path(&manifests.with_file_name("."))
}

/// The names in a folder that end in `suffix`, without it.
fn stems(dir: &Path, suffix: &str) -> io::Result<Vec<String>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?.collect::<io::Result<Vec<_>>>()?,
    };
    Ok(entries
        .iter()
        .filter_map(|entry| Some(entry.file_name().to_str()?.strip_suffix(suffix)?.into()))
        .collect())
}

/// For each `KIND-ID`, its manifests by their generations.
type Manifests = HashMap<String, Vec<(u64, PathBuf)>>;

fn manifests_by_key(dir: &Path) -> io::Result<Manifests> {
    let mut by_key = Manifests::new();
    for stem in stems(dir, ".snapshot")? {
        let (key, generation) = stem.split_once("%2E").unwrap_or((&stem, "0"));
        let found = (generation.parse().unwrap_or(0), dir.join(format!("{stem}.snapshot")));
        by_key.entry(key.to_owned()).or_default().push(found);
    }
    Ok(by_key)
}

fn read_if_there(path: &Path) -> io::Result<Option<Vec<u8>>> {
    match fs::read(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        read => read.map(Some).map_err(|error| io::Error::other(format!("{}: {error}", path.display()))),
    }
}

fn convert_all(data_dir: &Path, dir: &Path, kind: RecordKind, manifests: &mut Manifests) -> io::Result<()> {
    let folder = kind.folder();
    let (records, receipts, dir) =
        (data_dir.join(folder), data_dir.join("stored").join(folder), dir.join(folder));
    create_private_dir(&dir)?;
    for id in BTreeSet::from_iter([stems(&records, ".json")?, stems(&receipts, ".json")?].concat()) {
        reach("catalog.write");
        if id == ".restored" {
            fs::write(dir.join("restored"), [])?;
            continue;
        }
        let (record, receipt) = (records.join(format!("{id}.json")), receipts.join(format!("{id}.json")));
        let (record, manifests) = (read_if_there(&record)?, manifests.remove(&format!("{folder}-{id}")));
        let path = dir.join(format!("{id}.{}", if record.is_some() { "record" } else { "deleted" }));
        let file =
            convert(record.as_deref(), read_if_there(&receipt)?.as_deref(), manifests.unwrap_or_default())?;
        replace_file(&path.with_extension("draft"), &path, &file.encode()?, false)?;
    }
    Ok(())
}

/// A record that cannot be read stays one: its text is kept as a string, with its latest manifest.
fn convert(
    record: Option<&[u8]>,
    receipt: Option<&[u8]>,
    manifests: Vec<(u64, PathBuf)>,
) -> io::Result<RecordFile> {
    let (old, record) = match record.and_then(|json| parse_versioned::<OldFile<Box<RawValue>>>(json, 1).ok())
    {
        Some(OldFile { head, record }) => (Some(head), record),
        None => (None, to_raw_value(&record.map(String::from_utf8_lossy))?),
    };
    let is_its_own = |generation: u64| old.as_ref().is_none_or(|old| old.generation == generation);
    let manifest = manifests.into_iter().filter(|(generation, _)| is_its_own(*generation)).max();
    let manifest = manifest.map(|(_, path)| read_if_there(&path)).transpose()?.flatten().unwrap_or_default();

    let OldHead { revision, epoch, filing, .. } = old.unwrap_or_default();
    let mut head = Head { version: Version { epoch, revision }, replication: filing, ..Head::default() };
    if let Some(json) = receipt {
        let receipt = parse_versioned::<OldFile<Receipt>>(json, 1).ok().map(|file| file.record);
        let sent =
            receipt.as_ref().map(|receipt| Version { epoch: receipt.epoch, revision: receipt.revision });
        head.sent = sent.or(Some(if revision == 0 { Version::UNKNOWN } else { head.version }));
        head.is_stored = receipt.is_some_and(|receipt| receipt.is_confirmed) && sent == Some(head.version);
    }
    Ok(RecordFile { head, record, manifest })
}
