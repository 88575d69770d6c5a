//! Changes, warnings, history and tenants' views, on a real rule store.

use std::time::{Duration, Instant};

use jiff::{SignedDuration, Timestamp};
use tempfile::TempDir;
use weir_meter::Subject;
use weir_quota::{Change, Entity, Key, Mode, Name, Rule, Scope, Tenant, Tenants};
use weir_store::{Attribution, ChangeOptions, FileQuotas, FileRule, RuleStore};

use super::explain::explain_client;
use super::history::{HistoryQuery, read_entries};
use super::known_subjects::{KnownSubjects, suggest_name};
use super::list::{ListQuery, build_listing};
use super::tenant_view::TenantView;
use super::warnings::describe_effects;
use crate::api::ClientSelector;
use crate::status::{FlowStatus, LimitKind, ThrottleCause};

struct Fixture {
    store: RuleStore,
    known: KnownSubjects,
    dir: TempDir,
}

/// Parses words such as `user=a*`, of which the last is a key with an optional value.
fn parse_change(text: &str) -> Change {
    let (names, setting) = text.rsplit_once(' ').unwrap_or(("", text));
    let find_name = |field| names.split(' ').find_map(|word| word.strip_prefix(field)?.strip_prefix('='));
    let entity = Entity::from_config_strings(["user", "client_id", "ip", "topic"].map(find_name)).unwrap();
    let (key, value) = setting.split_once('=').map_or((setting, None), |(key, value)| (key, value.parse().ok()));
    Change::new(Entity { tenant: find_name("tenant").map(Into::into), ..entity }, key.parse().unwrap(), value)
}

/// The tenants `red` and `blue` have the users `red-*` and `blue-*`. Each has a guarantee of 1000 and a ceiling of 5000.
fn build_file(capacity: u64, rules: &[&str]) -> FileQuotas {
    let build_tenant = |name: &str| Tenant {
        name: name.into(),
        members: vec![Entity { user: Name::from_glob(&format!("{name}-*")), ..Entity::default() }],
        guarantee: [Some(1000), None],
        ceiling: [Some(5000), None],
        weight: None,
    };
    let build_rule = |text: &&str| {
        let rule = Rule { scope: Scope::Cluster, ..parse_change(text).to_rule().unwrap() };
        FileRule::new(rule)
    };
    FileQuotas {
        rules: rules.iter().map(build_rule).collect(),
        tenants: Tenants {
            capacity: [Some(capacity), None],
            mode: Mode::Enforce,
            list: ["red", "blue"].map(build_tenant).into(),
        },
        tenant_origins: Vec::new(),
        window: Duration::from_secs(1),
    }
}

fn build_options(ttl_millis: Option<i64>, is_dry_run: bool) -> ChangeOptions {
    let (author, ttl) = (Attribution::new("carol", Some("incident 7")), ttl_millis.map(SignedDuration::from_millis));
    ChangeOptions { author, ttl, keeps_permanent: true, is_dry_run }
}

const HOUR_MILLIS: Option<i64> = Some(3_600_000);

impl Fixture {
    fn new(rules: &[&str]) -> Self {
        Self::from_directory(tempfile::tempdir().unwrap(), &build_file(8000, rules))
    }

    fn from_directory(dir: TempDir, file: &FileQuotas) -> Self {
        let store =
            RuleStore::open_in_directory(dir.path(), "weir.toml".into(), file, None, Box::new(|_| Ok(()))).unwrap();
        store.file_history().record_changes(file, Timestamp::now()).unwrap();
        let mut known = KnownSubjects::default();
        known.has_all_flows = true;
        for (user, client_id) in [("red-1", "orders"), ("red-1", "audit"), ("blue-1", "search"), ("nobody", "cron")] {
            known.add_subject(Subject::from_client(user, client_id, ""));
        }
        known.add_subject(Subject::Topic("payments"));
        Self { store, known, dir }
    }

    fn restart_store(self, file: &FileQuotas) -> Self {
        drop(self.store);
        Self::from_directory(self.dir, file)
    }

