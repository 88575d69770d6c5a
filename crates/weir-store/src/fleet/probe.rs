//! Sends every kind of command that a proxy uses, for `weir doctor`.
//!
//! It changes only scratch keys, which expire. Writes to real keys are queued in a transaction that is made to abort:
//! the store checks their permissions, their slots, its role and its memory, and executes none of them.

use redis::{ErrorKind, Pipeline, Value, pipe};

use super::rule_replica::LOG_KEY;
use super::status_exchange::INDEX_KEY;
use super::usage_pages::{MARKER_KEY_PREFIX, PAGES_KEY, ROLLUP_LOCK_KEY};
use super::{COMMAND_TIMEOUT, FleetStore, QUOTAS_KEY, ValkeyConnection};
use crate::FleetError;

const SCRATCH_TTL_SECONDS: u32 = 5;
/// Enough to reach every shard of a small cluster.
const DEMAND_KEY_COUNT: usize = 64;
/// A hash field and a set member that no proxy uses.
const UNUSED_FIELD: &str = "doctor";

pub struct ProbeReport {
    pub is_cluster: bool,
    /// True for a sidecar's login, which may not write quota keys. It is not expected to manage usage either.
    pub is_quota_read_only: bool,
    /// True if the store is in cluster mode and the login may not follow a slot that is being migrated.
    pub is_asking_denied: bool,
    /// True if the login may not publish the proxy's status, which only the fleet view needs.
    pub is_status_denied: bool,
    /// Each operation that failed, as a verb phrase, with the cause.
    pub failures: Vec<(&'static str, FleetError)>,
}

struct Probe {
    connection: ValkeyConnection,
    /// Makes the scratch keys unique, so that concurrent probes are independent.
    nonce: u64,
}

/// Fails if the store is unreachable, or rejects the login or its access to demand counters.
pub fn probe_store(fleet: &FleetStore) -> Result<ProbeReport, FleetError> {
    let mut probe = Probe { connection: ValkeyConnection::new(fleet), nonce: getrandom::u64().unwrap_or_default() };
    probe.exchange_demand()?;
    let is_cluster = probe.connection.is_cluster()?;
    let scratch_key = probe.connection.format_key(probe.format_scratch_name("quota"));
    let is_quota_read_only = probe.is_denied(pipe().cmd("SET").arg((scratch_key, "", "EX", SCRATCH_TTL_SECONDS)));
    let is_asking_denied = is_cluster && probe.is_denied(pipe().cmd("ASKING"));
    let mut results = vec![("read live quotas", probe.read_quotas()), ("upload usage", probe.upload_usage())];
    let status_result = probe.publish_status();
    let is_status_denied = status_result.as_ref().is_err_and(FleetError::is_permission_denied);
    results.extend((!is_status_denied).then_some(("publish its status", status_result)));
    if !is_quota_read_only {
        results.extend([("change live quotas", probe.write_quotas()), ("report usage", probe.manage_usage())]);
    }
    let failures = results.into_iter().filter_map(|(operation, result)| Some((operation, result.err()?))).collect();
    Ok(ProbeReport { is_cluster, is_quota_read_only, is_asking_denied, is_status_denied, failures })
}

impl Probe {
    fn exchange_demand(&mut self) -> Result<(), FleetError> {
        self.connection.read_time()?;
        let mut commands = pipe();
        for index in 0..DEMAND_KEY_COUNT {
            let key = self.connection.format_key(self.format_scratch_name(&format!("demand:{index}")));
            commands.cmd("SET").arg((&key, "", "EX", SCRATCH_TTL_SECONDS)).cmd("GET").arg(&key);
            commands.cmd("BITFIELD").arg((&key, "INCRBY", "i64", 0, 1)).cmd("EXPIRE").arg((&key, SCRATCH_TTL_SECONDS));
        }
        self.send_commands(&commands)
    }

    fn read_quotas(&mut self) -> Result<(), FleetError> {
        let [quotas_key, log_key] = self.connection.format_colocated_keys([QUOTAS_KEY, LOG_KEY])?;
        let mut commands = pipe();
        commands.cmd("HLEN").arg(&quotas_key).cmd("HMGET").arg((&quotas_key, UNUSED_FIELD));
        self.send_commands(commands.cmd("ZREVRANGE").arg((&log_key, 0, 0)).cmd("ZRANGEBYSCORE").arg((&log_key, -1, -1)))
    }

