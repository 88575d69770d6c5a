//! The Apache Kafka versions that the tests can run as brokers.

use std::path::Path;
use std::process::Command;

use super::aot;
use crate::toolchain;

/// The default is also the version of the Java client and of Kafka's tools.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum KafkaVersion {
    #[default]
    V4_4,
    V3_9,
    V3_6,
}

impl KafkaVersion {
    pub const ALL: [Self; 3] = [Self::V4_4, Self::V3_9, Self::V3_6];

    pub fn as_str(self) -> &'static str {
        match self {
            Self::V4_4 => toolchain::KAFKA_VERSION,
            Self::V3_9 => "3.9.2",
            Self::V3_6 => "3.6.2",
        }
    }

    /// Formats the broker's storage if it is new, and returns the command that runs the broker.
    pub(crate) fn build_broker_command(
        self,
        config: &Path,
        cluster_id: &str,
        aot_output_dir: Option<&Path>,
    ) -> Command {
        if self == Self::default() {
            let mut java = aot::build_broker_command(aot_output_dir);
            java.arg(config).arg(cluster_id);
            return java;
        }
        // `weir.Broker` is compiled against the default version, so older versions format in a separate JVM.
        let jars = toolchain::fetch_jars("java/older-broker.xml", self.as_str()).join("*");
        let mut format = toolchain::build_java_command(jars.as_os_str());
        format.arg("kafka.tools.StorageTool");
        toolchain::run_command(
            format.args(["format", "--ignore-formatted", "--cluster-id", cluster_id, "--config"]).arg(config),
        );
        let mut java = toolchain::build_java_command(jars.as_os_str());
        java.arg("kafka.Kafka").arg(config);
        java
    }
}
