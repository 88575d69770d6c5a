//! Tests of `Connection` in simulated time, with the test acting as both client and broker.
//!
//! Only [`TestConnection`] calls `Connection`, and only through the methods that the relay uses.

mod activity;
mod allocations;
mod broker_close;
mod broker_wait;
mod commit_rate;
mod fetch;
mod fetch_isolation;
mod gate;
mod isolation;
mod join_rate;
mod limits;
mod metadata_rate;
mod overload;
mod produce;
mod producer_ids;
mod quota_api;
mod reauthentication;
mod request_rate;
mod sasl;
mod streaming;
mod topics;
mod unacknowledged;

use std::mem::take;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use kafka_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use kafka_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use kafka_protocol::messages::{FetchRequest, ProduceRequest, ProduceResponse, RequestHeader, ResponseHeader};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion, Request};
use tokio::sync::mpsc;
use weir_auth::PeerInfo;
use weir_quota::{Budget, Change, Direction, Entity, Key, Mode, Name, QuotaSubject, Quotas};
use weir_wire::versions::UnknownApiPolicy;

use super::{BackgroundTask, Backlog, Connection, ConnectionParams};
use crate::clock;
use crate::close::CloseReason;
use crate::cluster::ClusterContext;
use crate::cluster::quota_calls::QuotaApiRequest;
use crate::cluster::routing::Route;
use crate::io::flow::Flow;
use crate::settings::{BrokerPorts, Routing, Settings};

const VERSION: i16 = 12;
const SOCKET_CAPACITY: u64 = 128 << 10;

/// Returns a proxy that limits each client.id to `rate` bytes per second in each direction.
fn create_proxy(rate: u64) -> Arc<ClusterContext> {
    let entity = Entity { client_id: Name::Default, ..Entity::default() };
    create_proxy_with_rule(entity, rate)
}

fn create_proxy_with_rule(entity: Entity, rate: u64) -> Arc<ClusterContext> {
    build_proxy(entity, rate, |_| {}).0
}

/// Returns a proxy that limits each user to 1000 B/s in each direction.
fn create_per_user_proxy(configure: impl FnOnce(&mut Settings)) -> Arc<ClusterContext> {
    build_proxy(Entity { user: Name::Default, ..Entity::default() }, 1000, configure).0
}

/// Also returns the channel on which the proxy sends requests to the rule store.
fn build_proxy(
    entity: Entity,
    rate: u64,
    configure: impl FnOnce(&mut Settings),
) -> (Arc<ClusterContext>, mpsc::Receiver<QuotaApiRequest>) {
    let create_rule = |key| Change::new(entity.clone(), key, Some(rate as f64)).to_rule().unwrap();
    let quotas = Quotas::new([Key::ProducerByteRate, Key::ConsumerByteRate].map(create_rule), Duration::from_secs(1));
    let ports = BrokerPorts { range: 19100..=19196, overrides: Default::default() };
    let mut settings = Settings {
        password: None,
        bootstrap_addresses: Vec::new(),
        upstream_tls: None,
        unknown_apis: UnknownApiPolicy::Hide,
        aws: None,
        signs_for_clients: false,
        listen: "127.0.0.1:19092".parse().unwrap(),
        listen_tls: None,
        routing: Routing::Ports { ports, advertised_host: None, mapped: None },
        proxy_protocol_from: Vec::new(),
        max_request_bytes: 100 << 20,
        identity: Default::default(),
        mapping_rules: None,
        token_claim: "sub".into(),
        resolves_by_reauthentication: false,
        quota_api_mode: Default::default(),
        overload_mode: weir_overload::OverloadMode::Off,
        state_dir: Default::default(),
    };
    configure(&mut settings);
    let (sender, receiver) = mpsc::channel(1);
    (Arc::new(ClusterContext::new(settings, quotas.into(), Arc::default(), sender, 80).unwrap()), receiver)
}

