//! Simulations of brokers' disks under the controller. One step is one second.

use std::time::{Duration, Instant};

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use weir_wire::log_dirs::{LogDir, TopicSizes};

use super::limiter::{MAX_LIMITED_TOPICS, MIN_RATE};
use super::{DiskController, DiskReport, TopicLimit};

const MB: f64 = 1e6;
const GB: f64 = 1e9;
const HOUR: u64 = 3600;
const RETENTION_CHECK_SECONDS: u64 = 300;

#[derive(Clone)]
struct Topic {
    name: String,
    /// In bytes of requests per second, spread evenly over the partitions.
    demand: f64,
    /// Bytes of log for each byte of request.
    expansion: f64,
    bypasses_proxy: bool,
    /// Each retention check deletes whole segments of a replica while it exceeds this size.
    retention_bytes: f64,
    segment_bytes: f64,
    /// For each partition, the directory index and the size of each replica.
    partitions: Vec<Vec<(usize, f64)>>,
    rate: f64,
}

struct Simulation {
    start: Instant,
    second: u64,
    next_poll_second: u64,
    /// For each directory, its volume's index. A directory's index is also its broker's id.
    volume_indexes: Vec<usize>,
    total_bytes: f64,
    other_bytes: f64,
    /// The growth of other files on volume 0, in bytes per second.
    other_rate: f64,
    topics: Vec<Topic>,
    is_enforced: bool,
    unreachable_broker: Option<usize>,
    controller: DiskController,
    report: DiskReport,
    poll_count: usize,
    size_poll_count: usize,
    limited_poll_count: usize,
}

impl Topic {
    fn new(name: &str, demand: f64, replicas: &[&[usize]]) -> Self {
        Self {
            name: name.into(),
            demand,
            expansion: 1.0,
            bypasses_proxy: false,
            retention_bytes: f64::INFINITY,
            segment_bytes: GB,
            partitions: replicas.iter().map(|indexes| indexes.iter().map(|index| (*index, 0.0)).collect()).collect(),
            rate: 0.0,
        }
    }

    /// A topic in steady state, whose replicas have `retention_bytes` each.
    fn with_retention(mut self, retention_bytes: f64) -> Self {
        self.set_sizes(retention_bytes);
        Self { retention_bytes, ..self }
    }

    fn set_sizes(&mut self, bytes: f64) {
        self.partitions.iter_mut().flatten().for_each(|(_, size)| *size = bytes);
    }

    fn advance_second(&mut self, limit: Option<f64>, second: u64) {
        self.rate = self.demand.min(limit.filter(|_| !self.bypasses_proxy).unwrap_or(f64::INFINITY));
        let added_bytes = self.rate * self.expansion / self.partitions.len() as f64;
        for (index, size) in self.partitions.iter_mut().flatten() {
            *size += added_bytes;
            if (second + 97 * *index as u64).is_multiple_of(RETENTION_CHECK_SECONDS) && *size > self.retention_bytes {
                *size -= ((*size - self.retention_bytes) / self.segment_bytes).floor() * self.segment_bytes;
            }
        }
    }

    fn list_sizes(&self, directory_index: usize) -> impl Iterator<Item = (i32, u64)> {
        self.partitions.iter().zip(0..).filter_map(move |(replicas, partition_index)| {
            let (_, size) = replicas.iter().find(|(index, _)| *index == directory_index)?;
            Some((partition_index, *size as u64))
        })
    }
}

impl Simulation {
    #[expect(clippy::disallowed_methods, reason = "simulated time needs an origin")]
    fn new(broker_count: usize, total_bytes: f64, topics: Vec<Topic>) -> Self {
        Self {
            start: Instant::now(),
            second: 0,
            next_poll_second: 0,
            volume_indexes: (0..broker_count).collect(),
            total_bytes,
            other_bytes: 0.0,
            other_rate: 0.0,
            topics,
            is_enforced: true,
            unreachable_broker: None,
            controller: DiskController::default(),
            report: DiskReport::default(),
            poll_count: 0,
            size_poll_count: 0,
            limited_poll_count: 0,
        }
    }

    /// A 100 MB/s topic and a 20 kB/s topic on one 200 GB disk, which is filling at the end.
    fn start_with_fast_topic() -> Self {
        let topics = vec![Topic::new("fast", 100.0 * MB, &[&[0]]), Topic::new("small", 0.02 * MB, &[&[0]])];
        let mut simulation = Self::new(1, 200.0 * GB, topics);
        simulation.run_seconds(HOUR / 2);
        assert_eq!(simulation.list_limited_topics(), ["fast"]);
        simulation
    }

