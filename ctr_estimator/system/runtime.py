"""Set up the process before TensorFlow is imported."""

import importlib.metadata
import logging
import os
import sys
import threading
import warnings
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

from ctr_estimator.system import container
from feature_builder.errors import InputError

# ONNX Runtime's official builds report their use to Microsoft, unless told not to before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")


# TensorFlow and OpenMP count the host's cores. Arrow and BLAS go by OpenMP's variable too.
_TENSORFLOW_POOLS = ("TF_NUM_INTRAOP_THREADS", "TF_NUM_INTEROP_THREADS")
_OTHER_POOLS = "OMP_NUM_THREADS"


def default_threads() -> int:
    return min(container.cpus(), 16)


def follow_cpu_quota() -> None:
    """Size the thread pools of the libraries that have yet to load, unless the user has."""
    for name in (*_TENSORFLOW_POOLS, _OTHER_POOLS):
        os.environ.setdefault(name, str(container.cpus()))


def limit_threads(threads: int | None) -> None:
    if threads:
        os.environ["TF_NUM_INTRAOP_THREADS"] = os.environ[_OTHER_POOLS] = str(threads)


def leave_out_onednn() -> None:
    """It speeds up matrix products, but takes 0.1 s to search each new graph for them."""
    if "tensorflow" not in sys.modules:
        os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "0")
        # Freed tensors are then still reused, as under oneDNN, and with no cap of 64 GB.
        os.environ.setdefault("TF_CPU_ALLOCATOR_USE_BFC", "1")
        os.environ.setdefault("TF_CPU_BFC_MEM_LIMIT_IN_MB", str(1 << 24))


@contextmanager
def in_callers_process() -> Iterator[None]:
    """Keep one call quiet and within the CPU quota, and then undo what can be undone.

    TensorFlow sizes its pools when it first runs, and has no way to change them later.
    """
    import pyarrow as pa
    from threadpoolctl import threadpool_limits

    with quietly(), ExitStack() as undo:
        # They are set if the caller has chosen, and while another call is under way.
        if any(container.cpu_quotas()) and os.environ.keys().isdisjoint(_TENSORFLOW_POOLS):
            threads = min(container.cpus(), pa.cpu_count())
            for name in _TENSORFLOW_POOLS:
                os.environ[name] = str(container.cpus())
                undo.callback(os.environ.pop, name, None)
            undo.callback(pa.set_cpu_count, pa.cpu_count())
            pa.set_cpu_count(threads)
            undo.enter_context(threadpool_limits(threads))
        yield


@contextmanager
def without_tf_config() -> Iterator[None]:
    """Hide the variable from which every `RunConfig` would take a cluster."""
    hidden = os.environ.pop("TF_CONFIG", None)
    try:
        yield
    finally:
        if hidden is not None:
            os.environ["TF_CONFIG"] = hidden


def check_tensorflow() -> None:
    """Refuse a TensorFlow that has no Estimator."""
    version = importlib.metadata.version("tensorflow")
    if not version.startswith("2.15."):
        raise InputError(
            f"TensorFlow {version} is installed, but tf.estimator ended with 2.15. On Python 3.11, "
            'run: pip install "tensorflow==2.15.1" "tensorflow-estimator==2.15.0"'
        )


@contextmanager
def importing_tensorflow() -> Iterator[None]:
    """Import it on another thread, while the block does work that needs little of Python.

    However the block ends, it waits for the import, so that no later one meets half a module.
    """
    with ThreadPoolExecutor(1) as pool:
        if "tensorflow" not in sys.modules:
            pool.submit(importlib.import_module, "tensorflow")  # the next import repeats an error
        yield


def configure(verbose: bool = False) -> None:
    """Set up a process that is ours alone."""
    check_tensorflow()
    logging.getLogger("tensorflow").setLevel(logging.INFO if verbose else logging.CRITICAL)
    if not verbose:
        os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
        warnings.filterwarnings("ignore", module=r"(tensorflow|keras|tensorboard|google)\w*(\.|$)")


@contextmanager
def quietly() -> Iterator[None]:
    """Silence TensorFlow for one call in someone else's process, and leave its logger as it was."""
    logger, thread = logging.getLogger("tensorflow"), threading.get_ident()

    def is_of_another_thread(record: logging.LogRecord) -> bool:
        return record.thread != thread

    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")  # too late, if the caller has imported it
    logger.addFilter(is_of_another_thread)
    try:
        yield
    finally:
        logger.removeFilter(is_of_another_thread)
