//! An emulation of Amazon MSK: Apache Kafka with one listener for each authentication method.
//!
//! It follows the public descriptions of MSK, so it proves nothing about MSK itself.

mod access;
pub mod example;
mod listener;
mod serverless;

use std::fs;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use kafka_protocol::messages::AlterUserScramCredentialsRequest;
use serde::Deserialize;
use tempfile::TempDir;

pub use self::access::AclOperation;
use self::access::{ALLOW, DENY, build_scram_credential};
pub use self::listener::Listener;
pub use self::serverless::ServerlessMsk;
use crate::kafka::broker::ClusterOptions;
use crate::system::json_lines;
use crate::system::shared::SharedServer;
use crate::{
    CertificateAuthority, Cluster, NetworkNamespace, RawClient, Role, ScramMechanism, Sts, Topic, Weir, WeirBuilder,
    create_temp_dir,
};

pub struct Msk {
    cluster: Cluster,
    authority: CertificateAuthority,
    dir: TempDir,
}

#[must_use]
pub struct MskBuilder {
    ids: Vec<i32>,
    has_dedicated_hosts: bool,
    settings: Vec<String>,
}

/// An IAM login or re-authentication attempt.
#[derive(Clone, Debug, Deserialize)]
pub struct IamLogin {
    pub at_ms: u64,
    pub mechanism: String,
    /// The host that was signed for.
    pub host: String,
    pub access_key: String,
    /// The ARN of the session that owns `access_key`, if STS issued it.
    pub arn: Option<String>,
    /// The reason for rejecting the credentials. It excludes Kafka's later rejection of a changed principal.
    pub error: Option<String>,
}

impl IamLogin {
    pub fn is_accepted(&self) -> bool {
        self.error.is_none()
    }
}

impl Msk {
    /// The PLAIN and SCRAM users. The last name needs escaping in SCRAM.
    pub const USERS: [&str; 3] = ["alice", "bob", "ou=odd,cn=user"];
    /// The host names of brokers with [dedicated hosts](MskBuilder::with_dedicated_hosts).
    pub const HOST_PATTERN: &str = "*.demo.abc123.c2.kafka.us-east-1.amazonaws.com";
    /// The session lifetime of [`Msk::shared_with_short_sessions`].
    pub const SHORT_SESSION_LIFETIME: Duration = Duration::from_secs(4);

