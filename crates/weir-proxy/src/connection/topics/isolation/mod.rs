//! Applies topic quotas to a consumer of several topics, without slowing its other topics.
//!
//! Between its grants, a limited topic is left out of each request, or forgotten in the session. `partition_max_bytes`
//! alone cannot stop it, because the broker returns the first batch of a response whatever the limits. To the client it
//! looks like a topic without new records. Only limited topics are tracked.

mod grant;
mod partition;

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Instant;

use grant::BucketGrant;
use partition::{LimitedPartition, UNLIMITED, divide_bytes};
use weir_meter::Meter;
use weir_quota::Direction;
use weir_wire::WireError;
use weir_wire::fetch::{EmptyPartitions, FetchEditor, FetchPrefix, FetchSession, PartitionRequest};
use weir_wire::header::RequestMeta;
use weir_wire::response::LogOffsets;

use super::MAX_TOPICS;
use super::table::TopicBudgets;
use crate::connection::throttle::Throttle;

#[derive(Default)]
pub(in crate::connection) struct TopicIsolation {
    /// Indexed by name or id, whichever the requests use.
    topics: HashMap<Box<[u8]>, LimitedTopic>,
    partition_count: usize,
    /// Indexed by `Budget::bucket_key`. Topics that match one pattern share a grant.
    grants: HashMap<usize, BucketGrant>,
    /// The keys of the grants that are pending, and the earliest of their deadlines.
    pending_keys: Vec<usize>,
    retry_at: Option<Instant>,
    /// The client's `min_bytes` and `isolation_level` in the current request.
    min_bytes: u64,
    is_read_committed: bool,
    request_count: u64,
    /// Whether the last request gave a limited partition the first position.
    had_first_partition: bool,
}

struct LimitedTopic {
    name: Arc<[u8]>,
    /// `None` once its rule is removed. It is tracked until a request has restored it in the broker's session.
    bucket_key: Option<usize>,
    partitions: HashMap<i32, LimitedPartition>,
}

/// Partitions that the client no longer requests are dropped when they outnumber the requested ones by this many.
const MAX_SURPLUS_PARTITIONS: usize = 1024;

impl TopicIsolation {
    pub fn is_empty(&self) -> bool {
        self.topics.is_empty()
    }

    /// Whether the client's topics draw on several buckets.
    pub(super) fn has_several_buckets(&self) -> bool {
        self.grants.len() > 1
    }

    /// Call before the partitions of a request are recorded.
    pub(super) fn start_request(&mut self, prefix: FetchPrefix) {
        (self.min_bytes, self.is_read_committed) = (prefix.min_bytes, prefix.is_read_committed);
        if !matches!(prefix.session, FetchSession::Existing(_)) {
            for partition in self.topics.values_mut().flat_map(|topic| topic.partitions.values_mut()) {
                (partition.is_requested, partition.broker_max_bytes) = (false, None);
            }
        }
    }

    /// Starts to track `topic`, if `budgets` has an enforced budget.
    pub(super) fn insert_topic(&mut self, topic: &[u8], budgets: &TopicBudgets, throttle: &Throttle) {
        if !self.topics.contains_key(topic)
            && let Some(bucket_key) = insert_grant(&mut self.grants, budgets, throttle)
        {
            let (name, partitions) = (Arc::clone(&budgets.name), HashMap::new());
            self.topics.insert(topic.into(), LimitedTopic { name, bucket_key: Some(bucket_key), partitions });
        }
    }

    /// Applies changed rules. `resolve_budgets` receives a topic's name.
    pub(super) fn update_budgets(
        &mut self,
        mut resolve_budgets: impl FnMut(&Arc<[u8]>) -> TopicBudgets,
        throttle: &Throttle,
    ) {
        for topic in self.topics.values_mut() {
            topic.bucket_key = insert_grant(&mut self.grants, &resolve_budgets(&topic.name), throttle);
        }
        self.remove_unused_grants();
    }

