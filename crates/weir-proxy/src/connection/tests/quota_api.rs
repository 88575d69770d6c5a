//! DescribeClientQuotas and AlterClientQuotas, with the test also acting as the rule store.

use kafka_protocol::ResponseError;
use kafka_protocol::messages::describe_acls_response::{AclDescription, DescribeAclsResource};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::describe_configs_response::DescribeConfigsResult;
use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, DescribeAclsRequest, DescribeAclsResponse,
    DescribeClientQuotasRequest, DescribeClientQuotasResponse, DescribeConfigsRequest, DescribeConfigsResponse,
    MetadataRequest, alter_client_quotas_request as alter_request, alter_client_quotas_response as alter_response,
    describe_client_quotas_response as describe_response,
};

use super::sasl::{PLAIN_TOKEN, exchange_handshake, exchange_token, respond_to_api_versions, take_token_response};
use super::*;
use crate::settings::QuotaApiMode;

const CORRELATION_ID: i32 = 7;
const API_VERSION: i16 = 1;
/// A key that the proxy stores, and one that only the broker has.
const PROXY_KEY: &str = "producer_byte_rate";
const BROKER_KEY: &str = "controller_mutation_rate";
const AUTHORIZATION_FAILED: i16 = 31;

type StoreRequests = mpsc::Receiver<QuotaApiRequest>;

/// The mode is `Answer`, unless `configure` changes it.
fn create_connection(configure: impl FnOnce(&mut Settings)) -> (TestConnection, StoreRequests) {
    let entity = Entity { client_id: Name::Default, ..Entity::default() };
    let (context, store_requests) = build_proxy(entity, 1000, |settings| {
        settings.quota_api_mode = QuotaApiMode::Answer;
        configure(settings);
    });
    (TestConnection::new(&context, clock::now()), store_requests)
}

fn create_change(user: &str, key: Key, value: Option<f64>) -> Change {
    Change::new(Entity { user: user.parse().unwrap(), ..Entity::default() }, key, value)
}

/// Each entry is a user and the keys to set to 5000.
fn create_alter_request(entries: &[(&'static str, &[&'static str])]) -> AlterClientQuotasRequest {
    let entries = entries.iter().map(|&(user, keys)| {
        let entity =
            alter_request::EntityData::default().with_entity_type("user".into()).with_entity_name(Some(user.into()));
        let ops = keys.iter().map(|&key| alter_request::OpData::default().with_key(key.into()).with_value(5000.0));
        alter_request::EntryData::default().with_entity(vec![entity]).with_ops(ops.collect())
    });
    AlterClientQuotasRequest::default().with_entries(entries.collect())
}

/// Each entry is a user and its error code.
fn create_alter_response(entries: &[(&'static str, i16)]) -> AlterClientQuotasResponse {
    let entries = entries.iter().map(|&(user, error_code)| {
        let entity =
            alter_response::EntityData::default().with_entity_type("user".into()).with_entity_name(Some(user.into()));
        alter_response::EntryData::default()
            .with_entity(vec![entity])
            .with_error_code(error_code)
            .with_error_message(None)
    });
    AlterClientQuotasResponse::default().with_entries(entries.collect())
}

/// Each entry is a user and its values by key.
fn create_describe_response(entries: &[(&'static str, &[(&'static str, f64)])]) -> DescribeClientQuotasResponse {
    let entries = entries.iter().map(|&(user, values)| {
        let entity = describe_response::EntityData::default()
            .with_entity_type("user".into())
            .with_entity_name(Some(user.into()));
        let values = values
            .iter()
            .map(|&(key, value)| describe_response::ValueData::default().with_key(key.into()).with_value(value));
        describe_response::EntryData::default().with_entity(vec![entity]).with_values(values.collect())
    });
    DescribeClientQuotasResponse::default().with_error_message(None).with_entries(Some(entries.collect()))
}

fn send_request(connection: &mut TestConnection, request: &impl Request) {
    connection.send_from_client(&encode_request(CORRELATION_ID, request, API_VERSION));
}

/// Returns the error code of each entry. Entries are sorted by user.
fn take_error_codes(connection: &mut TestConnection) -> Vec<i16> {
    let response: AlterClientQuotasResponse = connection.take_response(CORRELATION_ID, API_VERSION);
    response.entries.iter().map(|entry| entry.error_code).collect()
}

/// Accepts every group of changes in the pending Alter. Returns the groups and the dry-run flag.
fn accept_changes(connection: &mut TestConnection, store_requests: &mut StoreRequests) -> (Vec<Vec<Change>>, bool) {
    assert!(connection.client_received.is_empty() && connection.broker_received.is_empty());
    let Ok(QuotaApiRequest::Alter { groups, author, is_dry_run, reply }) = store_requests.try_recv() else {
        panic!("expected an Alter request at the store")
    };
    assert!(author.starts_with("ANONYMOUS from 10.0.0.1"), "{author}");
    reply.send(Ok(groups.iter().map(|_| Ok(())).collect())).unwrap();
    connection.poll_streams(&[]).unwrap();
    (groups, is_dry_run)
}

