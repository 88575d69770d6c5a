//! Admits, delays or refuses a new connection under its client's `blocked` and `connection_creation_rate` rules.

use std::iter::once;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use tokio::sync::OwnedSemaphorePermit;
use weir_quota::{Admit, Budget, Direction, Key, Mode, Waiter};

use super::ClientNames;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::cluster::routing::Route;

pub(crate) struct ConnectionAdmission {
    waiter: Waiter,
    /// The enforced budget, and the generation of the rules that it was resolved under.
    budget: Option<(Budget, u64)>,
    hold: Option<Hold>,
}

struct Hold {
    started_at: Instant,
    metered_until: Instant,
    _permit: OwnedSemaphorePermit,
}

#[derive(Clone, Copy)]
pub(crate) struct AdmissionTimeout {
    /// The admission also has its own maximum.
    pub max_delay: Duration,
    /// The client has sent an acks=0 write, which a refusal would lose. It is admitted into debt instead, unless it is
    /// blocked.
    pub has_unacknowledged_write: bool,
}

impl AdmissionTimeout {
    pub fn new(max_delay: Duration) -> Self {
        Self { max_delay, has_unacknowledged_write: false }
    }
}

impl ConnectionAdmission {
    /// `waker` is woken when the connection reaches the head of its bucket's queue.
    pub fn new(waker: Waker) -> Self {
        Self { waiter: Waiter::new(waker), budget: None, hold: None }
    }

    /// Returns when to call again, or `None` if the connection may continue. It has then been charged, if both `route`
    /// and all of `client` are known.
    pub fn poll_admission(
        &mut self,
        client: ClientNames,
        route: Option<&Route>,
        timeout: AdmissionTimeout,
        cluster: &ClusterContext,
        now: Instant,
    ) -> Result<Option<Instant>, CloseReason> {
        if let Some(rule) = client.find_blocking_rule(Mode::Enforce, cluster) {
            self.waiter.leave_queue();
            // During the delay, a client that has no handshake would send more writes.
            let delay = if timeout.has_unacknowledged_write { Duration::ZERO } else { REFUSAL_DELAY };
            let deadline = self.hold_connection(delay.min(timeout.max_delay), cluster, now);
            return deadline.map(Some).ok_or_else(|| client.record_block(rule, cluster, now));
        }
        let Some((subject, route)) = client.to_subject().zip(route) else { return Ok(None) };
        let resolve_budget = |mode| {
            let (keys, broker_ids) = (once(Key::ConnectionCreationRate), cluster.registry.get_charged_brokers(route));
            cluster.quotas.resolve_budget_for_keys(keys, mode, Direction::Other, subject, &broker_ids, now)
        };
        let generation = cluster.quotas.generation();
        let cached = self.budget.take().filter(|(_, resolved_under)| *resolved_under == generation);
        if let Some(budget) = cached.map(|(budget, _)| budget).or_else(|| resolve_budget(Mode::Enforce))
            && let Some(retry_at) = self.admit_to_budget(&budget, client, timeout, cluster, now)?
        {
            self.budget = Some((budget, generation));
            return Ok(Some(retry_at));
        }
        client.record_shadow_block(cluster, now);
        if let Some(budget) = resolve_budget(Mode::Shadow)
            && let Some(delay) = budget.charge_shadow(0, now)
        {
            client.record_shadow_violation(budget.get_binding_limit(now), delay, cluster, now);
        }
        Ok(None)
    }

    fn admit_to_budget(
        &mut self,
        budget: &Budget,
        client: ClientNames,
        timeout: AdmissionTimeout,
        cluster: &ClusterContext,
        now: Instant,
    ) -> Result<Option<Instant>, CloseReason> {
        let usage = client.get_recorder(Direction::Other, cluster);
        if let Some(hold) = &mut self.hold {
            let wait = now - std::mem::replace(&mut hold.metered_until, now);
            usage.add_wait(wait);
            usage.add_throttled_interval(now - wait..now);
        }
        let retry_at = match budget.admit_request(0, &mut self.waiter, now) {
            Admit::Now(_) => return Ok(None),
            Admit::At(retry_at) => retry_at.min(now + POLL_INTERVAL),
            Admit::WhenWoken => now + POLL_INTERVAL,
        };
        let limit = budget.get_binding_limit(now);
        usage.record_throttle_cause(Mode::Enforce, limit, retry_at);
        match self.hold_connection(timeout.max_delay.min(MAX_DELAY), cluster, now) {
            Some(deadline) => Ok(Some(deadline.min(retry_at))),
            None if timeout.has_unacknowledged_write => {
                drop(budget.force_admit(0, now));
                Ok(None)
            }
            None => Err(client.record_refusal(limit, cluster, now)),
        }
    }

    /// Returns the end of the hold, or `None` if it has ended or too many connections are being held.
    fn hold_connection(&mut self, max_delay: Duration, cluster: &ClusterContext, now: Instant) -> Option<Instant> {
        if self.hold.is_none() {
            let permit = Arc::clone(&cluster.limits.hold_permits).try_acquire_owned().ok()?;
            self.hold = Some(Hold { started_at: now, metered_until: now, _permit: permit });
        }
        Some(self.hold.as_ref()?.started_at + max_delay).filter(|deadline| now < *deadline)
    }
}

/// Slows a client that reconnects without a backoff.
const REFUSAL_DELAY: Duration = Duration::from_millis(500);
/// Shorter than the 10 s for which librdkafka, franz-go and kafka-go wait for a handshake.
const MAX_DELAY: Duration = Duration::from_secs(8);
/// How soon a held connection notices that its client has closed.
const POLL_INTERVAL: Duration = Duration::from_secs(1);
