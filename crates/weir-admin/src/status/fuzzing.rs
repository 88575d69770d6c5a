//! Entry points for the fuzz target, which has no fleet store to read snapshots from.

use std::sync::Arc;

use serde::{Deserialize, Deserializer};
use weir_store::MemberRecord;

use super::view::{Absence, FleetView, Member};
use super::{ClusterState, Search, Snapshot, Status, build_status};

/// Below the fuzzer's limit on one allocation.
const MAX_DECODED_BYTES: usize = 1 << 20;

/// Returns the payload that a proxy publishes for the snapshot in `fields`.
pub fn encode_snapshot<'de>(fields: impl Deserializer<'de>) -> Option<Vec<u8>> {
    Snapshot::deserialize(fields).ok().map(Snapshot::into_bytes)
}

/// Returns the status of a fleet whose members have published `payloads`.
pub fn merge_snapshots(payloads: &[&[u8]]) -> Status {
    let build_member = |payload: &&[u8]| Member {
        record: MemberRecord::default(),
        is_self: false,
        is_hidden: false,
        report: Snapshot::from_bytes(payload, &mut { MAX_DECODED_BYTES }).map(Arc::new).ok_or(Absence::Unreadable),
    };
    let view =
        FleetView { members: payloads.iter().map(build_member).collect(), is_fleet: true, ..FleetView::default() };
    build_status(&view, &ClusterState::default(), &Search::default(), usize::MAX)
}
