use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use kafka_protocol::messages::*;
use kafka_protocol::protocol::StrBytes;

use super::*;
use crate::connection::BrokerClose;

const COMMIT_VERSION: i16 = 9;
const LOAD_IN_PROGRESS: i16 = 14;
const ILLEGAL_GENERATION: i16 = 22;

fn build_commit(partition: i32, offset: i64) -> OffsetCommitRequest {
    let partition =
        OffsetCommitRequestPartition::default().with_partition_index(partition).with_committed_offset(offset);
    let topic = OffsetCommitRequestTopic::default().with_name(StrBytes::from("t").into());
    OffsetCommitRequest::default().with_topics(vec![topic.with_partitions(vec![partition])])
}

/// The correlation id is also the offset.
fn encode_commits(ids: impl Iterator<Item = i32>, partition_count: i32) -> Vec<u8> {
    ids.flat_map(|id| encode_request(id, &build_commit(id % partition_count, id.into()), COMMIT_VERSION)).collect()
}

/// Returns a connection whose bucket for `key` has just gone into debt by one request.
fn connect_in_debt(key: Key, rate: f64, library: &'static str) -> TestConnection {
    let (context, start) = (create_proxy(1 << 30), clock::now());
    set_default_rule(&context, key, Some(rate), start);
    let mut connection = TestConnection::new(&context, start);
    let request = ApiVersionsRequest::default().with_client_software_name(library.into());
    connection.send_from_client(&encode_request(1, &request, 3));
    connection.respond_to::<ApiVersionsRequest>(&ApiVersionsResponse::default());
    connection.send_from_client(&encode_commits(1..2, 1));
    assert_eq!(connection.serve_commits(|_| 0).len(), 1);
    connection.client_received.clear();
    connection
}

impl TestConnection {
    /// Responds to the forwarded commits and heartbeats, with the error code of each partition from `get_error_code`.
    /// Returns the partitions and offsets of each request; another request has none.
    fn serve_commits(&mut self, get_error_code: impl Fn(i32) -> i16) -> Vec<Vec<(i32, i64)>> {
        let mut served = Vec::new();
        while let requests = self.take_forwarded_requests()
            && !requests.is_empty()
        {
            for (id, frame) in requests {
                if frame[5] != ApiKey::OffsetCommit as u8 {
                    self.send_from_broker(&encode_response(id, &OffsetCommitResponse::default(), COMMIT_VERSION));
                    served.push(Vec::new());
                    continue;
                }
                let topic = decode_request_body::<OffsetCommitRequest>(&frame, COMMIT_VERSION).topics.remove(0);
                let offsets: Vec<_> =
                    topic.partitions.iter().map(|entry| (entry.partition_index, entry.committed_offset)).collect();
                let results = offsets.iter().map(|(index, _)| {
                    OffsetCommitResponsePartition::default()
                        .with_partition_index(*index)
                        .with_error_code(get_error_code(*index))
                });
                let topic =
                    OffsetCommitResponseTopic::default().with_name(topic.name).with_partitions(results.collect());
                let response = OffsetCommitResponse::default().with_topics(vec![topic]);
                self.send_from_broker(&encode_response(id, &response, COMMIT_VERSION));
                served.push(offsets);
            }
        }
        served
    }

    /// Returns the correlation id and the first error code of each response that the client has received.
    fn take_commit_results(&mut self) -> Vec<(i32, i16)> {
        let parse_result = |frame: &Vec<u8>| {
            let (id, response) = decode_response::<OffsetCommitResponse>(frame, COMMIT_VERSION);
            (id, response.topics.first().map_or(0, |topic| topic.partitions[0].error_code))
        };
        take_frames(&mut self.client_received).iter().map(parse_result).collect()
    }
}

#[test]
fn pipelined_commits_reach_the_broker_at_the_limit() {
    for key in [Key::OffsetCommitRate, Key::RequestRate] {
        let mut connection = connect_in_debt(key, 5.0, "librdkafka");
        let (mut served, mut results) = (Vec::new(), Vec::new());
        for tick in 1..=1000 {
            connection.send_from_client(&encode_commits(tick * 5..tick * 5 + 5, 3));
            connection.run_until(tick as u64 * 10);
            served.extend(connection.serve_commits(|_| 0));
            results.extend(connection.take_commit_results());
        }
        assert_eq!(served.len(), 50, "{key:?}");
        assert_eq!(served[49], [(0, 5004), (1, 5002), (2, 5003)]);
        assert_eq!(results, Vec::from_iter((5..5005).map(|id| (id, 0))));
    }
}

#[test]
fn merged_commits_get_the_result_of_their_own_partition() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 1.0, "librdkafka");
    connection.send_from_client(&encode_commits(2..6, 2));
    connection.run_until(1000);
    assert_eq!(connection.take_commit_results(), [], "a commit was acknowledged before it was stored");
    connection.serve_commits(|partition| partition as i16 * ILLEGAL_GENERATION);
    assert_eq!(connection.take_commit_results(), [(2, 0), (3, ILLEGAL_GENERATION), (4, 0), (5, ILLEGAL_GENERATION)]);
}

#[test]
fn commits_of_different_generations_are_not_merged() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 1.0, "librdkafka");
    let next_generation = build_commit(0, 3).with_generation_id_or_member_epoch(7);
    connection
        .send_from_client(&[encode_commits(2..3, 1), encode_request(3, &next_generation, COMMIT_VERSION)].concat());
    for (millis, offset) in [(1000, 2), (2000, 3)] {
        connection.run_until(millis);
        assert_eq!(connection.serve_commits(|_| 0), [[(0, offset)]]);
    }
}

