//! The delay probe, and requests that wait for an overloaded broker.

use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse, FetchResponse, HeartbeatRequest};
use weir_overload::{BrokerRequest, CONTROL_INTERVAL, ClientIdentity, OverloadMode, RequestId};
use weir_quota::{ANONYMOUS, Tenancy};

use super::*;

const UNLIMITED_USER: &str = "other";

fn create_connection(mode: OverloadMode) -> TestConnection {
    let entity = Entity { user: Name::Exact(UNLIMITED_USER.into()), ..Entity::default() };
    TestConnection::new(&build_proxy(entity, 1, |settings| settings.overload_mode = mode).0, clock::now())
}

/// Returns the frames that the broker receives for the last of 100 requests.
fn send_hundred_requests(connection: &mut TestConnection, acks: i16) -> Vec<Vec<u8>> {
    for correlation_id in 1..=100 {
        connection.acknowledge_produce_requests();
        connection.client_received.clear();
        connection.send_from_client(&encode_request(
            correlation_id,
            &create_produce_request(9).with_acks(acks),
            VERSION,
        ));
        if acks == 0 && correlation_id < 100 {
            assert_eq!(take_frames(&mut connection.broker_received).len(), 1);
        }
    }
    take_frames(&mut connection.broker_received)
}

/// Sends `first_response` after 50 ms and the probe's response 7 ms later. Returns the reported delay.
fn measure_delay_millis(connection: &mut TestConnection, first_response: &[u8]) -> Option<f64> {
    connection.run_until(50);
    connection.send_from_broker(first_response);
    connection.run_until(57);
    connection.send_from_broker(&encode_response(0, &ApiVersionsResponse::default(), 0));
    connection.context.overload.update_brokers(connection.now);
    connection.context.overload.build_reports()[0].queueing_delay.map(|delay| (delay.as_secs_f64() * 1000.0).round())
}

/// The first probe is due 100 ms after the broker's first request.
fn connect_to_known_broker() -> TestConnection {
    let connection = create_connection(OverloadMode::Shadow);
    connection.context.overload.get_broker(1, connection.start - Duration::from_secs(1));
    connection
}

#[test]
fn probe_excludes_round_trip_and_broker_throttling() {
    for (throttle_time_ms, expected) in [(0, Some(7.0)), (5, None)] {
        let mut connection = connect_to_known_broker();
        let frames = send_hundred_requests(&mut connection, 1);
        assert_eq!(frames.len(), 2);
        decode_request_body::<ApiVersionsRequest>(&frames[1], 0);
        let response = ProduceResponse::default().with_throttle_time_ms(throttle_time_ms);
        assert_eq!(measure_delay_millis(&mut connection, &encode_response(100, &response, VERSION)), expected);
        assert_eq!(connection.take_response::<ProduceResponse>(100, VERSION), response);
    }
}

#[test]
fn probe_behind_acks_0_write_is_a_pair() {
    let mut connection = connect_to_known_broker();
    assert_eq!(send_hundred_requests(&mut connection, 0).len(), 3);
    let first_response = encode_response(0, &ApiVersionsResponse::default(), 0);
    assert_eq!(measure_delay_millis(&mut connection, &first_response), Some(7.0));
    assert!(connection.client_received.is_empty());
}

#[test]
fn no_probe_is_sent_when_off() {
    let mut connection = create_connection(OverloadMode::Off);
    assert_eq!(send_hundred_requests(&mut connection, 1).len(), 1);
    assert!(connection.context.overload.build_reports().is_empty());
}

/// Returns a connection whose broker is limited to 8 requests, and `request_count` requests of other connections of the
/// same client. Each of those is in flight for 250 ms once it is admitted.
fn connect_to_overloaded_broker(mode: OverloadMode, request_count: u64) -> (TestConnection, Vec<RequestId>) {
    let connection = create_connection(mode);
    let (control, start) = (&connection.context.overload, connection.start);
    let broker = control.get_broker(1, start - 20 * CONTROL_INTERVAL).unwrap();
    let client =
        broker.register_client(ClientIdentity { user: ANONYMOUS, client_id: b"", tenancy: &Tenancy::default() });
    let build_request = |connection_id| BrokerRequest {
        direction: Direction::Produce,
        bytes: 0,
        expects_prompt_response: true,
        is_backfill: false,
        connection_id,
        predecessor: None,
    };
    for now in (0..12).rev().map(|index| start - index * CONTROL_INTERVAL) {
        for _ in 0..100 {
            broker.count_request(now);
            broker.record_unqueued_request(&client.load, build_request(0));
        }
        broker.record_delay(Duration::from_millis(100));
        control.update_brokers(now);
    }
    assert!(control.build_reports()[0].is_overloaded);
    let submit_request =
        |index: u64| broker.submit_request(&client.load, build_request(!index), Waker::noop(), start).0;
    let requests = (0..request_count).map(submit_request).collect();
    (connection, requests)
}

