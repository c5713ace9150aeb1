"""Real PEFT models as trainers."""

import contextlib
import copy

import pytest
from helpers import PATIENCE, Worker

from actix_mesh import store
from actix_mesh.actor import current_rank, proc_mesh

torch = pytest.importorskip("torch")
peft = pytest.importorskip("peft")
from models import assert_same, train  # noqa: E402

pytestmark = pytest.mark.usefixtures("running")

CONFIGS = {
    "lora": lambda: peft.LoraConfig(r=4, target_modules="all-linear"),
    "dora": lambda: peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"], use_dora=True, use_rslora=True),
    "more": lambda: peft.LoraConfig(r=4, target_modules=["embed_tokens", "v_proj"], modules_to_save=["lm_head"]),
    "tokens": lambda: peft.LoraConfig(r=4, target_modules=["v_proj"], trainable_token_indices=[1, 2]),
    "ia3": lambda: peft.IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"]),
}


def plain(seed, is_tied=False):
    from transformers import Qwen2Config, Qwen2ForCausalLM

    torch.manual_seed(seed)
    sizes = dict(vocab_size=50, hidden_size=16, intermediate_size=24, num_hidden_layers=2, tie_word_embeddings=is_tied)
    return Qwen2ForCausalLM(Qwen2Config(**sizes, num_attention_heads=2, num_key_value_heads=1))


def adapted(kind, seed=0):
    model = peft.get_peft_model(plain(seed), CONFIGS[kind]())
    train(model)
    return model


def merged(model):
    return copy.deepcopy(model).merge_and_unload().state_dict()


def pulled(model):
    store.subscriber("policy", model, strict=True).get(PATIENCE).pull().get(PATIENCE)
    return model.state_dict()


@pytest.mark.parametrize("kind", CONFIGS)
def test_one_trainer_feeds_a_plain_model_and_one_with_adapters_and_stays_as_it_is(kind):
    trainer = adapted(kind)
    publisher = store.publisher("policy", trainer).get(PATIENCE)

    train(trainer)
    before = copy.deepcopy(trainer.state_dict())
    publisher.publish().get(PATIENCE)

    assert_same(trainer.state_dict(), before)
    assert_same(pulled(plain(1)), merged(trainer))
    assert_same(pulled(adapted(kind, seed=1)), before)


@pytest.mark.parametrize("state", ["disabled", "merged", "autocast"])
def test_a_plain_model_gets_what_the_trainer_computes_with(state):
    trainer = adapted("lora")
    expected = copy.deepcopy(trainer).unload().state_dict() if state == "disabled" else merged(trainer)
    if state == "disabled":
        trainer.base_model.disable_adapter_layers()
    if state == "merged":
        trainer.merge_adapter()

    with torch.autocast("cpu", enabled=state == "autocast"):
        _publisher = store.publisher("policy", trainer, adapters="merged").get(PATIENCE)
    assert_same(pulled(plain(1)), expected)


@pytest.mark.filterwarnings("ignore:.*tie")
@pytest.mark.parametrize("layer", ["v_proj", "lm_head"])
@pytest.mark.parametrize("how", ["separate", "dict", "direct"])
def test_adapters_that_were_not_merged_are_never_dropped_in_silence(how, layer):
    trainer = peft.get_peft_model(plain(0, is_tied=True), peft.LoraConfig(r=4, target_modules=[layer]))
    options = {"separate": {"adapters": "separate"}, "dict": {}, "direct": {"direct": True}}[how]
    _publisher = store.publisher("policy", trainer.state_dict() if how == "dict" else trainer, **options).get(PATIENCE)

    with pytest.raises(ValueError, match="without its adapters"):
        pulled(plain(1, is_tied=True))


def logits(model):
    return model(torch.tensor([[1, 2, 3]])).logits


def with_experts(seed):
    from transformers import Qwen2MoeConfig, Qwen2MoeForCausalLM

    torch.manual_seed(seed)
    sizes = dict(vocab_size=50, hidden_size=16, moe_intermediate_size=8, shared_expert_intermediate_size=8)
    counts = dict(num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1, num_experts=4)
    config = peft.LoraConfig(r=2, target_modules=[], target_parameters=["experts.gate_up_proj", "experts.down_proj"])
    model = peft.get_peft_model(Qwen2MoeForCausalLM(Qwen2MoeConfig(**sizes, **counts)), config)
    train(model)
    return model


