//! The threads that allocate shares. The allocator does no I/O itself, so it keeps its schedule while the fleet's store
//! or the disk is unresponsive.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, TryRecvError, sync_channel};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use anyhow::anyhow;
use parking_lot::Mutex;
use weir_admin::DataSources;
use weir_meter::Meter;
use weir_overload::OverloadControl;
use weir_quota::{ALLOCATION_INTERVAL, BucketId, Demand, ShareAllocator};
use weir_store::{DemandCounters, FleetStore, ShareFile};

use super::control_loop::ConnectionHealth;
use super::supervisor::{StopSignal, Supervisor};

/// Totals that take longer are treated as unavailable. It bounds how long a new client has only an idle budget's share.
const TOTALS_TIMEOUT: Duration = Duration::from_millis(500);
/// The store is reported as unavailable after this many consecutive exchanges have exceeded [`TOTALS_TIMEOUT`].
const MAX_LATE_EXCHANGES: u32 = 3;
/// After a fleet store failure, totals are ignored for this long, so that every proxy has reported its demand again.
const RECOVERY_DELAY: Duration = Duration::from_millis(2500);
const SHARE_SAVE_INTERVAL: Duration = Duration::from_secs(1);

/// This proxy's demand, and the channel for the fleet's totals, which is closed if they are unavailable.
type ExchangeRequest = (Vec<(BucketId, Demand)>, SyncSender<Vec<Demand>>);

/// Returns the allocator's thread, which must be unparked when tenants may have been added.
pub fn spawn_threads(
    supervisor: &Supervisor,
    sources: &DataSources,
    overload: Arc<OverloadControl>,
    state_dir: &Path,
    fleet: Option<&FleetStore>,
) -> io::Result<Thread> {
    let allocator = Arc::new(Mutex::new(ShareAllocator::new(Arc::clone(sources.rule_store.quotas()), Instant::now())));
    let mut exchange = None;
    if let Some(counters) = fleet.map(DemandCounters::new) {
        let (share_file, allocator) = (ShareFile::new(state_dir), Arc::clone(&allocator));
        if let Some((shares, age)) = share_file.read_shares() {
            allocator.lock().restore_shares(shares, age, Instant::now());
        }
        supervisor.spawn_thread("weir-shares", move |stop| save_shares(&allocator, &share_file, stop))?;
        let ((sender, requests), meter) = (sync_channel(1), Arc::clone(&sources.meter));
        supervisor.spawn_thread("weir-demand", move |_| exchange_demand(counters, &requests, &meter))?;
        exchange = Some(DemandExchange { requests: sender, late_reply: None });
    }
    let sources = sources.clone();
    supervisor
        .spawn_thread("weir-allocator", move |stop| allocate_shares(&sources, &allocator, &overload, exchange, stop))
}

fn allocate_shares(
    DataSources { meter, rule_store, .. }: &DataSources,
    allocator: &Mutex<ShareAllocator>,
    overload: &OverloadControl,
    mut exchange: Option<DemandExchange>,
    stop: &StopSignal,
) {
    while !stop.is_set() {
        if !rule_store.quotas().is_shared() {
            thread::park();
            continue;
        }
        let started_at = Instant::now();
        let mut local_demand = allocator.lock().measure_demand(started_at);
        let bucket_count = local_demand.len();
        local_demand.extend(exchange.iter().flat_map(|_| overload.collect_demand()));
        let (bucket_demand, overload_demand) = local_demand.split_at(bucket_count);
        match exchange.as_mut().and_then(|exchange| exchange.request_totals(&local_demand)) {
            Some(totals) => {
                meter.health.set_fleet_size(allocator.lock().allocate_shares(bucket_demand, &totals, Instant::now()));
                overload.set_fleet_totals(overload_demand, &totals[bucket_count..]);
            }
            None => {
                allocator.lock().allocate_without_totals(bucket_demand, Instant::now());
                overload.set_fleet_totals(&[], &[]);
            }
        }
        stop.wait_timeout(ALLOCATION_INTERVAL.saturating_sub(started_at.elapsed()));
    }
}

/// The allocator's end of the channel to [`exchange_demand`].
struct DemandExchange {
    requests: SyncSender<ExchangeRequest>,
    /// The reply channel of a request that has timed out. No request is sent until that one completes.
    late_reply: Option<Receiver<Vec<Demand>>>,
}

impl DemandExchange {
    fn request_totals(&mut self, local_demand: &[(BucketId, Demand)]) -> Option<Vec<Demand>> {
        if self.late_reply.as_ref().is_some_and(|reply| reply.try_recv() == Err(TryRecvError::Empty)) {
            return None;
        }
        let (sender, reply) = sync_channel(1);
        self.requests.try_send((local_demand.to_vec(), sender)).ok()?;
        let totals = reply.recv_timeout(TOTALS_TIMEOUT).ok();
        self.late_reply = totals.is_none().then_some(reply);
        totals
    }
}

/// Runs until the allocator's thread returns.
fn exchange_demand(mut counters: DemandCounters, requests: &Receiver<ExchangeRequest>, meter: &Meter) {
    let mut health = ConnectionHealth::new("shares", meter);
    let (mut totals_valid_from, mut late_count) = (Instant::now(), 0_u32);
    for (local_demand, reply) in requests {
        let started_at = Instant::now();
        let result = counters.exchange_demand(&local_demand).map_err(anyhow::Error::from);
        late_count = if started_at.elapsed() > TOTALS_TIMEOUT { late_count.saturating_add(1) } else { 0 };
        let result = result.and_then(|totals| match late_count {
            ..MAX_LATE_EXCHANGES => Ok(totals),
            _ => Err(anyhow!("the fleet store's responses take longer than {TOTALS_TIMEOUT:?}")),
        });
        match health.record_result(result) {
            Some(totals) if Instant::now() >= totals_valid_from => _ = reply.send(totals),
            Some(_) => {}
            None => totals_valid_from = Instant::now() + RECOVERY_DELAY,
        }
    }
}

fn save_shares(allocator: &Mutex<ShareAllocator>, share_file: &ShareFile, stop: &StopSignal) {
    while !stop.wait_timeout(SHARE_SAVE_INTERVAL) {
        let shares = allocator.lock().collect_restricted_shares(Instant::now());
        share_file.write_shares(&shares);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn late_totals_are_discarded_and_do_not_block_allocator() {
        let (sender, requests) = sync_channel(1);
        let mut exchange = DemandExchange { requests: sender, late_reply: None };
        assert_eq!([(); 3].map(|()| exchange.request_totals(&[])), [None, None, None]);
        let [(_, late_reply)] = &Vec::from_iter(requests.try_iter())[..] else { panic!("expected one request") };
        late_reply.send(vec![Demand::default()]).unwrap();
        assert_eq!(exchange.request_totals(&[]), None);
        assert_eq!(requests.try_iter().count(), 1);
    }
}
