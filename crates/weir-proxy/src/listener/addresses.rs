//! The client's source address and original destination, which a load balancer or a NAT redirect may hide.

use std::net::SocketAddr;
use std::time::Duration;

use socket2::SockRef;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::time::timeout;
use weir_wire::proxy_header::{self, ProxyHeader};

use crate::close::CloseReason;
use crate::cluster::routing::{BrokerSelector, Destination};
use crate::net::socket::canonicalize_address;
use crate::settings::{ListenerPort, Routing, Settings};

/// No per-address quota applies until the header has arrived, so the wait must be bounded.
const PROXY_HEADER_TIMEOUT: Duration = Duration::from_secs(30);

pub(crate) struct ConnectionAddresses {
    pub client: SocketAddr,
    pub destination: SocketAddr,
    /// Whether `destination` is known to differ from the listener's address.
    pub is_diverted: bool,
    /// Whether the kernel reported another host as the original destination. A PROXY protocol header has the load
    /// balancer's address instead.
    pub is_redirected: bool,
}

impl ConnectionAddresses {
    /// Consumes the PROXY protocol header from `socket` if `peer` is a configured load balancer.
    pub async fn read_from(settings: &Settings, socket: &mut TcpStream, peer: SocketAddr) -> Result<Self, CloseReason> {
        let local = canonicalize_address(socket.local_addr().map_err(|_| CloseReason::ClientClosed)?);
        let mut header_addresses = None;
        if is_load_balancer(settings, peer) {
            let header = timeout(PROXY_HEADER_TIMEOUT, read_proxy_header(socket)).await;
            header_addresses = header.map_err(|_| CloseReason::IdleTimeout)??.addresses;
        }
        let get_redirect_target =
            || settings.routing.is_transparent().then(|| get_original_destination(socket, local)).flatten();
        let [client, destination] = header_addresses
            .unwrap_or_else(|| [peer, get_redirect_target().unwrap_or(local)])
            .map(canonicalize_address);
        let is_redirected = header_addresses.is_none() && destination.ip() != local.ip();
        Ok(Self { client, destination, is_diverted: destination != local, is_redirected })
    }

    /// `name` is the client's TLS server name.
    pub fn select_broker(
        &self,
        routing: &Routing,
        port: ListenerPort,
        name: Option<String>,
    ) -> Result<BrokerSelector, CloseReason> {
        Ok(match (routing, port) {
            (Routing::Ports { .. }, ListenerPort::Bootstrap) => BrokerSelector::Any,
            (Routing::Ports { .. }, ListenerPort::Broker(number)) => BrokerSelector::ByPort(number),
            (Routing::Sni { advertised_host, .. }, _) => name
                .and_then(|name| advertised_host.parse_broker_id(&name))
                .map_or(BrokerSelector::Any, BrokerSelector::ById),
            (Routing::Transparent { .. }, _) if name.is_none() && !self.is_diverted => {
                let hint = "; it is weir's own address, and the connection has no redirect and no TLS server name";
                return Err(CloseReason::UnknownDestination(self.destination.to_string(), hint));
            }
            (Routing::Transparent { extra_ports }, _) => {
                let may_be_mapped = !self.is_diverted && extra_ports.is_empty();
                let ConnectionAddresses { destination: address, is_redirected, .. } = *self;
                BrokerSelector::ByDestination(Destination { name, address, may_be_mapped, is_redirected })
            }
        })
    }
}

pub(crate) fn is_load_balancer(settings: &Settings, peer: SocketAddr) -> bool {
    settings.proxy_protocol_from.iter().any(|network| network.contains(&peer.ip()))
}

/// Consumes only the header, and leaves all later bytes in the socket.
async fn read_proxy_header(socket: &mut TcpStream) -> Result<ProxyHeader, CloseReason> {
    let (mut input, mut chunk) = (Vec::new(), [0; 512]);
    loop {
        let peeked_bytes =
            socket.peek(&mut chunk).await.ok().filter(|count| *count > 0).ok_or(CloseReason::ClientClosed)?;
        let consumed_bytes = input.len();
        input.extend(&chunk[..peeked_bytes]);
        let header = proxy_header::parse(&input).map_err(|error| {
            CloseReason::ProxyProtocol(format!("{error}, from an address in listen.proxy_protocol_from"))
        })?;
        let header_bytes = header.as_ref().map_or(peeked_bytes, |header| header.length.saturating_sub(consumed_bytes));
        socket.read_exact(&mut chunk[..header_bytes]).await.map_err(|_| CloseReason::ClientClosed)?;
        if let Some(header) = header {
            return Ok(header);
        }
    }
}

/// Returns `SO_ORIGINAL_DST`, or `None` if the kernel does not track the connection.
fn get_original_destination(socket: &TcpStream, local: SocketAddr) -> Option<SocketAddr> {
    let socket = SockRef::from(socket);
    if local.is_ipv4() { socket.original_dst_v4() } else { socket.original_dst_v6() }.ok()?.as_socket()
}
