use kafka_protocol::messages::fetch_response::{FetchResponse, FetchableTopicResponse, PartitionData};
use kafka_protocol::messages::metadata_response::MetadataResponseBroker;
use kafka_protocol::messages::{ApiVersionsRequest, BrokerId, MetadataRequest, MetadataResponse};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn create_metadata_response(host: &'static str, port: i32) -> MetadataResponse {
    let broker = MetadataResponseBroker::default().with_node_id(BrokerId(1)).with_host(host.into()).with_port(port);
    MetadataResponse::default().with_brokers(vec![broker])
}

/// Returns a request, the broker's response and the response that the client should receive.
fn create_exchange(id: i32, kind: u8, size: usize) -> [Vec<u8>; 3] {
    let produce_response = encode_response(id, &ProduceResponse::default(), VERSION);
    match kind {
        0 => [encode_produce(id, size), produce_response.clone(), produce_response],
        1 => [encode_request(id, &create_produce_request(size).with_acks(0), VERSION), Vec::new(), Vec::new()],
        2 => {
            let partition = PartitionData::default().with_records(Some(vec![0; size].into()));
            let topic = FetchableTopicResponse::default().with_partitions(vec![partition]);
            let fetch_response =
                encode_response(id, &FetchResponse::default().with_responses(vec![topic; size % 3]), VERSION);
            [encode_request(id, &create_fetch_request(), VERSION), fetch_response.clone(), fetch_response]
        }
        _ => [
            encode_request(id, &MetadataRequest::default(), VERSION),
            encode_response(id, &create_metadata_response("b-1", 9092), VERSION),
            encode_response(id, &create_metadata_response("weir", 19101), VERSION),
        ],
    }
}