    fn reload_file(&self, file: &FileQuotas) {
        self.store.replace_file_rules(file);
        self.store.file_history().record_changes(file, Timestamp::now()).unwrap();
    }

    fn apply_changes(&self, changes: &[&str], ttl_millis: Option<i64>) -> Result<(), String> {
        let group = changes.iter().map(|text| parse_change(text)).collect();
        let mut outcome = self.store.apply_changes(vec![group], build_options(ttl_millis, false)).unwrap();
        // Changes are ordered by their time in milliseconds.
        std::thread::sleep(Duration::from_millis(2));
        outcome.results.remove(0).map_err(|error| error.to_string())
    }

    fn get_tenant_values(&self, key: Key) -> Vec<f64> {
        self.store.quotas().get_tenants().list.iter().filter_map(|tenant| tenant.get_value(key)).collect()
    }

    fn list_warnings(&self, change: &str, ttl_millis: Option<i64>, is_dry_run: bool) -> Vec<String> {
        let changes = [parse_change(change)];
        let preview = self.store.preview_changes(&changes, build_options(ttl_millis, is_dry_run)).unwrap();
        let effects = describe_effects(&changes, 1, preview, self.store.quotas(), &self.known);
        effects.warnings.into_iter().map(|warning| format!("{}: {}", warning.kind, warning.text)).collect()
    }

    /// Applies `change`. The warnings of its dry run must be the same as those afterwards.
    #[track_caller]
    fn assert_warnings(&self, change: &str, expected_starts: &[&str]) {
        let warnings = self.list_warnings(change, None, true);
        let is_match = warnings.iter().zip(expected_starts).all(|(warning, start)| warning.starts_with(start));
        assert!(is_match && warnings.len() == expected_starts.len(), "{warnings:#?}");
        self.apply_changes(&[change], None).unwrap();
        assert_eq!(self.list_warnings(change, None, false), warnings);
    }

    fn list_history(&self, query: HistoryQuery, token_tenant: Option<&str>) -> Vec<String> {
        let query = HistoryQuery { kind: query.kind.clone().or(Some("all".into())), ..query };
        let entries = read_entries(&self.store, &query, token_tenant).unwrap().into_iter();
        entries
            .map(|entry| entry.entry.text + &entry.previous_text.map_or_default(|text| format!(" (was {text})")))
            .collect()
    }
}

#[test]
fn tenant_values_are_validated_like_the_file() {
    let fixture = Fixture::new(&[]);
    for (change, cause) in [
        ("tenant=green weight=2", "no tenant \"green\""),
        ("tenant=red producer_guarantee=5001", "above its own producer_byte_rate"),
        ("tenant=red producer_byte_rate=999", "above its own producer_byte_rate"),
        ("tenant=red consumer_guarantee=1", "needs consumer_byte_rate under [capacity]"),
        ("tenant=red weight=0", "from 0.001"),
        ("tenant=red request_rate=5", "a tenant has no request_rate"),
        ("tenant=red user=a weight=2", "cannot be combined"),
        ("user=a weight=2", "is set on a tenant"),
        ("tenant=red producer_byte_rate", "set in weir.toml"),
        ("tenant=red weight", "has no live weight"),
    ] {
        let error = fixture.apply_changes(&[change], None).unwrap_err();
        assert!(error.contains(cause), "{change}: {error}");
    }
    fixture.apply_changes(&["tenant=red producer_guarantee=7000", "tenant=red producer_byte_rate=7000"], None).unwrap();
    assert!(
        fixture
            .apply_changes(&["tenant=blue producer_guarantee=1001"], None)
            .unwrap_err()
            .contains("exceeds the capacity")
    );
    assert!(fixture.apply_changes(&["tenant=red producer_byte_rate"], None).unwrap_err().contains("above its own"));

    fixture.apply_changes(&["tenant=red producer_guarantee=1"], HOUR_MILLIS).unwrap();
    let error = fixture.apply_changes(&["tenant=blue producer_guarantee=2000"], None).unwrap_err();
    assert!(error.starts_with("when the tenants' temporary values expire"), "{error}");
    fixture.apply_changes(&["tenant=blue producer_guarantee=2000"], HOUR_MILLIS).unwrap();
    assert_eq!(fixture.get_tenant_values(Key::ProducerGuarantee), [1.0, 2000.0]);
}

