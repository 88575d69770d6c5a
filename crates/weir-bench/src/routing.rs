//! Measures connection setup cost for each routing mode. After setup, all modes use the same data path.

use std::time::Instant;

use anyhow::Result;
use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{CertificateAuthority, Cluster, RawClient, Weir};

use crate::table::{self, compute_median, format_number, to_micros};

const ROUND_COUNT: usize = 9;
const CONNECTION_COUNT: usize = 100;

pub fn run_benchmark() -> Result<()> {
    let (cluster, ca) = (Cluster::start(&[1]), CertificateAuthority::generate());
    let port = cluster.bootstrap().port();
    let tls = ca.issue_server_certificate(&["localhost", "*.weir.test"]).to_listener_config();
    let (proxy_protocol, transparent) = ("listen.proxy_protocol_from = '127.0.0.1'\n", "listen.transparent = true\n");
    let sni = "listen.sni.advertised_host = 'b-{id}.weir.test'";
    let cases = [
        ("plaintext, a port for each broker", String::new(), None),
        ("plaintext, with a PROXY header", proxy_protocol.into(), None),
        ("plaintext, transparent by the address in that header", format!("{proxy_protocol}{transparent}"), None),
        ("client TLS, a port for each broker", tls.clone(), Some("localhost")),
        ("client TLS, SNI", format!("{tls}{sni}"), Some("b-1.weir.test")),
        ("client TLS, transparent by a name, which is looked up", format!("{tls}{transparent}"), Some("localhost")),
    ];
    let has_one_port = |config: &str| config.contains(sni) || config.contains(transparent);
    let proxies = cases.each_ref().map(|(_, config, _)| {
        let builder = Weir::builder(&[format!("localhost:{port}")]).config(config);
        if has_one_port(config) { builder.with_single_port() } else { builder }.start()
    });
    let header = format!("PROXY TCP4 192.0.2.7 127.0.0.1 5000 {port}\r\n");
    let mut samples = cases.each_ref().map(|_| Vec::new());
    for _ in 0..ROUND_COUNT {
        for (((_, config, name), weir), samples) in cases.iter().zip(&proxies).zip(&mut samples) {
            let address = if has_one_port(config) { weir.bootstrap() } else { weir.broker_address(1) };
            let (cpu, start) = (weir.process().get_cpu_time(), Instant::now());
            for _ in 0..CONNECTION_COUNT {
                let mut client = match name {
                    Some(name) => RawClient::try_connect_tls(address, name, &ca, None)?,
                    None => RawClient::try_connect(address)?,
                };
                if config.contains(proxy_protocol) {
                    client.try_write(header.as_bytes())?;
                }
                client.try_call(&ApiVersionsRequest::default(), 0)?;
            }
            let times = [weir.process().get_cpu_time().saturating_sub(cpu), start.elapsed()];
            samples.push(times.map(|time| to_micros(time) / CONNECTION_COUNT as f64));
        }
    }
    table::print_header(["A connection and one request", "CPU µs", "Elapsed µs"]);
    for ((name, ..), samples) in cases.iter().zip(samples) {
        table::print_row(
            name,
            [0, 1].map(|column| format_number(compute_median(samples.iter().map(|sample| sample[column])))),
        );
    }
    Ok(())
}
