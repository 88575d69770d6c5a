//! SASL passes through the proxy, and bytes are charged to the principal that the broker would use.

mod access;

use std::fs;

use bytes::Bytes;
use kafka_protocol::messages::{
    DescribeDelegationTokenRequest, ProduceRequest, SaslAuthenticateRequest, SaslHandshakeRequest,
};
use weir_tests::{AclOperation, Client, Listener, Msk, RawClient, Role, ScramMechanism, SequenceSet, raw, wait_until};

use crate::{
    SASL_AUTHENTICATION_FAILED, TOPIC_AUTHORIZATION_FAILED, build_produce, format_client_quota, format_user_quota,
    get_charged_users, produce_and_get_user,
};

/// Returns a cluster for each way of resolving the principal, with its `outcome` label: by querying the broker, or by
/// parsing the SASL token.
fn get_clusters_by_resolution() -> [(&'static Msk, &'static str); 2] {
    [(Msk::shared(), "broker"), (Msk::shared_without_delegation_tokens(), "login")]
}

#[test]
fn sasl_clients_are_charged_to_their_principal() {
    let special_user = Msk::USERS[2];
    for ((msk, resolution), client) in get_clusters_by_resolution().into_iter().zip(Client::ALL) {
        let (weir, topic) = (msk.proxy_builder(Listener::SaslSsl, "").start(), msk.cluster().create_topic(&[1]));
        let build_job =
            |tag| client.build_produce_job(weir.bootstrap(), &topic, tag).with_tls(msk.authority()).max_records(5);
        let runs = [
            ("plain", "alice", build_job("plain").with_sasl_plain("alice", &Msk::get_password("alice"))),
            ("256", "bob", build_job("256").with_sasl_scram(ScramMechanism::Sha256, "bob", &Msk::get_password("bob"))),
            (
                "512",
                special_user,
                build_job("512").with_sasl_scram(
                    ScramMechanism::Sha512,
                    special_user,
                    &Msk::get_password(special_user),
                ),
            ),
            ("oauth", "dave", build_job("oauth").with_unsecured_oauth("dave")),
        ];
        for (tag, user, job) in runs {
            assert_eq!(job.run_client().acked, SequenceSet::from(0..5), "{client:?} {tag}");
            assert_eq!(get_charged_users(&weir, tag), [user], "{client:?}");
        }
        assert_eq!(weir.scrape_metrics().label_values("weir_logins_total", "outcome", &[]), [resolution]);
        assert!(!(weir.read_log() + &weir.scrape_metrics().text).contains("-secret"));
    }
}

#[test]
fn iam_clients_are_charged_to_session_arn() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("writer"));
    let (weir, topic) = (msk.proxy_builder(Listener::Iam, "").start(), msk.cluster().create_topic(&[1]));
    let build_job = |client: Client, tag| {
        client.build_produce_job(weir.bootstrap(), &topic, tag).with_tls(msk.authority()).max_records(5)
    };
    for (tag, job) in [
        ("java", build_job(Client::Java, "java").with_iam(msk.sts(), &role, "java")),
        ("oauth", build_job(Client::Java, "oauth").with_iam_oauth(msk.sts(), &role, "oauth")),
        ("python", build_job(Client::Librdkafka, "python").with_iam(msk.sts(), &role, "python")),
    ] {
        assert_eq!(job.run_client().acked, SequenceSet::from(0..5), "{tag}");
        assert_eq!(get_charged_users(&weir, tag), [role.session_arn(tag)]);
        let credentials = &msk.sts().list_issued_credentials(&role.session_arn(tag))[0];
        assert!(
            !weir.read_log().contains(&credentials.access_key) && !weir.read_log().contains(&credentials.session_token)
        );
    }
}

