//! A sharded table of the buckets that are referenced or not full.

use std::collections::HashMap;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::mem::discriminant;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::QuotaSubject;
use crate::bucket::{Bucket, Debt, SharedBucket};
use crate::bucket_id::{BucketId, BucketKeyHash};

/// The number of unreferenced buckets of `<default>` rules, at about 350 bytes each, that any [`Creator`] may fill. As
/// many again are reserved for creators that hold few. A name that gets neither shares its rule's overflow bucket. Other
/// rules have a fixed number of buckets, which are not counted.
pub(crate) const MAX_IDLE_BUCKETS: usize = 32_768;

const SHARD_COUNT: usize = 64;
const MAX_IDLE_BUCKETS_PER_SHARD: usize = MAX_IDLE_BUCKETS / SHARD_COUNT;
/// A creator may use a shard's reserve while it holds fewer unreferenced buckets there: about 500 in the whole table.
const MAX_RESERVED_BUCKETS_PER_SHARD: usize = 8;
/// A shard is swept when its size has doubled and is at least this value.
const MIN_SWEEP_SIZE: usize = 16;
/// The minimum time between sweeps of a shard that is at capacity.
const SWEEP_INTERVAL: Duration = Duration::from_millis(100);

/// Each lock protects an unbounded shard (index 0) and a bounded shard (index 1).
#[derive(Debug)]
pub struct BucketTable(Box<[Mutex<[Shard; 2]>]>);

/// The principal whose request created a bucket, because it chooses its client.ids freely. All addresses are one creator,
/// as are all topics, and the default value is that of imported debts.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Creator(u64);

impl Creator {
    pub fn from_subject(subject: QuotaSubject) -> Self {
        let user = if let QuotaSubject::Client { user, .. } = subject { user } else { "" };
        Self(BuildHasherDefault::<DefaultHasher>::new().hash_one((discriminant(&subject), user)))
    }
}

#[derive(Debug, Default)]
struct Shard {
    buckets: HashMap<BucketId, (SharedBucket, Creator)>,
    /// The number of buckets that the last sweep retained, and how many of them were referenced.
    retained_count: usize,
    referenced_count: usize,
    swept_at: Option<Instant>,
}

impl BucketTable {
    pub(crate) fn new() -> Self {
        Self((0..SHARD_COUNT).map(|_| Mutex::default()).collect())
    }

    /// Returns `None` if the shard has no capacity for a new bucket of `creator`. A bucket with no creator is not counted.
    pub(crate) fn get_or_insert(
        &self,
        id: BucketId,
        creator: Option<Creator>,
        create_bucket: impl FnOnce() -> Bucket,
        now: Instant,
    ) -> Option<SharedBucket> {
        let mut shards = self.get_shards(id.key_hash).lock();
        // Search both shards, because another rule may have created the bucket.
        if let Some((bucket, _)) = shards.iter().find_map(|shard| shard.buckets.get(&id)) {
            return Some(Arc::clone(bucket));
        }
        let shard = &mut shards[usize::from(creator.is_some())];
        shard.sweep_if_due(creator.is_some(), now);
        creator.is_none_or(|creator| shard.has_capacity_for(creator)).then(|| {
            let bucket = Arc::new(Mutex::new(create_bucket()));
            shard.buckets.insert(id, (Arc::clone(&bucket), creator.unwrap_or_default()));
            bucket
        })
    }

    fn find_by_key_hash(&self, key_hash: BucketKeyHash) -> Vec<SharedBucket> {
        let shards = self.get_shards(key_hash).lock();
        iter_buckets(&shards).filter(|(id, _)| id.key_hash == key_hash).map(|(_, bucket)| Arc::clone(bucket)).collect()
    }

    pub(crate) fn for_each(&self, mut visit: impl FnMut(BucketId, &SharedBucket)) {
        self.0.iter().for_each(|shards| iter_buckets(&shards.lock()).for_each(|(id, bucket)| visit(*id, bucket)));
    }

    pub(crate) fn wake_all_waiters(&self) {
        self.for_each(|_, bucket| {
            // A waiter holds a reference to its bucket, so an unreferenced bucket has no waiters.
            if Arc::strong_count(bucket) > 1 {
                bucket.lock().wake_all_waiters();
            }
        });
    }

    pub fn count_buckets(&self) -> usize {
        self.0.iter().map(|shards| shards.lock().iter().map(|shard| shard.buckets.len()).sum::<usize>()).sum()
    }

