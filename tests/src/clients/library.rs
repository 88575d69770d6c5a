//! The client libraries and their drivers.

use std::fmt::Display;
use std::process::Command;

use crate::kafka::aot;
use crate::{ClientJob, ConsumeJob, ProduceJob, Topic, toolchain};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Client {
    Java,
    Librdkafka,
    FranzGo,
    Sarama,
    KafkaGo,
    KafkaPython,
    Aiokafka,
    Kafkajs,
}

impl Client {
    /// The clients whose drivers accept any Kafka property and support TLS and SASL.
    pub const ALL: [Self; 2] = [Self::Java, Self::Librdkafka];

    /// All clients, including those whose drivers support only the compatibility matrix.
    pub const MATRIX: [Self; 8] = [
        Self::Java,
        Self::Librdkafka,
        Self::FranzGo,
        Self::Sarama,
        Self::KafkaGo,
        Self::KafkaPython,
        Self::Aiokafka,
        Self::Kafkajs,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Self::Java => "Java",
            Self::Librdkafka => "librdkafka",
            Self::FranzGo => "franz-go",
            Self::Sarama => "sarama",
            Self::KafkaGo => "kafka-go",
            Self::KafkaPython => "kafka-python",
            Self::Aiokafka => "aiokafka",
            Self::Kafkajs => "kafkajs",
        }
    }

    /// Whether the producer is idempotent by default.
    pub fn is_idempotent(self) -> bool {
        matches!(self, Self::Java | Self::FranzGo | Self::KafkaPython)
    }

    pub(crate) fn build_command(self, args: &[String]) -> Command {
        let (mut driver, needs_client_flag) = match self {
            Self::Java => (aot::build_client_command("weir.Driver"), false),
            Self::Kafkajs => (toolchain::build_node_command(&toolchain::get_source_path("node/driver.js")), false),
            Self::FranzGo | Self::Sarama | Self::KafkaGo => (toolchain::build_go_driver_command(), true),
            Self::Librdkafka | Self::KafkaPython | Self::Aiokafka => {
                let mut python = toolchain::build_python_command("python");
                python.arg(toolchain::get_source_path("python/driver.py"));
                (python, true)
            }
        };
        driver.args(args);
        if needs_client_flag {
            driver.args(["--client", self.name()]);
        }
        driver
    }

    /// Produces records of 1000 bytes with no rate limit. `tag` is also the default client.id.
    pub fn build_produce_job(self, bootstrap: impl Display, topic: &Topic, tag: &str) -> ProduceJob {
        ClientJob::new(self, "produce", bootstrap, topic).with_option("tag", tag).client_id(tag)
    }

    /// Consumes every partition from the earliest offset, with one consumer and no group.
    pub fn build_consume_job(self, bootstrap: impl Display, topic: &Topic, client_id: &str) -> ConsumeJob {
        ClientJob::new(self, "consume", bootstrap, topic).partitions(0..topic.partitions).client_id(client_id)
    }

    /// Repeats `behavior` with no rate limit, and reports each iteration as a record of 100 bytes. It sets no client.id.
    /// Java and librdkafka only. tests/README.md lists the behaviors.
    pub fn build_misuse_job(self, bootstrap: impl Display, topic: &Topic, behavior: &str, tag: &str) -> ProduceJob {
        let job = ProduceJob::new(self, "misbehave", bootstrap, topic).with_option("behavior", behavior);
        job.with_option("tag", tag).record_size(100)
    }

    /// Copies `input` to `output` with Kafka Streams, exactly once. Its clients' ids begin with `application`.
    pub fn build_streams_job(bootstrap: impl Display, input: &Topic, output: &Topic, application: &str) -> ConsumeJob {
        let job = ClientJob::new(Self::Java, "stream", bootstrap, input).with_option("copy-to", &output.name);
        job.with_property("application.id", application).client_id(application)
    }
}

/// Installs everything that the default tests use, so that nothing is downloaded or built during a
/// measurement or in a network namespace.
pub fn install_all() {
    for client in Client::MATRIX {
        client.build_command(&[]);
    }
    toolchain::build_program_command("kubectl");
    toolchain::fetch_prometheus_operator_crds();
}
