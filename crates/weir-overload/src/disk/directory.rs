//! One log directory: its growth, and the rate at which each topic may write to it.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use weir_quota::compute_fair_rates;
use weir_wire::log_dirs::LogDir;

use super::decayed_rate::DecayedRate;
use super::replicas::TopicSample;
use super::{DirectoryId, DirectoryReport, HORIZON};

/// The reserve is this fraction of the volume, and at most [`MAX_RESERVE_BYTES`].
const RESERVE_FRACTION: f64 = 0.05;
const MAX_RESERVE_BYTES: f64 = (2_u64 << 30) as f64;
/// The headroom must last this long even if nothing is deleted. It is the default `log.retention.check.interval.ms`.
const DELETION_INTERVAL: Duration = Duration::from_mins(5);
pub(super) const RECENT_TIME_CONSTANT: Duration = Duration::from_secs(60);
/// Partition sizes are needed from this ratio of growth to headroom, so that topics have a history when it reaches 1.
const SIZE_TRACKING_RATIO: f64 = 0.125;
/// A filling directory's growth and a limited topic's rates count this many times, so that neither state flaps.
const HYSTERESIS_FACTOR: f64 = 2.0;
/// Clients cannot produce to these.
const INTERNAL_TOPICS: [&str; 3] = ["__consumer_offsets", "__transaction_state", "__share_group_state"];

#[derive(Debug)]
pub(super) struct Directory {
    total_bytes: u64,
    usable_bytes: u64,
    sampled_at: Instant,
    /// Net of deletions, so the sawtooth that retention causes averages to zero.
    growth: DecayedRate,
    recent_growth: DecayedRate,
    is_filling: bool,
    topics: BTreeMap<String, TopicGrowth>,
}

#[derive(Debug)]
struct TopicGrowth {
    growth: DecayedRate,
    writes: DecayedRate,
    deletions: DecayedRate,
    recent_deletions: DecayedRate,
    /// The part of `deletions` that was deleted in one minute. It may not recur, as when an operator deletes records.
    largest_deletion: DecayedRate,
    cluster_writes: DecayedRate,
    recent_writes: DecayedRate,
    last_write_rate: f64,
}

/// One topic's rates in bytes of its log per second. They are scaled from one directory to the whole cluster.
#[derive(Debug, Clone, Copy)]
pub(super) struct TopicAllowance {
    /// The topic's share of the permitted growth, plus what retention and compaction delete. Infinite if not exceeded.
    pub sustained_rate: f64,
    /// The topic's share of what may be written before the next deletion. Infinite if not exceeded.
    pub peak_rate: f64,
    /// The larger of the hourly and the recent write rate, with hysteresis.
    pub demand: f64,
    pub last_write_rate: f64,
}

impl Directory {
    pub fn new(log_dir: &LogDir, now: Instant) -> Self {
        let LogDir { total_bytes, usable_bytes, .. } = *log_dir;
        Self::from_report(&DirectoryReport { total_bytes, usable_bytes, ..DirectoryReport::default() }, now)
    }

    pub fn from_report(report: &DirectoryReport, now: Instant) -> Self {
        Self {
            total_bytes: report.total_bytes,
            usable_bytes: report.usable_bytes,
            sampled_at: now,
            growth: DecayedRate::from_bytes(report.growth_bytes as f64, HORIZON),
            recent_growth: DecayedRate::new(RECENT_TIME_CONSTANT),
            is_filling: report.is_filling,
            topics: BTreeMap::new(),
        }
    }

    pub fn sampled_at(&self) -> Instant {
        self.sampled_at
    }

    pub fn add_sample(&mut self, log_dir: &LogDir, topics: Vec<(&str, Option<TopicSample>)>, now: Instant) {
        let (previous_used_bytes, elapsed) = (self.compute_used_bytes(), now - self.sampled_at);
        (self.total_bytes, self.usable_bytes, self.sampled_at) = (log_dir.total_bytes, log_dir.usable_bytes, now);
        let (added_bytes, headroom) = (self.compute_used_bytes() - previous_used_bytes, self.compute_headroom());
        self.growth.add_bytes(added_bytes, elapsed);
        // Without this floor, a large deletion would hide new growth until all of the space was used again.
        let min_growth_bytes = -headroom / 2.0;
        self.growth.raise_bytes_to(min_growth_bytes);
        self.recent_growth.add_bytes(added_bytes, elapsed);
        self.is_filling = self.growth.bytes() * get_hysteresis(self.is_filling) >= headroom;

        let mut previous_topics = std::mem::take(&mut self.topics);
        for (name, sample) in topics.into_iter().filter(|(name, _)| !INTERNAL_TOPICS.contains(name)) {
            let (name, mut topic) =
                previous_topics.remove_entry(name).unwrap_or_else(|| (name.into(), TopicGrowth::new()));
            sample.inspect(|sample| topic.add_sample(sample, elapsed, min_growth_bytes));
            self.topics.insert(name, topic);
        }
    }

