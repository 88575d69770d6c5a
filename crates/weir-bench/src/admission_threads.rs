//! Measures weir-quota in this process, on one thread and on two.

use std::hint::black_box;
use std::sync::Barrier;
use std::task::Waker;
use std::thread;
use std::time::{Duration, Instant};

use weir_quota::{Admit, Change, Direction, Entity, Key, Mode, Name, QuotaSubject, Quotas, Waiter};
use weir_tests::pin_thread;

use crate::table::{self, compute_median, format_median_range, format_number};

const ROUND_COUNT: usize = 7;
const SAMPLE_DURATION: Duration = Duration::from_millis(100);
const REQUEST_BYTES: u64 = 256;

#[derive(Clone, Copy)]
enum Operation {
    /// Admits and settles a request, and computes its throttle time.
    Request,
    /// Acquires and releases the permits of an address and of a client, and resolves the client's budget.
    Connection,
}

#[derive(Clone, Copy)]
struct Case {
    operation: Operation,
    /// Whether all threads have the same client.id, user and address.
    is_shared: bool,
    /// Busy time after each operation, in place of the proxy's parsing and system calls.
    other_work: Duration,
}

pub fn print_table() {
    table::print_header(["In process, thousands per second", "One thread", "Two threads", "Ratio"]);
    for (name, operation, is_shared, other_work_micros) in [
        ("Requests, separate buckets", Operation::Request, false, 0),
        ("Requests, one bucket", Operation::Request, true, 0),
        ("Requests, one bucket, 7 µs apart", Operation::Request, true, 7),
        ("Connections, separate clients", Operation::Connection, false, 0),
        ("Connections, one client", Operation::Connection, true, 0),
        ("Connections, one client, 200 µs apart", Operation::Connection, true, 200),
    ] {
        let case = Case { operation, is_shared, other_work: Duration::from_micros(other_work_micros) };
        let rounds = [(); ROUND_COUNT].map(|()| [1, 2].map(|thread_count| measure_rate(case, thread_count)));
        let rates = [0, 1].map(|index| format_number(compute_median(rounds.map(|round| round[index])) / 1000.0));
        table::print_row(name, rates.into_iter().chain([format_median_range(&rounds.map(|[one, two]| two / one))]));
    }
}

/// Returns the operations per second of all threads.
fn measure_rate(case: Case, thread_count: u8) -> f64 {
    let entity = Entity { client_id: Name::Default, ..Entity::default() };
    let rules = [Key::ProducerByteRate, Key::MaxConnections].map(|key| Change::new(entity.clone(), key, Some(1e12)));
    let quotas = Quotas::new(rules.iter().filter_map(Change::to_rule), Duration::from_secs(1));
    let (quotas, barrier) = (&quotas, &Barrier::new(thread_count.into()));
    thread::scope(|scope| {
        let spawn_thread = |index: u8| {
            scope.spawn(move || {
                let _affinity = pin_thread(index.into());
                barrier.wait();
                run_operations(quotas, case, if case.is_shared { 0 } else { index })
            })
        };
        let threads: Vec<_> = (0..thread_count).map(spawn_thread).collect();
        threads.into_iter().map(|thread| thread.join().expect("a benchmark thread panicked")).sum()
    })
}

fn run_operations(quotas: &Quotas, case: Case, client_index: u8) -> f64 {
    let name = format!("client-{client_index}");
    let client = QuotaSubject::Client { user: &name, client_id: name.as_bytes() };
    let address = QuotaSubject::Address([10, 0, 0, client_index].into());
    let resolve_budget = |now| quotas.resolve_budget(Mode::Enforce, Direction::Produce, client, &[1], now);
    let start = Instant::now();
    let (budget, mut waiter) = (resolve_budget(start).expect("a rule applies"), Waiter::new(Waker::noop().clone()));
    let (mut now, mut operation_count) = (start, 0);
    while now < start + SAMPLE_DURATION {
        match case.operation {
            Operation::Request => {
                let Admit::Now(reservation) = budget.admit_request(REQUEST_BYTES, &mut waiter, now) else {
                    panic!("the limit was reached")
                };
                reservation.settle_bytes(REQUEST_BYTES, now);
                black_box(budget.compute_throttle_time(now));
            }
            Operation::Connection => {
                let permits = [address, client].map(|subject| quotas.acquire_connection_permit(subject).ok());
                black_box((permits, resolve_budget(now)));
            }
        }
        operation_count += 1;
        now = Instant::now();
        let resume_at = now + case.other_work;
        while now < resume_at {
            now = Instant::now();
        }
    }
    f64::from(operation_count) / (now - start).as_secs_f64()
}
