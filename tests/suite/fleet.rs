//! Fleets of proxies that share limits and live quotas through a real Valkey server.

mod debts;
mod many_rules;
mod outage;
mod pruning;

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weir_tests::{
    CertificateAuthority, Cluster, DEFAULT_TIMEOUT, LoadGenerator, RawClient, Topic, Valkey, Weir, create_temp_dir,
    wait_for, wait_until,
};

use crate::{
    MIN_RATE_RATIO, assert_rate_limited, build_produce, format_client_quota, is_store_up, measure_produce_latency,
    start_producer,
};

const RATE: u64 = 1_000_000;
const CONVERGENCE_TIME: Duration = Duration::from_secs(2);
/// The users that docs/how-to/fleet.md recommended in the first release.
const RELEASED_ACL: &str = include_str!("../fixtures/released-users.acl");

/// The directory holds the ACL file, which the store reads at each start. [`Valkey::run_command`] needs the default user.
fn start_store_with_released_acl() -> (Valkey, TempDir) {
    let dir = create_temp_dir();
    let acl_file = dir.path().join("users.acl");
    fs::write(&acl_file, RELEASED_ACL.replace("user default off", "user default on nopass ~* +@all")).unwrap();
    (Valkey::start(&format!("--aclfile {}", acl_file.display())), dir)
}

fn start_proxy_as(store: &Valkey, user: &str, config: &str) -> Weir {
    Weir::start(Cluster::shared(), &format!("fleet.url = 'redis://{user}:PASSWORD@{}'\n{config}", store.address()))
}

fn start_fleet<const N: usize>(store: &Valkey, config: &str) -> [Weir; N] {
    let proxies = [(); N].map(|()| Weir::start(Cluster::shared(), &(store.to_fleet_config() + config)));
    let sees_all_proxies =
        |weir: &Weir| is_store_up(weir) && weir.scrape_metrics().sum_samples("weir_fleet_proxies", &[]) == N as f64;
    wait_until("the proxies to join the fleet", || proxies.iter().all(sees_all_proxies));
    proxies
}

fn start_producers(proxies: &[Weir; 3], topic: &Topic) -> [LoadGenerator; 3] {
    proxies.each_ref().map(|weir| start_producer(weir, 1, "app", topic, 0))
}

#[track_caller]
fn assert_total_rate(loads: &[LoadGenerator; 3], seconds: f64) -> [f64; 3] {
    let rates = LoadGenerator::measure_rates(loads.each_ref(), seconds);
    assert_rate_limited(rates.iter().sum(), RATE, seconds);
    rates
}

fn set_quota(weir: &Weir, client_id: &str) -> Result<String, String> {
    weir.run_cli(&["quota", "set", "--client-id", client_id, &format!("producer_byte_rate={RATE}")])
}

fn has_quota(weir: &Weir, client_id: &str) -> bool {
    weir.run_cli(&["quota", "list"]).unwrap().contains(&format!("{client_id:?}"))
}

