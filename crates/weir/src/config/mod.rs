//! Loads settings and quotas. In increasing precedence, the sources are the config file, `WEIR__` environment
//! variables and the command line.

mod addresses;
mod admin_endpoint;
mod file;
mod file_set;
mod fleet;
mod included;
mod list;
mod quotas;
mod routing;
mod sections;
mod security;
mod size;
mod tenants;
mod text;
mod toml_entries;
mod value_schema;
mod values;

use std::mem::take;
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::{env, thread};

use anyhow::{Context, Error, Result, anyhow, ensure};
use clap::Args;
use figment::Figment;
use figment::providers::{Env, Serialized};
use schemars::generate::SchemaSettings;
use schemars::transform::RecursiveTransform;
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Deserializer, Serialize};
use weir_proxy::{KeyPair, QuotaApiMode, Settings};
use weir_quota::Mode;
use weir_store::{FileQuotas, FleetStore};
use weir_wire::versions::UnknownApiPolicy;

pub use admin_endpoint::AdminEndpoint;
pub use file::read_text;
use file::{Document, get_base_dir};
use file_set::IncludePattern;
pub use file_set::{FileSet, FileSetFingerprint, IncludedFiles};
use included::Entries;
use list::ValidatedList;
use quotas::QuotaList;
use sections::{
    AdminSection, FleetSection, IdentitySection, ListenSection, OverloadSection, UpstreamSection, UsageSection,
    deserialize_optional_section, deserialize_section,
};
use tenants::{CapacitySection, TenantList};
use text::Text;
pub use values::Window;
use values::WorkerCount;

/// Two underscores, because Kubernetes injects variables such as `WEIR_PORT` for a Service named weir.
const ENV_PREFIX: &str = "WEIR__";
/// One year plus one month, for year-over-year comparisons.
const DEFAULT_USAGE_RETENTION_DAYS: usize = 400;

#[derive(Args, Clone)]
#[command(after_help = "Environment variables such as WEIR__LISTEN__BOOTSTRAP override the config file.")]
pub struct ConfigSource {
    /// TOML or YAML config file with settings and quotas
    #[arg(long, short, value_name = "FILE")]
    pub config: Option<PathBuf>,
    /// Comma-separated bootstrap brokers of the upstream cluster
    #[arg(long, short, value_name = "HOST:PORT")]
    pub upstream: Vec<String>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum LoadMode {
    Full,
    /// Opens no secret, and needs no value that only a deployment's environment has. The result cannot run a proxy.
    Offline,
}

pub struct Config {
    pub proxy: Settings,
    pub quotas: FileQuotas,
    pub included_files: IncludedFiles,
    pub fleet: Option<FleetStore>,
    pub allows_live_changes: bool,
    pub usage_retention_days: usize,
    pub worker_count: usize,
    pub admin_address: SocketAddr,
    pub admin_key_pair: Option<KeyPair>,
    /// The serialized settings that require a restart. A reload compares it to detect changes to them.
    pub fingerprint: String,
}

/// The settings and quotas of weir, a throttling proxy for Apache Kafka.
#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "settings, such as upstream and quota")]
#[schemars(title = "weir")]
struct ConfigDocument {
    /// Writable state directory, exclusive to this proxy.
    state_dir: Option<PathBuf>,
    /// Files with more quota and tenant entries, such as ["quotas/*.toml"], relative to this file.
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<Vec<String>>")]
    include: Vec<Text<IncludePattern>>,
    /// Default burst window: how long unused quota accumulates, such as "1s".
    window: Text<Window>,
    /// Default mode for this file's rules and tenants.
    #[schemars(extend("enum" = Mode::ALL.map(Mode::name)))]
    mode: Text<Mode>,
    /// How weir handles AlterClientQuotas and DescribeClientQuotas requests.
    #[schemars(with = "String", extend("enum" = ["authorized", "answer", "read-only", "pass"]))]
    kafka_quota_calls: QuotaApiMode,
    /// If false, weir rejects quotas that are not in this file.
    live_changes: Option<bool>,
    /// Number of data path threads. Defaults to the CPU limit.
    workers: Option<Text<WorkerCount>>,
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<UpstreamSection>")]
    upstream: UpstreamSection,
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<ListenSection>")]
    listen: ListenSection,
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<AdminSection>")]
    admin: AdminSection,
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<IdentitySection>")]
    identity: IdentitySection,
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<UsageSection>")]
    usage: UsageSection,
    /// Protects brokers from saturation and from full disks, without a configured limit.
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<OverloadSection>")]
    overload: OverloadSection,
    #[serde(skip_serializing)]
    #[schemars(with = "Option<Vec<quotas::QuotaEntry>>")]
    quota: Option<ValidatedList<QuotaList>>,
    /// Cluster-wide capacity that is divided among tenants.
    #[serde(deserialize_with = "deserialize_section")]
    #[schemars(with = "Option<CapacitySection>")]
    capacity: CapacitySection,
    #[serde(skip_serializing)]
    #[schemars(with = "Option<Vec<tenants::TenantEntry>>")]
    tenant: Option<ValidatedList<TenantList>>,
    /// Applies every limit across all proxies that use one Valkey or Redis server.
    #[serde(deserialize_with = "deserialize_optional_section", skip_serializing_if = "Option::is_none")]
    fleet: Option<FleetSection>,
}

impl Document for ConfigDocument {
    fn append_quotas<'de, D: Deserializer<'de>>(&mut self, list: D) -> Result<(), D::Error> {
        self.quota.get_or_insert_default().append_entries(list)
    }
}

/// Generates the config file's JSON schema. Defaults are omitted, because they would serialize in an internal format.
pub fn generate_schema() -> Schema {
    let remove_defaults = RecursiveTransform(|schema: &mut Schema| {
        ["default", "writeOnly"].into_iter().for_each(|key| drop(schema.remove(key)))
    });
    let settings =
        SchemaSettings::draft07().with(|settings| settings.inline_subschemas = true).with_transform(remove_defaults);
    settings.into_generator().into_root_schema_for::<ConfigDocument>()
}

/// Returns the file's values, and those values with environment variable overrides applied.
fn read_layers<T: Serialize + Document>(path: Option<&Path>) -> Result<(T, T)> {
    merge_layers(path).map_err(redact_url_credentials)
}

/// Removes URL credentials from `error`. Parse errors quote the invalid value, which may contain a password.
fn redact_url_credentials(error: Error) -> Error {
    let message = format!("{error:#}");
    let userinfo_span = message.find("://").zip(message.rfind('@')).filter(|(scheme, host)| scheme < host);
    userinfo_span.map_or(error, |(scheme, host)| anyhow!("{}://…{}", &message[..scheme], &message[host..]))
}

fn merge_layers<T: Serialize + Document>(path: Option<&Path>) -> Result<(T, T)> {
    // Deserialize the file directly, because figment's errors have no line numbers.
    let from_file: T = path.map(|path| file::parse_text(path, &read_text(path)?)).transpose()?.unwrap_or_default();
    let figment = Figment::from(Serialized::defaults(&from_file)).merge(Env::prefixed(ENV_PREFIX).split("__"));
    let merged = figment
        .extract()
        .map_err(|error| anyhow!("{ENV_PREFIX}{}: {}", error.path.join("__").to_uppercase(), error.kind))?;
    Ok((from_file, merged))
}

/// Defaults to one directory per bootstrap port, so that proxies on one host do not share state.
fn resolve_state_dir(state_dir: Option<PathBuf>, bootstrap: SocketAddr, base_dir: &Path) -> PathBuf {
    state_dir.map_or_else(
        || get_default_state_dir().join(bootstrap.port().to_string()),
        |state_dir| base_dir.join(state_dir),
    )
}

/// The files' contents. `document` retains only the settings that require a restart.
struct ParsedFiles {
    document: ConfigDocument,
    quotas: FileQuotas,
    included_files: IncludedFiles,
}

impl ConfigSource {
    pub fn load_config(&self) -> Result<Config> {
        self.load_config_in_mode(LoadMode::Full)
    }

