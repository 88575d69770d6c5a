//! Highly available fleet stores on real servers: cluster mode, Sentinel, failover, and credentials that rotate.

use std::collections::BTreeMap;
use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::TempDir;
use weir_tests::{
    CertificateAuthority, Cluster, ElastiCache, LoadGenerator, Role, Sts, Valkey, ValkeyGroup, Weir, create_temp_dir,
    get_released_binary, get_weir_binary, now_ms, wait_until,
};

use crate::fleet_membership::{has_client_quota, produce_and_count_bytes, query_usage, set_client_quota};
use crate::fleet_upgrade::wait_for_fleet;
use crate::msk_signing::remove_static_credentials;
use crate::{format_client_quota, is_store_up, start_producer};

const RATE: u64 = 1_000_000;
const PASSWORD: &str = "s3cret";
const QUOTAS_KEY: &str = "weir:v1:quotas";
const USAGE_KEY: &str = "weir:v1:usage";
const CONVERGENCE_TIME: Duration = Duration::from_secs(3);
/// Long enough that one unused burst window is well within 10% of the total.
const MIN_MEASUREMENT_TIME: Duration = Duration::from_secs(15);

/// The ACL users of docs/how-to/fleet.md. The default user stays enabled, for replication and for the tests' own commands.
struct DocumentedUsers(TempDir);

impl DocumentedUsers {
    fn write_acl_file() -> Self {
        let directory = create_temp_dir();
        fs::write(directory.path().join("users.acl"), Self::list_lines().collect::<Vec<_>>().join("\n")).unwrap();
        Self(directory)
    }

    fn list_lines() -> impl Iterator<Item = String> {
        let lines = include_str!("../../docs/how-to/fleet.md").lines().filter(|line| line.starts_with("user weir"));
        lines.map(|line| line.replace("PASSWORD", PASSWORD))
    }

    fn to_settings(&self) -> String {
        format!("--aclfile {}", self.0.path().join("users.acl").display())
    }
}

fn format_url<'a>(user: &str, servers: impl IntoIterator<Item = &'a Valkey>) -> String {
    let hosts: Vec<_> = servers.into_iter().map(|server| server.address().to_string()).collect();
    format!("fleet.url = 'redis://{user}:{PASSWORD}@{}'\n", hosts.join(","))
}

fn start_proxy(config: &str) -> Weir {
    Weir::start(Cluster::shared(), config)
}

#[track_caller]
pub fn assert_contains(text: &str, expected: &str) {
    assert!(text.contains(expected), "expected {expected:?} in:\n{text}");
}

/// Applies `fail_primary` to the shards of the quotas and of the usage in turn, each time after writes that the
/// primary acknowledged and did not replicate. `configs` are those of two operators and a sidecar.
fn assert_failover_is_safe(group: &mut ValkeyGroup, configs: [String; 3], fail_primary: fn(&mut Valkey)) {
    let topic = Cluster::shared().create_topic(&[1]);
    let proxies = configs.each_ref().map(|config| start_proxy(&(config.clone() + &format_client_quota("app", RATE))));
    wait_for_fleet(&proxies);
    let loads = proxies.each_ref().map(|weir| start_producer(weir, 1, "app", &topic, 0));
    // With uneven demand, a fallback to equal shares would pass less than half of the limit.
    loads[1..].iter().for_each(|load| load.set_target_rate(Some(RATE / 20)));
    let produce_on_each_proxy =
        || proxies.iter().map(|weir| produce_and_count_bytes(weir, "billed", &topic)).sum::<u64>();
    let mut billed_bytes = produce_on_each_proxy();
    sleep(CONVERGENCE_TIME);

    let count_bytes = || loads.iter().map(LoadGenerator::bytes).sum::<u64>();
    let (start_bytes, started_at) = (count_bytes(), Instant::now());
    let mut shard_indexes = vec![group.find_shard(QUOTAS_KEY), group.find_shard(USAGE_KEY)];
    shard_indexes.dedup();
    for index in shard_indexes.iter().copied() {
        group.stop_replication(index);
        set_client_quota(&proxies[0], &format!("acknowledged-{index}")).unwrap();
        billed_bytes += produce_on_each_proxy();
        // A report uploads the proxy's own usage first, even if its login may not read the result.
        proxies.iter().for_each(|weir| drop(weir.run_cli(&["usage"])));
        fail_primary(&mut group.shards[index][0]);
        let failed_at = Instant::now();
        billed_bytes += produce_on_each_proxy();
        // A Sentinel closes the replica's client connections when it promotes it.
        wait_until("the replica's promotion", || {
            group.shards[index][1].try_query::<String>("INFO").is_ok_and(|info| info.contains("role:master"))
        });
        let promotion_time = failed_at.elapsed();
        wait_until("a live change to succeed", || set_client_quota(&proxies[1], &format!("later-{index}")).is_ok());
        wait_for_fleet(&proxies);
        eprintln!("promotion after {promotion_time:.1?}, recovery after {:.1?}", failed_at.elapsed());
    }
    sleep(MIN_MEASUREMENT_TIME.saturating_sub(started_at.elapsed()).max(CONVERGENCE_TIME));
    let ratio = (count_bytes() - start_bytes) as f64 / started_at.elapsed().as_secs_f64() / RATE as f64;
    eprintln!("{ratio:.3} of the limit over {:.1?}", started_at.elapsed());
    assert!((0.9..=1.1).contains(&ratio), "the fleet passed {ratio:.3} of its limit");

    // A new proxy has no local copy, so it shows what the store has.
    let new_proxy = start_proxy(&configs[1]);
    for name in shard_indexes.iter().flat_map(|index| [format!("acknowledged-{index}"), format!("later-{index}")]) {
        wait_until(&format!("the new proxy to load {name}"), || has_client_quota(&new_proxy, &name));
    }
    let logs = proxies.each_ref().map(Weir::read_log).concat();
    assert_contains(&logs, "restored missing live quotas");
    assert!(!logs.contains(PASSWORD), "{logs}");
    proxies.iter().for_each(|weir| drop(weir.run_cli(&["usage"])));
    assert_eq!(query_usage(&new_proxy)["billed"], billed_bytes);
}

