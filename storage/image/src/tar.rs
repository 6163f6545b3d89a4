//! Reading tar archives as Go, GNU tar and Python write them.
//!
//! The `tar` crate parses each header. Its own iterator would read an extension of any size into memory,
//! and cannot read one whose value has a line feed in it, as a file's capabilities may.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Seek};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use tar::{EntryType, Header};

use crate::error::{Result, invalid};
use crate::ext4::Attributes;

const RECORD_BYTES: u64 = 512;
const MAX_EXTENSION_BYTES: u64 = 1 << 20;
const MAX_PATH_BYTES: usize = 4096;
/// An entry's extensions count too.
const MAX_HEADERS: usize = 8 << 20;
/// Bounds the memory of a list of members.
pub const MAX_LISTED_BYTES: usize = 512 << 20;
/// What a compressed stream may have its decoder remember. `xz -9` takes half of it, `zstd --long` all.
const MAX_WINDOW_BYTES: u32 = 128 << 20;

/// A member of an archive.
#[derive(Clone, Debug)]
pub struct Member {
    /// Its path, with no `.` or `..` in it and no slash at either end. It is empty for the root.
    pub path: Vec<u8>,
    /// What it is.
    pub kind: EntryType,
    /// A link's target.
    pub target: Vec<u8>,
    /// Its mode, owner and the like.
    pub attributes: Attributes,
    /// The length of its contents.
    pub size: u64,
    /// A device's major and minor numbers.
    pub device: (u32, u32),
    /// Where its contents start, which tells it from every other member of its archive.
    pub offset: u64,
}

/// `path` from the root, which `..` cannot leave.
pub fn clean_path(path: &[u8]) -> Vec<u8> {
    let mut names = Vec::new();
    for name in path.split(|byte| *byte == b'/') {
        match name {
            b"" | b"." => {}
            b".." => drop(names.pop()),
            name => names.push(name),
        }
    }
    names.join(&b'/')
}

/// Gives an archive's members in turn, and reads the contents of the latest.
pub(crate) struct Reader<R> {
    archive: R,
    /// Passes over bytes.
    skip: fn(&mut R, u64) -> io::Result<()>,
    position: u64,
    contents_end: u64,
    headers: usize,
}

impl<R: Read> Reader<R> {
    pub fn new(archive: R) -> Self {
        let skip = |archive: &mut R, len| io::copy(&mut archive.take(len), &mut io::sink()).map(drop);
        Self { archive, skip, position: 0, contents_end: 0, headers: 0 }
    }

    fn header(&mut self) -> Result<Option<Header>> {
        let start = self.contents_end.next_multiple_of(RECORD_BYTES);
        (self.skip)(&mut self.archive, start - self.position)?;
        let mut bytes = Vec::with_capacity(RECORD_BYTES as usize);
        (&mut self.archive).take(RECORD_BYTES).read_to_end(&mut bytes)?;
        self.position = start + RECORD_BYTES;
        // Some writers leave out the zeros that end an archive.
        if bytes.iter().all(|byte| *byte == 0) {
            return Ok(None);
        }
        let sum = bytes
            .iter()
            .enumerate()
            .map(|(at, byte)| if (148..156).contains(&at) { 32 } else { *byte as u32 });
        let header = (bytes.len() as u64 == RECORD_BYTES).then(|| Header::from_byte_slice(&bytes));
        let Some(header) = header.filter(|header| header.cksum().ok() == Some(sum.sum())) else {
            return Err(invalid(format!("it is not a tar archive, or is damaged at byte {start}")));
        };
        self.headers += 1;
        if self.headers > MAX_HEADERS {
            return Err(invalid(format!("it has more than {MAX_HEADERS} tar headers")));
        }
        Ok(Some(header.clone()))
    }

    fn extension(&mut self, size: u64) -> Result<Vec<u8>> {
        if size > MAX_EXTENSION_BYTES {
            return Err(invalid(format!(
                "a tar header has an extension of {size} bytes, of at most {MAX_EXTENSION_BYTES}"
            )));
        }
        self.contents_end = self.position + size;
        let mut bytes = vec![0; size as usize];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }

