//! Where each byte of a disk lives: sealed lowers under one hybrid upper. No data moves here.
//!
//! The first write to a page of the disk gives it a page of the upper's file, which it keeps until the
//! upper is sealed. So rewrites go in place, writes in flight never compete for space, data stays
//! page-aligned, and the upper never outgrows the disk, whatever the order of writes and discards.

use std::fs::File;
use std::io;

use crate::piece::PieceMap;
use crate::{DATA_START, Extent, LayerIndex, PAGE, Piece, Place, flatten, write_header, write_index};

/// The map of one disk. Ranges given to it lie within the disk; those written are whole sectors.
#[derive(Clone, Debug)]
pub struct DiskMap {
    virtual_size: u64,
    depth: usize,
    lowers: PieceMap,
    /// What readers see of the upper.
    upper: PieceMap,
    /// The room given out in the upper's file, written or not.
    slots: PieceMap,
    upper_end: u64,
}

impl DiskMap {
    /// A disk of `lowers`, lowest first, under an empty upper.
    pub fn new(virtual_size: u64, lowers: &[&LayerIndex]) -> Self {
        let mut map = Self {
            virtual_size,
            depth: 0,
            lowers: PieceMap::default(),
            upper: PieceMap::default(),
            slots: PieceMap::default(),
            upper_end: DATA_START,
        };
        map.replace_lowers(lowers);
        map
    }

    /// The disk's size.
    pub fn virtual_size(&self) -> u64 {
        self.virtual_size
    }

    /// Swaps all lowers for others with the same contents, after compaction. The upper stays.
    pub fn replace_lowers(&mut self, lowers: &[&LayerIndex]) {
        self.depth = lowers.len();
        self.lowers =
            PieceMap::from_sorted(flatten(lowers).into_iter().filter(|piece| piece.place != Place::Zero));
    }

    /// Where to read a range from. The pieces cover it, in order.
    pub fn resolve(&self, offset: u64, len: u64) -> Vec<Piece> {
        let mut pieces = Vec::new();
        self.upper.walk(offset, offset + len, |offset, len, place| match place {
            Some(place) => Piece { offset, len, place }.append_to(&mut pieces),
            None => self.lowers.walk(offset, offset + len, |offset, len, place| {
                Piece { offset, len, place: place.unwrap_or(Place::Zero) }.append_to(&mut pieces);
            }),
        });
        pieces
    }

    /// Where in the upper to write a range. [`commit`](Self::commit) each piece once it is written.
    pub fn reserve(&mut self, offset: u64, len: u64) -> Vec<Piece> {
        if len == 0 {
            return Vec::new();
        }
        let end = offset + len;
        let mut pieces = Vec::new();
        let mut fresh = Vec::new();
        self.slots.walk(offset - offset % PAGE, end.next_multiple_of(PAGE), |start, len, place| {
            let slot = Piece {
                offset: start,
                len,
                place: place.unwrap_or(Place::Upper { file_offset: self.upper_end }),
            };
            if place.is_none() {
                self.upper_end += len;
                fresh.push(slot);
            }
            slot.clipped(offset, end).append_to(&mut pieces);
        });
        fresh.into_iter().for_each(|slot| self.slots.insert(slot));
        pieces
    }

    /// Gives out a page of the upper's file that holds no part of the disk.
    pub(crate) fn reserve_page(&mut self) -> u64 {
        self.upper_end += PAGE;
        self.upper_end - PAGE
    }

    /// Shows readers a piece that was reserved in the current upper and has been written.
    pub fn commit(&mut self, piece: &Piece) {
        self.upper.insert(*piece);
    }

    /// Makes a range read as zeros.
    pub fn zero(&mut self, offset: u64, len: u64) {
        self.upper.insert(Piece { offset, len, place: Place::Zero });
    }

    /// Whether nothing has changed since the last seal.
    pub fn upper_is_empty(&self) -> bool {
        self.upper.is_empty()
    }

    /// The room that data takes in the upper's file.
    pub fn upper_bytes(&self) -> u64 {
        self.upper_end - DATA_START
    }

    /// Turns the upper's `file` into a sealed layer, which becomes the top lower; a new upper begins.
    ///
    /// No write may be in flight. On an error nothing changes, and the upper stays usable.
    pub fn seal_upper(&mut self, file: &File) -> io::Result<()> {
        let extents = || {
            self.upper.iter().map(|piece| {
                let data = match piece.place {
                    Place::Upper { file_offset } => Some(file_offset),
                    Place::Zero | Place::Lower { .. } => None,
                };
                Extent { offset: piece.offset, len: piece.len, data }
            })
        };
        write_header(file, self.virtual_size)?;
        write_index(file, self.virtual_size, self.upper_end, extents())?;
        let layer = self.depth;
        for Extent { offset, len, data } in extents() {
            let place = data.map_or(Place::Zero, |file_offset| Place::Lower { layer, file_offset });
            self.lowers.insert(Piece { offset, len, place });
        }
        self.depth += 1;
        self.upper = PieceMap::default();
        self.slots = PieceMap::default();
        self.upper_end = DATA_START;
        Ok(())
    }
}
