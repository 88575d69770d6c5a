//! `producer_id_rate`, measured by the producers that the broker itself lists.

use std::net::SocketAddr;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use kafka_protocol::messages::describe_producers_request::TopicRequest;
use kafka_protocol::messages::{
    DescribeProducersRequest, FindCoordinatorRequest, InitProducerIdRequest, InitProducerIdResponse, ProduceRequest,
    TransactionalId,
};
use weir_tests::{
    Client, Cluster, DEFAULT_TIMEOUT, RawClient, Topic, Valkey, Weir, generate_unique_name, raw, toolchain, wait_for,
    wait_until,
};

use crate::fleet_upgrade::wait_for_fleet;
use crate::{REQUEST_TIMED_OUT, WINDOW_SECONDS};

const COORDINATOR_LOAD_IN_PROGRESS: i16 = 14;
const INVALID_RECORD: i16 = 87;
const RATE: f64 = 10.0;

/// Above any id that the test brokers issue.
static NEXT_GENERATED_ID: AtomicI64 = AtomicI64::new(1 << 40);

/// How a flood gets its producer ids.
#[derive(Debug, Clone, Copy)]
enum Flood {
    Issued,
    Generated,
    /// An invented id in the second partition, behind one that is in use.
    GeneratedInLaterPartition,
    GeneratedWithoutAcks,
}

fn format_id_quota(rate: f64) -> String {
    format!("[[quota]]\nclient_id = '<default>'\nproducer_id_rate = {rate}\n")
}

fn build_request(topic: &Topic, producer: (i64, i16), sequence: i32) -> ProduceRequest {
    raw::build_produce_request(topic, 0, raw::build_idempotent_batch(producer, sequence))
}

fn call_init(client: &mut RawClient, request: &InitProducerIdRequest) -> InitProducerIdResponse {
    client.call_api(request, 4).body
}

fn build_init() -> InitProducerIdRequest {
    InitProducerIdRequest::default().with_transactional_id(None).with_transaction_timeout_ms(60_000)
}

/// Retries, because a broker that has just started has no ids to issue.
fn init_producer(client: &mut RawClient, request: &InitProducerIdRequest) -> (i64, i16) {
    let response = wait_for("a producer id", DEFAULT_TIMEOUT, || {
        Some(call_init(client, request)).filter(|response| response.error_code == 0)
    });
    (response.producer_id.0, response.producer_epoch)
}

/// Counts the producers of partition 0 on broker 1.
fn count_producers(topic: &Topic) -> usize {
    let partitions = TopicRequest::default().with_name(topic.to_wire_name()).with_partition_indexes(vec![0]);
    let request = DescribeProducersRequest::default().with_topics(vec![partitions]);
    let response = RawClient::connect(Cluster::shared().address(1)).call_api(&request, 0).body;
    let partition = &response.topics[0].partitions[0];
    assert_eq!(partition.error_code, 0);
    partition.active_producers.len()
}

/// Gives partition 0 one new producer after another. `init_address` issues the ids, and `produce_address` gets the batches.
fn run_flood(flood: Flood, topic: &Topic, [init_address, produce_address]: [SocketAddr; 2], is_done: &AtomicBool) {
    let [mut init_client, mut client] =
        [init_address, produce_address].map(|address| RawClient::connect(address).with_client_id(&topic.name));
    let generate_producer_id = || (NEXT_GENERATED_ID.fetch_add(1, Relaxed), 0);
    let first_producer = generate_producer_id();
    for sequence in (0..).take_while(|_| !is_done.load(Relaxed)) {
        let producer = if let Flood::Issued = flood {
            init_producer(&mut init_client, &build_init())
        } else {
            generate_producer_id()
        };
        let mut request = build_request(topic, producer, 0);
        if let Flood::GeneratedInLaterPartition = flood {
            let mut first_partition =
                build_request(topic, first_producer, sequence).topic_data.remove(0).partition_data;
            request.topic_data[0].partition_data.insert(0, first_partition.remove(0).with_index(1));
        }
        if let Flood::GeneratedWithoutAcks = flood {
            client.send_request(&request.with_acks(0), 12);
            client.expect_no_response();
            sleep(Duration::from_millis(10));
        } else {
            assert_eq!(client.produce_and_get_error_code(&request), 0);
        }
    }
}

