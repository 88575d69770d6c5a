//! A fleet of real monitors and controllers, against a broker that is modelled by rates. Durations are in seconds.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use weir_quota::{BucketId, Demand, Tenancy};

use crate::CONTROL_INTERVAL;
use crate::client::{ClientIdentity, ClientLoad, ClientUsage};
use crate::controller::QueueStats;
use crate::fleet::RemoteTotals;
use crate::monitor::{BrokerMonitor, IntervalCounts};

pub const CAPACITY: f64 = 6000.0;
const INTERVAL: f64 = CONTROL_INTERVAL.as_secs_f64();
/// The time that a request spends outside the broker's queue, on a local network.
const BASE_LATENCY: f64 = 0.0005;
const REQUEST_COST: u64 = 50_000;

/// One proxy with one client.
pub struct Proxy {
    /// The client keeps at most this many requests in flight, and sends at most `max_rate` per second.
    pub connection_count: f64,
    pub max_rate: f64,
    pub rate: f64,
    pub monitor: BrokerMonitor,
    client: Arc<ClientLoad>,
    reported: Vec<(BucketId, Demand)>,
    remote: RemoteTotals,
}

pub struct Fleet {
    pub proxies: Vec<Proxy>,
    pub capacity: f64,
    /// Replication, long polls or the network.
    pub added_latency: f64,
    pub bypassing_connections: f64,
    pub has_unread_writes: bool,
    /// The part of the queueing delay that no limit removes, as when other processes share the broker's CPU.
    pub min_delay: f64,
    store: HashMap<BucketId, Demand>,
    rng: Rng,
    interval_count: usize,
    now: Instant,
}

/// The means over one call of [`Fleet::run_for`].
#[derive(Debug, Default)]
pub struct Outcome {
    pub delay: f64,
    pub throughput: f64,
    pub rates: Vec<f64>,
    pub overloaded_fraction: f64,
}

impl Proxy {
    fn get_window(&self) -> f64 {
        self.connection_count.min(self.monitor.max_in_flight().unwrap_or(f64::INFINITY))
    }

    fn compute_rate(&self, latency: f64) -> f64 {
        self.max_rate.min(self.get_window() / latency)
    }
}

impl Fleet {
    pub fn new(seed: u64) -> Self {
        Self {
            proxies: Vec::new(),
            capacity: CAPACITY,
            added_latency: 0.0,
            bypassing_connections: 0.0,
            has_unread_writes: false,
            min_delay: 0.0,
            store: HashMap::new(),
            rng: Rng::with_seed(seed),
            interval_count: 0,
            now: super::get_start_time(),
        }
    }

    pub fn add_proxies(&mut self, count: usize, user: &str, connection_count: f64, max_rate: f64) {
        let identity = ClientIdentity { user, client_id: b"app", tenancy: &Tenancy::default() };
        self.proxies.extend((0..count).map(|_| Proxy {
            connection_count,
            max_rate,
            rate: 0.0,
            monitor: BrokerMonitor::new(1, true, self.now),
            client: Arc::new(ClientLoad::new(identity, identity.compute_ids(1))),
            reported: Vec::new(),
            remote: RemoteTotals::default(),
        }));
    }

    pub fn run_for(&mut self, seconds: f64) -> Outcome {
        let interval_count = (seconds / INTERVAL).round();
        let mut outcome = Outcome { rates: vec![0.0; self.proxies.len()], ..Outcome::default() };
        for _ in 0..interval_count as usize {
            outcome.delay += self.run_interval() / interval_count;
            for (rate, proxy) in outcome.rates.iter_mut().zip(&self.proxies) {
                *rate += proxy.rate / interval_count;
            }
            let is_overloaded = self.proxies[0].monitor.is_overloaded();
            outcome.overloaded_fraction += f64::from(is_overloaded) / interval_count;
        }
        Outcome { throughput: outcome.rates.iter().sum(), ..outcome }
    }

    /// The delay at which the broker serves what the clients send. It reaches 84% of its capacity with 8 requests queued.
    fn solve_delay(&self) -> f64 {
        let (mut low, mut high) = (1e-6_f64, 10.0);
        for _ in 0..20 {
            let delay = (low * high).sqrt();
            let latency = BASE_LATENCY + self.added_latency + delay;
            let offered_rate: f64 = self.proxies.iter().map(|proxy| proxy.compute_rate(latency)).sum();
            let load_delay = (delay - self.min_delay).max(0.0);
            let served_rate = self.capacity * load_delay / (load_delay + 1.5 / self.capacity);
            *(if offered_rate + self.bypassing_connections / latency > served_rate { &mut low } else { &mut high }) =
                delay;
        }
        low
    }

    fn run_interval(&mut self) -> f64 {
        let delay = self.solve_delay();
        let latency = BASE_LATENCY + self.added_latency + delay;
        (self.now, self.interval_count) = (self.now + CONTROL_INTERVAL, self.interval_count + 1);
        for (index, proxy) in self.proxies.iter_mut().enumerate() {
            let rng = &mut self.rng;
            proxy.rate = proxy.compute_rate(latency);
            let request_count = (proxy.rate * INTERVAL + rng.f64()) as u64;
            let (period, max_samples) = if proxy.monitor.is_suspect() { (10.0, 4) } else { (100.0, 1) };
            let sample_count = ((request_count as f64 / period + rng.f64()) as usize).min(max_samples);
            let generate_sample = |_| Duration::from_secs_f64(delay * (2.0 * rng.f64() - 1.0).exp());
            let is_backlogged = proxy.get_window() < proxy.connection_count && proxy.rate < proxy.max_rate;
            let cost = request_count * REQUEST_COST;
            let usage = ClientUsage { request_count, cost, weighted_cost: cost, wait_time: Duration::ZERO };
            let counts = IntervalCounts {
                request_count,
                delay_samples: (0..sample_count).map(generate_sample).collect(),
                has_unread_writes: self.has_unread_writes,
                queue: QueueStats {
                    mean_in_flight: request_count as f64 / INTERVAL * latency,
                    mean_latency: if request_count > 0 { latency } else { 0.0 },
                    mean_wake_up_time: 0.0,
                    backlog_fraction: is_backlogged.into(),
                },
                clients: vec![(Arc::clone(&proxy.client), usage)],
            };
            proxy.monitor.apply_counts(counts, &proxy.remote, self.now);
            // Proxies exchange every second interval, and not at the same time.
            if (index + self.interval_count).is_multiple_of(2) {
                exchange_demand(proxy, &mut self.store);
            }
        }
        delay
    }
}

fn exchange_demand(proxy: &mut Proxy, store: &mut HashMap<BucketId, Demand>) {
    for (id, demand) in std::mem::replace(&mut proxy.reported, proxy.monitor.collect_demand()) {
        store.entry(id).and_modify(|total| *total = *total - demand);
    }
    let add_demand = |(id, demand): &(BucketId, Demand)| {
        let total = store.entry(*id).or_default();
        *total = *total + *demand;
        *total
    };
    let totals: Vec<_> = proxy.reported.iter().map(add_demand).collect();
    proxy.remote = RemoteTotals::new(&proxy.reported, &totals);
}
