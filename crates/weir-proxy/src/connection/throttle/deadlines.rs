//! How long each kind of request may be held. These are pure functions of the request and its timing.

use std::time::{Duration, Instant};

use weir_quota::Direction;
use weir_wire::ApiKey;
use weir_wire::fetch::{FetchKind, FetchPrefix};
use weir_wire::produce::RetryPolicy;

use crate::connection::auth::SaslSession;

#[derive(Clone, Copy)]
pub(in crate::connection) struct RequestTiming<'a> {
    /// The estimated time at which the client sent the request, and so started its timeout.
    pub sent_at: Instant,
    /// `now` if the request has not been held.
    pub held_since: Instant,
    pub carries_heartbeats: bool,
    pub session: Option<&'a SaslSession>,
    pub now: Instant,
}

#[derive(Clone, Copy)]
pub(in crate::connection) struct ProduceDeadlines {
    /// The longest wait for quota, from the time that the request was sent.
    pub hold_timeout: Duration,
    /// The request stops waiting for quota at this time.
    pub hold_deadline: Instant,
    /// After this time the client may have timed out and retried, so forwarding could write a duplicate.
    pub forward_deadline: Instant,
}

/// What holding a join would delay.
#[derive(Clone, Copy)]
pub(in crate::connection) enum JoinHold {
    /// Only its sender: the rebalance starts when the JoinGroup arrives.
    BeforeRebalance { rebalance_timeout: Duration },
    /// Only its sender, under a protocol in which members join by a heartbeat.
    Heartbeat,
    /// Possibly the whole group.
    InRebalance,
    /// The same, but the member keeps joining without completing a rebalance.
    Repeated,
}

