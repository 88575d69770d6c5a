use std::time::{Duration, Instant};

use weir_quota::{Change, Direction::Produce, Entity, Key, Mode, Name, QuotaSubject, Quotas};

use crate::aggregator::MAX_SERIES;
use crate::index::MAX_SUBJECTS;
use crate::page::Sections;
use crate::{
    GroupHistory, Meter, OVERFLOW_NAME, PageAccumulator, StoredActivity, Subject, UnreadablePageError, UsageSummary,
    UsageTable, UsageTotals,
};

fn build_produce_usage(bytes: u64) -> UsageTotals {
    UsageTotals { produce_bytes: bytes, ..UsageTotals::default() }
}

fn build_page(rows: &[(&str, u64)]) -> Vec<u8> {
    let mut table = UsageTable::default();
    rows.iter()
        .for_each(|(user, bytes)| table.add_usage(Subject::from_client(user, "app", ""), build_produce_usage(*bytes)));
    table.into_page()
}

fn sum_user_bytes(table: &UsageTable, expected_user: &str) -> u64 {
    let rows =
        table.iter().filter(|(subject, _)| matches!(subject, Subject::Client { user, .. } if *user == expected_user));
    rows.map(|(_, usage)| usage.produce_bytes).sum()
}

#[test]
fn metrics_separate_labels_with_equal_concatenation() {
    let meter = Meter::default();
    meter.get_client_recorder(Produce, "ab", b"c", "").add_bytes(1);
    meter.get_client_recorder(Produce, "a", b"bc", "").add_bytes(2);
    meter.get_client_recorder(Produce, "a", b"\"}\n\xff", "").add_bytes(4);
    let text = meter.encode_metrics(|_| String::new()).unwrap();
    for (client_id, user, bytes) in [("c", "ab", 1), ("bc", "a", 2), ("\\\"}\\n\u{fffd}", "a", 4)] {
        let labels = format!("client_id=\"{client_id}\",direction=\"produce\",tenant=\"\",user=\"{user}\"");
        assert!(text.contains(&format!("weir_bytes_total{{{labels}}} {bytes}\n")), "{text}");
    }
}

#[test]
#[expect(clippy::disallowed_methods, reason = "provides the origin of simulated time")]
fn index_overflow_counts_under_user_then_evicts() {
    let (meter, quotas, start) = (Meter::default(), Quotas::new([], Duration::ZERO), Instant::now());
    let client_count = 2 * MAX_SUBJECTS as u64;
    (0..client_count)
        .for_each(|id| meter.get_client_recorder(Produce, "mallory", id.to_string().as_bytes(), "team").add_bytes(1));
    let text = meter.encode_metrics(|_| String::new()).unwrap();
    let series = text.lines().filter(|line| line.starts_with("weir_bytes_total"));
    let values: Vec<u64> = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!((values.len(), values.iter().sum()), (MAX_SERIES + 1, client_count));
    assert_eq!(sum_user_bytes(&meter.take_usage_table(), "mallory"), client_count);

    (1..=2).for_each(|second| meter.update_rates(&quotas, start + Duration::from_secs(second)));
    meter.get_client_recorder(Produce, "alice", b"app", "").add_bytes(1);
    assert_eq!(
        Vec::from_iter(meter.take_usage_table().iter()),
        [(Subject::from_client("alice", "app", ""), build_produce_usage(1))]
    );
}

#[test]
#[expect(clippy::disallowed_methods, reason = "provides the origin of simulated time")]
fn limit_metrics_sum_overflow_into_one_series() {
    let names: Vec<_> = (0..2500).map(|id| id.to_string()).collect();
    let rules = names.iter().filter_map(|name| {
        let entity = Entity { client_id: Name::Exact(name.as_str().into()), ..Entity::default() };
        Change::new(entity, Key::ProducerByteRate, Some(100.0)).to_rule()
    });
    let (meter, quotas, now) = (Meter::default(), Quotas::new(rules, Duration::from_secs(1)), Instant::now());
    for name in &names {
        let subject = QuotaSubject::Client { user: "alice", client_id: name.as_bytes() };
        quotas.resolve_budget(Mode::Enforce, Produce, subject, &[1], now).unwrap().charge_bytes(2, now);
    }
    meter.update_rates(&quotas, now);
    let text = meter.encode_metrics(|_| String::new()).unwrap();
    let series = text.lines().filter(|line| line.starts_with("weir_limit_used_total"));
    let values: Vec<u64> = series.map(|line| line.rsplit(' ').next().unwrap().parse().unwrap()).collect();
    assert_eq!((values.len(), values.iter().sum()), (1001, 5000));
}

