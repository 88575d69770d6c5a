//! The table of `docs/reference/clients.md`.

use std::fs;

use super::{CaseResult, TestCase, ThrottleLevel, Workload};
use crate::{Client, KafkaVersion, toolchain};

const TABLE_HEADER: &str = "\
| Client | Kafka | Unthrottled | Produce, moderate | Produce, deep in debt | Consume, moderate | Consume, deep in debt |
|---|---|---|---|---|---|---|
";

/// Replaces the table in `docs/reference/clients.md` and keeps the rest of the page.
pub fn write_table(results: &[(TestCase, CaseResult)]) {
    let path = toolchain::get_source_path("../docs/reference/clients.md");
    let page = fs::read_to_string(&path).expect("failed to read docs/reference/clients.md");
    let (before, rest) = page.split_once(TABLE_HEADER).expect("docs/reference/clients.md has no table header");
    let after: String = rest.split_inclusive('\n').skip_while(|line| line.starts_with('|')).collect();

    let clients =
        Client::MATRIX.map(|client| (client.name(), Some(Workload::Produce(client)), Some(Workload::Consume(client))));
    let others = [("Kafka Streams", Some(Workload::Streams), None), ("Share consumer", None, Some(Workload::Share))];
    let mut rows = String::new();
    for (name, producing, consuming) in clients.into_iter().chain(others) {
        rows.extend(
            KafkaVersion::ALL.into_iter().filter_map(|kafka| render_row(results, name, kafka, [producing, consuming])),
        );
    }
    fs::write(path, [before, TABLE_HEADER, &rows, &after].concat()).expect("failed to write docs/reference/clients.md");
}

fn render_row(
    results: &[(TestCase, CaseResult)],
    name: &str,
    kafka: KafkaVersion,
    workloads: [Option<Workload>; 2],
) -> Option<String> {
    let find_result = |workload: Option<Workload>, level| {
        let expected = TestCase { kafka, level, workload: workload? };
        results.iter().find(|(case, _)| *case == expected).map(|(_, result)| result)
    };
    let unthrottled: Vec<_> =
        workloads.iter().filter_map(|workload| find_result(*workload, ThrottleLevel::Unthrottled)).collect();
    let version = &unthrottled.first()?.version;
    let failures: Vec<_> = unthrottled.iter().flat_map(|result| result.failures.clone()).collect();
    let mut cells = vec![format!("{name} {version}"), kafka.as_str().to_owned(), render_status(&failures)];
    for workload in workloads {
        cells.extend(
            [ThrottleLevel::Moderate, ThrottleLevel::DeepDebt]
                .map(|level| find_result(workload, level).map(render_cell).unwrap_or_default()),
        );
    }
    Some(format!("| {} |\n", cells.join(" | ")))
}

fn render_cell(result: &CaseResult) -> String {
    let mut failures = result.failures.clone();
    if failures.is_empty() && !result.is_within_strict_bound() {
        failures.push("rate below the quota".into());
    }
    let mut parts = vec![render_status(&failures)];
    if let Some(rate) = result.rate {
        let allowance = (!rate.is_near_quota()).then(|| format!(" (+{:.0})", rate.allowance * 100.0));
        parts.push(format!("{:.0}%{}", rate.measured * 100.0, allowance.unwrap_or_default()));
        parts.push(format!("{:.1}/s", result.requests_per_second));
    }
    parts.extend(result.broker_duplicates.map(|broker| format!("dup {}:{broker}", result.duplicates)));
    parts.extend((result.failed_records > 0).then(|| format!("gave up {}", result.failed_records)));
    parts.join(", ")
}

fn render_status(failures: &[String]) -> String {
    if failures.is_empty() { "ok".to_owned() } else { format!("**FAILED: {}**", failures.join("; ")) }
}