@pytest.mark.parametrize("side", ["trainer", "generator"])
@pytest.mark.parametrize("kind", ["lora", "dora", "tokens", "experts"])
def test_a_model_with_adapters_computes_alike_whichever_side_has_merged_them(kind, side):
    trainer, generator = (with_experts(seed) if kind == "experts" else adapted(kind, seed) for seed in (0, 1))
    (trainer if side == "trainer" else generator).merge_adapter()

    _publisher = store.publisher("policy", trainer).get(PATIENCE)
    pulled(generator)
    assert torch.equal(logits(generator), logits(trainer))

    if side == "trainer":
        trainer.unmerge_adapter()
        generator.unmerge_adapter()
        assert torch.equal(logits(generator), logits(trainer))


def test_a_merge_follows_its_weights_through_a_renaming():
    trainer, generator = adapted("lora"), adapted("lora", seed=1)
    trainer.merge_adapter()

    _publisher = store.publisher("policy", torch.nn.ModuleDict({"actor": trainer})).get(PATIENCE)
    store.subscriber("policy", generator, rename=lambda name: f"actor.{name}").get(PATIENCE).pull().get(PATIENCE)
    assert torch.equal(logits(generator), logits(trainer))


def test_base_weights_from_a_dict_count_as_unmerged():
    trainer, generator = adapted("lora"), adapted("lora", seed=1)
    generator.merge_adapter()

    _publisher = store.publisher("policy", trainer.state_dict()).get(PATIENCE)
    pulled(generator)
    assert torch.equal(logits(generator), logits(trainer))


def test_new_adapters_are_refused_where_old_ones_would_stay_merged():
    trainer, generator = adapted("lora"), adapted("lora", seed=1)
    _publisher = store.publisher("policy", trainer).get(PATIENCE)
    subscriber = store.subscriber("policy", generator, rename=lambda name: name if "lora_" in name else None)
    subscriber = subscriber.get(PATIENCE)

    generator.merge_adapter()
    with pytest.raises(ValueError, match="unmerge_adapter"):
        subscriber.pull().get(PATIENCE)

    generator.unmerge_adapter()
    subscriber.pull().get(PATIENCE)


def test_sharded_and_replicated_trainers_merge_too(tmp_path):
    def join_group(_):
        torch.distributed.init_process_group("gloo", f"file://{tmp_path}/gloo", rank=current_rank().rank, world_size=2)

    def publish(self, wrapper):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        model = adapted("dora")
        ranks = {}
        if wrapper == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
            ranks = {"rank": current_rank().rank, "world_size": 2}
        else:
            mesh = init_device_mesh("cpu", (2,))
            for module in *model.base_model.model.model.layers, model:
                fully_shard(module, mesh=mesh)

        model(torch.tensor([[1, 2, 3]])).logits.sum().backward()
        self.model = model
        self.publisher = store.publisher("policy", model, **ranks).get(PATIENCE)

    def fail_on_one_rank(self):
        def rename(name):
            if current_rank().rank == 1 and name.endswith("q_proj.weight"):
                raise RuntimeError("only here")
            return name

        with contextlib.suppress(RuntimeError):
            store.publisher("other", self.model, rename=rename, rank=current_rank().rank, world_size=2).get(PATIENCE)
        torch.distributed.barrier()

    def commit_with_one_rank_closed(self):
        if current_rank().rank == 1:
            self.publisher.close()
        with contextlib.suppress(Exception):
            self.publisher.publish().get(PATIENCE)
        torch.distributed.barrier()

    with proc_mesh(gpus=2, env={"GLOO_SOCKET_IFNAME": "lo"}).get(PATIENCE) as procs:
        trainers = procs.spawn("trainer", Worker).get(PATIENCE)
        trainers.run.call(join_group).get(PATIENCE)

        for wrapper in "fsdp2", "ddp":
            trainers.run.call(publish, wrapper).get(PATIENCE)
            assert_same(pulled(plain(1)), merged(adapted("dora")))
            trainers.run.call(fail_on_one_rank).get(PATIENCE)
            trainers.run.call(commit_with_one_rank_closed).get(PATIENCE)
            trainers.run.call(lambda self: self.publisher.close()).get(PATIENCE)
