//! `[upstream.iam]`: the client connects without SASL, and the proxy authenticates to the broker for it.

mod serverless;

use std::io::{BufRead, BufReader, Write};
use std::net::TcpListener;
use std::time::Duration;
use std::{fs, thread};

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData};
use kafka_protocol::messages::{AlterClientQuotasRequest, ApiVersionsRequest};
use weir_tests::{
    AclOperation, Client, Listener, Msk, RawClient, Role, SequenceSet, Weir, WeirBuilder, create_temp_dir, wait_until,
};

use crate::{CLUSTER_AUTHORIZATION_FAILED, build_produce, format_user_quota, get_charged_users, produce_and_get_user};

fn build_sidecar(msk: &Msk, iam: &str, extra_config: &str) -> WeirBuilder {
    msk.plaintext_proxy_builder(Listener::StrictIam, &format!("upstream.iam = {{ {iam} }}\n{extra_config}"))
}

pub fn remove_static_credentials(builder: WeirBuilder) -> WeirBuilder {
    builder.env("AWS_ACCESS_KEY_ID", "").env("AWS_SECRET_ACCESS_KEY", "")
}

/// Produces over one connection for longer than the credential lifetime, and asserts that nothing fails or is leaked.
#[track_caller]
fn assert_survives_credential_refresh(msk: &Msk, weir: &Weir, arn: &str) {
    let topic = msk.cluster().create_topic(&[1]);
    msk.add_allow_acl(&format!("IAM:{arn}"), AclOperation::Write, &topic);
    let produced =
        Client::Librdkafka.build_produce_job(weir.bootstrap(), &topic, "app").rate(20).max_records(300).run_client();

    assert_eq!(produced.acked, SequenceSet::from(0..300), "{produced:?}");
    assert!(produced.errors.is_empty(), "{produced:?}");
    assert_eq!(msk.cluster().open_log(&topic).read_sequences("app"), produced.acked.to_vec());
    assert_eq!(get_charged_users(weir, "app"), [arn]);
    assert_eq!(weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("by", "broker")]), 0.0);
    let issued = msk.sts().list_issued_credentials(arn);
    assert!(issued.len() > 2, "the credentials were not refreshed");
    let log = weir.read_log() + &weir.scrape_metrics().text;
    for secret in issued
        .iter()
        .flat_map(|credentials| [&credentials.access_key, &credentials.secret_key, &credentials.session_token])
    {
        assert!(!log.contains(secret), "a credential was logged");
    }
}

#[test]
fn web_identity_keeps_session_name_across_refreshes() {
    let (msk, role, dir) = (Msk::shared(), Role::with_unique_name("irsa"), create_temp_dir());
    msk.sts().set_lifetime(&role, Duration::from_secs(8));
    let token_file = dir.path().join("token");
    fs::write(&token_file, "a-service-account-token").unwrap();
    let builder = remove_static_credentials(build_sidecar(msk, "", "")).env("AWS_ROLE_ARN", &role.arn());
    let weir = builder.env("AWS_WEB_IDENTITY_TOKEN_FILE", token_file.to_str().unwrap()).start();

    assert_survives_credential_refresh(msk, &weir, &role.session_arn("weir"));
    assert!(!weir.read_log().contains("a-service-account-token"));
}

/// Starts a mock EKS Pod Identity agent, which returns credentials for a new session of `role` on each request.
pub fn configure_pod_identity(builder: WeirBuilder, role: &Role) -> WeirBuilder {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}/credentials", listener.local_addr().unwrap());
    let (sts, role) = (Msk::shared().sts(), role.clone());
    sts.set_lifetime(&role, Duration::from_secs(8));
    thread::spawn(move || {
        for (count, mut stream) in listener.incoming().take(100).flatten().enumerate() {
            BufReader::new(&stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).for_each(drop);
            let credentials = sts.assume_role(&role, &format!("eks-pod-{count}"));
            let expiry = jiff::Timestamp::from_millisecond(credentials.expires_ms as i64).unwrap().to_string();
            let body = serde_json::json!({
                "AccessKeyId": credentials.access_key, "SecretAccessKey": credentials.secret_key, "Token": credentials.session_token, "Expiration": expiry,
            });
            let _ = write!(stream, "HTTP/1.1 200 OK\r\nConnection: close\r\n\r\n{body}");
        }
    });
    remove_static_credentials(builder).env("AWS_CONTAINER_CREDENTIALS_FULL_URI", &url)
}

#[test]
fn rotating_session_name_reconnects_and_warns() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("pod"));
    let (weir, topic) =
        (configure_pod_identity(build_sidecar(msk, "", ""), &role).start(), msk.cluster().create_topic(&[1]));
    let produced =
        Client::Librdkafka.build_produce_job(weir.bootstrap(), &topic, "app").rate(20).max_records(300).run_client();

    assert_eq!(produced.acked, SequenceSet::from(0..300), "{produced:?}");
    assert_eq!(msk.cluster().open_log(&topic).read_sequences("app"), produced.acked.to_vec());
    assert!(get_charged_users(&weir, "app").len() > 1);
    assert!(weir.read_log().contains("set role_arn and session_name"));
}

