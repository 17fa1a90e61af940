"""Speed of the default passes over stock onnxruntime, at a short and a long shape.

    python tests/benchmarks/default_passes.py MODEL.onnx... [--seconds 3]

Both models run on one thread of one process, in alternation. Each line has the median speedup of
the pairs, with its 95% interval. Decoders are also timed on one token after a cache of each length.
"""

import argparse
import os
import tempfile
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument
from scipy import stats

import fusions
from fusions.inputs import choose_shapes, generate_feed, infer_signature

SHORT_LENGTH, LONG_LENGTH, LONG_CACHE_LENGTH, SOURCE_LENGTH = 8, 256, 1000, 1500
MIN_PAIR_COUNT = 8


def list_sizes(signature):
    """Return the sizes to time, by axis kind, limited to the kinds that the model has."""
    max_length = (signature.max_positions or np.inf) - 1
    sizes = [{"seq": min(length, max_length), "past": 0} for length in (SHORT_LENGTH, LONG_LENGTH)]
    if signature.filter_by_role("cache"):
        lengths = (SHORT_LENGTH, min(LONG_CACHE_LENGTH, max_length))
        sizes += [{"seq": 1, "past": length, "source": SOURCE_LENGTH} for length in lengths]
    kinds = set(signature.axis_kinds.values())
    return [{kind: size for kind, size in row.items() if kind in kinds} for row in sizes]


def create_session(path):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def time_inference(session, feed):
    start = time.thread_time()
    session.run(None, feed)
    return time.thread_time() - start


def measure_speedups(sessions, feed, seconds):
    speedups, deadline = [], time.monotonic() + seconds
    while len(speedups) <= MIN_PAIR_COUNT or time.monotonic() < deadline:
        stock_s, fused_s = (time_inference(session, feed) for session in sessions)
        speedups.append(stock_s / fused_s)
    return speedups[1:]  # less the warm-up


def print_speedups(path, seconds):
    model = fusions.load(path)
    signature = infer_signature(model)
    fusions.apply(model)
    with tempfile.TemporaryDirectory() as directory:
        fusions.save(model, fused_path := Path(directory, "fused.onnx"))
        sessions = [create_session(path), create_session(fused_path)]
        for sizes in list_sizes(signature):
            feed = generate_feed(signature, choose_shapes(signature, sizes))
            try:
                sessions[0].run(None, feed)
            except Fail, InvalidArgument:
                print(f"{path} {sizes} skipped: the original rejects these sizes", flush=True)
                continue
            speedups = measure_speedups(sessions, feed, seconds)
            low, high = stats.quantile_test(speedups).confidence_interval()
            print(f"{path} {sizes} {np.median(speedups):.3f} ({low:.3f} to {high:.3f})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--seconds", type=float, default=3, help="for each model and shape")
    arguments = parser.parse_args()
    for model_path in arguments.models:
        print_speedups(model_path, arguments.seconds)
