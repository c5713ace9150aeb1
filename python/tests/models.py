"""Modules and checks that the store's tests share."""

import torch
from torch import nn


def raw(tensor):
    return tensor.detach().contiguous().view(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape, raw(got)) == (wanted.dtype, wanted.shape, raw(wanted))
    elif isinstance(wanted, dict):
        assert list(got) == list(wanted)
        assert_same(list(got.values()), list(wanted.values()))
    elif isinstance(wanted, list | tuple):
        for pair in zip(got, wanted, strict=True):
            assert_same(*pair)
    elif hasattr(wanted, "tobytes"):
        assert (got.dtype, got.shape, got.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())
    else:
        assert repr(got) == repr(wanted)


def nested():
    model = nn.Sequential(nn.Embedding(7, 5), nn.Linear(5, 7))
    model[1].weight = model[0].weight
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.tensor([1, 2])).square().sum().backward()
    optimizer.step()
    odd = [torch.empty(0, 3), torch.tensor(2.5), (torch.randn(4, 3).T, "text"), {}]
    return {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict(), "odd": odd, "step": 7}


class Net(nn.Module):
    """It has parameters of its own and in children, a buffer, and state that is no tensor."""

    def __init__(self):
        super().__init__()
        self.offset = nn.Parameter(torch.randn(6))
        self.first = nn.Linear(6, 6)
        self.second = nn.Linear(6, 6)
        self.register_buffer("ema", torch.randn(6))
        self.gain = 1.0

    def forward(self, x):
        return self.second(self.first(x + self.offset).tanh()) * self.gain + self.ema

    def get_extra_state(self):
        return {"gain": self.gain}

    def set_extra_state(self, state):
        self.gain = state["gain"]


@torch.no_grad()
def output(model):
    return model(torch.linspace(-1, 1, 12).view(2, 6))


@torch.no_grad()
def train(model):
    for parameter in model.parameters():
        parameter.add_(torch.randn_like(parameter), alpha=0.1)


def fuse(model):
    """Makes `state_dict()` give the two layers' weights as one new tensor, as checkpoint formats do."""

    def join(_module, state, prefix, _metadata):
        state[f"{prefix}fused"] = torch.cat([state.pop(f"{prefix}{name}.weight") for name in ("first", "second")])

    def split(_module, state, prefix, *_):
        state[f"{prefix}first.weight"], state[f"{prefix}second.weight"] = state.pop(f"{prefix}fused").chunk(2)

    model.register_state_dict_post_hook(join)
    model.register_load_state_dict_pre_hook(split)
    return model


@torch.no_grad()
def sleep_and_wake(model):
    """Frees every storage, as an engine's sleep mode does, and fills it again."""
    for tensor in model.state_dict().values():
        if isinstance(tensor, torch.Tensor):
            storage = getattr(tensor, "_local_tensor", tensor).untyped_storage()
            saved = storage.clone()
            assert storage.resize_(0).nbytes() == 0
            storage.resize_(saved.nbytes()).copy_(saved)
