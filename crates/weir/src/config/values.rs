//! Parsers for scalar settings. Each error describes the valid values.

use std::fmt::{self, Display};
use std::str::FromStr;
use std::time::Duration;

use jiff::SignedDuration;
use schemars::Schema;
use weir_auth::PasswordMechanism;
use weir_quota::WINDOW_RANGE;

use super::text::impl_newtype_display;
use super::value_schema::{ValueSchema, build_integer_schema, build_scalar_schema};

#[derive(Debug)]
pub(super) struct RoleArn(pub String);

impl FromStr for RoleArn {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        match text.starts_with("arn:") && text.contains(":role/") {
            true => Ok(Self(text.into())),
            false => {
                Err(format!("{text:?} is not an IAM role ARN, such as \"arn:aws:iam::111122223333:role/Orders-Write\""))
            }
        }
    }
}

pub(super) struct Mechanism(pub PasswordMechanism);

impl FromStr for Mechanism {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mechanism =
            PasswordMechanism::ALL.into_iter().find(|mechanism| mechanism.name().eq_ignore_ascii_case(text));
        mechanism
            .map(Self)
            .ok_or_else(|| format!("{text:?} is not PLAIN, SCRAM-SHA-256 or SCRAM-SHA-512; omit mechanism for IAM"))
    }
}

impl Display for Mechanism {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(self.0.name())
    }
}

#[derive(Debug, Clone)]
pub struct Window(pub Duration);

impl Default for Window {
    fn default() -> Self {
        Self(Duration::from_secs(1))
    }
}

impl FromStr for Window {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let window = text.parse::<SignedDuration>().ok().and_then(|window| Duration::try_from(window).ok());
        window.filter(|window| WINDOW_RANGE.contains(window)).map(Self).ok_or_else(|| {
            format!("{text:?} is not a duration from 10ms to 1h with a unit, such as \"1s\" or \"500ms\"")
        })
    }
}

impl Display for Window {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}ns", self.0.as_nanos())
    }
}

/// Defines a string newtype with a bounded length, consisting of ASCII letters, digits and `$punctuation`.
macro_rules! define_identifier {
    ($name:ident, $length_range:expr, $punctuation:literal) => {
        pub(super) struct $name(pub String);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let (min, max) = $length_range.into_inner();
                let is_allowed = |ch: char| ch.is_ascii_alphanumeric() || $punctuation.contains(ch);
                match (min..=max).contains(&text.len()) && text.chars().all(is_allowed) {
                    true => Ok(Self(text.into())),
                    false => Err(format!("{text:?} is not {min} to {max} ASCII letters, digits or {}", $punctuation)),
                }
            }
        }

        impl ValueSchema for $name {
            fn build_schema() -> Schema {
                let (min, max) = $length_range.into_inner();
                // A hyphen must be last in `$punctuation`, or it would form a character range.
                build_scalar_schema("number", &format!("[A-Za-z0-9{}]{{{min},{max}}}", $punctuation))
            }
        }
    };
}

define_identifier!(SessionName, 2..=64, "_+=,.@-");
define_identifier!(FleetName, 1..=100, "._-");

/// Defines an integer newtype that accepts only values in `$range`.
macro_rules! define_bounded_integer {
    ($name:ident($type:ty), $range:expr, $description:literal) => {
        #[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub(super) struct $name(pub $type);

        impl FromStr for $name {
            type Err = String;

            fn from_str(text: &str) -> Result<Self, String> {
                let (min, max) = $range.into_inner();
                let number = text.parse().ok().filter(|number| (min..=max).contains(number));
                number.map(Self).ok_or_else(|| format!("{text:?} is not {} from {min} to {max}", $description))
            }
        }

        impl ValueSchema for $name {
            fn build_schema() -> Schema {
                let (min, max) = $range.into_inner();
                build_integer_schema(min as f64..=max as f64)
            }
        }
    };
}

define_bounded_integer!(Port(u16), 1..=u16::MAX, "a port");
define_bounded_integer!(BrokerId(i32), 0..=i32::MAX, "a broker id");
define_bounded_integer!(DayCount(usize), 1..=3660, "a number of days");
define_bounded_integer!(WorkerCount(usize), 1..=1024, "a number of threads");

impl_newtype_display!(
    Port,
    BrokerId,
    WorkerCount,
    DayCount,
    RoleArn,
    SessionName,
    FleetName,
    super::size::ByteRate,
    super::size::RequestSize
);
