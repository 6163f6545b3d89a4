//! Starting machines: by a cold boot, or from where another stood.
//!
//! A start that is dropped or fails leaves nothing behind: its VMM is killed and its uppers removed.

use std::collections::BTreeMap;
use std::fs::File;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use aenv_common::lock;
use aenv_jailer::Jailer;
use aenv_store::{Layer, MemoryMap, Snapshot, Stack, Store, UpperChain, WorkingSet};
use aenv_vmm_protocol::{Backends, Boot, Cpu, Descriptors, IoLimits, Request, Shape};
use serde::de::DeserializeOwned;
use tokio::io::Interest;

use crate::adoption::Candidate;
use crate::error::Context;
use crate::fork_point::{EarlyLayer, MemoryCopy};
use crate::layer_stack::LayerStack;
use crate::machine::{Disk, Unsettled, open_lower};
use crate::mapping::map_request;
use crate::pool::Pool;
use crate::repairer::Repairer;
use crate::userfaultfd::Userfaultfd;
use crate::vmm::{Vmm, stored_fd};
use crate::vmm_files::VmmDir;
use crate::{Error, ForkPoint, Machine, Survivor, adoption, opening, working_set};

/// A guest that starts on a deep stack has it compacted only after this long: many end sooner, uncaptured.
const SHORT_LIFE: Duration = Duration::from_secs(1);

/// What all of a node's machines have in common.
pub struct HostConfig {
    /// The `aenv-vmm` program.
    pub vmm_binary: PathBuf,
    /// Where layers are kept.
    pub store: Store,
    /// A name, this node's alone, for the cgroup that holds its jailed VMMs. Without one they run
    /// under seccomp only.
    pub jail: Option<String>,
}

/// A guest to boot.
#[derive(Clone, Debug)]
pub struct BootSpec {
    /// An ELF kernel.
    pub kernel: PathBuf,
    /// Its initramfs.
    pub initramfs: Option<PathBuf>,
    /// Kernel arguments besides those that the machine needs.
    pub extra_cmdline: String,
    /// What it is offered, if that is to be less than [`Host::cpu`].
    pub cpu: Option<Cpu>,
    /// How many vCPUs it has.
    pub vcpus: u8,
    /// How much RAM it has, in whole MiB.
    pub memory_bytes: u64,
    /// Its disks, the root first.
    pub disks: Vec<Stack>,
    /// A read-only disk with the kernel's modules. Captures of its memory keep it.
    pub modules: Option<Layer>,
}

/// What belongs to one run of a guest, and to no snapshot.
#[derive(Debug, Default)]
pub struct Attachments {
    /// A non-blocking tap with `IFF_VNET_HDR | IFF_NO_PI`. Only a guest that was booted with one has a
    /// network device.
    pub tap: Option<OwnedFd>,
    /// Bounds on its I/O.
    pub limits: IoLimits,
    /// A descriptor for the VMM to hold for the next server; see [`Survivor::stored_fd`].
    pub stored_fd: Option<OwnedFd>,
    /// By their positions, the disks whose flushes are durable, and where their uppers are kept.
    pub chains: BTreeMap<usize, UpperChain>,
}

/// Starts machines. Clones are cheap, and share one warm pool.
#[derive(Clone)]
pub struct Host {
    store: Store,
    pool: Arc<Pool>,
    /// An earlier server's VMMs, until they are adopted.
    found: Arc<Mutex<Vec<Candidate>>>,
}

fn shape(vcpus: u8, memory_bytes: u64, disks: &[Stack]) -> Shape {
    Shape { vcpus, memory_bytes, drives: u8::try_from(disks.len()).unwrap_or(u8::MAX) }
}

fn open(what: &'static str, path: &Path) -> Result<File, Error> {
    File::open(path).map_err(|source| Error::Open { what, path: path.into(), source })
}

