"""What each worker's parameters must be, worked out from the trainer's tensors with none of vLLM's loading code."""

import tempfile

import torch

PROMPT = list(range(100, 132))


def share(trained, name, rank, ranks):
    """A tensor-parallel rank's parameter of that name."""
    layer, _, kind = name.rpartition(".")
    block, _, part = layer.rpartition(".")

    def rows(*parts):
        return torch.cat([trained[f"{block}.{part}.{kind}"].chunk(ranks)[rank] for part in parts])

    if part == "qkv_proj":
        return rows("q_proj", "k_proj", "v_proj")
    if part == "gate_up_proj":
        return rows("gate_proj", "up_proj")
    if part in ("embed_tokens", "lm_head"):
        return trained[name].chunk(ranks)[rank]
    if part in ("o_proj", "down_proj"):
        return trained[name].chunk(ranks, dim=1)[rank]

    experts = name.partition(".experts.")[0] + ".experts"
    if kind == "w13_weight":
        halves = trained[f"{experts}.gate_up_proj"].chunk(2, dim=1)
        return packed(torch.cat([half.chunk(ranks, dim=1)[rank] for half in halves], dim=1))
    if kind == "w2_weight":
        return packed(trained[f"{experts}.down_proj"].chunk(ranks, dim=2)[rank])
    return trained[name]


def packed(experts):
    """The CPU kernel takes each band of 16 rows transposed."""
    return experts.unflatten(1, (-1, 16)).transpose(2, 3).reshape(experts.shape)


def parameters_by_worker(server):
    with tempfile.TemporaryDirectory() as folder:
        return [torch.load(path) for path in server.call_workers("save_parameters", folder)]


def assert_has(server, trained):
    """Gives the bytes of each worker's parameters."""
    workers = parameters_by_worker(server)

    for rank, parameters in enumerate(workers):
        assert parameters
        for name, parameter in parameters.items():
            wanted = share(trained, name, rank, len(workers)).to(parameter.dtype).contiguous()
            assert torch.equal(parameter.view(torch.uint8), wanted.view(torch.uint8)), f"{name} on worker {rank}"

    return [sum(parameter.nbytes for parameter in parameters.values()) for parameters in workers]


@torch.no_grad()
def log_probabilities(model):
    """Of each token of the prompt after the first."""
    tokens = torch.tensor(PROMPT)
    return model(tokens[None]).logits[0, :-1].log_softmax(-1).gather(1, tokens[1:, None])[:, 0]


def assert_computes(server, wanted):
    """The right bits in the wrong order for a kernel would pass `assert_has`. This allows for bfloat16."""
    answer = server.post("v1/completions", model="policy", prompt=PROMPT, max_tokens=1, prompt_logprobs=0)
    by_token = answer["choices"][0]["prompt_logprobs"][1:]
    found = torch.tensor([each[str(token)]["logprob"] for token, each in zip(PROMPT[1:], by_token, strict=True)])

    error = (found - wanted).abs().median()
    print(f"the log probabilities differ by {error:.3f}", flush=True)
    assert error < 0.1, error
