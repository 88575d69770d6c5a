use proptest::prelude::*;

use super::*;
use crate::Pattern;

/// Returns Kafka's eight precedence levels, highest first. Each rule's rate is its level number.
fn create_precedence_levels() -> Vec<Rule> {
    let names = |name: &str| [Name::Exact(name.into()), Name::Default, Name::Absent];
    let entities = names("alice").into_iter().flat_map(|user| names("app").map(|client_id| (user.clone(), client_id)));
    entities.zip(1..=8).map(|((user, client_id), level)| create_rule(user, client_id, level)).collect()
}

#[test]
fn highest_precedence_level_applies() {
    for present in 0..=u8::MAX {
        let rules: Vec<_> =
            create_precedence_levels().into_iter().filter(|rule| present >> (rule.value as u8 - 1) & 1 == 1).collect();
        let budget = Quotas::new(rules.clone(), SECOND).resolve_budget(
            Mode::Enforce,
            Direction::Produce,
            QuotaSubject::Client { user: "alice", client_id: b"app" },
            &[1],
            get_start_time(),
        );
        assert_eq!(
            budget.map(|budget| budget.get_binding_limit(get_start_time()).to_string()),
            rules.first().map(Rule::to_string)
        );
    }
}

#[test]
fn bucket_sharing_matches_kafka_per_level() {
    // Whether the bucket is shared with another client.id of the same user, and with the same client.id of another
    // user.
    let expected = [
        (false, false),
        (false, false),
        (true, false),
        (false, false),
        (false, false),
        (true, false),
        (false, true),
        (false, true),
    ];
    for (rule, expected) in create_precedence_levels().into_iter().zip(expected) {
        let (quotas, now) = (Quotas::new([rule.clone()], SECOND), get_start_time());
        let budget = |user, client_id, broker| {
            quotas.resolve_budget(
                Mode::Enforce,
                Direction::Produce,
                QuotaSubject::Client { user, client_id },
                &[broker],
                now,
            )
        };
        budget("alice", b"app", 1).unwrap().force_admit(100, now).settle_bytes(100, now);
        let is_shared = |user, client_id, broker| {
            budget(user, client_id, broker).is_some_and(|budget| !budget.compute_throttle_time(now).is_zero())
        };
        assert!(is_shared("alice", b"app", 1) && !is_shared("alice", b"app", 2), "{rule}");
        assert_eq!((is_shared("alice", b"other", 1), is_shared("bob", b"app", 1)), expected, "{rule}");
    }
}

#[test]
fn directions_resolve_rules_independently() {
    let fetch = Rule { key: Key::ConsumerByteRate, ..create_rule(Name::Default, Name::Absent, 6) };
    let quotas = Quotas::new([create_precedence_levels().remove(0), fetch], SECOND);
    let rates = [Direction::Produce, Direction::Fetch].map(|direction| {
        quotas
            .resolve_budget(
                Mode::Enforce,
                direction,
                QuotaSubject::Client { user: "alice", client_id: b"app" },
                &[1],
                get_start_time(),
            )
            .unwrap()
            .get_snapshot(get_start_time())
            .rate
            .get()
    });
    assert_eq!(rates, [1, 6]);
}

#[test]
fn empty_client_id_matches_default_rule() {
    assert_eq!(
        resolve_client_budget(&create_per_client_quotas(5, SECOND), "", get_start_time())
            .get_snapshot(get_start_time())
            .rate
            .get(),
        5
    );
}

fn parse_rule(user: &str, client_id: &str, rate: u64) -> Rule {
    let [user, client_id] = [user, client_id].map(|name| name.parse().unwrap_or_default());
    create_rule(user, client_id, rate)
}

