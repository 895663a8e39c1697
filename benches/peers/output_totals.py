"""Prints `rows,events,cents` for the last value of each key in a stream's topic. Usage: REKAP BROKERS TOPIC"""

import subprocess
import sys

import duckdb


def main(binary: str, brokers: str, topic: str) -> None:
    with open("output.tsv", "w") as output:
        subprocess.run([binary, "consume", topic, "--until-end", "--keys", "--brokers", brokers], stdout=output, check=True)
    totals = duckdb.execute("""
        SET enable_progress_bar = false;
        CREATE TABLE records AS FROM read_csv('output.tsv', delim = '\t', quote = '', header = false, columns = {key: TEXT, value: TEXT});
        SELECT count(*), sum(coalesce((value->>'n')::BIGINT, 1)), (sum((value->>'amount')::DECIMAL(18, 2)) * 100)::BIGINT
        FROM (SELECT arg_max_null(value, rowid) AS value FROM records GROUP BY coalesce(key, rowid::TEXT))
        WHERE value IS NOT NULL""")
    print(",".join(map(str, totals.fetchall()[0])))


if __name__ == "__main__":
    main(*sys.argv[1:])
