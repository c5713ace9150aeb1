//! rustls, set up with no certificates for users to manage.

use std::{
    io,
    sync::{Arc, LazyLock},
};

use rustls::{
    ClientConfig, DigitallySignedStruct, ServerConfig, SignatureScheme,
    client::{
        Resumption,
        danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier},
    },
    crypto::{self, CryptoProvider, WebPkiSupportedAlgorithms},
    pki_types::{CertificateDer, PrivatePkcs8KeyDer, ServerName, UnixTime},
};

use crate::BoxError;

const NAME: &str = "actix-mesh";

/// Accepts any certificate whose key the server holds. The mesh's own handshake, which follows,
/// is what authenticates the peer.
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

/// They are made once for each process.
struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
}

#[allow(deprecated, reason = "the other provider needs cmake to build")]
fn configure() -> Result<Configs, BoxError> {
    let provider = Arc::new(CryptoProvider {
        cipher_suites: vec![crypto::ring::cipher_suite::TLS13_AES_128_GCM_SHA256],
        ..crypto::ring::default_provider()
    });

    let verifier = AnyName(provider.signature_verification_algorithms);
    let mut client = ClientConfig::builder_with_provider(provider.clone())
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier))
        .with_no_client_auth();
    client.resumption = Resumption::disabled();
    client.enable_secret_extraction = true;

    let throwaway = rcgen::generate_simple_self_signed([NAME.to_owned()])?;
    let key = PrivatePkcs8KeyDer::from(throwaway.signing_key.serialize_der());
    let mut server = ServerConfig::builder_with_provider(provider)
        .with_protocol_versions(&[&rustls::version::TLS13])?
        .with_no_client_auth()
        .with_single_cert(vec![throwaway.cert.der().clone()], key.into())?;
    server.send_tls13_tickets = 0;
    server.enable_secret_extraction = true;

    Ok(Configs {
        client: Arc::new(client),
        server: Arc::new(server),
    })
}

fn configs() -> io::Result<&'static Configs> {
    static CONFIGS: LazyLock<Result<Configs, BoxError>> = LazyLock::new(configure);
    CONFIGS
        .as_ref()
        .map_err(|error| io::Error::other(error.to_string()))
}

pub(super) fn client() -> io::Result<(Arc<ClientConfig>, ServerName<'static>)> {
    let name = ServerName::try_from(NAME).map_err(io::Error::other)?;
    Ok((configs()?.client.clone(), name))
}

pub(super) fn server() -> io::Result<Arc<ServerConfig>> {
    Ok(configs()?.server.clone())
}
