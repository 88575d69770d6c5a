//! Handles a new client up to its first request. Port probes, other protocols and disallowed certificates are rejected
//! here, before a broker connection is opened.

use std::io::ErrorKind;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_rustls::server::TlsStream;
use weir_auth::PeerInfo;
use weir_quota::{ConnectionPermit, Direction, Mode, QuotaSubject};
use weir_wire::{WireError, frame, proxy_header};

use crate::clock;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::connection::ClientNames;
use crate::listener::addresses::ConnectionAddresses;
use crate::listener::interruption::SetupInterruption;
use crate::net::loop_detection::LOOP_DETECTION_ALPN;
use crate::net::socket;
use crate::net::stream::{EncryptedStream, Stream};
use crate::settings::ListenerPort;

/// The broker's default `connections.max.idle.ms`. After the client's first bytes, the broker enforces its own value.
const IDLE_TIMEOUT: Duration = Duration::from_secs(600);
const MAX_CONNECTION_DELAY: Duration = Duration::from_secs(1);

pub(crate) struct AcceptedClient {
    pub client: Stream,
    pub peer: PeerInfo,
    /// The TLS server name, in lower case and without a trailing dot.
    pub server_name: Option<String>,
}

/// Applies the quotas on `ip`. As in Kafka, a connection over the rate limit is delayed for up to one second. If it
/// needs a longer delay, it is closed and not charged. `interruption` shortens the delay, and does not fail the setup.
pub(crate) async fn apply_address_quotas(
    context: &ClusterContext,
    ip: IpAddr,
    port: ListenerPort,
    interruption: &mut SetupInterruption<'_>,
) -> Result<ConnectionPermit, CloseReason> {
    let (client, now) = (ClientNames { address: ip, user: None, client_id: None }, clock::now());
    let permit = client.acquire_connection_permit(context, now)?;
    // As in Kafka, the connection rate is limited per broker, which here means per port.
    let number = if let ListenerPort::Broker(number) = port { number } else { context.settings.listen.port() };
    let [budget, shadow] = Mode::ALL.map(|mode| {
        context.quotas.resolve_budget(mode, Direction::Other, QuotaSubject::Address(ip), &[number.into()], now)
    });
    if let Some(shadow) = shadow
        && let Some(delay) = shadow.charge_shadow(0, now)
    {
        client.record_shadow_violation(shadow.get_binding_limit(now), delay, context, now);
    }
    if let Some(budget) = budget {
        let (delay, limit) = (budget.compute_throttle_time(now), budget.get_binding_limit(now));
        if delay > MAX_CONNECTION_DELAY {
            let reason = client.record_refusal(limit, context, now);
            // Closing immediately would make the client retry sooner.
            let _ = interruption.run_step(Duration::ZERO, sleep(MAX_CONNECTION_DELAY)).await;
            return Err(reason);
        }
        if !delay.is_zero() {
            let usage = context.meter.get_unidentified_recorder(ip);
            usage.record_throttle_cause(Mode::Enforce, limit, now + delay);
            usage.add_wait(delay);
            usage.add_throttled_interval(now..now + delay);
        }
        drop(budget.force_admit(0, now));
        let _ = interruption.run_step(Duration::ZERO, sleep(delay)).await;
    }
    Ok(permit)
}

pub(crate) async fn accept_client(
    context: &ClusterContext,
    client: TcpStream,
    addresses: &ConnectionAddresses,
) -> Result<AcceptedClient, CloseReason> {
    socket::configure_socket(&client);
    socket::set_send_buffer_limited(&client, true);
    let (address, mut prefix) = (addresses.client.ip(), [0; frame::SIZE_PREFIX_LEN]);
    let first_bytes =
        match timeout(IDLE_TIMEOUT, client.peek(&mut prefix)).await.map_err(|_| CloseReason::IdleTimeout)? {
            Ok(0) | Err(_) => return Err(CloseReason::ClientClosed),
            Ok(frame::SIZE_PREFIX_LEN) if proxy_header::is_header_prefix(&prefix) => {
                let cause = "a PROXY protocol header came from an address that is not in listen.proxy_protocol_from";
                return Err(CloseReason::ProxyProtocol(cause.into()));
            }
            Ok(count) => frame::parse_request_length(&prefix[..count], context.settings.max_request_bytes),
        };
    if addresses.is_diverted
        && context.outbound_connections.contains_endpoints([addresses.client, addresses.destination], clock::now())
    {
        return Err(CloseReason::ProxyLoop("exempt weir's user from the redirect"));
    }
    let config = match (&context.tls.listen, first_bytes) {
        (None, Ok(_) | Err(WireError::Incomplete)) => {
            return Ok(AcceptedClient {
                client: Stream::Plain(client),
                peer: PeerInfo { address, subject: None },
                server_name: None,
            });
        }
        (Some(tls), Err(WireError::UnexpectedTls | WireError::Incomplete)) => tls.get_current(),
        (Some(_), Ok(_)) => return Err(CloseReason::Tls("plaintext on a TLS port; check security.protocol".into())),
        (_, Err(error)) => return Err(error.into()),
    };

    let stream =
        timeout(IDLE_TIMEOUT, accept_tls(context, client, config)).await.map_err(|_| CloseReason::IdleTimeout)??;
    let server_name = stream.get_ref().1.server_name().map(|name| name.trim_end_matches('.').to_ascii_lowercase());
    let certificate = stream.get_ref().1.peer_certificates().and_then(<[_]>::first);
    let create_subject_error = || CloseReason::Tls("the client's certificate has no readable subject".into());
    let subject = certificate
        .map(|certificate| weir_auth::parse_certificate_subject(certificate).ok_or_else(create_subject_error))
        .transpose()?;
    let allowed = context.settings.allowed_subjects();
    if !allowed.is_empty() && !subject.as_ref().is_some_and(|subject| allowed.contains(subject)) {
        return Err(CloseReason::Tls(format!("{} is not in listen.tls.allowed_subjects", subject.unwrap_or_default())));
    }
    let client = Stream::Tls(Box::new(EncryptedStream::new(stream.into_inner())));
    Ok(AcceptedClient { client, peer: PeerInfo { address, subject }, server_name })
}

async fn accept_tls(
    context: &ClusterContext,
    client: TcpStream,
    config: Arc<ServerConfig>,
) -> Result<TlsStream<TcpStream>, CloseReason> {
    let to_close_reason = |error: std::io::Error| match error.kind() {
        _ if let Some(fix) = weir_tls::suggest_fix(&error, weir_tls::Peer::Client) => {
            CloseReason::Tls(format!("{error}. {fix}"))
        }
        ErrorKind::InvalidData | ErrorKind::InvalidInput => CloseReason::Tls(error.to_string()),
        _ => CloseReason::ClientClosed,
    };
    let start = LazyConfigAcceptor::new(Default::default(), client).await.map_err(to_close_reason)?;
    let has_loop_alpn =
        start.client_hello().alpn().is_some_and(|mut offered| offered.any(|name| name == LOOP_DETECTION_ALPN));
    if has_loop_alpn && context.settings.routing.is_transparent() {
        return Err(CloseReason::ProxyLoop("the brokers' names must resolve to their real addresses where weir runs"));
    }
    start.into_stream(config).await.map_err(to_close_reason)
}
