//! Rates and overrides while the store or the disk is failing.

use std::process::Command;

use serde_json::{Value, json};
use weir_tests::now_ms;

use super::*;

const FLEET_SIZE: u64 = 30;
const OFFERED_RATE: u64 = RATE / 2;
const LOCAL_NOTICE: &str = "This change is local to this proxy";

#[derive(Debug, Clone, Copy)]
enum StoreFault {
    Killed,
    Frozen,
    OutOfMemory,
    ReadOnly,
}

impl StoreFault {
    fn set_active(self, store: &mut Valkey, is_active: bool) {
        // The store replicates from its own TLS port, on which nothing listens.
        let become_replica = format!("REPLICAOF 127.0.0.1 {}", store.tls_address().port());
        match (self, is_active) {
            (Self::Killed, true) => store.kill_process(),
            (Self::Killed, false) => store.restart_process(),
            (Self::Frozen, _) => store.set_suspended(is_active),
            (Self::OutOfMemory, _) => _ = store.run_command(&format!("CONFIG SET maxmemory {}", u8::from(is_active))),
            (Self::ReadOnly, true) => _ = store.run_command(&become_replica),
            (Self::ReadOnly, false) => _ = store.run_command("REPLICAOF NO ONE"),
        }
    }
}

/// Adds `count` idle proxies to the fleet's size for the next minute, as their demand reports would.
fn add_idle_proxies(store: &Valkey, count: u64) {
    for second in (now_ms() / 1000..).take(60) {
        store.run_command(&format!("BITFIELD weir:v1:demand:{:032}.0:{second} INCRBY i64 #2 {count}", 0));
    }
}

