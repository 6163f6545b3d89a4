//! The virtio MMIO transport, version 2: a device's registers, its status and its interrupt.
//!
//! Features and queues can change only before the driver says `DRIVER_OK`, and the device is served
//! only after. From then on the driver can only stop a queue, or reset it all. A [`Fault`] stops the one
//! device, as `NEEDS_RESET`.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering;
use std::sync::{Condvar, Mutex};

use aenv_common::lock;
use serde::{Deserialize, Serialize};
use virtio_bindings::virtio_config::{
    VIRTIO_CONFIG_S_DRIVER_OK as DRIVER_OK, VIRTIO_CONFIG_S_FEATURES_OK as FEATURES_OK,
    VIRTIO_CONFIG_S_NEEDS_RESET as NEEDS_RESET, VIRTIO_F_VERSION_1,
};
use virtio_bindings::virtio_mmio::*;
use virtio_bindings::virtio_ring::{VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC};
use virtio_queue::QueueT;
use vmm_sys_util::eventfd::EventFd;

use super::queue::QueueState;
use super::{Device, Fault, Queue, Window, feature_mask};
use crate::devices::interrupt::Line;
use crate::error::Error;
use crate::memory::GuestMemory;

#[derive(Clone, Default, Serialize, Deserialize)]
struct Registers {
    status: u32,
    driver_features: u64,
    device_features_page: u32,
    driver_features_page: u32,
    selected_queue: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct TransportState {
    registers: Registers,
    interrupt_status: u32,
    queues: Vec<QueueState>,
}

pub struct Mmio<D: ?Sized> {
    doorbell: EventFd,
    line: Line,
    /// Kept up to date with `inner`. The interrupt status is here alone.
    window: &'static Window,
    /// What the device thread has yet to carry out. It changes only while `inner` is locked.
    stop: Mutex<Option<Stop>>,
    stopped: Condvar,
    inner: Mutex<Inner<D>>,
}

/// What a driver takes back from a running device.
#[derive(Clone, Copy)]
enum Stop {
    Queue(usize),
    Device,
}

struct Inner<D: ?Sized> {
    registers: Registers,
    queues: Vec<Queue>,
    device: D,
}

impl<D: Device> Mmio<D> {
    pub fn new(
        device: D,
        memory: GuestMemory,
        doorbell: EventFd,
        line: Line,
        window: &'static Window,
        saved: Option<&TransportState>,
    ) -> Result<Self, Error> {
        let queues = device.queue_sizes().iter().map(|&size| Queue::new(size, memory.clone(), None));
        let queues =
            queues.collect::<Result<_, _>>().map_err(|fault| Error::CorruptState(fault.to_string()))?;
        window.show_config(&device.config());
        // No device has shared memory, and this length says so.
        window.show(VIRTIO_MMIO_SHM_LEN_LOW, u32::MAX);
        window.show(VIRTIO_MMIO_SHM_LEN_HIGH, u32::MAX);
        let inner = Mutex::new(Inner { registers: Registers::default(), queues, device });
        let mmio = Self { doorbell, line, window, stop: Mutex::new(None), stopped: Condvar::new(), inner };
        mmio.load(&mut lock(&mmio.inner), saved)?;
        Ok(mmio)
    }
}

impl<D: Device + ?Sized> Mmio<D> {
    /// Makes a drained device what [`Self::new`] would make of `saved`.
    pub fn rewind(&self, saved: Option<&TransportState>) -> Result<(), Error> {
        let mut inner = lock(&self.inner);
        inner.device.drop_input();
        inner.device.reset();
        self.load(&mut inner, saved)
    }

    fn load(&self, inner: &mut Inner<D>, saved: Option<&TransportState>) -> Result<(), Error> {
        let sizes = inner.device.queue_sizes();
        if saved.is_some_and(|saved| saved.queues.len() != sizes.len()) {
            return Err(Error::CorruptState("a device has the wrong number of queues".into()));
        }
        for (at, (queue, &size)) in inner.queues.iter_mut().zip(sizes).enumerate() {
            let loaded = Queue::new(size, queue.memory().clone(), saved.map(|saved| &saved.queues[at]));
            *queue = loaded.map_err(|fault| Error::CorruptState(fault.to_string()))?;
        }
        inner.registers = saved.map(|saved| saved.registers.clone()).unwrap_or_default();
        self.window.show(VIRTIO_MMIO_INTERRUPT_STATUS, saved.map_or(0, |saved| saved.interrupt_status));
        inner.show_in(self.window);
        Ok(())
    }