fn run_cluster_failover(fail_primary: fn(&mut Valkey)) {
    let users = DocumentedUsers::write_acl_file();
    let mut group = ValkeyGroup::start_cluster(3, &users.to_settings());
    // Two proxies are configured with only the first primary that fails.
    let primary = &group.shards[group.find_shard(QUOTAS_KEY)][0];
    let configs = [
        format_url("weir", [primary]),
        format_url("weir", group.shards.iter().flatten()),
        format_url("weir-sidecar", [primary]),
    ];
    assert_failover_is_safe(&mut group, configs, fail_primary);
}

fn run_sentinel_failover(fail_primary: fn(&mut Valkey)) {
    let (users, permission) = (DocumentedUsers::write_acl_file(), "sentinel|get-master-addr-by-name");
    let sentinel_users = ["weir", "weir-sidecar"].map(|user| format!("user {user} on >{PASSWORD} +{permission}\n"));
    let sentinel_config = format!("user default on nopass &* +@all -{permission}\n{}", sentinel_users.concat());
    let mut group = ValkeyGroup::start_with_sentinels(&users.to_settings(), &sentinel_config);
    let primary_setting = format!("fleet.sentinel_primary = '{}'\n", ValkeyGroup::SENTINEL_PRIMARY);
    let configs = ["weir", "weir", "weir-sidecar"].map(|user| format_url(user, &group.sentinels) + &primary_setting);
    group.sentinels[0].set_suspended(true);
    assert_failover_is_safe(&mut group, configs, fail_primary);
}

#[test]
fn cluster_failover_keeps_rates_quotas_and_usage() {
    run_cluster_failover(Valkey::kill_process);
}

#[test]
fn sentinel_failover_keeps_rates_quotas_and_usage() {
    run_sentinel_failover(Valkey::kill_process);
}

#[test]
#[ignore = "repeats both failover tests with timeouts instead of connection resets"]
fn failover_of_unresponsive_primary_keeps_rates_quotas_and_usage() {
    run_cluster_failover(|primary| primary.set_suspended(true));
    run_sentinel_failover(|primary| primary.set_suspended(true));
}

#[test]
fn demand_follows_migrating_slots() {
    let users = DocumentedUsers::write_acl_file();
    let group = ValkeyGroup::start_cluster(3, &users.to_settings());
    let used_shards = [QUOTAS_KEY, USAGE_KEY].map(|key| group.find_shard(key));
    let source_index = (0..3).find(|index| !used_shards.contains(index)).unwrap();
    let [source, target] = [source_index, used_shards[0]].map(|index| &group.shards[index][0]);
    // Valkey waits for connected replicas on each `SETSLOT`, which would take minutes for a whole shard.
    [source_index, used_shards[0]].into_iter().for_each(|index| group.stop_replication(index));
    for (server, state, peer) in [(target, "IMPORTING", source), (source, "MIGRATING", target)] {
        let (mut commands, peer_id) = (redis::pipe(), peer.send_query::<String>("CLUSTER MYID"));
        group
            .get_slots(source_index)
            .for_each(|slot| _ = commands.cmd("CLUSTER").arg(("SETSLOT", slot, state, &peer_id)));
        commands.exec(&mut server.open_connection()).unwrap();
    }

    let proxies = ["weir", "weir-sidecar"].map(|user| start_proxy(&format_url(user, [source])));
    wait_for_fleet(&proxies);
    assert_contains(&proxies[0].run_doctor().unwrap(), "in cluster mode, accepts every kind of command");
    assert_contains(&proxies[1].run_doctor().unwrap(), "in cluster mode, accepts a sidecar's commands");
    assert_contains(&target.send_query::<String>("INFO commandstats"), "cmdstat_asking");
    assert_eq!(source.send_query::<u64>("DBSIZE"), 0);
}

