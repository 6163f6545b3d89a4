//! The guest's devices, and the routing of its register accesses to them.
//!
//! Each kind of virtio device has a fixed slot, so its address and interrupt line are the same in
//! every guest. Everything that a guest writes is untrusted.

mod generation;
mod interrupt;
mod rate;
mod serial;
mod thread;
mod virtio;
mod wiring;

use std::fs::File;
use std::ops::Range;
use std::sync::{Arc, Mutex};

use aenv_common::lock;
use aenv_vmm_protocol::{Backends, Descriptors, MAX_DRIVES, StopReason};
use serde::{Deserialize, Serialize};

use self::generation::Generation;
use self::serial::{Serial, SerialState};
pub use self::thread::DeviceThread;
pub use self::virtio::Windows;
use self::virtio::balloon::Balloon;
use self::virtio::block::DriveWiring;
pub use self::virtio::block::{Block, DriveFiles, LowerFiles, UpperFiles};
use self::virtio::net::Net;
use self::virtio::rng::Rng;
use self::virtio::vsock::{Vsock, VsockState};
use self::virtio::{Device, Mmio, TransportState};
pub use self::wiring::Wiring;
use crate::error::{Context, Error};
use crate::layout::{self, MODULES_SLOT};
use crate::memory::Ram;

const RNG_SLOT: u8 = 0;
const VSOCK_SLOT: u8 = 1;
const NET_SLOT: u8 = 2;
const BALLOON_SLOT: u8 = 3;
const FIRST_DRIVE_SLOT: u8 = 4;
const DRIVE_SLOTS: Range<u8> = FIRST_DRIVE_SLOT..FIRST_DRIVE_SLOT + MAX_DRIVES;
const _: () = assert!(DRIVE_SLOTS.end == MODULES_SLOT);

#[derive(Serialize, Deserialize)]
pub struct DevicesState {
    serial: SerialState,
    vsock: VsockState,
    /// By slot; absent where the guest has no device.
    transports: Vec<Option<TransportState>>,
}

pub struct Devices {
    pub generation: Generation,
    serial: Arc<Mutex<Serial>>,
    vsock: Arc<Mmio<Vsock>>,
    drives: Vec<Arc<Mmio<Block>>>,
    /// Every virtio device, by slot.
    virtio: Vec<Option<Arc<Mmio<dyn Device>>>>,
    /// Closing its ring would hold up the start.
    _unused: Option<Mutex<DriveWiring>>,
}

impl Devices {
    /// Makes the devices of a new guest, or of a restored one from their `saved` state.
    pub fn new(
        wiring: Wiring,
        ram: &Ram,
        backends: Backends,
        descriptors: &mut Descriptors,
        saved: Option<&DevicesState>,
    ) -> Result<Self, Error> {
        let Wiring { lines, mut slots, console_input, vsock, net_timer, drives, modules } = wiring;
        if backends.drives.len() != drives.len() {
            return Err(Error::BadRequest(
                "it brings another number of drives than the VMM was prepared for",
            ));
        }
        if let Some(saved) = saved {
            slots.restore_from(&saved.transports)?;
        }
        let vsock = slots.plug(VSOCK_SLOT, ram, Vsock::new(vsock, saved.map(|saved| &saved.vsock)))?;
        slots.plug(RNG_SLOT, ram, Rng)?;
        slots.plug(BALLOON_SLOT, ram, Balloon::new(ram.clone()))?;
        let tap: Option<File> = backends.tap.map(|fd| descriptors.take(fd)).transpose()?;
        if saved.map_or(tap.is_some(), |_| slots.was_saved(NET_SLOT)) {
            let net = Net::new(tap, net_timer, backends.limits).context("set up the tap device")?;
            slots.plug(NET_SLOT, ram, net)?;
        }
        let mut blocks = Vec::new();
        for ((slot, drive), ahead) in DRIVE_SLOTS.zip(backends.drives).zip(drives) {
            let files = DriveFiles::take(&drive, descriptors)?;
            blocks.push(slots.plug(slot, ram, Block::new(ahead, files, backends.limits)?)?);
        }
        let mut _unused = None;
        match backends.modules {
            Some(layer) => {
                let lowers = LowerFiles::take_all(&[layer], &[backends.modules_checksums], descriptors)?;
                let files = DriveFiles { lowers, upper: None, is_durable: false };
                slots.plug(MODULES_SLOT, ram, Block::new(modules, files, backends.limits)?)?;
            }
            None if slots.was_saved(MODULES_SLOT) => {
                return Err(Error::BadRequest("the guest has a disk of modules, and none was given"));
            }
            None => _unused = Some(Mutex::new(modules)),
        }
        let serial =
            Serial::new(lines.get(layout::SERIAL_IRQ), console_input, saved.map(|saved| &saved.serial))?;
        Ok(Self {
            generation: Generation::new(lines.get(layout::GENERATION_IRQ)),
            serial: Arc::new(Mutex::new(serial)),
            vsock,
            drives: blocks,
            virtio: slots.into_devices(),
            _unused,
        })
    }

