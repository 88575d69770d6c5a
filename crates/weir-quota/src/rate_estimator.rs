//! Estimates a rate from the times of arrivals, so that the result does not depend on their size.
//!
//! The cumulative amount of a steady flow is a staircase whose upper corners lie on a line, and the rate is the slope of
//! that line. The estimator fits it over the shortest recent window in which the corners are close to a line. Regular
//! traffic therefore has a window of seconds, and infrequent or irregular traffic a longer one.

use std::time::Duration;

use smallvec::SmallVec;

/// Ticks with arrivals that are kept.
const MAX_ARRIVALS: usize = 20;
/// The newest arrivals are kept even if they are minor, because they form the window once the major ones are overdue.
const MIN_RECENT_ARRIVALS: usize = 8;
const MIN_WINDOW_SECONDS: f32 = 4.5;
const MAX_WINDOW_SECONDS: f32 = 200.0;
/// Arrivals that are further apart are unrelated.
const MAX_GAP_SECONDS: f32 = 65.0;
/// How long a first arrival has a rate while no second one shows the interval.
const FIRST_GAP_TIMEOUT_SECONDS: f32 = 30.0;
/// An arrival is major if it is at least this fraction of the largest. Minor ones, such as the empty responses between a
/// consumer's batches, add to the amount but are not corners.
const MIN_MAJOR_FRACTION: f32 = 0.125;
/// A window is long enough if [`Fit::error`] is at most this.
const MAX_ERROR: f32 = 0.045;

/// The rate of one counter. It allocates only while the counter has recent arrivals in several ticks.
#[derive(Debug, Clone, Default)]
pub struct RateEstimator {
    /// Newest first.
    arrivals: SmallVec<Arrival, 1>,
    rate: f32,
}

/// The increase of a counter during one tick.
#[derive(Debug, Clone, Copy, Default)]
pub struct TickSample {
    pub amount: f32,
    /// The time from the arrival that completed most of `amount` until the end of the tick.
    pub age: Duration,
}

/// The sum of one tick's arrivals.
#[derive(Debug, Clone, Copy)]
struct Arrival {
    amount: f32,
    age_seconds: f32,
    /// The sum of all newer arrivals, including those that are no longer kept.
    later_amount: f32,
}

/// A line through the corners of one window.
#[derive(Clone, Copy)]
struct Fit {
    rate: f32,
    /// The spread of the corners around the line, relative to the window's amount, plus a penalty for few corners.
    error: f32,
    span_seconds: f32,
    max_gap_seconds: f32,
}

/// Whether a counter that grew from `previous` to `total` during a tick should record the time for [`TickSample::age`].
/// That is when one of its five highest bits changes, so a counter that grows a million times records about 270 times.
#[inline]
pub fn is_timed_arrival(previous: u64, total: u64) -> bool {
    previous ^ total > total >> 5
}

impl RateEstimator {
    /// Returns the amount per second.
    pub fn rate(&self) -> f32 {
        self.rate
    }

    /// Whether it is equivalent to a new estimator.
    pub fn is_empty(&self) -> bool {
        self.arrivals.is_empty()
    }

    /// Call about once per second. `is_open` is false if the source is known to have closed. Its first few arrivals then
    /// imply no further ones, so that the rates of short-lived sources sum to their total.
    pub fn advance_tick(&mut self, sample: TickSample, elapsed: Duration, is_open: bool) {
        let tick_seconds = elapsed.as_secs_f32();
        for arrival in &mut self.arrivals {
            arrival.age_seconds += tick_seconds;
            arrival.later_amount += sample.amount;
        }
        self.arrivals.retain(|arrival| arrival.age_seconds <= MAX_WINDOW_SECONDS);
        if sample.amount > 0.0 {
            self.add_arrival(sample.amount, sample.age.min(elapsed).as_secs_f32(), tick_seconds);
        }
        self.rate = match &self.arrivals[..] {
            [newest, .., oldest] | [newest @ oldest]
                if !is_open && oldest.age_seconds - newest.age_seconds < MIN_WINDOW_SECONDS =>
            {
                sample.amount / tick_seconds
            }
            arrivals => estimate_rate(arrivals, tick_seconds),
        };
        if self.rate == 0.0 && self.arrivals.first().is_none_or(|newest| newest.age_seconds > MAX_GAP_SECONDS) {
            self.arrivals = SmallVec::new();
        }
    }

