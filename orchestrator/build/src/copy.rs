//! Choosing the files that a COPY means from an archive, and sending them to a guest.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;

use aenv_common::blocking;
use aenv_context::{Ignored, Pattern, append_link, has_wildcards, split_at_wildcard};
use aenv_guest_protocol::build::XATTR_PREFIX;
use aenv_image::{Archive, Hasher, MAX_LISTED_BYTES, Member, clean_path};
use aenv_sandbox::BuildVm;
use base64::prelude::{BASE64_STANDARD, Engine};
use futures_util::TryStreamExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tar::{EntryType, Header};
use tokio_util::io::ReaderStream;

use crate::mode::Mode;
use crate::{Result, Uploads, invalid};

/// As in Linux.
const MAX_LINKS_FOLLOWED: usize = 40;
/// What a guest adds to an empty disk when it boots: files, and directories in which it puts nothing else.
const BOOT_FILES: [&str; 2] = ["etc/hosts", "etc/resolv.conf"];
const BOOT_DIRECTORIES: [&str; 6] = ["dev", "etc", "proc", "run", "sys", "tmp"];

/// Members of an archive, each under the path that it gets at the destination.
#[derive(Clone)]
pub(crate) struct Selection {
    archive: Arc<Archive>,
    /// The names of a file with hard links are the same member under several paths.
    members: Vec<Member>,
    /// Whether it is one file that was named itself, so that the destination may be its new name.
    pub is_file: bool,
    /// Whether such a file is unpacked if it is an archive.
    pub may_unpack: bool,
    keeps_owners: bool,
}

/// All that one step copies. Sources and links can choose a member many times over, so its size is bounded.
#[derive(Default)]
pub(crate) struct Selections {
    all: Vec<Selection>,
    listed_bytes: usize,
}

impl Selections {
    pub fn add(&mut self, selections: impl IntoIterator<Item = Selection>) -> Result<()> {
        for selection in selections {
            self.listed_bytes +=
                size_of::<Selection>() + selection.members.iter().map(Member::listed_bytes).sum::<usize>();
            if self.listed_bytes > MAX_LISTED_BYTES {
                return Err(invalid(format!(
                    "the list of files to copy takes more than {} MiB",
                    MAX_LISTED_BYTES >> 20
                )));
            }
            self.all.push(selection);
        }
        Ok(())
    }

    pub fn all(&self) -> &[Selection] {
        &self.all
    }

    fn of(selections: impl IntoIterator<Item = Selection>) -> Result<Selections> {
        let mut all = Selections::default();
        all.add(selections).map(|()| all)
    }

    pub fn changed(mut self, change: impl FnMut(&mut Selection)) -> Selections {
        self.all.iter_mut().for_each(change);
        self
    }

    /// The patterns count from each directory that was named or matched.
    pub fn without(self, excluded: &Ignored) -> Selections {
        let mut kept =
            self.changed(|files| files.members.retain(|member| !excluded.has(&text(&member.path))));
        kept.all.retain(|files| !(files.is_file && files.members.is_empty()));
        kept
    }
}

impl IntoIterator for Selections {
    type Item = Selection;
    type IntoIter = std::vec::IntoIter<Selection>;

    fn into_iter(self) -> Self::IntoIter {
        self.all.into_iter()
    }
}

fn text(path: &[u8]) -> std::borrow::Cow<'_, str> {
    String::from_utf8_lossy(path)
}

fn missing(source: &str) -> crate::Error {
    invalid(format!("{source:?} does not exist, or .dockerignore leaves it out"))
}

/// With `--parents`, the directories before a `/./` in a source are not kept, and all others are.
pub(crate) fn split_at_pivot(source: &str) -> (&str, &str) {
    source.split_once("/./").unwrap_or(("", source))
}

/// Where `path` leads in an archive, with every symbolic link followed. It need not exist.
fn resolve(archive: &Archive, path: &[u8]) -> Option<Vec<u8>> {
    let (mut pending, mut resolved, mut links) =
        (Vec::from_iter(path.rsplit(|byte| *byte == b'/')), Vec::new(), 0);
    while let Some(name) = pending.pop() {
        let next = clean_path(&[&resolved, name].join(&b'/'));
        match archive.get(&next).filter(|member| member.kind.is_symlink()) {
            None => resolved = next,
            Some(_) if links == MAX_LINKS_FOLLOWED => return None,
            Some(link) => {
                links += 1;
                pending.extend(link.target.rsplit(|byte| *byte == b'/'));
                if link.target.starts_with(b"/") {
                    resolved.clear();
                }
            }
        }
    }
    Some(resolved)
}

