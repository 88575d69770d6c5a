//! Binds the listeners, accepts connections, and runs the graceful shutdown.

use std::future::pending;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};
use tokio::runtime::Handle;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::Instrument;
use tracing::field::display;
use weir_meter::Meter;
use weir_overload::OverloadControl;
use weir_quota::Quotas;

use crate::clock;
use crate::cluster::ClusterContext;
use crate::cluster::observer::ClusterObserver;
use crate::cluster::quota_calls::QuotaApiSender;
use crate::cluster::routing::persistence;
use crate::cluster::upstream::run_health_probes;
use crate::listener::addresses::is_load_balancer;
use crate::listener::admission::run_block_sweeper;
use crate::listener::service::{AcceptedSocket, ConnectionService};
use crate::net::socket::canonicalize_address;
use crate::net::tls::TlsError;
use crate::runtime::holder_table::Holder;
use crate::runtime::limits::ConnectionSlots;
use crate::runtime::slots::ConnectionHandle;
use crate::runtime::tasks::{SupervisedTasks, TaskError};
use crate::runtime::workers::Worker;
use crate::settings::{ListenerPort, ListenerSpec, Routing, Settings};

/// Leaves time to persist state within weir's documented 25 s shutdown bound.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(22);
/// For the admin listener, broker discovery and DNS lookups.
const RESERVED_DESCRIPTORS: usize = 112;
/// For each worker's runtime and splice pipe.
const WORKER_DESCRIPTORS: usize = 8;
const LISTEN_BACKLOG: u32 = 4096;
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Debug, thiserror::Error)]
pub enum StartError {
    #[error("cannot listen on {address} ({setting})")]
    Bind { address: SocketAddr, setting: &'static str, source: io::Error },
    #[error(transparent)]
    Tls(#[from] TlsError),
    #[error("cannot start a thread (workers)")]
    Thread(#[source] io::Error),
}

pub struct Proxy {
    listeners: Vec<(TcpListener, ListenerSpec)>,
    server: Arc<Server>,
}

struct Server {
    service: ConnectionService,
    workers: Vec<Worker>,
}

impl Proxy {
    /// Binds every broker port now, so that the port of a broker that joins later cannot be taken by another process.
    pub fn bind(
        settings: Settings,
        worker_count: usize,
        quotas: Arc<Quotas>,
        meter: Arc<Meter>,
        quota_api: QuotaApiSender,
    ) -> Result<Self, StartError> {
        let descriptors = raise_descriptor_limit();
        let workers =
            (0..worker_count).map(Worker::spawn_thread).collect::<Result<Vec<_>, _>>().map_err(StartError::Thread)?;
        let accept_runtime = workers[0].runtime.clone();
        let _runtime_guard = accept_runtime.enter();
        let mut listeners = Vec::new();
        for spec @ ListenerSpec { address, .. } in settings.routing.list_listeners(settings.listen) {
            let setting = match spec {
                ListenerSpec { is_mapped: true, .. } => "listen.mapped",
                ListenerSpec { port: ListenerPort::Bootstrap, .. } => "listen.bootstrap",
                _ => "listen.broker_ports",
            };
            let listener = bind_listener(address).map_err(|source| StartError::Bind { address, setting, source })?;
            listeners.push((listener, spec));
        }

        let reserved_descriptors = listeners.len() + RESERVED_DESCRIPTORS + workers.len() * WORKER_DESCRIPTORS;
        let max_open_connections = descriptors.saturating_sub(reserved_descriptors) / 2;
        let context = Arc::new(ClusterContext::new(settings, quotas, meter, quota_api, max_open_connections)?);
        context.meter.health.connection_limit.set(context.limits.slot_capacity.limit as i64);
        persistence::load_broker_list(&context.settings, &context.registry);
        let server = Server { service: ConnectionService::new(context), workers };
        Ok(Self { listeners, server: Arc::new(server) })
    }

    pub fn connection_limit(&self) -> usize {
        self.server.service.context.limits.slot_capacity.limit
    }

    pub fn overload_control(&self) -> Arc<OverloadControl> {
        Arc::clone(&self.server.service.context.overload)
    }

    pub fn create_cluster_observer(&self) -> ClusterObserver {
        ClusterObserver::new(Arc::clone(&self.server.service.context))
    }

    /// Serves until `shutdown` completes, and then drains the connections. Each listener first awaits a future from
    /// `wait_until_ready`, while broker discovery is already running.
    ///
    /// If a worker thread or a long-running task panics or exits, before or during the drain, `on_failure` is called
    /// immediately, and should cause `shutdown` to complete. One such error is also returned after the drain.
    pub async fn run_until<F: Future + Send + 'static>(
        self,
        wait_until_ready: impl Fn() -> F,
        shutdown: impl Future<Output = ()>,
        on_failure: impl Fn(&TaskError),
    ) -> Result<(), TaskError> {
        let Self { listeners, server } = self;
        let (context, control_runtime) = (&server.service.context, Handle::current());

        let mut accept_tasks = SupervisedTasks::default();
        for (index, (listener, spec)) in listeners.into_iter().enumerate() {
            // The drain waits for each receiver, and so for the listener's backlog.
            let shutdown = server.workers[0].shutdown.subscribe();
            let task = Arc::clone(&server).serve_listener(listener, spec, index, wait_until_ready(), shutdown);
            accept_tasks.spawn_task("accept loop", &server.workers[0].runtime, task);
        }
        let discovery_server = Arc::clone(&server);
        accept_tasks.spawn_task("cluster discovery", &control_runtime, async move {
            discovery_server.service.connector.run_discovery().await;
        });

        // These continue during the drain.
        let mut tasks = SupervisedTasks::default();
        tasks.spawn_task("broker list writer", &control_runtime, Arc::clone(context).run_broker_list_writer());
        tasks.spawn_task("block sweeper", &control_runtime, run_block_sweeper(Arc::clone(context)));
        tasks.spawn_task("broker health probes", &control_runtime, run_health_probes(Arc::clone(context)));
        tasks.spawn_task("TLS reloader", &control_runtime, Arc::clone(context).run_tls_reloader());
        tasks.spawn_task("AWS credential refresh", &control_runtime, Arc::clone(context).run_credential_refresh());
        for worker in &server.workers {
            tasks.spawn_task("worker lag probe", &control_runtime, worker.run_lag_probe(Arc::clone(&context.meter)));
            // If the thread panics, its runtime is dropped, which cancels this task.
            tasks.spawn_task("worker thread", &worker.runtime, pending());
        }

        let shutdown = async {
            shutdown.await;
            Ok(())
        };
        let serve_and_drain = async {
            let result = accept_tasks.supervise_until(shutdown, &on_failure).await;
            server.drain_connections().await;
            accept_tasks.abort_tasks().await;
            result
        };
        tasks.supervise_until(serve_and_drain, &on_failure).await
    }
}

impl Server {
    /// Waits until every connection has closed at its scheduled time and delivered its pending responses, for at most
    /// [`SHUTDOWN_TIMEOUT`].
    async fn drain_connections(&self) {
        self.service.drain.begin_drain(clock::now());
        let signals = || self.workers.iter().map(|worker| &worker.shutdown);
        signals().for_each(|signal| _ = signal.send_replace(true));
        let all_closed = async {
            // The accept loops subscribe to the first worker's signal, and start no connection after it has closed.
            for signal in signals() {
                signal.closed().await;
            }
        };
        if timeout(SHUTDOWN_TIMEOUT, all_closed).await.is_err() {
            let connections: usize = signals().map(watch::Sender::receiver_count).sum();
            tracing::warn!(connections, "shutdown timed out; closing the connections that are still open");
        }
    }

    /// Accepts connections from the completion of `ready` until `shutdown`, and then those in the listen backlog. Their
    /// clients may have sent acks=0 writes, which closing the listener would discard.
    async fn serve_listener(
        self: Arc<Self>,
        listener: TcpListener,
        spec: ListenerSpec,
        first_sequence: usize,
        ready: impl Future,
        mut shutdown: watch::Receiver<bool>,
    ) {
        // A listener that serves all brokers receives bootstrap and broker connections in a periodic pattern.
        let is_multiplexed = !matches!(self.service.context.settings.routing, Routing::Ports { .. });
        // Each listener has its own round-robin sequence. With a shared one, all the idle bootstrap connections could
        // land on one worker, and all the busy connections on another.
        let get_worker = |sequence: usize| {
            let count = self.workers.len();
            &self.workers[if is_multiplexed { select_worker(sequence, count) } else { sequence % count }]
        };
        run_until_shutdown(ready, &mut shutdown).await;
        for sequence in first_sequence..=usize::MAX {
            let Some(accepted) = run_until_shutdown(listener.accept(), &mut shutdown).await else { break };
            match accepted.and_then(|(client, peer)| Ok((client.into_std()?, peer))) {
                Ok((client, peer)) => self.spawn_connection(client, peer, spec, get_worker(sequence)).await,
                Err(error) => {
                    tracing::warn!(%error, "cannot accept a connection");
                    sleep(ACCEPT_RETRY_INTERVAL).await;
                }
            }
        }
        for sequence in 0..=LISTEN_BACKLOG as usize {
            let Ok((client, peer)) = accept_queued_connection(&listener) else { break };
            self.spawn_connection(client, peer, spec, get_worker(sequence)).await;
        }
    }

    /// At the connection limit, waits for an evicted connection to close. New ones wait in the listen backlog meanwhile.
    async fn spawn_connection(
        self: &Arc<Self>,
        socket: std::net::TcpStream,
        peer: SocketAddr,
        spec: ListenerSpec,
        worker: &Worker,
    ) {
        let (context, peer) = (&self.service.context, canonicalize_address(peer));
        let is_via_load_balancer = is_load_balancer(&context.settings, peer);
        let [direct, via] =
            [!is_via_load_balancer, is_via_load_balancer].map(|is_logged| is_logged.then(|| display(peer)));
        let span = tracing::warn_span!("connection", client = direct, via, port = %spec.port);
        let now = clock::now();
        let slot = context.limits.slots.insert_connection(&ConnectionHandle::new(now), Holder::from_address(peer.ip()));
        let is_decided = slot.enforce_limit(context.limits.slot_capacity, !is_via_load_balancer, now);
        let permit = Arc::clone(&context.limits.descriptor_permits).acquire_owned().await;
        let (server, mut shutdown) = (Arc::clone(self), worker.shutdown.subscribe());
        let accepted = Box::new(AcceptedSocket { socket, peer, listener: spec });
        let task = async move {
            let gauge_guard = ConnectionGaugeGuard::new(&server.service.context.meter);
            let mut slots = ConnectionSlots::new(&server.service.context.limits, slot, is_decided);
            let (Ok(reason) | Err(reason)) = server.service.serve_connection(accepted, &mut slots, &mut shutdown).await;
            reason.record_close(&server.service.context.meter);
            drop((gauge_guard, permit));
        };
        worker.runtime.spawn(task.instrument(span));
    }
}

/// Counts a connection in `weir_connections` until it is dropped, which also happens if its task panics.
struct ConnectionGaugeGuard<'a>(&'a Meter);

impl<'a> ConnectionGaugeGuard<'a> {
    fn new(meter: &'a Meter) -> Self {
        meter.health.connections.inc();
        Self(meter)
    }
}

impl Drop for ConnectionGaugeGuard<'_> {
    fn drop(&mut self) {
        self.0.health.connections.dec();
    }
}

