"""Checks the dashboards against Grafana's Foundation SDK: whatever its models do not know is lost on a round trip."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path

from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard


def losses(written: object, kept: object, path: str) -> Iterator[str]:
    if isinstance(written, dict) and isinstance(kept, dict):
        for key, value in written.items():
            yield from losses(value, kept.get(key), f"{path}.{key}")
    elif isinstance(written, list) and isinstance(kept, list) and len(written) == len(kept):
        for index, pair in enumerate(zip(written, kept)):
            yield from losses(*pair, f"{path}[{index}]")
    elif written != kept:
        yield path


def main() -> None:
    register_default_plugins()
    paths = sorted((Path(__file__).parent / "dashboards").glob("*.json"))
    lost: list[str] = []
    for path in paths:
        written = json.loads(path.read_text())
        lost += losses(written, json.loads(JSONEncoder().encode(Dashboard.from_json(written))), path.name)
    if lost or not paths:
        sys.exit("Grafana's models do not know:\n" + "\n".join(lost))
    print(f"{len(paths)} dashboards fit Grafana's models")


if __name__ == "__main__":
    main()
