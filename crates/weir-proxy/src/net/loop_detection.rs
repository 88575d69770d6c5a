//! Detects connections from the proxy to itself. One such connection would loop until file descriptors ran out.

use std::collections::VecDeque;
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// The ALPN protocol that a transparent proxy offers to brokers, which ignore it. If DNS resolves a broker to this
/// proxy or to a replica, a load balancer hides the addresses, and only this marker identifies the caller.
pub(crate) const LOOP_DETECTION_ALPN: &[u8] = b"weir-transparent";

/// Short, because a loop is detected on its first bytes, and a client may later reuse the source port.
const ENTRY_TTL: Duration = Duration::from_secs(2);
const MAX_ENTRIES: usize = 1024;

/// Whether a connection from `from` to `to` ends at one of `listeners`.
pub(crate) fn is_proxy_listener(listeners: &[SocketAddr], from: SocketAddr, to: SocketAddr) -> bool {
    let is_local = to.ip() == from.ip() || to.ip().is_loopback();
    listeners.iter().filter(|listener| listener.port() == to.port()).any(|listener| {
        listener.ip().to_canonical() == to.ip()
            || (listener.ip().is_unspecified() && is_local && (listener.is_ipv6() || to.is_ipv4()))
    })
}

/// The endpoints of the proxy's recent broker connections. A redirect that does not exempt the proxy sends those
/// connections back to it.
#[derive(Default)]
pub(crate) struct OutboundConnections(Mutex<VecDeque<(Instant, [SocketAddr; 2])>>);

impl OutboundConnections {
    /// Must be called before anything is sent on the connection.
    pub fn record_connection(&self, endpoints: [SocketAddr; 2], now: Instant) {
        let mut entries = self.0.lock();
        entries.truncate(MAX_ENTRIES - 1);
        entries.push_front((now, endpoints));
    }

    pub fn contains_endpoints(&self, endpoints: [SocketAddr; 2], now: Instant) -> bool {
        self.0
            .lock()
            .iter()
            .take_while(|(recorded_at, _)| now < *recorded_at + ENTRY_TTL)
            .any(|(_, recorded)| *recorded == endpoints)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn wildcard_listener_matches_local_addresses_of_its_family() {
        for (listener, to, expected) in [
            ("0.0.0.0:9092", "10.0.0.1:9092", true),
            ("[::]:9092", "127.0.0.1:9092", true),
            ("[::1]:9092", "[::1]:9092", true),
            ("0.0.0.0:9092", "[::1]:9092", false),
            ("0.0.0.0:9092", "10.0.0.2:9092", false),
            ("127.0.0.1:9092", "127.0.0.2:9092", false),
            ("[::]:9092", "[::1]:9093", false),
        ] {
            let [listener, from, to] = [listener, "10.0.0.1:50000", to].map(|address| address.parse().unwrap());
            assert_eq!(is_proxy_listener(&[listener], from, to), expected, "{to} against {listener}");
        }
    }
}
