//! A failover that loses acknowledged writes and closes no connection, as the endpoint of a serverless cache may.

use super::{FleetPageStore, RuleReplica};
use crate::fake_valkey::FakeValkey;
use crate::golden_tests::VALKEY_QUOTAS;
use crate::pages::PageId;

/// An upload writes its page and its marker.
const WRITES_PER_UPLOAD: usize = 2;

#[test]
fn exactly_the_lost_usage_uploads_are_repeated() {
    for replicated_count in 0..=3 {
        let valkey = FakeValkey::start("");
        let mut pages = FleetPageStore::new(&valkey.fleet, "writer");
        (0..3).for_each(|start| pages.upload_page(PageId::new(start..start + 1), b"page").unwrap());
        let expected = valkey.format_log();
        valkey.truncate_log(replicated_count * WRITES_PER_UPLOAD);
        (0..2).for_each(|_| pages.restore_lost_pages().unwrap());
        assert_eq!(valkey.format_log(), expected);
    }
}

#[test]
fn lost_quota_write_causes_full_comparison() {
    let valkey = FakeValkey::start(VALKEY_QUOTAS);
    let mut replica = RuleReplica::new(&valkey.fleet);
    let pulled = replica.pull_changes(false, |_| {}).unwrap();
    replica.commit_pull(pulled.head_score);
    assert!(replica.write_records(&pulled.changes[..1], &[]).unwrap());
    valkey.truncate_log(VALKEY_QUOTAS.lines().count());
    assert!(replica.pull_changes(false, |_| {}).unwrap().is_full_snapshot);
}
