//! Tests of the rate limiter in simulated time.

mod admission;
mod backfills;
mod bucket_ids;
mod fairness;
mod fetch_size;
mod precedence;
mod rate_estimator;
mod rule_changes;
mod share_allocation;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::task::{Wake, Waker};
use std::time::{Duration, Instant};

use proptest::test_runner::{Config, RngSeed};

use crate::{Admit, Budget, Direction, Entity, Key, Mode, Name, QuotaSubject, Quotas, Rule, Scope, Waiter};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Default)]
struct WakeFlag(AtomicBool);

impl Wake for WakeFlag {
    fn wake(self: Arc<Self>) {
        self.0.store(true, Ordering::Relaxed);
    }
}

fn create_waiter() -> Waiter {
    Waiter::new(Waker::noop().clone())
}

fn try_send(budget: &Budget, bytes: u64, waiter: &mut Waiter, now: Instant) -> bool {
    let Admit::Now(reservation) = budget.admit_request(bytes, waiter, now) else { return false };
    reservation.settle_bytes(bytes, now);
    true
}

fn create_proptest_config() -> Config {
    Config { rng_seed: RngSeed::Fixed(9092), failure_persistence: None, ..Config::default() }
}

#[expect(clippy::disallowed_methods, reason = "Instant has no other constructor")]
fn get_start_time() -> Instant {
    Instant::now()
}

fn create_rule(user: Name, client_id: Name, rate: u64) -> Rule {
    let entity = Entity { user, client_id, ..Entity::default() };
    Rule {
        entity,
        key: Key::ProducerByteRate,
        value: rate as f64,
        scope: Scope::Broker,
        window: None,
        mode: Mode::Enforce,
    }
}

fn create_per_client_quotas(rate: u64, window: Duration) -> Quotas {
    Quotas::new([create_rule(Name::Absent, Name::Default, rate)], window)
}

fn resolve_client_budget(quotas: &Quotas, client_id: &str, now: Instant) -> Budget {
    quotas
        .resolve_budget(
            Mode::Enforce,
            Direction::Produce,
            QuotaSubject::Client { user: "user", client_id: client_id.as_bytes() },
            &[1],
            now,
        )
        .unwrap()
}
