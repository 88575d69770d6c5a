use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::json;
use weir_meter::Meter;
use weir_quota::{Change, Direction, Entity, Key, Mode, QuotaSubject, Quotas, Tenant};
use weir_store::MemberRecord;

use super::brokers::BrokerSnapshot;
use super::limits::{BudgetRate, LimitSnapshot};
use super::members::ProxyHealth;
use super::selection::Selection;
use super::snapshot::MAX_PUBLISHED_ENTRIES;
use super::view::{Absence, FleetReadError, Member};
use super::*;

const RULE: &str = "the rule";
const LIMIT: f64 = 1000.0;

fn build_flow(client_id: &str, tenant: &str, byte_rate: f32) -> FlowStatus {
    let [user, client_id, tenant, direction] = ["user", client_id, tenant, "produce"].map(String::from);
    FlowStatus { user, client_id, tenant, direction, byte_rate, proxy_count: 1, ..FlowStatus::default() }
}

fn build_throttled_flow(client_id: &str, tenant: &str, byte_rate: f32) -> FlowStatus {
    let cause = Some(ThrottleCause { kind: LimitKind::ClientRule, key: Key::ProducerByteRate.name().into() });
    FlowStatus { throttled: 0.9, throttled_by: Some(RULE.into()), cause, ..build_flow(client_id, tenant, byte_rate) }
}

/// `budgets` are ids with rates. The proxy has half of the limit.
fn build_limit(budgets: &[(&str, f64)]) -> LimitSnapshot {
    let allowed = LIMIT / 2.0;
    LimitSnapshot {
        rule: RULE.into(),
        target: LimitTarget::default(),
        key: Key::ProducerByteRate.name().into(),
        is_shadow: false,
        value: LIMIT,
        budgets: budgets.iter().map(|&(id, rate)| BudgetRate { id: id.into(), rate, allowed }).collect(),
        omitted_budget_count: 0,
        omitted_rate: 0.0,
        history: vec![[budgets[0].1 as f32, allowed as f32]; 2],
    }
}

fn build_broker(name: &str) -> BrokerSnapshot {
    let (latency_seconds, stall_seconds) = (Some(0.002), None);
    BrokerSnapshot { name: name.into(), latency_seconds, stall_seconds, is_failing: false, is_responding: true }
}

fn build_snapshot(clients: impl IntoIterator<Item = FlowStatus>) -> Snapshot {
    Snapshot { clients: clients.into_iter().collect(), brokers: vec![build_broker("1")], ..Snapshot::default() }
}

/// The members are named `proxy-0`, `proxy-1` and so on. Each snapshot is encoded and decoded.
fn build_view(snapshots: impl IntoIterator<Item = Snapshot>) -> FleetView {
    let build_member = |(index, snapshot): (usize, Snapshot)| Member {
        record: MemberRecord { id: index.to_string(), name: format!("proxy-{index}"), ..MemberRecord::default() },
        is_self: index == 0,
        is_hidden: false,
        report: Ok(Arc::new(Snapshot::from_bytes(&snapshot.into_bytes(), &mut { usize::MAX }).unwrap())),
    };
    FleetView {
        members: snapshots.into_iter().enumerate().map(build_member).collect(),
        is_fleet: true,
        ..FleetView::default()
    }
}

fn search_view(view: &FleetView, text: &str) -> Status {
    build_status(view, &ClusterState::default(), &Search::new(text), 50)
}

fn list_states(status: &Status) -> Vec<State> {
    status.verdicts.iter().map(|verdict| verdict.state).collect()
}

#[test]
fn client_is_throttled_if_any_proxy_throttles_it_and_counts_once() {
    let fetch_flow = FlowStatus { direction: "fetch".into(), ..build_throttled_flow("app", "", 5.0) };
    let view = build_view([
        build_snapshot([build_flow("app", "", 200.0), build_flow("quiet", "", 1.0)]),
        build_snapshot([build_throttled_flow("app", "", 800.0), fetch_flow]),
    ]);
    let status = search_view(&view, "app");
    assert_eq!(status.verdicts[0].text, "Quotas are throttling 1 client.");
    let flow = &status.clients[0];
    assert_eq!((flow.byte_rate, flow.throttled, flow.proxy_count, status.produce_rate), (1000.0, 0.9, 2, 1001.0));
    assert_eq!(list_states(&search_view(&view.select_member("proxy-0").unwrap(), "app")), [State::Ok; 3]);
}

