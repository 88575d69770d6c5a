//! Finds the `blocked` and `max_connections` rules that refuse a client, and reports refusals.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_meter::{UNIDENTIFIED_USER, UsageRecorder};
use weir_quota::{ConnectionPermit, Direction, Limit, Mode, QuotaSubject, Rule};

use crate::close::CloseReason;
use crate::cluster::ClusterContext;

/// What is known about the client of a connection.
#[derive(Clone, Copy)]
pub(crate) struct ClientNames<'a> {
    pub address: IpAddr,
    /// `None` before a login.
    pub user: Option<&'a str>,
    /// `None` before the first request.
    pub client_id: Option<&'a [u8]>,
}

impl<'a> ClientNames<'a> {
    pub fn to_subject(self) -> Option<QuotaSubject<'a>> {
        Some(QuotaSubject::Client { user: self.user?, client_id: self.client_id? })
    }

    /// Returns a rule that blocks the client whatever its unknown names are.
    pub fn find_blocking_rule(self, mode: Mode, cluster: &ClusterContext) -> Option<Arc<Rule>> {
        let quotas = &cluster.quotas;
        quotas.block_generation()?;
        quotas.find_blocking_rule(mode, QuotaSubject::Address(self.address)).or_else(|| match self.to_subject() {
            Some(subject) => quotas.find_blocking_rule(mode, subject),
            None => quotas.find_blocking_rule_for_all_users(mode, self.client_id?),
        })
    }

    /// Meters one connection that `rule` closes or refuses, and returns its close reason.
    #[cold]
    pub fn record_block(self, rule: Arc<Rule>, cluster: &ClusterContext, now: Instant) -> CloseReason {
        let limit: Arc<dyn Limit> = rule;
        // The connection's last Produce requests may be refused too.
        self.get_recorder(Direction::Produce, cluster).record_throttle_cause(Mode::Enforce, &limit, now + REPORT_TIME);
        self.get_recorder(Direction::Other, cluster).add_refused_connection(&limit, now + REPORT_TIME, now);
        CloseReason::Blocked(format!("{self} is blocked by weir's rule {limit}"))
    }

    /// Counts a connection against `max_connections` until the permit is dropped. It is the address's limit if the other
    /// names are unknown.
    pub fn acquire_connection_permit(
        self,
        cluster: &ClusterContext,
        now: Instant,
    ) -> Result<ConnectionPermit, CloseReason> {
        let permit =
            cluster.quotas.acquire_connection_permit(self.to_subject().unwrap_or(QuotaSubject::Address(self.address)));
        let permit = permit.map_err(|rule| self.record_refusal(&(rule as Arc<dyn Limit>), cluster, now))?;
        if let Some(rule) = permit.exceeded_shadow_rule.clone() {
            self.record_shadow_violation(&(rule as Arc<dyn Limit>), REPORT_TIME, cluster, now);
        }
        Ok(permit)
    }

    /// Meters one connection that exceeds `limit`, and returns its close reason.
    #[cold]
    pub fn record_refusal(self, limit: &Arc<dyn Limit>, cluster: &ClusterContext, now: Instant) -> CloseReason {
        self.get_recorder(Direction::Other, cluster).add_refused_connection(limit, now + REPORT_TIME, now);
        CloseReason::ConnectionQuotaExceeded(limit.to_string())
    }

    /// Reports a shadow rule that would have closed or refused the connection.
    pub fn record_shadow_block(self, cluster: &ClusterContext, now: Instant) {
        if let Some(rule) = self.find_blocking_rule(Mode::Shadow, cluster) {
            self.record_shadow_violation(&(rule as Arc<dyn Limit>), REPORT_TIME, cluster, now);
        }
    }

    /// Records that a shadow `limit` would have delayed or closed a connection.
    pub fn record_shadow_violation(
        self,
        limit: &Arc<dyn Limit>,
        delay: Duration,
        cluster: &ClusterContext,
        now: Instant,
    ) {
        tracing::debug!(limit = limit.to_string(), "a connection would have been held or closed");
        cluster.meter.health.shadow_connections.inc();
        let usage = self.get_recorder(Direction::Other, cluster);
        if usage.record_throttle_cause(Mode::Shadow, limit, now + delay) {
            tracing::info!(limit = limit.to_string(), name = self.to_string(), "a client would have been throttled");
        }
        usage.add_shadow_wait(delay);
    }

    pub(super) fn get_recorder(self, direction: Direction, cluster: &ClusterContext) -> UsageRecorder {
        let Some(client_id) = self.client_id else { return cluster.meter.get_unidentified_recorder(self.address) };
        let tenant = self.to_subject().and_then(|subject| cluster.quotas.find_tenant(subject)).unwrap_or_default();
        cluster.meter.get_client_recorder(direction, self.user.unwrap_or(UNIDENTIFIED_USER), client_id, &tenant)
    }
}

impl std::fmt::Display for ClientNames<'_> {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        let Some(client_id) = self.client_id else { return write!(formatter, "address {}", self.address) };
        let client_id = String::from_utf8_lossy(&client_id[..client_id.len().min(weir_meter::MAX_NAME_BYTES)]);
        write!(formatter, "client.id {client_id:?}")?;
        self.user.map_or(Ok(()), |user| write!(formatter, " of user {user:?}"))
    }
}

/// The delay that one refusal causes. Clients reconnect about this often.
const REPORT_TIME: Duration = Duration::from_secs(1);
