//! Measures memory use, and the cost of idle, stalled and throttled connections.

use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;

use crate::load::{PIPELINED, SEQUENTIAL};
use crate::peers::{ProxySpec, Security};
use crate::table::{self, format_median_range, format_number, to_mebibytes, to_micros};
use crate::testbed::Testbed;
use crate::workload::{RequestKind, Workload};

const SETTLE_DELAY: Duration = Duration::from_millis(500);
const RUN_DURATION: Duration = Duration::from_millis(500);
const ROUND_COUNT: usize = 7;
const HIGH_CONNECTION_COUNT: usize = 1000;
const STALLED_CONSUMER_COUNT: usize = 200;
const MAX_IDLE_CONNECTIONS: usize = 10_000;
/// File descriptors for the active connections, the listeners, and weir's reserve for itself and for draining.
const RESERVED_FDS: usize = 1400;

pub fn run_benchmark(specs: &[ProxySpec]) -> Result<()> {
    table::print_header([""].into_iter().chain(specs.iter().map(|spec| spec.kind.name())));
    let print_row = |name: &str, measure: &dyn Fn(&ProxySpec) -> Result<String>| {
        table::print_row(name, specs.iter().map(measure).collect::<Result<Vec<_>>>()?);
        anyhow::Ok(())
    };
    print_row("Idle: MiB, and CPU µs a second", &measure_idle_process)?;
    for security in Security::ALL {
        print_row(&format!("KiB for an idle connection, {}", security.name()), &|spec| {
            measure_idle_connection(spec, security).map(format_number)
        })?;
    }
    for security in [Security::Plaintext, Security::BothTls] {
        for connection_count in [16, HIGH_CONNECTION_COUNT] {
            let name = format!("Peak MiB with 1 MiB frames, {connection_count} connections, {}", security.name());
            print_row(&name, &|spec| measure_peak_memory(spec, security, connection_count))?;
        }
        let name =
            format!("{STALLED_CONSUMER_COUNT} consumers that never read, {}: MiB + MiB in the kernel", security.name());
        print_row(&name, &|spec| measure_stalled_consumers(spec, security))?;
    }

    table::print_header(["weir's CPU for a request", "Ratio"]);
    let idle_count = MAX_IDLE_CONNECTIONS.min((weir_tests::raise_fd_limit() - RESERVED_FDS) / 2);
    table::print_row(
        &format!("Beside {idle_count} idle connections, over beside none"),
        [measure_idle_connection_overhead(&specs[0], idle_count)?],
    );
    table::print_row(
        &format!("{HIGH_CONNECTION_COUNT} connections on an exhausted bucket, over 16"),
        [measure_throttled_overhead(&specs[0])?],
    );
    Ok(())
}

fn measure_idle_process(spec: &ProxySpec) -> Result<String> {
    const SAMPLE_DURATION: Duration = Duration::from_secs(3);
    let testbed = Testbed::new(Workload::new(RequestKind::Produce, 256), Security::Plaintext)?;
    let proxy = testbed.start_proxy(spec)?;
    let _clients = testbed.connect_clients(&proxy, 1)?;
    sleep(SETTLE_DELAY);
    let before = proxy.process.get_cpu_time();
    sleep(SAMPLE_DURATION);
    let cpu = to_micros(proxy.process.get_cpu_time().saturating_sub(before)) / SAMPLE_DURATION.as_secs_f64();
    Ok(format!("{}, {cpu:.0}", format_number(to_mebibytes(proxy.process.get_resident_bytes()))))
}

/// Returns the resident KiB per idle connection, for connections that have each sent one Produce request.
pub fn measure_idle_connection(spec: &ProxySpec, security: Security) -> Result<f64> {
    const BATCH_SIZE: usize = 50;
    let testbed = Testbed::new(Workload::new(RequestKind::Produce, 40 << 10), security)?;
    let proxy = testbed.start_proxy(spec)?;
    let mut groups = Vec::new();
    let mut add_connections = |connection_count| {
        for _ in 0..connection_count / BATCH_SIZE {
            let mut clients = testbed.connect_clients(&proxy, BATCH_SIZE)?;
            testbed.measure_load(&proxy, &mut clients, SEQUENTIAL, Duration::ZERO)?;
            groups.push(clients);
        }
        sleep(SETTLE_DELAY);
        anyhow::Ok(proxy.process.get_resident_bytes() as f64)
    };
    let before = add_connections(2 * BATCH_SIZE)?;
    Ok((add_connections(2 * HIGH_CONNECTION_COUNT)? - before) / (2 * HIGH_CONNECTION_COUNT) as f64 / 1024.0)
}

