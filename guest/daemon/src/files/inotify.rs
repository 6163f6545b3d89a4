//! Turns inotify's reports on a directory, or a tree of them, into envd's events.

use std::collections::HashMap;
use std::ffi::OsStr;
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::inotify::{self, CreateFlags, ReadFlags, WatchFlags};
use rustix::io::Errno;
use serde::Serialize;

use super::entry::Entry;
use super::{Walk, require_directory};
use crate::accounts::Accounts;
use crate::error::{AtPath, Code, Result};

const CREATE: &str = "EVENT_TYPE_CREATE";
const WRITE: &str = "EVENT_TYPE_WRITE";
const REMOVE: &str = "EVENT_TYPE_REMOVE";
const RENAME: &str = "EVENT_TYPE_RENAME";
const CHMOD: &str = "EVENT_TYPE_CHMOD";

const KINDS: [(ReadFlags, &str); 5] = [
    (ReadFlags::CREATE.union(ReadFlags::MOVED_TO), CREATE),
    (ReadFlags::MODIFY, WRITE),
    (ReadFlags::DELETE.union(ReadFlags::DELETE_SELF), REMOVE),
    (ReadFlags::MOVED_FROM.union(ReadFlags::MOVE_SELF), RENAME),
    (ReadFlags::ATTRIB, CHMOD),
];

/// The magic numbers of NFS, SMB, SMB2, CIFS and FUSE, where inotify misses what other machines change.
const NETWORK_FILE_SYSTEMS: [u32; 5] = [0x6969, 0x517b, 0xfe53_4d42, 0xff53_4d42, 0x6573_5546];

#[derive(Serialize)]
pub struct Event {
    name: String,
    r#type: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    entry: Option<Box<Entry>>,
}

#[derive(Clone, Copy)]
pub struct Options {
    pub recursive: bool,
    pub include_entry: bool,
    pub allow_network_mounts: bool,
}

pub struct Watch {
    inotify: OwnedFd,
    root: PathBuf,
    options: Options,
    directories: HashMap<i32, PathBuf>,
}

impl Watch {
    pub fn new(root: PathBuf, options: Options) -> Result<Self> {
        require_directory(&root)?;
        let file_system = rustix::fs::statfs(&root).at(&root)?.f_type as u32;
        if !options.allow_network_mounts && NETWORK_FILE_SYSTEMS.contains(&file_system) {
            let message = format!("'{}' is on a network mount; allow those to watch it", root.display());
            return Err(Code::InvalidArgument.because(message));
        }
        let inotify = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).at(&root)?;
        let mut watch = Self { inotify, root: root.clone(), options, directories: HashMap::new() };
        watch.add_tree(&root, |_| {})?;
        Ok(watch)
    }

    pub fn descriptor(&self) -> BorrowedFd<'_> {
        self.inotify.as_fd()
    }

    fn add(&mut self, directory: &Path) -> Result<()> {
        let mask = KINDS.iter().fold(0, |mask, (flags, _)| mask | flags.bits());
        match inotify::add_watch(
            &self.inotify,
            directory,
            WatchFlags::from_bits_retain(mask) | WatchFlags::ONLYDIR,
        ) {
            Ok(id) => drop(self.directories.insert(id, directory.to_owned())),
            Err(Errno::NOENT | Errno::NOTDIR) => {}
            Err(Errno::NOSPC) => {
                return Err(Code::Internal.because("there are too many directories to watch"));
            }
            Err(error) => return Err(error).at(directory),
        }
        Ok(())
    }

    /// Each directory is watched before it is listed, so that nothing made in between is missed.
    fn add_tree(&mut self, top: &Path, mut found: impl FnMut(&Path)) -> Result<()> {
        let mut pending = vec![top.to_owned()];
        while let Some(directory) = pending.pop() {
            self.add(&directory)?;
            for (path, kind) in Walk::below(&directory, self.options.recursive.into()) {
                found(&path);
                pending.extend(kind.is_dir().then_some(path));
            }
        }
        Ok(())
    }

    fn forget_tree(&mut self, top: &Path) {
        for (id, _) in self.directories.extract_if(|_, directory| directory.starts_with(top)) {
            // The kernel may have dropped it already.
            let _ = inotify::remove_watch(&self.inotify, id);
        }
    }

    /// One batch of what has happened, or none if nothing has.
    pub fn read(&mut self) -> Result<Option<Vec<Event>>> {
        let reports = self.read_reports()?;
        if reports.is_empty() {
            return Ok(None);
        }
        let mut changes = Vec::new();
        for (id, flags, name) in reports {
            if flags.contains(ReadFlags::QUEUE_OVERFLOW) {
                return Err(Code::DataLoss.because("changes came faster than they were read"));
            }
            if flags.contains(ReadFlags::IGNORED) {
                self.directories.remove(&id);
            }
            let path = match (self.directories.get(&id), name) {
                (Some(directory), Some(name)) => directory.join(name),
                (Some(directory), None) if *directory == self.root => directory.clone(),
                // What happens to a subdirectory itself, its parent reports.
                _ => continue,
            };
            let Some((_, kind)) = KINDS.into_iter().find(|(kind, _)| flags.intersects(*kind)) else {
                continue;
            };
            changes.push((path.clone(), kind));
            if self.options.recursive && flags.contains(ReadFlags::ISDIR) && path != self.root {
                self.follow_directory(&path, kind, &mut changes)?;
            }
        }
        let accounts = self.options.include_entry.then(Accounts::load);
        Ok(Some(changes.into_iter().map(|(path, kind)| self.event(&path, kind, accounts.as_ref())).collect()))
    }

    fn read_reports(&self) -> Result<Vec<(i32, ReadFlags, Option<PathBuf>)>> {
        let mut buffer = [MaybeUninit::uninit(); 8192];
        let mut reader = inotify::Reader::new(&self.inotify, &mut buffer);
        let mut reports = Vec::new();
        while reports.is_empty() || !reader.is_buffer_empty() {
            let report = match reader.next() {
                Err(Errno::AGAIN) => break,
                report => report.at(&self.root)?,
            };
            let name = report.file_name().map(|name| OsStr::from_bytes(name.to_bytes()).into());
            reports.push((report.wd(), report.events(), name));
        }
        Ok(reports)
    }

    /// What a new directory holds by the time it is watched is reported as if it had been seen.
    fn follow_directory(
        &mut self,
        path: &Path,
        kind: &str,
        changes: &mut Vec<(PathBuf, &'static str)>,
    ) -> Result<()> {
        match kind {
            CREATE => self.add_tree(path, |found| {
                changes.push((found.to_owned(), CREATE));
                if found.symlink_metadata().is_ok_and(|file| file.is_file() && file.len() > 0) {
                    changes.push((found.to_owned(), WRITE));
                }
            })?,
            RENAME => self.forget_tree(path),
            _ => {}
        }
        Ok(())
    }

    fn event(&self, path: &Path, kind: &'static str, accounts: Option<&Accounts>) -> Event {
        let name = path.strip_prefix(&self.root).unwrap_or(path).to_string_lossy();
        // What now has the name of something that left is something else.
        let accounts = accounts.filter(|_| kind != REMOVE && kind != RENAME);
        Event {
            name: if name.is_empty() { ".".into() } else { name.into() },
            r#type: kind,
            entry: accounts.and_then(|accounts| Entry::of(path, accounts).ok()).map(Box::new),
        }
    }
}
