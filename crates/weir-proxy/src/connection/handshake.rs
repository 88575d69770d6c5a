//! The last response that a client waits for before it can produce: the first one after its principal is known.
//!
//! An acks=0 producer counts a record as sent once it is in the socket. So whatever must delay or refuse that producer
//! without losing records does so here.

use std::time::{Duration, Instant};

use weir_quota::{ClientKey, Direction, Mode, QuotaSubject};
use weir_wire::ApiKey;

use super::account::Accounts;
use super::auth::SaslSession;
use super::context::ConnectionInfo;
use super::decision::Step;
use super::gate::ConnectionGate;
use super::throttle::is_heartbeat_api;
use crate::close::CloseReason;
use crate::cluster::write_debts::HandshakeOutcome;

/// ```text
/// New ─▶ Pending ─▶ Finished
///  └───────────────────▲
/// ```
#[derive(Default)]
pub(super) enum Handshake {
    #[default]
    New,
    Pending(Box<PendingHandshake>),
    Finished {
        outcome: HandshakeOutcome,
        is_consumer: bool,
    },
}

pub(super) struct PendingHandshake {
    client_id: Box<[u8]>,
    hold: Option<Hold>,
}

#[derive(Clone, Copy)]
struct Hold {
    started_at: Instant,
    metered_until: Instant,
    retry_at: Instant,
}

impl Handshake {
    /// Call for each request. One that is not part of a handshake finishes it, so its response is never delayed.
    #[inline(always)]
    pub fn record_request(
        &mut self,
        api: Option<ApiKey>,
        client_id: &[u8],
        principal: &str,
        info: &ConnectionInfo,
        now: Instant,
    ) {
        use ApiKey::*;
        if !matches!(self, Self::Finished { .. }) {
            if !matches!(api, Some(ApiVersions | SaslHandshake | SaslAuthenticate | Metadata)) {
                let client = ClientKey::new(principal, client_id);
                let outcome = HandshakeOutcome { client, finished_at: now, has_waited_for_leader: false };
                *self = Self::Finished { outcome, is_consumer: false };
            } else if matches!(self, Self::New) {
                *self = Self::Pending(Box::new(PendingHandshake { client_id: client_id.into(), hold: None }));
            }
        }
        if let Self::Finished { outcome, is_consumer: is_consumer @ false } = self
            && api.is_some_and(|api| matches!(api, Fetch | ShareFetch) || is_heartbeat_api(api))
        {
            *is_consumer = true;
            info.cluster.write_debts.record_consumer(outcome.client);
        }
    }

    pub fn is_pending(&self) -> bool {
        matches!(self, Self::Pending(_))
    }

    /// Call when a response is ready and the principal is known. Returns the step to take instead of sending
    /// it, and fails if the connection is refused.
    #[cold]
    pub fn hold_response(
        &mut self,
        accounts: &mut Accounts,
        gate: &mut ConnectionGate,
        session: Option<&SaslSession>,
        info: &ConnectionInfo,
        now: Instant,
    ) -> Result<Option<Step>, CloseReason> {
        let (Self::Pending(pending), cluster) = (&mut *self, &info.cluster) else { return Ok(None) };
        let PendingHandshake { client_id, hold } = &mut **pending;
        accounts.set_client_id(info, client_id, now)?;
        if let Some(step) = gate.check_handshake(accounts, client_id, session, info, now)? {
            return Ok(Some(step));
        }
        let user = accounts.principal();
        let client = ClientKey::new(user, client_id);
        let resolve_budget = || {
            let (subject, broker_ids) =
                (QuotaSubject::Client { user, client_id }, cluster.registry.get_charged_brokers(&info.route));
            cluster.quotas.resolve_budget(Mode::Enforce, Direction::Produce, subject, &broker_ids, now)
        };
        let is_bootstrap = info.route.broker_id.is_none();
        let delay =
            cluster.write_debts.find_delay(client, is_bootstrap, resolve_budget, cluster.quotas.generation(), now);

        if let Some(hold) = hold {
            let (account, wait) = (accounts.resolve_account(info, Direction::Produce, now), now - hold.metered_until);
            account.usage.add_wait(wait);
            account.usage.add_throttled_time(wait);
        }
        let started_at = hold.map_or(now, |hold| hold.started_at);
        if let Some(delay) = delay {
            let max_delays =
                [delay.may_be_consumer.then_some(MAX_CONSUMER_DELAY), session.map(SaslSession::max_login_delay)];
            let until = max_delays.into_iter().flatten().fold(delay.until, |until, max| until.min(started_at + max));
            if now < until {
                let retry_at = until.min(now + POLL_INTERVAL);
                let account = accounts.resolve_account(info, Direction::Produce, now);
                account.usage.record_throttle_cause(Mode::Enforce, delay.budget.get_binding_limit(now), retry_at);
                *hold = Some(Hold { started_at, metered_until: now, retry_at });
                return Ok(Some(Step::Hold));
            }
        }
        let outcome = HandshakeOutcome { client, finished_at: now, has_waited_for_leader: !is_bootstrap };
        *self = Self::Finished { outcome, is_consumer: false };
        Ok(None)
    }

    pub fn get_outcome(&self) -> Option<HandshakeOutcome> {
        if let Self::Finished { outcome, .. } = *self { Some(outcome) } else { None }
    }

    pub fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let Self::Pending(pending) = self else { return None };
        pending.hold.map(|hold| hold.retry_at).filter(|retry_at| now < *retry_at)
    }
}

/// Two handshakes fit in the broker's minimum session timeout of 6 s.
const MAX_CONSUMER_DELAY: Duration = Duration::from_secs(2);
/// How soon a held handshake notices a rule change or a forgiven debt.
const POLL_INTERVAL: Duration = Duration::from_millis(250);
