//! Changes as a patch in git's format.
//!
//! It holds what git can: files, links, and whether a file is executable. It leaves out all under a `.git`, which
//! `git apply` refuses to touch.

use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, Instant};

use flate2::Compression;
use flate2::write::ZlibEncoder;
use similar::{Algorithm, DiffTag, capture_diff_slices_deadline, group_diff_ops};

use crate::compare::is_directory;
use crate::tree::unreadable;
use crate::{Change, Entry, Error, Kind, Tree};

pub(crate) const MAX_FILE_BYTES: u64 = 64 << 20;
/// A larger file is sent whole, like a binary one.
const MAX_TEXT_BYTES: usize = 4 << 20;
/// After this a file's hunks are still right, but not the shortest.
const TIME_LIMIT: Duration = Duration::from_secs(5);
const CONTEXT_LINES: usize = 3;
const LINK_MODE: u32 = 0o120_000;
const BASE85: &[u8; 85] =
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";

/// One side of a change.
#[derive(PartialEq)]
struct Blob {
    mode: u32,
    bytes: Vec<u8>,
}

impl Blob {
    fn of(tree: Tree, path: &Path, entry: &Option<Entry>) -> Result<Option<Blob>, Error> {
        Ok(match entry {
            Some(Entry { kind: Kind::File, mode, .. }) => {
                let mut bytes = Vec::new();
                tree.open(path)?.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable(path))?;
                Some(Blob { mode: if mode & 0o100 == 0 { 0o100_644 } else { 0o100_755 }, bytes })
            }
            Some(Entry { kind: Kind::Link(target), .. }) => {
                Some(Blob { mode: LINK_MODE, bytes: target.as_os_str().as_bytes().into() })
            }
            _ => None,
        })
    }
}

/// The changes that a patch has, each with its name there: relative to `top`, or to its directory if it is a file.
fn named<'a>(top: &'a Path, changes: &'a [Change]) -> impl Iterator<Item = (&'a Path, &'a Change)> {
    let is_file =
        |change: &Change| change.path == top && !is_directory(&change.old) && !is_directory(&change.new);
    let base = top.parent().filter(|_| changes.first().is_some_and(is_file)).unwrap_or(top);
    let all = changes.iter().filter_map(move |change| Some((change.path.strip_prefix(base).ok()?, change)));
    all.filter(|(name, _)| {
        !name.as_os_str().is_empty() && !name.iter().any(|part| part.eq_ignore_ascii_case(".git"))
    })
}

/// Refuses changes that [`write_patch`] could not finish.
pub fn check_patch(top: &Path, changes: &[Change]) -> Result<(), Error> {
    let is_large =
        |change: &&Change| change.old.iter().chain(&change.new).any(|side| side.size > MAX_FILE_BYTES);
    let large = named(top, changes).map(|(_, change)| change).find(is_large);
    large.map_or(Ok(()), |change| Err(Error::TooLarge(change.path.clone())))
}

/// Writes the patch that turns `top` of the old tree into `top` of the new.
pub fn write_patch(
    old: Tree,
    new: Tree,
    top: &Path,
    changes: &[Change],
    out: &mut impl Write,
) -> io::Result<()> {
    check_patch(top, changes).map_err(io::Error::other)?;
    for (name, change) in named(top, changes) {
        let before = Blob::of(old, &change.path, &change.old).map_err(io::Error::other)?;
        let after = Blob::of(new, &change.path, &change.new).map_err(io::Error::other)?;
        match (&before, &after) {
            _ if before == after => {}
            (Some(before), Some(after)) if (before.mode == LINK_MODE) != (after.mode == LINK_MODE) => {
                write_file(name, Some(before), None, out)?;
                write_file(name, None, Some(after), out)?;
            }
            _ => write_file(name, before.as_ref(), after.as_ref(), out)?,
        }
    }
    Ok(())
}

/// In C's quotes if it has anything but visible ASCII.
fn quoted(side: &str, name: &Path) -> String {
    let (name, is_plain) =
        (name.as_os_str().as_bytes(), |byte: &u8| byte.is_ascii_graphic() && !b"\"\\".contains(byte));
    let spell = |byte: &u8| {
        if is_plain(byte) || *byte == b' ' { char::from(*byte).into() } else { format!("\\{byte:03o}") }
    };
    let quote = if name.iter().all(is_plain) { "" } else { "\"" };
    format!("{quote}{side}/{}{quote}", name.iter().map(spell).collect::<String>())
}

