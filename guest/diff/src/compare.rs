//! Telling which of the candidates really differ.

use std::collections::BTreeMap;
use std::io::Read;
use std::ops::Bound;
use std::path::{Path, PathBuf};

use crate::tree::unreadable;
use crate::{Candidates, Depth, Entry, Error, Kind, Tree};

/// The most changes of one diff. They are held whole.
pub const MAX_CHANGES: usize = 200_000;
const CHUNK_BYTES: u64 = 256 << 10;

/// A path whose type, contents, mode or owner differs. At least one side has it.
#[derive(Debug, PartialEq, Eq)]
pub struct Change {
    /// It is absolute.
    pub path: PathBuf,
    /// What was there.
    pub old: Option<Entry>,
    /// What is there.
    pub new: Option<Entry>,
}

pub(crate) fn is_directory(entry: &Option<Entry>) -> bool {
    entry.as_ref().is_some_and(|entry| entry.kind == Kind::Directory)
}

/// The changes at `top` and under it, with each directory before what is in it. Without candidates, everything there is read.
pub fn compare(
    old: Tree,
    new: Tree,
    top: &Path,
    candidates: Option<Candidates>,
) -> Result<Vec<Change>, Error> {
    match [old.entry(top)?, new.entry(top)?].map(|entry| entry.map(|entry| entry.kind)) {
        [None, None] => return Err(Error::Missing(top.into())),
        [Some(Kind::Link(_)), Some(Kind::Link(_))] => return Err(Error::Link(top.into())),
        _ => {}
    }
    let mut pending = match candidates {
        Some(all) if !top.ancestors().any(|above| all.get(above) == Some(&Depth::Everything)) => {
            let from_top = all.range::<Path, _>((Bound::Included(top), Bound::Unbounded));
            let within = from_top.take_while(|(path, _)| path.starts_with(top));
            within.map(|(path, depth)| (path.clone(), *depth)).collect()
        }
        _ => BTreeMap::from([(top.to_owned(), Depth::Everything)]),
    };
    let mut changes = Vec::new();
    // Paths sort by their components, so what is added here always comes later.
    while let Some((path, depth)) = pending.pop_first() {
        let (before, after) = (old.entry(&path)?, new.entry(&path)?);
        if depth == Depth::Everything || is_directory(&before) != is_directory(&after) {
            for (tree, _) in [(old, &before), (new, &after)].iter().filter(|(_, entry)| is_directory(entry)) {
                pending
                    .extend(tree.names(&path)?.into_iter().map(|name| (path.join(name), Depth::Everything)));
            }
        }
        let is_file = before.as_ref().is_some_and(|entry| entry.kind == Kind::File);
        if before != after || is_file && !have_same_contents(old, new, &path)? {
            changes.push(Change { path, old: before, new: after });
        }
        if changes.len() > MAX_CHANGES {
            return Err(Error::TooMany);
        }
    }
    Ok(changes)
}

fn have_same_contents(old: Tree, new: Tree, path: &Path) -> Result<bool, Error> {
    let (files, mut chunks) = ([old.open(path)?, new.open(path)?], [Vec::new(), Vec::new()]);
    loop {
        for (file, chunk) in files.iter().zip(&mut chunks) {
            chunk.clear();
            file.take(CHUNK_BYTES).read_to_end(chunk).map_err(unreadable(path))?;
        }
        if chunks[0] != chunks[1] || chunks[0].is_empty() {
            return Ok(chunks[0] == chunks[1]);
        }
    }
}
