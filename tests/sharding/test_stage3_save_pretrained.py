"""`save_pretrained` on one rank, while the weights are shards."""

import torch
import torch.distributed as dist
from probes import says
from safetensors.torch import load_file

import halfstep


def saves_alone(folder):
    import peft
    import transformers

    sizes = dict(vocab_size=32, hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    for adapts, file in enumerate(("model.safetensors", "adapter_model.safetensors")):
        torch.manual_seed(0)
        model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes))
        model = peft.get_peft_model(model, peft.LoraConfig(r=2)) if adapts else model
        if is_first := dist.get_rank() == 0:
            model.save_pretrained(folder / "plain")
        opt = halfstep.Optimizer(model, torch.optim.SGD(model.parameters()), precision="fp32", zero_stage=3)
        weights = opt.export()
        if is_first:
            with says("halfstep", "opt.export()", "state_dict=weights"):
                model.save_pretrained(folder / "sharded")
            model.save_pretrained(folder / "sharded", state_dict=weights)
            torch.testing.assert_close(
                *(load_file(folder / name / file) for name in ("sharded", "plain")), rtol=0, atol=0
            )
        opt.unwrap()
        assert "save_pretrained" not in vars(model)


def test_save_pretrained_on_one_rank_says_how_to_save(ranks, tmp_path):
    ranks.run(2, saves_alone, tmp_path, timeout=120)
