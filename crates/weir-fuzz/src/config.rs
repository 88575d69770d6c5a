//! Fuzzes the loader of included files, in TOML and in YAML. An included file must give the same quotas as the same
//! text in the main file, and a second copy of it must be a duplicate.
#![no_main]

#[path = "../../weir/src/config/mod.rs"]
#[expect(dead_code, unused_imports, reason = "only the loader of quotas is used here")]
mod config;

use std::fs;
use std::sync::LazyLock;

use config::ConfigSource;
use tempfile::TempDir;
use weir_store::FileQuotas;

/// A fuzzer rarely builds a valid entry from nothing, so each input is also tried as the rest of one.
const PREFIXES: [(&str, &str); 6] = [
    ("toml", ""),
    ("toml", "[[quota]]\nuser = 'a'\nrequest_rate = 1\n[[quota]]\nclient_id = 'a'\nproducer_byte_rate = "),
    ("toml", "[[tenant]]\nname = 'a'\nusers = ['a']\n"),
    ("yaml", ""),
    ("yaml", "quota:\n- {user: a, request_rate: 1}\n- client_id: a\n  producer_byte_rate: "),
    ("yaml", "tenant:\n- name: a\n  users: [a]\n"),
];

static DIRECTORY: LazyLock<TempDir> = LazyLock::new(|| TempDir::new().expect("cannot create a temporary directory"));

libfuzzer_sys::fuzz_target!(|input: (u8, &[u8])| {
    let (extension, prefix) = PREFIXES[usize::from(input.0) % PREFIXES.len()];
    let names = ["first", "second"].map(|stem| format!("{stem}.{extension}"));
    names.iter().for_each(|name| write_file(name, &[prefix.as_bytes(), input.1].concat()));
    let load_included = |names: &[String]| {
        write_file("weir.toml", format!("include = {names:?}").as_bytes());
        load_quotas("weir.toml")
    };
    let Ok(included) = load_included(&names[..1]) else { return };
    let direct = load_quotas(&names[0]).expect("a valid included file is a valid main file");
    let list_values = |file: &FileQuotas| {
        Vec::from_iter(file.rules.iter().map(|rule| (rule.rule.clone(), rule.schedule.clone(), rule.origin.index)))
    };
    assert_eq!((list_values(&included), &included.tenants), (list_values(&direct), &direct.tenants));
    assert_eq!(load_included(&names).is_ok(), included.rules.is_empty() && included.tenants.list.is_empty());
});

fn write_file(name: &str, content: &[u8]) {
    fs::write(DIRECTORY.path().join(name), content).expect("cannot write to the temporary directory");
}

fn load_quotas(name: &str) -> anyhow::Result<FileQuotas> {
    Ok(ConfigSource { config: Some(DIRECTORY.path().join(name)), upstream: Vec::new() }.load_quotas()?.0)
}
