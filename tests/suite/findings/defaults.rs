//! Clients on their default settings raise no finding, from their start-up to their close.

use std::io::Write;
use std::time::{Duration, Instant};
use std::{fs, thread};

use weir_tests::{Client, Cluster, Connect, Weir, create_temp_dir, generate_unique_name, wait_until};

use super::get_findings;

const PHASE_DURATION: Duration = Duration::from_secs(12);
const TRICKLE_RATE: u64 = 20;

/// A finding lasts at least 5 s, so this misses none. Calls `run_step` twice a second.
fn assert_no_findings(weir: &Weir, duration: Duration, mut run_step: impl FnMut()) {
    let start = Instant::now();
    while start.elapsed() < duration {
        run_step();
        thread::sleep(Duration::from_millis(500));
        assert!(get_findings(weir).is_empty(), "{}", weir.run_cli(&["top"]).unwrap());
    }
    eprintln!("{}", weir.run_cli(&["top"]).unwrap());
}

fn assert_client_raises_no_finding(client: Client) {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, ""), cluster.create_topic(&[1, 2, 1001, 1, 2, 1001]));
    let mut consumer =
        client.build_consume_job(weir.bootstrap(), &topic, "app").group(&generate_unique_name("group")).spawn_client();
    for (tag, rate) in [("trickle", Some(TRICKLE_RATE)), ("full", None)] {
        let job = client.build_produce_job(weir.bootstrap(), &topic, tag).client_id("app").max_records(400_000);
        let mut producer = rate.into_iter().fold(job, |job, rate| job.rate(rate)).spawn_client();
        let consumed_count = consumer.record_count();
        producer.wait_for_start();
        assert_no_findings(&weir, PHASE_DURATION, || {});
        assert!(producer.stop_client().acked.len() > 50 && consumer.record_count() > consumed_count + 50);
    }
    consumer.stop_client();
    assert_no_findings(&weir, Duration::from_secs(1), || {});
}

macro_rules! default_tests {
    ($($name:ident: $client:ident),*) => {$(
        #[test]
        #[ignore = "runs a client at full speed"]
        fn $name() {
            assert_client_raises_no_finding(Client::$client);
        }
    )*};
}

default_tests!(
    java: Java, librdkafka: Librdkafka, franz_go: FranzGo, sarama: Sarama, kafka_go: KafkaGo, kafka_python: KafkaPython,
    aiokafka: Aiokafka, kafkajs: Kafkajs
);

#[test]
#[ignore = "runs Kafka Streams at full speed"]
fn kafka_streams() {
    let cluster = Cluster::shared();
    let (weir, [input, output]) = (Weir::start(cluster, ""), [(); 2].map(|()| cluster.create_topic(&[1, 2, 1001])));
    let mut applications = ["at_least_once", "exactly_once_v2"].map(|guarantee| {
        let job = Client::build_streams_job(weir.bootstrap(), &input, &output, &generate_unique_name("streams"));
        job.with_property("processing.guarantee", guarantee).with_property("num.stream.threads", 2).spawn_client()
    });
    for (tag, rate) in [("trickle", TRICKLE_RATE), ("full", 20_000)] {
        let _producer = Client::FranzGo.build_produce_job(cluster.bootstrap(), &input, tag).rate(rate).spawn_client();
        let counts = applications.each_ref().map(|application| application.record_count());
        assert_no_findings(&weir, 2 * PHASE_DURATION, || {});
        applications
            .iter_mut()
            .zip(counts)
            .for_each(|(application, count)| assert!(application.record_count() > count));
    }
}

#[test]
#[ignore = "starts a Kafka Connect worker"]
fn kafka_connect() {
    let (cluster, dir) = (Cluster::start(&[1]), create_temp_dir());
    let (weir, topic) = (Weir::start(&cluster, ""), cluster.create_topic(&[1, 1]));
    let [input_path, output_path] = ["input", "output"].map(|name| dir.path().join(name));
    let mut input = fs::File::create(&input_path).unwrap();
    let mut append_lines = |count| input.write_all(format!("{:99}\n", "line").repeat(count).as_bytes()).unwrap();
    let get_output_bytes = || fs::metadata(&output_path).map_or(0, |metadata| metadata.len());

    let mut connect = Connect::spawn(weir.bootstrap());
    wait_until("the worker to start", || {
        assert!(get_findings(&weir).is_empty());
        thread::sleep(Duration::from_millis(500));
        connect.is_ready()
    });
    connect.create_connector("FileStreamSource", &[("topic", &topic.name), ("file", input_path.to_str().unwrap())]);
    connect.create_connector("FileStreamSink", &[("topics", &topic.name), ("file", output_path.to_str().unwrap())]);
    for line_count in [TRICKLE_RATE as usize / 2, 50_000] {
        let output_bytes = get_output_bytes();
        assert_no_findings(&weir, 2 * PHASE_DURATION, || append_lines(line_count));
        assert!(get_output_bytes() > output_bytes);
    }
}