impl RequestTiming<'_> {
    /// For a Produce request that expects a response within `timeout`, and that a quota applies to.
    pub fn compute_produce_deadlines(self, timeout: Option<Duration>) -> ProduceDeadlines {
        let (mut hold_timeout, margin) = split_produce_timeout(timeout);
        let mut forward_deadline = self.sent_at + hold_timeout + margin / 2;
        if self.carries_heartbeats {
            hold_timeout = hold_timeout.min(MAX_PRODUCE_HOLD_WITH_HEARTBEATS);
        }
        if let Some(session) = self.session.filter(|_| self.sent_at < self.now) {
            forward_deadline = forward_deadline.min(session.forward_deadline);
        }
        ProduceDeadlines {
            hold_timeout,
            hold_deadline: self.cap_by_session(self.sent_at + hold_timeout),
            forward_deadline,
        }
    }

    /// For the same request when no quota applies at its start. A topic later in its body may still hold it.
    pub fn compute_unlimited_produce_deadline(self, timeout: Option<Duration>) -> Instant {
        self.sent_at + split_produce_timeout(timeout).0
    }

    /// An acks=0 write has no timeout, so only the end of the SASL session interrupts its wait.
    pub fn compute_unacknowledged_deadline(self) -> Option<Instant> {
        self.session.map(|session| session.hold_deadline).filter(|deadline| self.now < *deadline)
    }

    /// Whether the request was sent in time for a SASL session in which it can wait no longer. Later requests do not
    /// qualify, or a client could bypass its quota by never re-authenticating.
    pub fn has_reached_session_deadline(self) -> bool {
        self.session.is_some_and(|session| (self.sent_at..=self.now).contains(&session.hold_deadline))
    }

    /// `None` if the request must wait indefinitely, because every possible response to it carries records.
    pub fn compute_fetch_deadline(self, prefix: FetchPrefix, is_blocking_next_request: bool) -> Option<Instant> {
        let max_hold = match prefix.kind {
            FetchKind::Share { supports_zero_max_bytes: false, .. } => None,
            _ if is_blocking_next_request => Some(MIN_FETCH_HOLD),
            FetchKind::Share { .. } => Some(MAX_FETCH_HOLD),
            FetchKind::InSession => Some(MAX_SESSION_FETCH_HOLD),
            FetchKind::Sessionless { needs_long_poll: true } => {
                Some((prefix.max_wait + LONG_POLL_MARGIN).max(MIN_FETCH_HOLD))
            }
            _ => Some(prefix.max_wait.clamp(MIN_FETCH_HOLD, MAX_FETCH_HOLD)),
        };
        let session_deadline = self.session.map(|session| match prefix.kind {
            FetchKind::Share { .. } => session.hold_deadline,
            _ => session.hold_deadline.max(self.held_since + MIN_FETCH_HOLD),
        });
        max_hold.map(|max_hold| self.held_since + max_hold).into_iter().chain(session_deadline).min()
    }

    /// For a fetch whose topics are all waiting for a grant. If the client `has_other_topics`, it waits no longer than
    /// it would for topics without records.
    pub fn compute_blocked_fetch_deadline(
        self,
        prefix: FetchPrefix,
        is_blocking_next_request: bool,
        has_other_topics: bool,
    ) -> Instant {
        let max_hold = if has_other_topics {
            prefix.max_wait.clamp(MIN_FETCH_HOLD, MAX_FETCH_HOLD)
        } else {
            MAX_SESSION_FETCH_HOLD
        };
        let deadline = self.held_since + max_hold;
        self.compute_fetch_deadline(prefix, is_blocking_next_request).map_or(deadline, |other| other.min(deadline))
    }

    /// For a request that carries no records.
    pub fn compute_control_deadline(self, api: Option<ApiKey>) -> Instant {
        use ApiKey::*;
        let deadline = match api {
            Some(api) if is_heartbeat_api(api) || matches!(api, FindCoordinator | SyncGroup | LeaveGroup) => {
                self.sent_at + MAX_MEMBERSHIP_HOLD
            }
            // After a reconnect, offset requests may precede the first heartbeat.
            _ if self.carries_heartbeats || matches!(api, Some(OffsetCommit | OffsetFetch)) => {
                self.sent_at + MAX_HEARTBEAT_DELAY
            }
            _ => self.held_since + MAX_CONTROL_HOLD,
        };
        let min_hold = if api == Some(OffsetCommit) { MIN_OFFSET_COMMIT_HOLD } else { MIN_CONTROL_HOLD };
        self.cap_by_session(deadline.max(self.held_since + min_hold))
    }

    /// For a batch of merged commits. It `is_blocking` if a request that cannot be merged waits behind it.
    pub fn compute_commit_deadline(self, is_blocking: bool) -> Instant {
        self.compute_guard_deadline(MAX_BLOCKING_HOLD, is_blocking)
    }

    /// The request `is_first` on its connection, and `is_blocking` if a request to another API waits behind it.
    pub fn compute_metadata_deadline(self, is_first: bool, is_blocking: bool) -> Instant {
        let max_hold = match () {
            _ if self.carries_heartbeats => MAX_BLOCKING_HOLD,
            _ if is_first => MAX_FIRST_METADATA_HOLD,
            _ => MAX_CONTROL_HOLD,
        };
        self.compute_guard_deadline(max_hold, is_blocking)
    }

    /// For a join under `group_join_rate`. It `is_blocking` if a request to another API waits behind it.
    pub fn compute_join_deadline(self, hold: JoinHold, is_blocking: bool) -> Instant {
        let max_hold = match hold {
            JoinHold::InRebalance => return self.now,
            JoinHold::Repeated => MAX_BLOCKING_HOLD,
            JoinHold::Heartbeat => MAX_JOIN_HEARTBEAT_HOLD,
            JoinHold::BeforeRebalance { rebalance_timeout } => {
                (rebalance_timeout / 2).clamp(MAX_BLOCKING_HOLD, MAX_JOIN_HOLD)
            }
        };
        self.compute_guard_deadline(max_hold, is_blocking)
    }

    /// `max_hold` must be at least [`MAX_BLOCKING_HOLD`].
    fn compute_guard_deadline(self, max_hold: Duration, is_blocking: bool) -> Instant {
        self.cap_by_session(match (is_blocking, self.carries_heartbeats) {
            (true, true) => (self.sent_at + MAX_BLOCKING_HOLD).max(self.held_since + MIN_CONTROL_HOLD),
            (true, false) => self.held_since + MAX_BLOCKING_HOLD,
            (false, _) => self.held_since + max_hold,
        })
    }

    fn cap_by_session(self, deadline: Instant) -> Instant {
        self.session.map_or(deadline, |session| deadline.min(session.hold_deadline))
    }
}

