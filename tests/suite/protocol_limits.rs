//! What a broker accepts directly, the proxy accepts too.

use std::io::{ErrorKind, Write};
use std::thread;
use std::time::Duration;

use kafka_protocol::messages::alter_client_quotas_request::EntryData;
use kafka_protocol::messages::{AlterClientQuotasRequest, ApiVersionsRequest, SaslAuthenticateRequest};
use weir_tests::quota_api::{ANSWER_CONFIG, alter_quotas, build_entry};
use weir_tests::{Cluster, Listener, Msk, RawClient, Weir, raw};

use crate::{build_produce, receive_produce_error};

#[test]
fn largest_quota_batch_of_the_broker_is_accepted() {
    let (cluster, weir) = (Cluster::shared(), Weir::start(Cluster::shared(), ANSWER_CONFIG));
    let count_accepted = |address, entry_count| {
        let entries = (0..entry_count).map(|index| {
            let user = format!("arn:aws:sts::123456789012:assumed-role/application-{index}/session");
            build_entry(&[("user", Some(&user)), ("client-id", Some("app"))], &[("producer_byte_rate", Some(1000.0))])
        });
        // The shared broker only validates.
        let results = alter_quotas(&mut RawClient::connect(address), entries.collect(), address != weir.bootstrap());
        results.values().filter(|(error_code, _)| *error_code == 0).count()
    };
    for (entry_count, expected) in [(10_001, 0), (10_000, 10_000)] {
        let accepted = [cluster.bootstrap(), weir.bootstrap()].map(|address| count_accepted(address, entry_count));
        assert_eq!(accepted, [expected; 2], "{entry_count} entries");
    }
    assert_eq!(weir.run_cli(&["quota", "list"]).unwrap().lines().count(), 10_000);

    let empty_entries = AlterClientQuotasRequest::default().with_entries(vec![EntryData::default(); 1_000_000]);
    assert!(RawClient::connect(weir.bootstrap()).try_call(&empty_entries, 1).is_err());
    weir.wait_for_close("bad_request");
}

/// The proxy stops reading at 1024 requests in flight, and librdkafka allows a million.
#[test]
fn pipeline_deeper_than_in_flight_limit_is_served_in_order() {
    const REQUEST_COUNT: u64 = 4000;
    let (cluster, weir) = (Cluster::shared(), Weir::start(Cluster::shared(), ""));
    let (topic, mut client) = (cluster.create_topic(&[1]), RawClient::connect(weir.broker_address(1)));
    let build_request = |sequence| build_produce(&topic, "deep", sequence..sequence + 1, 20).with_acks(1);
    let frames: Vec<_> =
        (0..REQUEST_COUNT).flat_map(|sequence| client.encode_frame(&build_request(sequence), 12)).collect();
    let mut writer = client.stream().try_clone().unwrap();
    thread::scope(|scope| {
        scope.spawn(|| writer.write_all(&frames).unwrap());
        assert!((0..REQUEST_COUNT).all(|_| receive_produce_error(&mut client) == 0));
    });
    assert!(cluster.open_log(&topic).read_records().iter().map(|record| record.sequence).eq(0..REQUEST_COUNT));
}

/// A Java consumer does its network I/O only inside `poll`, so its connection setup pauses while it processes records.
#[test]
#[ignore = "waits 65 s"]
fn pause_in_tls_handshake_or_login_keeps_connection() {
    let msk = Msk::shared();
    let weir = msk.proxy_builder(Listener::SaslSsl, "").start();
    let mut clients = [msk.address(Listener::SaslSsl, 1), weir.bootstrap()].map(|address| {
        let mut in_handshake = RawClient::connect(address);
        in_handshake.try_write(&[22, 3, 1, 1, 0]).unwrap();
        let mut in_login = RawClient::connect_tls(address, msk.authority(), None);
        in_login.call_api(&ApiVersionsRequest::default(), 0);
        assert_eq!(in_login.send_sasl_handshake("PLAIN", 1).error_code, 0);
        (in_handshake, in_login)
    });
    thread::sleep(Duration::from_secs(65));
    let outcomes = clients.each_mut().map(|(in_handshake, in_login)| {
        in_handshake.stream().set_nonblocking(true).unwrap();
        let is_open = in_handshake.try_receive_frame().is_err_and(|error| error.kind() == ErrorKind::WouldBlock);
        let token = raw::build_plain_message("", "alice", &Msk::get_password("alice"));
        let request = SaslAuthenticateRequest::default().with_auth_bytes(token.into());
        (is_open, in_login.try_call(&request, 2).is_ok_and(|response| response.body.error_code == 0))
    });
    assert_eq!(outcomes, [(true, true); 2]);
}
