//! Filters, groups and prices the rows of a usage table.

use std::cmp::Reverse;
use std::collections::{BTreeMap, HashMap, HashSet};

use weir_meter::{SeriesTarget, Subject, UsageTable, UsageTotals, shorten_name};
use weir_quota::{Quotas, TENANT_KEYS};

use super::cost::{CostError, CostModel};
use super::{Attribution, Field, TenantResolver, TenantScope, UsageBreakdown, UsageQuery, UsageRow};
use crate::reports::to_quota_subject;

/// The usage that one request selects.
pub(crate) struct UsageView<'a> {
    pub query: &'a UsageQuery,
    pub quotas: &'a Quotas,
    pub resolver: &'a TenantResolver,
    pub scope: Option<&'a TenantScope<'a>>,
}

/// Indexed by [`Field`]. A field that the report neither groups nor filters by is empty.
type Names<'a> = [&'a str; 4];

/// The usage of the subjects with equal [`Names`].
#[derive(Clone, Copy, Default)]
struct Cell {
    usage: UsageTotals,
    reattributed: UsageTotals,
    cents: u64,
}

impl UsageView<'_> {
    /// Returns rows in descending order of bytes, within groups that are in the same order.
    pub fn group_usage(&self, table: &UsageTable) -> Result<(Vec<UsageRow>, UsageBreakdown), CostError> {
        let mut cells = self.build_cells(table);
        let all_usage = UsageRow::from_totals(&sum_cells(&cells).usage);
        let cost_model = CostModel::new(self.query.to_prices(), &[all_usage])?;
        if let Some(model @ CostModel { bill_cents: Some(cents), .. }) = &cost_model {
            divide_bill(model, *cents, &mut cells, 0);
        }
        cells.retain(|(names, _)| self.matches_filters(names));

        let build_row = |name: &str, subgroup: Option<&str>, cell: &Cell| {
            let (name, subgroup) = (name.into(), subgroup.map(String::from));
            let mut row = UsageRow { name, subgroup, ..UsageRow::from_totals(&cell.usage) };
            cost_model.iter().for_each(|model| model.assign_cost(&mut row, cell.cents));
            row
        };
        let (by, total) = (self.query.by, sum_cells(&cells));
        let groups = sum_groups(&cells, |names| names[by.first as usize]);
        let mut rows = sum_groups(&cells, |names| (names[by.first as usize], by.second.map(|by| names[by as usize])));
        let omitted_rows = rows.drain(self.query.limit.unwrap_or(usize::MAX).min(rows.len())..).count();
        let ranks: HashMap<_, _> = groups.iter().enumerate().map(|(rank, (name, _))| (*name, rank)).collect();
        rows.sort_by_cached_key(|((name, _), _)| ranks[name]);

        let listed_names: HashSet<_> =
            rows.iter().filter_map(|((name, subgroup), _)| subgroup.and(Some(name))).collect();
        let subtotals = groups.iter().filter(|(name, _)| listed_names.contains(name));
        let breakdown = UsageBreakdown {
            subtotals: subtotals.map(|(name, cell)| build_row(name, None, cell)).collect(),
            total: build_row("", None, &total),
            omitted_rows,
            reattributed: has_usage(total.reattributed).then(|| UsageRow::from_totals(&total.reattributed)),
            notes: self.build_notes(&total),
            series: None,
        };
        Ok((rows.iter().map(|((name, subgroup), cell)| build_row(name, *subgroup, cell)).collect(), breakdown))
    }

    /// Returns the first `count` groups of the first level, and whether there are more.
    pub(super) fn find_top_groups<'t>(&'t self, table: &'t UsageTable, count: usize) -> (Vec<&'t str>, bool) {
        let mut cells = self.build_cells(table);
        cells.retain(|(names, _)| self.matches_filters(names));
        let groups = sum_groups(&cells, |names| names[self.query.by.first as usize]);
        (groups.iter().take(count).map(|(name, _)| *name).collect(), groups.len() > count)
    }

    /// The column is the index of the subject's group in `top_groups`, or else their number.
    pub(super) fn find_series_target(&self, subject: Subject, top_groups: &[&str]) -> Option<SeriesTarget> {
        let name = self.find_names(subject).filter(|names| self.matches_filters(names))?[self.query.by.first as usize];
        let column = top_groups.iter().position(|group| *group == name).unwrap_or(top_groups.len());
        Some(SeriesTarget { column, directions: self.find_uncovered_directions(subject) })
    }

    /// Returns the cells before filtering, sorted by their names.
    fn build_cells<'t>(&'t self, table: &'t UsageTable) -> Vec<(Names<'t>, Cell)> {
        let mut cells = BTreeMap::<_, Cell>::new();
        let shows_tenant = self.query.has_field(Field::Tenant) || self.scope.is_some();
        for (subject, usage) in table.iter() {
            let Some(names) = self.find_names(subject) else { continue };
            let usage = usage.retain_directions(self.find_uncovered_directions(subject));
            if has_usage(usage) {
                let cell = cells.entry(names).or_default();
                cell.usage += usage;
                if let Subject::Client { tenant, .. } = subject
                    && shows_tenant
                    && tenant != self.resolver.resolve_tenant(subject)
                {
                    cell.reattributed += usage;
                }
            }
        }
        cells.into_iter().collect()
    }

    /// Returns `None` if `subject` is of the wrong kind, or if the caller may not see it.
    fn find_names<'t>(&'t self, subject: Subject<'t>) -> Option<Names<'t>> {
        if self.scope.is_some_and(|scope| !scope.contains_subject(subject)) {
            return None;
        }
        match (subject, self.query.by.first == Field::Topic) {
            (Subject::Topic(name), true) => Some(["", "", "", name]),
            (Subject::Client { user, client_id, .. }, false) => Some(Field::ALL.map(|field| match field {
                Field::Tenant if self.query.has_field(field) => self.resolver.resolve_tenant(subject),
                Field::User if self.query.has_field(field) => user,
                Field::ClientId if self.query.has_field(field) => client_id,
                _ => "",
            })),
            _ => None,
        }
    }

    fn find_uncovered_directions(&self, subject: Subject) -> Option<[bool; 2]> {
        let is_uncovered = |key| !self.quotas.is_covered(key, to_quota_subject(subject));
        (self.query.uncovered == Some(true)).then(|| TENANT_KEYS.map(is_uncovered))
    }

    fn matches_filters(&self, names: &Names) -> bool {
        self.query.iter_filters().all(|(field, filter)| match filter.strip_suffix('*') {
            // A session name cannot contain an asterisk.
            Some(role) if field == Field::User && role.starts_with("arn:") && role.ends_with('/') => {
                names[field as usize].starts_with(role)
            }
            _ => names[field as usize] == shorten_name(filter.as_bytes()),
        })
    }

    fn build_notes(&self, total: &Cell) -> Vec<String> {
        let filters = self.query.iter_filters().map(|(field, name)| format!("{} {name:?}", field.name()));
        let (filters, mut notes) = (Vec::from_iter(filters).join(" and "), Vec::new());
        if !filters.is_empty() && !has_usage(total.usage) {
            notes.push(format!("No usage in this period matches {filters}. Names must match exactly."));
        } else if let Some(bill) = self.query.bill.filter(|_| !filters.is_empty()) {
            let part = total.cents as f64 / 100.0;
            notes.push(format!("The bill of {bill:.2} was divided among all usage; {part:.2} of it is for {filters}."));
        }
        if has_usage(total.reattributed) {
            let format_percent = |get_count: fn(&UsageTotals) -> u64| {
                format!("{:.1}%", 100.0 * get_count(&total.reattributed) as f64 / get_count(&total.usage).max(1) as f64)
            };
            let (bytes, requests) = (format_percent(UsageTotals::sum_bytes), format_percent(|usage| usage.requests));
            let origin = match self.query.attribution {
                Some(Attribution::Current) => "another tenant or none",
                _ => "no tenant",
            };
            notes.push(format!(
                "{bytes} of these bytes and {requests} of these requests were recorded with {origin}, and are \
                 attributed to today's tenants. The attribution \"recorded\" shows them as they were recorded."
            ));
        }
        notes
    }
}