#[test]
fn fleet_limit_follows_demand_and_survives_restarts() {
    let (store, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let mut proxies = start_fleet(&store, &format_client_quota("app", RATE));
    let loads = start_producers(&proxies, &topic);
    sleep(CONVERGENCE_TIME);
    assert_total_rate(&loads, 4.0).into_iter().for_each(|rate| assert_rate_limited(rate, RATE / 3, 4.0));

    for unpaced_index in [0, 2] {
        (0..3).for_each(|index| loads[index].set_target_rate((index != unpaced_index).then_some(RATE / 20)));
        sleep(CONVERGENCE_TIME);
        assert_rate_limited(assert_total_rate(&loads, 4.0)[unpaced_index], RATE * 9 / 10, 4.0);
    }

    loads.iter().for_each(|load| load.set_target_rate(None));
    sleep(CONVERGENCE_TIME);
    let (before, start) = (loads.iter().map(LoadGenerator::bytes).sum::<u64>(), Instant::now());
    for _ in 0..6 {
        proxies[0].restart_process();
        sleep(Duration::from_secs(1));
    }
    let rate = (loads.iter().map(LoadGenerator::bytes).sum::<u64>() - before) as f64 / start.elapsed().as_secs_f64();
    assert_rate_limited(rate, RATE, start.elapsed().as_secs_f64());
}

#[test]
fn tenants_share_capacity_across_proxies() {
    let (store, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let format_tenant =
        |name, weight| format!("[[tenant]]\nname = '{name}'\nclient_ids = ['{name}']\nweight = {weight}\n");
    let proxies: [_; 3] = start_fleet(
        &store,
        &format!("capacity.producer_byte_rate = {RATE}\n{}{}", format_tenant("a", 1), format_tenant("b", 3)),
    );
    let loads = [(0, "a"), (1, "b"), (2, "b")].map(|(index, name)| start_producer(&proxies[index], 1, name, &topic, 0));
    sleep(CONVERGENCE_TIME);
    assert_rate_limited(assert_total_rate(&loads, 6.0)[0], RATE / 4, 6.0);
}

#[test]
fn traffic_and_live_quotas_survive_store_failures() {
    let (mut store, topic) = (Valkey::start(""), Cluster::shared().create_topic(&[1]));
    let mut proxies = start_fleet(&store, "");
    for client_id in ["app", "deleted"] {
        set_quota(&proxies[0], client_id).unwrap();
    }
    wait_for("the quotas to replicate", Duration::from_secs(5), || {
        proxies.iter().all(|weir| has_quota(weir, "deleted")).then_some(())
    });
    let loads = start_producers(&proxies, &topic);
    loads[2].set_target_rate(Some(RATE / 10));
    sleep(2 * CONVERGENCE_TIME);

    let faults: [fn(&mut Valkey); 2] = [|store| store.set_suspended(true), Valkey::kill_process];
    let recoveries: [fn(&mut Valkey); 2] = [|store| store.set_suspended(false), Valkey::restart_process];
    for (inject_fault, recover) in faults.into_iter().zip(recoveries) {
        inject_fault(&mut store);
        assert_total_rate(&loads, 4.0);
        assert!(proxies.iter().all(|weir| weir.scrape_metrics().sum_samples("weir_fleet_store_up", &[]) == 0.0));
        assert!(set_quota(&proxies[1], "refused").unwrap_err().contains("fleet's store, so nothing was changed"));
        recover(&mut store);
        assert_total_rate(&loads, 5.0);
        assert!(proxies.iter().all(is_store_up));
    }

    // Proxy 2 is down during a removal, and is then the first to connect to the emptied store.
    proxies[2].kill_process();
    proxies[0].run_cli(&["quota", "remove", "--client-id", "deleted"]).unwrap();
    proxies[..2].iter_mut().for_each(Weir::kill_process);
    store.restart_process();
    proxies[2].restart_process();
    wait_until("the store to be refilled", || {
        proxies[2].read_log().matches("restored missing live quotas").count() > 0 && is_store_up(&proxies[2])
    });
    proxies[0].restart_process();
    let new_proxy = Weir::start(Cluster::shared(), &store.to_fleet_config());
    for weir in [&new_proxy, &proxies[2]] {
        wait_until("the quotas to converge", || has_quota(weir, "app") && !has_quota(weir, "deleted"));
        assert!(!has_quota(weir, "refused"));
    }
}

#[test]
fn evicted_quotas_are_restored_to_store() {
    let store = Valkey::start("");
    let [weir] = start_fleet(&store, "");
    set_quota(&weir, "app").unwrap();
    sleep(Duration::from_millis(500));
    ["CONFIG SET maxmemory 1", "DEL weir:v1:quotas"].into_iter().for_each(|command| drop(store.run_command(command)));
    wait_until("the refill to fail", || {
        weir.scrape_metrics().sum_samples("weir_fleet_store_up", &[("link", "quotas")]) == 0.0
    });
    store.run_command("CONFIG SET maxmemory 0");
    let new_proxy = Weir::start(Cluster::shared(), &store.to_fleet_config());
    wait_until("the new proxy to load the quota", || has_quota(&new_proxy, "app"));
}

#[test]
fn temporary_override_expires_on_every_proxy() {
    let store = Valkey::start("");
    let [first, second] = start_fleet(&store, "");
    set_quota(&first, "app").unwrap();
    second
        .run_cli(&["quota", "set", "--client-id", "app", "producer_byte_rate=7", "--scope", "cluster", "--for", "3s"])
        .unwrap();
    let run_explain = |weir: &Weir| weir.run_cli(&["explain", "--client-id", "app"]).unwrap();
    wait_until("the override to replicate", || {
        run_explain(&first).starts_with("producer_byte_rate of 7 B/s over the cluster")
    });
    wait_until("the override to expire", || {
        [&first, &second].iter().all(|weir| run_explain(weir).starts_with("producer_byte_rate of 1 MB/s for"))
    });
}

/// Uses the ACL users documented in docs/how-to/fleet.md.
#[test]
fn sidecar_store_user_has_read_only_quota_access() {
    let (authority, dir) = (CertificateAuthority::generate(), create_temp_dir());
    let users = include_str!("../../docs/how-to/fleet.md").lines().filter(|line| line.starts_with("user "));
    let users = users.map(|line| line.replace("PASSWORD", "s3cret/@") + "\n").collect::<String>();
    let [acl_file, password_file] = ["users.acl", "password"].map(|name| dir.path().join(name));
    fs::write(&acl_file, users).and_then(|()| fs::write(&password_file, "s3cret/@\r\n")).unwrap();
    let server = authority.issue_server_certificate(&["localhost"]);
    let [acl, cert, key] = [&acl_file, &server.cert_file, &server.key_file].map(|path| path.display());
    let store = Valkey::start(&format!(
        "--aclfile {acl} --tls-port TLS_PORT --tls-auth-clients no --tls-cert-file {cert} --tls-key-file {key}"
    ));
    let start_proxy = |login: &str, extra_settings: &str| {
        let url = format!("rediss://{login}@localhost:{}", store.tls_address().port());
        Weir::start(
            Cluster::shared(),
            &format!("fleet.url = '{url}'\nfleet.ca_file = {:?}\n{extra_settings}", authority.ca_file()),
        )
    };
    let (operator, unauthorized) = (start_proxy("weir:s3cret%2F%40", ""), start_proxy("weir:s3cret-not", ""));
    let sidecar = start_proxy("weir-sidecar", &format!("fleet.password_file = {password_file:?}"));
    wait_until("both proxies to join the fleet", || {
        is_store_up(&operator) && sidecar.scrape_metrics().sum_samples("weir_fleet_proxies", &[]) == 2.0
    });

    set_quota(&operator, "app").unwrap();
    wait_until("the quota to reach the sidecar", || has_quota(&sidecar, "app"));
    let errors = [&sidecar, &unauthorized].map(|weir| set_quota(weir, "mine").unwrap_err());
    assert!(
        errors.iter().all(|error| error.contains("nothing was changed")) && !has_quota(&sidecar, "mine"),
        "{errors:?}"
    );
    measure_produce_latency(&sidecar, "billed", &Cluster::shared().create_topic(&[1]), 1);
    assert!(sidecar.run_cli(&["usage"]).unwrap_err().contains("cannot read usage"));
    assert!(operator.run_cli(&["usage", "--by", "client-id"]).unwrap().contains("billed"));
    let output_text = [errors.concat(), operator.read_log(), sidecar.read_log(), unauthorized.read_log()].concat();
    assert!(!is_store_up(&unauthorized) && !output_text.contains("s3cret"), "{output_text}");
}
