//! Builds unusual and invalid certificate chains for `localhost`, and asks Java whether it accepts them.

use std::fs;
use std::path::PathBuf;

use rcgen::{CertificateParams, Issuer, KeyPair, SigningKey};
use tempfile::TempDir;

use super::{build_common_name, der, encode_pem};
use crate::kafka::aot;
use crate::{create_temp_dir, generate_unique_name};

/// A key, and its certificate followed by that certificate's issuers. The last one is self-signed.
pub struct Chain {
    issuer: Issuer<'static, KeyPair>,
    certificates: Vec<Vec<u8>>,
    dir: TempDir,
}

/// The arguments are parameters with a unique CN and no extensions.
type Configure = fn(&mut CertificateParams);

impl Chain {
    pub fn self_sign(configure: Configure) -> Self {
        let (params, key) = generate_subject(configure);
        let certificate = params.self_signed(&key).expect("failed to sign the certificate");
        Self::write_files(params, key, vec![certificate.der().to_vec()])
    }

    pub fn issue_certificate(&self, configure: Configure) -> Self {
        self.issue_and_edit(configure, |certificate| certificate.to_vec())
    }

    pub fn issue_version_1_certificate(&self, configure: Configure) -> Self {
        let sign = |body: &[u8]| self.issuer.key().sign(body).expect("failed to sign the certificate");
        self.issue_and_edit(configure, |certificate| der::convert_to_version_1(certificate, sign))
    }

    /// The certificate names this issuer, and another key has signed it.
    pub fn forge_version_1_certificate(&self, configure: Configure) -> Self {
        let sign = |body: &[u8]| generate_subject(|_| {}).1.sign(body).expect("failed to sign the certificate");
        self.issue_and_edit(configure, |certificate| der::convert_to_version_1(certificate, sign))
    }

    fn issue_and_edit(&self, configure: Configure, edit: impl FnOnce(&[u8]) -> Vec<u8>) -> Self {
        let (params, key) = generate_subject(configure);
        let certificate = params.signed_by(&key, &self.issuer).expect("failed to sign the certificate");
        Self::write_files(params, key, [&[edit(certificate.der())], &self.certificates[..]].concat())
    }

    fn write_files(params: CertificateParams, key: KeyPair, certificates: Vec<Vec<u8>>) -> Self {
        let chain = Self { issuer: Issuer::new(params, key), certificates, dir: create_temp_dir() };
        let pems: Vec<_> = chain.certificates.iter().map(|certificate| encode_pem(certificate)).collect();
        fs::write(chain.cert_file(), pems.concat())
            .and(fs::write(chain.root_file(), &pems[pems.len() - 1]))
            .and(fs::write(chain.key_file(), chain.issuer.key().serialize_pem()))
            .expect("failed to write to the temporary directory");
        chain
    }

    pub fn cert_file(&self) -> PathBuf {
        self.dir.path().join("chain.pem")
    }

    pub fn key_file(&self) -> PathBuf {
        self.dir.path().join("key.pem")
    }

    pub fn root_file(&self) -> PathBuf {
        self.dir.path().join("root.pem")
    }
}

fn generate_subject(configure: Configure) -> (CertificateParams, KeyPair) {
    let mut params = CertificateParams::default();
    params.distinguished_name = build_common_name(&generate_unique_name("subject"));
    configure(&mut params);
    (params, KeyPair::generate().expect("failed to generate a key pair"))
}

/// Each case is a CA file, a chain, and a port on localhost that serves the chain. Returns whether Java accepts each
/// chain from a server and from a client.
pub fn get_java_results<'a>(cases: impl IntoIterator<Item = (PathBuf, &'a Chain, u16)>) -> Vec<[bool; 2]> {
    let mut java = aot::build_client_command("weir.TlsOracle");
    for (ca_file, chain, port) in cases {
        java.args([ca_file, chain.cert_file()]).arg(port.to_string());
    }
    let output = java.output().expect("failed to run java");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let results = String::from_utf8_lossy(&output.stdout);
    results.lines().map(|line| [line.starts_with("true"), line.ends_with("true")]).collect()
}
