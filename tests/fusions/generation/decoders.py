"""A small causal language model with a KV cache and a tied embedding table, and feeds for it."""

import numpy as np

from harness.demo.model_builder import ModelBuilder

VOCABULARY_SIZE, WIDTH, HEAD_COUNT, HEAD_SIZE = 96, 32, 2, 16


def build_decoder(opset=17, vocabulary_size=VOCABULARY_SIZE):
    builder = ModelBuilder(opset=opset)
    op = builder.op
    ids = builder.add_input("input_ids", np.int64, ["batch", "seq"])
    mask = builder.add_input("attention_mask", np.int64, ["batch", "total"])
    table = builder.add_constant(builder.sample_normal(vocabulary_size, WIDTH, std=0.4))
    hidden = op("Gather", table, ids, name="embedding")
    attended, caches = _add_attention(builder, add_rms_norm(builder, hidden), ids, mask)
    hidden = op("Add", hidden, attended)
    inner = op("Relu", builder.add_linear(add_rms_norm(builder, hidden), WIDTH, 3 * WIDTH, "up"))
    hidden = op("Add", hidden, builder.add_linear(inner, 3 * WIDTH, WIDTH, "down"))
    logits = op("MatMul", add_rms_norm(builder, hidden), op("Transpose", table), name="head")
    return builder.build_model(logits=logits, **caches)


def add_rms_norm(builder, source):
    op = builder.op
    mean = op("ReduceMean", op("Pow", source, np.float32(2)), axes=[-1])
    inverse = op("Reciprocal", op("Sqrt", op("Add", mean, np.float32(1e-5))))
    return op("Mul", 1 + builder.sample_normal(WIDTH, std=0.3), op("Mul", source, inverse))


def _add_attention(builder, source, ids, mask):
    op = builder.op

    def add_projection(name):
        projection = builder.add_linear(source, WIDTH, WIDTH, name)
        heads = op("Reshape", projection, np.array([0, 0, HEAD_COUNT, HEAD_SIZE]))
        return op("Transpose", heads, perm=[0, 2, 1, 3])

    def extend_cache(name):
        past = builder.add_input(
            f"past_{name}", np.float32, ["batch", HEAD_COUNT, "past", HEAD_SIZE]
        )
        return op("Concat", past, add_projection(name), axis=2)

    query, key, value = add_projection("query"), extend_cache("key"), extend_cache("value")
    total, length = (op("Gather", op("Shape", tensor), np.int64(1)) for tensor in (mask, ids))
    query_indices = op("Range", op("Sub", total, length), total, np.int64(1))
    key_indices = op("Range", np.int64(0), total, np.int64(1))
    is_earlier = op("LessOrEqual", key_indices, op("Unsqueeze", query_indices, np.array([1])))
    is_token = op("Cast", op("Unsqueeze", mask, np.array([1, 2])), to=9)
    bias = op("Where", op("And", is_earlier, is_token), np.float32(0), np.finfo(np.float32).min)
    scores = op("MatMul", query, op("Transpose", key, perm=[0, 1, 3, 2]))
    scores = op("Add", op("Mul", scores, np.float32(HEAD_SIZE**-0.5)), bias)
    mixed = op("Transpose", op("MatMul", op("Softmax", scores), value), perm=[0, 2, 1, 3])
    result = builder.add_linear(
        op("Reshape", mixed, np.array([0, 0, WIDTH])), WIDTH, WIDTH, "output"
    )
    return result, {"present_key": key, "present_value": value}


def make_feed(length, past_length=0, batch_size=2, seed=0):
    rng = np.random.default_rng(seed)
    cache_shape = (batch_size, HEAD_COUNT, past_length, HEAD_SIZE)
    return {
        "input_ids": rng.integers(0, VOCABULARY_SIZE, (batch_size, length)),
        "attention_mask": np.ones((batch_size, past_length + length), np.int64),
        "past_key": rng.standard_normal(cache_shape, np.float32),
        "past_value": rng.standard_normal(cache_shape, np.float32),
    }


def make_calibration_feeds():
    return [make_feed(32, seed=seed) for seed in range(1, 6)]
