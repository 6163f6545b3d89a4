//! Finding the paths of inodes, which ext4 does not record.
//!
//! A file's directory is usually among the inodes just before its own, so those are tried first. Only if a name is
//! still missing then are all directories read. A file's count of links says when all its names are found.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::ffi::OsStr;
use std::io::Result;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use crate::ext4::{Ext4, Inode, Name, ROOT, unknown};

/// How many inodes before a file's are tried, and how many are read at once.
const NEAR_INODES: u32 = 2048;
const INODES_AT_ONCE: u32 = 128;
const MAX_DEPTH: usize = 2048;

/// `directory` with a name after it, if that is one which a path can have.
pub fn join(directory: &Path, name: &[u8]) -> Result<PathBuf> {
    if name.contains(&b'/') || name.contains(&0) || matches!(name, b"" | b"." | b"..") {
        return Err(unknown("a directory has an impossible name"));
    }
    Ok(directory.join(OsStr::from_bytes(name)))
}

pub struct Names<'a> {
    system: &'a Ext4<'a>,
    /// The files that are looked for, with how many of their names are still missing.
    missing: BTreeMap<u32, usize>,
    /// Each is a directory and a name in it.
    found: BTreeSet<(u32, Vec<u8>)>,
    searched: HashSet<u32>,
    /// By directory, the names of the directories in it.
    subdirectories: HashMap<u32, HashMap<u32, Vec<u8>>>,
    paths: HashMap<u32, PathBuf>,
}

impl<'a> Names<'a> {
    /// Looks for `files`, each of which has its count of links.
    pub fn new(system: &'a Ext4<'a>, files: BTreeMap<u32, usize>) -> Self {
        let (found, searched, subdirectories) = Default::default();
        Self { system, missing: files, found, searched, subdirectories, paths: [(ROOT, "/".into())].into() }
    }

    /// Takes note of an entry of a directory.
    pub fn note(&mut self, directory: u32, name: &[u8], inode: u32) {
        if let Some(missing) = self.missing.get_mut(&inode)
            && self.found.insert((directory, name.into()))
        {
            *missing -= 1;
            if *missing == 0 {
                self.missing.remove(&inode);
            }
        }
    }

    /// The path of a directory.
    pub fn path(&mut self, directory: u32) -> Result<PathBuf> {
        let (system, mut below, mut top) = (self.system, Vec::new(), directory);
        while !self.paths.contains_key(&top) {
            let first = system.list(&system.directory_blocks(&system.inode(top)?)?[..1])?;
            let parent = first.iter().find(|entry| entry.name == b"..").filter(|_| below.len() < MAX_DEPTH);
            let parent = parent.ok_or_else(|| unknown("a directory does not lead to the root"))?.inode;
            below.push((parent, std::mem::replace(&mut top, parent)));
        }
        for (parent, child) in below.into_iter().rev() {
            let names = match self.subdirectories.entry(parent) {
                Entry::Occupied(names) => names.into_mut(),
                Entry::Vacant(place) => {
                    let names = system.list(&system.directory_blocks(&system.inode(parent)?)?)?.into_iter();
                    let names = names.filter(|entry| entry.is_directory && !entry.is_dots());
                    place.insert(names.map(|Name { name, inode, .. }| (inode, name)).collect())
                }
            };
            let name = names.get(&child).ok_or_else(|| unknown("a directory is not in its parent"))?;
            self.paths.insert(child, join(&self.paths[&parent], name)?);
        }
        Ok(self.paths[&directory].clone())
    }

    /// Every path of the files.
    pub fn into_paths(mut self) -> Result<Vec<PathBuf>> {
        let mut tried_from = u32::MAX;
        for file in Vec::from_iter(self.missing.keys().rev().copied()) {
            let mut end = file.min(tried_from);
            while self.missing.contains_key(&file) && end > file.saturating_sub(NEAR_INODES).max(ROOT) {
                let group_start = end - 1 - (end - 2) % self.system.group_inodes;
                tried_from = end.saturating_sub(INODES_AT_ONCE).max(group_start);
                for (number, inode) in self.system.inodes(tried_from..end)? {
                    if inode.is_directory() && self.searched.insert(number) {
                        self.search(number, &inode)?;
                    }
                }
                end = tried_from;
            }
        }
        let (mut pending, mut seen) = (VecDeque::from([ROOT]), HashSet::from([ROOT]));
        while let Some(directory) = pending.pop_front().filter(|_| !self.missing.is_empty()) {
            let below = self.search(directory, &self.system.inode(directory)?)?;
            pending.extend(below.into_iter().filter(|directory| seen.insert(*directory)));
        }
        let found = std::mem::take(&mut self.found).into_iter();
        found.map(|(directory, name)| join(&self.path(directory)?, &name)).collect()
    }

    /// Notes all entries of a directory, and gives those that are directories.
    fn search(&mut self, number: u32, directory: &Inode) -> Result<Vec<u32>> {
        let (system, mut below) = (self.system, Vec::new());
        system.names(&system.directory_blocks(directory)?, |name, inode, is_directory| {
            if is_directory { below.push(inode) } else { self.note(number, name, inode) }
        })?;
        Ok(below)
    }
}
