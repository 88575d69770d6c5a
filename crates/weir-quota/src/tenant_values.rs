//! A tenant's ceilings, guarantees and weight as rules, so that they can be changed at runtime like any other.

use std::ops::RangeInclusive;

use crate::error::bail;
use crate::{Entity, Key, Mode, Rule, Scope, Tenant, ValidationError};

pub const WEIGHT_RANGE: RangeInclusive<f64> = 0.001..=1e6;

impl Tenant {
    pub fn get_weight(&self) -> f64 {
        self.weight.unwrap_or(1.0)
    }

    /// Returns `None` unless `key` is in [`Key::OF_TENANT`] and has a value.
    pub fn get_value(&self, key: Key) -> Option<f64> {
        let rate = match key {
            Key::ProducerByteRate => self.ceiling[0],
            Key::ConsumerByteRate => self.ceiling[1],
            Key::ProducerGuarantee => self.guarantee[0],
            Key::ConsumerGuarantee => self.guarantee[1],
            _ => return (key == Key::Weight).then_some(self.get_weight()),
        };
        rate.map(|rate| rate as f64)
    }

    /// Does nothing unless `key` is in [`Key::OF_TENANT`].
    pub fn set_value(&mut self, key: Key, value: Option<f64>) {
        let rate = value.map(|value| value as u64);
        match key {
            Key::ProducerByteRate => self.ceiling[0] = rate,
            Key::ConsumerByteRate => self.ceiling[1] = rate,
            Key::ProducerGuarantee => self.guarantee[0] = rate,
            Key::ConsumerGuarantee => self.guarantee[1] = rate,
            Key::Weight => self.weight = value,
            _ => {}
        }
    }

    /// Returns one rule for each configured value.
    pub fn to_rules(&self, mode: Mode) -> impl Iterator<Item = Rule> {
        Key::OF_TENANT.into_iter().filter(|key| *key != Key::Weight || self.weight.is_some()).filter_map(move |key| {
            let (entity, value) = (Entity::from_tenant(&self.name), self.get_value(key)?);
            Some(Rule { entity, key, value, scope: Scope::Cluster, window: None, mode })
        })
    }
}

/// Checks a rule whose entity has a tenant. [`crate::Tenants::validate_values`] checks the values against each other.
pub(crate) fn validate_rule(Rule { entity, key, value, window, .. }: &Rule) -> Result<(), ValidationError> {
    let name = key.name();
    if (Entity { tenant: None, ..entity.clone() }) != Entity::default() {
        bail!("tenant cannot be combined with user, client_id, ip or topic");
    } else if !Key::OF_TENANT.contains(key) {
        bail!("a tenant has no {name}; its keys are {}", Key::OF_TENANT.map(Key::name).join(", "));
    } else if window.is_some() {
        bail!("a tenant has no window of its own; the top-level window applies");
    } else if *key == Key::Weight && !WEIGHT_RANGE.contains(value) {
        bail!("weight must be from 0.001 to 1000000, not {value}");
    } else if *key != Key::Weight && (!(1.0..=i64::MAX as f64).contains(value) || value.fract() != 0.0) {
        bail!("{name} must be a positive integer below 2^63, not {value}");
    }
    Ok(())
}
