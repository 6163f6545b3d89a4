//! Encrypting short texts with AES-256-GCM. A sealed text is `1.KEY.DATA`: its version, its key's ID, and in base64
//! its nonce, its ciphertext and its tag.

use std::path::PathBuf;
use std::sync::Mutex;

use aenv_common::{lock, random_bytes, random_hex, sha256};
use aenv_types::Sealed;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use ring::hkdf::{HKDF_SHA256, Salt};

use crate::error::{Error, Result};
use crate::record_dir::RecordDir;

const VERSION: &str = "1";
const OWN_KEY: &str = "key";

#[derive(Clone)]
struct Key {
    id: String,
    cipher: LessSafeKey,
}

impl Key {
    fn new(material: &[u8]) -> Option<Key> {
        let root = Salt::new(HKDF_SHA256, b"aenv secrets").extract(material);
        let cipher = LessSafeKey::new(UnboundKey::from(root.expand(&[b"key"], &AES_256_GCM).ok()?));
        Some(Key { id: format!("{:.12}", sha256([b"aenv key id", material].concat())), cipher })
    }
}

/// The keys that the operator gave, and one that the node makes for itself if there are none.
pub struct Keyring {
    given: Vec<Key>,
    own: Mutex<Option<Key>>,
    dir: PathBuf,
}

impl Keyring {
    pub(super) fn new(materials: &[Vec<u8>], dir: PathBuf) -> Keyring {
        Keyring {
            given: materials.iter().filter_map(|key| Key::new(key)).collect(),
            own: Mutex::default(),
            dir,
        }
    }

    /// Only the first call that finds a key reads the disk.
    fn own(&self, may_create: bool) -> Result<Key> {
        let mut own = lock(&self.own);
        if own.is_none() {
            let records = RecordDir::open(self.dir.clone())?;
            if may_create && !records.contains(OWN_KEY) {
                records.save_durably(OWN_KEY, &random_hex::<32>())?;
            }
            if records.contains(OWN_KEY) {
                *own = Key::new(records.load::<String>(OWN_KEY)?.as_bytes());
            }
        }
        own.clone().ok_or(Error::Unsealable)
    }

    fn sealing(&self) -> Result<Key> {
        self.given.first().cloned().map_or_else(|| self.own(true), Ok)
    }

    /// Whether the key that encrypts now has encrypted this.
    pub(super) fn is_current(&self, sealed: &Sealed) -> bool {
        self.sealing().is_ok_and(|key| sealed.0.split('.').nth(1) == Some(&key.id))
    }

    /// Encrypts a text. The first call may write the node's key to its disk.
    pub fn seal(&self, text: &str) -> Result<Sealed> {
        let (key, nonce, mut data) = (self.sealing()?, random_bytes::<NONCE_LEN>(), Vec::from(text));
        let sealed =
            key.cipher.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut data);
        sealed.map_err(|_| aenv_types::Invalid("the value is too long to be encrypted".into()))?;
        Ok(Sealed(format!("{VERSION}.{}.{}", key.id, BASE64_STANDARD.encode([&nonce, &data[..]].concat()))))
    }

    /// Decrypts what any of the keys has encrypted.
    pub fn open(&self, sealed: &Sealed) -> Result<String> {
        let [VERSION, id, data] = Vec::from_iter(sealed.0.split('.'))[..] else {
            return Err(Error::Unsealable);
        };
        let key = self.given.iter().find(|key| key.id == id).cloned().map_or_else(|| self.own(false), Ok)?;
        let open = || {
            let mut data = BASE64_STANDARD.decode(data).ok()?;
            let (nonce, rest) = data.split_first_chunk_mut::<NONCE_LEN>()?;
            let text =
                key.cipher.open_in_place(Nonce::assume_unique_for_key(*nonce), Aad::empty(), rest).ok()?;
            String::from_utf8(text.into()).ok()
        };
        open().ok_or(Error::Unsealable)
    }
}
