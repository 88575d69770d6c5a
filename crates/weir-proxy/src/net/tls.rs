//! Builds TLS configurations from key stores and trust stores, and reloads them when the files change.

pub(crate) mod admin;

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::{CertificateDer, ServerName};
use rustls::server::NoClientAuth;
use rustls::server::danger::ClientCertVerifier;
use rustls::sign::{CertifiedKey, SingleCertAndKey};
use rustls::{CipherSuite, ClientConfig, ServerConfig};
use tokio_rustls::TlsConnector;
use weir_meter::Meter;
use weir_tls::{CertificateVerifier, KeyStore, KeyStoreError};

use super::loop_detection::LOOP_DETECTION_ALPN;
use crate::settings::{KeyPair, ListenTls, Settings, UpstreamTls};

pub(crate) struct TlsConfigs {
    pub listen: Option<ReloadableConfig<ServerConfig>>,
    pub upstream: Option<ReloadableConfig<UpstreamConnector>>,
}

pub(crate) struct UpstreamConnector {
    pub connector: TlsConnector,
    /// The subject of the proxy's client certificate.
    subject: Option<String>,
}

pub(crate) struct ReloadableConfig<T> {
    /// The config section, for messages and metric labels.
    setting: &'static str,
    key_pair: Option<KeyPair>,
    build_config: ConfigBuilder<T>,
    /// The contents at the last read, whether or not they were valid.
    files: Mutex<TlsFiles>,
    current: ArcSwap<T>,
}

/// Contents are compared, not modification times, so that Kubernetes' symlink swap is detected.
#[derive(PartialEq)]
struct TlsFiles(HashMap<PathBuf, Result<Vec<u8>>>);

/// The files of a TLS config section cannot be used.
#[derive(Debug, thiserror::Error)]
#[error("{setting}: {cause}")]
pub struct TlsError {
    setting: &'static str,
    cause: FileError,
}

#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[error("{0}")]
struct FileError(String);

type Result<T, E = FileError> = std::result::Result<T, E>;
type ConfigBuilder<T> = Box<dyn Fn(&TlsFiles) -> Result<T> + Send + Sync>;

/// Returns the error that starting the proxy would return.
pub fn check_tls_files(settings: &Settings) -> Result<(), TlsError> {
    TlsConfigs::from_settings(settings).map(drop)
}

/// Whether the listener's certificate is readable and valid for `host`.
pub fn is_certificate_valid_for(tls: &ListenTls, host: &str) -> bool {
    let chain = TlsFiles::read_files(tls.certificate.list_files()).parse_chain(&tls.certificate, "listen.tls");
    chain
        .ok()
        .zip(ServerName::try_from(host).ok())
        .is_some_and(|(chain, name)| weir_tls::is_valid_for_name(&chain[0], &name))
}

impl TlsConfigs {
    pub fn from_settings(settings: &Settings) -> Result<Self, TlsError> {
        let listen = settings.listen_tls.clone().map(|tls| {
            let ca_files = [tls.client_ca_file.clone(), tls.ca_password_file.clone()];
            ReloadableConfig::new("listen.tls", Some(tls.certificate.clone()), ca_files, move |files| {
                build_server_config(&tls, files)
            })
        });
        let is_transparent = settings.routing.is_transparent();
        let upstream = settings.upstream_tls.clone().map(|tls| {
            let (key_pair, ca_files) = (tls.certificate.clone(), [tls.ca_file.clone(), tls.ca_password_file.clone()]);
            let build_config = move |files: &TlsFiles| build_connector(&tls, is_transparent, files);
            ReloadableConfig::new("upstream.tls", key_pair, ca_files, build_config)
        });
        Ok(Self { listen: listen.transpose()?, upstream: upstream.transpose()? })
    }

    pub fn is_enabled(&self) -> bool {
        self.listen.is_some() || self.upstream.is_some()
    }

    /// Returns the subject of the certificate that the proxy presents to brokers.
    pub fn get_upstream_subject(&self) -> Option<String> {
        self.upstream.as_ref()?.current.load().subject.clone()
    }

    pub fn record_expiry(&self, meter: &Meter) {
        self.listen.iter().for_each(|config| config.record_expiry(&config.files.lock(), meter));
        self.upstream.iter().for_each(|config| config.record_expiry(&config.files.lock(), meter));
    }

