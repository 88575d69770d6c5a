//! The disk guard's report, and the lease of the one proxy that polls the brokers to produce it.
//!
//! Both keys are strings that match the ACL pattern `quota*`, so that a sidecar's user can read them but cannot publish
//! a false report.

use redis::FromRedisValue;
use weir_overload::disk::{DiskReport, SAMPLE_TTL};

use super::{COMMAND_TIMEOUT, FleetStore, ValkeyConnection};
use crate::FleetError;

const LEASE_KEY: &str = "quota-disk:poller";
const REPORT_KEY: &str = "quota-disk:report";
/// Several times the interval between renewals.
const LEASE_TTL_SECONDS: u64 = 15;

pub struct DiskExchange {
    connection: ValkeyConnection,
    proxy_id: String,
    /// False once the store has denied a write to [`LEASE_KEY`].
    can_hold_lease: bool,
}

impl DiskExchange {
    pub fn new(fleet: &FleetStore) -> Self {
        let proxy_id = format!("{:016x}", getrandom::u64().unwrap_or_else(|_| std::process::id().into()));
        Self { connection: ValkeyConnection::new(fleet), proxy_id, can_hold_lease: true }
    }

    /// Takes or renews the lease, and returns true if this proxy holds it. If the lease expires between the read and
    /// the renewal, two proxies poll once, which is harmless.
    pub fn acquire_lease(&mut self) -> Result<bool, FleetError> {
        if !self.can_hold_lease {
            return Ok(false);
        }
        let (key, mut commands) = (self.connection.format_key(LEASE_KEY), redis::pipe());
        commands.cmd("SET").arg((&key, &self.proxy_id, "NX", "EX", LEASE_TTL_SECONDS)).get(&key);
        let result = self.connection.send_query(&commands, COMMAND_TIMEOUT);
        self.can_hold_lease = !result.as_ref().is_err_and(FleetError::is_permission_denied);
        let holder: Option<Vec<u8>> = if self.can_hold_lease { result? } else { None };
        let is_holder = holder.as_deref() == Some(self.proxy_id.as_bytes());
        if is_holder {
            self.connection
                .send_pipeline(redis::pipe().cmd("EXPIRE").arg((&key, LEASE_TTL_SECONDS)), COMMAND_TIMEOUT)?;
        }
        Ok(is_holder)
    }

    pub fn publish_report(&mut self, report: &DiskReport) -> Result<(), FleetError> {
        let (key, value) = (self.connection.format_key(REPORT_KEY), serde_json::json!(report).to_string());
        let mut commands = redis::pipe();
        self.connection
            .send_pipeline(commands.cmd("SET").arg((key, value, "EX", SAMPLE_TTL.as_secs())), COMMAND_TIMEOUT)?;
        Ok(())
    }

    /// Returns `None` if there is no readable report.
    pub fn read_report(&mut self) -> Result<Option<DiskReport>, FleetError> {
        let key = self.connection.format_key(REPORT_KEY);
        let reply = self.connection.send_query(redis::pipe().get(key), COMMAND_TIMEOUT)?;
        Ok(Vec::<u8>::from_redis_value(reply).ok().and_then(|json| serde_json::from_slice(&json).ok()))
    }
}

#[cfg(test)]
mod tests {
    use weir_overload::disk::{DirectoryReport, TopicLimit};

    use super::*;
    use crate::fake_valkey::FakeValkey;

    #[test]
    fn report_matches_golden_value() {
        const LOG: &str = concat!(
            "SET\tweir:v1:quota-disk:report\t",
            r#"{"directories":[{"broker_id":1,"growth_bytes":-2,"is_filling":true,"path":"","seconds_until_full":3,"#,
            r#""total_bytes":5,"usable_bytes":4}],"limits":[{"broker_id":1,"path":"","rate":6,"topic":"logs"}]}"#,
            "\tEX\t300\n"
        );
        let directory = DirectoryReport {
            broker_id: 1,
            path: String::new(),
            total_bytes: 5,
            usable_bytes: 4,
            growth_bytes: -2,
            seconds_until_full: Some(3),
            is_filling: true,
        };
        let limit = TopicLimit { topic: "logs".into(), rate: 6, broker_id: 1, path: String::new() };
        let report = DiskReport { directories: vec![directory], limits: vec![limit] };
        let read_report = |log: &str| DiskExchange::new(&FakeValkey::start(log).fleet).read_report().unwrap();
        assert_eq!([LOG, "", &LOG.replace('[', "")].map(read_report), [Some(report.clone()), None, None]);

        let valkey = FakeValkey::start("");
        DiskExchange::new(&valkey.fleet).publish_report(&report).unwrap();
        assert_eq!(read_report(&valkey.format_log()), Some(report));
    }
}
