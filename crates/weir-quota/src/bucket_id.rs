//! Bucket identifiers, which are equal across proxies, restarts and releases.
//!
//! They are hashes of text, including [`Key::name`], [`Mode::name`] and the `Display` output of [`Entity`].
//! `tests/bucket_ids.rs` has their golden values.

use std::borrow::Cow;
use std::fmt;
use std::str::FromStr;

use sha2::{Digest, Sha256};

use crate::entity::format_canonical_ip;
use crate::{Entity, Key, Mode, Name, QuotaSubject};

/// A truncated SHA-256 hash of a quota key and the names that share its bucket. A long client.id therefore uses
/// no extra memory, and a client cannot construct a collision with another client's bucket.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct BucketKeyHash(pub u128);

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct BucketId {
    pub(crate) key_hash: BucketKeyHash,
    pub(crate) broker: i32,
}

/// The broker id of a bucket that covers all brokers.
pub(crate) const CLUSTER_SCOPE_ID: i32 = i32::MIN;

impl BucketKeyHash {
    pub fn from_parts(parts: &[&[u8]]) -> Self {
        Self::from_split_parts(parts.iter().map(|part| [&[], *part]))
    }

    /// Each part is the concatenation of two slices.
    fn from_split_parts<'a>(parts: impl Iterator<Item = [&'a [u8]; 2]>) -> Self {
        let mut digest = Sha256::new();
        for [head, tail] in parts {
            digest.update(((head.len() + tail.len()) as u64).to_le_bytes());
            digest.update(head);
            digest.update(tail);
        }
        Self(u128::from_le_bytes(*digest.finalize().first_chunk().expect("a digest has 32 bytes")))
    }

    /// Hashes the subject's names and not the rule, as Kafka does, so debt persists when another rule overrides it.
    pub fn from_entity(entity: &Entity, key: Key, mode: Mode, subject: QuotaSubject) -> Self {
        let (kind, names) = match subject {
            QuotaSubject::Client { user, client_id } => {
                ("client", [encode_name(&entity.user, user.as_bytes()), encode_name(&entity.client_id, client_id)])
            }
            QuotaSubject::Address(ip) => {
                ("ip", [("", format_canonical_ip(ip).into_bytes().into()), Default::default()])
            }
            QuotaSubject::Topic(topic) => ("topic", [encode_name(&entity.topic, topic), Default::default()]),
        };
        let labels = [kind, key.name(), mode.name()].map(|label| [&[], label.as_bytes()]);
        Self::from_split_parts(labels.into_iter().chain(names.iter().map(|(tag, name)| [tag.as_bytes(), name])))
    }

    pub fn to_bucket_id(self, broker: i32) -> BucketId {
        BucketId { key_hash: self, broker }
    }
}

/// Returns a tag and the text that identifies the bucket.
fn encode_name<'a>(name: &Name, subject_name: &'a [u8]) -> (&'static str, Cow<'a, [u8]>) {
    match name {
        Name::Absent => Default::default(),
        Name::Pattern(pattern) => ("*", pattern.to_string().into_bytes().into()),
        Name::Exact(_) | Name::Default => ("=", subject_name.into()),
    }
}

impl BucketId {
    /// An id for other values than a bucket's demand that a fleet sums.
    pub fn from_parts(parts: &[&[u8]], broker: i32) -> Self {
        BucketKeyHash::from_parts(parts).to_bucket_id(broker)
    }

    /// Returns the id that is common to this budget's buckets on all brokers.
    pub fn to_budget_id(self) -> Self {
        self.key_hash.to_bucket_id(CLUSTER_SCOPE_ID)
    }
}

impl fmt::Display for BucketId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{:032x}.{:x}", self.key_hash.0, self.broker)
    }
}

impl FromStr for BucketId {
    type Err = std::num::ParseIntError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let (key_hash, broker) = text.split_once('.').unwrap_or_default();
        Ok(BucketKeyHash(u128::from_str_radix(key_hash, 16)?)
            .to_bucket_id(u32::from_str_radix(broker, 16)?.cast_signed()))
    }
}
