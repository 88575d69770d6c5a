//! Drives a [`Connection`] with two sockets and one timer, until both directions have finished.
//!
//! Closing a socket with unread input sends a reset, which can discard acknowledgements in transit and so cause
//! duplicate writes. So each side is flushed, then half-closed, then read to the end of its stream.
//!
//! The broker connection is reset instead, once the broker has read and responded to everything. The side that sends
//! the first FIN keeps its port in TIME_WAIT for a minute, and all clients share the proxy's ephemeral ports.

use std::cell::RefCell;
use std::future::poll_fn;
use std::os::fd::AsRawFd;
use std::pin::pin;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use socket2::SockRef;

use crate::clock;
use crate::close::CloseReason;
use crate::connection::{BackgroundTask, Backlog, BrokerClose, Connection};
use crate::io::eviction::{CLOSE_TIMEOUT, EvictionDrain, LINGER_TIMEOUT};
use crate::io::flow::{Flow, SCRATCH_BYTES};
use crate::io::socket_buffers::SocketBuffers;
use crate::net::socket;
use crate::net::stream::{MAX_TLS_BUFFERED_BYTES, Stream};
use crate::runtime::limits::ConnectionSlots;
use crate::runtime::workers;

/// The number of reads in each direction before the task yields to other connections.
const MAX_ITERATIONS_PER_POLL: usize = 8;

/// The socket's queue length counts ciphertext, and omits the bytes that rustls buffers. So while a request is held, up
/// to this much is read ahead to get exact arrival times. It covers the Java producer's five default batches.
const MAX_TLS_READ_AHEAD_BYTES: usize = 96 << 10;

thread_local! {
    static SCRATCH: RefCell<Vec<u8>> = RefCell::new(vec![0; SCRATCH_BYTES]);
}

pub(crate) struct RelayParams {
    pub client: Stream,
    pub broker: Stream,
    pub connection: Connection,
    pub first_request: FirstRequest,
}

/// Bytes that were read from the client before the relay started.
#[derive(Default)]
pub(crate) struct FirstRequest {
    pub bytes: Vec<u8>,
    /// Whether they are an ApiVersions request that has already been sent to the broker.
    pub is_forwarded: bool,
}

struct Relay<'a, 'b> {
    client: Stream,
    broker: Stream,
    connection: Connection,
    slots: &'a mut ConnectionSlots<'b>,
    buffers: SocketBuffers<'b>,
    eviction: Option<Box<EvictionDrain>>,
    requests: Flow,
    responses: Flow,
    background_task: Option<BackgroundTask>,
    linger_deadline: Option<Instant>,
    close_deadline: Option<Instant>,
}

pub(crate) fn run_relay(
    params: Box<RelayParams>,
    slots: &mut ConnectionSlots,
    shutdown: impl Future<Output = ()>,
) -> impl Future<Output = CloseReason> {
    let RelayParams { client, broker, connection, first_request } = *params;
    // If the process is killed, the kernel must still deliver the acks=0 writes that it has accepted.
    let _ = SockRef::from(broker.socket()).set_linger(None);
    let (requests, responses) = Default::default();
    let mut relay = Relay {
        client,
        broker,
        connection,
        buffers: SocketBuffers::new(&slots.limits().socket_memory),
        slots,
        eviction: None,
        requests,
        responses,
        background_task: None,
        linger_deadline: None,
        close_deadline: None,
    };
    relay.load_first_request(first_request);
    // An `async fn` would reserve space in the future for its arguments as well as for `relay`.
    async move { drive_relay(&mut relay, shutdown).await }
}

