use kafka_protocol::messages::fetch_request::ForgottenTopic;
use kafka_protocol::messages::fetch_response::{FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::{FetchResponse, MetadataRequest, MetadataResponse, TopicName};

use super::*;

fn to_topic_name(text: &str) -> TopicName {
    TopicName(text.to_owned().into())
}

/// Returns a proxy that limits the topic "slow" to 10 kB/s.
pub(super) fn create_proxy_with_topic_rule() -> Arc<ClusterContext> {
    create_proxy_with_rule(Entity { topic: Name::Exact("slow".into()), ..Entity::default() }, 10_000)
}

pub(super) fn encode_produce_to(id: i32, topics: &[(&str, usize)]) -> Vec<u8> {
    let topics = topics
        .iter()
        .map(|(topic, size)| create_produce_request(*size).topic_data.remove(0).with_name(to_topic_name(topic)));
    encode_request(id, &create_produce_request(0).with_topic_data(topics.collect()), VERSION)
}

#[test]
fn topic_found_mid_stream_holds_request_tail() {
    let (context, start) = (create_proxy_with_topic_rule(), clock::now());
    let [mut indebted, mut multi_topic] = [(); 2].map(|()| TestConnection::new(&context, start));
    indebted.send_from_client(&encode_produce_to(1, &[("slow", 30_000)]));
    indebted.send_from_client(&encode_produce_to(2, &[("free", 90_000)]));
    assert_eq!(indebted.acknowledge_produce_requests(), [1, 2]);

    let requests = [3, 4].map(|id| encode_produce_to(id, &[("free", 50_000), ("slow", 10_000)]));
    multi_topic.send_from_client(&requests.concat());
    multi_topic.run_until(1900);
    assert!(multi_topic.take_forwarded_requests().is_empty() && multi_topic.broker_received.len() > 40_000);
    multi_topic.run_until(2100);
    assert_eq!(
        (multi_topic.take_forwarded_requests(), multi_topic.broker_received.len()),
        (vec![(3, requests[0].clone())], 0)
    );
    multi_topic.run_until(3100);
    assert_eq!(multi_topic.take_forwarded_requests(), [(4, requests[1].clone())]);
}

#[test]
fn held_request_tail_aborts_after_timeout() {
    let (context, start) = (create_proxy_with_topic_rule(), clock::now());
    let [mut indebted, mut multi_topic] = [(); 2].map(|()| TestConnection::new(&context, start));
    indebted.send_from_client(&encode_produce_to(1, &[("slow", 400_000)]));
    multi_topic.send_from_client(&encode_produce_to(2, &[("free", 50_000), ("slow", 10)]));
    multi_topic.run_until(60_000);
    assert_eq!(
        (multi_topic.take_forwarded_requests(), multi_topic.close_reason()),
        (vec![], Some(&CloseReason::ProduceExpired))
    );
}

#[test]
fn topic_rejection_sets_ordering_barrier() {
    let mut connection = TestConnection::new(&create_proxy_with_topic_rule(), clock::now());
    connection.send_from_client(
        &[
            encode_produce_to(1, &[("slow", 900_000)]),
            encode_produce_to(2, &[("slow", 9)]),
            encode_produce_to(3, &[("free", 9)]),
        ]
        .concat(),
    );
    assert_eq!(connection.acknowledge_produce_requests(), [1]);
    connection.run_until(29_000);
    assert!(connection.acknowledge_produce_requests().is_empty());
    assert_eq!(connection.take_responses::<ProduceResponse>().len(), 3);
}

#[test]
fn fetch_session_is_throttled_until_topic_forgotten() {
    let mut connection = TestConnection::new(&create_proxy_with_topic_rule(), clock::now());
    let respond_to_fetch = |connection: &mut TestConnection, id, records: usize| {
        assert_eq!(connection.take_forwarded_requests().len(), 1);
        let partition = PartitionData::default().with_records(Some(vec![0; records].into()));
        let topic =
            FetchableTopicResponse::default().with_topic(to_topic_name("slow")).with_partitions(vec![partition]);
        connection.send_from_broker(&encode_response(
            id,
            &FetchResponse::default().with_session_id(9).with_responses(vec![topic]),
            VERSION,
        ));
    };
    let mut initial_fetch = create_fetch_request().with_session_epoch(0);
    initial_fetch.topics[0].topic = to_topic_name("slow");
    connection.send_from_client(&encode_request(1, &initial_fetch, VERSION));
    respond_to_fetch(&mut connection, 1, 30_000);

    let next = create_fetch_request().with_topics(Vec::new()).with_session_id(9).with_session_epoch(1);
    connection.send_from_client(&encode_request(2, &next, VERSION));
    connection.run_until(1900);
    assert_eq!(connection.take_forwarded_requests(), []);
    connection.run_until(2100);
    respond_to_fetch(&mut connection, 2, 0);

    let mut other = TestConnection::new(&connection.context, connection.now);
    other.send_from_client(&encode_request(1, &initial_fetch, VERSION));
    respond_to_fetch(&mut other, 1, 900_000);
    let forgotten = ForgottenTopic::default().with_topic(to_topic_name("slow")).with_partitions(vec![0]);
    let mut free_topics = create_fetch_request().topics;
    free_topics[0].topic = to_topic_name("free");
    let switch = next.with_topics(free_topics.clone()).with_forgotten_topics_data(vec![forgotten]);
    connection.send_from_client(&encode_request(3, &switch, VERSION));
    assert_eq!(connection.take_responses::<FetchResponse>().pop().unwrap().1.error_code, 71);
    connection.send_from_client(&encode_request(4, &initial_fetch.with_topics(free_topics), VERSION));
    respond_to_fetch(&mut connection, 4, 0);
}

#[test]
fn requested_and_forgotten_topic_is_throttled() {
    let (context, start) = (create_proxy_with_topic_rule(), clock::now());
    let subject = QuotaSubject::Topic(b"slow");
    context
        .quotas
        .resolve_budget(Mode::Enforce, Direction::Fetch, subject, &[1], start)
        .unwrap()
        .charge_bytes(900_000, start);
    let forgotten = ForgottenTopic::default().with_topic(to_topic_name("slow")).with_partitions(vec![0]);
    let mut initial_fetch = create_fetch_request().with_session_epoch(0).with_forgotten_topics_data(vec![forgotten]);
    initial_fetch.topics[0].topic = to_topic_name("slow");
    let mut connection = TestConnection::new(&context, start);
    connection.send_from_client(&encode_request(1, &initial_fetch, VERSION));
    assert_eq!(connection.take_forwarded_requests(), []);
}

#[test]
fn unresolved_topic_id_does_not_block_produce() {
    let mut connection = TestConnection::new(&create_proxy_with_topic_rule(), clock::now());
    connection.send_from_client(&encode_request(1, &create_produce_request(100), 13));
    let [lookup] = &take_frames(&mut connection.broker_received)[..] else {
        panic!("expected only the Metadata request")
    };
    assert_eq!(decode_request_body::<MetadataRequest>(lookup, 12).topics.unwrap().len(), 1);
    connection.send_from_broker(&encode_response(0, &MetadataResponse::default(), 12));
    connection.send_from_broker(&encode_response(1, &ProduceResponse::default(), 13));
    assert_eq!(take_frames(&mut connection.broker_received).len(), 1);

    let mut lookup_count = 0;
    for second in 2..6 {
        connection.run_until(second * 2000);
        connection.send_from_client(&encode_produce_to(7, &[("free", 10)]));
        if connection.broker_received[8..12] == [0; 4] {
            lookup_count += 1;
            connection.broker_received.clear();
            connection.send_from_broker(&encode_response(0, &MetadataResponse::default(), 12));
        }
        assert_eq!(connection.acknowledge_produce_requests(), [7]);
    }
    assert_eq!(lookup_count, 1);
}
