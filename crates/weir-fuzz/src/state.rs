//! Fuzzes the decoders of fleet status snapshots, which a sidecar's tenant can write, and of named tokens.
#![no_main]

use std::fs;
use std::sync::LazyLock;

use data_encoding::{BASE64URL_NOPAD, HEXLOWER};
use jiff::Timestamp;
use serde_json::json;
use sha2::{Digest, Sha256};
use tempfile::TempDir;
use weir_admin::status::{encode_snapshot, merge_snapshots};
use weir_store::TokenStore;

static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().expect("cannot create a temporary directory"));

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| {
    if input.0 { fuzz_snapshots(input.1) } else { fuzz_tokens(input.1) }
});

fn fuzz_snapshots(data: &[u8]) {
    // Random JSON would lack the required fields. postcard has no field names, and reads zeros as defaults.
    let fields = [data, &[0; 1024]].concat();
    let mut deserializer = postcard::Deserializer::from_bytes(&fields);
    let [first, second] = [(); 2].map(|()| encode_snapshot(&mut deserializer).unwrap_or_default());
    let status = merge_snapshots(&[data, &lz4_flex::block::compress_prepend_size(data), &first, &first, &second]);
    serde_json::to_vec(&status).expect("a status can be serialized");
}

fn fuzz_tokens(data: &[u8]) {
    let open_store = |content: &[u8]| {
        fs::write(DIRECTORY.path().join("tokens.json"), content).expect("cannot write to the temporary directory");
        TokenStore::open_in_directory(DIRECTORY.path(), None)
    };
    for content in [data, &[br#"{"version":1,"entries":{"a":"#, data, b"}}"].concat()] {
        _ = open_store(content).map(|store| store.list_tokens(Timestamp::UNIX_EPOCH));
    }
    // The claims are parsed only if the store has the token's digest.
    let claims = String::from_utf8_lossy(data);
    for token in [format!("weir.{claims}"), format!("weir.{}.0", BASE64URL_NOPAD.encode(data))] {
        let file = json!({ "version": 1, "entries": { HEXLOWER.encode(&Sha256::digest(&token)): {} } });
        let store = open_store(file.to_string().as_bytes()).expect("the file is valid");
        store.verify_token(&token, Timestamp::UNIX_EPOCH);
        assert_eq!(store.verify_token(&format!("{token}0"), Timestamp::UNIX_EPOCH), None);
    }
}