#[test]
fn sasl_handshake_v0_resolves_principal() {
    for (msk, _) in get_clusters_by_resolution() {
        let (weir, topic) =
            (msk.plaintext_proxy_builder(Listener::SaslPlaintext, "").start(), msk.cluster().create_topic(&[1]));
        for (mechanism, user, token) in [
            ("PLAIN", "alice", raw::build_plain_message("", "alice", &Msk::get_password("alice"))),
            ("OAUTHBEARER", "dave", raw::build_oauth_message("", &raw::build_unsecured_jwt("dave"))),
        ] {
            let mut client = RawClient::connect(weir.bootstrap());
            assert_eq!(client.send_sasl_handshake(mechanism, 0).error_code, 0);
            assert!(client.try_send_raw_token(token).unwrap().is_empty());
            assert_eq!(produce_and_get_user(&weir, &mut client, &topic), user);
        }
    }
}

#[test]
fn principal_lookup_creates_no_delegation_token() {
    let msk = Msk::builder().settings("delegation.token.secret.key=for-a-test").start_cluster();
    let weir = msk.proxy_builder(Listener::SaslSsl, "").start();
    let mut client = msk.connect_to_proxy(&weir);
    client.login_plain("alice", &Msk::get_password("alice"));
    // Metadata records apply in order, so once this new topic is visible, any token created earlier is too.
    assert_eq!(produce_and_get_user(&weir, &mut client, &msk.cluster().create_topic(&[1])), "alice");

    assert_eq!(weir.scrape_metrics().sum_samples("weir_logins_total", &[("outcome", "broker")]), 1.0);
    let token_response = client.call_api(&DescribeDelegationTokenRequest::default().with_owners(None), 2).body;
    assert_eq!((token_response.error_code, token_response.tokens.len()), (0, 0));
}

#[test]
fn failed_login_forwards_broker_error_without_charge() {
    let msk = Msk::shared();
    let (weir, topic) = (
        msk.proxy_builder(Listener::SaslSsl, &format_user_quota("alice", 1000)).start(),
        msk.cluster().create_topic(&[1]),
    );
    for client in Client::ALL {
        let produced = client
            .build_produce_job(weir.bootstrap(), &topic, "app")
            .with_tls(msk.authority())
            .with_sasl_plain("alice", "wrong")
            .run_client();
        assert!(
            produced
                .session
                .login_failure
                .as_ref()
                .is_some_and(|reason| reason.contains("Invalid username or password")),
            "{produced:?}"
        );
    }
    let [direct, proxied] = [msk.connect_client(Listener::SaslSsl), msk.connect_to_proxy(&weir)]
        .map(|mut connection| connection.login_plain("alice", "no"));
    assert_eq!(proxied, direct);
    assert_eq!(weir.scrape_metrics().count_series("weir_bytes_total"), 0);
}

#[test]
fn unauthenticated_identity_is_never_charged() {
    for (msk, _) in get_clusters_by_resolution() {
        let weir = msk
            .proxy_builder(Listener::SaslSsl, &(format_user_quota("bob", 1000) + &format_client_quota("raw", 1000)))
            .start();
        let topic = msk.cluster().create_topic(&[1]);
        let write = build_produce(&topic, "thief", 0..100, 1000);
        let forged = raw::build_oauth_message("", &format!("{}forged", raw::build_unsecured_jwt("bob")));
        wait_until("SASL detection", || msk.connect_to_proxy(&weir).send_sasl_handshake("PLAIN", 1).error_code == 0);

        let mut impersonating_client = msk.connect_to_proxy(&weir);
        assert_eq!(
            impersonating_client
                .perform_login("PLAIN", raw::build_plain_message("bob", "alice", &Msk::get_password("alice")))
                .error_code,
            SASL_AUTHENTICATION_FAILED
        );
        // Kafka reports an invalid OAUTHBEARER token in a response with error code 0.
        let mut forging_client = msk.connect_to_proxy(&weir);
        assert_eq!(forging_client.perform_login("OAUTHBEARER", &forged).error_code, 0);
        let mut incomplete_client = msk.connect_to_proxy(&weir);
        incomplete_client.perform_login("SCRAM-SHA-256", "n,,n=bob,r=nonce");
        for mut client in [impersonating_client, forging_client, incomplete_client, msk.connect_to_proxy(&weir)] {
            assert!(client.try_call(&write, 12).is_err());
        }
        let mut pipelining_client = send_pipelined_login(msk.connect_to_proxy(&weir), "bob", "wrong", &write);
        assert_eq!(
            pipelining_client.receive_response::<SaslAuthenticateRequest>().body.error_code,
            SASL_AUTHENTICATION_FAILED
        );
        assert!(pipelining_client.try_receive_frame().is_err());
        assert_eq!(weir.scrape_metrics().count_series("weir_bytes_total"), 0);

        let mut retrying_client = msk.connect_to_proxy(&weir);
        retrying_client.perform_login("OAUTHBEARER", &forged);
        retrying_client.send_sasl_token(raw::build_oauth_message("", &raw::build_unsecured_jwt("dave")));
        retrying_client.send_sasl_token(raw::build_oauth_message("", &raw::build_unsecured_jwt("bob")));
        assert_eq!(produce_and_get_user(&weir, &mut retrying_client, &topic), "dave");

        let mut pipelining_client =
            send_pipelined_login(msk.connect_to_proxy(&weir), "bob", &Msk::get_password("bob"), &write);
        pipelining_client.receive_response::<SaslAuthenticateRequest>();
        assert!(pipelining_client.receive_response::<ProduceRequest>().body.throttle_time_ms > 90_000);
        assert_eq!(get_charged_users(&weir, "raw"), ["bob"]);
    }
}

