//! A disk's layers, and the I/O that moves a request's bytes between them and guest memory.
//!
//! The ring's table of files holds the upper first, then the lowers in order. A write shows in the
//! map only once it has succeeded, so a failed one never exposes what the file held there.

use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::fs::FileExt;

use aenv_overlaybd::{DATA_START, DiskMap, LayerIndex, Piece, Place};
use aenv_vmm_protocol::{IoLimits, MAX_LOWERS, PAGE};
use slab::Slab;

use super::files::{DriveFiles, LowerFiles, UpperFiles};
use super::flush::Flusher;
use super::requests::{Requests, Ticket, status};
use super::ring::{Kind, Operation, Ring};
use super::room::Room;
use super::verify::{Verdict, Verifier};
use crate::devices::virtio::{Buffers, Fault};
use crate::error::{Context, Error};
use crate::memory::GuestMemory;
use crate::notice::Notices;

const UPPER_FILE: usize = 0;
const FIRST_LOWER_FILE: usize = 1;
/// The tag of the one sync that may be in flight.
const SYNC: u64 = u64::MAX;
/// Room for the log's pages about writes that are still in flight, and for a small index.
const SPARE_BYTES: u64 = 64 << 10;

fn read_indexes(lowers: &[LowerFiles]) -> Result<Vec<LayerIndex>, Error> {
    if !(1..=MAX_LOWERS).contains(&lowers.len()) {
        return Err(Error::BadRequest("a drive has 1 to 255 sealed layers"));
    }
    let read = |(position, lower): (_, &LowerFiles)| {
        LayerIndex::read_file_or_device(&lower.layer).map_err(|source| Error::Layer { position, source })
    };
    lowers.iter().enumerate().map(read).collect()
}

fn verifiers(lowers: Vec<LowerFiles>) -> Result<Vec<Option<Verifier>>, Error> {
    let verifier =
        |(position, lower)| Verifier::new(lower).map_err(|source| Error::Layer { position, source });
    lowers.into_iter().enumerate().map(verifier).collect()
}

/// One read or write in flight.
struct Transfer {
    ticket: Ticket,
    piece: Piece,
    kind: Kind,
    buffers: Buffers,
}

/// `R` is the device's own record of a request, which it gets back when the request is finished.
pub struct Disk<R> {
    map: DiskMap,
    size: u64,
    /// One for each lower. Those that this disk sealed itself, and remote ones, have no verifier.
    lowers: Vec<Option<Verifier>>,
    /// A read-only disk has none.
    upper: Option<UpperFiles>,
    upper_limit: Option<u64>,
    room: Room,
    /// Present if the disk is durable.
    flusher: Option<Flusher>,
    ring: Ring,
    notices: Notices,
    requests: Requests<R>,
    transfers: Slab<Transfer>,
    /// Reads from lowers that have ended, and have not passed their checksums yet.
    unverified: Vec<Transfer>,
}

impl<R> Disk<R> {
    pub fn new(mut ring: Ring, notices: Notices, files: DriveFiles, limits: IoLimits) -> Result<Self, Error> {
        let DriveFiles { lowers, upper, is_durable } = files;
        let indexes = read_indexes(&lowers)?;
        let size = indexes.last().map_or(0, LayerIndex::virtual_size);
        let writer = upper.as_ref().map(|upper| &upper.writer);
        let files: Vec<_> =
            [writer].into_iter().chain(lowers.iter().map(|lower| Some(&lower.layer))).collect();
        ring.set_files(UPPER_FILE, &files).context("attach a disk's layers")?;
        let mut map = DiskMap::new(size, &indexes.iter().collect::<Vec<_>>());
        Ok(Self {
            flusher: is_durable.then(|| Flusher::new(&mut map)),
            map,
            size,
            lowers: verifiers(lowers)?,
            upper,
            upper_limit: limits.upper_bytes,
            room: Room::new(limits.free_bytes),
            ring,
            notices,
            requests: Requests::new(),
            transfers: Slab::new(),
            unverified: Vec::new(),
        })
    }

    /// In whole blocks.
    pub fn size(&self) -> u64 {
        self.size & !(PAGE - 1)
    }

    pub fn is_read_only(&self) -> bool {
        self.upper.is_none()
    }

    pub fn is_written(&self) -> bool {
        !self.map.upper_is_empty()
    }

    pub fn is_durable(&self) -> bool {
        self.flusher.is_some()
    }

    pub fn completions_fd(&self) -> RawFd {
        self.ring.as_raw_fd()
    }

