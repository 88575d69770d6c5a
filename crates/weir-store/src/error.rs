//! Storage errors. Each message includes its cause, because most are logged or sent to a client as one line.

use std::path::PathBuf;
use std::{fmt, io};

use redis::RedisError;

use crate::AdmissionError;

/// Bounds the text of a Valkey error reply in logs and API responses.
const MAX_CAUSE_CHARS: usize = 300;

/// A failure to open the state directory, or to read or change live quotas.
#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("cannot use the state directory {0:?}: {1}; set state_dir to a writable directory")]
    StateDirectory(PathBuf, io::Error),
    #[error("another weir is using the state directory {0:?}; each process needs a separate state_dir")]
    DirectoryLocked(PathBuf),
    #[error("{0:?} is damaged: {1}; restore it from a backup, or remove it to start without its data")]
    Corrupt(PathBuf, String),
    #[error("{0:?} has schema version {1}, which requires a newer version of weir")]
    UnsupportedSchema(PathBuf, usize),
    #[error("cannot use {0:?}, so nothing was changed: {1}")]
    Sqlite(PathBuf, rusqlite::Error),
    #[error("cannot use the fleet's store, so nothing was changed: {0}")]
    Fleet(FleetError),
    #[error("the fleet's store did not confirm the change, which may still take effect: {0}")]
    Unconfirmed(FleetError),
}

/// Why a change is in effect only on the proxy that received it.
#[derive(Debug)]
pub enum LocalChange {
    Unreplicated(FleetError),
    Unsaved(PathBuf, rusqlite::Error),
}

impl fmt::Display for LocalChange {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("This change is local to this proxy")?;
        match self {
            Self::Unreplicated(cause) if cause.is_permission_denied() => {
                write!(formatter, ", whose user may not write it to the fleet's store: {cause}")
            }
            Self::Unreplicated(cause) => write!(formatter, ", and replicates when the fleet's store returns: {cause}"),
            Self::Unsaved(path, cause) => {
                write!(formatter, ", and a restart loses it until {path:?} can be written: {cause}")
            }
        }
    }
}

/// A failed operation on the fleet store.
#[derive(Debug, thiserror::Error)]
pub enum FleetError {
    #[error("{address}: {}", describe_cause(.cause))]
    Valkey { address: String, cause: RedisError },
    #[error("cannot get the fleet store's password: {0}")]
    Credentials(Box<dyn std::error::Error + Send + Sync>),
    #[error("the Sentinel at {address} monitors no primary named {name:?}; check fleet.sentinel_primary")]
    UnknownPrimary { address: String, name: String },
    #[error("{address} is not in cluster mode; fleet.url may list several hosts only for a cluster or for Sentinels")]
    NotInCluster { address: String },
    #[error("Valkey transaction aborted: the connection was replaced after WATCH")]
    WatchLost,
    /// The text of the error that the last synchronization failed with.
    #[error("{0}")]
    Unavailable(String),
    #[error("Valkey transaction aborted: watched key {key} was modified")]
    TransactionAborted { key: String },
    #[error("concurrent quota changes by other proxies aborted all {attempt_count} attempts")]
    WriteContention { attempt_count: usize },
    #[error("the fleet store's demand counters are below this proxy's reported demand, so the store has lost data")]
    DemandLost,
    #[error("this proxy's usage rollup lock has expired")]
    RollupLockExpired,
    /// Nothing was sent to the store.
    #[error(transparent)]
    NotAdmitted(Box<AdmissionError>),
}

impl FleetError {
    /// Whether the fleet store's ACL forbids the command, so that a retry cannot succeed.
    pub fn is_permission_denied(&self) -> bool {
        matches!(self, Self::Valkey { cause, .. } if cause.code() == Some("NOPERM"))
    }
}

/// A failure to read or write usage pages.
#[derive(Debug, thiserror::Error)]
pub enum UsageError {
    #[error("cannot use {0:?}: {1}")]
    Sqlite(PathBuf, rusqlite::Error),
    #[error(transparent)]
    Fleet(#[from] FleetError),
    #[error("a concurrent rollup replaced usage pages during the read; try again")]
    ConcurrentRollup,
}

fn describe_cause(cause: &RedisError) -> String {
    if cause.is_timeout() { "timed out".into() } else { cause.to_string().chars().take(MAX_CAUSE_CHARS).collect() }
}
