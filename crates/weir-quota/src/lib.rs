//! Quota rules, their precedence, and the token buckets that enforce them.
//!
//! The crate does no I/O, reads no clock and parses no Kafka frames: every decision takes `now` as an argument.

mod active_rules;
mod backfill_debt;
mod bucket;
mod bucket_id;
mod bucket_table;
mod budget;
mod class_queue;
mod connection_count;
mod connection_limits;
mod demand;
mod disk_limit;
mod entity;
mod error;
mod fair_queue;
mod fetch_size;
mod key;
mod limit;
mod max_min;
mod moving_average;
mod nano_bytes;
mod outage_share;
mod pattern;
mod peak_debt;
mod precedence;
mod quotas;
mod rate;
mod rate_estimator;
mod rule_set;
mod rules;
mod share_allocator;
mod share_registry;
mod tenant_values;
mod tenants;
mod wait_queue;
mod waiter;

#[cfg(test)]
mod tests;

pub use bucket::{BucketSnapshot, Debt, MAX_OVERDRAFT_BYTES};
pub use bucket_id::BucketId;
pub use bucket_table::BucketTable;
pub use budget::{Admit, Budget, Reservation};
pub use class_queue::TrafficClass;
pub use connection_count::ConnectionPermit;
pub use demand::Demand;
pub use disk_limit::DiskLimit;
pub use entity::{Entity, Name, UserKind};
pub use error::ValidationError;
pub use fair_queue::{FairQueue, QueueSequence};
pub use fetch_size::{FetchPlan, FetchResponseStats, FetchSizer};
pub use key::{Direction, Key};
pub use limit::{BucketSample, Limit, LimitName};
pub use max_min::compute_fair_rates;
pub use moving_average::MovingAverage;
pub use pattern::Pattern;
pub use precedence::QuotaSubject;
pub use quotas::Quotas;
pub use rate::BytesPerSecond;
pub use rate_estimator::{RateEstimator, TickSample, is_timed_arrival};
pub use rule_set::RuleUpdate;
pub use rules::{Change, Mode, Rule, Scope, WINDOW_RANGE};
pub use share_allocator::{ALLOCATION_INTERVAL, ShareAllocator};
pub use tenant_values::WEIGHT_RANGE;
pub use tenants::{TENANT_KEYS, Tenancy, Tenant, Tenants};
pub use wait_queue::ClientKey;
pub use waiter::Waiter;

/// The principal that Kafka assigns to an unauthenticated client.
pub const ANONYMOUS: &str = "ANONYMOUS";
