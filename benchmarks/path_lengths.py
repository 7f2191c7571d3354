"""Times `gradflow` on CIFAR-10 with and without --paths, each with a cold compilation cache.

python -m benchmarks.path_lengths CIFAR_DIR DEPTH IMAGE_COUNT
"""

import os
import subprocess
import sys
import tempfile
import time


def main(data_directory: str, depth: str, image_count: str) -> None:
    for flags in [], ["--paths"]:
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-m", "resnets.main", "gradflow", "--config=cifar_preact"]
            command += [f"--config.data.dir={data_directory}", f"--config.model.depth={depth}"]
            command += [f"--images={image_count}", f"--out={directory}/flow", *flags]
            environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": f"{directory}/cache"}
            start = time.perf_counter()
            _, status, usage = os.wait4(subprocess.Popen(command, env=environment).pid, 0)
            seconds, gigabytes = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
        if status:
            sys.exit(f"gradflow ended with wait status {status}.")
        print(f"{' '.join(['gradflow', *flags])}: {seconds:.1f} s, {gigabytes:.1f} GB\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
