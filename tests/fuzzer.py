"""A differential fuzzer: mutants.py and formulas.py, compiled, against eager. See scripts/fuzz."""

import argparse
import os
import random
import sys
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context
from unittest import mock

import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fused_backend._downstream import guarding_floats
from fused_backend._options import Options
from fused_backend._rewrite import OVERLOOKED, Rewrite
from fused_backend.ops.contrastive import kernels
from fused_backend.ops.plan.passes import programs_for
from fused_backend.patterns.gated import cost

from formulas import SEARCHES, SOFTMAXES, Vocabulary, formula, in_16_bits, with_moderate_masks
from limits import without_stated_differences
from mutants import mutant
from support import error, in_another_layout, outcome, row_error

NUMBERS = (0.5, 0.25, 0.75)  # of `changing`. Dynamo takes it for a variable from the second on
PROGRAMS = {
    "mutants": mutant,
    "formulas": formula,
    "moderate": with_moderate_masks,
    "softmaxes": partial(formula, vocabulary=SOFTMAXES),
    "searches": partial(formula, vocabulary=SEARCHES),
    "bfloat16": partial(formula, vocabulary=in_16_bits(torch.bfloat16)),
    "float16": partial(formula, vocabulary=in_16_bits(torch.float16)),
    "large": partial(formula, vocabulary=Vocabulary(is_large=True)),
    "large_bfloat16": partial(
        formula, vocabulary=in_16_bits(torch.bfloat16)._replace(is_large=True)
    ),
}
OBJECTIONS = ("objection_in_inference", "objection_in_training")  # to whole gated layers
WRONG, STATED = "a wrong result", "differs as stated"
EAGERS_ERRORS = (RuntimeError, TypeError, IndexError, ValueError, NameError, AttributeError)


# The surroundings of a call. Each takes the program, the number of one input, and the arguments.


def plainly(program, _, *args):
    return program(*args)


def overwritten_through_data(program, which, *args):
    results = program(*args)
    args[which].data.mul_(-3)
    return results


def under_saved_tensor_hooks(program, _, *args):
    with torch.autograd.graph.saved_tensors_hooks(in_another_layout, lambda x: x):
        return program(*args)


def under_a_checkpoint(program, _, *args):
    try:
        return checkpoint(program, *args, use_reentrant=False)
    except Exception as problem:
        # In torch 2.11 a failed checkpoint leaves its hooks in place while its frame lives.
        traceback.clear_frames(problem.__traceback__)
        raise


def under_inference_mode(program, _, *args):
    with torch.inference_mode():
        return program(*args)


def with_an_inference_tensor(program, which, *args):
    with torch.inference_mode():
        made = args[which].clone()
    return program(*args[:which], made, *args[which + 1 :])


SURROUNDINGS = [
    *[plainly] * 6,
    *[overwritten_through_data] * 2,
    under_saved_tensor_hooks,
    under_a_checkpoint,
    under_inference_mode,
    with_an_inference_tensor,
]


class Case:
    """A program in its surroundings."""

    def __init__(self, seed, programs):
        *_, self.source, self.args = PROGRAMS[programs](seed)
        scope, draw = {"torch": torch, "F": F}, random.Random(f"surroundings {seed}")
        exec(self.source, scope)
        self.program, self.surrounding = scope["program"], draw.choice(SURROUNDINGS)
        self.which = draw.randrange(sum(x.is_floating_point() for x in self.args))
        self.numbers = NUMBERS if self.source.count("changing") > 1 else NUMBERS[:1]
        self.tolerance = 5e-3 if "half" in self.source else 1e-4

    def run(self, device, program=None, surrounding=None, wide=False, nudge=0):
        """The outcomes of all calls, in one list. `nudge` changes the last bits of the inputs."""

        def prepared(x):
            own = x.detach().to(device)
            own = own * (1 - nudge * 2**-24) if nudge and x.is_floating_point() else own
            return own.requires_grad_(x.requires_grad)

        def call(*args):
            return (surrounding or self.surrounding)(program or self.program, self.which, *args)

        self.program.__globals__["DEVICE"] = device
        moved = {id(x): prepared(x) for x in self.args}
        args = [moved[id(x)] for x in self.args]
        return [x for n in self.numbers for x in outcome(call, [*args, n], wide=wide)[0]]

    def drop_a_write_that_spoils_eager(self):
        """A write to what eager keeps for backward makes its gradient that of no program."""
        if self.surrounding is not overwritten_through_data:
            return
        kept = []

        def note_what_is_kept(program, which, *args):
            def pack(tensor):
                kept.append(tensor.untyped_storage() is args[which].untyped_storage())
                return tensor.detach()

            with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
                return program(*args)

        self.run("cpu", surrounding=note_what_is_kept)
        self.surrounding = plainly if any(kept) else self.surrounding