    pub fn load_config_in_mode(&self, load_mode: LoadMode) -> Result<Config> {
        self.build_config(self.parse_files(&mut FileSet::from_main_file(self.config.as_deref()))?, load_mode)
    }

    /// Also returns the files to watch, and their fingerprint from before they were read.
    pub fn load_watched_config(&self) -> (Result<Config>, FileSet, FileSetFingerprint) {
        let mut files = FileSet::from_main_file(self.config.as_deref());
        let result = self.parse_files(&mut files).and_then(|parsed| self.build_config(parsed, LoadMode::Full));
        (result, files.0, files.1)
    }

    /// Returns the quotas and the bootstrap addresses, without the checks and the secrets of the other settings.
    pub fn load_quotas(&self) -> Result<(FileQuotas, Vec<String>)> {
        let parsed = self.parse_files(&mut FileSet::from_main_file(self.config.as_deref()))?;
        let brokers = parsed.document.upstream.bootstrap.0;
        Ok((parsed.quotas, brokers.iter().map(|broker| broker.address.to_string()).collect()))
    }

    /// The source of the rules that are not in an included file.
    pub fn format_file_name(&self) -> String {
        self.config.as_ref().map_or("WEIR__QUOTA".into(), |path| path.display().to_string())
    }

    fn parse_files(&self, (files, fingerprint): &mut (FileSet, FileSetFingerprint)) -> Result<ParsedFiles> {
        let (from_file, mut document) = read_layers::<ConfigDocument>(self.config.as_deref())?;
        if !self.upstream.is_empty() {
            document.upstream.bootstrap =
                self.upstream.join(",").parse().map_err(|error| anyhow!("--upstream: {error}"))?;
        }
        let mut entries = Entries {
            main_file_name: self.format_file_name(),
            quotas: document.quota.take().or(from_file.quota).unwrap_or_default().0,
            tenants: document.tenant.take().or(from_file.tenant).unwrap_or_default().0,
        };
        let patterns = document.include.drain(..).map(|pattern| pattern.0).collect();
        let included_files = self.add_file_context(files.include_patterns(patterns, fingerprint).context("include"))?;
        for path in &included_files.paths {
            entries.add_file(path, read_text(path)?).map_err(redact_url_credentials)?;
        }
        let (window, mode, capacity) =
            (take(&mut document.window).0.0, take(&mut document.mode).0, take(&mut document.capacity));
        let Entries { main_file_name, quotas, tenants } = entries;
        let rules = quotas.into_rules(mode, &main_file_name)?;
        let (tenants, tenant_origins) =
            self.add_file_context(tenants::build_tenants(capacity, tenants, mode, &main_file_name))?;
        Ok(ParsedFiles { document, quotas: FileQuotas { rules, tenants, tenant_origins, window }, included_files })
    }

