//! A TLS error after the handshake is reported with its cause, and a close without `close_notify` is not an error.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use kafka_protocol::messages::ApiVersionsRequest;
use weir_tests::{CertificateAuthority, RawClient, Weir, wait_until};

use crate::{start_tls_proxy, wait_for_no_connections};

#[track_caller]
fn assert_one_tls_close(weir: &Weir, initiator: &str) {
    wait_for_no_connections(weir);
    let labels = [("by", initiator), ("reason", "tls")];
    assert_eq!(weir.scrape_metrics().sum_samples("weir_connections_closed_total", &labels), 1.0);
    wait_until("the cause to be logged", || weir.read_log().contains("cannot decrypt"));
}

#[test]
fn invalid_record_from_client_is_reported() {
    let authority = CertificateAuthority::generate();
    let weir = start_tls_proxy(&authority.issue_server_certificate(&["localhost"]), "");
    for last_bytes in [Vec::new(), [&[23, 3, 3, 0, 32][..], &[0; 32]].concat()] {
        let mut client = RawClient::connect_tls(weir.bootstrap(), &authority, None);
        client.call_api(&ApiVersionsRequest::default(), 0);
        client.stream().write_all(&last_bytes).unwrap();
    }
    assert_one_tls_close(&weir, "client");
}

#[test]
fn invalid_record_from_broker_is_reported() {
    let authority = CertificateAuthority::generate();
    let tls_broker = start_tls_proxy(&authority.issue_server_certificate(&["127.0.0.1"]), "");
    let should_corrupt = Arc::new(AtomicBool::new(false));
    let upstream = start_corrupting_relay(tls_broker.bootstrap(), Arc::clone(&should_corrupt));
    let weir = Weir::builder(&[upstream]).config(&format!("upstream.tls.ca_file = {:?}", authority.ca_file())).start();
    wait_until("broker discovery", || weir.read_log().contains("serving a broker"));

    let mut client = RawClient::connect(weir.bootstrap());
    client.call_api(&ApiVersionsRequest::default(), 0);
    should_corrupt.store(true, Ordering::Relaxed);
    assert!(client.try_call(&ApiVersionsRequest::default(), 0).is_err());
    drop(client);
    assert_one_tls_close(&weir, "broker");
}

/// Relays connections to `server`. While `should_corrupt` is set, it inverts the last byte of each read from `server`.
fn start_corrupting_relay(server: SocketAddr, should_corrupt: Arc<AtomicBool>) -> SocketAddr {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    let relay_connection = move |client: TcpStream, should_corrupt: Arc<AtomicBool>| {
        let server = TcpStream::connect(server).unwrap();
        thread::scope(|scope| {
            scope.spawn(|| {
                let _ = io::copy(&mut &client, &mut &server);
                server.shutdown(Shutdown::Both)
            });
            let mut buffer = [0; 16 << 10];
            while let Ok(count @ 1..) = (&server).read(&mut buffer) {
                if should_corrupt.load(Ordering::Relaxed) {
                    buffer[count - 1] ^= 0xff;
                }
                let _ = (&client).write_all(&buffer[..count]);
            }
        });
    };
    thread::spawn(move || {
        for client in listener.incoming().flatten() {
            let should_corrupt = Arc::clone(&should_corrupt);
            thread::spawn(move || relay_connection(client, should_corrupt));
        }
    });
    address
}
