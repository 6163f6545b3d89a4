//! The thread that serves all devices' queues.
//!
//! It alternates between running and being parked, and begins parked. Before it parks it finishes
//! all I/O in flight. Each time it starts to run it serves every device once, since a request may
//! have been left in a queue, or its doorbell rung in another process. All wake-ups are
//! edge-triggered, so no source has to be read to be silenced.

use std::os::fd::{AsRawFd, RawFd};
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, OnceLock};

use aenv_common::lock;
use aenv_seccomp::{Filter, Role};
use event_manager::{EventManager, EventOps, EventSet, Events, MutEventSubscriber, SubscriberOps};
use vmm_sys_util::eventfd::{EFD_NONBLOCK, EventFd};

use super::Devices;
use crate::error::{Context, Error};
use crate::process::{Confining, exit_now, take_short_slices};

/// Work to do whenever any of some descriptors becomes readable.
struct Watch {
    sources: Vec<RawFd>,
    work: Box<dyn FnMut() + Send>,
}

impl MutEventSubscriber for Watch {
    fn init(&mut self, ops: &mut EventOps) {
        for &source in &self.sources {
            if let Err(error) = ops.add(Events::new_raw(source, EventSet::IN | EventSet::EDGE_TRIGGERED)) {
                give_up(error);
            }
        }
    }

    fn process(&mut self, _: Events, _: &mut EventOps) {
        (self.work)();
    }
}

/// A guest whose devices are deaf would hang without a word.
fn give_up(error: event_manager::Error) -> ! {
    eprintln!("aenv-vmm: cannot wait for device events: {error}");
    exit_now(1)
}

pub struct DeviceThread {
    toggle: Sender<()>,
    parked: Receiver<()>,
    interrupt: EventFd,
}

impl DeviceThread {
    pub fn spawn(devices: &Arc<OnceLock<Devices>>) -> Result<(Self, Confining), Error> {
        let interrupt = EventFd::new(EFD_NONBLOCK).context("make an eventfd")?;
        let mut events =
            EventManager::new().map_err(std::io::Error::other).context("make an epoll instance")?;
        events.add_subscriber(Watch { sources: vec![interrupt.as_raw_fd()], work: Box::new(|| ()) });
        let ((toggle, toggles), (report_parked, parked)) = (mpsc::channel(), mpsc::channel());
        let devices = devices.clone();
        let work = move || {
            if toggles.recv().is_ok() {
                serve(devices.wait(), events, &toggles, &report_parked);
            }
            // The control thread is ending the process; this one may not make the call that ends a thread.
            loop {
                std::thread::park();
            }
        };
        let confining =
            Confining::spawn("devices".into(), take_short_slices, Filter::new(Role::Devices)?, work)?;
        Ok((Self { toggle, parked, interrupt }, confining))
    }

    /// Returns once the thread has finished its I/O and stands still. It must be running.
    pub fn park(&self) {
        let _ = self.toggle.send(());
        let _ = self.interrupt.write(1);
        let _ = self.parked.recv();
    }

    /// The thread must be parked.
    pub fn unpark(&self) {
        let _ = self.toggle.send(());
    }
}

fn serve(devices: &Devices, mut events: EventManager<Watch>, toggles: &Receiver<()>, parked: &Sender<()>) {
    let serial = devices.serial.clone();
    let sources = vec![lock(&serial).input_fd()];
    events.add_subscriber(Watch { sources, work: Box::new(move || lock(&serial).refill()) });
    for device in devices.virtio.iter().flatten() {
        let device = device.clone();
        events
            .add_subscriber(Watch { sources: device.wake_sources(), work: Box::new(move || device.serve()) });
    }
    loop {
        devices.virtio.iter().flatten().for_each(|device| device.serve());
        while toggles.try_recv().is_err() {
            events.run().unwrap_or_else(|error| give_up(error));
        }
        devices.virtio.iter().flatten().for_each(|device| device.drain());
        if parked.send(()).is_err() || toggles.recv().is_err() {
            return;
        }
    }
}
