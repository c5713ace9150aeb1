//! TLS 1.3, with no certificates for users to manage.
//!
//! The certificate is a throwaway and nobody checks who it names. The peer is authenticated by the handshake, which
//! signs this session's exported key with the mesh's secret (channel binding, as in RFC 9266).

use std::{
    io,
    sync::{Arc, LazyLock},
};

use socket2::{Domain, Socket, Type};
use tokio_rustls::{
    TlsAcceptor, TlsConnector, TlsStream,
    rustls::{
        self, ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
        client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
        crypto::{self, WebPkiSupportedAlgorithms},
        pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
    },
};

use super::{Stream, handshake::Side};
use crate::BoxError;

const NAME: &str = "actix-mesh";
const EXPORT_LABEL: &[u8] = b"EXPORTER-Channel-Binding";
const BRIDGE_BUFFER: usize = 64 << 10;

#[derive(Debug)]
struct AnyName(WebPkiSupportedAlgorithms);

impl ServerCertVerifier for AnyName {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, rustls::Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        Err(rustls::PeerIncompatible::Tls12NotOffered.into())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, rustls::Error> {
        crypto::verify_tls13_signature(message, certificate, signature, &self.0)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.0.supported_schemes()
    }
}

#[allow(deprecated, reason = "the other provider needs cmake to build")]
fn configure() -> Result<(TlsConnector, TlsAcceptor), BoxError> {
    let provider = Arc::new(crypto::ring::default_provider());
    let client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(AnyName(
            provider.signature_verification_algorithms,
        )))
        .with_no_client_auth();
    let throwaway = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(throwaway.signing_key.serialize_der());
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![throwaway.cert.der().clone()], key.into())?;
    server.send_tls13_tickets = 0;
    Ok((Arc::new(client).into(), Arc::new(server).into()))
}

/// Starts TLS on `stream`. Returns a plain local socket bridged to it, so that nothing above needs to know, and the
/// session's exported key.
pub(super) async fn start(stream: Stream, side: Side) -> io::Result<(Stream, [u8; 32])> {
    static CONFIGS: LazyLock<Result<(TlsConnector, TlsAcceptor), BoxError>> =
        LazyLock::new(configure);
    let (connector, acceptor) = CONFIGS
        .as_ref()
        .map_err(|error| io::Error::other(error.to_string()))?;
    let (key, mut encrypted) = if side == Side::Dialling {
        let tls = connector
            .connect(
                ServerName::try_from(NAME).map_err(io::Error::other)?,
                stream,
            )
            .await?;
        (
            tls.get_ref()
                .1
                .export_keying_material([0; 32], EXPORT_LABEL, None),
            TlsStream::from(tls),
        )
    } else {
        let tls = acceptor.accept(stream).await?;
        (
            tls.get_ref()
                .1
                .export_keying_material([0; 32], EXPORT_LABEL, None),
            TlsStream::from(tls),
        )
    };
    let (near, far) = Socket::pair(Domain::UNIX, Type::STREAM, None)?;
    let (near, far) = (Stream::new(near)?, Stream::new(far)?);
    tokio::spawn(async move {
        let (mut from_peer, mut to_peer) = tokio::io::split(&mut encrypted);
        let (mut from_user, mut to_user) = tokio::io::split(far);
        let mut from_peer = tokio::io::BufReader::with_capacity(BRIDGE_BUFFER, &mut from_peer);
        let mut from_user = tokio::io::BufReader::with_capacity(BRIDGE_BUFFER, &mut from_user);
        // Nothing half-closes, so the end of either direction is the end of both.
        tokio::select! {
            _ = tokio::io::copy_buf(&mut from_peer, &mut to_user) => {}
            _ = tokio::io::copy_buf(&mut from_user, &mut to_peer) => {}
        }
    });
    Ok((near, key.map_err(io::Error::other)?))
}
