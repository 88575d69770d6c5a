//! Which waits are reported as the broker's.

use kafka_protocol::messages::{JoinGroupRequest, MetadataRequest};

use super::*;

/// Returns for how many seconds a response is overdue 10 s after the client sent `input`.
fn measure_overdue_seconds(input: &[u8], is_reading_responses: bool) -> u64 {
    let mut connection = TestConnection::with_rate(1 << 30);
    connection.send_from_client(input);
    connection.connection.publish_broker_wait(is_reading_responses, connection.now);
    let ClusterContext { meter, quotas, .. } = &*connection.context;
    meter.update_rates(quotas, connection.now + Duration::from_secs(10));
    let [state] = &meter.list_broker_states()[..] else { panic!("expected one broker") };
    assert_eq!((state.broker_id, state.response_age, state.connection_count), (Some(1), None, 1));
    state.overdue_time.as_secs()
}

#[test]
fn response_is_overdue_only_if_broker_delays_it() {
    let encode_fetch = |millis| encode_request(1, &create_fetch_request().with_max_wait_ms(millis), VERSION);
    let (produce, metadata) = (encode_produce(2, 5000), encode_request(2, &MetadataRequest::default(), VERSION));
    let join = encode_request(1, &JoinGroupRequest::default(), 9);
    for (name, input, expected_seconds) in [
        ("produce", produce.clone(), 10),
        ("metadata", metadata.clone(), 10),
        ("fetch", encode_fetch(3000), 7),
        ("behind a long poll", [encode_fetch(30_000), produce.clone()].concat(), 0),
        ("behind a join", [join, metadata].concat(), 0),
        ("acks=0", encode_request(1, &create_produce_request(10).with_acks(0), VERSION), 0),
        ("incomplete", produce[..2500].to_vec(), 0),
    ] {
        assert_eq!(measure_overdue_seconds(&input, true), expected_seconds, "{name}");
    }
    assert_eq!(measure_overdue_seconds(&produce, false), 0);
}
