//! The memory for large requests, and the kernel's socket memory, are bounded without locking anyone out.

use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use kafka_protocol::messages::{ApiVersionsRequest, FetchRequest};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Cluster, RawClient, Topic, Weir, raw, wait_until, wait_until_equal};

use crate::{build_produce, connect_from_host, count_closes, format_client_quota, wait_for_no_connections};

const MIB: u64 = 1 << 20;

/// Each partition adds 33 bytes. Only the first partition exists.
fn build_wide_fetch(topic: &Topic, partition_count: i32) -> FetchRequest {
    let mut fetch = raw::build_fetch_request(topic, 0, 0).with_max_wait_ms(500);
    let first = fetch.topics[0].partitions[0].clone();
    fetch.topics[0].partitions =
        (0..partition_count).map(|partition| first.clone().with_partition(partition)).collect();
    fetch
}

#[test]
fn stalled_large_requests_do_not_lock_out_wide_consumer() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("<default>", 100 * MIB));
    let topic = cluster.create_topic(&[1]);
    let fetch = build_wide_fetch(&topic, 12_000);
    let frame = RawClient::connect(cluster.address(1)).encode_frame(&build_wide_fetch(&topic, 3000), 12);
    for address in [cluster.address(1), weir.broker_address(1)] {
        let mut stalled: Vec<_> = (0..200).map(|_| connect_from_host(2, address)).collect();
        stalled.iter_mut().for_each(|client| _ = client.try_write(&frame[..frame.len() - 1]));
        thread::sleep(Duration::from_millis(500));
        let served = (0..10).filter(|_| connect_from_host(3, address).try_call(&fetch, 12).is_ok());
        assert_eq!(served.count(), 10, "{address}");
    }
    // A close is counted only when its connection has finished draining.
    wait_for_no_connections(&weir);
    let evicted_count = count_closes(&weir, "slow_request");
    assert!((1.0..150.0).contains(&evicted_count), "{evicted_count} connections were evicted");
}

fn assert_wide_consumers_stay_connected(duration: Duration) {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("raw", 50_000));
    let frame =
        RawClient::connect(cluster.address(1)).encode_frame(&build_wide_fetch(&cluster.create_topic(&[1]), 3000), 12);
    // All connect first. Behind the others' requests, a debug build on a busy machine could reach its connect timeout.
    let mut clients = Vec::from_iter((0..250).map(|_| RawClient::connect(weir.broker_address(1))));
    clients.iter_mut().for_each(|client| _ = client.call_api(&ApiVersionsRequest::default(), 0));
    let start = Instant::now();
    let run_consumer = |mut client: RawClient| {
        while start.elapsed() < duration {
            // A request that arrives in parts must be buffered while it is incomplete.
            let (first_part, second_part) = frame.split_at(frame.len() * 9 / 10);
            client.try_write(first_part)?;
            thread::sleep(Duration::from_millis(20));
            client.try_write(second_part).and_then(|()| client.try_receive_frame())?;
        }
        std::io::Result::Ok(())
    };
    let disconnect_count = thread::scope(|scope| {
        let consumers: Vec<_> = clients.into_iter().map(|client| scope.spawn(move || run_consumer(client))).collect();
        consumers.into_iter().filter_map(|consumer| consumer.join().unwrap().err()).count()
    });
    assert_eq!(disconnect_count, 0);
}

#[test]
fn throttled_wide_consumers_are_not_disconnected() {
    assert_wide_consumers_stay_connected(Duration::from_secs(4));
}

#[test]
#[ignore = "takes 12 s"]
fn throttled_wide_consumers_are_not_disconnected_for_longer() {
    assert_wide_consumers_stay_connected(Duration::from_secs(12));
}

/// Returns the values of the `skmem` fields called `names`, for all of the proxy's sockets.
fn read_socket_fields(weir: &Weir, names: &[&str]) -> Vec<u64> {
    let sockets = Weir::capture_output(Command::new("ss").arg("-tmpnOH")).unwrap();
    let owner = format!("pid={},", weir.process().id());
    let values = sockets.lines().filter(|line| line.contains(&owner)).filter_map(|line| line.split_once("skmem:("));
    let fields = values.flat_map(|(_, fields)| fields.split(','));
    fields.filter_map(|field| names.iter().find_map(|name| field.strip_prefix(name)?.parse().ok())).collect()
}

/// Returns the memory that the kernel has charged to the proxy's sockets.
fn measure_socket_memory(weir: &Weir) -> u64 {
    read_socket_fields(weir, &["r", "w", "f"]).iter().sum()
}

fn measure_peak_socket_memory(weir: &Weir, seconds: u32) -> u64 {
    let take_sample = |_| (thread::sleep(Duration::from_millis(500)), measure_socket_memory(weir)).1;
    let peak_bytes = (0..2 * seconds).map(take_sample).max().unwrap();
    eprintln!("peak socket memory: {} MiB", peak_bytes / MIB);
    peak_bytes
}

