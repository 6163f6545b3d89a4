//! One virtual machine: made ahead, then booted or restored, then frozen and thawed.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock};

use aenv_seccomp::{Filter, Role};
use aenv_vmm_protocol::{Backends, Boot, Descriptors, Mapping, Prepare, Shape};

use crate::arch::{self, Platform};
use crate::devices::{Block, DeviceThread, Devices, DriveFiles, Windows, Wiring};
use crate::error::{Context, Error};
use crate::memory::Ram;
use crate::notice::Notices;
use crate::prefetch::Prefetch;
use crate::state::MachineState;
use crate::vcpu::Vcpus;

pub struct Vm {
    pub ram: Ram,
    pub platform: Platform,
    pub prefetch: Prefetch,
    /// Present from a cold boot until KVM's log has begun. Till then it alone knows what the guest has written.
    pub pagemap: Option<File>,
    shape: Shape,
    vcpus: Vcpus,
    device_thread: DeviceThread,
    /// What the devices are made from. A start that fails uses it up, and the VMM with it.
    wiring: Option<Wiring>,
    devices: Arc<OnceLock<Devices>>,
    running: bool,
    /// A rewind has begun to change the guest, and has not finished.
    is_torn: bool,
    /// The guest has run since KVM last dropped its page tables.
    has_tables: bool,
}

impl Vm {
    /// Does everything that is slow and the same for any guest of this shape, and confines all
    /// threads, the caller included. Also returns the userfaultfd, if one was asked for.
    pub fn prepare(
        request: Prepare,
        descriptors: &mut Descriptors,
        notices: &Notices,
    ) -> Result<(Self, Option<OwnedFd>), Error> {
        let shape = request.shape;
        shape.validate()?;
        let ram = Ram::new(shape.memory_bytes)?;
        let userfaultfd = match request.userfaultfd_device {
            Some(device) => Some(crate::memory::new_userfaultfd(descriptors.take(device)?)?),
            None => None,
        };
        let devices = Arc::new(OnceLock::new());
        let (device_thread, confining) = DeviceThread::spawn(&devices)?;
        let windows = Windows::leak();
        let (platform, vcpu_fds) = Platform::new(descriptors.take(request.kvm)?, &ram, windows, shape.vcpus)?;
        let vcpus = Vcpus::spawn(vcpu_fds, &devices, notices)?;
        let (console_input, dials) =
            (descriptors.take(request.console_input)?, descriptors.take(request.dials)?);
        let wiring = Some(Wiring::new(platform.vm(), windows, shape.drives, console_input, dials, notices)?);
        Filter::new(Role::Control)?.apply()?;
        confining.wait()?;
        let (vcpus, prefetch) = (vcpus.wait()?, Prefetch::default());
        let vm = Self {
            ram,
            platform,
            prefetch,
            pagemap: None,
            shape,
            vcpus,
            device_thread,
            wiring,
            devices,
            running: false,
            is_torn: false,
            has_tables: false,
        };
        Ok((vm, userfaultfd))
    }

    pub fn has_started(&self) -> bool {
        self.wiring.is_none()
    }

    pub fn is_frozen(&self) -> bool {
        !self.running
    }

    pub fn devices(&self) -> Result<&Devices, Error> {
        self.devices.get().ok_or(Error::BadRequest("the guest has not started"))
    }

    fn take_wiring(&mut self) -> Result<Wiring, Error> {
        self.wiring.take().ok_or(Error::BadRequest("the guest has already started"))
    }

    pub fn boot(&mut self, request: Boot, descriptors: &mut Descriptors) -> Result<(), Error> {
        self.map_memory(&[], &[])?;
        let devices = Devices::new(self.take_wiring()?, &self.ram, request.backends, descriptors, None)?;
        let kernel: File = descriptors.take(request.kernel)?;
        let initramfs: Option<File> = request.initramfs.map(|fd| descriptors.take(fd)).transpose()?;
        self.ram.prefer_huge_pages();
        self.pagemap = request.pagemap.map(|fd| descriptors.take(fd)).transpose()?;
        self.platform.log_writes(self.pagemap.is_none())?;
        let images = arch::BootImages { kernel, initramfs, extra_cmdline: request.extra_cmdline };
        let entry = arch::load(self.ram.guest(), images, self.shape.vcpus, &devices.slots())?;
        request.cpu.iter().for_each(|cpu| self.platform.offer_only(cpu));
        self.vcpus.each_stopped(|index, vcpu| self.platform.boot_vcpu(index, vcpu, entry))?;
        devices.generation.renew(&self.ram)?;
        self.start(devices)
    }

    /// After a failure the VMM can start no guest: it would run on memory with holes in it.
    pub fn map_memory(&mut self, sources: &[File], mappings: &[Mapping]) -> Result<(), Error> {
        self.ram.map(sources, mappings).context("map a memory layer").inspect_err(|_| self.wiring = None)
    }

