//! Pins every stored format: data from a released weir must load completely, and new data must have the same format.
//!
//! The files in `fixtures/` hold the output of commit c634616: SQL dumps, `debts.json`, and the write commands that
//! Valkey's `MONITOR` showed, with clock values set to [`TIME_SECONDS`]. `quotas-1.sql` has the schema of commit
//! bde6689. Never regenerate a fixture: a new format needs a new version number and a new fixture.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use rusqlite::Connection;
use rusqlite::types::Value;
use tempfile::TempDir;
use weir_meter::{Meter, PageAccumulator, Subject, UsageSummary, UsageTable, UsageTotals};
use weir_quota::{BucketId, Change, Debt, Demand, Entity, Key, Name, Quotas, Scope};

use crate::database::QuotaDatabase;
use crate::debt_snapshot::DebtSnapshot;
use crate::fake_valkey::{FakeValkey, TIME_SECONDS};
use crate::fleet::{DebtHandoff, FleetPageStore};
use crate::{BoundaryPolicy, ChangeRecord, DebtStore, DemandCounters, FileQuotas, FleetStore, RuleStore, UsageHistory};

const QUOTAS_SCHEMA_1: &str = include_str!("../fixtures/quotas-1.sql");
const QUOTAS_SCHEMA_2: &str = include_str!("../fixtures/quotas-2.sql");
const USAGE_SCHEMA_1: &str = include_str!("../fixtures/usage-1.sql");
const DEBTS_JSON: &str = include_str!("../fixtures/debts-1.json");
pub const VALKEY_QUOTAS: &str = include_str!("../fixtures/valkey-v1-quotas.tsv");
const VALKEY_DEBTS: &str = include_str!("../fixtures/valkey-v1-debts.tsv");
const VALKEY_DEMAND: &str = include_str!("../fixtures/valkey-v1-demand.tsv");
const VALKEY_USAGE: &str = include_str!("../fixtures/valkey-v1-usage.tsv");
const WINDOW: Duration = Duration::from_secs(1);

#[test]
fn quotas_schema_1_migrates_without_loss() {
    let dir = create_database("quotas.db", QUOTAS_SCHEMA_1);
    let database = QuotaDatabase::open_in_directory(dir.path(), false).unwrap();
    let mut expected = build_records();
    expected.iter_mut().for_each(|record| record.change.scope = None);
    expected[1].change.entity.client_id = Name::Exact("team".into());
    expected[3].change.entity = Entity { user: Name::Exact("bob".into()), ..Entity::default() };
    assert_eq!(database.read_live_records().unwrap(), expected[..3]);
    let history: Vec<_> = expected.into_iter().rev().map(|record| ChangeRecord { version: 0, ..record }).collect();
    assert_eq!(database.read_history(0..=9).unwrap(), history);

    let released_dir = create_database("quotas.db", QUOTAS_SCHEMA_2);
    assert_eq!(read_schema(&dir, "quotas.db"), read_schema(&released_dir, "quotas.db"));
}

#[test]
fn quotas_schema_2_loads_without_loss() {
    let dir = create_database("quotas.db", QUOTAS_SCHEMA_2);
    let database = QuotaDatabase::open_in_directory(dir.path(), true).unwrap();
    assert_eq!(database.read_live_records().unwrap(), build_records());
    assert!(database.read_history(0..=9).unwrap().into_iter().rev().eq(build_records()));
}

#[test]
fn new_quotas_database_matches_schema_2() {
    let (dir, released_dir) = (tempfile::tempdir().unwrap(), create_database("quotas.db", QUOTAS_SCHEMA_2));
    QuotaDatabase::open_in_directory(dir.path(), true).unwrap().write_records(&build_records()).unwrap();
    assert_eq!(read_schema(&dir, "quotas.db"), read_schema(&released_dir, "quotas.db"));
    for query in ["SELECT * FROM quota", "SELECT * FROM history"] {
        assert_eq!(query_rows(&dir, "quotas.db", query), query_rows(&released_dir, "quotas.db", query));
    }
    assert_owner_only(&dir, "quotas.db");
}

