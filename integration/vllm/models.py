"""Tiny random models of real architectures. Their heads are 64 wide, as the trimmed build's kernels need."""

import torch
import transformers

SHARED = dict(
    vocab_size=1024,
    hidden_size=256,
    head_dim=64,
    num_attention_heads=4,
    num_key_value_heads=2,
    num_hidden_layers=2,
    intermediate_size=512,
    initializer_range=0.1,  # Large enough that each layer shows in the output.
)


def llama(seed, **changes):
    torch.manual_seed(seed)
    config = transformers.LlamaConfig(**SHARED | changes, architectures=["LlamaForCausalLM"])
    return transformers.LlamaForCausalLM(config)


def gemma(seed, **changes):
    """Its head is its embedding, and vLLM's model has no name for that."""
    torch.manual_seed(seed)
    return transformers.Gemma2ForCausalLM(transformers.Gemma2Config(**SHARED | {"initializer_range": 0.03} | changes))


def qwen_moe(seed):
    torch.manual_seed(seed)
    experts = dict(num_experts=8, num_experts_per_tok=2, moe_intermediate_size=128)
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**SHARED, **experts))