    /// Records that the client requests a partition, and returns false if `topic` is not tracked.
    /// `is_at_broker` means that the partition is, or is about to be, in the broker's session unchanged.
    pub(super) fn record_partition(&mut self, topic: &[u8], request: PartitionRequest, is_at_broker: bool) -> bool {
        let Some(LimitedTopic { partitions, .. }) = self.topics.get_mut(topic) else { return false };
        if self.partition_count <= MAX_TOPICS {
            let partition = partitions.entry(request.index()).or_insert_with(|| {
                self.partition_count += 1;
                LimitedPartition::new(request)
            });
            (partition.request, partition.is_requested) = (request, true);
            partition.broker_max_bytes = if is_at_broker { Some(UNLIMITED) } else { partition.broker_max_bytes };
        }
        true
    }

    /// Records that the client forgets a partition, and returns false if `topic` is not tracked.
    pub(super) fn forget_partition(&mut self, topic: &[u8], index: i32) -> bool {
        let Some(LimitedTopic { partitions, .. }) = self.topics.get_mut(topic) else { return false };
        if let Some(partition) = partitions.get_mut(&index) {
            (partition.is_requested, partition.broker_max_bytes) = (false, None);
        }
        true
    }

    /// Call after the partitions of a request are recorded.
    pub(super) fn count_partitions(&mut self) -> Result<(), WireError> {
        if self.partition_count > MAX_TOPICS {
            let subject = "a list of partitions with a topic quota";
            return Err(WireError::TooLarge { subject, size: self.partition_count, limit: MAX_TOPICS });
        }
        self.grants.values_mut().for_each(|grant| grant.partition_count = 0);
        let mut requested_count = 0;
        for topic in self.topics.values() {
            let count = topic.partitions.values().filter(|partition| partition.is_requested).count();
            requested_count += count;
            if let Some(grant) = topic.bucket_key.and_then(|key| self.grants.get_mut(&key)) {
                grant.partition_count += count;
            }
        }
        if self.partition_count.max(self.topics.len())
            > (2 * requested_count + MAX_SURPLUS_PARTITIONS).min(MAX_TOPICS - 1)
        {
            self.retain_partitions(|_, partition| partition.is_requested);
        }
        Ok(())
    }

    /// Requests a grant at each bucket of the current request. Returns false if every limited topic must be left out.
    pub(super) fn request_grants(&mut self, now: Instant) -> bool {
        self.pending_keys.clear();
        let mut is_any_admitted = self.topics.values().any(|topic| topic.bucket_key.is_none());
        for (key, grant) in &mut self.grants {
            if grant.partition_count == 0 {
                grant.cancel_grant();
                continue;
            }
            grant.request_grant(self.min_bytes, now);
            is_any_admitted |= grant.is_admitted();
            self.pending_keys.extend((!grant.is_admitted()).then_some(*key));
        }
        self.update_retry_time();
        is_any_admitted || self.pending_keys.is_empty()
    }

    /// Takes the grants that are ready. A grant cannot wait for the client's next request, because that would block every
    /// connection behind it in the queue.
    pub(super) fn poll_grants(&mut self, now: Instant) {
        self.pending_keys.retain(|key| {
            self.grants.get_mut(key).is_some_and(|grant| {
                grant.request_grant(self.min_bytes, now);
                grant.is_pending()
            })
        });
        self.update_retry_time();
    }

    pub(super) fn next_deadline(&self) -> Option<Instant> {
        self.retry_at
    }

    /// Meters the time for which topics have been left out, since the last call.
    pub(super) fn record_waits(&mut self, meter: &Meter, throttle: &mut Throttle, now: Instant) {
        for topic in self.topics.values() {
            if let Some(grant) = topic.bucket_key.and_then(|key| self.grants.get(&key))
                && let Some(excluded_at) = grant.excluded_at
            {
                let count = topic.partitions.values().filter(|partition| partition.is_requested).count();
                let time = (now - excluded_at) * count as u32 / grant.partition_count.max(1) as u32;
                meter.get_topic_recorder(Direction::Fetch, &topic.name).add_throttled_time(time);
            }
        }
        for grant in self.grants.values_mut().filter(|grant| grant.partition_count > 0) {
            let is_excluded = !grant.is_admitted();
            if let Some(excluded_at) = std::mem::replace(&mut grant.excluded_at, is_excluded.then_some(now)) {
                throttle.record_throttled_time(&grant.account, excluded_at, now, now);
            }
        }
    }

