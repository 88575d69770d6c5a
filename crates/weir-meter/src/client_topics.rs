//! The topics that each client has used recently. A connection reports a topic once per period, not once per request.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use crate::counters::UsageRecorder;
use crate::subject::Subject;

/// Per client and direction.
const MAX_TOPICS: usize = 64;
/// A connection that alternates between topics releases them this often, and reports again those that it still uses.
const REPORT_PERIOD_TICKS: u32 = 30;
/// How long a topic is listed after every connection has released it.
const MAX_IDLE_TICKS: u32 = 60;

/// The encoded [`Subject`] of a topic, or `None` for those beyond [`MAX_TOPICS`]. It is in use while a connection has a
/// reference.
type TopicUse = Arc<Option<Arc<[u8]>>>;

/// The topics of one client in one direction, each with its number of idle ticks.
#[derive(Debug, Default)]
pub(crate) struct ClientTopics(Vec<(TopicUse, u32)>);

/// Reports the topics of one connection in one direction to its client.
#[derive(Debug, Default)]
pub struct TopicReporter {
    client: Option<UsageRecorder>,
    reported: Vec<TopicUse>,
    period_index: u32,
}

impl ClientTopics {
    fn get_or_insert(&mut self, key: &Arc<[u8]>) -> TopicUse {
        let find_index = |key: Option<&Arc<[u8]>>| self.0.iter().position(|(topic, _)| (**topic).as_ref() == key);
        let key = Some(key).filter(|key| self.0.len() < MAX_TOPICS || find_index(Some(key)).is_some());
        let index = find_index(key).unwrap_or(self.0.len());
        if index == self.0.len() {
            self.0.reserve_exact(1);
            self.0.push((Arc::new(key.cloned()), 0));
        }
        Arc::clone(&self.0[index].0)
    }

    pub fn advance_tick(&mut self) {
        self.0.retain_mut(|(topic, idle_ticks)| {
            *idle_ticks = if Arc::strong_count(topic) > 1 { 0 } else { *idle_ticks + 1 };
            *idle_ticks <= MAX_IDLE_TICKS
        });
    }

    /// Returns the names, and whether there are more.
    pub fn list_names(&self) -> (Vec<String>, bool) {
        let names = self.0.iter().filter_map(|(topic, _)| match Subject::from_key((**topic).as_ref()?) {
            Subject::Topic(name) if name != crate::OVERFLOW_NAME => Some(name.to_owned()),
            _ => None,
        });
        let names = Vec::from_iter(names);
        let has_more = names.len() < self.0.len();
        (names, has_more)
    }
}

impl TopicReporter {
    /// Returns true if `client` is not the previous one, in which case the current topic must be reported again.
    #[inline]
    pub fn set_client(&mut self, client: &UsageRecorder) -> bool {
        let is_new = self.client.as_ref().is_none_or(|previous| !Arc::ptr_eq(&previous.counters, &client.counters));
        if is_new {
            *self = Self { client: Some(client.clone()), ..Self::default() };
        }
        is_new
    }

    /// Call when the connection changes to `topic`. It takes the client's lock only for a topic that is new in the period.
    pub fn report_topic(&mut self, topic: &UsageRecorder) {
        let (Some(client), key) = (&self.client, &topic.counters.key) else { return };
        let period_index = client.counters.activity.tick.load(Relaxed) / REPORT_PERIOD_TICKS;
        if std::mem::replace(&mut self.period_index, period_index) != period_index {
            self.reported.clear();
        }
        // Once the client's list is full, no further topic would be added to it.
        if !self.reported.iter().any(|topic| (**topic).as_ref().is_none_or(|other| Arc::ptr_eq(other, key))) {
            self.reported.reserve_exact(1);
            self.reported.push(client.get_flow().topics.lock().get_or_insert(key));
        }
    }
}
