//! Parses `fleet.url`, and opens an authenticated connection to one server.

use std::error::Error;
use std::sync::Arc;

use redis::{
    Client, Connection, ConnectionAddr, ConnectionInfo, ErrorKind, IntoConnectionInfo, ProtocolVersion,
    RedisConnectionInfo, RedisError, RedisResult, TlsCertificates,
};

use super::COMMAND_TIMEOUT;
use crate::FleetError;

/// Returns the current password or token. It is called for each new connection, so credentials may rotate.
pub type PasswordSource = Arc<dyn Fn() -> Result<String, Box<dyn Error + Send + Sync>> + Send + Sync>;

/// The address and TLS settings of a server or a Sentinel.
pub(super) type Node = Arc<ConnectionAddr>;

/// No message quotes the URL, which may contain a password.
#[derive(Debug, thiserror::Error)]
pub enum FleetConfigError {
    #[error(
        "fleet.url must have the form redis://HOST:6379, or rediss://USER:PASSWORD@HOST:6379 for TLS and a login; \
         percent-encode special characters in the password as %XX, and list several hosts as HOST:PORT,HOST:PORT"
    )]
    InvalidUrl,
    #[error("fleet.url: certificate verification cannot be disabled; set fleet.ca_file")]
    InsecureTls,
    #[error("fleet.ca_file requires a fleet.url that starts with rediss://")]
    CaFileWithoutTls,
    #[error("fleet.iam_cache_arn requires a fleet.url of the form rediss://USER@HOST:6379, and no fleet.password_file")]
    InvalidIamLogin,
    #[error("fleet: {0}")]
    Client(RedisError),
}

/// It does not implement `Debug`, because it holds a password.
#[derive(Clone)]
pub(super) struct Endpoint {
    /// The hosts in the URL. Never empty.
    pub seeds: Vec<Node>,
    /// If set, the seeds are Sentinels that monitor a primary with this name.
    pub sentinel_primary: Option<String>,
    /// Overrides the password in the URL.
    pub password: Option<PasswordSource>,
    info: ConnectionInfo,
}

impl Endpoint {
    pub fn parse(url: &str, ca_pem: Option<Vec<u8>>) -> Result<Self, FleetConfigError> {
        let infos = split_hosts(url).into_iter().map(|url| parse_single_host_url(&url, ca_pem.clone()));
        let infos = infos.collect::<Result<Vec<_>, _>>()?;
        let seeds = infos.iter().map(|info| info.addr().clone().into()).collect();
        Ok(Self { seeds, sentinel_primary: None, password: None, info: infos[0].clone() })
    }

    fn settings(&self) -> &RedisConnectionInfo {
        self.info.redis_settings()
    }

    /// A token grants access for 15 minutes to anyone who reads it, so it is sent only over TLS.
    pub fn get_iam_user(&self) -> Result<&str, FleetConfigError> {
        match (self.info.addr(), self.settings().username(), self.settings().password(), &self.password) {
            (ConnectionAddr::TcpTls { .. }, Some(user), None, None) => Ok(user),
            _ => Err(FleetConfigError::InvalidIamLogin),
        }
    }

    /// Returns a node with the TLS settings of the seeds.
    pub fn build_node(&self, new_host: &str, new_port: u16) -> Node {
        let mut address = self.info.addr().clone();
        match &mut address {
            ConnectionAddr::TcpTls { host, port, .. } => (*host, *port) = (new_host.into(), new_port),
            _ => address = ConnectionAddr::Tcp(new_host.into(), new_port),
        }
        address.into()
    }

    pub fn connect_to_node(&self, node: &Node) -> Result<Connection, FleetError> {
        self.open_connection(node, self.load_login()?).map_err(|cause| wrap_node_error(node, cause))
    }

    /// Asks `sentinel` for the primary. `redis::sentinel` has no timeouts, so a suspended Sentinel would block it.
    pub fn query_sentinel(&self, sentinel: &Node, primary_name: &str) -> Result<Node, FleetError> {
        let query_address = |settings: RedisConnectionInfo| {
            let mut connection = self.open_connection(sentinel, settings.set_skip_set_lib_name().set_db(0))?;
            redis::cmd("SENTINEL").arg(("GET-MASTER-ADDR-BY-NAME", primary_name)).query(&mut connection)
        };
        // A Sentinel without a password rejects `AUTH`, so the login is sent only if the Sentinel requires one.
        let reply: RedisResult<Option<(String, u16)>> = match query_address(RedisConnectionInfo::default()) {
            Err(cause) if matches!(cause.code(), Some("NOAUTH" | "NOPERM")) => query_address(self.load_login()?),
            reply => reply,
        };
        match reply.map_err(|cause| wrap_node_error(sentinel, cause))? {
            Some((host, port)) => Ok(self.build_node(&host, port)),
            None => Err(FleetError::UnknownPrimary { address: format_node(sentinel), name: primary_name.into() }),
        }
    }

