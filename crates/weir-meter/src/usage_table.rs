//! Usage per client and per topic over one period.

use std::ops::{AddAssign, Range};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use weir_quota::Direction;

use crate::counters::{CounterKind, CounterValues};
use crate::key_index::KeyIndex;
use crate::page::{self, MAX_PAGE_SUBJECTS, Sections};
use crate::stored_activity::StoredActivity;
use crate::subject::{Subject, new_key_buffer};

/// Stored with postcard: do not reorder the fields.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct UsageTotals {
    pub produce_bytes: u64,
    pub fetch_bytes: u64,
    pub requests: u64,
    pub throttled_micros: u64,
    /// Stored in a section of its own, and only for single slots.
    #[serde(skip)]
    pub activity: StoredActivity,
}

/// Keyed by the encoded [`Subject`].
#[derive(Debug, Default)]
pub struct UsageTable(KeyIndex<Row>);

#[derive(Debug, Clone, Copy)]
struct Row {
    usage: UsageTotals,
    /// The Unix seconds from the start of the subject's first page to the end of its last.
    start: i64,
    end: i64,
}

impl Row {
    /// The identity of [`UsageTable::merge_row`].
    fn new_empty() -> Self {
        Self { usage: UsageTotals::default(), start: i64::MAX, end: i64::MIN }
    }
}

impl UsageTotals {
    pub(crate) fn from_counters(direction: Direction, values: &CounterValues) -> Self {
        let get_bytes = |expected| if direction == expected { values[CounterKind::Bytes] } else { 0 };
        Self {
            produce_bytes: get_bytes(Direction::Produce),
            fetch_bytes: get_bytes(Direction::Fetch),
            requests: values[CounterKind::Requests],
            throttled_micros: values[CounterKind::ThrottledTime],
            activity: StoredActivity::from_throttled_time(values[CounterKind::ThrottledTime], |throttled| {
                throttled == direction
            }),
        }
    }

    pub fn to_byte_counts(&self) -> [u64; 2] {
        [self.produce_bytes, self.fetch_bytes]
    }

    pub fn sum_bytes(&self) -> u64 {
        self.produce_bytes.saturating_add(self.fetch_bytes)
    }

    /// If `directions` (Produce, then Fetch) is set, keeps only their bytes, and nothing if they have no bytes.
    pub fn retain_directions(self, directions: Option<[bool; 2]>) -> Self {
        let Some([produce, fetch]) = directions.map(|directions| directions.map(u64::from)) else { return self };
        let usage = Self { produce_bytes: self.produce_bytes * produce, fetch_bytes: self.fetch_bytes * fetch, ..self };
        if usage.sum_bytes() > 0 { usage } else { Self::default() }
    }
}

impl AddAssign for UsageTotals {
    fn add_assign(&mut self, other: Self) {
        self.produce_bytes = self.produce_bytes.saturating_add(other.produce_bytes);
        self.fetch_bytes = self.fetch_bytes.saturating_add(other.fetch_bytes);
        self.requests = self.requests.saturating_add(other.requests);
        self.throttled_micros = self.throttled_micros.saturating_add(other.throttled_micros);
        self.activity += other.activity;
    }
}

/// Compares usage only.
impl PartialEq for UsageTable {
    fn eq(&self, other: &Self) -> bool {
        let is_in_other = |(key, usage)| other.0.get(key).is_some_and(|row| row.usage == usage);
        self.0.len() == other.0.len() && self.iter_encoded_rows().all(is_in_other)
    }
}

impl UsageTable {
    pub fn add_usage(&mut self, subject: Subject, usage: UsageTotals) {
        self.add_usage_by_key(subject.encode_key(&mut new_key_buffer()), usage);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Subject<'_>, UsageTotals)> {
        self.iter_encoded_rows().map(|(key, usage)| (Subject::from_key(key), usage))
    }

    /// Yields the span of the pages that contain each subject, in Unix seconds. Only for the table of a summary.
    pub fn iter_spans(&self) -> impl Iterator<Item = (Subject<'_>, Range<i64>)> {
        self.0.iter().map(|(key, row)| (Subject::from_key(key), row.start..row.end))
    }

    pub fn is_empty(&self) -> bool {
        self.0.len() == 0
    }

    /// Encodes the table as a page without histograms.
    pub fn into_page(self) -> Vec<u8> {
        let [usage, activity] = self.into_sections();
        Sections { usage: &usage, histograms: &[], activity: &activity }.encode_page()
    }

    /// Encodes the table as the usage section and the activity section of a page.
    pub(crate) fn into_sections(mut self) -> [Vec<u8>; 2] {
        self.limit_rows(MAX_PAGE_SUBJECTS);
        let sections =
            page::encode_sections(self.0.iter().map(|(key, row)| ((&key[..], &row.usage), &row.usage.activity)));
        // Compression is the peak of a proxy's memory under name churn.
        drop(self);
        sections.map(page::compress_section)
    }

    pub(crate) fn add_usage_by_key(&mut self, key: impl AsRef<[u8]> + Into<Arc<[u8]>>, usage: UsageTotals) {
        self.merge_row(key, Row { usage, ..Row::new_empty() });
    }

    /// Adds the rows of a page that covers `span`, and applies [`Self::limit_rows`].
    pub(crate) fn add_page_rows(&mut self, span: Range<i64>, rows: &[(&[u8], UsageTotals)], max_rows: usize) {
        for (key, usage) in rows {
            self.merge_row(*key, Row { usage: *usage, start: span.start, end: span.end });
            self.limit_rows(max_rows);
        }
    }

    /// Adds the rows of `other`, and applies [`Self::limit_rows`].
    pub(crate) fn merge_table(&mut self, other: &Self, max_rows: usize) {
        other.0.iter().for_each(|(key, row)| self.merge_row(Arc::clone(key), *row));
        self.limit_rows(max_rows);
    }

    pub(crate) fn iter_encoded_rows(&self) -> impl Iterator<Item = (&[u8], UsageTotals)> {
        self.0.iter().map(|(key, row)| (&key[..], row.usage))
    }

    /// Once the table exceeds 1.5 × `max_rows`, keeps the `max_rows` subjects with the most bytes and merges the rest
    /// into their [fallbacks](Subject::get_fallback_subject). Totals are preserved.
    #[inline]
    pub(crate) fn limit_rows(&mut self, max_rows: usize) {
        if self.0.len() > max_rows + max_rows / 2 {
            self.merge_smallest_rows(max_rows);
        }
    }

    fn merge_smallest_rows(&mut self, max_rows: usize) {
        // The levels are full names, users and roles.
        for (level, capacity) in [max_rows, max_rows / 8, max_rows / 8].into_iter().enumerate() {
            let get_weight = |key: &[u8], row: &Row| {
                (Subject::from_key(key).get_fallback_level() == level).then(|| row.usage.sum_bytes())
            };
            for (key, row) in self.0.extract_lightest(capacity, get_weight) {
                let subject = Subject::from_key(&key);
                self.merge_row(
                    subject.get_fallback_subject().unwrap_or(subject).encode_key(&mut new_key_buffer()),
                    row,
                );
            }
        }
    }

    #[inline]
    fn merge_row(&mut self, key: impl AsRef<[u8]> + Into<Arc<[u8]>>, row: Row) {
        if row.usage != UsageTotals::default() {
            let sum = self.0.get_or_insert_with(key, Row::new_empty);
            sum.usage += row.usage;
            (sum.start, sum.end) = (sum.start.min(row.start), sum.end.max(row.end));
        }
    }
}