/// Sets or removes the rule on `key` for the default client.id.
fn set_default_rule(context: &ClusterContext, key: Key, value: Option<f64>, now: Instant) {
    let entity = Entity { client_id: Name::Default, ..Entity::default() };
    context.quotas.apply_changes([Change::new(entity, key, value)], now);
}

/// Drives a `Connection` as the relay does, with byte vectors as sockets.
struct TestConnection {
    connection: Connection,
    context: Arc<ClusterContext>,
    background_task: Option<BackgroundTask>,
    start: Instant,
    now: Instant,
    requests: Flow,
    responses: Flow,
    /// Bytes that the client has sent and the proxy has not yet read.
    client_socket: Vec<u8>,
    broker_received: Vec<u8>,
    client_received: Vec<u8>,
}

impl TestConnection {
    fn new(context: &Arc<ClusterContext>, start: Instant) -> Self {
        Self::with_params(context, start, |_| {})
    }

    fn with_params(
        context: &Arc<ClusterContext>,
        start: Instant,
        configure: impl FnOnce(&mut ConnectionParams),
    ) -> Self {
        let route = Route::new(Some(1), "b-1:9092".parse().unwrap());
        let peer = PeerInfo { address: [10, 0, 0, 1].into(), subject: None };
        let mut params =
            ConnectionParams { route, advertised_address: "weir:19092".parse().unwrap(), peer, proxy_login: None };
        configure(&mut params);
        let connection = Connection::new(Arc::clone(context), params, Waker::noop().clone(), start);
        let (requests, responses, client_socket, broker_received, client_received) = Default::default();
        Self {
            connection,
            context: Arc::clone(context),
            background_task: None,
            start,
            now: start,
            requests,
            responses,
            client_socket,
            broker_received,
            client_received,
        }
    }

    fn with_rate(rate: u64) -> Self {
        Self::new(&create_proxy(rate), clock::now())
    }

    fn into_inner(self) -> Connection {
        self.connection
    }

    fn close_reason(&self) -> Option<&CloseReason> {
        self.connection.close_reason()
    }

    fn is_aborted(&self) -> bool {
        self.connection.is_aborted()
    }

    fn has_sent_all_responses(&self) -> bool {
        self.connection.has_sent_all_responses()
    }

    fn close_client(&mut self) {
        self.connection.begin_close(CloseReason::ClientClosed);
    }

    fn close_broker(&mut self) {
        self.connection.abort_requests(CloseReason::BrokerClosed);
    }

    fn finish_close(&mut self) -> CloseReason {
        self.connection.finish_close(self.close_reason().unwrap().clone(), self.now)
    }

    fn shut_down(&mut self) {
        self.connection.shut_down();
    }

    fn send_from_client(&mut self, bytes: &[u8]) {
        self.client_socket.extend(bytes);
        self.poll_streams(&[]).unwrap();
    }

    fn send_from_broker(&mut self, bytes: &[u8]) {
        self.poll_streams(bytes).unwrap();
    }

    /// Advances the clock to `millis` after the start, and polls the connection at each of its deadlines.
    fn run_until(&mut self, millis: u64) {
        let end = self.start + Duration::from_millis(millis);
        while self.now < end {
            let wake_at = self.connection.next_deadline(self.now).map_or(end, |deadline| deadline.min(end));
            assert!(wake_at > self.now, "a deadline in the past would make the relay spin");
            self.now = wake_at;
            self.poll_streams(&[]).unwrap();
        }
    }

