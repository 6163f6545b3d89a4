//! A rewind in place: the guest becomes a snapshot of the same boot, and keeps every page that has not changed.
//!
//! Memory comes first, then the dirty log, then the vCPUs and devices, whose own writes to memory must be logged.
//! From the first of these steps until the last has succeeded, the guest cannot run.

use std::fs::File;

use aenv_overlaybd::{Checked, Checksums, Source};
use aenv_vmm_protocol::{Changed, Descriptors, Fd, MOST_CHANGED_RUNS, Mapping, Patch, Rewind};

use crate::capture::Capturer;
use crate::devices::DriveFiles;
use crate::error::{Context, Error};
use crate::memory::{Changes, Ram};
use crate::vm::Vm;

/// Small enough to stay in the processor's cache between being read, checked and copied.
const CHUNK: u64 = 128 << 10;

pub fn begin(vm: &mut Vm, capturer: &mut Capturer, previous_kept: bool) -> Result<Changed, Error> {
    vm.freeze();
    let changes = capturer.changes(vm, previous_kept)?.index();
    let pages =
        Some([changes.written, changes.freed].concat()).filter(|runs| runs.len() <= MOST_CHANGED_RUNS);
    Ok(Changed { pages, drives: vm.devices()?.written_drives() })
}

pub fn finish(
    vm: &mut Vm,
    capturer: &mut Capturer,
    request: Rewind,
    fds: &mut Descriptors,
) -> Result<(), Error> {
    let layers = request.layers.iter().enumerate().map(|(position, layer)| open(position, *layer, fds));
    let layers = layers.collect::<Result<Vec<_>, _>>()?;
    let drives =
        request.drives.iter().map(|drive| drive.as_ref().map(|it| DriveFiles::take(it, fds)).transpose());
    let drives = drives.collect::<Result<Vec<_>, _>>()?;
    vm.rewind(&request.state, drives, request.has_shadow_paging, |vm| {
        let mut buffer = Vec::new();
        request
            .patches
            .iter()
            .try_for_each(|patch| apply(&vm.ram, capturer.uncaptured(), *patch, &layers, &mut buffer))?;
        capturer.forget_changes(vm);
        Ok(())
    })
}

fn open(
    position: usize,
    (layer, checksums): (Fd, Option<Fd>),
    fds: &mut Descriptors,
) -> Result<Box<dyn Source>, Error> {
    let layer: File = fds.take(layer)?;
    let Some(checksums) = checksums else { return Ok(Box::new(layer)) };
    let checked = Checked::new(layer, Checksums(fds.take(checksums)?));
    Ok(Box::new(checked.map_err(|source| Error::MemoryLayer { position, source })?))
}

fn apply(
    ram: &Ram,
    changes: &Changes,
    patch: Patch,
    layers: &[Box<dyn Source>],
    buffer: &mut Vec<u8>,
) -> Result<(), Error> {
    const ACTION: &str = "put a page back";
    let Patch(Mapping(offset, len, source), is_as_started) = patch;
    if is_as_started && ram.revert(offset, len).context(ACTION)? {
        return Ok(());
    }
    let Some((position, start)) = source else { return ram.zero(offset, len).context(ACTION) };
    let layer = layers.get(position).ok_or(Error::BadRequest("a patch names no layer"))?;
    for done in (0..len).step_by(CHUNK as usize) {
        let (at, len) = (offset + done, CHUNK.min(len - done));
        let read = |into: &mut [u8]| {
            layer.read_into(into, start + done).map_err(|source| Error::MemoryLayer { position, source })
        };
        if changes.has_written(at, len) {
            // These pages are the guest's own already.
            ram.change(at, len, read).context(ACTION)??;
        } else {
            buffer.resize(len as usize, 0);
            read(buffer).and_then(|()| ram.overwrite(at, buffer).context(ACTION))?;
        }
    }
    Ok(())
}
