-- Smart meters send a reading again when they miss its acknowledgement. Each is counted once.
CREATE PIPELINE meters;

CREATE SOURCE readings (ts TIMESTAMP, meter TEXT, kwh DECIMAL(9, 3)) WITH (event_time = 'ts');

CREATE STREAM once WITH (unique_key = 'meter, ts', unique_for = '7 days') AS
SELECT * FROM readings;

CREATE SUMMARY by_meter WITH (tilt = '1 hour for 90 days, 1 day') AS
SELECT meter, count(*), sum(kwh) FROM once GROUP BY meter;

CREATE STREAM heavy_days AS
SELECT window_start, meter, sum(kwh) AS kwh
FROM tumble(once, ts, INTERVAL '1 day') GROUP BY window_start, meter HAVING sum(kwh) > 50;