    /// Blocks on file I/O.
    pub fn reload_files(&self, meter: &Meter) {
        self.listen.iter().for_each(|config| config.reload_files(meter));
        self.upstream.iter().for_each(|config| config.reload_files(meter));
    }
}

impl<T> ReloadableConfig<T> {
    fn new(
        setting: &'static str,
        key_pair: Option<KeyPair>,
        ca_files: [Option<PathBuf>; 2],
        build_config: impl Fn(&TlsFiles) -> Result<T> + Send + Sync + 'static,
    ) -> Result<Self, TlsError> {
        let files =
            TlsFiles::read_files(key_pair.iter().flat_map(KeyPair::list_files).chain(ca_files.iter().flatten()));
        let current = ArcSwap::from_pointee(build_config(&files).map_err(|cause| TlsError { setting, cause })?);
        Ok(Self { setting, key_pair, build_config: Box::new(build_config), files: Mutex::new(files), current })
    }

    pub fn get_current(&self) -> Arc<T> {
        self.current.load_full()
    }

    fn record_expiry(&self, files: &TlsFiles, meter: &Meter) {
        let chain = self.key_pair.as_ref().and_then(|pair| files.parse_chain(pair, self.setting).ok());
        if let Some(expiry) = chain.and_then(|chain| weir_auth::parse_certificate_expiry(&chain[0])) {
            meter.health.set_certificate_expiry(self.setting, expiry);
        }
    }

    fn reload_files(&self, meter: &Meter) {
        let mut files = self.files.lock();
        let new_files = TlsFiles::read_files(files.0.keys());
        if new_files == *files {
            return;
        }
        *files = new_files;
        match (self.build_config)(&files) {
            Ok(config) => {
                self.current.store(config.into());
                self.record_expiry(&files, meter);
                tracing::info!(setting = self.setting, "certificates reloaded");
                meter.health.count_certificate_reload("loaded");
            }
            Err(error) => {
                let cause = error.to_string();
                tracing::warn!(setting = self.setting, cause, "changed certificates refused; keeping the old ones");
                meter.health.count_certificate_reload("refused");
            }
        }
    }
}

impl TlsFiles {
    fn read_files<'a>(paths: impl IntoIterator<Item = &'a PathBuf>) -> Self {
        let read_file =
            |path: &PathBuf| std::fs::read(path).map_err(|error| FileError(format!("cannot read {path:?}: {error}")));
        Self(paths.into_iter().map(|path| (path.clone(), read_file(path))).collect())
    }

    fn get_bytes(&self, path: &Path) -> Result<&[u8]> {
        self.0[path].as_deref().map_err(Clone::clone)
    }

    /// `password_key` is the config key of `password_file`.
    fn parse_store(&self, path: &Path, password_file: Option<&Path>, password_key: &str) -> Result<KeyStore> {
        let password = password_file.map(|file| self.get_bytes(file).map(String::from_utf8_lossy)).transpose()?;
        let password = password.as_ref().map(|text| text.trim_start_matches('\u{feff}').trim());
        KeyStore::parse(self.get_bytes(path)?, password)
            .map_err(|error| describe_store_error(path, error, password_key))
    }

    /// Returns at least one certificate.
    fn parse_chain(&self, pair: &KeyPair, section: &str) -> Result<Vec<CertificateDer<'static>>> {
        let KeyPair { cert_file, password_file, .. } = pair;
        let store = self.parse_store(cert_file, password_file.as_deref(), &format!("{section}.password_file"))?;
        if store.chain.is_empty() {
            return Err(FileError(format!("{cert_file:?} has no certificate for a key")));
        }
        Ok(store.chain)
    }

    fn parse_key_pair(&self, pair: &KeyPair, section: &str) -> Result<CertifiedKey> {
        let (KeyPair { cert_file, key_file, password_file }, password_key) = (pair, format!("{section}.password_file"));
        let chain = self.parse_chain(pair, section)?;
        let key = match <[_; 1]>::try_from(self.parse_store(key_file, password_file.as_deref(), &password_key)?.keys) {
            Ok([key]) => key.map_err(|error| describe_store_error(key_file, error, &password_key))?,
            Err(keys) if keys.is_empty() => {
                return Err(FileError(format!("{key_file:?} has no private key; set {section}.key_file")));
            }
            Err(keys) => return Err(FileError(format!("{key_file:?} has {} private keys; keep one", keys.len()))),
        };
        weir_tls::build_certified_key(chain, key, &create_crypto_provider()).map_err(|error| {
            FileError(format!("{cert_file:?} and {key_file:?} are not a certificate and its key: {error}"))
        })
    }

    fn parse_roots(&self, path: &Path, password_file: Option<&Path>, section: &str) -> Result<CertificateVerifier> {
        let store = self.parse_store(path, password_file, &format!("{section}.ca_password_file"))?;
        let mut verifier = CertificateVerifier::new(&create_crypto_provider());
        for certificate in store.chain.into_iter().chain(store.trusted) {
            verifier.trust_certificate(certificate).map_err(|error| FileError(format!("{path:?}: {error}")))?;
        }
        if verifier.is_empty() { Err(FileError(format!("{path:?} has no certificate"))) } else { Ok(verifier) }
    }
}