#[test]
fn conflicting_tenant_value_is_set_aside_until_the_file_allows_it() {
    let fixture = Fixture::new(&[]);
    for change in ["tenant=blue producer_guarantee=3000", "tenant=red producer_guarantee=4000", "tenant=red weight=3"] {
        fixture.apply_changes(&[change], None).unwrap();
    }
    fixture.reload_file(&build_file(5000, &[]));
    let fixture = {
        assert_eq!(fixture.get_tenant_values(Key::ProducerGuarantee), [1000.0, 3000.0]);
        fixture.restart_store(&build_file(5000, &[]))
    };
    assert_eq!(fixture.get_tenant_values(Key::ProducerGuarantee), [1000.0, 3000.0]);
    assert_eq!(fixture.get_tenant_values(Key::Weight), [3.0, 1.0]);
    let listing = build_listing(&fixture.store, &TenantView::new(fixture.store.quotas(), None), ListQuery::default());
    let conflicts = Vec::from_iter(listing.tenant_quotas.iter().filter(|entry| entry.conflict.is_some()));
    assert!(matches!(conflicts[..], [entry] if entry.quota.value == Some(4000.0) && !entry.in_force), "{conflicts:?}");
    assert!(listing.quotas.is_empty());
    fixture.apply_changes(&["tenant=blue weight=2"], None).unwrap();

    let mut without_red = build_file(8000, &[]);
    without_red.tenants.list.remove(0);
    fixture.reload_file(&without_red);
    fixture.apply_changes(&["tenant=red weight"], None).unwrap();
    fixture.reload_file(&build_file(8000, &[]));
    assert_eq!(fixture.get_tenant_values(Key::ProducerGuarantee), [4000.0, 3000.0]);
    assert_eq!(fixture.get_tenant_values(Key::Weight), [1.0, 2.0]);
}

#[test]
fn warnings_name_the_limit_that_binds() {
    let fixture = Fixture::new(&["user=red-1 client_id=audit request_rate=1", "user=blue-1 blocked=1"]);
    fixture.assert_warnings("user=red-1 producer_byte_rate=5000", &[]);
    fixture.assert_warnings(
        "user=red-1 producer_byte_rate=6000",
        &["tenant: The ceiling of tenant \"red\", a producer_byte_rate of 5 kB/s"],
    );
    fixture.assert_warnings(
        "tenant=red producer_byte_rate=9000",
        &["capacity: The capacity, a producer_byte_rate of 8 kB/s"],
    );
    fixture.assert_warnings("user=red-1 producer_byte_rate=6000", &[]);
    fixture.assert_warnings("user=nobody producer_byte_rate=9000", &["capacity: "]);
    fixture.assert_warnings("user=red-1 request_rate=9", &["overridden: The more specific request_rate of 1 over the cluster for user \"red-1\", client_id \"audit\" applies instead to user \"red-1\" with client.id \"audit\"."]);
    fixture.assert_warnings("user=blue-1 request_rate=9", &["blocked: "]);
    fixture.assert_warnings("user=blue-1 blocked=0", &[]);
    fixture.assert_warnings("user=blue-1 blocked", &["blocked: "]);
    fixture.assert_warnings("user=nobody exempt=1", &[]);
    fixture.assert_warnings("user=nobody request_rate=9", &["exempt: "]);
    fixture.assert_warnings("client_id=cron blocked=1", &["exempt: "]);
    fixture.assert_warnings("client_id=<default> max_connections=9", &["blocked: ", "exempt: "]);
    fixture.assert_warnings("user=red-1 max_connections=5", &[]);
    fixture
        .assert_warnings("user=red-1 max_connections", &["fallback: The max_connections of 9 for client_id <default>"]);

    let warnings = fixture.list_warnings("user=red-1 producer_byte_rate=10", HOUR_MILLIS, true);
    assert!(
        matches!(&warnings[..], [text] if text.starts_with("hidden: The temporary value hides the producer_byte_rate of 6 kB/s")),
        "{warnings:?}"
    );
    fixture.assert_warnings("suspended=1", &[]);
    fixture.assert_warnings("user=red-1 producer_byte_rate=10", &["suspended: "]);
}

