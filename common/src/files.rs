//! Files that only their owner can read, their versions, and settings that may name one.

use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use serde::Deserialize;
use serde::de::DeserializeOwned;

/// Makes a directory, with those above it, unless it is there.
pub fn create_private_dir(path: impl AsRef<Path>) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Replaces a file atomically, by way of `draft`. With `sync`, a power cut leaves one of the two whole.
pub fn replace_file(draft: &Path, path: &Path, bytes: &[u8], sync: bool) -> io::Result<()> {
    let replace = || {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(draft)?;
        file.write_all(bytes)?;
        if sync {
            file.sync_all()?;
        }
        fs::rename(draft, path)
    };
    replace().inspect_err(|_| drop(fs::remove_file(draft)))
}

/// The same, and waits until the new file would survive a power cut.
pub fn write_durably(draft: &Path, path: &Path, bytes: &[u8]) -> io::Result<()> {
    replace_file(draft, path, bytes, true)?;
    File::open(path.with_file_name("."))?.sync_all()
}

/// Refuses another version than the `known` one. The error goes after the name of what has it.
pub fn check_version(version: u32, known: u32) -> Result<(), String> {
    if version != known {
        return Err(format!("has format version {version}, and this release reads version {known}"));
    }
    Ok(())
}

/// Reads a JSON object whose field `version` is checked first. The error is like [`check_version`]'s.
pub fn parse_versioned<T: DeserializeOwned>(json: &[u8], known: u32) -> Result<T, String> {
    #[derive(Deserialize)]
    struct Versioned {
        version: u32,
    }
    let corrupt = |error: serde_json::Error| format!("is corrupt: {error}");
    check_version(serde_json::from_slice::<Versioned>(json).map_err(corrupt)?.version, known)?;
    serde_json::from_slice(json).map_err(corrupt)
}

/// The text of the file that a setting names, or else the setting itself, without stray white space.
///
/// What looks like a path must be one, or a mistyped path would become a secret. But one random secret in
/// 64 begins with a slash, so base64 with capitals in it does not look like one, unless it begins with a
/// directory that exists.
pub fn file_or_text(setting: &str) -> io::Result<String> {
    let setting = setting.trim();
    let is_base64 = setting.chars().all(|c| c.is_ascii_alphanumeric() || "+/=".contains(c))
        && setting.contains(|c: char| c.is_ascii_uppercase())
        && !PathBuf::from_iter(Path::new(setting).components().take(2)).is_dir();
    let is_path = Path::new(setting).is_file() || setting.starts_with(['/', '.']) && !is_base64;
    let text = if is_path { fs::read_to_string(setting)? } else { setting.to_owned() };
    Ok(text.trim_start_matches('\u{feff}').trim().lines().map(str::trim).collect::<Vec<_>>().join("\n"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_may_begin_with_a_slash_and_a_mistyped_path_is_no_secret() {
        let secret = "/q8Zk1+vT0bXw3/9mHc2LrYp5uJd7NfAeS4gKo6iVxE=";
        assert_eq!(file_or_text(secret).unwrap(), secret);
        for path in ["/nowhere/aenv/clustersecretforproduction", "./No-Such-Secret", "/etc/NoSuchSecret"] {
            assert_eq!(file_or_text(path).unwrap_err().kind(), io::ErrorKind::NotFound);
        }
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, "\u{feff} one \r\ntwo\r\n").unwrap();
        assert_eq!(file_or_text(file.path().to_str().unwrap()).unwrap(), "one\ntwo");
    }
}
