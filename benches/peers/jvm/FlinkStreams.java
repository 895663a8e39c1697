import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.time.Duration;
import java.time.Instant;
import org.apache.flink.api.common.functions.AggregateFunction;
import org.apache.flink.api.common.typeinfo.Types;
import org.apache.flink.configuration.Configuration;
import org.apache.flink.connector.base.DeliveryGuarantee;
import org.apache.flink.connector.kafka.sink.KafkaRecordSerializationSchema;
import org.apache.flink.connector.kafka.sink.KafkaSink;
import org.apache.flink.streaming.api.datastream.DataStream;
import org.apache.flink.streaming.api.datastream.KeyedStream;
import org.apache.flink.streaming.api.environment.StreamExecutionEnvironment;
import org.apache.flink.streaming.api.functions.windowing.ProcessWindowFunction;
import org.apache.flink.streaming.api.windowing.assigners.EventTimeSessionWindows;
import org.apache.flink.streaming.api.windowing.assigners.SlidingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.assigners.TumblingEventTimeWindows;
import org.apache.flink.streaming.api.windowing.assigners.WindowAssigner;
import org.apache.flink.streaming.api.windowing.windows.TimeWindow;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.producer.ProducerRecord;

/** Flink's DataStream API from Kafka to Kafka, exactly once, with state on the heap and a checkpoint every second. */
public class FlinkStreams {
  static StreamExecutionEnvironment environment() {
    var config = new Configuration();
    config.setString("execution.checkpointing.interval", "1s");
    config.setString("execution.checkpointing.dir", Path.of("checkpoints").toAbsolutePath().toUri().toString());
    var env = FlinkCode.environment();
    env.configure(config);
    return env;
  }

  /** It gives each row's key, a tab, and its value. */
  static class Write<K> extends ProcessWindowFunction<Tally, String, K, TimeWindow> {
    public void process(K group, Context context, Iterable<Tally> cells, Collector<String> out) {
      var cell = cells.iterator().next();
      var key = "{\"window_start\":\"" + Instant.ofEpochMilli(context.window().getStart()) + "\",\"group\":\"" + group + "\"";
      out.collect(key + "}\t" + key + ",\"n\":" + cell.count + ",\"amount\":" + cell.cents / 100.0 + "}");
    }
  }

  static class Totals implements AggregateFunction<Sale, Tally, Tally> {
    public Tally createAccumulator() {
      return new Tally();
    }

    public Tally add(Sale sale, Tally cell) {
      cell.count++;
      cell.cents += sale.cents;
      return cell;
    }

    public Tally getResult(Tally cell) {
      return cell;
    }

    public Tally merge(Tally a, Tally b) {
      a.count += b.count;
      a.cents += b.cents;
      return a;
    }
  }

  static <K> DataStream<String> windows(KeyedStream<Sale, K> sales, WindowAssigner<Object, TimeWindow> window) {
    var cell = Types.POJO(Tally.class);
    return sales.window(window).aggregate(new Totals(), new Write<K>(), cell, cell, Types.STRING);
  }

  public static class Tally {
    public long count, cents;
  }

  /** Without the event's time, for which the broker would delete the record. */
  record Records(String topic) implements KafkaRecordSerializationSchema<String> {
    public ProducerRecord<byte[], byte[]> serialize(String row, KafkaSinkContext context, Long time) {
      int tab = row.indexOf('\t');
      var key = tab < 0 ? null : row.substring(0, tab).getBytes(StandardCharsets.UTF_8);
      return new ProducerRecord<>(topic, key, row.substring(tab + 1).getBytes(StandardCharsets.UTF_8));
    }
  }

  public static void main(String[] args) throws Exception {
    var job = Job.of(args);
    var env = environment();
    var sales = FlinkCode.sales(env, job, Duration.ofSeconds(5));
    var minute = Duration.ofMinutes(1);
    DataStream<String> rows =
        switch (args[6]) {
          case "filter" -> sales.filter(s -> s.cents > 16200).map(s ->
              "{\"ts\":\"" + Instant.ofEpochMilli(s.millis) + "\",\"city\":\"" + s.city + "\",\"amount\":" + s.cents / 100.0 + "}");
          case "tumble" -> windows(sales.keyBy(s -> s.city, Types.STRING), TumblingEventTimeWindows.of(minute));
          case "hop" -> windows(sales.keyBy(s -> s.city, Types.STRING), SlidingEventTimeWindows.of(minute.multipliedBy(10), minute));
          default -> windows(sales.keyBy(s -> s.user, Types.LONG), EventTimeSessionWindows.withGap(minute.multipliedBy(30)));
        };
    rows.sinkTo(
        KafkaSink.<String>builder()
            .setBootstrapServers(job.brokers())
            .setRecordSerializer(new Records(args[7]))
            .setDeliveryGuarantee(DeliveryGuarantee.EXACTLY_ONCE)
            .setTransactionalIdPrefix(args[7])
            .setProperty("transaction.timeout.ms", "600000")
            .setProperty("batch.size", "131072")
            .setProperty("register.producer.metrics", "false")
            .build());
    env.execute();
    Job.finish();
  }
}
