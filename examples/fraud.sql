-- Three failed payments and then a large one within ten minutes, with the card's owner at that time.
CREATE PIPELINE fraud;

CREATE SOURCE payments (ts TIMESTAMP, card TEXT, amount DECIMAL(12, 2), status TEXT) WITH (event_time = 'ts');

CREATE TABLE cards (card TEXT, owner TEXT, since TIMESTAMP) WITH (key = 'card', event_time = 'since');

CREATE STREAM suspects AS
SELECT * FROM payments MATCH_RECOGNIZE (
  PARTITION BY card ORDER BY ts
  MEASURES large.ts AS ts, large.amount AS amount, FIRST(failed.ts) AS began, count(failed.*) AS failures
  PATTERN (failed{3,} large) WITHIN INTERVAL '10 minutes'
  DEFINE failed AS status = 'failed', large AS status = 'paid' AND amount > 500
);

CREATE STREAM alerts WITH (key = 'card') AS
SELECT s.ts, s.card, s.amount, s.failures, c.owner FROM suspects s LEFT JOIN cards c ON s.card = c.card;
