//! Cluster-scoped, per-role and per-tenant quotas, shadow rules and scheduled rules.

use std::fs;
use std::thread::sleep;
use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use kafka_protocol::messages::ProduceRequest;
use weir_tests::greedy::create_filled_topic;
use weir_tests::quota_api::ANSWER_CONFIG;
use weir_tests::{
    Client, Cluster, Listener, LoadGenerator, Msk, RawClient, Role, Timeline, Weir, generate_unique_name, raw,
    wait_until,
};

use crate::{
    WINDOW_SECONDS, assert_rate_limited, build_produce, create_connector, format_client_quota, format_user_quota,
    measure_produce_latency, start_producer,
};

const RATE: u64 = 1_000_000;

#[test]
fn cluster_quota_is_independent_of_leader_placement() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, &(format_client_quota("<default>", RATE) + "scope = 'cluster'"));
    let runs = [("spread", [1, 2, 1001]), ("colocated", [2, 2, 2])].map(|(name, leaders)| {
        let (produce_topic, fetch_topic) =
            (cluster.create_topic(&leaders), create_filled_topic(cluster, &leaders, 300_000, &[10]));
        let writers = [0, 1, 2].map(|index| start_producer(&weir, leaders[index], name, &produce_topic, index as i32));
        let start_fetcher = |index: usize| {
            LoadGenerator::start_fetcher(
                create_connector(&weir, leaders[index], name),
                raw::build_fetch_request(&fetch_topic, index as i32, 0),
                12,
            )
        };
        [writers, [0, 1, 2].map(start_fetcher)]
    });
    sleep(Duration::from_secs(2));
    let rates: [f64; 12] =
        LoadGenerator::measure_rates(std::array::from_fn(|index| &runs.as_flattened().as_flattened()[index]), 8.0);
    rates.chunks(3).for_each(|client_rates| assert_rate_limited(client_rates.iter().sum(), RATE, 8.0));
}

#[test]
fn cluster_quota_limits_java_producer_across_brokers() {
    let cluster = Cluster::shared();
    let (topic, weir) = (
        cluster.create_topic(&[1, 2, 1001]),
        Weir::start(cluster, &(format_client_quota("app", RATE) + "scope = 'cluster'")),
    );
    let mut producer = Client::Java.build_produce_job(weir.bootstrap(), &topic, "app").spawn_client();
    let [log_timeline] = Timeline::sample_totals(12, || [cluster.get_log_bytes(&topic)]);
    assert_rate_limited(log_timeline.0[2..].iter().sum::<u64>() as f64 / 10.0, RATE, 10.0);
    assert!(producer.stop_client().throttle_max_ms > 0.0);
}

#[test]
fn role_sessions_share_one_budget_fairly() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("orders"));
    let (topic, weir) = (
        msk.cluster().create_topic(&[1]),
        msk.proxy_builder(Listener::Iam, &format_user_quota(&role.session_arn("*"), RATE)).start(),
    );
    let request = build_produce(&topic, "load", 0..10, 1000);
    let loads = [(); 5].map(|()| {
        let (session, address, request) = (
            msk.sts().sign_iam_payload(&msk.sts().assume_role(&role, &generate_unique_name("pod")), "localhost"),
            weir.bootstrap(),
            request.clone(),
        );
        let connect = move || {
            let mut client = RawClient::try_connect_tls(address, "localhost", msk.authority(), None)?;
            assert_eq!(client.perform_login("AWS_MSK_IAM", &session).error_code, 0);
            Ok(client)
        };
        LoadGenerator::start(connect, move |client| {
            client.set_client_id(Some(generate_unique_name("id").as_bytes()));
            let bytes = client.try_send(&request, 12)?;
            client.try_receive::<ProduceRequest>().map(|_| bytes)
        })
    });
    wait_until("every session to write", || loads.iter().all(|load| load.bytes() > 0));
    sleep(Duration::from_secs(2));
    let rates = LoadGenerator::measure_rates(loads.each_ref(), 6.0);
    assert_rate_limited(rates.iter().sum(), RATE, 6.0);
    let even_share = rates.iter().sum::<f64>() / 5.0;
    assert!(rates.iter().all(|rate| (0.5..1.5).contains(&(rate / even_share))), "unfair shares: {rates:?}");
}

#[test]
fn kafka_configs_sets_and_describes_pattern_quota() {
    let cluster = Cluster::shared();
    let (topic, weir) = (cluster.create_topic(&[1]), Weir::start(cluster, ANSWER_CONFIG));
    let run_kafka_configs = |args: &str| Cluster::run_tool("ConfigCommand", weir.bootstrap(), args);
    run_kafka_configs("--alter --entity-type clients --entity-name team-* --add-config producer_byte_rate=100000");
    assert!(
        run_kafka_configs("--describe --entity-type clients")
            .contains("client-id 'team-*' are producer_byte_rate=100000")
    );

    let start = Instant::now();
    measure_produce_latency(&weir, "team-a", &topic, 300);
    measure_produce_latency(&weir, "team-b", &topic, 300);
    assert!(start.elapsed() > Duration::from_millis(1500), "the clients do not share a bucket");
}

