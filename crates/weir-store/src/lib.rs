//! Persistent and shared state: live quotas and usage in SQLite, debts in a JSON file, and a fleet's state in Valkey.
//!
//! Any call may block on the disk or the network. The crate spawns no threads: the binary schedules all periodic work.

mod attribution;
mod change_options;
mod change_planner;
mod common_records;
mod database;
mod debt_snapshot;
mod debts;
mod error;
#[cfg(test)]
mod fake_valkey;
mod file_history;
mod file_rules;
mod fleet;
#[cfg(test)]
mod golden_tests;
mod key_layers;
mod layers;
mod live_tenants;
mod local_records;
mod pages;
mod pruning;
mod record;
mod reduction;
mod rule_replicator;
mod rule_state;
mod rule_store;
mod schedule;
mod share_file;
mod sqlite;
mod token_log;
mod tokens;
mod usage;

pub use attribution::Attribution;
pub use change_options::{ChangeError, ChangeOptions, ChangeResult};
pub use change_planner::RuleValidator;
pub use debts::{DebtStore, Forgiveness};
pub use error::{FleetError, LocalChange, StoreError, UsageError};
pub use file_history::{
    CAPACITY_KEY_PREFIX, FileChange, FileDifference, FileHistory, MEMBER_KEY, SettingId, SettingValue, visit_settings,
};
pub use file_rules::{FileQuotas, FileRule, Origin};
pub use fleet::{
    AdmissionError, ClusterClaim, ClusterIdentity, DemandCounters, Disagreement, DiskExchange, FleetConfigError,
    FleetStore, MEMBER_ATTRIBUTES, MemberRecord, MemberRegistry, MemberReport, PasswordSource, ProbeReport,
    PublishedStatus, StatusExchange, probe_store,
};
pub use layers::{Drift, RuleSource, SourcedRule};
pub use live_tenants::{ResolvedTenants, TenantRule};
pub use pages::get_usage_resolution;
pub use record::{ChangeContext, ChangeRecord};
pub use reduction::Reduction;
pub use rule_store::{ChangeOutcome, ChangePreview, RuleStore};
pub use schedule::{Schedule, ScheduleError};
pub use share_file::ShareFile;
pub use token_log::{Role, TokenClaims, TokenEvent, TokenRecord, TokenState};
pub use tokens::{TokenError, TokenStore};
pub use usage::{BoundaryPolicy, ReportCoverage, UsageHistory, UsageReader};
