//! The fleet view of `weir top`: sums over proxies, and what it says about the proxies that it cannot see.

use std::fs;
use std::time::{Duration, Instant};

use weir_tests::{Cluster, DEFAULT_TIMEOUT, Weir, get_released_binary, wait_for, wait_until, wait_until_equal};

use crate::fleet_membership::RestrictedStore;
use crate::fleet_stores::assert_contains;
use crate::fleet_upgrade::wait_for_fleet;
use crate::start_producer;

const RATE: f64 = 1_000_000.0;
const RULES: &str = "quota = [{ client_id = 'app', scope = 'cluster', producer_byte_rate = '1MB/s' }]\n";

fn get_quota_state(weir: &Weir, args: &[&str]) -> String {
    weir.get_status(args)["verdicts"][0]["state"].as_str().unwrap().into()
}

#[track_caller]
fn wait_for_text(weir: &Weir, expected: &str) -> String {
    wait_for(expected, DEFAULT_TIMEOUT, || Some(weir.run_cli(&["top"]).unwrap()).filter(|text| text.contains(expected)))
}

/// Returns the name of `weir` in its fleet.
fn get_name(weir: &Weir) -> String {
    weir.get_status(&["--local"])["members"][0]["name"].as_str().unwrap().into()
}

#[test]
fn any_proxy_shows_the_fleet_against_the_whole_limit() {
    let (store, topic) = (RestrictedStore::start_with_documented_users(), Cluster::shared().create_topic(&[1]));
    let proxies =
        ["weir", "weir-sidecar"].map(|user| Weir::start(Cluster::shared(), &(store.to_fleet_config(user) + RULES)));
    let [console, sidecar] = &proxies;
    wait_for_fleet(&proxies);
    wait_until_equal("both proxies to report", "ok".to_owned(), || get_quota_state(console, &[]));

    let light_load = start_producer(console, 1, "app", &topic, 0);
    light_load.set_target_rate(Some(200_000));
    let _greedy_load = start_producer(sidecar, 1, "app", &topic, 0);
    let [own_time, fleet_time] =
        [(sidecar, &["--local"][..]), (console, &["--proxy", &get_name(sidecar)])].map(|(weir, args)| {
            wait_until_equal("throttling to be shown", "slowing".to_owned(), || get_quota_state(weir, args));
            Instant::now()
        });
    assert!(fleet_time - own_time < Duration::from_secs(3), "{:?}", fleet_time - own_time);

    let status = wait_for("the fleet's rate to equal the limit", DEFAULT_TIMEOUT, || {
        let status = console.get_status(&[" APP "]);
        let rates = [&status["limits"][0]["rate"], &status["clients"][0]["byte_rate"], &status["produce_rate"]];
        rates.iter().all(|rate| (0.9..1.1).contains(&(rate.as_f64().unwrap() / RATE))).then_some(status)
    });
    assert_eq!((&status["limits"][0]["allowed"], &status["clients"][0]["proxy_count"]), (&RATE.into(), &2.into()));
    assert_eq!(status["verdicts"][0]["text"], "Quotas are throttling 1 client.");
    wait_until("the local view to have only the light load", || {
        console.get_status(&["--local"])["produce_rate"].as_f64().unwrap() < RATE / 2.0
    });
    assert!(wait_for_text(console, "proxies: 2").contains(&get_name(sidecar)));
    assert!(console.run_cli(&["top", "--proxy", "absent"]).unwrap_err().contains("no proxy has the id or name"));

    assert!(!wait_for_text(sidecar, "its store user may not read the fleet's status").contains(&get_name(console)));
    let (mut connection, id) = (store.connect_as("weir-sidecar"), status["members"][0]["id"].as_str().unwrap());
    for command in ["GET weir:v1:status:ID", "SET weir:v1:status:ID x GET", "BITFIELD weir:v1:status:ID GET i64 0"] {
        let result = redis::Cmd::new().arg(Vec::from_iter(command.replace("ID", id).split(' '))).exec(&mut connection);
        assert_eq!(result.unwrap_err().code(), Some("NOPERM"), "{command}");
    }
}

