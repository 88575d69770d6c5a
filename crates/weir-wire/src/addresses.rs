//! Rewrites the broker addresses in responses, since a client that learns a real address can bypass every quota.
//! [`crate::response`] handles leader hints, which follow the records.

use kafka_protocol::messages::{ApiKey, DescribeClusterResponse, DescribeQuorumResponse, FindCoordinatorResponse};
use kafka_protocol::protocol::StrBytes;

use crate::header::RequestMeta;
use crate::reader::{Reader, put_varint};
use crate::{WireError, codec, frame};

/// Kafka's own ids have 22 characters.
const MAX_CLUSTER_ID_BYTES: usize = 255;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Node {
    pub id: i32,
    pub host: String,
    pub port: i32,
}

/// Whether a response lists every live broker.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum BrokerListKind<'a> {
    /// `cluster_id` is `None` before Metadata version 2, or if the broker's is null or invalid.
    Complete {
        cluster_id: Option<&'a str>,
    },
    Partial,
}

/// Replaces the first `consumed` bytes of a frame. The rest of the frame is forwarded unchanged.
#[derive(Debug, PartialEq, Eq)]
pub struct RewrittenPrefix {
    pub consumed: usize,
    pub bytes: Vec<u8>,
}

pub fn has_broker_addresses(api: ApiKey) -> bool {
    matches!(api, ApiKey::Metadata | ApiKey::FindCoordinator | ApiKey::DescribeCluster | ApiKey::DescribeQuorum)
}

/// Rewrites the response at the start of `input`, whose frame is `length` bytes long. `advertise` receives the real
/// addresses and overwrites them. It is called at most once, and only after parsing succeeds.
pub fn rewrite_response(
    meta: RequestMeta,
    input: &[u8],
    length: usize,
    advertise: impl FnOnce(&mut [Node], BrokerListKind),
) -> Result<RewrittenPrefix, WireError> {
    if meta.api() == Some(ApiKey::Metadata) {
        return rewrite_metadata(meta, &input[..length.min(input.len())], length, advertise);
    }
    let frame = frame::get_complete_prefix(input, length)?;
    let bytes = match meta.api() {
        Some(ApiKey::FindCoordinator) => rewrite_find_coordinator(meta, frame, advertise)?,
        Some(ApiKey::DescribeCluster) => rewrite_describe_cluster(meta, frame, advertise)?,
        _ => rewrite_describe_quorum(meta, frame)?,
    };
    Ok(RewrittenPrefix { consumed: length, bytes })
}

/// Parses only the broker array and the cluster id, because the topic array after them can be many megabytes.
fn rewrite_metadata(
    meta: RequestMeta,
    input: &[u8],
    length: usize,
    advertise: impl FnOnce(&mut [Node], BrokerListKind),
) -> Result<RewrittenPrefix, WireError> {
    let mut reader = meta.read_response_header(input)?;
    if meta.version >= 3 {
        reader.read_i32()?; // throttle_time_ms
    }
    let mut nodes = Vec::new();
    let mut address_spans = Vec::new();
    for _ in 0..reader.read_length()? {
        let id = reader.read_i32()?;
        let start = reader.position();
        nodes.push(Node {
            id,
            host: String::from_utf8_lossy(reader.read_string()?).into_owned(),
            port: reader.read_i32()?,
        });
        address_spans.push(start..reader.position());
        skip_rack(meta, &mut reader)?;
    }
    let consumed = reader.position();
    let cluster_id = if meta.version >= 2 { str::from_utf8(reader.read_string()?).ok() } else { None };
    let cluster_id = cluster_id.filter(|id| (1..=MAX_CLUSTER_ID_BYTES).contains(&id.len()));
    advertise(&mut nodes, BrokerListKind::Complete { cluster_id });

    let mut bytes = Vec::with_capacity(consumed);
    let mut copied = 0;
    for (node, span) in nodes.iter().zip(address_spans) {
        bytes.extend(&input[copied..span.start]);
        if meta.is_flexible() {
            put_varint(&mut bytes, node.host.len() + 1);
        } else {
            bytes.extend((node.host.len() as i16).to_be_bytes());
        }
        bytes.extend(node.host.as_bytes());
        bytes.extend(node.port.to_be_bytes());
        copied = span.end;
    }
    bytes.extend(&input[copied..consumed]);
    frame::write_size_prefix(&mut bytes, length - consumed)?;
    Ok(RewrittenPrefix { consumed, bytes })
}

fn skip_rack(meta: RequestMeta, reader: &mut Reader) -> Result<(), WireError> {
    if meta.version >= 1 {
        reader.read_string()?;
    }
    reader.skip_tags()
}

fn rewrite_find_coordinator(
    meta: RequestMeta,
    frame: &[u8],
    advertise: impl FnOnce(&mut [Node], BrokerListKind),
) -> Result<Vec<u8>, WireError> {
    let mut response: FindCoordinatorResponse = codec::decode_response(meta, frame)?;
    let single = (response.node_id.0, &mut response.host, &mut response.port);
    let batched = response
        .coordinators
        .iter_mut()
        .map(|coordinator| (coordinator.node_id.0, &mut coordinator.host, &mut coordinator.port));
    replace_addresses(batched.chain([single]), advertise);
    codec::encode_response(meta, &response)
}

fn rewrite_describe_cluster(
    meta: RequestMeta,
    frame: &[u8],
    advertise: impl FnOnce(&mut [Node], BrokerListKind),
) -> Result<Vec<u8>, WireError> {
    const BROKER_ENDPOINTS: i8 = 1;
    let mut response: DescribeClusterResponse = codec::decode_response(meta, frame)?;
    if response.endpoint_type != BROKER_ENDPOINTS {
        response.brokers.clear();
    }
    replace_addresses(
        response.brokers.iter_mut().map(|broker| (broker.broker_id.0, &mut broker.host, &mut broker.port)),
        advertise,
    );
    codec::encode_response(meta, &response)
}

/// Removes controller listeners: the proxy has no port for them, and a controller often shares a broker's host.
fn rewrite_describe_quorum(meta: RequestMeta, frame: &[u8]) -> Result<Vec<u8>, WireError> {
    let mut response: DescribeQuorumResponse = codec::decode_response(meta, frame)?;
    response.nodes.iter_mut().for_each(|node| node.listeners.clear());
    codec::encode_response(meta, &response)
}

fn replace_addresses<'a>(
    fields: impl Iterator<Item = (i32, &'a mut StrBytes, &'a mut i32)>,
    advertise: impl FnOnce(&mut [Node], BrokerListKind),
) {
    // Clients recognise a failed lookup by its empty host, so leave it unchanged.
    let fields: Vec<_> = fields.filter(|(_, host, _)| !host.is_empty()).collect();
    let mut nodes: Vec<_> =
        fields.iter().map(|(id, host, port)| Node { id: *id, host: host.to_string(), port: **port }).collect();
    advertise(&mut nodes, BrokerListKind::Partial);
    for ((_, host, port), node) in fields.into_iter().zip(nodes) {
        *host = StrBytes::from_string(node.host);
        *port = node.port;
    }
}
