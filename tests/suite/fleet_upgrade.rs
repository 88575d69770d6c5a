//! Rolling upgrades from the released version, on a store with the ACL users that its manual documents.

use std::thread::sleep;
use std::time::Duration;

use weir_tests::{Cluster, LoadGenerator, Weir, get_released_binary, get_weir_binary, wait_until};

use crate::fleet_membership::{
    RestrictedStore, has_client_quota, produce_and_count_bytes, query_usage, set_client_quota,
};
use crate::{
    REQUEST_TIMED_OUT, assert_rate_limited, build_produce, create_connector, format_client_quota, is_store_up,
    start_producer,
};

const RATE: u64 = 1_000_000;
const CONVERGENCE_TIME: Duration = Duration::from_secs(3);
const MEASUREMENT_SECONDS: f64 = 8.0;

fn start_released_proxy(config: &str) -> Weir {
    Weir::builder(&Cluster::shared().addresses()).with_binary(get_released_binary()).config(config).start()
}

#[track_caller]
pub fn wait_for_fleet(proxies: &[Weir]) {
    let sees_all_proxies = |weir: &Weir| {
        is_store_up(weir) && weir.scrape_metrics().sum_samples("weir_fleet_proxies", &[]) == proxies.len() as f64
    };
    wait_until("the proxies to form one fleet", || proxies.iter().all(sees_all_proxies));
}

fn remove_quota(weir: &Weir, client_id: &str) {
    weir.run_cli(&["quota", "remove", "--client-id", client_id]).unwrap();
}

#[test]
#[ignore = "builds the released version"]
fn released_and_new_proxies_share_limit_during_upgrade() {
    let (store, topic) = (RestrictedStore::start(), Cluster::shared().create_topic(&[1]));
    let mut proxies = ["weir-sidecar", "weir", "weir"]
        .map(|user| start_released_proxy(&(store.to_fleet_config(user) + &format_client_quota("app", RATE))));
    let loads = proxies.each_ref().map(|weir| start_producer(weir, 1, "app", &topic, 0));
    for index in 0..proxies.len() {
        proxies[index].restart_with_binary(get_weir_binary());
        wait_for_fleet(&proxies);
        sleep(CONVERGENCE_TIME);
        let rates = LoadGenerator::measure_rates(loads.each_ref(), MEASUREMENT_SECONDS);
        assert_rate_limited(rates.iter().sum(), RATE, MEASUREMENT_SECONDS);
        rates.into_iter().for_each(|rate| assert_rate_limited(rate, RATE / 3, MEASUREMENT_SECONDS));
    }
}

#[test]
#[ignore = "builds the released version"]
fn released_and_new_proxies_share_quotas_and_usage() {
    let (store, topic) = (RestrictedStore::start(), Cluster::shared().create_topic(&[1]));
    let released = start_released_proxy(&store.to_fleet_config("weir"));
    // The store is filled before any new proxy has started.
    set_client_quota(&released, "existing").unwrap();
    let mut sent_bytes = produce_and_count_bytes(&released, "billed", &topic);
    assert_eq!(query_usage(&released)["billed"], sent_bytes);
    let proxies = [
        released,
        Weir::start(Cluster::shared(), &store.to_fleet_config("weir")),
        start_released_proxy(&store.to_fleet_config("weir-sidecar")),
        Weir::start(Cluster::shared(), &store.to_fleet_config("weir-sidecar")),
    ];
    wait_for_fleet(&proxies);
    let wait_for_quota = |client_id: &str, is_expected: bool| {
        wait_until(&format!("the presence of quota {client_id} to be {is_expected} on every proxy"), || {
            proxies.iter().all(|weir| has_client_quota(weir, client_id) == is_expected)
        })
    };
    wait_for_quota("existing", true);
    for (setter, remover) in [(0, 1), (1, 0), (0, 0), (1, 1)] {
        set_client_quota(&proxies[setter], "changed").unwrap();
        wait_for_quota("changed", true);
        remove_quota(&proxies[remover], "changed");
        wait_for_quota("changed", false);
    }

    sent_bytes += proxies.iter().map(|weir| produce_and_count_bytes(weir, "billed", &topic)).sum::<u64>();
    wait_until("both versions to report all usage", || {
        proxies[..2].iter().all(|weir| query_usage(weir)["billed"] == sent_bytes)
    });
    assert!(proxies.iter().all(|weir| is_store_up(weir) && has_client_quota(weir, "existing")));
    assert!(!proxies[0].read_log().contains("ignoring"), "{}", proxies[0].read_log());
    proxies[1].run_doctor().unwrap();
    proxies[3].run_doctor().unwrap();
}

