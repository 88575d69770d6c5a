//! Serves one connection, from accept to close.

use std::future::poll_fn;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, Waker};
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::net::TcpStream;
use tokio::sync::watch;
use tokio::time::{sleep, sleep_until, timeout};
use tracing::Span;
use tracing::field::display;
use weir_quota::ConnectionPermit;
use weir_wire::unacknowledged::contains_write;

use crate::clock;
use crate::close::{CloseReason, SlotLimit};
use crate::cluster::ClusterContext;
use crate::cluster::upstream::{BrokerConnection, BrokerConnector};
use crate::connection::{Connection, ConnectionParams};
use crate::io::eviction::LINGER_TIMEOUT;
use crate::io::relay::{FirstRequest, RelayParams, run_relay};
use crate::listener::accept::{AcceptedClient, accept_client, apply_address_quotas};
use crate::listener::addresses::ConnectionAddresses;
use crate::listener::admission::{admit_address, admit_client};
use crate::listener::broker_limit::connect_within_broker_limit;
use crate::listener::interruption::{READ_TIMEOUT, SetupInterruption};
use crate::runtime::drain::{DrainGuard, DrainScheduler};
use crate::runtime::holder_table::Holder;
use crate::runtime::limits::ConnectionSlots;
use crate::settings::ListenerSpec;

/// How long an interrupted setup waits for its broker connection, unless the client has sent an acks=0 write.
const INTERRUPTED_CONNECT_TIMEOUT: Duration = Duration::from_secs(2);
/// How much of a client's unread input is searched for an acks=0 write. It covers a pipelined login.
const MAX_INSPECTED_BYTES: usize = 16 << 10;

pub(crate) struct ConnectionService {
    pub context: Arc<ClusterContext>,
    pub connector: BrokerConnector,
    pub drain: DrainScheduler,
}

pub(crate) struct AcceptedSocket {
    pub socket: std::net::TcpStream,
    pub peer: SocketAddr,
    pub listener: ListenerSpec,
}

/// The relay's parameters, the broker id, and the permit of the per-address quota.
type OpenedConnection = (Box<RelayParams>, Option<i32>, ConnectionPermit);

impl ConnectionService {
    pub fn new(context: Arc<ClusterContext>) -> Self {
        Self { connector: BrokerConnector::new(Arc::clone(&context)), context, drain: DrainScheduler::default() }
    }

    /// The setup future is boxed, so that its state is freed once the connection is open.
    pub async fn serve_connection(
        &self,
        accepted: Box<AcceptedSocket>,
        slots: &mut ConnectionSlots<'_>,
        shutdown: &mut watch::Receiver<bool>,
    ) -> Result<CloseReason, CloseReason> {
        let setup = Box::pin(async {
            let handle = Arc::clone(slots.handle());
            let waker = poll_fn(|cx| Poll::Ready(cx.waker().clone())).await;
            handle.set_waker(waker.clone());
            let drain_guard = self.drain.register_connection(None);
            let shutdown_timeout = async {
                wait_for_close_time(&drain_guard, shutdown).await;
                // A client that has just connected may be about to send an acks=0 write.
                sleep(LINGER_TIMEOUT).await;
            };
            let signal = pin!(async {
                tokio::select! {
                    () = shutdown_timeout => CloseReason::Shutdown,
                    limit = poll_fn(|_| handle.eviction().map_or(Poll::Pending, Poll::Ready)) => CloseReason::Evicted(limit),
                }
            });
            self.open_connection(*accepted, slots, SetupInterruption::new(signal), waker).await
        });
        let (params, broker_id, _permit) = setup.await?;
        let drain_guard = self.drain.register_connection(broker_id);
        // Passed by reference, because each async frame that took it by value would reserve space for a copy.
        let close_time = pin!(wait_for_close_time(&drain_guard, shutdown));
        Ok(run_relay(params, slots, close_time).await)
    }

