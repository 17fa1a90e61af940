"""The pass registry: lookup by name, selection and execution order."""

from collections.abc import Iterable, Mapping
from graphlib import CycleError, TopologicalSorter
from pkgutil import resolve_name
from typing import Any

from fusions.errors import InputError, make_unknown_name_error, wrap_pass_errors
from fusions.pass_api import JobSettings, Pass, Selection

# Each pass declares its own order and whether it is a default.
BUILT_IN = {
    "matmul-nbits-bias": "fusions.passes.matmul_nbits_bias:NBITS_BIAS",
    "rotary": "fusions.passes.rotary:ROTARY",
    "attention": "fusions.passes.attention.definition:ATTENTION",
    "rms-norm": "fusions.passes.rms_norm:RMS_NORM",
    "slice-pushdown": "fusions.passes.slice_pushdown:SLICE_PUSHDOWN",
    "smooth-quant": "fusions.passes.smooth_quant.definition:SMOOTH_QUANT",
    "int8": "fusions.passes.int8.definition:INT8",
    "int4": "fusions.passes.int4.definition:INT4",
    "tanh-gelu": "fusions.passes.tanh_gelu:TANH_GELU",
    "last-token-logits": "fusions.passes.last_token_logits:LAST_TOKEN_LOGITS",
    "lone-query": "fusions.passes.lone_query:LONE_QUERY",
    "projection-biases": "fusions.passes.projection_biases:PROJECTION_BIASES",
    "unpad": "fusions.passes.unpad.definition:UNPAD",
    "merge-projections": "fusions.passes.merge_projections:MERGE_PROJECTIONS",
    "pack-int8-attention": "fusions.passes.pack_int8_attention:PACK_INT8_ATTENTION",
    "split-query-heads": "fusions.passes.split_query_heads:SPLIT_QUERY_HEADS",
    "causal-attention": "fusions.passes.causal_attention:CAUSAL_ATTENTION",
    "attention-cache": "fusions.passes.attention_cache:ATTENTION_CACHE",
    "pack-attention": "fusions.passes.pack_attention:PACK_ATTENTION",
    "fold-shapes": "fusions.passes.fold_shapes:FOLD_SHAPES",
    "residual-norm": "fusions.passes.residual_norm:RESIDUAL_NORM",
    "pointwise-conv": "fusions.passes.pointwise_conv.definition:POINTWISE_CONV",
}


def find_pass(name: str) -> Pass:
    """Return the built-in pass `name`, or the custom pass if `name` is `module:NAME`.

    Raises InputError if `name` is unknown, cannot be imported or is not a Pass, and PassError if
    its module raises on import.
    """
    if name not in BUILT_IN and ":" not in name:
        raise make_unknown_name_error("pass", name, BUILT_IN)
    with wrap_pass_errors(name):
        try:
            fusion = resolve_name(BUILT_IN.get(name, name))
        except (ImportError, AttributeError, ValueError) as error:
            raise InputError(
                f"Cannot import the pass {name!r}: {error}. Install its module, or add its "
                "directory to PYTHONPATH."
            ) from error
    if not isinstance(fusion, Pass):
        raise InputError(f"{name!r} is not a pass. Name a fusions.Pass object.")
    return fusion


def list_pass_names(*selections: Selection) -> list[str]:
    """Return the names of the built-in passes whose `selection` is one of `selections`."""
    return [name for name in BUILT_IN if find_pass(name).selection in selections]


def find_known_passes(references: Iterable[str] | None) -> list[Pass]:
    """Return `references` and their requirements, except names that only another commit defines."""
    known = references and [text for text in references if text in BUILT_IN or ":" in text]
    return [fusion for _, fusion in _select_passes(known).values()]


def derive_pass_options(
    passes: Iterable[Pass], options: Mapping[str, Mapping[str, Any]], settings: JobSettings
) -> dict[str, Mapping[str, Any]]:
    """Return the user's `options`, completed with what each of `passes` derives from `settings`."""
    completed = dict(options)
    for fusion in passes:
        if fusion.derive_options and (derived := fusion.derive_options(settings)):
            completed[fusion.name] = {**derived, **options.get(fusion.name, {})}
    return completed


def resolve_passes(passes: Iterable[str | Pass] | None = None) -> list[Pass]:
    """Return `passes` (None: the defaults) and all that they require, in execution order.

    The order satisfies each pass's `requires`, `after` and `before`. Built-in passes keep
    their relative order whichever of them are selected.

    Within those constraints, a custom pass runs before the built-in ones, or after them if it has
    `requires`. Raises InputError for an unknown pass or a cycle.
    """
    selected = {name: fusion for name, (_, fusion) in _select_passes(passes).items()}
    candidates = {name: find_pass(name) for name in sorted(BUILT_IN)} | selected
    priorities = {
        name: (0 if name in BUILT_IN else 1 if fusion.requires else -1, index)
        for index, (name, fusion) in enumerate(candidates.items())
    }
    sorter = _build_sorter(candidates, selected)
    ordered: list[Pass] = []
    ready: list[str] = []
    while sorter.is_active():
        ready = sorted([*ready, *sorter.get_ready()], key=priorities.__getitem__)
        ordered.append(candidates[name := ready.pop(0)])
        sorter.done(name)
    return [fusion for fusion in ordered if fusion.name in selected]


def map_pass_references(passes: Iterable[str] | None = None) -> dict[str, str]:
    """Return the `find_pass` argument for `passes` and their requirements, by pass name."""
    return {name: reference for name, (reference, _) in _select_passes(passes).items()}


def _select_passes(passes: Iterable[str | Pass] | None) -> dict[str, tuple[str, Pass]]:
    selected: dict[str, tuple[str, Pass]] = {}
    pending = list(list_pass_names("default") if passes is None else passes)
    for request in pending:
        if isinstance(request, str) and request in selected:
            continue  # a selected custom pass can be required by its name alone
        fusion = find_pass(request) if isinstance(request, str) else request
        if fusion.name not in selected:
            selected[fusion.name] = request if isinstance(request, str) else fusion.name, fusion
            pending += fusion.requires
    return selected


def _build_sorter(
    candidates: Mapping[str, Pass], selected: Mapping[str, Pass]
) -> TopologicalSorter[str]:
    def list_neighbours(owner: str, references: Iterable[str]) -> list[str]:
        names = (find_pass(text).name if ":" in text else text for text in references)
        return [name for name in names if name in (candidates if owner in BUILT_IN else selected)]

    sorter = TopologicalSorter[str]()
    for name, fusion in candidates.items():
        sorter.add(name, *list_neighbours(name, [*fusion.requires, *fusion.after]))
        for successor in list_neighbours(name, fusion.before):
            sorter.add(successor, name)
    try:
        sorter.prepare()
    except CycleError as error:
        raise InputError(
            f"The pass order has a cycle: {' -> '.join(error.args[1])}. "
            "Remove one of the `requires`, `after` or `before` constraints."
        ) from None
    return sorter
