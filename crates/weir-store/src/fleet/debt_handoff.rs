//! Exchanges debts between proxies. An indebted client may reconnect to any proxy, so every proxy imports every debt.
//! An imported debt has no effect on a proxy that the client does not use.
//!
//! A proxy that exits appends the debts of its own clients to the [`DebtLog`], where they accumulate. If its store user
//! may write quotas, it also publishes a snapshot of all its buckets, which is the only form that older proxies read.

mod debt_log;
mod forgiveness_log;

use std::time::{Duration, Instant};

use debt_log::DebtLog;
use forgiveness_log::ForgivenessLog;
use jiff::Timestamp;
use weir_quota::{BucketId, Debt, Quotas};

use super::{COMMAND_TIMEOUT, FleetStore, ValkeyConnection};
use crate::FleetError;
use crate::debt_snapshot::DebtSnapshot;

/// A sorted set of snapshots, scored by Unix microseconds.
const SNAPSHOTS_KEY: &str = "quota-debts";
/// Long enough for a replacement proxy that starts after its predecessor has exited.
const RETENTION: Duration = Duration::from_secs(600);

pub(crate) struct DebtHandoff {
    connection: ValkeyConnection,
    last_read_score: i64,
    debt_log: DebtLog,
    forgiveness_log: ForgivenessLog,
}

impl DebtHandoff {
    /// `saved_at` is the local time of the debts that this process loaded from its state directory, or else its start.
    pub fn new(fleet: &FleetStore, saved_at: Timestamp) -> Self {
        let (connection, forgiveness_log) = (ValkeyConnection::new(fleet), ForgivenessLog::new(saved_at));
        Self { connection, last_read_score: 0, debt_log: DebtLog::default(), forgiveness_log }
    }

    pub fn publish_own_debts(&mut self, debts: &[(BucketId, Debt)]) -> Result<(), FleetError> {
        debt_log::append_entry(&mut self.connection, debts)
    }

    pub fn publish_snapshot(&mut self, debts: &[(BucketId, Debt)]) -> Result<(), FleetError> {
        let (key, now) = (self.connection.format_key(SNAPSHOTS_KEY), self.connection.read_time()?);
        let snapshot = serde_json::json!(DebtSnapshot::new(debts, now)).to_string();
        let mut commands = redis::pipe();
        commands.cmd("ZADD").arg((&key, now.as_microsecond(), snapshot));
        commands.cmd("ZREMRANGEBYSCORE").arg((&key, 0, (now - RETENTION).as_microsecond()));
        commands.cmd("EXPIRE").arg((&key, RETENTION.as_secs()));
        self.connection.send_pipeline(&commands, COMMAND_TIMEOUT).map(drop)
    }

    /// Makes the other proxies forgive `budget_ids`. [`Self::import_debts`] retries a failure, unless it is a denial.
    pub fn publish_forgiveness(&mut self, budget_ids: &[BucketId]) -> Result<(), FleetError> {
        budget_ids.iter().for_each(|id| self.debt_log.remove_budget(*id));
        self.forgiveness_log.publish_entries(&mut self.connection, budget_ids)
    }

    /// Applies what other proxies have forgiven and published since the previous call.
    pub fn import_debts(&mut self, quotas: &Quotas) -> Result<(), FleetError> {
        // A failure to write must not prevent the reads, which a full or read-only store still serves.
        _ = self.publish_forgiveness(&[]);
        for budget_id in self.forgiveness_log.read_entries(&mut self.connection)? {
            self.debt_log.remove_budget(budget_id);
            quotas.buckets().forgive_debts(budget_id, Instant::now());
        }
        let is_forgiven = |id, incurred_at| self.forgiveness_log.is_forgiven(id, incurred_at);
        for (id, debt) in self.debt_log.read_entries(&mut self.connection, is_forgiven)? {
            quotas.import_debt(id, debt, Instant::now());
        }

        let range = (self.connection.format_key(SNAPSHOTS_KEY), self.last_read_score + 1, "+inf", "WITHSCORES");
        let entries: Vec<(Vec<u8>, f64)> =
            self.connection.send_query(redis::pipe().cmd("ZRANGEBYSCORE").arg(range), COMMAND_TIMEOUT)?;
        for (entry, score) in entries {
            if let Ok(snapshot) = serde_json::from_slice::<DebtSnapshot>(&entry) {
                snapshot.apply_snapshot(quotas, is_forgiven, self.connection.read_time()?);
            }
            self.last_read_score = (score as i64).min(i64::MAX - 1);
        }
        Ok(())
    }
}
