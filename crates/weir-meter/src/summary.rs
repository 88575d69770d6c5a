//! The sum of any number of usage pages.
//!
//! A page that a proxy writes covers one slot and has no histograms. They are computed here, because a role's rate is
//! the sum over all its sessions on all proxies in the same slot.

use std::ops::Range;

use weir_quota::{ANONYMOUS, Direction};

use crate::key_index::KeyIndex;
use crate::page::{self, MAX_PAGE_SUBJECTS, PageAccumulator, Sections, UnreadablePageError};
use crate::rate_histogram::RateHistogram;
use crate::stored_activity::{ActivityHistory, MIN_THROTTLED_MICROS, StoredActivity};
use crate::subject::{Subject, new_key_buffer, parse_role_prefix};
use crate::usage_table::{UsageTable, UsageTotals};

pub const SLOT_SECONDS: i64 = 5;
/// Clients and topics, combined, that a report is guaranteed to keep by name.
pub(crate) const MAX_REPORT_SUBJECTS: usize = 160_000;

type UsageRow<'a> = (&'a [u8], UsageTotals);
/// The unread parts of a rollup's histogram section and activity section.
type RollupInputs<'a> = (&'a [u8], Option<&'a [u8]>);

/// The slots of one group: a user, a role (a user that ends in a slash), or an anonymous client.id.
#[derive(Debug, Default)]
pub struct GroupHistory {
    /// Produce, then Fetch.
    pub byte_rates: [RateHistogram; 2],
    pub activity: ActivityHistory,
}

#[derive(Debug)]
pub struct UsageSummary {
    pub table: UsageTable,
    /// If false, `table` stays empty.
    has_table: bool,
    max_subjects: usize,
    /// `None` if histograms are not collected.
    groups: Option<KeyIndex<GroupHistory>>,
    /// The slot being accumulated, and the usage of each group in it.
    slot_index: i64,
    slot_usage: UsageTable,
    /// Whether any page of that slot has an activity section.
    has_slot_activity: bool,
    usage_buffer: Vec<u8>,
}

impl Default for UsageSummary {
    fn default() -> Self {
        Self {
            table: UsageTable::default(),
            has_table: true,
            max_subjects: MAX_REPORT_SUBJECTS,
            groups: None,
            slot_index: 0,
            slot_usage: UsageTable::default(),
            has_slot_activity: false,
            usage_buffer: Vec::new(),
        }
    }
}

impl PageAccumulator for UsageSummary {
    fn add_page(&mut self, span: Range<i64>, page: &[u8]) -> Result<(), UnreadablePageError> {
        let (sections, mut usage_buffer) = (Sections::decode_page(page)?, std::mem::take(&mut self.usage_buffer));
        let needs_rows = self.has_table || sections.histograms.is_empty() || sections.activity.is_empty();
        let mut rows: Vec<UsageRow> =
            if needs_rows { page::decode_section(sections.usage, &mut usage_buffer)? } else { Vec::new() };
        if sections.histograms.is_empty() {
            let activity = page::decode_activity(sections.activity, rows.len())?;
            rows.iter_mut().zip(activity.iter().flatten()).for_each(|((_, usage), value)| usage.activity = *value);
            if self.groups.is_some() {
                self.add_to_slot(span.clone(), &rows, activity.is_some());
            }
        } else if self.groups.is_some() {
            self.add_rollup(sections, &rows)?;
        }
        if self.has_table {
            self.table.add_page_rows(span, &rows, self.max_subjects);
        }
        self.usage_buffer = usage_buffer;
        Ok(())
    }

    fn merge_accumulator(&mut self, mut other: Self) {
        self.flush_slot();
        other.flush_slot();
        self.table.merge_table(&other.table, self.max_subjects);
        for (key, other_history) in other.groups.iter().flat_map(KeyIndex::iter) {
            let GroupHistory { byte_rates, activity } = self.get_group(key);
            byte_rates.iter_mut().zip(&other_history.byte_rates).for_each(|(sum, rates)| sum.merge_histogram(rates));
            activity.merge_history(&other_history.activity);
        }
    }
}

impl UsageSummary {
    pub fn with_histograms() -> Self {
        Self { groups: Some(KeyIndex::default()), ..Self::default() }
    }

    /// Skips the usage section of rollups, which is most of a page.
    pub fn with_histograms_only() -> Self {
        Self { has_table: false, ..Self::with_histograms() }
    }

    /// Creates a summary for [`Self::into_page`]: it keeps only as many subjects as a page does.
    pub fn for_page() -> Self {
        Self { max_subjects: MAX_PAGE_SUBJECTS, ..Self::with_histograms() }
    }

    /// The last slot is included only after [`Self::flush_slot`] or a merge.
    pub fn iter_groups(&self) -> impl Iterator<Item = (Subject<'_>, &GroupHistory)> {
        self.groups.iter().flat_map(KeyIndex::iter).map(|(key, history)| (Subject::from_key(key), history))
    }

    pub fn into_page(mut self) -> Vec<u8> {
        self.flush_slot();
        let [histograms, activity] = self.groups.map_or_default(|groups| {
            page::encode_sections(groups.iter().map(|(key, group)| ((&key[..], &group.byte_rates), &group.activity)))
                .map(page::compress_section)
        });
        Sections { usage: &self.table.into_sections()[0], histograms: &histograms, activity: &activity }.encode_page()
    }