#[test]
fn cluster_redirects_use_tls() {
    let authority = CertificateAuthority::generate();
    let certificate = authority.issue_server_certificate(&["localhost"]);
    let (ca_file, peer) = (authority.ca_file(), authority.issue_client_certificate("node"));
    let [peer_cert, peer_key] = [&peer.cert_file, &peer.key_file].map(|path| path.display());
    let [cert, key, ca] = [&certificate.cert_file, &certificate.key_file, &ca_file].map(|path| path.display());
    let group = ValkeyGroup::start_cluster(
        2,
        &format!(
            "--tls-cluster yes --tls-port TLS_PORT --tls-auth-clients no --tls-cert-file {cert} --tls-key-file {key} \
             --tls-ca-cert-file {ca} --cluster-announce-hostname localhost --cluster-preferred-endpoint-type hostname \
             --tls-replication yes --tls-client-cert-file {peer_cert} --tls-client-key-file {peer_key}"
        ),
    );
    let port = group.shards[0][1].tls_address().port();
    let weir = start_proxy(&format!("fleet = {{ url = 'rediss://localhost:{port}', ca_file = {ca_file:?} }}"));
    // The doctor's commands time out after a second, so they must not queue behind the proxy's TLS handshakes.
    wait_until("the proxy to follow the redirects", || is_store_up(&weir));
    assert_contains(&weir.run_doctor().unwrap(), "in cluster mode, accepts every kind of command");
}

/// A released proxy could store only demand and debts there, and kept its usage in `state_dir`.
#[test]
#[ignore = "builds the released version"]
fn released_proxy_on_one_shard_cluster_shares_demand_and_keeps_usage() {
    let (group, topic) = (ValkeyGroup::start_cluster(1, ""), Cluster::shared().create_topic(&[1]));
    let config = group.shards[0][0].to_fleet_config();
    let mut proxies = [get_released_binary(), get_weir_binary()]
        .map(|binary| Weir::builder(&Cluster::shared().addresses()).with_binary(binary).config(&config).start());
    wait_for_fleet(&proxies);
    let billed_bytes = produce_and_count_bytes(&proxies[0], "billed", &topic);
    assert_contains(&set_client_quota(&proxies[0], "app").unwrap_err(), "same slot");

    proxies[0].restart_with_binary(get_weir_binary());
    wait_for_fleet(&proxies);
    assert_eq!(query_usage(&proxies[0])["billed"], billed_bytes);
    set_client_quota(&proxies[0], "app").unwrap();
}

#[test]
fn doctor_detects_each_missing_command_and_changes_no_data() {
    let users = DocumentedUsers::write_acl_file();
    let (store, topic) = (Valkey::start(&users.to_settings()), Cluster::shared().create_topic(&[1]));
    let mut weir = start_proxy(&format_url("weir", [&store]));
    wait_until("a live change to succeed", || set_client_quota(&weir, "app").is_ok());
    produce_and_count_bytes(&weir, "billed", &topic);
    query_usage(&weir);
    weir.kill_process();
    let dump_persistent_keys = || -> BTreeMap<String, Vec<u8>> {
        let keys = store.send_query::<Vec<String>>("KEYS *").into_iter();
        let keys = keys.filter(|key| store.send_query::<i64>(&format!("TTL {key}")) == -1);
        keys.map(|key| (key.clone(), store.send_query(&format!("DUMP {key}")))).collect()
    };
    let expected = dump_persistent_keys();
    assert!(expected.contains_key(QUOTAS_KEY) && expected.contains_key(USAGE_KEY));
    assert_contains(&weir.run_doctor().unwrap(), "accepts every kind of command");

    let operator_line = DocumentedUsers::list_lines().next().unwrap();
    let commands = operator_line.split(' ').filter_map(|rule| rule.strip_prefix('+'));
    // The proxy sends those two only to a database other than 0, and in cluster mode.
    for command in commands.filter(|command| !["select", "asking"].contains(command)) {
        store.run_command(&format!("ACL SETUSER weir -{command}"));
        assert_contains(&weir.run_doctor().expect_err(command), &format!("'{command}'"));
        store.run_command(&format!("ACL SETUSER weir +{command}"));
    }
    store.run_command("CONFIG SET maxmemory 1");
    assert_contains(&weir.run_doctor().unwrap_err(), "Raise the fleet store's maxmemory");
    assert_eq!(dump_persistent_keys(), expected);
}

