//! The work that is measured. Each function makes an input of `count` things, which is not measured.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, BufWriter};
use std::path::{Path, PathBuf};

use aenv_build::Dockerfile;
use aenv_catalog::Catalog;
use aenv_image::{Archive, MAX_DISK_BYTES};
use aenv_overlaybd::{DiskMap, Layer, LayerWriter, SECTOR, Stack};
use aenv_store::{MemoryBacking, Snapshot, Store, StoreConfig};
use aenv_types::{Time, check_variables, new_id};
use anyhow::{Result, anyhow, ensure};
use serde_json::{Value, json};

use super::Work;

/// Small files, so many in each directory.
fn archive(scratch: &Path, count: usize, in_each: usize) -> Result<PathBuf> {
    let path = scratch.join("files.tar");
    let (mut tar, mut header) =
        (tar::Builder::new(BufWriter::new(File::create(&path)?)), tar::Header::new_gnu());
    header.set_size(5);
    for number in 0..count {
        let name = format!("usr/lib/package-{}/module-{number}.py", number / in_each);
        tar.append_data(&mut header, name, &b"pass\n"[..])?;
    }
    tar.into_inner()?.into_inner()?;
    Ok(path)
}

fn convert(path: PathBuf, count: usize) -> Work {
    Box::new(move || {
        let (files, out) =
            (BufReader::new(File::open(&path)?), tempfile::tempfile_in(path.with_file_name(""))?);
        aenv_image::apply_layer(&Stack::new(Vec::new())?, files, &out, MAX_DISK_BYTES)?;
        ensure!(Layer::open_plain(out)?.index().data_bytes() > count as u64 * 4096, "files are missing");
        Ok(())
    })
}

pub fn files(scratch: &Path, count: usize) -> Result<Work> {
    Ok(convert(archive(scratch, count, 20)?, count))
}

pub fn one_directory(scratch: &Path, count: usize) -> Result<Work> {
    Ok(convert(archive(scratch, count, count)?, count))
}

/// What a COPY does with a wildcard that matches every file.
pub fn context(scratch: &Path, count: usize) -> Result<Work> {
    let path = archive(scratch, count, 20)?;
    Ok(Box::new(move || {
        let archive = Archive::open(File::open(&path)?)?;
        let found = archive.members().iter().filter_map(|member| archive.find(&member.path));
        ensure!(found.count() == count, "files are missing");
        Ok(())
    }))
}

/// Opens and maps a stack whose layers' extents lie between one another.
fn stack(scratch: &Path, layers: usize, extents: usize) -> Result<Work> {
    let (size, paths) = (
        (2 * layers * extents) as u64 * SECTOR,
        Vec::from_iter((0..layers).map(|layer| scratch.join(layer.to_string()))),
    );
    for (layer, path) in paths.iter().enumerate() {
        let file = File::create(path)?;
        let mut writer = LayerWriter::new(&file, size)?;
        for extent in 0..extents {
            writer.write(2 * (extent * layers + layer) as u64 * SECTOR, &[1; SECTOR as usize])?;
        }
        writer.seal()?;
    }
    Ok(Box::new(move || {
        let opened =
            paths.iter().map(|path| Ok(Layer::open_plain(File::open(path)?)?)).collect::<Result<Vec<_>>>()?;
        let map = DiskMap::new(size, &Vec::from_iter(opened.iter().map(Layer::index)));
        ensure!(map.resolve(0, size).len() == 2 * layers * extents, "extents are missing");
        Ok(())
    }))
}

pub fn extents(scratch: &Path, count: usize) -> Result<Work> {
    stack(scratch, 1, count)
}

pub fn layers(scratch: &Path, count: usize) -> Result<Work> {
    stack(scratch, count, 1000)
}

pub fn dockerfile(_: &Path, count: usize) -> Result<Work> {
    let arguments = (0..count / 4).map(|number| format!("ARG V{number}=1.{number}\n"));
    let steps = (0..count / 4).map(|number| {
        format!("ARG V{number}\nENV P{number}=/opt/${{V{number}%.*}}\nRUN make -C $P{number} \\\n install\n")
    });
    let file = Dockerfile {
        text: arguments.chain(["FROM base\n".into()]).chain(steps).collect(),
        ..Default::default()
    };
    Ok(Box::new(move || Ok(file.plan().map(drop)?)))
}

/// Reads, checks and stores a create's variables.
pub fn variables(_: &Path, count: usize) -> Result<Work> {
    let body =
        Value::from_iter((0..count).map(|number| (format!("NAME_{number}"), "x".repeat(100)))).to_string();
    Ok(Box::new(move || {
        let variables: BTreeMap<String, String> =
            aenv_api::parse_json(body.as_bytes()).map_err(|error| anyhow!(error.message))?;
        check_variables(&variables).map_err(anyhow::Error::msg)?;
        ensure!(serde_json::to_vec(&variables)?.len() == body.len(), "variables are missing");
        Ok(())
    }))
}

/// Picks the first page out of all sandboxes.
pub fn page(_: &Path, count: usize) -> Result<Work> {
    let time = |number: usize| Time::from_timestamp_nanos((number * 7919 % count) as i64 * 1000);
    let sandboxes = Vec::from_iter((0..count).map(|number| (time(number), new_id())));
    let paging: aenv_api::Paging = serde_json::from_value(json!({}))?;
    Ok(Box::new(move || {
        let page = paging.respond(sandboxes.iter().collect(), |(time, id)| (*time, id), |(_, id)| id.clone());
        ensure!(page.is_ok_and(|page| page.headers().contains_key("x-next-token")), "there is no next page");
        Ok(())
    }))
}

/// Loads snapshots that are tags of one name, as a run's checkpoints are, and finds each one's name.
pub fn snapshots(scratch: &Path, count: usize) -> Result<Work> {
    let (data_dir, runtime) =
        (scratch.to_owned(), tokio::runtime::Builder::new_current_thread().enable_all().build()?);
    let config = StoreConfig {
        dir: scratch.join("store"),
        memory_backing: MemoryBacking::Files,
        storage_binary: "".into(),
    };
    let store = Store::open(config)?;
    let open = move || Ok::<_, anyhow::Error>(Catalog::open::<()>(&data_dir, store.clone(), None)?.0);
    runtime.block_on(async {
        let catalog = open()?;
        for _ in 0..count {
            crate::catalog::add_step(&catalog, None, Snapshot::of_disks(1, 0, Vec::new())).await?;
        }
        anyhow::Ok(())
    })?;
    Ok(Box::new(move || {
        let _context = runtime.enter();
        let snapshots = open()?.snapshots.clone();
        let named =
            snapshots.entries().iter().filter_map(|entry| snapshots.current_name(&entry.record)).count();
        ensure!(named == count, "{named} of {count} snapshots have their names");
        Ok(())
    }))
}
