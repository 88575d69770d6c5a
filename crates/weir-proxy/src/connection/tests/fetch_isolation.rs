//! Topic quotas on a consumer of several topics. The topic "slow" is limited to 10 kB/s, and "free" is not.

use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{
    FetchResponse, ShareFetchRequest, ShareFetchResponse, TopicName, share_fetch_request, share_fetch_response,
};

use super::*;

const SLOW_ID: [u8; 16] = [1; 16];
const FREE_ID: [u8; 16] = [2; 16];
const INVALID_FETCH_SESSION_EPOCH: i16 = 71;
const SHARE_SESSION_NOT_FOUND: i16 = 122;

fn create_topic_entity(name: &str) -> Entity {
    Entity { topic: Name::Exact(name.into()), ..Entity::default() }
}

fn connect_with_topic_rule() -> TestConnection {
    let context = create_proxy_with_rule(create_topic_entity("slow"), 10_000);
    context.state.insert_topic_names(vec![(SLOW_ID, "slow".into()), (FREE_ID, "free".into())]);
    TestConnection::new(&context, clock::now())
}

/// Puts "slow" in debt for `seconds`, if its bucket is full.
fn add_debt(connection: &TestConnection, seconds: u64) {
    let (quotas, subject) = (&connection.context.quotas, QuotaSubject::Topic(b"slow"));
    let budget = quotas.resolve_budget(Mode::Enforce, Direction::Fetch, subject, &[1], connection.now);
    budget.unwrap().charge_bytes(10_000 * (seconds + 1), connection.now);
}

