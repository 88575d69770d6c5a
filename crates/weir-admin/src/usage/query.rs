//! The query parameters of `/v1/usage`.

use std::fmt;
use std::str::FromStr;

use axum::http::StatusCode;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::Attribution;
use super::cost::Prices;
use crate::{ApiError, build_bad_request};

const MAX_POINTS: usize = 1000;
const MAX_TOP: usize = 20;

/// The first six are released for all three reports, and generated clients pass them by position.
#[derive(Debug, Default, Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(crate) struct UsageQuery {
    /// Start of the period: an RFC 3339 timestamp, a date, or an age such as 30d. Default: the oldest stored usage
    pub since: Option<String>,
    /// End of the period, in the same format. Default: the newest stored usage
    pub until: Option<String>,
    /// The field to group by: user (the default), client_id, tenant or topic. Or two of the first three: tenant,user
    #[serde(default)]
    #[param(value_type = Option<String>)]
    pub by: Grouping,
    /// Include only traffic that no rule covers
    pub uncovered: Option<bool>,
    /// Ignored
    #[serde(rename = "percentile")]
    _percentile: Option<f64>,
    /// Ignored
    #[serde(rename = "headroom")]
    _headroom: Option<f64>,
    /// Include only this tenant. The empty name and `<none>` select the clients of no tenant
    pub tenant: Option<String>,
    /// Include only this user. An assumed-role ARN that ends in `/*` selects all sessions of the role
    pub user: Option<String>,
    /// Include only this client.id
    pub client_id: Option<String>,
    /// The tenant to which usage is attributed. Default: recorded
    #[param(inline)]
    pub attribution: Option<Attribution>,
    /// Price per GiB produced
    pub produce_price: Option<f64>,
    /// Price per GiB fetched
    pub fetch_price: Option<f64>,
    /// Price per million requests
    pub request_price: Option<f64>,
    /// A total to divide among all usage, before the filters are applied: by the prices, or else by bytes
    pub bill: Option<f64>,
    /// Maximum number of rows in JSON. Default: no limit
    pub limit: Option<usize>,
    /// Adds a time series to JSON, with at most this many steps: 1 to 1000
    pub points: Option<usize>,
    /// The number of groups that the time series lists by name: 0 to 20. Default: 5
    pub top: Option<usize>,
    /// Default: json. CSV has every row
    #[param(inline)]
    pub format: Option<ResponseFormat>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ResponseFormat {
    Json,
    Csv,
}

/// A bill is divided in the order of the variants.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub enum Field {
    Tenant,
    #[default]
    User,
    ClientId,
    Topic,
}

/// One or two distinct fields. `Topic` is always alone.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Grouping {
    pub first: Field,
    pub second: Option<Field>,
}

impl UsageQuery {
    pub fn to_prices(&self) -> Prices {
        let Self { produce_price, fetch_price, request_price, bill, .. } = *self;
        Prices { produce_price, fetch_price, request_price, bill }
    }

    pub fn iter_filters(&self) -> impl Iterator<Item = (Field, &str)> {
        let tenant = self.tenant.as_deref().map(|name| if name == "<none>" { "" } else { name });
        let names = [tenant, self.user.as_deref(), self.client_id.as_deref()];
        Field::ALL.into_iter().zip(names).filter_map(|(field, name)| Some((field, name?)))
    }

    /// Whether the report is grouped or filtered by `field`.
    pub fn has_field(&self, field: Field) -> bool {
        self.by.iter().chain(self.iter_filters().map(|(field, _)| field)).any(|other| other == field)
    }

    /// `caller_tenant` is the tenant of the request's token.
    pub fn validate_parameters(&self, caller_tenant: Option<&str>) -> Result<(), ApiError> {
        if let Some(tenant) = caller_tenant {
            let refusals = [
                (self.by.first == Field::Topic, "group by topic: a topic's usage is not recorded by tenant"),
                (self.bill.is_some(), "divide a bill: its part depends on other tenants' usage; use prices"),
                (self.attribution == Some(Attribution::Current), "use the attribution current; use backfill"),
                (self.tenant.as_ref().is_some_and(|name| name != tenant), "read the usage of another tenant"),
            ];
            if let Some((_, action)) = refusals.into_iter().find(|(is_refused, _)| *is_refused) {
                return Err((StatusCode::FORBIDDEN, format!("a token of tenant {tenant:?} cannot {action}")));
            }
        }
        if let (Field::Topic, Some((field, _))) = (self.by.first, self.iter_filters().next()) {
            let field = field.name();
            return Err(build_bad_request(format!("usage by topic cannot be filtered by {field}; {TOPIC_REASON}")));
        }
        for (name, value, min, max) in [("points", self.points, 1, MAX_POINTS), ("top", self.top, 0, MAX_TOP)] {
            if let Some(value) = value.filter(|value| !(min..=max).contains(value)) {
                return Err(build_bad_request(format!("{name} must be from {min} to {max}; got {value}")));
            }
        }
        self.to_prices().validate_cost().map_err(build_bad_request)
    }
}

impl Field {
    pub(super) const ALL: [Self; 4] = [Self::Tenant, Self::User, Self::ClientId, Self::Topic];

    pub fn name(self) -> &'static str {
        ["tenant", "user", "client_id", "topic"][self as usize]
    }
}

impl Grouping {
    pub fn iter(self) -> impl Iterator<Item = Field> {
        [self.first].into_iter().chain(self.second)
    }
}

impl FromStr for Grouping {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse_field = |name: &str| {
            let field = Field::ALL.into_iter().find(|field| field.name() == name.trim().replace('-', "_"));
            field.ok_or_else(|| format!("expected user, client_id, tenant or topic; got {name:?}"))
        };
        match text.split(',').map(parse_field).collect::<Result<Vec<_>, _>>()?[..] {
            [first] => Ok(Self { first, second: None }),
            [Field::Topic, _] | [_, Field::Topic] => Err(format!("topic must be the only field; {TOPIC_REASON}")),
            [first, second] if first != second => Ok(Self { first, second: Some(second) }),
            _ => Err(format!("expected one field or two different fields, such as tenant,user; got {text:?}")),
        }
    }
}

impl TryFrom<String> for Grouping {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Grouping {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&Vec::from_iter(self.iter().map(Field::name)).join(","))
    }
}

const TOPIC_REASON: &str = "topics and clients are metered separately";
