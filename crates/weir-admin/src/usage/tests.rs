use std::time::Duration;

use axum::extract::Query;
use axum::http::StatusCode;
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};
use weir_meter::{OVERFLOW_NAME, Subject, UNIDENTIFIED_USER, UsageTable, UsageTotals};
use weir_quota::{Entity, Quotas, Tenant, Tenants};

use super::cost::{CostError, Prices};
use super::series::plan_steps;
use super::*;

const GIB: u64 = 1 << 30;
const DAY: i64 = 24 * 3600;

/// The user, the client.id, the recorded tenant, and the produced bytes, fetched bytes and requests.
type Sample<'a> = (&'a str, &'a str, &'a str, [u64; 3]);

/// Today, alice and bob are in `payments`, and the client ids `search-*` in `search`.
const SAMPLES: [Sample; 5] = [
    ("alice", "orders", "", [6 * GIB, 0, 10]),
    ("alice", "orders", "payments", [GIB, GIB, 10]),
    ("bob", "refunds", "search", [0, 3 * GIB, 10]),
    ("carol", "search-1", "search", [4 * GIB, 0, 10]),
    ("dave", "poller", "", [0, GIB, 60]),
];

fn build_tenants(members: &[(&str, Option<&str>, Option<&str>)]) -> Tenants {
    let list = members.iter().map(|(name, user, client_id)| Tenant {
        name: name.to_string(),
        members: vec![Entity::from_config_strings([*user, *client_id, None, None]).unwrap()],
        guarantee: [None; 2],
        ceiling: [None; 2],
        weight: None,
    });
    Tenants { list: list.collect(), ..Tenants::default() }
}

fn parse_query(text: &str) -> Result<UsageQuery, String> {
    let uri = format!("/?{text}").parse().unwrap();
    Query::try_from_uri(&uri).map(|Query(query)| query).map_err(|error| error.body_text())
}

fn build_report(samples: &[Sample], query: &str, caller_tenant: Option<&str>) -> (Vec<UsageRow>, UsageBreakdown) {
    let (mut table, query) = (UsageTable::default(), &parse_query(query).unwrap());
    for (user, client_id, tenant, [produce_bytes, fetch_bytes, requests]) in samples.iter().copied() {
        let usage = UsageTotals { produce_bytes, fetch_bytes, requests, ..UsageTotals::default() };
        table.add_usage(Subject::from_client(user, client_id, tenant), usage);
        table.add_usage(Subject::Topic("events"), usage);
    }
    let members =
        [("payments", Some("alice"), None), ("payments", Some("bob"), None), ("search", None, Some("search-*"))];
    let resolver = &TenantResolver::new(build_tenants(&members), query.attribution.unwrap_or_default());
    let scope = caller_tenant.map(|tenant| TenantScope { resolver, tenant });
    let view = UsageView { query, quotas: &Quotas::new([], Duration::ZERO), resolver, scope: scope.as_ref() };
    view.group_usage(&table).unwrap()
}

/// Formats each row as `name/subgroup=GiB`.
fn format_rows(rows: &[UsageRow]) -> String {
    let format_row = |row: &UsageRow| {
        let subgroup = row.subgroup.as_ref().map_or_default(|name| format!("/{name}"));
        format!("{}{subgroup}={}", row.name, (row.produce_bytes + row.fetch_bytes) / GIB)
    };
    Vec::from_iter(rows.iter().map(format_row)).join(" ")
}

fn to_cents(row: &UsageRow) -> u64 {
    (row.cost.unwrap() * 100.0).round() as u64
}

#[test]
fn attribution_moves_usage_and_reports_it() {
    for (attribution, expected_rows, expected_note) in [
        ("recorded", "=7 search=7 payments=2", None),
        ("backfill", "payments=8 search=7 =1", Some("37.5% of these bytes and 10.0% of these requests")),
        ("current", "payments=11 search=4 =1", Some("56.2% of these bytes and 20.0% of these requests")),
    ] {
        let (rows, breakdown) = build_report(&SAMPLES, &format!("by=tenant&attribution={attribution}"), None);
        assert_eq!(format_rows(&rows), expected_rows);
        assert_eq!(breakdown.notes.first().map(|note| note.split(" were").next().unwrap()), expected_note);
    }
    assert_eq!(format_rows(&build_report(&SAMPLES, "by=tenant", None).0), "=7 search=7 payments=2");
    assert!(build_report(&SAMPLES, "by=user&attribution=current", None).1.notes.is_empty());
}

