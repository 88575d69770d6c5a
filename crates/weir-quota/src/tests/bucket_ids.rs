//! Golden values for bucket ids.
//!
//! Saved debts and the fleet's demand counters are keyed by these ids. If one changes, an upgrade loses the
//! bucket's debt, and old and new proxies each grant its whole limit. Never update an expected value.

use std::sync::Arc;

use super::*;
use crate::bucket_table::MAX_IDLE_BUCKETS;
use crate::{BucketId, ShareAllocator, Tenant, Tenants};

const CLIENT: QuotaSubject = QuotaSubject::Client { user: "alice", client_id: b"app" };

/// `names` are the user, client.id, ip and topic, with "" for an absent name.
fn create_rule_for(names: [&str; 4], key: Key) -> Rule {
    let entity = Entity::from_config_strings(names.map(|name| Some(name).filter(|name| !name.is_empty()))).unwrap();
    Rule { entity, key, value: 1.0, scope: Scope::Broker, window: None, mode: Mode::Enforce }
}

/// Returns the sorted ids that a proxy reports to its fleet, except the id that counts proxies.
fn get_reported_ids(quotas: Quotas, now: Instant) -> Vec<String> {
    let demand = ShareAllocator::new(Arc::new(quotas), now).measure_demand(now + SECOND);
    let mut ids: Vec<_> = demand.iter().map(|(id, _)| id.to_string()).collect();
    ids.sort();
    assert_eq!(ids.remove(0), "00000000000000000000000000000000.0");
    ids
}

/// Returns the id of the one bucket that `rule` charges for `subject` on `broker_id`.
fn get_bucket_id(rule: Rule, subject: QuotaSubject, broker_id: i32) -> String {
    let (now, mode) = (get_start_time(), rule.mode);
    let direction = if rule.key == Key::ConsumerByteRate { Direction::Fetch } else { Direction::Produce };
    let quotas = Quotas::new([rule], SECOND).with_fleet(now);
    quotas
        .resolve_budget(mode, direction, subject, &[broker_id], now)
        .unwrap()
        .force_admit(100, now)
        .settle_bytes(100, now);
    get_reported_ids(quotas, now).concat()
}

#[test]
fn client_bucket_ids_are_stable() {
    for (user, client_id, expected) in [
        ("alice", "app", "7ad3ff586e7bfaf388aba25f6d71fd06.1"),
        ("<default>", "<default>", "7ad3ff586e7bfaf388aba25f6d71fd06.1"),
        ("alice", "", "a904b858dd4038ef38b88d24d0357cc4.1"),
        ("<default>", "", "a904b858dd4038ef38b88d24d0357cc4.1"),
        ("", "app", "3994af5c8ff50cff8b95f8bb82a81063.1"),
        ("", "<default>", "3994af5c8ff50cff8b95f8bb82a81063.1"),
        ("a**e", "", "fb7dd13de8c5f3e1cdc985255b00e276.1"),
        ("al*", "*p", "711ebc155713c901cbd0aed82daf97c5.1"),
    ] {
        let rule = create_rule_for([user, client_id, "", ""], Key::ProducerByteRate);
        assert_eq!(get_bucket_id(rule, CLIENT, 1), expected, "user {user:?}, client.id {client_id:?}");
    }
}

#[test]
fn special_client_id_bucket_ids_are_stable() {
    for (name, client_id, expected) in [
        ("<default>", &b""[..], "2a4d981f6449e60c1762ad486b2d2856.1"),
        ("<default>", b"\xff", "645f6790b50dd7796d31bfcf1ff2cd8d.1"),
        (r"a\**", b"a*b", "fbacd43eb6f2ee47356332b71c205ec4.1"),
    ] {
        let rule = create_rule_for(["", name, "", ""], Key::ProducerByteRate);
        assert_eq!(get_bucket_id(rule, QuotaSubject::Client { user: "alice", client_id }, 1), expected);
    }
}

#[test]
fn key_and_mode_bucket_ids_are_stable() {
    for (key, mode, expected) in [
        (Key::ConsumerByteRate, Mode::Enforce, "1b099589a497d22cd39d580abc8d3676.1"),
        (Key::RequestPercentage, Mode::Enforce, "67c9cd2e47b75d0b7cb0b12ef9056063.1"),
        (Key::RequestRate, Mode::Enforce, "3609a5bf7331a02aa9dd05134135c4ab.1"),
        (Key::ProducerByteRate, Mode::Shadow, "4f6937c3b6bcb11f53d0a7a32458cbb1.1"),
    ] {
        assert_eq!(get_bucket_id(Rule { mode, ..create_rule_for(["alice", "", "", ""], key) }, CLIENT, 1), expected);
    }
}

#[test]
fn scope_suffixes_are_stable_and_parse() {
    for (scope, broker_id, expected) in [
        (Scope::Broker, 1001, "a904b858dd4038ef38b88d24d0357cc4.3e9"),
        (Scope::Broker, -1, "a904b858dd4038ef38b88d24d0357cc4.ffffffff"),
        (Scope::Cluster, 1, "a904b858dd4038ef38b88d24d0357cc4.80000000"),
    ] {
        let rule = Rule { scope, ..create_rule_for(["alice", "", "", ""], Key::ProducerByteRate) };
        assert_eq!(get_bucket_id(rule, CLIENT, broker_id), expected);
        assert_eq!(expected.parse::<BucketId>().unwrap().to_string(), expected);
    }
}

