//! The proxies in a fleet, and how many of them share each version and config digest.
//!
//! In each 5 s period of the store's clock, a proxy increments the period's member count and writes its record at the
//! index that this returns. It also increments one counter for its config digest and one for its version. Its work is
//! independent of the fleet size, and every key expires. The keys are strings that match the ACL pattern `demand:*`,
//! because a sidecar's user can neither scan keys nor write a hash.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use redis::{FromRedisValue, Pipeline, Value};
use serde::{Deserialize, Serialize};

use super::disagreement::{Disagreement, DisagreementTracker};
use super::status_exchange::StatusSecret;
use super::{COMMAND_TIMEOUT, FleetStore, ValkeyConnection};
use crate::FleetError;

const PERIOD_SECONDS: i64 = 5;
const KEY_TTL_SECONDS: i64 = 3 * PERIOD_SECONDS;
/// [`MemberRegistry::list_members`] reads at most this many records from each period.
const MAX_LISTED_MEMBERS: u64 = 10_000;
const LIST_TIMEOUT: Duration = Duration::from_secs(5);
/// What must be equal across a fleet, as key components and metric label values.
pub const MEMBER_ATTRIBUTES: [&str; 2] = ["config", "version"];

/// Field names are JSON keys. Unknown keys are ignored and missing ones have defaults, so a release can add fields.
#[derive(Debug, Clone, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct MemberRecord {
    /// Random for each process, because names may collide.
    pub id: String,
    /// The host name and the bootstrap port.
    pub name: String,
    pub version: String,
    pub config_digest: String,
    /// The [`Disagreement::age`] of the config, as this member has observed it.
    pub config_disagreement_seconds: u64,
    /// What `id` is derived from. Empty in the record of another process.
    #[serde(skip)]
    pub status_secret: StatusSecret,
}

impl MemberRecord {
    /// Generates an id for this process.
    pub fn new(name: String, version: String) -> Self {
        let status_secret = StatusSecret::generate_random();
        Self { id: status_secret.to_proxy_id(), name, version, status_secret, ..Self::default() }
    }
}

pub struct MemberRegistry {
    connection: ValkeyConnection,
    record: MemberRecord,
    /// The period in which `record` was last published.
    last_period: Option<i64>,
    /// In the order of [`MEMBER_ATTRIBUTES`].
    trackers: [DisagreementTracker; 2],
}

impl MemberRegistry {
    pub fn new(fleet: &FleetStore, record: MemberRecord) -> Self {
        Self { connection: ValkeyConnection::new(fleet), record, last_period: None, trackers: Default::default() }
    }

    /// Returns the members that have published a record in the last 5 to 10 s, sorted by name.
    pub fn list_members(fleet: &FleetStore) -> Result<Vec<MemberRecord>, FleetError> {
        let mut members = Vec::from_iter(read_members(&mut ValkeyConnection::new(fleet), LIST_TIMEOUT)?.into_values());
        members.sort_by(|left, right| left.name.cmp(&right.name));
        Ok(members)
    }

    /// Publishes this proxy's record, at most once per period. Returns the disagreements in the previous period, in
    /// the order of [`MEMBER_ATTRIBUTES`], if this proxy was counted in it.
    pub fn publish_record(
        &mut self,
        config_digest: &str,
        now: Instant,
    ) -> Result<Option<[Disagreement; 2]>, FleetError> {
        let period = read_period(&mut self.connection)?;
        // Set before the write, so that a lost reply does not count this proxy twice.
        let disagreements = match self.last_period.replace(period) {
            Some(last_period) if last_period == period => return Ok(None),
            Some(last_period) if last_period == period - 1 => Some(self.measure_disagreements(last_period, now)?),
            _ => None,
        };
        if self.record.config_digest != config_digest {
            self.record.config_digest = config_digest.into();
            (self.record.config_disagreement_seconds, self.trackers[0]) = Default::default();
        }
        let (prefix, mut commands) = (format_prefix(&self.connection, period), redis::pipe());
        // The total is incremented last and read first, so that a concurrent read finds no false disagreement.
        for key in self.format_counter_keys(&prefix).into_iter().rev() {
            commands.cmd("BITFIELD").arg((&key, "INCRBY", "i64", 0, 1)).cmd("EXPIRE").arg((&key, KEY_TTL_SECONDS));
        }
        let replies = self.connection.send_pipeline(&commands, COMMAND_TIMEOUT)?;
        let index = replies.iter().nth_back(1).map_or(0, decode_count);
        let arguments =
            (format!("{prefix}:{index}"), serde_json::json!(self.record).to_string(), "EX", KEY_TTL_SECONDS);
        self.connection.send_pipeline(redis::pipe().cmd("SET").arg(arguments), COMMAND_TIMEOUT)?;
        Ok(disagreements)
    }

