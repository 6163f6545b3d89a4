//! Secrets: values that clients write, and that only the egress gateway reads.
//!
//! A secret is the object `secrets/HASH`, after its name. Its ID and its random placeholder begin with that hash too,
//! so no index is needed. Only the latest value is kept.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use aenv_common::{KeyedMutex, lock, random_hex, sha256};
use aenv_types::{Invalid, Sealed, Time, now};
use lru::LruCache;
use serde::{Deserialize, Serialize};
use subtle::ConstantTimeEq;

use super::keyring::Keyring;
use super::objects::Objects;
use crate::error::{Error, Result};
use crate::workers::remote;

const FOLDER: &str = "secrets/";
const ID_PREFIX: &str = "sec_";
const HASH_CHARS: usize = 20;
const MAX_NAME_BYTES: usize = 128;
const MAX_VALUE_BYTES: usize = 16 << 10;
const MAX_CACHED: usize = 4096;
/// How long a node goes on using a secret that another node has changed or deleted.
const MAX_AGE_IN_CLUSTER: Duration = Duration::from_secs(2);

/// A secret, as it is stored.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SecretRecord {
    /// Its ID.
    pub id: String,
    /// Its name, in lower case.
    pub name: String,
    /// How many values it has had.
    pub current_version: u64,
    /// The client's labels.
    pub metadata: BTreeMap<String, String>,
    /// When it was created.
    pub created_at: Time,
    /// When it last got a value.
    pub updated_at: Time,
    /// If present, the secret is found by this and never by its name.
    token: Option<Sealed>,
    value: Sealed,
}

impl SecretRecord {
    /// Whether its placeholder is random.
    pub fn is_randomized(&self) -> bool {
        self.token.is_some()
    }
}