async fn drive_relay(relay: &mut Relay<'_, '_>, shutdown: impl Future<Output = ()>) -> CloseReason {
    let mut shutdown = pin!(Some(shutdown));
    let mut timer = pin!(tokio::time::sleep(Duration::ZERO));
    poll_fn(|cx| {
        if shutdown.as_mut().as_pin_mut().is_some_and(|shutdown| shutdown.poll(cx).is_ready()) {
            shutdown.set(None);
            relay.connection.shut_down();
        }
        for _ in 0..MAX_ITERATIONS_PER_POLL {
            let now = clock::now();
            match SCRATCH.with_borrow_mut(|scratch| relay.run_iteration(cx, scratch, now)) {
                Err(reason) => return Poll::Ready(relay.finish_close(reason)),
                Ok(true) => continue,
                Ok(false) => relay.publish_idle_time(now),
            }
            relay.uncork_sockets();
            let Some(deadline) = relay.next_deadline(now) else { return Poll::Pending };
            // Each large request moves the deadline later. An early wake-up costs less than resetting the timer.
            if timer.is_elapsed() || deadline < timer.deadline().into_std() {
                timer.as_mut().reset(deadline.into());
            }
            std::task::ready!(timer.as_mut().poll(cx));
        }
        relay.uncork_sockets();
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}

impl Relay<'_, '_> {
    fn load_first_request(&mut self, FirstRequest { bytes, is_forwarded }: FirstRequest) {
        let cx = &mut Context::from_waker(Waker::noop());
        SCRATCH.with_borrow_mut(|scratch| self.requests.read_ahead(cx, &mut &bytes[..], scratch, bytes.len()));
        if is_forwarded {
            // An error consumes no input, so the first iteration reports it again.
            let step = |input: &mut [u8]| self.connection.handle_request_bytes(input, clock::now());
            let _ = self.requests.process_buffered(cx, &mut tokio::io::sink(), step);
        }
    }

    /// Returns whether there was progress, in which case another iteration may make more.
    fn run_iteration(&mut self, cx: &mut Context, scratch: &mut [u8], now: Instant) -> Result<bool, CloseReason> {
        self.update_slots(now);
        let requests_moved = self.relay_requests(cx, scratch, now)?;
        let responses_moved = self.relay_responses(cx, scratch, now)?;
        let has_finished_task = self.poll_background_task(cx, now);
        let is_waiting = self.requests.is_waiting() || self.responses.is_waiting();
        self.buffers.update_usage(
            [self.client.socket(), self.broker.socket()],
            self.slots.holder(),
            is_waiting,
            now,
        )?;
        if self.eviction.is_none() && matches!(self.connection.close_reason(), Some(CloseReason::Blocked(_))) {
            let (queued_bytes, _) = socket::measure_receive_queue(self.client.socket());
            let backlog_bytes = queued_bytes + self.connection.get_hidden_backlog_bytes();
            self.eviction = Some(Box::new(EvictionDrain::for_block(backlog_bytes as usize, now)));
        }
        let has_advanced_shutdown = self.advance_shutdown(cx, requests_moved, responses_moved, now)?;
        Ok(requests_moved || responses_moved || has_finished_task || has_advanced_shutdown)
    }

    /// Reports the client's identity once it is known, and starts to drain the connection if it has been evicted.
    fn update_slots(&mut self, now: Instant) {
        if !self.slots.is_identified() && self.connection.is_identified() {
            self.slots.set_holder(self.connection.compute_holder(), now);
        }
        if let Some(limit) = self.slots.handle().eviction()
            && self.eviction.is_none()
        {
            // A producer may still be reading acknowledgements, which a reset could destroy.
            let is_urgent = self.slots.limits().is_short_of_descriptors() && !self.connection.has_writes_in_flight();
            self.eviction = Some(Box::new(EvictionDrain::new(self.slots.handle().get_idle_time(now), is_urgent, now)));
            self.connection.begin_close(CloseReason::Evicted(limit));
            self.connection.shut_down();
        }
    }

    /// A connection that its client has closed counts as idle from the start, so that it is evicted first.
    fn publish_idle_time(&mut self, now: Instant) {
        self.connection.publish_broker_wait(!self.responses.is_waiting(), now);
        let handle = self.slots.handle();
        handle.set_idle_since(match self.connection.close_reason() {
            Some(_) => Some(handle.accepted_at()),
            None => (!self.requests.is_waiting() && !self.connection.has_requests_in_flight()).then_some(now),
        });
    }

    fn relay_requests(&mut self, cx: &mut Context, scratch: &mut [u8], now: Instant) -> Result<bool, CloseReason> {
        let Self { client, broker, connection, requests, buffers, .. } = self;
        if requests.is_held() && socket::has_peer_closed(client.socket()) {
            connection.begin_close(CloseReason::ClientClosed);
        }
        let mut moved = requests.flush_and_update_window(cx, broker);
        // Runs even if the broker is not reading: a held request at the head of its quota queue would otherwise block
        // every connection behind it.
        moved |= requests.process_buffered(cx, broker, |input| connection.handle_request_bytes(input, now))?;
        let (limit, opaque_bytes) = (connection.read_limit().min(scratch.len()), connection.opaque_request_bytes(now));
        let step = |input: &mut [u8]| connection.handle_request_bytes(input, now);
        let read_bytes = requests.transfer_bytes(cx, (client, broker), &mut scratch[..limit], opaque_bytes, step)?;
        moved |= record_read(read_bytes, client);
        if let Some(bytes) = read_bytes {
            buffers.record_request_bytes(bytes, requests.is_held(), client.socket(), self.slots.holder());
            self.eviction.iter_mut().for_each(|eviction| eviction.record_request_bytes(bytes, now));
        }

        if connection.next_backlog_sample_at(now).is_some_and(|due| now >= due) {
            let mut tls_buffered_bytes = 0;
            // Only a waiting flow is certain to process its read buffer again before it counts as finished.
            if matches!(client, Stream::Tls(_)) && requests.is_waiting() {
                requests.read_ahead(cx, client, &mut scratch[..MAX_TLS_BUFFERED_BYTES], MAX_TLS_READ_AHEAD_BYTES);
                if requests.buffered_bytes() >= MAX_TLS_READ_AHEAD_BYTES {
                    tls_buffered_bytes = MAX_TLS_BUFFERED_BYTES as u64;
                }
            }
            let (queued_bytes, capacity) = socket::measure_receive_queue(client.socket());
            let buffered_bytes = requests.buffered_bytes() as u64 + tls_buffered_bytes;
            let backlog = Backlog { buffered_bytes, queued_bytes, capacity };
            if let Some(growth) = connection.observe_backlog(backlog, now) {
                buffers.request_growth(growth, self.slots.holder(), now);
            }
        }
        Ok(moved)
    }

    fn poll_background_task(&mut self, cx: &mut Context, now: Instant) -> bool {
        self.background_task = self.connection.take_background_task().or(self.background_task.take());
        let Some(Poll::Ready(result)) = self.background_task.as_mut().map(|task| task.0.as_mut().poll(cx)) else {
            return false;
        };
        self.background_task = None;
        self.connection.handle_task_result(result, now);
        true
    }

    fn relay_responses(&mut self, cx: &mut Context, scratch: &mut [u8], now: Instant) -> Result<bool, CloseReason> {
        let Self { client, broker, connection, responses, .. } = self;
        let mut moved = responses.flush_and_update_window(cx, client);
        if !responses.is_blocked() {
            moved |= responses.process_buffered(cx, client, |input| connection.handle_response_bytes(input, now))?;
            let opaque_bytes = connection.opaque_response_bytes();
            let step = |input: &mut [u8]| connection.handle_response_bytes(input, now);
            let read_bytes = responses.transfer_bytes(cx, (broker, client), scratch, opaque_bytes, step)?;
            moved |= record_read(read_bytes, client);
            if let Some(bytes) = read_bytes {
                self.buffers.record_response_bytes(bytes, [client.socket(), broker.socket()], self.slots.holder());
            }
        }
        Ok(moved)
    }

    /// Returns the close reason as an error once the connection has finished, and otherwise whether the state changed.
    fn advance_shutdown(
        &mut self,
        cx: &mut Context,
        requests_moved: bool,
        responses_moved: bool,
        now: Instant,
    ) -> Result<bool, CloseReason> {
        let Self { client, broker, connection, requests, responses, .. } = self;
        if requests.is_finished() || responses.has_sink_failed() {
            connection.begin_close(CloseReason::ClientClosed);
        }
        if responses.is_finished() || requests.has_sink_failed() {
            connection.abort_requests(CloseReason::BrokerClosed);
        }
        let Some(reason) = connection.close_reason().cloned() else { return Ok(false) };

        if requests.is_finished() {
            match connection.advance_broker_close(now) {
                BrokerClose::ConfirmWrites => return Ok(true),
                BrokerClose::AwaitResponses => {}
                BrokerClose::Reset => responses.end_source(),
                BrokerClose::HalfClose => requests.shut_down_sink(cx, broker),
            }
        }
        if responses.is_finished() || (connection.has_sent_all_responses() && !responses.is_blocked()) {
            responses.shut_down_sink(cx, client);
        }

        let is_sending = (requests_moved || requests.is_waiting()) && !connection.is_aborted();
        let is_lingering = !responses.is_sink_open() && !requests.is_finished() && !is_sending;
        let linger_timeout = self.eviction.as_ref().map_or(LINGER_TIMEOUT, |eviction| eviction.linger_timeout());
        self.linger_deadline = is_lingering.then(|| self.linger_deadline.unwrap_or(now + linger_timeout));
        let has_pending_writes = || requests.is_waiting() || connection.has_writes_in_flight();
        self.close_deadline =
            (!is_sending && !responses_moved).then(|| self.close_deadline.unwrap_or(now + CLOSE_TIMEOUT));
        if (requests.is_finished() && responses.is_finished())
            || self.close_deadline.is_some_and(|deadline| now >= deadline)
            || self.eviction.as_mut().is_some_and(|eviction| eviction.poll_timeout(has_pending_writes, now))
        {
            return Err(reason);
        }
        let has_lingered = self.linger_deadline.take_if(|deadline| now >= *deadline).is_some();
        if has_lingered {
            requests.end_source();
        }
        Ok(has_lingered && requests.is_finished())
    }

    /// Returns the reason to report. A TLS error ends a stream as a close does, so it is identified here.
    fn finish_close(&mut self, reason: CloseReason) -> CloseReason {
        let reason = match reason {
            CloseReason::ClientClosed if let Some(error) = self.client.get_tls_error() => {
                CloseReason::Tls(error.to_string())
            }
            CloseReason::BrokerClosed if let Some(error) = self.broker.get_tls_error() => {
                CloseReason::BrokerTls(error.to_string())
            }
            reason => reason,
        };
        self.connection.finish_close(reason, clock::now())
    }

    fn uncork_sockets(&mut self) {
        self.requests.uncork_sink(&self.broker);
        self.responses.uncork_sink(&self.client);
    }

    fn next_deadline(&self, now: Instant) -> Option<Instant> {
        let deadlines = [
            self.connection.next_deadline(now),
            self.buffers.next_sample_at(),
            self.eviction.as_ref().map(|eviction| eviction.next_deadline()),
            self.linger_deadline,
            self.close_deadline,
        ];
        deadlines.into_iter().flatten().min()
    }
}

impl Drop for Relay<'_, '_> {
    fn drop(&mut self) {
        if self.connection.can_reset_broker() {
            let _ = self.broker.socket().set_zero_linger();
        }
    }
}

/// Reports a read to the wake-up batcher. Returns whether there was one.
fn record_read(read: Option<usize>, client: &Stream) -> bool {
    read.inspect(|bytes| workers::record_read(client.socket().as_raw_fd() as usize, *bytes)).is_some()
}
