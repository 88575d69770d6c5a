//! Measures the peak memory and the time to load 100,000 and 600,000 rules.

use std::time::{Duration, Instant};

use anyhow::Result;
use weir_tests::{Valkey, get_weir_binary};

use crate::blocking_client::start_produce_broker;
use crate::peers::ProxySpec;
use crate::rule_testbed::{Format, RuleTestbed, list_builds};
use crate::table::{self, format_number, to_mebibytes};

const RULE_COUNTS: [usize; 2] = [100_000, 600_000];
/// Divides each of [`RULE_COUNTS`].
const IMPORT_SIZE: usize = 100_000;

/// The peak MiB since the start of the process, and seconds. `None` if the build refuses the rules.
type Sample = Option<[f64; 2]>;

pub fn run_file_benchmark(specs: &[ProxySpec]) -> Result<()> {
    let ((broker, _), builds) = (start_produce_broker()?, list_builds(specs));
    print_header(specs);
    for count in RULE_COUNTS {
        let mut rows: [Vec<Sample>; 3] = Default::default();
        for &(_, program) in &builds {
            let mut testbed = RuleTestbed::start(program, broker.address, Format::Toml, "")?;
            let elapsed = testbed.restart_with_config(&Format::Toml.format_rules(count, 1000))?;
            rows[0].push(take_sample(&testbed, elapsed));
            let elapsed = testbed.reload_config(&Format::Toml.format_rules(count, 2000))?;
            rows[1].push(take_sample(&testbed, Some(elapsed)));

            testbed = RuleTestbed::start(program, broker.address, Format::Yaml, "quota: []")?;
            let elapsed = testbed.restart_with_config(&Format::Yaml.format_rules(count, 1000))?;
            rows[2].push(take_sample(&testbed, elapsed));
        }
        print_rows(count, ["start, TOML", "then a reload that changes all", "start, YAML"], rows);
    }
    Ok(())
}

pub fn run_live_benchmark(specs: &[ProxySpec]) -> Result<()> {
    let ((broker, _), builds) = (start_produce_broker()?, list_builds(specs));
    let valkey = Valkey::start("");
    let (fleet_config, mut imported_count) = (valkey.to_fleet_config(), 0);
    print_header(specs);
    for count in RULE_COUNTS {
        let importer = RuleTestbed::start(get_weir_binary(), broker.address, Format::Toml, &fleet_config)?;
        importer.wait_until_synchronized();
        for first_id in (imported_count..count).step_by(IMPORT_SIZE) {
            importer.import_rules(first_id..first_id + IMPORT_SIZE)?;
        }
        imported_count = count;
        drop(importer);
        let mut rows: [Vec<Sample>; 3] = Default::default();
        for &(_, program) in &builds {
            let mut testbed = RuleTestbed::start(program, broker.address, Format::Toml, "")?;
            // The first start fills quotas.db.
            for (row, config) in rows.iter_mut().zip([&fleet_config, &fleet_config, ""]) {
                let start = Instant::now();
                testbed.restart_with_config(config)?;
                testbed.wait_until_synchronized();
                row.push(take_sample(&testbed, Some(start.elapsed())));
            }
        }
        print_rows(count, ["first start in a fleet", "restart in a fleet", "start from quotas.db"], rows);
    }
    Ok(())
}

fn take_sample(testbed: &RuleTestbed, elapsed: Option<Duration>) -> Sample {
    let seconds = elapsed?.as_secs_f64();
    testbed.wait_until_idle();
    Some([to_mebibytes(testbed.weir.process().get_peak_resident_bytes()), seconds])
}

fn print_header(specs: &[ProxySpec]) {
    let names: Vec<_> = list_builds(specs).into_iter().map(|(name, _)| name).collect();
    let ratio_column = (names.len() > 1).then_some("Ratios");
    table::print_header(["Peak MiB, and seconds"].into_iter().chain(names).chain(ratio_column));
}

fn print_rows(rule_count: usize, names: [&str; 3], rows: [Vec<Sample>; 3]) {
    for (name, mut samples) in names.into_iter().zip(rows) {
        if let [this, other] = samples[..] {
            samples.push(this.zip(other).map(|(this, other)| [0, 1].map(|index| this[index] / other[index])));
        }
        let format_cell =
            |sample: Sample| sample.map_or("refused".into(), |values| values.map(format_number).join(", "));
        table::print_row(&format!("{},000 rules: {name}", rule_count / 1000), samples.into_iter().map(format_cell));
    }
}