impl Host {
    /// Finds the VMM program, and prepares the jail.
    pub fn new(config: HostConfig) -> Result<Self, Error> {
        Self::open(config, None)
    }

    /// A host whose machines can outlive this process, by files in `dir`. Call [`Self::adopt`] next.
    pub fn lasting(config: HostConfig, dir: &Path) -> Result<Self, Error> {
        let vmm_dir = VmmDir::open(dir).map_err(|source| Error::Open {
            what: "the directory",
            path: dir.into(),
            source,
        })?;
        Self::open(config, Some(vmm_dir))
    }

    fn open(config: HostConfig, vmm_dir: Option<Arc<VmmDir>>) -> Result<Self, Error> {
        let found = vmm_dir.as_deref().map(adoption::search).transpose()?.unwrap_or_default();
        let pids: Vec<_> = found.iter().map(|(vmm, _)| vmm.pid).collect();
        let jailer = match &config.jail {
            Some(node) => Jailer::jailed(&config.vmm_binary, node, &pids)?,
            None => Jailer::unconfined(&config.vmm_binary)?,
        };
        Ok(Self {
            store: config.store,
            pool: Pool::new(Arc::new(jailer), vmm_dir),
            found: Arc::new(found.into()),
        })
    }

    /// Takes over the machines that an earlier process [adoptable](Machine::make_adoptable), and ends its other
    /// VMMs. The store must not have been swept yet. Dropping this kills them all. After an error they all run
    /// on, for the next process: this one must exit without a sweep.
    pub async fn adopt<T: DeserializeOwned + Send + 'static>(&self) -> Result<Vec<Survivor<T>>, Error> {
        let Some(vmm_dir) = &self.pool.vmm_dir else { return Ok(Vec::new()) };
        let found = std::mem::take(&mut *lock(&self.found));
        adoption::adopt_all(found, &self.pool.jailer, vmm_dir, &self.store).await
    }

    /// Keeps `count` VMMs of `shape` ready from now on, and returns once they are.
    pub async fn keep_warm(&self, shape: Shape, count: usize) -> Result<(), Error> {
        self.pool.keep(shape, count).await
    }

    /// How many VMMs are ready now, of all shapes.
    pub fn warm_count(&self) -> usize {
        self.pool.count()
    }

    /// What this host offers guests. It takes a VMM to find out, which is then warm for one of `shape`.
    pub async fn cpu(&self, shape: Shape) -> Result<Cpu, Error> {
        let vmm = self.pool.take(shape, None).await?;
        let cpu = vmm.cpu.clone();
        self.pool.put_back(vmm);
        Ok(cpu)
    }

    /// Boots a kernel. Returns once it runs; see [`Machine::wait_for_guest`].
    pub async fn boot(&self, spec: BootSpec, attachments: Attachments) -> Result<Machine, Error> {
        let kernel = open("the guest kernel", &spec.kernel)?;
        let initramfs = spec.initramfs.map(|path| open("the initramfs", &path)).transpose()?;
        let mut vmm = self.pool.take(shape(spec.vcpus, spec.memory_bytes, &spec.disks), None).await?;
        bound_files(&vmm, &spec.disks, attachments.limits);
        let (disks, backends, mut descriptors) =
            self.open_backends(spec.disks, spec.modules.clone(), attachments).await?;
        let (kernel, initramfs) = (descriptors.add(kernel), initramfs.map(|file| descriptors.add(file)));
        let pagemap = vmm.process.open_pagemap().ok().map(|file| descriptors.add(file));
        let boot =
            Boot { kernel, initramfs, extra_cmdline: spec.extra_cmdline, cpu: spec.cpu, pagemap, backends };
        vmm.call(&Request::Boot(boot), descriptors).await?;
        Ok(Machine { modules: spec.modules, ..self.machine(vmm, Stack::new(), None, disks) })
    }

    /// Starts a machine where a snapshot stood. Returns once it runs.
    pub async fn restore(&self, snapshot: &Snapshot, attachments: Attachments) -> Result<Machine, Error> {
        self.fork(&snapshot.clone().into(), attachments).await
    }

    /// Starts a machine at a fork point, if need be before its memory has been copied.
    pub async fn fork(&self, point: &ForkPoint, attachments: Attachments) -> Result<Machine, Error> {
        let known = &point.known;
        if known.machine_state.is_empty() {
            return Err(Error::NoMemory);
        }
        let copy = point.copy.as_ref();
        // Memory that is still being copied has no map yet, and a VMM can be made meanwhile.
        let whole = if copy.is_none() { Some(self.memory_map(&known.memory).await?) } else { None };
        let mut vmm =
            self.pool.take(shape(known.vcpus, known.memory_bytes, &known.disks), whole.as_ref()).await?;
        let early = copy.and_then(|copy| Some((copy, copy.early_layer()?, vmm.userfaultfd.take()?)));
        let memory = if early.is_some() { known.memory.clone() } else { point.snapshot().await?.memory };
        let map = match whole {
            Some(map) => map,
            None => self.memory_map(&memory).await?,
        };

        // The VMM maps memory while the disks are being opened.
        let must_map = early.is_some() || !vmm.has_mapped(&Arc::downgrade(&map));
        vmm.process.hold(map.clone());
        if must_map {
            let (request, descriptors) = map_request(&map, early.as_ref().map(|(_, layer, _)| &**layer))?;
            vmm.send(&request, descriptors).await?;
        }
        bound_files(&vmm, &known.disks, attachments.limits);
        let (disks, mut backends, mut descriptors) =
            self.open_backends(known.disks.clone(), known.modules.clone(), attachments).await?;
        if let Some((_, layer, _)) = early.as_ref().filter(|_| vmm.log.is_some()) {
            let file = layer.file.try_clone().context("share a memory layer")?;
            backends.stored_fds.insert(stored_fd::EARLY_LAYER.into(), descriptors.add(file));
        }
        let restore = Request::Restore { state: known.machine_state.to_vec(), backends };
        let mut unsettled = None;
        if let Some((copy, layer, userfaultfd)) = early {
            vmm.process.hold(layer.allowance.clone());
            vmm.done().await?;
            wait_on_writer(&vmm, copy, &layer, userfaultfd).await?;
            unsettled = Some(Unsettled::Inherited(copy.clone()));
            vmm.send(&restore, descriptors).await?;
        } else {
            // A VMM whose mapping failed refuses to restore, so this need not wait for the answer.
            vmm.send(&restore, descriptors).await?;
            if must_map {
                vmm.done().await?;
            }
        }
        // A child of an unfinished layer would only keep the writer from the pages that others need.
        if let Some(prefetch) = working_set::prefetch(&known.working_set).filter(|_| unsettled.is_none()) {
            vmm.send(&prefetch, Descriptors::default()).await?;
            vmm.done().await?;
        }
        vmm.done().await?;
        // A descendant runs the same kernel and daemon from the same pages, but writes to other free ones.
        let working_set = Arc::new(WorkingSet { read: known.working_set.read.clone(), written: Vec::new() });
        Ok(Machine {
            working_set,
            modules: known.modules.clone(),
            ..self.machine(vmm, memory, unsettled, disks)
        })
    }

    async fn memory_map(&self, stack: &Stack) -> Result<Arc<MemoryMap>, Error> {
        let is_quick = self.store.has_memory_map(stack) && stack.iter().all(Layer::is_at_hand);
        let (store, stack) = (self.store.clone(), stack.clone());
        opening(is_quick, move || Ok(store.memory_map(&stack)?)).await
    }

    async fn open_backends(
        &self,
        stacks: Vec<Stack>,
        modules: Option<Layer>,
        attachments: Attachments,
    ) -> Result<(Vec<Disk>, Backends, Descriptors), Error> {
        let (store, has_disks) = (self.store.clone(), !stacks.is_empty() || modules.is_some());
        let is_quick =
            attachments.chains.is_empty() && stacks.iter().flatten().chain(&modules).all(Layer::is_at_hand);
        let open = move || {
            let mut descriptors = Descriptors::default();
            let opened = (0..).zip(stacks).map(|(drive, stack)| {
                Disk::open(&store, stack, attachments.chains.get(&drive).cloned(), &mut descriptors)
            });
            let (disks, drives) = opened.collect::<Result<_, _>>()?;
            let (modules, checksums) =
                modules.map(|layer| open_lower(&layer, &mut descriptors)).transpose()?.unzip();
            let tap = attachments.tap.map(|tap| descriptors.add(tap));
            let stored_fds = attachments.stored_fd.map(|fd| (stored_fd::OWNERS.into(), descriptors.add(fd)));
            let backends = Backends {
                drives,
                modules,
                modules_checksums: checksums.flatten(),
                tap,
                limits: attachments.limits,
                stored_fds: stored_fds.into_iter().collect(),
            };
            Ok((disks, backends, descriptors))
        };
        if has_disks { opening(is_quick, open).await } else { open() }
    }

    fn machine(
        &self,
        mut vmm: Vmm,
        memory: Stack,
        unsettled: Option<Unsettled>,
        mut disks: Vec<Disk>,
    ) -> Machine {
        (vmm.userfaultfd, vmm.repairer) = (None, Some(Repairer::new(self.store.clone())));
        let started = unsettled.is_none().then(|| memory.clone());
        let mut memory = LayerStack::new(memory, vmm.shape.memory_bytes);
        memory.compact_in_background(&self.store, SHORT_LIFE);
        disks.iter_mut().for_each(|disk| disk.lowers.compact_in_background(&self.store, SHORT_LIFE));
        Machine {
            vmm,
            store: self.store.clone(),
            memory,
            started,
            unsettled,
            previous_kept: true,
            disks,
            modules: None,
            paged_out: Default::default(),
            working_set: Arc::default(),
            journal: None,
        }
    }
}

