"""Deferred logits behave as the plain tensor that they stand for."""

import copy
import gc
import io
import pickle
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import Tensor

from heads import (
    VOCABULARY,
    WIDTH,
    LanguageModel,
    assert_trains_alike,
    batch,
    compiled,
    is_unread,
    never_read,
)
from support import ALWAYS, QUICK, assert_agrees, randn


@pytest.fixture
def both(device):
    """Unread logits, and eager's."""
    model, tokens = LanguageModel().to(device), batch(device)
    logits = compiled(model)(tokens).logits
    assert is_unread(logits)
    return logits, model(tokens).logits


def each(cases):
    return pytest.mark.parametrize("use", cases.values(), ids=cases)


@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
@pytest.mark.parametrize("autocast", [False, True], ids=["float32", "autocast"])
def test_a_late_read_gives_the_values_of_forward(options, autocast, device):
    def head(hidden, weight, bias, labels):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            logits = F.linear(hidden, weight, bias).float()
            return F.cross_entropy(logits, labels), logits

    shapes = (6, WIDTH), (VOCABULARY, WIDTH), (VOCABULARY,)
    trained, labels = [randn(*x, device=device) for x in shapes], torch.arange(6, device=device)
    expected = head(*trained, labels)[1]
    call = compiled(head, options)
    loss, logits = call(*trained, labels)
    loss.backward()
    torch.optim.AdamW(trained, lr=1, fused=True).step()  # which changes no version counter
    call(*trained, labels)[0].backward()
    for x in trained:
        x.data.zero_()
    assert is_unread(logits)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize("options", [QUICK, ALWAYS], ids=["aot_eager", "inductor"])
@pytest.mark.parametrize("returned", [False, True])
def test_a_late_read_outlives_the_hidden_states(options, returned, device):
    """Backward may reuse their memory, and the program may write to those that it is given."""

    def head(x, weight, labels):
        hidden = (x @ x.T @ x).tanh()
        logits = hidden @ weight.T
        return F.cross_entropy(logits, labels), logits, hidden if returned else x

    x, weight = randn(6, WIDTH, device=device), randn(VOCABULARY, WIDTH, device=device)
    labels = torch.arange(6, device=device)
    expected = head(x, weight, labels)[1]
    loss, logits, hidden = compiled(head, options)(x, weight, labels)
    loss.backward()
    hidden.data.zero_()
    assert is_unread(logits)
    torch.testing.assert_close(logits, expected)


@pytest.mark.parametrize(
    "mode", [torch.no_grad, torch.inference_mode, "autocast"], ids=["no_grad", "inference", "amp"]
)
def test_the_mode_of_the_first_read_leaves_no_trace(mode, both, device):
    logits, eager = both
    with torch.autocast(device, torch.bfloat16) if mode == "autocast" else mode():
        logits[0].argmax(-1), logits[1].clone()[0].argmax(-1)
    torch.testing.assert_close(logits, eager)
    logits.square().sum().backward()


@each(
    {
        "reshape of a slice": lambda x: x[:, 1:].reshape(-1, VOCABULARY),
        "contiguous": lambda x: x[:, :-1].contiguous(),
        "flatten": lambda x: x.transpose(0, 1).flatten(),
        "cast": lambda x: x.bfloat16(),
        "cpu": lambda x: x.cpu(),
        "chunk": lambda x: x.chunk(2, 1)[1],
    }
)
def test_views_that_may_copy_in_inference_mode(use, both):
    with torch.inference_mode():
        torch.testing.assert_close(*map(use, both))


@each(
    {
        "real": lambda x: x.to(torch.complex64).real,
        "conjugate": lambda x: (x.to(torch.complex64).conj() * 1j).imag,
        "negative": lambda x: x._neg_view() + 0,
    }
)
def test_views_that_reinterpret(use, both):
    torch.testing.assert_close(*map(use, both))