#[test]
#[ignore = "builds the released version"]
fn released_proxy_survives_keys_that_it_does_not_know() {
    let values = "producer_id_rate=5,metadata_request_rate=20,offset_commit_rate=50,group_join_rate=0.5,\
                  connection_creation_rate=10,blocked=true";
    // The released version lists a fleet's prune horizon as a change.
    let count_lines = |weir: &Weir, command| {
        weir.run_cli(&["quota", command]).unwrap().lines().filter(|line| !line.contains("prune-horizon")).count()
    };
    for store in [None, Some(RestrictedStore::start())] {
        let fleet_config = store.as_ref().map(|store| store.to_fleet_config("weir")).unwrap_or_default();
        let mut weir = Weir::start(Cluster::shared(), &fleet_config);
        let peer = store.as_ref().map(|_| start_released_proxy(&fleet_config));
        wait_until("the proxy to join the fleet", || store.is_none() || is_store_up(&weir));
        weir.run_cli(&["quota", "set", "--client-id", "guarded", values, "window=5s"]).unwrap();
        set_client_quota(&weir, "known").unwrap();
        let listing = weir.run_cli(&["quota", "list"]).unwrap();
        if let Some(peer) = &peer {
            wait_until("the released proxy to get the known key", || has_client_quota(peer, "known"));
            assert!(is_store_up(peer) && count_lines(peer, "list") == 1);
        }

        weir.restart_with_binary(get_released_binary());
        assert_eq!((count_lines(&weir, "list"), count_lines(&weir, "history")), (1, 1));
        wait_until("the released proxy to accept a change", || set_client_quota(&weir, "later").is_ok());

        weir.restart_with_binary(get_weir_binary());
        let new_listing = weir.run_cli(&["quota", "list"]).unwrap();
        assert!(
            listing.lines().count() == 7 && listing.lines().all(|line| new_listing.contains(line)),
            "{new_listing}"
        );
        assert_eq!((count_lines(&weir, "list"), count_lines(&weir, "history")), (8, 8));
    }
}

#[test]
#[ignore = "builds the released version"]
fn new_proxy_opens_released_state_dir() {
    let topic = Cluster::shared().create_topic(&[1]);
    for mut store in [None, Some(RestrictedStore::start())] {
        let fleet_config = store.as_ref().map(|store| store.to_fleet_config("weir")).unwrap_or_default();
        let mut weir = start_released_proxy(&(fleet_config.clone() + &format_client_quota("debtor", 1000)));
        ["kept", "removed"].into_iter().for_each(|client_id| drop(set_client_quota(&weir, client_id).unwrap()));
        remove_quota(&weir, "removed");
        let sent_bytes = produce_and_count_bytes(&weir, "billed", &topic);
        let produce_large_batch = |weir: &Weir| {
            let request = build_produce(&topic, "debt", 0..900, 1000).with_timeout_ms(1000);
            create_connector(weir, 1, "debtor")().unwrap().produce_and_get_error_code(&request)
        };
        assert_eq!(produce_large_batch(&weir), 0);
        let history = weir.run_cli(&["quota", "history"]).unwrap();

        weir.restart_with_binary(get_weir_binary());
        assert!(has_client_quota(&weir, "kept") && !has_client_quota(&weir, "removed"));
        assert_eq!(weir.run_cli(&["quota", "history"]).unwrap().lines().count(), history.lines().count());
        assert_eq!(query_usage(&weir)["billed"], sent_bytes);
        assert_eq!(produce_large_batch(&weir), REQUEST_TIMED_OUT);

        if let Some(store) = &mut store {
            store.server.restart_process();
            let other = start_released_proxy(&fleet_config);
            wait_until("the upgraded proxy to refill the store", || has_client_quota(&other, "kept"));
            assert!(!has_client_quota(&other, "removed"));
        }
    }
}
