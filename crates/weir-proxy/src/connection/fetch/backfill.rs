//! Classifies a connection's fetches as live or as a backfill, from the offsets in its responses.
//!
//! A connection is a backfill if one of its partitions lags by more records than that partition gains in [`MAX_LIVE_LAG`].
//! Only the partition with the largest lag is tracked, so the state does not grow with the subscription.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::time::{Duration, Instant};

use weir_quota::{BytesPerSecond, TrafficClass};
use weir_wire::response::ResponseEvent;

/// Exceeds the default `session.timeout.ms` of 45 s, which is the lag that a crashed group member leaves behind.
const MAX_LIVE_LAG: Duration = Duration::from_secs(60);
/// A partition's growth rate is averaged over at least this time.
const MIN_GROWTH_INTERVAL: Duration = Duration::from_secs(1);
/// A tracked partition that returns no records for this time is assumed to have been revoked or paused.
const TRACKING_TIMEOUT: Duration = Duration::from_secs(10);
const SCAN_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Debug, Default)]
pub(super) struct BackfillDetector {
    state: ReadState,
    /// When the budget's rate will have covered the last response that was charged as a backfill.
    repaid_at: Option<Instant>,
    tracked: Option<TrackedPartition>,
    is_read_committed: bool,
    /// The partition that is streaming in a response.
    current: PartitionPosition,
    /// The partition with the largest lag in that response.
    most_lagging: Option<PartitionPosition>,
    /// When the last scanned response ended.
    scanned_at: Option<Instant>,
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(super) enum ReadState {
    /// No response has shown the connection to be caught up, and its lag has not been measured.
    #[default]
    Unknown,
    Live,
    Backfill,
}

#[derive(Debug, Default, Clone, Copy)]
struct PartitionPosition {
    /// The hash of the topic, and the partition's index.
    key: (u64, i32),
    /// The high watermark, or the last stable offset under `read_committed`. It is -1 in a ShareFetch and after an error.
    end_offset: i64,
    /// The number of offsets between the returned records and `end_offset`. `None` if there are no records.
    lag: Option<u64>,
}

#[derive(Debug)]
struct TrackedPartition {
    key: (u64, i32),
    started_at: Instant,
    first_end_offset: i64,
    /// The number of offsets that the partition has gained since `started_at`.
    growth: u64,
    /// The largest lag since `started_at`. Using it keeps a backfill in its class until it has caught up.
    peak_lag: u64,
    /// `None` while a response with its records is streaming.
    served_at: Option<Instant>,
}

impl BackfillDetector {
    pub fn state(&self) -> ReadState {
        self.state
    }

    /// Returns the class in which a fetch waits for its budget, and the time at which that class will change.
    ///
    /// A new connection waits as a backfill, because its first response may be a large batch. A connection also remains
    /// one until `repaid_at`, or it would skip the debt of its own last response.
    pub fn get_class(&self, now: Instant) -> (TrafficClass, Option<Instant>) {
        match (self.state, self.repaid_at.filter(|repaid_at| now < *repaid_at)) {
            (ReadState::Live, None) => (TrafficClass::Normal, None),
            (ReadState::Live, repaid_at) => (TrafficClass::Backfill, repaid_at),
            _ => (TrafficClass::Backfill, None),
        }
    }

    pub fn record_backfill_charge(&mut self, bytes: u64, rate: BytesPerSecond, now: Instant) {
        self.repaid_at = Some(now + Duration::from_secs_f64(bytes as f64 / rate.get() as f64));
    }

    /// Whether the next response must be scanned. Once the state is settled, a sample of the responses is enough.
    pub fn needs_scan(&self, now: Instant) -> bool {
        let is_settled = self.state == if self.tracked.is_some() { ReadState::Backfill } else { ReadState::Live };
        !is_settled || self.scanned_at.is_none_or(|scanned_at| now >= scanned_at + SCAN_INTERVAL)
    }

    pub fn record_request(&mut self, is_read_committed: bool) {
        self.is_read_committed = is_read_committed;
    }