/// Each producer always has a backlog of 1 MB requests, as librdkafka does.
#[test]
fn throttled_producers_have_bounded_socket_memory() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("<default>", 150_000)), cluster.create_topic(&[1]));
    for acks in [-1, 0] {
        let request = build_produce(&topic, "p", 0..1, 1_000_000).with_acks(acks);
        let clients: Vec<_> = (0..30)
            .map(|index| RawClient::connect(weir.broker_address(1)).with_client_id(format!("{index}")))
            .collect();
        let peak_bytes = thread::scope(|scope| {
            for mut client in clients {
                let frame = client.encode_frame(&request, 12);
                client.stream().set_write_timeout(Some(Duration::from_secs(2))).unwrap();
                scope.spawn(move || ((0..30).try_for_each(|_| client.try_write(&frame)), client));
            }
            measure_peak_socket_memory(&weir, 3)
        });
        assert!((4 * MIB..96 * MIB).contains(&peak_bytes), "acks={acks}: {peak_bytes}");
    }
}

#[test]
fn receive_buffers_expand_when_unthrottled_and_shrink_for_another_host() {
    let cluster = Cluster::shared();
    let (weir, topic) = (Weir::start(cluster, &format_client_quota("<default>", 140_000)), cluster.create_topic(&[1]));
    let request = build_produce(&topic, "p", 0..1, 1_000_000);
    let count_buffers_over = |bytes| read_socket_fields(&weir, &["rb"]).iter().filter(|size| **size > bytes).count();
    // A buffer shrinks only while it is full, so each thread keeps writing until the proxy is dropped.
    let start_writer = |host, client_id: String| {
        let mut client = connect_from_host(host, weir.broker_address(1)).with_client_id(client_id);
        let frame = client.encode_frame(&request, 12);
        thread::spawn(move || (0..200).try_for_each(|_| client.try_write(&frame)));
    };
    (0..4).for_each(|index| start_writer(2, index.to_string()));
    wait_until("the buffers to grow", || count_buffers_over(10 * MIB) >= 3);
    start_writer(3, "job".into());
    wait_until_equal("only the newcomer's buffer to be large", 1, || count_buffers_over(10 * MIB));
    drop(weir);

    let unlimited = Weir::start(cluster, "");
    let mut client = RawClient::connect(unlimited.broker_address(1));
    let get_largest_buffer = || read_socket_fields(&unlimited, &["rb"]).into_iter().max().unwrap();
    assert!(client.produce_and_get_error_code(&request) == 0 && get_largest_buffer() < MIB / 2);
    (0..4).for_each(|_| assert_eq!(client.produce_and_get_error_code(&request), 0));
    assert!(get_largest_buffer() >= 2 * MIB);
}

#[test]
#[ignore = "runs 30 librdkafka producers for two minutes"]
fn librdkafka_producers_have_bounded_socket_memory_and_no_duplicates() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &format_client_quota("<default>", 140_000));
    let start_producer = |index| {
        let (topic, tag) = (cluster.create_topic(&[1]), format!("p{index}"));
        let job = Client::Librdkafka
            .build_produce_job(weir.bootstrap(), &topic, &tag)
            .with_property("enable.idempotence", false);
        (job.record_size(50_000).max_records(250).drain_timeout(Duration::from_secs(200)).spawn_client(), topic, tag)
    };
    let producers: Vec<_> = (0..30).map(start_producer).collect();
    let peak_bytes = measure_peak_socket_memory(&weir, 60);
    assert!((20 * MIB..96 * MIB).contains(&peak_bytes), "{peak_bytes}");
    for (mut producer, topic, tag) in producers {
        assert_eq!(producer.wait_for_report().acked.len(), 250, "{tag}");
        assert_eq!(cluster.open_log(&topic).read_sequences(&tag), Vec::from_iter(0..250), "{tag}");
    }
}

/// weir runs in a mount namespace whose cgroup files report a limit of 32 MiB. The kernel does not enforce it.
#[test]
fn stalled_consumers_give_way_near_memory_limit() {
    let cluster = Cluster::shared();
    let script = "mount -t tmpfs none /sys/fs/cgroup && echo 33554432 > /sys/fs/cgroup/memory.max && exec \"$@\"";
    let wrapper = ["unshare", "--map-root-user", "--mount", "sh", "-c", script, "sh"].map(String::from);
    let weir = Weir::builder(&cluster.addresses()).with_wrapper(wrapper.into()).start();
    let mut fetch = raw::build_fetch_request(&create_filled_topic(cluster, &[1], 10 * MIB, &[900]), 0, 0);
    (fetch.max_bytes, fetch.topics[0].partitions[0].partition_max_bytes) = (20 << 20, 20 << 20);
    let mut consumers: Vec<_> =
        [3].into_iter().chain([2; 14]).map(|host| connect_from_host(host, weir.broker_address(1))).collect();
    // Fast reads expand the buffers.
    consumers.iter_mut().for_each(|consumer| drop(consumer.call_api(&fetch, 12)));
    consumers.iter_mut().for_each(|consumer| (0..3).for_each(|_| _ = consumer.send_request(&fetch, 12)));

    weir.wait_for_close("buffer_limit");
    wait_until("socket memory to fall", || measure_socket_memory(&weir) < 22 * MIB);
    assert!((0..3).all(|_| consumers[0].try_receive::<FetchRequest>().is_ok()));
}
