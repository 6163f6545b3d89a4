//! What a build uploads: a directory less what `.dockerignore` leaves out, or an image's files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::path::{Path, PathBuf};

pub use aenv_context::Ignored;
use aenv_context::Packer;
use anyhow::{Context, Result};
use sha2::{Digest, Sha256};

/// A text file as an editor saved it.
pub fn read_text(path: &Path) -> Result<String> {
    decode_text(&fs::read(path).with_context(|| format!("cannot read {}", path.display()))?, path)
}

/// The same for the bytes of the file `path`.
pub fn decode_text(bytes: &[u8], path: &Path) -> Result<String> {
    let (text, encoding, is_malformed) = encoding_rs::UTF_8.decode(bytes);
    if is_malformed {
        let line = text.split(char::REPLACEMENT_CHARACTER).next().unwrap_or_default().split('\n').count();
        anyhow::bail!(
            "{} line {line}: this is not {}; save the file as UTF-8",
            path.display(),
            encoding.name()
        );
    }
    Ok(text.into())
}

fn parse_ignored(text: &str) -> Result<Ignored> {
    let mut ignored = Ignored::default();
    for (number, line) in (1..).zip(text.replace("\r\n", "\n").split(['\r', '\n']).map(str::trim)) {
        if !line.is_empty() && !line.starts_with('#') {
            ignored.add(line).with_context(|| format!(".dockerignore line {number}"))?;
        }
    }
    Ok(ignored)
}

/// What the first of these files that exists leaves out.
pub fn read_ignored(files: &[PathBuf]) -> Result<Ignored> {
    files
        .iter()
        .find(|file| file.exists())
        .map_or(Ok(Ignored::default()), |file| parse_ignored(&read_text(file)?))
}

/// A tar archive of what is in `directory`. Blocks.
pub fn pack(directory: &Path, ignored: &Ignored) -> Result<File> {
    let (mut archive, mut packer) =
        (tar::Builder::new(BufWriter::new(tempfile::tempfile()?)), Packer::default());
    let mut walk = walkdir::WalkDir::new(directory).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next().transpose()? {
        let (path, name) = (entry.path(), entry.path().strip_prefix(directory)?);
        if !ignored.has(&name.to_string_lossy()) {
            packer
                .append(&mut archive, path, name)
                .with_context(|| format!("cannot read {}", path.display()))?;
        } else if entry.file_type().is_dir() && !ignored.may_keep_under(&name.to_string_lossy()) {
            walk.skip_current_dir();
        }
    }
    Ok(archive.into_inner()?.into_inner()?)
}

/// Its SHA-256. It is left at its start. Blocks.
pub fn hash(mut file: &File) -> io::Result<String> {
    let mut hasher = Sha256::new();
    file.rewind()?;
    io::copy(&mut file, &mut hasher)?;
    file.rewind()?;
    Ok(format!("{:x}", hasher.finalize()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_matching_pattern_decides() {
        let ignored = parse_ignored(
            "# note\r\n/build/ \r\n*.log\r\n**/*.pyc\r\n**.tmp\r\n./docs\r\n! docs/keep.md\r\n",
        )
        .unwrap();
        for path in ["build", "build/a/b", "a.log", "a.pyc", "x/y/a.pyc", "x/a.tmp", "docs/other.md"] {
            assert!(ignored.has(path), "{path}");
        }
        for path in ["src/build", "x/a.log", "docs/keep.md", "# note"] {
            assert!(!ignored.has(path), "{path}");
        }
        assert!(parse_ignored("a\r\n[").err().unwrap().to_string().contains("line 2"));
    }
}