    pub fn restore(
        &mut self,
        state: &[u8],
        backends: Backends,
        descriptors: &mut Descriptors,
    ) -> Result<(), Error> {
        let wiring = self.take_wiring()?;
        let state = self.decode(state)?;
        self.platform.adopt(&state.platform)?;
        self.vcpus.each_stopped(|index, vcpu| self.platform.restore_vcpu(index, vcpu, &state.vcpus))?;
        self.platform.restore(&state.platform)?;
        // Devices come last, since they may raise interrupts at once.
        let devices = Devices::new(wiring, &self.ram, backends, descriptors, Some(&state.devices))?;
        devices.generation.renew(&self.ram)?;
        devices.generation.announce();
        self.start(devices)
    }

    fn decode(&self, state: &[u8]) -> Result<MachineState, Error> {
        let state = MachineState::decode(state)?;
        if state.memory_bytes != self.shape.memory_bytes || state.vcpus.len() != usize::from(self.shape.vcpus)
        {
            return Err(Error::CorruptState("it describes a guest of another size".into()));
        }
        Ok(state)
    }

    /// Loads `state` over that of a frozen guest, once `put_memory_back` has done so, and lets it run.
    pub fn rewind(
        &mut self,
        state: &[u8],
        drives: Vec<Option<DriveFiles>>,
        has_shadow_paging: bool,
        put_memory_back: impl FnOnce(&Self) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.running {
            return Err(Error::BadRequest("the guest is not frozen"));
        }
        let state = self.decode(state)?;
        self.platform.check_same_boot(&state.platform)?;
        (self.is_torn, self.prefetch) = (true, Prefetch::default());
        put_memory_back(self)?;
        if has_shadow_paging {
            self.drop_shadow_tables()?;
        }
        self.vcpus.each_stopped(|index, vcpu| self.platform.rewind_vcpu(index, vcpu, &state.vcpus))?;
        self.platform.restore(&state.platform)?;
        let devices = self.devices()?;
        devices.rewind(&state.devices, drives)?;
        devices.generation.renew(&self.ram)?;
        devices.generation.announce();
        self.is_torn = false;
        self.thaw();
        Ok(())
    }

    /// Only a guest that runs makes KVM build new ones, so this may come at any time between a freeze and a thaw.
    pub fn drop_shadow_tables(&mut self) -> Result<(), Error> {
        if !self.running && self.has_tables {
            self.platform.drop_shadow_tables()?;
            self.has_tables = false;
        }
        Ok(())
    }

    fn start(&mut self, devices: Devices) -> Result<(), Error> {
        self.devices.set(devices).map_err(|_| Error::BadRequest("the guest has already started"))?;
        self.thaw();
        Ok(())
    }

    /// Stops the vCPUs, then lets the devices finish what is in flight. Afterwards nothing writes
    /// to the guest's memory or disks.
    pub fn freeze(&mut self) {
        if std::mem::take(&mut self.running) {
            self.vcpus.stop();
            self.device_thread.park();
        }
    }

    /// Does `work` on a frozen guest, and leaves it frozen only if it was.
    pub fn while_frozen<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> T {
        let was_running = self.running;
        self.freeze();
        let outcome = work(self);
        if was_running {
            self.thaw();
        }
        outcome
    }

    /// Leaves the volumes of a guest that has stopped with all that it wrote to them.
    pub fn finish(&mut self) {
        self.freeze();
        self.devices.get().into_iter().for_each(Devices::finish_drives);
    }

    pub fn thaw(&mut self) {
        if self.devices.get().is_some() && !self.is_torn && !std::mem::replace(&mut self.running, true) {
            self.has_tables = true;
            self.vcpus.run();
            self.device_thread.unpark();
        }
    }

    /// Holds up the guest's I/O for a moment, but not its vCPUs.
    pub fn change_drive(
        &self,
        drive: u8,
        change: impl FnOnce(&mut Block) -> Result<(), Error>,
    ) -> Result<(), Error> {
        if self.running {
            self.device_thread.park();
        }
        let outcome = self.devices().and_then(|devices| devices.change_drive(drive, change));
        if self.running {
            self.device_thread.unpark();
        }
        outcome
    }

    /// The state of a frozen guest. KVM may write to guest memory here, so read the dirty log after it.
    pub fn save(&self) -> Result<MachineState, Error> {
        Ok(MachineState {
            memory_bytes: self.shape.memory_bytes,
            vcpus: self.vcpus.each_stopped(|_, vcpu| self.platform.save_vcpu(vcpu))?,
            platform: self.platform.save()?,
            devices: self.devices()?.save(),
        })
    }
}