/// Two proxies serve a saturating client. After `fault` begins, one of them restarts, and each gets a new client.
fn assert_rates_during_outage(fault: StoreFault, seconds: f64) {
    let (mut store, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let mut proxies: [_; 2] = start_fleet(&store, &format_client_quota("<default>", RATE));
    add_idle_proxies(&store, FLEET_SIZE - 2);
    let greedy = proxies.each_ref().map(|weir| start_producer(weir, 1, "greedy", &topic, 0));
    sleep(CONVERGENCE_TIME);
    let has_converged = |weir: &Weir| weir.scrape_metrics().sum_samples("weir_fleet_proxies", &[]) == FLEET_SIZE as f64;
    wait_until("the fleet to grow", || proxies.iter().all(has_converged));
    // A share is saved once its budget has been saturated for 2 s.
    let deadline = Instant::now() + DEFAULT_TIMEOUT / 4;
    while Instant::now() < deadline && !proxies.iter().all(|weir| weir.state_dir().join("shares.json").exists()) {
        sleep(Duration::from_millis(100));
    }

    fault.set_active(&mut store, true);
    proxies[1].restart_process();
    let paced =
        [(0, "new"), (1, "after-restart")].map(|(index, name)| start_producer(&proxies[index], 1, name, &topic, 0));
    paced.iter().for_each(|load| load.set_target_rate(Some(OFFERED_RATE)));
    wait_until("the restarted proxy to serve its client", || paced[1].bytes() > 0);
    let rates = LoadGenerator::measure_rates([&paced[0], &paced[1], &greedy[0], &greedy[1]], seconds);
    let held_seconds = [(0, "new"), (1, "after-restart")].map(|(index, name)| {
        proxies[index].scrape_metrics().sum_samples("weir_throttle_wait_seconds_total", &[("client_id", name)])
    });
    eprintln!("{fault:?}: new, restarted and two greedy clients got {rates:.0?} B/s; held for {held_seconds:.2?} s");
    // Until a frozen store is detected, a new client has an idle budget's share.
    assert!(held_seconds.iter().all(|held| *held < seconds / 2.0), "{fault:?}: {held_seconds:?}");
    assert!(rates[..2].iter().all(|rate| *rate > MIN_RATE_RATIO * OFFERED_RATE as f64), "{fault:?}: {rates:?}");
    assert_rate_limited(rates[2] + rates[3], RATE, seconds);
}

#[test]
fn killed_store_slows_no_client_within_quota() {
    assert_rates_during_outage(StoreFault::Killed, 4.0);
}

#[test]
fn frozen_store_slows_no_client_within_quota() {
    assert_rates_during_outage(StoreFault::Frozen, 4.0);
}

#[test]
#[ignore = "takes 100 s"]
fn rates_hold_during_long_outages() {
    for fault in [StoreFault::Killed, StoreFault::Frozen, StoreFault::OutOfMemory, StoreFault::ReadOnly] {
        assert_rates_during_outage(fault, 20.0);
    }
}

fn run_quota(weir: &Weir, arguments: &str) -> Result<String, String> {
    weir.run_cli(&Vec::from_iter(["quota"].into_iter().chain(arguments.split(' '))))
}

fn list_quotas(weir: &Weir) -> String {
    run_quota(weir, "list").unwrap()
}

#[track_caller]
fn change_locally(weir: &Weir, arguments: &str) {
    let output = run_quota(weir, arguments).unwrap();
    assert!(output.contains(LOCAL_NOTICE), "{output}");
}

/// Returns whether a client with a quota of 10 B/s can write twice.
fn is_unthrottled(weir: &Weir, topic: &Topic) -> bool {
    let mut client = RawClient::connect(weir.broker_address(1)).with_client_id("slow");
    let request = build_produce(topic, "w", 0..100, 1000).with_timeout_ms(1000);
    (0..2).all(|_| client.produce_and_get_error_code(&request) == 0)
}

#[test]
fn suspension_applies_locally_and_replicates_after_outage() {
    let (mut store, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let [first, second] = start_fleet(&store, &format_client_quota("slow", 10));
    for fault in [StoreFault::Frozen, StoreFault::OutOfMemory, StoreFault::ReadOnly, StoreFault::Killed] {
        fault.set_active(&mut store, true);
        change_locally(&first, "suspend");
        assert!(is_unthrottled(&first, &topic) && !list_quotas(&second).contains("suspended"), "{fault:?}");
        assert!(list_quotas(&first).contains("local to this proxy"), "{fault:?}");

        fault.set_active(&mut store, false);
        wait_until("the suspension to replicate", || {
            list_quotas(&second).contains("suspended") && !list_quotas(&first).contains("local to this proxy")
        });
        assert!(!run_quota(&second, "resume").unwrap().contains(LOCAL_NOTICE), "{fault:?}");
        wait_until("enforcement to resume", || !list_quotas(&first).contains("suspended"));
    }
    assert!(!is_unthrottled(&first, &topic));
}

#[test]
fn latest_change_wins_after_outage() {
    let mut store = Valkey::start("");
    let [mut first, second] = start_fleet(&store, "");
    store.kill_process();
    let format_override = |name, rate| format!("set --client-id {name} request_rate={rate} --for 1h");
    change_locally(&second, &format_override("later", 1));
    for name in ["later", "earlier", "replaced", "undone"] {
        change_locally(&first, &format_override(name, 2));
    }
    change_locally(&first, "remove --client-id undone");
    change_locally(&second, &format_override("earlier", 3));
    first.kill_process();
    store.restart_process();
    wait_until("the store to accept a change", || {
        run_quota(&second, "set --client-id replaced request_rate=4").is_ok()
    });
    first.restart_process();

    let expected = [("earlier", 3.0), ("later", 2.0), ("replaced", 4.0)].map(|(name, rate)| json!([name, rate]));
    for weir in [&first, &second] {
        wait_until("the quotas to converge", || {
            let entries: Vec<Value> = serde_json::from_str(&run_quota(weir, "list --json").unwrap()).unwrap();
            entries
                .iter()
                .map(|entry| json!([entry["quota"]["client_id"], entry["quota"]["value"]]))
                .eq(expected.clone())
        });
    }
}

/// With a file size limit of 0, every write to a file fails, as on a full disk.
fn set_disk_full(weir: &Weir, is_full: bool) {
    let limit = if is_full { "--fsize=0:" } else { "--fsize=unlimited:" };
    assert!(
        Command::new("prlimit").args(["--pid", &weir.process().id().to_string(), limit]).status().unwrap().success()
    );
}

#[test]
fn overrides_apply_on_full_disk_and_are_saved_later() {
    let (cluster, mut store) = (Cluster::shared(), Valkey::start(""));
    let topic = cluster.create_topic(&[1]);
    store.kill_process();
    for fleet_config in [String::new(), store.to_fleet_config()] {
        let ignore_signal = ["sh", "-c", r#"trap '' XFSZ; exec "$@""#, "sh"].map(String::from).into();
        let config = fleet_config + &format_client_quota("slow", 10);
        let mut weir = Weir::builder(&cluster.addresses()).config(&config).with_wrapper(ignore_signal).start();
        set_disk_full(&weir, true);
        assert!(set_quota(&weir, "permanent").unwrap_err().contains("nothing was changed"));
        change_locally(&weir, "set --client-id temporary request_rate=5 --for 1h");
        change_locally(&weir, "suspend");
        assert!(is_unthrottled(&weir, &topic));
        assert_eq!(list_quotas(&weir).matches("local to this proxy").count(), 2);

        set_disk_full(&weir, false);
        wait_until("the changes to be saved", || run_quota(&weir, "history").unwrap().lines().count() == 2);
        weir.restart_process();
        assert!(has_quota(&weir, "temporary") && !has_quota(&weir, "permanent") && is_unthrottled(&weir, &topic));
    }
}

#[test]
fn sidecar_can_only_undo_local_change_once_store_returns() {
    let (mut store, _acl_dir) = start_store_with_released_acl();
    let sidecar = start_proxy_as(&store, "weir-sidecar", "");
    wait_until("the sidecar to join the fleet", || is_store_up(&sidecar));
    assert!(run_quota(&sidecar, "suspend").unwrap_err().contains("nothing was changed"));
    store.kill_process();
    change_locally(&sidecar, "suspend");
    store.restart_process();
    wait_until("the sidecar to reconnect", || is_store_up(&sidecar));
    change_locally(&sidecar, "resume");
    assert!(run_quota(&sidecar, "suspend").is_err() && !list_quotas(&sidecar).contains("suspended"));
}
