//! Fuzzes the parsers of names, patterns, rates, schedules, TOML entries and the formats of `weir quota import`. Names
//! and schedules must round-trip through their text form.
#![no_main]

#[path = "../../weir/src/commands/import/documents.rs"]
mod documents;
#[path = "../../weir/src/commands/import/entry.rs"]
#[expect(dead_code, reason = "only its parsers are used here")]
mod entry;
#[path = "../../weir/src/config/file.rs"]
#[expect(dead_code, reason = "only its parsers are used here")]
mod file;
#[path = "../../weir/src/commands/import/kafka_configs.rs"]
mod kafka_configs;
#[path = "../../weir/src/config/size.rs"]
#[expect(dead_code, reason = "only its parsers are used here")]
mod size;
mod toml_comparison;
#[path = "../../weir/src/config/toml_entries.rs"]
mod toml_entries;

use weir_quota::{BucketId, Entity, Name};
use weir_store::Schedule;

/// The starts of a Strimzi resource, of Terraform's state and of rpk's output, in YAML.
const DOCUMENT_PREFIXES: [&str; 4] = [
    "",
    "kind: KafkaUser\nmetadata: {name: a}\nspec:\n  quotas:\n    producerByteRate: ",
    "resources:\n- type: kafka_quota\n  mode: managed\n  values:\n    config: ",
    "quotas:\n- entity: [{type: user, name: a}]\n  values:\n  - key: a\n    value: ",
];

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(name) = text.parse::<Name>() {
        assert_eq!(name.to_config_string().map(|formatted| formatted.parse()), Some(Ok(name.clone())));
        if let Name::Pattern(pattern) = &name {
            pattern.matches(text.replace('*', "ab").as_bytes());
        }
    }
    for field_index in 0..4 {
        let _ = Entity::from_config_strings(std::array::from_fn(|index| (index == field_index).then_some(text)))
            .map(|entity| entity.validate_names());
    }
    for schedule in
        [text.into(), format!("{text} UTC")].iter().filter_map(|text: &String| text.parse::<Schedule>().ok())
    {
        assert_eq!(
            schedule.to_string().parse().map(|reparsed: Schedule| reparsed.to_string()),
            Ok(schedule.to_string())
        );
    }
    let _ = (text.parse::<size::ByteRate>(), text.parse::<size::RequestSize>(), text.parse::<BucketId>());
    let _ = (
        kafka_configs::parse_describe_output(text),
        kafka_configs::parse_describe_output(&format!("Quota configs for {text}")),
    );
    for document in DOCUMENT_PREFIXES.map(|prefix| format!("{prefix}{text}")) {
        let _ = (documents::is_document(&document), documents::parse_documents(&document));
    }
    toml_comparison::compare_toml_parsers(text);
});