impl Selection {
    /// The file at `path`, or all that is in the directory there. A link that leads nowhere is a file.
    fn at(archive: &Arc<Archive>, path: &[u8], keeps_owners: bool) -> Option<Selection> {
        let exists = |path: &[u8]| {
            path.is_empty() || archive.get(path).is_some() || archive.under(path).next().is_some()
        };
        let real = resolve(archive, path)
            .filter(|real| exists(real))
            .or_else(|| exists(path).then(|| path.into()))?;
        let file = archive.get(&real).filter(|member| !member.kind.is_dir());
        let renamed = |member: &Member, path: &[u8]| {
            let linked =
                member.kind.is_hard_link().then(|| archive.get(&clean_path(&member.target))).flatten();
            let mut member = linked.unwrap_or(member).clone();
            member.path = path.into();
            member
        };
        let mut members: Vec<_> = match file {
            Some(file) => {
                Vec::from_iter(path.rsplit(|byte| *byte == b'/').next().map(|name| renamed(file, name)))
            }
            None => archive.under(&real).map(|(member, path)| renamed(member, path)).collect(),
        };
        members.retain(|member| {
            use EntryType::{Block, Char, Directory, Fifo, Regular, Symlink};
            matches!(member.kind, Regular | Directory | Symlink | Fifo | Char | Block)
        });
        Some(Selection {
            archive: archive.clone(),
            members,
            is_file: file.is_some(),
            may_unpack: false,
            keeps_owners,
        })
    }

    /// One file or directory, in whose path nothing is a wildcard.
    pub fn named(archive: &Arc<Archive>, source: &str, keeps_owners: bool) -> Result<Selections> {
        Selections::of([
            Self::at(archive, &clean_path(source.as_bytes()), keeps_owners).ok_or_else(|| missing(source))?
        ])
    }

    /// As Docker chooses: each match is copied as if it had been named.
    pub fn matching(archive: &Arc<Archive>, source: &str, keeps_owners: bool) -> Result<Selections> {
        let path = clean_path(source.as_bytes());
        if !has_wildcards(source) || archive.get(&path).is_some() {
            return Self::named(archive, source, keeps_owners);
        }
        let path = text(&path);
        let (directory, pattern) = split_at_wildcard(&path);
        let pattern = Pattern::shallow(pattern).map_err(|error| invalid(error.to_string()))?;
        let directory = resolve(archive, directory.as_bytes()).ok_or_else(|| missing(source))?;
        let matches = archive.under(&directory).filter(|(_, path)| pattern.matches(&text(path)));
        let mut paths = Vec::from_iter(matches.map(|(member, _)| &member.path));
        paths.sort();
        Selections::of(paths.into_iter().filter_map(|path| Self::at(archive, path, keeps_owners)))
    }

    /// As with `--parents`: what `source` matches, with the directories that lead to it.
    pub fn with_parents(archive: &Arc<Archive>, source: &str, keeps_owners: bool) -> Result<Selections> {
        let (top, below) = split_at_pivot(source);
        let chosen = Self::matching(archive, top, keeps_owners)?;
        if clean_path(below.as_bytes()).is_empty() {
            return Ok(chosen);
        }
        let pattern = Pattern::deep(below).map_err(|error| invalid(error.to_string()))?;
        let chosen = chosen.changed(|files| {
            let paths = files.members.iter().map(|member| Path::new(OsStr::from_bytes(&member.path)));
            let matches = paths.filter(|path| pattern.covers(&path.to_string_lossy()));
            let kept = HashSet::<&Path>::from_iter(matches.flat_map(Path::ancestors));
            let is_kept = |member: &&Member| kept.contains(Path::new(OsStr::from_bytes(&member.path)));
            files.members = files.members.iter().filter(is_kept).cloned().collect();
        });
        if !has_wildcards(source) && chosen.all.iter().all(|files| files.members.is_empty()) {
            return Err(missing(source));
        }
        Selections::of(chosen.into_iter().filter(|files| !files.is_file))
    }

    /// As E2B does: the client has chosen, and paths count from where the first wildcard stands.
    pub fn uploaded(archive: &Arc<Archive>, source: &str) -> Result<Selections> {
        let path = clean_path(split_at_wildcard(source).0.as_bytes());
        let nothing = Selection {
            archive: archive.clone(),
            members: Vec::new(),
            is_file: false,
            may_unpack: false,
            keeps_owners: false,
        };
        Selections::of([Self::at(archive, &path, false).unwrap_or(nothing)])
    }

