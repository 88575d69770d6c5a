//! AlterClientQuotas and DescribeClientQuotas, with responses converted to comparable maps.

use std::collections::BTreeMap;

use kafka_protocol::messages::alter_client_quotas_request::{EntityData, EntryData, OpData};
use kafka_protocol::messages::describe_client_quotas_request::ComponentData;
use kafka_protocol::messages::{AlterClientQuotasRequest, DescribeClientQuotasRequest};
use kafka_protocol::protocol::StrBytes;

use crate::RawClient;

/// The setting with which weir accepts quota changes on a cluster without logins or ACLs.
pub const ANSWER_CONFIG: &str = "kafka_quota_calls = 'answer'\n";

/// Maps entity types to names. `None` is the default entity.
pub type Entity = BTreeMap<String, Option<String>>;
pub type QuotaDescription = BTreeMap<Entity, BTreeMap<String, f64>>;

/// An operation whose value is `None` removes its key.
pub fn build_entry(entity: &[(&str, Option<&str>)], ops: &[(&str, Option<f64>)]) -> EntryData {
    let part = |(kind, name): &(&str, Option<&str>)| {
        EntityData::default().with_entity_type(to_str_bytes(kind)).with_entity_name(name.map(to_str_bytes))
    };
    let op = |(key, value): &(&str, Option<f64>)| {
        OpData::default().with_key(to_str_bytes(key)).with_value(value.unwrap_or(0.0)).with_remove(value.is_none())
    };
    EntryData::default().with_entity(entity.iter().map(part).collect()).with_ops(ops.iter().map(op).collect())
}

/// Returns the error code and message for each entity.
#[track_caller]
pub fn alter_quotas(
    client: &mut RawClient,
    entries: Vec<EntryData>,
    validate_only: bool,
) -> BTreeMap<Entity, (i16, String)> {
    let request = AlterClientQuotasRequest::default().with_entries(entries).with_validate_only(validate_only);
    let results = client.call_api(&request, 1).body.entries.into_iter().map(|entry| {
        let entity = entry.entity.iter().map(|part| to_entity_component(&part.entity_type, &part.entity_name));
        (entity.collect(), (entry.error_code, entry.error_message.unwrap_or_default().to_string()))
    });
    results.collect()
}

/// Each component is an entity type, a match type and a name. `Err` holds the Kafka error code.
#[track_caller]
pub fn describe_quotas(
    client: &mut RawClient,
    components: &[(&str, i8, Option<&str>)],
    strict: bool,
) -> Result<QuotaDescription, i16> {
    let component = |(kind, match_type, name): &(&str, i8, Option<&str>)| {
        ComponentData::default()
            .with_entity_type(to_str_bytes(kind))
            .with_match_type(*match_type)
            .with_match(name.map(to_str_bytes))
    };
    let request = DescribeClientQuotasRequest::default().with_components(components.iter().map(component).collect());
    let response = client.call_api(&request.with_strict(strict), 1).body;
    let entries = response.entries.iter().flatten().map(|entry| {
        let entity = entry.entity.iter().map(|part| to_entity_component(&part.entity_type, &part.entity_name));
        (entity.collect(), entry.values.iter().map(|value| (value.key.to_string(), value.value)).collect())
    });
    if response.error_code == 0 { Ok(entries.collect()) } else { Err(response.error_code) }
}

/// Sets `key` for `client_id`, or removes it if `value` is `None`. Returns the error code and message.
#[track_caller]
pub fn set_quota(client: &mut RawClient, client_id: &str, key: &str, value: Option<f64>) -> (i16, String) {
    let results = alter_quotas(client, vec![build_entry(&[("client-id", Some(client_id))], &[(key, value)])], false);
    results.into_values().next().expect("the response has no entry")
}

fn to_entity_component(kind: &StrBytes, name: &Option<StrBytes>) -> (String, Option<String>) {
    (kind.to_string(), name.as_ref().map(ToString::to_string))
}

fn to_str_bytes(text: &str) -> StrBytes {
    text.to_owned().into()
}