    /// One broker, whose id is 1.
    pub fn shared() -> &'static Self {
        static SHARED: SharedServer<Msk> = SharedServer::new();
        SHARED.get_or_start("MSK", || Self::builder().start_cluster())
    }

    pub fn shared_without_delegation_tokens() -> &'static Self {
        static SHARED: SharedServer<Msk> = SharedServer::new();
        SHARED
            .get_or_start("MSK without delegation tokens", || Self::builder().hide_delegation_tokens().start_cluster())
    }

    pub fn shared_with_short_sessions() -> &'static Self {
        static SHARED: SharedServer<Msk> = SharedServer::new();
        SHARED.get_or_start("MSK with short sessions", || {
            Self::builder().session_lifetime(Self::SHORT_SESSION_LIFETIME).start_cluster()
        })
    }

    pub fn builder() -> MskBuilder {
        MskBuilder { ids: vec![1], has_dedicated_hosts: false, settings: Vec::new() }
    }

    /// Returns the name and address of a broker's dedicated host. Broker 6 has only an IPv6 address.
    pub fn get_broker_host(id: i32) -> (String, IpAddr) {
        let ip = if id == 6 { Ipv6Addr::new(0xfd00, 9, 1, 0, 0, 0, 0, 6).into() } else { [10, 9, 1, id as u8].into() };
        (Self::HOST_PATTERN.replace('*', &format!("b-{id}")), ip)
    }

    /// Returns `/etc/hosts` lines for the dedicated hosts of brokers `ids`.
    pub fn render_hosts_file(ids: &[i32]) -> String {
        ids.iter().copied().map(Self::get_broker_host).map(|(name, ip)| format!("{ip} {name}\n")).collect()
    }

    pub fn get_password(user: &str) -> String {
        format!("{user}-secret")
    }

    /// The cluster's PLAINTEXT listeners, on which every client is a super user.
    pub fn cluster(&self) -> &Cluster {
        &self.cluster
    }

    /// The issuer of the brokers' certificate, which names `localhost` and [`Msk::HOST_PATTERN`]. The brokers also
    /// trust it for client certificates.
    pub fn authority(&self) -> &CertificateAuthority {
        &self.authority
    }

    pub fn sts(&self) -> &'static Sts {
        Sts::shared()
    }

    /// Returns the first running broker's address as `localhost:PORT`.
    pub fn bootstrap(&self, listener: Listener) -> String {
        format!("localhost:{}", self.first_address(listener).port())
    }

    pub fn address(&self, listener: Listener, id: i32) -> SocketAddr {
        let listeners = &self.cluster.brokers[self.cluster.find_broker_index(id)].listeners;
        listeners.iter().find(|(name, _)| *name == listener.name()).expect("every broker has every listener").1
    }

    /// Opens an unauthenticated connection to the first running broker, with TLS if `listener` uses it.
    #[track_caller]
    pub fn connect_client(&self, listener: Listener) -> RawClient {
        match listener {
            Listener::SaslPlaintext => RawClient::connect(self.first_address(listener)),
            _ => RawClient::connect_tls(self.first_address(listener), &self.authority, None),
        }
    }

    /// A broker's first IAM login loads the AWS SDK, which on a busy machine outlasts weir's 4 s connect timeout.
    pub fn warm_up_iam(&self) {
        let credentials = self.sts().assume_role(&Role::with_unique_name("warm-up"), "session");
        let payload = self.sts().sign_iam_payload(&credentials, "localhost");
        assert_eq!(self.connect_client(Listener::Iam).perform_login("AWS_MSK_IAM", payload).error_code, 0);
    }

    /// Returns all IAM login attempts, oldest first.
    pub fn read_iam_logins(&self) -> Vec<IamLogin> {
        json_lines::read_records(&self.dir.path().join(LOGINS_FILE))
    }

    /// Returns the login attempts made with the credentials of `session_arn`.
    pub fn read_session_logins(&self, session_arn: &str) -> Vec<IamLogin> {
        self.read_iam_logins().into_iter().filter(|login| login.arn.as_deref() == Some(session_arn)).collect()
    }

    /// `principal` is `User:NAME` or `IAM:ARN`. Once a topic has an ACL, principals without an allow ACL are denied.
    pub fn add_allow_acl(&self, principal: &str, operation: AclOperation, topic: &Topic) {
        self.add_acl(principal, operation, topic, ALLOW);
    }

    /// Takes precedence over [`Msk::add_allow_acl`]. It also denies principals without an allow ACL.
    pub fn add_deny_acl(&self, principal: &str, operation: AclOperation, topic: &Topic) {
        self.add_acl(principal, operation, topic, DENY);
    }

    fn add_scram_users(&self) {
        let mut client = RawClient::connect(self.cluster.bootstrap());
        // A request may name each user only once.
        for scram in ScramMechanism::ALL {
            let users = Self::USERS.map(|user| build_scram_credential(scram, user)).to_vec();
            let reply = client.call_api(&AlterUserScramCredentialsRequest::default().with_upsertions(users), 0).body;
            assert!(reply.results.iter().all(|result| result.error_code == 0), "{reply:?}");
        }
        self.wait_for_metadata();
    }

    /// Configures a proxy with client-side TLS and trace logging. `config` may begin with dotted keys.
    pub fn proxy_builder(&self, listener: Listener, config: &str) -> WeirBuilder {
        let tls = self.authority.issue_server_certificate(&["localhost", "127.0.0.1"]).to_listener_config();
        self.plaintext_proxy_builder(listener, &format!("{tls}{config}"))
    }

    /// Like [`Self::proxy_builder`], without client-side TLS.
    pub fn plaintext_proxy_builder(&self, listener: Listener, config: &str) -> WeirBuilder {
        let ca_setting = format!("upstream.tls.ca_file = {:?}\n", self.authority.ca_file());
        let ca_setting = if listener == Listener::SaslPlaintext { "" } else { &ca_setting };
        let builder = Weir::builder(&[self.bootstrap(listener)]).envs(self.sts().env()).env("WEIR_LOG", "trace");
        builder.config(&format!("{ca_setting}{config}"))
    }

    /// Opens an unauthenticated TLS connection to a proxy from [`Self::proxy_builder`].
    #[track_caller]
    pub fn connect_to_proxy(&self, weir: &Weir) -> RawClient {
        RawClient::connect_tls(weir.bootstrap(), &self.authority, None)
    }

    fn first_address(&self, listener: Listener) -> SocketAddr {
        self.address(listener, *self.cluster.broker_ids().first().expect("the broker is not running"))
    }

    fn add_acl(&self, principal: &str, operation: AclOperation, topic: &Topic, permission: i8) {
        let request = access::build_acl_request(principal, operation, topic, permission);
        let reply = RawClient::connect(self.cluster.bootstrap()).call_api(&request, 3).body;
        assert_eq!(reply.results[0].error_code, 0, "{reply:?}");
        self.wait_for_metadata();
    }

    /// Brokers apply metadata records in order, so a broker that has a new topic has every earlier record.
    fn wait_for_metadata(&self) {
        self.cluster.create_topic(&self.cluster.broker_ids()[..1]);
    }
}

