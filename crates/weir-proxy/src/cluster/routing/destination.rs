//! The destination that a client of a transparent proxy connected to. It only selects among the cluster's known
//! addresses.

use std::fmt;
use std::net::SocketAddr;

use super::Route;

#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Destination {
    /// The TLS server name, in lower case and without a trailing dot.
    pub name: Option<String>,
    pub address: SocketAddr,
    /// Whether a Kubernetes Service or a load balancer may have translated the port.
    pub may_be_mapped: bool,
    /// Whether `address` is exactly the address that the client connected to.
    pub is_redirected: bool,
}

/// The result of matching a destination against the known routes.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum RouteMatch<'a> {
    NoMatch,
    ByName(&'a Route),
    /// Use the route that resolves to the destination address. `name_match` is checked first, and is the fallback if no
    /// route does.
    ByAddress {
        name_match: Option<&'a Route>,
    },
}

impl Destination {
    pub fn match_route<'a>(&self, routes: &'a [Route]) -> RouteMatch<'a> {
        let Some(name) = self.name.as_deref() else { return RouteMatch::ByAddress { name_match: None } };
        let find_by_name =
            || routes.iter().filter(|route| route.address.host.trim_end_matches('.').eq_ignore_ascii_case(name));
        // There is no fallback to the address: behind an ingress, all brokers of all clusters share one.
        let Some(first) = find_by_name().next() else { return RouteMatch::NoMatch };
        let only_port_match = (self.may_be_mapped
            && find_by_name().all(|route| route.address.port == first.address.port))
        .then_some(first);
        match find_by_name().find(|route| route.address.port == self.address.port()).or(only_port_match) {
            // A client can be configured to send the same server name to every broker.
            name_match if self.is_redirected => RouteMatch::ByAddress { name_match },
            name_match => name_match.map_or(RouteMatch::NoMatch, RouteMatch::ByName),
        }
    }
}

impl fmt::Display for Destination {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match &self.name {
            Some(name) => write!(formatter, "{name} at {}", self.address),
            None => self.address.fmt(formatter),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn server_name_matches_only_broker_on_requested_port() {
        let brokers = [(1, "B-1.example.com.:9098"), (2, "shared:9001"), (3, "shared:9002")];
        let routes = brokers.map(|(id, address)| Route::new(Some(id), address.parse().unwrap()));
        let find_broker_id = |name: &str, port, may_be_mapped| {
            let destination = Destination {
                name: Some(name.into()),
                address: ([10, 0, 0, 1], port).into(),
                may_be_mapped,
                is_redirected: false,
            };
            if let RouteMatch::ByName(route) = destination.match_route(&routes) { route.broker_id } else { None }
        };
        assert_eq!(
            [find_broker_id("b-1.example.com", 9098, false), find_broker_id("b-1.example.com", 19092, true)],
            [Some(1); 2]
        );
        assert_eq!(find_broker_id("shared", 9002, true), Some(3));
        for (name, port, may_be_mapped) in
            [("b-1.example.com", 9096, false), ("shared", 19092, true), ("other", 9098, true)]
        {
            assert_eq!(find_broker_id(name, port, may_be_mapped), None, "{name}:{port}");
        }
    }
}
