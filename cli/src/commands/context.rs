//! What a build uploads: a directory less what `.dockerignore` leaves out, or an image's files.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek};
use std::path::Path;

use anyhow::{Context, Result};
use glob::{MatchOptions, Pattern};
use sha2::{Digest, Sha256};

/// The patterns of a `.dockerignore`, each with whether it takes back what earlier ones left out.
#[derive(Default)]
pub struct Ignored(Vec<(Pattern, bool)>);

/// A text file as an editor saved it.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = fs::read(path).with_context(|| format!("cannot read {}", path.display()))?;
    let wide = |unit: fn([u8; 2]) -> u16| {
        String::from_utf16(&bytes[2..].as_chunks().0.iter().copied().map(unit).collect::<Vec<_>>())
    };
    let text = match bytes[..] {
        [0xFF, 0xFE, ..] => wide(u16::from_le_bytes)?,
        [0xFE, 0xFF, ..] => wide(u16::from_be_bytes)?,
        _ => String::from_utf8(bytes).map_err(|error| {
            let line =
                error.as_bytes()[..error.utf8_error().valid_up_to()].split(|byte| *byte == b'\n').count();
            anyhow::anyhow!("{} line {line}: this is not UTF-8; save the file as that", path.display())
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

impl Ignored {
    pub fn parse(text: &str) -> Result<Self> {
        let lines = (1..).zip(
            text.replace("\r\n", "\n")
                .split(['\r', '\n'])
                .map(|line| line.trim().to_owned())
                .collect::<Vec<_>>(),
        );
        let patterns =
            lines.filter(|(_, line)| !line.is_empty() && !line.starts_with('#')).map(|(number, line)| {
                let (line, is_exception) =
                    line.strip_prefix('!').map_or((&*line, false), |rest| (rest.trim(), true));
                let names = line.split('/').filter(|name| !["", "."].contains(name)).map(|name| {
                    match name.strip_prefix("**") {
                        Some(rest) if !rest.is_empty() => format!("**/*{}", rest.trim_start_matches('*')),
                        Some(_) => name.into(),
                        None => name.replace("**", "*").replace("[^", "[!"),
                    }
                });
                let pattern = Pattern::new(&names.collect::<Vec<_>>().join("/"));
                Ok((pattern.with_context(|| format!(".dockerignore line {number}"))?, is_exception))
            });
        patterns.collect::<Result<_>>().map(Self)
    }

    /// The last pattern that matches it, or a directory above it, decides.
    fn has(&self, path: &Path) -> bool {
        let options = MatchOptions { require_literal_separator: true, ..MatchOptions::new() };
        let matches = |pattern: &Pattern| {
            path.ancestors().any(|path| {
                !path.as_os_str().is_empty() && pattern.matches_with(&path.to_string_lossy(), options)
            })
        };
        self.0.iter().rfind(|(pattern, _)| matches(pattern)).is_some_and(|(_, is_exception)| !is_exception)
    }
}

/// A tar archive of what is in `directory`. Blocks.
pub fn pack(directory: &Path, ignored: &Ignored) -> Result<File> {
    let mut archive = tar::Builder::new(BufWriter::new(tempfile::tempfile()?));
    archive.follow_symlinks(false);
    archive.sparse(false);
    let has_exceptions = ignored.0.iter().any(|(_, is_exception)| *is_exception);
    let mut walk = walkdir::WalkDir::new(directory).min_depth(1).sort_by_file_name().into_iter();
    while let Some(entry) = walk.next().transpose()? {
        let (name, kind) = (entry.path().strip_prefix(directory)?, entry.file_type());
        if !ignored.has(name) && (kind.is_file() || kind.is_dir() || kind.is_symlink()) {
            archive
                .append_path_with_name(entry.path(), name)
                .with_context(|| format!("cannot read {}", entry.path().display()))?;
        } else if kind.is_dir() && !has_exceptions {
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
        let ignored = Ignored::parse(
            "# note\r\n/build/ \r\n*.log\r\n**/*.pyc\r\n**.tmp\r\n./docs\r\n! docs/keep.md\r\n",
        )
        .unwrap();
        for path in ["build", "build/a/b", "a.log", "a.pyc", "x/y/a.pyc", "x/a.tmp", "docs/other.md"] {
            assert!(ignored.has(Path::new(path)), "{path}");
        }
        for path in ["src/build", "x/a.log", "docs/keep.md", "# note"] {
            assert!(!ignored.has(Path::new(path)), "{path}");
        }
        assert!(Ignored::parse("a\r\n[").err().unwrap().to_string().contains("line 2"));
    }
}