fn build_throttled_flow(names: [&str; 2], topics: &[&str], kind: LimitKind, description: &str) -> FlowStatus {
    let ([user, client_id], topics) = (names.map(String::from), topics.iter().map(ToString::to_string).collect());
    let cause = Some(ThrottleCause { kind, key: "producer_byte_rate".into() });
    FlowStatus { user, client_id, topics, cause, throttled_by: Some(description.into()), ..FlowStatus::default() }
}

#[test]
fn warnings_name_other_limits_that_throttle_now() {
    let mut fixture = Fixture::new(&[]);
    for (kind, description) in [
        (LimitKind::ClientRule, "producer_byte_rate of 1 kB/s for user <default>"),
        (LimitKind::TopicRule, "producer_byte_rate of 2 kB/s for topic \"payments\""),
    ] {
        fixture.known.add_flow(build_throttled_flow(["red-1", "orders"], &["payments"], kind, description));
    }
    fixture.assert_warnings(
        "user=red-1 producer_byte_rate=4000",
        &["throttled: The producer_byte_rate of 2 kB/s for topic"],
    );
    fixture.assert_warnings(
        "topic=payments producer_byte_rate=4000",
        &["throttled: The producer_byte_rate of 1 kB/s for user"],
    );
    fixture.assert_warnings("tenant=red weight=2", &["throttled: ", "throttled: "]);
    fixture.assert_warnings("tenant=blue weight=2", &[]);
    fixture.known.has_all_flows = false;
    fixture.assert_warnings("tenant=blue weight=3", &["unknown: "]);
}

#[test]
fn warnings_name_the_lower_rule_that_takes_over() {
    let mut fixture = Fixture::new(&["user=red-1 producer_byte_rate=6000", "topic=payments producer_byte_rate=3000"]);
    let share = "share of producer_byte_rate (at most 5 kB/s) for tenant \"red\"";
    fixture.known.add_flow(build_throttled_flow(["red-1", "orders"], &[], LimitKind::TenantShare, share));
    fixture.assert_warnings("tenant=red producer_byte_rate=6000", &[]);
    fixture.assert_warnings("tenant=red producer_byte_rate=7000", &["lower: The producer_byte_rate of 6 kB/s"]);
    let rule = "producer_byte_rate of 1 kB/s for user <default>";
    fixture.known.add_flow(build_throttled_flow(["blue-1", "search"], &["payments"], LimitKind::ClientRule, rule));
    fixture.assert_warnings("user=blue-1 producer_byte_rate=4000", &["lower: The producer_byte_rate of 3 kB/s"]);
}

#[test]
fn unseen_name_gets_a_suggestion() {
    let mut fixture = Fixture::new(&[]);
    let format_warning =
        |subject, suggestion| format!("unseen: No {subject} has been seen in the last 30 days.{suggestion}");
    for (change, subject, suggestion) in [
        ("user=Nobdoy request_rate=1", "client with user \"Nobdoy\"", " Did you mean user \"nobody\"?"),
        ("user=search request_rate=1", "client with user \"search\"", " Did you mean client_id \"search\"?"),
        ("user=red-1 client_id=serch request_rate=1", "client with user \"red-1\", client_id \"serch\"", ""),
        ("user=x* request_rate=1", "client with user like \"x*\"", ""),
        ("topic=payment producer_byte_rate=1", "traffic for topic \"payment\"", " Did you mean topic \"payments\"?"),
    ] {
        assert_eq!(fixture.list_warnings(change, None, true), [format_warning(subject, suggestion)]);
    }
    fixture.assert_warnings("user=red-2 producer_byte_rate=6000", &["unseen: ", "tenant: "]);
    fixture.assert_warnings("ip=10.0.0.1 max_connections=1", &["unknown: "]);
    fixture.known.add_subject(Subject::from_client("<other>", "<other>", ""));
    fixture.assert_warnings("user=stranger request_rate=1", &["unknown: "]);
    assert_eq!(suggest_name("ab", ["", "xy"].into_iter()), None);
}

