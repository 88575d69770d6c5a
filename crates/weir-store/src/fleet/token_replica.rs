//! The fleet's copy of the [`TokenLog`].
//!
//! A sidecar's user can read keys that match `quota*` and write none of them. It can therefore verify a token, but can
//! neither add one nor read the names, tenants and authors in [`EVENTS_KEY`].

use std::collections::HashMap;

use jiff::Timestamp;

use super::{COMMAND_TIMEOUT, FleetStore, ValkeyConnection};
use crate::FleetError;
use crate::token_log::{LogEntry, TokenLog, compute_retention_horizon};

/// A sorted set of entry ids, scored by the token's expiry in Unix seconds, or [`NO_EXPIRY_SCORE`].
const IDS_KEY: &str = "quota-token-ids";
/// A random number that each write replaces, so that a poll is one `GET`.
const REVISION_KEY: &str = "quota-token-revision";
/// A hash from entry id to its event, in JSON.
const EVENTS_KEY: &str = "token-events";
const NO_EXPIRY_SCORE: i64 = 0;

pub(crate) struct TokenReplica {
    connection: ValkeyConnection,
    /// The revision that the local log was last compared with. The inner `None` is an empty store.
    synced_revision: Option<Option<Vec<u8>>>,
    /// True if the store has refused to return events.
    is_restricted: bool,
}

impl TokenReplica {
    pub fn new(fleet: &FleetStore) -> Self {
        Self { connection: ValkeyConnection::new(fleet), synced_revision: None, is_restricted: false }
    }

    pub fn is_restricted(&self) -> bool {
        self.is_restricted
    }

    /// Makes the next exchange compare every entry.
    pub fn reset_revision(&mut self) {
        self.synced_revision = None;
    }

    /// Passes the entries that `local` lacks to `import`, and then writes those that the store lacks.
    pub fn exchange_entries(
        &mut self,
        local: &TokenLog,
        now: Timestamp,
        import: impl FnOnce(TokenLog),
    ) -> Result<(), FleetError> {
        let synced_revision = self.synced_revision.take();
        let [ids_key, revision_key, _] = self.format_keys()?;
        let revision = self.connection.send_query(redis::pipe().get(revision_key), COMMAND_TIMEOUT)?;
        if synced_revision.as_ref() != Some(&revision) {
            let range = (ids_key, "-inf", "+inf", "WITHSCORES");
            let scores: Vec<(String, f64)> =
                self.connection.send_query(redis::pipe().cmd("ZRANGEBYSCORE").arg(range), COMMAND_TIMEOUT)?;
            let expiries: HashMap<_, _> = scores
                .into_iter()
                .map(|(id, score)| (id, Some(score as i64).filter(|score| *score != NO_EXPIRY_SCORE)))
                .collect();
            let is_outdated = |expiry: &Option<i64>| expiry.is_some_and(|at| at <= compute_retention_horizon(now));
            let (outdated, current): (Vec<_>, Vec<_>) = expiries.iter().partition(|(_, expiry)| is_outdated(expiry));
            import(self.read_entries(current.into_iter().filter(|(id, _)| !local.has_event(id)).collect())?);

            let missing = local.0.iter().filter(|(id, entry)| {
                !expiries.contains_key(*id) && entry.event.is_some() && !is_outdated(&entry.expires_at)
            });
            let missing = TokenLog(missing.map(|(id, entry)| (id.clone(), entry.clone())).collect());
            // After a write, the next exchange compares every entry again, because a failover may lose the write.
            if !missing.0.is_empty() || (!outdated.is_empty() && !self.is_restricted) {
                match self.write_entries(&missing, &Vec::from_iter(outdated.into_iter().map(|(id, _)| id)), now) {
                    Err(error) if error.is_permission_denied() => self.is_restricted = true,
                    result => return result,
                }
            }
        }
        self.synced_revision = Some(revision);
        Ok(())
    }

    /// Adds `added` and deletes `outdated_ids`, which are past their retention, in one transaction.
    pub fn write_entries(
        &mut self,
        added: &TokenLog,
        outdated_ids: &[&String],
        now: Timestamp,
    ) -> Result<(), FleetError> {
        self.reset_revision();
        let ([ids_key, revision_key, events_key], mut commands) = (self.format_keys()?, redis::pipe());
        commands.cmd("MULTI");
        for (id, LogEntry { expires_at, event }) in &added.0 {
            commands.cmd("ZADD").arg((&ids_key, expires_at.unwrap_or(NO_EXPIRY_SCORE), id));
            commands.cmd("HSET").arg((&events_key, id, serde_json::json!(event).to_string()));
        }
        if !outdated_ids.is_empty() {
            commands.cmd("ZREMRANGEBYSCORE").arg((&ids_key, NO_EXPIRY_SCORE + 1, compute_retention_horizon(now)));
            commands.cmd("HDEL").arg((&events_key, outdated_ids));
        }
        commands.set(revision_key, getrandom::u64().unwrap_or(now.as_nanosecond() as u64));
        self.connection.send_pipeline(commands.cmd("EXEC"), COMMAND_TIMEOUT).map(drop)
    }

    fn read_entries(&mut self, expiries: Vec<(&String, &Option<i64>)>) -> Result<TokenLog, FleetError> {
        let mut events: Vec<Option<Vec<u8>>> = Vec::new();
        if !expiries.is_empty() {
            let ([.., events_key], ids) = (self.format_keys()?, Vec::from_iter(expiries.iter().map(|(id, _)| *id)));
            let result = self.connection.send_query(redis::pipe().cmd("HMGET").arg((events_key, ids)), COMMAND_TIMEOUT);
            self.is_restricted = result.as_ref().is_err_and(FleetError::is_permission_denied);
            if !self.is_restricted {
                events = result?;
            }
        }
        let mut events = events.into_iter().map(|json| serde_json::from_slice(&json?).ok());
        let entries = expiries
            .into_iter()
            .map(|(id, expires_at)| (id.clone(), LogEntry { expires_at: *expires_at, event: events.next().flatten() }));
        Ok(TokenLog(entries.collect()))
    }

    fn format_keys(&mut self) -> Result<[String; 3], FleetError> {
        self.connection.format_colocated_keys([IDS_KEY, REVISION_KEY, EVENTS_KEY])
    }
}