    /// Sets each partition's limit in the request that is about to be forwarded, and lowers the `max_wait` and
    /// `min_bytes` of `prefix`.
    pub fn plan_request(&mut self, prefix: &mut FetchPrefix, now: Instant) {
        self.request_count += 1;
        let mut partitions_by_bucket: HashMap<usize, Vec<&mut LimitedPartition>> = HashMap::new();
        for LimitedTopic { bucket_key, partitions, .. } in self.topics.values_mut() {
            for partition in partitions.values_mut() {
                partition.max_bytes = partition.is_requested.then_some(UNLIMITED);
                if let Some(key) = bucket_key.filter(|_| partition.is_requested) {
                    partitions_by_bucket.entry(key).or_default().push(partition);
                }
            }
        }
        for (key, mut partitions) in partitions_by_bucket {
            let Some(grant) = self.grants.get_mut(&key) else { continue };
            prefix.max_wait = prefix.max_wait.min(grant.compute_max_wait(now));
            match grant.start_request(now) {
                None => partitions.into_iter().for_each(|partition| partition.max_bytes = None),
                Some(total_bytes) if prefix.can_limit_partitions() => {
                    divide_bytes(&mut partitions, total_bytes, self.is_read_committed);
                    // The broker would wait for bytes that the limit keeps out.
                    if partitions[0].has_backlog(self.is_read_committed) && partitions[0].max_bytes != Some(UNLIMITED) {
                        prefix.min_bytes = prefix.min_bytes.min(1);
                    }
                }
                Some(_) => {}
            }
        }
    }

    /// Loads the request in `frame` into `editor`, with the limits of [`Self::plan_request`].
    pub fn edit_request(
        &mut self,
        meta: RequestMeta,
        prefix: FetchPrefix,
        frame: &[u8],
        editor: &mut FetchEditor,
    ) -> Result<(), WireError> {
        let is_incremental = matches!(prefix.session, FetchSession::Existing(_));
        editor.load_request(meta, prefix, frame, |topic, request| {
            let partition = self.topics.get_mut(topic).and_then(|topic| topic.partitions.get_mut(&request.index()));
            let Some(partition) = partition.filter(|partition| partition.is_requested) else { return Some(request) };
            if partition.max_bytes.is_none() && is_incremental {
                // It is forgotten below even if it was not tracked before, or the broker could read it from an old
                // offset. A ShareFetch keeps the entry, which may carry acknowledgements.
                partition.broker_max_bytes = Some(UNLIMITED);
                return prefix.is_share().then_some(request);
            }
            partition.broker_max_bytes = partition.max_bytes;
            partition.get_limited_request()
        })?;
        for (key, topic) in self.topics.iter_mut().filter(|_| is_incremental) {
            for (index, partition) in &mut topic.partitions {
                if std::mem::replace(&mut partition.broker_max_bytes, partition.max_bytes) != partition.max_bytes {
                    match partition.get_limited_request() {
                        Some(request) => editor.add_partition(meta, key, request),
                        None => editor.forget_partition(key, *index),
                    }
                }
            }
        }
        if self.topics.values().any(|topic| topic.bucket_key.is_none()) {
            self.retain_partitions(|bucket_key, _| bucket_key.is_some());
        }
        Ok(())
    }

    /// Returns the partition with a backlog that has waited longest, because only the first position guarantees it a
    /// batch. Every other request leaves that position to the rotation.
    pub fn select_first_partition(&mut self) -> Option<(&[u8], i32)> {
        let is_read_committed = self.is_read_committed;
        let partitions =
            self.topics.iter().flat_map(|(key, topic)| topic.partitions.values().map(move |item| (key, item)));
        let first = partitions
            .filter(|(_, partition)| partition.max_bytes.is_some() && partition.has_backlog(is_read_committed))
            .min_by_key(|(_, partition)| partition.last_served)
            .filter(|_| !self.had_first_partition);
        self.had_first_partition = first.is_some();
        first.map(|(key, partition)| (&**key, partition.request.index()))
    }

