//! The change in a client that ends a finding, in the terms of its library.

use weir_meter::FindingKind;

/// One library's names for the settings that the remedies mention.
struct LibrarySettings {
    /// Prefixes of the name in ApiVersions.
    name_prefixes: &'static [&'static str],
    producer_type: &'static str,
    linger: &'static str,
    auto_commit: &'static str,
    metadata_age: &'static str,
    fetch_wait: &'static str,
    reconnect_backoff: &'static str,
    static_membership: &'static str,
}

const JAVA: LibrarySettings = LibrarySettings {
    name_prefixes: &["apache-kafka-java"],
    producer_type: "KafkaProducer",
    linger: "linger.ms=20",
    auto_commit: "enable.auto.commit=true",
    metadata_age: "metadata.max.age.ms=300000",
    fetch_wait: "fetch.max.wait.ms=500 and fetch.min.bytes=1",
    reconnect_backoff: "reconnect.backoff.ms=1000",
    static_membership: "group.instance.id",
};

const LIBRARIES: [LibrarySettings; 5] = [
    JAVA,
    LibrarySettings {
        name_prefixes: &["librdkafka", "confluent-kafka-"],
        producer_type: "Producer",
        metadata_age: "topic.metadata.refresh.interval.ms=300000",
        fetch_wait: "fetch.wait.max.ms=500",
        ..JAVA
    },
    LibrarySettings {
        name_prefixes: &["kgo"],
        producer_type: "kgo.Client",
        linger: "kgo.ProducerLinger(20*time.Millisecond)",
        auto_commit: "kgo.AutoCommitMarks()",
        metadata_age: "kgo.MetadataMaxAge(5*time.Minute)",
        fetch_wait: "kgo.FetchMaxWait(5*time.Second) and kgo.FetchMinBytes(1)",
        reconnect_backoff: "kgo.RetryBackoffFn",
        static_membership: "kgo.InstanceID",
    },
    LibrarySettings {
        name_prefixes: &["sarama"],
        producer_type: "AsyncProducer or SyncProducer",
        linger: "Producer.Flush.Frequency=20ms",
        auto_commit: "Consumer.Offsets.AutoCommit.Enable=true",
        metadata_age: "Metadata.RefreshFrequency=10m",
        fetch_wait: "Consumer.MaxWaitTime=500ms",
        reconnect_backoff: "Metadata.Retry.Backoff=1s",
        static_membership: "Consumer.Group.InstanceId",
    },
    LibrarySettings {
        name_prefixes: &["kafka-python", "aiokafka"],
        producer_type: "producer",
        linger: "linger_ms=20",
        auto_commit: "enable_auto_commit=True",
        metadata_age: "metadata_max_age_ms=300000",
        fetch_wait: "fetch_max_wait_ms=500 and fetch_min_bytes=1",
        reconnect_backoff: "retry_backoff_ms=1000",
        static_membership: "group_instance_id",
    },
];

/// kafkajs and kafka-go are the common libraries that declare no name.
const UNKNOWN_LIBRARY: LibrarySettings = LibrarySettings {
    name_prefixes: &[],
    producer_type: "producer",
    linger: "linger.ms=20 (kafka-go: Writer.BatchTimeout; kafkajs: many messages in one send)",
    auto_commit: "enable.auto.commit=true (kafka-go: ReaderConfig.CommitInterval; kafkajs: autoCommitInterval)",
    metadata_age: "metadata.max.age.ms=300000 (kafka-go: Transport.MetadataTTL; kafkajs: metadataMaxAge)",
    fetch_wait: "fetch.max.wait.ms=500 (kafka-go: ReaderConfig.MaxWait; kafkajs: maxWaitTimeInMs)",
    ..JAVA
};

/// `library` starts with the name in ApiVersions.
pub(super) fn describe_remedy(kind: FindingKind, library: &str) -> String {
    let is_match =
        |settings: &&LibrarySettings| settings.name_prefixes.iter().any(|prefix| library.starts_with(prefix));
    let LibrarySettings {
        producer_type,
        linger,
        auto_commit,
        metadata_age,
        fetch_wait,
        reconnect_backoff,
        static_membership,
        ..
    } = LIBRARIES.iter().find(is_match).unwrap_or(&UNKNOWN_LIBRARY);
    match kind {
        FindingKind::ProducerPerMessage => format!("Create one {producer_type} and reuse it for every message."),
        FindingKind::TinyBatches => format!("Set {linger}, and do not wait or flush after each send."),
        FindingKind::CommitPerRecord => format!("Commit once per poll, or set {auto_commit}."),
        FindingKind::MetadataStorm => format!("Set {metadata_age}, and do not list or describe topics in a loop."),
        FindingKind::HotFetchLoop => format!("Set {fetch_wait}."),
        FindingKind::ReconnectLoop => {
            format!("Create one client and reuse it. If it is failing, set {reconnect_backoff}.")
        }
        FindingKind::RebalanceLoop => format!(
            "Create and subscribe one consumer once, and poll it before its poll timeout. If it restarts, set {static_membership}."
        ),
    }
}