    /// Panics if a disk fills while limits are enforced.
    fn run_seconds(&mut self, seconds: u64) {
        for _ in 0..seconds {
            if self.second >= self.next_poll_second {
                self.poll_brokers();
            }
            self.second += 1;
            self.other_bytes += self.other_rate;
            for topic in &mut self.topics {
                let limit = self.report.limits.iter().find(|limit| limit.topic == topic.name && self.is_enforced);
                topic.advance_second(limit.map(|limit| limit.rate as f64), self.second);
            }
        }
    }

    fn poll_brokers(&mut self) {
        let needs_sizes = self.controller.needs_sizes();
        let brokers = (0..self.volume_indexes.len()).filter(|index| Some(*index) != self.unreachable_broker);
        let samples = brokers.map(|index| {
            let usable_bytes = self.compute_usable_bytes(index);
            assert!(usable_bytes > 0.0 || !self.is_enforced, "disk {index} is full after {} s", self.second);
            let topics = self.topics.iter().filter(|_| needs_sizes);
            let topics = topics
                .map(|topic| TopicSizes { name: topic.name.clone(), partitions: topic.list_sizes(index).collect() });
            let log_dir = LogDir {
                path: "/data".into(),
                total_bytes: self.total_bytes as u64,
                usable_bytes: usable_bytes as u64,
                topics: topics.filter(|topic| !topic.partitions.is_empty()).collect(),
            };
            (index as i32, vec![log_dir])
        });
        self.report = self.controller.apply_samples(&Vec::from_iter(samples), self.is_enforced, self.get_now());
        self.next_poll_second = self.second + self.report.compute_poll_interval().as_secs();
        self.poll_count += 1;
        self.size_poll_count += usize::from(needs_sizes);
        self.limited_poll_count += usize::from(!self.report.limits.is_empty());
    }

    fn get_now(&self) -> Instant {
        self.start + Duration::from_secs(self.second)
    }

    fn compute_usable_bytes(&self, directory_index: usize) -> f64 {
        let replicas = self.topics.iter().flat_map(|topic| topic.partitions.iter().flatten());
        let replicas =
            replicas.filter(|(index, _)| self.volume_indexes[*index] == self.volume_indexes[directory_index]);
        let other_bytes = if directory_index == 0 { self.other_bytes } else { 0.0 };
        self.total_bytes - other_bytes - replicas.map(|(_, size)| size).sum::<f64>()
    }

    /// Runs for 10 minutes, and returns the hours until full at the net growth rate of that interval.
    fn measure_hours_until_full(&mut self, directory_index: usize) -> f64 {
        let before = self.compute_usable_bytes(directory_index);
        self.run_seconds(600);
        let after = self.compute_usable_bytes(directory_index);
        (before + after) / 2.0 / (before - after) / 6.0
    }

    fn list_limited_topics(&self) -> Vec<&str> {
        self.report.limits.iter().map(|limit| limit.topic.as_str()).collect()
    }
}

#[track_caller]
fn assert_near_horizon(hours: f64) {
    assert!((0.8..1.4).contains(&hours), "{hours:.2} hours until full");
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 24, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    /// The partitions roll their segments together, which is the largest sawtooth.
    #[test]
    fn steady_state_at_85_percent_is_never_limited(rate in 1.0..250.0, partition_count in 1..60_usize) {
        let replicas = vec![&[0_usize, 1, 2][..]; partition_count];
        let sawtooth_bytes = partition_count as f64 * GB + rate * MB * RETENTION_CHECK_SECONDS as f64;
        let retention_bytes = (850.0 * GB - sawtooth_bytes) / partition_count as f64;
        let topic = Topic::new("steady", rate * MB, &replicas).with_retention(retention_bytes);
        let mut simulation = Simulation::new(3, 1000.0 * GB, vec![topic]);
        simulation.run_seconds(2 * HOUR);
        prop_assert_eq!(simulation.limited_poll_count, 0);
    }

    /// `expansion` covers a broker that compresses or decompresses, and several proxies that each grant the limit.
    #[test]
    fn runaway_topic_is_slowed_to_horizon_and_others_are_spared(
        rate in 100.0..400.0,
        expansion in prop::sample::select(vec![0.3, 1.0, 1.0, 5.0]),
        free_bytes in 100.0..500.0,
    ) {
        // No partition of the fast topic has its first replica on broker 2, which has the least space.
        let fast = Topic { expansion, ..Topic::new("fast", rate * MB / expansion, &[&[0, 2], &[1, 2], &[0, 1]]) };
        let steady = Topic { segment_bytes: 0.1 * GB, ..Topic::new("steady", 10.0 * MB, &[&[2, 0], &[2, 1]]) };
        let topics = vec![
            fast,
            steady.with_retention((1000.0 - free_bytes) * GB / 2.0),
            Topic::new("small", 0.1 * MB, &[&[2, 1]]),
            Topic::new("elsewhere", 20.0 * MB, &[&[3]]),
        ];
        let mut simulation = Simulation::new(4, 1000.0 * GB, topics);
        simulation.run_seconds(3 * HOUR / 2);
        assert_near_horizon(simulation.measure_hours_until_full(2));
        prop_assert_eq!(simulation.list_limited_topics(), ["fast"]);
        prop_assert_eq!(simulation.report.limits[0].broker_id, 2);
    }

    #[test]
    fn arbitrary_samples_give_valid_limits(
        steps in prop::collection::vec((0..100_u64, any::<[u64; 3]>(), 0..64_u32), 1..40),
    ) {
        let mut simulation = Simulation::new(0, 0.0, Vec::new());
        for (seconds, sizes, shift) in steps {
            let [total_bytes, usable_bytes, size] = sizes.map(|size| size >> shift);
            let topics = vec![TopicSizes { name: "topic".into(), partitions: vec![(0, size), (0, usable_bytes)] }; 2];
            let log_dirs = vec![LogDir { path: String::new(), total_bytes, usable_bytes, topics }; 2];
            simulation.second += seconds;
            let report = simulation.controller.apply_samples(&[(1, log_dirs)], true, simulation.get_now());
            prop_assert!(report.limits.iter().all(|limit| limit.rate >= MIN_RATE));
        }
    }
}

