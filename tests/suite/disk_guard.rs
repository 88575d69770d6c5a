//! The disk guard, against a broker whose log directory is on a small tmpfs.

use std::time::Duration;

use kafka_protocol::messages::create_acls_request::AclCreation;
use kafka_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use kafka_protocol::messages::{CreateAclsRequest, DeleteRecordsRequest, DeleteTopicsRequest};
use weir_tests::{
    Client, Cluster, Listener, LoadGenerator, Msk, NetworkNamespace, RawClient, Role, Topic, Valkey, Weir, wait_until,
};

use crate::{assert_rate_limited, build_produce, create_connector, start_producer};

const DISK_BYTES: u64 = 128 << 20;
/// Fills the disk in 17 s.
const FAST_RATE: u64 = 8_000_000;
const SMALL_RATE: u64 = 3000;
const LIMIT_METRIC: &str = "weir_disk_topic_limit_bytes_per_second";
const ENFORCE: &str = "overload.mode = 'enforce'\n";

struct SmallDisk<'a> {
    cluster: Cluster,
    network: &'a NetworkNamespace,
    fast_topic: Topic,
    small_topic: Topic,
}

impl SmallDisk<'_> {
    /// The broker frees the space of deleted records within a second, instead of minutes.
    fn run_test(test: impl FnOnce(&SmallDisk)) {
        NetworkNamespace::run_test(|network| {
            let script = format!("mkdir disk; mount -t tmpfs -o size={DISK_BYTES} none disk; pwd");
            let root = network.run_script(&script).trim().to_owned();
            let settings = format!(
                "log.dirs={root}/disk/data\nmetadata.log.dir={root}/metadata\nlog.segment.bytes=4194304
                 log.segment.delete.delay.ms=1\nlog.retention.check.interval.ms=300\nlog.initial.task.delay.ms=0"
            );
            let cluster = Cluster::start_with_settings(&[1], &settings);
            let [fast_topic, small_topic] = [(); 2].map(|()| cluster.create_topic(&[1]));
            test(&SmallDisk { cluster, network, fast_topic, small_topic });
        });
    }

    fn read_free_fraction(&self) -> f64 {
        let free_bytes = self.network.run_script("df --block-size=1 --output=avail disk | tail -1");
        free_bytes.trim().parse::<f64>().unwrap() / DISK_BYTES as f64
    }

    /// Each request has a sixteenth of a second's bytes, so that a busy machine reaches `rate`.
    fn start_fast_producer(&self, weir: &Weir, rate: u64) -> LoadGenerator {
        let request = build_produce(&self.fast_topic, "fast", 0..1, rate as usize / 16);
        let load = LoadGenerator::start_producer(create_connector(weir, 1, "fast"), request, 12);
        load.set_target_rate(Some(rate));
        load
    }

    fn start_small_producer(&self, weir: &Weir) -> LoadGenerator {
        let request = build_produce(&self.small_topic, "small", 0..1, 500);
        let load = LoadGenerator::start_producer(create_connector(weir, 1, "small"), request, 12);
        load.set_target_rate(Some(SMALL_RATE));
        load
    }

    /// Returns the fast topic's limit, once it is the only limited topic.
    fn wait_for_limit(&self, weir: &Weir) -> u64 {
        wait_until("a limit", || weir.scrape_metrics().count_series(LIMIT_METRIC) > 0);
        let metrics = weir.scrape_metrics();
        assert_eq!(metrics.label_values(LIMIT_METRIC, "topic", &[]), [self.fast_topic.name.as_str()]);
        metrics.sum_samples(LIMIT_METRIC, &[]) as u64
    }
}

fn sum_client_metric(weir: &Weir, name: &str, client_id: &str) -> f64 {
    weir.scrape_metrics().sum_samples(name, &[("client_id", client_id)])
}

