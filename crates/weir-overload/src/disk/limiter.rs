//! Converts the directories' allowances, in bytes of a log, into one limit for each topic, in bytes of Produce requests.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::decayed_rate::DecayedRate;
use super::directory::{Directory, RECENT_TIME_CONSTANT, TopicAllowance};
use super::{DirectoryId, TopicLimit};

/// No topic is limited to fewer bytes per second.
pub(super) const MIN_RATE: u64 = 10 << 10;
/// Past this number, the topics with the highest rates are limited.
pub(super) const MAX_LIMITED_TOPICS: usize = 1000;
/// A limit changes only by more than this fraction, because every connection then resolves its budgets again.
const MIN_CHANGE: f64 = 0.1;
/// While its directory is filling, a limit remains for this long after the topic last exceeded its share.
const RELEASE_DELAY: Duration = Duration::from_secs(60);
/// Writes are compared with a new limit only after this delay, in which it reaches every proxy.
const FEEDBACK_DELAY: Duration = Duration::from_secs(6);
/// Bounds the ratio of a limit to the writes that it causes. An idle topic reaches the upper bound.
const CORRECTION_RANGE: RangeInclusive<f64> = 1.0 / 64.0..=4.0;
/// Added to both sides of that ratio, so that one batch has little effect on it.
const CORRECTION_PRIOR_BYTES: f64 = (1 << 20) as f64;

#[derive(Debug, Default)]
pub(super) struct TopicLimiter {
    limits: BTreeMap<String, LimitState>,
}

#[derive(Debug)]
struct LimitState {
    rate: u64,
    directory_id: DirectoryId,
    created_at: Instant,
    exceeded_at: Instant,
    /// The bytes that the limit permitted, and those that were written. They differ if the broker recompresses the
    /// records, or if proxies that are not a fleet each grant the limit.
    permitted: DecayedRate,
    written: DecayedRate,
}

impl TopicLimiter {
    pub fn from_limits(limits: &[TopicLimit], now: Instant) -> Self {
        let limits = limits.iter().map(|TopicLimit { topic, rate, broker_id, path }| {
            (topic.clone(), LimitState { rate: *rate, ..LimitState::new((*broker_id, path.clone()), now) })
        });
        Self { limits: limits.collect() }
    }

    pub fn update_limits(
        &mut self,
        directories: &BTreeMap<DirectoryId, Directory>,
        is_enforced: bool,
        now: Instant,
    ) -> Vec<TopicLimit> {
        let mut allowances = Vec::new();
        for (id, directory) in directories {
            let topics = directory.compute_allowances(|topic| self.limits.contains_key(topic));
            allowances.extend(topics.into_iter().map(|(topic, allowance)| (topic, id, allowance)));
        }
        // Keep each topic's lowest allowance.
        allowances
            .sort_by_key(|(topic, _, allowance)| (*topic, allowance.sustained_rate.min(allowance.peak_rate) as u64));
        allowances.dedup_by_key(|(topic, ..)| *topic);
        allowances.retain(|(.., allowance)| allowance.demand > MIN_RATE as f64);
        allowances.sort_by(|(.., first), (.., second)| second.demand.total_cmp(&first.demand));

        let mut previous_limits = std::mem::take(&mut self.limits);
        for (topic, id, allowance) in allowances.into_iter().take(MAX_LIMITED_TOPICS) {
            let mut state = previous_limits.remove(topic).unwrap_or_else(|| LimitState::new(id.clone(), now));
            state.directory_id.clone_from(id);
            state.update_rate(allowance, is_enforced && directories[id].sampled_at() == now, now);
            self.limits.insert(topic.into(), state);
        }
        let delayed_limits = previous_limits.into_iter().filter(|(topic, state)| {
            now < state.exceeded_at + RELEASE_DELAY
                && directories.get(&state.directory_id).is_some_and(|directory| directory.is_filled_by_topic(topic))
        });
        self.limits.extend(delayed_limits.take(MAX_LIMITED_TOPICS - self.limits.len()));
        let limits = self.limits.iter().map(|(topic, LimitState { rate, directory_id: (broker_id, path), .. })| {
            TopicLimit { topic: topic.clone(), rate: *rate, broker_id: *broker_id, path: path.clone() }
        });
        limits.collect()
    }
}

impl LimitState {
    fn new(directory_id: DirectoryId, now: Instant) -> Self {
        let [permitted, written] = [DecayedRate::new(RECENT_TIME_CONSTANT); 2];
        Self { rate: 0, directory_id, created_at: now, exceeded_at: now, permitted, written }
    }

    /// `has_feedback` is whether the last write rate was measured now, under this limit.
    fn update_rate(&mut self, allowance: TopicAllowance, has_feedback: bool, now: Instant) {
        let previous_update_at = std::mem::replace(&mut self.exceeded_at, now);
        if has_feedback && previous_update_at >= self.created_at + FEEDBACK_DELAY {
            self.permitted.add_rate(self.rate as f64, now - previous_update_at);
            self.written.add_rate(allowance.last_write_rate, now - previous_update_at);
        }
        let [permitted, written] = [self.permitted, self.written].map(|sum| sum.bytes() + CORRECTION_PRIOR_BYTES);
        let correction = (permitted / written).clamp(*CORRECTION_RANGE.start(), *CORRECTION_RANGE.end());
        // An idle topic looks like a compressed one, so the peak rate is never corrected upward.
        let rate = (allowance.sustained_rate * correction).min(allowance.peak_rate * correction.min(1.0));
        if (rate - self.rate as f64).abs() >= self.rate as f64 * MIN_CHANGE {
            self.rate = (rate as u64 >> 10 << 10).max(MIN_RATE);
        }
    }
}
