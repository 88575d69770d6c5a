//! Measures the latency of infrequent operations: connection setup, large Metadata responses, CLI commands and logins.

use std::net::SocketAddr;
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Result, anyhow, ensure};
use weir_tests::{DEFAULT_TIMEOUT, Listener, Msk, RawClient, Weir, create_temp_dir};

use crate::load::SEQUENTIAL;
use crate::peers::{ProxySpec, Security};
use crate::table::{self, compute_median, format_median, format_number, measure_millis, to_micros};
use crate::testbed::Testbed;
use crate::workload::{RequestKind, Workload};

const CONNECTION_COUNT: usize = 300;
const RULE_COUNTS: [usize; 2] = [10, 10_000];
/// A closed loopback port. The command benchmarks need no broker.
const UNREACHABLE_BROKER: &str = "127.0.0.1:1";

pub fn run_benchmark(specs: &[ProxySpec]) -> Result<()> {
    table::print_header(["CPU µs, and elapsed µs"].into_iter().chain(specs.iter().map(|spec| spec.kind.name())));
    for security in Security::ALL {
        let cells = specs.iter().map(|spec| measure_connect(spec, security));
        table::print_row(&format!("A new connection, {}", security.name()), cells.collect::<Result<Vec<_>>>()?);
    }
    table::print_row(
        "Metadata for 100,000 partitions",
        specs.iter().map(measure_metadata).collect::<Result<Vec<_>>>()?,
    );
    measure_commands()?;
    measure_logins()
}

fn measure_connect(spec: &ProxySpec, security: Security) -> Result<String> {
    let testbed = Testbed::new(Workload::new(RequestKind::Produce, 256), security)?;
    let proxy = testbed.start_proxy(spec)?;
    testbed.connect_clients(&proxy, CONNECTION_COUNT)?;
    thread::sleep(Duration::from_millis(200));
    let (cpu, start) = (proxy.process.get_cpu_time(), Instant::now());
    let _clients = testbed.connect_clients(&proxy, CONNECTION_COUNT)?;
    let times = [proxy.process.get_cpu_time().saturating_sub(cpu), start.elapsed()];
    Ok(times.map(|time| format_number(to_micros(time) / CONNECTION_COUNT as f64)).join(", "))
}

fn measure_metadata(spec: &ProxySpec) -> Result<String> {
    let testbed = Testbed::new(
        Workload { partition_count: 100_000, ..Workload::new(RequestKind::Metadata, 0) },
        Security::Plaintext,
    )?;
    let proxy = testbed.start_proxy(spec)?;
    let mut clients = testbed.connect_clients(&proxy, 1)?;
    let mut measure = || testbed.measure_load(&proxy, &mut clients, SEQUENTIAL, Duration::from_secs(1));
    let sample = measure().and_then(|_warm_up| measure())?;
    Ok([sample.cpu_micros, sample.median_latency_micros].map(format_number).join(", "))
}

fn measure_commands() -> Result<()> {
    table::print_header(["Elapsed ms".into()].into_iter().chain(RULE_COUNTS.map(|count| format!("{count} rules"))));
    let rules = |count| (0..count).map(|id| format!("[[quota]]\nclient_id = 'app-{id}'\nproducer_byte_rate = 1000\n"));
    let mut proxies =
        RULE_COUNTS.map(|count| Weir::builder(&[UNREACHABLE_BROKER]).config(&rules(count).collect::<String>()).start());
    let restart = |weir: &mut Weir| {
        weir.kill_process();
        measure_millis(|| {
            weir.relaunch_process();
            let deadline = Instant::now() + DEFAULT_TIMEOUT;
            while !weir.is_ready() {
                ensure!(Instant::now() < deadline, "timed out waiting for weir to become ready");
                thread::sleep(Duration::from_micros(200));
            }
            Ok(())
        })
    };
    let starts = proxies.iter_mut().map(|weir| format_median(|| restart(weir)));
    table::print_row("`run`, until ready", starts.collect::<Result<Vec<_>>>()?);

    let dir = create_temp_dir();
    for line in [
        "check --config CONFIG",
        "health",
        "explain --client-id app-1",
        "quota list",
        "quota export",
        "quota set --client-id app-1 producer_byte_rate=2000",
        "quota history",
        "quota import DESCRIBED",
    ] {
        let cells = proxies.iter().zip(RULE_COUNTS).map(|(weir, count)| {
            let describe_output = dir.path().join("described.txt");
            let describe = |id| format!("Quota configs for client-id 'old-{id}' are producer_byte_rate=1000.0\n");
            fs::write(&describe_output, (0..count).map(describe).collect::<String>())?;
            let line = line.replace("CONFIG", &weir.config_file().to_string_lossy());
            let line = line.replace("DESCRIBED", &describe_output.to_string_lossy());
            let arguments: Vec<_> = line.split(' ').collect();
            format_median(|| {
                measure_millis(|| weir.run_cli(&arguments).map(drop).map_err(|error| anyhow!("{line}: {error}")))
            })
        });
        let name: Vec<_> =
            line.split(' ').take_while(|word| word.bytes().all(|byte| byte.is_ascii_lowercase())).collect();
        table::print_row(&format!("`{}`", name.join(" ")), cells.collect::<Result<Vec<_>>>()?);
    }
    Ok(())
}

/// Uses a real broker, whose handshakes account for most of the elapsed time.
fn measure_logins() -> Result<()> {
    let msk = Msk::builder().start_cluster();
    let weir = msk.proxy_builder(Listener::SaslSsl, "").env("WEIR_LOG", "info").start();
    let log_in = |address: SocketAddr| {
        measure_millis(|| {
            let mut client = RawClient::try_connect_tls(address, "localhost", msk.authority(), None)?;
            let response = client.login_plain(Msk::USERS[0], &Msk::get_password(Msk::USERS[0]));
            ensure!(response.error_code == 0, "the login failed");
            Ok(())
        })
    };
    let addresses = [msk.address(Listener::SaslSsl, 1), weir.bootstrap()];
    let before = weir.process().get_cpu_time();
    let rounds = (0..CONNECTION_COUNT)
        .map(|_| Ok([log_in(addresses[0])?, log_in(addresses[1])?]))
        .collect::<Result<Vec<_>>>()?;
    let cpu = to_micros(weir.process().get_cpu_time() - before) / 1000.0 / CONNECTION_COUNT as f64;
    table::print_header(["ms", "Direct", "Through weir", "weir's CPU"]);
    let [direct, proxied] = [0, 1].map(|index| compute_median(rounds.iter().map(|round| round[index])));
    table::print_row("Connecting with TLS and SASL PLAIN", [direct, proxied, cpu].map(format_number));
    Ok(())
}
