//! The secret that a cluster's nodes and gateways share, and the keys that are derived from it.
//!
//! They speak TLS 1.3 with one raw public key (RFC 7250), which both ends must prove that they hold. So
//! there are no certificates to issue or renew, and the secret itself is never sent.

use std::sync::Arc;

use ring::hmac;
use ring::signature::{Ed25519KeyPair, KeyPair};
use tokio_rustls::rustls::client::AlwaysResolvesClientRawPublicKeys;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::crypto::{CryptoProvider, verify_tls13_signature_with_raw_key};
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::AlwaysResolvesServerRawPublicKeys;
use tokio_rustls::rustls::server::danger::{ClientCertVerified, ClientCertVerifier};
use tokio_rustls::rustls::sign::CertifiedKey;
use tokio_rustls::rustls::version::TLS13;
use tokio_rustls::rustls::{
    self, ClientConfig, DigitallySignedStruct, DistinguishedName, ServerConfig, SignatureScheme,
};

use crate::{Error, Result, Tag};

const MIN_BYTES: usize = 32;
/// What comes before the 32 bytes of an Ed25519 key in PKCS #8 (RFC 8410).
const PKCS8_HEADER: [u8; 16] = [48, 46, 2, 1, 0, 48, 5, 6, 3, 43, 101, 112, 4, 34, 4, 32];

/// The algorithms of all TLS on a node and a gateway.
#[expect(
    deprecated,
    reason = "ring has no post-quantum key exchange, but the alternative is a large C build"
)]
pub fn provider() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

/// The cluster's secret.
#[derive(Clone)]
pub struct ClusterSecret {
    root: hmac::Key,
    client: ClientConfig,
    server: Arc<ServerConfig>,
}

fn derive(root: &hmac::Key, purpose: &str) -> [u8; 32] {
    let mut key = [0; 32];
    key.copy_from_slice(hmac::sign(root, purpose.as_bytes()).as_ref());
    key
}

fn configs(seed: [u8; 32]) -> Result<(ClientConfig, ServerConfig), rustls::Error> {
    let key = PrivatePkcs8KeyDer::from([&PKCS8_HEADER[..], &seed].concat());
    let key = provider().key_provider.load_private_key(key.into())?;
    let public = CertificateDer::from(key.public_key().map(|key| key.to_vec()).unwrap_or_default());
    let (key, verifier) = (Arc::new(CertifiedKey::new(vec![public.clone()], key)), Arc::new(SameKey(public)));
    let client = ClientConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(verifier.clone())
        .with_client_cert_resolver(Arc::new(AlwaysResolvesClientRawPublicKeys::new(key.clone())));
    let server = ServerConfig::builder_with_provider(provider())
        .with_protocol_versions(&[&TLS13])?
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(AlwaysResolvesServerRawPublicKeys::new(key)));
    Ok((client, server))
}

impl ClusterSecret {
    /// Surrounding space, and a byte order mark, do not count.
    pub fn new(text: &str) -> Result<ClusterSecret> {
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.len() < MIN_BYTES {
            return Err(Error::Invalid(format!(
                "the cluster's secret needs {MIN_BYTES} random characters or more: try `openssl rand -hex 32`"
            )));
        }
        let root = hmac::Key::new(hmac::HMAC_SHA256, text.as_bytes());
        let (client, server) =
            configs(derive(&root, "tls")).map_err(|error| Error::Invalid(error.to_string()))?;
        Ok(ClusterSecret { root, client, server: server.into() })
    }

    /// The name by which a gateway asks for a node, and the node tells a gateway from a client.
    pub fn server_name(node: Tag) -> String {
        format!("{node}.node.aenv.invalid")
    }

    /// A gateway's end.
    pub fn client(&self) -> ClientConfig {
        self.client.clone()
    }

    /// A node's end.
    pub fn server(&self) -> Arc<ServerConfig> {
        self.server.clone()
    }

    /// The key with which all nodes encrypt clients' secrets, unless the operator gives another.
    pub fn secrets_key(&self) -> [u8; 32] {
        derive(&self.root, "secrets")
    }

    /// The private and the public Ed25519 key with which a node meets its peers.
    pub fn peer_keys(&self, node: Tag) -> ([u8; 32], [u8; 32]) {
        let private = derive(&self.root, &format!("peer {node}"));
        let pair = Ed25519KeyPair::from_seed_unchecked(&private).ok();
        (private, pair.and_then(|pair| pair.public_key().as_ref().try_into().ok()).unwrap_or_default())
    }
}

/// Accepts whoever holds this public key's private one.
#[derive(Debug)]
struct SameKey(CertificateDer<'static>);

impl SameKey {
    fn check(&self, offered: &CertificateDer<'_>) -> Result<(), rustls::Error> {
        let refusal = || rustls::Error::General("the other end has another cluster secret".into());
        (*offered == self.0).then_some(()).ok_or_else(refusal)
    }
}

/// What the two kinds of verifier have in common.
macro_rules! signatures {
    () => {
        fn verify_tls12_signature(
            &self,
            _: &[u8],
            _: &CertificateDer<'_>,
            _: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            Err(rustls::Error::General("a cluster speaks TLS 1.3".into()))
        }

        fn verify_tls13_signature(
            &self,
            message: &[u8],
            _: &CertificateDer<'_>,
            signature: &DigitallySignedStruct,
        ) -> Result<HandshakeSignatureValid, rustls::Error> {
            let algorithms = provider().signature_verification_algorithms;
            verify_tls13_signature_with_raw_key(message, &self.0.as_ref().into(), signature, &algorithms)
        }

        fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
            vec![SignatureScheme::ED25519]
        }

        fn requires_raw_public_keys(&self) -> bool {
            true
        }
    };
}

impl ServerCertVerifier for SameKey {
    fn verify_server_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        self.check(key).map(|()| ServerCertVerified::assertion())
    }

    signatures!();
}

impl ClientCertVerifier for SameKey {
    fn root_hint_subjects(&self) -> &[DistinguishedName] {
        &[]
    }

    fn verify_client_cert(
        &self,
        key: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: UnixTime,
    ) -> Result<ClientCertVerified, rustls::Error> {
        self.check(key).map(|()| ClientCertVerified::assertion())
    }

    signatures!();
}

#[cfg(test)]
mod tests {
    use tokio_rustls::{TlsAcceptor, TlsConnector};

    use super::*;

    async fn handshake(client: ClientConfig, server: Arc<ServerConfig>) -> [bool; 2] {
        let (near, far) = tokio::io::duplex(1 << 16);
        let name = ClusterSecret::server_name("abcd".parse().unwrap()).try_into().unwrap();
        let (client, server) = (TlsConnector::from(Arc::new(client)), TlsAcceptor::from(server));
        let (client, server) = tokio::join!(client.connect(name, near), server.accept(far));
        [client.is_ok(), server.is_ok()]
    }

    #[tokio::test]
    async fn each_end_needs_the_secret() {
        let [ours, pasted, other] =
            ["a".repeat(32), format!("\u{feff}{}\r\n", "a".repeat(32)), "b".repeat(32)]
                .map(|text| ClusterSecret::new(&text).unwrap());
        assert_eq!(handshake(pasted.client(), ours.server()).await, [true, true]);
        assert_eq!(handshake(ours.client(), other.server()).await, [false, false]);
        // A node's public key is no secret, so a stranger can be content with it.
        let mut stranger = ours.client();
        stranger.client_auth_cert_resolver = other.client().client_auth_cert_resolver;
        assert!(!handshake(stranger, ours.server()).await[1]);
        assert!(ClusterSecret::new("short").is_err());
    }
}