#[test]
fn usage_schema_1_loads_without_loss() {
    let dir = create_database("usage.db", USAGE_SCHEMA_1);
    assert_fixture_usage(&open_usage_history(&dir, None, &Arc::default()));
}

#[test]
fn new_usage_database_matches_schema_1() {
    let (dir, meter) = (tempfile::tempdir().unwrap(), Arc::<Meter>::default());
    let released_dir = create_database("usage.db", USAGE_SCHEMA_1);
    meter.get_topic_recorder(weir_quota::Direction::Produce, b"orders").add_bytes(1);
    open_usage_history(&dir, None, &meter).flush_at_shutdown();
    assert_eq!(read_schema(&dir, "usage.db"), read_schema(&released_dir, "usage.db"));
    let query = "SELECT length(id) FROM writer, page WHERE name GLOB '[0-9]*-[0-9]*-[0-9]*'";
    assert_eq!(query_rows(&dir, "usage.db", query), [[Value::Integer(32)]]);
    assert_owner_only(&dir, "usage.db");
}

/// postcard encodes fields by position, so this fails if `Subject`, `UsageTotals` or `RateHistogram` is reordered.
/// A page starts with exactly what the release wrote, and the release ignores the activity section after that.
#[test]
fn usage_page_bytes_match_format_1() {
    let slot_pages = [1, 2].map(|factor| build_usage_table(factor).into_page());
    let mut summary = UsageSummary::for_page();
    summary.add_page(0..5, &slot_pages[0]).and_then(|()| summary.add_page(5..10, &slot_pages[1])).unwrap();
    let released_rows =
        query_rows(&create_database("usage.db", USAGE_SCHEMA_1), "usage.db", "SELECT content FROM page");
    let pages: Vec<_> = slot_pages.into_iter().chain([summary.into_page()]).collect();
    assert_eq!(released_rows.len(), pages.len());
    for (row, page) in released_rows.iter().zip(pages) {
        assert!(matches!(&row[..], [Value::Blob(released)] if page.starts_with(released)), "{row:?} and {page:?}");
    }
}

#[test]
fn debts_file_matches_format_1() {
    let snapshot = DebtSnapshot::new(&[build_debt()], Timestamp::from_millisecond(1_799_359_226_609).unwrap());
    assert_eq!(serde_json::to_string(&snapshot).unwrap(), DEBTS_JSON);

    // With the timestamp in the future, no debt has been repaid, whatever the current date.
    let (dir, quotas) = (tempfile::tempdir().unwrap(), Arc::new(Quotas::new([], WINDOW)));
    let path = dir.path().join("debts.json");
    fs::write(&path, DEBTS_JSON.replace("1799359226609", "9799359226609")).unwrap();
    let store = DebtStore::open_in_directory(dir.path(), &quotas, None);
    assert_fixture_debt(&quotas);

    store.save_all_debts();
    let quotas = Quotas::new([], WINDOW);
    serde_json::from_slice::<DebtSnapshot>(&fs::read(path).unwrap()).unwrap().apply_snapshot(
        &quotas,
        |_, _| false,
        Timestamp::now(),
    );
    assert_fixture_debt(&quotas);
    assert_owner_only(&dir, "debts.json");
}

#[test]
fn valkey_v1_quotas_load_without_loss() {
    let (dir, valkey) = (tempfile::tempdir().unwrap(), FakeValkey::start(VALKEY_QUOTAS));
    let store = open_rule_store(dir.path(), Some(&valkey.fleet));
    store.sync_from_fleet().unwrap();
    assert!(store.read_history(9, Some).unwrap().into_iter().rev().eq(build_records()));
}

#[test]
fn quota_writes_match_valkey_v1() {
    let (dir, valkey) = (create_database("quotas.db", QUOTAS_SCHEMA_2), FakeValkey::start(""));
    open_rule_store(dir.path(), Some(&valkey.fleet)).sync_from_fleet().unwrap();
    // The score is the server's time plus the microseconds since it was read.
    let log = valkey.format_log();
    let score: i64 = log.lines().nth(1).and_then(|line| line.split('\t').nth(2)).unwrap().parse().unwrap();
    assert!((0..10).contains(&(score / 1_000_000 - TIME_SECONDS)), "{score}");
    assert_eq!(log.replace(&score.to_string(), &format!("{TIME_SECONDS}000000")), VALKEY_QUOTAS);
}