#[test]
fn fast_topic_is_slowed_until_its_records_are_deleted() {
    SmallDisk::run_test(|disk| {
        let weir = Weir::start(&disk.cluster, ENFORCE);
        let (fast, small) = (disk.start_fast_producer(&weir, FAST_RATE), disk.start_small_producer(&weir));
        let limit = disk.wait_for_limit(&weir);
        let [fast_rate, small_rate] = LoadGenerator::measure_rates([&fast, &small], 4.0);
        let free_fraction = disk.read_free_fraction();
        eprintln!("limit {limit}, fast {fast_rate:.0} B/s, small {small_rate:.0} B/s, {free_fraction:.2} free");
        assert!(fast_rate < FAST_RATE as f64 / 10.0 && free_fraction > 0.05 && small_rate > 0.0);
        assert_eq!(sum_client_metric(&weir, "weir_throttled_seconds_total", "small"), 0.0);

        let name = &disk.fast_topic.name;
        let explanation = weir.run_cli(&["explain", "--topic", name]).unwrap();
        assert!(explanation.starts_with("The disk guard limit of"), "{explanation}");
        wait_until("weir top to name the cause", || {
            let top = weir.run_cli(&["top"]).unwrap();
            top.contains(&format!("The disk guard limits topic {name:?}."))
                && top.lines().any(|line| line.starts_with("fast ") && line.contains("disk guard limit of"))
        });
        assert!(weir.run_doctor().unwrap().contains("Disk guard (enforce): the fullest log directory"));

        let partition = DeleteRecordsPartition::default().with_offset(-1);
        let topic = DeleteRecordsTopic::default().with_name(disk.fast_topic.to_wire_name());
        let request = DeleteRecordsRequest::default().with_topics(vec![topic.with_partitions(vec![partition])]);
        let written_bytes = fast.bytes();
        RawClient::connect(disk.cluster.bootstrap()).call_api(&request.with_timeout_ms(10_000), 2);
        wait_until("the limit to be removed", || weir.read_log().contains("the disk guard has removed its limits"));
        wait_until("the fast topic to resume", || fast.bytes() > written_bytes + FAST_RATE);
    });
}

#[test]
#[ignore = "fills a disk for 20 s"]
fn shadow_mode_reports_limit_and_lets_disk_fill() {
    SmallDisk::run_test(|disk| {
        let weir = Weir::start(&disk.cluster, "");
        let off_weir = Weir::start(&disk.cluster, "overload.mode = 'off'");
        let _loads = [&weir, &off_weir].map(|weir| disk.start_fast_producer(weir, FAST_RATE / 2));
        disk.wait_for_limit(&weir);
        assert!(weir.run_cli(&["top"]).unwrap().contains("The disk guard would limit topic"));
        wait_until("the disk to fill", || disk.read_free_fraction() < 0.01);
        assert!(sum_client_metric(&weir, "weir_shadow_requests_total", "fast") > 10.0);
        assert_eq!(sum_client_metric(&weir, "weir_throttled_seconds_total", "fast"), 0.0);
        assert_eq!(off_weir.scrape_metrics().count_series("weir_disk_usable_bytes"), 0);
    });
}

#[test]
#[ignore = "waits for the poller's lease to expire"]
fn fleet_shares_limit_and_survives_loss_of_poller_and_store() {
    const RATE: u64 = 200_000;
    SmallDisk::run_test(|disk| {
        let mut store = Valkey::start("");
        let start_proxy = || Weir::start(&disk.cluster, &format!("{ENFORCE}{}", store.to_fleet_config()));
        let mut poller = start_proxy();
        let first_load = disk.start_fast_producer(&poller, RATE);
        wait_until("the first poll", || poller.scrape_metrics().count_series("weir_disk_usable_bytes") > 0);
        let follower = start_proxy();
        let (second_load, small) = (disk.start_fast_producer(&follower, RATE), disk.start_small_producer(&follower));
        disk.network.run_script(&format!("fallocate --length {} disk/other", DISK_BYTES / 2));
        disk.wait_for_limit(&follower);
        let late = start_proxy();
        let limit = disk.wait_for_limit(&late);
        let late_load = disk.start_fast_producer(&late, RATE);
        LoadGenerator::measure_rates([&late_load], 5.0);
        let rates = LoadGenerator::measure_rates([&first_load, &second_load, &late_load], 30.0);
        assert_rate_limited(rates.iter().sum(), limit, 10.0);

        poller.kill_process();
        let [second_rate, late_rate, small_rate] =
            LoadGenerator::measure_rates([&second_load, &late_load, &small], 30.0);
        assert_rate_limited(second_rate + late_rate, limit, 10.0);
        eprintln!("small {small_rate:.0} B/s, {:.2} free", disk.read_free_fraction());
        assert_eq!(sum_client_metric(&follower, "weir_throttled_seconds_total", "small"), 0.0);

        // Without the store, each proxy polls the broker itself.
        store.kill_process();
        let request = DeleteTopicsRequest::default().with_topic_names(vec![disk.fast_topic.to_wire_name()]);
        RawClient::connect(disk.cluster.bootstrap()).call_api(&request.with_timeout_ms(10_000), 5);
        for weir in [&follower, &late] {
            wait_until("the limit to be removed", || weir.scrape_metrics().count_series(LIMIT_METRIC) == 0);
        }
    });
}