    /// A file that a Dockerfile holds. Blocks.
    pub fn inline(uploads: &Uploads, name: &str, contents: &str) -> Result<Selection> {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        header.set_mtime(aenv_common::since_1970().as_secs());
        archive.append_data(&mut header, name, contents.as_bytes())?;
        let archive = Arc::new(uploads.scratch(&archive.into_inner()?[..])?);
        Self::at(&archive, &clean_path(name.as_bytes()), false).ok_or_else(|| missing(name))
    }

    /// What is in it, if it is one archive that is to be unpacked. Blocks.
    pub fn unpacked(&self, uploads: &Uploads) -> Result<Option<Selection>> {
        match &self.members[..] {
            [file] if self.is_file && self.may_unpack && aenv_image::is_archive(self.archive.read(file)) => {
                Ok(Self::at(&Arc::new(uploads.scratch(self.archive.read(file))?), b"", true))
            }
            _ => Ok(None),
        }
    }

    /// Gives its one file another name.
    pub fn rename(&mut self, name: &str) {
        self.members.iter_mut().take(1).for_each(|file| file.path = name.into());
    }

    pub fn change_modes(&mut self, mode: &Mode) {
        for member in &mut self.members {
            member.attributes.mode = mode.applied(member.attributes.mode, member.kind.is_dir());
        }
    }

    /// Leaves out of a whole disk what no image or instruction put there.
    pub fn drop_boot_files(&mut self, is_from_scratch: bool) {
        let is_among =
            |paths: &[&str], member: &Member| is_from_scratch && paths.contains(&&*text(&member.path));
        self.members.retain(|member| member.path != b"lost+found" && !is_among(&BOOT_FILES, member));
        let tops =
            self.members.iter().filter_map(|member| Some(text(&member.path).split_once('/')?.0.to_owned()));
        let used = HashSet::<String>::from_iter(tops);
        self.members
            .retain(|member| !is_among(&BOOT_DIRECTORIES, member) || used.contains(&*text(&member.path)));
    }

    /// Each member, and the earlier path that it is a hard link to.
    fn with_links(&self) -> impl Iterator<Item = (&Member, Option<&[u8]>)> {
        let mut first_paths = HashMap::new();
        self.members.iter().map(move |member| {
            let first = *first_paths.entry(member.offset).or_insert(&member.path[..]);
            (member, (first != member.path).then_some(first))
        })
    }

    /// Times do not count, so that a fresh checkout finds its steps cached. Blocks.
    pub fn hash(&self, hasher: &mut Hasher) -> Result<()> {
        hasher.add(format!("{} {}", self.members.len(), self.is_file));
        for (member @ Member { path, kind, target, attributes, size, device, .. }, linked) in
            self.with_links()
        {
            let facts =
                format!("{kind:?} {} {size} {device:?} {:?} {linked:?}", attributes.mode, attributes.xattrs);
            io::copy(&mut self.archive.read(member), hasher.add(path).add(target).add(facts))?;
        }
        Ok(())
    }