fn describe_store_error(path: &Path, error: KeyStoreError, password_key: &str) -> FileError {
    FileError(match error {
        KeyStoreError::PasswordRequired => format!("{path:?} {error}; set {password_key}"),
        KeyStoreError::WrongPassword => format!("{path:?} {error} in {password_key}"),
        _ => format!("{path:?} {error}"),
    })
}

fn build_server_config(tls: &ListenTls, files: &TlsFiles) -> Result<ServerConfig> {
    let verifier: Arc<dyn ClientCertVerifier> = match &tls.client_ca_file {
        Some(path) => Arc::new(files.parse_roots(path, tls.ca_password_file.as_deref(), "listen.tls")?),
        None => Arc::new(NoClientAuth),
    };
    let mut config = ServerConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .with_client_cert_verifier(verifier)
        .with_cert_resolver(Arc::new(SingleCertAndKey::from(files.parse_key_pair(&tls.certificate, "listen.tls")?)));
    config.ignore_client_order = true;
    Ok(config)
}

fn build_connector(tls: &UpstreamTls, is_transparent: bool, files: &TlsFiles) -> Result<UpstreamConnector> {
    let verifier = match &tls.ca_file {
        Some(path) => files.parse_roots(path, tls.ca_password_file.as_deref(), "upstream.tls")?,
        None => load_system_roots()?,
    };
    let builder = ClientConfig::builder_with_provider(create_crypto_provider())
        .with_safe_default_protocol_versions()
        .expect("the default provider supports the default versions")
        .dangerous()
        .with_custom_certificate_verifier(Arc::new(verifier));
    let (subject, mut config) = match &tls.certificate {
        Some(pair) => {
            let key = files.parse_key_pair(pair, "upstream.tls")?;
            let subject = weir_auth::parse_certificate_subject(&key.cert[0]);
            (subject, builder.with_client_cert_resolver(Arc::new(SingleCertAndKey::from(key))))
        }
        None => (None, builder.with_no_client_auth()),
    };
    config.alpn_protocols.extend(is_transparent.then(|| LOOP_DETECTION_ALPN.to_vec()));
    Ok(UpstreamConnector { connector: Arc::new(config).into(), subject })
}

/// Prefers AES-128-GCM, which is the cheapest cipher on processors with AES instructions.
fn create_crypto_provider() -> Arc<CryptoProvider> {
    use CipherSuite::*;
    const PREFERRED_SUITES: [CipherSuite; 3] =
        [TLS13_AES_128_GCM_SHA256, TLS_ECDHE_ECDSA_WITH_AES_128_GCM_SHA256, TLS_ECDHE_RSA_WITH_AES_128_GCM_SHA256];
    let mut provider = rustls::crypto::aws_lc_rs::default_provider();
    provider.cipher_suites.sort_by_key(|suite| !PREFERRED_SUITES.contains(&suite.suite()));
    // The generator's first use collects entropy for tens of milliseconds, which would stall a worker's first handshake.
    let _ = provider.secure_random.fill(&mut [0]);
    provider.into()
}

fn load_system_roots() -> Result<CertificateVerifier> {
    let mut verifier = CertificateVerifier::new(&create_crypto_provider());
    for certificate in rustls_native_certs::load_native_certs().certs {
        // One unusable certificate does not affect the others.
        let _ = verifier.trust_certificate(certificate);
    }
    if verifier.is_empty() {
        return Err(FileError("this system has no root certificates; set ca_file".into()));
    }
    Ok(verifier)
}