/// Returns the greater of the peak resident sizes under Produce and under Fetch.
fn measure_peak_memory(spec: &ProxySpec, security: Security, connection_count: usize) -> Result<String> {
    let mut peak = 0;
    for request_kind in [RequestKind::Produce, RequestKind::Fetch] {
        let testbed = Testbed::new(Workload::new(request_kind, 1 << 20), security)?;
        let proxy = testbed.start_proxy(spec)?;
        let load = if connection_count == HIGH_CONNECTION_COUNT { SEQUENTIAL } else { PIPELINED };
        testbed.measure_load(
            &proxy,
            &mut testbed.connect_clients(&proxy, connection_count)?,
            load,
            2 * RUN_DURATION,
        )?;
        peak = peak.max(proxy.process.get_peak_resident_bytes());
    }
    Ok(format_number(to_mebibytes(peak)))
}

/// Each consumer reads one response, so that its buffers grow, and then requests 10 MiB without reading. The kernel
/// figure counts the proxy's socket queues and excludes pipes.
fn measure_stalled_consumers(spec: &ProxySpec, security: Security) -> Result<String> {
    let testbed = Testbed::new(Workload::new(RequestKind::Fetch, 1 << 20), security)?;
    let proxy = testbed.start_proxy(spec)?;
    let mut clients = testbed.connect_clients(&proxy, STALLED_CONSUMER_COUNT)?;
    testbed.measure_load(&proxy, &mut clients, SEQUENTIAL, Duration::ZERO)?;
    clients.send_without_reading(&testbed.request, 10)?;
    sleep(6 * SETTLE_DELAY);
    let [resident, kernel] = [proxy.process.get_resident_bytes(), proxy.process.get_queued_bytes()];
    Ok(format!("{} + {}", format_number(to_mebibytes(resident)), format_number(to_mebibytes(kernel))))
}

fn measure_idle_connection_overhead(weir: &ProxySpec, idle_count: usize) -> Result<String> {
    let testbed = Testbed::new(Workload::new(RequestKind::Produce, 256), Security::Plaintext)?;
    let [baseline, loaded] = [testbed.start_proxy(weir)?, testbed.start_proxy(weir)?];
    let mut idle_clients = testbed.connect_clients(&loaded, idle_count)?;
    testbed.measure_load(&loaded, &mut idle_clients, SEQUENTIAL, Duration::ZERO)?;
    let [mut baseline_clients, mut loaded_clients] =
        [testbed.connect_clients(&baseline, 16)?, testbed.connect_clients(&loaded, 16)?];
    summarize_ratios(|| {
        let samples = [
            testbed.measure_load(&loaded, &mut loaded_clients, PIPELINED, RUN_DURATION)?,
            testbed.measure_load(&baseline, &mut baseline_clients, PIPELINED, RUN_DURATION)?,
        ];
        Ok(samples[0].cpu_micros / samples[1].cpu_micros)
    })
}

/// The quota admits about 5,000 requests per second.
fn measure_throttled_overhead(weir: &ProxySpec) -> Result<String> {
    let mut testbed = Testbed::new(Workload::new(RequestKind::Produce, 1000), Security::Plaintext)?;
    testbed.quotas = "window = '100ms'\n[[quota]]\nclient_id = 'bench'\nproducer_byte_rate = '5MB/s'".into();
    let proxy = testbed.start_proxy(weir)?;
    let mut groups = [testbed.connect_clients(&proxy, HIGH_CONNECTION_COUNT)?, testbed.connect_clients(&proxy, 16)?];
    summarize_ratios(|| {
        let [many_connections, few_connections] =
            groups.each_mut().map(|clients| testbed.measure_load(&proxy, clients, SEQUENTIAL, 3 * RUN_DURATION));
        Ok(many_connections?.cpu_micros / few_connections?.cpu_micros)
    })
}

fn summarize_ratios(mut ratio: impl FnMut() -> Result<f64>) -> Result<String> {
    Ok(format_median_range(&(0..ROUND_COUNT).map(|_| ratio()).collect::<Result<Vec<_>>>()?))
}
