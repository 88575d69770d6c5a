//! Parses durations and the bounds of a report's period.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Span, SpanRelativeTo, Timestamp};

pub fn parse_duration(text: &str) -> Result<SignedDuration, &'static str> {
    let span = text.parse::<Span>().and_then(|span| span.to_duration(SpanRelativeTo::days_are_24_hours()));
    span.map_err(|_| "expected a duration with a unit, such as 90m, 2h or 1d")
}

/// Parses a duration before now, a date or a date-time. Without an offset, the time zone is UTC.
pub fn parse_timestamp(text: &str) -> Result<Timestamp, &'static str> {
    let parse_relative = || Timestamp::now().checked_sub(parse_duration(text).ok()?.abs()).ok();
    let parse_civil = || text.parse::<DateTime>().or_else(|_| text.parse::<Date>().map(Into::into)).ok();
    let timestamp =
        parse_relative().or_else(|| text.parse().ok()).or_else(|| TimeZone::UTC.to_timestamp(parse_civil()?).ok());
    timestamp
        .ok_or("expected a duration, such as 90m, 24h or 30d, or a date, such as 2027-01-31 or 2027-01-31T09:00+01:00")
}
