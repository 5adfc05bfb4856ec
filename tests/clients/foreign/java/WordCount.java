import java.util.List;
import java.util.Properties;
import org.apache.kafka.common.serialization.Serdes;
import org.apache.kafka.streams.KafkaStreams;
import org.apache.kafka.streams.StreamsBuilder;
import org.apache.kafka.streams.kstream.Materialized;

/** For each word in the topic "lines", writes to "counts" how often it has been seen so far. */
public class WordCount {
    public static void main(String[] arguments) {
        var settings = new Properties();
        settings.put("bootstrap.servers", arguments[0]);
        settings.put("state.dir", arguments[1]);
        settings.put("application.id", "wordcount");
        settings.put("processing.guarantee", "exactly_once_v2");
        settings.put("default.key.serde", Serdes.StringSerde.class);
        settings.put("default.value.serde", Serdes.StringSerde.class);
        // No count is merged into the next, so that the output shows any that is lost or doubled.
        settings.put("statestore.cache.max.bytes", 0);
        // A restart takes its predecessor's place at once, and not when that one's session has timed out.
        settings.put("group.instance.id", "only");
        // The test freezes the application in a transaction while it restarts the server.
        settings.put("transaction.timeout.ms", 300_000);

        var builder = new StreamsBuilder();
        builder.<String, String>stream("lines")
                .flatMapValues(line -> List.of(line.split(" ")))
                .groupBy((key, word) -> word)
                .count(Materialized.as("seen"))
                .toStream()
                .mapValues(count -> count.toString())
                .to("counts");
        new KafkaStreams(builder.build(), settings).start();
    }
}