#[test]
fn debt_handoff_matches_valkey_v1() {
    let (valkey, quotas) = (FakeValkey::start(VALKEY_DEBTS), Quotas::new([], WINDOW));
    DebtHandoff::new(&valkey.fleet, Timestamp::now()).import_debts(&quotas).unwrap();
    assert_fixture_debt(&quotas);

    let valkey = FakeValkey::start("");
    DebtHandoff::new(&valkey.fleet, Timestamp::now()).publish_snapshot(&[build_debt()]).unwrap();
    assert_eq!(valkey.format_log(), VALKEY_DEBTS);
}

#[test]
fn demand_counters_match_valkey_v1() {
    let (valkey, id) = (FakeValkey::start(""), "0.0".parse().unwrap());
    let exchange_demand = |demand| DemandCounters::new(&valkey.fleet).exchange_demand(&[(id, demand)]).unwrap();
    exchange_demand(Demand { used: 0, saturated: 0, active: 1 });
    assert_eq!(valkey.format_log(), VALKEY_DEMAND);

    let totals = exchange_demand(Demand { used: 500, saturated: 3, active: 4 });
    assert_eq!(totals, [Demand { used: 500, saturated: 3, active: 5 }]);
    assert!(valkey.format_log().contains("\tINCRBY\ti64\t#0\t500\tINCRBY\ti64\t#1\t3\tINCRBY\ti64\t#2\t4\n"));
}

#[test]
fn valkey_v1_usage_loads_without_loss() {
    let (dir, valkey) = (tempfile::tempdir().unwrap(), FakeValkey::start(VALKEY_USAGE));
    assert_fixture_usage(&open_usage_history(&dir, Some(&valkey.fleet), &Arc::default()));
}

#[test]
fn usage_writes_match_valkey_v1() {
    let (dir, valkey) = (create_database("usage.db", USAGE_SCHEMA_1), FakeValkey::start(""));
    open_usage_history(&dir, Some(&valkey.fleet), &Arc::default()).flush_at_shutdown();
    assert!(FleetPageStore::new(&valkey.fleet, "WRITER").try_lock_rollup());
    assert_eq!(valkey.format_log(), format!("{VALKEY_USAGE}SET\tweir:v1:usage-turn\tWRITER\tNX\tEX\t30\n"));
}

/// The records in the quota fixtures: an escaped name, a temporary pattern, an address and a tombstone.
fn build_records() -> Vec<ChangeRecord> {
    let to_exact_name = |name: &str| Name::Exact(name.into());
    let user = Entity { user: to_exact_name("a*"), client_id: Name::Default, ..Entity::default() };
    let pattern = Entity { client_id: Name::from_glob("team-*"), ..Entity::default() };
    let ip = Entity { ip: to_exact_name("10.0.0.1"), ..Entity::default() };
    let topic = Entity { topic: to_exact_name("orders"), ..Entity::default() };
    let rows = [
        (user, Key::ProducerByteRate, Some(1024.0), None, None),
        (pattern, Key::RequestRate, Some(0.5), Some(Scope::Cluster), "2100-01-01T00:00Z".parse().ok()),
        (ip, Key::MaxConnections, Some(7.0), Some(Scope::Broker), None),
        (topic, Key::ConsumerByteRate, None, None, None),
    ];
    let records = rows.into_iter().zip(1_700_000_000..).map(|((entity, key, value, scope, expires_at), second)| {
        let (change, changed_at) = (Change::new(entity, key, value), Timestamp::from_second(second).unwrap());
        let (author, version) = ("alice".into(), second * 1_000_000);
        ChangeRecord { change: Change { scope, ..change }, expires_at, changed_at, author, version, context: None }
    });
    records.collect()
}