/// Returns the number of producers that each topic gains in `duration`, and the seconds that the measurement took.
fn measure_growth<const N: usize>(topics: [&Topic; N], duration: Duration) -> ([usize; N], f64) {
    let (start, before) = (Instant::now(), topics.map(count_producers));
    sleep(duration);
    let after = topics.map(count_producers);
    (std::array::from_fn(|index| after[index] - before[index]), start.elapsed().as_secs_f64())
}

/// Stops the floods even if the measurement panics.
struct StopOnDrop<'a>(&'a AtomicBool);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

#[test]
fn flood_grows_broker_producers_at_limit() {
    let weir = Weir::start(Cluster::shared(), &format_id_quota(RATE));
    let floods = [Flood::Issued, Flood::Generated, Flood::GeneratedInLaterPartition, Flood::GeneratedWithoutAcks];
    let (topics, is_done) = (floods.map(|_| Cluster::shared().create_topic(&[1, 1])), AtomicBool::new(false));
    // Ids that another broker issues count against the same limit.
    let addresses = [2, 1].map(|broker| weir.broker_address(broker));
    let start = Instant::now();
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_done);
        for (flood, topic) in floods.into_iter().zip(&topics) {
            let is_done = &is_done;
            scope.spawn(move || run_flood(flood, topic, addresses, is_done));
        }
        // A stalled machine lowers the counts, so only the upper bound depends on time.
        wait_until("each flood to pass its burst", || {
            floods.iter().zip(&topics).fold(true, |has_passed, (flood, topic)| {
                let (count, seconds) = (count_producers(topic) as f64, start.elapsed().as_secs_f64());
                assert!(count <= RATE * (seconds + WINDOW_SECONDS) + 1.0, "{flood:?}: {count} ids in {seconds} s");
                has_passed && count >= 4.0 * RATE
            })
        });
    });
}

#[test]
fn established_producers_pass_exhausted_budget() {
    let cluster = Cluster::shared();
    let (mut weir, topic) = (Weir::start(cluster, &format_id_quota(0.001)), cluster.create_topic(&[1]));
    let transactional_id = generate_unique_name("transactions");
    let find_coordinator = FindCoordinatorRequest::default().with_key(transactional_id.clone().into()).with_key_type(1);
    let coordinator = wait_for("the transaction coordinator", DEFAULT_TIMEOUT, || {
        let response = RawClient::connect(cluster.bootstrap()).call_api(&find_coordinator, 3).body;
        (response.error_code == 0).then_some(response.node_id.0)
    });
    let restart = build_init().with_transactional_id(Some(TransactionalId(transactional_id.into())));
    let (transactional_producer_id, _) = init_producer(&mut RawClient::connect(cluster.address(coordinator)), &restart);
    let (mut id, _) = init_producer(&mut RawClient::connect(weir.broker_address(1)), &build_init());

    // The second round follows a restart of weir, which keeps the debt and forgets the ids.
    for first_sequence in [0, 1] {
        let mut client = RawClient::connect(weir.broker_address(1));
        assert_eq!(client.produce_and_get_error_code(&build_request(&topic, (id, 0), first_sequence)), 0);
        assert_eq!(call_init(&mut client, &build_init()).error_code, COORDINATOR_LOAD_IN_PROGRESS);
        let bump = call_init(&mut client, &build_init().with_producer_id(id.into()).with_producer_epoch(0));
        assert_eq!(bump.error_code, 0);
        assert_eq!(client.produce_and_get_error_code(&build_request(&topic, (id, 1), 0)), 0);
        id = bump.producer_id.0;
        assert_eq!(client.produce_and_get_error_code(&build_request(&topic, (id, 0), 0)), 0);
        let restarted = call_init(&mut RawClient::connect(weir.broker_address(coordinator)), &restart);
        assert_eq!((restarted.error_code, restarted.producer_id.0), (0, transactional_producer_id));

        let mut two_batches = build_request(&topic, (id, 0), 1);
        let records = two_batches.topic_data[0].partition_data[0].records.as_mut().unwrap();
        *records = [records.clone(), raw::build_idempotent_batch((1 << 39, 0), 0)].concat().into();
        assert_eq!(client.produce_and_get_error_code(&two_batches), INVALID_RECORD);
        let invented = build_request(&topic, (1 << 39, 0), 0).with_timeout_ms(300);
        assert_eq!(client.produce_and_get_error_code(&invented), REQUEST_TIMED_OUT);
        // SIGKILL could precede the periodic save of the debt.
        weir.restart_with_binary(weir_tests::get_weir_binary());
    }
    assert_eq!(count_producers(&topic), 3);
}

