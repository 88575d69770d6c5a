//! Splits each frame's bytes and throttled time among its topics, and adds them to the meter.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use enum_map::EnumMap;
use weir_meter::{OVERFLOW_NAME, TopicReporter, UsageRecorder};
use weir_quota::Direction;
use weir_wire::topics::{TopicId, TopicRef};

use super::MAX_TOPICS;
use super::resolver::MAX_IDS_PER_LOOKUP;
use crate::cluster::ClusterContext;

pub(super) struct TopicCounters {
    cluster: Arc<ClusterContext>,
    cursors: EnumMap<Direction, FrameCursor>,
    /// The usage of topic ids whose names are not known yet.
    unresolved: HashMap<(TopicId, Direction), TopicUsage>,
}

/// The position in the current frame of one direction.
#[derive(Default)]
struct FrameCursor {
    /// The last topic's id, or else its name. Most connections use one topic, so its recorder is cached.
    topic_id: Option<TopicId>,
    topic_name: Vec<u8>,
    recorder: Option<UsageRecorder>,
    reporter: TopicReporter,
    /// The frame's remaining length where the current topic's part starts.
    remaining: usize,
    is_in_topic: bool,
    /// Throttled time that has not been assigned to a topic.
    throttled_time: Duration,
}

#[derive(Default, Clone, Copy)]
struct TopicUsage {
    bytes: usize,
    request_count: u64,
    throttled_time: Duration,
}

impl TopicCounters {
    pub fn new(cluster: Arc<ClusterContext>) -> Self {
        Self { cluster, cursors: EnumMap::default(), unresolved: HashMap::new() }
    }

    pub fn start_frame(&mut self, client: &UsageRecorder, direction: Direction, length: usize) {
        let cursor = &mut self.cursors[direction];
        if cursor.reporter.set_client(client) {
            cursor.recorder = None;
        }
        (cursor.remaining, cursor.is_in_topic) = (length, false);
    }

    /// `remaining` is the frame's remaining length where `topic` starts. Returns the size of the previous topic's part.
    /// The frame's header counts as part of its first topic.
    pub fn start_topic(&mut self, direction: Direction, topic: TopicRef, remaining: usize) -> usize {
        let previous_topic_bytes = self.finish_topic(direction, remaining);
        let cursor = &mut self.cursors[direction];
        cursor.is_in_topic = true;
        match topic {
            TopicRef::Id(id) if cursor.topic_id == Some(id) && cursor.recorder.is_some() => {
                return previous_topic_bytes;
            }
            TopicRef::Name(name)
                if cursor.topic_id.is_none() && cursor.topic_name == name && cursor.recorder.is_some() =>
            {
                return previous_topic_bytes;
            }
            TopicRef::Id(id) => {
                (cursor.topic_id, cursor.recorder) = (Some(id), find_recorder(&self.cluster, direction, id))
            }
            TopicRef::Name(name) => {
                (cursor.topic_id, cursor.recorder) =
                    (None, Some(self.cluster.meter.get_topic_recorder(direction, name)));
                name[..name.len().min(MAX_CACHED_NAME_BYTES)].clone_into(&mut cursor.topic_name);
            }
        }
        cursor.recorder.iter().for_each(|recorder| cursor.reporter.report_topic(recorder));
        previous_topic_bytes
    }

    /// Returns the size of the last topic's part.
    pub fn finish_frame(&mut self, direction: Direction) -> usize {
        self.finish_topic(direction, 0)
    }

    fn finish_topic(&mut self, direction: Direction, remaining: usize) -> usize {
        let cursor = &mut self.cursors[direction];
        if !std::mem::take(&mut cursor.is_in_topic) {
            return 0;
        }
        let mut usage =
            TopicUsage { bytes: cursor.remaining - remaining, request_count: 1, throttled_time: Duration::ZERO };
        if !cursor.throttled_time.is_zero() {
            let fraction = usage.bytes as f64 / cursor.remaining as f64;
            usage.throttled_time = cursor.throttled_time.mul_f64(fraction).min(cursor.throttled_time);
            cursor.throttled_time -= usage.throttled_time;
        }
        cursor.remaining = remaining;
        match (&cursor.recorder, cursor.topic_id) {
            (Some(recorder), _) => usage.add_to(recorder),
            (None, Some(id)) if self.unresolved.len() < MAX_TOPICS => {
                let total = self.unresolved.entry((id, direction)).or_default();
                total.bytes += usage.bytes;
                total.request_count += usage.request_count;
                total.throttled_time += usage.throttled_time;
            }
            _ => usage.add_to(&get_overflow_recorder(&self.cluster, direction)),
        }
        usage.bytes
    }

    pub fn add_throttled_time(&mut self, direction: Direction, time: Duration) {
        self.cursors[direction].throttled_time += time;
    }

    pub fn has_unresolved_ids(&self) -> bool {
        !self.unresolved.is_empty()
    }

    pub fn select_lookup_ids(&self, includes_direction: impl Fn(Direction) -> bool) -> Vec<TopicId> {
        let keys = self.unresolved.keys().filter(|(_, direction)| includes_direction(*direction));
        keys.map(|(id, _)| *id).take(MAX_IDS_PER_LOOKUP).collect()
    }

    /// Records the usage of ids whose names are now known. If `is_final`, the rest is recorded under `<other>`.
    pub fn flush_unresolved(&mut self, is_final: bool) {
        self.unresolved.retain(|&(id, direction), usage| {
            let recorder = find_recorder(&self.cluster, direction, id)
                .or_else(|| is_final.then(|| get_overflow_recorder(&self.cluster, direction)));
            recorder.iter().for_each(|recorder| self.cursors[direction].reporter.report_topic(recorder));
            recorder.inspect(|recorder| usage.add_to(recorder)).is_none()
        });
        if self.unresolved.is_empty() {
            self.unresolved.shrink_to_fit();
        }
    }
}

impl Drop for TopicCounters {
    fn drop(&mut self) {
        self.flush_unresolved(true);
        for (direction, cursor) in &self.cursors {
            let recorder =
                cursor.recorder.clone().or_else(|| find_recorder(&self.cluster, direction, cursor.topic_id?));
            recorder.inspect(|recorder| recorder.add_throttled_time(cursor.throttled_time));
        }
    }
}

impl TopicUsage {
    fn add_to(self, recorder: &UsageRecorder) {
        recorder.add_bytes(self.bytes);
        recorder.add_requests(self.request_count);
        recorder.add_throttled_time(self.throttled_time);
    }
}

fn find_recorder(cluster: &ClusterContext, direction: Direction, id: TopicId) -> Option<UsageRecorder> {
    cluster.state.get_topic_name(id).map(|name| cluster.meter.get_topic_recorder(direction, &name))
}

fn get_overflow_recorder(cluster: &ClusterContext, direction: Direction) -> UsageRecorder {
    cluster.meter.get_topic_recorder(direction, OVERFLOW_NAME.as_bytes())
}

/// Longer than any valid topic name.
const MAX_CACHED_NAME_BYTES: usize = 256;