    pub fn next(&mut self) -> Result<Option<Member>> {
        let (mut long_path, mut long_target, mut pax) = (None, None, Vec::new());
        let until_nul = |bytes: Vec<u8>| bytes.split(|byte| *byte == 0).next().map(<[u8]>::to_vec);
        let header = loop {
            let Some(header) = self.header()? else { return Ok(None) };
            match header.entry_type() {
                EntryType::GNULongName => long_path = until_nul(self.extension(header.entry_size()?)?),
                EntryType::GNULongLink => long_target = until_nul(self.extension(header.entry_size()?)?),
                EntryType::XHeader => pax = self.extension(header.entry_size()?)?,
                EntryType::XGlobalHeader => drop(self.extension(header.entry_size()?)?),
                _ => break header,
            }
        };
        // Writers leave fields empty that mean nothing to them.
        let id = |field: io::Result<u64>| field.unwrap_or(0) as u32;
        let device = |field: io::Result<Option<u32>>| field.ok().flatten().unwrap_or(0);
        let mut member = Member {
            path: long_path.unwrap_or_else(|| header.path_bytes().into()),
            kind: header.entry_type(),
            target: long_target.or_else(|| header.link_name_bytes().map(Into::into)).unwrap_or_default(),
            attributes: Attributes {
                mode: header.mode().unwrap_or(0) & 0o7777,
                uid: id(header.uid()),
                gid: id(header.gid()),
                mtime: (header.mtime().unwrap_or(0) as i64, 0),
                xattrs: Vec::new(),
            },
            size: header.entry_size().unwrap_or(0),
            device: (device(header.device_major()), device(header.device_minor())),
            offset: self.position,
        };
        member.apply_pax(&pax).ok_or_else(|| invalid("a tar header has a malformed extension"))?;
        if member.path.len().max(member.target.len()) > MAX_PATH_BYTES || member.size > i64::MAX as u64 >> 1 {
            return Err(invalid(format!(
                "an entry's path is over {MAX_PATH_BYTES} bytes, or its size is absurd"
            )));
        }
        if member.kind.is_file() || member.kind.is_contiguous() {
            member.kind = if member.path.ends_with(b"/") { EntryType::Directory } else { EntryType::Regular };
        }
        if member.kind != EntryType::Regular {
            member.size = 0;
        }
        member.path = clean_path(&member.path);
        if member.kind == EntryType::GNUSparse {
            return Err(invalid(format!(
                "{} is a sparse entry, which OCI layers may not have",
                member.name()
            )));
        }
        self.contents_end = (self.position.checked_add(member.size).filter(|end| *end < i64::MAX as u64))
            .ok_or_else(|| invalid("the archive is absurdly long"))?;
        Ok(Some(member))
    }
}

impl<R: Read> Read for Reader<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let wanted = (self.contents_end - self.position).min(buffer.len() as u64) as usize;
        let len = self.archive.read(&mut buffer[..wanted])?;
        if len == 0 && wanted > 0 {
            return Err(invalid("the archive is cut short").into());
        }
        self.position += len as u64;
        Ok(len)
    }
}

impl Member {
    /// Its path, fit for a message.
    pub fn name(&self) -> String {
        format!("/{}", self.path.escape_ascii())
    }

    /// The memory that it takes in a list.
    pub fn listed_bytes(&self) -> usize {
        let xattrs =
            self.attributes.xattrs.iter().map(|xattr| size_of_val(xattr) + xattr.0.len() + xattr.1.len());
        size_of::<Self>() + self.path.len() + self.target.len() + xattrs.sum::<usize>()
    }

    /// A record is `LENGTH KEY=VALUE` and a line feed.
    fn apply_pax(&mut self, mut records: &[u8]) -> Option<()> {
        fn number<T: std::str::FromStr>(text: &[u8]) -> Option<T> {
            str::from_utf8(text).ok()?.parse().ok()
        }
        while records.first().is_some_and(|byte| *byte != 0) {
            let space = records.iter().position(|byte| *byte == b' ')?;
            let record =
                records.split_off(..number(&records[..space])?)?.get(space + 1..)?.strip_suffix(b"\n")?;
            let (key, value) = record.split_at(record.iter().position(|byte| *byte == b'=')?);
            match (key, &value[1..]) {
                (b"path", path) => self.path = path.into(),
                (b"linkpath", target) => self.target = target.into(),
                (b"size", size) => self.size = number(size)?,
                (b"uid", id) => self.attributes.uid = number(id)?,
                (b"gid", id) => self.attributes.gid = number(id)?,
                (b"mtime", time) => {
                    let mut parts = time.splitn(2, |byte| *byte == b'.');
                    let seconds: i64 = number(parts.next()?)?;
                    let nanos = [parts.next().unwrap_or_default(), b"000000000"].concat();
                    // The fraction has the sign of the whole, and an inode's counts forwards.
                    self.attributes.mtime = match number(&nanos[..9])? {
                        nanos @ 1.. if time[0] == b'-' => (seconds.saturating_sub(1), 1_000_000_000 - nanos),
                        nanos => (seconds, nanos),
                    };
                }
                _ if key.starts_with(b"GNU.sparse.") => self.kind = EntryType::GNUSparse,
                (_, value) => {
                    let name = key.strip_prefix(b"SCHILY.xattr.");
                    self.attributes.xattrs.extend(name.map(|name| (name.into(), value.into())));
                }
            }
        }
        Some(())
    }
}

/// An uncompressed archive in a file, whose members can be read in any order.
pub struct Archive {
    file: Arc<File>,
    members: Vec<Member>,
    /// The members' places, by their paths; of two with one path, the earlier comes first.
    by_path: Vec<usize>,
}

