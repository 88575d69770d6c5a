//! Measures CPU per request and rule update latency with 10 rules and with 100,000 rules.

use std::io;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use kafka_protocol::messages::ProduceRequest;
use weir_tests::quota_api::set_quota;
use weir_tests::{Cluster, RawClient, Weir, generate_unique_name, raw, toolchain};

const RULE_COUNTS: [usize; 2] = [10, 100_000];
const ROUND_COUNT: usize = 9;
const REQUEST_COUNT: usize = 20_000;
const MAX_IN_FLIGHT: usize = 5;

pub fn run_benchmark() -> Result<()> {
    toolchain::check_java()?;
    let cluster = Cluster::start(&[1]);
    let produce =
        raw::build_produce_request(&cluster.create_topic(&[1]), 0, raw::build_batch("s", 0..1, 100)).with_acks(1);
    // With a one-hour window, a bucket that was used once does not refill, so it is not evicted.
    let rule = |id| format!("[[quota]]\nclient_id = 'idle-{id}'\nproducer_byte_rate = 1\n");
    let base_config = "window = '1h'\n[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = '1GB/s'\n";
    let proxies = RULE_COUNTS.map(|rule_count| {
        Weir::start(
            &cluster,
            &(weir_tests::quota_api::ANSWER_CONFIG.to_owned()
                + base_config
                + &(0..rule_count).map(rule).collect::<String>()),
        )
    });
    let mut clients = proxies.each_ref().map(|weir| RawClient::connect(weir.broker_address(1)));
    // Meter the same number of identities in both proxies, so that only the rule count differs.
    for (client, rule_count) in clients.iter_mut().zip(RULE_COUNTS) {
        send_pipelined(client, &produce, rule_count, |index| format!("idle-{index}"))?;
        send_pipelined(client, &produce, 5000, |index| format!("metered-{index}"))?;
    }

    println!("| | 10 rules | 100,000 rules | Ratio |\n|---|---|---|---|");
    for (name, client_id_count) in [("CPU for a request", 1), ("The same, with another client.id on each", 1000)] {
        print_comparison(name, |proxy_index| {
            let before = proxies[proxy_index].process().get_cpu_time();
            send_pipelined(&mut clients[proxy_index], &produce, REQUEST_COUNT, |index| {
                format!("busy-{}", index % client_id_count)
            })
            .expect("the proxy closed the connection");
            Ok((proxies[proxy_index].process().get_cpu_time() - before) / REQUEST_COUNT as u32)
        })?;
    }
    let set_rate = |client: &mut _, client_id: &str, rate| {
        ensure!(
            set_quota(client, client_id, "producer_byte_rate", Some(rate)).0 == 0,
            "AlterClientQuotas returned an error"
        );
        Ok(())
    };
    print_comparison("A change by AlterClientQuotas, until its answer", |proxy_index| {
        let start = Instant::now();
        set_rate(&mut clients[proxy_index], "idle-1", 2.0).map(|()| start.elapsed())
    })?;
    print_comparison("The same, until the answer to a write that was held", |proxy_index| {
        let client_id = generate_unique_name("held");
        set_rate(&mut clients[proxy_index], &client_id, 1.0)?;
        let mut held = RawClient::connect(proxies[proxy_index].broker_address(1)).with_client_id(&client_id);
        held.call_api(&produce, 12);
        held.send_request(&produce, 12);
        thread::sleep(Duration::from_millis(130));
        let start = Instant::now();
        set_rate(&mut clients[proxy_index], &client_id, 1e9)?;
        held.receive_response::<ProduceRequest>();
        Ok(start.elapsed())
    })?;
    let [with_few_rules, with_many_rules] = proxies.each_ref().map(|weir| weir.process().get_resident_bytes() >> 20);
    println!("| Resident memory | {with_few_rules} MiB | {with_many_rules} MiB | |");
    Ok(())
}

/// Calls `measure` alternately for both proxies, and prints the two medians and their ratio.
fn print_comparison(name: &str, mut measure: impl FnMut(usize) -> Result<Duration>) -> Result<()> {
    let rounds: Vec<_> = (0..ROUND_COUNT).map(|_| Ok([measure(0)?, measure(1)?])).collect::<Result<_>>()?;
    let [with_few_rules, with_many_rules] = [0, 1].map(|proxy_index| {
        let mut times: Vec<_> = rounds.iter().map(|round| round[proxy_index]).collect();
        *times.select_nth_unstable(ROUND_COUNT / 2).1
    });
    println!(
        "| {name} | {with_few_rules:.1?} | {with_many_rules:.1?} | {:.2} |",
        with_many_rules.div_duration_f64(with_few_rules)
    );
    Ok(())
}

pub fn send_pipelined(
    client: &mut RawClient,
    produce: &ProduceRequest,
    count: usize,
    client_id: impl Fn(usize) -> String,
) -> io::Result<()> {
    for index in 0..count + MAX_IN_FLIGHT {
        if index >= MAX_IN_FLIGHT {
            client.try_receive::<ProduceRequest>()?;
        }
        if index < count {
            client.set_client_id(Some(client_id(index).as_bytes()));
            client.try_send(produce, 12)?;
        }
    }
    Ok(())
}