FREE = {
    "slice": lambda x: x[:, :-1, :],
    "last position": lambda x: x[:, -1],
    "view": lambda x: x.view(-1, x.size(-1)),
    "reshape of a slice": lambda x: x[:, 1:].reshape(-1, VOCABULARY),
    "transpose": lambda x: x.transpose(1, 2),
    "expand": lambda x: x[None].expand(2, -1, -1, -1),
    "chunk": lambda x: x.chunk(2, -1)[1],
    "unbind": lambda x: x.unbind()[1],
    "cast": lambda x: x.double(),
    "to": lambda x: x.to(x.device, torch.float64),
    "contiguous": lambda x: x.mT.contiguous(),
    "clone": lambda x: x.clone(),
    "detach": lambda x: x.detach(),
}


def described(x):
    return x.shape, x.stride(), x.storage_offset(), x.dtype, x.device, x.requires_grad, len(x)


def test_views_and_copies_compute_nothing(both):
    logits, eager = both
    with never_read():
        made = {name: use(logits) for name, use in FREE.items()}
        for name, use in FREE.items():
            assert is_unread(made[name]) and described(made[name]) == described(use(eager)), name
    for name, use in FREE.items():
        torch.testing.assert_close(made[name], use(eager), rtol=1.3e-6, atol=1e-5, msg=name)


def saved_and_loaded(x):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def with_the_data_of(x):
    other = torch.empty(0, device=x.device)
    other.data = x.data
    return other


WAYS_OUT = {
    "save": saved_and_loaded,
    "save a view": lambda x: saved_and_loaded({"a": x.detach()[1]})["a"],
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "copy": lambda x: copy.copy(x.detach()),
    "deepcopy": lambda x: copy.deepcopy(x.detach()),
    "deepcopy of many": lambda x: torch.stack(copy.deepcopy([*x.detach().flatten(0, 1)])),
    "data": with_the_data_of,
    "a list of floats": lambda x: torch.tensor([*x.detach()[1, 2]]),
    "a list of integers": lambda x: torch.tensor([*x.long()[1, 2]]),
    "a list of bools": lambda x: torch.tensor([*x.bool()[1, 2]]),
    "tolist": lambda x: torch.tensor(x.tolist()),
    "item": lambda x: torch.tensor(x[1, 2, 3].item()),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "numpy by force": lambda x: torch.from_numpy(x.numpy(force=True)),
    "asarray": lambda x: torch.from_numpy(np.asarray(x.detach().cpu())),
    "dlpack": lambda x: torch.from_dlpack(x.detach()[1:]),
    "cat": lambda x: torch.cat([x, x]),
    "index": lambda x: x[x > 0],
    "copy_": lambda x: torch.empty(x.shape).copy_(x),
    "storage": lambda x: torch.empty(0, device=x.device).set_(x.untyped_storage()),
}


@each(WAYS_OUT)
def test_each_way_out_gives_a_plain_tensor(use, both):
    ours, theirs = map(use, both)
    assert type(ours) is Tensor and ours.requires_grad == theirs.requires_grad
    torch.testing.assert_close(ours, theirs)


def test_printing(both):
    logits, eager = both
    assert f"{logits[0, 0, 0]:.3f}" == f"{eager[0, 0, 0]:.3f}"
    assert str(logits.detach()[0, 0, :3]) == str(eager.detach()[0, 0, :3])
    assert repr(logits).startswith("tensor(") and "grad_fn" in repr(logits)


def test_what_a_plain_tensor_refuses_is_refused(both):
    logits, _ = both
    with pytest.raises(RuntimeError, match="requires grad"):
        logits.cpu().numpy()
    with pytest.raises(RuntimeError, match="graph leaves"):
        copy.deepcopy(logits)


def test_memory_that_is_handed_out_is_the_tensors_own(both):
    logits, _ = both
    view = logits[1]
    torch.from_dlpack(logits.detach()).fill_(2)
    assert (view == 2).all() and view.data_ptr() == logits.data_ptr() + 4 * view.numel()


