-- The pipeline of `rekap demo`.
CREATE PIPELINE shop;

CREATE SOURCE sales (
  ts TIMESTAMP, city TEXT, product TEXT, user_id BIGINT, amount DECIMAL(12, 2), latency_ms DOUBLE
) WITH (topic = 'sales', format = 'json', event_time = 'ts');

CREATE SUMMARY by_city WITH (tilt = '1 minute for 1 day, 1 hour for 90 days, 1 day') AS
SELECT city, count(*) AS orders, sum(amount) AS revenue, approx_distinct(user_id) AS buyers,
       approx_quantile(latency_ms, 0.99) AS p99, approx_top_k(product, 10) AS best_sellers
FROM sales GROUP BY city;

CREATE SAMPLE anything ON sales (city, product, amount, latency_ms) WITH (size = 500, tilt = '1 day');

CREATE METRIC shop_revenue_today AS
SELECT city, sum(amount) AS value FROM sales WHERE ts >= date_trunc('day', now()) GROUP BY city;

CREATE METRIC shop_buyers_today AS
SELECT approx_distinct(user_id) AS value FROM sales WHERE ts >= date_trunc('day', now());

CREATE METRIC shop_latency_p99_seconds AS
SELECT city, approx_quantile(latency_ms, 0.99) / 1000 AS value FROM sales
WHERE ts >= date_trunc('minute', now()) - INTERVAL '1 hour' GROUP BY city;