    /// The slots that a booting guest is told of: those with a device, and all that a restore may give a drive.
    pub fn slots(&self) -> Vec<u8> {
        (0..=MODULES_SLOT)
            .filter(|slot| DRIVE_SLOTS.contains(slot) || self.virtio[usize::from(*slot)].is_some())
            .collect()
    }

    /// The state of a frozen guest's devices.
    pub fn save(&self) -> DevicesState {
        DevicesState {
            serial: lock(&self.serial).save(),
            vsock: self.vsock.with_device(|vsock| vsock.save()),
            transports: self
                .virtio
                .iter()
                .map(|device| device.as_ref().map(|device| device.save()))
                .collect(),
        }
    }

    /// For each drive of a frozen guest, whether its upper holds anything.
    pub fn written_drives(&self) -> Vec<bool> {
        self.drives.iter().map(|drive| drive.with_device(|block| block.is_written())).collect()
    }

    /// Makes a frozen guest's devices what [`Self::new`] would make of `saved`. `drives` take the place of its own.
    pub fn rewind(&self, saved: &DevicesState, drives: Vec<Option<DriveFiles>>) -> Result<(), Error> {
        let transport = |slot: usize| saved.transports.get(slot).and_then(Option::as_ref);
        let is_present = |slot: usize| self.virtio.get(slot).is_some_and(Option::is_some);
        if drives.len() != self.drives.len()
            || (0..saved.transports.len()).any(|slot| transport(slot).is_some() && !is_present(slot))
        {
            return Err(Error::CorruptState("it describes a guest with other devices".into()));
        }
        for (drive, files) in self.drives.iter().zip(drives) {
            files.map(|files| drive.with_device(|block| block.replace(files))).transpose()?;
        }
        for (slot, device) in self.virtio.iter().enumerate() {
            device.iter().try_for_each(|device| device.rewind(transport(slot)))?;
        }
        self.vsock.with_device(|vsock| vsock.load(&saved.vsock));
        lock(&self.serial).load(&saved.serial)
    }

    /// Seals each frozen drive's upper that holds anything, and notes in `sealed` which it did.
    pub fn seal_drives(&self, next_uppers: Vec<UpperFiles>, sealed: &mut Vec<bool>) -> Result<(), Error> {
        if next_uppers.len() != self.drives.len() {
            return Err(Error::BadRequest("a capture needs one new upper for each drive"));
        }
        for (drive, next) in self.drives.iter().zip(next_uppers) {
            sealed.push(drive.with_device(|block| block.seal(next))?);
        }
        Ok(())
    }

    /// Seals the uppers of a guest that has stopped for good, but for the root's, which nothing outlives.
    pub fn finish_drives(&self) {
        self.drives.iter().skip(1).for_each(|drive| drive.with_device(Block::finish));
    }

    /// The device thread must be parked.
    pub fn change_drive(
        &self,
        drive: u8,
        change: impl FnOnce(&mut Block) -> Result<(), Error>,
    ) -> Result<(), Error> {
        self.drives
            .get(usize::from(drive))
            .ok_or(Error::BadRequest("there is no such drive"))?
            .with_device(change)
    }

    pub fn set_free_bytes(&self, bytes: u64) {
        self.drives.iter().for_each(|drive| drive.with_device(|block| block.set_free_bytes(bytes)));
    }

    fn serial_register(port: u16) -> Option<u8> {
        port.checked_sub(layout::SERIAL_PORT).filter(|register| *register < 8).map(|register| register as u8)
    }

    pub fn read_port(&self, port: u16, data: &mut [u8]) {
        match (Self::serial_register(port), data) {
            (Some(register), [byte]) => *byte = lock(&self.serial).read(register),
            (_, data) if port == layout::SLEEP_PORT || port == layout::RESET_PORT => data.fill(0),
            (_, data) => data.fill(0xFF),
        }
    }

    /// Returns a reason if the write stops the machine.
    pub fn write_port(&self, port: u16, data: &[u8]) -> Option<StopReason> {
        match (port, data) {
            (layout::RESET_PORT, [layout::RESET_VALUE]) => return Some(StopReason::Reset),
            (layout::SLEEP_PORT, [value]) if value & layout::SLEEP_ENABLE != 0 => {
                return Some(StopReason::PowerOff);
            }
            (_, [value]) => lock(&self.serial).write(Self::serial_register(port)?, *value),
            _ => {}
        }
        None
    }

    fn virtio_at(&self, address: u64) -> Option<(&Mmio<dyn Device>, u32)> {
        let offset = address.checked_sub(layout::VIRTIO_BASE)?;
        let device = self.virtio.get(usize::try_from(offset / layout::VIRTIO_STRIDE).ok()?)?.as_ref()?;
        Some((device, (offset % layout::VIRTIO_STRIDE) as u32))
    }

    pub fn write_mmio(&self, address: u64, data: &[u8]) {
        if let Some((device, register)) = self.virtio_at(address) {
            device.write(register, data);
            device.wait_for_stop(register);
        }
    }
}
