//! SASL sessions that expire (KIP-368): the client's session, and the proxy's own IAM session.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::{
    FetchResponse, MetadataRequest, SaslAuthenticateRequest, SaslAuthenticateResponse, SaslHandshakeRequest,
    SaslHandshakeResponse,
};
use weir_auth::{AwsIdentity, AwsSettings};

use super::sasl::{
    PLAIN_TOKEN, create_failure_response, encode_handshake, exchange_handshake, exchange_token,
    respond_to_api_versions, respond_with_principal, take_token_response,
};
use super::*;
use crate::cluster::upstream::ProxyLogin;

const PROXY_ARN: &str = "arn:aws:sts::111122223333:assumed-role/weir/session";

fn create_session_response(lifetime_ms: i64) -> SaslAuthenticateResponse {
    SaslAuthenticateResponse::default().with_session_lifetime_ms(lifetime_ms)
}

/// Logs in as "alice" at time 0. Also returns the lifetime that the client receives.
fn log_in(lifetime_ms: i64) -> (TestConnection, i64) {
    let mut connection = TestConnection::new(&create_per_user_proxy(|_| {}), clock::now());
    exchange_handshake(&mut connection, "PLAIN", 1);
    exchange_token(&mut connection, PLAIN_TOKEN, &create_session_response(lifetime_ms));
    respond_to_api_versions(&mut connection, &[]);
    let reported_lifetime_ms = take_token_response(&mut connection).session_lifetime_ms;
    (connection, reported_lifetime_ms)
}

fn create_identity(access_key_id: &str, arn: Option<&str>) -> AwsIdentity {
    AwsIdentity::from_access_key(access_key_id, "dummy", "eu-west-1", arn.map(String::from))
}

/// Returns a connection on which the proxy logged in with IAM at time 0. No credential refresh runs.
fn connect_with_proxy_login(arn: Option<&str>, lifetime_ms: u64) -> TestConnection {
    let context = create_per_user_proxy(|settings| {
        settings.aws = Some(AwsSettings { region: "eu-west-1".into(), role_arn: None, session_name: None });
        settings.signs_for_clients = true;
    });
    let (identity, start) = (create_identity("FIRSTKEY", arn).into(), clock::now());
    let login = ProxyLogin { identity, sent_at: start, lifetime: Some(Duration::from_millis(lifetime_ms)) };
    TestConnection::with_params(&context, start, |params| params.proxy_login = Some(login))
}

fn rotate_credentials(connection: &TestConnection, arn: &str) {
    connection.context.aws_identity.as_ref().unwrap().publish_identity(create_identity("SECONDKEY", Some(arn)));
}

/// Responds to the proxy's re-authentication with `response`. Returns the token that the proxy sent.
fn respond_to_renewal(connection: &mut TestConnection, response: &SaslAuthenticateResponse) -> String {
    let handshake = connection.respond_to::<SaslHandshakeRequest>(&SaslHandshakeResponse::default());
    assert_eq!(handshake.mechanism.as_str(), "AWS_MSK_IAM");
    String::from_utf8(connection.respond_to::<SaslAuthenticateRequest>(response).auth_bytes.into()).unwrap()
}

#[track_caller]
fn assert_forwards_produce_at(connection: &mut TestConnection, millis: u64) {
    connection.run_until(millis);
    connection.send_from_client(&encode_produce(3, 10));
    connection.respond_to::<ProduceRequest>(&ProduceResponse::default());
    connection.take_response::<ProduceResponse>(3, VERSION);
}

#[test]
fn client_receives_shortened_session_lifetime() {
    for (lifetime_ms, expected) in [(3_600_000, 3_540_000), (30_000, 20_000), (1500, 1300), (1000, 1000), (0, 0)] {
        assert_eq!(log_in(lifetime_ms).1, expected, "lifetime {lifetime_ms} ms");
    }
}

#[test]
fn unbounded_session_lifetime_does_not_overflow() {
    for lifetime_ms in [0, i64::MAX] {
        assert_forwards_produce_at(&mut log_in(lifetime_ms).0, 86_400_000);
    }
}