#[test]
fn assumed_role_keeps_principal_stable() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("pinned"));
    msk.sts().set_lifetime(&role, Duration::from_secs(8));
    let builder = build_sidecar(msk, &format!("role_arn = '{}', session_name = 'orders'", role.arn()), "");
    let weir = configure_pod_identity(builder, &Role::with_unique_name("pod")).start();

    assert_survives_credential_refresh(msk, &weir, &role.session_arn("orders"));
    assert!(!weir.read_log().contains("set role_arn and session_name"));
}

#[test]
fn acks_0_backlog_survives_reauthentication() {
    let (msk, role) = (Msk::shared_with_short_sessions(), Role::with_unique_name("hasty"));
    let weir = build_sidecar(
        msk,
        &format!("role_arn = '{}'", role.arn()),
        &format_user_quota(&role.session_arn("weir"), 5000),
    )
    .start();
    let topic = msk.cluster().create_topic(&[1]);
    // The client stays connected, or its writes would not wait.
    let mut client = RawClient::connect(weir.broker_address(1));
    for first in (0..100).step_by(25) {
        client.send_request(&build_produce(&topic, "app", first..first + 25, 1000).with_acks(0), 12);
    }

    wait_until("every record", || msk.cluster().get_log_bytes(&topic) > 100_000);
    assert_eq!(msk.cluster().open_log(&topic).read_sequences("app"), Vec::from_iter(0..100));
    assert!(
        weir.scrape_metrics().sum_samples("weir_throttle_wait_seconds_total", &[])
            > 3.0 * Msk::SHORT_SESSION_LIFETIME.as_secs_f64()
    );
}

#[test]
fn broker_resolves_principal_when_sts_is_unreachable() {
    let (msk, unbound_ports) = (Msk::shared(), weir_tests::PortBlock::reserve());
    let credentials = msk.sts().assume_role(&Role::with_unique_name("private"), "subnet");
    let builder = build_sidecar(msk, "", "").envs(msk.sts().env_with_credentials(&credentials));
    let weir = builder.env("AWS_ENDPOINT_URL", &format!("http://{}", unbound_ports.address(0))).start();
    let mut client = RawClient::connect(weir.bootstrap());
    assert_eq!(produce_and_get_user(&weir, &mut client, &msk.cluster().create_topic(&[1])), credentials.arn);
}

#[test]
fn upstream_login_failure_logs_broker_message() {
    let weir = build_sidecar(Msk::shared(), "", "").start();
    assert!(RawClient::connect(weir.bootstrap()).try_call(&ApiVersionsRequest::default(), 0).is_err());
    wait_until("the log line", || {
        weir.read_log().lines().any(|line| line.contains("closed") && line.contains("Access denied"))
    });
}

#[test]
fn sidecar_rejects_client_sasl_and_quota_changes() {
    let (msk, role) = (Msk::shared(), Role::with_unique_name("lent"));
    let weir = build_sidecar(msk, &format!("role_arn = '{}'", role.arn()), "").start();
    let mut client = RawClient::connect(weir.bootstrap());
    const ILLEGAL_SASL_STATE: i16 = 34;
    assert_eq!(client.send_sasl_handshake("AWS_MSK_IAM", 1).error_code, ILLEGAL_SASL_STATE);

    let entity = EntityData::default().with_entity_type("user".into()).with_entity_name(Some("anyone".into()));
    let alter = AlterClientQuotasRequest::default().with_entries(vec![EntryData::default().with_entity(vec![entity])]);
    assert_eq!(client.call_api(&alter, 1).body.entries[0].error_code, CLUSTER_AUTHORIZATION_FAILED);
    assert_eq!(produce_and_get_user(&weir, &mut client, &msk.cluster().create_topic(&[1])), role.session_arn("weir"));
}

#[test]
fn connection_burst_is_paced_to_broker_limit() {
    let (msk, role) = (Msk::builder().connects_per_second(4).start_cluster(), Role::with_unique_name("burst"));
    msk.warm_up_iam();
    let weir = build_sidecar(&msk, &format!("role_arn = '{}'", role.arn()), "").start();
    wait_until("broker discovery", || weir.read_log().contains("serving a broker"));
    thread::scope(|scope| {
        for _ in 0..20 {
            scope.spawn(|| RawClient::connect(weir.broker_address(1)).call_api(&ApiVersionsRequest::default(), 0));
        }
    });
    assert!(
        msk.read_iam_logins().iter().any(|login| !login.is_accepted()),
        "the broker's connection rate limit was never reached"
    );
}
