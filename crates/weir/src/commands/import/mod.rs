//! `weir quota import`: converts broker quotas, from a cluster or a file, to changes.

mod documents;
mod entry;
mod kafka_configs;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use entry::SourceEntry;
use weir_proxy::{ClusterProbe, decode_entity};
use weir_quota::{Change, Entity, Key, Name};
use weir_wire::client_quotas::{QuotaEntity, QuotaEntries};

use crate::config::{ConfigSource, read_text};
use crate::terminal::escape_control_chars;

const MAX_LISTED_ERRORS: usize = 20;

#[derive(Default)]
pub(super) struct Import {
    values: BTreeMap<(Entity, Key), f64>,
    /// A message for each value that only a broker can enforce.
    broker_only: Vec<String>,
    /// A message for each entry that cannot be imported.
    errors: Vec<String>,
}

impl Import {
    /// Queries the cluster if there is no `file`.
    pub fn read_source(file: Option<&Path>, config_source: ConfigSource) -> Result<Self> {
        if let Some(file) = file {
            return Self::parse_text(&read_text(file)?).with_context(|| file.display().to_string());
        }
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let describe_quotas =
            async { anyhow::Ok(ClusterProbe::new(config_source.load_config()?.proxy)?.list_quotas().await?) };
        let entries = runtime.block_on(describe_quotas).context(
            "cannot query the cluster's quotas (alternatively, import the saved output of kafka-configs.sh)",
        )?;
        Ok(Self::from_cluster(entries))
    }

    pub fn from_cluster(entries: QuotaEntries) -> Self {
        Self::from_entries(entries.into_iter().map(|(entity, values)| {
            let values = values.into_iter().map(|(key, value)| (key, Some(value))).collect();
            SourceEntry { line: None, entity, values }
        }))
    }

    fn parse_text(text: &str) -> Result<Self> {
        let text = &text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
        let parse_entries = if documents::is_document(text) {
            documents::parse_documents
        } else {
            kafka_configs::parse_describe_output
        };
        let entries = parse_entries(text)?;
        ensure!(
            entries.iter().any(|entry| !entry.values.is_empty()),
            "no quotas found; expected the output of kafka-configs.sh --describe or rpk cluster quotas describe \
             --format json, KafkaUser resources, or Terraform's state"
        );
        Ok(Self::from_entries(entries))
    }

    fn from_entries(entries: impl IntoIterator<Item = SourceEntry>) -> Self {
        let mut import = Self::default();
        for SourceEntry { line, entity: components, values } in entries {
            let line = line.map(|line| format!("line {line}: ")).unwrap_or_default();
            let Some(entity) = convert_entity(components.clone()) else {
                import.errors.push(format!("{line}unsupported quota entity {components:?}"));
                continue;
            };
            for (key, value) in values {
                if let Err(error) = import.add_value(&entity, &key, value) {
                    import.errors.push(format!("{line}{entity}: {error}"));
                }
            }
        }
        import
    }

    fn add_value(&mut self, entity: &Entity, name: &str, value: Option<f64>) -> Result<()> {
        if name == "controller_mutation_rate" {
            self.broker_only.push(format!("{name} for {entity}: only a broker can enforce it"));
            return Ok(());
        }
        let Some(key) = Key::from_kafka_name(name) else { bail!("unknown Kafka quota key {name:?}") };
        let value = value.with_context(|| format!("{name} is not a number"))?;
        Change::new(entity.clone(), key, Some(value)).to_rule().map_or(Ok(()), |rule| rule.validate_fields())?;
        ensure!(
            *self.values.entry((entity.clone(), key)).or_insert(value) == value,
            "an earlier line sets a different {name}"
        );
        Ok(())
    }

    /// Prints what is left out. Fails if that includes an invalid entry, unless `skips_invalid` is set.
    pub fn report_omissions(&self, skips_invalid: bool) -> Result<()> {
        ensure!(
            skips_invalid || self.errors.is_empty(),
            "{}; nothing was imported. Pass --skip-invalid to import all but these {} entries",
            self.errors[..self.errors.len().min(MAX_LISTED_ERRORS)].join("; "),
            self.errors.len()
        );
        for message in self.broker_only.iter().chain(&self.errors) {
            eprintln!("skipped {}", escape_control_chars(message));
        }
        Ok(())
    }

    pub fn into_changes(self) -> impl Iterator<Item = Change> {
        self.values.into_iter().map(|((entity, key), value)| Change::new(entity, key, Some(value)))
    }
}

/// Redpanda's `client-id-prefix` gives all matching clients one budget, as a pattern does.
fn convert_entity(mut components: QuotaEntity) -> Option<Entity> {
    if components.values().flatten().any(String::is_empty) {
        return None;
    }
    let prefix = components.remove("client-id-prefix");
    let mut entity = decode_entity(&components, |literal| Name::Exact(literal.into()))?.with_canonical_ip();
    if let Some(prefix) = prefix {
        entity.client_id = format!("{}*", Name::Exact(prefix?.into()).to_config_string()?).parse().ok()?;
    }
    Some(entity)
}