#[test]
fn superseded_commits_fail_before_a_java_client_stops_sending() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 1.0, "apache-kafka-java");
    connection.send_from_client(&[encode_commits(3..4, 2), encode_commits(4..103, 1)].concat());
    assert_eq!(connection.take_commit_results(), Vec::from_iter((3..93).map(|id| (id, LOAD_IN_PROGRESS))));
    connection.run_until(1000);
    assert_eq!(connection.serve_commits(|_| 0), [[(0, 102), (1, 3)]]);
    assert_eq!(connection.take_commit_results(), Vec::from_iter((93..103).map(|id| (id, 0))));
}

#[test]
fn heartbeat_waits_at_most_three_seconds_behind_commits() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 0.001, "librdkafka");
    for id in [2000, 4000] {
        connection.send_from_client(&encode_commits(id - 1000..id, 1));
        connection.send_from_client(&encode_request(id, &HeartbeatRequest::default(), 4));
    }
    connection.run_until(3000);
    assert_eq!(connection.serve_commits(|_| 0), [vec![(0, 1999)], vec![]]);
    connection.run_until(3200);
    assert_eq!(connection.serve_commits(|_| 0), [vec![(0, 3999)], vec![]]);
}

#[test]
fn last_commit_precedes_a_membership_change() {
    let leave_by_heartbeat = ConsumerGroupHeartbeatRequest::default().with_member_epoch(-1);
    for request in [
        encode_request(9, &LeaveGroupRequest::default(), 4),
        encode_request(9, &JoinGroupRequest::default(), 9),
        encode_request(9, &leave_by_heartbeat, 1),
    ] {
        let mut connection = connect_in_debt(Key::OffsetCommitRate, 0.001, "librdkafka");
        connection.send_from_client(&[encode_commits(2..9, 1), request].concat());
        assert_eq!(connection.serve_commits(|_| 0), [vec![(0, 8)], vec![]]);
    }
}

#[test]
fn last_commit_survives_the_close_of_its_client() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 0.001, "librdkafka");
    let heartbeat = encode_request(5, &HeartbeatRequest::default(), 4);
    connection.send_from_client(&[encode_commits(2..5, 1), heartbeat, encode_commits(6..9, 1)].concat());
    connection.close_client();
    connection.send_from_client(&[]);
    assert_eq!(connection.serve_commits(|_| 0), [[(0, 4)]]);
    assert_eq!(connection.connection.advance_broker_close(connection.now), BrokerClose::ConfirmWrites);
    connection.send_from_client(&[]);
    assert_eq!(connection.connection.advance_broker_close(connection.now), BrokerClose::AwaitResponses);
    assert_eq!(connection.serve_commits(|_| 0), [[(0, 8)]]);
    assert_eq!(connection.connection.advance_broker_close(connection.now), BrokerClose::Reset);
}

#[test]
fn shutdown_stores_and_acknowledges_waiting_commits() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 0.001, "librdkafka");
    connection.send_from_client(&encode_commits(2..4, 1));
    connection.shut_down();
    assert!(!connection.has_sent_all_responses());
    connection.send_from_client(&[]);
    assert_eq!(connection.serve_commits(|_| 0), [[(0, 3)]]);
    assert_eq!(connection.take_commit_results(), [(2, 0), (3, 0)]);
    assert!(connection.has_sent_all_responses());
}

#[test]
fn batch_size_is_bounded() {
    let mut connection = connect_in_debt(Key::OffsetCommitRate, 0.001, "librdkafka");
    connection.send_from_client(&encode_commits(2..50_000, 1));
    assert_eq!(connection.serve_commits(|_| 0).len(), 1, "too many responses must end a batch");

    let mut connection = connect_in_debt(Key::OffsetCommitRate, 1.0, "librdkafka");
    connection.send_from_client(&encode_commits(2..3000, i32::MAX));
    connection.run_until(1000);
    assert_eq!(connection.serve_commits(|_| 0)[0].len(), (512 << 10) / 257);
}

#[test]
fn shadow_rule_merges_nothing() {
    let mut connection = TestConnection::with_rate(1 << 30);
    let entity = Entity { client_id: Name::Default, ..Entity::default() };
    let change = Change { mode: Mode::Shadow, ..Change::new(entity, Key::OffsetCommitRate, Some(1.0)) };
    connection.context.quotas.apply_changes([change], connection.now);
    connection.send_from_client(&encode_commits(1..100, 1));
    assert_eq!(connection.broker_received, encode_commits(1..100, 1));
}

#[test]
fn measured_rate_includes_commits_that_pass_without_a_charge() {
    for mode in Mode::ALL {
        let mut connection = TestConnection::with_rate(1 << 30);
        let entity = Entity { client_id: Name::Default, ..Entity::default() };
        let change = Change { mode, ..Change::new(entity, Key::OffsetCommitRate, Some(0.001)) };
        connection.context.quotas.apply_changes([change], connection.now);
        for id in 1..=10 {
            connection.send_from_client(&encode_commits(id..id + 1, 1));
            connection.run_until(id as u64 * 3000);
            assert_eq!(connection.serve_commits(|_| 0).len(), 1);
        }
        let mut used = 0.0;
        connection
            .context
            .quotas
            .sample_buckets(Duration::from_secs(30), crate::clock::now(), |sample| used += sample.used);
        assert_eq!(used, 10.0, "{mode}");
    }
}
