//! A sealed layer's index, read and validated.
//!
//! A [`LayerIndex`] is sorted and disjoint, lies within the virtual size, and points only at the data
//! area of its file. The rest of the crate relies on that without checking again.

use crate::Extent;
use crate::lsmt::{
    Aligned, ENTRIES_PER_PAGE, ENTRY_BYTES, MAX_ENTRY_LEN, MAX_VIRTUAL_SIZE, RECORD_BYTES, Record, VERSION,
    decode_entry,
};
use crate::{DATA_START, Error, MARGIN, MAX_ENTRIES, Source, Window};

/// What a sealed layer defines, and where in its file.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct LayerIndex {
    virtual_size: u64,
    entries: u64,
    extents: Vec<Extent>,
}

impl LayerIndex {
    /// Reads the index of a plain sealed LSMT, in a regular file or a block device.
    pub fn read(source: &(impl Source + ?Sized)) -> Result<Self, Error> {
        Self::read_up_to(source, MAX_ENTRIES)
    }

    /// Like [`read`](Self::read), but the layer may also lie between a device's [`MARGIN`]s. The
    /// extents then point into the device.
    pub fn read_file_or_device(source: &impl Source) -> Result<Self, Error> {
        match Self::read(source) {
            Err(Error::NotALayer(_)) if source.size()? > 2 * MARGIN => {
                let mut index = Self::read(&Window::within_margins(source)?)?;
                index.extents.iter_mut().flat_map(|extent| &mut extent.data).for_each(|at| *at += MARGIN);
                Ok(index)
            }
            plain => plain,
        }
    }

    /// Like [`read`](Self::read) with another limit, for a fresh layer that may still have to be split.
    pub fn read_up_to(source: &(impl Source + ?Sized), max_entries: u64) -> Result<Self, Error> {
        let trailer = read_trailer(source, max_entries)?;
        let mut extents: Vec<Extent> = Vec::new();
        let mut buffer = Aligned([0; 32 << 10]);
        let mut entry = 0;
        while entry < trailer.entries {
            let len = ((trailer.entries - entry) as usize * ENTRY_BYTES).min(buffer.0.len());
            let chunk = &mut buffer.0[..len];
            source.read_into(chunk, trailer.index_offset + entry * ENTRY_BYTES as u64)?;
            for bytes in chunk.chunks_exact(ENTRY_BYTES) {
                if let Some(extent) = decode_entry(bytes) {
                    if let Some(problem) = problem_with(&extent, extents.last(), &trailer) {
                        return Err(Error::CorruptIndex { entry, problem });
                    }
                    extent.append_to(&mut extents);
                }
                entry += 1;
            }
        }
        extents.shrink_to_fit();
        Ok(Self { virtual_size: trailer.virtual_size, entries: trailer.entries, extents })
    }

    /// The size of the disk that the layer is part of.
    pub fn virtual_size(&self) -> u64 {
        self.virtual_size
    }

    /// The layer's extents, in order, with contiguous entries joined.
    pub fn extents(&self) -> &[Extent] {
        &self.extents
    }

    /// How many entries the file holds, padding included.
    pub fn entries(&self) -> u64 {
        self.entries
    }

    /// How many bytes of the disk the layer holds data for.
    pub fn data_bytes(&self) -> u64 {
        self.extents.iter().filter(|extent| extent.data.is_some()).map(|extent| extent.len).sum()
    }

    /// The extents in runs that each fit a layer of `max_entries`.
    pub fn split(&self, max_entries: u64) -> impl Iterator<Item = &[Extent]> {
        let room = max_entries - max_entries % ENTRIES_PER_PAGE;
        let mut rest = self.extents.as_slice();
        std::iter::from_fn(move || {
            let mut entries = 0;
            let fitting = rest.iter().take_while(|extent| {
                entries += extent.len.div_ceil(MAX_ENTRY_LEN);
                entries <= room
            });
            rest.split_off(..fitting.count().max(1))
        })
    }
}

fn read_trailer(source: &(impl Source + ?Sized), max_entries: u64) -> Result<Record, Error> {
    let size = source.size()?;
    if size < 2 * RECORD_BYTES as u64 {
        return Err(Error::Truncated(format!("{size} bytes cannot hold an LSMT header and trailer")));
    }
    let mut page = Aligned([0; RECORD_BYTES]);
    source.read_into(&mut page.0, 0)?;
    Record::decode(&page.0).ok_or(Error::NotALayer("LSMT"))?;
    let trailer_at = size - RECORD_BYTES as u64;
    source.read_into(&mut page.0, trailer_at)?;
    let trailer = Record::decode(&page.0)
        .filter(Record::is_sealed_trailer)
        .ok_or_else(|| Error::Truncated(format!("its {size} bytes do not end in an LSMT trailer")))?;
    let Record { index_offset, entries, virtual_size, version, .. } = trailer;
    if version > VERSION {
        return Err(Error::Unsupported(format!("LSMT version {version} is newer than {VERSION}")));
    }
    if entries > max_entries {
        return Err(Error::TooMany { what: "index entries", count: entries, limit: max_entries });
    }
    if virtual_size > MAX_VIRTUAL_SIZE {
        return Err(Error::Corrupt(format!("a virtual size of {virtual_size} bytes cannot be addressed")));
    }
    if index_offset < DATA_START || index_offset.saturating_add(entries * ENTRY_BYTES as u64) > trailer_at {
        return Err(Error::Corrupt(format!(
            "an index of {entries} entries at offset {index_offset} lies outside the file"
        )));
    }
    Ok(trailer)
}

fn problem_with(extent: &Extent, previous: Option<&Extent>, trailer: &Record) -> Option<&'static str> {
    let outside = |at: u64| at < DATA_START || at.saturating_add(extent.len) > trailer.index_offset;
    if extent.len == 0 {
        Some("is empty")
    } else if previous.is_some_and(|previous| previous.end() > extent.offset) {
        Some("is out of order or overlaps the one before")
    } else if extent.end() > trailer.virtual_size {
        Some("reaches past the virtual size")
    } else if extent.data.is_some_and(outside) {
        Some("points outside the layer's data")
    } else {
        None
    }
}
