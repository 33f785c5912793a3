"""For the trainers that are built on Hugging Face's: a tokenizer, and settings for a short run without a network."""

import os

import torch
from scripted import reset_accelerate

WORDS = ["<pad>", "<eos>", *"abcdefghijklmn"]


def start(*trainers):
    """Each class, and the same with halfstep's Trainer listed first."""
    from halfstep.integrations.transformers import Trainer

    return [kind for stock in trainers for kind in (stock, type(stock.__name__, (Trainer, stock), {}))]


def offline(job, *args):
    """These libraries would send telemetry and look models up."""
    os.environ.update(HF_DATASETS_OFFLINE="1", CI="1", TOKENIZERS_PARALLELISM="false")
    from huggingface_hub import constants

    assert constants.HF_HUB_OFFLINE, "Run this file through `make test-downstream`."
    return job(*args)


def tokenizer():
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    words = Tokenizer(models.WordLevel({word: number for number, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<eos>", model_max_length=32)


def sentences(seed, count=16):
    ids = torch.randint(2, len(WORDS), (count, 6), generator=torch.Generator().manual_seed(seed))
    return ["".join(f" {WORDS[word]}" for word in row[: 3 + number % 4]) + " " for number, row in enumerate(ids)]


def settings(folder, **changes):
    reset_accelerate()
    return (
        dict(output_dir=str(folder), use_cpu=True, bf16=False, disable_tqdm=True, report_to=[], logging_steps=1)
        | dict(max_steps=3, save_steps=2, per_device_train_batch_size=2, gradient_accumulation_steps=2)
        | dict(learning_rate=1e-2, adam_epsilon=1e-4, max_grad_norm=0.5)
        | changes
    )


def train(trainer, resume=None, keys=("loss", "grad_norm", "learning_rate")):
    import transformers

    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train(resume and str(resume))
    trainer.accelerator.wait_for_everyone()
    logs = {key: torch.tensor([row[key] for row in trainer.state.log_history if key in row]) for key in keys}
    assert all(len(values) for values in logs.values())
    return logs | {key: value.clone() for key, value in trainer.model.state_dict().items()}


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-5, atol=2e-6)
