//! The contents of an included file, and how they are added to those of the main file.

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use serde::{Deserialize, Deserializer};

use super::file::{Document, parse_text};
use super::list::ValidatedList;
use super::quotas::QuotaList;
use super::tenants::TenantList;

/// Other settings are refused, so that a team's file cannot change the listeners, the capacity or the default mode.
#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "the lists quota and tenant")]
struct IncludedDocument {
    quota: Option<ValidatedList<QuotaList>>,
    tenant: Option<ValidatedList<TenantList>>,
}

impl Document for IncludedDocument {
    fn append_quotas<'de, D: Deserializer<'de>>(&mut self, list: D) -> Result<(), D::Error> {
        self.quota.get_or_insert_default().append_entries(list)
    }
}

/// The entries of the main file, followed by those of the included files.
#[derive(Default)]
pub(super) struct Entries {
    pub main_file_name: String,
    pub quotas: QuotaList,
    pub tenants: TenantList,
}

impl Entries {
    /// `text` is the content of `path`. It is freed before the lists are merged.
    pub fn add_file(&mut self, path: &Path, text: String) -> Result<()> {
        let IncludedDocument { quota, tenant } = parse_text(path, &{ text })?;
        let file_name = Arc::new(path.display().to_string());
        self.tenants.append_included(tenant.unwrap_or_default().0, &file_name);
        self.quotas.append_included(quota.unwrap_or_default().0, &file_name, &self.main_file_name)
    }
}