impl MskBuilder {
    pub fn brokers(mut self, ids: &[i32]) -> Self {
        self.ids = ids.to_vec();
        self
    }

    /// Gives each broker its own host name and address, with MSK's port numbers. Port 9098 is [`Listener::StrictIam`].
    pub fn with_dedicated_hosts(mut self, network: &NetworkNamespace, ids: &[i32]) -> Self {
        network.set_hosts(&Msk::render_hosts_file(ids));
        self.has_dedicated_hosts = true;
        self.brokers(ids)
    }

    /// Omits CreateDelegationToken from ApiVersions. The broker closes a connection that sends it.
    pub fn hide_delegation_tokens(self) -> Self {
        self.settings("weir.hide.create.delegation.token=true")
    }

    /// Sets the maximum session lifetime on every SASL listener. An IAM session also ends when its credentials expire.
    pub fn session_lifetime(self, lifetime: Duration) -> Self {
        self.settings(&format!("connections.max.reauth.ms={}", lifetime.as_millis()))
    }

    /// Rejects IAM logins above `limit` per second with `Too many connects`.
    pub fn connects_per_second(self, limit: u32) -> Self {
        self.settings(&format!("weir.iam.connects.per.second={limit}"))
    }

    /// Adds lines of `server.properties` that override the defaults.
    pub fn settings(mut self, lines: &str) -> Self {
        self.settings.push(lines.to_owned());
        self
    }

    pub fn start_cluster(self) -> Msk {
        let (sts, authority, dir) = (Sts::shared(), CertificateAuthority::generate(), create_temp_dir());
        let logins = dir.path().join(LOGINS_FILE);
        fs::write(&logins, "").expect("failed to write to the temporary directory");
        let settings = [
            format!(
                "ssl.keystore.location={}",
                authority.issue_server_certificate(&["localhost", Msk::HOST_PATTERN]).keystore_file.display()
            ),
            format!("ssl.truststore.location={}", authority.ca_file().display()),
            format!("weir.iam.region={}", Sts::REGION),
            format!("weir.iam.issued={}", sts.issued_file().display()),
            format!("weir.iam.logins={}", logins.display()),
            BASE_PROPERTIES.to_owned(),
            listener::render_all_settings(),
            self.settings.join("\n"),
        ];
        let listeners = Listener::ALL.map(|listener| (listener.name(), listener.default_port())).to_vec();
        let resolve_host = self.has_dedicated_hosts.then_some(Msk::get_broker_host as fn(_) -> _);
        let options = ClusterOptions {
            settings: settings.join("\n"),
            listeners,
            resolve_host,
            env: sts.env(),
            ..ClusterOptions::default()
        };
        let msk = Msk { cluster: Cluster::start_with_options(&self.ids, options), authority, dir };
        msk.add_scram_users();
        msk
    }
}

const LOGINS_FILE: &str = "logins.jsonl";

const BASE_PROPERTIES: &str = "\
ssl.keystore.type=PEM
ssl.truststore.type=PEM
authorizer.class.name=org.apache.kafka.metadata.authorizer.StandardAuthorizer
allow.everyone.if.no.acl.found=true
super.users=User:ANONYMOUS
num.network.threads=1";