#[test]
fn describe_merges_proxy_rules_with_broker_only_keys() {
    for mode in [QuotaApiMode::Authorized, QuotaApiMode::Answer, QuotaApiMode::ReadOnly] {
        let (mut connection, mut store_requests) = create_connection(|settings| settings.quota_api_mode = mode);
        let any_user = ComponentData::default().with_entity_type("user".into()).with_match_type(2).with_match(None);
        let request = DescribeClientQuotasRequest::default().with_components(vec![any_user]);
        send_request(&mut connection, &request);
        let broker_quotas = create_describe_response(&[
            ("alice", &[(BROKER_KEY, 3.0), (PROXY_KEY, 1.0)]),
            ("bob", &[(PROXY_KEY, 2.0)]),
        ]);
        assert_eq!(connection.respond_to::<DescribeClientQuotasRequest>(&broker_quotas), request);
        assert_eq!(connection.client_received, b"");

        let Ok(QuotaApiRequest::Describe { filter, reply }) = store_requests.try_recv() else {
            panic!("expected a Describe request at the store")
        };
        let rules = [("alice", Key::ProducerByteRate), ("alice", Key::RequestRate), ("team-*", Key::ProducerByteRate)]
            .map(|(user, key)| create_change(user, key, Some(5000.0)).to_rule().unwrap());
        assert!(filter.matches_entity(&rules[0].entity));
        assert!(!filter.matches_entity(&Entity { client_id: Name::Default, ..Entity::default() }));
        reply.send(rules.into()).unwrap();
        connection.poll_streams(&[]).unwrap();

        let expected = create_describe_response(&[
            ("alice", &[(BROKER_KEY, 3.0), (PROXY_KEY, 5000.0)]),
            ("team-*", &[(PROXY_KEY, 5000.0)]),
        ]);
        assert_eq!(connection.take_response::<DescribeClientQuotasResponse>(CORRELATION_ID, API_VERSION), expected);
    }
}

#[test]
fn describe_returns_broker_error_without_rules() {
    let (mut connection, store_requests) = create_connection(|_| {});
    send_request(&mut connection, &DescribeClientQuotasRequest::default());
    let response = DescribeClientQuotasResponse::default()
        .with_error_code(AUTHORIZATION_FAILED)
        .with_error_message(Some("denied".into()))
        .with_entries(None);
    connection.respond_to::<DescribeClientQuotasRequest>(&response);
    assert_eq!(connection.take_response::<DescribeClientQuotasResponse>(CORRELATION_ID, API_VERSION), response);
    assert!(store_requests.is_empty());
}

#[test]
fn alter_is_validated_by_broker_then_stored() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    let mut request = create_alter_request(&[("alice", &[PROXY_KEY]), ("team-*", &[PROXY_KEY])]);
    request.entries[1].ops[0] = alter_request::OpData::default().with_key(PROXY_KEY.into()).with_remove(true);
    send_request(&mut connection, &request);
    assert!(store_requests.is_empty());
    let validation =
        connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0), ("team-*", 0)]));
    assert_eq!(validation, request.with_validate_only(true));

    let expected = [("alice", Some(5000.0)), ("team-*", None)]
        .map(|(user, value)| vec![create_change(user, Key::ProducerByteRate, value)]);
    assert_eq!(accept_changes(&mut connection, &mut store_requests), (expected.into(), false));
    assert_eq!(take_error_codes(&mut connection), [0, 0]);
    assert_eq!(connection.broker_received, b"");
}

#[test]
fn alter_forwards_broker_only_keys_after_storing() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY, BROKER_KEY]), ("bob", &[PROXY_KEY])]));
    connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0), ("bob", 0)]));
    let (groups, _) = accept_changes(&mut connection, &mut store_requests);
    assert_eq!(groups[0], [create_change("alice", Key::ProducerByteRate, Some(5000.0))]);
    assert_eq!(connection.client_received, b"");

    let error_code = ResponseError::NotController.code();
    let forwarded = connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", error_code)]));
    assert_eq!(forwarded, create_alter_request(&[("alice", &[BROKER_KEY])]));
    assert_eq!(take_error_codes(&mut connection), [error_code, 0]);
}

#[test]
fn validate_only_alter_is_dry_run() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    send_request(
        &mut connection,
        &create_alter_request(&[("alice", &[PROXY_KEY, BROKER_KEY])]).with_validate_only(true),
    );
    connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0)]));
    assert!(accept_changes(&mut connection, &mut store_requests).1);
    assert_eq!(take_error_codes(&mut connection), [0]);
    assert_eq!(connection.broker_received, b"");
}

