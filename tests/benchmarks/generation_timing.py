"""Time token generation for several models in alternation. `language_models.py` runs this.

It runs in the Python that has onnxruntime-genai, so it imports nothing from this project. The one
argument is a JSON request, and the samples go to standard output as JSON, in milliseconds.
"""

import json
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime

PROMPT_LENGTH, NEW_TOKEN_COUNT = 512, 64
LONG_CONTEXT, DECODE_ROUND_COUNT, STEP_COUNT = 960, 15, 3  # up to 1,024 tokens in all
SPIN_DOWN_S = 0.1  # until the previous model's threads stop spinning


class SessionGenerator:
    """Greedy generation in plain onnxruntime, which passes each new cache back as an input."""

    def __init__(self, path: str, thread_count: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count, 3
        self._session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
        inputs = self._session.get_inputs()
        self._input_names = [value.name for value in inputs]
        self._outputs = ["logits"]
        self._empty_cache = {}
        for value in (value for value in inputs if len(value.shape) == 4):
            head_size = value.shape[3] if isinstance(value.shape[3], int) else read_head_size(path)
            self._empty_cache[value.name] = np.zeros((1, value.shape[1], 0, head_size), np.float32)
            self._outputs.append(value.name.replace("past_key_values", "present"))

    def process_prompt(self, prompt: np.ndarray) -> None:
        self._state = prompt[None], 0, self._empty_cache
        self.generate_token()

    def generate_token(self) -> None:
        tokens, past_length, cache = self._state
        length = past_length + tokens.shape[1]
        feed = cache | {
            "input_ids": tokens,
            "attention_mask": np.ones((1, length), np.int64),
            "position_ids": np.arange(past_length, length)[None],
        }
        feed = {name: feed[name] for name in self._input_names}
        logits, *present = self._session.run(self._outputs, feed)
        self._state = logits[:, -1:].argmax(-1), length, dict(zip(cache, present, strict=True))


class GenaiGenerator:
    """Greedy generation in onnxruntime-genai's runtime, which extends its cache in place."""

    def __init__(self, directory: str, thread_count: int) -> None:
        import onnxruntime_genai

        self._genai = onnxruntime_genai
        config = onnxruntime_genai.Config(directory)
        options = {"session_options": {"intra_op_num_threads": thread_count}}
        config.overlay(json.dumps({"model": {"decoder": options}}))
        self._model = onnxruntime_genai.Model(config)

    def process_prompt(self, prompt: np.ndarray) -> None:
        length = len(prompt) + NEW_TOKEN_COUNT
        parameters = self._genai.GeneratorParams(self._model)
        parameters.set_search_options(min_length=length, max_length=length)
        self._generator = self._genai.Generator(self._model, parameters)
        self._generator.append_tokens(prompt)
        self.generate_token()

    def generate_token(self) -> None:
        self._generator.generate_next_token()


def read_head_size(model_path: str) -> int:
    config = json.loads(Path(model_path).with_name("genai_config.json").read_text())
    return config["model"]["decoder"]["head_size"]


type Generator = SessionGenerator | GenaiGenerator


def time_steps(generator: Generator, step_count: int) -> float:
    start = time.perf_counter()
    for _ in range(step_count):
        generator.generate_token()
    return (time.perf_counter() - start) * 1e3


def time_request(generator: Generator, prompt: np.ndarray) -> dict[str, float]:
    start = time.perf_counter()
    generator.process_prompt(prompt)
    first_token_ms = (time.perf_counter() - start) * 1e3
    request_ms = first_token_ms + time_steps(generator, NEW_TOKEN_COUNT - 1)
    return {"first_token": first_token_ms, "request": request_ms}


def time_decoding(generator: Generator) -> dict[str, float]:
    generator.generate_token()  # refills the CPU caches
    return {"decode": time_steps(generator, STEP_COUNT) / STEP_COUNT}


def main() -> None:
    request = json.loads(sys.argv[1])
    context = np.array(request["tokens"][:LONG_CONTEXT])
    generators = {
        name: (GenaiGenerator if Path(path).is_dir() else SessionGenerator)(
            path, request["thread_count"]
        )
        for name, path in request["models"].items()
    }
    samples = {name: defaultdict(list) for name in generators}

    def time_rounds(round_count: int, measure: Callable[[Generator], dict[str, float]]) -> None:
        for round_index in range(round_count):
            for name in list(generators)[:: -1 if round_index % 2 else 1]:
                time.sleep(SPIN_DOWN_S)
                for metric, time_ms in measure(generators[name]).items():
                    samples[name][metric].append(time_ms)

    # The long context comes first, so it is also the warm-up of the requests.
    for generator in generators.values():
        generator.process_prompt(context)
        time_steps(generator, STEP_COUNT)
    time_rounds(DECODE_ROUND_COUNT, time_decoding)
    time_rounds(request["round_count"], partial(time_request, prompt=context[:PROMPT_LENGTH]))
    print(json.dumps(samples))


if __name__ == "__main__":
    main()
