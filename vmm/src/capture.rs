//! A capture: freeze the guest, put what changed into new layers, and let it run on.
//!
//! No change is ever forgotten. A page counts as changed until the next request says that
//! the server kept the layer that holds it. A disk's sealed upper stays in its stack whatever
//! happens to the rest of the capture.

use std::fs::File;
use std::os::fd::OwnedFd;

use aenv_seccomp::{Filter, Role};
use aenv_vmm_protocol::{
    Capture, Captured, Descriptors, Frozen, LayerKind, PAGE, PageRun, pagemap, side_channel,
};

use crate::devices::UpperFiles;
use crate::error::{Context, Error};
use crate::memory::{Changes, DirtyLog, LayerCopy, Paging, Writer};
use crate::vm::Vm;

/// Up to here, copying while the guest stands still is quicker than forking a writer.
const LARGEST_FROZEN_COPY_BYTES: u64 = 2 << 20;
/// Beyond this many runs, mapping them one by one costs each child more than waiting for the layer.
const MOST_EARLY_RUNS: usize = 4096;

pub struct Capturer {
    log: DirtyLog,
    /// What has changed and is in no layer.
    uncaptured: Changes,
    /// What went into the last layer, which the server may not have kept.
    unconfirmed: Changes,
    writer: Option<Writer>,
    writer_filter: Filter,
}

impl Capturer {
    pub fn new() -> Result<Self, Error> {
        let (log, uncaptured, unconfirmed) = Default::default();
        Ok(Self { log, uncaptured, unconfirmed, writer: None, writer_filter: Filter::new(Role::Writer)? })
    }

    pub fn wait_for_writer(&mut self) {
        if let Some(writer) = self.writer.take() {
            writer.wait();
        }
    }

    /// Adds what the guest has changed to `uncaptured`.
    fn collect(&mut self, vm: &mut Vm) -> Result<(), Error> {
        if vm.pagemap.is_some() {
            vm.while_frozen(|vm| self.begin_log(vm))?;
        }
        self.log.collect(&mut self.uncaptured, &vm.ram, vm.platform.vm())
    }

    /// A guest that was booted began with zeros, so what it has written is in those of its pages that are not.
    fn begin_log(&mut self, vm: &mut Vm) -> Result<(), Error> {
        const ACTION: &str = "find the pages that the guest has written";
        let Some(file) = &vm.pagemap else { return Ok(()) };
        vm.platform.log_writes(true)?;
        for run in pagemap::private_runs(file, vm.ram.address() as u64, vm.ram.bytes()).context(ACTION)? {
            let note = |bytes: &mut [u8]| {
                let pages = (run.0..).zip(bytes.chunks(PAGE as usize));
                let written = pages.filter(|(_, page)| **page != [0; PAGE as usize]);
                self.uncaptured.add_written(written.map(|(number, _)| number));
            };
            vm.ram.change(run.offset(), run.bytes(), note).context(ACTION)?;
        }
        vm.pagemap = None;
        Ok(())
    }

    pub fn written_so_far(&mut self, vm: &mut Vm) -> Result<Vec<PageRun>, Error> {
        self.collect(vm)?;
        Ok(self.uncaptured.index().written)
    }

    fn confirm(&mut self, previous_kept: bool) {
        let unconfirmed = std::mem::take(&mut self.unconfirmed);
        if !previous_kept {
            self.uncaptured.absorb(&unconfirmed);
        }
    }

    /// The pages of a frozen guest that are in no layer which the server has kept.
    pub fn changes(&mut self, vm: &mut Vm, previous_kept: bool) -> Result<&Changes, Error> {
        self.confirm(previous_kept);
        self.collect(vm)?;
        Ok(&self.uncaptured)
    }

    pub fn uncaptured(&self) -> &Changes {
        &self.uncaptured
    }

    /// Takes note that all those pages have been put back.
    pub fn forget_changes(&mut self, vm: &Vm) {
        self.log.restart(&std::mem::take(&mut self.uncaptured), &vm.ram, vm.platform.vm());
    }

    pub fn capture(
        &mut self,
        vm: &mut Vm,
        request: Capture,
        fds: &mut Descriptors,
    ) -> Result<Captured, Error> {
        let mut memory = None;
        if let Some(target) = request.memory {
            self.confirm(target.previous_kept);
            memory =
                Some((fds.take(target.layer)?, fds.take(target.channel)?, target.kind, target.is_for_fork));
        }
        let uppers = request.next_uppers.iter().map(|upper| UpperFiles::take(upper, fds));
        let uppers = uppers.collect::<Result<Vec<_>, _>>()?;
        self.wait_for_writer();

        vm.freeze();
        let mut sealed = Vec::new();
        let frozen =
            vm.devices().and_then(|devices| devices.seal_drives(uppers, &mut sealed)).and_then(|()| {
                match memory {
                    Some((layer, channel, kind, is_for_fork)) => {
                        self.copy_out(vm, layer, channel, kind, is_for_fork, request.resume)
                    }
                    None => Ok(Frozen::default()),
                }
            });
        if request.resume || frozen.is_err() {
            vm.thaw();
        }
        Ok(Captured { sealed, frozen: frozen.map_err(|error| error.to_string()) })
    }

    fn copy_out(
        &mut self,
        vm: &mut Vm,
        layer: File,
        channel: OwnedFd,
        kind: LayerKind,
        is_for_fork: bool,
        in_background: bool,
    ) -> Result<Frozen, Error> {
        let state = vm.save()?.encode()?;
        self.collect(vm)?;
        if is_for_fork {
            self.uncaptured.join_runs(MOST_EARLY_RUNS);
        }
        let index = self.uncaptured.index();
        let paging = match kind {
            LayerKind::InMemory if in_background => Paging::HugeAndAligned,
            LayerKind::InMemory => Paging::Huge,
            LayerKind::Early | LayerKind::OnDisk => Paging::Small,
        };
        let mut copy = LayerCopy::new(&vm.ram, &index, layer, paging).context("start the memory layer")?;
        if in_background && copy.pages() * PAGE > LARGEST_FROZEN_COPY_BYTES {
            // A host that refuses the fork, for want of memory or tasks, gets a frozen copy.
            self.writer = Writer::fork(&vm.ram, &mut copy, &channel, &self.writer_filter).ok();
        }
        if self.writer.is_none() {
            copy.run(|_| Ok(())).context("write the memory layer")?;
            drop(copy);
            side_channel::report_copy(&channel, &Ok(())).context("report the memory layer")?;
        } else {
            // The server may seal the layer as soon as the writer is done.
            drop(copy);
        }
        self.log.restart(&self.uncaptured, &vm.ram, vm.platform.vm());
        self.unconfirmed = std::mem::take(&mut self.uncaptured);
        let is_mappable = self.writer.is_some()
            && kind == LayerKind::Early
            && index.written.len() + index.freed.len() <= MOST_EARLY_RUNS;
        Ok(Frozen { state, early_index: is_mappable.then_some(index) })
    }
}