    fn poll_streams(&mut self, mut from_broker: &[u8]) -> Result<(), CloseReason> {
        let Self {
            connection,
            background_task,
            now,
            requests,
            responses,
            client_socket,
            broker_received,
            client_received,
            ..
        } = self;
        let (cx, scratch, now) = (&mut Context::from_waker(Waker::noop()), &mut [0; 16 << 10], *now);
        loop {
            let mut has_progressed =
                requests.process_buffered(cx, broker_received, |input| connection.handle_request_bytes(input, now))?;
            if !client_socket.is_empty() {
                let mut unread = &client_socket[..];
                has_progressed |= requests
                    .read_and_process(cx, &mut unread, broker_received, scratch, |input| {
                        connection.handle_request_bytes(input, now)
                    })?
                    .is_some();
                client_socket.drain(..client_socket.len() - unread.len());
            }
            if connection.next_backlog_sample_at(now).is_some_and(|due| now >= due) {
                let queued_bytes = SOCKET_CAPACITY.min(client_socket.len() as u64);
                connection.observe_backlog(
                    Backlog {
                        buffered_bytes: requests.buffered_bytes() as u64,
                        queued_bytes,
                        capacity: SOCKET_CAPACITY,
                    },
                    now,
                );
            }
            has_progressed |= responses
                .process_buffered(cx, client_received, |input| connection.handle_response_bytes(input, now))?;
            if !from_broker.is_empty() {
                has_progressed |= responses
                    .read_and_process(cx, &mut from_broker, client_received, scratch, |input| {
                        connection.handle_response_bytes(input, now)
                    })?
                    .is_some();
            }
            *background_task = connection.take_background_task().or(background_task.take());
            if let Some(Poll::Ready(result)) = background_task.as_mut().map(|task| task.0.as_mut().poll(cx)) {
                *background_task = None;
                connection.handle_task_result(result, now);
            } else if !has_progressed {
                return Ok(());
            }
        }
    }

    /// Returns the complete requests that the broker has received since the last call, with their correlation ids.
    /// The proxy's internal requests get an empty response and are omitted.
    fn take_forwarded_requests(&mut self) -> Vec<(i32, Vec<u8>)> {
        let mut requests = Vec::new();
        for frame in take_frames(&mut self.broker_received) {
            match i32::from_be_bytes(frame[8..12].try_into().unwrap()) {
                0 => self.send_from_broker(&[0, 0, 0, 6, 0, 0, 0, 0, 0, 0]),
                correlation_id => requests.push((correlation_id, frame)),
            }
        }
        requests
    }

    /// Sends a success response to each forwarded Produce request. Returns their correlation ids.
    fn acknowledge_produce_requests(&mut self) -> Vec<i32> {
        let ids: Vec<_> =
            self.take_forwarded_requests().into_iter().map(|(correlation_id, _)| correlation_id).collect();
        ids.iter().for_each(|correlation_id| {
            self.send_from_broker(&encode_response(*correlation_id, &ProduceResponse::default(), VERSION))
        });
        ids
    }

    fn take_responses<M: Decodable + HeaderVersion>(&mut self) -> Vec<(i32, M)> {
        take_frames(&mut self.client_received).iter().map(|frame| decode_response(frame, VERSION)).collect()
    }

    /// Asserts that the client has received exactly one response, with `correlation_id`, and returns it.
    #[track_caller]
    fn take_response<M: Decodable + HeaderVersion>(&mut self, correlation_id: i32, version: i16) -> M {
        let (actual_id, body) = decode_response(&take_single_frame(&mut self.client_received), version);
        assert_eq!(actual_id, correlation_id);
        body
    }

    /// Asserts that the broker has received exactly one request, of type `M`, and returns it.
    #[track_caller]
    fn take_request<M: Request>(&mut self) -> (RequestHeader, M) {
        let frame = take_single_frame(&mut self.broker_received);
        let header = RequestHeader::decode(&mut &frame[4..], 1).unwrap();
        assert_eq!(header.request_api_key, M::KEY, "unexpected API key");
        let body = decode_request_body(&frame, header.request_api_version);
        (header, body)
    }

    /// Takes the broker's only request, sends `response` to it, and returns the request.
    #[track_caller]
    fn respond_to<M: Request>(&mut self, response: &M::Response) -> M {
        let (header, body) = self.take_request();
        self.send_from_broker(&encode_response(header.correlation_id, response, header.request_api_version));
        body
    }