#[test]
fn produce_hold_ends_before_session_expiry() {
    let (mut connection, _) = log_in(10_000);
    connection.send_from_client(&[encode_produce(3, 200_000), encode_produce(4, 100)].concat());
    assert_eq!(connection.acknowledge_produce_requests(), [3]);
    connection.take_response::<ProduceResponse>(3, VERSION);
    connection.run_until(7999);
    assert_eq!(connection.client_received, b"");

    connection.run_until(8000);
    let response: ProduceResponse = connection.take_response(4, VERSION);
    assert_ne!(response.responses[0].partition_responses[0].error_code, 0);
    assert!(connection.broker_received.is_empty() && connection.close_reason().is_none());
}

#[test]
fn fetch_hold_ends_before_session_expiry() {
    // A Fetch that arrives after the session's hold deadline is still held for the minimum of 100 ms.
    for (sent_ms, expected_ms) in [(7000, 8000), (8500, 8600)] {
        let (mut connection, _) = log_in(10_000);
        connection.get_user_budget("alice", Direction::Fetch).charge_bytes(100_000, connection.now);
        connection.run_until(sent_ms);
        connection.send_from_client(&encode_request(3, &create_fetch_request().with_max_wait_ms(60_000), VERSION));
        connection.run_until(expected_ms - 1);
        assert_eq!(connection.client_received, b"");
        connection.run_until(expected_ms);
        assert!(connection.take_response::<FetchResponse>(3, VERSION).responses.is_empty());
        assert_eq!(connection.broker_received, b"");
    }
}

#[test]
fn request_rate_hold_ends_before_session_expiry() {
    let (mut connection, _) = log_in(10_000);
    set_default_rule(&connection.context, Key::RequestRate, Some(0.01), connection.now);
    connection.send_from_client(&[3, 4].map(|id| encode_request(id, &MetadataRequest::default(), VERSION)).concat());
    connection.run_until(7999);
    assert_eq!(connection.take_request::<MetadataRequest>().0.correlation_id, 3);
    connection.run_until(8000);
    assert_eq!(connection.take_request::<MetadataRequest>().0.correlation_id, 4);
}

#[test]
fn request_after_session_expiry_closes_connection() {
    let (mut connection, _) = log_in(10_000);
    // The broker's session starts later than the proxy's, so there is a grace period of 1 s.
    assert_forwards_produce_at(&mut connection, 10_999);
    connection.run_until(11_000);
    assert_eq!(connection.close_reason(), None);
    connection.send_from_client(&encode_produce(4, 10));
    assert_eq!(connection.close_reason(), Some(&CloseReason::SessionExpired));
    assert_eq!(connection.broker_received, b"");
}

#[test]
fn reauthentication_renews_session_and_keeps_principal() {
    // A broker accepts a handshake both before and after the session expires.
    for renewal_ms in [6000, 60_000] {
        let (mut connection, _) = log_in(10_000);
        connection.run_until(renewal_ms);
        exchange_handshake(&mut connection, "PLAIN", 1);
        exchange_token(&mut connection, b"\0bob\0secret", &create_session_response(30_000));
        assert_eq!(take_token_response(&mut connection).session_lifetime_ms, 20_000);
        assert_eq!(connection.broker_received, b"", "the principal is resolved only once");

        connection.run_until(renewal_ms + 30_999);
        connection.assert_charges_user("alice");
        connection.run_until(renewal_ms + 31_000);
        connection.send_from_client(&encode_produce(4, 10));
        assert_eq!(connection.close_reason(), Some(&CloseReason::SessionExpired));
    }
}

#[test]
fn proxy_login_is_charged_to_proxy_arn() {
    connect_with_proxy_login(Some(PROXY_ARN), 30_000).assert_charges_user(PROXY_ARN);
}

#[test]
fn proxy_login_without_arn_queries_broker() {
    let mut connection = connect_with_proxy_login(None, 30_000);
    connection.send_from_client(&encode_produce(3, 5000));
    respond_with_principal(&mut connection, PROXY_ARN);
    assert_eq!(connection.acknowledge_produce_requests(), [3]);
    assert!(connection.has_debt(PROXY_ARN));
}

