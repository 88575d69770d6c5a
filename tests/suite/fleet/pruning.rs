//! Old tombstones are deleted, and a proxy that missed them restores no removed quota.

use serde_json::json;
use weir_tests::now_ms;

use super::*;

fn compute_version(age_days: u64) -> u64 {
    (now_ms() - age_days * 86_400_000) * 1000
}

/// Writes a live quota, or a tombstone, as a proxy did `age_days` ago.
fn write_old_record(store: &Valkey, client_id: &str, value: Option<f64>, age_days: u64) {
    let (field, version) = (json!(["", client_id, "", "", "request_rate", false]), compute_version(age_days));
    let row = json!({
        "user": "", "client_id": client_id, "ip": "", "topic": "", "key": "request_rate", "value": value,
        "scope": null, "expires_ms": null, "at_ms": version / 1000, "by": "alice", "version": version,
    });
    store.run_command(&format!("HSET weir:v1:quotas '{field}' '{row}'"));
    store.run_command(&format!("ZADD weir:v1:quota-log {} '{field}'", (now_ms() + 1000) * 1000));
}

fn count_records(store: &Valkey) -> [u32; 2] {
    ["HLEN weir:v1:quotas", "ZCARD weir:v1:quota-log"].map(|command| store.run_command(command).parse().unwrap())
}

fn count_local_rows(weir: &Weir) -> u32 {
    let database = rusqlite::Connection::open(weir.state_dir().join("quotas.db")).unwrap();
    database.query_row("SELECT count(*) FROM quota", [], |row| row.get(0)).unwrap()
}

#[test]
fn pruned_removal_is_not_undone_by_stale_proxies() {
    let (mut store, _acl_dir) = start_store_with_released_acl();
    let start_proxy = |store: &Valkey| start_proxy_as(store, "weir", "");
    ["kept", "removed"].into_iter().for_each(|name| write_old_record(&store, name, Some(5.0), 30));
    let mut stale_proxies = [(); 2].map(|()| start_proxy(&store));
    wait_until("the quotas to load and the horizon to be written", || {
        stale_proxies.iter().all(|weir| has_quota(weir, "removed") && count_local_rows(weir) == 3)
    });
    stale_proxies.iter_mut().for_each(Weir::kill_process);
    write_old_record(&store, "removed", None, 20);
    write_old_record(&store, "recently-removed", None, 2);

    let mut current = start_proxy(&store);
    wait_until("the old tombstone to be pruned", || count_records(&store) == [3, 3]);
    stale_proxies[0].restart_process();
    let has_converged = |weir: &Weir| is_store_up(weir) && has_quota(weir, "kept") && !has_quota(weir, "removed");
    wait_until("the stale proxy to drop the quota", || has_converged(&stale_proxies[0]));
    assert!(has_converged(&current) && count_records(&store) == [3, 3]);
    wait_until("the local tombstones to be pruned", || [&current, &stale_proxies[0]].map(count_local_rows) == [3, 3]);

    // A stale proxy of the first release ignores the horizon, and uploads its copy.
    write_old_record(&store, "removed-earlier", Some(5.0), 30);
    wait_until("the upload to be answered with a tombstone", || count_local_rows(&current) == 4);
    assert!(!has_quota(&current, "removed-earlier"));

    // The other stale proxy is the first to connect to an emptied store.
    current.kill_process();
    stale_proxies[0].kill_process();
    store.restart_process();
    stale_proxies[1].restart_process();
    wait_until("the stale proxy to refill the store", || count_records(&store) == [3, 3]);
    current.restart_process();
    wait_until("the quota to be removed again", || has_converged(&current) && has_converged(&stale_proxies[1]));
}

#[test]
fn joining_proxy_uploads_quotas_older_than_horizon() {
    let (cluster, store) = (Cluster::shared(), Valkey::start(""));
    write_old_record(&store, "removed", None, 20);
    let [member] = start_fleet(&store, "");
    wait_until("the tombstone to be pruned", || {
        store.run_command("HEXISTS weir:v1:quotas '[\"\",\"removed\",\"\",\"\",\"request_rate\",false]'") == "0"
    });

    let mut standalone = Weir::start(cluster, "");
    set_quota(&standalone, "old").unwrap();
    standalone.kill_process();
    let database = rusqlite::Connection::open(standalone.state_dir().join("quotas.db")).unwrap();
    database.execute("UPDATE quota SET version = ?1", [compute_version(30) as i64]).unwrap();
    let joining = Weir::builder(&cluster.addresses()).config(&store.to_fleet_config());
    let _joining = joining.env("WEIR__STATE_DIR", standalone.state_dir().to_str().unwrap()).start();
    wait_until("the quota to replicate", || has_quota(&member, "old"));
}
