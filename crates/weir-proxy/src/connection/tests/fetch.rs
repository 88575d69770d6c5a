use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchResponse, MetadataRequest, ShareFetchRequest, TopicName};

use super::*;

/// Returns a connection, limited to 1000 B/s, that has just fetched one batch of `size` bytes.
fn connect_and_fetch_batch(size: usize) -> TestConnection {
    let mut connection = TestConnection::with_rate(1000);
    connection.send_from_client(&encode_request(1, &create_fetch_request(), VERSION));
    connection.take_forwarded_requests();
    let mut batch = vec![0; size];
    batch[8..12].copy_from_slice(&(size as u32 - 12).to_be_bytes());
    let partition = PartitionData::default().with_records(Some(batch.into()));
    let topic = FetchableTopicResponse::default().with_partitions(vec![partition]);
    connection.send_from_broker(&encode_response(1, &FetchResponse::default().with_responses(vec![topic]), VERSION));
    assert!(connection.take_responses::<FetchResponse>()[0].1.throttle_time_ms > 0);
    connection
}

fn take_fetch_statuses(connection: &mut TestConnection) -> Vec<(i16, i32)> {
    connection
        .take_responses::<FetchResponse>()
        .into_iter()
        .map(|(_, response)| (response.error_code, response.throttle_time_ms))
        .collect()
}

#[test]
fn throttled_fetch_gets_empty_response_at_deadline() {
    for (body, millis, error_code) in [
        (create_fetch_request(), 500, 0),
        (create_fetch_request().with_max_wait_ms(0), 100, 0),
        (create_fetch_request().with_max_wait_ms(60_000), 2000, 0),
        (create_fetch_request().with_session_id(9).with_session_epoch(1), 5000, 71),
    ] {
        let mut connection = connect_and_fetch_batch(100_000);
        connection.send_from_client(&encode_request(2, &body, VERSION));
        connection.run_until(millis - 1);
        assert_eq!(take_fetch_statuses(&mut connection), []);
        connection.run_until(millis);
        assert_eq!(take_fetch_statuses(&mut connection), [(error_code, 1000)]);
        assert_eq!(connection.take_forwarded_requests(), []);
    }
}

#[test]
fn pipelined_request_ends_fetch_hold() {
    let mut connection = connect_and_fetch_batch(100_000);
    connection.send_from_client(&encode_request(2, &create_fetch_request().with_max_wait_ms(60_000), VERSION));
    connection.run_until(450);
    connection.send_from_client(&encode_request(3, &MetadataRequest::default(), VERSION));
    connection.run_until(600);
    assert_eq!((take_fetch_statuses(&mut connection).len(), connection.take_forwarded_requests().len()), (1, 1));
}

#[test]
fn fetch_is_resized_after_debt_repayment() {
    let mut connection = connect_and_fetch_batch(1300);
    connection.send_from_client(&encode_request(2, &create_fetch_request().with_min_bytes(1 << 20), VERSION));
    connection.run_until(300);
    assert_eq!(connection.take_forwarded_requests(), []);
    connection.run_until(400);
    let sent: FetchRequest = decode_request_body(&connection.take_forwarded_requests()[0].1, VERSION);
    assert!(sent.max_bytes <= 1000 && sent.min_bytes <= sent.max_bytes && sent.max_wait_ms <= 200, "{sent:?}");
}

#[test]
fn throttled_share_fetch_forwards_only_acknowledgements() {
    let mut connection = connect_and_fetch_batch(100_000);
    connection.send_from_client(&encode_request(2, &ShareFetchRequest::default().with_max_wait_ms(500), 2));
    connection.run_until(2000);
    let sent: ShareFetchRequest = decode_request_body(&connection.take_forwarded_requests()[0].1, 2);
    assert_eq!((sent.max_bytes, sent.max_wait_ms), (0, 0));
}

const TOPIC: &str = "orders";

fn send_fetch(connection: &mut TestConnection) {
    let mut request = create_fetch_request().with_max_wait_ms(2000);
    request.topics[0].topic = TopicName(TOPIC.into());
    connection.send_from_client(&encode_request(1, &request, VERSION));
}

