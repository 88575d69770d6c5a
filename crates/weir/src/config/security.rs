//! Converts the TLS, AWS and identity sections to settings, and rejects unsafe combinations.

use std::env;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use weir_auth::{AwsSettings, IdentityMatcher, IdentityPolicy, PasswordCredentials, PasswordMechanism};
use weir_proxy::{HostPort, KeyPair, ListenTls, Settings, UpstreamTls};

use super::LoadMode;
use super::sections::{
    AdminSection, IamSection, IdentitySection, ListenTlsSection, LoginSection, PrincipalMapping, UpstreamSection,
};

/// Relative paths are resolved against `base_dir`.
pub(super) fn build_upstream_tls(upstream: &UpstreamSection, base_dir: &Path) -> Result<Option<UpstreamTls>> {
    let find_address = |uses_tls| upstream.bootstrap.0.iter().find(|address| address.uses_tls() == Some(uses_tls));
    // MSK accepts IAM authentication only over TLS.
    let uses_iam = upstream.iam.is_some() || upstream.login.as_ref().is_some_and(is_iam_login);
    let uses_tls = upstream.tls.is_some() || uses_iam || find_address(true).is_some();
    if let Some(address) = find_address(false).filter(|_| uses_tls) {
        bail!("upstream.bootstrap: {address} has no TLS, but [upstream.tls], IAM or another address requires it");
    }
    let Some(tls) = &upstream.tls else { return Ok(uses_tls.then(Default::default)) };
    let has_certificate = tls.cert_file.is_some() || tls.key_file.is_some() || tls.password_file.is_some();
    let files = [&tls.cert_file, &tls.key_file, &tls.password_file];
    Ok(Some(UpstreamTls {
        ca_file: resolve_path(&tls.ca_file, base_dir),
        ca_password_file: resolve_path(&tls.ca_password_file, base_dir),
        certificate: has_certificate.then(|| build_key_pair("upstream.tls", files, base_dir)).transpose()?,
    }))
}

pub(super) fn build_listen_tls(tls: &ListenTlsSection, base_dir: &Path) -> Result<ListenTls> {
    ensure!(
        tls.allowed_subjects.is_empty() || tls.client_ca_file.is_some(),
        "listen.tls.allowed_subjects needs listen.tls.client_ca_file to verify client certificates"
    );
    Ok(ListenTls {
        certificate: build_key_pair("listen.tls", [&tls.cert_file, &tls.key_file, &tls.password_file], base_dir)?,
        client_ca_file: resolve_path(&tls.client_ca_file, base_dir),
        ca_password_file: resolve_path(&tls.ca_password_file, base_dir),
        allowed_subjects: tls.allowed_subjects.clone(),
    })
}

pub(super) fn build_admin_key_pair(admin: &AdminSection, base_dir: &Path) -> Result<Option<KeyPair>> {
    let Some(tls) = &admin.tls else { return Ok(None) };
    build_key_pair("admin.tls", [&tls.cert_file, &tls.key_file, &tls.password_file], base_dir).map(Some)
}

fn build_key_pair(table: &str, files: [&Option<PathBuf>; 3], base_dir: &Path) -> Result<KeyPair> {
    let [cert_file, key_file, password_file] = files.map(|file| resolve_path(file, base_dir));
    let cert_file =
        cert_file.with_context(|| format!("{table} needs cert_file, and key_file if the key is separate"))?;
    Ok(KeyPair { key_file: key_file.unwrap_or_else(|| cert_file.clone()), cert_file, password_file })
}

fn resolve_path(file: &Option<PathBuf>, base_dir: &Path) -> Option<PathBuf> {
    file.as_ref().map(|file| base_dir.join(file))
}

pub(super) fn build_aws_settings(upstream: &UpstreamSection, load_mode: LoadMode) -> Result<Option<AwsSettings>> {
    let (table, region, role_arn, session_name) = match (&upstream.iam, &upstream.login) {
        (Some(IamSection { region, role_arn, session_name }), None) => ("upstream.iam", region, role_arn, session_name),
        (None, Some(login @ LoginSection { region, role_arn, session_name, .. })) if is_iam_login(login) => {
            ("upstream.login", region, role_arn, session_name)
        }
        (None, _) => return Ok(None),
        (Some(_), Some(_)) => {
            bail!("upstream.login conflicts with upstream.iam, which also authenticates internal requests; remove it")
        }
    };
    let region = region
        .clone()
        .or_else(|| upstream.bootstrap.0.iter().find_map(|broker| parse_region_from_host(&broker.address)));
    let region = region.or_else(|| ["AWS_REGION", "AWS_DEFAULT_REGION"].iter().find_map(|name| env::var(name).ok()));
    let region = region.or_else(|| (load_mode == LoadMode::Offline).then(String::new));
    Ok(Some(AwsSettings {
        region: region
            .with_context(|| format!("{table}.region is not set; set the cluster's region, such as \"eu-west-1\""))?,
        role_arn: role_arn.as_ref().map(|arn| arn.0.0.clone()),
        session_name: session_name.as_ref().map(|name| name.0.0.clone()),
    }))
}