    /// Nothing may be in flight. On an error the disk goes on as it was.
    pub fn seal(&mut self, next: UpperFiles) -> Result<bool, Error> {
        let Some(upper) = self.upper.as_ref().filter(|_| !self.map.upper_is_empty()) else {
            return Ok(false);
        };
        if self.lowers.len() == MAX_LOWERS {
            return Err(Error::BadRequest("a disk has too many layers to take another"));
        }
        let new_lower = FIRST_LOWER_FILE + self.lowers.len();
        self.ring.set_files(new_lower, &[Some(&upper.reader)]).context("attach a sealed layer")?;
        self.flusher.iter_mut().for_each(|flusher| flusher.flush_now(&mut self.map, &upper.writer));
        // Sealing cuts off the room that was allocated ahead.
        self.room = Room::new(self.room.free_bytes);
        self.map.seal_upper(&upper.writer).context("seal a disk's layer")?;
        self.flusher.iter_mut().for_each(|flusher| flusher.begin_upper(&mut self.map));
        self.replace_files(UPPER_FILE, &[Some(&next.writer)]);
        self.upper = Some(next);
        self.lowers.push(None);
        Ok(true)
    }

    /// If this fails, the server finds the layer invalid.
    pub fn finish(&mut self) {
        if let Some(upper) = self.upper.as_ref().filter(|_| !self.map.upper_is_empty()) {
            self.flusher.iter_mut().for_each(|flusher| flusher.flush_now(&mut self.map, &upper.writer));
            let _ = self.map.seal_upper(&upper.writer);
        }
    }

    /// Nothing may be in flight.
    pub fn replace_lowers(&mut self, lowers: Vec<LowerFiles>) -> Result<(), Error> {
        let indexes = self.attach_lowers(lowers)?;
        self.map.replace_lowers(&indexes.iter().collect::<Vec<_>>());
        Ok(())
    }

    /// Becomes another disk of the same size. Nothing may be in flight.
    pub fn replace(&mut self, DriveFiles { lowers, upper, is_durable }: DriveFiles) -> Result<(), Error> {
        let indexes = self.attach_lowers(lowers)?;
        self.replace_files(UPPER_FILE, &[upper.as_ref().map(|upper| &upper.writer)]);
        self.map = DiskMap::new(self.size, &indexes.iter().collect::<Vec<_>>());
        self.flusher = is_durable.then(|| Flusher::new(&mut self.map));
        (self.upper, self.room) = (upper, Room::new(self.room.free_bytes));
        Ok(())
    }

    fn attach_lowers(&mut self, lowers: Vec<LowerFiles>) -> Result<Vec<LayerIndex>, Error> {
        let indexes = read_indexes(&lowers)?;
        if indexes.last().map(LayerIndex::virtual_size) != Some(self.size) {
            return Err(Error::BadRequest("the new layers are of another size than the disk"));
        }
        let mut files: Vec<_> = lowers.iter().map(|lower| Some(&lower.layer)).collect();
        files.resize(files.len().max(self.lowers.len()), None);
        self.replace_files(FIRST_LOWER_FILE, &files);
        self.lowers = verifiers(lowers).unwrap_or_else(|error| give_up(error));
        Ok(indexes)
    }

    /// The kernel drops the old file before it can fail, so there is no way back. Stopping is better
    /// than serving a guest the wrong file.
    fn replace_files(&mut self, first: usize, files: &[Option<&File>]) {
        self.ring.set_files(first, files).unwrap_or_else(|error| give_up(error));
    }

    pub fn set_free_bytes(&mut self, bytes: u64) {
        self.room.free_bytes = Some(bytes);
    }

    /// Whether the host has room for a change that brings `len` bytes.
    pub fn has_room(&mut self, len: u64) -> bool {
        let Some(upper) = self.upper.as_ref().filter(|_| len > 0 || self.is_durable()) else { return true };
        let log = self.flusher.as_ref().map_or(0, Flusher::pending_bytes);
        self.room.allocate(&upper.writer, DATA_START + self.map.upper_bytes() + len + log + SPARE_BYTES)
    }

    /// With `ends_with_flush`, a durable disk is flushed before the request is finished.
    pub fn open(&mut self, request: R, ends_with_flush: bool) -> Ticket {
        self.requests.open(request, ends_with_flush && self.flusher.is_some())
    }

    /// Says that the request will start no more I/O. It is finished when its I/O is.
    pub fn close(&mut self, ticket: Ticket, status: u8) {
        self.requests.release(ticket, status);
    }

    pub fn open_requests(&self) -> usize {
        self.requests.count()
    }

    /// Whether a read waits for a layer to be repaired. Nothing says when that has happened.
    pub fn awaits_repair(&self) -> bool {
        !self.unverified.is_empty()
    }

    /// Finished requests with their virtio status.
    pub fn take_finished(&mut self) -> impl Iterator<Item = (R, u8)> {
        self.requests.finished.drain(..)
    }