#[test]
fn budgets_are_summed_by_id_and_compared_with_the_whole_limit() {
    let view = build_view(
        [[("a", 450.0), ("b", 400.0)], [("c", 480.0), ("b", 420.0)]]
            .map(|budgets| Snapshot { limits: vec![build_limit(&budgets)], ..Snapshot::default() }),
    );
    let limit = &search_view(&view, "").limits[0];
    assert_eq!(
        (limit.rate, limit.allowed, limit.headroom, limit.total_rate, limit.budgets),
        (820.0, LIMIT, 180.0, 1750.0, 3)
    );
    assert_eq!(Vec::from_iter(limit.history.iter().map(|pair| pair.map(f32::round))), [[820.0, 1000.0]; 2]);
    let limit = &search_view(&view.select_member("1").unwrap(), "").limits[0];
    assert_eq!((limit.rate, limit.allowed), (480.0, LIMIT / 2.0));
}

#[test]
fn fleet_history_has_only_the_samples_that_every_proxy_publishes() {
    let snapshot = Snapshot {
        limits: vec![LimitSnapshot { history: vec![[64.0; 2]; 120], ..build_limit(&[("a", 64.0)]) }],
        ..Snapshot::default()
    };
    let mut view = build_view([snapshot.clone(), snapshot.clone()]);
    view.members[0].report = Ok(snapshot.into());
    assert_eq!(search_view(&view, "").limits[0].history, [[128.0, LIMIT as f32]; history::MAX_SAMPLES]);
}

#[test]
fn limit_has_one_entry_while_proxies_have_different_values() {
    let target = LimitTarget { client_id: Some("app".into()), ..LimitTarget::default() };
    let old_limit = LimitSnapshot { target, ..build_limit(&[("a", 400.0)]) };
    let new_limit = LimitSnapshot { rule: "the raised rule".into(), value: 2.0 * LIMIT, ..old_limit.clone() };
    let view = build_view([
        Snapshot { limits: vec![new_limit], ..Snapshot::default() },
        Snapshot { limits: vec![old_limit], ..build_snapshot([build_throttled_flow("app", "", 400.0)]) },
    ]);
    let limits = search_view(&view, "").limits.into_iter().map(|limit| (limit.rate, limit.allowed, limit.clients));
    assert_eq!(Vec::from_iter(limits), [(800.0, 2.0 * LIMIT, 1)]);
}

#[test]
fn long_name_finds_only_its_own_client() {
    let (meter, quotas) = (Meter::default(), Quotas::new([], Duration::ZERO));
    let names = ["1", "2"].map(|suffix| "Name".repeat(100) + suffix);
    names
        .iter()
        .for_each(|name| meter.get_client_recorder(Direction::Produce, "user", name.as_bytes(), "").add_bytes(1));
    meter.update_rates(&quotas, Instant::now());
    let view = build_view([Snapshot::from_meter(&meter, &quotas)]);
    let selected_view =
        Selection { client_id: Some(&names[0]), ..Selection::default() }.restrict_view(view.clone(), &quotas);
    let statuses = [search_view(&view, ""), search_view(&view, &names[0]), search_view(&selected_view, "")];
    assert_eq!(statuses.map(|status| status.clients.len()), [2, 1, 1]);
}

#[test]
fn search_finds_topics_and_ignores_case_and_surrounding_whitespace() {
    let flow = FlowStatus { topics: vec!["clicks".into()], ..build_throttled_flow("Loader", "web", 1.0) };
    let view = build_view([build_snapshot([flow, build_flow("quiet", "", 1.0)])]);
    for (text, expected) in [
        ("loader ", State::Slowing),
        ("\u{a0}CLICKS\n", State::Slowing),
        ("web", State::Slowing),
        ("quiet", State::Ok),
        ("lodaer", State::Unknown),
    ] {
        assert_eq!(search_view(&view, text).verdicts[0].state, expected, "{text:?}");
    }
}

#[test]
fn topic_search_is_unknown_if_a_throttled_client_has_unlisted_topics() {
    let quiet_flow = FlowStatus { topics: vec!["clicks".into()], ..build_flow("quiet", "", 1.0) };
    let throttled_flow = FlowStatus { has_more_topics: true, ..build_throttled_flow("mirror", "", 1.0) };
    let topics = vec![FlowStatus { topic: Some("clicks".into()), ..FlowStatus::default() }];
    let view = build_view([Snapshot { topics, ..build_snapshot([quiet_flow, throttled_flow]) }]);
    assert_eq!(["clicks", "quiet"].map(|text| search_view(&view, text).verdicts[0].state), [State::Unknown, State::Ok]);
}

