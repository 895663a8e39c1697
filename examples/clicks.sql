-- A row for each visit, which ends after half an hour without a click. A late click can join two visits into one.
CREATE PIPELINE site;

CREATE SOURCE clicks (ts TIMESTAMP, user_id BIGINT, page TEXT) WITH (event_time = 'ts');

CREATE STREAM visits AS
SELECT window_start, user_id, max(ts) AS last_click, count(*) AS clicks, first(page) AS landing_page
FROM session(clicks, ts, INTERVAL '30 minutes') GROUP BY window_start, user_id;
