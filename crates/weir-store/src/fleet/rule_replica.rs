//! The fleet's live quotas: a hash with the latest version of each value, and a log of when each field was written.
//!
//! A removal is stored as a tombstone, a version with no value. Any proxy can therefore restore an emptied store from
//! its local copy, and a proxy with a stale copy cannot resurrect a removed value. [`crate::pruning`] deletes old tombstones.

use std::time::Duration;

use jiff::Timestamp;

use super::{COMMAND_TIMEOUT, FleetStore, QUOTAS_KEY, ValkeyConnection};
use crate::record::{DecodeError, StoredRow};
use crate::{ChangeRecord, FleetError};

/// A sorted set of the fields of [`QUOTAS_KEY`], scored by the Unix microseconds of their last write.
pub(super) const LOG_KEY: &str = "quota-log";
const READ_BATCH_SIZE: usize = 1000;
/// The number of log entries that a full snapshot reads at a time.
const LOG_PAGE_SIZE: u64 = 25_000;
/// The log score that marks a field for deletion. The documented ACL permits `ZREMRANGEBYSCORE` but not `ZREM`.
const DELETED_SCORE: i64 = -1;
/// Allows for an import of about 300,000 values.
const BULK_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct RuleReplica {
    connection: ValkeyConnection,
    /// The highest log score that has been applied. `None` until the whole hash has been compared with the local copy.
    last_read_score: Option<i64>,
    /// The score of a write since the last pull, or 0. A failover may lose a write that was acknowledged.
    written_score: i64,
    record_count: u64,
}

pub(crate) struct PullResult {
    pub changes: Vec<ChangeRecord>,
    /// True if `changes` has every record in the store that the filter retained.
    pub is_full_snapshot: bool,
    pub time: Timestamp,
    /// The argument for [`RuleReplica::commit_pull`].
    pub head_score: i64,
}

impl RuleReplica {
    pub fn new(fleet: &FleetStore) -> Self {
        Self { connection: ValkeyConnection::new(fleet), last_read_score: None, written_score: 0, record_count: 0 }
    }

    /// Reads the records written since the last committed pull. Unless [`Self::commit_pull`] follows, the next pull
    /// reads all records, as this one does if `needs_full_snapshot` is true. `filter_batch` can remove records.
    pub fn pull_changes(
        &mut self,
        needs_full_snapshot: bool,
        mut filter_batch: impl FnMut(&mut Vec<ChangeRecord>),
    ) -> Result<PullResult, FleetError> {
        let (last_read_score, written_score) = (self.last_read_score.take(), std::mem::take(&mut self.written_score));
        let [quotas_key, log_key] = self.format_keys()?;
        let (time, head_score) = (self.connection.read_time()?, self.read_head_score(&mut redis::pipe())?);
        let record_count = self.connection.send_query(redis::pipe().cmd("HLEN").arg(&quotas_key), COMMAND_TIMEOUT)?;
        // The count and the head score decrease only after a flush, an eviction, a failover, a restore or pruning.
        let has_shrunk = record_count < std::mem::replace(&mut self.record_count, record_count);
        let resume_score = last_read_score
            .filter(|score| written_score.max(*score) <= head_score && !has_shrunk && !needs_full_snapshot);
        let mut changes = Vec::new();
        if resume_score != Some(head_score) {
            let range = (resume_score.unwrap_or(0) + 1, head_score);
            for arguments in plan_log_reads(range, if resume_score.is_none() { record_count } else { 0 }) {
                let fields: Vec<Vec<u8>> = self
                    .connection
                    .send_query(redis::pipe().cmd("ZRANGEBYSCORE").arg((&log_key, arguments)), BULK_TIMEOUT)?;
                for fields in fields.chunks(READ_BATCH_SIZE) {
                    let mut batch = self.read_records(&quotas_key, fields)?;
                    filter_batch(&mut batch);
                    changes.append(&mut batch);
                }
            }
        }
        changes.sort_by_key(|record| record.version);
        changes.dedup();
        Ok(PullResult { changes, is_full_snapshot: resume_score.is_none(), time, head_score })
    }

    /// The number of records at the last pull, including tombstones.
    pub fn record_count(&self) -> u64 {
        self.record_count
    }

    pub fn commit_pull(&mut self, head_score: i64) {
        self.last_read_score = Some(head_score);
    }

    /// Writes the local records that the store is missing, and returns true if there were any and they were written.
    /// A read-only proxy relies on other proxies to do so.
    pub fn restore_records(&mut self, missing: &[ChangeRecord]) -> Result<bool, FleetError> {
        match self.write_records(missing, &[]) {
            Ok(true) if missing.is_empty() => {}
            Ok(true) => {
                tracing::info!(count = missing.len(), "restored missing live quotas to the fleet store");
                return Ok(true);
            }
            Err(error) if error.is_permission_denied() => {
                tracing::info!(
                    cause = error.to_string(),
                    "no permission to restore missing live quotas to the fleet store"
                );
            }
            result => {
                self.last_read_score = None;
                result?;
            }
        }
        Ok(false)
    }

