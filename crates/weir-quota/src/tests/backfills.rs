//! Live consumers and backfills that share one bucket. Each retries only on its timer or its waker, and obeys its pause.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Debt, Reservation, TrafficClass};

const RATE: u64 = 100_000;
const TICK: Duration = Duration::from_millis(1);
const ROUND_TRIP_TIME: Duration = Duration::from_millis(2);

struct Consumer {
    budget: Budget,
    waiter: Waiter,
    woken: Arc<WakeFlag>,
    /// The amount that a fetch reserves, and the size of its response.
    sizes: (u64, u64),
    /// The minimum time between two fetches.
    interval: Duration,
    in_flight: Option<Reservation>,
    retry_at: Option<Instant>,
    /// When the next fetch would be sent if there were no quota.
    due_at: Instant,
    received_bytes: u64,
    max_delay: Duration,
}

struct Simulation {
    quotas: Quotas,
    consumers: Vec<Consumer>,
    now: Instant,
}

impl Consumer {
    fn poll_admission(&mut self, now: Instant) {
        let is_woken = self.woken.0.swap(false, Ordering::Relaxed) && self.in_flight.is_none() && now >= self.due_at;
        if !is_woken && self.retry_at.is_none_or(|retry_at| now < retry_at) {
            return;
        }
        if let Some(reservation) = self.in_flight.take() {
            reservation.settle_bytes(self.sizes.1, now);
            self.received_bytes += self.sizes.1;
            self.due_at = now + self.interval;
            self.retry_at = Some(now + self.interval.max(self.budget.compute_client_pause(&self.waiter, now)));
            return;
        }
        self.retry_at = match self.budget.admit_request(self.sizes.0, &mut self.waiter, now) {
            Admit::At(retry_at) => Some(retry_at),
            Admit::WhenWoken => None,
            Admit::Now(reservation) => {
                (self.in_flight, self.max_delay) = (Some(reservation), self.max_delay.max(now - self.due_at));
                Some(now + ROUND_TRIP_TIME)
            }
        };
    }
}

impl Simulation {
    fn new() -> Self {
        let rule = Rule {
            key: Key::ConsumerByteRate,
            scope: Scope::Cluster,
            ..create_rule(Name::Default, Name::Absent, RATE)
        };
        Self { quotas: Quotas::new([rule], 10 * TICK), consumers: Vec::new(), now: get_start_time() }
    }

    fn add_consumer(&mut self, class: TrafficClass, client_id: u8, sizes: (u64, u64), interval: Duration) {
        let subject = QuotaSubject::Client { user: "user", client_id: &[client_id] };
        let budget = self.quotas.resolve_budget(Mode::Enforce, Direction::Fetch, subject, &[1], self.now).unwrap();
        let woken = Arc::new(WakeFlag(true.into()));
        let mut waiter = Waiter::new(woken.clone().into());
        waiter.class = class;
        let (in_flight, retry_at, received_bytes, max_delay) = Default::default();
        let due_at = self.now;
        self.consumers.push(Consumer {
            budget,
            waiter,
            woken,
            sizes,
            interval,
            in_flight,
            retry_at,
            due_at,
            received_bytes,
            max_delay,
        });
    }

    fn run_for(&mut self, seconds: u32) {
        for _ in 0..seconds * 1000 {
            self.now += TICK;
            self.consumers.iter_mut().for_each(|consumer| consumer.poll_admission(self.now));
        }
    }

    fn sum_bytes(&self, class: TrafficClass) -> u64 {
        let consumers = self.consumers.iter().filter(|consumer| consumer.waiter.class == class);
        consumers.map(|consumer| consumer.received_bytes).sum()
    }
}

