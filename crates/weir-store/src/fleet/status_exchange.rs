//! Each proxy's latest status, for the fleet view.
//!
//! A proxy sets `status:SECRET` once a second, and scores its secret in `status-index` with the store's time. The index
//! keeps a proxy that has lost the store listed after its member record has expired.
//!
//! A sidecar's user may write these keys, but can neither read nor list them, nor remove an index entry. A proxy's id is
//! a hash of its secret, so a sidecar that knows the id cannot address the proxy's entry.

use std::collections::HashMap;
use std::fmt;
use std::time::{Duration, Instant};

use data_encoding::HEXLOWER;
use redis::{ErrorKind, FromRedisValue};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use super::members::read_members;
use super::{COMMAND_TIMEOUT, FleetStore, MemberRecord, ValkeyConnection};
use crate::FleetError;

pub(super) const INDEX_KEY: &str = "status-index";
/// How long a proxy that has neither stopped nor reported remains listed.
const RETENTION: Duration = Duration::from_mins(5);
const MAX_READ_ENTRIES: usize = 10_000;
/// The length of a secret and of a proxy id, before hex encoding.
const SECRET_BYTES: usize = 16;

pub struct StatusExchange {
    connection: ValkeyConnection,
    member: MemberRecord,
    started_at: Instant,
}

/// Addresses the status of one process.
#[derive(Clone, Default, PartialEq)]
pub struct StatusSecret(String);

/// The first line of a status value, in JSON. The payload follows it.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
struct Header {
    name: String,
    version: String,
    uptime_ms: u64,
}

#[derive(Debug, PartialEq)]
pub struct MemberReport {
    pub member: MemberRecord,
    /// `None` if the member has published no status.
    pub status: Option<PublishedStatus>,
}

#[derive(Debug, PartialEq)]
pub struct PublishedStatus {
    pub age: Duration,
    /// Empty if the proxy has stopped.
    pub payload: Vec<u8>,
    uptime: Duration,
}

impl StatusSecret {
    pub(super) fn generate_random() -> Self {
        let mut bytes = [0; SECRET_BYTES];
        getrandom::fill(&mut bytes).expect("every HashMap has been seeded from the same source");
        Self(HEXLOWER.encode(&bytes))
    }

    pub(super) fn to_proxy_id(&self) -> String {
        HEXLOWER.encode(&Sha256::digest(&self.0)[..SECRET_BYTES])
    }
}

impl fmt::Debug for StatusSecret {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("<redacted>")
    }
}

impl PublishedStatus {
    /// A status is published every second. One that is older than this is stale.
    pub const MAX_AGE: Duration = Duration::from_secs(3);
}

impl StatusExchange {
    pub fn new(fleet: &FleetStore, member: MemberRecord) -> Self {
        Self { connection: ValkeyConnection::new(fleet), member, started_at: Instant::now() }
    }

    /// An empty `payload` announces that this proxy has stopped.
    pub fn publish_status(&mut self, payload: &[u8]) -> Result<(), FleetError> {
        let now_ms = self.connection.read_time()?.as_millisecond();
        let MemberRecord { name, version, status_secret, .. } = self.member.clone();
        let header = Header { name, version, uptime_ms: self.started_at.elapsed().as_millis() as u64 };
        let value = [format!("{}\n", serde_json::json!(header)).as_bytes(), payload].concat();
        let mut commands = redis::pipe();
        commands.cmd("SET").arg((self.format_status_key(&status_secret), value, "EX", RETENTION.as_secs()));
        commands.cmd("ZADD").arg((self.connection.format_key(INDEX_KEY), now_ms, status_secret.0));
        self.connection.send_pipeline(&commands, COMMAND_TIMEOUT).map(drop)
    }

    /// Removes the proxies whose status has expired from the index. A sidecar's user is denied.
    pub fn prune_index(&mut self) -> Result<(), FleetError> {
        let cutoff_ms = (self.connection.read_time()? - RETENTION).as_millisecond();
        let arguments = (self.connection.format_key(INDEX_KEY), "-inf", cutoff_ms);
        self.connection.send_pipeline(redis::pipe().cmd("ZREMRANGEBYSCORE").arg(arguments), COMMAND_TIMEOUT).map(drop)
    }

