//! TLS to a server in a guest, for the ports in `httpsPorts`.
//!
//! Its certificate is not verified, and may be self-signed: the connection is a vsock stream to that very guest.

use std::io;
use std::sync::Arc;

use aenv_cluster::tls_provider;
use tokio::net::UnixStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;
use tokio_rustls::rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use tokio_rustls::rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use tokio_rustls::rustls::{ClientConfig, DigitallySignedStruct, Error, SignatureScheme};

pub async fn connect(stream: UnixStream) -> io::Result<TlsStream<UnixStream>> {
    let builder = ClientConfig::builder_with_provider(tls_provider()).with_safe_default_protocol_versions();
    let builder =
        builder.map_err(io::Error::other)?.dangerous().with_custom_certificate_verifier(Arc::new(AnyServer));
    let name = ServerName::try_from("localhost").map_err(io::Error::other)?;
    let connected = TlsConnector::from(Arc::new(builder.with_no_client_auth())).connect(name, stream).await;
    connected.map_err(|error| {
        io::Error::other(format!("the port is in httpsPorts, and TLS to it failed: {error}"))
    })
}

#[derive(Debug)]
struct AnyServer;

impl ServerCertVerifier for AnyServer {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        tls_provider().signature_verification_algorithms.supported_schemes()
    }
}