    /// The events must come from a scan of batch headers.
    pub fn record_event(&mut self, event: ResponseEvent) {
        match event {
            ResponseEvent::Topic(topic, _) => {
                self.finish_partition();
                self.current.key.0 = BuildHasherDefault::<DefaultHasher>::new().hash_one(topic.as_bytes());
            }
            ResponseEvent::Partition(index, offsets) => {
                self.finish_partition();
                self.current.key.1 = index;
                self.current.end_offset =
                    if self.is_read_committed { offsets.last_stable_offset } else { offsets.high_watermark };
            }
            ResponseEvent::NextOffset(offset) => {
                self.current.lag = Some(count_offsets(offset, self.current.end_offset));
            }
            _ => {}
        }
    }

    pub fn finish_response(&mut self, now: Instant) {
        self.scanned_at = Some(now);
        self.finish_partition();
        self.tracked.iter_mut().for_each(|tracked| _ = tracked.served_at.get_or_insert(now));
        let Some(PartitionPosition { key, end_offset, lag: Some(lag) }) = self.most_lagging.take() else {
            // A lagging partition is absent from some responses, because the partitions take turns.
            self.tracked.take_if(|tracked| tracked.has_timed_out(now));
            self.state = if self.tracked.is_some() { self.state } else { ReadState::Live };
            return;
        };
        self.tracked.take_if(|tracked| lag / 2 > tracked.peak_lag);
        self.state = self.tracked.as_ref().and_then(|tracked| tracked.classify_lag(now)).unwrap_or(self.state);
        self.tracked.take_if(|tracked| tracked.has_timed_out(now));
        self.tracked.get_or_insert(TrackedPartition {
            key,
            started_at: now,
            first_end_offset: end_offset,
            growth: 0,
            peak_lag: lag,
            served_at: Some(now),
        });
    }

    fn finish_partition(&mut self) {
        let position = self.current;
        (self.current.end_offset, self.current.lag) = (-1, None);
        if position.lag > self.most_lagging.map_or(Some(0), |other| other.lag) {
            self.most_lagging = Some(position);
        }
        // A session omits a partition only while its offsets are unchanged, so the growth is always current.
        let Some(tracked) = self.tracked.as_mut().filter(|tracked| tracked.key == position.key) else { return };
        tracked.growth = tracked.growth.max(count_offsets(tracked.first_end_offset, position.end_offset));
        match position.lag {
            Some(0) => self.tracked = None,
            Some(lag) => (tracked.peak_lag, tracked.served_at) = (tracked.peak_lag.max(lag), None),
            None => {}
        }
    }
}

impl TrackedPartition {
    /// Returns `None` if it is too early to tell.
    fn classify_lag(&self, now: Instant) -> Option<ReadState> {
        let elapsed = now - self.started_at;
        let growth_rate = self.growth as f64 / elapsed.max(MIN_GROWTH_INTERVAL).as_secs_f64();
        if self.peak_lag as f64 <= growth_rate * MAX_LIVE_LAG.as_secs_f64() {
            return Some(ReadState::Live);
        }
        (elapsed >= MIN_GROWTH_INTERVAL).then_some(ReadState::Backfill)
    }