    fn measure_disagreements(&mut self, period: i64, now: Instant) -> Result<[Disagreement; 2], FleetError> {
        let mut commands = redis::pipe();
        for key in self.format_counter_keys(&format_prefix(&self.connection, period)) {
            queue_read(&mut commands, key);
        }
        let replies = self.connection.send_pipeline(&commands, COMMAND_TIMEOUT)?;
        let get_count = |index: usize| replies.get(index).map_or(0, decode_count);
        let disagreements =
            [0, 1].map(|index| self.trackers[index].record_counts(get_count(index + 1), get_count(0), now));
        self.record.config_disagreement_seconds = disagreements[0].age.as_secs();
        Ok(disagreements)
    }

    /// The counter of all members, then those of the members that equal this one in each of [`MEMBER_ATTRIBUTES`].
    fn format_counter_keys(&self, prefix: &str) -> [String; 3] {
        let MemberRecord { config_digest, version, .. } = &self.record;
        [format!("{prefix}:count"), format!("{prefix}:config:{config_digest}"), format!("{prefix}:version:{version}")]
    }
}

/// Returns the records of the current and the previous period, by id.
pub(super) fn read_members(
    connection: &mut ValkeyConnection,
    timeout: Duration,
) -> Result<HashMap<String, MemberRecord>, FleetError> {
    let (current_period, mut members) = (read_period(connection)?, HashMap::new());
    for period in [current_period - 1, current_period] {
        let (prefix, mut commands) = (format_prefix(connection, period), redis::pipe());
        let count =
            connection.send_query(queue_read(&mut redis::pipe(), format!("{prefix}:count")), COMMAND_TIMEOUT)?;
        (1..=decode_count(&count).clamp(1, MAX_LISTED_MEMBERS))
            .for_each(|index| _ = commands.get(format!("{prefix}:{index}")));
        let records = connection.send_pipeline(&commands, timeout)?.into_iter().filter_map(decode_record);
        members.extend(records.map(|record| (record.id.clone(), record)));
    }
    Ok(members)
}

fn read_period(connection: &mut ValkeyConnection) -> Result<i64, FleetError> {
    Ok(connection.read_time()?.as_second() / PERIOD_SECONDS)
}

fn format_prefix(connection: &ValkeyConnection, period: i64) -> String {
    connection.format_key(format_args!("demand:members:{period}"))
}

fn queue_read(commands: &mut Pipeline, counter_key: String) -> &mut Pipeline {
    commands.cmd("BITFIELD").arg((counter_key, "GET", "i64", 0))
}

fn decode_count(reply: &Value) -> u64 {
    <[u64; 1]>::from_redis_value_ref(reply).map_or(0, |[count]| count)
}

fn decode_record(reply: Value) -> Option<MemberRecord> {
    serde_json::from_slice(&Vec::<u8>::from_redis_value(reply).ok()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn record_decodes_with_unknown_and_missing_fields() {
        let decode_text = |text: &str| decode_record(Value::BulkString(text.into()));
        let expected = MemberRecord { name: "node-1:19092".into(), ..MemberRecord::default() };
        assert_eq!(decode_text(r#"{"name":"node-1:19092","health":{"connections":3}}"#), Some(expected));
        assert_eq!([decode_text("{"), decode_record(Value::Nil)], [None, None]);
    }
}
