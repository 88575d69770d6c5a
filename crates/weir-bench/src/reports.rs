//! Measures metrics and reports with 10,000 active identities and 90 days of history.

use std::iter::repeat_n;
use std::ops::Range;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::{Duration, Instant};
use std::{fs, thread};

use anyhow::{Error, Result, ensure};
use kafka_protocol::messages::ProduceRequest;
use weir_meter::{PageAccumulator, StoredActivity, Subject, UsageSummary, UsageTable, UsageTotals};
use weir_tests::{Cluster, RawClient, Valkey, Weir, get_weir_binary, raw, toolchain, wait_until};

use crate::scale::send_pipelined;
use crate::table;

const ACTIVE_IDENTITY_COUNT: usize = 10_000;
const TENANT_COUNT: usize = 20;
const ROUND_COUNT: usize = 5;
/// The page count and page duration in seconds of each retention tier, when all tiers are full.
const HISTORY_TIERS: [(usize, i64); 3] = [(175, 60), (93, 3600), (86, 24 * 3600)];
/// The heading, the command or HTTP path, and text that its output must contain.
const QUERIES: [(&str, &str, &str); 7] = [
    ("/metrics", "/metrics", "<other>"),
    ("top", "top", " more"),
    ("usage", "usage --by user --since 90d --format csv", "Role-999/"),
    ("bill", "usage --by tenant,user --since 90d --bill 12000 --request-price 1 --format csv", "\nteam-19,"),
    ("chart", "/v1/usage?by=tenant&since=90d&attribution=backfill&limit=100&points=90", "\"step_seconds\""),
    ("suggest", "suggest --since 90d", "Role-999/*"),
    ("unused", "quota list --unused 90d", ""),
];
const HISTORIES: [History; 3] = [
    History {
        name: "10,000 identities",
        identity_count: 10_000,
        page_size: 10_000,
        role_size: 10,
        has_fleet_case: true,
    },
    History { name: "10,000 roles", identity_count: 10_000, page_size: 10_000, role_size: 1, has_fleet_case: false },
    History {
        name: "100,000 identities",
        identity_count: 100_000,
        page_size: 14_000,
        role_size: 10,
        has_fleet_case: false,
    },
];

struct History {
    name: &'static str,
    identity_count: usize,
    /// Identities per page. 14,000 is the most that a proxy meters at once, so more identities mean turnover.
    page_size: usize,
    /// Sessions per role. Histograms are stored for each role.
    role_size: usize,
    has_fleet_case: bool,
}

/// Measures `other_weir` too, if it is set. A query that it rejects is shown as a dash.
pub fn run_benchmark(other_weir: Option<&'static Path>) -> Result<()> {
    toolchain::check_java()?;
    let cluster = Cluster::start(&[1]);
    let produce =
        raw::build_produce_request(&cluster.create_topic(&[1]), 0, raw::build_batch("s", 0..1, 100)).with_acks(1);
    let format_tenant = |index| format!("[[tenant]]\nname = 'team-{index}'\nusers = ['*-Team-{index}-Role-*']\n");
    let rules = "[[quota]]\nclient_id = '<default>'\nproducer_byte_rate = '1MB/s'\n".to_owned()
        + &String::from_iter((0..TENANT_COUNT).map(format_tenant));
    let builds = [Some(("", get_weir_binary())), other_weir.map(|binary| (", other weir", binary))];
    let headings = QUERIES.map(|(heading, ..)| heading);
    table::print_header([&["Median (slowest), ms"], &headings[..], &["Peak memory, MiB"]].concat());
    for history in HISTORIES {
        let pages = build_pages(&history);
        eprintln!(
            "{}: {} MB of pages",
            history.name,
            pages.iter().map(|(_, page)| page.len()).sum::<usize>() / 1_000_000
        );
        for is_fleet in [false].into_iter().chain(history.has_fleet_case.then_some(true)) {
            for (build_name, binary) in builds.into_iter().flatten() {
                let store = is_fleet.then(|| Valkey::start(""));
                let config = store.as_ref().map_or_default(Valkey::to_fleet_config) + &rules;
                let mut weir = Weir::start(&cluster, &config);
                weir.restart_with_binary(binary);
                weir.insert_usage_history(pages.iter().cloned());
                let is_delivered =
                    || weir.open_usage_database().query_row("SELECT count(*) FROM page", [], |row| row.get(0)) == Ok(0);
                wait_until("the history to reach the store", || !is_fleet || is_delivered());

                let times = measure_queries(&weir, &produce, binary == get_weir_binary())?;
                let name = format!("{}{}{build_name}", history.name, if is_fleet { ", in a fleet" } else { "" });
                let peak_mebibytes = weir.process().get_peak_resident_bytes() >> 20;
                table::print_row(&name, times.into_iter().chain([peak_mebibytes.to_string()]));
            }
        }
    }
    Ok(())
}

