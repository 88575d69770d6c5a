//! Converts AlterClientQuotas and DescribeClientQuotas messages to and from plain values.

use std::collections::BTreeMap;

use kafka_protocol::messages::{
    AlterClientQuotasRequest, AlterClientQuotasResponse, ApiKey, DescribeClientQuotasRequest,
    DescribeClientQuotasResponse, alter_client_quotas_request as alter_request,
    alter_client_quotas_response as alter_response, describe_client_quotas_response as describe_response,
};
use kafka_protocol::protocol::{Decodable, Message, StrBytes};

use crate::codec::to_str_bytes;
use crate::header::{RequestHeader, RequestMeta};
use crate::reader::Reader;
use crate::versions::SupportedVersions;
use crate::{WireError, codec, frame};

/// A filter has at most one component for each entity type. A decoded request can use 100 times its encoded size.
const MAX_FILTER_BYTES: usize = 256 << 10;
/// Bounds the memory of a decoded AlterClientQuotas request. A controller accepts at most 10,000 changes in one request,
/// and each takes at most four elements: an entry, two entity components and an operation.
const MAX_ALTER_ELEMENTS: usize = 50_000;

/// Maps each entity type to its name. `None` is the default entity.
pub type QuotaEntity = BTreeMap<String, Option<String>>;

#[derive(Debug, Clone, PartialEq)]
pub struct QuotaAlteration {
    pub entity: QuotaEntity,
    /// Quota keys and their new values. `None` removes the key.
    pub ops: Vec<(String, Option<f64>)>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct QuotaApiError {
    pub code: i16,
    pub message: Option<String>,
}

pub type AlterResults = BTreeMap<QuotaEntity, Option<QuotaApiError>>;
pub type QuotaEntries = BTreeMap<QuotaEntity, BTreeMap<String, f64>>;

/// Converts a [`QuotaEntity`] from or to a message's `EntityData`, which is a distinct type in each message.
macro_rules! convert_entity {
    (from $entity:expr) => {
        $entity
            .iter()
            .map(|part| (part.entity_type.to_string(), part.entity_name.as_ref().map(ToString::to_string)))
            .collect()
    };
    ($entity:expr => $module:ident) => {{
        let part = |(entity_type, name): (&String, &Option<String>)| {
            $module::EntityData::default()
                .with_entity_type(to_str_bytes(entity_type))
                .with_entity_name(name.as_deref().map(to_str_bytes))
        };
        $entity.iter().map(part).collect()
    }};
}

/// Parses the request in the first `length` bytes of `input`. Returns its entries and `validate_only`.
pub fn parse_alter_request(
    header: &RequestHeader,
    input: &[u8],
    length: usize,
) -> Result<(Vec<QuotaAlteration>, bool), WireError> {
    let frame = frame::get_complete_prefix(input, length)?;
    check_element_count(header.body_reader(frame)?)?;
    let request: AlterClientQuotasRequest = decode_request(header, frame)?;
    let entries = request.entries.iter().map(|entry| QuotaAlteration {
        entity: convert_entity!(from entry.entity),
        ops: entry.ops.iter().map(|op| (op.key.to_string(), (!op.remove).then_some(op.value))).collect(),
    });
    Ok((entries.collect(), request.validate_only))
}

/// Walks an AlterClientQuotas request without allocating, and counts its array elements and tagged fields.
fn check_element_count(mut reader: Reader) -> Result<(), WireError> {
    let mut element_count = 0;
    // Every element, and the request, ends with its tagged fields.
    let mut finish_element = |reader: &mut Reader| {
        let tag_count = reader.read_tag_count()? as usize;
        element_count += 1 + tag_count;
        if element_count > MAX_ALTER_ELEMENTS {
            return Err(WireError::Malformed("an AlterClientQuotas request has far more than 10,000 changes"));
        }
        (0..tag_count).try_for_each(|_| reader.read_tag_header().and_then(|size| reader.read_bytes(size)).map(drop))
    };
    for _entry in 0..reader.read_length()? {
        for _component in 0..reader.read_length()? {
            reader.read_string()?; // entity_type
            reader.read_string()?; // entity_name
            finish_element(&mut reader)?;
        }
        for _operation in 0..reader.read_length()? {
            reader.read_string()?; // key
            reader.read_bytes(9)?; // value and remove
            finish_element(&mut reader)?;
        }
        finish_element(&mut reader)?;
    }
    reader.read_bytes(1)?; // validate_only
    finish_element(&mut reader)
}

pub fn encode_alter_request(
    version: i16,
    entries: &[QuotaAlteration],
    validate_only: bool,
) -> Result<(RequestMeta, Vec<u8>), WireError> {
    let op = |(key, value): &(String, Option<f64>)| {
        alter_request::OpData::default()
            .with_key(to_str_bytes(key))
            .with_value(value.unwrap_or(0.0))
            .with_remove(value.is_none())
    };
    let entries = entries.iter().map(|entry| {
        alter_request::EntryData::default()
            .with_entity(convert_entity!(entry.entity => alter_request))
            .with_ops(entry.ops.iter().map(op).collect())
    });
    let request = AlterClientQuotasRequest::default().with_entries(entries.collect()).with_validate_only(validate_only);
    codec::encode_request(&request, version)
}

pub fn parse_alter_response(meta: RequestMeta, frame: &[u8]) -> Result<AlterResults, WireError> {
    let response: AlterClientQuotasResponse = codec::decode_response(meta, frame)?;
    Ok(response
        .entries
        .iter()
        .map(|entry| (convert_entity!(from entry.entity), parse_error(entry.error_code, &entry.error_message)))
        .collect())
}

pub fn encode_alter_response(meta: RequestMeta, results: &AlterResults) -> Result<Vec<u8>, WireError> {
    let entries = results.iter().map(|(entity, error)| {
        alter_response::EntryData::default()
            .with_entity(convert_entity!(entity => alter_response))
            .with_error_code(error.as_ref().map_or(0, |error| error.code))
            .with_error_message(error.as_ref().and_then(|error| error.message.as_deref()).map(to_str_bytes))
    });
    codec::encode_response(meta, &AlterClientQuotasResponse::default().with_entries(entries.collect()))
}

/// The entity filter of a DescribeClientQuotas request. The default filter matches all entities.
#[derive(Debug, Default, Clone)]
pub struct QuotaFilter(DescribeClientQuotasRequest);

impl QuotaFilter {
    pub fn parse(header: &RequestHeader, input: &[u8], length: usize) -> Result<Self, WireError> {
        if length > MAX_FILTER_BYTES {
            return Err(WireError::TooLarge {
                subject: "a client quota filter",
                size: length,
                limit: MAX_FILTER_BYTES,
            });
        }
        decode_request(header, frame::get_complete_prefix(input, length)?).map(Self)
    }