#[test]
fn patterns_rank_by_literal_length() {
    let by_precedence = [
        ("role/orders/1", ""),
        ("role/orders/*", "app"),
        ("role/orders/*", "a*"),
        ("role/orders/*", "<default>"),
        ("role/orders/*", ""),
        ("*ders/1", "app"),
        ("role/o*", ""),
        ("*", ""),
        ("<default>", "app"),
        ("", "*p"),
        ("", "<default>"),
    ];
    let rules: Vec<_> = by_precedence.iter().map(|(user, client_id)| parse_rule(user, client_id, 1)).collect();
    let quotas = Quotas::new(rules.iter().rev().cloned().chain([parse_rule("role/other*", "", 1)]), SECOND);
    let subject = QuotaSubject::Client { user: "role/orders/1", client_id: b"app" };
    assert_eq!(quotas.find_matching_rules(Key::ProducerByteRate, Mode::Enforce, subject), rules);
}

#[test]
fn pattern_and_cluster_rules_share_buckets() {
    let rules = [parse_rule("role/*", "", 1), Rule { scope: Scope::Cluster, ..parse_rule("team-*", "<default>", 1) }];
    let (quotas, now) = (Quotas::new(rules, SECOND), get_start_time());
    let budget = |user, client_id, broker| {
        quotas
            .resolve_budget(Mode::Enforce, Direction::Produce, QuotaSubject::Client { user, client_id }, &[broker], now)
            .unwrap()
    };
    ["role/a", "team-a"].into_iter().for_each(|user| budget(user, b"app", 1).charge_bytes(100, now));
    let has_debt = |user, client_id, broker| !budget(user, client_id, broker).compute_throttle_time(now).is_zero();
    assert!(has_debt("role/b", b"other", 1) && !has_debt("role/a", b"app", 2));
    assert!(has_debt("team-b", b"app", 2) && !has_debt("team-a", b"other", 1));
}

#[test]
fn shadow_rule_follows_precedence_without_overriding() {
    let shadow = |rule| Rule { mode: Mode::Shadow, ..rule };
    let rules = [parse_rule("", "<default>", 10), parse_rule("bob", "", 30), shadow(parse_rule("", "app", 20))];
    let (quotas, now) = (Quotas::new(rules, SECOND), get_start_time());
    let budget = |mode, user| {
        quotas.resolve_budget(mode, Direction::Produce, QuotaSubject::Client { user, client_id: b"app" }, &[1], now)
    };
    let rates = |user| Mode::ALL.map(|mode| budget(mode, user).map(|budget| budget.get_snapshot(now).rate.get()));
    assert_eq!([rates("alice"), rates("bob")], [[Some(10), Some(20)], [Some(30), None]]);

    let waits = [60, 1000, 1000].map(|bytes| budget(Mode::Shadow, "alice").unwrap().charge_shadow(bytes, now));
    assert_eq!(waits, [None, Some(2 * SECOND), Some(2 * SECOND)]);
    assert_eq!(budget(Mode::Enforce, "alice").unwrap().get_snapshot(now).available, 10);
}

fn matches_by_backtracking(pattern: &[u8], name: &[u8]) -> bool {
    match pattern {
        [] => name.is_empty(),
        [b'*', rest @ ..] => (0..=name.len()).any(|skipped| matches_by_backtracking(rest, &name[skipped..])),
        [first, rest @ ..] => name.first() == Some(first) && matches_by_backtracking(rest, &name[1..]),
    }
}