    /// Returns the partitions that the last request left out, each with the offsets that the client last received.
    pub fn encode_excluded_partitions(&self, meta: RequestMeta) -> Option<Box<EmptyPartitions>> {
        let mut excluded = None;
        for (key, topic) in &self.topics {
            let partitions = topic.partitions.iter().filter(|(_, item)| item.is_requested && item.max_bytes.is_none());
            if partitions.clone().next().is_some() {
                let excluded = excluded.get_or_insert_with(|| Box::new(EmptyPartitions::new(meta)));
                excluded.add_topic(key, partitions.map(|(index, partition)| (*index, partition.offsets)));
            }
        }
        excluded
    }

    pub(super) fn record_offsets(&mut self, topic: &[u8], index: i32, offsets: LogOffsets) {
        if let Some(partition) = self.topics.get_mut(topic).and_then(|topic| topic.partitions.get_mut(&index)) {
            partition.offsets = offsets;
        }
    }

    /// Records the size of a partition's records, and returns false if they were not requested within a grant.
    pub(super) fn record_records(&mut self, topic: &[u8], index: i32, bytes: usize) -> bool {
        let request_count = self.request_count;
        let Some((partition, grant)) = self.find_partition(topic, index) else { return false };
        (partition.response_bytes, partition.last_served, partition.batch_bytes) = (bytes as u32, request_count, 0);
        grant.response.length += bytes as u64;
        grant.is_in_request() && partition.is_requested
    }

    /// Records the size of a batch. The other batches of the partition are assumed to have the first one's size.
    pub(super) fn record_batch(&mut self, topic: &[u8], index: i32, batch_bytes: usize) {
        if let Some((partition @ LimitedPartition { batch_bytes: 0, .. }, grant)) = self.find_partition(topic, index) {
            partition.batch_bytes = batch_bytes as u32;
            let (stats, batch_bytes) = (&mut grant.response, batch_bytes as u64);
            let batch_count = u64::from(partition.response_bytes) / batch_bytes;
            stats.batch_count += batch_count;
            stats.complete_batch_bytes += u64::from(partition.response_bytes);
            stats.max_batch_bytes = stats.max_batch_bytes.max(batch_bytes);
        }
    }

    pub(super) fn finish_response(&mut self) {
        for topic in self.topics.values_mut() {
            let partitions = topic.partitions.values_mut();
            let limited_count =
                partitions.map(|item| usize::from(item.finish_response(self.is_read_committed))).sum::<usize>();
            if let Some(grant) = topic.bucket_key.and_then(|key| self.grants.get_mut(&key)) {
                grant.was_size_limited |= limited_count > 0;
            }
        }
        self.grants.values_mut().for_each(BucketGrant::finish_response);
    }

    fn find_partition(&mut self, topic: &[u8], index: i32) -> Option<(&mut LimitedPartition, &mut BucketGrant)> {
        let topic = self.topics.get_mut(topic)?;
        topic.partitions.get_mut(&index).zip(self.grants.get_mut(&topic.bucket_key?))
    }

    fn retain_partitions(&mut self, should_keep: impl Fn(Option<usize>, &LimitedPartition) -> bool) {
        self.topics.retain(|_, topic| {
            topic.partitions.retain(|_, partition| should_keep(topic.bucket_key, partition));
            topic.partitions.shrink_to_fit();
            !topic.partitions.is_empty()
        });
        self.partition_count = self.topics.values().map(|topic| topic.partitions.len()).sum();
        self.remove_unused_grants();
    }

    fn remove_unused_grants(&mut self) {
        let keys: HashSet<_> = self.topics.values().filter_map(|topic| topic.bucket_key).collect();
        self.grants.retain(|key, _| keys.contains(key));
    }

    fn update_retry_time(&mut self) {
        self.retry_at = self.pending_keys.iter().filter_map(|key| self.grants.get(key)?.next_deadline()).min();
    }
}

/// Creates or updates the grant at the enforced bucket of `budgets`, and returns its key.
fn insert_grant(
    grants: &mut HashMap<usize, BucketGrant>,
    budgets: &TopicBudgets,
    throttle: &Throttle,
) -> Option<usize> {
    let (budget, account) = (budgets.budget.as_ref()?, budgets.gated_account.as_ref()?);
    grants
        .entry(budget.bucket_key())
        .and_modify(|grant| (grant.budget, grant.account) = (budget.clone(), Arc::clone(account)))
        .or_insert_with(|| BucketGrant::new(budget.clone(), Arc::clone(account), throttle.create_waiter()));
    Some(budget.bucket_key())
}
