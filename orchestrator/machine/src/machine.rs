//! A running guest.

use std::sync::Arc;

use aenv_store::{Layer, PendingLayer, Stack, Store, UpperChain, WeakLayer, WorkingSet, stack_size};
use aenv_vmm_protocol::{Descriptors, Drive, Fd, PageRun, Request, Upper};

use crate::fork_point::MemoryCopy;
use crate::journal::SharedJournal;
use crate::layer_stack::LayerStack;
use crate::vmm::Vmm;
use crate::{Brake, Console, Dialer, Error, Exit, blocking};

/// A running guest. Dropping it kills the VMM, once any copy that children wait for is done.
///
/// Only [`Self::exited`] and [`Self::wait_for_guest`] may be cancelled. If another call is, the
/// machine is ended at its next use.
pub struct Machine {
    pub(crate) vmm: Vmm,
    pub(crate) store: Store,
    pub(crate) memory: LayerStack,
    /// The stack that the VMM mapped when it started, if that is known.
    pub(crate) started: Option<Stack>,
    /// The layer that comes next on `memory`, if it may still be being written.
    pub(crate) unsettled: Option<Unsettled>,
    /// Whether the last memory layer that the VMM wrote is in `memory`, or on its way there.
    pub(crate) previous_kept: bool,
    pub(crate) disks: Vec<Disk>,
    pub(crate) modules: Option<Layer>,
    pub(crate) paged_out: PagedOut,
    /// What its captures inherit.
    pub(crate) working_set: Arc<WorkingSet>,
    /// Present once it has been adoptable to the next server.
    pub(crate) journal: Option<SharedJournal>,
}

pub(crate) enum Unsettled {
    /// This machine's own last capture. If it fails, the next one covers its pages.
    Own(MemoryCopy),
    /// The capture that this machine was forked from. If it fails, the machine is ended.
    Inherited(MemoryCopy),
}

/// What has been paged out, and not yet asked for again.
#[derive(Default)]
pub(crate) struct PagedOut {
    pub layers: Vec<WeakLayer>,
    /// The pages that the guest had touched, and those among them that are to be its own again.
    pub read: Vec<PageRun>,
    pub written: Vec<PageRun>,
}

pub(crate) struct Disk {
    pub lowers: LayerStack,
    /// The layer that the VMM writes.
    pub upper: PendingLayer,
    /// How many uppers the VMM has sealed.
    pub seals: u64,
    /// Where its uppers are kept, if its flushes are durable.
    pub chain: Option<UpperChain>,
}

/// Makes an upper layer for a VMM. Blocks.
pub(crate) fn create_upper(
    store: &Store,
    chain: Option<&UpperChain>,
    descriptors: &mut Descriptors,
) -> Result<(PendingLayer, Upper), Error> {
    let layer = store.create_layer()?;
    chain.map(|chain| chain.add(&layer)).transpose()?;
    let upper = Upper {
        writer: descriptors.add(layer.open_writer(true)?),
        reader: descriptors.add(layer.open_reader()?),
    };
    Ok((layer, upper))
}

/// Opens a layer and its checksums for a VMM. Blocks.
pub(crate) fn open_lower(layer: &Layer, descriptors: &mut Descriptors) -> Result<(Fd, Option<Fd>), Error> {
    let (file, checksums) = layer.open_with_checksums()?;
    Ok((descriptors.add(file), checksums.map(|file| descriptors.add(file))))
}

impl Disk {
    /// Blocks.
    pub fn open(
        store: &Store,
        stack: Stack,
        chain: Option<UpperChain>,
        descriptors: &mut Descriptors,
    ) -> Result<(Self, Drive), Error> {
        let (lowers, checksums) =
            stack.iter().map(|layer| open_lower(layer, descriptors)).collect::<Result<_, _>>()?;
        let (open, upper) = create_upper(store, chain.as_ref(), descriptors)?;
        let (size, is_durable) = (stack_size(&stack), chain.is_some());
        let disk = Self { lowers: LayerStack::new(stack, size), upper: open, seals: 0, chain };
        Ok((disk, Drive { lowers, checksums, upper, is_durable }))
    }
}

impl Machine {
    /// After a cold boot, waits until the guest dials the host, as its daemon does when it listens.
    pub async fn wait_for_guest(&mut self) -> Result<(), Error> {
        self.vmm.booted().await
    }

    /// Lets a guest run on that a capture left frozen.
    pub async fn resume(&mut self) -> Result<(), Error> {
        self.vmm.call(&Request::Resume, Descriptors::default()).await.map(drop)
    }

    /// Puts another stack of the same size in the place of a disk that the guest has let go of. Call it before
    /// [`Self::make_adoptable`].
    pub async fn replace_disk(
        &mut self,
        drive: usize,
        stack: Stack,
        chain: Option<UpperChain>,
    ) -> Result<(), Error> {
        let store = self.store.clone();
        let ((disk, with), descriptors) = blocking(move || {
            let mut descriptors = Descriptors::default();
            Ok((Disk::open(&store, stack, chain, &mut descriptors)?, descriptors))
        })
        .await?;
        let request = Request::ReplaceDrive { drive: u8::try_from(drive).unwrap_or(u8::MAX), with };
        self.vmm.call(&request, descriptors).await?;
        let old = self
            .disks
            .get_mut(drive)
            .ok_or(Error::Misbehaved("it replaced a drive that it does not have"))?;
        *old = Disk { seals: old.seals, ..disk };
        Ok(())
    }

    /// Gives a disk of an adopted machine its chain again.
    pub fn rejoin_chain(&mut self, drive: usize, chain: UpperChain) {
        self.disks.get_mut(drive).into_iter().for_each(|disk| disk.chain = Some(chain.clone()));
    }

    /// The position in its chain of the upper that a disk's writes go to now.
    pub fn chain_position(&self, drive: usize) -> Option<u64> {
        let disk = self.disks.get(drive)?;
        disk.chain.as_ref()?.position_of(disk.upper.id())
    }

    /// Changes [`crate::IoLimits::free_bytes`]. The first release's VMMs have no such limit.
    pub async fn set_free_bytes(&mut self, bytes: u64) -> Result<(), Error> {
        if self.vmm.revision > 0 {
            self.vmm.call(&Request::SetFreeBytes(bytes), Descriptors::default()).await?;
        }
        Ok(())
    }

    /// Waits until the machine ends by itself.
    pub async fn exited(&mut self) -> Exit {
        self.vmm.exited().await
    }

    /// Returns once the process is gone.
    pub async fn kill(self) {
        if let Some(Unsettled::Own(copy)) = &self.unsettled {
            let _ = copy.finished().await;
        }
        self.vmm.process.kill();
        self.vmm.process.gone().await;
    }

    /// Opens streams to the guest's vsock ports. They survive a capture, in this machine only.
    pub fn dialer(&self) -> Dialer {
        self.vmm.dialer.clone()
    }

    /// The VMM's process ID.
    pub fn pid(&self) -> u32 {
        self.vmm.process.pid()
    }

    /// The means to stop its guest at once.
    pub fn brake(&self) -> Brake {
        self.vmm.process.brake()
    }

    /// Saves a descriptor, where nothing is to be typed on the [`Self::console`].
    pub fn close_console_input(&mut self) {
        self.vmm.console.close_input();
    }

    /// The guest's serial console, from the start of what is kept.
    pub fn console(&self) -> Console {
        self.vmm.console.clone()
    }

    /// See [`Console::tail`].
    pub fn console_tail(&self) -> String {
        self.vmm.console.tail()
    }
}
