"""Uploads a growing metrics.jsonl to Weights & Biases until standard input closes.

A resumed run keeps its id and sends only the steps that the server lacks, so each step appears once.
"""

import json
import select
import sys
import uuid
from itertools import groupby
from pathlib import Path
from typing import Any

import wandb
import yaml


def upload_metrics(metrics_file: Path, project: str, mode: str) -> None:
    directory, id_file = metrics_file.parent, metrics_file.with_name(".wandb-id")
    if not id_file.exists():
        id_file.write_text(uuid.uuid4().hex[:12])
    config = yaml.safe_load((directory / "config.yaml").read_text(encoding="utf-8"))
    options: dict[str, Any] = {"mode": mode, "resume": "allow" if mode == "online" else None}
    options |= {"project": project, "name": directory.resolve().name, "id": id_file.read_text()}
    with wandb.init(dir=directory, config=config, **options) as run, metrics_file.open() as file:
        first_step, partial_line, running = run.step, "", True
        while running:
            running = not select.select([sys.stdin], [], [], 1)[0]
            *lines, partial_line = (partial_line + file.read()).split("\n")
            for step, rows in groupby(map(json.loads, lines), lambda row: row.pop("step")):
                if step >= first_step:
                    values = {f"{r['dictionary']}/{k}": v for r in rows for k, v in r.items() if k != "dictionary"}
                    run.log(values, step)


if __name__ == "__main__":
    try:
        upload_metrics(Path(sys.argv[1]), *sys.argv[2:])
    except Exception as error:
        sys.exit(f"wandb logging stopped; training continues: {error}")
