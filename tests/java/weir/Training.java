package weir;

import org.apache.kafka.common.utils.internals.Exit;
import org.apache.kafka.tools.ConfigCommand;
import org.apache.kafka.tools.TopicCommand;

/** The workload from which the JVM builds its AOT caches. It runs against the broker at {@code args[0]}. */
public final class Training {
    private Training() {}

    static void main(String[] args) throws Exception {
        // The tools exit the JVM when they finish.
        Exit.setExitProcedure((status, _) -> {
            if (status != 0) {
                System.exit(status);
            }
        });
        String toolArgs = " --bootstrap-server " + args[0];
        TopicCommand.main(("--create --topic training" + toolArgs).split(" "));
        ConfigCommand.main(("--alter --client other --add-config producer_byte_rate=1" + toolArgs).split(" "));
        ConfigCommand.main(("--describe --entity-type clients" + toolArgs).split(" "));

        String driverArgs = " --topic training --records 100 --duration-ms 60000 -X bootstrap.servers=" + args[0];
        String transactionArgs = " --transaction-size 50 -X transactional.id=training";
        new ProducerDriver(new Options(("produce --tag t" + transactionArgs + driverArgs).split(" "))).run();
        new ConsumerDriver(new Options(("consume -X group.id=training" + driverArgs).split(" "))).run();
        System.exit(0);
    }
}