#[test]
fn sidecar_user_cannot_replace_or_hide_another_status() {
    let store = RestrictedStore::start_with_documented_users();
    let proxies =
        ["weir", "weir-sidecar"].map(|user| Weir::start(Cluster::shared(), &(store.to_fleet_config(user) + RULES)));
    let [console, other] = &proxies;
    fs::write(other.config_file(), "nonsense").unwrap();
    let problem = "The config file was refused";
    wait_for_text(console, problem);
    let (name, own_status) = (get_name(other), other.get_status(&["--local"]));
    let id = own_status["members"][0]["id"].as_str().unwrap();

    // An empty payload announces a stop, and a new process with the same name announces a restart.
    let (mut connection, value) = (store.connect_as("weir-sidecar"), format!("{{\"name\":{name:?}}}\n"));
    let (index_key, future_ms) = ("weir:v1:status-index", i64::MAX);
    let mut commands = redis::pipe();
    commands.set(format!("weir:v1:status:{id}"), value).zadd(index_key, id, future_ms).exec(&mut connection).unwrap();
    // The fleet view is cached for 0.5 s, and a proxy overwrites its status every second.
    let end = Instant::now() + Duration::from_millis(1500);
    while Instant::now() < end {
        commands.exec(&mut connection).unwrap();
        for proxy in [id, &name] {
            assert_contains(&console.run_cli(&["top", "--proxy", proxy]).unwrap(), problem);
        }
    }

    for command in ["ZREVRANGE KEY 0 -1", "ZRANGEBYSCORE KEY -inf inf", "SET KEY x PX 1", "EXPIRE KEY 0", "SCAN 0"] {
        let result =
            redis::Cmd::new().arg(Vec::from_iter(command.replace("KEY", index_key).split(' '))).exec(&mut connection);
        assert_eq!(result.unwrap_err().code(), Some("NOPERM"), "{command}");
    }
    let entries = Vec::from_iter((0..10_000).map(|index| (future_ms, index)));
    redis::pipe().zadd_multiple(index_key, &entries).exec(&mut connection).unwrap();
    wait_for_text(console, "unknown  Only this proxy is shown");
}

#[test]
fn problems_and_missing_proxies_are_never_shown_as_ok() {
    let mut store = RestrictedStore::start();
    let start_proxy = |user| Weir::start(Cluster::shared(), &(store.to_fleet_config(user) + RULES));
    let (console, mut other) = (start_proxy("weir"), start_proxy("weir"));
    let wait_for_state = |expected: &str| {
        wait_until_equal("the quota diagnosis", expected.to_owned(), || get_quota_state(&console, &[]))
    };
    wait_for_text(&console, &get_name(&other));
    wait_for_state("ok");

    let config = fs::read_to_string(other.config_file()).unwrap();
    fs::write(other.config_file(), "nonsense").unwrap();
    wait_for_text(
        &console,
        &format!("The config file was refused, so the previous one is in use on proxy {}", get_name(&other)),
    );
    fs::write(other.config_file(), config).unwrap();
    other.run_cli(&["quota", "suspend"]).unwrap();
    wait_for_text(&console, "WARNING  Quotas are suspended on every proxy");
    other.run_cli(&["quota", "resume"]).unwrap();

    other.kill_process();
    assert!(wait_for_text(&console, "It last reported").contains("unknown  1 proxy is not reporting"));
    other.relaunch_process();
    wait_for_state("ok");
    other.terminate_process();
    other.wait_for_exit(DEFAULT_TIMEOUT);
    wait_for_text(&console, "proxies: 1");
    wait_for_state("ok");

    // The released permissions of a sidecar do not cover status keys.
    let sidecar = start_proxy("weir-sidecar");
    assert!(wait_for_text(&console, "It publishes no status").contains("unknown  1 proxy is not reporting"));
    assert!(sidecar.run_doctor().unwrap().contains("may not publish this proxy's status"));

    store.server.set_suspended(true);
    assert!(
        wait_for_text(&console, "WARNING: The fleet store is unavailable")
            .contains("unknown  Only this proxy is shown")
    );
}

#[test]
#[ignore = "builds the released version"]
fn released_proxy_makes_the_diagnoses_unknown() {
    let store = RestrictedStore::start();
    let builder = || Weir::builder(&Cluster::shared().addresses()).config(&store.to_fleet_config("weir"));
    let proxies = [builder().start(), builder().with_binary(get_released_binary()).start()];
    wait_for_fleet(&proxies);
    assert!(
        wait_for_text(&proxies[0], "Upgrade any that run an older release")
            .contains("unknown  1 proxy is not reporting")
    );
    let admin_address = proxies[1].admin_address().to_string();
    let mut command = Weir::build_command();
    command.args(["top", "--admin", &admin_address, "--config"]).arg(proxies[1].config_file());
    assert!(Weir::capture_output(&mut command).unwrap().contains("this proxy is 1 of 2"));
}
