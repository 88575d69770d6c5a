//! The time series of a usage report.
//!
//! It takes a second pass over the pages, because the top groups are known only after the first, and a series for
//! every group would take memory in proportion to groups times steps.

use std::ops::Range;

use weir_meter::{SeriesLayout, Subject, UsageSeries, UsageTable};
use weir_store::{UsageError, UsageReader, get_usage_resolution};

use super::{SeriesColumn, TimeSeries, UsageView};

const DEFAULT_TOP: usize = 5;
const DAY_SECONDS: i64 = 24 * 3600;
/// Each is a multiple of every stored resolution below it. Longer steps are whole days.
const STEP_SECONDS: [i64; 14] = [5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 2 * 3600, 6 * 3600, 12 * 3600];

/// `table` is the sum of the pages of `reader`, which start within `span`. Returns `None` if `view` selects no usage.
pub(crate) fn read_series(
    reader: &UsageReader,
    view: &UsageView,
    table: &UsageTable,
    span: Range<i64>,
    now: i64,
) -> Result<Option<TimeSeries>, UsageError> {
    let Some(max_step_count) = view.query.points else { return Ok(None) };
    let (top_groups, has_rest) = view.find_top_groups(table, view.query.top.unwrap_or(DEFAULT_TOP));
    if top_groups.is_empty() && !has_rest {
        return Ok(None);
    }
    let layout = plan_steps(&span, get_usage_resolution(span.start, now), max_step_count, top_groups.len() + 1);
    let find_target = |subject: Subject| view.find_series_target(subject, &top_groups);
    let (UsageSeries { columns, .. }, _) = reader.sum_pages(|| UsageSeries::new(layout, &find_target))?;
    Ok(Some(TimeSeries {
        step_seconds: layout.step_seconds,
        starts: (0..layout.step_count as i64).map(|step| layout.start + step * layout.step_seconds).collect(),
        groups: top_groups.iter().zip(&columns).map(|(name, steps)| SeriesColumn::from_steps(name, steps)).collect(),
        rest: columns.last().filter(|_| has_rest).map(|steps| SeriesColumn::from_steps("", steps)),
    }))
}

/// Chooses the shortest step, of at least `resolution` seconds, of which `max_step_count` cover `span`. Steps start at
/// multiples of their length or of a day, so that no stored page crosses a boundary.
pub(super) fn plan_steps(
    span: &Range<i64>,
    resolution: i64,
    max_step_count: usize,
    column_count: usize,
) -> SeriesLayout {
    let build_layout = |step_seconds: i64| {
        let start = span.start - span.start.rem_euclid(step_seconds.min(DAY_SECONDS));
        let step_count = ((span.end - 1 - start).max(0) / step_seconds + 1) as usize;
        SeriesLayout { start, step_seconds, step_count, column_count }
    };
    let mut layouts = STEP_SECONDS.into_iter().filter(|step| *step >= resolution).map(build_layout);
    layouts.find(|layout| layout.step_count <= max_step_count).unwrap_or_else(|| {
        build_layout(build_layout(DAY_SECONDS).step_count.div_ceil(max_step_count) as i64 * DAY_SECONDS)
    })
}