def _differs(got, eager, exact, least_tolerance):
    if [(x.shape, x.dtype) for x in got] != [(x.shape, x.dtype) for x in eager]:
        return True
    for ours, theirs, truth in zip(got, eager, exact, strict=True):
        roundings = 2 * torch.finfo(ours.dtype).eps if ours.is_floating_point() else 0
        tolerance = max(least_tolerance, roundings)
        # A gradient that cancels to zero is noise, of the size of its terms.
        if not ours.numel() or (ours.double() - theirs.double()).abs().max() < tolerance / 10:
            continue
        if ours.is_floating_point():  # What lies beyond the dtype's range is rightly infinite.
            truth = truth.where(truth.to(ours.dtype).isfinite(), truth.to(ours.dtype))
        for measure in (error, row_error):
            allowed = tolerance + 4 * min(measure(theirs, truth), 1)
            if measure(ours, theirs) > allowed and measure(ours, truth) > tolerance:
                return True
    return False


def check(seed, device="cpu", programs="mutants"):
    """A description of the fault, or "replaced", "left alone", or one of these:

    invalid      eager rejects it
    torch        it goes wrong in the same way without this backend
    STATED       it differs from eager only as limits.py says
    """
    case, changed = Case(seed, programs), []
    try:
        case.drop_a_write_that_spoils_eager()
        eager = case.run("cpu")  # first, because a bad label on a GPU would end the process
        eager = eager if device == "cpu" else case.run(device)
    except EAGERS_ERRORS:
        return "invalid"
    try:
        exact = case.run(device, wide=True)
    except RuntimeError:  # its casts mix float32 into float64
        exact = eager
    # AOTAutograd takes most of the time and Inductor far more, so few mutants go through them.
    downstream = "inductor" if seed % 32 == 0 and device != "cpu" else "aot_eager"

    def rewriting(module, inputs):
        verdicts = dict.fromkeys(OBJECTIONS, lambda *_: None if seed % 3 else "the seed says so")
        layers_pay = mock.patch.multiple(cost, **verdicts)
        with layers_pay, Rewrite(Options("always", downstream=downstream), True) as rewrite:
            rewrite.stage(module)
            assert OVERLOOKED not in str(rewrite.report())
            rewrite.build()
            changed.append(rewrite.apply())
        if seed % 4 or not changed[-1]:
            return rewrite.around(module)
        with guarding_floats(module):
            return rewrite.around(torch._dynamo.lookup_backend(downstream)(module, inputs))

    def fault_under(backend):
        torch.compiler.reset()
        compiled = torch.compile(case.program, backend=backend, dynamic=seed % 10 == 1 or None)
        try:
            got = case.run(device, compiled)
        except Exception as problem:
            return f"{type(problem).__name__}: {str(problem)[:300]}"
        if not _differs(got, eager, exact, case.tolerance):
            return None
        nudged = zip(*(case.run(device, nudge=x) for x in range(1, 9)), strict=True)
        rest = map(partial(without_stated_differences, case.source), got, eager, exact, nudged)
        is_stated = len(got) == len(eager) and not _differs([*rest], eager, exact, case.tolerance)
        return STATED if is_stated else WRONG

    programs_for.cache_clear()
    portable = mock.patch.dict(os.environ, FUSED_BACKEND_PORTABLE=str(int(seed % 7 < 2)))
    as_if_wide = mock.patch.object(kernels, "stream_width", lambda *_: 0)  # so in blocks
    with portable, as_if_wide if seed % 5 < 3 else nullcontext():
        fault = fault_under(rewriting)
    if fault in (None, STATED):
        return fault or ("replaced" if any(changed) else "left alone")
    # AOTAutograd keeps for backward what a graph overwrites through `.data`, as the ops do.
    plain = fault_under("eager" if seed % 4 and ".data" not in case.source else downstream)
    both_raise = plain and WRONG not in (plain, fault) and plain.startswith("BackendCompilerFailed")
    if both_raise or (plain and plain[:14] == fault[:14]):
        return "torch"
    return f"seed {seed}, {case.surrounding.__name__}, gives {fault}\n{case.source}"


def run(seeds, device="cpu", programs="mutants"):
    """How many programs ended in each way, and the faults."""
    tally, faults = Counter(), []
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for seed in seeds:
            verdict = check(seed, device, programs)
            if verdict.startswith("seed"):
                faults.append(verdict)
                print(verdict, flush=True)
            elif verdict == STATED:
                print(f"Seed {seed} {verdict}", flush=True)
            tally["FAULT" if verdict.startswith("seed") else verdict] += 1
    return tally, faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=int, help="the first seed")
    parser.add_argument("end", type=int, help="the seed after the last")
    parser.add_argument("--programs", choices=PROGRAMS, default="mutants")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="processes")
    args = parser.parse_args()
    seeds, total = range(args.first, args.end), Counter()
    batches = [seeds[start : start + 20] for start in range(0, len(seeds), 20)]
    with ProcessPoolExecutor(args.jobs, get_context("spawn"), torch.set_num_threads, (1,)) as pool:
        for tally, _ in pool.map(partial(run, device=args.device, programs=args.programs), batches):
            total += tally
            if total.total() % 500 == 0 or total.total() == len(seeds):
                print(f"{total.total()} on {args.device}: {dict(total)}", flush=True)
    return bool(total["FAULT"])


if __name__ == "__main__":
    sys.exit(main())
