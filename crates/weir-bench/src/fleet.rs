//! Measures a Valkey store's CPU use for demand exchanges. One thread simulates many proxies with the real client.

use std::time::{Duration, Instant};

use anyhow::{Error, Result};
use weir_quota::{ALLOCATION_INTERVAL, BucketId, Demand};
use weir_store::{DemandCounters, FleetStore};
use weir_tests::Valkey;

use crate::machine::{self, Core};
use crate::table::{self, format_number, to_micros};

const RUN_DURATION: Duration = Duration::from_secs(5);
const TOTAL_BUCKETS: usize = 10_000;

/// Every bucket's demand changes in every allocation interval, which is the worst case.
pub fn run_benchmark() -> Result<()> {
    table::print_header([
        "Proxies × active buckets",
        "Store's CPU µs for an exchange",
        "For a bucket",
        "Proxies on one core",
    ]);
    for (proxy_count, bucket_count) in [(10, 1), (1000, 1), (10, 20), (1000, 20), (10, 1000)] {
        let store = machine::run_on_core(Core::Proxy, || Ok(Valkey::start("--appendonly yes")))?;
        let fleet = FleetStore::new(&format!("redis://{}", store.address()), "weir", None, None).map_err(Error::msg)?;
        let mut clients: Vec<_> = (0..proxy_count).map(|_| DemandCounters::new(&fleet)).collect();
        let mut run_exchanges = |used| {
            for (proxy, client) in clients.iter_mut().enumerate() {
                let id =
                    |bucket| format!("{:x}.1", (proxy * bucket_count + bucket) % TOTAL_BUCKETS).parse::<BucketId>();
                let demands =
                    (0..bucket_count).map(|bucket| Ok((id(bucket)?, Demand { used, saturated: 0, active: 1 })));
                client.exchange_demand(&demands.collect::<Result<Vec<_>>>()?).map_err(Error::msg)?;
            }
            anyhow::Ok(())
        };
        run_exchanges(0)?;
        let (cpu_before, start, mut interval_count) = (store.process().get_cpu_time(), Instant::now(), 0);
        while start.elapsed() < RUN_DURATION {
            interval_count += 1;
            run_exchanges(interval_count)?;
            std::thread::sleep((ALLOCATION_INTERVAL * interval_count as u32).saturating_sub(start.elapsed()));
        }
        let exchange_micros =
            to_micros(store.process().get_cpu_time() - cpu_before) / (interval_count as f64 * proxy_count as f64);
        table::print_row(
            &format!("{proxy_count} × {bucket_count}"),
            [exchange_micros, exchange_micros / bucket_count as f64, to_micros(ALLOCATION_INTERVAL) / exchange_micros]
                .map(format_number),
        );
    }
    Ok(())
}
