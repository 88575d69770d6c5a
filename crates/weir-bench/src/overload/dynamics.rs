//! Measures how quickly overload control engages and disengages, and how steady the throughput is in between.

use std::ops::Range;
use std::thread;
use std::time::{Duration, Instant};

use weir_tests::{MultiplexedLoad, Pacing, QuietClient};

use super::proxies::Proxies;
use super::testbed::{RateMeter, Testbed};
use super::workload::Workload;
use super::{SETTLING_TIME, format_target};
use crate::table::{self, format_number};

const MAX_ENGAGE_SECONDS: f64 = 2.0;
const MAX_DISENGAGE_SECONDS: f64 = 5.0;
const MAX_CHANGE_PERCENT: f64 = 10.0;
/// How long the state is polled after the load stops.
const DISENGAGE_TIMEOUT: Duration = Duration::from_secs(15);
/// The latency has recovered when the medians of four consecutive windows are below a fifth of the unprotected median.
const RECOVERY_WINDOW: Duration = Duration::from_millis(250);
const RECOVERY_WINDOW_COUNT: u32 = 4;
const RECOVERY_FACTOR: f64 = 5.0;

struct Run {
    quiet_client: QuietClient,
    load_period: Range<Instant>,
    /// The greedy client's requests in each second after the settling time.
    rates: Vec<f64>,
    states: Vec<(Instant, bool)>,
}

pub fn run_case(testbed: &Testbed) {
    let [unprotected, enforced] = ["off", "enforce"].map(|mode| Run::measure_mode(testbed, mode));
    let Range { start, end } = unprotected.load_period;
    let unprotected_median_ms = unprotected.quiet_client.get_latencies(start + SETTLING_TIME..end).median_ms();

    println!("\n**Start and end of the load: {}**", Workload::Small.get_description());
    table::print_header(["", "none", "enforce"]);
    let print_row = |name: &str, limit: f64, get_value: &dyn Fn(&Run) -> Option<f64>| {
        let [baseline, value] = [&unprotected, &enforced].map(get_value);
        let format_value = |value: Option<f64>| value.map_or("never".into(), format_number);
        let is_met = value.is_some_and(|value| value <= limit);
        table::print_row(
            name,
            [format_value(baseline), format_target(format_value(value), &format!("≤ {limit}"), is_met)],
        );
    };
    print_row("Seconds until the quiet client's latency recovers", MAX_ENGAGE_SECONDS, &|run| {
        run.find_recovery(unprotected_median_ms / RECOVERY_FACTOR)
    });
    print_row("Seconds until `weir_overload_state` is 1", MAX_ENGAGE_SECONDS, &|run| {
        run.find_state(true, run.load_period.start)
    });
    print_row("Seconds after the load until it is 0 again", MAX_DISENGAGE_SECONDS, &|run| {
        run.find_state(true, run.load_period.start).and(run.find_state(false, run.load_period.end))
    });
    print_row("Largest change in throughput between consecutive seconds, %", MAX_CHANGE_PERCENT, &|run| {
        run.rates.array_windows().map(|[before, after]| (after / before - 1.0).abs() * 100.0).reduce(f64::max)
    });
}

impl Run {
    fn measure_mode(testbed: &Testbed, mode: &str) -> Self {
        let proxies = Proxies::start(testbed, testbed.cluster.bootstrap(), 1, mode, "");
        let mut quiet_client = QuietClient::start(|| proxies.connect_client(0, 1, "quiet"), &testbed.quiet_topic, 1);
        let connections = Workload::Small.open_connections(testbed, &proxies, &testbed.greedy_topic);
        thread::sleep(SETTLING_TIME);
        let ((load_period, rates), states) = proxies.record_states(&[], || {
            let (start, load) = (Instant::now(), MultiplexedLoad::start(connections, Pacing::Unlimited));
            thread::sleep(SETTLING_TIME);
            let mut meter = RateMeter::start(|| load.response_count());
            let measure_second = |_| {
                thread::sleep(Duration::from_secs(1));
                meter.read_rate()
            };
            let rates = (0..2 * testbed.cell_duration.as_secs()).map(measure_second).collect();
            let end = Instant::now();
            drop(load);
            while proxies.read_overload_state(&[]) == Some(true) && end.elapsed() < DISENGAGE_TIMEOUT {
                thread::sleep(RECOVERY_WINDOW);
            }
            // Lets the poller record the final state.
            thread::sleep(RECOVERY_WINDOW);
            (start..end, rates)
        });
        quiet_client.stop_requests();
        Self { quiet_client, load_period, rates, states }
    }

    /// Returns the seconds from `since` until the first poll that found `expected_state`.
    fn find_state(&self, expected_state: bool, since: Instant) -> Option<f64> {
        let (time, _) = self.states.iter().find(|(time, state)| *time >= since && *state == expected_state)?;
        Some((*time - since).as_secs_f64())
    }

    /// Returns the seconds from the start of the load until the quiet client's median stays below `threshold_ms`.
    fn find_recovery(&self, threshold_ms: f64) -> Option<f64> {
        let Range { start, end } = self.load_period;
        let get_window_start = |index| start + RECOVERY_WINDOW * index;
        let is_below_threshold = |index| {
            self.quiet_client.get_latencies(get_window_start(index)..get_window_start(index + 1)).median_ms()
                < threshold_ms
        };
        let mut indexes = (0..).take_while(|index| get_window_start(index + RECOVERY_WINDOW_COUNT) <= end);
        let index = indexes.find(|index| (*index..index + RECOVERY_WINDOW_COUNT).all(is_below_threshold))?;
        Some((RECOVERY_WINDOW * index).as_secs_f64())
    }
}
