//! `metadata_request_rate`, `offset_commit_rate` and `group_join_rate`, with raw clients.

use std::collections::HashSet;
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use kafka_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use kafka_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use kafka_protocol::messages::*;
use weir_tests::{
    Cluster, DEFAULT_TIMEOUT, RawClient, Topic, Valkey, Weir, generate_unique_name, raw, wait_for, wait_until,
    wait_until_equal,
};

use super::format_rule;
use crate::fleet_upgrade::wait_for_fleet;
use crate::{WINDOW_SECONDS, build_produce, receive_produce_error};

/// A new group whose coordinator has loaded.
pub struct Group {
    pub id: GroupId,
    coordinator_id: i32,
    /// Connected to the coordinator, without a proxy.
    observer: RawClient,
}

impl Group {
    pub fn create_group(cluster: &Cluster, topic: &Topic) -> Self {
        let id = GroupId(generate_unique_name("group").into());
        wait_for("the group's coordinator to load", DEFAULT_TIMEOUT, || {
            let request = FindCoordinatorRequest::default().with_key(id.0.clone());
            let response = RawClient::connect(cluster.bootstrap()).call_api(&request, 2).body;
            let coordinator_id = (response.error_code == 0).then_some(response.node_id.0)?;
            let observer = RawClient::connect(cluster.address(coordinator_id));
            let mut group = Self { id: id.clone(), coordinator_id, observer };
            group.fetch_offset(topic).map(|_| group)
        })
    }

    /// Returns the committed offset of partition 0, or `None` if the coordinator fails the request.
    pub fn fetch_offset(&mut self, topic: &Topic) -> Option<i64> {
        let topic = OffsetFetchRequestTopic::default().with_name(to_topic_name(topic)).with_partition_indexes(vec![0]);
        let request = OffsetFetchRequest::default().with_group_id(self.id.clone()).with_topics(Some(vec![topic]));
        let response = self.observer.call_api(&request, 7).body;
        (response.error_code == 0).then(|| response.topics[0].partitions[0].committed_offset)
    }

    fn connect_client(&self, weir: &Weir) -> RawClient {
        RawClient::connect(weir.broker_address(self.coordinator_id)).with_client_id("app")
    }

    fn build_commit(&self, topic: &Topic, offset: i64) -> OffsetCommitRequest {
        let partition = OffsetCommitRequestPartition::default().with_committed_offset(offset);
        let topic =
            OffsetCommitRequestTopic::default().with_name(to_topic_name(topic)).with_partitions(vec![partition]);
        OffsetCommitRequest::default().with_group_id(self.id.clone()).with_topics(vec![topic])
    }
}

fn to_topic_name(topic: &Topic) -> TopicName {
    TopicName(topic.name.clone().into())
}

fn get_used_total(weir: &Weir, key: &str) -> f64 {
    weir.scrape_metrics().sum_samples("weir_limit_used_total", &[("key", key)])
}

#[test]
fn pipelined_commits_are_limited_and_the_last_is_stored() {
    const COMMIT_COUNT: i64 = 1000;
    let (cluster, rate) = (Cluster::shared(), 5.0);
    let topic = cluster.create_topic(&[1]);
    for key in ["request_rate", "offset_commit_rate"] {
        let weir = Weir::start(cluster, &format_rule("client_id = 'app'", &format!("{key} = {rate}")));
        let mut group = Group::create_group(cluster, &topic);
        let (mut client, start, mut stored_offsets) = (group.connect_client(&weir), Instant::now(), HashSet::new());
        for offset in 1..=COMMIT_COUNT {
            client.send_request(&group.build_commit(&topic, offset), 8);
            if offset % 10 == 0 {
                thread::sleep(Duration::from_millis(20));
                stored_offsets.insert(group.fetch_offset(&topic));
            }
        }
        for _ in 0..COMMIT_COUNT {
            assert_eq!(client.receive_response::<OffsetCommitRequest>().body.topics[0].partitions[0].error_code, 0);
        }
        assert_eq!(group.fetch_offset(&topic), Some(COMMIT_COUNT));
        let max_count = rate * (start.elapsed().as_secs_f64() + WINDOW_SECONDS) + 1.0;
        // The observer can also see the state before the first commit.
        let stored_count = stored_offsets.len() as f64 - 1.0;
        assert!(stored_count <= max_count, "{key}: {stored_count} commits of at most {max_count}");
        wait_until("the limit to report every stored commit", || get_used_total(&weir, key) >= stored_count);
        assert!(get_used_total(&weir, key) <= max_count);

        (1..=COMMIT_COUNT).for_each(|offset| _ = client.send_request(&group.build_commit(&topic, 5000 + offset), 8));
        client.stream().shutdown(std::net::Shutdown::Write).unwrap();
        wait_until_equal("a closed client's last commit", Some(5000 + COMMIT_COUNT), || group.fetch_offset(&topic));
    }
}

#[test]
fn limit_reports_requests_that_pass_without_a_charge() {
    let (cluster, limit) = (Cluster::shared(), "request_rate = 0.1");
    let weir = Weir::start(cluster, &format_rule("client_id = 'app'", limit));
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("app");
    (0..10).for_each(|_| _ = client.call_api(&HeartbeatRequest::default(), 4));
    wait_until_equal("the limit's total", 10.0, || get_used_total(&weir, "request_rate"));
}