    /// At capacity, removes an old minor arrival if the major ones are still needed, and otherwise the oldest arrival.
    fn add_arrival(&mut self, amount: f32, age_seconds: f32, tick_seconds: f32) {
        let threshold = compute_major_threshold(&self.arrivals);
        // The remainder of a burst that began in the previous tick is part of that corner.
        if let Some(previous) = self.arrivals.first_mut()
            && previous.age_seconds < 2.0 * tick_seconds
            && previous.amount >= threshold
            && amount < threshold.min(previous.amount / 2.0)
        {
            (previous.amount, previous.later_amount) = (previous.amount + amount, 0.0);
            return;
        }
        if self.arrivals.len() == MAX_ARRIVALS {
            let corners = select_corners(&self.arrivals);
            // The last major arrival of a flow that has slowed is kept, because the next one would show an interval.
            let are_corners_needed = corners.len() == 1 || fit_window(&corners, tick_seconds).is_some();
            let minor_index =
                (MIN_RECENT_ARRIVALS..MAX_ARRIVALS).rfind(|index| self.arrivals[*index].amount < threshold);
            self.arrivals.remove(minor_index.filter(|_| are_corners_needed).unwrap_or(MAX_ARRIVALS - 1));
        }
        self.arrivals.reserve_exact(1);
        self.arrivals.insert(0, Arrival { amount, age_seconds, later_amount: 0.0 });
    }
}

/// Uses the major arrivals or, once they are overdue, the minor ones that have followed them.
fn estimate_rate(arrivals: &[Arrival], tick_seconds: f32) -> f32 {
    let corners = select_corners(arrivals);
    let Some(newest) = corners.first() else { return 0.0 };
    let later_arrivals = &arrivals[..arrivals.partition_point(|arrival| arrival.later_amount < newest.later_amount)];
    if let Some(fit) = fit_window(&corners, tick_seconds) {
        return fit.rate;
    }
    let timeout = if later_arrivals.is_empty() { FIRST_GAP_TIMEOUT_SECONDS } else { compute_timeout(tick_seconds) };
    if corners.len() == 1 && newest.age_seconds <= timeout {
        return (newest.amount + newest.later_amount) / newest.age_seconds.max(tick_seconds);
    }
    estimate_rate(later_arrivals, tick_seconds)
}

fn compute_major_threshold(arrivals: &[Arrival]) -> f32 {
    MIN_MAJOR_FRACTION * arrivals.iter().map(|arrival| arrival.amount).fold(0.0, f32::max)
}

/// Returns the newest major arrivals, up to the first gap of more than [`MAX_GAP_SECONDS`].
fn select_corners(arrivals: &[Arrival]) -> Vec<Arrival> {
    let threshold = compute_major_threshold(arrivals);
    let mut corners = Vec::from_iter(arrivals.iter().copied().filter(|arrival| arrival.amount >= threshold));
    let gap_index = iter_gaps(&corners).position(|gap_seconds| gap_seconds > MAX_GAP_SECONDS);
    corners.truncate(gap_index.map_or(usize::MAX, |index| index + 1));
    corners
}

fn iter_gaps(corners: &[Arrival]) -> impl Iterator<Item = f32> {
    corners.array_windows().map(|[newer, older]| older.age_seconds - newer.age_seconds)
}

/// Returns the time without an arrival after which a flow has stopped. It allows for jitter, and for a stall of a second.
fn compute_timeout(max_gap_seconds: f32) -> f32 {
    1.5 * max_gap_seconds + 1.0
}

/// Fits the shortest window that is accurate, or else the most accurate one. Returns `None` if there are fewer than two
/// corners, or if the next one is overdue.
fn fit_window(corners: &[Arrival], tick_seconds: f32) -> Option<Fit> {
    let mut best: Option<Fit> = None;
    for length in 2..=corners.len() {
        let fit = Fit::from_corners(&corners[..length], tick_seconds);
        if best.is_none_or(|best| best.span_seconds < MIN_WINDOW_SECONDS || fit.error < best.error) {
            best = Some(fit);
        }
        if fit.span_seconds >= MIN_WINDOW_SECONDS && fit.error <= MAX_ERROR {
            break;
        }
    }
    // One long gap outside the window was a pause. Two are a pattern.
    let [_, recurring_gap_seconds] = iter_gaps(corners)
        .fold([tick_seconds; 2], |[longest, second], gap| [longest.max(gap), second.max(longest.min(gap))]);
    best.filter(|fit| corners[0].age_seconds <= compute_timeout(fit.max_gap_seconds.max(recurring_gap_seconds)))
}

impl Fit {
    /// `corners` has at least two elements.
    fn from_corners(corners: &[Arrival], tick_seconds: f32) -> Self {
        let (newest, oldest, gap_count) = (corners[0], corners[corners.len() - 1], (corners.len() - 1) as f32);
        let (amount, span_seconds) =
            (oldest.later_amount - newest.later_amount, oldest.age_seconds - newest.age_seconds);
        // The two parts of a burst that a tick divides are milliseconds apart.
        let min_seconds = if span_seconds < MIN_WINDOW_SECONDS { gap_count * tick_seconds } else { 0.0 };
        let rate = amount / span_seconds.max(min_seconds);
        let residuals = corners.iter().map(|corner| corner.later_amount - rate * corner.age_seconds);
        let spread = residuals.clone().fold(f32::MIN, f32::max) - residuals.fold(f32::MAX, f32::min);
        let error = spread / amount + 0.35 / (gap_count * gap_count.sqrt());
        Self { rate, error, span_seconds, max_gap_seconds: iter_gaps(corners).fold(0.0, f32::max) }
    }
}