#[test]
fn doctor_explains_wrong_topology_settings() {
    let (stores, name) = ([(); 2].map(|()| Valkey::start("")), ValkeyGroup::SENTINEL_PRIMARY);
    let sentinel =
        Valkey::start_sentinel(&format!("sentinel monitor {name} 127.0.0.1 {} 2", stores[0].address().port()));
    let [first, second] = stores.each_ref().map(Valkey::address);
    for (config, expected) in [
        (sentinel.to_fleet_config(), "set fleet.sentinel_primary"),
        (sentinel.to_fleet_config() + "fleet.sentinel_primary = 'other'", "monitors no primary named \"other\""),
        (format!("fleet.url = 'redis://{first},{second}'"), "is not in cluster mode"),
    ] {
        assert_contains(&start_proxy(&config).run_doctor().unwrap_err(), expected);
    }
    let weir = start_proxy(&format!("{}fleet.sentinel_primary = '{name}'", sentinel.to_fleet_config()));
    assert_contains(&weir.run_doctor().unwrap(), "accepts every kind of command");
}

#[test]
fn rotated_password_is_used_without_restart() {
    let (store, directory) = (Valkey::start(""), create_temp_dir());
    let password_file = directory.path().join("password");
    let rotate_password = |password: &str| {
        fs::write(&password_file, password).unwrap();
        store.run_command(&format!("ACL SETUSER weir on resetpass >{password} ~* +@all"));
        store.run_command("CLIENT KILL USER weir");
    };
    rotate_password("s3cret-first");
    let weir = start_proxy(&format!(
        "fleet = {{ url = 'redis://weir@{}', password_file = {password_file:?} }}",
        store.address()
    ));
    wait_until("the first login", || is_store_up(&weir));
    rotate_password("s3cret-second");
    wait_until("a login with the new password", || set_client_quota(&weir, "app").is_ok() && is_store_up(&weir));
    assert!(!weir.read_log().contains(PASSWORD));
}

#[test]
fn password_quoted_by_store_is_redacted() {
    let store = Valkey::start("--rename-command AUTH renamed");
    let weir = start_proxy(&format_url("weir", [&store]));
    wait_until("the login to fail", || weir.read_log().contains("unknown command"));
    let output_text = weir.run_doctor().unwrap_err() + &weir.read_log();
    assert!(!output_text.contains(PASSWORD), "{output_text}");
}

#[test]
fn iam_tokens_are_verified_and_follow_credential_refreshes() {
    let (sts, directory) = (Sts::shared(), create_temp_dir());
    let token_file = directory.path().join("token");
    fs::write(&token_file, "a-service-account-token").unwrap();
    let start_with_role = |config: &str, role: &Role| {
        let builder = Weir::builder(&Cluster::shared().addresses()).config(config).envs(sts.env());
        let builder = remove_static_credentials(builder).env("AWS_ROLE_ARN", &role.arn());
        builder.env("AWS_WEB_IDENTITY_TOKEN_FILE", token_file.to_str().unwrap()).start()
    };
    let [serverless_arn, group_arn] = ["serverlesscache", "replicationgroup"]
        .map(|kind| format!("arn:aws:elasticache:eu-west-1:{}:{kind}:quotas", Sts::ACCOUNT));
    let group = ValkeyGroup::start_cluster(1, "");
    let backend = &group.shards[0][0];
    let [serverless, node_based] = [&serverless_arn, &group_arn].map(|arn| ElastiCache::start(arn, backend));

    let role = Role::with_unique_name("cache");
    start_with_role(&node_based.to_fleet_config(&group_arn), &role).run_doctor().unwrap();
    let rejected = start_with_role(&serverless.to_fleet_config(&group_arn), &role);
    let mut output_text = rejected.run_doctor().unwrap_err();
    assert_contains(&output_text, "WRONGPASS");

    let role = Role::with_unique_name("cache");
    sts.set_lifetime(&role, Duration::from_secs(8));
    let weir = start_with_role(&serverless.to_fleet_config(&serverless_arn), &role);
    wait_until("the first login", || is_store_up(&weir));
    let first_credentials = sts.list_issued_credentials(&role.session_arn("weir")).remove(0);
    wait_until("the first credentials to expire", || now_ms() > first_credentials.expires_ms);
    backend.run_command("CLIENT KILL TYPE normal");
    wait_until("a login with new credentials", || set_client_quota(&weir, "app").is_ok() && is_store_up(&weir));
    output_text += &(weir.read_log() + &rejected.read_log());
    for secret in ["X-Amz-", &first_credentials.secret_key, &first_credentials.session_token] {
        assert!(!output_text.contains(secret), "{output_text}");
    }
}
