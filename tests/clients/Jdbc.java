import java.math.BigDecimal;
import java.sql.Connection;
import java.sql.DriverManager;
import java.sql.PreparedStatement;
import java.sql.ResultSet;
import java.sql.SQLException;
import java.sql.Timestamp;
import java.time.Instant;

/** Uses a worker as a JDBC program would, and prints what it gets. */
final class Jdbc {
  private Jdbc() {}

  private static void print(ResultSet rows, String... columns) throws SQLException {
    while (rows.next()) {
      StringBuilder line = new StringBuilder();
      for (String column : columns) {
        line.append(rows.getString(column)).append(' ');
      }
      System.out.println(line.toString().trim());
    }
  }

  public static void main(String[] arguments) throws SQLException {
    try (Connection connection = DriverManager.getConnection(arguments[0], "anyone", arguments[1])) {
      connection.setAutoCommit(false);
      connection.setReadOnly(true);
      print(connection.getMetaData().getTables(null, "public", "%", new String[] {"TABLE"}), "TABLE_NAME");
      print(connection.getMetaData().getColumns(null, "public", "by_city", "%"), "COLUMN_NAME", "TYPE_NAME");
      PreparedStatement statement = connection.prepareStatement(
          "SELECT count(*) AS n, sum(amount) AS total, min(date_trunc('day', ts)) AS day FROM sales "
              + "WHERE city = ? AND ts >= ? HAVING sum(amount) > ? LIMIT ?");
      statement.setFetchSize(1);
      // The driver goes over to a named statement and binary values after five runs.
      for (int run = 0; run < 8; run++) {
        statement.setString(1, "Oslo");
        statement.setTimestamp(2, Timestamp.from(Instant.parse("2024-03-02T00:00:00Z")));
        statement.setBigDecimal(3, new BigDecimal("0.05"));
        statement.setInt(4, 10);
        ResultSet rows = statement.executeQuery();
        rows.next();
        System.out.println(rows.getLong(1) + " " + rows.getBigDecimal(2) + " " + rows.getTimestamp(3).toInstant());
      }
      connection.commit();
      System.out.println(connection.isValid(5) + " " + connection.getSchema() + " " + connection.getTransactionIsolation());
    }
  }
}
