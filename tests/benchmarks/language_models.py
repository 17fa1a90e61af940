"""Quality and generation speed of our int8, int4 and tuned decoders, beside onnxruntime-genai's.

    python tests/benchmarks/language_models.py build MODEL.onnx FEEDS WORK [--only METHOD ...]
    python tests/benchmarks/language_models.py quality MODEL.onnx FEEDS WORK --peer GENAI
    python tests/benchmarks/language_models.py speed MODEL.onnx FEEDS WORK --peer GENAI \
        --peer-python PYTHON
    python tests/benchmarks/language_models.py table MODEL.onnx FEEDS WORK --peer GENAI

MODEL.onnx is a PyTorch export with the inputs input_ids, attention_mask, position_ids and
past_key_values.*. FEEDS has calibration/*.npz and evaluation/*.npz, with different text. GENAI is
the output directory of `python -m onnxruntime_genai.models.builder -p int4 -e cpu`, and PYTHON has
onnxruntime-genai installed. Without --peer, ratios are to the export. Each step stores its results
in WORK, and `build` and `quality` skip the models that they have finished.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime

import fusions
from fusions.calibration.metrics import compute_divergences
from fusions.io import list_data_files

FUSION_PASSES = ["rotary", "attention", "rms-norm"]
# The quantising passes of each model, and its passes that keep every value.
METHOD_PASSES = {
    "int8": (["smooth-quant", "int8"], ["causal-attention"]),
    "int4": (["int4"], ["merge-projections", "attention-cache"]),
    "int4-split": (["int4"], ["merge-projections", "split-query-heads"]),
}
METHODS = (*METHOD_PASSES, "tuned")
TUNING_THREAD_COUNT = 2
THREAD_COUNTS = (1, 2)
METRICS = ("first_token", "decode", "request")


def read_results(path):
    return json.loads(path.read_text()) if path.exists() else {}


def store_result(path, name, value):
    path.write_text(json.dumps(read_results(path) | {name: value}))


def read_feeds(arguments, split):
    return [dict(np.load(path)) for path in sorted(arguments.feeds.glob(f"{split}/*.npz"))]


def write_model(arguments, passes, target, checkpoints):
    model = fusions.load(arguments.model)
    fusions.apply(
        model,
        [*FUSION_PASSES, *passes],
        options={
            "int8": {"budget": arguments.int8_budget},
            "int4": {"budget": arguments.int4_budget},
        },
        calibration=read_feeds(arguments, "calibration"),
        checkpoints=checkpoints,
    )
    fusions.save(model, target)


def tune_model(arguments, target):
    """Fusing first saves a new calibration for each fusion that the search removes."""
    fused, command = arguments.work / "fused.onnx", [sys.executable, "-m", "harness"]
    model = fusions.load(arguments.model)
    fusions.apply(model, FUSION_PASSES)
    fusions.save(model, fused)
    passes = {name for groups in METHOD_PASSES.values() for group in groups for name in group}
    command += ["tune", fused, "-o", target, "--passes", ",".join([*passes, "last-token-logits"])]
    command += ["--scenario", "generate", "--prompt-tokens", "512", "--new-tokens", "64"]
    command += ["--calibration", arguments.feeds / "calibration", "--option", "int8.prefer=speed"]
    command += ["--threads", str(TUNING_THREAD_COUNT)]
    for name in ("int8", "int4"):
        command += ["--option", f"{name}.budget={getattr(arguments, f'{name}_budget')}"]
    command += ["--budget", str(max(arguments.int8_budget, arguments.int4_budget))]
    subprocess.run(command, check=True)


def build_models(arguments):
    """`METHOD-full.onnx` keeps the logits of every position, for the quality step."""
    arguments.work.mkdir(parents=True, exist_ok=True)
    results_path, checkpoints = arguments.work / "build.json", {}
    for method in arguments.only or METHODS:
        if method in read_results(results_path):
            continue
        target, start = arguments.work / f"{method}.onnx", time.monotonic()
        if method == "tuned":
            tune_model(arguments, target)
        else:
            lossy, exact = METHOD_PASSES[method]
            write_model(arguments, lossy, target.with_stem(f"{method}-full"), checkpoints)
            write_model(arguments, [*lossy, "last-token-logits", *exact], target, checkpoints)
        print(f"built {method} in {time.monotonic() - start:.0f} s", flush=True)
        store_result(results_path, method, True)


def list_models(arguments):
    models = {"export": arguments.model}
    if arguments.peer:
        models["genai model"] = arguments.peer / "model.onnx"
    built = read_results(arguments.work / "build.json")
    return models | {name: arguments.work / f"{name}.onnx" for name in METHODS if name in built}


def compute_logits(session, feed):
    """Return `[positions, vocabulary]`, for every position or for the second half of them.

    A model that returns only the last position gets the first half as its prompt, and then each
    following token of `feed`, as in generation.
    """
    input_names = [value.name for value in session.get_inputs()]
    if session.get_outputs()[0].shape[1] != 1:
        return session.run(["logits"], {name: feed[name] for name in input_names})[0][0]
    cache = {name: array for name, array in feed.items() if array.ndim == 4}
    output_names = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
    length, start, rows = feed["input_ids"].shape[1], 0, []
    for end in range(length // 2, length + 1):
        step = {name: feed[name][:, start:end] for name in ("input_ids", "position_ids")}
        step["attention_mask"] = feed["attention_mask"][:, :end]
        logits, *present = session.run(output_names, step | cache)
        cache, start = dict(zip(cache, present, strict=True)), end
        rows.append(logits[0, -1])
    return np.array(rows)


def measure_quality(arguments):
    results_path, feeds = arguments.work / "quality.json", read_feeds(arguments, "evaluation")
    export = onnxruntime.InferenceSession(arguments.model)
    references = [compute_logits(export, feed) for feed in feeds]
    for name, path in list_models(arguments).items():
        if name == "export" or name in read_results(results_path):
            continue
        scored_path = path.with_stem(f"{name}-full") if name in METHOD_PASSES else path
        session, divergences = onnxruntime.InferenceSession(scored_path), []
        for feed, reference in zip(feeds, references, strict=True):
            logits = compute_logits(session, feed)
            divergences.append(compute_divergences(reference[-len(logits) :], logits)[0].mean())
        store_result(results_path, name, float(np.mean(divergences)))


def measure_speed(arguments):
    models = list_models(arguments) | ({"genai runtime": arguments.peer} if arguments.peer else {})
    tokens = np.concatenate([feed["input_ids"][0] for feed in read_feeds(arguments, "evaluation")])
    script = Path(__file__).with_name("generation_timing.py")
    for thread_count in THREAD_COUNTS:
        request = {
            "models": {name: str(path) for name, path in models.items()},
            "tokens": tokens.tolist(),
            "thread_count": thread_count,
            "round_count": arguments.rounds,
        }
        reply = subprocess.check_output([arguments.peer_python, script, json.dumps(request)])
        store_result(arguments.work / "speed.json", str(thread_count), json.loads(reply))


def format_timing(samples, name, metric):
    """Return the median time, and the median and quartiles of the speedup over paired rounds."""
    peer_name = "genai runtime" if metric == "request" else "genai model"
    base_name = peer_name if peer_name in samples else "export"
    base, times = (np.array(samples[key][metric]) for key in (base_name, name))
    ratios, median = base / times, f"{np.median(times):.{int(metric == 'decode')}f}"
    if name == base_name:
        return median
    return "{}, {:.2f}x ({:.2f} to {:.2f})".format(median, *np.quantile(ratios, [0.5, 0.25, 0.75]))


def print_tables(arguments):
    divergences = read_results(arguments.work / "quality.json")
    speeds = read_results(arguments.work / "speed.json")
    print("| Model | KL | MB |\n|---|---|---|")
    for name, path in list_models(arguments).items():
        size = sum(file.stat().st_size for file in {path.resolve(), *list_data_files(path)})
        print(f"| {name} | {divergences.get(name, 0):.4f} | {size / 1e6:.1f} |")
    print("\n| Threads | Model | First token | A token after 1,000 | 512 in, 64 out |")
    print("|---|---|---|---|---|")
    for thread_count, samples in speeds.items():
        for name in samples:
            cells = " | ".join(format_timing(samples, name, metric) for metric in METRICS)
            print(f"| {thread_count} | {name} | {cells} |")


if __name__ == "__main__":
    steps = {
        "build": build_models,
        "quality": measure_quality,
        "speed": measure_speed,
        "table": print_tables,
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("step", choices=steps)
    for argument_name in ("model", "feeds", "work"):
        parser.add_argument(argument_name, type=Path)
    parser.add_argument("--only", nargs="+", choices=METHODS)
    parser.add_argument("--int8-budget", type=float, default=0.04)
    parser.add_argument("--int4-budget", type=float, default=0.2)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--rounds", type=int, default=7)
    parsed = parser.parse_args()
    steps[parsed.step](parsed)
