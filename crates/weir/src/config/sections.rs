//! The config file's sections. Field doc comments become descriptions in the JSON schema.

use std::collections::BTreeMap;
use std::path::PathBuf;

use schemars::JsonSchema;
use serde::{Deserialize, Deserializer, Serialize};
use weir_auth::{CacheArn, UnresolvedAction};
use weir_overload::OverloadMode;
use weir_proxy::HostPattern;

use super::addresses::{BrokerAddress, Host, ListenAddress, Network, PortRange, TrustedNetwork};
use super::size::RequestSize;
use super::text::{CommaSeparated, Text};
use super::values::{BrokerId, DayCount, FleetName, Mechanism, Port, RoleArn, SessionName};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key bootstrap")]
pub(super) struct UpstreamSection {
    /// Bootstrap brokers, each as HOST:PORT.
    #[schemars(with = "Text<CommaSeparated<BrokerAddress>>")]
    pub bootstrap: CommaSeparated<BrokerAddress>,
    /// Relay APIs newer than this build, which may carry records or broker addresses.
    pub pass_unknown_apis: bool,
    /// Use TLS for broker connections.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub tls: Option<UpstreamTlsSection>,
    /// Authenticate to MSK with IAM on behalf of clients.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub iam: Option<IamSection>,
    /// Credentials used only for weir's internal requests. Uses IAM unless username is set.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub login: Option<LoginSection>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, which may be empty, with keys such as ca_file")]
pub(super) struct UpstreamTlsSection {
    /// CA certificates for verifying brokers, in PEM, PKCS#12 or JKS. Defaults to the system trust store.
    pub ca_file: Option<PathBuf>,
    /// File with the password of a PKCS#12 `ca_file`.
    pub ca_password_file: Option<PathBuf>,
    /// Client certificate that weir presents to brokers, in PEM, PKCS#12 or JKS.
    pub cert_file: Option<PathBuf>,
    /// Defaults to `cert_file`.
    pub key_file: Option<PathBuf>,
    /// File with the password of the key.
    pub password_file: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, which may be empty, with keys such as region")]
pub(super) struct IamSection {
    pub region: Option<String>,
    /// IAM role to assume before signing.
    pub role_arn: Option<Text<RoleArn>>,
    pub session_name: Option<Text<SessionName>>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table, which may be empty, with keys such as region or username")]
pub(super) struct LoginSection {
    pub region: Option<String>,
    pub role_arn: Option<Text<RoleArn>>,
    pub session_name: Option<Text<SessionName>>,
    /// SASL mechanism: PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512 (the default).
    pub mechanism: Option<Text<Mechanism>>,
    pub username: Option<String>,
    pub password_file: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with keys such as bootstrap and broker_ports")]
pub(super) struct ListenSection {
    /// Bootstrap address for clients. Broker ports bind to the same IP address.
    pub bootstrap: Text<ListenAddress<19092>>,
    /// Port range for brokers. Broker N is served on the first port + (N modulo the port count).
    #[serde(skip_serializing_if = "Option::is_none")]
    pub broker_ports: Option<Text<PortRange>>,
    /// Fixed ports, by broker id.
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<BTreeMap<String, Text<Port>>>")]
    pub broker_port_overrides: BTreeMap<Text<BrokerId>, Text<Port>>,
    /// Host advertised to clients. Defaults to the address that the client connected to.
    pub advertised_host: Option<Text<Host>>,
    /// A second set of ports, for clients that connect through a port mapping.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub mapped: Option<MappedSection>,
    /// Serve every broker on the bootstrap port, selected by SNI host name. Requires listen.tls.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub sni: Option<SniSection>,
    /// Leave broker addresses unchanged. A redirect or DNS must route clients to weir.
    pub transparent: bool,
    /// The addresses or networks of load balancers, whose connections begin with a PROXY protocol header.
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<Text<CommaSeparated<TrustedNetwork>>>")]
    pub proxy_protocol_from: CommaSeparated<TrustedNetwork>,
    /// Maximum request size. Set it to the brokers' socket.request.max.bytes.
    pub max_request_size: Text<RequestSize>,
    /// Allow a non-loopback plaintext listener when the brokers use TLS.
    pub allow_plaintext_credentials: bool,
    /// Use TLS for client connections.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub tls: Option<ListenTlsSection>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with the keys offset and advertised_host")]
pub(super) struct MappedSection {
    /// Offset that the port mapping adds to each advertised port.
    pub offset: Text<Port>,
    /// Host advertised to clients that connect through the mapping.
    pub advertised_host: Text<Host>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key advertised_host")]
pub(super) struct SniSection {
    /// Host name advertised to clients, with {id} for the broker id.
    pub advertised_host: Option<Text<HostPattern>>,
    /// Port advertised to clients. Defaults to the port that the client connected to.
    pub advertised_port: Option<Text<Port>>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the keys cert_file and key_file")]
pub(super) struct ListenTlsSection {
    /// Certificate that weir presents to clients, in PEM, PKCS#12 or JKS.
    pub cert_file: Option<PathBuf>,
    /// Defaults to `cert_file`.
    pub key_file: Option<PathBuf>,
    /// File with the password of the key.
    pub password_file: Option<PathBuf>,
    /// Require a client certificate issued by this CA.
    pub client_ca_file: Option<PathBuf>,
    /// File with the password of a PKCS#12 `client_ca_file`.
    pub ca_password_file: Option<PathBuf>,
    /// Certificate subjects that are allowed to connect. Defaults to any subject.
    pub allowed_subjects: Vec<String>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key listen or tls")]
pub(super) struct AdminSection {
    /// Listen address for health checks, metrics, the console and the HTTP API.
    pub listen: Text<ListenAddress<19090>>,
    /// Serve HTTPS instead of HTTP.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    pub tls: Option<AdminTlsSection>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the keys cert_file and key_file")]
pub(super) struct AdminTlsSection {
    /// Certificate of the admin port, in PEM, PKCS#12 or JKS.
    pub cert_file: Option<PathBuf>,
    /// Defaults to `cert_file`.
    pub key_file: Option<PathBuf>,
    /// File with the password of the key.
    pub password_file: Option<PathBuf>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key keep_days")]
pub(super) struct UsageSection {
    /// Usage retention, in days with traffic. Defaults to 400.
    pub keep_days: Option<Text<DayCount>>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key mode")]
pub(super) struct OverloadSection {
    /// shadow, the default, reports what enforce would do and delays nothing.
    #[schemars(extend("type" = ["string", "boolean"], "enum" = ["off", "shadow", "enforce", false]))]
    pub mode: Text<OverloadMode>,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with keys such as unresolved")]
pub(super) struct IdentitySection {
    /// Resolve a client's ARN by re-authenticating with its IAM token.
    pub ask_by_reauthentication: bool,
    /// Rules that map a certificate's subject to its user. Defaults to the brokers' ssl.principal.mapping.rules.
    pub certificate_rules: Option<String>,
    /// JWT claim that contains the principal. Set it to the brokers' sasl.oauthbearer.sub.claim.name.
    pub token_claim: Option<String>,
    /// Action for logins whose principal cannot be resolved.
    #[schemars(with = "Option<String>", extend("enum" = ["share", "refuse", null]))]
    pub unresolved: Option<UnresolvedAction>,
    pub map: Vec<PrincipalMapping>,
}

#[derive(Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, expecting = "a table with principal, and access_key, certificate or source")]
pub(super) struct PrincipalMapping {
    pub access_key: Option<String>,
    pub certificate: Option<String>,
    pub source: Option<Text<Network>>,
    pub principal: String,
}

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key url")]
pub(super) struct FleetSection {
    /// redis://HOST:PORT, or rediss:// for TLS. For Sentinels or cluster nodes, HOST:PORT may be a comma-separated list.
    pub url: String,
    /// Key prefix in the store. Use one per Kafka cluster if clusters share a store.
    pub name: Option<Text<FleetName>>,
    /// Read again for each new connection, so the password may be rotated.
    pub password_file: Option<PathBuf>,
    pub ca_file: Option<PathBuf>,
    /// The name under which the Sentinels in url monitor the primary, such as mymaster.
    pub sentinel_primary: Option<Text<String>>,
    /// The ARN of an ElastiCache serverless cache or replication group. The user in url then logs in with IAM.
    pub iam_cache_arn: Option<Text<CacheArn>>,
}

/// Deserializes null as the default. In YAML, a section whose keys are all commented out is null.
pub(super) fn deserialize_section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<T, D::Error> {
    Option::deserialize(deserializer).map(Option::unwrap_or_default)
}

/// Deserializes a section whose presence enables a feature: an empty or null section is `Some`.
pub(super) fn deserialize_optional_section<'de, D: Deserializer<'de>, T: Deserialize<'de> + Default>(
    deserializer: D,
) -> Result<Option<T>, D::Error> {
    deserialize_section(deserializer).map(Some)
}
