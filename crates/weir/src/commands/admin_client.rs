//! Locates a running proxy's admin port, and sends it authenticated requests.

use std::net::Ipv4Addr;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::Args;
use serde::Serialize;
use serde::de::DeserializeOwned;
use ureq::http::Response;
use ureq::unversioned::resolver::DefaultResolver;
use ureq::unversioned::transport::{Connector, TcpConnector};
use ureq::{Agent, Body};

use super::tls_connector::TlsConnector;
use crate::config::{AdminEndpoint, ConfigSource};

const READINESS_TIMEOUT: Duration = Duration::from_secs(2);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(120);

#[derive(Args)]
#[command(after_help = "The token is read from WEIR_ADMIN_TOKEN, or else from the proxy's state directory.")]
pub struct AdminClient {
    /// URL of the proxy's admin port [default: from the config, or http://127.0.0.1:19090]
    #[arg(long, env = "WEIR_ADMIN", value_name = "URL", global = true)]
    admin: Option<String>,
    /// CA of the admin port's certificate [default: the system trust store, and this host's admin.tls certificate]
    #[arg(long, env = "WEIR_ADMIN_CA_FILE", value_name = "FILE", global = true)]
    admin_ca_file: Option<PathBuf>,
    /// The proxy's config file, used to locate its admin port and state directory
    #[arg(long, short, value_name = "FILE", global = true)]
    pub(super) config: Option<PathBuf>,
}

struct Endpoint {
    agent: Agent,
    base_url: String,
    state_dir: PathBuf,
}

impl AdminClient {
    pub(super) fn from_config(config: Option<PathBuf>) -> Self {
        Self { admin: None, admin_ca_file: None, config }
    }

    pub fn check_readiness(&self) -> Result<()> {
        let Endpoint { agent, base_url, .. } = self.resolve_endpoint(READINESS_TIMEOUT)?;
        let url = format!("{base_url}/readyz");
        let response = agent.get(&url).call().with_context(|| format!("weir is not ready at {url}"))?;
        if response.status().is_success() { Ok(()) } else { bail!("weir is not ready at {url}: {}", response.status()) }
    }

    pub(super) fn get_json<T: DeserializeOwned>(&self, path: &str, query: &[(&str, &str)]) -> Result<T> {
        self.send_request(path, REQUEST_TIMEOUT, |agent, url, token| {
            agent.get(url).query_pairs(query.iter().copied()).header("Authorization", token).call()
        })
        .map(|(body, _)| body)
    }

    /// Returns the response's body, and the proxy's notice if the change applies only to that proxy.
    pub(super) fn post_json<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
    ) -> Result<(T, Option<String>)> {
        self.post_json_with_timeout(path, body, REQUEST_TIMEOUT)
    }

    pub(super) fn post_json_with_timeout<T: DeserializeOwned>(
        &self,
        path: &str,
        body: &impl Serialize,
        timeout: Duration,
    ) -> Result<(T, Option<String>)> {
        self.send_request(path, timeout, |agent, url, token| {
            agent.post(url).header("Authorization", token).send_json(body)
        })
    }

    pub(super) fn to_config_source(&self, upstream: Vec<String>) -> ConfigSource {
        ConfigSource { config: self.config.clone(), upstream }
    }

    fn send_request<T: DeserializeOwned>(
        &self,
        path: &str,
        timeout: Duration,
        send: impl FnOnce(&Agent, &str, &str) -> Result<Response<Body>, ureq::Error>,
    ) -> Result<(T, Option<String>)> {
        let Endpoint { agent, base_url, state_dir } = self.resolve_endpoint(timeout)?;
        let token = weir_admin::token::read_token(&state_dir).map_err(|error| {
            anyhow!(
                "no admin token in {state_dir:?} ({error}); set WEIR_ADMIN_TOKEN or pass the running proxy's --config"
            )
        })?;
        let mut response =
            send(&agent, &format!("{base_url}{path}"), &format!("Bearer {token}")).with_context(|| {
                let fix = if base_url.starts_with("https:") {
                    " and --admin-ca-file, and that the proxy has admin.tls"
                } else {
                    ", which needs https:// with admin.tls"
                };
                format!("cannot reach weir's admin port at {base_url}; check --admin{fix}")
            })?;
        let body = response.body_mut().with_config().limit(u64::MAX).read_to_string()?;
        let status = response.status();
        ensure!(status.is_success() || !body.is_empty(), "{status} for {path}; the proxy may run an older version");
        ensure!(status.is_success(), "{}", body.trim());
        let notice = response.headers().get(weir_admin::LOCAL_CHANGE_HEADER).and_then(|value| value.to_str().ok());
        Ok((serde_json::from_str(&body)?, notice.map(String::from)))
    }

    /// An address without a scheme uses TLS if a CA is given, or if this host's proxy has a certificate.
    fn resolve_endpoint(&self, timeout: Duration) -> Result<Endpoint> {
        let needs_config_file = self.admin.is_none() || weir_admin::token::read_from_env().is_none();
        let local_endpoint = AdminEndpoint::from_config_file(self.config.as_deref())
            .or_else(|error| if needs_config_file { Err(error) } else { AdminEndpoint::from_config_file(None) });
        let AdminEndpoint { mut address, state_dir, uses_tls, certificates } = local_endpoint?;
        if address.ip().is_unspecified() {
            address.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let admin_url = self.admin.clone().unwrap_or_else(|| address.to_string());
        let (scheme, authority) = admin_url.split_once("://").unwrap_or_else(|| {
            (
                if uses_tls || (self.admin.is_some() && self.admin_ca_file.is_some()) { "https" } else { "http" },
                &admin_url,
            )
        });
        let base_url = format!("{}://{}", scheme.to_lowercase(), authority.trim_end_matches('/'));
        let config =
            Agent::config_builder().proxy(None).http_status_as_error(false).timeout_global(Some(timeout)).build();
        let agent = if base_url.starts_with("https:") {
            let tls_config = weir_proxy::build_admin_client_config(self.admin_ca_file.as_deref(), certificates)?;
            let connector = ().chain(TcpConnector::default()).chain(TlsConnector(tls_config.into()));
            Agent::with_parts(config, connector, DefaultResolver::default())
        } else {
            config.into()
        };
        Ok(Endpoint { agent, base_url, state_dir })
    }
}