#[test]
fn live_consumer_does_not_wait_for_backfills() {
    // An idle consumer's estimate is far too low, and a consumer whose last response was limited has a high one.
    for (live_sizes, backfill_bytes, backfill_count, client_id) in [
        ((100, 2000), 500_000, 1, 0),
        ((100, 7000), 500_000, 8, 0),
        ((12_000, 2000), 500_000, 8, 1),
        ((7000, 7000), 2000, 8, 0),
    ] {
        let mut simulation = Simulation::new();
        simulation.add_consumer(TrafficClass::Normal, 0, live_sizes, 100 * TICK);
        for _ in 0..backfill_count {
            simulation.add_consumer(TrafficClass::Backfill, client_id, (backfill_bytes, backfill_bytes), TICK);
        }
        simulation.run_for(100);
        let max_delay = simulation.consumers[0].max_delay;
        assert!(max_delay <= 3 * TICK, "{live_sizes:?}, {backfill_count} × {backfill_bytes}: {max_delay:?}");
        let total = simulation.sum_bytes(TrafficClass::Normal) + simulation.sum_bytes(TrafficClass::Backfill);
        assert!((99 * RATE..=101 * RATE + backfill_bytes).contains(&total), "{total}");
    }
}

#[test]
fn backfill_gets_a_tenth_beside_saturating_live_consumers() {
    for (live_bytes, backfill_bytes) in [(5000, 5000), (1000, 50_000), (100_000, 1000)] {
        let mut simulation = Simulation::new();
        (0..4).for_each(|id| simulation.add_consumer(TrafficClass::Normal, id, (live_bytes, live_bytes), TICK));
        simulation.add_consumer(TrafficClass::Backfill, 0, (backfill_bytes, backfill_bytes), TICK);
        simulation.run_for(100);
        let percent = simulation.sum_bytes(TrafficClass::Backfill) as f64 / RATE as f64;
        // Small live fetches leave more, because each of their timers is rounded up to a tick.
        let max_percent = if live_bytes < 5000 { 20.0 } else { 12.0 };
        assert!((8.0..max_percent).contains(&percent), "{live_bytes} and {backfill_bytes}: {percent:.1}%");
    }
}

#[test]
fn both_classes_wait_for_imported_debt() {
    let mut simulation = Simulation::new();
    simulation.add_consumer(TrafficClass::Normal, 0, (100, 100), TICK);
    simulation.add_consumer(TrafficClass::Backfill, 1, (100, 100), TICK);
    let (id, _) =
        simulation.quotas.list_budgets(Mode::Enforce, QuotaSubject::Client { user: "user", client_id: b"" })[0];
    simulation.quotas.import_debt(id, Debt { amount: 10 * RATE as i64, rate: RATE }, simulation.now);
    simulation.run_for(9);
    assert!(simulation.consumers.iter().all(|consumer| consumer.received_bytes == 0));
    simulation.run_for(3);
    assert!(simulation.consumers.iter().all(|consumer| consumer.received_bytes > 0));
}

proptest! {
    #![proptest_config(Config { cases: 32, max_shrink_iters: 50, ..create_proptest_config() })]

    #[test]
    fn classes_get_full_rate_within_bound_and_none_starves(
        consumers in vec((any::<bool>(), 0..3u8, prop_oneof![500..2000u64, 2000..30_000u64], 1..4u64), 1..6),
    ) {
        let mut simulation = Simulation::new();
        for &(is_backfill, client_id, bytes, estimate_halves) in &consumers {
            let class = if is_backfill { TrafficClass::Backfill } else { TrafficClass::Normal };
            simulation.add_consumer(class, client_id, (bytes * estimate_halves / 2, bytes), TICK);
        }
        let (max_excess, mut previous_total) = (consumers.iter().map(|consumer| consumer.2).sum::<u64>() + RATE / 100, 0);
        for _ in 0..30 {
            simulation.run_for(1);
            let total = simulation.sum_bytes(TrafficClass::Normal) + simulation.sum_bytes(TrafficClass::Backfill);
            prop_assert!(total - std::mem::replace(&mut previous_total, total) <= RATE + max_excess);
        }
        prop_assert!((27 * RATE..=30 * RATE + max_excess).contains(&previous_total), "{previous_total}");
        prop_assert!(simulation.consumers.iter().all(|consumer| simulation.now - consumer.due_at < 20 * SECOND));
    }
}