/// The usage fixtures have pages with `factor` 1 and 2, and a rollup of the same two pages.
fn build_usage_table(factor: u64) -> UsageTable {
    let mut table = UsageTable::default();
    for (subject, values) in [
        (Subject::Client { user: "alice", client_id: "app", tenant: "payments" }, [5000, 300_000, 7, 90_000]),
        (Subject::Topic("orders"), [4000, 200_000, 3, 0]),
    ] {
        let [produce_bytes, fetch_bytes, requests, throttled_micros] = values.map(|value| value * factor);
        table.add_usage(
            subject,
            UsageTotals { produce_bytes, fetch_bytes, requests, throttled_micros, ..Default::default() },
        );
    }
    table
}

fn build_debt() -> (BucketId, Debt) {
    ("0123456789abcdef0123456789abcdef.2".parse().unwrap(), Debt { amount: 999_800, rate: 100 })
}

#[track_caller]
fn assert_fixture_usage(history: &UsageHistory) {
    let (summary, coverage) = history
        .read_usage(0..i64::MAX, BoundaryPolicy::Excluded, |reader| reader.sum_pages(UsageSummary::with_histograms))
        .unwrap();
    assert_eq!((coverage.span, coverage.unreadable_page_count), (Some(1_700_000_000..1_700_000_110), 0));
    assert_eq!(summary.table, build_usage_table(6));
    let histograms = summary.iter_groups().flat_map(|(_, history)| &history.byte_rates);
    let statistics = histograms.map(|histogram| (histogram.peak(), histogram.count_slots()));
    assert_eq!(statistics.collect::<Vec<_>>(), [(2000, 4), (120_000, 4)]);
}

/// Allows for up to 10 s of repayment while the test runs.
#[track_caller]
fn assert_fixture_debt(quotas: &Quotas) {
    let (expected_id, expected) = build_debt();
    let [(id, debt)] = quotas.buckets().collect_debts(9, |_| true, Instant::now())[..] else {
        panic!("expected one debt")
    };
    assert_eq!((id, debt.rate), (expected_id, expected.rate));
    assert!((0..=1000).contains(&(expected.amount - debt.amount)), "{debt:?}");
}

#[track_caller]
fn assert_owner_only(dir: &TempDir, file_name: &str) {
    assert_eq!(fs::metadata(dir.path().join(file_name)).unwrap().permissions().mode() & 0o777, 0o600);
}

pub fn open_rule_store(dir: &Path, fleet: Option<&FleetStore>) -> RuleStore {
    let file = FileQuotas { window: WINDOW, ..FileQuotas::default() };
    RuleStore::open_in_directory(dir, String::new(), &file, fleet, Box::new(|_| Ok(()))).unwrap()
}

fn open_usage_history(dir: &TempDir, fleet: Option<&FleetStore>, meter: &Arc<Meter>) -> UsageHistory {
    UsageHistory::open_in_directory(dir.path(), 400, &open_rule_store(dir.path(), None).into(), fleet, meter).unwrap()
}

fn create_database(file_name: &str, sql: &str) -> TempDir {
    let dir = tempfile::tempdir().unwrap();
    let connection = Connection::open(dir.path().join(file_name)).unwrap();
    connection.execute_batch(&format!("PRAGMA synchronous = OFF; {sql}")).unwrap();
    dir
}

/// Returns the schema version and each table's definition, without whitespace.
fn read_schema(dir: &TempDir, file_name: &str) -> Vec<Vec<Value>> {
    let query = "SELECT user_version, name, replace(replace(sql, ' ', ''), char(10), '')
        FROM sqlite_schema, pragma_user_version WHERE sql NOT NULL ORDER BY name";
    query_rows(dir, file_name, query)
}

fn query_rows(dir: &TempDir, file_name: &str, query: &str) -> Vec<Vec<Value>> {
    let connection = Connection::open(dir.path().join(file_name)).unwrap();
    let mut statement = connection.prepare(query).unwrap();
    let column_count = statement.column_count();
    let rows = statement.query_map([], |row| (0..column_count).map(|index| row.get(index)).collect());
    rows.unwrap().map(Result::unwrap).collect()
}