#[test]
fn history_has_scope_previous_value_forgiveness_and_file_changes() {
    let fixture = Fixture::new(&["user=a request_rate=1", "user=b request_rate=2"]);
    fixture.apply_changes(&["user=a request_rate=5", "user=c request_rate=6"], None).unwrap();
    fixture.apply_changes(&["tenant=red producer_byte_rate=2000"], Some(1)).unwrap();
    fixture.store.apply_time_changes();
    assert_eq!(fixture.get_tenant_values(Key::ProducerByteRate), [5000.0; 2]);
    fixture.store.record_forgiveness(parse_change("user=a exempt").entity, Attribution::new("dave", None));
    std::thread::sleep(Duration::from_millis(2));
    let fixture = fixture.restart_store(&build_file(9000, &["user=d request_rate=4", "user=a request_rate=3"]));
    assert_eq!(
        fixture.list_history(HistoryQuery::default(), None),
        [
            "removed request_rate of 2 over the cluster for user \"b\"",
            "changed to request_rate of 3 over the cluster for user \"a\" (was 1)",
            "added request_rate of 4 over the cluster for user \"d\"",
            "changed to capacity.producer_byte_rate of 9 kB/s (was 8 kB/s)",
            "forgave the debts of user \"a\"",
            "removed producer_byte_rate for tenant \"red\" (was 2 kB/s)",
            "producer_byte_rate of 2 kB/s for tenant \"red\" (was 5 kB/s)",
            "request_rate of 6 for user \"c\", per broker",
            "request_rate of 5 over the cluster for user \"a\" (was 1)",
        ]
    );
    let count_entries = |query| fixture.list_history(query, None).len();
    assert_eq!(read_entries(&fixture.store, &HistoryQuery::default(), None).unwrap().len(), 4);
    assert_eq!(count_entries(HistoryQuery { kind: Some("expire,forgive".into()), ..Default::default() }), 2);
    assert_eq!(count_entries(HistoryQuery { search: Some("INCIDENT".into()), ..Default::default() }), 3);
    assert_eq!(count_entries(HistoryQuery { user: Some("a".into()), ..Default::default() }), 4);
    assert_eq!(count_entries(HistoryQuery { user: Some("red-1".into()), limit: Some(2), ..Default::default() }), 2);
}

#[test]
fn large_reload_has_bounded_history() {
    let fixture = Fixture::new(&["user=old request_rate=1"]);
    let rules = Vec::from_iter((0..2000).map(|index| format!("user=u{index} request_rate=1")));
    let mut rules = Vec::from_iter(rules.iter().map(String::as_str));
    fixture.reload_file(&build_file(8000, &rules));
    rules.reverse();
    fixture.reload_file(&build_file(8000, &rules));
    let history = fixture.list_history(HistoryQuery::default(), None);
    assert_eq!((history.len(), &*history[0]), (51, "2000 settings added, 0 changed and 1 removed; only 50 are listed"));

    // The first change is beyond the first batch of a search.
    fixture.apply_changes(&["user=first request_rate=1"], None).unwrap();
    fixture.apply_changes(&rules, None).unwrap();
    assert_eq!(
        fixture.list_history(HistoryQuery { search: Some("first".into()), ..Default::default() }, None).len(),
        1
    );
}

#[test]
fn file_history_names_included_file_and_omits_moves() {
    let fixture = Fixture::new(&["user=moved request_rate=1"]);
    let reload_with_included_file = |rules: &[&str]| {
        let mut file = build_file(8000, rules);
        file.rules.iter_mut().for_each(|rule| rule.origin.included_file = Some("red.toml".to_owned().into()));
        fixture.reload_file(&file);
    };
    reload_with_included_file(&["user=moved request_rate=1", "user=added request_rate=2"]);
    reload_with_included_file(&["user=moved request_rate=1"]);
    fixture.reload_file(&build_file(8000, &["user=moved request_rate=3"]));

    let query = HistoryQuery { kind: Some("file".into()), ..HistoryQuery::default() };
    let history = read_entries(&fixture.store, &query, None).unwrap();
    let changes = history.iter().map(|change| (change.entry.quota.value, change.entry.source.as_str()));
    assert_eq!(Vec::from_iter(changes), [(Some(3.0), "weir.toml"), (None, "red.toml"), (Some(2.0), "red.toml")]);
}