fn measure_queries(weir: &Weir, produce: &ProduceRequest, must_succeed: bool) -> Result<Vec<String>> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            let mut client = RawClient::connect(weir.broker_address(1));
            while !is_done.load(Relaxed) {
                send_pipelined(&mut client, produce, ACTIVE_IDENTITY_COUNT, |index| format!("orders-service-{index}"))
                    .expect("the proxy closed the connection");
                thread::sleep(Duration::from_secs(4));
            }
        });
        thread::sleep(Duration::from_secs(8));
        let times = QUERIES.into_iter().map(|(_, query, expected)| match measure_query(weir, query, expected) {
            Err(_) if !must_succeed => Ok("–".into()),
            result => result,
        });
        let times = times.collect();
        is_done.store(true, Relaxed);
        times
    })
}

fn measure_query(weir: &Weir, query: &str, expected: &str) -> Result<String> {
    let token = fs::read_to_string(weir.state_dir().join("admin-token"))?;
    let mut times = Vec::new();
    for _ in 0..ROUND_COUNT {
        let start = Instant::now();
        let output = if query.starts_with('/') {
            request_admin_path(weir, query, token.trim())?
        } else {
            weir.run_cli(&Vec::from_iter(query.split(' '))).map_err(Error::msg)?
        };
        times.push(start.elapsed().as_millis());
        ensure!(output.contains(expected), "the output of {query:?} does not contain {expected:?}");
        thread::sleep(Duration::from_millis(300));
    }
    times.sort_unstable();
    Ok(format!("{} ({})", times[ROUND_COUNT / 2], times[ROUND_COUNT - 1]))
}

/// Returns the body of a successful GET request.
pub fn request_admin_path(weir: &Weir, path: &str, token: &str) -> Result<String> {
    let request = ureq::get(format!("http://{}{path}", weir.admin_address())).config().proxy(None).build();
    Ok(request.header("Authorization", format!("Bearer {token}")).call()?.body_mut().read_to_string()?)
}

/// Builds pages, newest first, with user ARNs of typical length. Usage older than 45 days has no tenant.
fn build_pages(History { identity_count, page_size, role_size, .. }: &History) -> Vec<(Range<i64>, Vec<u8>)> {
    let lengths = Vec::from_iter(HISTORY_TIERS.into_iter().flat_map(|(count, length)| repeat_n(length, count)));
    let build_page = |age_seconds: &mut i64, (page_index, length): (usize, i64)| {
        let (mut usage_table, mut summary) = (UsageTable::default(), UsageSummary::for_page());
        let first_index = (identity_count - page_size) * page_index / (lengths.len() - 1);
        for index in first_index..first_index + page_size {
            let (role, session) = (index / role_size, index * 7_919_393);
            let team = role % TENANT_COUNT;
            let user =
                format!("arn:aws:sts::111122223333:assumed-role/W-Team-{team}-Role-{role}/aws-sdk-java-{session}");
            let tenant = if *age_seconds < 45 * 24 * 3600 { format!("team-{team}") } else { String::new() };
            let bytes = (index as u64 * 2_654_435_761 + *age_seconds as u64) % 1_000_003 * length as u64;
            let counters = UsageTotals {
                produce_bytes: bytes,
                fetch_bytes: bytes / 3,
                requests: bytes / 9000,
                throttled_micros: 0,
                activity: StoredActivity {
                    counts: [7, 3, 1, 11, 5].map(|divisor| (bytes % 97 / divisor) as u32),
                    ..StoredActivity::default()
                },
            };
            usage_table.add_usage(Subject::from_client(&user, &format!("orders-service-{index}"), &tenant), counters);
        }
        summary.add_page(0..length, &usage_table.into_page()).ok()?;
        *age_seconds += length;
        Some((*age_seconds - length..*age_seconds, summary.into_page()))
    };
    lengths.iter().copied().enumerate().scan(120, build_page).collect()
}
