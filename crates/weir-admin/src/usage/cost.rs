//! Prices usage, and divides a bill into whole cents.

use std::cmp::Reverse;

use super::UsageRow;

/// Every amount up to this is exact to the cent in an `f64`.
pub const MAX_AMOUNT: f64 = 1e13;
const GIB: f64 = (1u64 << 30) as f64;

#[derive(Debug, Clone, Copy, Default, PartialEq)]
pub struct Prices {
    /// Per GiB.
    pub produce_price: Option<f64>,
    /// Per GiB.
    pub fetch_price: Option<f64>,
    /// Per million.
    pub request_price: Option<f64>,
    pub bill: Option<f64>,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum CostError {
    #[error("{0} must be a number from 0 to {MAX_AMOUNT}; got {1}")]
    InvalidAmount(&'static str, f64),
    #[error("cannot apportion the bill: no usage in the period has a nonzero price")]
    NothingToBill,
}

/// [`Prices`], applied to the usage of one report.
pub(super) struct CostModel {
    /// Of a produced byte, a fetched byte and a request, each times `GIB`.
    unit_prices: [f64; 3],
    total_cost: f64,
    pub bill_cents: Option<u64>,
}

impl Prices {
    /// Pairs each query parameter with its value.
    pub fn to_parameters(self) -> [(&'static str, Option<f64>); 4] {
        let Self { produce_price, fetch_price, request_price, bill } = self;
        [
            ("produce_price", produce_price),
            ("fetch_price", fetch_price),
            ("request_price", request_price),
            ("bill", bill),
        ]
    }

    pub(super) fn validate_cost(self) -> Result<(), CostError> {
        self.to_parameters().into_iter().try_for_each(|(name, amount)| match amount {
            Some(amount) if !(0.0..=MAX_AMOUNT).contains(&amount) => Err(CostError::InvalidAmount(name, amount)),
            _ => Ok(()),
        })
    }

    /// Sets `share` and `cost` in the unfiltered, one-level `rows` of a proxy that does not compute costs.
    pub fn assign_costs(self, rows: &mut [UsageRow]) -> Result<(), CostError> {
        let Some(model) = CostModel::new(self, rows)? else { return Ok(()) };
        let parts = model.divide_cents(model.bill_cents.unwrap_or(0), rows);
        rows.iter_mut().zip(parts).for_each(|(row, cents)| model.assign_cost(row, cents));
        Ok(())
    }
}

impl CostModel {
    /// `rows` are all usage. Returns `None` if neither a price nor a bill is set.
    pub fn new(prices: Prices, rows: &[UsageRow]) -> Result<Option<Self>, CostError> {
        let Prices { produce_price, fetch_price, request_price, bill } = prices;
        let unit_prices = match [produce_price, fetch_price, request_price.map(|price| price * GIB / 1e6)] {
            [None, None, None] if bill.is_none() => return Ok(None),
            [None, None, None] => [1.0, 1.0, 0.0],
            unit_prices => unit_prices.map(|price| price.unwrap_or(0.0).abs()),
        };
        let mut model =
            Self { unit_prices, total_cost: 0.0, bill_cents: bill.map(|bill| (bill * 100.0).round() as u64) };
        model.total_cost = rows.iter().map(|row| model.compute_list_cost(row)).sum();
        if model.total_cost > 0.0 || bill.is_none() { Ok(Some(model)) } else { Err(CostError::NothingToBill) }
    }

    /// `cents` is the row's part of the bill, if there is one.
    pub fn assign_cost(&self, row: &mut UsageRow, cents: u64) {
        let (list_cost, round_to_millionths) = (self.compute_list_cost(row), |value: f64| (value * 1e6).round() / 1e6);
        row.share = Some(if self.total_cost > 0.0 { round_to_millionths(list_cost / self.total_cost) } else { 0.0 });
        row.cost = Some(if self.bill_cents.is_some() { cents as f64 / 100.0 } else { round_to_millionths(list_cost) });
    }

    /// Divides `cents` among `rows` by their cost, with the largest remainder method. Of rows with equal remainders,
    /// the one with the most bytes is rounded up first, and then the earliest. Integer weights make the sum exact.
    pub fn divide_cents(&self, cents: u64, rows: &[UsageRow]) -> Vec<u64> {
        let costs: Vec<_> = rows.iter().map(|row| self.compute_list_cost(row)).collect();
        let max_cost = costs.iter().copied().fold(0.0, f64::max);
        let weights: Vec<_> = costs.iter().map(|cost| (cost / max_cost * 2f64.powi(62)) as u128).collect();
        let total_weight = weights.iter().sum::<u128>().max(1);
        let (mut parts, remainders): (Vec<_>, Vec<_>) = weights
            .iter()
            .map(|weight| weight * u128::from(cents))
            .map(|product| ((product / total_weight) as u64, product % total_weight))
            .unzip();
        let mut indices: Vec<_> = (0..rows.len()).collect();
        let sum_bytes = |row: &UsageRow| row.produce_bytes.saturating_add(row.fetch_bytes);
        indices.sort_by_key(|index| Reverse((remainders[*index], sum_bytes(&rows[*index]))));
        let remaining_cents = cents - parts.iter().sum::<u64>();
        indices.into_iter().take(remaining_cents as usize).for_each(|index| parts[index] += 1);
        parts
    }

    fn compute_list_cost(&self, row: &UsageRow) -> f64 {
        let counts = [row.produce_bytes, row.fetch_bytes, row.requests];
        counts.into_iter().zip(self.unit_prices).map(|(count, price)| count as f64 * price).sum::<f64>() / GIB
    }
}