/// Holds a VMM that has been taken over to the largest layer that a sound one could write.
fn bound_files(vmm: &Vmm, disks: &[Stack], limits: IoLimits) {
    /// Room that is allocated ahead fits in this too.
    const SLACK: u64 = 64 << 20;
    let upper = |(drive, size): (usize, u64)| {
        // A volume's upper also holds its log, which takes a page for each flush.
        let data = if drive > 0 { size.saturating_mul(4) } else { size };
        // An index takes at most 16 bytes for each page.
        data.min(limits.upper_bytes.unwrap_or(data)) + size / 256
    };
    let uppers =
        disks.iter().filter_map(|stack| stack.last()).map(Layer::virtual_size).enumerate().map(upper);
    vmm.process.limit_file_size(uppers.fold(2 * vmm.shape.memory_bytes, u64::max) + SLACK);
}

/// Has the writer serve a child that has mapped its layer. If the copy fails the child is ended, before
/// it can see zeros in place of the missing pages.
async fn wait_on_writer(
    vmm: &Vmm,
    copy: &MemoryCopy,
    layer: &EarlyLayer,
    userfaultfd: Userfaultfd,
) -> Result<(), Error> {
    userfaultfd.catch(&layer.index.written).context("make a child wait for its memory")?;
    // A writer that takes no offer has ended, or will; then the child wakes as the descriptor closes.
    let offer = layer.channel.async_io(Interest::WRITABLE, |channel| userfaultfd.offer(channel));
    tokio::select! {
        biased;
        _ = offer => {}
        _ = copy.finished() => {}
    }
    let (process, copy) = (vmm.process.clone(), copy.clone());
    tokio::spawn(async move {
        if let Err(error) = copy.finished().await {
            process.end(format!("it was forked from a capture that failed: {error}"));
            process.gone().await;
        }
        drop(userfaultfd);
    });
    Ok(())
}