#[test]
fn alter_skips_entries_that_broker_rejects() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY, BROKER_KEY]), ("bob", &[PROXY_KEY])]));
    connection
        .respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", AUTHORIZATION_FAILED), ("bob", 0)]));
    let (groups, _) = accept_changes(&mut connection, &mut store_requests);
    assert_eq!(groups, [[create_change("bob", Key::ProducerByteRate, Some(5000.0))]]);
    assert_eq!(take_error_codes(&mut connection), [AUTHORIZATION_FAILED, 0]);
    assert_eq!(connection.broker_received, b"");
}

#[test]
fn alter_reports_store_errors() {
    for (result, expected) in [
        (Ok(vec![Err("store message".into())]), ResponseError::InvalidRequest),
        (Err("store message".into()), ResponseError::UnknownServerError),
    ] {
        let (mut connection, mut store_requests) = create_connection(|_| {});
        send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY, BROKER_KEY])]));
        connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0)]));
        let Ok(QuotaApiRequest::Alter { reply, .. }) = store_requests.try_recv() else {
            panic!("expected an Alter request at the store")
        };
        reply.send(result).unwrap();
        connection.poll_streams(&[]).unwrap();
        let entry = &connection.take_response::<AlterClientQuotasResponse>(CORRELATION_ID, API_VERSION).entries[0];
        assert_eq!((entry.error_code, entry.error_message.as_deref()), (expected.code(), Some("store message")));
        assert_eq!(connection.broker_received, b"");
    }
}

#[test]
fn alter_is_rejected_when_read_only_or_identity_is_shared() {
    for (mode, signs_for_clients) in
        [(QuotaApiMode::ReadOnly, false), (QuotaApiMode::Answer, true), (QuotaApiMode::Pass, true)]
    {
        let (mut connection, store_requests) = create_connection(|settings| {
            (settings.quota_api_mode, settings.signs_for_clients) = (mode, signs_for_clients);
        });
        send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY]), ("bob", &[BROKER_KEY])]));
        assert_eq!(take_error_codes(&mut connection), [AUTHORIZATION_FAILED; 2]);
        assert!(connection.broker_received.is_empty() && store_requests.is_empty());
    }
}

#[test]
fn default_mode_without_login_alters_only_broker_keys() {
    let (mut connection, mut store_requests) =
        create_connection(|settings| settings.quota_api_mode = QuotaApiMode::default());
    send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY]), ("bob", &[BROKER_KEY])]));
    connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0), ("bob", 0)]));
    assert_eq!(accept_changes(&mut connection, &mut store_requests).0, [[]]);
    let forwarded = connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("bob", 0)]));
    assert_eq!(forwarded, create_alter_request(&[("bob", &[BROKER_KEY])]));
    assert_eq!(take_error_codes(&mut connection), [AUTHORIZATION_FAILED, 0]);
}

/// Builds an ALLOW ACL. A `name` that ends with a hyphen is a prefix.
fn create_acl(resource_type: i8, name: &'static str, principal: &'static str, operation: i8) -> DescribeAclsResource {
    let acl = AclDescription::default().with_principal(principal.into()).with_operation(operation);
    DescribeAclsResource::default()
        .with_resource_type(resource_type)
        .with_resource_name(name.into())
        .with_pattern_type(if name.ends_with('-') { 4 } else { 3 })
        .with_acls(vec![acl.with_permission_type(3)])
}

