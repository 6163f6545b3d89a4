//! The kernel objects that devices need, made before the VMM is confined and before its guest is known.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use kvm_ioctls::{IoEventAddress, NoDatamatch, VmFd};
use virtio_bindings::virtio_mmio::{
    VIRTIO_MMIO_INT_VRING, VIRTIO_MMIO_INTERRUPT_ACK, VIRTIO_MMIO_MAGIC_VALUE, VIRTIO_MMIO_QUEUE_NOTIFY,
    VIRTIO_MMIO_VERSION,
};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::interrupt::Lines;
use super::rate::Timer;
use super::virtio::block::DriveWiring;
use super::virtio::vsock::VsockWiring;
use super::virtio::{Device, Mmio, TransportState, Windows};
use super::{DRIVE_SLOTS, FIRST_DRIVE_SLOT};
use crate::error::{Context, Error};
use crate::layout::{self, MODULES_SLOT};
use crate::memory::Ram;
use crate::notice::Notices;

pub struct Wiring {
    pub(super) lines: Lines,
    pub(super) slots: Slots,
    pub(super) console_input: File,
    pub(super) vsock: VsockWiring,
    pub(super) net_timer: Timer,
    pub(super) drives: Vec<DriveWiring>,
    pub(super) modules: DriveWiring,
}

impl Wiring {
    pub fn new(
        vm: &Arc<VmFd>,
        windows: &'static Windows,
        drives: u8,
        console_input: File,
        dials: OwnedFd,
        notices: &Notices,
    ) -> Result<Self, Error> {
        let lines = Lines::new(vm.clone());
        // KVM swallows the usual acknowledgement of an interrupt, which saves an exit each time. So the
        // status goes on saying "look at the queues", which on an edge-triggered line does no harm.
        let sink = EventFd::new(EFD_NONBLOCK).context("make an eventfd")?;
        let mut slots = Vec::from_iter((0..=MODULES_SLOT).map(|_| Slot::default()));
        for slot in (0..FIRST_DRIVE_SLOT + drives).chain([MODULES_SLOT]) {
            // One doorbell serves all of a device's queues.
            let doorbell = EventFd::new(EFD_NONBLOCK).context("make an eventfd")?;
            let at = |register| IoEventAddress::Mmio(layout::virtio_address(slot) + u64::from(register));
            vm.register_ioevent(&doorbell, &at(VIRTIO_MMIO_QUEUE_NOTIFY), NoDatamatch)
                .and_then(|()| {
                    vm.register_ioevent(&sink, &at(VIRTIO_MMIO_INTERRUPT_ACK), VIRTIO_MMIO_INT_VRING)
                })
                .context("wire a device's registers")?;
            slots[usize::from(slot)].doorbell = Some(doorbell);
        }
        // A device of kind 0 is a placeholder, which a guest passes over without complaint.
        for window in DRIVE_SLOTS.skip(drives.into()).map(|slot| windows.of_slot(slot)) {
            window.show(VIRTIO_MMIO_MAGIC_VALUE, u32::from_le_bytes(*b"virt"));
            window.show(VIRTIO_MMIO_VERSION, 2);
        }
        Ok(Self {
            slots: Slots { lines: lines.clone(), windows, slots },
            lines,
            console_input,
            vsock: VsockWiring::new(dials, notices.clone()).context("set up vsock")?,
            net_timer: Timer::new().context("make a timer")?,
            drives: (0..drives)
                .map(|_| DriveWiring::new(notices.clone()))
                .collect::<Result<_, _>>()
                .context("set up io_uring")?,
            modules: DriveWiring::new(notices.clone()).context("set up io_uring")?,
        })
    }
}

#[derive(Default)]
struct Slot {
    /// Absent once a device has it, and where the VMM was prepared for none.
    doorbell: Option<EventFd>,
    saved: Option<TransportState>,
    device: Option<Arc<Mmio<dyn Device>>>,
}

/// The places for virtio devices.
pub(super) struct Slots {
    lines: Lines,
    windows: &'static Windows,
    slots: Vec<Slot>,
}

impl Slots {
    /// Makes each device that is plugged in from now on continue from its saved state. Drives
    /// beyond those are new, and wait for the guest to probe their slots again.
    pub fn restore_from(&mut self, saved: &[Option<TransportState>]) -> Result<(), Error> {
        let is_wired = |slot: usize| self.slots.get(slot).is_some_and(|slot| slot.doorbell.is_some());
        if saved.iter().enumerate().any(|(slot, saved)| saved.is_some() && !is_wired(slot)) {
            return Err(Error::CorruptState("it describes a guest with more drives".into()));
        }
        self.slots.iter_mut().zip(saved).for_each(|(slot, saved)| slot.saved.clone_from(saved));
        Ok(())
    }

    pub fn was_saved(&self, slot: u8) -> bool {
        self.slots[usize::from(slot)].saved.is_some()
    }

    pub fn plug<D: Device + 'static>(
        &mut self,
        slot: u8,
        ram: &Ram,
        device: D,
    ) -> Result<Arc<Mmio<D>>, Error> {
        let (line, window) = (self.lines.get(layout::virtio_irq(slot)), self.windows.of_slot(slot));
        let slot = &mut self.slots[usize::from(slot)];
        let doorbell = slot.doorbell.take().ok_or(Error::BadRequest("two devices want one slot"))?;
        let device =
            Arc::new(Mmio::new(device, ram.guest().clone(), doorbell, line, window, slot.saved.as_ref())?);
        slot.device = Some(device.clone());
        Ok(device)
    }

    pub fn into_devices(self) -> Vec<Option<Arc<Mmio<dyn Device>>>> {
        self.slots.into_iter().map(|slot| slot.device).collect()
    }
}