#[test]
fn no_diagnosis_is_ok_while_a_proxy_is_missing() {
    let complete_view = build_view([(); 2].map(|()| build_snapshot([build_flow("app", "", 1.0)])));
    assert_eq!(list_states(&search_view(&complete_view, "")), [State::Ok; 3]);
    let changes: [fn(&mut FleetView); 6] = [
        |view| view.members[1].report = Err(Absence::Stale(Duration::from_secs(9))),
        |view| view.members[1].report = Err(Absence::Unpublished),
        |view| view.members[1].report = Err(Absence::Unreadable),
        |view| view.unlisted_count = 1,
        |view| view.fleet_error = Some(FleetReadError::StoreUnavailable),
        |view| view.fleet_error = Some(FleetReadError::PermissionDenied),
    ];
    for change in changes {
        let mut view = complete_view.clone();
        change(&mut view);
        let status = search_view(&view, "");
        assert_eq!((list_states(&status), status.notices[0].state), (vec![State::Unknown; 3], State::Unknown));
    }
}

#[test]
fn problems_name_their_proxies() {
    let health = ProxyHealth {
        are_quotas_suspended: true,
        is_config_refused: true,
        is_at_connection_limit: true,
        ..ProxyHealth::default()
    };
    let brokers = vec![build_broker("1"), BrokerSnapshot { stall_seconds: Some(4.0), ..build_broker("2") }];
    let status =
        search_view(&build_view([build_snapshot([]), Snapshot { health, brokers, ..Snapshot::default() }]), "");
    assert_eq!(list_states(&status), [State::Warning, State::Slowing, State::Slowing]);
    let texts =
        status.verdicts.iter().map(|verdict| &*verdict.text).chain(status.notices.iter().map(|notice| &*notice.text));
    let expected = [
        "Quotas are suspended on proxy proxy-1.",
        "Connections are being rejected at the connection limit on proxy proxy-1.",
        "Broker 2 has not responded for 4 s on proxy proxy-1.",
        "Quotas are suspended on proxy proxy-1.",
        "The config file was refused, so the previous one is in use on proxy proxy-1.",
    ];
    assert_eq!(Vec::from_iter(texts), expected);
    assert_eq!(Vec::from_iter(status.members.iter().map(|member| member.state)), [State::Slowing, State::Ok]);
}

#[test]
fn broker_without_recent_responses_is_unknown() {
    let brokers = vec![BrokerSnapshot { is_responding: false, latency_seconds: None, ..build_broker("1") }];
    assert_eq!(
        search_view(&build_view([Snapshot { brokers, ..Snapshot::default() }]), "").verdicts[2].state,
        State::Unknown
    );
}

#[test]
fn tenant_selection_shows_nothing_of_other_tenants() {
    let to_entity = |client_id| Entity::from_config_strings([None, Some(client_id), None, None]).unwrap();
    let list = [("mine", "own-*"), ("secret-team", "secret-*")].map(|(name, member)| Tenant {
        name: name.into(),
        members: vec![to_entity(member)],
        guarantee: [None; 2],
        ceiling: [None; 2],
        weight: None,
    });
    let tenants = Tenants { list: list.into(), ..Tenants::default() };
    let rule = Change::new(to_entity("<default>"), Key::ProducerByteRate, Some(LIMIT)).to_rule();
    let quotas = Quotas::new(rule, Duration::from_secs(1)).with_tenants(tenants.clone());
    let [own_id, other_id] = [b"own-app".as_slice(), b"secret-app"].map(|client_id| {
        quotas.list_budgets(Mode::Enforce, QuotaSubject::Client { user: "user", client_id })[0].0.to_string()
    });
    let other_flow = build_throttled_flow("secret-app", "secret-team", 477.0);
    let other_client = json!({
        "user": "user", "client_id": "secret-app", "tenant": "secret-team",
        "load": 0.9, "request_rate": 477.0, "wait_seconds": 0.1, "is_slowed": true,
    });
    let overload = json!({
        "broker": "1", "is_enforced": true, "is_backing_off": false, "waiting_requests": 477,
        "clients": [other_client], "more_slowed_clients": 477,
    });
    let shared_snapshot = Snapshot {
        connection_count: 477,
        limits: vec![build_limit(&[(&other_id, 477.0), (&own_id, 100.0)])],
        topics: vec![FlowStatus { topic: Some("secret-topic".into()), ..FlowStatus::default() }],
        load: vec![ClientLoad {
            client_id: "secret-app".into(),
            tenant: "secret-team".into(),
            ..ClientLoad::default()
        }],
        overloads: vec![serde_json::from_value(overload).unwrap()],
        ..build_snapshot([build_flow("own-app", "mine", 100.0), other_flow.clone()])
    };
    let health = ProxyHealth { is_config_refused: true, ..ProxyHealth::default() };
    let mut view = build_view([shared_snapshot, Snapshot { health, ..build_snapshot([other_flow]) }]);
    view.members[1].record.name = "secret-sidecar".into();

    let selection = Selection { tenant: Some("mine"), ..Selection::default() };
    let (view, mut cluster) =
        (selection.restrict_view(view, &quotas), ClusterState { tenants, ..ClusterState::default() });
    selection.restrict_cluster_state(&mut cluster);
    let status = build_status(&view, &cluster, &Search::default(), 50);
    let text = serde_json::to_string(&status).unwrap();
    assert!(!text.contains("secret") && !text.contains("477"), "{text}");
    assert_eq!((status.produce_rate, status.tenants[0].produce.rate, status.limits[0].headroom), (100.0, 100.0, 900.0));
    assert!(view.select_member("secret-sidecar").is_none());
}

