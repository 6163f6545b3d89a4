//! TLS from the operator's certificate, which can be renewed without dropping a connection.

use std::sync::{Arc, Mutex};

use aenv_common::{file_or_text, lock};
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ServerConfig};

/// Why a certificate cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// A file cannot be read. Its name is left out, in case it is a mangled key.
    #[error("cannot read the file of the TLS {0}: {1}")]
    Read(&'static str, std::io::Error),
    /// The text is not what it should be.
    #[error("the TLS {0} is neither a file nor a {0} in PEM form")]
    Pem(&'static str),
    /// The key does not fit the certificate, or is of an unknown kind.
    #[error("the TLS certificate and private key cannot be used: {0}")]
    Unusable(#[from] rustls::Error),
}

/// The node's certificate.
#[derive(Clone)]
pub struct Tls {
    certificate: String,
    key: String,
    current: Arc<Mutex<Arc<ServerConfig>>>,
    pub(crate) allow_plaintext: bool,
}

impl Tls {
    /// Loads a certificate chain and its key, each given as a path or as PEM text. Unless
    /// `allow_plaintext` is set, only `/health` is then served without TLS.
    pub fn load(certificate: String, key: String, allow_plaintext: bool) -> Result<Tls, TlsError> {
        let current = Arc::new(Mutex::new(server_config(&certificate, &key)?));
        Ok(Tls { certificate, key, current, allow_plaintext })
    }

    /// Reads the files again. On an error the old certificate stays in use.
    pub fn reload(&self) -> Result<(), TlsError> {
        let renewed = server_config(&self.certificate, &self.key)?;
        *lock(&self.current) = renewed;
        Ok(())
    }

    pub(crate) fn config(&self) -> Arc<ServerConfig> {
        lock(&self.current).clone()
    }
}

fn read_pem(what: &'static str, source: &str) -> Result<String, TlsError> {
    file_or_text(source).map_err(|error| TlsError::Read(what, error))
}

fn server_config(certificate: &str, key: &str) -> Result<Arc<ServerConfig>, TlsError> {
    let chain: Result<Vec<_>, _> =
        CertificateDer::pem_slice_iter(read_pem("certificate", certificate)?.as_bytes()).collect();
    let chain = chain.ok().filter(|chain| !chain.is_empty()).ok_or(TlsError::Pem("certificate"))?;
    let key = PrivateKeyDer::from_pem_slice(read_pem("private key", key)?.as_bytes())
        .map_err(|_| TlsError::Pem("private key"))?;
    let mut config = ServerConfig::builder_with_provider(aenv_cluster::tls_provider())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, key)?;
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Ok(Arc::new(config))
}
