//! Opens a connection to a broker, and sends single requests on it.

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use rustix::io::Errno;
use rustls::pki_types::ServerName;
use socket2::{Domain, Socket, Type};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpStream, lookup_host};
use tokio::sync::Semaphore;
use tokio::task::{JoinSet, spawn_blocking};
use tokio::time::timeout;
use weir_wire::header::RequestMeta;
use weir_wire::versions::{self, SupportedVersions};
use weir_wire::{WireError, frame};

use super::UpstreamError;
use crate::clock;
use crate::cluster::ClusterContext;
use crate::net::loop_detection::is_proxy_listener;
use crate::net::socket::{self, canonicalize_address};
use crate::net::stream::{EncryptedStream, Stream};
use crate::settings::HostPort;

/// Two attempts fit in the Java client's 10 s `socket.connection.setup.timeout.ms`.
pub(super) const CONNECT_TIMEOUT: Duration = Duration::from_secs(4);
/// The delay between the starts of concurrent attempts (RFC 8305).
const ATTEMPT_DELAY: Duration = Duration::from_millis(250);
/// Limits the threads in `connect`, which only starts a handshake. More would compete with the workers for CPU time.
const MAX_CONNECT_THREADS: usize = 4;

pub(super) type Result<T> = std::result::Result<T, UpstreamError>;

/// Connects to `pinned_ip` if it is set, and otherwise to the first IP address of the host that accepts.
pub(super) async fn connect_broker(
    context: &ClusterContext,
    address: &HostPort,
    pinned_ip: Option<IpAddr>,
) -> Result<Stream> {
    run_broker_operation(address, async {
        let resolved = match pinned_ip {
            Some(ip) => vec![SocketAddr::new(ip, address.port)],
            None => resolve_address(address).await?,
        };
        connect_tls(context, address, connect_tcp(context, resolved).await?).await
    })
    .await
}

pub(super) async fn resolve_address(address: &HostPort) -> Result<Vec<SocketAddr>> {
    Ok(lookup_host((address.host.as_str(), address.port)).await?.collect())
}

pub(super) async fn connect_any(addresses: Vec<SocketAddr>) -> Result<TcpStream> {
    race_attempts(addresses.into_iter().map(connect_address)).await
}

/// Even a non-blocking `connect` takes milliseconds when most ephemeral ports are in use, because it searches for a free
/// one. So it runs on the blocking pool.
async fn connect_address(address: SocketAddr) -> Result<TcpStream> {
    static PERMITS: Semaphore = Semaphore::const_new(MAX_CONNECT_THREADS);
    let permit = PERMITS.acquire().await;
    let start_connect = move || {
        let _permit = permit;
        let socket = Socket::new(Domain::for_address(address), Type::STREAM.nonblocking(), None)?;
        match socket.connect(&address.into()) {
            Err(error) if Errno::from_io_error(&error) != Some(Errno::INPROGRESS) => Err(error),
            _ => Ok(socket),
        }
    };
    let socket = TcpStream::from_std(spawn_blocking(start_connect).await.map_err(io::Error::other)??.into())?;
    socket.writable().await?;
    socket.take_error()?.map_or(Ok(socket), |error| Err(error.into()))
}

/// [`connect_any`], with loop detection and the socket options of a broker connection.
pub(super) async fn connect_tcp(context: &ClusterContext, addresses: Vec<SocketAddr>) -> Result<TcpStream> {
    let socket = connect_any(addresses).await?;
    let endpoints @ [local, peer] = [socket.local_addr()?, socket.peer_addr()?].map(canonicalize_address);
    if is_proxy_listener(&context.settings.list_listen_addresses(), local, peer) {
        return Err(UpstreamError::ProxyListener);
    }
    if context.settings.routing.is_transparent() {
        context.outbound_connections.record_connection(endpoints, clock::now());
    }
    socket::configure_socket(&socket);
    // A reset leaves no port in TIME_WAIT. It is safe until a relay takes over, because every request is awaited.
    let _ = socket.set_zero_linger();
    Ok(socket)
}

/// Returns a plaintext stream if `upstream.tls` is not configured.
pub(super) async fn connect_tls(context: &ClusterContext, address: &HostPort, socket: TcpStream) -> Result<Stream> {
    let Some(config) = &context.tls.upstream else { return Ok(Stream::Plain(socket)) };
    let handshake = config.get_current().connector.connect(ServerName::try_from(address.host.clone())?, socket);
    let stream = handshake.await.map_err(UpstreamError::TlsHandshake)?;
    Ok(Stream::Tls(Box::new(EncryptedStream::new(stream.into_inner()))))
}

pub(super) async fn request_api_versions(stream: &mut Stream) -> Result<SupportedVersions> {
    let (meta, response) = send_request(stream, versions::encode_request()).await?;
    Ok(SupportedVersions::parse(meta, &response)?)
}

/// Returns the response frame, with the metadata that is needed to decode it.
pub(super) async fn send_request(
    stream: &mut Stream,
    (meta, request): (RequestMeta, Vec<u8>),
) -> Result<(RequestMeta, Vec<u8>)> {
    stream.write_all(&request).await?;
    stream.flush().await?;
    let mut response = Vec::new();
    while stream.read_buf(&mut response).await? > 0 {
        let length = frame::parse_response_length(&response, meta.correlation_id);
        match length.and_then(|length| frame::get_complete_prefix(&response, length)) {
            Err(WireError::Incomplete) => {}
            Err(WireError::UnexpectedTls) => return Err(UpstreamError::TlsRequired),
            frame => return Ok((meta, frame?.to_vec())),
        }
    }
    Err(UpstreamError::ConnectionClosed)
}

/// [`run_with_timeout`], with `address` added to any error.
pub(super) async fn run_broker_operation<T>(
    address: &HostPort,
    operation: impl Future<Output = Result<T>>,
) -> Result<T> {
    run_with_timeout(operation).await.map_err(|error| error.with_address(address))
}

pub(super) async fn run_with_timeout<T>(operation: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(CONNECT_TIMEOUT, operation).await.unwrap_or(Err(UpstreamError::Timeout(CONNECT_TIMEOUT)))
}

/// Returns the first success. The next attempt starts when one fails, or after [`ATTEMPT_DELAY`].
pub(super) async fn race_attempts<T: Send + 'static>(
    mut attempts: impl Iterator<Item = impl Future<Output = Result<T>> + Send + 'static>,
) -> Result<T> {
    let mut running = JoinSet::new();
    let mut errors = Vec::new();
    loop {
        running.extend(attempts.next());
        match timeout(ATTEMPT_DELAY, running.join_next()).await {
            Ok(Some(Ok(Ok(value)))) => return Ok(value),
            Ok(Some(Ok(Err(error)))) => errors.push(error),
            Ok(None) => return Err(UpstreamError::AllAttemptsFailed(errors)),
            Ok(Some(Err(_))) | Err(_) => {}
        }
    }
}
