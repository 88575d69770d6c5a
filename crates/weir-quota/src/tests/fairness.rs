//! Connections that share one bucket. Each retries only on its timer or its waker, so a lost wake-up stalls it.

use proptest::collection::vec;
use proptest::prelude::*;

use super::*;
use crate::{Change, ClientKey, Reservation};

const TICK: Duration = Duration::from_millis(1);
const MEGABYTE: u64 = 1_000_000;

struct Sender {
    user: &'static str,
    client_id: String,
    request_bytes: u64,
    /// If set, the request passes a topic gate, and only this many of its bytes belong to the topic.
    topic_bytes: Option<u64>,
    /// The time from an admission to the next request.
    interval: Duration,
    changes_client_id: bool,
    budget: Option<Budget>,
    waiter: Waiter,
    woken: Arc<WakeFlag>,
    retry_at: Option<Instant>,
    waiting_since: Option<Instant>,
    sent_bytes: u64,
    max_wait: Duration,
    max_pause: Duration,
}

impl Sender {
    fn new(client_id: impl ToString, request_bytes: u64) -> Self {
        let woken = Arc::new(WakeFlag(true.into()));
        Self {
            user: "user",
            client_id: client_id.to_string(),
            request_bytes,
            topic_bytes: None,
            interval: TICK,
            changes_client_id: false,
            budget: None,
            waiter: Waiter::new(woken.clone().into()),
            woken,
            retry_at: None,
            waiting_since: None,
            sent_bytes: 0,
            max_wait: Duration::ZERO,
            max_pause: Duration::ZERO,
        }
    }

    fn poll_admission(&mut self, quotas: &Quotas, now: Instant) {
        if !self.woken.0.swap(false, Ordering::Relaxed) && self.retry_at.is_none_or(|retry_at| now < retry_at) {
            return;
        }
        let (user, client_id) = (self.user, self.client_id.as_bytes());
        let resolve = |subject| quotas.resolve_budget(Mode::Enforce, Direction::Produce, subject, &[1], now).unwrap();
        let budget = self.budget.get_or_insert_with(|| match self.topic_bytes {
            Some(_) => resolve(QuotaSubject::Topic(b"orders")).with_client(ClientKey::new(user, client_id)),
            None => resolve(QuotaSubject::Client { user, client_id }),
        });
        let gate = self.topic_bytes.map_or(budget.clone(), |_| Budget::with_topic_gate(None, budget));
        self.waiting_since.get_or_insert(now);
        self.retry_at = match gate.admit_request(self.request_bytes, &mut self.waiter, now) {
            Admit::At(retry_at) => Some(retry_at),
            Admit::WhenWoken => None,
            Admit::Now(reservation) => {
                self.send_request(reservation, now);
                Some(now + self.interval)
            }
        };
    }

    fn send_request(&mut self, reservation: Reservation, now: Instant) {
        let budget = self.budget.as_ref().unwrap();
        self.topic_bytes.inspect(|bytes| budget.charge_bytes(*bytes, now));
        reservation.settle_bytes(self.request_bytes, now);
        self.woken.0.store(false, Ordering::Relaxed);
        self.sent_bytes += self.topic_bytes.unwrap_or(self.request_bytes);
        self.max_wait = self.max_wait.max(now - self.waiting_since.take().unwrap());
        self.max_pause = self.max_pause.max(budget.compute_client_pause(&self.waiter, now));
        if self.changes_client_id {
            (self.client_id, self.budget) = (format!("{}+", self.client_id), None);
        }
    }
}

/// All users match one pattern, and so share one bucket. The topic `orders` has another.
fn create_shared_quotas(rate: u64) -> Quotas {
    let rule = create_rule(Name::from_glob("*"), Name::Absent, rate);
    let entity = Entity { topic: Name::Exact("orders".into()), ..Entity::default() };
    Quotas::new([Rule { entity, ..rule.clone() }, rule], Duration::from_millis(10))
}

/// Returns the end time. A wait that is still in progress counts toward `max_wait`.
fn run_senders(quotas: &Quotas, senders: &mut [Sender], start: Instant, seconds: u32) -> Instant {
    let end = start + seconds * SECOND;
    for now in (0..seconds * 1000).map(|tick| start + tick * TICK) {
        senders.iter_mut().for_each(|sender| sender.poll_admission(quotas, now));
    }
    for sender in senders {
        sender.max_wait = sender.max_wait.max(end - sender.waiting_since.unwrap_or(end));
    }
    end
}

