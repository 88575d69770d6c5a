//! Kafka's client-quota APIs and `kafka-configs`, served by the proxy.

use std::time::{Duration, Instant};

use kafka_protocol::messages::CreateAclsRequest;
use kafka_protocol::messages::create_acls_request::AclCreation;
use weir_tests::greedy::create_filled_topic;
use weir_tests::quota_api::{ANSWER_CONFIG, alter_quotas, build_entry, describe_quotas, set_quota};
use weir_tests::{
    AclOperation, Cluster, Listener, Msk, RawClient, Role, Weir, generate_unique_name, raw, wait_for, wait_until,
};

use crate::{CLUSTER_AUTHORIZATION_FAILED, build_produce, format_client_quota, receive_produce_error};

const INVALID_REQUEST: i16 = 42;

#[test]
fn kafka_configs_manages_every_entity_type() {
    let weir = Weir::start(Cluster::shared(), ANSWER_CONFIG);
    let run_kafka_configs = |args: &str| Cluster::run_tool("ConfigCommand", weir.bootstrap(), args);
    for (entity, setting, entity_description) in [
        ("--entity-type users --entity-name alice", "producer_byte_rate=1024", "user-principal 'alice'"),
        ("--entity-type clients --entity-default", "request_percentage=250", "the default client-id"),
        ("--user alice --client app", "consumer_byte_rate=2048", "user-principal 'alice', client-id 'app'"),
        ("--entity-type ips --entity-name 10.0.0.1", "connection_creation_rate=30", "ip '10.0.0.1'"),
    ] {
        run_kafka_configs(&format!("--alter {entity} --add-config {setting}"));
        let output_text = run_kafka_configs(&format!("--describe {entity}"));
        assert!(
            output_text.contains(&format!("Quota configs for {entity_description} are {setting}.0")),
            "{output_text}"
        );
    }
    assert_eq!(weir.run_cli(&["quota", "list"]).unwrap().lines().count(), 4);
    run_kafka_configs("--alter --user alice --client app --delete-config consumer_byte_rate");
    assert!(!weir.run_cli(&["quota", "list"]).unwrap().contains("consumer_byte_rate"));
    let broker_response =
        describe_quotas(&mut RawClient::connect(Cluster::shared().bootstrap()), &[("user", 0, Some("alice"))], false);
    assert_eq!(broker_response, Ok(Default::default()));
}

/// A linear congruential generator, so that the test is deterministic.
struct SeededRng(u64);

impl SeededRng {
    fn choose_element<T: Copy>(&mut self, choices: &[T]) -> T {
        self.0 = self.0.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
        choices[(self.0 >> 33) as usize % choices.len()]
    }

    fn choose_entity_types(&mut self) -> &'static [&'static str] {
        let valid: [&[_]; 4] = [&["user"], &["client-id"], &["user", "client-id"], &["ip"]];
        let invalid: [&[_]; 4] = [&[], &["topic"], &["ip", "user"], &["user", "user"]];
        let kind = self.choose_element(&[valid, valid, valid, valid, invalid]);
        self.choose_element(&kind)
    }

    fn choose_name(&mut self, kind: &str) -> Option<&'static str> {
        match kind {
            "ip" => self.choose_element(&[None, Some("10.0.0.1"), Some("10.0.0.2"), Some("2001:db8::1")]),
            _ => self.choose_element(&[
                None,
                None,
                Some("a"),
                Some("a"),
                Some("b,c='d'"),
                Some("<default>"),
                Some("*"),
                Some(""),
            ]),
        }
    }

    fn choose_operation(&mut self, types: &[&str]) -> (&'static str, Option<f64>) {
        let client_keys =
            ["producer_byte_rate", "consumer_byte_rate", "request_percentage", "controller_mutation_rate"];
        let valid_choice = if types == ["ip"] { "connection_creation_rate" } else { self.choose_element(&client_keys) };
        let invalid_choice =
            self.choose_element(&["request_rate", "connection_creation_rate", "producer_byte_rate", "exempt"]);
        let value = self.choose_element(&[1e6, 2e6, 3e6, 4e6, 1e9, 1e6 + 0.5, 0.0, -1.0, 3e9, 1e19]);
        (
            self.choose_element(&[valid_choice, valid_choice, valid_choice, valid_choice, invalid_choice]),
            self.choose_element(&[Some(value), Some(value), None]),
        )
    }
}

