//! The creations and revocations of named tokens, as a set that only grows.
//!
//! Copies are merged by union, so a stale copy cannot undo a revocation. An entry is deleted only long after its token
//! has expired, when the token is invalid with or without it.

use std::collections::BTreeMap;

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// How long an expired token remains listed.
const RETENTION_SECONDS: i64 = 30 * 86_400;
const REVOCATION_SUFFIX: &str = ":revoked";

/// Each role includes the ones before it.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, strum::Display, strum::EnumString,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Role {
    Viewer,
    Operator,
    Admin,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenClaims {
    pub name: String,
    pub role: Role,
    pub tenant: Option<String>,
}

/// A creation or a revocation.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub struct TokenEvent {
    pub claims: TokenClaims,
    pub author: String,
    /// In Unix seconds.
    pub at: i64,
}

#[derive(Debug, Clone, PartialEq)]
pub struct TokenRecord {
    /// The token's SHA-256, in hex.
    pub digest: String,
    /// In Unix seconds.
    pub expires_at: Option<i64>,
    pub creation: TokenEvent,
    pub revocation: Option<TokenEvent>,
    pub state: TokenState,
}

#[derive(Debug, Clone, Copy, PartialEq, strum::Display)]
#[strum(serialize_all = "lowercase")]
pub enum TokenState {
    Active,
    Expired,
    Revoked,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct LogEntry {
    /// The token's expiry, in Unix seconds.
    pub expires_at: Option<i64>,
    /// `None` on a sidecar, whose store user may not read names.
    pub event: Option<TokenEvent>,
}

/// The id of a creation is the token's digest. The id of its revocation also has [`REVOCATION_SUFFIX`].
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct TokenLog(pub BTreeMap<String, LogEntry>);

impl TokenLog {
    /// Returns the state and the expiry of the token with `digest`, if it was ever created.
    pub fn find_state(&self, digest: &str, now: Timestamp) -> Option<(TokenState, Option<i64>)> {
        let expires_at = self.0.get(digest)?.expires_at;
        let state = match self.0.contains_key(&format_revocation_id(digest)) {
            true => TokenState::Revoked,
            false if expires_at.is_some_and(|expires_at| expires_at <= now.as_second()) => TokenState::Expired,
            false => TokenState::Active,
        };
        Some((state, expires_at))
    }

    pub fn list_records(&self, now: Timestamp) -> Vec<TokenRecord> {
        let creations = self.0.iter().filter(|(id, _)| !id.ends_with(REVOCATION_SUFFIX));
        let records = creations.filter_map(|(digest, entry)| {
            let (state, expires_at) = self.find_state(digest, now)?;
            let revocation = self.0.get(&format_revocation_id(digest)).and_then(|entry| entry.event.clone());
            Some(TokenRecord { digest: digest.clone(), expires_at, creation: entry.event.clone()?, revocation, state })
        });
        records.collect()
    }

    pub fn has_event(&self, id: &str) -> bool {
        self.0.get(id).is_some_and(|entry| entry.event.is_some())
    }

    /// Adds the entries of `other`, and then deletes those past their retention.
    pub fn merge_entries(&mut self, other: Self, now: Timestamp) {
        for (id, entry) in other.0 {
            if !self.has_event(&id) {
                self.0.insert(id, entry);
            }
        }
        let horizon = compute_retention_horizon(now);
        self.0.retain(|_, entry| entry.expires_at.is_none_or(|expires_at| expires_at > horizon));
    }
}

pub(crate) fn format_revocation_id(digest: &str) -> String {
    format!("{digest}{REVOCATION_SUFFIX}")
}

/// Entries of tokens that expired at or before the returned Unix second are deleted.
pub(crate) fn compute_retention_horizon(now: Timestamp) -> i64 {
    now.as_second() - RETENTION_SECONDS
}

#[cfg(test)]
mod tests {
    use super::*;

    fn build_log(ids: &[&str], expires_at: Option<i64>) -> TokenLog {
        TokenLog(ids.iter().map(|id| (id.to_string(), LogEntry { expires_at, event: None })).collect())
    }

    fn get_state(log: &TokenLog, seconds: i64) -> Option<TokenState> {
        log.find_state("a", Timestamp::from_second(seconds).unwrap()).map(|(state, _)| state)
    }

    #[test]
    fn revocation_wins_in_either_merge_order_and_is_never_pruned() {
        for ids in [["a", "a:revoked"], ["a:revoked", "a"]] {
            let mut log = build_log(&ids[..1], None);
            log.merge_entries(build_log(&ids[1..], None), Timestamp::MAX);
            log.merge_entries(build_log(&["a"], None), Timestamp::MAX);
            assert_eq!(get_state(&log, 0), Some(TokenState::Revoked));
        }
    }

    #[test]
    fn expired_token_is_pruned_after_retention_and_not_merged_again() {
        let mut log = build_log(&["a"], Some(100));
        assert_eq!(
            [99, 100].map(|seconds| get_state(&log, seconds).unwrap()),
            [TokenState::Active, TokenState::Expired]
        );
        for (seconds, expected) in [(99, Some(TokenState::Expired)), (100, None)] {
            let now = Timestamp::from_second(RETENTION_SECONDS + seconds).unwrap();
            log.merge_entries(build_log(&["a"], Some(100)), now);
            assert_eq!(get_state(&log, now.as_second()), expected);
        }
    }
}