/// Divides `cents` among the values of the field `level` in `cells`, and each part among the values of the next field.
/// A tenant's part therefore does not depend on the other fields of a report, and equals the sum of its rows.
fn divide_bill(model: &CostModel, cents: u64, cells: &mut [(Names, Cell)], level: usize) {
    if let [(_, cell)] = cells {
        cell.cents = cents;
        return;
    }
    let groups: Vec<_> = cells.chunk_by_mut(|(left, _), (right, _)| left[level] == right[level]).collect();
    let rows: Vec<_> = groups.iter().map(|cells| UsageRow::from_totals(&sum_cells(cells).usage)).collect();
    for (cells, cents) in groups.into_iter().zip(model.divide_cents(cents, &rows)) {
        divide_bill(model, cents, cells, level + 1);
    }
}

/// Returns the sum for each key, in descending order of bytes and then in the order of the keys.
fn sum_groups<'t, K: Ord>(cells: &[(Names<'t>, Cell)], get_key: impl Fn(&Names<'t>) -> K) -> Vec<(K, Cell)> {
    let mut sums = BTreeMap::<_, Cell>::new();
    cells.iter().for_each(|(names, cell)| sums.entry(get_key(names)).or_default().add_cell(cell));
    let mut sums = Vec::from_iter(sums);
    sums.sort_by_cached_key(|(_, cell)| Reverse(cell.usage.sum_bytes()));
    sums
}

fn sum_cells(cells: &[(Names, Cell)]) -> Cell {
    let mut sum = Cell::default();
    cells.iter().for_each(|(_, cell)| sum.add_cell(cell));
    sum
}

impl Cell {
    fn add_cell(&mut self, other: &Self) {
        self.usage += other.usage;
        self.reattributed += other.reattributed;
        self.cents += other.cents;
    }
}

/// A client that only connected has no usage.
fn has_usage(usage: UsageTotals) -> bool {
    UsageTotals { activity: Default::default(), ..usage } != UsageTotals::default()
}