fn build_fetch(topics: &[&'static str], session_epoch: i32) -> FetchRequest {
    let topics = topics.iter().map(|name| {
        let partition = FetchPartition::default().with_fetch_offset(7).with_partition_max_bytes(1 << 20);
        FetchTopic::default().with_topic(TopicName((*name).into())).with_partitions(vec![partition])
    });
    let request = create_fetch_request().with_topics(topics.collect()).with_max_bytes(50 << 20);
    request.with_session_id(if session_epoch > 0 { 9 } else { 0 }).with_session_epoch(session_epoch)
}

/// Builds a response in session 9 with one batch of the given size for each topic, and a high watermark of 100.
fn build_response(batches: &[(&'static str, usize)]) -> FetchResponse {
    let topics = batches.iter().map(|&(name, size)| {
        let mut batch = vec![0; size];
        batch.get_mut(8..12).into_iter().for_each(|length| length.copy_from_slice(&(size as u32 - 12).to_be_bytes()));
        let partition = PartitionData::default().with_high_watermark(100).with_records(Some(batch.into()));
        FetchableTopicResponse::default().with_topic(TopicName(name.into())).with_partitions(vec![partition])
    });
    FetchResponse::default().with_session_id(9).with_responses(topics.collect())
}

/// Returns the request that the broker receives immediately, and the response that the client receives.
#[track_caller]
fn exchange_fetch(
    connection: &mut TestConnection,
    request: &FetchRequest,
    batches: &[(&'static str, usize)],
) -> (FetchRequest, FetchResponse) {
    connection.send_from_client(&encode_request(1, request, VERSION));
    (connection.respond_to(&build_response(batches)), connection.take_response(1, VERSION))
}

#[track_caller]
fn assert_session_is_rejected(connection: &mut TestConnection, request: &FetchRequest) {
    connection.send_from_client(&encode_request(1, request, VERSION));
    assert_eq!(connection.take_response::<FetchResponse>(1, VERSION).error_code, INVALID_FETCH_SESSION_EPOCH);
    assert!(connection.broker_received.is_empty());
}

fn list_max_bytes(request: &FetchRequest) -> Vec<(&str, i32)> {
    let mut topics: Vec<_> =
        request.topics.iter().map(|topic| (topic.topic.as_str(), topic.partitions[0].partition_max_bytes)).collect();
    topics.sort();
    topics
}

#[test]
fn indebted_topic_is_left_out_and_answered_empty() {
    let (mut connection, request) = (connect_with_topic_rule(), build_fetch(&["slow", "free"], -1));
    let (sent, response) = exchange_fetch(&mut connection, &request, &[("slow", 13_000), ("free", 0)]);
    assert_eq!(list_max_bytes(&sent), [("free", 1 << 20), ("slow", 5000)]);
    assert_eq!((sent.max_bytes, response.throttle_time_ms), (50 << 20, 0));

    let (sent, response) = exchange_fetch(&mut connection, &request, &[("free", 900_000)]);
    assert_eq!((list_max_bytes(&sent), sent.max_wait_ms), (vec![("free", 1 << 20)], 300));
    assert!(response == build_response(&[("slow", 0), ("free", 900_000)]));

    connection.run_until(300);
    let (sent, _) = exchange_fetch(&mut connection, &request, &[]);
    assert_eq!((sent.topics[0].topic.as_str(), sent.topics.len()), ("slow", 2));
}

#[test]
fn session_forgets_and_restores_indebted_topic() {
    for removes_rule in [false, true] {
        let mut connection = connect_with_topic_rule();
        exchange_fetch(&mut connection, &build_fetch(&["slow", "free"], 0), &[("slow", 30_000)]);
        let mut request = build_fetch(&["slow"], 1);
        request.topics[0].partitions[0].fetch_offset = 50;
        let (sent, _) = exchange_fetch(&mut connection, &request, &[]);
        assert_eq!((sent.topics.len(), sent.forgotten_topics_data[0].topic.as_str()), (0, "slow"));
        let (sent, _) = exchange_fetch(&mut connection, &build_fetch(&[], 2), &[]);
        assert_eq!(sent, build_fetch(&[], 2));

        if removes_rule {
            let removal = Change::new(create_topic_entity("slow"), Key::ConsumerByteRate, None);
            connection.context.quotas.apply_changes([removal], connection.now);
        } else {
            connection.run_until(2000);
        }
        let (sent, _) = exchange_fetch(&mut connection, &build_fetch(&[], 3), &[]);
        let FetchPartition { fetch_offset, partition_max_bytes, .. } = sent.topics[0].partitions[0];
        assert_eq!((fetch_offset, partition_max_bytes), (50, if removes_rule { 1 << 20 } else { 1 }));
    }
}

#[test]
fn grant_is_taken_during_long_poll() {
    let mut mixed = connect_with_topic_rule();
    let mut single = TestConnection::new(&mixed.context, mixed.start);
    add_debt(&mixed, 1);
    mixed.send_from_client(&encode_request(1, &build_fetch(&["slow", "free"], -1), VERSION));
    single.run_until(10);
    single.send_from_client(&encode_request(1, &build_fetch(&["slow"], 0), VERSION));
    mixed.run_until(1000);
    single.run_until(3000);
    assert_eq!(single.take_forwarded_requests().len(), 1, "the queue is blocked");

    add_debt(&single, 60);
    mixed.respond_to::<FetchRequest>(&build_response(&[("free", 0)]));
    mixed.take_response::<FetchResponse>(1, VERSION);
    let (sent, _) = exchange_fetch(&mut mixed, &build_fetch(&["slow", "free"], -1), &[]);
    assert_eq!(sent.topics.len(), 2, "the grant was lost");
}

#[test]
fn request_for_only_indebted_topic_waits_like_long_poll() {
    let mut connection = connect_with_topic_rule();
    exchange_fetch(&mut connection, &build_fetch(&["slow", "free"], -1), &[("slow", 900_000)]);
    connection.send_from_client(&encode_request(2, &build_fetch(&["slow"], 0), VERSION));
    connection.run_until(499);
    assert!(connection.client_received.is_empty());
    connection.run_until(500);
    assert_eq!(connection.take_response::<FetchResponse>(2, VERSION).throttle_time_ms, 1);
}

#[test]
fn pipelined_fetch_waits_for_previous_response() {
    let mut connection = connect_with_topic_rule();
    let frames = [1, 2].map(|id| encode_request(id, &build_fetch(&["slow", "free"], -1), VERSION));
    connection.send_from_client(&frames.concat());
    connection.respond_to::<FetchRequest>(&build_response(&[("slow", 900_000)]));
    assert_eq!(list_max_bytes(&connection.take_request().1), [("free", 1 << 20)]);
}

#[test]
fn new_rule_resets_session_that_reads_its_topic() {
    let mut connection = connect_with_topic_rule();
    exchange_fetch(&mut connection, &build_fetch(&["free", "other"], 0), &[]);
    let change = Change::new(create_topic_entity("other"), Key::ConsumerByteRate, Some(10.0));
    connection.context.quotas.apply_changes([change], connection.now);
    exchange_fetch(&mut connection, &build_fetch(&[], 1), &[("free", 100)]);
    exchange_fetch(&mut connection, &build_fetch(&[], 2), &[("other", 100)]);
    assert_session_is_rejected(&mut connection, &build_fetch(&[], 3));
}

#[test]
fn newly_limited_partition_does_not_keep_old_offset_in_session() {
    let mut connection = connect_with_topic_rule();
    exchange_fetch(&mut connection, &build_fetch(&["free", "other"], 0), &[]);
    let change = Change::new(create_topic_entity("other"), Key::ConsumerByteRate, Some(10.0));
    let quotas = Arc::clone(&connection.context.quotas);
    quotas.apply_changes([change], connection.now);
    let budget =
        quotas.resolve_budget(Mode::Enforce, Direction::Fetch, QuotaSubject::Topic(b"other"), &[1], connection.now);
    budget.unwrap().charge_bytes(1000, connection.now);
    let (sent, _) = exchange_fetch(&mut connection, &build_fetch(&["other"], 1), &[]);
    assert_eq!((sent.topics.len(), sent.forgotten_topics_data.len()), (0, 1));
}

#[test]
fn unused_grant_is_refunded() {
    let mut connection = connect_with_topic_rule();
    add_debt(&connection, 1);
    exchange_fetch(&mut connection, &build_fetch(&["slow", "free"], -1), &[]);
    connection.run_until(10_000);
    let (quotas, subject) = (&connection.context.quotas, QuotaSubject::Topic(b"slow"));
    let budget = quotas.resolve_budget(Mode::Enforce, Direction::Fetch, subject, &[1], connection.now).unwrap();
    assert_eq!(budget.get_snapshot(connection.now).available, 10_000);
}

#[test]
fn session_is_not_continued_on_new_connection() {
    assert_session_is_rejected(&mut TestConnection::with_rate(1 << 30), &build_fetch(&[], 1));
}

#[test]
fn shadow_rule_changes_no_request() {
    let mut connection = TestConnection::with_rate(1 << 40);
    exchange_fetch(&mut connection, &build_fetch(&["slow", "free"], 0), &[]);
    let changes = [Key::ProducerByteRate, Key::ConsumerByteRate]
        .map(|key| Change { mode: Mode::Shadow, ..Change::new(create_topic_entity("slow"), key, Some(10.0)) });
    connection.context.quotas.apply_changes(changes, connection.now);
    for epoch in 1..4 {
        let (request, batches) = (build_fetch(&["slow"], epoch), [("slow", 5000)]);
        assert_eq!(exchange_fetch(&mut connection, &request, &batches), (request, build_response(&batches)));
    }
    // These have topic ids with unknown names. The meter's lookup follows them, and holds nothing.
    let frames = [encode_request(2, &create_fetch_request(), 13), encode_request(3, &create_produce_request(9), 13)];
    connection.send_from_client(&[frames.concat(), frames.concat()].concat());
    let mut received = take_frames(&mut connection.broker_received);
    received.retain(|frame| frame[8..12] != [0; 4]);
    assert_eq!(received.concat(), frames.concat().repeat(2));
}

fn build_share_fetch(ids: &[[u8; 16]], epoch: i32) -> ShareFetchRequest {
    use share_fetch_request::{AcknowledgementBatch, FetchPartition, FetchTopic};
    let batches = Vec::from_iter((epoch > 0).then(|| AcknowledgementBatch::default().with_acknowledge_types(vec![1])));
    let topics = ids.iter().map(|id| {
        let partition = FetchPartition::default().with_acknowledgement_batches(batches.clone());
        FetchTopic::default().with_topic_id(id.to_vec().try_into().unwrap()).with_partitions(vec![partition])
    });
    ShareFetchRequest::default().with_share_session_epoch(epoch).with_max_wait_ms(500).with_topics(topics.collect())
}

fn encode_share_response(id: [u8; 16], size: usize) -> Vec<u8> {
    use share_fetch_response::{PartitionData, ShareFetchableTopicResponse};
    let partition = PartitionData::default().with_records(Some(vec![0; size].into()));
    let topic = ShareFetchableTopicResponse::default().with_topic_id(id.to_vec().try_into().unwrap());
    encode_response(1, &ShareFetchResponse::default().with_responses(vec![topic.with_partitions(vec![partition])]), 2)
}

#[track_caller]
fn send_share_fetch(connection: &mut TestConnection, ids: &[[u8; 16]], epoch: i32) -> ShareFetchRequest {
    connection.send_from_client(&encode_request(1, &build_share_fetch(ids, epoch), 2));
    connection.take_request().1
}

#[test]
fn share_session_forgets_indebted_topic_and_keeps_acknowledgements() {
    let mut connection = connect_with_topic_rule();
    send_share_fetch(&mut connection, &[SLOW_ID, FREE_ID], 0);
    connection.send_from_broker(&encode_share_response(SLOW_ID, 30_000));
    let sent = send_share_fetch(&mut connection, &[SLOW_ID], 1);
    assert_eq!(sent.topics, build_share_fetch(&[SLOW_ID], 1).topics);
    assert_eq!(sent.forgotten_topics_data[0].topic_id.as_bytes(), &SLOW_ID);
    connection.send_from_broker(&encode_share_response(FREE_ID, 0));

    connection.run_until(2000);
    assert_eq!(send_share_fetch(&mut connection, &[], 2).topics, build_share_fetch(&[SLOW_ID], 0).topics);
}

#[test]
fn share_session_is_bound_to_its_connection() {
    let mut connection = connect_with_topic_rule();
    add_debt(&connection, 60);
    connection.send_from_client(&encode_request(1, &build_share_fetch(&[], 1), 2));
    assert_eq!(connection.take_response::<ShareFetchResponse>(1, 2).error_code, SHARE_SESSION_NOT_FOUND);

    // Another connection then replaces this session with one that has the limited topic.
    send_share_fetch(&mut connection, &[FREE_ID], 0);
    assert!(connection.poll_streams(&encode_share_response(SLOW_ID, 30_000)).is_err());
    assert!(connection.client_received.is_empty());
}
