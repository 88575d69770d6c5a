//! What the components of a connection share.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_auth::PeerInfo;

use super::account::Account;
use super::auth::SaslSession;
use super::decision::Request;
use super::handshake::Handshake;
use super::lifecycle::Lifecycle;
use super::pipeline::Pipeline;
use super::throttle::{RequestTiming, Throttle};
use super::topics::TopicTracker;
use crate::cluster::ClusterContext;
use crate::cluster::routing::Route;
use crate::cluster::upstream::ProxyLogin;
use crate::settings::HostPort;

/// What is known about a connection before its first request.
pub(crate) struct ConnectionParams {
    pub route: Route,
    /// The proxy address that responses advertise to this client.
    pub advertised_address: HostPort,
    pub peer: PeerInfo,
    pub proxy_login: Option<ProxyLogin>,
}

/// The properties of a connection that never change.
pub(super) struct ConnectionInfo {
    pub cluster: Arc<ClusterContext>,
    pub route: Route,
    pub advertised_address: HostPort,
    pub peer: PeerInfo,
}

/// The components that a request handler may use. It can change only the throttle and the topic tracker.
pub(super) struct HandlerContext<'a> {
    pub info: &'a ConnectionInfo,
    pub lifecycle: &'a Lifecycle,
    pub handshake: &'a Handshake,
    pub pipeline: &'a Pipeline,
    /// The SASL session, if its expiry limits how long a request may be held.
    pub session: Option<&'a SaslSession>,
    pub throttle: &'a mut Throttle,
    pub topics: &'a mut TopicTracker,
    pub now: Instant,
}

impl<'a> HandlerContext<'a> {
    pub fn get_timing(&mut self) -> RequestTiming<'a> {
        self.throttle.get_timing(self.pipeline.request_offset(), self.session, self.now)
    }

    /// Whether the client has sent more bytes behind `request`, which is being held.
    pub fn is_blocking_next_request(&self, request: Request) -> bool {
        self.throttle.send_times().has_received_offset(self.pipeline.request_offset() + request.length as u64)
    }

    /// Adds the time for which the current request has been held to the metrics of `account` and its topics.
    pub fn record_wait(&mut self, account: &Account) {
        let throttled_time = self.throttle.record_wait(account, self.now);
        self.topics.add_throttled_time(account.usage.direction(), throttled_time);
    }

    /// Returns the `throttle_time_ms` for a response, and adds it to the metrics of `account` and its topics.
    pub fn issue_throttle_time(&mut self, account: &Account, was_held: bool) -> Duration {
        let (throttle_time, throttled_time) = self.throttle.issue_throttle_time(account, was_held, self.now);
        self.topics.add_throttled_time(account.usage.direction(), throttled_time);
        throttle_time
    }
}