const TENANTS: &str = "
[capacity]
producer_byte_rate = '2MB/s'
[[tenant]]
name = 'payments'
client_ids = ['pay-*']
producer_guarantee = '800kB/s'
[[tenant]]
name = 'analytics'
client_ids = ['ana-*', 'pay-analytics']
producer_guarantee = '400kB/s'
weight = 3
[[quota]]
client_id = 'pay-replay'
producer_byte_rate = '200kB/s'
";

#[test]
fn tenants_share_capacity_by_guarantee_and_weight() {
    let cluster = Cluster::shared();
    let (topic, weir) = (cluster.create_topic(&[1, 2]), Weir::start(cluster, ""));
    fs::write(weir.config_file(), weir.render_config(TENANTS)).unwrap();
    wait_until("the reload", || weir.read_log().contains("was reloaded"));
    let analytics = start_producer(&weir, 1, "pay-analytics", &topic, 0);
    sleep(Duration::from_secs(2));
    assert_rate_limited(LoadGenerator::measure_rates([&analytics], 4.0)[0], 2 * RATE, 4.0);

    let [live, replay] = ["pay-live", "pay-replay"].map(|name| start_producer(&weir, 2, name, &topic, 1));
    sleep(Duration::from_secs(2));
    let [analytics_rate, live_rate, replay_rate] = LoadGenerator::measure_rates([&analytics, &live, &replay], 6.0);
    assert_rate_limited(live_rate + replay_rate, 800_000 + 200_000, 6.0);
    assert_rate_limited(analytics_rate, 400_000 + 600_000, 6.0);
    assert_rate_limited(replay_rate, 200_000, 6.0);

    let explain_output = weir.run_cli(&["explain", "--client-id", "pay-replay"]).unwrap();
    assert!(
        explain_output.contains("200 kB/s")
            && explain_output.contains(r#"tenant "payments", because it matches client_id like "pay-*""#)
    );
}

#[test]
fn shadow_rule_reports_delay_without_replacing_enforced_rule() {
    let cluster = Cluster::shared();
    let rules = [
        format_client_quota("<default>", RATE),
        format_client_quota("unpaced", RATE / 10),
        format_client_quota("paced", RATE / 2),
    ];
    let config = format!("mode = 'shadow'\n{}mode = 'enforce'\n{}{}", rules[0], rules[1], rules[2]);
    let (topic, weir) = (cluster.create_topic(&[1]), Weir::start(cluster, &config));
    let [unpaced, paced] = ["unpaced", "paced"].map(|name| start_producer(&weir, 1, name, &topic, 0));
    paced.set_target_rate(Some(RATE / 10));
    sleep(Duration::from_secs(1));
    let get_shadow_wait =
        |client_id| weir.scrape_metrics().sum_samples("weir_shadow_wait_seconds_total", &[("client_id", client_id)]);
    let (start, before) = (Instant::now(), ["unpaced", "paced"].map(get_shadow_wait));
    assert_rate_limited(LoadGenerator::measure_rates([&unpaced], 4.0)[0], RATE, 4.0);
    let wait_seconds = get_shadow_wait("unpaced") - before[0];
    assert!((2.0..start.elapsed().as_secs_f64() + WINDOW_SECONDS).contains(&wait_seconds), "{wait_seconds}");
    assert_eq!(get_shadow_wait("paced"), before[1]);
    assert!(weir.read_log().contains("would have been throttled"));
}

#[test]
fn scheduled_rule_follows_schedule_and_is_exported() {
    let cluster = Cluster::shared();
    // Kathmandu is 5:45 ahead of UTC.
    let format_local_time =
        |minutes: i64| (Timestamp::now() + SignedDuration::from_mins(345 + minutes)).strftime("%H:%M").to_string();
    let format_schedule =
        |from, until| format!("schedule = '{}-{} Asia/Kathmandu'\n", format_local_time(from), format_local_time(until));
    let [now, later] = [
        format_client_quota("now", 100 * RATE) + &format_schedule(-30, 30),
        format_client_quota("later", 100 * RATE) + &format_schedule(30, 90),
    ];
    let (topic, weir) = (
        cluster.create_topic(&[1]),
        Weir::start(cluster, &(format_client_quota("<default>", RATE / 10) + &now + &later)),
    );
    let measure_second_produce =
        |name| [600, 1].map(|records| measure_produce_latency(&weir, name, &topic, records))[1];
    assert!(measure_second_produce("later") > Duration::from_secs(1) + measure_second_produce("now"));

    let exported = weir.run_cli(&["quota", "export"]).unwrap();
    assert!(exported.contains(&later[later.find("schedule").unwrap()..].replace('\'', "\"")), "{exported}");
    fs::write(weir.state_dir().join("exported.toml"), exported).unwrap();
    weir.run_cli(&["check", "--config", &weir.state_dir().join("exported.toml").to_string_lossy()]).unwrap();
}

#[test]
fn debt_persists_across_sigkill() {
    let cluster = Cluster::shared();
    let (topic, mut weir) = (cluster.create_topic(&[1]), Weir::start(cluster, &format_client_quota("app", RATE / 10)));
    let start = Instant::now();
    measure_produce_latency(&weir, "app", &topic, 900);
    wait_until("the debt to be saved", || weir.state_dir().join("debts.json").exists());
    weir.restart_process();
    measure_produce_latency(&weir, "app", &topic, 1);
    assert!(start.elapsed() > Duration::from_secs(7), "the debt of 8 s was lost");
}