    fn get_user_budget(&self, user: &str, direction: Direction) -> Budget {
        let subject = QuotaSubject::Client { user, client_id: b"" };
        self.context.quotas.resolve_budget(Mode::Enforce, direction, subject, &[1], self.now).unwrap()
    }

    /// Whether the producer bucket of `user` is in debt.
    fn has_debt(&self, user: &str) -> bool {
        !self.get_user_budget(user, Direction::Produce).compute_throttle_time(self.now).is_zero()
    }

    /// Asserts that a Produce request is forwarded immediately and charged to `user`.
    #[track_caller]
    fn assert_charges_user(&mut self, user: &str) {
        assert!(!self.has_debt(user));
        self.send_from_client(&encode_produce(100, 5000));
        self.respond_to::<ProduceRequest>(&ProduceResponse::default());
        assert!(self.has_debt(user), "the request was not charged to {user}");
    }
}

#[track_caller]
fn take_single_frame(stream: &mut Vec<u8>) -> Vec<u8> {
    let mut frames = take_frames(stream);
    assert_eq!((frames.len(), stream.len()), (1, 0), "expected one frame and no further bytes");
    frames.remove(0)
}

fn take_frames(stream: &mut Vec<u8>) -> Vec<Vec<u8>> {
    let mut frames = Vec::new();
    while let Some(length) = stream.first_chunk().map(|size| 4 + u32::from_be_bytes(*size) as usize)
        && length <= stream.len()
    {
        frames.push(stream.drain(..length).collect());
    }
    frames
}

fn encode_frame(header: &impl Encodable, header_version: i16, body: &impl Encodable, version: i16) -> Vec<u8> {
    let mut content = Vec::new();
    header.encode(&mut content, header_version).unwrap();
    body.encode(&mut content, version).unwrap();
    [&(content.len() as u32).to_be_bytes()[..], &content].concat()
}

fn encode_request<M: Request>(correlation_id: i32, body: &M, version: i16) -> Vec<u8> {
    let header = RequestHeader::default().with_request_api_key(M::KEY).with_request_api_version(version);
    encode_frame(&header.with_correlation_id(correlation_id), M::header_version(version), body, version)
}

fn encode_response<M: Encodable + HeaderVersion>(correlation_id: i32, body: &M, version: i16) -> Vec<u8> {
    encode_frame(
        &ResponseHeader::default().with_correlation_id(correlation_id),
        M::header_version(version),
        body,
        version,
    )
}

fn decode_request_body<M: Request>(frame: &[u8], version: i16) -> M {
    let mut rest = &frame[4..];
    RequestHeader::decode(&mut rest, M::header_version(version)).unwrap();
    M::decode(&mut rest, version).unwrap()
}

fn decode_response<M: Decodable + HeaderVersion>(frame: &[u8], version: i16) -> (i32, M) {
    let mut rest = &frame[4..];
    let header = ResponseHeader::decode(&mut rest, M::header_version(version)).unwrap();
    (header.correlation_id, M::decode(&mut rest, version).unwrap())
}

fn create_produce_request(size: usize) -> ProduceRequest {
    let partition = PartitionProduceData::default().with_records(Some(vec![7; size].into()));
    let topic = TopicProduceData::default().with_partition_data(vec![partition]);
    ProduceRequest::default().with_acks(1).with_timeout_ms(30_000).with_topic_data(vec![topic])
}

fn encode_produce(correlation_id: i32, size: usize) -> Vec<u8> {
    encode_request(correlation_id, &create_produce_request(size), VERSION)
}

fn create_fetch_request() -> FetchRequest {
    let topic = FetchTopic::default().with_partitions(vec![FetchPartition::default()]);
    FetchRequest::default().with_max_wait_ms(500).with_topics(vec![topic])
}