    /// Clears the debts of the budget `budget_id` on all brokers. Returns true if it had any.
    pub fn forgive_debts(&self, budget_id: BucketId, now: Instant) -> bool {
        let buckets = self.find_by_key_hash(budget_id.key_hash);
        buckets.iter().filter(|bucket| bucket.lock().forgive_debt(now)).count() > 0
    }

    /// Returns up to `max_count` debts with the longest repayment times, among the non-full buckets whose debt
    /// satisfies `should_include`.
    pub fn collect_debts(
        &self,
        max_count: usize,
        should_include: fn(&Debt) -> bool,
        now: Instant,
    ) -> Vec<(BucketId, Debt)> {
        self.select_largest_debts(max_count, |bucket| bucket.get_debt(now).filter(should_include))
    }

    /// Like [`Self::collect_debts`], for the debts that this proxy's clients have incurred since the previous call.
    pub fn take_own_debts(&self, max_count: usize, now: Instant) -> Vec<(BucketId, Debt)> {
        self.select_largest_debts(max_count, |bucket| bucket.take_own_debt(now))
    }

    fn select_largest_debts(
        &self,
        max_count: usize,
        read_debt: impl Fn(&mut Bucket) -> Option<Debt>,
    ) -> Vec<(BucketId, Debt)> {
        let retain_largest = |debts: &mut Vec<(BucketId, Debt)>| {
            if debts.len() > max_count {
                debts.select_nth_unstable_by(max_count, |(_, first), (_, second)| {
                    second.get_repayment_seconds().total_cmp(&first.get_repayment_seconds())
                });
                debts.truncate(max_count);
            }
        };
        let mut debts = Vec::new();
        self.for_each(|id, bucket| {
            debts.extend(read_debt(&mut bucket.lock()).map(|debt| (id, debt)));
            if debts.len() > max_count + max_count / 2 {
                retain_largest(&mut debts);
            }
        });
        retain_largest(&mut debts);
        debts
    }

    /// `window` applies if the bucket does not exist yet.
    pub(crate) fn import_debt(&self, id: BucketId, debt: Debt, window: Duration, now: Instant) {
        let create_bucket = || Bucket::new(debt.rate.max(1), window, None, now);
        if let Some(bucket) = self.get_or_insert(id, Some(Creator::default()), create_bucket, now) {
            bucket.lock().import_debt(debt, now);
        }
    }

    fn get_shards(&self, key_hash: BucketKeyHash) -> &Mutex<[Shard; 2]> {
        &self.0[key_hash.0 as usize % SHARD_COUNT]
    }
}

fn iter_buckets(shards: &[Shard; 2]) -> impl Iterator<Item = (&BucketId, &SharedBucket)> {
    shards.iter().flat_map(|shard| &shard.buckets).map(|(id, (bucket, _))| (id, bucket))
}

impl Shard {
    fn is_full(&self) -> bool {
        self.buckets.len() >= self.referenced_count + MAX_IDLE_BUCKETS_PER_SHARD
    }

    fn has_capacity_for(&self, creator: Creator) -> bool {
        let has_reserve = self.buckets.len() < self.referenced_count + 2 * MAX_IDLE_BUCKETS_PER_SHARD;
        let mut idle_buckets =
            self.buckets.values().filter(|(bucket, other)| *other == creator && Arc::strong_count(bucket) == 1);
        !self.is_full() || (has_reserve && idle_buckets.nth(MAX_RESERVED_BUCKETS_PER_SHARD - 1).is_none())
    }

    fn sweep_if_due(&mut self, is_bounded: bool, now: Instant) {
        let has_doubled = self.buckets.len() >= (2 * self.retained_count).max(MIN_SWEEP_SIZE);
        let is_at_capacity =
            is_bounded && self.is_full() && self.swept_at.is_none_or(|swept_at| now >= swept_at + SWEEP_INTERVAL);
        if has_doubled || is_at_capacity {
            self.buckets.retain(|_, (shared, _)| {
                Arc::get_mut(shared).map(Mutex::get_mut).is_none_or(|unused| {
                    unused.accrue_tokens(now);
                    !unused.is_full() || (unused.has_unsampled_usage() && !is_at_capacity)
                })
            });
            self.retained_count = self.buckets.len();
            self.referenced_count = self.buckets.values().filter(|(bucket, _)| Arc::strong_count(bucket) > 1).count();
            self.swept_at = Some(now);
        }
    }
}