    fn add_rollup(&mut self, sections: Sections, rows: &[UsageRow]) -> Result<(), UnreadablePageError> {
        let (mut histogram_buffer, mut activity_buffer, has_activity) =
            (Vec::new(), Vec::new(), !sections.activity.is_empty());
        let histograms = page::decompress_section(sections.histograms, &mut histogram_buffer)?;
        let activity =
            has_activity.then(|| page::decompress_section(sections.activity, &mut activity_buffer)).transpose()?;
        // The first pass only validates. Decoding twice is faster than allocating seven histograms for each group.
        let mut scratch_history = GroupHistory::default();
        visit_stored_groups(histograms, activity, |_, inputs| scratch_history.merge_stored(inputs))?;
        visit_stored_groups(histograms, activity, |key, inputs| self.get_group(key).merge_stored(inputs))?;
        // Without an activity section, only the throttled time shows how many slots were throttled.
        for (key, usage) in
            rows.iter().filter(|(_, usage)| !has_activity && usage.throttled_micros >= MIN_THROTTLED_MICROS)
        {
            let Some(group) = get_histogram_group(Subject::from_key(key)) else { continue };
            let throttled_slots = usage.throttled_micros.div_ceil(SLOT_MICROS).try_into().unwrap_or(u32::MAX);
            let [produce, fetch] = usage.to_byte_counts().map(|bytes| if bytes > 0 { throttled_slots } else { 0 });
            let history = self.get_group(group.encode_key(&mut new_key_buffer()));
            history.activity.add_slot_counts(0, [produce, fetch, throttled_slots, 0]);
        }
        Ok(())
    }

    fn add_to_slot(&mut self, span: Range<i64>, rows: &[UsageRow], has_activity: bool) {
        if std::mem::replace(&mut self.slot_index, span.start.div_euclid(SLOT_SECONDS)) != self.slot_index {
            self.flush_slot();
        }
        self.has_slot_activity |= has_activity;
        // A page spans several slots if its save was delayed.
        let slot_count = (span.end.saturating_sub(span.start) / SLOT_SECONDS).max(1) as u64;
        for (key, mut usage) in rows.iter().copied() {
            let Some(group) = get_histogram_group(Subject::from_key(key)) else { continue };
            if !has_activity {
                usage.activity = StoredActivity::from_throttled_time(usage.throttled_micros, |direction| {
                    usage.to_byte_counts()[usize::from(direction == Direction::Fetch)] > 0
                });
            }
            [usage.produce_bytes, usage.fetch_bytes] = usage.to_byte_counts().map(|bytes| bytes / slot_count);
            usage.activity.counts = usage.activity.counts.map(|count| u64::from(count).div_ceil(slot_count) as u32);
            self.slot_usage.add_usage(group, usage);
        }
        self.slot_usage.limit_rows(self.max_subjects);
    }

    /// Adds the last slot to the histograms. Pages that are added later must be of other slots.
    pub fn flush_slot(&mut self) {
        let slot_count = std::mem::take(&mut self.has_slot_activity).into();
        for (key, usage) in std::mem::take(&mut self.slot_usage).iter_encoded_rows() {
            let rates = usage.to_byte_counts().map(|bytes| bytes.div_ceil(SLOT_SECONDS as u64));
            let GroupHistory { byte_rates, activity } = self.get_group(key);
            byte_rates.iter_mut().zip(rates).for_each(|(histogram, rate)| histogram.add_rate(rate));
            activity.add_slot(usage.activity, usage.throttled_micros, slot_count);
        }
    }

    fn get_group(&mut self, key: &[u8]) -> &mut GroupHistory {
        let groups = self.groups.get_or_insert_default();
        if groups.len() >= self.max_subjects && groups.get(key).is_none() {
            // Evict the quarter with the lowest peaks, so that many small groups cannot displace a high-rate one.
            groups.extract_lightest(self.max_subjects - self.max_subjects / 4, |_, history| {
                history.byte_rates.iter().map(RateHistogram::peak).max()
            });
        }
        groups.get_or_insert_with(key, GroupHistory::default)
    }
}

impl GroupHistory {
    fn merge_stored(&mut self, (histograms, activity): &mut RollupInputs) -> Result<(), UnreadablePageError> {
        self.byte_rates.iter_mut().try_for_each(|histogram| histogram.merge_stored(histograms))?;
        activity.as_mut().map_or(Ok(()), |activity| self.activity.merge_stored(activity))
    }
}

/// Calls `consume_group` with the key of each group in a rollup's decompressed sections.
fn visit_stored_groups(
    mut histograms: &[u8],
    mut activity: Option<&[u8]>,
    mut consume_group: impl FnMut(&[u8], &mut RollupInputs) -> Result<(), UnreadablePageError>,
) -> Result<(), UnreadablePageError> {
    let group_count: usize = page::take_value(&mut histograms)?;
    if activity.as_mut().is_some_and(|activity| page::take_value(activity) != Ok(group_count)) {
        return Err(UnreadablePageError);
    }
    let mut inputs = (histograms, activity);
    (0..group_count).try_for_each(|_| consume_group(page::take_value(&mut inputs.0)?, &mut inputs))
}

/// Returns the group whose histograms include `subject`, or `None` for a topic.
pub fn get_histogram_group(subject: Subject) -> Option<Subject> {
    let Subject::Client { user, client_id, .. } = subject else { return None };
    let user = parse_role_prefix(user).unwrap_or(user);
    Some(Subject::from_client(user, if user == ANONYMOUS { client_id } else { "" }, ""))
}

const SLOT_MICROS: u64 = SLOT_SECONDS as u64 * 1_000_000;