fn split_into_chunks<'b>(mut bytes: &'b [u8], lengths: &'b [usize]) -> impl Iterator<Item = &'b [u8]> {
    lengths
        .iter()
        .cycle()
        .map_while(move |length| bytes.split_off(..bytes.len().min(*length)).filter(|chunk| !chunk.is_empty()))
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(9092), failure_persistence: None, ..Default::default() })]

    #[test]
    fn output_is_independent_of_stream_splits(
        request_specs in prop::collection::vec((0..4u8, 0..2000usize), 1..10),
        chunk_lengths in prop::collection::vec(1..300usize, 1..8),
    ) {
        let exchanges: Vec<_> = (1..).zip(request_specs).map(|(id, (kind, size))| create_exchange(id, kind, size)).collect();
        let [requests, responses, expected] =
            [0, 1, 2].map(|index| exchanges.iter().flat_map(|frames| frames[index].clone()).collect::<Vec<_>>());
        // Remove the fetch quota, because it would modify Fetch requests.
        let entity = Entity { client_id: Name::Default, ..Entity::default() };
        let context = create_proxy_with_rule(entity.clone(), 1 << 30);
        context.quotas.apply_changes([Change::new(entity, Key::ConsumerByteRate, None)], clock::now());
        let mut connection = TestConnection::new(&context, clock::now());
        split_into_chunks(&requests, &chunk_lengths).for_each(|bytes| connection.send_from_client(bytes));
        split_into_chunks(&responses, &chunk_lengths).for_each(|bytes| connection.send_from_broker(bytes));
        prop_assert_eq!(connection.broker_received, requests);
        prop_assert_eq!(connection.client_received, expected);
    }

    #[test]
    fn produce_gets_one_response_consistent_with_forwarding(
        writes in prop::collection::vec((0..60_000usize, any::<bool>()), 1..12),
        steps in prop::collection::vec((1..40_000usize, 0..8000u64), 1..12),
        rate in 500..50_000u64,
    ) {
        let frame = |(id, (size, is_acknowledged)): (i32, &(usize, bool))| {
            encode_request(id, &create_produce_request(*size).with_acks(i16::from(*is_acknowledged)), VERSION)
        };
        let frames: Vec<_> = (1..).zip(&writes).map(frame).collect();
        let (stream, lengths) = (frames.concat(), Vec::from_iter(steps.iter().map(|(length, _)| 500 + *length)));
        let (mut connection, mut forwarded_ids) = (TestConnection::with_rate(rate), Vec::new());
        let mut run_for = |connection: &mut TestConnection, millis: u64| {
            for _ in 0..=millis / 500 {
                connection.run_until((connection.now - connection.start).as_millis() as u64 + millis.min(500));
                for (id, frame) in connection.take_forwarded_requests() {
                    assert_eq!(frame, frames[id as usize - 1]);
                    forwarded_ids.push(id);
                    if writes[id as usize - 1].1 {
                        connection.send_from_broker(&encode_response(id, &ProduceResponse::default(), VERSION));
                    }
                }
            }
        };
        for (bytes, (_, wait)) in split_into_chunks(&stream, &lengths).zip(steps.iter().cycle()) {
            connection.send_from_client(bytes);
            run_for(&mut connection, wait * bytes.len() as u64 / 40_000);
        }
        run_for(&mut connection, 30_000 + 1000 * stream.len() as u64 / rate);

        let responses = connection.take_responses::<ProduceResponse>();
        prop_assert!(forwarded_ids.is_sorted_by(|previous, next| previous < next) && responses.is_sorted_by(|previous, next| previous.0 < next.0));
        for (id, (_, is_acknowledged)) in (1..).zip(&writes) {
            let was_accepted = responses.iter().find(|(response_id, _)| *response_id == id).map(|(_, response)| response.responses.is_empty());
            match (was_accepted, connection.close_reason()) {
                (Some(was_accepted), _) => prop_assert_eq!(forwarded_ids.contains(&id), was_accepted),
                (None, None) => prop_assert!(!is_acknowledged && forwarded_ids.contains(&id)),
                (None, Some(cause)) => prop_assert!(*cause == CloseReason::ProduceExpired && !(*is_acknowledged && forwarded_ids.contains(&id))),
            }
        }
    }

    #[test]
    fn corrupt_streams_never_panic_or_spin(corruptions in prop::collection::vec(any::<(prop::sample::Index, u8)>(), 1..6)) {
        let mut requests = [encode_produce(1, 30), encode_request(2, &create_fetch_request(), VERSION), encode_produce(3, 30)].concat();
        let mut responses = encode_response(1, &ProduceResponse::default(), VERSION);
        for (number, (index, byte)) in corruptions.into_iter().enumerate() {
            *index.get_mut(if number % 3 == 2 { &mut responses } else { &mut requests }) = byte;
        }
        let mut connection = TestConnection::with_rate(1);
        connection.client_socket = requests.clone();
        let _ = connection.poll_streams(&responses).and_then(|()| {
            connection.now += Duration::from_secs(28);
            connection.poll_streams(&[])
        });
        prop_assert!(connection.broker_received.len() <= requests.len() + weir_wire::versions::encode_request().1.len());
    }
}

#[test]
fn in_flight_limit_pauses_client_reads() {
    let mut connection = TestConnection::with_rate(1);
    connection.send_from_client(
        &(1..=5000).flat_map(|id| encode_request(id, &ApiVersionsRequest::default(), 0)).collect::<Vec<_>>(),
    );
    assert_eq!(connection.take_forwarded_requests().len(), 1024);
    connection.send_from_broker(&encode_response(1, &kafka_protocol::messages::ApiVersionsResponse::default(), 0));
    assert_eq!(connection.take_forwarded_requests().len(), 1);
}

#[test]
fn correlation_id_mismatch_closes_connection() {
    let mut connection = TestConnection::with_rate(1000);
    connection.send_from_client(&encode_produce(1, 10));
    assert!(matches!(
        connection.poll_streams(&encode_response(2, &ProduceResponse::default(), VERSION)),
        Err(CloseReason::BadResponse(_))
    ));
    assert!(connection.client_received.is_empty());
}

#[test]
fn broker_address_change_closes_connection() {
    let mut connection = TestConnection::with_rate(1000);
    connection.send_from_client(&encode_request(1, &MetadataRequest::default(), VERSION));
    connection.send_from_broker(&encode_response(1, &create_metadata_response("b-9", 9092), VERSION));
    assert_eq!(connection.take_responses(), [(1, create_metadata_response("weir", 19101))]);
    assert_eq!(connection.close_reason(), Some(&CloseReason::BrokerMoved));
}
