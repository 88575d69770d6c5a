//! The TLS configuration of a raw client.

use std::sync::Arc;

use rustls::crypto::aws_lc_rs;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, RootCertStore};

use crate::{Certificate, CertificateAuthority};

pub(super) fn build_client_config(
    authority: &CertificateAuthority,
    certificate: Option<&Certificate>,
) -> Arc<ClientConfig> {
    let mut roots = RootCertStore::empty();
    roots
        .add(CertificateDer::from_pem_file(authority.ca_file()).expect("failed to read the CA certificate"))
        .expect("invalid CA certificate");
    let builder = ClientConfig::builder_with_provider(aws_lc_rs::default_provider().into())
        .with_safe_default_protocol_versions()
        .expect("the provider lacks the default TLS versions")
        .with_root_certificates(roots);
    Arc::new(match certificate {
        Some(Certificate { der, key_file, .. }) => {
            let key = PrivateKeyDer::from_pem_file(key_file)
                .expect("failed to read the key; its CertificateAuthority may have been dropped");
            builder
                .with_client_auth_cert(vec![der.clone().into()], key)
                .expect("the key does not match the certificate")
        }
        None => builder.with_no_client_auth(),
    })
}