    async fn open_connection(
        &self,
        AcceptedSocket { socket, peer, listener }: AcceptedSocket,
        slots: &mut ConnectionSlots<'_>,
        mut interruption: SetupInterruption<'_>,
        waker: Waker,
    ) -> Result<OpenedConnection, CloseReason> {
        let (context, routing) = (&self.context, &self.context.settings.routing);
        let mut client = TcpStream::from_std(socket)
            .map_err(|_| CloseReason::Evicted(SlotLimit::Process(context.limits.slot_capacity.limit)))?;
        let read_addresses = ConnectionAddresses::read_from(&context.settings, &mut client, peer);
        let addresses = interruption.run_step(READ_TIMEOUT, read_addresses).await??;
        if addresses.client != peer {
            Span::current().record("client", display(addresses.client));
            slots.set_holder(Holder::from_address(addresses.client.ip()), clock::now());
        }
        let mut first_request = FirstRequest::default();
        let ip = addresses.client.ip();
        let acquire_permit = async {
            interruption.run_step(Duration::ZERO, admit_address(context, &client, ip)).await??;
            apply_address_quotas(context, ip, listener.port, &mut interruption).await
        };
        let permit = match acquire_permit.await {
            Ok(permit) => permit,
            Err(reason) => return Err(classify_failure(reason, &mut client, &mut first_request).await),
        };
        let AcceptedClient { mut client, peer, server_name } =
            interruption.run_step(READ_TIMEOUT, accept_client(context, client, &addresses)).await??;
        let mut is_admitted = false;
        let open_broker_connection = async {
            let (connector, client, request) = (&self.connector, &mut client, &mut first_request);
            let selector = addresses.select_broker(routing, listener.port, server_name)?;
            let admission = admit_client(context, (connector, &selector), (client, &peer), &mut request.bytes);
            is_admitted = match interruption.run_step(READ_TIMEOUT, admission).await.flatten() {
                Err(reason @ CloseReason::Blocked(_)) => return Err(reason),
                // The connection forwards the write into debt.
                Err(_) if has_unacknowledged_write(client, request).await => false,
                result => result?,
            };
            let connect = connect_within_broker_limit(context, connector, &selector, client, request, slots);
            match interruption.run_step(INTERRUPTED_CONNECT_TIMEOUT, connect).await {
                // The client will not repeat the write, so only the connector's own timeouts end this attempt.
                Err(_) if has_unacknowledged_write(client, request).await => {
                    connect_within_broker_limit(context, connector, &selector, client, request, slots).await
                }
                result => result?,
            }
        };
        let BrokerConnection { stream: broker, route, proxy_login } = match open_broker_connection.await {
            Ok(connection) => connection,
            Err(reason) => return Err(classify_failure(reason, &mut client, &mut first_request).await),
        };
        let broker_id = route.broker_id;
        let params = ConnectionParams {
            route,
            advertised_address: routing.get_advertised_address(listener, addresses.destination),
            peer,
            proxy_login,
        };
        let mut connection = Connection::new(Arc::clone(context), params, waker, clock::now());
        if is_admitted {
            connection.set_admitted();
        }
        Ok((Box::new(RelayParams { client, broker, connection, first_request }), broker_id, permit))
    }
}

/// Returns the reason to report for a setup that failed with `reason`.
async fn classify_failure(
    reason: CloseReason,
    client: &mut (impl AsyncRead + Unpin),
    request: &mut FirstRequest,
) -> CloseReason {
    if has_unacknowledged_write(client, request).await { CloseReason::DroppedWrites(reason.into()) } else { reason }
}

/// Appends the input that has arrived to `request`, and returns whether it contains an acks=0 write.
async fn has_unacknowledged_write(client: &mut (impl AsyncRead + Unpin), request: &mut FirstRequest) -> bool {
    request.bytes.reserve_exact(MAX_INSPECTED_BYTES);
    let _ = timeout(READ_TIMEOUT, client.read_buf(&mut request.bytes)).await;
    contains_write(&request.bytes)
}

async fn wait_for_close_time(drain_guard: &DrainGuard<'_>, shutdown: &mut watch::Receiver<bool>) {
    drop(shutdown.wait_for(|has_started_exchange| *has_started_exchange).await);
    Box::pin(sleep_until(drain_guard.reserve_close_time().unwrap_or_else(clock::now).into())).await;
}