def test_a_pointer_that_is_taken_in_cpp_is_an_error(both):
    with pytest.raises(RuntimeError, match="data pointer"):
        torch.from_dlpack(torch.utils.dlpack.to_dlpack(both[0].detach()))


def write_to_the_base(logits):
    view, clone = logits[0], logits.clone()
    logits.mul_(2)
    return [view, clone]


def write_to_a_view(logits):
    clone = logits.clone()
    logits[:, :, 3] = -1
    logits[1] /= 0.7
    return [clone]


def write_to_a_clone(logits):
    return [logits.clone().add_(1)]


def write_out(logits):
    with torch.no_grad():
        torch.add(torch.ones_like(logits), 1, out=logits[:])
    return []


def write_to_a_list(logits):
    torch._foreach_mul_([logits.detach()], 3)
    return []


def set_data(logits):
    logits.data = logits.detach() + 1
    return []


def transpose_in_place(logits):
    return [logits.clone().transpose_(0, 1).unsqueeze_(0)]


def hook_that_scales(logits):
    logits.register_hook(lambda grad: 2 * grad)
    return []


@pytest.mark.parametrize(
    "use",
    [
        lambda _: [],
        write_to_the_base,
        write_to_a_view,
        write_to_a_clone,
        write_out,
        write_to_a_list,
        set_data,
        transpose_in_place,
        hook_that_scales,
    ],
)
def test_gradients_through_writes_and_hooks(use, device):
    def loop(call, _):
        logits = call(batch(device), with_loss=False).logits
        results = [*use(logits), logits]
        labels = batch(device, seed=1).flatten()
        loss = F.cross_entropy(logits.flatten(0, 1), labels)
        (loss + sum(x.square().mean() for x in results[:-1])).backward()
        return [loss, *results]

    assert_trains_alike(loop, LanguageModel().to(device))


def test_a_loss_inside_the_graph_and_another_outside(device):
    def loop(call, _):
        loss, logits = call(batch(device))
        logits.retain_grad()
        (loss + logits.square().mean()).backward()
        return [loss]

    assert_trains_alike(loop, LanguageModel().to(device))


HEADS = {
    "scaled": lambda h, w, s: h @ w.T * 0.3,
    "trained scale": lambda h, w, s: s.exp() * h @ w.T,
    "trained scale and bias": lambda h, w, s: h @ w.T * s + w[:, 0],
    "capped": lambda h, w, s: (h @ w.T / 3).tanh() * 3,
    "slice of the rows": lambda h, w, s: h[:, 1:] @ w.T,
    "slice of the logits": lambda h, w, s: (h @ w.T)[:, 1:].contiguous(),
    "slice of the classes": lambda h, w, s: (h @ w.T)[..., :-2].contiguous(),
    "time first": lambda h, w, s: (h @ w.T).transpose(0, 1).contiguous(),
    "einsum": lambda h, w, s: torch.einsum("btd,vd->btv", h, w),
    "frozen weight": lambda h, w, s: h @ w.detach().T,
    "frozen hidden states": lambda h, w, s: h.detach() @ w.T,
}


@each(HEADS)
def test_kinds_of_heads(use, device):
    def program(hidden, weight, scale):
        logits = use(hidden, weight, scale)
        rows = logits.flatten(0, 1)
        return F.cross_entropy(rows, torch.arange(len(rows), device=device)), logits

    shapes = (3, 5, WIDTH), (VOCABULARY, WIDTH), ()
    (match,) = assert_agrees(program, *(randn(*x, device=device) for x in shapes)).matches
    assert match.deferred, match


def test_unread_logits_are_freed_without_the_collector(device):
    call = compiled(LanguageModel().to(device))
    call(batch(device))
    gc.disable()
    try:
        logits = call(batch(device), with_loss=False).logits
        F.cross_entropy(logits.mT, batch(device)).backward()
        logits = call(batch(device), with_loss=False).logits
        F.cross_entropy(logits.mT, batch(device)).backward()
        snapshot = weakref.ref(logits.cell.origin.operands.weight)
        del logits
        assert snapshot() is None
    finally:
        gc.enable()
