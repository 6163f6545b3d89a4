//! The log that lets an upper outlive its writer: at each flush it gets the ranges that have changed places.
//!
//! It is a chain of pages among the upper's data, from the first page after the header. A page is `AENVFLSH`,
//! a version, a count, the offset of the next page, that many entries, and a CRC32C at its end. An entry is
//! an offset on the disk, a length, and an offset in the file, which is 0 for zeros. The first page that is
//! not whole ends the log, so data must be synced before the entry that names it is written.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use crate::lsmt::Aligned;
use crate::piece::PieceMap;
use crate::source::{put, u32_at, u64_at};
use crate::{DATA_START, DiskMap, Error, LayerWriter, PAGE, Piece, Place, Source};

const MAGIC: &[u8; 8] = b"AENVFLSH";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 24;
const ENTRY_BYTES: usize = 24;
const CRC_AT: usize = PAGE as usize - 4;
const ENTRIES_PER_PAGE: usize = (CRC_AT - HEADER_BYTES) / ENTRY_BYTES;

/// The writer's side of one upper's log. Ranges given to it are whole pages.
pub struct FlushLog {
    /// Where its next page goes.
    next: u64,
    changes: PieceMap,
}

impl FlushLog {
    /// Begins the log of an upper to which nothing has been written.
    pub fn begin(map: &mut DiskMap) -> Self {
        Self { next: map.reserve_page(), changes: PieceMap::default() }
    }

    /// Takes note of a piece that is about to be committed to `map`, or zeroed there.
    pub fn note(&mut self, map: &DiskMap, piece: Piece) {
        if map.resolve(piece.offset, piece.len) != [piece] {
            self.changes.insert(piece);
        }
    }

    /// The most room that the changes so far will take.
    pub fn pending_bytes(&self) -> u64 {
        self.changes.len().div_ceil(ENTRIES_PER_PAGE) as u64 * PAGE
    }

    /// The changes so far, to be [appended](Self::append) once the upper has been synced.
    pub fn take_changes(&mut self) -> Vec<Piece> {
        std::mem::take(&mut self.changes).iter().copied().collect()
    }

    /// Writes changes to the upper, which must then be synced again. After an error the log is of no more use.
    pub fn append(&mut self, map: &mut DiskMap, upper: &File, changes: &[Piece]) -> io::Result<()> {
        for pieces in changes.chunks(ENTRIES_PER_PAGE) {
            let (mut page, next) = (Aligned([0; PAGE as usize]), map.reserve_page());
            put(&mut page.0, 0, MAGIC);
            put(&mut page.0, 8, [VERSION, pieces.len() as u32].map(u32::to_le_bytes).as_flattened());
            put(&mut page.0, 16, &next.to_le_bytes());
            for (at, piece) in (HEADER_BYTES..).step_by(ENTRY_BYTES).zip(pieces) {
                let data = if let Place::Upper { file_offset } = piece.place { file_offset } else { 0 };
                put(&mut page.0, at, [piece.offset, piece.len, data].map(u64::to_le_bytes).as_flattened());
            }
            let crc = crc32c::crc32c(&page.0[..CRC_AT]);
            put(&mut page.0, CRC_AT, &crc.to_le_bytes());
            upper.write_all_at(&page.0, std::mem::replace(&mut self.next, next))?;
        }
        Ok(())
    }
}

/// Writes to `out` one layer with all that was flushed to `uppers`, oldest first. If there is nothing, it
/// writes nothing and says so. The uppers may have been sealed since, and are not trusted.
pub fn replay_flushes(uppers: &[File], virtual_size: u64, out: &File) -> Result<bool, Error> {
    let mut flushed = PieceMap::default();
    for (layer, upper) in uppers.iter().enumerate() {
        read_log(upper, layer, virtual_size, &mut flushed)?;
    }
    if flushed.is_empty() {
        return Ok(false);
    }
    let mut writer = LayerWriter::new(out, virtual_size)?;
    for piece in flushed.iter() {
        match piece.place {
            Place::Lower { layer, file_offset } => {
                writer.copy(piece.offset, piece.len, &uppers[layer], file_offset)?
            }
            Place::Zero | Place::Upper { .. } => writer.zero(piece.offset, piece.len)?,
        }
    }
    writer.seal().map(|()| true)
}