#[test]
fn tenant_token_sees_nothing_of_other_tenants() {
    let fixture = Fixture::new(&[]);
    let visible_changes =
        ["user=red-1 request_rate=1", "user=<default> request_rate=2", "user=r* request_rate=3", "tenant=red weight=2"];
    let hidden_changes = [
        "user=blue-1 request_rate=4",
        "user=blue* request_rate=5",
        "client_id=blue-app request_rate=6",
        "topic=blue-topic producer_byte_rate=7",
        "ip=10.0.0.1 max_connections=8",
        "tenant=blue weight=9",
    ];
    fixture.apply_changes(&[&visible_changes[..], &hidden_changes].concat(), None).unwrap();
    fixture.store.record_forgiveness(parse_change("user=red-1 topic=blue-topic exempt").entity, "carol".into());
    fixture.reload_file(&build_file(7777, &["user=blue-2 request_rate=1"]));

    let (store, token_tenant) = (&fixture.store, Some("red"));
    let listing = build_listing(store, &TenantView::new(store.quotas(), token_tenant), ListQuery::default());
    let query = HistoryQuery { kind: Some("all".into()), ..HistoryQuery::default() };
    let history = read_entries(store, &query, token_tenant).unwrap();
    let text = format!("{listing:?} {history:?}");
    assert!(["blue", "10.0.0.1", "7777"].iter().all(|secret| !text.contains(secret)), "{text}");
    let attributed_count =
        history.iter().filter(|entry| entry.entry.by.is_some() || entry.entry.reason.is_some()).count();
    assert_eq!((listing.quotas.len(), history.len(), attributed_count), (3, 4, 2));
    assert!(
        fixture
            .list_history(HistoryQuery { tenant: Some("blue".into()), ..Default::default() }, token_tenant)
            .is_empty()
    );
    assert!(fixture.list_history(HistoryQuery::default(), Some("undefined")).is_empty());

    let explain_names = |user: &str, topic: Option<&str>| {
        let client =
            ClientSelector { user: Some(user.into()), topic: topic.map(Into::into), ..ClientSelector::default() };
        explain_client(store, &client, token_tenant)
            .map(|response| format!("{response:?}"))
            .map_err(|(status, _)| status.as_u16())
    };
    assert!(explain_names("red-1", None).is_ok_and(|text| text.contains("weight of 2") && !text.contains("blue")));
    assert_eq!(
        [explain_names("blue-1", None), explain_names("nobody", None), explain_names("red-1", Some("t"))],
        [const { Err(403) }; 3]
    );
}

#[test]
#[ignore = "builds 300,000 rules and 10,000 clients, and prints times"]
fn full_size_reload_and_warnings_stay_bounded() {
    let mut fixture = Fixture::new(&[]);
    let rules = Vec::from_iter((0..300_000).map(|index| format!("user=u{index} request_rate=1")));
    let file = build_file(8000, &Vec::from_iter(rules.iter().map(String::as_str)));
    let start = Instant::now();
    fixture.store.replace_file_rules(&file);
    let apply_time = start.elapsed();
    fixture.store.file_history().record_changes(&file, Timestamp::now()).unwrap();
    eprintln!("rules applied in {apply_time:?}, and their history recorded in {:?}", start.elapsed() - apply_time);
    assert_eq!(fixture.list_history(HistoryQuery::default(), None).len(), 51);

    (0..10_000).for_each(|index| fixture.known.add_subject(Subject::from_client(&format!("u{index}"), "app", "")));
    for (change, warning_count) in [("user=u7", 0), ("user=v7777", 1), ("user=<default>", 3)] {
        let start = Instant::now();
        assert_eq!(fixture.list_warnings(&format!("{change} request_rate=2"), None, true).len(), warning_count);
        eprintln!("warnings for {change} in {:?}", start.elapsed());
    }
}