fn simulate_senders(rate: u64, senders: impl IntoIterator<Item = Sender>, seconds: u32) -> Vec<Sender> {
    let mut senders: Vec<_> = senders.into_iter().collect();
    run_senders(&create_shared_quotas(rate), &mut senders, get_start_time(), seconds);
    senders
}

#[track_caller]
fn assert_equal_shares(first: &[Sender], second: &[Sender]) {
    let [first, second] = [first, second].map(|senders| senders.iter().map(|sender| sender.sent_bytes).sum::<u64>());
    assert!(first.abs_diff(second) < (first + second) / 20, "{first} and {second}");
}

#[test]
fn small_client_neither_waits_nor_pauses_for_greedy_clients() {
    for (rate, batch_bytes, id_count, is_topic) in [
        (20_000, 16_384, 1, false),
        (20_000, 16_384, 50, false),
        (MEGABYTE, MEGABYTE, 1, false),
        (MEGABYTE, MEGABYTE, 50, false),
        (MEGABYTE, MEGABYTE, 50, true),
    ] {
        let create_sender =
            |client_id, bytes| Sender { topic_bytes: is_topic.then_some(bytes), ..Sender::new(client_id, bytes) };
        let greedy = (0..50).map(|index| create_sender(format!("producer-{}", index % id_count), batch_bytes));
        let small = Sender { interval: SECOND / 2, ..create_sender("small".into(), 100) };
        let senders = simulate_senders(rate, greedy.chain([small]), 110);
        let Sender { max_wait, max_pause, .. } = senders[50];
        assert!(max_wait.max(max_pause) <= 10 * TICK, "{rate} B/s, {id_count} ids: {max_wait:?}, {max_pause:?}");
        assert!(
            senders[..50].iter().all(|sender| sender.sent_bytes >= 2 * batch_bytes && sender.max_pause > SECOND / 2)
        );
    }
}

#[test]
fn connections_earn_no_share() {
    let many_connections = (0..20).map(|_| Sender::new("many", 5000));
    let senders = simulate_senders(100_000, many_connections.chain([Sender::new("one", 3000)]), 60);
    assert_equal_shares(&senders[..20], &senders[20..]);
    assert_equal_shares(&senders[..10], &senders[10..20]);
}

#[test]
fn client_ids_earn_principal_no_share() {
    let many_ids = (0..20).map(|index| Sender::new(index, 5000));
    let senders =
        simulate_senders(100_000, many_ids.chain([Sender { user: "other", ..Sender::new("one", 20_000) }]), 60);
    assert_equal_shares(&senders[..20], &senders[20..]);
}

#[test]
fn clients_share_bucket_by_bytes() {
    let senders = simulate_senders(100_000, [Sender::new("small", 1000), Sender::new("large", 100_000)], 60);
    assert_equal_shares(&senders[..1], &senders[1..]);
}

#[test]
fn new_client_ids_do_not_starve_old_client() {
    let rotating = (0..4).map(|index| Sender { changes_client_id: true, ..Sender::new(index, 2000) });
    let senders = simulate_senders(100_000, rotating.chain([Sender::new("old", 20_000)]), 60);
    assert!(senders[4].sent_bytes > 60 * 100_000 / 10, "{}", senders[4].sent_bytes);
}

#[test]
fn topic_queue_counts_only_topic_bytes() {
    let mixed = Sender { topic_bytes: Some(100), ..Sender::new("app", MEGABYTE) };
    let senders = simulate_senders(10_000, [mixed, Sender { topic_bytes: Some(1000), ..Sender::new("app", 1000) }], 30);
    assert!(senders[0].max_wait < SECOND / 2, "{:?}", senders[0].max_wait);
    assert_equal_shares(&senders[..1], &senders[1..]);
}

#[test]
fn raise_and_forgive_reset_queue_history() {
    for (new_rate, other_client_id) in [(1000, "large"), (1000, "small"), (MEGABYTE, "large"), (MEGABYTE, "small")] {
        let quotas = create_shared_quotas(1000);
        let mut senders = [Sender::new(other_client_id, 1000), Sender::new("large", MEGABYTE)];
        let now = run_senders(&quotas, &mut senders, get_start_time(), 5);
        assert_eq!(senders[1].sent_bytes, MEGABYTE);

        if new_rate == 1000 {
            quotas.buckets().forgive_debts(
                quotas.list_budgets(Mode::Enforce, QuotaSubject::Client { user: "user", client_id: b"" })[0].0,
                now,
            );
        } else {
            quotas.apply_changes([Change::from(create_rule(Name::from_glob("*"), Name::Absent, new_rate))], now);
            senders.iter_mut().for_each(|sender| sender.budget = None);
        }
        run_senders(&quotas, &mut senders, now, 3);
        assert!(senders[1].sent_bytes >= 2 * MEGABYTE, "{new_rate} B/s, beside {other_client_id}");
    }
}

