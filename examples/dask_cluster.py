"""Runs a single-input model in batches on a local Dask cluster, and gathers its first output.

    python dask_cluster.py model.onnx x.npy y.npy

Tensors are transferred to and from the workers as pickles with out-of-band buffers.
"""

import argparse
import functools

import dlferry
import numpy as np
from distributed import Client, LocalCluster


@functools.cache
def get_session(path: str) -> dlferry.Session:
    """Returns this worker's cached session for `path`. Sessions cannot be pickled."""
    return dlferry.Session(path, threads=1)


def run_batch(rows: dlferry.Tensor, path: str) -> dlferry.Tensor:
    session = get_session(path)
    result: dlferry.Tensor = session.run(None, {session.inputs[0].name: rows})[0]
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "input", "output":
        parser.add_argument(name)
    parser.add_argument("--batch", type=int, default=64, help="rows per run")
    parser.add_argument("--workers", type=int, default=2)
    arguments = parser.parse_args()

    x = dlferry.load_tensor(arguments.input)
    starts = range(0, max(len(x), 1), arguments.batch)
    batches = [x[start : start + arguments.batch] for start in starts]
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with LocalCluster(n_workers=arguments.workers, **options) as cluster, Client(cluster) as client:
        futures = client.map(run_batch, client.scatter(batches, hash=False), path=arguments.model)
        dlferry.save_tensor(np.concatenate(client.gather(futures)), arguments.output)


if __name__ == "__main__":
    main()
