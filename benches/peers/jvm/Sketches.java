import java.util.Arrays;
import java.util.Random;
import java.util.function.ObjIntConsumer;
import java.util.function.Supplier;
import java.util.stream.Stream;
import org.apache.datasketches.filters.bloomfilter.BloomFilterBuilder;
import org.apache.datasketches.frequencies.ItemsSketch;
import org.apache.datasketches.hll.HllSketch;
import org.apache.datasketches.hll.TgtHllType;
import org.apache.datasketches.kll.KllDoublesSketch;
import org.apache.datasketches.theta.UpdateSketch;

/** What an update costs in DataSketches' Java library, on the values and cells of `fold` in micro.rs. */
public class Sketches {
  static final int ROWS = 1024 * 2048, CELLS = 100, RUNS = 15;
  static final Random RANDOM = new Random(1);
  static final int[] CELL_OF = RANDOM.ints(ROWS, 0, CELLS).toArray();

  static <S> void time(String name, Supplier<S> empty, ObjIntConsumer<S> update) {
    var times = new double[RUNS];
    for (int run = 0; run < RUNS; run++) {
      long started = System.nanoTime();
      var cells = Stream.generate(empty).limit(CELLS).toList();
      for (int row = 0; row < ROWS; row++) update.accept(cells.get(CELL_OF[row]), row);
      times[run] = (System.nanoTime() - started) / (double) ROWS;
    }
    Arrays.sort(times);
    System.out.printf("Java's %s: %.1f ns an update%n", name, times[RUNS / 2]);
  }

  /** Takes one sketch's name, so that the compiler sees no other. */
  public static void main(String[] arguments) {
    long[] ids = RANDOM.longs(ROWS, 0, 1_000_000).toArray();
    double[] skewed = RANDOM.doubles(ROWS).map(chance -> Math.pow(50_000, chance)).toArray();
    String[] products = Arrays.stream(skewed).mapToObj(number -> "sku-" + (int) number).toArray(String[]::new);
    String name = arguments[0];
    switch (name) {
      case "hll" -> time(name, () -> new HllSketch(12, TgtHllType.HLL_8), (own, row) -> own.update(ids[row]));
      case "theta" -> time(name, () -> UpdateSketch.builder().build(), (own, row) -> own.update(ids[row]));
      case "bloom" -> time(name, () -> BloomFilterBuilder.createBySize(1 << 17, 7), (own, row) -> own.update(ids[row]));
      case "kll" -> time(name, KllDoublesSketch::newHeapInstance, (own, row) -> own.update(skewed[row]));
      case "items" -> time(name, () -> new ItemsSketch<String>(512), (own, row) -> own.update(products[row]));
      default -> throw new IllegalArgumentException(name);
    }
  }
}
