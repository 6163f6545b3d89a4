//! Writing tar archives, well-formed or not.

use tar::{EntryType, Header};

pub(crate) const BLOCK: usize = 512;

/// An archive in which each member has PAX records, so that it can have any path.
#[derive(Default)]
pub(crate) struct Tar(pub Vec<u8>);

impl Tar {
    fn record(&mut self, kind: EntryType, contents: &[u8]) {
        let mut header = Header::new_ustar();
        header.set_entry_type(kind);
        header.set_mode(0o750);
        header.set_size(contents.len() as u64);
        header.set_device_major(8).and(header.set_device_minor(300)).unwrap();
        header.set_cksum();
        self.0.extend_from_slice(&[header.as_bytes(), contents].concat());
        self.0.resize(self.0.len().next_multiple_of(BLOCK), 0);
    }

    pub fn add(&mut self, kind: EntryType, path: &[u8], contents: &[u8], pax: &[(&str, &[u8])]) {
        let mut records = Vec::new();
        for (key, value) in [("path", path)].iter().chain(pax) {
            let start = format!("{:07} {key}=", key.len() + value.len() + 10);
            records.extend_from_slice(&[start.as_bytes(), value, b"\n"].concat());
        }
        self.record(EntryType::XHeader, &records);
        self.record(kind, contents);
    }
}