#[test]
fn metadata_storm_does_not_delay_produce() {
    let cluster = Cluster::shared();
    let topic = cluster.create_topic(&[1]);
    let weir = Weir::start(cluster, &format_rule("client_id = 'app'", "metadata_request_rate = 2"));
    let (mut client, start) = (RawClient::connect(weir.broker_address(1)).with_client_id("app"), Instant::now());
    // Holding each of these for its quota would take 50 s.
    (0..100).for_each(|_| _ = client.send_request(&raw::build_metadata_request(&topic), 12));
    client.send_request(&build_produce(&topic, "p", 0..1, 10), 12);
    for _ in 0..100 {
        let response = client.receive_response::<MetadataRequest>().body;
        let broker =
            response.brokers.iter().find(|broker| broker.node_id == response.topics[0].partitions[0].leader_id);
        assert_eq!(broker.unwrap().port, i32::from(weir.broker_address(1).port()));
    }
    assert_eq!(receive_produce_error(&mut client), 0);
    assert!(start.elapsed() < Duration::from_secs(15));
    let max_count = 2.0 * (start.elapsed().as_secs_f64() + WINDOW_SECONDS) + 1.0;
    wait_until("the limit to be sampled", || get_used_total(&weir, "metadata_request_rate") > 0.0);
    assert!(get_used_total(&weir, "metadata_request_rate") <= max_count);
}

#[test]
fn held_rejoin_leaves_the_group_stable_and_never_delays_a_rebalance() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_rule("client_id = 'app'", "group_join_rate = 0.001"));
    let mut group = Group::create_group(cluster, &cluster.create_topic(&[1]));
    let join = JoinGroupRequest::default()
        .with_group_id(group.id.clone())
        .with_protocol_type("test".into())
        .with_protocols(vec![JoinGroupRequestProtocol::default().with_name("any".into())])
        .with_session_timeout_ms(60_000)
        .with_rebalance_timeout_ms(60_000);
    let mut looper = group.connect_client(&weir);
    let JoinGroupResponse { member_id, generation_id, .. } = looper.call_api(&join, 3).body;
    let sync = SyncGroupRequest::default().with_group_id(group.id.clone()).with_member_id(member_id.clone());
    assert_eq!(looper.call_api(&sync.with_generation_id(generation_id), 2).body.error_code, 0);

    let start = Instant::now();
    looper.send_request(&join.clone().with_member_id(member_id.clone()), 3);
    thread::sleep(Duration::from_secs(1));
    let heartbeat = HeartbeatRequest::default().with_group_id(group.id.clone()).with_member_id(member_id);
    let response = group.observer.call_api(&heartbeat.with_generation_id(generation_id), 2).body;
    assert_eq!(response.error_code, 0, "the rejoin has started a rebalance");

    // The new member's join completes only when the looper's has reached the broker. Its deadline is 15 s.
    assert_eq!(group.observer.call_api(&join, 3).body.generation_id, generation_id + 1);
    assert_eq!(looper.receive_response::<JoinGroupRequest>().body.generation_id, generation_id + 1);
    assert!(start.elapsed() < Duration::from_secs(10));
}

#[test]
fn fleet_shares_a_live_metadata_rate() {
    const RATE: f64 = 40.0;
    let (cluster, store) = (Cluster::shared(), Valkey::start(""));
    let request = raw::build_metadata_request(&cluster.create_topic(&[1]));
    let proxies = [(); 2].map(|()| Weir::start(cluster, &store.to_fleet_config()));
    wait_for_fleet(&proxies);
    let values = format!("metadata_request_rate={RATE},offset_commit_rate=50,group_join_rate=0.5");
    proxies[0].run_cli(&["quota", "set", "--client-id", "app", "--scope", "cluster", &values]).unwrap();
    wait_until("the rules to replicate", || {
        let explanation = proxies[1].run_cli(&["explain", "--client-id", "app"]).unwrap();
        explanation.contains("group_join_rate of 0.5 over the cluster")
    });
    assert!(proxies[1].run_cli(&["quota", "export"]).unwrap().contains("offset_commit_rate = 50"));

    let (start, seconds) = (Instant::now() + Duration::from_secs(2), 4.0);
    let count_responses = |weir: &Weir, broker_id| {
        let (mut client, mut count) = (RawClient::connect(weir.broker_address(broker_id)).with_client_id("app"), 0.0);
        (0..20).for_each(|_| _ = client.send_request(&request, 12));
        while start.elapsed().as_secs_f64() < seconds {
            client.send_request(&request, 12);
            client.receive_response::<MetadataRequest>();
            count += f64::from(Instant::now() > start);
        }
        count
    };
    let total = thread::scope(|scope| {
        let other = scope.spawn(|| count_responses(&proxies[1], 2));
        count_responses(&proxies[0], 1) + other.join().unwrap()
    });
    let ratio = total / seconds / RATE;
    eprintln!("{ratio:.3} of the limit");
    assert!((crate::MIN_RATE_RATIO..=1.1 + WINDOW_SECONDS / seconds).contains(&ratio), "{ratio:.3} of the limit");
}