    fn has_timed_out(&self, now: Instant) -> bool {
        self.served_at.is_some_and(|served_at| now >= served_at + TRACKING_TIMEOUT)
    }
}

fn count_offsets(start: i64, end: i64) -> u64 {
    end.saturating_sub(start).try_into().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use weir_wire::response::LogOffsets;
    use weir_wire::topics::TopicRef;

    use super::ReadState::*;
    use super::*;
    use crate::clock;

    /// A partition's index, its high watermark, and the offset after its records in the response.
    type Partition = (i32, i64, Option<i64>);

    /// Sends a response every 100 ms of `ticks`, and returns the last state.
    fn run_responses(
        (detector, start): &mut (BackfillDetector, Instant),
        ticks: std::ops::Range<i64>,
        build_response: impl Fn(i64) -> Vec<Partition>,
    ) -> ReadState {
        for tick in ticks {
            let now = *start + Duration::from_millis(100 * tick as u64);
            detector.record_event(ResponseEvent::Topic(TopicRef::Name(b"orders"), 0));
            for (index, high_watermark, next_offset) in build_response(tick) {
                let offsets = LogOffsets { high_watermark, last_stable_offset: 1000, log_start_offset: 0 };
                detector.record_event(ResponseEvent::Partition(index, offsets));
                next_offset.inspect(|offset| detector.record_event(ResponseEvent::NextOffset(*offset)));
            }
            detector.finish_response(now);
        }
        detector.state()
    }

    fn create_detector() -> (BackfillDetector, Instant) {
        (BackfillDetector::default(), clock::now())
    }

    #[test]
    fn lag_is_relative_to_growth() {
        for growth_per_tick in [1, 100_000] {
            for (lag_seconds, expected) in [(0, Live), (45, Live), (90, Backfill)] {
                let lag = 10 * lag_seconds * growth_per_tick;
                let respond = |tick| vec![(0, lag + tick * growth_per_tick, Some(tick * growth_per_tick))];
                assert_eq!(run_responses(&mut create_detector(), 0..15, respond), expected, "{lag}");
            }
        }
    }

    #[test]
    fn backfill_keeps_its_class_until_it_catches_up() {
        let detector = &mut create_detector();
        let respond = |tick| vec![(0, 10_000 + 10 * tick, Some(110 * tick))];
        assert_eq!(run_responses(detector, 0..5, respond), Unknown);
        assert_eq!(run_responses(detector, 5..100, respond), Backfill);
        assert_eq!(run_responses(detector, 100..101, respond), Live);
    }

    #[test]
    fn paused_consumer_stays_live_and_rewound_consumer_does_not() {
        let detector = &mut create_detector();
        let respond_with_lag = |lag| move |tick| vec![(0, 100_000 + 10 * tick, Some(100_000 + 10 * tick - lag))];
        assert_eq!(run_responses(detector, 0..10, respond_with_lag(0)), Live);
        assert!((300..400).all(|tick| run_responses(detector, tick..tick + 1, respond_with_lag(2900)) == Live));
        assert_eq!(run_responses(detector, 400..415, respond_with_lag(100_000)), Backfill);
    }

    #[test]
    fn lagging_consumer_of_infrequent_batches_returns_to_live() {
        let detector = &mut create_detector();
        let respond = |tick| vec![(0, 2000 + tick / 50 * 500, Some(tick))];
        assert_eq!(run_responses(detector, 0..50, respond), Backfill);
        assert_eq!(run_responses(detector, 50..51, respond), Live);
    }

    #[test]
    fn one_lagging_partition_makes_a_backfill_until_it_is_revoked() {
        let detector = &mut create_detector();
        let respond_live = |tick| Vec::from_iter((1..100).map(|index| (index, tick, Some(tick))));
        let respond = |tick| if tick % 4 == 0 { vec![(0, 50_000, Some(tick))] } else { respond_live(tick) };
        run_responses(detector, 0..15, respond);
        assert!((15..300).all(|tick| run_responses(detector, tick..tick + 1, respond) == Backfill));
        assert_eq!(run_responses(detector, 300..400, respond_live), Live);
    }

    #[test]
    fn backfill_of_many_partitions_in_turn_keeps_its_class() {
        let detector = &mut create_detector();
        let respond = |tick| vec![(tick as i32, 50_000, Some(10))];
        run_responses(detector, 0..15, respond);
        assert!((15..300).all(|tick| run_responses(detector, tick..tick + 1, respond) == Backfill));
    }

    #[test]
    fn open_transaction_is_no_lag_under_read_committed() {
        for (is_read_committed, expected) in [(true, Live), (false, Backfill)] {
            let detector = &mut create_detector();
            detector.0.record_request(is_read_committed);
            assert_eq!(run_responses(detector, 0..15, |_| vec![(0, 1_000_000, Some(1000))]), expected);
        }
    }

    #[test]
    fn response_without_offsets_or_records_is_live() {
        for partition in [(0, -1, Some(500)), (0, 500, None), (0, i64::MIN, Some(i64::MAX))] {
            assert_eq!(run_responses(&mut create_detector(), 0..1, |_| vec![partition]), Live);
        }
    }
}