    /// Returns the current members and the proxies that have published a status recently, in no particular order.
    pub fn read_reports(&mut self) -> Result<Vec<MemberReport>, FleetError> {
        let arguments = (self.connection.format_key(INDEX_KEY), 0, MAX_READ_ENTRIES - 1, "WITHSCORES");
        let index: Vec<(Vec<u8>, f64)> =
            self.connection.send_query(redis::pipe().cmd("ZREVRANGE").arg(arguments), COMMAND_TIMEOUT)?;
        let now_ms = self.connection.read_time()?.as_millisecond() as f64;
        let get_age = |time_ms: f64| Duration::from_millis((now_ms - time_ms) as u64);
        // Otherwise a sidecar could hide running proxies, by adding entries that sort before theirs.
        if index.get(MAX_READ_ENTRIES - 1).is_some_and(|(_, time_ms)| get_age(*time_ms) <= PublishedStatus::MAX_AGE) {
            let detail = format!("{INDEX_KEY} has at least {MAX_READ_ENTRIES} current entries");
            return Err(self.connection.wrap_error((ErrorKind::UnexpectedReturnType, "too many statuses", detail)));
        }
        let index = index
            .into_iter()
            .filter_map(|(secret, time_ms)| Some((StatusSecret(String::from_utf8(secret).ok()?), get_age(time_ms))));
        let index = Vec::from_iter(index.filter(|(_, age)| *age < RETENTION));

        let mut commands = redis::pipe();
        index.iter().for_each(|(secret, _)| _ = commands.get(self.format_status_key(secret)));
        let values = self.connection.send_pipeline(&commands, COMMAND_TIMEOUT)?;
        let mut members = read_members(&mut self.connection, COMMAND_TIMEOUT)?;
        let mut reports = Vec::new();
        for ((secret, age), value) in index.into_iter().zip(values) {
            let Some((header, payload)) = Vec::from_redis_value(value).ok().and_then(split_value) else { continue };
            let Header { name, version, uptime_ms } = header;
            let id = secret.to_proxy_id();
            // Any sidecar can write a member record with this id, so the header's values take precedence.
            let record = members.remove(&id).unwrap_or_default();
            let member = MemberRecord { id, name, version, ..record };
            let status = PublishedStatus { age, payload, uptime: Duration::from_millis(uptime_ms) };
            reports.push(MemberReport { member, status: Some(status) });
        }
        reports.extend(members.into_values().map(|member| MemberReport { member, status: None }));
        mark_restarted_proxies(&mut reports);
        Ok(reports)
    }

    fn format_status_key(&self, secret: &StatusSecret) -> String {
        self.connection.format_key(format_args!("status:{}", secret.0))
    }
}

fn split_value(mut value: Vec<u8>) -> Option<(Header, Vec<u8>)> {
    let payload = value.split_off(value.iter().position(|byte| *byte == b'\n')? + 1);
    Some((serde_json::from_slice(&value).ok()?, payload))
}

/// Marks a proxy as stopped if another with its name has started since its last status. That status must be
/// stale, because a sidecar can claim any name.
fn mark_restarted_proxies(reports: &mut [MemberReport]) {
    let mut start_ages = HashMap::new();
    for MemberReport { member, status } in reports.iter() {
        if let Some(start_age) = status.as_ref().map(|status| status.age.saturating_add(status.uptime)) {
            let min_age = start_ages.entry(member.name.clone()).or_insert(start_age);
            *min_age = start_age.min(*min_age);
        }
    }
    for MemberReport { member, status } in reports {
        if let Some(status) =
            status.as_mut().filter(|status| status.age > PublishedStatus::MAX_AGE.max(start_ages[&member.name]))
        {
            status.payload = Vec::new();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_later_process_with_the_same_name_replaces_a_proxy() {
        let rows = [
            ("killed", 20, 100),
            ("killed", 0, 15),
            ("twin", 20, 100),
            ("twin", 0, 100),
            ("other", 20, 1),
            ("running", 1, 100),
            ("running", 0, 0),
        ];
        let mut reports = rows.map(|(name, age, uptime)| {
            let [age, uptime] = [age, uptime].map(Duration::from_secs);
            let member = MemberRecord { name: name.into(), ..MemberRecord::default() };
            MemberReport { member, status: Some(PublishedStatus { age, payload: vec![1], uptime }) }
        });
        mark_restarted_proxies(&mut reports);
        assert_eq!(
            reports.map(|report| report.status.unwrap().payload.is_empty()),
            [true, false, false, false, false, false, false]
        );
    }
}