#[test]
#[ignore = "runs two real clients for 25 s"]
fn real_producers_are_slowed_without_loss_or_duplicates() {
    SmallDisk::run_test(|disk| {
        let weir = Weir::start(&disk.cluster, ENFORCE);
        let mut producers = Client::ALL.map(|client| {
            let job = client.build_produce_job(weir.bootstrap(), &disk.fast_topic, client.name()).record_size(10_000);
            job.rate(FAST_RATE / 20_000).duration_seconds(25).drain_timeout(Duration::from_secs(1)).spawn_client()
        });
        disk.wait_for_limit(&weir);
        for (client, producer) in Client::ALL.into_iter().zip(&mut producers) {
            let report = producer.wait_for_report();
            let sequences = disk.cluster.open_log(&disk.fast_topic).read_sequences(client.name());
            eprintln!("{}: {} of {} acknowledged, {:?}", client.name(), report.acked.len(), report.sent, report.errors);
            assert!(sequences.is_sorted_by(|first, second| first < second) && report.acked.len() < report.sent);
            assert!(report.acked.iter().all(|sequence| sequences.binary_search(&sequence).is_ok()));
        }
        assert!(disk.read_free_fraction() > 0.2);
    });
}

#[test]
#[ignore = "starts two brokers with an authorizer"]
fn login_without_describe_permission_tries_one_broker_once() {
    let msk = Msk::builder().brokers(&[1, 2]).start_cluster();
    let topic = msk.cluster().create_topic(&[1]);
    let [allowed_role, denied_role] = ["allowed", "denied"].map(Role::with_unique_name);
    let describe_cluster_acl = AclCreation::default()
        .with_resource_type(4)
        .with_resource_name("kafka-cluster".into())
        .with_resource_pattern_type(3)
        .with_principal(format!("IAM:{}", allowed_role.session_arn("weir")).into())
        .with_host("*".into())
        .with_operation(8)
        .with_permission_type(3);
    let request = CreateAclsRequest::default().with_creations(vec![describe_cluster_acl]);
    assert_eq!(RawClient::connect(msk.cluster().bootstrap()).call_api(&request, 3).body.results[0].error_code, 0);
    msk.warm_up_iam();
    let start_sidecar = |role| {
        let builder = msk.plaintext_proxy_builder(Listener::Iam, &format!("{ENFORCE}upstream.iam = {{}}"));
        let weir = builder.envs(msk.sts().env_with_credentials(&msk.sts().assume_role(role, "weir"))).start();
        let load = start_producer(&weir, 1, "app", &topic, 0);
        load.set_target_rate(Some(1_000_000));
        (weir, load)
    };
    let [(allowed, _load), (denied, load)] = [&allowed_role, &denied_role].map(start_sidecar);
    wait_until("both disks to be reported", || allowed.scrape_metrics().count_series("weir_disk_usable_bytes") == 2);

    let count_log_lines = || denied.read_log().matches("the disk guard is inactive").count();
    wait_until("the refusal to be logged", || count_log_lines() > 0);
    assert!(LoadGenerator::measure_rates([&load], 15.0)[0] > 0.0);
    // One login each for discovery, the producer and the poll.
    assert_eq!((count_log_lines(), msk.read_session_logins(&denied_role.session_arn("weir")).len()), (1, 3));
    let report = denied.run_doctor().unwrap_or_else(|report| report);
    assert!(report.contains("inactive: the broker returned ClusterAuthorizationFailed"), "{report}");
}
