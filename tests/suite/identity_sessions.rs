//! Re-authentication (KIP-368) every few seconds, while the client is throttled.

use std::thread;
use std::time::{Duration, Instant};

use weir_tests::greedy::create_filled_topic;
use weir_tests::{Client, Listener, Msk, SequenceSet, Weir, generate_unique_name, wait_until};

use crate::{OVERDRAFT_BYTES, build_produce, format_user_quota};

fn get_msk() -> &'static Msk {
    Msk::shared_with_short_sessions()
}

/// Asserts that no connection was closed by the broker or by session expiry.
#[track_caller]
fn assert_no_session_expired(weir: &Weir) {
    assert_eq!(
        weir.scrape_metrics().label_values("weir_connections_closed_total", "reason", &[("by", "broker")]),
        [""; 0]
    );
    assert_eq!(
        weir.scrape_metrics().sum_samples("weir_connections_closed_total", &[("reason", "session_expired")]),
        0.0
    );
}

#[test]
fn throttled_producers_reauthenticate_without_duplicates() {
    const RATE: u64 = 20_000;
    let weir = get_msk().proxy_builder(Listener::SaslSsl, &format_user_quota("<default>", RATE)).start();
    let start = Instant::now();
    let runs = [(Client::Java, "alice"), (Client::Librdkafka, "bob")].map(|(client, user)| {
        let topic = get_msk().cluster().create_topic(&[1]);
        let job = client
            .build_produce_job(weir.bootstrap(), &topic, user)
            .with_tls(get_msk().authority())
            .with_sasl_plain(user, &Msk::get_password(user));
        (job.with_property("batch.size", 16_384).max_records(500).spawn_client(), topic, user)
    });
    for (mut producer, topic, user) in runs {
        let produced = producer.wait_for_report();
        assert_eq!(produced.acked, SequenceSet::from(0..500), "{user}: {produced:?}");
        assert_eq!(get_msk().cluster().open_log(&topic).read_sequences(user), produced.acked.to_vec(), "{user}");
        assert!(produced.session.reauthentications.is_none_or(|count| count >= 3), "{produced:?}");
        assert!(produced.session.failed_reauthentications.is_none_or(|count| count == 0), "{produced:?}");
        assert!(start.elapsed().as_secs() >= (500_000 - OVERDRAFT_BYTES) / RATE - 2, "{user} was not throttled");
    }
    assert_no_session_expired(&weir);
}

#[test]
fn throttled_consumers_reauthenticate_without_rebalance() {
    let weir = get_msk().proxy_builder(Listener::SaslSsl, &format_user_quota("<default>", 2000)).start();
    let topic = create_filled_topic(get_msk().cluster(), &[1], 100_000, &[16]);
    let runs = [(Client::Java, "alice"), (Client::Librdkafka, "bob")].map(|(client, user)| {
        let job = client
            .build_consume_job(weir.bootstrap(), &topic, user)
            .with_tls(get_msk().authority())
            .with_sasl_plain(user, &Msk::get_password(user));
        job.group(&generate_unique_name("group")).max_records(64).spawn_client()
    });
    for mut consumer in runs {
        let consumed = consumer.wait_for_report();
        consumed.assert_no_rebalance();
        assert!(consumed.errors.is_empty() && consumed.throttle_max_ms > 0.0, "{consumed:?}");
        assert!(consumed.session.reauthentications.is_none_or(|count| count >= 3), "{consumed:?}");
    }
    assert_no_session_expired(&weir);
}

#[test]
fn acks_0_backlog_is_flushed_before_session_expiry() {
    let (weir, topic) = (
        get_msk().proxy_builder(Listener::SaslSsl, &format_user_quota("alice", 100)).start(),
        get_msk().cluster().create_topic(&[1]),
    );
    let mut client = get_msk().connect_to_proxy(&weir);
    let lifetime_ms = client.login_plain("alice", &Msk::get_password("alice")).session_lifetime_ms;
    assert!((1300..Msk::SHORT_SESSION_LIFETIME.as_millis() as i64 * 3 / 4).contains(&lifetime_ms), "{lifetime_ms}");
    let build_request = |sequence| build_produce(&topic, "app", sequence..sequence + 1, 5000).with_acks(0);
    for sequence in 0..3 {
        client.send_request(&build_request(sequence), 12);
    }

    wait_until("the backlog to be written", || get_msk().cluster().get_log_bytes(&topic) > 15_000);
    thread::sleep(Duration::from_millis(200));
    client.send_request(&build_request(3), 12);
    assert!(client.try_receive_frame().is_err());
    assert_eq!(get_msk().cluster().open_log(&topic).read_sequences("app"), [0, 1, 2]);
}
