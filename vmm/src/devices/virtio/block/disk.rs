//! A disk's layers, and the I/O that moves a request's bytes between them and guest memory.
//!
//! The ring's table of files holds the upper first, then the lowers in order. A write shows in the
//! map only once it has succeeded, so a failed one never exposes what the file held there.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use aenv_overlaybd::{DiskMap, LayerIndex, Piece, Place};
use aenv_vmm_protocol::{Descriptors, FrameError, MAX_LOWERS, PAGE, Upper};
use slab::Slab;
use virtio_bindings::virtio_blk::{VIRTIO_BLK_S_IOERR, VIRTIO_BLK_S_OK};

use super::ring::{Operation, Ring};
use crate::devices::virtio::{Buffers, Fault};
use crate::error::{Context, Error};
use crate::memory::GuestMemory;

const UPPER_FILE: usize = 0;
const FIRST_LOWER_FILE: usize = 1;

/// See [`Upper`].
pub struct UpperFiles {
    pub writer: File,
    pub reader: File,
}

impl UpperFiles {
    pub fn take(upper: &Upper, descriptors: &mut Descriptors) -> Result<Self, FrameError> {
        Ok(Self { writer: descriptors.take(upper.writer)?, reader: descriptors.take(upper.reader)? })
    }
}

fn read_indexes(lowers: &[File]) -> Result<Vec<LayerIndex>, Error> {
    if !(1..=MAX_LOWERS).contains(&lowers.len()) {
        return Err(Error::BadRequest("a drive has 1 to 255 sealed layers"));
    }
    let read = |(position, file)| {
        LayerIndex::read_file_or_device(file).map_err(|source| Error::Layer { position, source })
    };
    lowers.iter().enumerate().map(read).collect()
}

/// Names an open request.
#[derive(Clone, Copy)]
pub struct Ticket(usize);

struct Open<R> {
    request: R,
    status: u8,
    /// Operations in flight, and one more until the request is closed.
    holds: usize,
}

/// One operation in flight.
struct Transfer {
    ticket: Ticket,
    piece: Piece,
    is_write: bool,
}

/// `R` is the device's own record of a request, which it gets back when the request is finished.
pub struct Disk<R> {
    map: DiskMap,
    size: u64,
    lowers: usize,
    /// A read-only disk has none.
    upper: Option<UpperFiles>,
    upper_limit: Option<u64>,
    ring: Ring,
    requests: Requests<R>,
    transfers: Slab<Transfer>,
}

struct Requests<R> {
    open: Slab<Open<R>>,
    finished: Vec<(R, u8)>,
}

impl<R> Requests<R> {
    fn release(&mut self, ticket: Ticket, status: u8) {
        let open = &mut self.open[ticket.0];
        open.status = open.status.max(status);
        open.holds -= 1;
        if open.holds == 0 {
            let Open { request, status, .. } = self.open.remove(ticket.0);
            self.finished.push((request, status));
        }
    }
}

impl<R> Disk<R> {
    pub fn new(
        mut ring: Ring,
        lowers: &[File],
        upper: Option<UpperFiles>,
        upper_limit: Option<u64>,
    ) -> Result<Self, Error> {
        let indexes = read_indexes(lowers)?;
        let size = indexes.last().map_or(0, LayerIndex::virtual_size);
        let writer = upper.as_ref().map(|upper| &upper.writer);
        let files: Vec<_> = [writer].into_iter().chain(lowers.iter().map(Some)).collect();
        ring.set_files(UPPER_FILE, &files).context("attach a disk's layers")?;
        let map = DiskMap::new(size, &indexes.iter().collect::<Vec<_>>());
        let requests = Requests { open: Slab::new(), finished: Vec::new() };
        Ok(Self {
            map,
            size,
            lowers: lowers.len(),
            upper,
            upper_limit,
            ring,
            requests,
            transfers: Slab::new(),
        })
    }

    /// In whole blocks.
    pub fn size(&self) -> u64 {
        self.size & !(PAGE - 1)
    }

    pub fn is_read_only(&self) -> bool {
        self.upper.is_none()
    }