    pub fn zero(&mut self, offset: u64, len: u64) {
        commit(&mut self.map, &mut self.flusher, Piece { offset, len, place: Place::Zero });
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
            let buffers = into.take(piece.len as usize)?;
            self.start(Transfer { ticket, piece, kind: Kind::Read, buffers }, memory)?;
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
            let buffers = from.take(piece.len as usize)?;
            self.start(Transfer { ticket, piece, kind: Kind::Write, buffers }, memory)?;
        }
        Ok(())
    }

    fn start(&mut self, transfer: Transfer, memory: &GuestMemory) -> Result<(), Fault> {
        let is_aligned =
            transfer.buffers.segments().all(|(address, len)| (address.0 | len as u64).is_multiple_of(PAGE));
        let (file, offset) = match transfer.piece.place {
            Place::Zero => return transfer.buffers.fill_with_zeros(memory),
            Place::Upper { file_offset } if !is_aligned => return self.bounce(transfer, file_offset, memory),
            Place::Upper { file_offset } => (UPPER_FILE, file_offset),
            Place::Lower { layer, file_offset } => (FIRST_LOWER_FILE + layer, file_offset),
        };
        let (segments, kind) = (transfer.buffers.iovecs(memory)?, transfer.kind);
        self.requests.hold(transfer.ticket);
        let tag = self.transfers.insert(transfer) as u64;
        self.ring.push(Operation { kind, file: file as u32, offset, segments, tag });
        Ok(())
    }

    /// The upper may be open for direct I/O, which needs aligned memory. Only a guest's own direct
    /// I/O brings any other, so it takes this simple, waiting path.
    fn bounce(&mut self, transfer: Transfer, offset: u64, memory: &GuestMemory) -> Result<(), Fault> {
        let Transfer { piece, kind, mut buffers, .. } = transfer;
        let upper = &self.upper.as_ref().ok_or(Fault::Driver("the disk is read-only"))?.writer;
        let mut space = vec![0; buffers.len() + PAGE as usize];
        let start = space.as_ptr().align_offset(PAGE as usize);
        let aligned = &mut space[start..start + buffers.len()];
        if kind == Kind::Write {
            buffers.read(memory, aligned)?;
            upper.write_all_at(aligned, offset)?;
            commit(&mut self.map, &mut self.flusher, piece);
            Ok(())
        } else {
            upper.read_exact_at(aligned, offset)?;
            buffers.write(memory, aligned)
        }
    }

    /// Moves the I/O along; with `to_the_end`, until none is in flight.
    pub fn advance(&mut self, to_the_end: bool, memory: &GuestMemory) -> io::Result<()> {
        loop {
            let mut synced = None;
            self.ring.advance(to_the_end, |tag, result| {
                if tag == SYNC {
                    synced =
                        Some(if result < 0 { Err(io::Error::from_raw_os_error(-result)) } else { Ok(()) });
                    return;
                }
                let transfer = self.transfers.remove(tag as usize);
                let is_whole = u64::try_from(result) == Ok(transfer.piece.len);
                if is_whole && matches!(transfer.piece.place, Place::Lower { .. }) {
                    return self.unverified.push(transfer);
                }
                if is_whole && transfer.kind == Kind::Write {
                    commit(&mut self.map, &mut self.flusher, transfer.piece);
                }
                self.requests.release(transfer.ticket, status(is_whole));
            })?;
            self.verify(to_the_end, memory);
            let Some((flusher, upper)) = self.flusher.as_mut().zip(self.upper.as_ref()) else {
                return Ok(());
            };
            if !flusher.advance(synced, &mut self.map, &upper.writer, &mut self.requests) {
                return Ok(());
            }
            let file = UPPER_FILE as u32;
            self.ring.push(Operation { kind: Kind::Sync, file, offset: 0, segments: Vec::new(), tag: SYNC });
        }
    }

    fn verify(&mut self, is_last_chance: bool, memory: &GuestMemory) {
        self.unverified.retain(|Transfer { ticket, piece, buffers, .. }| {
            let verdict = match piece.place {
                Place::Lower { layer, file_offset } if let Some(verifier) = &mut self.lowers[layer] => {
                    verifier.judge(file_offset, buffers, memory, &self.notices)
                }
                _ => Verdict::Sound,
            };
            let waits = matches!(verdict, Verdict::Suspect) && !is_last_chance;
            if !waits {
                self.requests.release(*ticket, status(matches!(verdict, Verdict::Sound)));
            }
            waits
        });
    }
}

fn commit(map: &mut DiskMap, flusher: &mut Option<Flusher>, piece: Piece) {
    flusher.iter_mut().for_each(|flusher| flusher.note(map, piece));
    map.commit(&piece);
}

fn give_up(error: impl std::fmt::Display) -> ! {
    eprintln!("aenv-vmm: cannot attach a disk's layers: {error}");
    crate::process::exit_now(1)
}
