import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.lang.foreign.MemorySegment;
import java.util.HexFormat;
import java.util.stream.LongStream;
import org.apache.datasketches.count.CountMinSketch;
import org.apache.datasketches.filters.bloomfilter.BloomFilter;
import org.apache.datasketches.filters.bloomfilter.BloomFilterBuilder;
import org.apache.datasketches.hll.HllSketch;
import org.apache.datasketches.hll.HllUnion;
import org.apache.datasketches.tdigest.TDigestDouble;
import org.apache.datasketches.theta.ThetaSetOperation;
import org.apache.datasketches.theta.ThetaSketch;
import org.apache.datasketches.theta.UpdatableThetaSketch;

/**
 * Each line has `long` or `text`, a count, and in hexadecimal an HLL sketch, a theta sketch, a Bloom filter, a Count-Min
 * sketch, an empty one and a t-digest. They are merged with Java's own of the numbers below that count, and it prints
 * what they and the merged ones answer.
 */
public class ReadSketches {
  public static void main(String[] arguments) {
    new BufferedReader(new InputStreamReader(System.in)).lines().map(line -> line.split(" ")).forEach(ReadSketches::merge);
  }

  static void merge(String[] fields) {
    boolean isText = fields[0].equals("text");
    long count = Long.parseLong(fields[1]);
    var theirHll = HllSketch.heapify(HexFormat.of().parseHex(fields[2]));
    var theirTheta = ThetaSketch.heapify(segment(fields[3]));
    var theirBloom = BloomFilter.heapify(segment(fields[4]));
    var theirCounts = CountMinSketch.deserialize(HexFormat.of().parseHex(fields[5]), 9001);
    var theirDigest = TDigestDouble.heapify(segment(fields[7]));

    var hll = new HllUnion(12);
    var theta = UpdatableThetaSketch.builder().build();
    // It has no public constructor.
    var counts = CountMinSketch.deserialize(HexFormat.of().parseHex(fields[6]), 9001);
    var digest = new TDigestDouble((short) 200);
    var bloom = BloomFilterBuilder.createBySize(theirBloom.getCapacity(), theirBloom.getNumHashes(), theirBloom.getSeed());
    for (long number = 0; number < count; number++) {
      if (isText) {
        hll.update(text(number));
        theta.update(text(number));
        counts.update(text(number), 1);
      } else {
        hll.update(number);
        theta.update(number);
        counts.update(number, 1);
      }
      digest.update(number);
    }
    hll.update(theirHll);
    bloom.union(theirBloom);
    counts.merge(theirCounts);
    digest.merge(theirDigest);
    System.out.printf(
        "%.0f %.0f %.0f %.0f %.0f %d %d %.0f %.0f%n",
        theirHll.getEstimate(),
        theirTheta.getEstimate(),
        hll.getEstimate(),
        ThetaSetOperation.builder().buildUnion().union(theta, theirTheta).getEstimate(),
        ThetaSetOperation.builder().buildIntersection().intersect(theta, theirTheta).getEstimate(),
        LongStream.range(0, count).filter(number -> isText ? bloom.query(text(number)) : bloom.query(number)).count(),
        isText ? counts.getEstimate(text(count / 2)) : counts.getEstimate(count / 2),
        count == 0 ? 0 : theirDigest.getQuantile(0.9),
        count == 0 ? 0 : digest.getQuantile(0.5));
  }

  /** From a few bytes to several of the hash's blocks. */
  static String text(long number) {
    return "é".repeat((int) (number % 23)) + number;
  }

  static MemorySegment segment(String hexadecimal) {
    return MemorySegment.ofArray(HexFormat.of().parseHex(hexadecimal));
  }
}
