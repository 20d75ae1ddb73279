"""The command line: the only part that prints or exits."""

import gc
import os
import signal
import sys
import threading
from typing import NoReturn

from tqdm import tqdm


def main(may_be_launched: bool = False) -> NoReturn:
    """Only `python -m porting` joins a launcher's processes, since a training job's children inherit its variables."""
    # Importing torch and transformers makes a million objects. Collecting them, and tearing them down, takes a second.
    gc.set_threshold(2_000_000)
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # numpy would start threads that spin, and we never use
    os.environ.setdefault("HF_DEACTIVATE_ASYNC_LOAD", "1")  # the load check reads no values, so threads only contend
    tqdm.set_lock(threading.RLock())  # its own is a named semaphore, which our quick exit would leave behind
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    from porting.cli.commands import run

    status = run(sys.argv[1:], launched=may_be_launched and int(os.environ.get("WORLD_SIZE", "1")) > 1)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)
