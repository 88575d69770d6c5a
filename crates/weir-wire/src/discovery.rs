//! The request that the proxy sends to discover a cluster's brokers.

use kafka_protocol::messages::{ApiKey, MetadataRequest};
use kafka_protocol::protocol::Message;

use crate::header::RequestMeta;
use crate::versions::SupportedVersions;
use crate::{WireError, codec};

/// Encodes a Metadata request with an empty topic list.
pub fn encode_brokers_request(supported: &SupportedVersions) -> Result<(RequestMeta, Vec<u8>), WireError> {
    let version = supported
        .select_version(ApiKey::Metadata, MetadataRequest::VERSIONS)
        .ok_or(WireError::Malformed("the listener does not support Metadata; it may be a controller listener"))?;
    codec::encode_request(&MetadataRequest::default().with_topics(Some(Vec::new())), version)
}
