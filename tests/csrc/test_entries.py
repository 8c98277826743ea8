"""Each launch passes what its entry point declares: the same names, order and kinds."""

import re

import torch

from fused_backend.build.kernel import _ALSO_INCLUDES, SOURCES
from fused_backend.ops._target import assuming
from fused_backend.ops.plan.buffer import Buffer
from fused_backend.ops.plan.listing import OpCall, runs_of
from fused_backend.ops.plan.steps import Launch

TEXTS = {
    str(path.relative_to(SOURCES)): re.sub(r"//.*", "", path.read_text())
    for path in sorted(SOURCES.rglob("*.cu*"))
}


def calls():
    def x(*shape, dtype=torch.bfloat16, trained=True):
        return torch.empty(shape, dtype=dtype).requires_grad_(trained and dtype.is_floating_point)

    fused, labels, formula = torch.ops.fused, x(8, dtype=torch.int64), "x0[0] * x1[1]"
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        for width in (30, 1024):
            a, b = x(8, width, dtype=dtype), x(8, width, dtype=dtype)
            yield fused.similarity_cross_entropy, a, b, labels, x(), x(8)
            yield fused.similarity_logsumexp, a, b, labels
            yield fused.symmetric_cross_entropy, a, b
            yield fused.infonce, a.detach(), a.detach(), b.detach(), 1
    yield fused.similarity_cross_entropy, x(8, 4), x(8, 5, 4), labels
    for keeps in (False, True):
        tensors = [x(8, 8), x(8, 8), x(8), x(8), x()]
        yield fused._reduce_pairs, tensors, "zrcs", "results(row_sum(x0, x2 * x3 + x4 * x5))", keeps
    yield fused._reduce_pairs, [x(8, 264), x(8, 264)], "z", "results(total(row_sum(x0, x2)))", False
    search = fused._search_pairs, [x(8, 8), x(16, 8)], "z", "results(x2)", 2
    for by_segments, ties in ((False, False), (True, False), (True, True)):
        yield *search, by_segments, True, not ties, ties
    yield fused.gated_linear, x(8, 8), x(8, 8), x(8, 8), "relu(x0) * x1"
    layer = x(8, 8), x(16, 8), None, "relu(x0) * x1", *[None] * 7
    yield fused._gated_mlp, *layer, x(8, 8), None, None, 0.1
    yield fused.split_gate, x(8, 8), "relu(x0) * x1"
    for reduction in ("none", "sum"):
        yield fused.box_overlap, [x(8, 1, 4), x(8, 4)], formula, reduction
    boxes = [x(8, 1, 4, trained=False), x(8, 4, trained=False)]
    yield fused.box_best, boxes, formula
    yield fused._box_topk, boxes, formula, [], 2, True, torch.float32
    codes, bound = x(8, 8, trained=False), x(dtype=torch.int64)
    yield fused.hamming_distance, codes[:, None], codes, torch.float32, True
    yield fused.hamming_nearest, codes, codes, False, True
    yield fused.hamming_topk, codes, codes, 2
    yield fused.hamming_nearest, codes.int(), codes.int(), False, False, True
    by_table = codes.byte(), x(256, dtype=torch.int64), torch.int32
    yield fused._table_sums, codes.byte()[:, None], *by_table
    yield fused._table_search, codes.byte(), *by_table, 2, False, True
    yield fused._masked_distance, *[codes.bool()[:, None], codes.bool()] * 2, torch.int16
    yield fused.hamming_within, codes, codes, bound, bound, True
    yield fused._filter_sequences, [x(2, 8, 9)], x(8, 3), x(8), None, "x0", "x0", 2, 9, False, []
    images, vector = x(2, 8, 9, 9), x(8, 3, dtype=torch.float32, trained=False)
    norm = x(2, 8, dtype=torch.float32, trained=False), None, None, 0.1, "relu(x0)"
    yield fused._batch_statistics, images
    yield from ((fused._batch_norm, images, *norm, x) for x in ([], [2, 2, 2, 2, 0, 0]))
    yield fused._normed_layer, images, x(8, 1, 3, 3), None, *norm, [1, 1], [0, 0], [1, 1], True
    yield (
        fused._blurred_formula,
        [images],
        False,
        vector,
        vector,
        [0] * 4,
        "results(blurred(x0 * x0))",
        None,
        True,
    )
    yield fused.conv2d, x(2, 3, 9, 9), x(8, 3, 3, 3)
    for groups in (1, 2, 8):
        yield (
            fused.conv2d,
            x(2, 8, 9, 9),
            x(8, 8 // groups, 3, 3),
            None,
            [1, 1],
            [0],
            [1, 1],
            groups,
        )


def launches():
    with assuming("sm_90a", True):
        runs = [run for op, *args in calls() for run in runs_of(OpCall.of(op.default, args, {}))]
    steps = (step for run in runs for planned in run.passes for step in planned.plan.steps)
    return [step for step in steps if isinstance(step, Launch)]


def find(pattern, source):
    """In the source, or else in its family's headers, or else in the common ones."""
    own = source.split("/")[0]
    folders = own, *_ALSO_INCLUDES.get(own, ()), "common"
    headers = [name for x in folders for name in TEXTS if re.fullmatch(rf"{x}/.*\.cuh", name)]
    found = (
        re.search(pattern, TEXTS[name], re.DOTALL | re.MULTILINE) for name in (source, *headers)
    )
    return next(filter(None, found))


def declared(declarations):
    """The type and the declarator of each name, in texts such as `const float *a, b[4]`."""
    for text in declarations:
        kind, names = re.fullmatch(
            r"\s*(?:const )?((?:unsigned long long|\w+))(?:<[^>]*>)?(.*)", text, re.DOTALL
        ).groups()
        yield from ((kind, name.strip()) for name in names.split(","))


def fields(kind, kernel):
    generated = re.search(rf"^struct {kind} \{{(.*)\}};$", kernel.generated, re.MULTILINE)
    body = (generated or find(rf"^struct {kind} \{{(.*?)(\n\n|^\}})", kernel.source))[1]
    return list(declared(body.split(";")[:-1]))


def check(given, wanted, kernel):
    source = kernel.source
    names = [re.search(r"\w+", declarator)[0] for _, declarator in wanted]
    assert [name.removesuffix("_") for name in given] == names, source
    for (name, value), (kind, declarator) in zip(given.items(), wanted, strict=True):
        items = [value]
        if length := re.search(r"\[(\d+)\]", declarator):
            assert len(value) == int(length[1]), (source, name)
        for _ in range(declarator.count("[")):
            items = [item for array in items for item in array]
        for item in items:
            if "*" in declarator:
                assert item is None or type(item) is Buffer, (source, name)
            elif kind in ("double", "Real", "int64_t"):
                assert type(item) in ((int, bool) if kind == "int64_t" else (float,)), (
                    source,
                    name,
                )
            else:
                check(item, fields(kind, kernel), kernel)


def entry_points(source):
    """The name of each, and the text of its parameters."""
    yield from re.findall(r"^FUSED_DEFINE\((\w+), ([^)]*)\)", TEXTS[source], re.MULTILINE)
    exported = re.findall(r"^FUSED_ENTRY\((\w+), (?:\w+::)*(\w+)", TEXTS[source], re.MULTILINE)
    for entry, function in exported:
        yield entry, find(rf"^void {function}\(([^)]*)\)", source)[1]


def test_each_entry_point_gets_the_arguments_that_it_declares():
    entries = {(source, entry): text for source in TEXTS for entry, text in entry_points(source)}
    seen = set()
    for kernel, entry, arguments in launches():
        seen.add((source := kernel.source, entry))
        wanted = list(declared(entries[source, entry].split(",")[1:]))
        # A lone struct may be given by its fields.
        check(arguments, fields(wanted[0][0], kernel) if len(wanted) == 1 else wanted, kernel)
    assert seen == entries.keys()