    pub fn save(&self) -> TransportState {
        let inner = lock(&self.inner);
        TransportState {
            registers: inner.registers.clone(),
            interrupt_status: self.window.interrupt_status().load(Ordering::SeqCst),
            queues: inner.queues.iter().map(Queue::save).collect(),
        }
    }

    #[cfg(test)]
    pub fn status(&self) -> u32 {
        self.window.register(VIRTIO_MMIO_STATUS).load(Ordering::SeqCst)
    }

    pub fn wake_sources(&self) -> Vec<RawFd> {
        [lock(&self.inner).device.wake_sources(), vec![self.doorbell.as_raw_fd()]].concat()
    }

    pub fn with_device<T>(&self, visit: impl FnOnce(&mut D) -> T) -> T {
        visit(&mut lock(&self.inner).device)
    }

    /// Gives the device one turn.
    pub fn serve(&self) {
        let mut inner = lock(&self.inner);
        self.finish_stop(&mut inner);
        if inner.registers.status & (DRIVER_OK | NEEDS_RESET) == DRIVER_OK {
            let Inner { registers, queues, device, .. } = &mut *inner;
            queues.iter_mut().for_each(Queue::begin_turn);
            let outcome = device.serve(queues, registers.driver_features);
            self.end_turn(&mut inner, outcome);
        }
    }

    /// Finishes all that is in flight.
    pub fn drain(&self) {
        let mut inner = lock(&self.inner);
        self.finish_stop(&mut inner);
        self.drain_locked(&mut inner);
    }

    fn drain_locked(&self, inner: &mut Inner<D>) {
        let outcome = inner.device.drain(&mut inner.queues);
        self.end_turn(inner, outcome);
    }

    /// A stop may have to wait for the host's I/O, so the device thread does it.
    fn finish_stop(&self, inner: &mut Inner<D>) {
        let Some(stop) = *lock(&self.stop) else { return };
        self.drain_locked(inner);
        match stop {
            Stop::Queue(number) => {
                inner.queues[number].ring.set_ready(false);
                inner.show_in(self.window);
            }
            Stop::Device => {
                inner.device.reset();
                self.clear(inner);
            }
        }
        *lock(&self.stop) = None;
        self.stopped.notify_all();
    }

    /// Holds a vCPU after its write to `register`, if that asked for a stop. Linux does not look whether a
    /// reset has ended: it frees the queues at once.
    pub fn wait_for_stop(&self, register: u32) {
        if matches!(register, VIRTIO_MMIO_STATUS | VIRTIO_MMIO_QUEUE_READY) {
            drop(self.stopped.wait_while(lock(&self.stop), |stop| stop.is_some()));
        }
    }

    fn clear(&self, inner: &mut Inner<D>) {
        inner.registers = Registers::default();
        inner.queues.iter_mut().for_each(|queue| queue.ring.reset());
        self.window.show(VIRTIO_MMIO_INTERRUPT_STATUS, 0);
        inner.show_in(self.window);
    }

    fn end_turn(&self, inner: &mut Inner<D>, outcome: Result<(), Fault>) {
        let published =
            inner.queues.iter_mut().try_fold(false, |wanted, queue| Ok(queue.publish()? | wanted));
        match outcome.and(published) {
            Ok(true) => self.interrupt(VIRTIO_MMIO_INT_VRING),
            Ok(false) => {}
            Err(fault) => {
                eprintln!("aenv-vmm: virtio device of kind {} stopped: {fault}", inner.device.kind());
                inner.registers.status |= NEEDS_RESET;
                inner.show_in(self.window);
                self.interrupt(VIRTIO_MMIO_INT_VRING | VIRTIO_MMIO_INT_CONFIG);
            }
        }
        if inner.queues.iter_mut().fold(false, |needed, queue| queue.needs_another_turn() | needed) {
            self.ring_doorbell();
        }
    }

    fn interrupt(&self, causes: u32) {
        self.window.interrupt_status().fetch_or(causes, Ordering::SeqCst);
        self.line.pulse();
    }

    fn ring_doorbell(&self) {
        let _ = self.doorbell.write(1);
    }

    pub fn write(&self, register: u32, data: &[u8]) {
        let Ok(value) = data.try_into().map(u32::from_le_bytes) else { return };
        match register {
            VIRTIO_MMIO_INTERRUPT_ACK => {
                self.window.interrupt_status().fetch_and(!value, Ordering::SeqCst);
            }
            VIRTIO_MMIO_QUEUE_NOTIFY => self.ring_doorbell(),
            VIRTIO_MMIO_STATUS => self.set_status(value),
            _ => {
                let mut inner = lock(&self.inner);
                if let Some(stop) = inner.configure(register, value) {
                    lock(&self.stop).get_or_insert(stop);
                    self.ring_doorbell();
                }
                inner.show_in(self.window);
            }
        }
    }