pub(super) fn load_password(
    upstream: &UpstreamSection,
    base_dir: &Path,
    load_mode: LoadMode,
) -> Result<Option<PasswordCredentials>> {
    let Some(login) = upstream.login.as_ref().filter(|login| !is_iam_login(login)) else { return Ok(None) };
    let LoginSection {
        username: Some(username),
        password_file: Some(file),
        region: None,
        role_arn: None,
        session_name: None,
        ..
    } = login
    else {
        bail!(
            "upstream.login with a password needs username and password_file, and no region, role_arn or session_name"
        );
    };
    Ok(Some(PasswordCredentials {
        mechanism: login.mechanism.as_ref().map_or(PasswordMechanism::ScramSha512, |mechanism| mechanism.0.0),
        username: username.clone(),
        password: load_mode.read_secret(&base_dir.join(file)).context("upstream.login.password_file")?,
    }))
}

fn is_iam_login(login: &LoginSection) -> bool {
    login.mechanism.is_none() && login.username.is_none() && login.password_file.is_none()
}

/// Returns the last label that has the form of a region, such as `eu-west-1` or `us-gov-east-1`.
fn parse_region_from_host(broker: &HostPort) -> Option<String> {
    let is_word = |word: &str| !word.is_empty() && word.bytes().all(|byte| byte.is_ascii_lowercase());
    let is_region = |label: &&str| {
        label.rsplit_once('-').is_some_and(|(words, number)| {
            number.parse::<u8>().is_ok() && words.contains('-') && words.split('-').all(is_word)
        })
    };
    broker.host.split_once(".amazonaws.com")?.0.rsplit('.').take(2).find(is_region).map(String::from)
}

pub(super) fn build_identity_policy(identity: &IdentitySection) -> Result<IdentityPolicy> {
    let mut map = Vec::new();
    for (index, PrincipalMapping { access_key, certificate, source, principal }) in identity.map.iter().enumerate() {
        let matcher = match (access_key, certificate, source) {
            (Some(key), None, None) => IdentityMatcher::AccessKey(key.clone()),
            (None, Some(subject), None) => IdentityMatcher::Certificate(subject.clone()),
            (None, None, Some(network)) => IdentityMatcher::Source(network.0.0),
            _ => bail!("identity.map[{index}] needs exactly one of access_key, certificate and source"),
        };
        ensure!(
            map.iter().all(|(existing, _)| *existing != matcher),
            "identity.map[{index}] duplicates an earlier entry; remove one"
        );
        map.push((matcher, principal.clone()));
    }
    Ok(IdentityPolicy { map, unresolved: identity.unresolved })
}

pub(super) fn check_credential_exposure(settings: &Settings, allows_plaintext_credentials: bool) -> Result<()> {
    ensure!(
        !settings.resolves_by_reauthentication || (settings.aws.is_some() && !settings.signs_for_clients),
        "identity.ask_by_reauthentication needs an IAM [upstream.login] to authenticate weir's own connection"
    );
    if settings.listen.ip().is_loopback() {
        return Ok(());
    }
    ensure!(
        !settings.shares_proxy_identity() || !settings.allowed_subjects().is_empty(),
        "any client that can reach {} would have weir's permissions on the broker; bind listen.bootstrap to loopback, \
         or restrict clients with listen.tls.allowed_subjects",
        settings.listen
    );
    ensure!(
        settings.upstream_tls.is_none() || settings.listen_tls.is_some() || allows_plaintext_credentials,
        "the brokers use TLS, but clients would send their credentials to {} in plaintext; add [listen.tls], or set \
         listen.allow_plaintext_credentials = true if that network is private",
        settings.listen
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn region_is_found_only_where_aws_puts_one() {
        for (host, expected) in [
            ("b-1.my-app-1.abc.c2.kafka.us-gov-east-1.amazonaws.com", Some("us-gov-east-1")),
            ("boot-abc.c1.kafka-serverless.cn-north-1.amazonaws.com.cn", Some("cn-north-1")),
            ("b-1.example.eu-west-1.vpce.amazonaws.com", Some("eu-west-1")),
            ("my-kafka-1.elb.eu-west-1.amazonaws.com", Some("eu-west-1")),
            ("ec2-192-0-2-1.compute-1.amazonaws.com", None),
            ("kafka.eu-west-1.example.com", None),
        ] {
            assert_eq!(parse_region_from_host(&format!("{host}:9098").parse().unwrap()).as_deref(), expected, "{host}");
        }
    }

    #[test]
    fn security_protocol_implies_tls_and_must_not_contradict_it() {
        let uses_tls = |text: &str| {
            build_upstream_tls(&toml::from_str(text).unwrap(), Path::new("")).map(|tls| tls.is_some()).ok()
        };
        assert_eq!(uses_tls("bootstrap = 'SASL_SSL://a:1,b:1'"), Some(true));
        assert_eq!(uses_tls("bootstrap = 'ssl://a:1'\ntls = {}"), Some(true));
        assert_eq!(uses_tls("bootstrap = 'SASL_PLAINTEXT://a:1'"), Some(false));
        assert_eq!(uses_tls("bootstrap = 'SASL_PLAINTEXT://a:1'\ntls = {}"), None);
        assert_eq!(uses_tls("bootstrap = 'PLAINTEXT://a:1,SSL://b:1'"), None);
    }
}
