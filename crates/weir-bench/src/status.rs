//! Measures the fleet view. One real proxy answers, and the others are renamed copies of its own snapshot.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use lz4_flex::block;
use weir_store::{FleetStore, MemberRecord, MemberRegistry, StatusExchange};
use weir_tests::{Cluster, DEFAULT_TIMEOUT, RawClient, Valkey, Weir, raw, toolchain, wait_for};

use crate::scale::send_pipelined;
use crate::table::{self, compute_median, format_number};

const ROUND_COUNT: usize = 7;
/// Longer than the proxy caches the fleet's snapshots.
const ROUND_INTERVAL: Duration = Duration::from_millis(700);
const PUBLISH_INTERVAL: Duration = Duration::from_secs(1);
const TOPIC_COUNT: usize = 10;
const RULES: &str = "quota = [{ client_id = '<default>', producer_byte_rate = '1MB/s' }]\n\
    tenant = [{ name = 'payments', client_ids = ['orders-*'], producer_byte_rate = '1GB/s' }]\n";

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let cluster = Cluster::start(&[1]);
    table::print_header([
        "Proxies × clients on each",
        "`top`, ms",
        "`top TEXT`, ms",
        "Peak MiB",
        "Store: % of a core",
        "Store: MB/s written",
        "Store: MB",
    ]);
    [(10, 20), (500, 20), (500, 100)].into_iter().try_for_each(|size| measure_fleet(&cluster, size))
}

fn measure_fleet(cluster: &Cluster, (proxy_count, client_count): (usize, usize)) -> Result<()> {
    let store = Valkey::start("--appendonly yes");
    let fleet = FleetStore::new(&format!("redis://{}", store.address()), "weir", None, None)?;
    let weir = Weir::start(cluster, &(store.to_fleet_config() + RULES));
    let snapshot = capture_snapshot(cluster, &weir, &fleet, client_count)?;
    let mut proxies = Vec::from_iter((1..proxy_count).map(|index| {
        let role =
            format!("arn:aws:sts::111122223333:assumed-role/Team-Write-Role-{index}/aws-sdk-java-{}", index * 7919);
        let text = snapshot.replace("orders-", &format!("orders-{index}-")).replace("ANONYMOUS", &role);
        let record = MemberRecord::new(format!("node-{index}:19092"), "0".into());
        let payload = block::compress_prepend_size(text.as_bytes());
        (MemberRegistry::new(&fleet, record.clone()), StatusExchange::new(&fleet, record), payload)
    }));
    proxies.iter_mut().try_for_each(|(_, exchange, payload)| exchange.publish_status(payload))?;

    let is_done = AtomicBool::new(false);
    let cells = thread::scope(|scope| {
        let publisher = scope.spawn(|| {
            let (start, mut count) = (Instant::now(), 0);
            while !is_done.load(Relaxed) {
                for (registry, exchange, payload) in &mut proxies {
                    registry.publish_record("", Instant::now())?;
                    exchange.publish_status(payload)?;
                    count += 1;
                    thread::sleep(
                        (PUBLISH_INTERVAL * count / (proxy_count as u32 - 1)).saturating_sub(start.elapsed()),
                    );
                }
            }
            anyhow::Ok(())
        });
        let cells = measure_queries(&weir, &store, proxy_count);
        is_done.store(true, Relaxed);
        publisher.join().expect("the publisher panicked").and(cells)
    })?;
    table::print_row(&format!("{proxy_count} × {client_count}"), cells);
    Ok(())
}

/// Returns the JSON that `weir` publishes while `client_count` clients produce.
fn capture_snapshot(cluster: &Cluster, weir: &Weir, fleet: &FleetStore, client_count: usize) -> Result<String> {
    let mut clients = Vec::from_iter((0..TOPIC_COUNT).map(|_| {
        let request = raw::build_produce_request(&cluster.create_topic(&[1]), 0, raw::build_batch("s", 0..1, 100));
        (RawClient::connect(weir.broker_address(1)), request)
    }));
    for _ in 0..20 {
        for (topic_index, (client, request)) in clients.iter_mut().enumerate() {
            send_pipelined(client, request, client_count / TOPIC_COUNT, |index| {
                format!("orders-service-{topic_index}-{index}")
            })
            .expect("the proxy closed the connection");
        }
        thread::sleep(Duration::from_millis(200));
    }
    let mut reader = StatusExchange::new(fleet, MemberRecord::default());
    let status = wait_for("a snapshot", DEFAULT_TIMEOUT, || reader.read_reports().ok()?.pop()?.status);
    Ok(String::from_utf8(block::decompress_size_prepended(&status.payload)?)?)
}

fn measure_queries(weir: &Weir, store: &Valkey, proxy_count: usize) -> Result<Vec<String>> {
    let read_statistic = |name: &str| -> Result<f64> {
        let text: String = store.send_query("INFO");
        Ok(text.lines().find_map(|line| line.strip_prefix(name)).context("INFO lacks a statistic")?.parse()?)
    };
    let (start, cpu_before) = (Instant::now(), store.process().get_cpu_time());
    let bytes_before = read_statistic("total_net_input_bytes:")?;
    let mut cells = Vec::new();
    for args in [&["top"][..], &["top", "orders-7-service-3"]] {
        let mut times = Vec::new();
        for _ in 0..ROUND_COUNT {
            thread::sleep(ROUND_INTERVAL);
            let start = Instant::now();
            let output = weir.run_cli(args).map_err(anyhow::Error::msg)?;
            times.push(1000.0 * start.elapsed().as_secs_f64());
            ensure!(
                output.contains(&format!("proxies: {proxy_count}\n")) && !output.contains("not reporting"),
                "{output}"
            );
        }
        cells.push(format!("{:.0} ({:.0})", compute_median(times.clone()), times.into_iter().fold(0.0, f64::max)));
    }
    let seconds = start.elapsed().as_secs_f64();
    let values = [
        table::to_mebibytes(weir.process().get_peak_resident_bytes()),
        100.0 * (store.process().get_cpu_time() - cpu_before).as_secs_f64() / seconds,
        (read_statistic("total_net_input_bytes:")? - bytes_before) / 1e6 / seconds,
        read_statistic("used_memory:")? / 1e6,
    ];
    Ok([cells, values.map(format_number).into()].concat())
}