#[test]
fn aggregates_are_reattributed_only_by_user() {
    let members = [("roles", Some("arn:*:assumed-role/Orders/*"), None), ("everyone", None, Some("*"))];
    let resolver = TenantResolver::new(build_tenants(&members), Attribution::Current);
    for (user, client_id, expected) in [
        ("alice", "app", "everyone"),
        ("arn:aws:sts::1:assumed-role/Orders/", OVERFLOW_NAME, "roles"),
        ("alice", OVERFLOW_NAME, "recorded"),
        (OVERFLOW_NAME, OVERFLOW_NAME, "recorded"),
        (UNIDENTIFIED_USER, "10.0.0.1", "recorded"),
    ] {
        assert_eq!(resolver.resolve_tenant(Subject::from_client(user, client_id, "recorded")), expected, "{user}");
    }
}

#[test]
fn limit_keeps_largest_rows_and_complete_sums() {
    let (rows, breakdown) = build_report(&SAMPLES, "by=tenant,user", None);
    assert_eq!(format_rows(&rows), "/alice=6 /dave=1 search/carol=4 search/bob=3 payments/alice=2");
    assert_eq!((format_rows(&breakdown.subtotals), breakdown.omitted_rows), ("=7 search=7 payments=2".into(), 0));
    let (rows, breakdown) = build_report(&SAMPLES, "by=tenant,user&limit=2", None);
    assert_eq!(format_rows(&rows), "/alice=6 search/carol=4");
    assert_eq!((format_rows(&breakdown.subtotals), breakdown.omitted_rows), ("=7 search=7".into(), 3));
    assert_eq!(breakdown.total.requests, 100);
}

#[test]
fn filters_select_rows_or_report_no_match() {
    let sessions = ["Orders/1", "Orders/2", "Orders2/1"].map(|name| format!("arn:aws:sts::1:assumed-role/{name}"));
    let samples = [&SAMPLES[..], &sessions.each_ref().map(|user| (&**user, "app", "roles", [GIB, 0, 1]))].concat();
    for (query, expected) in [
        ("tenant=search", "carol=4 bob=3"),
        ("tenant=%3Cnone%3E", "alice=6 dave=1"),
        ("tenant=&user=dave&by=client-id", "poller=1"),
        ("client_id=orders&by=tenant", "=6 payments=2"),
        ("user=arn:aws:sts::1:assumed-role/Orders/*&by=client_id", "app=2"),
    ] {
        let (rows, breakdown) = build_report(&samples, query, None);
        assert_eq!((format_rows(&rows), breakdown.notes.len()), (expected.into(), 0));
    }
    let (rows, breakdown) = build_report(&samples, "tenant=search&user=a*&bill=10", None);
    assert!(rows.is_empty() && breakdown.notes[0].contains("matches tenant \"search\" and user \"a*\""));
}

#[test]
fn request_price_charges_for_requests() {
    let get_cost = |query| build_report(&SAMPLES, query, None).0.iter().find(|row| row.name == "dave").unwrap().cost;
    assert_eq!(get_cost("bill=160"), Some(10.0));
    assert_eq!(get_cost("bill=160&request_price=1"), Some(96.0));
    assert_eq!(get_cost("fetch_price=2&request_price=50000"), Some(5.0));
}

#[test]
fn bill_is_apportioned_by_price_to_cents() {
    let compute_costs = |prices: Prices, gibibytes: &[[u64; 2]]| {
        let build_row = |[produce, fetch]: &[u64; 2]| UsageRow {
            produce_bytes: produce * GIB,
            fetch_bytes: fetch * GIB,
            ..UsageRow::default()
        };
        let mut rows: Vec<_> = gibibytes.iter().map(build_row).collect();
        prices.assign_costs(&mut rows).map(|()| Vec::from_iter(rows.iter().filter_map(|row| row.cost)))
    };
    let bill = Prices { bill: Some(100.0), ..Prices::default() };
    assert_eq!(compute_costs(bill, &[[1, 0], [0, 1], [1, 0], [0, 0]]), Ok(vec![33.34, 33.33, 33.33, 0.0]));
    assert_eq!(compute_costs(bill, &[]), Err(CostError::NothingToBill));
    let prices = Prices { produce_price: Some(0.3), fetch_price: Some(0.1), ..Prices::default() };
    assert_eq!(compute_costs(Prices { bill: Some(100.0), ..prices }, &[[1, 0], [0, 1]]), Ok(vec![75.0, 25.0]));
    assert_eq!(compute_costs(prices, &[[10, 5]]), Ok(vec![3.5]));
}