    fn write(&self, out: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::with_capacity(128 << 10, out));
        for (member @ Member { kind, target, attributes, size, device, .. }, linked) in self.with_links() {
            let (mut header, path) = (Header::new_gnu(), Path::new(OsStr::from_bytes(&member.path)));
            header.set_entry_type(if linked.is_some() { EntryType::Link } else { *kind });
            header.set_size(if linked.is_some() { 0 } else { *size });
            header.set_mode(attributes.mode);
            header.set_mtime(attributes.mtime.0.max(0) as u64);
            header.set_uid(if self.keeps_owners { attributes.uid.into() } else { 0 });
            header.set_gid(if self.keeps_owners { attributes.gid.into() } else { 0 });
            header.set_device_major(device.0)?;
            header.set_device_minor(device.1)?;
            let record = |(name, value): &(Vec<u8>, Vec<u8>)| {
                (format!("{XATTR_PREFIX}{}", text(name)), BASE64_STANDARD.encode(value))
            };
            let records = Vec::from_iter(attributes.xattrs.iter().map(record));
            archive.append_pax_extensions(records.iter().map(|(key, value)| (&**key, value.as_bytes())))?;
            match linked.or(kind.is_symlink().then_some(target)) {
                Some(target) => {
                    append_link(&mut archive, header, path, Path::new(OsStr::from_bytes(target)))?
                }
                None => archive.append_data(&mut header, path, self.archive.read(member))?,
            }
        }
        archive.into_inner()?.flush()
    }

    /// Sends it to one of the daemon's routes.
    pub async fn send(self, vm: &BuildVm, target: &str) -> Result<()> {
        let (near, far) = tokio::io::duplex(256 << 10);
        let writer = tokio_util::io::SyncIoBridge::new(near);
        let body = StreamBody::new(ReaderStream::with_capacity(far, 128 << 10).map_ok(Frame::data));
        let (answer, written) =
            tokio::join!(vm.call("POST", target, body), blocking(move || self.write(writer)));
        match (answer, written) {
            // The daemon need not read an archive's last zeros, or any more of one that it refuses.
            (_, Err(error)) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
            (answer, _) => answer.map(drop).map_err(invalid),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn shown(selections: &[Selection]) -> String {
        let show = |selection: &Selection| {
            let names: Vec<_> = selection.members.iter().map(Member::name).collect();
            format!("{}{}", if selection.is_file { "file " } else { "" }, names.join(" "))
        };
        selections.iter().map(show).collect::<Vec<_>>().join("; ")
    }

    #[test]
    fn docker_flattens_matched_directories_and_e2b_does_not() {
        let tree = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(tree.path().join("src/deep")).unwrap();
        for file in ["src/deep/b", "src.txt"] {
            std::fs::write(tree.path().join(file), "").unwrap();
        }
        std::os::unix::fs::symlink("src/deep", tree.path().join("link")).unwrap();
        let mut tar = tar::Builder::new(Vec::new());
        tar.follow_symlinks(false);
        for path in ["link", "src", "src/deep", "src/deep/b", "src.txt"] {
            tar.append_path_with_name(tree.path().join(path), path).unwrap();
        }
        let uploads = Uploads::open(tree.path().into(), 1 << 20).unwrap();
        let archive = Arc::new(uploads.scratch(&tar.into_inner().unwrap()[..]).unwrap());
        for (source, expected) in [
            ("./src/", "/deep /deep/b"),
            ("../src/deep/b", "file /b"),
            ("src/*", "/b"),
            ("s*", "/deep /deep/b; file /src.txt"),
            ("link", "/b"),
            ("link/b", "file /b"),
            ("link/*", "file /b"),
            (".", "/link /src /src/deep /src/deep/b /src.txt"),
            ("*.none", ""),
        ] {
            assert_eq!(
                shown(Selection::matching(&archive, source, false).unwrap().all()),
                expected,
                "{source}"
            );
        }
        assert!(Selection::matching(&archive, "/etc/passwd", false).is_err());
        assert_eq!(shown(Selection::uploaded(&archive, "src/*").unwrap().all()), "/deep /deep/b");

        for (source, expected) in [
            ("src/deep/b", "/src /src/deep /src/deep/b"),
            ("src/./**/b", "/deep /deep/b"),
            ("*.txt", "/src.txt"),
        ] {
            assert_eq!(
                shown(Selection::with_parents(&archive, source, false).unwrap().all()),
                expected,
                "{source}"
            );
        }
        assert!(Selection::with_parents(&archive, "src/none", false).is_err());
        let mut excluded = Ignored::default();
        ["*.txt", "deep/b"].iter().for_each(|pattern| excluded.add(pattern).unwrap());
        assert_eq!(
            shown(Selection::matching(&archive, "s*", false).unwrap().without(&excluded).all()),
            "/deep"
        );
    }

    /// Many files in `dir`, and as many links to it.
    fn linked(count: usize, name_bytes: usize) -> Arc<Archive> {
        let (mut tar, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
        header.set_size(0);
        header.set_entry_type(EntryType::Directory);
        tar.append_data(&mut header, "dir", io::empty()).unwrap();
        for number in 0..count {
            header.set_entry_type(EntryType::Regular);
            tar.append_data(&mut header.clone(), format!("dir/{number:0name_bytes$}"), io::empty()).unwrap();
            header.set_entry_type(EntryType::Symlink);
            tar.append_link(&mut header.clone(), format!("link{number}"), "dir").unwrap();
        }
        let directory = tempfile::tempdir().unwrap();
        let uploads = Uploads::open(directory.path().into(), 1 << 30).unwrap();
        Arc::new(uploads.scratch(&tar.into_inner().unwrap()[..]).unwrap())
    }

    #[test]
    fn each_match_does_not_cost_the_whole_archive() {
        aenv_test_support::cap::capped(512, || {
            assert_eq!(
                Selection::matching(&linked(120_000, 8), "dir/*", false).unwrap().all().len(),
                120_000
            );
        });
    }

    #[test]
    fn links_cannot_multiply_a_directory_without_end() {
        aenv_test_support::cap::capped(768, || {
            let error = Selection::matching(&linked(2000, 3000), "link*", false).err().unwrap();
            assert_eq!(error.to_string(), "the list of files to copy takes more than 512 MiB");
        });
    }
}
