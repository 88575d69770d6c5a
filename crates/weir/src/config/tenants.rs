//! Converts the config file's `[capacity]` and `[[tenant]]` entries to tenants.

use std::sync::Arc;

use anyhow::{Result, ensure};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};
use weir_quota::{Entity, Mode, Tenant, Tenants, WEIGHT_RANGE};
use weir_store::Origin;

use super::list::EntryCollector;
use super::size::ByteRate;
use super::text::{Text, deserialize_present};
use super::value_schema::{ValueSchema, build_decimal_schema};

#[derive(Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, expecting = "a table with the key producer_byte_rate or consumer_byte_rate")]
pub(super) struct CapacitySection {
    #[serde(deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    producer_byte_rate: Option<Text<ByteRate>>,
    #[serde(deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    consumer_byte_rate: Option<Text<ByteRate>>,
    #[serde(deserialize_with = "deserialize_present", skip_serializing_if = "Option::is_none")]
    mode: Option<Text<Mode>>,
}

#[derive(Default)]
pub(super) struct TenantList(Vec<(Tenant, Origin)>);

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub(super) struct TenantEntry {
    name: String,
    users: Vec<String>,
    client_ids: Vec<String>,
    /// Reserved rate, which other tenants may use while this tenant does not.
    #[serde(deserialize_with = "deserialize_present")]
    producer_guarantee: Option<Text<ByteRate>>,
    #[serde(deserialize_with = "deserialize_present")]
    consumer_guarantee: Option<Text<ByteRate>>,
    /// Maximum rate.
    #[serde(deserialize_with = "deserialize_present")]
    producer_byte_rate: Option<Text<ByteRate>>,
    #[serde(deserialize_with = "deserialize_present")]
    consumer_byte_rate: Option<Text<ByteRate>>,
    /// Relative share of the capacity beyond guarantees.
    #[serde(deserialize_with = "deserialize_present")]
    weight: Option<Text<Weight>>,
}

struct Weight(f64);

impl ValueSchema for Weight {
    fn build_schema() -> Schema {
        build_decimal_schema(WEIGHT_RANGE)
    }
}

impl std::str::FromStr for Weight {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let weight = text.parse().ok().filter(|weight| WEIGHT_RANGE.contains(weight));
        weight.map(Self).ok_or_else(|| format!("{text:?} is not a number from 0.001 to 1000000"))
    }
}

impl TenantList {
    /// Adds the tenants of the included file `file_name`.
    pub fn append_included(&mut self, mut included: Self, file_name: &Arc<String>) {
        included.0.iter_mut().for_each(|(_, origin)| origin.included_file = Some(Arc::clone(file_name)));
        self.0.append(&mut included.0);
    }
}

impl EntryCollector for TenantList {
    type Entry = TenantEntry;
    const EXPECTED_LIST: &str = "a list of tenants: each under [[tenant]] in TOML, or after a dash in YAML";
    const EXPECTED_ENTRY: &str = "a tenant, with keys such as name and users";

    fn add_entry(&mut self, entry: TenantEntry) -> Result<()> {
        let TenantEntry { name, users, client_ids, .. } = entry;
        ensure!(!name.trim().is_empty() && name.len() <= 200, "a tenant needs a name of at most 200 bytes");
        ensure!(users.is_empty() != client_ids.is_empty(), "tenant {name:?} needs users or client_ids, and not both");
        let parse_member = |text: &String| {
            let mut entity = Entity::default();
            let field = if users.is_empty() { &mut entity.client_id } else { &mut entity.user };
            *field = text.parse()?;
            entity.validate_names().map(|()| entity)
        };
        let tenant = Tenant {
            members: users.iter().chain(&client_ids).map(parse_member).collect::<Result<_, _>>()?,
            guarantee: to_byte_rates([entry.producer_guarantee, entry.consumer_guarantee]),
            ceiling: to_byte_rates([entry.producer_byte_rate, entry.consumer_byte_rate]),
            weight: entry.weight.map(|weight| weight.0.0),
            name,
        };
        self.0.push((tenant, Origin { included_file: None, is_tenant: true, index: self.0.len().try_into()? }));
        Ok(())
    }
}

/// Builds and validates the tenants. `default_mode` applies unless `capacity` sets a mode.
pub(super) fn build_tenants(
    capacity: CapacitySection,
    list: TenantList,
    default_mode: Mode,
    main_file_name: &str,
) -> Result<(Tenants, Vec<Origin>)> {
    let CapacitySection { producer_byte_rate, consumer_byte_rate, mode } = capacity;
    let mode = mode.map_or(default_mode, |mode| mode.0);
    let (list, origins): (_, Vec<_>) = list.0.into_iter().unzip();
    let tenants = Tenants { capacity: to_byte_rates([producer_byte_rate, consumer_byte_rate]), mode, list };
    let has_included_tenants = origins.iter().any(|origin| origin.included_file.is_some());
    tenants.validate_tenants(|index| match has_included_tenants {
        true => format!(" ({})", origins[index].describe_location(main_file_name)),
        false => String::new(),
    })?;
    Ok((tenants, origins))
}

fn to_byte_rates(pair: [Option<Text<ByteRate>>; 2]) -> [Option<u64>; 2] {
    pair.map(|rate| rate.map(|rate| rate.0.0.get()))
}