#[test]
fn overdraft_covers_five_requests_under_any_key() {
    for (key, value) in [(Key::ProducerByteRate, 1.0), (Key::RequestRate, 0.001), (Key::RequestPercentage, 1e-6)] {
        let rule = Rule { key, value, ..create_rule(Name::Absent, Name::Default, 1) };
        let now = get_start_time();
        let budget = resolve_client_budget(&Quotas::new([rule], SECOND), "java", now);
        let admissions = (0..10).map_while(|_| budget.admit_on_overdraft(16 << 10, &mut create_waiter(), now));
        assert_eq!(admissions.map(|reservation| reservation.settle_bytes(16 << 10, now)).count(), 5, "{key:?}");
    }
}

#[test]
fn underestimated_requests_cannot_bypass_repeatedly() {
    let (quotas, start, mut total) = (create_shared_quotas(100_000), get_start_time(), 0);
    for tick in 0..10_000 {
        let now = start + tick * TICK;
        let budget = resolve_client_budget(&quotas, &tick.to_string(), now);
        if let Admit::Now(reservation) = budget.admit_request(1000, &mut create_waiter(), now) {
            reservation.settle_bytes(MEGABYTE, now);
            total += MEGABYTE;
        }
    }
    assert_eq!(total, 2 * MEGABYTE);
}

/// Two threads can settle their reservations in either order.
#[test]
fn small_request_that_settles_after_large_one_does_not_take_over_its_debt() {
    let (quotas, start) = (create_shared_quotas(250_000), get_start_time());
    let [small, large] = ["small", "large"].map(|client_id| resolve_client_budget(&quotas, client_id, start));
    let [small_reservation, large_reservation] = [(&small, 150), (&large, MEGABYTE)].map(|(budget, bytes)| {
        let Admit::Now(reservation) = budget.admit_request(bytes, &mut create_waiter(), start) else { panic!() };
        reservation
    });
    large_reservation.settle_bytes(MEGABYTE, start);
    small_reservation.settle_bytes(150, start);

    assert_eq!(small.compute_client_pause(&create_waiter(), start), Duration::ZERO);
    assert!(large.compute_client_pause(&create_waiter(), start) > 3 * SECOND);
    assert!(matches!(small.admit_request(150, &mut create_waiter(), start + 2 * TICK), Admit::Now(_)));
}

#[test]
fn overdue_client_pauses_for_whole_debt() {
    let (quotas, now, mut waiter) = (create_shared_quotas(1000), get_start_time(), create_waiter());
    resolve_client_budget(&quotas, "first", now).charge_bytes(100_010, now);
    let budget = resolve_client_budget(&quotas, "second", now);
    assert_eq!(budget.compute_client_pause(&waiter, now), Duration::ZERO);
    assert!(budget.admit_on_overdraft(16 << 10, &mut waiter, now).is_none());
    assert_eq!(budget.compute_client_pause(&waiter, now), 100 * SECOND);
}

proptest! {
    #![proptest_config(Config { cases: 32, max_shrink_iters: 50, ..create_proptest_config() })]

    #[test]
    fn clients_get_full_rate_within_bound_and_none_starves(
        clients in vec((0..2usize, 0..4u8, prop_oneof![200..2000u64, 2000..50_000u64], any::<bool>()), 1..8),
    ) {
        const RATE: u64 = 100_000;
        let senders = clients.iter().map(|&(user, client_id, bytes, changes_client_id)| {
            Sender { user: ["alice", "bob"][user], changes_client_id, ..Sender::new(client_id, bytes) }
        });
        let senders = simulate_senders(RATE, senders, 20);
        let total: u64 = senders.iter().map(|sender| sender.sent_bytes).sum();
        let max_request = senders.iter().map(|sender| sender.request_bytes).max().unwrap();
        prop_assert!((20 * RATE - RATE / 10..=20 * RATE + RATE / 100 + max_request).contains(&total), "{total}");
        let waits: Vec<_> = senders.iter().map(|sender| (sender.max_wait, sender.sent_bytes)).collect();
        prop_assert!(waits.iter().all(|(max_wait, _)| *max_wait < 15 * SECOND), "{waits:?}");
    }
}
