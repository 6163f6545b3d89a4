//! API keys: those that the operator configured, and those issued through the API.
//!
//! Only digests are kept, and an offered key is compared with every one in constant time. A revoked key
//! stays on record, so that it stays revoked even if configured again, and is still kept from guests.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::{Arc, Mutex};

use aenv_catalog::RecordDir;
use aenv_common::{lock, sha256, write_durably};
use aenv_sandbox::{Error, Result};
use aenv_types::{Secret, Time, now};
use axum::http::HeaderMap;
use axum::http::header::{AUTHORIZATION, HeaderName};
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

pub(crate) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
const KEY_LENGTHS: std::ops::RangeInclusive<usize> = 32..=256;
const MAX_LIVE_KEYS: usize = 1000;

/// What is stored about a key.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Key {
    pub(crate) name: String,
    pub(crate) created_at: Time,
    /// The SHA-256 of the key, in hex.
    digest: String,
    revoked: bool,
}

impl Key {
    fn new(name: &str, key: &str) -> Key {
        Key { name: name.to_owned(), created_at: now(), digest: sha256(key), revoked: false }
    }

    /// The start of its digest.
    pub fn id(&self) -> &str {
        self.digest.get(..16).unwrap_or_default()
    }
}

fn generate() -> String {
    format!("e2b_{}", Secret::generate().expose())
}

/// The keys in a file or a variable: separated by commas or white space, with `#` opening a comment.
fn parse(text: &str) -> Result<Vec<&str>> {
    let lines = text.trim_start_matches('\u{feff}').lines().filter_map(|line| line.split('#').next());
    let keys: Vec<&str> = lines
        .flat_map(|line| line.split(|c: char| c == ',' || c.is_whitespace()))
        .filter(|key| !key.is_empty())
        .collect();
    let is_valid = |key: &&str| {
        KEY_LENGTHS.contains(&key.len())
            && key.chars().all(|c| c.is_ascii_alphanumeric() || "-._~".contains(c))
    };
    if keys.is_empty() || !keys.iter().all(is_valid) {
        return Err(Error::Invalid("an API key must be 32 to 256 letters, digits or any of -._~".into()));
    }
    Ok(keys)
}

fn read_or_generate(path: &Path) -> io::Result<String> {
    if !path.try_exists()? {
        write_durably(&path.with_extension("draft"), path, format!("{}\n", generate()).as_bytes())?;
    }
    fs::read_to_string(path)
}

/// A node's or a gateway's API keys.
#[derive(Clone)]
pub struct Keys {
    /// Absent on a gateway, which keeps its records in etcd.
    records: Option<RecordDir>,
    known: Arc<Mutex<Vec<Key>>>,
}

impl Keys {
    /// The keys in `configured`, or else in `data_dir/api-key`, which is generated if it is missing; and
    /// those issued earlier. Blocks.
    pub fn open(data_dir: &Path, configured: Option<&str>) -> Result<Keys> {
        let records = RecordDir::open(data_dir.join("api-keys"))?;
        // An unreadable record may be a revocation, so it stops the node.
        let known = records.keys()?.iter().map(|id| records.load(id)).collect::<Result<Vec<Key>, _>>()?;
        let path = data_dir.join("api-key");
        let text = match configured {
            Some(text) => text.to_owned(),
            None => read_or_generate(&path).map_err(aenv_catalog::Error::file(&path))?,
        };
        let source = if configured.is_some() { "AENV_API_KEY".into() } else { path.display().to_string() };
        let keys = Keys { records: Some(records), ..Keys::configured(&source, &text)? };
        known.into_iter().for_each(|key| keys.learn(key));
        Ok(keys)
    }

    /// The keys in `text` alone, which came from `source`. What is issued or revoked is not saved.
    pub fn configured(source: &str, text: &str) -> Result<Keys> {
        let keys = Keys { records: None, known: Arc::default() };
        for key in parse(text).map_err(|error| Error::Invalid(format!("{source}: {error}")))? {
            keys.learn(Key::new("configured", key));
        }
        Ok(keys)
    }

    /// Takes in a key's record. A revocation is never undone.
    pub fn learn(&self, key: Key) {
        let mut known = lock(&self.known);
        match known.iter_mut().find(|other| other.digest == key.digest) {
            Some(other) => other.revoked |= key.revoked,
            None => known.push(key),
        }
    }

    fn save(&self, key: &Key) -> Result<()> {
        Ok(self.records.as_ref().map_or(Ok(()), |records| records.save_durably(key.id(), key))?)
    }

    /// Whether `offered` is revoked, if it is one of the node's keys at all.
    fn is_revoked(&self, offered: &[u8]) -> Option<bool> {
        let digest = sha256(offered);
        lock(&self.known).iter().fold(None, |found, key| {
            if key.digest.as_bytes().ct_eq(digest.as_bytes()).into() { Some(key.revoked) } else { found }
        })
    }