impl Archive {
    /// Reads its table of contents.
    pub fn open(mut file: File) -> Result<Self> {
        file.rewind()?;
        let skip = |file: &mut BufReader<&File>, len| file.seek_relative(len as i64);
        let mut reader = Reader { skip, ..Reader::new(BufReader::new(&file)) };
        let (mut members, mut listed) = (Vec::new(), 0);
        while let Some(member) = reader.next()? {
            listed += member.listed_bytes();
            if listed > MAX_LISTED_BYTES {
                return Err(invalid(format!(
                    "the list of the archive's entries takes more than {} MiB",
                    MAX_LISTED_BYTES >> 20
                )));
            }
            members.push(member);
        }
        let mut by_path = Vec::from_iter(0..members.len());
        by_path.sort_by_key(|place| &members[*place].path);
        Ok(Self { file: Arc::new(file), members, by_path })
    }

    /// Its members, in order.
    pub fn members(&self) -> &[Member] {
        &self.members
    }

    /// The last member at `path`, which is clean.
    pub fn get(&self, path: &[u8]) -> Option<&Member> {
        let after = self.by_path.partition_point(|place| self.members[*place].path[..] <= *path);
        Some(&self.members[*self.by_path[..after].last()?]).filter(|member| member.path == path)
    }

    /// The members under `directory`, which is clean, in order; each with its path from there.
    pub fn under(&self, directory: &[u8]) -> impl Iterator<Item = (&Member, &[u8])> {
        let prefix = if directory.is_empty() { Vec::new() } else { [directory, b"/"].concat() };
        let path = |place: &usize| &self.members[*place].path;
        let rest = &self.by_path[self.by_path.partition_point(|place| *path(place) <= prefix)..];
        let mut places = rest[..rest.partition_point(|place| path(place).starts_with(&prefix))].to_vec();
        places.sort_unstable();
        places
            .into_iter()
            .map(|place| &self.members[place])
            .map(move |member| (member, &member.path[prefix.len()..]))
    }

    /// The member at `path`, or the one that it links to.
    pub fn find(&self, path: &[u8]) -> Option<&Member> {
        let mut path = clean_path(path);
        for _ in 0..8 {
            let member = self.get(&path)?;
            path = clean_path(&match member.kind {
                EntryType::Symlink if !member.target.starts_with(b"/") => {
                    [&path, &b"/../"[..], &member.target].concat()
                }
                EntryType::Symlink | EntryType::Link => member.target.clone(),
                _ => return Some(member),
            });
        }
        None
    }

    /// A member's contents.
    pub fn read(&self, member: &Member) -> impl Read + Send + use<> {
        Contents { file: self.file.clone(), at: member.offset, end: member.offset + member.size }
    }
}

struct Contents {
    file: Arc<File>,
    at: u64,
    end: u64,
}

impl Read for Contents {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let len = (self.end - self.at).min(buffer.len() as u64) as usize;
        self.file.read_exact_at(&mut buffer[..len], self.at).map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof => invalid("the archive is cut short").into(),
            _ => error,
        })?;
        self.at += len as u64;
        Ok(len)
    }
}

/// What `stream` holds, whether it is plain or compressed by gzip, zstd, xz or bzip2.
pub fn decompressed<'a>(mut stream: impl Read + 'a) -> Result<Box<dyn Read + 'a>> {
    let mut magic = Vec::new();
    (&mut stream).take(10).read_to_end(&mut magic)?;
    let whole: Box<dyn BufRead> =
        Box::new(BufReader::with_capacity(128 << 10, io::Cursor::new(magic.clone()).chain(stream)));
    Ok(match magic[..] {
        [0x1F, 0x8B, 8, ..] => Box::new(flate2::bufread::MultiGzDecoder::new(whole)),
        [0x28, 0xB5, 0x2F, 0xFD, ..] | [0x50..=0x5F, 0x2A, 0x4D, 0x18, ..] => {
            let mut decoder = zstd::Decoder::with_buffer(whole)?;
            decoder.window_log_max(MAX_WINDOW_BYTES.ilog2())?;
            Box::new(decoder)
        }
        [0xFD, b'7', b'z', b'X', b'Z', 0, ..] => {
            // Its own tables take a little besides.
            Box::new(lzma_rust2::XzReader::new_mem_limit(whole, true, (MAX_WINDOW_BYTES >> 10) + 1024))
        }
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', b'&', b'S', b'Y'] => {
            Box::new(bzip2::bufread::MultiBzDecoder::new(whole))
        }
        _ => whole,
    })
}

/// Whether `stream`, perhaps compressed, begins as a tar archive does.
pub fn is_archive(stream: impl Read) -> bool {
    decompressed(stream).is_ok_and(|plain| matches!(Reader::new(plain).header(), Ok(Some(_))))
}
