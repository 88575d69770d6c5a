package weir;

import module java.base;
import kafka.Kafka;
import kafka.tools.StorageTool;
import org.apache.kafka.common.message.ApiMessageType;
import org.apache.kafka.common.utils.Utils;

/** Formats a broker's storage and starts it, in the same JVM. */
public final class Broker {
    private Broker() {}

    static void main(String[] args) throws IOException {
        String config = args[0];
        String clusterId = args[1];
        if (Boolean.parseBoolean(Utils.loadProps(config).getProperty("weir.hide.create.delegation.token"))) {
            // Kafka has no setting for this. It must run first, because ApiKeys copies the set when it is loaded.
            ApiMessageType.CREATE_DELEGATION_TOKEN.listeners().remove(ApiMessageType.ListenerType.BROKER);
        }
        String[] format = {"format", "--ignore-formatted", "--config", config, "--cluster-id", clusterId};
        int status = StorageTool.execute(format, System.out);
        if (status != 0) {
            System.exit(status);
        }
        String metricsFile = Utils.loadProps(config).getProperty("weir.metrics.file");
        if (metricsFile != null) {
            MetricsExporter.startExporting(Path.of(metricsFile));
        }
        Kafka.main(new String[] {config});
    }
}
