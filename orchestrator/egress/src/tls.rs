//! The gateway's TLS settings, towards guests and towards servers. A server's certificate is always verified.

use std::sync::Arc;

use tokio_rustls::rustls::crypto::CryptoProvider;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio_rustls::rustls::{self, ClientConfig, RootCertStore, ServerConfig};
use tokio_rustls::{TlsAcceptor, TlsConnector};

use crate::protocol::Identity;

pub const HTTP1: &[u8] = b"http/1.1";
pub const HTTP2: &[u8] = b"h2";

/// A certificate or a key cannot be made or used.
#[derive(Debug, thiserror::Error)]
pub enum TlsError {
    /// The text is not what it should be.
    #[error("it holds no certificate in PEM, or a damaged one")]
    NotPem,
    /// It could not be made.
    #[error(transparent)]
    Issuing(#[from] rcgen::Error),
    /// It is not fit for TLS.
    #[error(transparent)]
    Unfit(#[from] rustls::Error),
}

#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the alternative is a large C build"
)]
fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The authorities in a PEM text, of which there must be one at least.
pub fn parse_roots(pem: &str) -> Result<RootCertStore, TlsError> {
    let lines = Vec::from_iter(pem.trim_start_matches('\u{feff}').lines().map(str::trim)).join("\n");
    let mut roots = RootCertStore::empty();
    for certificate in CertificateDer::pem_slice_iter(lines.as_bytes()) {
        roots.add(certificate.map_err(|_| TlsError::NotPem)?)?;
    }
    if roots.is_empty() { Err(TlsError::NotPem) } else { Ok(roots) }
}

/// The authorities that this host trusts, for a guest whose image has none. It blocks.
pub fn system_roots_pem() -> String {
    let config = pem::EncodeConfig::new().set_line_ending(pem::LineEnding::LF);
    let roots = rustls_native_certs::load_native_certs().certs.into_iter();
    roots.map(|root| pem::encode_config(&pem::Pem::new("CERTIFICATE", root.to_vec()), config)).collect()
}

pub fn connector(
    roots: impl Into<Arc<RootCertStore>>,
    protocols: &[&[u8]],
) -> Result<TlsConnector, TlsError> {
    let builder = ClientConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_root_certificates(roots).with_no_client_auth();
    config.alpn_protocols = protocols.iter().map(|protocol| protocol.to_vec()).collect();
    // A server could tell by a resumed session what another sandbox did.
    config.resumption = rustls::client::Resumption::disabled();
    Ok(Arc::new(config).into())
}

pub fn acceptor(identity: &Identity) -> Result<TlsAcceptor, TlsError> {
    let certificate = CertificateDer::from_pem_slice(identity.certificate.as_bytes());
    let key = PrivateKeyDer::from_pem_slice(identity.key.as_bytes());
    let (certificate, key) = certificate.ok().zip(key.ok()).ok_or(TlsError::NotPem)?;
    let builder = ServerConfig::builder_with_provider(provider()).with_safe_default_protocol_versions()?;
    let mut config = builder.with_no_client_auth().with_single_cert(vec![certificate], key)?;
    config.alpn_protocols = vec![HTTP2.into(), HTTP1.into()];
    // Each connection has settings of its own, so no session could be resumed.
    config.send_tls13_tickets = 0;
    config.session_storage = Arc::new(rustls::server::NoServerSessionStorage {});
    Ok(Arc::new(config).into())
}

/// One for each set of protocols that a server is offered.
pub struct Connectors {
    pub bare: TlsConnector,
    pub http1: TlsConnector,
    pub any_http: TlsConnector,
}

impl Connectors {
    /// Reads the system's authorities, so it must come before the process gives up its files.
    pub fn new(extra_roots: &str) -> Result<Connectors, TlsError> {
        let mut roots =
            if extra_roots.is_empty() { RootCertStore::empty() } else { parse_roots(extra_roots)? };
        roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
        let roots = Arc::new(roots);
        Ok(Connectors {
            bare: connector(roots.clone(), &[])?,
            http1: connector(roots.clone(), &[HTTP1])?,
            any_http: connector(roots, &[HTTP2, HTTP1])?,
        })
    }
}
