//! No response contains a real broker address, at any API version that weir advertises.
//!
//! Each test also sends the request directly, to prove that the broker's response contains an address.

mod share;

use std::ops::RangeInclusive;

use kafka_protocol::messages::{
    ApiVersionsRequest, BrokerId, DescribeClusterRequest, DescribeQuorumRequest, FindCoordinatorRequest,
    MetadataRequest, ProduceRequest, TopicName, describe_quorum_request,
};
use kafka_protocol::protocol::{Request, StrBytes};
use weir_tests::raw::{self, RawResponse};
use weir_tests::{Cluster, RawClient, Topic, Weir, wait_until};

use crate::{NOT_LEADER_OR_FOLLOWER, build_produce};

/// The brokers advertise this host and the proxy does not, so a leak is visible in the response bytes.
const BROKER_HOST: &str = "127.0.0.1";
const ADVERTISED_HOST: &str = "weir.invalid";
/// Requests go to `TARGET_BROKER` for partitions that `LEADER_BROKER` leads.
const TARGET_BROKER: i32 = 2;
const LEADER_BROKER: i32 = 1001;

#[test]
fn metadata_advertises_only_proxy_addresses() {
    let mut connections = ConnectionPair::new();
    let request = raw::build_metadata_request(&Cluster::shared().create_topic(&Cluster::SHARED_IDS));
    for version in connections.get_versions::<MetadataRequest>(0) {
        let (mut expected, mut proxied) = connections.call_both(&request, version);
        for broker in &mut expected.brokers {
            (broker.host, broker.port) = connections.get_advertised_address(broker.node_id);
        }
        // A broker reports a random broker as the controller.
        expected.controller_id = proxied.controller_id;
        for reply in [&mut expected, &mut proxied] {
            reply.brokers.sort_by_key(|broker| broker.node_id);
        }
        assert_eq!(proxied, expected, "v{version}");
    }
}

#[test]
fn describe_cluster_advertises_only_proxy_addresses() {
    let mut connections = ConnectionPair::new();
    for version in connections.get_versions::<DescribeClusterRequest>(0) {
        let (mut expected, mut proxied) = connections.call_both(&DescribeClusterRequest::default(), version);
        for broker in &mut expected.brokers {
            (broker.host, broker.port) = connections.get_advertised_address(broker.broker_id);
        }
        expected.controller_id = proxied.controller_id;
        for reply in [&mut expected, &mut proxied] {
            reply.brokers.sort_by_key(|broker| broker.broker_id);
        }
        assert_eq!(proxied, expected, "v{version}");
    }
}

#[test]
fn find_coordinator_advertises_only_proxy_addresses() {
    let mut connections = ConnectionPair::new();
    // These group ids hash to the three partitions of `__consumer_offsets`.
    let groups = ["a", "b", "c"].map(StrBytes::from).to_vec();
    let single = FindCoordinatorRequest::default().with_key(groups[0].clone());
    let batched = FindCoordinatorRequest::default().with_coordinator_keys(groups);
    wait_until("the offsets topic", || {
        let coordinators = connections.direct.call_api(&batched, 4).body.coordinators;
        coordinators.iter().all(|coordinator| coordinator.error_code == 0)
    });

    for version in connections.get_versions::<FindCoordinatorRequest>(0) {
        let request = if version < 4 { &single } else { &batched };
        let (mut expected, proxied) = connections.call_both(request, version);
        if version < 4 {
            (expected.host, expected.port) = connections.get_advertised_address(expected.node_id);
        }
        for coordinator in &mut expected.coordinators {
            (coordinator.host, coordinator.port) = connections.get_advertised_address(coordinator.node_id);
        }
        assert_eq!(proxied, expected, "v{version}");
    }
}

#[test]
fn describe_quorum_omits_controller_listeners() {
    let mut connections = ConnectionPair::new();
    let topic = describe_quorum_request::TopicData::default()
        .with_topic_name(TopicName("__cluster_metadata".into()))
        .with_partitions(vec![Default::default()]);
    let request = DescribeQuorumRequest::default().with_topics(vec![topic]);
    for version in connections.get_versions::<DescribeQuorumRequest>(2) {
        let (direct, proxied) = connections.call_both(&request, version);
        assert!(proxied.nodes.iter().all(|node| node.listeners.is_empty()), "{proxied:?}");
        let [direct, proxied] = [direct, proxied].map(|response| response.topics[0].partitions[0].leader_id);
        assert_eq!(proxied, direct);
    }
}

