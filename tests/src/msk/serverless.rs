//! The Serverless profile of the MSK emulation: a TLS front end that presents one real broker as 49.
//!
//! It reproduces the reported host names, sparse broker ids, trimmed API list and cluster-wide connection rate. It relays
//! one request at a time and expects a response to each, so it does not support `acks=0`.

use std::collections::{BTreeSet, VecDeque};
use std::error::Error;
use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use bytes::Bytes;
use kafka_protocol::messages::{
    ApiKey, ApiVersionsResponse, BrokerId, FindCoordinatorResponse, MetadataResponse, ProduceRequest, RequestHeader,
    ResponseHeader,
};
use kafka_protocol::protocol::{Decodable, Encodable, HeaderVersion};
use parking_lot::Mutex;
use rustls::pki_types::PrivateKeyDer;
use rustls::pki_types::pem::PemObject;
use rustls::{ServerConfig, ServerConnection, StreamOwned};

use crate::{Listener, Msk, NetworkNamespace, RawClient};

const DOMAIN: &str = "c2.kafka-serverless.us-east-1.amazonaws.com";
const PORT: u16 = 9098;
const DEFAULT_CONNECTS_PER_SECOND: usize = 100;
const UNSUPPORTED_VERSION: u8 = 35;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

/// The broker stops when this is dropped and every connection has closed.
pub struct ServerlessMsk {
    msk: Msk,
    tls: Arc<ServerConfig>,
    admission: Mutex<Admission>,
    produce_targets: Mutex<BTreeSet<(i32, i32)>>,
}

struct Admission {
    connects_per_second: usize,
    accepted_at: VecDeque<Instant>,
    rejected_count: usize,
}

impl ServerlessMsk {
    /// Partition N of every topic is led by the broker at index N, modulo the broker count.
    pub const BROKER_IDS: [i32; 49] = [
        3, 12, 25, 31, 44, 58, 66, 79, 85, 97, 100, 109, 118, 122, 137, 141, 150, 163, 171, 189, 194, 197, 208, 216,
        225, 233, 249, 252, 264, 277, 281, 299, 303, 318, 326, 337, 345, 351, 370, 384, 390, 405, 411, 429, 437, 446,
        458, 461, 473,
    ];

    /// Replaces the namespace's `/etc/hosts`.
    pub fn start(network: &NetworkNamespace) -> Arc<Self> {
        let hosts = Self::BROKER_IDS.map(Self::get_broker_host).into_iter().chain([Self::get_bootstrap_host()]);
        network.set_hosts(&hosts.map(|host| format!("127.0.0.1 {host}\n")).collect::<String>());
        let msk = Msk::builder().hide_delegation_tokens().start_cluster();
        msk.warm_up_iam();
        let certificate = msk.authority().issue_server_certificate(&[&format!("*.{DOMAIN}")]);
        let key = PrivateKeyDer::from_pem_file(&certificate.key_file).expect("failed to read the key");
        let tls = ServerConfig::builder_with_provider(rustls::crypto::aws_lc_rs::default_provider().into())
            .with_safe_default_protocol_versions()
            .and_then(|builder| builder.with_no_client_auth().with_single_cert(vec![certificate.der.into()], key))
            .expect("failed to configure TLS");
        let admission = Admission {
            connects_per_second: DEFAULT_CONNECTS_PER_SECOND,
            accepted_at: VecDeque::new(),
            rejected_count: 0,
        };
        let cluster =
            Arc::new(Self { msk, tls: tls.into(), admission: admission.into(), produce_targets: Mutex::default() });

        let listener =
            TcpListener::bind(SocketAddr::from(([127, 0, 0, 1], PORT))).expect("failed to bind the front end");
        let weak_cluster = Arc::downgrade(&cluster);
        thread::spawn(move || {
            for socket in listener.incoming().flatten() {
                let Some(cluster) = weak_cluster.upgrade() else { return };
                if cluster.admission.lock().try_admit(Instant::now()) {
                    // An error closes the connection, as on a broker.
                    thread::spawn(move || drop(cluster.relay_connection(socket)));
                }
            }
        });
        cluster
    }

    /// The real broker behind the front end.
    pub fn backend(&self) -> &Msk {
        &self.msk
    }

    pub fn get_bootstrap_address() -> String {
        format!("{}:{PORT}", Self::get_bootstrap_host())
    }

    pub fn get_broker_host(id: i32) -> String {
        format!("b{id}-abc123.{DOMAIN}")
    }

    /// Connections above `limit` per second, over all brokers, are closed. The default is 100.
    pub fn set_connects_per_second(&self, limit: usize) {
        self.admission.lock().connects_per_second = limit;
    }

    pub fn get_rejected_count(&self) -> usize {
        self.admission.lock().rejected_count
    }

    /// Returns and clears the (partition, broker id) pairs of the Produce requests received.
    pub fn take_produce_targets(&self) -> BTreeSet<(i32, i32)> {
        std::mem::take(&mut self.produce_targets.lock())
    }

    fn get_bootstrap_host() -> String {
        format!("boot-abc123.{DOMAIN}")
    }

    fn relay_connection(&self, socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let mut client = StreamOwned::new(ServerConnection::new(Arc::clone(&self.tls))?, socket);
        let mut broker =
            RawClient::try_connect_tls(self.msk.address(Listener::Iam, 1), "localhost", self.msk.authority(), None)?;
        loop {
            let mut size = [0; 4];
            client.read_exact(&mut size)?;
            let mut request = vec![0; u32::from_be_bytes(size) as usize];
            client.read_exact(&mut request)?;
            let is_addressed = |id: &i32| client.conn.server_name() == Some(Self::get_broker_host(*id).as_str());
            let broker_id = Self::BROKER_IDS.into_iter().find(is_addressed);
            let response = self.relay_request(&mut broker, broker_id, request.into())?;
            client.write_all(&prefix_size(&response))?;
            client.flush()?;
        }
    }

