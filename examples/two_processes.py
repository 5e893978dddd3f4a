"""One fit in two processes, each of which reads only its own rows of a file.

Run with no arguments, it writes the file and starts both on this machine. On a cluster, every
process runs `work` with a bare `jax.distributed.initialize()`.
"""

import socket
import subprocess
import sys

import jax
import numpy as np

import jnmf


def join(address, process):
    jax.config.update("jax_platforms", "cpu")  # two processes cannot share one GPU
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=process,
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=10,
    )


def work():
    X = jnmf.shard(np.load("digits.npy", mmap_mode="r"))
    fit = jnmf.factorize(X, 10)
    own = sum(len(piece.data) for piece in fit.W.addressable_shards)
    print(f"process {jax.process_index()} has {own} of {len(fit.W)} rows of W; the loss is {fit.loss:.1f}")


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"127.0.0.1:{probe.getsockname()[1]}"


if __name__ == "__main__" and len(sys.argv) > 1:
    join(sys.argv[1], int(sys.argv[2]))
    work()
elif __name__ == "__main__":
    from sklearn.datasets import load_digits

    np.save("digits.npy", load_digits().data[:1700])
    address = free_address()
    both = [subprocess.Popen([sys.executable, __file__, address, str(i)]) for i in range(2)]
    if [process.wait() for process in both] != [0, 0]:
        sys.exit("A process failed.")
    print(f"alone, the loss is {jnmf.factorize(np.load('digits.npy'), 10).loss:.1f}")
