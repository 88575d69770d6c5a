//! TLS for the admin port, and for the commands that connect to it.

use std::path::Path;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::sign::SingleCertAndKey;
use rustls::{ClientConfig, DigitallySignedStruct, Error, ServerConfig, SignatureScheme};
use weir_meter::Meter;
use weir_tls::CertificateVerifier;

use super::{ReloadableConfig, TlsError, TlsFiles, create_crypto_provider, load_system_roots};
use crate::settings::KeyPair;

const SETTING: &str = "admin.tls";

/// The admin port's configuration, with its certificate.
pub struct AdminTls(ReloadableConfig<(Arc<ServerConfig>, CertificateDer<'static>)>);

impl AdminTls {
    pub fn from_key_pair(key_pair: &KeyPair) -> Result<Self, TlsError> {
        let pair = key_pair.clone();
        let build_config = move |files: &TlsFiles| {
            let key = files.parse_key_pair(&pair, SETTING)?;
            let certificate = key.cert[0].clone();
            let config = ServerConfig::builder_with_provider(create_crypto_provider())
                .with_safe_default_protocol_versions()
                .expect("the default provider supports the default versions")
                .with_no_client_auth()
                .with_cert_resolver(Arc::new(SingleCertAndKey::from(key)));
            Ok((config.into(), certificate))
        };
        ReloadableConfig::new(SETTING, Some(key_pair.clone()), [None, None], build_config).map(Self)
    }

    /// Reads the certificate of `key_pair`, in DER. It does not need permission to read the key.
    pub fn read_certificate(key_pair: &KeyPair) -> Option<Vec<u8>> {
        Some(TlsFiles::read_files(key_pair.list_files()).parse_chain(key_pair, SETTING).ok()?[0].to_vec())
    }

    pub fn get_config(&self) -> Arc<ServerConfig> {
        Arc::clone(&self.0.get_current().0)
    }

    /// Returns the certificate in use, in DER.
    pub fn get_certificate(&self) -> Vec<u8> {
        self.0.get_current().1.to_vec()
    }

    pub fn record_expiry(&self, meter: &Meter) {
        self.0.record_expiry(&self.0.files.lock(), meter);
    }

    /// Blocks on file I/O.
    pub fn reload_files(&self, meter: &Meter) {
        self.0.reload_files(meter);
    }
}

/// Trusts the certificates that `ca_file` issues, or else those of the system's CAs. It also trusts each of `pinned`,
/// in DER, whatever its names and validity period, so that a command on the proxy's host needs no CA.
pub fn build_admin_client_config(ca_file: Option<&Path>, pinned: Vec<Vec<u8>>) -> Result<ClientConfig, TlsError> {
    let roots = match ca_file {
        Some(path) => TlsFiles::read_files([&path.to_owned()]).parse_roots(path, None, SETTING),
        None => load_system_roots().or_else(|_| Ok(CertificateVerifier::new(&create_crypto_provider()))),
    };
    let roots = roots.map_err(|cause| TlsError { setting: "--admin-ca-file", cause })?;
    Ok(ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(PinningVerifier { roots, pinned }))
        .with_no_client_auth())
}

#[derive(Debug)]
struct PinningVerifier {
    roots: CertificateVerifier,
    pinned: Vec<Vec<u8>>,
}

impl ServerCertVerifier for PinningVerifier {
    fn verify_server_cert(
        &self,
        certificate: &CertificateDer,
        intermediates: &[CertificateDer],
        name: &ServerName,
        ocsp_response: &[u8],
        now: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        if self.pinned.iter().any(|pinned| **pinned == **certificate) {
            return Ok(ServerCertVerified::assertion());
        }
        self.roots.verify_server_cert(certificate, intermediates, name, ocsp_response, now)
    }

    fn verify_tls12_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.roots.verify_tls12_signature(message, certificate, signature)
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.roots.verify_tls13_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        self.roots.supported_verify_schemes()
    }
}