#[test]
fn random_quota_operations_match_broker_responses() {
    let (reference, upstream) = (Cluster::start(&[1]), Cluster::start(&[1]));
    let weir = Weir::start(&upstream, ANSWER_CONFIG);
    let mut clients = [reference.bootstrap(), weir.bootstrap()].map(RawClient::connect);
    let (mut rng, mut accepted_count, mut match_count) = (SeededRng(9092), 0, 0);
    for step in 0..400 {
        let mut entries = Vec::new();
        for _ in 0..rng.choose_element(&[1, 1, 1, 2, 3]) {
            let types = rng.choose_entity_types();
            let entity: Vec<_> = types.iter().map(|kind| (*kind, rng.choose_name(kind))).collect();
            entries.push(build_entry(
                &entity,
                &(0..rng.choose_element(&[0, 1, 1, 1, 2, 2])).map(|_| rng.choose_operation(types)).collect::<Vec<_>>(),
            ));
        }
        // For a duplicate entity, the broker reports an error but stores the first entry. The proxy stores neither.
        let has_duplicate = alter_quotas(&mut clients[0], entries.clone(), true).len() < entries.len();
        let validate_only = has_duplicate || rng.choose_element(&[false, false, false, true]);
        let [expected, proxied] = clients.each_mut().map(|client| alter_quotas(client, entries.clone(), validate_only));
        assert_eq!(proxied, expected, "step {step}: {entries:?}");
        accepted_count += expected.values().filter(|(code, _)| *code == 0).count();

        let types = rng.choose_entity_types();
        let components: Vec<_> = types
            .iter()
            .map(|kind| {
                let name = rng.choose_name(kind);
                let valid_choice = if name.is_some() { 0 } else { rng.choose_element(&[1, 2, 2]) };
                (
                    *kind,
                    rng.choose_element(&[
                        valid_choice,
                        valid_choice,
                        valid_choice,
                        valid_choice,
                        valid_choice,
                        valid_choice,
                        0,
                        2,
                        7,
                    ]),
                    name,
                )
            })
            .collect();
        for (components, strict) in [(&[][..], false), (&components, rng.choose_element(&[true, false]))] {
            // The broker applies the controller's metadata asynchronously, so poll until the responses match.
            let agreed_response =
                wait_for(&format!("step {step}: {components:?} {strict}"), Duration::from_secs(20), || {
                    let [expected, proxied] =
                        clients.each_mut().map(|client| describe_quotas(client, components, strict));
                    (expected == proxied).then_some(expected)
                });
            match_count +=
                usize::from(!components.is_empty() && agreed_response.is_ok_and(|entries| !entries.is_empty()));
        }
    }
    assert!(accepted_count > 100 && match_count > 50, "too few operations were valid: {accepted_count}, {match_count}");
    let broker_quotas = describe_quotas(&mut RawClient::connect(upstream.bootstrap()), &[], false).unwrap();
    assert!(
        !broker_quotas.is_empty()
            && broker_quotas.values().flat_map(|values| values.keys()).all(|key| key == "controller_mutation_rate")
    );
}

fn log_in_user(msk: &Msk, weir: &Weir, user: &str) -> RawClient {
    let mut client = msk.connect_to_proxy(weir);
    client.login_plain(user, &Msk::get_password(user));
    client
}

#[track_caller]
fn assert_change_refused(client: &mut RawClient, cause: &str) {
    let (code, message) = set_quota(client, "app", "producer_byte_rate", Some(1e9));
    let names_remedies = message.contains("weir quota set") && message.contains("kafka_quota_calls");
    assert!(code == CLUSTER_AUTHORIZATION_FAILED && message.contains(cause) && names_remedies, "{code} {message}");
}

