//! Fuzzes the response parsers, and checks that the edited frame does not depend on chunk boundaries.
#![no_main]

mod split;

use std::time::Duration;

use weir_wire::header::RequestMeta;
use weir_wire::produce::IssuedProducerId;
use weir_wire::response::{BatchScan, LeaderHintPolicy, ResponseEditor};
use weir_wire::sasl::{self, AuthenticateResponse};
use weir_wire::versions::{self, SupportedVersions, UnknownApiPolicy};
use weir_wire::{ApiKey, addresses, client_quotas, discovery, frame, log_dirs, topics};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let _ = frame::parse_response_length(data, 0);
    let [chunk_size, key, version, body @ ..] = data else { return };
    let meta = RequestMeta { api_key: (key % 96).into(), version: (version % 20).into(), correlation_id: 0 };
    let Some(api) = meta.api().filter(|_| versions::check_request(meta, UnknownApiPolicy::Hide).is_ok()) else {
        return;
    };
    let original = [&(4 + body.len() as u32).to_be_bytes()[..], &[0; 4], body].concat();

    for batch_scan in [BatchScan::AllHeaders, BatchScan::FirstHeader, BatchScan::SizeOnly, BatchScan::TopicsOnly] {
        let [small_chunks, large_chunks] = [*chunk_size, u8::MAX].map(|chunk_size| {
            let (mut editor, mut frame) = (
                ResponseEditor::new(meta, original.len(), Some(Duration::MAX), batch_scan, LeaderHintPolicy::Remove)?,
                original.clone(),
            );
            split::feed_chunks(&mut frame, chunk_size, |input| editor.edit_chunk(input, |_| {}))
                .map(|_| (frame, editor.final_stats()))
        });
        assert_eq!(small_chunks, large_chunks);
    }
    if addresses::has_broker_addresses(api) {
        let _ = addresses::rewrite_response(meta, &original, original.len(), |nodes, _| {
            nodes.iter_mut().for_each(|node| node.host = "weir".into())
        });
    }
    match api {
        ApiKey::ApiVersions => {
            let _ = versions::filter_response(meta, &original, UnknownApiPolicy::Hide, LeaderHintPolicy::Remove);
            let _ = SupportedVersions::parse(meta, &original).map(|supported| {
                (discovery::encode_brokers_request(&supported), sasl::encode_principal_request(&supported))
            });
        }
        ApiKey::InitProducerId => drop(IssuedProducerId::parse(meta, &original)),
        ApiKey::Metadata => drop(topics::parse_names_response(meta, &original)),
        ApiKey::SaslHandshake => drop((sasl::is_success(meta, &original), sasl::parse_mechanisms(meta, &original))),
        ApiKey::SaslAuthenticate => {
            drop(AuthenticateResponse::parse(meta, &original).and_then(|response| response.encode_frame(meta)))
        }
        ApiKey::CreateDelegationToken => drop(sasl::parse_principal(meta, &original)),
        ApiKey::DescribeLogDirs => drop(log_dirs::parse_response(meta, &original)),
        ApiKey::DescribeClientQuotas => drop(client_quotas::parse_describe_response(meta, &original)),
        ApiKey::AlterClientQuotas => drop(client_quotas::parse_alter_response(meta, &original)),
        _ => {}
    }
});