#[test]
fn write_waits_for_a_response_and_reports_only_a_long_wait() {
    for (wait_millis, expected_throttle_time) in [(2, 0), (60, 1)] {
        let (mut connection, others) = connect_to_overloaded_broker(OverloadMode::Enforce, 8);
        connection.send_from_client(&(1..=6).flat_map(|id| encode_produce(id, 9)).collect::<Vec<_>>());
        connection.run_until(wait_millis);
        assert!(connection.broker_received.is_empty());

        let broker = connection.context.overload.get_broker(1, connection.now).unwrap();
        broker.finish_request(others[0], Some(connection.now));
        connection.poll_streams(&[]).unwrap();
        assert_eq!(connection.acknowledge_produce_requests(), [1, 2, 3, 4, 5]);
        assert_eq!(connection.take_responses::<ProduceResponse>()[0].1.throttle_time_ms, expected_throttle_time);
        assert_eq!(connection.acknowledge_produce_requests(), [6]);
    }
}

#[test]
fn write_is_forwarded_at_its_deadline_unless_its_timeout_is_short() {
    for (timeout_ms, expected_forwarded) in [(2000, &[1][..]), (100, &[])] {
        let (mut connection, _others) = connect_to_overloaded_broker(OverloadMode::Enforce, 200);
        connection.send_from_client(&encode_request(
            1,
            &create_produce_request(9).with_timeout_ms(timeout_ms),
            VERSION,
        ));
        connection.run_until(timeout_ms as u64 * 9 / 10 - 1);
        assert!(connection.broker_received.is_empty() && connection.client_received.is_empty());
        connection.run_until(timeout_ms as u64 * 9 / 10);
        assert_eq!(connection.acknowledge_produce_requests(), expected_forwarded);
        let response = connection.take_response::<ProduceResponse>(1, VERSION);
        assert_eq!(response.responses.is_empty(), !expected_forwarded.is_empty(), "{response:?}");
    }
}

#[test]
fn closed_client_has_its_acks_0_writes_forwarded() {
    let (mut connection, _others) = connect_to_overloaded_broker(OverloadMode::Enforce, 200);
    let write = encode_request(1, &create_produce_request(9).with_acks(0), VERSION);
    connection.send_from_client(&write.repeat(3));
    assert!(connection.broker_received.is_empty());
    connection.close_client();
    connection.poll_streams(&[]).unwrap();
    assert_eq!(connection.broker_received, write.repeat(3));
    assert_eq!(connection.context.overload.build_reports()[0].waiting_requests, 192);
}

#[test]
fn fetch_expires_empty_and_heartbeat_does_not_queue() {
    let (mut connection, _others) = connect_to_overloaded_broker(OverloadMode::Enforce, 200);
    connection.send_from_client(&encode_request(1, &create_fetch_request(), VERSION));
    connection.run_until(500);
    assert!(connection.take_response::<FetchResponse>(1, VERSION).throttle_time_ms > 0);
    connection.send_from_client(&encode_request(2, &HeartbeatRequest::default(), 4));
    connection.take_request::<HeartbeatRequest>();
}

#[test]
fn shadow_mode_exemption_and_suspension_delay_nothing() {
    let exempt = (Entity { client_id: Name::Default, ..Entity::default() }, Key::Exempt);
    for change in [None, Some(exempt), Some((Entity::default(), Key::Suspended))] {
        let mode = if change.is_some() { OverloadMode::Enforce } else { OverloadMode::Shadow };
        let (mut connection, _others) = connect_to_overloaded_broker(mode, 200);
        let changes = change.map(|(entity, key)| Change::new(entity, key, Some(1.0)));
        connection.context.quotas.apply_changes(changes, connection.now);
        connection.send_from_client(&encode_produce(1, 9));
        assert_eq!(connection.acknowledge_produce_requests(), [1]);
        assert_eq!(connection.take_response::<ProduceResponse>(1, VERSION).throttle_time_ms, 0);
    }
}

#[test]
fn queued_write_is_charged_to_its_quota_once() {
    let (mut connection, _others) = connect_to_overloaded_broker(OverloadMode::Enforce, 8);
    set_default_rule(&connection.context, Key::RequestRate, Some(1.0), connection.now);
    connection.send_from_client(&encode_produce(1, 9));
    connection.run_until(249);
    assert!(connection.broker_received.is_empty());
    connection.run_until(250);
    assert_eq!(connection.acknowledge_produce_requests(), [1]);
    assert_eq!(connection.take_response::<ProduceResponse>(1, VERSION).throttle_time_ms, 750);
}