#[test]
fn published_snapshot_is_bounded_and_keeps_totals_and_throttled_clients() {
    let flows = (0..MAX_PUBLISHED_ENTRIES + 10).map(|index| build_flow(&format!("app-{index}"), "", 2.0));
    let view = build_view([build_snapshot(flows.chain([build_throttled_flow("tiny", "", 1.0)]))]);
    let status = search_view(&view, "");
    assert_eq!(status.clients.len() + status.more_clients, MAX_PUBLISHED_ENTRIES + 1);
    assert_eq!(
        (status.produce_rate, &*status.clients[0].client_id),
        (2.0 * (MAX_PUBLISHED_ENTRIES + 10) as f32 + 1.0, "tiny")
    );
    assert_eq!(search_view(&view, "app-1").verdicts[0].state, State::Unknown);
}

#[test]
fn invalid_or_oversized_snapshot_is_unreadable() {
    let bytes = build_snapshot([build_flow("app", "", 1.0)]).into_bytes();
    assert!(Snapshot::from_bytes(&bytes, &mut (Snapshot::get_decoded_size(&bytes) - 1)).is_none());
    assert!((0..bytes.len()).all(|length| Snapshot::from_bytes(&bytes[..length], &mut 10_000).is_none()));
}

#[test]
fn proxy_diagnosis_tracks_recent_worker_lag() {
    let (meter, quotas, start) = (Meter::default(), Quotas::new([], Duration::ZERO), Instant::now());
    let is_proxy_slow = [0.001, 0.2, 0.001, 0.001, 0.001].into_iter().zip(0..).map(|(lag, second)| {
        meter.health.worker_lag.observe(lag);
        meter.update_rates(&quotas, start + Duration::from_secs(second));
        search_view(&build_view([Snapshot::from_meter(&meter, &quotas)]), "").verdicts[1].is_slowing_clients
    });
    assert_eq!(Vec::from_iter(is_proxy_slow), [false, true, true, true, false]);
}

#[test]
fn status_filters_and_truncates_lists_but_not_totals() {
    let (meter, quotas) = (Meter::default(), Quotas::new([], Duration::ZERO));
    for (client_id, byte_count) in [("orders-api", 100), ("orders-batch", 200), ("clicks", 400)] {
        meter.get_client_recorder(Direction::Produce, "alice", client_id.as_bytes(), "").add_bytes(byte_count);
    }
    meter.update_rates(&quotas, Instant::now());
    let view = build_view([Snapshot::from_meter(&meter, &quotas)]);
    let status = build_status(&view, &ClusterState::default(), &Search::new("ORDERS"), 1);
    let clients = status.clients.iter().map(|client| (client.client_id.as_str(), client.byte_rate.round()));
    assert_eq!(Vec::from_iter(clients), [("orders-batch", 200.0)]);
    assert_eq!((status.more_clients, status.produce_rate.round()), (1, 700.0));
    assert_eq!(status.verdicts[0].text, "No matching client is throttled.");
}
