//! Measures one consumer connection's throughput over a slow link, directly and through weir at either end of it.

use std::net::SocketAddr;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Cluster, Topic, Weir};

use crate::network::DelayLine;
use crate::table::{self, compute_median, format_median_range, format_number};

const ROUND_TRIP: Duration = Duration::from_millis(20);
/// A real limit, so that fetches are sized, and one that no case reaches.
const QUOTAS: &str = "quota = [{ client_id = '<default>', consumer_byte_rate = '1GB/s' }]";
/// A name, the broker's settings, and the number of 1000-byte records to read.
const BROKER_CASES: [(&str, &str, u64); 2] =
    [("default buffers", "", 20_000), ("autotuned buffers", "socket.send.buffer.bytes=-1", 80_000)];

pub fn run_benchmark(round_count: u8) -> Result<()> {
    let delay = DelayLine::start(ROUND_TRIP)?;
    table::print_header(["Consumer, broker", "Direct, MB/s", "weir beside the consumer", "weir beside the broker"]);
    for (broker_name, settings, record_count) in BROKER_CASES {
        let cluster = Cluster::start_with_settings(&[1], settings);
        let topic = create_filled_topic(&cluster, &[1], 1000 * record_count, &[16]);
        let weir = Weir::start(&cluster, QUOTAS);
        let (broker_port, proxy_port) = (cluster.address(1).port(), weir.broker_address(1).port());
        let routes =
            [(cluster.bootstrap(), broker_port), (weir.bootstrap(), broker_port), (weir.bootstrap(), proxy_port)];
        for client in Client::ALL {
            let mut rates = [const { Vec::new() }; 3];
            for _ in 0..round_count {
                for ((bootstrap, port), rates) in routes.into_iter().zip(&mut rates) {
                    rates.push(delay.run_with_delay(port, || measure_rate(client, bootstrap, &topic, record_count))??);
                }
            }
            let [direct_rates, proxied_rates @ ..] = &rates;
            let ratios = proxied_rates.iter().map(|rates| {
                format_median_range(&Vec::from_iter(rates.iter().zip(direct_rates).map(|(rate, direct)| rate / direct)))
            });
            let direct_rate = format_number(compute_median(direct_rates.iter().copied()));
            table::print_row(&format!("{}, {broker_name}", client.name()), [direct_rate].into_iter().chain(ratios));
        }
    }
    Ok(())
}

/// Returns megabytes per second, from the first record to the last.
fn measure_rate(client: Client, bootstrap: SocketAddr, topic: &Topic, record_count: u64) -> Result<f64> {
    let mut consumer = client.build_consume_job(bootstrap, topic, "bench").max_records(record_count).spawn_client();
    let report = consumer.wait_for_report();
    ensure!(report.records >= record_count, "{} read {} records", client.name(), report.records);
    let progress = consumer.progress();
    let (first, last) = progress.first().zip(progress.last()).context("the consumer reported no progress")?;
    Ok((report.bytes - first.bytes) as f64 / 1000.0 / (last.at_ms - first.at_ms) as f64)
}
