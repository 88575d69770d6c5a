//! The reloadable part of the config file and of the files that it includes.

use std::sync::Arc;
use std::time::Duration;

use weir_quota::{Mode, Rule, Tenants};

use crate::Schedule;

#[derive(Debug, Default)]
pub struct FileQuotas {
    pub rules: Vec<FileRule>,
    pub tenants: Tenants,
    /// In the order of `tenants.list`. A tenant without an element is in the main file.
    pub tenant_origins: Vec<Origin>,
    pub window: Duration,
}

#[derive(Debug, Clone, PartialEq)]
pub struct FileRule {
    pub rule: Arc<Rule>,
    pub schedule: Option<Arc<Schedule>>,
    pub origin: Origin,
}

/// The `quota` or `tenant` entry that defines a value.
#[derive(Debug, Clone, Default, PartialEq)]
pub struct Origin {
    /// `None` for the main file. The `String` makes the pointer thin, because every rule has one.
    pub included_file: Option<Arc<String>>,
    pub is_tenant: bool,
    /// The entry's index in its file's list.
    pub index: u32,
}

impl FileQuotas {
    /// Returns the ceilings, guarantees and weights of the tenants.
    pub(crate) fn iter_tenant_rules(&self) -> impl Iterator<Item = FileRule> {
        self.tenants.list.iter().enumerate().flat_map(|(index, tenant)| {
            let origin = self.get_tenant_origin(index);
            let rules = tenant.to_rules(Mode::Enforce);
            rules.map(move |rule| FileRule { rule: rule.into(), schedule: None, origin: origin.clone() })
        })
    }

    pub fn get_tenant_origin(&self, index: usize) -> Origin {
        self.tenant_origins.get(index).cloned().unwrap_or_default()
    }
}

impl FileRule {
    /// Returns a rule of the main file, without a schedule.
    pub fn new(rule: Rule) -> Self {
        Self { rule: rule.into(), schedule: None, origin: Origin::default() }
    }
}

impl Origin {
    /// Returns the entry's key path, such as `quota[3]`.
    pub fn format_entry(&self) -> String {
        format!("{}[{}]", if self.is_tenant { "tenant" } else { "quota" }, self.index)
    }

    pub fn get_file_name<'a>(&'a self, main_file_name: &'a str) -> &'a str {
        self.included_file.as_deref().map_or(main_file_name, String::as_str)
    }

    /// Returns text such as `quota[3] in quotas/orders.toml`.
    pub fn describe_location(&self, main_file_name: &str) -> String {
        format!("{} in {}", self.format_entry(), self.get_file_name(main_file_name))
    }
}
