//! Selects and opens the broker connection for a client.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weir_auth::IamMechanism;

use super::UpstreamError;
use super::access::run_policy_refresh;
use super::connect::{connect_broker, resolve_address, run_with_timeout};
use super::discovery::{Discovery, discover_brokers};
use super::health_probe::observe_attempt;
use super::login::{ProxyLogin, connect_with_iam};
use super::resolver::DestinationResolver;
use super::single_flight::SingleFlight;
use crate::clock;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::cluster::routing::{BrokerSelector, Route, RouteMatch};
use crate::net::stream::Stream;
use crate::settings::HostPort;

/// How long bootstrap connections go to the broker that last responded. A broker that accepts connections but has
/// stopped responding is skipped after at most this time.
const RESPONSIVE_BROKER_TTL: Duration = Duration::from_secs(5);
/// The minimum interval between discovery-only connections. While a broker is down, each of its clients would
/// otherwise cost another broker a login.
const DISCOVERY_CONNECTION_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct BrokerConnection {
    pub stream: Stream,
    pub route: Route,
    /// Set if the proxy has logged in on behalf of the client.
    pub proxy_login: Option<ProxyLogin>,
}

pub(crate) struct BrokerConnector {
    context: Arc<ClusterContext>,
    discoveries: SingleFlight<Result<Discovery, Arc<UpstreamError>>>,
    resolver: DestinationResolver,
    last_responsive: Mutex<Option<(HostPort, Instant)>>,
    last_discovery_connection_at: Mutex<Option<Instant>>,
}

impl BrokerConnector {
    pub fn new(context: Arc<ClusterContext>) -> Self {
        Self {
            context,
            discoveries: SingleFlight::default(),
            resolver: DestinationResolver::default(),
            last_responsive: Mutex::default(),
            last_discovery_connection_at: Mutex::default(),
        }
    }

    /// Discovers the brokers at startup, and logs a warning if none responds. Then keeps the access policy current, and
    /// never returns.
    pub async fn run_discovery(&self) {
        let result = self.refresh_brokers().await;
        _ = self.context.state.was_reachable_at_startup.set(result.is_ok());
        if let Err(error) = result {
            let cause = describe_discovery_failure(&error);
            tracing::warn!(cause, "cannot reach the cluster yet; retrying for each client connection");
        }
        run_policy_refresh(&self.context).await;
    }

    pub async fn connect_for_client(&self, selector: &BrokerSelector) -> Result<BrokerConnection, CloseReason> {
        self.context.access.wait_for_first_attempt().await;
        let cached_route = self.find_route(selector).await;
        let connect_error = match cached_route.clone() {
            Some(route) => match self.connect_route(route).await {
                Ok(connection) => return Ok(connection),
                Err(reason) => Some(reason),
            },
            None => None,
        };
        // The broker may be new, or may have a new address.
        let discovery = self.refresh_brokers().await;
        if let Some(route) = self.find_route(selector).await.filter(|route| Some(route) != cached_route.as_ref()) {
            return self.connect_route(route).await;
        }
        // A login that the client addressed to a broker's real address is never sent to another broker: it may be
        // signed for that host, or belong to another cluster.
        let is_proxy_address = matches!(selector, BrokerSelector::ByPort(_) | BrokerSelector::ById(_));
        let discovery_error = match discovery {
            Ok(Discovery { address, has_broker_list: false })
                if is_proxy_address && self.try_begin_discovery_connection() =>
            {
                return self.connect_route(Route { is_discovery_only: true, ..Route::new(None, address) }).await;
            }
            Ok(Discovery { has_broker_list, .. }) => {
                if !has_broker_list {
                    self.context.registry.request_broker_list();
                }
                describe_missing_route(selector, has_broker_list)
            }
            Err(error) => CloseReason::BrokerUnreachable(describe_discovery_failure(&error)),
        };
        Err(connect_error.unwrap_or(discovery_error))
    }

    /// The addresses that [`Self::connect_for_client`] tries first.
    pub async fn resolve_targets(&self, selector: &BrokerSelector) -> Vec<SocketAddr> {
        let (address, pinned_ip) = match self.find_route(selector).await {
            Some(route) => (route.address, route.pinned_ip),
            None if let Some(address) = self.list_candidates().into_iter().next() => (address, None),
            None => return Vec::new(),
        };
        match pinned_ip {
            Some(ip) => vec![SocketAddr::new(ip, address.port)],
            None => run_with_timeout(resolve_address(&address)).await.unwrap_or_default(),
        }
    }