/// Fibonacci hashing, which distributes evenly not only consecutive values of `sequence` but also every nth value.
fn select_worker(sequence: usize, worker_count: usize) -> usize {
    const GOLDEN_RATIO: u32 = 0x9e37_79b9;
    ((u64::from((sequence as u32).wrapping_mul(GOLDEN_RATIO)) * worker_count as u64) >> 32) as usize
}

/// Returns `None` once `shutdown` has begun, even if `operation` could complete.
async fn run_until_shutdown<F: Future>(operation: F, shutdown: &mut watch::Receiver<bool>) -> Option<F::Output> {
    tokio::select! {
        biased;
        _ = shutdown.wait_for(|has_started_exchange| *has_started_exchange) => None,
        output = operation => Some(output),
    }
}

/// Asks the kernel directly, because the runtime may not have seen yet that `listener` is readable.
fn accept_queued_connection(listener: &TcpListener) -> io::Result<(std::net::TcpStream, SocketAddr)> {
    let (client, peer) = SockRef::from(listener).accept()?;
    client.set_nonblocking(true)?;
    Ok((client.into(), peer.as_socket().ok_or(io::ErrorKind::Unsupported)?))
}

fn bind_listener(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(LISTEN_BACKLOG)
}

/// Returns the new limit. The usual soft limit of 1024 would allow about 400 connections.
fn raise_descriptor_limit() -> usize {
    const MAX_DESCRIPTORS: u64 = 1 << 20;
    let maximum = getrlimit(Resource::Nofile).maximum;
    let _ = setrlimit(
        Resource::Nofile,
        Rlimit { current: Some(maximum.unwrap_or(MAX_DESCRIPTORS).min(MAX_DESCRIPTORS)), maximum },
    );
    getrlimit(Resource::Nofile).current.unwrap_or(MAX_DESCRIPTORS) as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn connection_gauge_is_decremented_after_panic() {
        let meter = Arc::new(Meter::default());
        let task_meter = Arc::clone(&meter);
        let task = tokio::spawn(async move {
            let _guard = ConnectionGaugeGuard::new(&task_meter);
            panic!("injected failure with {} open", task_meter.health.connections.get());
        });
        assert!(task.await.unwrap_err().to_string().contains("with 1 open"));
        assert_eq!(meter.health.connections.get(), 0);
    }

    #[test]
    fn worker_selection_balances_periodic_connections() {
        for (workers, connections) in [(2, 2), (4, 2), (3, 3), (4, 4)] {
            for worker in 0..workers {
                let busy =
                    (0..25 * workers).filter(|client| select_worker(client * connections + 1, workers) == worker);
                assert!((22..=28).contains(&busy.count()), "{workers} workers, {connections} connections");
            }
        }
    }
}
