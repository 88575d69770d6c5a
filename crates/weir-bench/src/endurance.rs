//! Measures peak memory under abusive clients, and a tenant's latency with a noisy neighbor, against a real broker.

use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Cluster, LoadGenerator, RawClient, Weir, raw, toolchain};

use crate::scale::send_pipelined;
use crate::table::{self, compute_median, format_median_range, format_number, to_mebibytes, to_micros};

const MAX_RESIDENT_BYTES: u64 = 64 << 20;
const MEMORY_RLIMIT: &str = "--data=134217728";
const CONNECTION_COUNT: usize = 200;
const NOISY_QUOTA: u64 = 1 << 20;

/// Starts weir with its private memory, resident or not, limited to 128 MiB.
pub fn start_memory_limited(cluster: &Cluster, config: &str) -> Weir {
    Weir::builder(&cluster.addresses()).config(config).with_resource_limits(MEMORY_RLIMIT).start()
}

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let cluster = &Cluster::start(&[1]);
    let topic = create_filled_topic(cluster, &[1], 20 << 20, &[900]);
    let format_quota = |rate| {
        format!("[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = {rate}\nconsumer_byte_rate = {rate}\n")
    };
    let connect =
        |weir: &Weir, index: usize| RawClient::connect(weir.broker_address(1)).with_client_id(index.to_string());
    let run_clients = |weir: &Weir, action: &dyn Fn(&mut RawClient)| {
        let mut clients: Vec<_> = (0..CONNECTION_COUNT).map(|index| connect(weir, index)).collect();
        clients.iter_mut().for_each(action);
        sleep(Duration::from_secs(5));
    };

    table::print_header(["Under a cap", "Peak MiB"]);
    let measure = |name: &str, config: String, load: &dyn Fn(&Weir)| {
        let weir = start_memory_limited(cluster, &config);
        load(&weir);
        connect(&weir, 0).call_api(&ApiVersionsRequest::default(), 0);
        let peak = weir.process().get_peak_resident_bytes();
        table::print_row(name, [format_number(to_mebibytes(peak))]);
        peak <= MAX_RESIDENT_BYTES
    };
    // A broker would allocate 50 MB per request, so these requests go to a server that discards them.
    let sink = start_discard_server(cluster)?;
    let large_produce = RawClient::connect(cluster.bootstrap())
        .encode_frame(&raw::build_produce_request(&topic, 0, raw::build_batch("b", 0..50, 1_000_000)), 12);
    let is_stalled_case_within_limit = {
        let weir = Weir::builder(&[sink]).config(&format_quota(1i64 << 40)).with_resource_limits(MEMORY_RLIMIT).start();
        let stall = |_| {
            let mut client = RawClient::connect(weir.bootstrap());
            client.try_write(&large_produce[..25_000_000]).map(|()| client)
        };
        let _clients = (0..CONNECTION_COUNT).map(stall).collect::<Result<Vec<_>, _>>()?;
        table::print_row(
            "200 connections stalled halfway through 50 MB writes",
            [format_number(to_mebibytes(weir.process().get_peak_resident_bytes()))],
        );
        weir.scrape_metrics().sum_samples("weir_connections", &[]) == CONNECTION_COUNT as f64
            && weir.process().get_peak_resident_bytes() <= MAX_RESIDENT_BYTES
    };
    let mut large_fetch = raw::build_fetch_request(&topic, 0, 0);
    large_fetch.topics[0].partitions = vec![large_fetch.topics[0].partitions[0].clone(); 120_000];
    let large_fetch = RawClient::connect(cluster.bootstrap()).encode_frame(&large_fetch, 12);
    let small_produce = raw::build_produce_request(&cluster.create_topic(&[1]), 0, raw::build_batch("s", 0..1, 10))
        .with_acks(1)
        .with_timeout_ms(1);
    let within_limit = [
        is_stalled_case_within_limit,
        measure("200 stalled in 4 MB fetch requests, which are read whole", format_quota(1 << 30), &|weir| {
            run_clients(weir, &|client| drop(client.try_write(&large_fetch[..large_fetch.len() - 1])));
        }),
        measure("200 consumers that never read", format_quota(1 << 30), &|weir| {
            run_clients(weir, &|client| {
                (0..20).for_each(|_| _ = client.send_request(&raw::build_fetch_request(&topic, 0, 0), 12))
            });
        }),
        measure("A million client ids, each left in debt, and the minutes after", format_quota(1), &|weir| {
            send_pipelined(&mut connect(weir, 0), &small_produce, 1_000_000, |index| {
                format!("invented-client-{index}")
            })
            .expect("the proxy closed the connection");
            // Wait until their usage has been rolled up.
            sleep(Duration::from_secs(135));
        }),
    ];
    measure_noisy_neighbor(cluster)?;
    ensure!(!within_limit.contains(&false), "peak resident memory exceeded 64 MiB");
    Ok(())
}

