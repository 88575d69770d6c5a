//! The recent state of flows and limits, in simulated time.

use std::sync::Arc;
use std::time::{Duration, Instant};

use weir_quota::Direction::Produce;
use weir_quota::{Change, Entity, Key, Limit, Mode, Name, QuotaSubject, Quotas};

use crate::{ActivityRecorder, CounterKind, Meter, TopicReporter, UsageRecorder};

const SECOND: Duration = Duration::from_secs(1);
const CLIENT: QuotaSubject = QuotaSubject::Client { user: "alice", client_id: b"app" };

struct Simulation {
    meter: Meter,
    quotas: Quotas,
    usage: UsageRecorder,
    connection: Option<ActivityRecorder>,
    now: Instant,
}

impl Simulation {
    #[expect(clippy::disallowed_methods, reason = "provides the origin of simulated time")]
    fn new() -> Self {
        let (meter, mut connection) = (Meter::default(), ActivityRecorder::new([10, 0, 0, 1].into()));
        let usage = meter.get_client_recorder(Produce, "alice", b"app", "");
        connection.set_client(&usage);
        Self { meter, quotas: Quotas::new([], SECOND), usage, connection: Some(connection), now: Instant::now() }
    }

    fn set_rule(&self, key: Key, value: Option<f64>) {
        let entity = Entity { client_id: Name::Default, ..Entity::default() };
        self.quotas.apply_changes([Change::new(entity, key, value)], self.now);
    }

    /// Sets a byte rate, and charges `CLIENT` to it.
    fn create_limit(&self) -> Arc<dyn Limit> {
        self.set_rule(Key::ProducerByteRate, Some(1000.0));
        let budget = self.quotas.resolve_budget(Mode::Enforce, Produce, CLIENT, &[1], self.now).unwrap();
        budget.charge_bytes(100_000, self.now);
        Arc::clone(budget.get_binding_limit(self.now))
    }

    fn run_ticks(&mut self, tick_count: u32) {
        for _ in 0..tick_count {
            self.now += SECOND;
            self.meter.update_rates(&self.quotas, self.now);
        }
    }

    fn read_flow<T>(&self, read: impl FnOnce(crate::ActiveFlow) -> T) -> Option<T> {
        self.meter.lock_aggregator().iter_flows().next().map(read)
    }

    /// Returns the value and the rate of each limit's first bucket.
    fn list_limits(&self) -> Vec<(f64, f64)> {
        self.meter
            .lock_aggregator()
            .limits
            .iter()
            .map(|(_, row)| (row.buckets[0].allowed, row.buckets[0].rate))
            .collect()
    }
}

#[test]
fn slow_flow_keeps_its_rate_until_its_client_disconnects() {
    let mut simulation = Simulation::new();
    let get_rate = |simulation: &Simulation| simulation.read_flow(|flow| flow.rates.get_rate(CounterKind::Bytes));
    for second in 0..70 {
        simulation.usage.add_bytes(if second % 20 == 0 { 1_000_000 } else { 0 });
        simulation.run_ticks(1);
        assert!(second < 20 || (47_000.0..53_000.0).contains(&get_rate(&simulation).unwrap()), "{second}");
    }
    simulation.connection = None;
    simulation.run_ticks(1);
    assert_eq!(get_rate(&simulation).unwrap_or(0.0), 0.0);
}

#[test]
fn throttled_fraction_averages_long_pauses_and_counts_overlaps_once() {
    let mut simulation = Simulation::new();
    let limit = simulation.create_limit();
    for second in 0..60 {
        let (start, end) = (simulation.now, simulation.now + 4 * SECOND);
        for _connection in 0..if second % 10 == 0 { 3 } else { 0 } {
            simulation.usage.record_throttle_cause(Mode::Enforce, &limit, end);
            simulation.usage.add_throttled_interval(start..end);
        }
        simulation.run_ticks(1);
        let fraction = simulation.read_flow(|flow| flow.rates.get_throttled_fraction(Mode::Enforce)).unwrap();
        assert!(second < 10 || (0.36..0.44).contains(&fraction), "{fraction} at {second} s");
    }
}

#[test]
fn pause_ends_when_its_client_disconnects() {
    // A client with short-lived connections is expected to return for 5 s.
    for (connected_ticks, disconnected_ticks) in [(10, 1), (2, 6)] {
        let mut simulation = Simulation::new();
        let get_fraction = |simulation: &Simulation| {
            simulation.read_flow(|flow| flow.rates.get_throttled_fraction(Mode::Enforce)).unwrap_or(0.0)
        };
        let (limit, pause) = (simulation.create_limit(), simulation.now..simulation.now + 30 * SECOND);
        simulation.usage.record_throttle_cause(Mode::Enforce, &limit, pause.end);
        simulation.usage.add_throttled_interval(pause);
        simulation.run_ticks(connected_ticks);
        assert_eq!(get_fraction(&simulation), 1.0);
        simulation.connection = None;
        simulation.run_ticks(disconnected_ticks);
        assert_eq!(get_fraction(&simulation), 0.0, "after {connected_ticks} s");
    }
}

#[test]
fn limit_and_cause_follow_their_rule_without_a_request() {
    let mut simulation = Simulation::new();
    let (limit, now) = (simulation.create_limit(), simulation.now);
    simulation.usage.add_refused_connection(&limit, now, now);
    simulation.run_ticks(1);
    let get_cause = |simulation: &Simulation| {
        simulation.read_flow(|flow| flow.get_throttling_limit(Mode::Enforce)).flatten().map(|limit| limit.to_string())
    };
    assert_eq!(get_cause(&simulation), Some(limit.to_string()));

    simulation.set_rule(Key::ProducerByteRate, Some(2048.0));
    simulation.run_ticks(1);
    assert!(simulation.list_limits()[0].0 == 2048.0 && get_cause(&simulation).unwrap().contains("2 KiB/s"));

    simulation.set_rule(Key::ProducerByteRate, None);
    simulation.run_ticks(1);
    assert_eq!((simulation.list_limits(), get_cause(&simulation)), (vec![], None));
}

#[test]
fn connection_limit_lists_earlier_connections() {
    let mut simulation = Simulation::new();
    let _permits = [(); 2].map(|()| simulation.quotas.acquire_connection_permit(CLIENT).unwrap());
    simulation.set_rule(Key::MaxConnections, Some(5.0));
    simulation.run_ticks(3);
    assert_eq!(simulation.list_limits(), [(5.0, 2.0)]);
}

#[test]
fn client_topics_are_bounded_and_expire() {
    let (mut simulation, mut reporter) = (Simulation::new(), TopicReporter::default());
    reporter.set_client(&simulation.usage);
    let mut use_topics = |topic_count: u32, tick_count| {
        for _ in 0..tick_count {
            let names = (0..topic_count).map(|index| index.to_string());
            names
                .for_each(|name| reporter.report_topic(&simulation.meter.get_topic_recorder(Produce, name.as_bytes())));
            simulation.usage.add_bytes(1);
            simulation.run_ticks(1);
        }
        simulation.read_flow(|flow| flow.list_topics()).unwrap()
    };
    let (names, has_more) = use_topics(100, 1);
    assert_eq!((names.len(), has_more), (64, true));
    assert_eq!(use_topics(2, 100), (vec!["0".into(), "1".into()], false));
}
