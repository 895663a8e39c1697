-- An alert when a reading is more than three standard deviations from the mean of its hour of the day, over four weeks.
CREATE PIPELINE watch;

CREATE SOURCE series (timestamp TIMESTAMP, value DOUBLE) WITH (event_time = 'timestamp');

CREATE STREAM anomalies AS
SELECT max(timestamp) AS at, last(value) AS value, avg(value) AS usual
FROM hop(series, timestamp, INTERVAL '1 day', INTERVAL '28 days')
GROUP BY window_end, extract(hour FROM timestamp)
HAVING max(timestamp) >= window_end - INTERVAL '1 day' AND count(*) >= 20
   AND abs(last(value) - avg(value)) > 3 * stddev(value);
