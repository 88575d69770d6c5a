//! The three routing modes, with the listeners and the advertised broker addresses of each.

use std::fmt;
use std::net::SocketAddr;

use super::{BrokerPorts, HostPattern, HostPort};

#[derive(Debug, Clone)]
pub enum Routing {
    /// One proxy port for each broker.
    Ports {
        ports: BrokerPorts,
        /// `None` advertises to each client the IP address that it connected to.
        advertised_host: Option<String>,
        mapped: Option<PortMapping>,
    },
    /// One host name for each broker, all on one TLS port.
    Sni {
        advertised_host: HostPattern,
        /// `None` advertises to each client the port that it connected to.
        advertised_port: Option<u16>,
    },
    /// Clients connect to the brokers' real addresses, and a NAT redirect or DNS sends them to the proxy.
    Transparent {
        /// Additional listener ports, for DNS-based routing to brokers whose ports differ.
        extra_ports: Vec<u16>,
    },
}

/// A second set of listeners, for clients behind a port mapping. Those clients connect to the usual port numbers on
/// `advertised_host`, and the mapping adds `offset`.
#[derive(Debug, Clone)]
pub struct PortMapping {
    pub offset: u16,
    pub advertised_host: String,
}

/// A socket that the proxy listens on.
#[derive(Debug, Clone, Copy)]
pub(crate) struct ListenerSpec {
    pub address: SocketAddr,
    pub port: ListenerPort,
    /// Whether the listener belongs to `listen.mapped`.
    pub is_mapped: bool,
}

/// The port that a client connected to, before any port mapping.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum ListenerPort {
    Bootstrap,
    Broker(u16),
}

impl fmt::Display for ListenerPort {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Bootstrap => formatter.write_str("bootstrap"),
            Self::Broker(number) => number.fmt(formatter),
        }
    }
}

impl Routing {
    pub fn is_transparent(&self) -> bool {
        matches!(self, Self::Transparent { .. })
    }

    /// The listener ports other than the bootstrap port, before any mapping.
    pub fn broker_ports(&self) -> Vec<u16> {
        match self {
            Self::Ports { ports, .. } => ports.list_ports().into_iter().collect(),
            Self::Sni { .. } => Vec::new(),
            Self::Transparent { extra_ports } => extra_ports.clone(),
        }
    }

    pub fn mapped(&self) -> Option<&PortMapping> {
        if let Self::Ports { mapped, .. } = self { mapped.as_ref() } else { None }
    }

    pub(crate) fn list_listeners(&self, bootstrap: SocketAddr) -> Vec<ListenerSpec> {
        let brokers = self.broker_ports().into_iter().map(|number| (ListenerPort::Broker(number), number));
        let ports: Vec<_> = [(ListenerPort::Bootstrap, bootstrap.port())].into_iter().chain(brokers).collect();
        let build_listeners = |offset: u16| {
            ports.iter().map(move |(port, number)| {
                let mut address = bootstrap;
                address.set_port(number.saturating_add(offset));
                ListenerSpec { address, port: *port, is_mapped: offset > 0 }
            })
        };
        build_listeners(0).chain(self.mapped().into_iter().flat_map(|mapped| build_listeners(mapped.offset))).collect()
    }

    /// Returns the proxy's address as advertised to a client that connected to `destination`.
    pub(crate) fn get_advertised_address(&self, listener: ListenerSpec, destination: SocketAddr) -> HostPort {
        let configured_host = match self {
            Self::Ports { mapped: Some(mapped), .. } if listener.is_mapped => Some(mapped.advertised_host.clone()),
            Self::Ports { advertised_host, .. } => advertised_host.clone(),
            Self::Sni { .. } | Self::Transparent { .. } => None,
        };
        HostPort { host: configured_host.unwrap_or_else(|| destination.ip().to_string()), port: destination.port() }
    }

    /// Returns the address to advertise for `broker_id`, or `None` to keep the broker's real address.
    pub fn get_broker_address(&self, broker_id: i32, advertised_address: &HostPort) -> Option<HostPort> {
        match self {
            Self::Ports { ports, .. } => {
                Some(HostPort { host: advertised_address.host.clone(), port: ports.get_port(broker_id) })
            }
            Self::Sni { advertised_host, advertised_port } => Some(HostPort {
                host: advertised_host.format_host(broker_id),
                port: advertised_port.unwrap_or(advertised_address.port),
            }),
            Self::Transparent { .. } => None,
        }
    }
}
