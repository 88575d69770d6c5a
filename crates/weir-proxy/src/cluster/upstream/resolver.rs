//! Maps the IP address that a redirected client connected to onto a broker, which is known only by its host name.

use std::net::SocketAddr;

use tokio::task::JoinSet;

use super::connect::{resolve_address, run_with_timeout};
use super::single_flight::SingleFlight;
use crate::cluster::routing::{BrokerRegistry, Route};
use crate::net::socket::canonicalize_address;
use crate::settings::HostPort;

#[derive(Default)]
pub(super) struct DestinationResolver {
    dns_refresh: SingleFlight<()>,
}

impl DestinationResolver {
    /// Returns the first of `list_routes()` that resolves to `destination` now. Cached DNS results only select the name
    /// to check, because an IP address may be reassigned to another host.
    pub async fn find_route(
        &self,
        registry: &BrokerRegistry,
        destination: SocketAddr,
        list_routes: impl Fn() -> Vec<Route>,
    ) -> Option<Route> {
        let list_candidates = || list_routes().into_iter().filter(|route| route.address.port == destination.port());
        list_candidates().next()?;
        // The search stops at a name with no cached result, because a later name may resolve to that broker too.
        let find_cached = || {
            let mut results = list_candidates().map(|route| (registry.resolves_to(&route.address, destination), route));
            results
                .find(|(is_match, _)| *is_match != Some(false))
                .and_then(|(is_match, route)| is_match.and(Some(route)))
        };
        let route = match find_cached() {
            Some(route) if resolve_or_empty(&route.address).await.contains(&destination) => route,
            _ => {
                self.dns_refresh.run_or_join(async { refresh_dns_results(registry, list_routes()).await }).await;
                find_cached()?
            }
        };
        Some(Route { pinned_ip: Some(destination.ip()), ..route })
    }
}

async fn refresh_dns_results(registry: &BrokerRegistry, routes: Vec<Route>) {
    let lookups = routes
        .into_iter()
        .map(|Route { address, .. }| async move { (address.clone(), resolve_or_empty(&address).await) });
    registry.set_dns_results(lookups.collect::<JoinSet<_>>().join_all().await.into_iter().collect());
}

async fn resolve_or_empty(address: &HostPort) -> Vec<SocketAddr> {
    run_with_timeout(resolve_address(address)).await.unwrap_or_default().into_iter().map(canonicalize_address).collect()
}