proptest! {
    #![proptest_config(create_proptest_config())]

    #[test]
    fn wildcard_matches_any_substring(pattern in r"[ab*]{0,3}\*[ab*]{0,3}", name in "[ab]{0,6}") {
        prop_assert_eq!(Pattern::parse(&pattern).unwrap().matches(name.as_bytes()), matches_by_backtracking(pattern.as_bytes(), name.as_bytes()));
    }

    #[test]
    fn index_matches_linear_search(
        changes in prop::collection::vec((NAME_REGEX, NAME_REGEX, any::<bool>()), 0..40),
        user in "[ab]{0,3}",
        client_id in "[ab]{0,3}",
    ) {
        let (quotas, mut rules) = (Quotas::new([], SECOND), std::collections::BTreeMap::new());
        let is_match = |text: &str, name: &str| {
            matches!(text, "" | "<default>") || matches_by_backtracking(text.as_bytes(), name.as_bytes())
        };
        for (user_text, client_id_text, is_set) in changes {
            let rule = parse_rule(&user_text, &client_id_text, 1);
            let change = crate::Change::new(rule.entity.clone(), rule.key, is_set.then_some(1.0));
            quotas.apply_changes([change], get_start_time());
            rules.insert(rule.entity, is_set && is_match(&user_text, &user) && is_match(&client_id_text, &client_id));
        }
        let mut expected: Vec<_> = rules.iter().filter_map(|(entity, is_match)| is_match.then_some(entity)).collect();
        expected.sort_by_key(|entity| entity.get_precedence());
        let subject = QuotaSubject::Client { user: &user, client_id: client_id.as_bytes() };
        let found = quotas.find_matching_rules(Key::ProducerByteRate, Mode::Enforce, subject);
        prop_assert_eq!(Vec::from_iter(found.iter().map(|rule| &rule.entity)), expected);
    }
}

const NAME_REGEX: &str = "[ab*]{0,3}|<default>";

/// Each rule is a user, a client.id, a key and its flag. An empty name is absent.
fn create_flag_quotas(rules: &[(&str, &str, Key, bool)]) -> Quotas {
    let parse_name = |name: &str| name.parse().unwrap_or(Name::Absent);
    let rules = rules.iter().map(|&(user, client_id, key, flag)| Rule {
        key,
        ..create_rule(parse_name(user), parse_name(client_id), flag.into())
    });
    Quotas::new(rules, SECOND)
}

#[test]
fn block_yields_only_to_more_specific_exception_or_suspension() {
    use Key::{Blocked, Exempt, Suspended};
    // The rules, and whether they block alice's "app", and "app" of every user.
    let cases: [(&[_], _); 9] = [
        (&[("", "app", Blocked, true)], (true, true)),
        (&[("alice", "", Blocked, true)], (true, false)),
        (&[("", "app", Blocked, true), ("", "app", Exempt, true)], (true, true)),
        (&[("", "app", Blocked, true), ("", "a*", Exempt, true)], (true, true)),
        (&[("", "app", Blocked, true), ("bob", "", Exempt, true)], (true, false)),
        (&[("", "app", Blocked, true), ("alice", "", Exempt, true)], (false, false)),
        (&[("", "app", Blocked, true), ("", "", Suspended, true)], (false, false)),
        (&[("", "<default>", Blocked, true), ("", "app", Blocked, false)], (false, false)),
        (&[("<default>", "", Blocked, true), ("bob", "", Blocked, false)], (true, false)),
    ];
    for (rules, expected) in cases {
        let (quotas, subject) = (create_flag_quotas(rules), QuotaSubject::Client { user: "alice", client_id: b"app" });
        let for_alice = quotas.find_blocking_rule(Mode::Enforce, subject);
        let for_all = quotas.find_blocking_rule_for_all_users(Mode::Enforce, b"app");
        assert_eq!((for_alice.is_some(), for_all.is_some()), expected, "{rules:?}");
    }
}

#[test]
fn block_generation_changes_only_with_flags() {
    let quotas = create_flag_quotas(&[("", "app", Key::Blocked, true)]);
    let apply_change = |key, value| {
        let entity = Entity { client_id: Name::Exact("app".into()), ..Entity::default() };
        quotas.apply_changes([crate::Change::new(entity, key, value)], get_start_time());
        quotas.block_generation()
    };
    let first = quotas.block_generation();
    assert!(first.is_some() && apply_change(Key::ProducerByteRate, Some(1.0)) == first);
    assert!(apply_change(Key::Exempt, Some(1.0)) > first);
    assert!(apply_change(Key::Blocked, None).is_none() && !quotas.has_connection_rules());
}
