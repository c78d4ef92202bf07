"""Time attribution graphs against circuit-tracer, with the same dictionary, prompt and node count.

python -m benchmarks.graphs --clt DICTIONARY [--wcc DICTIONARY] --peers .peers/bin/python
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import dictlearn
from dictlearn.interop.conversion import export_dictionary
from dictlearn.interop.layers import get_lens_model_name
from dictlearn.tables import format_table
from dictlearn.text.corpus import open_corpus


def run_worker(python: str, **settings: Any) -> dict[str, float]:
    """Run graph_worker.py with the interpreter `python`. Return its time in seconds and its peak memory in GB."""
    command = [python, str(Path(__file__).with_name("graph_worker.py")), json.dumps(settings)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clt", required=True, help="a cross-layer transcoder on every block")
    parser.add_argument("--wcc", help="a weakly causal crosscoder of the same model")
    parser.add_argument("--peers", default=".peers/bin/python")
    parser.add_argument("--tokens", type=int, nargs="+", default=[16, 200])
    parser.add_argument("--nodes", type=int, default=1000)
    parser.add_argument("--batches", type=int, nargs="*", default=[1, 2, 4], help="circuit-tracer's batch sizes")
    parser.add_argument("--seconds", type=float, default=10, help="stop repeating a contender after this time")
    args = parser.parse_args()

    features = dictlearn.Features(args.clt)
    ids = features.token_ids(str(next(iter(open_corpus("builtin:pydoc")))) * 20)
    rows = []
    with TemporaryDirectory() as directory:
        export_dictionary(features.dictionary, "circuit-tracer", directory)
        for token_count in args.tokens:
            common = {"ids": ids[:token_count], "nodes": args.nodes, "seconds": args.seconds}
            for kind, path in ("clt", args.clt), ("wcc", args.wcc):
                if path:
                    rows.append(
                        {
                            "tokens": token_count,
                            "tool": f"dictlearn, {kind}",
                            **run_worker(sys.executable, dictionary=path, **common),
                        }
                    )
            for batch in args.batches:
                metrics = run_worker(
                    args.peers, dictionary=directory, model=get_lens_model_name(features.spec), batch=batch, **common
                )
                rows.append({"tokens": token_count, "tool": f"circuit-tracer, batch {batch}", **metrics})
    print(format_table(rows))


if __name__ == "__main__":
    main()
