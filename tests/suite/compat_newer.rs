//! Clients and brokers with newer API versions than the proxy. No such release exists, so they are scripted.

use std::io::{Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;

use kafka_protocol::messages::api_versions_response::ApiVersion;
use kafka_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};
use kafka_protocol::protocol::{Decodable, Encodable};
use weir_tests::{Cluster, RawClient, Weir};

const UNSUPPORTED_VERSION: i16 = 35;

#[test]
fn newer_api_versions_request_gets_unsupported_version() {
    let cluster = Cluster::shared();
    let weir = Weir::start(cluster, "");
    let [direct, proxied] = [cluster.bootstrap(), weir.bootstrap()].map(|address| {
        let mut client = RawClient::connect(address);
        let mut frame = client.encode_frame(&ApiVersionsRequest::default(), 4);
        frame[6..8].copy_from_slice(&99_i16.to_be_bytes());
        client.stream().write_all(&frame).unwrap();
        client.expect_no_response();
        let error_response =
            ApiVersionsResponse::decode(&mut client.try_receive_frame().unwrap().split_off(4), 0).unwrap();
        assert_eq!(client.call_api(&ApiVersionsRequest::default(), 0).body.error_code, 0);
        error_response
    });
    assert_eq!(proxied.error_code, UNSUPPORTED_VERSION);
    assert_eq!(proxied, direct);
}

#[test]
fn newer_broker_versions_are_capped_to_supported() {
    let get_advertised_versions = |config| {
        let weir = Weir::builder(&[start_newer_broker()]).config(config).start();
        let apis = RawClient::connect(weir.bootstrap()).call_api(&ApiVersionsRequest::default(), 0).body.api_keys;
        apis.iter().map(|api| (api.api_key, api.max_version)).collect::<Vec<_>>()
    };
    // The proxy never parses Heartbeat (API key 12), so it does not cap that API's version.
    assert_eq!(get_advertised_versions(""), [(0, 13), (1, 15), (3, 13), (12, 99)]);
    assert_eq!(get_advertised_versions("upstream.pass_unknown_apis = true").last(), Some(&(900, 99)));
}

/// Starts a mock broker that responds to ApiVersions and closes the connection on the next request.
fn start_newer_broker() -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    thread::spawn(move || {
        for stream in listener.incoming().take(10) {
            thread::spawn(move || serve_api_versions(stream?));
        }
    });
    address
}

fn serve_api_versions(mut stream: TcpStream) -> std::io::Result<()> {
    let mut header = [0; 12];
    stream.read_exact(&mut header)?;
    stream.read_exact(&mut vec![0; usize::from(header[3]) - 8])?;
    let apis = [0, 1, 3, 12, 900].map(|key| ApiVersion::default().with_api_key(key).with_max_version(99));
    let mut response = header[8..].to_vec();
    ApiVersionsResponse::default().with_api_keys(apis.to_vec()).encode(&mut response, 0).unwrap();
    stream.write_all(&[&(response.len() as u32).to_be_bytes()[..], &response].concat())?;
    stream.read_exact(&mut header)
}
