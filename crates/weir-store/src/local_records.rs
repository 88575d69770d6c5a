//! This proxy's copy of the live quotas: `quotas.db`, overlaid with the records that could not be written to it.

use std::collections::BTreeMap;

use crate::database::QuotaDatabase;
use crate::record::{LayerKey, Rank};
use crate::{ChangeRecord, StoreError};

pub(crate) struct LocalRecords {
    database: QuotaDatabase,
    /// Written with the next transaction. It has at most one record per layer.
    unsaved: BTreeMap<LayerKey, ChangeRecord>,
}

impl LocalRecords {
    pub fn new(database: QuotaDatabase) -> Self {
        Self { database, unsaved: BTreeMap::new() }
    }

    pub fn is_unsaved(&self, layer: &LayerKey) -> bool {
        self.unsaved.contains_key(layer)
    }

    pub fn read_records(&self, filter: impl Fn(&ChangeRecord) -> bool) -> Result<Vec<ChangeRecord>, StoreError> {
        let mut records = Vec::new();
        self.database.visit_live_records(|record| {
            records.extend(Some(record).filter(|record| filter(record) && !self.is_unsaved(&record.to_layer_key())));
        })?;
        records.extend(self.unsaved.values().filter(|record| filter(record)).cloned());
        Ok(records)
    }

    /// Returns the rank of the local record in the layer of each of `records`.
    pub fn read_ranks(&self, records: &[ChangeRecord]) -> Result<Vec<Option<Rank>>, StoreError> {
        let get_unsaved_rank = |record: &ChangeRecord| Some(self.unsaved.get(&record.to_layer_key())?.get_rank());
        let saved_ranks = self.database.read_ranks(records)?;
        Ok(records.iter().zip(saved_ranks).map(|(record, saved)| get_unsaved_rank(record).or(saved)).collect())
    }

    /// Returns the oldest `limit` tombstones whose version is below `max_version`.
    pub fn read_tombstones(&self, max_version: i64, limit: usize) -> Result<Vec<ChangeRecord>, StoreError> {
        let mut tombstones = self.database.read_tombstones(max_version, limit)?;
        tombstones.retain(|record| !record.is_prune_horizon() && !self.is_unsaved(&record.to_layer_key()));
        Ok(tombstones)
    }

    /// For the history, which does not include unsaved records.
    pub fn database(&self) -> &QuotaDatabase {
        &self.database
    }

    /// Writes the unsaved records and then `records`, in one transaction.
    pub fn write_records(&mut self, records: &[ChangeRecord]) -> Result<(), StoreError> {
        if self.unsaved.is_empty() {
            return self.database.write_records(records);
        }
        let mut unsaved: Vec<_> = self.unsaved.values().cloned().collect();
        unsaved.sort_by_key(|record| record.version);
        self.database.write_records(&[&unsaved, records].concat())?;
        tracing::info!(count = unsaved.len(), "wrote the unsaved quota changes to quotas.db");
        self.unsaved.clear();
        Ok(())
    }

    /// Like [`Self::write_records`], but after a failure `records` are kept in memory.
    pub fn write_or_retain_records(&mut self, records: &[ChangeRecord]) -> Result<(), StoreError> {
        self.write_records(records).inspect_err(|_| {
            self.unsaved.extend(records.iter().map(|record| (record.to_layer_key(), record.clone())));
        })
    }

    pub fn delete_records(&mut self, records: &[ChangeRecord]) -> Result<(), StoreError> {
        self.write_records(&[])?;
        self.database.delete_records(records)
    }
}
