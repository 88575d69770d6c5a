//! AWS STS, emulated by moto on loopback, and logins signed with its credentials.

use std::collections::BTreeMap;
use std::fs;
use std::net::{SocketAddr, TcpStream};
use std::path::PathBuf;
use std::process::Stdio;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use tempfile::TempDir;
use ureq::Body;
use ureq::http::Response;

use crate::system::json_lines;
use crate::system::shared::SharedServer;
use crate::{PortBlock, Process, create_http_agent, create_temp_dir, generate_unique_name, toolchain, wait_until};

/// Grants any role to any caller: moto checks no signature, and roles need not exist.
pub struct Sts {
    _process: Process,
    /// Credential lifetimes in seconds, by role ARN.
    lifetimes: Mutex<BTreeMap<String, u64>>,
    ports: PortBlock,
    dir: TempDir,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Role {
    pub name: String,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Credentials {
    pub access_key: String,
    pub secret_key: String,
    pub session_token: String,
    /// The session ARN: `arn:aws:sts::ACCOUNT:assumed-role/ROLE/SESSION`.
    pub arn: String,
    pub expires_ms: u64,
}

impl Sts {
    pub const ACCOUNT: &str = "123456789012";
    pub const REGION: &str = "us-east-1";

    /// Returns the instance that every [`Msk`](crate::Msk) trusts. Tests use [`Role::unique`] for isolation.
    pub fn shared() -> &'static Self {
        static SHARED: SharedServer<Sts> = SharedServer::new();
        SHARED.get_or_start("STS", Self::start)
    }

    pub fn start() -> Self {
        let (ports, dir) = (PortBlock::reserve(), create_temp_dir());
        let address = ports.address(0);
        let (issued, lifetimes) = (dir.path().join(ISSUED_FILE), dir.path().join(LIFETIMES_FILE));
        fs::write(&issued, "").expect("failed to write to the temporary directory");
        fs::write(&lifetimes, "{}").expect("failed to write to the temporary directory");

        let mut python = toolchain::build_python_command("python");
        python
            .arg(toolchain::get_source_path("python/sts.py"))
            .arg(address.port().to_string())
            .args([issued, lifetimes]);
        python.envs(build_environment(address)).stdin(Stdio::null()).stdout(Stdio::null());
        let mut process = Process::spawn("moto", &mut python, &dir.path().join("stderr"));
        wait_until("moto to listen", || {
            process.assert_running();
            TcpStream::connect(address).is_ok()
        });
        Self { _process: process, lifetimes: Mutex::default(), ports, dir }
    }

    pub fn address(&self) -> SocketAddr {
        self.ports.address(0)
    }

    /// Returns the environment that every process running AWS code must have. Its dummy key can assume any role, but
    /// cannot log in to a broker.
    pub fn env(&self) -> Vec<(String, String)> {
        build_environment(self.address())
    }

    /// [`Sts::env`], with `credentials` in place of the dummy key.
    pub fn env_with_credentials(&self, credentials: &Credentials) -> Vec<(String, String)> {
        let mut env = BTreeMap::from_iter(self.env());
        env.insert("AWS_ACCESS_KEY_ID".into(), credentials.access_key.clone());
        env.insert("AWS_SECRET_ACCESS_KEY".into(), credentials.secret_key.clone());
        env.insert("AWS_SESSION_TOKEN".into(), credentials.session_token.clone());
        env.into_iter().collect()
    }

    pub fn assume_role(&self, role: &Role, session_name: &str) -> Credentials {
        let role_arn = role.arn();
        let form = [
            ("Action", "AssumeRole"),
            ("Version", "2011-06-15"),
            ("RoleArn", &role_arn),
            ("RoleSessionName", session_name),
        ];
        let reply = read_body(create_http_agent().post(format!("http://{}/", self.address())).send_form(form));
        let issued = self.list_issued_credentials(&role.session_arn(session_name));
        let granted = issued.into_iter().find(|credentials| reply.contains(&credentials.access_key));
        granted.unwrap_or_else(|| panic!("moto did not grant the role: {reply}"))
    }

    /// Returns all credentials issued for `session_arn`, oldest first.
    pub fn list_issued_credentials(&self, session_arn: &str) -> Vec<Credentials> {
        let mut issued: Vec<Credentials> = json_lines::read_records(&self.issued_file());
        issued.retain(|credentials| credentials.arn == session_arn);
        issued
    }

    /// Makes new credentials for `role` expire after `lifetime`, rounded down to a whole second, regardless of the
    /// requested duration.
    pub fn set_lifetime(&self, role: &Role, lifetime: Duration) {
        let mut lifetimes = self.lifetimes.lock();
        lifetimes.insert(role.arn(), lifetime.as_secs());
        let temp_file = self.dir.path().join("lifetimes.tmp");
        fs::write(&temp_file, serde_json::to_vec(&*lifetimes).expect("failed to serialize the lifetimes"))
            .and_then(|()| fs::rename(&temp_file, self.dir.path().join(LIFETIMES_FILE)))
            .expect("failed to write to the temporary directory");
    }

    /// Returns an AWS_MSK_IAM message for `host`, signed by botocore.
    pub fn sign_iam_payload(&self, credentials: &Credentials, host: &str) -> String {
        self.request_signature(credentials, Some(host))
    }

    /// Returns a token from AWS's MSK signer, for [`build_oauth_message`](crate::raw::build_oauth_message). It is
    /// signed for the region, not for a broker.
    pub fn sign_iam_token(&self, credentials: &Credentials) -> String {
        self.request_signature(credentials, None)
    }

    pub(crate) fn issued_file(&self) -> PathBuf {
        self.dir.path().join(ISSUED_FILE)
    }

    fn request_signature(&self, credentials: &Credentials, host: Option<&str>) -> String {
        let Credentials { access_key, secret_key, session_token, .. } = credentials;
        let request = json!({ "credentials": [access_key, secret_key, session_token], "host": host });
        read_body(create_http_agent().post(format!("http://{}/sign", self.address())).send_json(request))
    }
}

impl Role {
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned() }
    }

    /// Returns a role whose name is unique in this process.
    pub fn with_unique_name(prefix: &str) -> Self {
        Self { name: generate_unique_name(prefix) }
    }

    pub fn arn(&self) -> String {
        format!("arn:aws:iam::{}:role/{}", Sts::ACCOUNT, self.name)
    }

    /// Returns the principal name that a broker sees.
    pub fn session_arn(&self, session_name: &str) -> String {
        format!("arn:aws:sts::{}:assumed-role/{}/{session_name}", Sts::ACCOUNT, self.name)
    }
}

fn read_body(response: Result<Response<Body>, ureq::Error>) -> String {
    let mut response = response.expect("the request to moto failed");
    let body = response.body_mut().read_to_string().expect("failed to read moto's response");
    assert!(response.status().is_success(), "moto returned {}: {body}", response.status());
    body
}

fn build_environment(sts: SocketAddr) -> Vec<(String, String)> {
    let endpoint = format!("http://{sts}");
    let variables = [
        ("AWS_ACCESS_KEY_ID", "testing"),
        ("AWS_SECRET_ACCESS_KEY", "testing"),
        ("AWS_REGION", Sts::REGION),
        ("AWS_DEFAULT_REGION", Sts::REGION),
        ("AWS_ENDPOINT_URL", &endpoint),
        // Keeps requests away from any HTTP proxy in the developer's environment.
        ("NO_PROXY", "127.0.0.1,localhost"),
        ("no_proxy", "127.0.0.1,localhost"),
    ];
    variables
        .into_iter()
        .chain(toolchain::AWS_ISOLATION_ENV)
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}

const ISSUED_FILE: &str = "issued.jsonl";
const LIFETIMES_FILE: &str = "lifetimes.json";
