//! Choosing the files that a COPY means from an archive, and sending them to a guest.

use std::ffi::OsStr;
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;

use aenv_image::{Archive, Hasher, MAX_LISTED_BYTES, Member, clean_path};
use aenv_sandbox::{Workbench, blocking};
use futures_util::TryStreamExt;
use http_body_util::StreamBody;
use hyper::body::Frame;
use tar::{EntryType, Header};
use tokio_util::io::ReaderStream;

use crate::{Result, Uploads, invalid};

pub(crate) const WILDCARDS: [char; 3] = ['*', '?', '['];

/// Members of an archive, each under the path that it gets at the destination.
#[derive(Clone)]
pub(crate) struct Selection {
    archive: Arc<Archive>,
    members: Vec<Member>,
    /// Whether it is one file that was named itself, so that the destination may be its new name.
    pub is_file: bool,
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
}

impl IntoIterator for Selections {
    type Item = Selection;
    type IntoIter = std::vec::IntoIter<Selection>;

    fn into_iter(self) -> Self::IntoIter {
        self.all.into_iter()
    }
}

impl Selection {
    /// The file at `path`, or all that is in the directory there.
    fn at(archive: &Arc<Archive>, path: &[u8], keeps_owners: bool) -> Selection {
        let named = archive.find(path).or_else(|| archive.get(path));
        let file = named.filter(|member| !member.kind.is_dir());
        let renamed = |member: &Member, path: &[u8]| {
            // A hard link becomes a copy, since what it links to may not be chosen.
            let linked = member.kind.is_hard_link().then(|| archive.find(&member.target)).flatten();
            let mut member = linked.unwrap_or(member).clone();
            member.path = path.into();
            member
        };
        let mut members: Vec<_> = match file {
            Some(file) => {
                Vec::from_iter(path.rsplit(|byte| *byte == b'/').next().map(|name| renamed(file, name)))
            }
            None => {
                let directory = named.map_or(path, |member| &member.path);
                archive.under(directory).map(|(member, path)| renamed(member, path)).collect()
            }
        };
        members.retain(|member| {
            matches!(member.kind, EntryType::Regular | EntryType::Directory | EntryType::Symlink)
        });
        Selection { archive: archive.clone(), members, is_file: file.is_some(), keeps_owners }
    }

    /// As Docker chooses: each match is copied as if it had been named.
    pub fn matching(archive: &Arc<Archive>, source: &str, keeps_owners: bool) -> Result<Selections> {
        let (path, mut chosen) = (clean_path(source.as_bytes()), Selections::default());
        if path.is_empty() || archive.get(&path).is_some() || archive.under(&path).next().is_some() {
            return chosen.add([Self::at(archive, &path, keeps_owners)]).map(|()| chosen);
        }
        let pattern = source
            .contains(WILDCARDS)
            .then(|| glob::Pattern::new(&String::from_utf8_lossy(&path)).ok())
            .flatten();
        let pattern = pattern
            .ok_or_else(|| invalid(format!("{source:?} does not exist, or .dockerignore leaves it out")))?;
        let options = glob::MatchOptions { require_literal_separator: true, ..glob::MatchOptions::new() };
        let matches = archive
            .members()
            .iter()
            .filter(|member| pattern.matches_with(&String::from_utf8_lossy(&member.path), options));
        chosen.add(matches.map(|member| Self::at(archive, &member.path, keeps_owners))).map(|()| chosen)
    }

    /// As E2B does: the client has chosen, and paths count from where the first wildcard stands.
    pub fn uploaded(archive: &Arc<Archive>, source: &str) -> Selection {
        let fixed: Vec<_> = source.split('/').take_while(|name| !name.contains(WILDCARDS)).collect();
        Self::at(archive, &clean_path(fixed.join("/").as_bytes()), false)
    }

    /// A file that a Dockerfile holds. Blocks.
    pub fn inline(uploads: &Uploads, name: &str, contents: &str) -> Result<Selection> {
        let (mut archive, mut header) = (tar::Builder::new(Vec::new()), Header::new_gnu());
        header.set_size(contents.len() as u64);
        header.set_mode(0o644);
        archive.append_data(&mut header, name, contents.as_bytes())?;
        Ok(Self::at(&Arc::new(uploads.scratch(&archive.into_inner()?[..])?), name.as_bytes(), false))
    }

    /// What is in it, if it is one archive; as ADD does. Blocks.
    pub fn unpacked(self, uploads: &Uploads) -> Result<Selection> {
        match &self.members[..] {
            [file] if self.is_file && aenv_image::is_archive(self.archive.read(file)) => {
                Ok(Self::at(&Arc::new(uploads.scratch(self.archive.read(file))?), b"", true))
            }
            _ => Ok(self),
        }
    }

    /// Times do not count, so that a fresh checkout finds its steps cached. Blocks.
    pub fn hash(&self, hasher: &mut Hasher) -> Result<()> {
        for member in &self.members {
            let facts =
                format!("{:?} {} {} {}", member.kind, member.attributes.mode, member.size, self.is_file);
            hasher.add(&member.path).add(&member.target).add(facts);
            io::copy(&mut self.archive.read(member), hasher)?;
        }
        Ok(())
    }

    fn write(&self, out: impl Write) -> io::Result<()> {
        let mut archive = tar::Builder::new(io::BufWriter::with_capacity(128 << 10, out));
        for member @ Member { path, kind, target, attributes, size, .. } in &self.members {
            let mut header = Header::new_gnu();
            header.set_entry_type(*kind);
            header.set_size(*size);
            header.set_mode(attributes.mode);
            header.set_mtime(attributes.mtime.0.max(0) as u64);
            header.set_uid(if self.keeps_owners { attributes.uid.into() } else { 0 });
            header.set_gid(if self.keeps_owners { attributes.gid.into() } else { 0 });
            match kind {
                EntryType::Symlink => {
                    archive.append_link(&mut header, OsStr::from_bytes(path), OsStr::from_bytes(target))?
                }
                _ => archive.append_data(&mut header, OsStr::from_bytes(path), self.archive.read(member))?,
            }
        }
        archive.into_inner()?.flush()
    }

    /// Sends it to one of the daemon's routes.
    pub async fn send(self, bench: &Workbench, target: &str) -> Result<()> {
        let (near, far) = tokio::io::duplex(256 << 10);
        let writer = tokio_util::io::SyncIoBridge::new(near);
        let body = StreamBody::new(ReaderStream::with_capacity(far, 128 << 10).map_ok(Frame::data));
        let (answer, written) =
            tokio::join!(bench.call("POST", target, body), blocking(move || self.write(writer)));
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
        assert_eq!(shown(&[Selection::uploaded(&archive, "src/*")]), "/deep /deep/b");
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
        aenv_test_cap::capped(512, || {
            assert_eq!(
                Selection::matching(&linked(120_000, 8), "dir/*", false).unwrap().all().len(),
                120_000
            );
        });
    }

    #[test]
    fn links_cannot_multiply_a_directory_without_end() {
        aenv_test_cap::capped(768, || {
            let error = Selection::matching(&linked(2000, 3000), "link*", false).err().unwrap();
            assert_eq!(error.to_string(), "the list of files to copy takes more than 512 MiB");
        });
    }
}