/// Responds to the forwarded fetch with one batch of `size` bytes, which `lag` records follow. Returns the throttle time.
#[track_caller]
fn respond_with_batch(connection: &mut TestConnection, size: usize, lag: i64) -> i32 {
    let mut batch = vec![0; size];
    batch[8..12].copy_from_slice(&(size as u32 - 12).to_be_bytes());
    let partition = PartitionData::default().with_high_watermark(1 + lag).with_records(Some(batch.into()));
    let topic = FetchableTopicResponse::default().with_topic(TopicName(TOPIC.into())).with_partitions(vec![partition]);
    connection.respond_to::<FetchRequest>(&FetchResponse::default().with_responses(vec![topic]));
    connection.take_response::<FetchResponse>(1, VERSION).throttle_time_ms
}

#[test]
fn live_fetch_neither_waits_nor_pauses_for_backfill_debt() {
    let topic_entity = Entity { topic: Name::Exact(TOPIC.into()), ..Entity::default() };
    for proxy in [create_proxy(1000), create_proxy_with_rule(topic_entity, 1000)] {
        let start = clock::now();
        let [mut live, mut backfill] = [(); 2].map(|()| TestConnection::new(&proxy, start));
        send_fetch(&mut live);
        respond_with_batch(&mut live, 100, 0);
        send_fetch(&mut backfill);
        respond_with_batch(&mut backfill, 100_000, 5000);

        for millis in [1000, 2000, 3000] {
            live.run_until(millis);
            send_fetch(&mut live);
            assert!(respond_with_batch(&mut live, 100, 0) < 200);
        }
        backfill.run_until(3000);
        send_fetch(&mut backfill);
        backfill.run_until(4000);
        assert_eq!(backfill.take_forwarded_requests(), []);
    }
}

#[test]
fn new_connection_waits_for_backfill_debt() {
    let (proxy, start) = (create_proxy(1000), clock::now());
    let [mut first, mut second] = [(); 2].map(|()| TestConnection::new(&proxy, start));
    send_fetch(&mut first);
    respond_with_batch(&mut first, 100_000, 0);
    send_fetch(&mut second);
    second.run_until(1900);
    assert_eq!(second.take_forwarded_requests(), []);
}

#[test]
fn connection_that_catches_up_waits_only_for_its_own_response() {
    let (proxy, start) = (create_proxy(1000), clock::now());
    let [mut live, mut backfill] = [(); 2].map(|()| TestConnection::new(&proxy, start));
    send_fetch(&mut live);
    respond_with_batch(&mut live, 500, 0);
    send_fetch(&mut backfill);
    respond_with_batch(&mut backfill, 100_000, 5000);
    send_fetch(&mut live);
    live.run_until(500);
    assert_eq!(live.take_forwarded_requests(), []);
    live.run_until(600);
    assert_eq!(live.take_forwarded_requests().len(), 1);
}

/// Sends the first 200 bytes of a response with 100 batches of 1000 bytes. Returns whether the rest can be spliced.
fn is_response_opaque(connection: &mut TestConnection, lag: i64) -> bool {
    send_fetch(connection);
    assert_eq!(connection.take_forwarded_requests().len(), 1);
    let mut batch = vec![0; 1000];
    batch[8..12].copy_from_slice(&988_u32.to_be_bytes());
    let partition = PartitionData::default().with_high_watermark(1 + lag).with_records(Some(batch.into()));
    let topic =
        FetchableTopicResponse::default().with_topic(TopicName(TOPIC.into())).with_partitions(vec![partition; 100]);
    let frame = encode_response(1, &FetchResponse::default().with_responses(vec![topic]), VERSION);
    connection.send_from_broker(&frame[..200]);
    let is_opaque = connection.connection.opaque_response_bytes() == frame.len() - 200;
    connection.send_from_broker(&frame[200..]);
    assert_eq!(connection.take_response::<FetchResponse>(1, VERSION).responses[0].partitions.len(), 100);
    is_opaque
}

#[test]
fn only_a_sample_of_responses_is_scanned_far_below_the_limit() {
    for (rate, lag, expected) in [
        (1 << 30, 0, [false, true, false, true, false, true]),
        // Every response is scanned until the connection is known to be a backfill.
        (1 << 30, 5000, [false, false, false, false, false, true]),
        (1 << 20, 0, [false; 6]),
    ] {
        let mut connection = TestConnection::with_rate(rate);
        let results = [0, 100, 300, 400, 1100, 1200].map(|millis| {
            connection.run_until(millis);
            is_response_opaque(&mut connection, lag)
        });
        assert_eq!(results, expected, "rate {rate}, lag {lag}");
    }
}