#[test]
#[ignore = "each client waits 45 s for its producer id"]
fn clients_retry_until_they_get_id() {
    // Building a driver could take as long as the debt lasts.
    toolchain::install_all();
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_id_quota(1.0 / 45.0)), cluster.create_topic(&[1]));
    let clients = Client::MATRIX.into_iter().filter(|client| *client != Client::KafkaGo);
    let mut jobs = Vec::from_iter(clients.map(|client| {
        let job = client.build_produce_job(weir.bootstrap(), &topic, client.name());
        (client.name(), if client.is_idempotent() { job } else { job.with_property("enable.idempotence", true) })
    }));
    let transactional = Client::Java.build_produce_job(weir.bootstrap(), &topic, "transactional");
    jobs.push(("transactional", transactional.transactions(&generate_unique_name("transactions"), 5)));
    let running = Vec::from_iter(jobs.into_iter().map(|(name, job)| {
        let mut client = RawClient::connect(weir.broker_address(1)).with_client_id(name);
        init_producer(&mut client, &build_init());
        (name, job.max_records(10).spawn_client())
    }));
    sleep(Duration::from_secs(40));
    for (name, mut client) in running {
        let report = client.wait_for_report();
        let refusals = weir.scrape_metrics().sum_samples("weir_refused_requests_total", &[("client_id", name)]);
        eprintln!("{name} {}: {refusals} retriable errors; reported {:?}", report.version, report.errors);
        assert_eq!(cluster.open_log(&topic).read_sequences(name), Vec::from_iter(0..10), "{name}: {report:?}");
        // A transactional id that is not known may pass a debt once.
        assert!(report.failed.is_empty() && (refusals > 0.0 || name == "transactional"), "{name}: {report:?}");
    }
}

#[test]
#[ignore = "measures real clients for 30 s"]
fn producer_per_message_is_contained_without_errors() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_id_quota(2.0));
    let topics = Client::ALL.map(|_| cluster.create_topic(&[1]));
    let mut floods = [0, 1].map(|index| {
        let (client, topic) = (Client::ALL[index], &topics[index]);
        let job = client.build_misuse_job(weir.bootstrap(), topic, "producer-per-message", client.name());
        job.client_id(client.name()).with_property("enable.idempotence", true).thread_count(8).spawn_client()
    });
    floods.iter_mut().for_each(|flood| flood.wait_for_records(10));
    let (counts, seconds) = measure_growth(topics.each_ref(), Duration::from_secs(30));
    for (flood, count) in floods.iter_mut().zip(counts) {
        let (ratio, report) = (count as f64 / seconds / 2.0, flood.stop_client());
        eprintln!("{}: {count} ids in {seconds:.1} s, {ratio:.3} of the limit", report.version);
        assert!((0.9..1.1).contains(&ratio) && report.failed.is_empty(), "{report:?}");
    }
}

#[test]
#[ignore = "measures a fleet for 30 s"]
fn fleet_flood_grows_broker_producers_at_limit() {
    let (cluster, store) = (Cluster::shared(), Valkey::start(""));
    let proxies = [(); 3].map(|()| Weir::start(cluster, &(store.to_fleet_config() + &format_id_quota(RATE))));
    wait_for_fleet(&proxies);
    // The last flood is behind a load balancer, so its ids are issued and used on different proxies.
    let floods = [(Flood::Issued, 0), (Flood::Generated, 0), (Flood::Issued, 1)];
    let (topics, is_done) = (floods.map(|_| cluster.create_topic(&[1])), AtomicBool::new(false));
    thread::scope(|scope| {
        let _stop = StopOnDrop(&is_done);
        for ((flood, offset), topic) in floods.into_iter().zip(&topics) {
            for index in 0..2 * proxies.len() {
                let addresses = [index, index + offset].map(|index| proxies[index % 3].broker_address(1));
                let is_done = &is_done;
                scope.spawn(move || run_flood(flood, topic, addresses, is_done));
            }
        }
        sleep(Duration::from_secs(3));
        let (counts, seconds) = measure_growth(topics.each_ref(), Duration::from_secs(30));
        let ratios = counts.map(|count| count as f64 / seconds / RATE);
        eprintln!("{floods:?}: {counts:?} ids in {seconds:.1} s, {ratios:.3?} of the limit");
        // A proxy that receives more of another proxy's ids than it issues charges them a second time.
        assert!(ratios.iter().zip([0.9, 0.9, 0.5]).all(|(ratio, min_ratio)| (min_ratio..1.1).contains(ratio)));
    });
}