    /// `broker_id` is `None` for the bootstrap host.
    fn relay_request(&self, broker: &mut RawClient, broker_id: Option<i32>, request: Bytes) -> Result<Bytes> {
        let &[key_high, key_low, version_high, version_low] = request.first_chunk().ok_or("truncated request")?;
        let (key, version) = (i16::from_be_bytes([key_high, key_low]), i16::from_be_bytes([version_high, version_low]));
        let (api, (min_version, max_version)) =
            ApiKey::try_from(key).ok().zip(get_version_range(key)).ok_or("the API is not advertised")?;
        let mut body = request.clone();
        let header = RequestHeader::decode(&mut body, api.request_header_version(version))?;
        match api {
            // A version 0 response with no APIs, after which the client retries with version 0.
            ApiKey::ApiVersions if version > max_version => {
                return Ok([&header.correlation_id.to_be_bytes()[..], &[0, UNSUPPORTED_VERSION, 0, 0, 0, 0]]
                    .concat()
                    .into());
            }
            _ if !(min_version..=max_version).contains(&version) => return Err("the version is not advertised".into()),
            ApiKey::Produce => {
                let topics = ProduceRequest::decode(&mut body, version)?.topic_data;
                let partitions = topics.iter().flat_map(|topic| &topic.partition_data);
                self.produce_targets
                    .lock()
                    .extend(partitions.map(|partition| (partition.index, broker_id.unwrap_or(-1))));
            }
            _ => {}
        }
        broker.try_write(&prefix_size(&request))?;
        let response = broker.try_receive_frame()?;
        match api {
            ApiKey::ApiVersions => edit_response(response, version, trim_api_list),
            ApiKey::Metadata => edit_response(response, version, advertise_brokers),
            ApiKey::FindCoordinator => edit_response(response, version, advertise_coordinator),
            _ => Ok(response),
        }
    }
}

impl Admission {
    fn try_admit(&mut self, now: Instant) -> bool {
        self.accepted_at.retain(|accepted_at| now < *accepted_at + Duration::from_secs(1));
        let is_admitted = self.accepted_at.len() < self.connects_per_second;
        if is_admitted {
            self.accepted_at.push_back(now);
        } else {
            self.rejected_count += 1;
        }
        is_admitted
    }
}

/// Returns `None` for a hidden API. The ranges of Produce, Metadata and SaslHandshake, and the absence of DeleteRecords
/// and DescribeLogDirs, are reported from Serverless. The rest of the list is an assumption.
fn get_version_range(api_key: i16) -> Option<(i16, i16)> {
    match ApiKey::try_from(api_key).ok()? {
        ApiKey::Produce => Some((7, 9)),
        ApiKey::Fetch => Some((4, 12)),
        ApiKey::Metadata => Some((7, 11)),
        ApiKey::FindCoordinator | ApiKey::ApiVersions => Some((0, 3)),
        ApiKey::SaslHandshake => Some((1, 1)),
        _ => matches!(api_key, 2 | 8..=16 | 19 | 20 | 22..=26 | 28 | 32 | 33 | 36 | 37 | 42 | 44 | 47)
            .then_some((0, i16::MAX)),
    }
}

fn trim_api_list(response: &mut ApiVersionsResponse) {
    response.api_keys.retain_mut(|api| {
        let Some((min_version, max_version)) = get_version_range(api.api_key) else { return false };
        (api.min_version, api.max_version) = (api.min_version.max(min_version), api.max_version.min(max_version));
        true
    });
    // The feature flags describe APIs that are hidden.
    (response.supported_features, response.finalized_features) = Default::default();
}

fn advertise_brokers(response: &mut MetadataResponse) {
    let ids = ServerlessMsk::BROKER_IDS;
    let template = response.brokers.pop().unwrap_or_default().with_port(PORT.into());
    let build_broker =
        |id| template.clone().with_node_id(BrokerId(id)).with_host(ServerlessMsk::get_broker_host(id).into());
    (response.brokers, response.controller_id) = (ids.map(build_broker).into(), BrokerId(ids[0]));
    for partition in response.topics.iter_mut().flat_map(|topic| &mut topic.partitions) {
        let leader = BrokerId(ids[partition.partition_index as usize % ids.len()]);
        (partition.leader_id, partition.replica_nodes, partition.isr_nodes) = (leader, vec![leader], vec![leader]);
    }
}

fn advertise_coordinator(response: &mut FindCoordinatorResponse) {
    let id = ServerlessMsk::BROKER_IDS[0];
    (response.node_id, response.host, response.port) =
        (BrokerId(id), ServerlessMsk::get_broker_host(id).into(), PORT.into());
}

fn edit_response<R: Decodable + Encodable + HeaderVersion>(
    mut frame: Bytes,
    version: i16,
    edit: fn(&mut R),
) -> Result<Bytes> {
    let (header_version, mut output) = (R::header_version(version), Vec::new());
    ResponseHeader::decode(&mut frame, header_version)?.encode(&mut output, header_version)?;
    let mut response = R::decode(&mut frame, version)?;
    edit(&mut response);
    response.encode(&mut output, version)?;
    Ok(output.into())
}

fn prefix_size(frame: &[u8]) -> Vec<u8> {
    [&(frame.len() as u32).to_be_bytes(), frame].concat()
}