#[test]
fn client_without_login_cannot_change_quotas_by_default() {
    let weir = Weir::start(Cluster::shared(), &format_client_quota("app", 1000));
    let mut client = RawClient::connect(weir.bootstrap()).with_client_id("app");
    assert_change_refused(&mut client, "no SASL login");
    let quotas = describe_quotas(&mut client, &[("client-id", 0, Some("app"))], true).unwrap();
    assert_eq!(quotas.into_values().next().unwrap()["producer_byte_rate"], 1000.0);
}

#[test]
fn allow_everyone_authorizes_no_quota_change() {
    let msk = Msk::shared();
    let weir = msk.proxy_builder(Listener::SaslSsl, "").start();
    let mut bob = log_in_user(msk, &weir, "bob");
    assert_change_refused(&mut bob, "has no ACL");
    msk.add_allow_acl("User:bob", AclOperation::Read, &msk.cluster().create_topic(&[1]));
    assert_change_refused(&mut bob, "has no ACL");
    assert_eq!(weir.run_cli(&["quota", "list"]).unwrap(), "");
}

#[test]
fn iam_login_can_change_quotas_by_default() {
    let msk = Msk::shared();
    msk.warm_up_iam();
    let (weir, keys) = (
        msk.proxy_builder(Listener::Iam, "").start(),
        msk.sts().assume_role(&Role::with_unique_name("operator"), "cli"),
    );
    let mut client = msk.connect_to_proxy(&weir);
    client.perform_login("AWS_MSK_IAM", msk.sts().sign_iam_payload(&keys, "localhost"));
    assert_eq!(set_quota(&mut client, "app", "producer_byte_rate", Some(1024.0)).0, 0);
}

#[test]
fn broker_acls_authorize_quota_requests() {
    let msk = Msk::builder()
        .settings("allow.everyone.if.no.acl.found=false\nsuper.users=User:ANONYMOUS;User:alice")
        .start_cluster();
    let weir = msk.proxy_builder(Listener::SaslSsl, "").start();
    let [mut alice, mut bob] = ["alice", "bob"].map(|user| log_in_user(&msk, &weir, user));
    msk.add_allow_acl("User:bob", AclOperation::Read, &msk.cluster().create_topic(&[1]));
    assert_eq!(set_quota(&mut alice, "app", "producer_byte_rate", Some(1024.0)).0, 0);
    assert_eq!(set_quota(&mut bob, "app", "producer_byte_rate", None).0, CLUSTER_AUTHORIZATION_FAILED);
    assert_eq!(describe_quotas(&mut bob, &[], false), Err(CLUSTER_AUTHORIZATION_FAILED));
    assert_eq!(describe_quotas(&mut alice, &[], false).unwrap().len(), 1);
    let history = weir.run_cli(&["quota", "history"]).unwrap();
    assert!(history.lines().count() == 1 && history.contains("by alice from 127.0.0.1"), "{history}");

    let alter_cluster_configs = AclCreation::default()
        .with_resource_type(4)
        .with_resource_name("kafka-cluster".into())
        .with_resource_pattern_type(3)
        .with_principal("User:bob".into())
        .with_host("*".into())
        .with_operation(11)
        .with_permission_type(3);
    alice.call_api(&CreateAclsRequest::default().with_creations(vec![alter_cluster_configs]), 3);
    wait_until("the ACL to authorize bob", || set_quota(&mut bob, "app", "producer_byte_rate", None).0 == 0);
    assert_eq!(set_quota(&mut alice, "app", "producer_byte_rate", Some(2048.0)).0, 0);
}

#[test]
fn live_quota_overrides_but_cannot_remove_file_quota() {
    let weir = Weir::start(Cluster::shared(), &(ANSWER_CONFIG.to_owned() + &format_client_quota("filed", 1000)));
    let mut client = RawClient::connect(weir.bootstrap());
    let get_effective_rates = |client: &mut _| {
        let values =
            describe_quotas(client, &[("client-id", 0, Some("filed"))], true).unwrap().into_values().next().unwrap();
        [values["producer_byte_rate"], values["consumer_byte_rate"]]
    };
    set_quota(&mut client, "filed", "producer_byte_rate", Some(5.0));
    assert_eq!(get_effective_rates(&mut client), [5.0, 1000.0]);
    assert_eq!(set_quota(&mut client, "filed", "producer_byte_rate", None).0, 0);
    assert_eq!(get_effective_rates(&mut client), [1000.0, 1000.0]);
    let (code, message) = set_quota(&mut client, "filed", "producer_byte_rate", None);
    assert!(code == INVALID_REQUEST && message.contains("weir.toml"), "{message}");
}