    pub fn completions_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }

    /// Nothing may be in flight. On an error the disk goes on as it was.
    pub fn seal(&mut self, next: UpperFiles) -> Result<bool, Error> {
        let Some(upper) = self.upper.as_ref().filter(|_| !self.map.upper_is_empty()) else {
            return Ok(false);
        };
        if self.lowers == MAX_LOWERS {
            return Err(Error::BadRequest("a disk has too many layers to take another"));
        }
        let new_lower = FIRST_LOWER_FILE + self.lowers;
        self.ring.set_files(new_lower, &[Some(&upper.reader)]).context("attach a sealed layer")?;
        self.map.seal_upper(&upper.writer).context("seal a disk's layer")?;
        self.replace_files(UPPER_FILE, &[Some(&next.writer)]);
        self.upper = Some(next);
        self.lowers += 1;
        Ok(true)
    }

    /// If this fails, the server finds the layer invalid.
    pub fn finish(&mut self) {
        if let Some(upper) = self.upper.as_ref().filter(|_| !self.map.upper_is_empty()) {
            let _ = self.map.seal_upper(&upper.writer);
        }
    }

    /// Nothing may be in flight.
    pub fn replace_lowers(&mut self, lowers: &[File]) -> Result<(), Error> {
        let indexes = read_indexes(lowers)?;
        if indexes.last().map(LayerIndex::virtual_size) != Some(self.size) {
            return Err(Error::BadRequest("the new layers are of another size than the disk"));
        }
        let mut files: Vec<_> = lowers.iter().map(Some).collect();
        files.resize(files.len().max(self.lowers), None);
        self.replace_files(FIRST_LOWER_FILE, &files);
        self.map.replace_lowers(&indexes.iter().collect::<Vec<_>>());
        self.lowers = lowers.len();
        Ok(())
    }

    /// The kernel drops the old file before it can fail, so there is no way back. Stopping is better
    /// than serving a guest the wrong file.
    fn replace_files(&mut self, first: usize, files: &[Option<&File>]) {
        if let Err(error) = self.ring.set_files(first, files) {
            eprintln!("aenv-vmm: cannot attach a disk's layers: {error}");
            crate::process::exit_now(1);
        }
    }

    pub fn open(&mut self, request: R) -> Ticket {
        Ticket(self.requests.open.insert(Open { request, status: VIRTIO_BLK_S_OK as u8, holds: 1 }))
    }

    /// Says that the request will start no more I/O. It is finished when its I/O is.
    pub fn close(&mut self, ticket: Ticket, status: u8) {
        self.requests.release(ticket, status);
    }

    pub fn open_requests(&self) -> usize {
        self.requests.open.len() + self.requests.finished.len()
    }

    /// Finished requests with their virtio status.
    pub fn take_finished(&mut self) -> impl Iterator<Item = (R, u8)> {
        self.requests.finished.drain(..)
    }

    pub fn zero(&mut self, offset: u64, len: u64) {
        self.map.zero(offset, len);
    }

    pub fn read(
        &mut self,
        ticket: Ticket,
        offset: u64,
        mut into: Buffers,
        memory: &GuestMemory,
    ) -> Result<(), Fault> {
        // Marking early is safe: no capture happens while a request is open.
        into.mark_written(memory)?;
        for piece in self.map.resolve(offset, into.len() as u64) {
            let part = into.take(piece.len as usize)?;
            self.start(Transfer { ticket, piece, is_write: false }, part, memory)?;
        }
        Ok(())
    }

    pub fn write(
        &mut self,
        ticket: Ticket,
        offset: u64,
        mut from: Buffers,
        memory: &GuestMemory,
    ) -> Result<(), Fault> {
        let len = from.len() as u64;
        if let Some(limit) = self.upper_limit.filter(|limit| self.map.upper_bytes() + len > *limit) {
            let is_new = |piece: &Piece| !matches!(piece.place, Place::Upper { .. });
            let growth: u64 =
                self.map.resolve(offset, len).into_iter().filter(is_new).map(|piece| piece.len).sum();
            if growth > 0 && self.map.upper_bytes() + growth > limit {
                return Err(io::Error::from(io::ErrorKind::StorageFull).into());
            }
        }
        for piece in self.map.reserve(offset, len) {
            let part = from.take(piece.len as usize)?;
            self.start(Transfer { ticket, piece, is_write: true }, part, memory)?;
        }
        Ok(())
    }

    fn start(&mut self, transfer: Transfer, buffers: Buffers, memory: &GuestMemory) -> Result<(), Fault> {
        let is_aligned =
            || buffers.segments().all(|(address, len)| (address.0 | len as u64).is_multiple_of(PAGE));
        let (file, offset) = match transfer.piece.place {
            Place::Zero => return buffers.fill_with_zeros(memory),
            Place::Upper { file_offset } if !is_aligned() => {
                return self.bounce(&transfer, file_offset, buffers, memory);
            }
            Place::Upper { file_offset } => (UPPER_FILE, file_offset),
            Place::Lower { layer, file_offset } => (FIRST_LOWER_FILE + layer, file_offset),
        };
        let (segments, is_write) = (buffers.iovecs(memory)?, transfer.is_write);
        self.requests.open[transfer.ticket.0].holds += 1;
        let tag = self.transfers.insert(transfer) as u64;
        self.ring.push(Operation { is_write, file: file as u32, offset, segments, tag });
        Ok(())
    }

    /// The upper may be open for direct I/O, which needs aligned memory. Only a guest's own direct
    /// I/O brings any other, so it takes this simple, waiting path.
    fn bounce(
        &mut self,
        transfer: &Transfer,
        offset: u64,
        mut buffers: Buffers,
        memory: &GuestMemory,
    ) -> Result<(), Fault> {
        let upper = &self.upper.as_ref().ok_or(Fault::Driver("the disk is read-only"))?.writer;
        let mut space = vec![0; buffers.len() + PAGE as usize];
        let start = space.as_ptr().align_offset(PAGE as usize);
        let aligned = &mut space[start..start + buffers.len()];
        if transfer.is_write {
            buffers.read(memory, aligned)?;
            upper.write_all_at(aligned, offset)?;
            self.map.commit(&transfer.piece);
            Ok(())
        } else {
            upper.read_exact_at(aligned, offset)?;
            buffers.write(memory, aligned)
        }
    }

    /// Moves the I/O along; with `to_the_end`, until none is in flight.
    pub fn advance(&mut self, to_the_end: bool) -> io::Result<()> {
        self.ring.advance(to_the_end, |tag, result| {
            let transfer = self.transfers.remove(tag as usize);
            let is_whole = u64::try_from(result) == Ok(transfer.piece.len);
            if is_whole && transfer.is_write {
                self.map.commit(&transfer.piece);
            }
            self.requests
                .release(transfer.ticket, if is_whole { VIRTIO_BLK_S_OK } else { VIRTIO_BLK_S_IOERR } as u8);
        })
    }
}