#[test]
fn address_bucket_ids_are_stable() {
    for (address, expected) in [
        ("192.0.2.7", "10686926f906248dd9bd49081670f65e.2384"),
        ("::ffff:192.0.2.7", "10686926f906248dd9bd49081670f65e.2384"),
        ("2001:db8:0:0:0:0:0:1", "7cccf43fb22fb2941ec445eecfda0434.2384"),
    ] {
        let rule = create_rule_for(["", "", "<default>", ""], Key::ConnectionCreationRate);
        assert_eq!(get_bucket_id(rule, QuotaSubject::Address(address.parse().unwrap()), 9092), expected);
    }
}

#[test]
fn topic_bucket_ids_are_stable() {
    for (topic, expected) in [
        ("orders", "963b37c3aff55469dcf29325c9cfded9.1"),
        ("<default>", "963b37c3aff55469dcf29325c9cfded9.1"),
        ("ord*", "783f290abf7383edc29d8cae16cf629e.1"),
    ] {
        let rule = create_rule_for(["", "", "", topic], Key::ProducerByteRate);
        assert_eq!(get_bucket_id(rule, QuotaSubject::Topic(b"orders"), 1), expected);
    }
}

#[test]
fn connection_count_ids_are_stable() {
    let address = QuotaSubject::Address([192, 0, 2, 7].into());
    // A shadow rule uses the same count as an enforced rule.
    for (names, mode, subject, expected) in [
        (["alice", "", "", ""], Mode::Enforce, CLIENT, "40e8d09a57fad4b35fa4df6c1c253d9d.80000000"),
        (["alice", "", "", ""], Mode::Shadow, CLIENT, "40e8d09a57fad4b35fa4df6c1c253d9d.80000000"),
        (["", "a*", "", ""], Mode::Enforce, CLIENT, "ba2a43e1eea1e022d8033b22ecb49823.80000000"),
        (["", "", "<default>", ""], Mode::Enforce, address, "8c78582e68c2084aa4412312e3c4e6d8.80000000"),
    ] {
        let now = get_start_time();
        let quotas =
            Quotas::new([Rule { mode, ..create_rule_for(names, Key::MaxConnections) }], SECOND).with_fleet(now);
        let _permit = quotas.acquire_connection_permit(subject).unwrap();
        assert_eq!(get_reported_ids(quotas, now), [expected]);
    }
}

#[test]
fn tenant_bucket_ids_are_stable() {
    // The two ids are those of the tenant and of the clients outside any tenant, sorted.
    for (mode, direction, expected) in [
        (
            Mode::Enforce,
            Direction::Produce,
            ["1c547af8b06a8a324e905fafebbcc8d9.80000000", "582e4a9d57e7fef52875fbf3fa85a08e.80000000"],
        ),
        (
            Mode::Shadow,
            Direction::Fetch,
            ["88046c8d4d23d3110629ee69362ab597.80000000", "c5ca849869e8a25b8d43b255b08d3bda.80000000"],
        ),
    ] {
        let now = get_start_time();
        let tenant = Tenant {
            name: "orders".into(),
            members: Vec::new(),
            guarantee: [None; 2],
            ceiling: [None; 2],
            weight: None,
        };
        let quotas =
            Quotas::new([], SECOND).with_tenants(Tenants { capacity: [Some(1000); 2], mode, list: vec![tenant] });
        quotas.resolve_budget(mode, direction, CLIENT, &[1], now).unwrap().charge_bytes(100, now);
        assert_eq!(get_reported_ids(quotas, now), expected);
    }
}

/// The id of an overflow bucket includes the `Display` output of its rule's entity.
#[test]
fn overflow_bucket_ids_are_stable() {
    let (now, quotas) = (get_start_time(), create_per_client_quotas(1, SECOND));
    // Many users fill the table's reserve too.
    for name in (0..MAX_IDLE_BUCKETS * 9 / 4).map(|index| index.to_string()) {
        let subject = QuotaSubject::Client { user: &name, client_id: name.as_bytes() };
        quotas.resolve_budget(Mode::Enforce, Direction::Produce, subject, &[1], now).unwrap().charge_bytes(2, now);
    }
    let address = QuotaSubject::Address([192, 0, 2, 7].into());
    let bob = QuotaSubject::Client { user: "bob", client_id: b"app" };
    let cases = [
        (["", "<default>", "", ""], Key::ProducerByteRate, CLIENT, "c133a2b4c6a5aa740fb880badacf1bc2.1"),
        (["alice", "<default>", "", ""], Key::ProducerByteRate, CLIENT, "327d7985ebe0088deccee7eed3c1cd75.1"),
        (["<default>", "a*", "", ""], Key::RequestRate, bob, "4f1c373c02bbf3db73b2064000fdf954.1"),
        (["", "", "<default>", ""], Key::ConnectionCreationRate, address, "24c926891195b4a596bfba0af5b9938e.1"),
        (
            ["", "", "", "<default>"],
            Key::ProducerByteRate,
            QuotaSubject::Topic(b"orders"),
            "07510883fa28254a1637ca318ae075a5.1",
        ),
    ];
    for (names, key, subject, expected) in cases {
        quotas.apply_changes([create_rule_for(names, key).into()], now);
        let budget = quotas.resolve_budget(Mode::Enforce, Direction::Produce, subject, &[1], now).unwrap();
        budget.force_admit(100, now).settle_bytes(100, now);
        let debts = quotas.buckets().collect_debts(usize::MAX / 2, |_| true, now);
        assert!(
            debts.iter().any(|(id, _)| id.to_string() == expected),
            "no bucket has the id {expected} for {names:?}"
        );
    }
}