fn object_id(blob: Option<&Blob>) -> String {
    let Some(Blob { bytes, .. }) = blob else { return "0".repeat(40) };
    let mut hash = sha1_smol::Sha1::from(format!("blob {}\0", bytes.len()));
    hash.update(bytes);
    hash.digest().to_string()
}

fn write_file(name: &Path, old: Option<&Blob>, new: Option<&Blob>, out: &mut impl Write) -> io::Result<()> {
    let (a, b, mut same_mode) = (quoted("a", name), quoted("b", name), String::new());
    writeln!(out, "diff --git {a} {b}")?;
    match (old.map(|blob| blob.mode), new.map(|blob| blob.mode)) {
        (Some(old), Some(new)) if old == new => same_mode = format!(" {old:o}"),
        (Some(old), Some(new)) => writeln!(out, "old mode {old:o}\nnew mode {new:o}")?,
        (Some(old), None) => writeln!(out, "deleted file mode {old:o}")?,
        (None, new) => writeln!(out, "new file mode {:o}", new.unwrap_or_default())?,
    }
    let [before, after] = [old, new].map(|blob| blob.map_or(&[][..], |blob| &blob.bytes));
    if old.is_none() || new.is_none() || before != after {
        writeln!(out, "index {}..{}{same_mode}", object_id(old), object_id(new))?;
    }
    if before == after {
        return Ok(());
    }
    if [before, after].iter().any(|bytes| bytes.len() > MAX_TEXT_BYTES || bytes.contains(&0)) {
        return write_binary(after, out);
    }
    writeln!(out, "--- {}\n+++ {}", old.map_or("/dev/null", |_| &a), new.map_or("/dev/null", |_| &b))?;
    write_hunks(before, after, out)
}

fn write_hunks(old: &[u8], new: &[u8], out: &mut impl Write) -> io::Result<()> {
    // Only a line feed ends a line for git.
    let [old, new] = [old, new].map(|text| Vec::from_iter(text.split_inclusive(|byte| *byte == b'\n')));
    let edits = capture_diff_slices_deadline(Algorithm::Myers, &old, &new, Some(Instant::now() + TIME_LIMIT));
    // Lines are counted here, since an edit's place on the side that it leaves alone is not dependable.
    let mut surplus = 0;
    for hunk in group_diff_ops(edits, CONTEXT_LINES) {
        let start = hunk
            .iter()
            .map(|edit| edit.old_range())
            .find(|lines| !lines.is_empty())
            .map_or(0, |lines| lines.start);
        let before: usize = hunk.iter().map(|edit| edit.old_range().len()).sum();
        let after: usize = hunk.iter().map(|edit| edit.new_range().len()).sum();
        let new_start = start.saturating_add_signed(surplus);
        surplus += after as isize - before as isize;
        writeln!(out, "@@ -{},{before} +{},{after} @@", start + before.min(1), new_start + after.min(1))?;
        for (tag, removed, added) in hunk.iter().map(similar::DiffOp::as_tag_tuple) {
            let (sign, added) = if tag == DiffTag::Equal { (b' ', 0..0) } else { (b'-', added) };
            let removed = old.get(removed).into_iter().flatten().map(|line| (sign, line));
            for (sign, line) in removed.chain(new.get(added).into_iter().flatten().map(|line| (b'+', line))) {
                let end: &[u8] =
                    if line.ends_with(b"\n") { b"" } else { b"\n\\ No newline at end of file\n" };
                [&[sign], *line, end].iter().try_for_each(|part| out.write_all(part))?;
            }
        }
    }
    Ok(())
}

/// The whole file, compressed, in lines of base 85 that each begin with a letter for their length.
fn write_binary(bytes: &[u8], out: &mut impl Write) -> io::Result<()> {
    let mut compressor = ZlibEncoder::new(Vec::new(), Compression::fast());
    compressor.write_all(bytes)?;
    writeln!(out, "GIT binary patch\nliteral {}", bytes.len())?;
    for piece in compressor.finish()?.chunks(52) {
        let mut line = vec![BASE85[9 + piece.len()]];
        for word in piece.chunks(4) {
            let word = u32::from_be_bytes(std::array::from_fn(|at| word.get(at).copied().unwrap_or(0)));
            line.extend((0..5).rev().map(|place| BASE85[(word / 85u32.pow(place) % 85) as usize]));
        }
        line.push(b'\n');
        out.write_all(&line)?;
    }
    writeln!(out)
}