    /// Writes `records` and deletes the layers of `pruned` in one transaction. Returns false, with nothing written, if
    /// the store has changed since the last pull.
    pub fn write_records(&mut self, records: &[ChangeRecord], pruned: &[ChangeRecord]) -> Result<bool, FleetError> {
        if records.is_empty() {
            return Ok(true);
        }
        let [quotas_key, log_key] = self.format_keys()?;
        let head_score = self.read_head_score(redis::pipe().cmd("UNWATCH").cmd("WATCH").arg(&log_key))?;
        if self.last_read_score != Some(head_score) {
            return Ok(false);
        }
        // Scores are timestamps, so they keep increasing after the store is emptied.
        let score = self.connection.read_time()?.as_microsecond().max(head_score + 1);
        let mut commands = redis::pipe();
        commands.cmd("MULTI");
        for row in records.iter().map(StoredRow::from) {
            let field = format_field(&row);
            commands.cmd("HSET").arg((&quotas_key, &field, serde_json::json!(row).to_string()));
            commands.cmd("ZADD").arg((&log_key, score, &field));
        }
        for field in pruned.iter().map(|record| format_field(&record.into())) {
            commands.cmd("HDEL").arg((&quotas_key, &field)).cmd("ZADD").arg((&log_key, DELETED_SCORE, &field));
        }
        if !pruned.is_empty() {
            commands.cmd("ZREMRANGEBYSCORE").arg((&log_key, DELETED_SCORE, DELETED_SCORE));
        }
        let timeout = if commands.len() > READ_BATCH_SIZE { BULK_TIMEOUT } else { COMMAND_TIMEOUT };
        let replies: Option<Vec<i64>> = self.connection.send_query(commands.cmd("EXEC"), timeout)?;
        self.written_score = if replies.is_some() { score } else { 0 };
        Ok(replies.is_some())
    }

    fn read_records(&mut self, quotas_key: &str, fields: &[Vec<u8>]) -> Result<Vec<ChangeRecord>, FleetError> {
        let values: Vec<Option<Vec<u8>>> =
            self.connection.send_query(redis::pipe().cmd("HMGET").arg((quotas_key, fields)), COMMAND_TIMEOUT)?;
        let log_error = |cause: &DecodeError| {
            tracing::warn!(cause = cause.to_string(), "ignoring an invalid quota in the fleet store")
        };
        Ok(values.iter().flatten().filter_map(|value| decode_record(value).inspect_err(log_error).ok()).collect())
    }

    fn format_keys(&mut self) -> Result<[String; 2], FleetError> {
        self.connection.format_colocated_keys([QUOTAS_KEY, LOG_KEY])
    }

    /// Sends `commands`, then reads the highest score in the log, which is 0 for an empty log.
    fn read_head_score(&mut self, commands: &mut redis::Pipeline) -> Result<i64, FleetError> {
        let [_, log_key] = self.format_keys()?;
        commands.cmd("ZREVRANGE").arg((log_key, 0, 0, "WITHSCORES"));
        let entries: Vec<(Vec<u8>, f64)> = self.connection.send_query(commands, COMMAND_TIMEOUT)?;
        Ok(entries.first().map_or(0, |(_, score)| *score as i64))
    }
}

/// Returns the arguments of each `ZRANGEBYSCORE`, for a range of scores that has about `entry_count` entries.
fn plan_log_reads((min_score, max_score): (i64, i64), entry_count: u64) -> Vec<Vec<String>> {
    let (range, last_page) = ([min_score, max_score].map(|score| score.to_string()), entry_count / LOG_PAGE_SIZE);
    if last_page == 0 {
        return vec![range.into()];
    }
    // A concurrent write or deletion moves the entries after it to lower offsets. Reading the pages from last to first
    // can therefore repeat an entry, but not skip one. The written entry itself is in the final read.
    let pages = (0..=last_page).rev().map(|page| {
        let count = if page == last_page { "-1".into() } else { LOG_PAGE_SIZE.to_string() };
        [&range[..], &["LIMIT".into(), (page * LOG_PAGE_SIZE).to_string(), count]].concat()
    });
    pages.chain([vec![(max_score + 1).to_string(), "+inf".into()]]).collect()
}

fn format_field(row: &StoredRow) -> String {
    serde_json::json!(row.to_layer_key()).to_string()
}

fn decode_record(value: &[u8]) -> Result<ChangeRecord, DecodeError> {
    let record = serde_json::from_slice::<StoredRow>(value)?.into_record()?;
    record.change.to_rule().map_or(Ok(()), |rule| rule.validate_fields())?;
    Ok(record)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn large_log_is_read_backwards_and_then_its_new_entries() {
        let plan_reads =
            |entry_count| Vec::from_iter(plan_log_reads((1, 9), entry_count).iter().map(|read| read.join(" ")));
        assert_eq!(plan_reads(24_999), ["1 9"]);
        assert_eq!(plan_reads(50_001), ["1 9 LIMIT 50000 -1", "1 9 LIMIT 25000 25000", "1 9 LIMIT 0 25000", "10 +inf"]);
    }
}