#[test]
fn healthy_disk_is_polled_each_minute_without_sizes() {
    let mut simulation = Simulation::new(1, 1000.0 * GB, vec![Topic::new("growing", 10.0 * MB, &[&[0]])]);
    simulation.run_seconds(HOUR);
    assert_eq!((simulation.poll_count, simulation.size_poll_count), (60, 0));
}

#[test]
fn limit_falls_progressively_to_minimum_rate_and_reserve_remains() {
    let mut simulation = Simulation::start_with_fast_topic();
    simulation.topics[1].demand = 0.005 * MB;
    for _ in 0..60 {
        let previous_rate = simulation.topics[0].rate;
        simulation.run_seconds(600);
        assert!((0.6..=1.0).contains(&(simulation.topics[0].rate / previous_rate)), "after {} s", simulation.second);
    }
    assert_eq!([0, 1].map(|index| simulation.topics[index].rate), [MIN_RATE as f64, 0.005 * MB]);
    assert!(simulation.compute_usable_bytes(0) > 1.5 * GB);
}

#[test]
fn fast_topics_get_equal_growth_rates() {
    let rates = [("fastest", 200.0), ("fast", 40.0), ("small", 1.0)];
    let mut simulation =
        Simulation::new(1, 200.0 * GB, rates.map(|(name, rate)| Topic::new(name, rate * MB, &[&[0]])).into());
    simulation.run_seconds(HOUR / 4);
    assert_near_horizon(simulation.measure_hours_until_full(0));
    let [fastest, fast, small] = [0, 1, 2].map(|index| simulation.topics[index].rate);
    assert!((0.85..1.15).contains(&(fastest / fast)) && small == MB, "{fastest} {fast} {small}");
}

#[test]
fn limit_is_removed_when_space_returns_and_is_set_again_when_needed() {
    let actions: [fn(&mut Simulation); 3] = [
        |simulation| simulation.topics[0].set_sizes(0.0),
        |simulation| simulation.topics[0] = Topic::new("replacement", 100.0 * MB, &[&[0]]),
        |simulation| simulation.total_bytes *= 3.0,
    ];
    for return_space in actions {
        let mut simulation = Simulation::start_with_fast_topic();
        return_space(&mut simulation);
        simulation.run_seconds(11);
        assert_eq!(simulation.report.limits, []);
        simulation.run_seconds(3 * HOUR / 2);
        assert_near_horizon(simulation.measure_hours_until_full(0));
        assert_eq!(simulation.report.limits.len(), 1);
    }
}

/// Compaction and retention both shrink a partition, and a topic may keep writing what they delete.
#[test]
fn limit_includes_deletion_rate() {
    let mut simulation = Simulation::new(1, 400.0 * GB, vec![Topic::new("compacted", 120.0 * MB, &[&[0]])]);
    for _ in 0..70 {
        simulation.run_seconds(120);
        simulation.topics[0].partitions[0][0].1 -= 120.0 * 40.0 * MB;
    }
    assert!(simulation.limited_poll_count > 0 && (45.0..90.0).contains(&(simulation.topics[0].rate / MB)));
}

#[test]
fn large_deletion_does_not_hide_later_growth() {
    let mut simulation = Simulation::new(1, 1000.0 * GB, vec![Topic::new("fast", 300.0 * MB, &[&[0]])]);
    simulation.topics[0].set_sizes(900.0 * GB);
    simulation.run_seconds(600);
    simulation.topics[0].set_sizes(0.0);
    simulation.run_seconds(HOUR);
    assert!(simulation.compute_usable_bytes(0) > 150.0 * GB);
    assert_near_horizon(simulation.measure_hours_until_full(0));
}