    fn build_config(&self, parsed: ParsedFiles, load_mode: LoadMode) -> Result<Config> {
        self.add_file_context(Config::from_parsed_files(parsed, get_base_dir(self.config.as_deref()), load_mode))
    }

    fn add_file_context<T>(&self, result: Result<T>) -> Result<T> {
        match &self.config {
            Some(path) => result.with_context(|| path.display().to_string()),
            None => result,
        }
    }
}

impl LoadMode {
    fn read_secret(self, path: &Path) -> Result<String> {
        if self == Self::Offline { Ok(String::new()) } else { file::read_secret(path) }
    }
}

impl Config {
    fn from_parsed_files(parsed: ParsedFiles, base_dir: &Path, load_mode: LoadMode) -> Result<Self> {
        let ParsedFiles { document, quotas, included_files } = parsed;
        let fingerprint = serde_json::to_string(&document)?;
        let ConfigDocument {
            state_dir,
            workers,
            upstream,
            listen,
            admin,
            identity,
            fleet,
            kafka_quota_calls,
            live_changes,
            usage,
            overload,
            ..
        } = document;
        ensure!(
            !upstream.bootstrap.0.is_empty(),
            "upstream.bootstrap is not set; pass --upstream HOST:PORT, or a --config file with \
             bootstrap = [\"kafka-1:9092\"] under [upstream]"
        );
        let fleet = fleet.map(|section| fleet::build_fleet_store(section, base_dir, load_mode)).transpose()?;
        let proxy = Settings {
            upstream_tls: security::build_upstream_tls(&upstream, base_dir)?,
            unknown_apis: if upstream.pass_unknown_apis { UnknownApiPolicy::Pass } else { UnknownApiPolicy::Hide },
            aws: security::build_aws_settings(&upstream, load_mode)?,
            signs_for_clients: upstream.iam.is_some(),
            password: security::load_password(&upstream, base_dir, load_mode)?,
            bootstrap_addresses: upstream.bootstrap.0.into_iter().map(|broker| broker.address).collect(),
            routing: routing::build_routing(&listen)?,
            listen: listen.bootstrap.0.0,
            listen_tls: listen.tls.map(|tls| security::build_listen_tls(&tls, base_dir)).transpose()?,
            proxy_protocol_from: listen.proxy_protocol_from.0.iter().map(|network| network.0).collect(),
            max_request_bytes: listen.max_request_size.0.0,
            identity: security::build_identity_policy(&identity)?,
            mapping_rules: identity
                .certificate_rules
                .as_deref()
                .map(str::parse)
                .transpose()
                .context("identity.certificate_rules")?,
            token_claim: identity.token_claim.unwrap_or_else(|| "sub".into()),
            resolves_by_reauthentication: identity.ask_by_reauthentication,
            quota_api_mode: kafka_quota_calls,
            overload_mode: overload.mode.0,
            state_dir: resolve_state_dir(state_dir, listen.bootstrap.0.0, base_dir),
        };
        let admin_address = admin.listen.0.0;
        routing::check_port_conflicts(&proxy, admin_address)?;
        security::check_credential_exposure(&proxy, listen.allow_plaintext_credentials)?;
        let get_cpu_limit = || thread::available_parallelism().map_or(1, usize::from);
        Ok(Self {
            proxy,
            quotas,
            included_files,
            fleet,
            allows_live_changes: live_changes.unwrap_or(true),
            usage_retention_days: usage.keep_days.map_or(DEFAULT_USAGE_RETENTION_DAYS, |days| days.0.0),
            worker_count: workers.map_or_else(get_cpu_limit, |count| count.0.0),
            admin_address,
            admin_key_pair: security::build_admin_key_pair(&admin, base_dir)?,
            fingerprint,
        })
    }
}

fn get_default_state_dir() -> PathBuf {
    let xdg_state_home = env::var_os("XDG_STATE_HOME").filter(|dir| !dir.is_empty()).map(PathBuf::from);
    xdg_state_home
        .or_else(|| Some(env::home_dir()?.join(".local/state")))
        .unwrap_or_else(|| "/var/lib".into())
        .join("weir")
}