    pub fn needs_sizes(&self) -> bool {
        self.growth.bytes() >= self.compute_headroom() * SIZE_TRACKING_RATIO
    }

    pub fn is_filled_by_topic(&self, topic: &str) -> bool {
        self.is_filling && self.topics.contains_key(topic)
    }

    /// Returns the topics that exceed their share. Growth outside the topics reduces the headroom, but is not subtracted
    /// from the rate that they share, because it could exceed that rate and stop them all.
    pub fn compute_allowances(&self, is_limited: impl Fn(&str) -> bool) -> Vec<(&str, TopicAllowance)> {
        let topics = self.topics.iter().filter(|(_, topic)| self.is_filling && topic.writes.bytes() > 0.0);
        let topics =
            Vec::from_iter(topics.map(|(name, topic)| (name.as_str(), topic, get_hysteresis(is_limited(name)))));
        let share_headroom = |duration: Duration, get_rate: fn(&TopicGrowth) -> f64| {
            let demands = Vec::from_iter(topics.iter().map(|(_, topic, factor)| get_rate(topic).max(0.0) * factor));
            let rates = compute_fair_rates(self.compute_headroom() / duration.as_secs_f64(), &demands);
            rates.into_iter().zip(demands).map(|(rate, demand)| if rate < demand { rate } else { f64::INFINITY })
        };
        let growth_rates = share_headroom(HORIZON, |topic| topic.growth.compute_rate());
        let peak_rates = share_headroom(DELETION_INTERVAL, |topic| topic.recent_writes.compute_rate());
        let shares = topics.iter().zip(growth_rates.zip(peak_rates));
        let exceeded_shares = shares.filter(|(_, (growth_rate, peak_rate))| growth_rate.min(*peak_rate).is_finite());
        let allowances = exceeded_shares.map(|(&(name, topic, factor), (growth_rate, peak_rate))| {
            let scale = (topic.cluster_writes.bytes() / topic.writes.bytes()).max(1.0);
            let allowance = TopicAllowance {
                sustained_rate: scale * (growth_rate + topic.compute_recurring_delete_rate()),
                peak_rate: scale * peak_rate,
                demand: scale * factor * topic.writes.compute_rate().max(topic.recent_writes.compute_rate()),
                last_write_rate: scale * topic.last_write_rate,
            };
            (name, allowance)
        });
        allowances.collect()
    }

    pub fn to_report(&self, (broker_id, path): &DirectoryId) -> DirectoryReport {
        let Self { total_bytes, usable_bytes, is_filling, .. } = *self;
        // The hourly rate ignores the sawtooth, but shows neither the speed of a burst nor the effect of the limits.
        let rate =
            if is_filling { self.recent_growth.compute_rate() } else { self.growth.bytes() / HORIZON.as_secs_f64() };
        DirectoryReport {
            broker_id: *broker_id,
            path: path.clone(),
            total_bytes,
            usable_bytes,
            growth_bytes: self.growth.bytes() as i64,
            seconds_until_full: (rate >= 1.0).then(|| (usable_bytes as f64 / rate) as u64),
            is_filling,
        }
    }

    fn compute_used_bytes(&self) -> f64 {
        self.total_bytes.saturating_sub(self.usable_bytes) as f64
    }

    fn compute_headroom(&self) -> f64 {
        (self.usable_bytes as f64 - (self.total_bytes as f64 * RESERVE_FRACTION).min(MAX_RESERVE_BYTES)).max(0.0)
    }
}

impl TopicGrowth {
    fn new() -> Self {
        let [hourly, recent] = [HORIZON, RECENT_TIME_CONSTANT].map(DecayedRate::new);
        Self {
            growth: hourly,
            writes: hourly,
            deletions: hourly,
            recent_deletions: recent,
            largest_deletion: hourly,
            cluster_writes: hourly,
            recent_writes: recent,
            last_write_rate: 0.0,
        }
    }

    fn compute_recurring_delete_rate(&self) -> f64 {
        (self.deletions.compute_rate() - self.largest_deletion.compute_rate()).max(0.0)
    }

    fn add_sample(&mut self, sample: &TopicSample, elapsed: Duration, min_growth_bytes: f64) {
        self.growth.add_rate(sample.write_rate - sample.delete_rate, elapsed);
        self.growth.raise_bytes_to(min_growth_bytes);
        self.writes.add_rate(sample.write_rate, elapsed);
        self.deletions.add_rate(sample.delete_rate, elapsed);
        self.recent_deletions.add_rate(sample.delete_rate, elapsed);
        self.largest_deletion.add_bytes(0.0, elapsed);
        self.largest_deletion.raise_bytes_to(self.recent_deletions.bytes());
        self.cluster_writes.add_rate(sample.cluster_write_rate, elapsed);
        self.recent_writes.add_rate(sample.write_rate, elapsed);
        self.last_write_rate = sample.write_rate;
    }
}

fn get_hysteresis(is_active: bool) -> f64 {
    if is_active { HYSTERESIS_FACTOR } else { 1.0 }
}
