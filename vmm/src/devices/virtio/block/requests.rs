//! The requests that a disk has open. Each is finished when nothing holds it any more.

use slab::Slab;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};

pub fn status(has_succeeded: bool) -> u8 {
    (if has_succeeded { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR }) as u8
}

/// Names an open request.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

struct Open<R> {
    request: R,
    status: u8,
    holds: usize,
    ends_with_flush: bool,
}

/// `R` is the device's own record of a request, which it gets back when the request is finished.
pub struct Requests<R> {
    open: Slab<Open<R>>,
    /// Those that wait only for a flush to begin, which holds each once.
    pub unflushed: Vec<Ticket>,
    /// With their virtio status.
    pub finished: Vec<(R, u8)>,
}

impl<R> Requests<R> {
    pub fn new() -> Self {
        Self { open: Slab::new(), unflushed: Vec::new(), finished: Vec::new() }
    }

    /// The caller holds it once.
    pub fn open(&mut self, request: R, ends_with_flush: bool) -> Ticket {
        Ticket(self.open.insert(Open { request, status: status(true), holds: 1, ends_with_flush }))
    }

    pub fn hold(&mut self, ticket: Ticket) {
        self.open[ticket.0].holds += 1;
    }

    pub fn release(&mut self, ticket: Ticket, status: u8) {
        let open = &mut self.open[ticket.0];
        open.status = open.status.max(status);
        if open.holds > 1 {
            open.holds -= 1;
        } else if std::mem::take(&mut open.ends_with_flush) {
            self.unflushed.push(ticket);
        } else {
            let Open { request, status, .. } = self.open.remove(ticket.0);
            self.finished.push((request, status));
        }
    }

    pub fn count(&self) -> usize {
        self.open.len() + self.finished.len()
    }
}
