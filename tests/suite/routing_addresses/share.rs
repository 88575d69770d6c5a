//! Address rewriting in ShareFetch and ShareAcknowledge responses, which need a share session.

use kafka_protocol::messages::read_share_group_state_request::{PartitionData, ReadStateData};
use kafka_protocol::messages::share_acknowledge_request::{
    AcknowledgePartition, AcknowledgeTopic, AcknowledgementBatch,
};
use kafka_protocol::messages::share_fetch_request::FetchTopic;
use kafka_protocol::messages::{
    FindCoordinatorRequest, GroupId, ReadShareGroupStateRequest, ShareAcknowledgeRequest, ShareFetchRequest,
    ShareGroupHeartbeatRequest,
};
use weir_tests::{Cluster, RawClient, Topic, generate_unique_name, wait_until};

use super::{ConnectionPair, TARGET_BROKER, assert_no_address_leak, create_replicated_topic};
use crate::{NOT_LEADER_OR_FOLLOWER, build_produce};

/// A member id is a base64-encoded UUID.
const MEMBER_ID: &str = "AAAAAAAAAAAAAAAAAAAAZA";

#[test]
fn share_fetch_leader_hint_leaks_no_broker_address() {
    let mut connections = ConnectionPair::new();
    let topic = create_replicated_topic();
    for version in connections.get_versions::<ShareFetchRequest>(1) {
        let direct = connections.direct.call_api(&build_share_fetch(&topic, &generate_unique_name("share")), version);
        let proxied = connections.proxied.call_api(&build_share_fetch(&topic, &generate_unique_name("share")), version);
        let (direct, proxied) = assert_no_address_leak(direct, proxied, version);
        assert_eq!(direct.responses[0].partitions[0].error_code, NOT_LEADER_OR_FOLLOWER);
        assert_eq!(proxied.responses, direct.responses, "v{version}");
        for hint in proxied.node_endpoints {
            assert_eq!((hint.host, hint.port), connections.get_advertised_address(hint.node_id), "v{version}");
        }
    }
}

#[test]
fn share_acknowledge_leader_hint_leaks_no_broker_address() {
    let cluster = Cluster::shared();
    let mut connections = ConnectionPair::new();
    let topic = cluster.create_topic(&[TARGET_BROKER]);
    connections.direct.call_api(&build_produce(&topic, "shared", 0..1, 100), 12);

    for version in connections.get_versions::<ShareAcknowledgeRequest>(1) {
        let [direct, proxied] = [&mut connections.direct, &mut connections.proxied].map(|client| {
            let group = cluster.create_share_group();
            let session = build_share_fetch(&topic, &group);
            wait_until("the record to be acquired", || {
                join_share_group(&topic, &group);
                let fetched = client.call_api(&session, version).body.responses;
                fetched.iter().flat_map(|topic| &topic.partitions).any(|item| !item.acquired_records.is_empty())
            });
            fence_leader(&topic, &group);
            client.call_api(&build_share_acknowledge(&topic, session), version)
        });
        let (direct, proxied) = assert_no_address_leak(direct, proxied, version);
        let [direct_partition, proxied_partition] = [&direct, &proxied].map(|item| &item.responses[0].partitions[0]);
        assert_eq!(direct_partition.error_code, NOT_LEADER_OR_FOLLOWER);
        assert_eq!(proxied_partition.error_code, NOT_LEADER_OR_FOLLOWER);
        assert_eq!(proxied_partition.current_leader, direct_partition.current_leader);
        for hint in proxied.node_endpoints {
            assert_eq!((hint.host, hint.port), connections.get_advertised_address(hint.node_id), "v{version}");
        }
    }
}

/// Subscribes to `topic`, because `group` has no share state for it until a member does.
fn join_share_group(topic: &Topic, group: &str) {
    let cluster = Cluster::shared();
    let find = FindCoordinatorRequest::default().with_key(group.to_owned().into());
    let coordinator = RawClient::connect(cluster.bootstrap()).call_api(&find, 3).body;
    if coordinator.error_code == 0 {
        let heartbeat = ShareGroupHeartbeatRequest::default()
            .with_group_id(GroupId(group.to_owned().into()))
            .with_member_id(MEMBER_ID.into())
            .with_subscribed_topic_names(Some(vec![topic.to_wire_name()]));
        RawClient::connect(cluster.address(coordinator.node_id.0)).call_api(&heartbeat, 1);
    }
}

/// Reads the share state with a higher leader epoch, as a new leader would. A follower responds to ShareAcknowledge
/// with "unknown partition" and no hint; only a fenced leader that has not yet seen the leader change sends one.
fn fence_leader(topic: &Topic, group: &str) {
    let partition = PartitionData::default().with_leader_epoch(1);
    let state = ReadStateData::default().with_topic_id(topic.id).with_partitions(vec![partition]);
    let read = ReadShareGroupStateRequest::default().with_group_id(group.to_owned().into()).with_topics(vec![state]);
    let accepted = Cluster::shared()
        .addresses()
        .into_iter()
        .any(|broker| RawClient::connect(broker).call_api(&read, 0).body.results[0].partitions[0].error_code == 0);
    assert!(accepted, "no broker coordinates {group}");
}

fn build_share_fetch(topic: &Topic, group: &str) -> ShareFetchRequest {
    let fetch_topic = FetchTopic::default().with_topic_id(topic.id).with_partitions(vec![Default::default()]);
    ShareFetchRequest::default()
        .with_group_id(Some(GroupId(group.to_owned().into())))
        .with_member_id(Some(MEMBER_ID.into()))
        .with_max_bytes(1 << 20)
        .with_max_records(10)
        .with_batch_size(10)
        .with_topics(vec![fetch_topic])
}

fn build_share_acknowledge(topic: &Topic, session: ShareFetchRequest) -> ShareAcknowledgeRequest {
    const ACCEPT: i8 = 1;
    let batch = AcknowledgementBatch::default().with_acknowledge_types(vec![ACCEPT]);
    let partition = AcknowledgePartition::default().with_acknowledgement_batches(vec![batch]);
    let accepted = AcknowledgeTopic::default().with_topic_id(topic.id).with_partitions(vec![partition]);
    ShareAcknowledgeRequest::default()
        .with_group_id(session.group_id)
        .with_member_id(session.member_id)
        .with_share_session_epoch(1)
        .with_topics(vec![accepted])
}