#[test]
fn produce_leader_hint_leaks_no_broker_address() {
    let mut connections = ConnectionPair::new();
    let request = build_produce(&create_replicated_topic(), "lost", 0..1, 100);
    for version in connections.get_versions::<ProduceRequest>(10) {
        let (direct, proxied) = connections.call_both(&request, version);
        assert_eq!(direct.responses[0].partition_responses[0].error_code, NOT_LEADER_OR_FOLLOWER);
        assert_eq!(proxied.responses, direct.responses, "v{version}");
        for hint in proxied.node_endpoints {
            assert_eq!((hint.host, hint.port), connections.get_advertised_address(hint.node_id), "v{version}");
        }
    }
}

#[test]
fn fetch_leader_hint_leaks_no_broker_address() {
    let mut connections = ConnectionPair::new();
    let topic = Cluster::shared().create_topic(&[TARGET_BROKER, LEADER_BROKER]);
    connections.direct.call_api(&build_produce(&topic, "filler", 0..500, 1000), 12);
    // The leader hint follows the first partition's records, so the proxy has already forwarded the frame size.
    let mut request = raw::build_fetch_request(&topic, 0, 0);
    let misdirected = request.topics[0].partitions[0].clone().with_partition(1);
    request.topics[0].partitions.push(misdirected);

    // The proxy does not advertise these versions, but a client can send them without calling ApiVersions.
    for version in 16..=18 {
        let (direct, proxied) = connections.call_both(&request, version);
        let partitions = &direct.responses[0].partitions;
        assert!(partitions[0].records.as_ref().is_some_and(|records| records.len() > 500_000));
        assert_eq!(partitions[1].error_code, NOT_LEADER_OR_FOLLOWER);
        assert!(proxied.responses == direct.responses, "v{version} changed the partitions");
        for hint in proxied.node_endpoints {
            assert_eq!((hint.host, hint.port), connections.get_advertised_address(hint.node_id), "v{version}");
        }
    }
}

/// A direct and a proxied connection to the same broker.
struct ConnectionPair {
    direct: RawClient,
    proxied: RawClient,
    weir: Weir,
}

impl ConnectionPair {
    fn new() -> Self {
        let cluster = Cluster::shared();
        let weir = Weir::start(cluster, &format!("listen.advertised_host = {ADVERTISED_HOST:?}"));
        let [direct, proxied] =
            [cluster.address(TARGET_BROKER), weir.broker_address(TARGET_BROKER)].map(RawClient::connect);
        Self { direct, proxied, weir }
    }

    /// Returns the versions of `R` that the proxy advertises, starting at `first`.
    fn get_versions<R: Request>(&mut self, first: i16) -> RangeInclusive<i16> {
        let api_versions = self.proxied.call_api(&ApiVersionsRequest::default(), 0).body.api_keys;
        let api = api_versions.iter().find(|api| api.api_key == R::KEY).expect("an advertised API");
        let versions = first.max(api.min_version)..=api.max_version;
        assert!(!versions.is_empty(), "no version to test in {api:?}");
        versions
    }

    /// Sends `request` on both connections. Returns the direct response, then the proxied one.
    #[track_caller]
    fn call_both<R: Request>(&mut self, request: &R, version: i16) -> (R::Response, R::Response) {
        let direct = self.direct.call_api(request, version);
        assert_no_address_leak(direct, self.proxied.call_api(request, version), version)
    }

    fn get_advertised_address(&self, id: BrokerId) -> (StrBytes, i32) {
        (ADVERTISED_HOST.into(), self.weir.broker_address(id.0).port().into())
    }
}

/// Searches the raw bytes, which also detects an address in a field that clients skip.
#[track_caller]
fn assert_no_address_leak<T>(direct: RawResponse<T>, proxied: RawResponse<T>, version: i16) -> (T, T) {
    let contains_broker_host =
        |reply: &RawResponse<T>| reply.bytes.windows(BROKER_HOST.len()).any(|window| window == BROKER_HOST.as_bytes());
    assert!(contains_broker_host(&direct), "the broker's v{version} reply has no address: {:?}", direct.bytes);
    assert!(!contains_broker_host(&proxied), "the proxy's v{version} reply has a real address");
    (direct.body, proxied.body)
}

fn create_replicated_topic() -> Topic {
    Cluster::shared().create_replicated_topic(&[&[LEADER_BROKER, TARGET_BROKER]])
}
