//! Fuzzes the decoder of stored usage pages. They are untrusted: a sidecar's tenant can write to a fleet's store.
#![no_main]

use weir_meter::{PageAccumulator, UsageSummary};

libfuzzer_sys::fuzz_target!(|parts: (&[u8], &[u8], &[u8])| {
    let compressed = [parts.0, parts.1, parts.2]
        .map(|part| if part.is_empty() { Vec::new() } else { lz4_flex::block::compress_prepend_size(part) });
    let page = postcard::to_vec(&(1u8, compressed)).expect("bytes can be encoded");
    let (mut summary, mut report) = (UsageSummary::for_page(), UsageSummary::with_histograms());
    for page in [parts.0, &page, &page] {
        let _ = summary.add_page(0..5, page);
    }
    assert_eq!(report.add_page(0..60, &summary.into_page()), Ok(()));
    report.iter_groups().flat_map(|(_, history)| history.byte_rates.iter().chain(&history.activity.counts)).for_each(
        |histogram| _ = histogram.count_slots_above(histogram.sum_excess(histogram.compute_percentile(99.9))),
    );
});