fn read_log(upper: &File, layer: usize, virtual_size: u64, into: &mut PieceMap) -> Result<(), Error> {
    let (size, mut at, mut page) = (upper.size()?, DATA_START, [0; PAGE as usize]);
    let fits = |offset: u64, len: u64, size: u64| {
        (offset | len).is_multiple_of(PAGE) && offset.checked_add(len).is_some_and(|end| end <= size)
    };
    while fits(at, PAGE, size) {
        upper.read_into(&mut page, at)?;
        let (version, count, next) = (u32_at(&page, 8), u32_at(&page, 12) as usize, u64_at(&page, 16));
        if !page.starts_with(MAGIC) || crc32c::crc32c(&page[..CRC_AT]) != u32_at(&page, CRC_AT) || next <= at
        {
            break;
        }
        if version > VERSION {
            return Err(Error::Unsupported(format!("its log's version {version} is newer than {VERSION}")));
        }
        for entry in page[HEADER_BYTES..CRC_AT].chunks_exact(ENTRY_BYTES).take(count) {
            let [offset, len, file_offset] = [0, 8, 16].map(|field| u64_at(entry, field));
            let place = if file_offset == 0 { Place::Zero } else { Place::Lower { layer, file_offset } };
            if !fits(offset, len, virtual_size) || (place != Place::Zero && !fits(file_offset, len, size)) {
                return Ok(());
            }
            into.insert(Piece { offset, len, place });
        }
        at = next;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{Layer, Stack};

    const PAGES: usize = 400;
    const SIZE: u64 = PAGES as u64 * PAGE;

    /// The first byte of each page that the logs give; `None` if they give none.
    fn replayed(uppers: &[File]) -> Option<Vec<u8>> {
        let (out, mut bytes) = (tempfile::tempfile().unwrap(), vec![0; SIZE as usize]);
        replay_flushes(uppers, SIZE, &out).unwrap().then_some(())?;
        Stack::new(vec![Layer::open_plain(out).unwrap()]).unwrap().read_into(&mut bytes, 0).unwrap();
        Some(bytes.into_iter().step_by(PAGE as usize).collect())
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(40))]
        /// Of a page that changed after the last flush, any value that it has had since then may be found.
        #[test]
        fn whatever_was_flushed_is_replayed(steps in prop::collection::vec((0..8, 0..PAGES, 1..3usize, 1..=255u8), 1..40)) {
            let (mut map, mut uppers) = (DiskMap::new(SIZE, &[]), vec![tempfile::tempfile().unwrap()]);
            let (mut log, mut allowed) = (FlushLog::begin(&mut map), vec![vec![0]; PAGES]);
            for (kind, first, stride, value) in steps {
                let upper = uppers.last().unwrap();
                if kind < 3 {
                    let changes = log.take_changes();
                    log.append(&mut map, upper, &changes).unwrap();
                    allowed.iter_mut().for_each(|values| drop(values.drain(..values.len() - 1)));
                }
                if kind == 0 {
                    map.seal_upper(upper).unwrap();
                    uppers.push(tempfile::tempfile().unwrap());
                    log = FlushLog::begin(&mut map);
                    continue;
                }
                for page in (first..PAGES).step_by(stride).filter(|_| kind >= 3) {
                    let offset = page as u64 * PAGE;
                    let piece = match kind {
                        3 => Piece { offset, len: PAGE, place: Place::Zero },
                        _ => map.reserve(offset, PAGE)[0],
                    };
                    if let Place::Upper { file_offset } = piece.place {
                        upper.write_all_at(&[value; PAGE as usize], file_offset).unwrap();
                    }
                    log.note(&map, piece);
                    map.commit(&piece);
                    allowed[page].push(if kind == 3 { 0 } else { value });
                }
            }
            let found = replayed(&uppers).unwrap_or(vec![0; PAGES]);
            prop_assert!(found.iter().zip(&allowed).all(|(found, allowed)| allowed.contains(found)));
        }
    }

    #[test]
    fn a_torn_page_or_an_impossible_entry_ends_the_log() {
        let flushed = |second: Piece| {
            let (mut map, upper) = (DiskMap::new(SIZE, &[]), tempfile::tempfile().unwrap());
            let (mut log, first) = (FlushLog::begin(&mut map), map.reserve(0, PAGE)[0]);
            upper.write_all_at(&[5; PAGE as usize], 2 * PAGE).unwrap();
            [first, second].into_iter().for_each(|piece| log.append(&mut map, &upper, &[piece]).unwrap());
            upper
        };
        let zeros = Piece { offset: 0, len: PAGE, place: Place::Zero };
        assert_eq!(replayed(&[flushed(zeros)]).unwrap()[0], 0);
        let torn = flushed(zeros);
        torn.write_all_at(&[0; 512], 4 * PAGE - 512).unwrap();
        let outside = Place::Upper { file_offset: u64::MAX - PAGE + 1 };
        for upper in
            [torn, flushed(Piece { len: SIZE + PAGE, ..zeros }), flushed(Piece { place: outside, ..zeros })]
        {
            assert_eq!(replayed(&[upper]).unwrap()[0], 5);
        }
        assert_eq!(replayed(&[tempfile::tempfile().unwrap()]), None);
    }
}