/// Starts a server that relays a connection to the broker until a request exceeds 1000 bytes, and then discards its input.
fn start_discard_server(cluster: &Cluster) -> Result<std::net::SocketAddr> {
    use std::io::{Read, Write, copy, sink};
    let (listener, broker) = (std::net::TcpListener::bind("127.0.0.1:0")?, cluster.bootstrap());
    let address = listener.local_addr()?;
    let serve = move |mut client: std::net::TcpStream| -> std::io::Result<u64> {
        let mut upstream = std::net::TcpStream::connect(broker)?;
        let (mut reader, mut writer) = (upstream.try_clone()?, client.try_clone()?);
        thread::spawn(move || copy(&mut reader, &mut writer));
        loop {
            let mut size = [0; 4];
            client.read_exact(&mut size)?;
            let length @ ..=1000 = u32::from_be_bytes(size) else { return copy(&mut client, &mut sink()) };
            upstream.write_all(&size)?;
            copy(&mut (&client).take(length.into()), &mut upstream)?;
        }
    };
    thread::spawn(move || {
        listener
            .incoming()
            .take(10 * CONNECTION_COUNT)
            .flatten()
            .for_each(|client| _ = thread::spawn(move || serve(client)))
    });
    Ok(address)
}

/// Measures p99 latency with and without a noisy tenant, in alternating rounds, with one proxy worker thread.
fn measure_noisy_neighbor(cluster: &Cluster) -> Result<()> {
    let weir = Weir::start(
        cluster,
        &format!("workers = 1\n[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = {NOISY_QUOTA}"),
    );
    let (quiet_topic, noisy_topic, address) =
        (cluster.create_topic(&[1]), cluster.create_topic(&[1]), weir.broker_address(1));
    let (mut quiet, produce) = (
        RawClient::connect(address).with_client_id("quiet"),
        raw::build_produce_request(&quiet_topic, 0, raw::build_batch("q", 0..1, 1000)),
    );
    let mut measure_p99 = || {
        let time = |_| {
            sleep(Duration::from_millis(2));
            let start = Instant::now();
            quiet.produce_and_get_error_code(&produce);
            to_micros(start.elapsed())
        };
        let mut times: Vec<_> = (0..2000).map(time).collect();
        *times.select_nth_unstable_by(1980, f64::total_cmp).1
    };
    measure_p99();
    let round = |_| {
        let baseline = measure_p99();
        // Each connection sends at the full quota rate.
        let connect = move || Ok(RawClient::try_connect(address)?.with_client_id("noisy"));
        let noisy: Vec<_> = (0..100).map(|_| LoadGenerator::start_default_producer(connect, &noisy_topic, 0)).collect();
        noisy.iter().for_each(|load| load.set_target_rate(Some(NOISY_QUOTA)));
        sleep(Duration::from_secs(1));
        [baseline, measure_p99()]
    };
    let rounds: Vec<_> = (0..7).map(round).collect();
    table::print_header(["A quiet tenant's p99, µs", "Alone", "Beside 100 times a quota", "Ratio"]);
    let medians = [0, 1].map(|column| format_number(compute_median(rounds.iter().map(|round| round[column]))));
    table::print_row(
        "",
        medians.into_iter().chain([format_median_range(&Vec::from_iter(
            rounds.iter().map(|[baseline, contended]| contended / baseline),
        ))]),
    );
    Ok(())
}
