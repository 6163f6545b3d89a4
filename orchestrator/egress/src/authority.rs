//! The node's certificate authority. It lives in `aenv-server`, and the gateway gets only certificates for single hosts.

use std::sync::Mutex;

use aenv_common::{lock, sha256};
use lru::LruCache;
use rcgen::{BasicConstraints, CertificateParams, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer};
use rcgen::{KeyPair, KeyUsagePurpose};
use serde::{Deserialize, Serialize};

use crate::protocol::Identity;
use crate::tls::TlsError;

const MAX_KEPT_IDENTITIES: usize = 1024;

/// An authority as it is stored.
#[derive(Serialize, Deserialize)]
pub struct AuthorityPem {
    certificate: String,
    key: String,
}

/// Signs certificates. None of them expires, since a guest may be resumed years later, or set its clock as it likes.
pub struct Authority {
    certificate: String,
    issuer: Issuer<'static, KeyPair>,
    identities: Mutex<LruCache<String, Identity>>,
}

/// These must never change for a key, or its stored certificate would no longer match what it signs.
fn parameters(key: &KeyPair) -> CertificateParams {
    let mut parameters = CertificateParams::default();
    let name = format!("aenv egress gateway {:.12}", sha256(key.public_key_raw()));
    parameters.distinguished_name.push(DnType::CommonName, name);
    parameters.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
    parameters.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
    parameters
}

impl AuthorityPem {
    /// A new authority.
    pub fn generate() -> Result<AuthorityPem, TlsError> {
        let key = KeyPair::generate()?;
        Ok(AuthorityPem { certificate: parameters(&key).self_signed(&key)?.pem(), key: key.serialize_pem() })
    }
}

impl Authority {
    /// The authority that was stored as `pem`.
    pub fn new(pem: AuthorityPem) -> Result<Authority, TlsError> {
        let key = KeyPair::from_pem(&pem.key)?;
        let (issuer, identities) = (Issuer::new(parameters(&key), key), Mutex::new(LruCache::unbounded()));
        Ok(Authority { certificate: pem.certificate, issuer, identities })
    }

    /// What guests must trust, as PEM.
    pub fn certificate(&self) -> &str {
        &self.certificate
    }

    /// A certificate for a name or an address.
    pub fn certify(&self, host: &str) -> Result<Identity, TlsError> {
        if let Some(identity) = lock(&self.identities).get(host) {
            return Ok(identity.clone());
        }
        let (mut parameters, key) = (CertificateParams::new([host.to_owned()])?, KeyPair::generate()?);
        parameters.distinguished_name.push(DnType::CommonName, "aenv egress");
        parameters.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth];
        // Python refuses a certificate without it, from 3.13 on.
        parameters.use_authority_key_identifier_extension = true;
        let certificate = parameters.signed_by(&key, &self.issuer)?.pem();
        let (identity, mut kept) =
            (Identity { certificate, key: key.serialize_pem() }, lock(&self.identities));
        kept.put(host.to_owned(), identity.clone());
        if kept.len() > MAX_KEPT_IDENTITIES {
            kept.pop_lru();
        }
        Ok(identity)
    }
}
