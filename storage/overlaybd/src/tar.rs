//! The one-member tar archive in which registries carry a layer.

use std::sync::Arc;

use crate::{Error, Source, Window};

const BLOCK: u64 = 512;
const MAX_PAX_BYTES: u64 = 64 << 10;

type Header = [u8; BLOCK as usize];

/// The contents of an archive's first member; `None` if `archive` is no tar archive.
pub(crate) fn member(archive: &Arc<dyn Source>) -> Result<Option<Window<Arc<dyn Source>>>, Error> {
    let archive_size = archive.size()?;
    if archive_size < BLOCK {
        return Ok(None);
    }
    let Some(first) = read_header(&**archive, 0)? else { return Ok(None) };
    let (mut start, mut size) = (BLOCK, member_size(&first)?);
    if first[156] == b'x' {
        if size > MAX_PAX_BYTES {
            return Err(Error::TooMany { what: "bytes of PAX records", count: size, limit: MAX_PAX_BYTES });
        }
        let mut records = vec![0; size as usize];
        archive.read_into(&mut records, start)?;
        start += size.next_multiple_of(BLOCK);
        let second = read_header(&**archive, start)?
            .ok_or_else(|| Error::Corrupt("no tar header follows the PAX records".into()))?;
        start += BLOCK;
        size = pax_size(&records).map_or_else(|| member_size(&second), Ok)?;
    }
    if start.saturating_add(size) > archive_size {
        return Err(Error::Truncated(format!("a tar of {archive_size} bytes announces a member of {size}")));
    }
    Ok(Some(Window { whole: archive.clone(), start, size }))
}

fn read_header(archive: &dyn Source, at: u64) -> Result<Option<Header>, Error> {
    let mut header = [0; _];
    archive.read_into(&mut header, at)?;
    match &header[257..262] {
        b"ustar" => {}
        b"xxtar" => return Err(Error::Truncated("its writer never finished the tar header".into())),
        _ => return Ok(None),
    }
    let stated = octal(&header[148..156]);
    header[148..156].fill(b' ');
    if stated != Some(header.iter().map(|&byte| u64::from(byte)).sum()) {
        return Err(Error::Corrupt("the tar header fails its checksum".into()));
    }
    Ok(Some(header))
}

fn member_size(header: &Header) -> Result<u64, Error> {
    octal(&header[124..136]).ok_or_else(|| Error::Corrupt("the tar header's size is not a number".into()))
}

fn octal(field: &[u8]) -> Option<u64> {
    u64::from_str_radix(str::from_utf8(field).ok()?.trim_matches([' ', '\0']), 8).ok()
}

/// Records are lines of `LENGTH KEY=VALUE`.
fn pax_size(records: &[u8]) -> Option<u64> {
    let records = String::from_utf8_lossy(records);
    records.lines().find_map(|line| line.split_once(' ')?.1.strip_prefix("size=")?.parse().ok())
}