#[test]
fn default_mode_requires_cluster_to_restrict_changes() {
    let (topic, cluster, all, read, alter_configs) = (2, 4, 2, 3, 11);
    let list_acls = |acls: &[DescribeAclsResource]| DescribeAclsResponse::default().with_resources(acls.into());
    let create_error = |error: ResponseError| DescribeAclsResponse::default().with_error_code(error.code());
    let topic_acls = [
        create_acl(topic, "own-events", "User:bob", read),
        create_acl(topic, "own-", "User:alice", all),
        create_acl(topic, "public", "User:*", alter_configs),
        create_acl(topic, "payments", "User:alice", read),
    ];
    // The response to DescribeAcls, the error code for the topic's DescribeConfigs, and whether alice is authorized.
    let cases = [
        (create_error(ResponseError::SecurityDisabled), None, false),
        (create_error(ResponseError::ClusterAuthorizationFailed), None, true),
        (list_acls(&[]), None, false),
        (list_acls(&[create_acl(cluster, "kafka-cluster", "User:alice", alter_configs)]), None, true),
        (list_acls(&[create_acl(cluster, "kafka-cluster", "User:*", read)]), None, true),
        (list_acls(&[create_acl(cluster, "kafka-cluster", "User:*", all)]), None, false),
        (list_acls(&[create_acl(cluster, "misspelled", "User:alice", all)]), None, false),
        (list_acls(&topic_acls[..3]), None, false),
        (list_acls(&topic_acls), Some(ResponseError::TopicAuthorizationFailed.code()), false),
        (list_acls(&topic_acls), Some(ResponseError::UnknownTopicOrPartition.code()), true),
        (list_acls(&topic_acls), Some(0), true),
    ];
    for (acls, topic_error_code, expected) in cases {
        let (mut connection, mut store_requests) =
            create_connection(|settings| settings.quota_api_mode = QuotaApiMode::default());
        exchange_handshake(&mut connection, "PLAIN", 1);
        exchange_token(&mut connection, PLAIN_TOKEN, &Default::default());
        respond_to_api_versions(&mut connection, &[]);
        take_token_response(&mut connection);
        send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY])]));
        connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0)]));
        connection.respond_to::<DescribeAclsRequest>(&acls);
        if let Some(error_code) = topic_error_code {
            let results = vec![DescribeConfigsResult::default().with_error_code(error_code)];
            let response = DescribeConfigsResponse::default().with_results(results);
            let request = connection.respond_to::<DescribeConfigsRequest>(&response);
            assert_eq!(request.resources[0].resource_name.as_str(), "payments");
        }
        let Ok(QuotaApiRequest::Alter { groups, reply, .. }) = store_requests.try_recv() else {
            panic!("expected an Alter request at the store: {acls:?}")
        };
        reply.send(Ok(vec![Ok(()); groups.len()])).unwrap();
        connection.poll_streams(&[]).unwrap();
        let expected = if expected { (1, vec![0]) } else { (0, vec![AUTHORIZATION_FAILED]) };
        assert_eq!((groups.len(), take_error_codes(&mut connection)), expected, "{acls:?}");
    }
}

#[test]
fn pass_mode_relays_both_apis_unchanged() {
    let (mut connection, store_requests) = create_connection(|settings| settings.quota_api_mode = QuotaApiMode::Pass);
    let requests = [
        encode_request(1, &create_alter_request(&[("alice", &[PROXY_KEY])]), API_VERSION),
        encode_request(2, &DescribeClientQuotasRequest::default(), API_VERSION),
    ];
    let responses = [
        encode_response(1, &create_alter_response(&[("alice", 0)]), API_VERSION),
        encode_response(2, &create_describe_response(&[("alice", &[(PROXY_KEY, 5000.0)])]), API_VERSION),
    ];
    connection.send_from_client(&requests.concat());
    connection.send_from_broker(&responses.concat());
    assert_eq!((connection.broker_received, connection.client_received), (requests.concat(), responses.concat()));
    assert!(store_requests.is_empty());
}

#[test]
fn quota_request_keeps_pipeline_order() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    let alter = encode_request(CORRELATION_ID, &create_alter_request(&[("alice", &[PROXY_KEY])]), API_VERSION);
    [alter, encode_produce(8, 10)].concat().chunks(5).for_each(|chunk| connection.send_from_client(chunk));
    connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0)]));
    accept_changes(&mut connection, &mut store_requests);
    assert_eq!(take_error_codes(&mut connection), [0]);
    assert_eq!(connection.acknowledge_produce_requests(), [8]);
}

#[test]
fn quota_request_bypasses_request_rate() {
    let (mut connection, _store_requests) = create_connection(|_| {});
    set_default_rule(&connection.context, Key::RequestRate, Some(0.01), connection.now);
    connection.send_from_client(&encode_request(1, &MetadataRequest::default(), VERSION));
    connection.take_request::<MetadataRequest>();
    send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY])]));
    connection.take_request::<AlterClientQuotasRequest>();
}

#[test]
fn draining_connection_completes_quota_request() {
    let (mut connection, mut store_requests) = create_connection(|_| {});
    send_request(&mut connection, &create_alter_request(&[("alice", &[PROXY_KEY])]));
    connection.respond_to::<AlterClientQuotasRequest>(&create_alter_response(&[("alice", 0)]));
    connection.shut_down();
    assert!(!connection.has_sent_all_responses());
    accept_changes(&mut connection, &mut store_requests);
    assert_eq!(take_error_codes(&mut connection), [0]);
    assert!(connection.has_sent_all_responses());
}

#[test]
fn stopped_store_closes_connection() {
    let (mut connection, store_requests) = create_connection(|_| {});
    drop(store_requests);
    send_request(&mut connection, &DescribeClientQuotasRequest::default());
    connection.respond_to::<DescribeClientQuotasRequest>(&create_describe_response(&[]));
    assert_eq!(connection.close_reason(), Some(&CloseReason::Shutdown));
    assert!(connection.client_received.is_empty() && connection.has_sent_all_responses());
}