    fn load_login(&self) -> Result<RedisConnectionInfo, FleetError> {
        let settings = self.settings().clone();
        let Some(load_password) = &self.password else { return Ok(settings) };
        Ok(settings.set_password(load_password().map_err(FleetError::Credentials)?))
    }

    fn open_connection(&self, node: &Node, settings: RedisConnectionInfo) -> RedisResult<Connection> {
        let client = Client::open(self.info.clone().set_addr((**node).clone()).set_redis_settings(settings))?;
        let connection = client.get_connection_with_timeout(COMMAND_TIMEOUT).map_err(redact_login_error)?;
        connection.set_read_timeout(Some(COMMAND_TIMEOUT))?;
        connection.set_write_timeout(Some(COMMAND_TIMEOUT))?;
        Ok(connection)
    }
}

pub(super) fn format_node(node: &Node) -> String {
    match &**node {
        ConnectionAddr::Tcp(host, port) | ConnectionAddr::TcpTls { host, port, .. } if host.contains(':') => {
            format!("[{host}]:{port}")
        }
        address => address.to_string(),
    }
}

pub(super) fn wrap_node_error(node: &Node, cause: RedisError) -> FleetError {
    FleetError::Valkey { address: format_node(node), cause }
}

/// Truncates the reply to `AUTH` at its first quotation mark, because an "unknown command" reply quotes the password.
fn redact_login_error(cause: RedisError) -> RedisError {
    if cause.kind() != ErrorKind::AuthenticationFailed {
        return cause;
    }
    let reply = cause.to_string().split(['\'', '`']).next().unwrap_or_default().trim().to_owned();
    (ErrorKind::AuthenticationFailed, "the login was rejected", reply).into()
}

/// Returns one URL for each host in `SCHEME://LOGIN@HOST,HOST/DB`.
fn split_hosts(url: &str) -> Vec<String> {
    let authority_start = url.find("://").map_or(0, |index| index + 3);
    let end = url[authority_start..].find(['/', '?', '#']).map_or(url.len(), |index| authority_start + index);
    let start = url[..end].rfind('@').map_or(0, |index| index + 1).max(authority_start);
    url[start..end].split(',').map(|host| [&url[..start], host.trim(), &url[end..]].concat()).collect()
}

fn parse_single_host_url(url: &str, ca_pem: Option<Vec<u8>>) -> Result<ConnectionInfo, FleetConfigError> {
    let info = url.into_connection_info().map_err(|_| FleetConfigError::InvalidUrl)?;
    let settings = info.redis_settings().clone().set_skip_set_lib_name().set_protocol(ProtocolVersion::RESP2);
    let info = info.set_redis_settings(settings);
    match (info.addr(), ca_pem) {
        (ConnectionAddr::TcpTls { insecure: true, .. }, _) => Err(FleetConfigError::InsecureTls),
        (_, None) => Ok(info),
        (ConnectionAddr::TcpTls { .. }, root_cert) => {
            let client = Client::build_with_tls(info, TlsCertificates { client_tls: None, root_cert });
            Ok(client.map_err(FleetConfigError::Client)?.get_connection_info().clone())
        }
        _ => Err(FleetConfigError::CaFileWithoutTls),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn url_may_list_several_hosts() {
        let endpoint = Endpoint::parse("redis://weir:a,b@c@one:1, two,[::1]:3/4", None).unwrap();
        assert_eq!(endpoint.seeds.iter().map(format_node).collect::<Vec<_>>(), ["one:1", "two:6379", "[::1]:3"]);
        let settings = endpoint.settings();
        assert_eq!((settings.username(), settings.password(), settings.db()), (Some("weir"), Some("a,b@c"), 4));
        assert_eq!(Endpoint::parse("unix:///run/a,b.sock", None).unwrap().seeds.len(), 1);
    }

    #[test]
    fn malformed_urls_are_rejected() {
        for url in ["", "@", "a@b://", "é://é@é,é", "redis://", "redis://one,", "redis://one,redis://two", "one,two"]
        {
            assert!(matches!(Endpoint::parse(url, None), Err(FleetConfigError::InvalidUrl)), "{url}");
        }
    }
}
