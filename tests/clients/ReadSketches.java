import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.util.HexFormat;
import java.util.stream.LongStream;
import org.apache.datasketches.filters.bloomfilter.BloomFilter;
import org.apache.datasketches.filters.bloomfilter.BloomFilterBuilder;
import org.apache.datasketches.hll.HllSketch;
import org.apache.datasketches.hll.Union;
import org.apache.datasketches.memory.Memory;
import org.apache.datasketches.theta.SetOperation;
import org.apache.datasketches.theta.Sketch;
import org.apache.datasketches.theta.UpdateSketch;

/**
 * Each line has `long` or `text`, a count, and an HLL sketch, a theta sketch and a Bloom filter in hexadecimal. They
 * are merged with Java's own of the numbers below that count, and it prints how many are in each and in both.
 */
public class ReadSketches {
  public static void main(String[] arguments) {
    new BufferedReader(new InputStreamReader(System.in)).lines().map(line -> line.split(" ")).forEach(ReadSketches::merge);
  }

  static void merge(String[] fields) {
    boolean isText = fields[0].equals("text");
    long count = Long.parseLong(fields[1]);
    var theirHll = HllSketch.heapify(HexFormat.of().parseHex(fields[2]));
    var theirTheta = Sketch.heapify(Memory.wrap(HexFormat.of().parseHex(fields[3])));
    var theirBloom = BloomFilter.heapify(Memory.wrap(HexFormat.of().parseHex(fields[4])));

    var hll = new Union(12);
    var theta = UpdateSketch.builder().build();
    var bloom = BloomFilterBuilder.createBySize(theirBloom.getCapacity(), theirBloom.getNumHashes(), theirBloom.getSeed());
    for (long number = 0; number < count; number++) {
      if (isText) {
        hll.update("é" + number);
        theta.update("é" + number);
      } else {
        hll.update(number);
        theta.update(number);
      }
    }
    hll.update(theirHll);
    bloom.union(theirBloom);
    System.out.printf(
        "%.0f %.0f %.0f %.0f %.0f %d%n",
        theirHll.getEstimate(),
        theirTheta.getEstimate(),
        hll.getEstimate(),
        SetOperation.builder().buildUnion().union(theta, theirTheta).getEstimate(),
        SetOperation.builder().buildIntersection().intersect(theta, theirTheta).getEstimate(),
        LongStream.range(0, count).filter(number -> isText ? bloom.query("é" + number) : bloom.query(number)).count());
  }
}