#[test]
fn table_row_limit_preserves_largest_rows_and_totals() {
    let mut table = UsageTable::default();
    for index in 1..=1000 {
        table.add_usage(Subject::from_client(&format!("user-{index}"), "app", "team"), build_produce_usage(index));
    }
    table.limit_rows(100);
    assert!(table.iter().count() <= 113);
    assert_eq!((sum_user_bytes(&table, "user-901"), sum_user_bytes(&table, "user-1")), (901, 0));
    assert_eq!(table.iter().map(|(_, usage)| usage.produce_bytes).sum::<u64>(), 500_500);
    assert!(table.iter().any(|(subject, _)| subject == Subject::from_client(OVERFLOW_NAME, OVERFLOW_NAME, "team")));

    let (role, mut sessions) = ("arn:aws:sts::1:assumed-role/Orders/", UsageTable::default());
    (0..1000).for_each(|index| {
        sessions.add_usage(Subject::from_client(&format!("{role}{index}"), "app", ""), build_produce_usage(1))
    });
    sessions.limit_rows(100);
    assert_eq!((sum_user_bytes(&sessions, role), sum_user_bytes(&sessions, OVERFLOW_NAME)), (888, 0));
}

#[test]
fn role_peak_sums_concurrent_sessions_across_rollups() {
    let [first_session, second_session] =
        ["one", "two"].map(|session| format!("arn:aws:sts::1:assumed-role/Orders/{session}"));
    let mut minute_summary = UsageSummary::with_histograms();
    minute_summary.add_page(0..5, &build_page(&[(&first_session, 5000)])).unwrap();
    minute_summary.add_page(2..5, &build_page(&[(&second_session, 10_000)])).unwrap();
    (1..10).for_each(|slot| {
        minute_summary.add_page(5 * slot..5 * slot + 5, &build_page(&[(&second_session, 500)])).unwrap()
    });

    let mut total_summary = UsageSummary::with_histograms();
    total_summary.add_page(0..50, &minute_summary.into_page()).unwrap();
    total_summary.add_page(60..120, &build_page(&[(&first_session, 6000)])).unwrap();
    assert_eq!(sum_user_bytes(&total_summary.table, &second_session), 14_500);
    total_summary.flush_slot();
    let [(subject, GroupHistory { byte_rates: [histogram, _], .. })] = Vec::from_iter(total_summary.iter_groups())[..]
    else {
        panic!("expected exactly one histogram group")
    };
    assert_eq!(subject, Subject::from_client("arn:aws:sts::1:assumed-role/Orders/", "", ""));
    assert_eq!((histogram.peak(), histogram.count_slots(), histogram.count_slots_above(110)), (3000, 11, 1));
    assert!((100..=110).contains(&histogram.compute_percentile(90.0)) && histogram.compute_percentile(100.0) == 3000);
}

#[test]
fn summary_reads_v1_page_and_rejects_corruption() {
    let page = b"\x01\x16\x10\0\0\0\xf0\x01\x01\x0a\0\x03bob\x03app\0\x07\0\0\0\0";
    let mut summary = UsageSummary::with_histograms();
    assert_eq!(summary.add_page(0..5, page), Ok(()));
    for length in 0..page.len() {
        assert_eq!(summary.add_page(0..5, &page[..length]), Err(UnreadablePageError));
    }
    assert_eq!(summary.add_page(0..5, b"\x01\x05\xff\xff\xff\xff\0\0"), Err(UnreadablePageError));
    assert_eq!(
        Vec::from_iter(summary.table.iter()),
        [(Subject::from_client("bob", "app", ""), build_produce_usage(7))]
    );
}

/// Returns `page` as a release without the activity section would have written it.
fn remove_activity_section(page: &[u8]) -> Vec<u8> {
    let Sections { usage, histograms, .. } = Sections::decode_page(page).unwrap();
    postcard::to_vec(&(1u8, usage, histograms)).unwrap()
}

fn roll_up_page(page: &[u8]) -> Vec<u8> {
    let mut summary = UsageSummary::for_page();
    summary.add_page(0..5, page).unwrap();
    summary.into_page()
}