    async fn connect_route(&self, route: Route) -> Result<BrokerConnection, CloseReason> {
        let (context, Route { address, pinned_ip, .. }) = (&self.context, &route);
        let connect = async {
            match context.aws_identity.as_ref().filter(|_| context.settings.signs_for_clients) {
                Some(provider) => connect_with_iam(context, provider, address, *pinned_ip, IamMechanism::AwsMskIam)
                    .await
                    .map(|(stream, _, login)| (stream, Some(login))),
                None => connect_broker(context, address, *pinned_ip).await.map(|stream| (stream, None)),
            }
        };
        let result = observe_attempt(context, route.broker_id, false, connect).await;
        let (stream, proxy_login) =
            result.map_err(|error| CloseReason::BrokerUnreachable(error.describe_with_fix()))?;
        Ok(BrokerConnection { stream, route, proxy_login })
    }

    fn try_begin_discovery_connection(&self) -> bool {
        let (mut started_at, now) = (self.last_discovery_connection_at.lock(), clock::now());
        let is_allowed = started_at.is_none_or(|started_at| now >= started_at + DISCOVERY_CONNECTION_INTERVAL);
        if is_allowed {
            *started_at = Some(now);
        }
        is_allowed
    }

    /// The route that [`Self::connect_for_client`] tries first.
    pub async fn find_route(&self, selector: &BrokerSelector) -> Option<Route> {
        let registry = &self.context.registry;
        match selector {
            BrokerSelector::Any => {
                let (address, responded_at) = self.last_responsive.lock().clone()?;
                (clock::now() < responded_at + RESPONSIVE_BROKER_TTL).then(|| Route::new(None, address))
            }
            BrokerSelector::ByPort(port) => registry.find_route_by_port(*port),
            BrokerSelector::ById(id) => registry.find_route_by_id(*id),
            BrokerSelector::ByDestination(destination) => match destination.match_route(&self.list_upstream_routes()) {
                RouteMatch::NoMatch => None,
                RouteMatch::ByName(route) => Some(route.clone()),
                RouteMatch::ByAddress { name_match } => {
                    let list_routes = || name_match.cloned().into_iter().chain(self.list_upstream_routes()).collect();
                    self.resolver.find_route(registry, destination.address, list_routes).await.or(name_match.cloned())
                }
            },
        }
    }

    /// Every address that a transparent proxy may connect to. Brokers come first, because a bootstrap address may also
    /// be a broker's.
    fn list_upstream_routes(&self) -> Vec<Route> {
        let brokers =
            self.context.registry.list_brokers().into_iter().map(|(id, address)| Route::new(Some(id), address));
        let bootstrap =
            self.context.settings.bootstrap_addresses.iter().map(|address| Route::new(None, address.clone()));
        brokers.chain(bootstrap).collect()
    }

    /// Returns the result of a discovery that started after this call.
    async fn refresh_brokers(&self) -> Result<Discovery, Arc<UpstreamError>> {
        let discover = async {
            let discovery = discover_brokers(&self.context, self.list_candidates());
            let discovery = observe_attempt(&self.context, None, true, discovery).await?;
            *self.last_responsive.lock() = Some((discovery.address.clone(), clock::now()));
            Ok(discovery)
        };
        self.discoveries.run_or_join(discover).await
    }

    /// Configured addresses come first, because a discovered address may since have been reassigned.
    fn list_candidates(&self) -> Vec<HostPort> {
        let last_responsive = self.last_responsive.lock().clone().map(|(address, _)| address);
        let mut candidates = self.context.settings.bootstrap_addresses.clone();
        candidates.sort_by_key(|address| Some(address) != last_responsive.as_ref());
        for (_, address) in self.context.registry.list_brokers() {
            if !candidates.contains(&address) {
                candidates.push(address);
            }
        }
        candidates
    }
}

fn describe_discovery_failure(error: &UpstreamError) -> String {
    format!("no broker responded (upstream.bootstrap): {}", error.describe_with_fix())
}

fn describe_missing_route(selector: &BrokerSelector, has_broker_list: bool) -> CloseReason {
    CloseReason::BrokerUnreachable(match selector {
        BrokerSelector::ByDestination(destination) => {
            let hint = ", and weir cannot list the brokers without a login; if it is a broker, add it to \
                        upstream.bootstrap or set [upstream.login]";
            return CloseReason::UnknownDestination(destination.to_string(), if has_broker_list { "" } else { hint });
        }
        BrokerSelector::ByPort(port) => format!("no broker in the cluster is known to have port {port}"),
        BrokerSelector::ById(id) => format!("no broker in the cluster is known to have id {id}"),
        BrokerSelector::Any => "no broker in the cluster has responded recently".into(),
    })
}
