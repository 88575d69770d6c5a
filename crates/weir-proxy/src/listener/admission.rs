//! Applies `blocked` and a client's `connection_creation_rate` before the broker connection is opened, as far as the
//! client's names are known by then. Also wakes the open connections when a client may have become blocked.

use std::future::poll_fn;
use std::net::IpAddr;
use std::pin::pin;
use std::sync::{Arc, Weak};
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::{sleep, timeout};
use weir_auth::PeerInfo;
use weir_wire::header::RequestHeader;
use weir_wire::produce::{ProducePrefix, ProduceRejection};
use weir_wire::{ApiKey, frame};

use crate::clock;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::cluster::routing::{BrokerSelector, Route};
use crate::cluster::upstream::BrokerConnector;
use crate::connection::{AdmissionTimeout, ClientNames, ConnectionAdmission, predict_principal};
use crate::listener::broker_limit::read_first_request;
use crate::net::socket;
use crate::net::stream::Stream;

const RULE_POLL_INTERVAL: Duration = Duration::from_millis(100);
/// A sweep wakes this many connections at a time, so that requests are served in between.
const WAKE_BATCH_SIZE: usize = 250;
const WAKE_INTERVAL: Duration = Duration::from_millis(1);
/// The time to receive a blocked client's Produce request and to reject it.
const REJECTION_TIMEOUT: Duration = Duration::from_millis(300);
const REJECTION_READ_BYTES: usize = 16 << 10;

/// Refuses a blocked address.
pub(super) async fn admit_address(
    context: &ClusterContext,
    client: &TcpStream,
    address: IpAddr,
) -> Result<(), CloseReason> {
    let names = ClientNames { address, user: None, client_id: None };
    wait_for_admission(context, client, names, None, AdmissionTimeout::new(Duration::MAX)).await
}

/// Reads the start of the client's input into `request`, if any rule needs it. Returns whether the connection has been
/// admitted. If not, its [`crate::connection::Connection`] decides.
pub(super) async fn admit_client(
    context: &ClusterContext,
    (connector, selector): (&BrokerConnector, &BrokerSelector),
    (client, peer): (&mut Stream, &PeerInfo),
    request: &mut Vec<u8>,
) -> Result<bool, CloseReason> {
    if !context.quotas.has_connection_rules() {
        return Ok(false);
    }
    read_first_request(client, request).await;
    let Ok(header) = RequestHeader::parse(request) else { return Ok(false) };
    context.access.wait_for_first_attempt().await;
    let user = predict_principal(context, peer);
    let is_produce = header.meta.api() == Some(ApiKey::Produce);
    let produce = is_produce.then(|| ProducePrefix::parse(&header, request).ok()).flatten();
    // A Produce request has a deadline, which only a `Connection` tracks.
    let route = if is_produce || user.is_none() { None } else { connector.find_route(selector).await };

    let names = ClientNames { address: peer.address, user: user.as_deref(), client_id: Some(header.client_id) };
    let has_unacknowledged_write = produce.is_some_and(|prefix| !prefix.expects_response);
    let limit = AdmissionTimeout { max_delay: Duration::MAX, has_unacknowledged_write };
    let Err(reason) = wait_for_admission(context, client.socket(), names, route.as_ref(), limit).await else {
        return Ok(route.is_some());
    };
    if let Some(prefix) = produce.filter(|prefix| prefix.expects_response)
        && let Ok(length) = frame::parse_request_length(request, context.settings.max_request_bytes)
    {
        let rejection = ProduceRejection::new(header.meta, length - prefix.topics_offset, reason.to_produce_message());
        let input = request[prefix.topics_offset..].to_vec();
        let _ = timeout(REJECTION_TIMEOUT, reject_produce(client, rejection, input)).await;
    }
    Err(reason)
}

async fn wait_for_admission(
    context: &ClusterContext,
    client: &TcpStream,
    names: ClientNames<'_>,
    route: Option<&Route>,
    mut timeout: AdmissionTimeout,
) -> Result<(), CloseReason> {
    let (mut admission, mut timer) = (None, pin!(sleep(Duration::ZERO)));
    poll_fn(|cx| {
        let admission = admission.get_or_insert_with(|| ConnectionAdmission::new(cx.waker().clone()));
        loop {
            let Some(retry_at) = admission.poll_admission(names, route, timeout, context, clock::now())? else {
                return Poll::Ready(Ok(()));
            };
            if socket::has_peer_closed(client) {
                timeout.max_delay = Duration::ZERO;
                continue;
            }
            timer.as_mut().reset(retry_at.into());
            ready!(timer.as_mut().poll(cx));
        }
    })
    .await
}

/// `input` is what has been read of the request's topics.
async fn reject_produce(client: &mut Stream, mut rejection: ProduceRejection, mut input: Vec<u8>) -> Option<()> {
    loop {
        let consumed = rejection.consume_input(&mut input).ok()?;
        input.drain(..consumed);
        if rejection.is_complete() {
            break;
        }
        input.reserve_exact(REJECTION_READ_BYTES);
        client.read_buf(&mut input).await.ok().filter(|count| *count > 0)?;
    }
    client.write_all(&rejection.into_response(Duration::ZERO).ok()?).await.ok()?;
    client.shutdown().await.ok()
}

/// Wakes every connection after each change that may have blocked a client, so that the idle and parked ones notice it.
/// Never returns.
pub(super) async fn run_block_sweeper(context: Arc<ClusterContext>) {
    let mut swept_generation = None;
    loop {
        sleep(RULE_POLL_INTERVAL).await;
        let generation = context.quotas.block_generation();
        if std::mem::replace(&mut swept_generation, generation) != generation && generation.is_some() {
            for handles in context.limits.slots.list_handles().chunks(WAKE_BATCH_SIZE) {
                handles.iter().filter_map(Weak::upgrade).for_each(|handle| handle.wake_task());
                sleep(WAKE_INTERVAL).await;
            }
        }
    }
}
