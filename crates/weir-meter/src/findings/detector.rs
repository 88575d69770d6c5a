//! Decides when one client's findings start, are contained and end. A burst, such as a start-up, is no finding.

use std::sync::Arc;
use std::time::{Duration, Instant};

use enum_map::EnumMap;
use weir_quota::{Key, Limit};

use super::kind::FindingKind;
use crate::activity::Activity;
use crate::activity_rates::ActivityRates;
use crate::throttle_state::ThrottleCause;

/// A finding starts when `.0` of the last `.1` ticks show the behaviour.
type Onset = (u32, u32);

const ONSET: Onset = (5, 7);
/// A rebalance waits up to 3 s for the other members' heartbeats.
const FAST_REBALANCE_ONSET: Onset = (2, 8);
const SLOW_REBALANCE_ONSET: Onset = (4, u128::BITS);
const END_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than `group_join_rate` holds a join.
const REBALANCE_END_TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Debug, Clone)]
pub struct Finding {
    pub kind: FindingKind,
    /// The average over the ticks that showed the behaviour.
    pub evidence: ActivityRates,
    /// The time between the last two of those ticks.
    pub interval: Duration,
    pub duration: Duration,
    /// The enforced limit that is holding the behaviour down.
    pub contained_by: Option<Arc<dyn Limit>>,
    started_at: Instant,
    shown_at: Instant,
    throttle_cause: Option<ThrottleCause>,
}

#[derive(Debug, Default)]
pub(super) struct Detector {
    /// Bit `n` is set if the behaviour was shown `n` ticks ago.
    histories: EnumMap<FindingKind, u128>,
    /// The ticks since a membership ended early, until the next join.
    ticks_since_leave: Option<u32>,
    findings: Vec<Finding>,
}

impl Detector {
    /// Call once per tick. `causes` are the enforced limits that last throttled the client.
    pub fn add_sample(&mut self, sample: &ActivityRates, causes: &[ThrottleCause], now: Instant) {
        for &kind in FindingKind::ALL {
            let mut is_shown = kind.is_shown_by(sample);
            if kind == FindingKind::RebalanceLoop {
                is_shown = self.has_rejoined(is_shown, sample);
            }
            let history = &mut self.histories[kind];
            *history = *history << 1 | u128::from(is_shown);
            let has_onset =
                |(tick_count, window): Onset| (*history << (u128::BITS - window)).count_ones() >= tick_count;
            let (is_unchecked, is_slow_loop) = match kind {
                FindingKind::RebalanceLoop => (has_onset(FAST_REBALANCE_ONSET), has_onset(SLOW_REBALANCE_ONSET)),
                _ => (has_onset(ONSET), false),
            };
            let index = self.findings.iter().position(|finding| finding.kind == kind);
            if let Some(index) = index {
                if !self.findings[index].advance_tick(is_shown.then_some(sample), is_unchecked, causes, now) {
                    self.findings.remove(index);
                    *history = 0;
                }
            } else if is_shown && (is_unchecked || is_slow_loop) {
                let interval = Duration::from_secs(((*history >> 1).trailing_zeros() + 1).into());
                self.findings.push(Finding::new(kind, sample.clone(), interval, now));
            }
        }
    }

    /// Yields the findings that are not a side effect of another.
    pub fn iter_findings(&self) -> impl Iterator<Item = &Finding> {
        let is_side_effect =
            |finding: &Finding| self.findings.iter().any(|cause| finding.kind.is_side_effect_of(cause.kind));
        self.findings.iter().filter(move |finding| !is_side_effect(finding))
    }

    pub fn has_findings(&self) -> bool {
        !self.findings.is_empty()
    }

    /// Whether the last tick showed any behaviour.
    pub fn has_shown_behavior(&self) -> bool {
        self.histories.values().any(|history| history & 1 == 1)
    }

    /// Whether no past tick can contribute to a finding.
    pub fn is_clear(&self) -> bool {
        let is_recent = |(kind, history): (FindingKind, &u128)| {
            *history != 0 && (kind == FindingKind::RebalanceLoop || history.trailing_zeros() < ONSET.1)
        };
        self.findings.is_empty() && self.ticks_since_leave.is_none() && !self.histories.iter().any(is_recent)
    }

    /// Returns true when a join follows an early end of a membership. Members that only stop are not a loop.
    fn has_rejoined(&mut self, has_left: bool, sample: &ActivityRates) -> bool {
        let ticks_since_leave = if has_left { Some(0) } else { self.ticks_since_leave.map(|ticks| ticks + 1) };
        self.ticks_since_leave = ticks_since_leave.filter(|ticks| *ticks < SLOW_REBALANCE_ONSET.1);
        self.ticks_since_leave.take_if(|_| sample.rates[Activity::UnpromptedJoins] > 0.0).is_some()
    }
}

impl Finding {
    fn new(kind: FindingKind, evidence: ActivityRates, interval: Duration, now: Instant) -> Self {
        let duration = if kind == FindingKind::RebalanceLoop { interval } else { Duration::from_secs(ONSET.0.into()) };
        let (started_at, contained_by, throttle_cause) = (now.checked_sub(duration).unwrap_or(now), None, None);
        Self { kind, evidence, interval, duration, contained_by, started_at, shown_at: now, throttle_cause }
    }

    /// `sample` is `Some` if it shows the behaviour. `is_unchecked` is true if the recent ticks would start the finding
    /// again. Returns false if the finding has ended.
    fn advance_tick(
        &mut self,
        sample: Option<&ActivityRates>,
        is_unchecked: bool,
        causes: &[ThrottleCause],
        now: Instant,
    ) -> bool {
        self.duration = now - self.started_at;
        let min_timeout = if self.kind == FindingKind::RebalanceLoop { REBALANCE_END_TIMEOUT } else { END_TIMEOUT };
        let causes = causes.iter().filter(|cause| self.kind.is_limited_by(cause.limit.name().key));
        let cause = causes.chain(&self.throttle_cause).max_by_key(|cause| cause.ends_at);
        self.throttle_cause = cause.filter(|cause| now < cause.ends_at + min_timeout).cloned();
        // A blocked client may reconnect as fast as before, but it does not reach a broker.
        let limit = self.throttle_cause.as_ref().map(|cause| &cause.limit);
        self.contained_by = limit.filter(|limit| !is_unchecked || limit.name().key == Key::Blocked).cloned();
        if let Some(sample) = sample {
            let interval = now - std::mem::replace(&mut self.shown_at, now);
            if self.throttle_cause.is_none() || is_unchecked {
                self.evidence.add_sample(sample);
                self.interval = interval;
            }
        }
        self.throttle_cause.is_some() || now < self.shown_at + min_timeout.max(2 * self.interval)
    }
}