    pub fn encode_request(&self, version: i16) -> Result<(RequestMeta, Vec<u8>), WireError> {
        codec::encode_request(&self.0, version)
    }

    pub fn select_version(supported: &SupportedVersions) -> Option<i16> {
        supported.select_version(ApiKey::DescribeClientQuotas, DescribeClientQuotasRequest::VERSIONS)
    }

    /// Whether `entity`, as pairs of entity type and name, matches. Assumes that a broker has validated the filter.
    pub fn matches<'a>(&self, entity: impl Iterator<Item = (&'a str, Option<&'a str>)> + Clone) -> bool {
        const EXACT: i8 = 0;
        const DEFAULT: i8 = 1;
        let components = &self.0.components;
        let all_components_match = components.iter().all(|component| {
            entity.clone().any(|(entity_type, name)| {
                entity_type == component.entity_type.as_str()
                    && match component.match_type {
                        EXACT => name == component._match.as_deref(),
                        DEFAULT => name.is_none(),
                        _ => true,
                    }
            })
        });
        all_components_match && (!self.0.strict || entity.count() == components.len())
    }
}

pub fn parse_describe_response(
    meta: RequestMeta,
    frame: &[u8],
) -> Result<Result<QuotaEntries, QuotaApiError>, WireError> {
    let response: DescribeClientQuotasResponse = codec::decode_response(meta, frame)?;
    let entries = response.entries.iter().flatten().map(|entry| {
        (
            convert_entity!(from entry.entity),
            entry.values.iter().map(|value| (value.key.to_string(), value.value)).collect(),
        )
    });
    Ok(parse_error(response.error_code, &response.error_message).map_or_else(|| Ok(entries.collect()), Err))
}

pub fn encode_describe_response(
    meta: RequestMeta,
    result: &Result<QuotaEntries, QuotaApiError>,
) -> Result<Vec<u8>, WireError> {
    let value = |(key, value): (&String, &f64)| {
        describe_response::ValueData::default().with_key(to_str_bytes(key)).with_value(*value)
    };
    let entry = |(entity, values): (&QuotaEntity, &BTreeMap<_, _>)| {
        describe_response::EntryData::default()
            .with_entity(convert_entity!(entity => describe_response))
            .with_values(values.iter().map(value).collect())
    };
    let error = result.as_ref().err();
    let response = DescribeClientQuotasResponse::default()
        .with_error_code(error.map_or(0, |error| error.code))
        .with_error_message(error.and_then(|error| error.message.as_deref()).map(to_str_bytes))
        .with_entries(result.as_ref().ok().map(|entries| entries.iter().map(entry).collect()));
    codec::encode_response(meta, &response)
}

fn decode_request<M: Decodable>(header: &RequestHeader, frame: &[u8]) -> Result<M, WireError> {
    M::decode(&mut &frame[header.body_reader(frame)?.position()..], header.meta.version).map_err(codec::to_wire_error)
}

fn parse_error(code: i16, message: &Option<StrBytes>) -> Option<QuotaApiError> {
    (code != 0).then(|| QuotaApiError { code, message: message.as_ref().map(ToString::to_string) })
}
