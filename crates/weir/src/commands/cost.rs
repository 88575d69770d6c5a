//! The cost options of `weir usage`.

use clap::Args;
use weir_admin::usage::cost::{MAX_AMOUNT, Prices};

#[derive(Args)]
#[command(next_help_heading = "Cost")]
pub struct PriceArgs {
    /// Price per GiB produced
    #[arg(long, value_name = "PRICE", value_parser = parse_amount)]
    produce_price: Option<f64>,
    /// Price per GiB fetched
    #[arg(long, value_name = "PRICE", value_parser = parse_amount)]
    fetch_price: Option<f64>,
    /// Price per million requests
    #[arg(long, value_name = "PRICE", value_parser = parse_amount)]
    request_price: Option<f64>,
    /// Total to divide among all usage, before filters: by the prices if any is given, or else by bytes
    #[arg(long, value_name = "AMOUNT", value_parser = parse_amount)]
    bill: Option<f64>,
}

impl PriceArgs {
    pub fn to_prices(&self) -> Prices {
        let Self { produce_price, fetch_price, request_price, bill } = *self;
        Prices { produce_price, fetch_price, request_price, bill }
    }
}

fn parse_amount(text: &str) -> Result<f64, &'static str> {
    let amount = text.trim().trim_matches(['$', '€', '£']).parse().ok();
    amount
        .filter(|amount| (0.0..=MAX_AMOUNT).contains(amount))
        .ok_or("expected a number such as 0.05 or 12000, with no commas")
}
