//! Checks that memory and file descriptors do not grow over 20 minutes of connection, client id and quota churn.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{fs, thread};

use anyhow::{Result, ensure};
use weir_tests::greedy::create_filled_topic;
use weir_tests::{Cluster, RawClient, Valkey, raw, toolchain};

use crate::endurance::start_memory_limited;
use crate::table::{self, format_number, to_mebibytes};

const DURATION_MINUTES: usize = 20;
const CLIENT_THREAD_COUNT: usize = 8;
/// Each client thread cycles through this many client ids.
const CLIENT_IDS_PER_THREAD: usize = 500;

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let (cluster, store) = (Cluster::start(&[1]), Valkey::start(""));
    let rules = "[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = 20000\nconsumer_byte_rate = 20000\n\
                 [[quota]]\ntopic = '<default>'\nproducer_byte_rate = '5MB/s'";
    let weir = start_memory_limited(&cluster, &(store.to_fleet_config() + rules));
    let (produce_topic, fetch_topic) =
        (cluster.create_topic(&[1]), create_filled_topic(&cluster, &[1], 1 << 20, &[10]));
    let (produce, fetch) = (
        raw::build_produce_request(&produce_topic, 0, raw::build_batch("s", 0..2, 1000)),
        raw::build_fetch_request(&fetch_topic, 0, 0),
    );
    let run_session = |name: String, iteration: usize| -> std::io::Result<()> {
        let mut client = RawClient::try_connect(weir.broker_address(1))?.with_client_id(name);
        client.try_call(&produce, 13)?;
        match iteration % 5 {
            0 => client.try_call(&fetch, 13).map(drop),
            1 => (0..3).try_for_each(|_| client.try_send(&fetch, 12).map(drop)),
            2 => (0..15).try_for_each(|_| client.try_send(&produce.clone().with_acks(0), 12).map(drop)),
            3 => client.encode_frame(&produce, 12).chunks(1500).take(1).try_for_each(|part| client.try_write(part)),
            _ => client.try_call(&raw::build_metadata_request(&fetch_topic), 12).map(drop),
        }
    };

    let is_done = AtomicBool::new(false);
    table::print_header(["Minute", "MiB", "Descriptors", "Connections so far"]);
    let samples = thread::scope(|scope| {
        for thread_index in 0..CLIENT_THREAD_COUNT {
            let (run_session, is_done) = (&run_session, &is_done);
            scope.spawn(move || {
                for iteration in (0..).take_while(|_| !is_done.load(Relaxed)) {
                    run_session(
                        format!("{thread_index}-{}", iteration % CLIENT_IDS_PER_THREAD),
                        iteration + iteration / CLIENT_IDS_PER_THREAD,
                    )
                    .expect("the client session failed");
                    thread::sleep(Duration::from_millis(100));
                }
            });
        }
        let sample = |minute: usize| {
            for step in 0..12 {
                let rate = format!("producer_byte_rate={}", 10_000 + 1000 * step);
                weir.run_cli(&[
                    "quota",
                    "set",
                    "--client-id",
                    &format!("{}-*", step % CLIENT_THREAD_COUNT),
                    &rate,
                    "--for",
                    "8s",
                ])
                .expect("`quota set` failed");
                weir.run_cli(&["top"]).map(|_| weir.scrape_metrics()).expect("`top` failed");
                thread::sleep(Duration::from_secs(5));
            }
            let fd_count = fs::read_dir(format!("/proc/{}/fd", weir.process().id())).map_or(0, Iterator::count);
            let (memory, closed) = (
                to_mebibytes(weir.process().get_resident_bytes()),
                weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[]),
            );
            table::print_row(&minute.to_string(), [format_number(memory), fd_count.to_string(), closed.to_string()]);
            [memory, fd_count as f64]
        };
        let samples: Vec<_> = (1..=DURATION_MINUTES).map(sample).collect();
        is_done.store(true, Relaxed);
        samples
    });
    // Skip the first five minutes, in which the tables fill and the first roll-ups run.
    let [early, late] = [&samples[5..10], &samples[15..]]
        .map(|part| [0, 1].map(|column| table::compute_median(part.iter().map(|sample| sample[column]))));
    ensure!(
        late[0] <= 1.05 * early[0] && late[1] <= 1.25 * early[1],
        "MiB and descriptors grew from {early:?} to {late:?}"
    );
    Ok(())
}