#[test]
fn kafka_quota_calls_supports_pass_and_read_only() {
    let (cluster, id) = (Cluster::shared(), generate_unique_name("passed"));
    let mut client = RawClient::connect(cluster.bootstrap());
    let read_only =
        Weir::start(cluster, &format!("kafka_quota_calls = 'read-only'\n{}", format_client_quota(&id, 1000)));
    let mut reader = RawClient::connect(read_only.bootstrap());
    assert_eq!(set_quota(&mut reader, &id, "producer_byte_rate", Some(5.0)).0, CLUSTER_AUTHORIZATION_FAILED);
    assert_eq!(describe_quotas(&mut reader, &[("client-id", 0, Some(&id))], true).unwrap().len(), 1);

    let pass_through = Weir::start(cluster, "kafka_quota_calls = 'pass'");
    assert_eq!(set_quota(&mut RawClient::connect(pass_through.bootstrap()), &id, "producer_byte_rate", Some(5.0)).0, 0);
    wait_until("the broker to store the quota", || {
        describe_quotas(&mut client, &[("client-id", 0, Some(&id))], true).unwrap().len() == 1
    });
    assert_eq!(pass_through.run_cli(&["quota", "list"]).unwrap(), "");
}

#[test]
fn quota_change_applies_immediately_without_burst() {
    let cluster = Cluster::shared();
    let (weir, topic) = (
        Weir::start(cluster, &format!("{ANSWER_CONFIG}window = '1m'")),
        create_filled_topic(cluster, &[1], 1 << 20, &[10]),
    );
    let [mut admin, mut client] = [(); 2].map(|()| RawClient::connect(weir.broker_address(1)).with_client_id("app"));
    let write = build_produce(&topic, "app", 0..50, 1000);
    assert_eq!(client.call_api(&write, 12).body.throttle_time_ms, 0);
    assert!(client.call_api(&raw::build_fetch_request(&topic, 0, 0), 12).bytes.len() > 1_000_000);

    // If the new buckets started full, a 1 min window would cover the following requests.
    set_quota(&mut admin, "app", "producer_byte_rate", Some(1000.0));
    set_quota(&mut admin, "app", "consumer_byte_rate", Some(1000.0));
    assert!(client.call_api(&write, 12).body.throttle_time_ms > 40_000);
    let fetched = client.call_api(&raw::build_fetch_request(&topic, 0, 0), 12);
    assert!(fetched.bytes.len() < 20_000 && fetched.body.throttle_time_ms > 0);

    for rate in [Some(1e9), None] {
        if rate.is_none() {
            set_quota(&mut admin, "app", "producer_byte_rate", Some(1.0));
            client.call_api(&write, 12);
        }
        let initial_wait_seconds = weir.scrape_metrics().sum_samples("weir_throttle_wait_seconds_total", &[]);
        client.send_request(&write, 12);
        wait_until("the request to be held", || {
            weir.scrape_metrics().sum_samples("weir_throttle_wait_seconds_total", &[]) > initial_wait_seconds
        });
        let start = Instant::now();
        set_quota(&mut admin, "app", "producer_byte_rate", rate);
        assert_eq!(receive_produce_error(&mut client), 0);
        assert!(start.elapsed() < Duration::from_secs(10), "the quota change did not release the held request");
    }
}

#[test]
fn live_arn_rule_requires_resolvable_logins() {
    let msk = Msk::shared_without_delegation_tokens();
    let (weir, keys) =
        (msk.proxy_builder(Listener::Iam, "").start(), msk.sts().assume_role(&Role::with_unique_name("tenant"), "app"));
    msk.connect_to_proxy(&weir).perform_login("AWS_MSK_IAM", msk.sts().sign_iam_payload(&keys, "localhost"));
    let error = weir.run_cli(&["quota", "set", "--user", &keys.arn, "producer_byte_rate=1024"]).unwrap_err();
    assert!(error.contains("identity.unresolved"), "{error}");
}