    fn write_quotas(&mut self) -> Result<(), FleetError> {
        let names = [QUOTAS_KEY, LOG_KEY, &self.format_scratch_name("quota")];
        let [quotas_key, log_key, scratch_key] = self.connection.format_colocated_keys(names)?;
        let mut commands = self.begin_aborted_transaction(&scratch_key)?;
        commands.cmd("HSET").arg((&quotas_key, UNUSED_FIELD, "")).cmd("HDEL").arg((&quotas_key, UNUSED_FIELD));
        commands.cmd("ZADD").arg((&log_key, -1, UNUSED_FIELD)).cmd("ZREMRANGEBYSCORE").arg((&log_key, -1, -1));
        self.finish_aborted_transaction(&mut commands)
    }

    fn upload_usage(&mut self) -> Result<(), FleetError> {
        let names = [PAGES_KEY, &self.format_scratch_name(MARKER_KEY_PREFIX)];
        let [pages_key, scratch_key] = self.connection.format_colocated_keys(names)?;
        let mut commands = self.begin_aborted_transaction(&scratch_key)?;
        self.finish_aborted_transaction(commands.cmd("HSETNX").arg((pages_key, UNUSED_FIELD, "")))
    }

    fn publish_status(&mut self) -> Result<(), FleetError> {
        let status_key = self.connection.format_key(self.format_scratch_name("status"));
        let mut commands = pipe();
        commands.cmd("SET").arg((status_key, "", "EX", SCRATCH_TTL_SECONDS));
        // With XX, ZADD adds no member.
        self.send_commands(commands.cmd("ZADD").arg((self.connection.format_key(INDEX_KEY), "XX", -1, UNUSED_FIELD)))
    }

    fn manage_usage(&mut self) -> Result<(), FleetError> {
        let names = [PAGES_KEY, &self.format_scratch_name(ROLLUP_LOCK_KEY)];
        let [pages_key, scratch_key] = self.connection.format_colocated_keys(names)?;
        self.send_commands(pipe().cmd("HKEYS").arg(&pages_key).cmd("HMGET").arg((&pages_key, UNUSED_FIELD)))?;
        let mut commands = self.begin_aborted_transaction(&scratch_key)?;
        self.finish_aborted_transaction(commands.cmd("HDEL").arg((pages_key, UNUSED_FIELD)))
    }

    /// Watches and then modifies `scratch_key`. Returns a pipeline that starts with `MULTI`.
    fn begin_aborted_transaction(&mut self, scratch_key: &str) -> Result<Pipeline, FleetError> {
        self.send_commands(pipe().cmd("UNWATCH").cmd("WATCH").arg(scratch_key).cmd("GET").arg(scratch_key))?;
        self.send_commands(pipe().cmd("SET").arg((scratch_key, "", "EX", SCRATCH_TTL_SECONDS)))?;
        Ok(pipe().cmd("MULTI").clone())
    }

    fn finish_aborted_transaction(&mut self, commands: &mut Pipeline) -> Result<(), FleetError> {
        match self.connection.send_query(commands.cmd("EXEC"), COMMAND_TIMEOUT)? {
            Value::Nil => Ok(()),
            _ => {
                Err(self.connection.wrap_error((ErrorKind::UnexpectedReturnType, "EXEC ignored a modified WATCH key")))
            }
        }
    }

    fn is_denied(&mut self, commands: &Pipeline) -> bool {
        matches!(self.send_commands(commands), Err(FleetError::Valkey { cause, .. }) if cause.code() == Some("NOPERM"))
    }

    fn send_commands(&mut self, commands: &Pipeline) -> Result<(), FleetError> {
        self.connection.send_pipeline(commands, COMMAND_TIMEOUT).map(drop)
    }

    fn format_scratch_name(&self, prefix: &str) -> String {
        format!("{prefix}:doctor-{}", self.nonce)
    }
}