#[test]
fn activity_survives_rollup_and_older_pages_keep_throttling() {
    let meter = Meter::default();
    for client_id in [b"one", b"two"] {
        let recorder = meter.get_client_recorder(Produce, "alice", client_id, "");
        recorder.add_bytes(1);
        recorder.add_throttled_time(Duration::from_secs(client_id.starts_with(b"o").into()));
        (0..3).for_each(|_| recorder.add_producer_id());
    }
    let slot_page = meter.take_usage_table().into_page();
    let summarize_page = |page: &[u8]| {
        let mut summary = UsageSummary::with_histograms();
        summary.add_page(0..5, page).unwrap();
        summary.flush_slot();
        let (_, GroupHistory { activity, .. }) = summary.iter_groups().next().unwrap();
        (activity.slot_count, activity.counts[0].peak(), activity.throttled_byte_slots, activity.throttled_slots)
    };
    for page in [roll_up_page(&slot_page), slot_page] {
        assert_eq!(summarize_page(&page), (1, 6, [1, 0], 1));
        let older_page = remove_activity_section(&page);
        assert_eq!(summarize_page(&older_page), (0, 0, [1, 0], 1));
        assert_eq!(summarize_page(&roll_up_page(&older_page)), (0, 0, [1, 0], 1));
        for length in older_page.len() + 1..page.len() {
            assert_eq!(UsageSummary::for_page().add_page(0..5, &page[..length]), Err(UnreadablePageError));
        }
    }
}

/// Each of 200 roles has ten sessions, which commit in every slot, refresh metadata now and then, and start once.
#[test]
fn activity_section_adds_little_to_pages() {
    let build_slot_page = |slot: u64| {
        let mut table = UsageTable::default();
        for index in 0..2000u64 {
            let user = format!("arn:aws:sts::111122223333:assumed-role/Role-{}/java-{}", index / 10, index * 7_919_393);
            let random = (index * 2_654_435_761 + slot * 40_503) % 1_000_003;
            let is_start = u32::from(index % 12 == slot);
            let counts =
                [is_start, random.is_multiple_of(60).into(), 1 + (random % 3) as u32, 2 * is_start, 4 * is_start];
            let activity = StoredActivity { counts, ..Default::default() };
            let usage = UsageTotals {
                fetch_bytes: random / 3,
                requests: random / 9000,
                activity,
                ..build_produce_usage(random)
            };
            table.add_usage(Subject::from_client(&user, &format!("orders-{index}"), "payments"), usage);
        }
        table.into_page()
    };
    let mut summary = UsageSummary::for_page();
    (0..12).for_each(|slot| summary.add_page(5 * slot..5 * slot + 5, &build_slot_page(slot as u64)).unwrap());
    for page in [build_slot_page(0), summary.into_page()] {
        let ratio = page.len() as f64 / remove_activity_section(&page).len() as f64;
        eprintln!("{} bytes, {ratio:.3} of the size without activity", page.len());
        assert!(ratio < 1.15, "{ratio}");
    }
}

#[test]
fn histogram_keeps_stored_encoding() {
    let mut histogram = crate::RateHistogram::default();
    [1024, 0, 1, u64::MAX, 1024].into_iter().for_each(|rate| histogram.add_rate(rate));
    let stored = postcard::to_vec(&(u64::MAX, vec![(0u16, 1u32), (80, 2), (512, 1)])).unwrap();
    assert_eq!(postcard::to_vec(&histogram).unwrap(), stored);
    let mut decoded = crate::RateHistogram::default();
    assert_eq!((decoded.merge_stored(&mut &stored[..]), &decoded), (Ok(()), &histogram));
    let out_of_range = postcard::to_vec(&(5u64, vec![(u16::MAX, 1u32)])).unwrap();
    assert_eq!((decoded.merge_stored(&mut &out_of_range[..]), decoded.count_slots()), (Ok(()), 5));
}

#[test]
fn merged_summaries_equal_one_summary() {
    let build_slot = |slot: u64| {
        let page = build_page(&[("alice", 100 << slot), (&format!("user-{}", slot % 3), 7)]);
        (5 * slot as i64..5 * slot as i64 + 5, if slot < 4 { roll_up_page(&page) } else { page })
    };
    let sum_slots = |mut summary: UsageSummary, slots: &[u64]| {
        slots.iter().map(|slot| build_slot(*slot)).for_each(|(span, page)| summary.add_page(span, &page).unwrap());
        summary
    };
    let all_slots = Vec::from_iter(0..8);
    let mut merged = sum_slots(UsageSummary::with_histograms(), &[0, 2, 4, 6]);
    merged.merge_accumulator(sum_slots(UsageSummary::with_histograms(), &[1, 3, 5, 7]));
    let span = merged.table.iter_spans().find(|(subject, _)| *subject == Subject::from_client("user-1", "app", ""));
    assert_eq!(span.map(|(_, span)| span), Some(5..40));
    let expected = sum_slots(UsageSummary::with_histograms(), &all_slots).into_page();
    assert_eq!(merged.into_page(), expected);

    let histograms_only = sum_slots(UsageSummary::with_histograms_only(), &all_slots).into_page();
    let [sections, expected] = [&histograms_only, &expected].map(|page| Sections::decode_page(page).unwrap());
    assert_eq!((sections.histograms, sections.activity), (expected.histograms, expected.activity));
}
