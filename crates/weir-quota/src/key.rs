//! Quota keys, and the cost of a request under each key.

use std::str::FromStr;

use enum_map::Enum;
use strum::{IntoStaticStr, VariantArray};

use crate::{BytesPerSecond, ValidationError};

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Enum, IntoStaticStr, VariantArray)]
#[strum(serialize_all = "snake_case")]
pub enum Key {
    ProducerByteRate,
    ConsumerByteRate,
    /// An estimated percentage of one broker thread's time.
    RequestPercentage,
    RequestRate,
    /// New producer ids per second.
    ProducerIdRate,
    MetadataRequestRate,
    OffsetCommitRate,
    GroupJoinRate,
    ConnectionCreationRate,
    /// The preceding keys are rates.
    MaxConnections,
    /// 1 refuses the entity's requests and connections. 0 overrides a broader block.
    Blocked,
    /// 1 disables all limits for the entity. 0 overrides a broader exemption.
    Exempt,
    /// Has an empty entity. 1 disables all limits for all clients.
    Suspended,
    /// A tenant's reserved rate.
    ProducerGuarantee,
    ConsumerGuarantee,
    /// A tenant's relative share of the capacity beyond guarantees.
    Weight,
    /// Never has a value. A forgiveness is recorded as its removal.
    Debt,
}

/// The request classes that are charged differently.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Enum, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum Direction {
    Produce,
    Fetch,
    Other,
}

/// The cost of a request, in bucket units.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CostModel {
    pub fixed: u64,
    pub per_kib: u64,
}

/// Counts are stored in millionths, so that rates can be fractional.
const COUNT_SCALE: u64 = 1_000_000;

impl Key {
    /// The keys of the rules that match clients, addresses and topics.
    pub const ALL: [Self; 13] = *Self::VARIANTS.first_chunk().expect("these keys are the first variants");
    /// The keys of a tenant. Its byte rates are its ceilings.
    pub const OF_TENANT: [Self; 5] = [
        Self::ProducerByteRate,
        Self::ConsumerByteRate,
        Self::ProducerGuarantee,
        Self::ConsumerGuarantee,
        Self::Weight,
    ];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn counts_bytes(self) -> bool {
        matches!(
            self,
            Self::ProducerByteRate | Self::ConsumerByteRate | Self::ProducerGuarantee | Self::ConsumerGuarantee
        )
    }

    pub fn is_flag(self) -> bool {
        self == Self::Blocked || self.is_exemption()
    }

    /// Whether the key disables limits instead of setting one. It has no shadow mode.
    pub fn is_exemption(self) -> bool {
        matches!(self, Self::Exempt | Self::Suspended)
    }

    /// Whether a token bucket enforces the key, so that a scope and a window apply to it.
    pub fn is_rate(self) -> bool {
        self < Self::MaxConnections
    }

    /// Whether Kafka has the same quota key.
    pub fn is_kafka_key(self) -> bool {
        use Key::*;
        matches!(self, ProducerByteRate | ConsumerByteRate | RequestPercentage | ConnectionCreationRate)
    }

    /// Returns `None` unless both weir and Kafka have a key called `name`.
    pub fn from_kafka_name(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|key| key.is_kafka_key() && key.name() == name)
    }

    pub fn format_value(self, value: f64) -> String {
        match BytesPerSecond::new(value as u64) {
            Some(rate) if self.counts_bytes() => rate.to_string(),
            _ if self.is_flag() => (value != 0.0).to_string(),
            _ => value.to_string(),
        }
    }

    /// Parses a value in config file syntax.
    pub fn parse_value(self, text: &str) -> Result<f64, String> {
        match text.trim() {
            text if self.counts_bytes() => text.parse().map(|rate: BytesPerSecond| rate.get() as f64),
            text if self.is_flag() => {
                text.parse::<bool>().map(f64::from).map_err(|_| format!("{text:?} is not true or false"))
            }
            text => {
                let unit = if self == Self::RequestPercentage { "%" } else { "/s" };
                let number = text
                    .strip_suffix(unit)
                    .unwrap_or(text)
                    .trim()
                    .parse()
                    .ok()
                    .filter(|number: &f64| number.is_finite());
                number.ok_or_else(|| format!("{text:?} is not a number, such as 100"))
            }
        }
    }

    /// Converts a rule's `value` to bucket units per second.
    pub(crate) fn to_bucket_units(self, value: f64) -> u64 {
        let scale = match self {
            _ if self.counts_bytes() => 1,
            // 1% of a thread is this many nanoseconds per second.
            Self::RequestPercentage => 10_000_000,
            _ => COUNT_SCALE,
        };
        ((value * scale as f64).round() as u64).max(1)
    }

    /// Returns the cost of one request of `bytes`, in bucket units.
    pub fn compute_request_cost(self, direction: Direction, bytes: u64) -> u64 {
        let cost_model = self.get_cost_model(direction);
        cost_model.fixed.saturating_add(cost_model.compute_size_cost(bytes))
    }

    /// `per_kib` applies to the request size for Produce, and to the response size otherwise. Thread time is in
    /// nanoseconds, fitted to a broker's `request-time` metric; `cargo xtask bench request-time` checks the fit.
    pub(crate) fn get_cost_model(self, direction: Direction) -> CostModel {
        let (fixed, per_kib) = match (self, direction) {
            _ if self.counts_bytes() => (0, 1024),
            (Self::RequestPercentage, Direction::Produce) => (50_000, 1500),
            (Self::RequestPercentage, Direction::Fetch) => (49_000, 180),
            (Self::RequestPercentage, Direction::Other) => (35_000, 14_000),
            _ => (COUNT_SCALE, 0),
        };
        CostModel { fixed, per_kib }
    }
}

impl Direction {
    pub const ALL: [Self; 3] = [Self::Produce, Self::Fetch, Self::Other];

    pub fn name(self) -> &'static str {
        self.into()
    }

    pub fn get_byte_rate_key(self) -> Option<Key> {
        match self {
            Self::Produce => Some(Key::ProducerByteRate),
            Self::Fetch => Some(Key::ConsumerByteRate),
            Self::Other => None,
        }
    }
}

impl CostModel {
    pub fn compute_size_cost(self, bytes: u64) -> u64 {
        u64::try_from(u128::from(bytes) * u128::from(self.per_kib) / 1024).unwrap_or(u64::MAX)
    }
}

impl FromStr for Key {
    type Err = ValidationError;

    fn from_str(text: &str) -> Result<Self, ValidationError> {
        Self::ALL.into_iter().chain(Self::OF_TENANT).find(|key| key.name() == text).ok_or_else(|| {
            let keys: Vec<_> = Self::ALL.into_iter().filter(|key| *key != Self::Suspended).map(Self::name).collect();
            let (keys, tenant_keys) = (keys.join(", "), Self::OF_TENANT.map(Self::name).join(", "));
            ValidationError(format!(
                "{text:?} is not a quota key; the keys are {keys}, window; a tenant's are {tenant_keys}"
            ))
        })
    }
}