    /// Whether the request carries a live key.
    pub fn admit(&self, headers: &HeaderMap) -> bool {
        let mut offered = [API_KEY, AUTHORIZATION].into_iter().filter_map(|name| headers.get(name));
        offered.any(|value| self.is_revoked(credential(value.as_bytes())) == Some(false))
    }

    /// Removes the node's keys from a request that is going to a guest. A guest's server keeps its own.
    pub fn withhold(&self, headers: &mut HeaderMap) {
        for name in [API_KEY, AUTHORIZATION] {
            let holds_key = |value: &axum::http::HeaderValue| {
                value
                    .as_bytes()
                    .split(|byte| b", \t".contains(byte))
                    .any(|word| KEY_LENGTHS.contains(&word.len()) && self.is_revoked(word).is_some())
            };
            if headers.get_all(&name).iter().any(holds_key) {
                headers.remove(name);
            }
        }
    }

    /// Those in force.
    pub fn live(&self) -> Vec<Key> {
        lock(&self.known).iter().filter(|key| !key.revoked).cloned().collect()
    }

    /// Makes a key; this is the only time that it is seen. Blocks.
    pub fn issue(&self, name: &str) -> Result<(Key, String)> {
        let mut known = lock(&self.known);
        if known.iter().filter(|key| !key.revoked).count() >= MAX_LIVE_KEYS {
            return Err(Error::Conflict(format!("the node has {MAX_LIVE_KEYS} keys: revoke one first")));
        }
        let secret = generate();
        let key = Key::new(name, &secret);
        self.save(&key)?;
        known.push(key.clone());
        Ok((key, secret))
    }

    /// Gives the key's new record, if there is such a key. Blocks.
    pub fn revoke(&self, id: &str) -> Result<Option<Key>> {
        let mut known = lock(&self.known);
        let is_last = known.iter().filter(|key| !key.revoked).count() == 1;
        // A gateway whose write to etcd failed must be able to try again.
        let is_meant = |key: &&mut Key| key.id() == id && (!key.revoked || self.records.is_none());
        let Some(key) = known.iter_mut().find(is_meant) else { return Ok(None) };
        if is_last && !key.revoked {
            return Err(Error::Conflict("this is the last key: issue another first".into()));
        }
        self.save(&Key { revoked: true, ..key.clone() })?;
        key.revoked = true;
        Ok(Some(key.clone()))
    }
}

/// A header's value without the scheme `Bearer`.
fn credential(value: &[u8]) -> &[u8] {
    match value.split_at_checked(7) {
        Some((scheme, rest)) if scheme.eq_ignore_ascii_case(b"bearer ") => rest.trim_ascii(),
        _ => value.trim_ascii(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FIRST: &str = "e2b_1111111111111111111111111111111111111111";
    const SECOND: &str = "e2b_2222222222222222222222222222222222222222";

    fn offering(name: HeaderName, value: &str) -> HeaderMap {
        HeaderMap::from_iter([(name, value.parse().unwrap())])
    }

    #[test]
    fn a_key_is_generated_once_and_for_its_owner_alone() {
        let dir = tempfile::tempdir().unwrap();
        Keys::open(dir.path(), None).unwrap();
        let path = dir.path().join("api-key");
        let key = fs::read_to_string(&path).unwrap();
        assert_eq!(std::os::unix::fs::MetadataExt::mode(&path.metadata().unwrap()) & 0o777, 0o600);
        let keys = Keys::open(dir.path(), None).unwrap();
        assert!(keys.admit(&offering(API_KEY, key.trim())));
        assert!(!keys.admit(&offering(API_KEY, FIRST)) && !keys.admit(&HeaderMap::new()));
    }

    #[test]
    fn a_key_file_reads_as_people_save_it() {
        assert_eq!(
            parse(&format!("\u{feff}# ours\r\n {FIRST} \r\n\r\n{SECOND} # CI")).unwrap(),
            [FIRST, SECOND]
        );
        assert!(parse("# none").is_err());
        assert!(!parse("hunter2").unwrap_err().to_string().contains("hunter2"));
    }

    #[test]
    fn a_revocation_outlives_a_restart_and_the_last_key_stays() {
        let dir = tempfile::tempdir().unwrap();
        let keys = Keys::open(dir.path(), Some(FIRST)).unwrap();
        let first = keys.live().remove(0);
        assert!(keys.revoke(first.id()).is_err());
        let (_, issued) = keys.issue("ci").unwrap();
        assert!(keys.revoke(first.id()).unwrap().is_some());

        let keys = Keys::open(dir.path(), Some(FIRST)).unwrap();
        assert!(keys.admit(&offering(AUTHORIZATION, &format!("Bearer {issued}"))));
        let mut headers = offering(API_KEY, FIRST);
        assert!(!keys.admit(&headers));
        headers.insert(AUTHORIZATION, format!("Bearer {SECOND}").parse().unwrap());
        keys.withhold(&mut headers);
        assert_eq!(headers.keys().collect::<Vec<_>>(), [AUTHORIZATION]);
    }
}
