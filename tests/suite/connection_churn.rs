//! Short connections do not use up the proxy's ephemeral ports, or delay other clients. Each test runs in its own
//! network namespace. The short connections come from a second host, so directly they would use only that host's ports.

use std::io::Read;
use std::net::{Shutdown, SocketAddr};
use std::time::{Duration, Instant};
use std::{fs, thread};

use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{Cluster, NetworkNamespace, RawClient, Weir};

use crate::{build_produce, is_rejected, wait_for_no_connections};

/// Returns the proxy, and its address for broker 1, which the client host can reach.
fn start_proxy(network: &NetworkNamespace, cluster: &Cluster) -> (Weir, SocketAddr) {
    network.add_client_host();
    // Linux reuses TIME_WAIT ports by default only on loopback, where no production broker is.
    network.run_script("sysctl -qw net.ipv4.tcp_tw_reuse=0");
    let weir = Weir::builder(&cluster.addresses()).listen_at("10.8.0.1:19092").config("workers = 1").start();
    let address = SocketAddr::new(weir.bootstrap().ip(), weir.broker_address(1).port());
    (weir, address)
}

fn open_connection(address: SocketAddr) -> RawClient {
    let mut client = RawClient::connect(address);
    client.call_api(&ApiVersionsRequest::default(), 0);
    client
}

#[test]
fn short_connections_leave_ephemeral_ports_free() {
    NetworkNamespace::run_test(|network| {
        let cluster = Cluster::start(&[1]);
        let (topic, (weir, address)) = (cluster.create_topic(&[1]), start_proxy(network, &cluster));
        network.run_script("sysctl -qw net.ipv4.ip_local_port_range='50000 50049'");
        const CONNECTION_COUNT: u64 = 60;

        let build_write = |tag, sequence| build_produce(&topic, tag, sequence..sequence + 1, 5000);
        type SendLastBytes<'a> = &'a (dyn Fn(&mut RawClient, u64) + Sync);
        let endings: [(&str, SendLastBytes); 6] = [
            ("idle", &|_, _| ()),
            ("acks=0", &|client, sequence| _ = client.send_request(&build_write("zero", sequence).with_acks(0), 12)),
            ("in flight", &|client, sequence| _ = client.send_request(&build_write("one", sequence).with_acks(1), 12)),
            ("truncated Produce", &|client, sequence| {
                let frame = client.encode_frame(&build_write("truncated", sequence), 12);
                client.try_write(&frame[..1000]).unwrap();
            }),
            ("truncated Metadata", &|client, _| client.try_write(b"\0\0\x01\0\0\x03\0\x01\0\0\0\x09\0\0").unwrap()),
            ("malformed", &|client, _| client.try_write(b"\xff\xff\xff\xff").unwrap()),
        ];
        for (name, send_last_bytes) in endings {
            network.run_on_client_host(|| {
                for sequence in 0..CONNECTION_COUNT {
                    let mut client = RawClient::connect(address);
                    let response = client.try_call(&ApiVersionsRequest::default(), 0);
                    assert!(response.is_ok(), "{name}: connection {sequence} failed: {response:?}");
                    send_last_bytes(&mut client, sequence);
                    // Waiting for the proxy's close keeps the number of open connections far below the port count.
                    let _ = client.stream().shutdown(Shutdown::Write);
                    let _ = client.stream().read_to_end(&mut Vec::new());
                }
            });
            assert!(!is_rejected(RawClient::try_connect(address)), "{name}: another client was locked out");
        }

        network.run_script("sysctl -qw net.ipv4.ip_local_port_range='32768 60999'");
        wait_for_no_connections(&weir);
        for tag in ["zero", "one"] {
            cluster.open_log(&topic).wait_for_sequences(tag, 0..CONNECTION_COUNT);
        }
        assert_eq!(
            weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "dropped_writes")]),
            0.0
        );
    });
}

/// `connect` tries half of the 28,232 default ports first, and scans all of those once they are in use. The worker's CPU
/// time shows that even on a loaded machine. The latencies are only printed.
#[test]
#[ignore = "opens 30,000 connections"]
fn port_scans_do_not_run_on_worker() {
    NetworkNamespace::run_test(|network| {
        let cluster = Cluster::start(&[1]);
        let (weir, address) = start_proxy(network, &cluster);
        network.run_script("ip netns exec client sysctl -qw net.ipv4.tcp_max_tw_buckets=0");
        let open_connections = |address, count| (0..count).for_each(|_| drop(open_connection(address)));
        let open_in_parallel = |address, total_count: u32| {
            thread::scope(|scope| (0..8).for_each(|_| _ = scope.spawn(|| open_connections(address, total_count / 8))));
        };
        let mut clients = [address, cluster.address(1)].map(open_connection);

        let mut measure_cpu_per_connection = |phase: &str| {
            const CONNECTION_COUNT: u32 = 300;
            let initial_cpu_time = get_worker_cpu_time(&weir);
            network.run_on_client_host(|| open_connections(address, CONNECTION_COUNT));
            let cpu_time = (get_worker_cpu_time(&weir) - initial_cpu_time) / CONNECTION_COUNT;

            let mut latencies = [const { Vec::new() }; 2];
            thread::scope(|scope| {
                let churner = scope.spawn(|| network.run_on_client_host(|| open_in_parallel(address, 800)));
                while !churner.is_finished() {
                    for (client, latencies) in clients.iter_mut().zip(&mut latencies) {
                        let start = Instant::now();
                        client.call_api(&ApiVersionsRequest::default(), 0);
                        latencies.push(start.elapsed());
                    }
                }
            });
            let [proxied, direct] = latencies.map(|mut latencies| {
                latencies.sort();
                latencies[latencies.len() / 2]
            });
            let time_wait_count = network.run_script("ss -Htn state time-wait").lines().count();
            eprintln!("{phase}: {cpu_time:?}, median {proxied:?}, directly {direct:?}, {time_wait_count} in TIME_WAIT");
            cpu_time
        };

        let baseline = measure_cpu_per_connection("at first");
        network.run_on_client_host(|| open_in_parallel(address, 14_400));
        let after_churn = measure_cpu_per_connection("after churn through the proxy");
        // A sidecar shares its ports with the other processes of its pod.
        open_in_parallel(cluster.address(1), 14_800);
        let after_local_churn = measure_cpu_per_connection("after another process's churn");
        assert!(
            after_churn.max(after_local_churn) < baseline * 3 / 2,
            "{baseline:?}, {after_churn:?}, {after_local_churn:?}"
        );
    });
}

fn get_worker_cpu_time(weir: &Weir) -> Duration {
    let threads = fs::read_dir(format!("/proc/{}/task", weir.process().id())).unwrap().flatten();
    let read_file = |thread: &fs::DirEntry, name| fs::read_to_string(thread.path().join(name)).unwrap_or_default();
    let mut workers = threads.filter(|thread| read_file(thread, "comm").starts_with("weir-data"));
    let statistics = read_file(&workers.next().unwrap(), "schedstat");
    Duration::from_nanos(statistics.split(' ').next().unwrap().parse().unwrap())
}
