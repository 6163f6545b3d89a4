//! Builds an initramfs: an uncompressed `newc` cpio archive in which root owns everything.

use std::collections::BTreeSet;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};

const DIRECTORY: u32 = 0o040_755;
const EXECUTABLE: u32 = 0o100_755;
const CHARACTER_DEVICE: u32 = 0o020_600;

#[derive(Default)]
pub(crate) struct Archive {
    bytes: Vec<u8>,
    directories: BTreeSet<PathBuf>,
}

impl Archive {
    /// An archive with the console, which the kernel opens for the first process.
    pub fn with_console() -> Self {
        let mut archive = Self::default();
        archive.directory("dev");
        archive.record(Path::new("dev/console"), CHARACTER_DEVICE, 0, (5, 1), &[]);
        archive
    }

    pub fn directory(&mut self, path: impl AsRef<Path>) {
        let path = path.as_ref();
        if let Some(parent) = path.parent()
            && self.directories.insert(path.to_owned())
        {
            self.directory(parent);
            self.record(path, DIRECTORY, 0, (0, 0), &[]);
        }
    }

    pub fn file(&mut self, path: impl AsRef<Path>, contents: &[u8]) {
        self.dated_file(path.as_ref(), 0, contents);
    }

    /// Adds a file of this machine, keeping the time at which it was modified.
    pub fn copy(&mut self, path: impl AsRef<Path>, source: &Path) -> Result<()> {
        let read = || Ok::<_, std::io::Error>((fs::metadata(source)?.mtime(), fs::read(source)?));
        let (modified, contents) = read().context(format_args!("read {}", source.display()))?;
        self.dated_file(path.as_ref(), modified.try_into().unwrap_or(0), &contents);
        Ok(())
    }

    /// Adds every file in a directory of this machine.
    pub fn copy_all(&mut self, path: &str, source: &Path) -> Result<()> {
        for file in crate::programs::files_in(source)? {
            self.copy(Path::new(path).join(file.file_name().unwrap_or_default()), &file)?;
        }
        Ok(())
    }

    pub fn finish(mut self) -> Vec<u8> {
        self.record(Path::new("TRAILER!!!"), 0, 0, (0, 0), &[]);
        self.bytes
    }

    fn dated_file(&mut self, path: &Path, modified: u32, contents: &[u8]) {
        if let Some(parent) = path.parent() {
            self.directory(parent);
        }
        self.record(path, EXECUTABLE, modified, (0, 0), contents);
    }

    fn record(&mut self, path: &Path, mode: u32, modified: u32, device: (u32, u32), contents: &[u8]) {
        let name = path.strip_prefix("/").unwrap_or(path).as_os_str().as_encoded_bytes();
        let (size, name_size) = (contents.len() as u32, name.len() as u32 + 1);
        self.bytes.extend(b"070701");
        for field in [0, mode, 0, 0, 1, modified, size, 0, 0, device.0, device.1, name_size, 0] {
            self.bytes.extend(format!("{field:08x}").bytes());
        }
        self.bytes.extend(name);
        self.bytes.push(0);
        self.align();
        self.bytes.extend(contents);
        self.align();
    }

    fn align(&mut self) {
        self.bytes.resize(self.bytes.len().next_multiple_of(4), 0);
    }
}