proptest! {
    #![proptest_config(Config { cases: 100, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() })]

    #[test]
    fn tenant_part_is_independent_of_grouping_and_filters(
        rows in vec(([0..4usize, 0..4, 0..4], [0..1000u64, 0..1 << 50, 1..9]), 1..30),
        cents in prop_oneof![0..100u64, 0..1_000_000_000_000_000u64],
    ) {
        let names = ["", "a", "b", "c"];
        let samples = Vec::from_iter(rows.iter().map(|([user, client_id, tenant], counts)| (names[*user], names[*client_id], names[*tenant], *counts)));
        let prices = format!("bill={:.2}&produce_price=0.3&request_price=0.7", cents as f64 / 100.0);
        let get_rows = |query: &str| build_report(&samples, &format!("{prices}&{query}"), None).0;
        for by in ["user", "client_id", "topic", "tenant", "client_id,user", "user,tenant"] {
            prop_assert_eq!(get_rows(&format!("by={by}")).iter().map(to_cents).sum::<u64>(), cents);
        }
        let (by_tenant, by_user) = (get_rows("by=tenant"), get_rows("by=user"));
        prop_assert_eq!(&build_report(&samples, &format!("{prices}&by=tenant,user"), None).1.subtotals, &by_tenant);
        for row in by_tenant {
            for by in ["tenant", "user", "client_id,user", "user,tenant"] {
                let rows = get_rows(&format!("by={by}&tenant={}", row.name));
                prop_assert_eq!(rows.iter().map(to_cents).sum::<u64>(), to_cents(&row));
            }
        }
        for row in by_user {
            prop_assert_eq!(get_rows(&format!("user={}", row.name)), [row]);
        }
    }
}

#[test]
fn tenant_report_is_independent_of_other_usage() {
    for query in ["by=tenant,user&fetch_price=1", "by=client_id&limit=1", "user=carol", "uncovered=true"] {
        let query = format!("{query}&attribution=backfill");
        let [all, own] = [&SAMPLES[..], &SAMPLES[..2]].map(|samples| build_report(samples, &query, Some("payments")));
        assert_eq!(format!("{all:?}"), format!("{own:?}"));
    }
    assert_eq!(format_rows(&build_report(&SAMPLES, "attribution=backfill", Some("payments")).0), "alice=8");
    for undefined_tenant in ["", "removed"] {
        let samples = [("erin", "app", undefined_tenant, [GIB, 0, 1])];
        assert_eq!(build_report(&samples, "", Some(undefined_tenant)).0, []);
    }
}

#[test]
fn invalid_queries_are_refused() {
    for by in ["", "users", "user,user", "tenant,topic", "tenant,user,client_id"] {
        assert!(parse_query(&format!("by={by}")).is_err(), "{by}");
    }
    let get_status =
        |query, tenant| parse_query(query).unwrap().validate_parameters(tenant).err().map(|(status, _)| status);
    for query in ["by=topic&user=a", "points=0", "points=1001", "top=21", "bill=NaN", "request_price=-1", "bill=inf"] {
        assert_eq!(get_status(query, None), Some(StatusCode::BAD_REQUEST), "{query}");
    }
    for query in ["by=topic", "bill=1", "attribution=current", "tenant=search", "tenant="] {
        assert_eq!(
            [None, Some("payments")].map(|tenant| get_status(query, tenant)),
            [None, Some(StatusCode::FORBIDDEN)]
        );
    }
}

#[test]
fn step_covers_span_at_stored_resolution() {
    for (span, resolution, max_step_count, expected) in [
        (1003..1061, 5, 48, (1000, 5, 13)),
        (1003..1003, 5, 1, (1000, 5, 1)),
        (70..3600, 60, 48, (0, 120, 30)),
        (4000..DAY, 3600, 1000, (3600, 3600, 23)),
        (DAY + 9..91 * DAY, DAY, 90, (DAY, DAY, 90)),
        (DAY + 9..91 * DAY, DAY, 48, (DAY, 2 * DAY, 45)),
        (DAY - 1..DAY + 1, 5, 1, (0, 2 * DAY, 1)),
    ] {
        let layout = plan_steps(&span, resolution, max_step_count, 1);
        assert_eq!((layout.start, layout.step_seconds, layout.step_count), expected, "{span:?}");
    }
}