/// Sends a PLAIN login and `write` in a single socket write, and reads the SaslHandshake response.
fn send_pipelined_login(mut client: RawClient, user: &str, password: &str, write: &ProduceRequest) -> RawClient {
    let token = Bytes::from(raw::build_plain_message("", user, password));
    let frames = [
        client.encode_frame(&SaslHandshakeRequest::default().with_mechanism("PLAIN".into()), 1),
        client.encode_frame(&SaslAuthenticateRequest::default().with_auth_bytes(token), 2),
        client.encode_frame(write, 12),
    ];
    client.try_write(&frames.concat()).unwrap();
    client.receive_response::<SaslHandshakeRequest>();
    client
}

#[test]
fn broker_acls_apply_through_proxy() {
    let msk = Msk::shared();
    let (weir, topic) = (msk.proxy_builder(Listener::SaslSsl, "").start(), msk.cluster().create_topic(&[1]));
    msk.add_allow_acl("User:alice", AclOperation::Write, &topic);
    msk.add_allow_acl("User:bob", AclOperation::Read, &topic);
    for (user, expected) in [("alice", [0, TOPIC_AUTHORIZATION_FAILED]), ("bob", [TOPIC_AUTHORIZATION_FAILED, 0])] {
        for mut client in [msk.connect_client(Listener::SaslSsl), msk.connect_to_proxy(&weir)] {
            client.login_plain(user, &Msk::get_password(user));
            let produce_error = client.produce_and_get_error_code(&build_produce(&topic, "acl", 0..1, 10));
            let fetch_error =
                client.call_api(&raw::build_fetch_request(&topic, 0, 0), 12).body.responses[0].partitions[0].error_code;
            assert_eq!([produce_error, fetch_error], expected, "{user}");
        }
    }
}

#[test]
fn brokers_are_discovered_over_client_connection_and_saved() {
    let msk = Msk::shared();
    let (mut weir, topic) =
        (msk.plaintext_proxy_builder(Listener::SaslPlaintext, "").start(), msk.cluster().create_topic(&[1]));
    let write_to_broker_port = |weir: &weir_tests::Weir| {
        let mut client = RawClient::connect(weir.broker_address(1));
        client.login_plain("alice", &Msk::get_password("alice"));
        client.try_call(&build_produce(&topic, "app", 0..1, 10), 12).is_ok()
    };
    assert_eq!([(); 2].map(|()| write_to_broker_port(&weir)), [false, true]);

    wait_until("the brokers to be saved", || fs::exists(weir.state_dir().join("brokers.json")).unwrap());
    weir.restart_process();
    assert!(write_to_broker_port(&weir));
    assert_eq!(msk.cluster().open_log(&topic).read_sequences("app"), [0, 0]);
}
