//! The accept loop of the admin port. Connections are unauthenticated, so their file descriptors are capped. At the
//! cap the oldest connection of the address with the most is closed, so that one host cannot block a health check.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use axum::extract::ConnectInfo;
use axum::{Extension, Router};
use hyper::server::conn::http1;
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_rustls::TlsAcceptor;
use tokio_rustls::rustls::ServerConfig;

const MAX_CONNECTIONS: usize = 48;
const MAX_HEADER_BYTES: usize = 64 << 10;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);

/// Returns the TLS configuration for a new connection.
pub type TlsSource = Box<dyn Fn() -> Arc<ServerConfig> + Send + Sync>;

/// A request extension: true if both ends of the connection are loopback addresses. A service mesh forwards remote
/// requests from a loopback address, but to the pod's address.
#[derive(Clone, Copy)]
pub(crate) struct IsLoopback(pub bool);

/// Never returns.
pub(crate) async fn serve_connections(listener: TcpListener, tls: Option<TlsSource>, router: Router) {
    let mut open_connections = Vec::<(IpAddr, JoinHandle<_>)>::new();
    loop {
        let Ok((stream, peer_address)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        open_connections.retain(|(_, connection)| !connection.is_finished());
        let count_for_address = |index: &usize| {
            open_connections.iter().filter(|(address, _)| *address == open_connections[*index].0).count()
        };
        if open_connections.len() == MAX_CONNECTIONS
            && let Some(index) = (0..MAX_CONNECTIONS).rev().max_by_key(count_for_address)
        {
            let (_, oldest) = open_connections.remove(index);
            oldest.abort();
            let _ = oldest.await;
        }
        let is_loopback = |address: SocketAddr| address.ip().to_canonical().is_loopback();
        let is_loopback = IsLoopback(is_loopback(peer_address) && stream.local_addr().is_ok_and(is_loopback));
        let router = router.clone().layer((Extension(ConnectInfo(peer_address)), Extension(is_loopback)));
        let task = match &tls {
            Some(get_config) => tokio::spawn(serve_https(stream, get_config().into(), router)),
            None => tokio::spawn(serve_http(stream, router)),
        };
        open_connections.push((peer_address.ip(), task));
    }
}

async fn serve_https(stream: TcpStream, acceptor: TlsAcceptor, router: Router) {
    // A response is several TLS records, and Nagle's algorithm would delay the last.
    _ = stream.set_nodelay(true);
    if let Ok(Ok(stream)) = timeout(HANDSHAKE_TIMEOUT, acceptor.accept(stream)).await {
        serve_http(stream, router).await;
    }
}

async fn serve_http(stream: impl AsyncRead + AsyncWrite + Unpin, router: Router) {
    let (io, service) = (TokioIo::new(stream), TowerToHyperService::new(router));
    _ = http1::Builder::new().max_buf_size(MAX_HEADER_BYTES).serve_connection(io, service).await;
}
