//! Compares two workers with one, on a shared bucket and on new connections.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::Weir;

use crate::admission_threads;
use crate::blocking_client::{BlockingClient, start_produce_broker};
use crate::peers::NON_LIMITING_QUOTAS;
use crate::table::{self, compute_median, format_median_range, format_number, to_micros};
use crate::workload::FrameTemplate;

const ROUND_COUNT: usize = 7;
const SAMPLE_DURATION: Duration = Duration::from_millis(500);
const CLIENT_COUNT: usize = 8;
/// A fixed count, which bounds the number of sockets in TIME_WAIT.
const CONNECTIONS_PER_CLIENT: usize = 100;
const MAX_IN_FLIGHT: usize = 5;

/// Returns the number of operations that it completed.
type ClientLoop = fn(&Weir, &FrameTemplate) -> Result<usize>;

pub fn run_benchmark() -> Result<()> {
    admission_threads::print_table();
    let (broker, request) = start_produce_broker()?;
    let columns = ["One worker", "Two workers", "Ratio", "CPU µs, one", "CPU µs, two"];
    table::print_header(["Through the binary, thousands per second"].into_iter().chain(columns));
    for (name, quotas, run_client) in [
        ("Requests, no quota", "", send_requests as ClientLoop),
        ("Requests, one bucket", NON_LIMITING_QUOTAS, send_requests),
        ("Connections, one client", NON_LIMITING_QUOTAS, open_connections),
    ] {
        let proxies = [1, 2].map(|count| {
            let config = format!("workers = {count}\n{quotas}");
            Weir::builder(&[broker.address]).config(&config).env("WEIR_LOG", "info").start()
        });
        let measure_round = |_| {
            Ok([measure_load(&proxies[0], &request, run_client)?, measure_load(&proxies[1], &request, run_client)?])
        };
        let rounds: Vec<_> = (0..ROUND_COUNT).map(measure_round).collect::<Result<_>>()?;
        let [rates, cpu_times] = [0, 1].map(|field| {
            [0, 1].map(|proxy| format_number(compute_median(rounds.iter().map(|round| round[proxy][field]))))
        });
        let ratios: Vec<_> = rounds.iter().map(|[one, two]| two[0] / one[0]).collect();
        table::print_row(name, rates.into_iter().chain([format_median_range(&ratios)]).chain(cpu_times));
    }
    Ok(())
}

/// Returns thousands of operations per second, and the proxy's CPU µs per operation.
fn measure_load(weir: &Weir, request: &FrameTemplate, run_client: ClientLoop) -> Result<[f64; 2]> {
    let (cpu_before, start) = (weir.process().get_cpu_time(), Instant::now());
    let count = thread::scope(|scope| {
        let threads = [(); CLIENT_COUNT].map(|()| scope.spawn(|| run_client(weir, request)));
        threads.into_iter().map(|thread| thread.join().expect("a client thread panicked")).sum::<Result<usize>>()
    })? as f64;
    let cpu_time = weir.process().get_cpu_time() - cpu_before;
    Ok([count / start.elapsed().as_secs_f64() / 1000.0, to_micros(cpu_time) / count])
}

fn send_requests(weir: &Weir, request: &FrameTemplate) -> Result<usize> {
    let (mut client, start, mut count) = (BlockingClient::connect(weir.bootstrap())?, Instant::now(), 0);
    while start.elapsed() < SAMPLE_DURATION {
        client.call_pipelined(request, MAX_IN_FLIGHT)?;
        count += MAX_IN_FLIGHT;
    }
    Ok(count)
}

fn open_connections(weir: &Weir, request: &FrameTemplate) -> Result<usize> {
    for _ in 0..CONNECTIONS_PER_CLIENT {
        BlockingClient::connect(weir.bootstrap())?.call_pipelined(request, 1)?;
    }
    Ok(CONNECTIONS_PER_CLIENT)
}
