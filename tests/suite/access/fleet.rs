//! Named tokens in a fleet: replication, store failures, and what a sidecar's store user can do.

use std::fs;
use std::time::Instant;

use redis::{Commands, RedisResult};
use serde_json::json;
use weir_tests::{Cluster, Valkey, ValkeyGroup, Weir, get_released_binary, wait_until, wait_until_equal};

use super::{TENANTS, create_token, is_accepted, run_cli, run_cli_with_token, send_get};
use crate::fleet_membership::RestrictedStore;
use crate::is_store_up;

fn start_member(fleet_config: &str) -> Weir {
    let weir = Weir::start(Cluster::shared(), &format!("{fleet_config}{TENANTS}"));
    wait_until("the store connection", || is_store_up(&weir));
    weir
}

fn connect_as(store: &RestrictedStore, user: &str) -> redis::Connection {
    let url = format!("redis://{user}:PASSWORD@{}", store.server.address());
    redis::Client::open(url).unwrap().get_connection().unwrap()
}

#[test]
fn revoked_token_stays_revoked_after_outage_and_emptied_store() {
    let mut store = Valkey::start("");
    let [mut first, mut stale] = [(); 2].map(|()| start_member(&store.to_fleet_config()));
    let [kept, revoked, revoked_in_outage] =
        ["kept", "revoked", "later"].map(|name| create_token(&first, name, "viewer"));
    let started_at = Instant::now();
    wait_until("the tokens to replicate", || is_accepted(&stale, &revoked_in_outage));
    eprintln!("a token replicated in {:?}", started_at.elapsed());
    // Listing waits until the imported tokens are saved.
    run_cli(&stale, "token list").unwrap();
    stale.kill_process();
    run_cli(&first, "token revoke revoked").unwrap();

    store.kill_process();
    assert!(run_cli(&first, "token create --name new --role viewer").unwrap_err().contains("fleet's store"));
    run_cli(&first, "token revoke later").unwrap();
    first.restart_process();
    let list_accepted = |weir: &Weir| [&kept, &revoked, &revoked_in_outage].map(|token| is_accepted(weir, token));
    assert_eq!(list_accepted(&first), [true, false, false]);

    // The stale proxy is the first to fill the empty store.
    first.kill_process();
    store.restart_process();
    stale.restart_process();
    wait_until("the tokens to be restored", || store.send_query::<usize>("ZCARD weir:v1:quota-token-ids") == 3);
    first.restart_process();
    assert_eq!(list_accepted(&first), [true, false, false]);
    wait_until("the revocations to replicate", || list_accepted(&stale) == [true, false, false]);
    assert_eq!(list_accepted(&start_member(&store.to_fleet_config())), [true, false, false]);

    // A proxy that restarts reads the store before it accepts a token.
    stale.kill_process();
    run_cli(&first, "token revoke kept").unwrap();
    stale.restart_process();
    assert!(!is_accepted(&stale, &kept));
}

#[test]
fn sidecar_store_user_verifies_tokens_but_cannot_mint_or_read_them() {
    let store = RestrictedStore::start();
    let [proxy, sidecar] = ["weir", "weir-sidecar"].map(|user| start_member(&store.to_fleet_config(user)));
    let token = create_token(&proxy, "search-lead", "admin --tenant search");
    wait_until("the token to reach the sidecar", || is_accepted(&sidecar, &token));
    for arguments in ["create --name mine --role admin", "list", "revoke search-lead"] {
        let error = run_cli(&sidecar, &format!("token {arguments}")).unwrap_err();
        assert!(error.contains("may not manage tokens"), "{error}");
    }
    assert!(!is_accepted(&proxy, fs::read_to_string(sidecar.state_dir().join("admin-token")).unwrap().trim()));

    let mut connection = connect_as(&store, "weir-sidecar");
    let ids: Vec<String> = connection.zrangebyscore("weir:v1:quota-token-ids", "-inf", "+inf").unwrap();
    assert!(ids.len() == 1 && ids[0].bytes().all(|byte| byte.is_ascii_hexdigit()) && !token.contains(&ids[0]));
    assert!(!fs::read_to_string(sidecar.state_dir().join("tokens.json")).unwrap().contains("search"));
    for command in [
        "ZADD weir:v1:quota-token-ids 0 digest",
        "EXPIRE weir:v1:quota-token-ids 0",
        "SET weir:v1:quota-token-revision 0",
        "HMGET weir:v1:token-events digest",
    ] {
        let result: RedisResult<()> = redis::Cmd::new().arg(Vec::from_iter(command.split(' '))).query(&mut connection);
        assert_eq!(result.unwrap_err().code(), Some("NOPERM"), "{command}");
    }

    // The documented user can prune a token that expired long ago.
    let mut connection = connect_as(&store, "weir");
    connection.zadd::<_, _, _, ()>("weir:v1:quota-token-ids", "outdated", 1).unwrap();
    run_cli(&proxy, "token revoke search-lead").unwrap();
    let mut list_ids = || connection.zrangebyscore::<_, _, _, Vec<String>>("weir:v1:quota-token-ids", 0, 1).unwrap();
    wait_until_equal("the pruning", vec![ids[0].clone(), format!("{}:revoked", ids[0])], &mut list_ids);
    wait_until("the revocation to reach the sidecar", || !is_accepted(&sidecar, &token));
}

#[test]
fn sidecar_follows_disk_report_but_cannot_publish_one() {
    let store = RestrictedStore::start();
    let sidecar = start_member(&store.to_fleet_config("weir-sidecar"));
    let publish_report = |user, rate: u32| -> RedisResult<()> {
        let limit = json!({ "topic": "logs", "rate": rate, "broker_id": 1, "path": "" });
        let report = json!({ "directories": [], "limits": [limit] }).to_string();
        connect_as(&store, user).set("weir:v1:quota-disk:report", report)
    };
    assert_eq!(publish_report("weir-sidecar", 1).unwrap_err().code(), Some("NOPERM"));
    // The first limit makes the sidecar try to take the lease.
    for rate in [1_000_000, 2_000_000] {
        publish_report("weir", rate).unwrap();
        let get_limit = || sidecar.scrape_metrics().sum_samples("weir_disk_topic_limit_bytes_per_second", &[]);
        wait_until_equal("the disk guard's limit", rate.into(), get_limit);
    }
}

#[test]
#[ignore = "starts six servers"]
fn tokens_replicate_in_cluster_mode() {
    let group = ValkeyGroup::start_cluster(3, "");
    let [first, second] = [0, 1].map(|index| start_member(&group.shards[index][0].to_fleet_config()));
    let token = create_token(&first, "ci", "viewer");
    wait_until("the token to replicate", || is_accepted(&second, &token));
    run_cli(&second, "token revoke ci").unwrap();
    wait_until("the revocation to replicate", || !is_accepted(&first, &token));
}

#[test]
#[ignore = "builds the released binary"]
fn released_proxy_ignores_tokens_in_store_and_state_directory() {
    let store = Valkey::start("");
    let [mut downgraded, current] = [(); 2].map(|()| start_member(&store.to_fleet_config()));
    let token = create_token(&downgraded, "ci", "operator");
    downgraded.restart_with_binary(get_released_binary());
    wait_until("the token to replicate", || is_accepted(&current, &token));
    run_cli_with_token(&current, &token, "quota set --client-id app producer_byte_rate=1MB/s").unwrap();
    wait_until("the quota to replicate", || run_cli(&downgraded, "quota list").unwrap().contains("by the ci token"));
    assert_eq!(send_get(&downgraded, &token, "/v1/quotas").0, 401);
}