#[test]
fn growth_that_no_limit_can_slow_spares_small_topics() {
    let causes: [fn(&mut Simulation); 3] = [
        |simulation| simulation.other_rate = 100.0 * MB,
        |simulation| {
            simulation.topics.push(Topic { bypasses_proxy: true, ..Topic::new("direct", 100.0 * MB, &[&[0]]) })
        },
        |simulation| simulation.topics[0].partitions[0].push((0, 0.0)),
    ];
    for start_growth in causes {
        let topics =
            vec![Topic::new("moved", MB, &[&[1]]).with_retention(175.0 * GB), Topic::new("small", MB, &[&[0]])];
        let mut simulation = Simulation::new(2, 200.0 * GB, topics);
        start_growth(&mut simulation);
        for _ in 0..1700 {
            simulation.topics[0].partitions[0].iter_mut().skip(1).for_each(|(_, size)| *size += 100.0 * MB);
            simulation.run_seconds(1);
            assert!(simulation.list_limited_topics().iter().all(|topic| *topic == "direct"));
        }
        assert!(simulation.report.directories[0].is_filling);
    }
}

#[test]
fn two_directories_on_one_volume_halve_horizon() {
    let mut simulation = Simulation::new(2, 200.0 * GB, vec![Topic::new("fast", 200.0 * MB, &[&[0], &[1]])]);
    simulation.volume_indexes = vec![0, 0];
    simulation.run_seconds(HOUR / 2);
    assert_near_horizon(2.0 * simulation.measure_hours_until_full(0));
}

#[test]
fn small_disk_is_protected_from_burst() {
    let mut simulation = Simulation::new(1, 200.0 * MB, vec![Topic::new("fast", 30.0 * MB, &[&[0]])]);
    simulation.run_seconds(60);
    assert!(simulation.compute_usable_bytes(0) > 70.0 * MB && simulation.topics[0].rate < 0.03 * MB);
}

#[test]
fn limit_that_is_not_enforced_is_not_corrected() {
    let mut simulation = Simulation::new(1, 200.0 * GB, vec![Topic::new("fast", 100.0 * MB, &[&[0]])]);
    simulation.is_enforced = false;
    simulation.run_seconds(1500);
    assert_near_horizon(simulation.compute_usable_bytes(0) / simulation.report.limits[0].rate as f64 / 3600.0);
    assert!((490..=510).contains(&simulation.report.directories[0].seconds_until_full.unwrap()));
}

#[test]
fn successive_controllers_continue_from_reports() {
    let mut simulation = Simulation::start_with_fast_topic();
    for seconds in [15, 50, 200, 900].repeat(4) {
        simulation.controller = DiskController::from_report(&simulation.report, simulation.get_now());
        let counts = (simulation.poll_count, simulation.limited_poll_count);
        simulation.run_seconds(seconds);
        assert_eq!(simulation.poll_count - counts.0, simulation.limited_poll_count - counts.1);
    }
    assert_near_horizon(simulation.measure_hours_until_full(0));
}

#[test]
fn unreachable_broker_keeps_limits_for_five_minutes() {
    let mut simulation = Simulation::start_with_fast_topic();
    let limits = simulation.report.limits.clone();
    simulation.unreachable_broker = Some(0);
    simulation.run_seconds(280);
    assert_eq!(simulation.report.limits, limits);
    simulation.run_seconds(40);
    assert_eq!(simulation.report, DiskReport::default());
}

#[test]
fn only_fastest_topics_that_clients_write_are_limited() {
    let topics =
        (0..MAX_LIMITED_TOPICS + 5).map(|index| Topic::new(&format!("{index:04}"), 0.2 * MB + index as f64, &[&[0]]));
    let topics = topics.chain([Topic::new("__consumer_offsets", 2.0 * MB, &[&[0]])]);
    let mut simulation = Simulation::new(1, 8.0 * GB, topics.collect());
    simulation.is_enforced = false;
    simulation.run_seconds(25);
    let topics = simulation.list_limited_topics();
    assert_eq!((topics.len(), topics[0], topics[topics.len() - 1]), (MAX_LIMITED_TOPICS, "0005", "1004"));
}

#[test]
fn report_from_another_proxy_is_clamped() {
    let report = DiskReport { limits: vec![TopicLimit::default(); 2 * MAX_LIMITED_TOPICS], ..DiskReport::default() };
    assert_eq!(
        report.clamp_to_bounds().limits,
        vec![TopicLimit { rate: MIN_RATE, ..TopicLimit::default() }; MAX_LIMITED_TOPICS]
    );
}
