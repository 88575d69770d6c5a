//! Usage over time: the sums of a few columns in steps of equal length.

use std::ops::Range;

use crate::key_index::KeyIndex;
use crate::page::{self, PageAccumulator, Sections, UnreadablePageError};
use crate::subject::Subject;
use crate::summary::MAX_REPORT_SUBJECTS;
use crate::usage_table::UsageTotals;

pub struct UsageSeries<'a> {
    layout: SeriesLayout,
    find_target: &'a (dyn Fn(Subject) -> Option<SeriesTarget> + Sync),
    /// A cache of `find_target`, which is cleared when it is full.
    targets: KeyIndex<Option<SeriesTarget>>,
    /// Indexed by column, then by step.
    pub columns: Vec<Vec<UsageTotals>>,
    buffer: Vec<u8>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct SeriesLayout {
    /// In Unix seconds.
    pub start: i64,
    pub step_seconds: i64,
    pub step_count: usize,
    pub column_count: usize,
}

/// Where a subject's usage is added.
#[derive(Debug, Clone, Copy)]
pub struct SeriesTarget {
    pub column: usize,
    /// The argument of [`UsageTotals::retain_directions`].
    pub directions: Option<[bool; 2]>,
}

impl<'a> UsageSeries<'a> {
    /// The usage of a subject for which `find_target` returns `None` is ignored.
    pub fn new(layout: SeriesLayout, find_target: &'a (dyn Fn(Subject) -> Option<SeriesTarget> + Sync)) -> Self {
        let columns = vec![vec![UsageTotals::default(); layout.step_count]; layout.column_count];
        Self { layout, find_target, targets: KeyIndex::default(), columns, buffer: Vec::new() }
    }
}

impl PageAccumulator for UsageSeries<'_> {
    /// Adds `page` to the step that contains `span.start`, if there is one.
    fn add_page(&mut self, span: Range<i64>, page: &[u8]) -> Result<(), UnreadablePageError> {
        let SeriesLayout { start, step_seconds, step_count, .. } = self.layout;
        let step = usize::try_from((span.start - start).div_euclid(step_seconds));
        let Some(step) = step.ok().filter(|step| *step < step_count) else { return Ok(()) };
        let rows: Vec<(&[u8], UsageTotals)> =
            page::decode_section(Sections::decode_page(page)?.usage, &mut self.buffer)?;
        if self.targets.len() > MAX_REPORT_SUBJECTS {
            self.targets = KeyIndex::default();
        }
        for (key, usage) in rows {
            if let Some(target) = self.targets.get_or_insert_with(key, || (self.find_target)(Subject::from_key(key))) {
                self.columns[target.column][step] += usage.retain_directions(target.directions);
            }
        }
        Ok(())
    }

    fn merge_accumulator(&mut self, other: Self) {
        self.columns.iter_mut().flatten().zip(other.columns.concat()).for_each(|(sum, usage)| *sum += usage);
    }
}