#[test]
fn proxy_login_rejects_client_handshake() {
    let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 30_000);
    connection.send_from_client(&encode_handshake("PLAIN", 1));
    let response: SaslHandshakeResponse = connection.take_response(1, 1);
    assert_eq!(response.error_code, ResponseError::IllegalSaslState.code());
    assert_eq!(connection.broker_received, b"");
}

#[test]
fn proxy_renews_session_before_next_request() {
    for renewal_ms in [20_000, 3_600_000] {
        let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 30_000);
        assert_forwards_produce_at(&mut connection, 19_999);
        rotate_credentials(&connection, PROXY_ARN);
        connection.run_until(renewal_ms);
        assert_eq!(connection.broker_received, b"", "an idle connection is not renewed");

        connection.send_from_client(&encode_produce(4, 10));
        let token = respond_to_renewal(&mut connection, &create_session_response(30_000));
        assert!(token.contains("SECONDKEY/") && token.contains(r#""host":"b-1""#));
        assert_eq!(connection.acknowledge_produce_requests(), [4]);
        connection.take_response::<ProduceResponse>(4, VERSION);
        assert_forwards_produce_at(&mut connection, renewal_ms + 19_999);
    }
}

#[test]
fn proxy_renews_session_during_hold() {
    let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 6000);
    connection.send_from_client(&[encode_produce(3, 9000), encode_produce(4, 10)].concat());
    assert_eq!(connection.acknowledge_produce_requests(), [3]);
    connection.run_until(7000);
    respond_to_renewal(&mut connection, &create_session_response(30_000));
    assert_eq!(connection.broker_received, b"");
    connection.run_until(8100);
    assert_eq!(connection.acknowledge_produce_requests(), [4]);
}

#[test]
fn proxy_renewals_are_at_least_one_second_apart() {
    let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 600);
    connection.run_until(400);
    connection.send_from_client(&encode_produce(3, 10));
    respond_to_renewal(&mut connection, &create_session_response(600));
    assert_eq!(connection.acknowledge_produce_requests(), [3]);

    connection.run_until(800);
    connection.send_from_client(&encode_produce(4, 10));
    connection.run_until(1449);
    assert_eq!(connection.broker_received, b"");
    connection.run_until(1450);
    respond_to_renewal(&mut connection, &create_session_response(600));
    assert_eq!(connection.acknowledge_produce_requests(), [4]);
}

#[test]
fn failed_proxy_renewal_closes_connection() {
    for is_handshake_rejected in [true, false] {
        let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 30_000);
        connection.run_until(20_000);
        connection.send_from_client(&encode_produce(3, 10));
        if is_handshake_rejected {
            let response = SaslHandshakeResponse::default().with_error_code(ResponseError::IllegalSaslState.code());
            connection.respond_to::<SaslHandshakeRequest>(&response);
        } else {
            respond_to_renewal(&mut connection, &create_failure_response("Access denied"));
        }
        assert!(matches!(connection.close_reason(), Some(CloseReason::ProxyLoginFailed(_))));
        assert!(connection.broker_received.is_empty() && connection.client_received.is_empty());
        assert!(connection.has_sent_all_responses());
    }
}

#[test]
fn changed_proxy_arn_drains_connection_without_renewal() {
    let mut connection = connect_with_proxy_login(Some(PROXY_ARN), 30_000);
    connection.send_from_client(&encode_produce(3, 10));
    rotate_credentials(&connection, "arn:aws:sts::111122223333:assumed-role/weir/other-session");
    connection.run_until(20_000);
    connection.send_from_client(&encode_produce(4, 10));
    assert_eq!(connection.close_reason(), Some(&CloseReason::PrincipalChanged));
    assert!(!connection.has_sent_all_responses());

    assert_eq!(connection.acknowledge_produce_requests(), [3]);
    connection.take_response::<ProduceResponse>(3, VERSION);
    assert!(connection.has_sent_all_responses());
}