    fn set_status(&self, mut status: u32) {
        let mut inner = lock(&self.inner);
        let was_active = inner.registers.status & DRIVER_OK != 0;
        if status == 0 && !was_active {
            return self.clear(&mut inner);
        }
        let features = inner.registers.driver_features;
        if features & !inner.offered_features() != 0 || features & 1 << VIRTIO_F_VERSION_1 == 0 {
            status &= !(FEATURES_OK | DRIVER_OK);
        }
        if status == 0 {
            *lock(&self.stop) = Some(Stop::Device);
        }
        inner.registers.status |= status;
        inner.show_in(self.window);
        let has_event_index = features & 1 << VIRTIO_RING_F_EVENT_IDX != 0;
        inner.queues.iter_mut().for_each(|queue| queue.ring.set_event_idx(has_event_index));
        if inner.registers.status & DRIVER_OK != 0 {
            self.ring_doorbell();
        }
    }
}

impl<D: Device + ?Sized> Inner<D> {
    fn offered_features(&self) -> u64 {
        self.device.features()
            | feature_mask(&[VIRTIO_F_VERSION_1, VIRTIO_RING_F_EVENT_IDX, VIRTIO_RING_F_INDIRECT_DESC])
    }

    fn show_in(&self, window: &Window) {
        let queue = self.queues.get(self.registers.selected_queue as usize);
        let features = match self.registers.device_features_page {
            page @ (0 | 1) => (self.offered_features() >> (32 * page)) as u32,
            _ => 0,
        };
        window.show(VIRTIO_MMIO_MAGIC_VALUE, u32::from_le_bytes(*b"virt"));
        window.show(VIRTIO_MMIO_VERSION, 2);
        window.show(VIRTIO_MMIO_DEVICE_ID, self.device.kind());
        window.show(VIRTIO_MMIO_DEVICE_FEATURES, features);
        window.show(VIRTIO_MMIO_QUEUE_NUM_MAX, queue.map_or(0, |queue| queue.ring.max_size().into()));
        window.show(VIRTIO_MMIO_QUEUE_READY, queue.is_some_and(|queue| queue.ring.ready()).into());
        // Last: a driver that waits for a reset goes on when it sees this.
        window.show(VIRTIO_MMIO_STATUS, self.registers.status);
    }

    fn configure(&mut self, register: u32, value: u32) -> Option<Stop> {
        let registers = &mut self.registers;
        let is_settled = registers.status & DRIVER_OK != 0;
        match (register, self.queues.get_mut(registers.selected_queue as usize)) {
            (VIRTIO_MMIO_DEVICE_FEATURES_SEL, _) => registers.device_features_page = value,
            (VIRTIO_MMIO_DRIVER_FEATURES_SEL, _) => registers.driver_features_page = value,
            (VIRTIO_MMIO_QUEUE_SEL, _) => registers.selected_queue = value,
            (VIRTIO_MMIO_QUEUE_READY, Some(_)) if is_settled && value == 0 => {
                return Some(Stop::Queue(registers.selected_queue as usize));
            }
            _ if is_settled => {}
            (VIRTIO_MMIO_DRIVER_FEATURES, _) if registers.driver_features_page < 2 => {
                let shift = 32 * registers.driver_features_page;
                registers.driver_features &= !(u64::from(u32::MAX) << shift);
                registers.driver_features |= u64::from(value) << shift;
            }
            (_, Some(Queue { ring, .. })) => match register {
                VIRTIO_MMIO_QUEUE_NUM => ring.set_size(value as u16),
                VIRTIO_MMIO_QUEUE_READY => ring.set_ready(value == 1),
                VIRTIO_MMIO_QUEUE_DESC_LOW => ring.set_desc_table_address(Some(value), None),
                VIRTIO_MMIO_QUEUE_DESC_HIGH => ring.set_desc_table_address(None, Some(value)),
                VIRTIO_MMIO_QUEUE_AVAIL_LOW => ring.set_avail_ring_address(Some(value), None),
                VIRTIO_MMIO_QUEUE_AVAIL_HIGH => ring.set_avail_ring_address(None, Some(value)),
                VIRTIO_MMIO_QUEUE_USED_LOW => ring.set_used_ring_address(Some(value), None),
                VIRTIO_MMIO_QUEUE_USED_HIGH => ring.set_used_ring_address(None, Some(value)),
                _ => {}
            },
            _ => {}
        }
        None
    }
}
