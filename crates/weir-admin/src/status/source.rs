//! Publishes this proxy's snapshot to the fleet store, and reads those of the other proxies.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use weir_meter::Meter;
use weir_quota::Quotas;
use weir_store::{FleetError, FleetStore, MemberRecord, MemberReport, PublishedStatus, StatusExchange};

use super::flows::{FlowStatus, merge_flows};
use super::snapshot::Snapshot;
use super::view::{Absence, FleetReadError, FleetView, Member};

/// Bounds the store's load, however many people watch.
const CACHE_TTL: Duration = Duration::from_millis(500);
/// The uncompressed size of all snapshots of a fleet. A client takes about 2 kB.
const MAX_FLEET_BYTES: usize = 128 << 20;
const PRUNE_INTERVAL: Duration = Duration::from_mins(10);

pub struct StatusSource {
    meter: Arc<Meter>,
    quotas: Arc<Quotas>,
    record: MemberRecord,
    fleet: Option<FleetLinks>,
}

/// Two connections, so that a slow read does not delay publication.
struct FleetLinks {
    /// With the time at which to prune the index next.
    writer: Mutex<(StatusExchange, Instant)>,
    reader: Mutex<FleetReader>,
}

struct FleetReader {
    exchange: StatusExchange,
    cache: Option<(Instant, Result<OtherProxies, FleetReadError>)>,
}

#[derive(Clone, Default)]
struct OtherProxies {
    members: Vec<Member>,
    /// Those that have stopped so recently that the fleet size may still include them.
    stopping_count: usize,
    own_config_digest: String,
}

impl StatusSource {
    /// `record` identifies this proxy.
    pub fn new(meter: Arc<Meter>, quotas: Arc<Quotas>, record: MemberRecord, fleet: Option<&FleetStore>) -> Self {
        let fleet = fleet.map(|fleet| FleetLinks {
            writer: (StatusExchange::new(fleet, record.clone()), Instant::now()).into(),
            reader: FleetReader { exchange: StatusExchange::new(fleet, record.clone()), cache: None }.into(),
        });
        Self { meter, quotas, record, fleet }
    }

    /// Call it after each [`Meter::update_rates`]. It does nothing outside a fleet.
    pub fn publish_snapshot(&self) -> Result<(), FleetError> {
        let Some(FleetLinks { writer, reader }) = &self.fleet else { return Ok(()) };
        if let Some(mut reader) = reader.try_lock() {
            reader.cache.take_if(|(read_at, _)| read_at.elapsed() > CACHE_TTL);
        }
        let (exchange, prune_at) = &mut *writer.lock();
        exchange.publish_status(&Snapshot::from_meter(&self.meter, &self.quotas).into_bytes())?;
        if Instant::now() >= *prune_at {
            *prune_at = Instant::now() + PRUNE_INTERVAL;
            exchange.prune_index()?;
        }
        Ok(())
    }

    /// Without it, the fleet lists this proxy as not reporting for five minutes.
    pub fn announce_stop(&self) -> Result<(), FleetError> {
        self.fleet.as_ref().map_or(Ok(()), |fleet| fleet.writer.lock().0.publish_status(&[]))
    }

    /// Returns the recent flows of all clients, and whether every proxy and client is included.
    pub fn read_client_flows(&self) -> (Vec<FlowStatus>, bool) {
        let view = self.read_fleet_view();
        let snapshots = view.iter_snapshots().map(|(_, snapshot)| snapshot);
        let is_complete = view.describe_missing_proxies().is_none()
            && !snapshots.clone().any(|snapshot| snapshot.health.has_unnamed_clients);
        (merge_flows(snapshots.flat_map(|snapshot| &snapshot.clients)), is_complete)
    }

    pub(super) fn read_local_view(&self) -> FleetView {
        let report = Ok(Arc::new(Snapshot::from_meter(&self.meter, &self.quotas)));
        let member = Member { record: self.record.clone(), is_self: true, is_hidden: false, report };
        let fleet_size = self.meter.health.get_recent_health().fleet_size;
        FleetView { members: vec![member], fleet_size, ..FleetView::default() }
    }

    /// Falls back to the local view, with the cause, if the store cannot be read.
    pub(super) fn read_fleet_view(&self) -> FleetView {
        let Some(fleet) = &self.fleet else { return self.read_local_view() };
        let others = fleet.reader.lock().read_other_proxies(&self.record.id);
        let mut view = self.read_local_view();
        match others {
            Err(error) => view.fleet_error = Some(error),
            Ok(OtherProxies { members, stopping_count, own_config_digest }) => {
                view.members[0].record.config_digest = own_config_digest;
                view.members.extend(members);
                view.unlisted_count = view.fleet_size.unwrap_or(0).saturating_sub(view.members.len() + stopping_count);
                (view.is_fleet, view.fleet_size) = (true, Some(view.members.len() + view.unlisted_count));
            }
        }
        view
    }
}

impl FleetReader {
    fn read_other_proxies(&mut self, own_id: &str) -> Result<OtherProxies, FleetReadError> {
        self.cache.take_if(|(read_at, _)| read_at.elapsed() > CACHE_TTL);
        let (_, result) = self.cache.get_or_insert_with(|| {
            let result = self.exchange.read_reports().map_err(|error| match error.is_permission_denied() {
                true => FleetReadError::PermissionDenied,
                false => FleetReadError::StoreUnavailable,
            });
            (Instant::now(), result.map(|reports| OtherProxies::from_reports(reports, own_id)))
        });
        result.clone()
    }
}

impl OtherProxies {
    fn from_reports(mut reports: Vec<MemberReport>, own_id: &str) -> Self {
        // The largest snapshots are the ones that exceed the limit.
        reports.sort_by_key(|report| report.status.as_ref().map(|status| Snapshot::get_decoded_size(&status.payload)));
        let (mut others, mut remaining_bytes) = (Self::default(), MAX_FLEET_BYTES);
        for MemberReport { member: record, status } in reports {
            let report = match status {
                _ if record.id == own_id => {
                    others.own_config_digest = record.config_digest;
                    continue;
                }
                Some(PublishedStatus { age, payload, .. }) if payload.is_empty() => {
                    others.stopping_count += usize::from(age <= PublishedStatus::MAX_AGE);
                    continue;
                }
                Some(PublishedStatus { age, .. }) if age > PublishedStatus::MAX_AGE => Err(Absence::Stale(age)),
                Some(PublishedStatus { payload, .. }) => {
                    Snapshot::from_bytes(&payload, &mut remaining_bytes).map(Arc::new).ok_or(Absence::Unreadable)
                }
                None => Err(Absence::Unpublished),
            };
            others.members.push(Member { record, is_self: false, is_hidden: false, report });
        }
        others.members.sort_by(|left, right| left.record.name.cmp(&right.record.name));
        others
    }
}
