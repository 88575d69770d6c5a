//! AWS's multi-tenant example, on the mock MSK cluster with strict host verification and no CreateDelegationToken.

use std::time::Duration;

use weir_tests::Msk;
use weir_tests::msk_example::{EXAMPLE_APPS, MskExample, Topology};

use crate::MIN_RATE_RATIO;

const MEASUREMENT_DURATION: Duration = Duration::from_secs(30);

/// A single test, because both topologies use the same roles and the second shortens their credential lifetime.
#[test]
fn per_session_quotas_apply_in_both_topologies() {
    let msk = Msk::shared_without_delegation_tokens();
    assert_rates(msk, Topology::PassThrough);

    EXAMPLE_APPS.iter().for_each(|app| msk.sts().set_lifetime(&app.role(), Duration::from_secs(15)));
    let logins_before = EXAMPLE_APPS.each_ref().map(|app| msk.read_session_logins(&app.arn()).len());
    assert_rates(msk, Topology::Sidecars);
    for (app, before) in EXAMPLE_APPS.iter().zip(logins_before) {
        let logins = msk.read_session_logins(&app.arn()).split_off(before);
        assert!(logins.iter().all(|login| login.is_accepted()), "{logins:?}");
        assert!(
            logins[0].access_key != logins.last().unwrap().access_key,
            "{} did not refresh its credentials",
            app.name
        );
    }
}

fn assert_rates(msk: &Msk, topology: Topology) {
    let example = MskExample::start(msk, topology);
    let before = example.record_bytes();
    let (rates, after) = (example.measure_rates(MEASUREMENT_DURATION), example.record_bytes());
    let (produced, consumed) = example.stop_clients();

    for (index, app) in EXAMPLE_APPS.iter().enumerate() {
        // The overdraft is up to 80 s of these quotas, so the documented bound would accept too much.
        assert!((MIN_RATE_RATIO..1.1).contains(&(rates[index] / app.quota as f64)), "{}: {rates:?}", app.name);
        // Measured by the clients. The producer sends each 70-byte record in a request of about 220 bytes.
        let record_bytes_ratio =
            (after[index] - before[index]) as f64 / (app.quota * MEASUREMENT_DURATION.as_secs()) as f64;
        assert!(
            if index == 0 { 0.2..0.4 } else { 0.5..1.1 }.contains(&record_bytes_ratio),
            "{}: {record_bytes_ratio}",
            app.name
        );
    }
    assert!(
        produced.throttle_avg_ms > 0.0 && produced.errors.is_empty() && produced.retries == Some(0),
        "{produced:?}"
    );
    for consumed in consumed {
        assert!(consumed.throttle_avg_ms > 0.0 && consumed.errors.is_empty(), "{consumed:?}");
        consumed.assert_no_rebalance();
    }
}
