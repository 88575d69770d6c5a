//! The weekly time span in which a rule is active, such as `Mon-Fri 22:00-06:00 Europe/Berlin`.

use std::fmt;
use std::str::FromStr;

use jiff::Timestamp;
use jiff::tz::TimeZone;

const DAY_NAMES: [&str; 7] = ["Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday"];
const MINUTES_PER_DAY: u16 = 24 * 60;

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Schedule {
    /// The days on which a span starts, from Monday.
    days: [bool; 7],
    /// Minutes after midnight. If `end_minute <= start_minute`, the span ends on the next day.
    start_minute: u16,
    end_minute: u16,
    zone: TimeZone,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{text:?} {reason}; write days, hours or both, then a time zone, as in \"Mon-Fri 22:00-06:00 Europe/Berlin\"")]
pub struct ScheduleError {
    text: String,
    reason: &'static str,
}

impl Schedule {
    pub fn is_active_at(&self, time: Timestamp) -> bool {
        let local = self.zone.to_datetime(time);
        let (day, minute) =
            (local.weekday().to_monday_zero_offset() as usize, local.hour() as u16 * 60 + local.minute() as u16);
        if self.start_minute < self.end_minute {
            self.days[day] && (self.start_minute..self.end_minute).contains(&minute)
        } else {
            (self.days[day] && minute >= self.start_minute) || (self.days[(day + 6) % 7] && minute < self.end_minute)
        }
    }
}

impl FromStr for Schedule {
    type Err = ScheduleError;

    fn from_str(text: &str) -> Result<Self, ScheduleError> {
        parse_schedule(text).map_err(|reason| ScheduleError { text: text.into(), reason })
    }
}

fn parse_schedule(text: &str) -> Result<Schedule, &'static str> {
    let (rest, zone) = text.trim().rsplit_once(char::is_whitespace).ok_or("is incomplete")?;
    let zone = TimeZone::get(zone).map_err(|_| "does not end in a known time zone")?;
    let rest: String = rest.replace('–', "-").split_whitespace().collect();
    let (days, hours) = rest.split_at(rest.find(|character: char| character.is_ascii_digit()).unwrap_or(rest.len()));
    let mut schedule = Schedule { days: [days.is_empty(); 7], start_minute: 0, end_minute: MINUTES_PER_DAY, zone };
    for range in days.split_terminator(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (first, last) = parse_day(first).zip(parse_day(last)).ok_or("has an unknown day")?;
        (first..=first + (last + 7 - first) % 7).for_each(|day| schedule.days[day % 7] = true);
    }
    if !hours.is_empty() {
        let span =
            hours.split_once('-').and_then(|(start, end)| parse_minute_of_day(start).zip(parse_minute_of_day(end)));
        let (start, end) = span.ok_or("has no HH:MM-HH:MM range on a 24-hour clock")?;
        (schedule.start_minute, schedule.end_minute) =
            (start % MINUTES_PER_DAY, if end == 0 { MINUTES_PER_DAY } else { end });
    }
    if schedule.start_minute == schedule.end_minute { Err("starts and ends at the same time") } else { Ok(schedule) }
}

fn parse_day(text: &str) -> Option<usize> {
    DAY_NAMES.iter().position(|day| text.len() >= 3 && day.to_lowercase().starts_with(&text.to_lowercase()))
}

fn parse_minute_of_day(text: &str) -> Option<u16> {
    let (hour, minute) = text.split_once(':').filter(|(_, minute)| minute.len() == 2)?;
    let (hour, minute) = (hour.parse::<u8>().ok()?, minute.parse::<u8>().ok().filter(|minute| *minute < 60)?);
    Some(u16::from(hour) * 60 + u16::from(minute)).filter(|minutes| *minutes <= MINUTES_PER_DAY)
}

/// Writes the canonical form, which is the same for equal schedules.
impl fmt::Display for Schedule {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        if self.days != [true; 7] {
            let days: Vec<_> = DAY_NAMES
                .iter()
                .zip(self.days)
                .filter(|(_, is_enabled)| *is_enabled)
                .map(|(day, _)| &day[..3])
                .collect();
            write!(formatter, "{} ", days.join(","))?;
        }
        let [start, end] =
            [self.start_minute, self.end_minute].map(|minutes| format!("{:02}:{:02}", minutes / 60, minutes % 60));
        write!(formatter, "{start}-{end} {}", self.zone.iana_name().unwrap_or("UTC"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn overnight_span_uses_start_day_and_dst() {
        let nights: Schedule = "Mon-Fri 22:00-06:00 Europe/Berlin".parse().unwrap();
        for (utc, expected) in [
            ("2027-01-04T02:00Z", false), // Monday morning
            ("2027-01-04T20:59Z", false),
            ("2027-01-04T21:00Z", true),
            ("2027-01-09T04:59Z", true), // Saturday morning
            ("2027-01-09T05:00Z", false),
            ("2027-01-09T22:00Z", false),
            ("2027-07-05T20:00Z", true),
            ("2027-07-06T04:00Z", false),
        ] {
            assert_eq!(nights.is_active_at(utc.parse().unwrap()), expected, "{utc}");
        }
    }

    #[test]
    fn parse_normalizes_or_reports_reason() {
        for (input, expected) in [
            ("sat, Sunday  utc", "Sat,Sun 00:00-24:00 UTC"),
            ("Fri-Mon 9:00 – 00:00 asia/tokyo", "Mon,Fri,Sat,Sun 09:00-24:00 Asia/Tokyo"),
            ("22:00-06:00 America/New_York", "22:00-06:00 America/New_York"),
            ("22:00-06:00", "is incomplete"),
            ("Mon 22:00-06:00", "known time zone"),
            ("10pm-6am UTC", "24-hour clock"),
            ("Mo 22:00-25:00 UTC", "unknown day"),
            ("08:00-08:00 UTC", "the same time"),
        ] {
            match input.parse::<Schedule>() {
                Ok(schedule) => assert_eq!((schedule.to_string(), Ok(schedule)), (expected.into(), expected.parse())),
                Err(error) => assert!(error.to_string().contains(expected), "{error}"),
            }
        }
    }
}