/// What a placeholder stands for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SecretRef<'a> {
    /// The secret with this name.
    Name(&'a str),
    /// The secret with this random token.
    Token(&'a str),
}

impl<'a> SecretRef<'a> {
    /// A text as its plain parts, each with the placeholder that follows it.
    pub fn split(mut text: &'a str) -> Result<Vec<(&'a str, Option<SecretRef<'a>>)>, Invalid> {
        let mut parts = Vec::new();
        while let Some((plain, rest)) = text.split_once("${e2b.") {
            let (inner, rest) = rest.split_once('}').unwrap_or_default();
            let Some(reference) = inner.strip_prefix("secrets.") else {
                return Err(Invalid(
                    "the only placeholder that a header may hold is ${e2b.secrets.NAME}".into(),
                ));
            };
            let reference =
                reference.strip_prefix("v2.").map_or(SecretRef::Name(reference), SecretRef::Token);
            if let SecretRef::Name(name) = reference {
                checked_name(name)?;
            }
            parts.push((plain, Some(reference)));
            text = rest;
        }
        parts.push((text, None));
        Ok(parts)
    }
}

/// All secrets.
pub struct Secrets {
    objects: Objects,
    keyring: Arc<Keyring>,
    /// By their keys. That a secret is missing is kept too.
    cached: Mutex<LruCache<String, (Instant, Option<SecretRecord>)>>,
    max_age: Duration,
    /// By the key, so that what was read before a change is never cached after it.
    turns: KeyedMutex<String>,
}

fn checked_name(name: &str) -> Result<String, Invalid> {
    let name = name.trim().to_ascii_lowercase();
    if !aenv_repo::is_name(&name) || name.len() > MAX_NAME_BYTES || name.starts_with(ID_PREFIX) {
        return Err(Invalid(format!(
            "a secret's name is 1 to {MAX_NAME_BYTES} letters, digits, - and _, and does not begin with {ID_PREFIX}"
        )));
    }
    Ok(name)
}

/// A value is often the contents of a file, with a line's end.
fn checked_value(value: &str) -> Result<&str, Invalid> {
    let value = value.trim_start_matches('\u{feff}').trim();
    if !(1..=MAX_VALUE_BYTES).contains(&value.len()) || value.contains(char::is_control) {
        return Err(Invalid(format!(
            "a secret's value goes into a header, so it is one line of 1 to {MAX_VALUE_BYTES} bytes"
        )));
    }
    Ok(value)
}

fn check_metadata(metadata: &BTreeMap<String, String>) -> Result<(), Invalid> {
    let fits = metadata.len() <= 32
        && metadata.iter().all(|(key, value)| key.len() <= 128 && value.len() <= 1024)
        && metadata.iter().map(|(key, value)| key.len() + value.len()).sum::<usize>() <= 8192;
    let limits = "a secret's metadata has at most 32 entries and 8192 bytes, with keys of 128 bytes and values of 1024";
    fits.then_some(()).ok_or_else(|| Invalid(limits.into()))
}

fn hash_of(name: &str) -> String {
    format!("{:.HASH_CHARS$}", sha256(name.trim().to_ascii_lowercase()))
}

/// The key of the secret whose ID or token begins so. Any other text gives one that no secret has.
fn key_in(text: &str) -> String {
    let hash = text.get(..HASH_CHARS).filter(|hash| hash.bytes().all(|byte| byte.is_ascii_hexdigit()));
    format!("{FOLDER}{}", hash.unwrap_or("none"))
}

impl Secrets {
    pub(super) fn new(objects: Objects, keyring: Arc<Keyring>, is_in_cluster: bool) -> Secrets {
        let max_age = if is_in_cluster { MAX_AGE_IN_CLUSTER } else { Duration::MAX };
        Secrets {
            objects,
            keyring,
            cached: Mutex::new(LruCache::unbounded()),
            max_age,
            turns: KeyedMutex::default(),
        }
    }

    /// Runs `work` on one secret's object, and forgets what was cached of it.
    async fn change<T: Send + 'static>(
        self: &Arc<Self>,
        key: String,
        work: impl FnOnce(&Secrets, &str) -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let (secrets, turn) = (self.clone(), self.turns.of(key.clone()).lock_owned().await);
        remote(move || {
            let _turn = turn;
            lock(&secrets.cached).pop(&key);
            work(&secrets, &key)
        })
        .await
    }

    /// Stores a new secret.
    pub async fn create(
        self: &Arc<Self>,
        name: &str,
        value: &str,
        metadata: BTreeMap<String, String>,
        is_randomized: bool,
    ) -> Result<SecretRecord> {
        let (name, value) = (checked_name(name)?, checked_value(value)?.to_owned());
        check_metadata(&metadata)?;
        let hash = hash_of(&name);
        self.change(key_in(&hash), move |secrets, key| {
            let token = is_randomized.then(|| secrets.keyring.seal(&format!("{hash}{}", random_hex::<16>())));
            let (token, value) = (token.transpose()?, secrets.keyring.seal(&value)?);
            let (id, time) = (format!("{ID_PREFIX}{hash}{}", random_hex::<4>()), now());
            let record = SecretRecord {
                id,
                name,
                current_version: 1,
                metadata,
                created_at: time,
                updated_at: time,
                token,
                value,
            };
            if secrets.objects.put_if(key, &record, None)? {
                Ok(record)
            } else {
                Err(Error::SecretExists(record.name))
            }
        })
        .await
    }

    fn key_of(reference: &str) -> String {
        reference.trim().strip_prefix(ID_PREFIX).map_or_else(|| key_in(&hash_of(reference)), key_in)
    }

    /// An ID never means a later secret of the same name.
    fn find(&self, reference: &str) -> Result<(SecretRecord, String)> {
        let is_meant = |(record, _): &(SecretRecord, _)| {
            record.id == reference.trim() || record.name.eq_ignore_ascii_case(reference.trim())
        };
        self.objects
            .get(&Self::key_of(reference))?
            .filter(is_meant)
            .ok_or_else(|| Error::NoSecret(reference.into()))
    }

    /// The secret with this name or ID.
    pub async fn get(self: &Arc<Self>, reference: String) -> Result<SecretRecord> {
        let secrets = self.clone();
        remote(move || Ok(secrets.find(&reference)?.0)).await
    }

    /// All of them, in no order.
    pub async fn list(&self) -> Result<Vec<SecretRecord>> {
        let objects = self.objects.clone();
        remote(move || objects.get_all(objects.list(FOLDER)?)).await
    }

    /// Gives a secret a new value, and perhaps new labels.
    pub async fn update(
        self: &Arc<Self>,
        reference: String,
        value: &str,
        metadata: Option<BTreeMap<String, String>>,
    ) -> Result<SecretRecord> {
        let value = checked_value(value)?.to_owned();
        metadata.iter().try_for_each(check_metadata)?;
        self.change(Self::key_of(&reference), move |secrets, key| {
            // Each round that is lost, another node has won.
            loop {
                let (mut record, tag) = secrets.find(&reference)?;
                (record.value, record.updated_at) = (secrets.keyring.seal(&value)?, now());
                record.metadata = metadata.clone().unwrap_or(record.metadata);
                record.current_version += 1;
                if secrets.objects.put_if(key, &record, Some(&tag))? {
                    return Ok(record);
                }
            }
        })
        .await
    }

    /// Deletes a secret. Rules that name it make their requests fail.
    pub async fn delete(self: &Arc<Self>, reference: String) -> Result<()> {
        self.change(Self::key_of(&reference), move |secrets, key| {
            secrets.find(&reference).and_then(|_| secrets.objects.delete(key))
        })
        .await
    }

    /// What stands for a secret in a rule.
    pub fn placeholder(&self, record: &SecretRecord) -> Result<String> {
        let token = record.token.as_ref().map(|token| self.keyring.open(token)).transpose()?;
        Ok(format!("${{e2b.secrets.{}}}", token.map_or(record.name.clone(), |token| format!("v2.{token}"))))
    }

    /// The present value of the secret that a placeholder stands for, if there is one.
    pub async fn value(self: &Arc<Self>, reference: SecretRef<'_>) -> Result<Option<String>> {
        let (key, offered) = match reference {
            SecretRef::Name(name) => (key_in(&hash_of(name)), None),
            SecretRef::Token(token) => (key_in(token), Some(token)),
        };
        let Some(record) = self.recent(key).await? else { return Ok(None) };
        let is_meant = match (offered, &record.token) {
            (Some(offered), Some(token)) => {
                self.keyring.open(token)?.as_bytes().ct_eq(offered.as_bytes()).into()
            }
            (offered, token) => offered.is_none() && token.is_none(),
        };
        is_meant.then(|| self.keyring.open(&record.value)).transpose()
    }

    async fn recent(self: &Arc<Self>, key: String) -> Result<Option<SecretRecord>> {
        let cached =
            || lock(&self.cached).get(&key).filter(|(read, _)| read.elapsed() < self.max_age).cloned();
        if let Some((_, record)) = cached() {
            return Ok(record);
        }
        let turn = self.turns.of(key.clone()).lock_owned().await;
        if let Some((_, record)) = cached() {
            return Ok(record);
        }
        let secrets = self.clone();
        remote(move || {
            let (_turn, read) = (turn, Instant::now());
            let record = secrets.objects.get(&key)?.map(|(record, _)| record);
            let mut cached = lock(&secrets.cached);
            cached.put(key, (read, record.clone()));
            if cached.len() > MAX_CACHED {
                cached.pop_lru();
            }
            Ok(record)
        })
        .await
    }
}