/// Limits the pause that a response asks of its client. A request that was held reports at least 1 ms.
pub(super) fn clamp_throttle_time(
    debt: Duration,
    direction: Direction,
    was_held: bool,
    carries_heartbeats: bool,
    retry_policy: RetryPolicy,
) -> Duration {
    let max = match retry_policy {
        _ if carries_heartbeats || direction == Direction::Fetch => MAX_HEARTBEAT_DELAY,
        RetryPolicy::UnlimitedCount => MAX_PRODUCE_THROTTLE_TIME,
        RetryPolicy::Unknown => MAX_THROTTLE_TIME_WITH_FEW_RETRIES,
    };
    debt.clamp(Duration::from_millis(was_held.into()), max)
}

/// Whether a group member loses its partitions if requests to `api` are late.
pub(in crate::connection) fn is_heartbeat_api(api: ApiKey) -> bool {
    use ApiKey::*;
    matches!(api, JoinGroup | Heartbeat | ConsumerGroupHeartbeat | ShareGroupHeartbeat | StreamsGroupHeartbeat)
}

/// Divides a request's `timeout_ms` into the longest hold and a margin, of a tenth, for the broker to respond.
fn split_produce_timeout(timeout: Option<Duration>) -> (Duration, Duration) {
    let timeout = timeout.unwrap_or(DEFAULT_PRODUCE_TIMEOUT);
    let margin = (timeout / 10).min(MAX_BROKER_MARGIN);
    (timeout - margin, margin)
}

/// For a request without a positive `timeout_ms`. It is the shortest default among the clients.
const DEFAULT_PRODUCE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_BROKER_MARGIN: Duration = Duration::from_secs(2);
/// A pause cannot be cancelled, so this is how long a raised or suspended quota can take to reach a producer.
const MAX_PRODUCE_THROTTLE_TIME: Duration = Duration::from_secs(25);
/// Each pause that ends in debt can cost a retry, of which sarama has three.
const MAX_THROTTLE_TIME_WITH_FEW_RETRIES: Duration = Duration::from_secs(120);

/// A client that gets an empty response immediately retries immediately, thousands of times a second.
const MIN_FETCH_HOLD: Duration = Duration::from_millis(100);
/// kafka-go rounds its own deadline down to get `max_wait_ms`.
const LONG_POLL_MARGIN: Duration = Duration::from_millis(10);
/// Expiry makes the client rebuild its fetch session. Clients that use sessions send heartbeats on another connection.
const MAX_SESSION_FETCH_HOLD: Duration = Duration::from_secs(5);

/// Well below the request timeouts of clients.
const MAX_CONTROL_HOLD: Duration = Duration::from_secs(10);
/// kafka-go allows 5 s to connect and discover the cluster.
const MAX_FIRST_METADATA_HOLD: Duration = Duration::from_secs(4);
/// Half of the shortest timeout that a client applies to JoinGroup, which the rebalance needs the rest of.
const MAX_JOIN_HOLD: Duration = Duration::from_secs(15);
/// franz-go waits 10 s for the response to a heartbeat.
const MAX_JOIN_HEARTBEAT_HOLD: Duration = Duration::from_secs(8);
/// Keeps a backlog of expired requests from reaching the broker all at once.
const MIN_CONTROL_HOLD: Duration = Duration::from_millis(20);

// The limits below keep a consumer in its group when its heartbeats share a connection with throttled requests.

/// sarama's heartbeats tolerate a delay of about 7 s.
const MAX_PRODUCE_HOLD_WITH_HEARTBEATS: Duration = Duration::from_secs(3);
/// Half of the shortest session timeout that a broker allows by default. kafka-go waits 5 s for a commit.
const MAX_BLOCKING_HOLD: Duration = Duration::from_secs(3);
/// Some clients send no heartbeat while a Fetch is in flight.
const MAX_FETCH_HOLD: Duration = Duration::from_secs(2);
/// Limits the total wait of a heartbeat behind other control requests, and a pause, in which some clients send none.
const MAX_HEARTBEAT_DELAY: Duration = Duration::from_secs(1);
/// Slows a flood of group requests, and is too short to expire a member.
const MAX_MEMBERSHIP_HOLD: Duration = Duration::from_millis(100);
/// For commits that cannot be merged. A consumer may commit after every poll, and its heartbeat waits behind them all.
const MIN_OFFSET_COMMIT_HOLD: Duration = Duration::from_millis(1);
