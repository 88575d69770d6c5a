//! Eight clients on their default settings, Kafka Streams and a share consumer, as docs/reference/clients.md describes.

use weir_tests::matrix::{self, CaseResult, TestCase, ThrottleLevel};
use weir_tests::{Cluster, KafkaVersion};

/// With many more concurrent cases, two cores cannot keep every client within 5% of its quota.
const STRICT_CONCURRENCY: usize = 6;
/// The default run requires only half of the quota.
const DEFAULT_CONCURRENCY: usize = 9;

#[test]
fn moderate_quota_limits_every_client() {
    // A private cluster, because some cases set quotas on the broker.
    assert_no_failures(&run_moderate_level(&Cluster::start(&[1]), KafkaVersion::default(), DEFAULT_CONCURRENCY));
}

#[test]
#[ignore = "takes over twelve minutes, and rewrites docs/reference/clients.md"]
fn all_clients_work_at_all_levels_and_releases() {
    let results: Vec<_> = KafkaVersion::ALL.into_iter().flat_map(run_all_levels).collect();
    matrix::table::write_table(&results);
    assert_no_failures(&results);
    // This test has the machine to itself, so the tight lower bound applies.
    for (case, result) in &results {
        assert!(result.is_within_strict_bound(), "{case:?}: {result:?}");
    }
}

fn run_all_levels(kafka: KafkaVersion) -> Vec<(TestCase, CaseResult)> {
    let cluster = Cluster::start_release(kafka, &[1]);
    let mut results = run_moderate_level(&cluster, kafka, STRICT_CONCURRENCY);
    // The deep-debt cases are mostly idle, so the unthrottled cases run concurrently with them.
    let remaining_cases = [ThrottleLevel::Unthrottled, ThrottleLevel::DeepDebt]
        .into_iter()
        .flat_map(|level| TestCase::list_cases(kafka, level));
    results.extend(matrix::run_cases(&cluster, remaining_cases.collect()));
    results
}

fn run_moderate_level(cluster: &Cluster, kafka: KafkaVersion, concurrency: usize) -> Vec<(TestCase, CaseResult)> {
    let cases = TestCase::list_cases(kafka, ThrottleLevel::Moderate);
    cases.chunks(concurrency).flat_map(|cases| matrix::run_cases(cluster, cases.to_vec())).collect()
}

#[track_caller]
fn assert_no_failures(results: &[(TestCase, CaseResult)]) {
    let failed = results.iter().filter(|(_, result)| !result.failures.is_empty());
    let failed: Vec<_> = failed.map(|(case, result)| format!("{case:?}: {result:?}")).collect();
    assert!(failed.is_empty(), "{}", failed.join("\n"));
}
