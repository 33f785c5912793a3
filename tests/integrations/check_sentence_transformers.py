"""sentence-transformers' trainer with and without halfstep's, on real ranks. `make test-downstream` runs this."""

import torch
import torch.distributed as dist
from downstream import WORDS, assert_same, offline, sentences, settings, start, tokenizer, train
from scripted import has_low_bits
from small import NARROW


def encoder(folder):
    """Its dense layer is saved apart from the transformer, and by every rank."""
    import transformers
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    if dist.get_rank() == 0 and not folder.exists():
        torch.manual_seed(0)
        sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
        dropout = dict(hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
        config = transformers.BertConfig(vocab_size=len(WORDS), max_position_embeddings=32, **sizes, **dropout)
        transformers.BertModel(config).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
    dist.barrier()
    torch.manual_seed(0)
    parts = [modules.Transformer(str(folder)), modules.Pooling(16), modules.Dense(16, 8)]
    return SentenceTransformer(modules=parts, device="cpu")


def build(ours, folder, name, classify=False, options=None, **changes):
    import datasets
    import sentence_transformers as st
    from sentence_transformers.sentence_transformer import losses

    changes |= {"ddp_find_unused_parameters": True}  # BERT's pooler
    args = st.SentenceTransformerTrainingArguments(**settings(folder / name, **changes))
    model, columns = encoder(folder / "bert"), {"anchor": sentences(0), "positive": sentences(1)}
    data = datasets.Dataset.from_dict(columns | ({"label": [0, 1, 2, 1] * 4} if classify else {}))
    loss = losses.SoftmaxLoss(model, 8, 3) if classify else losses.MultipleNegativesRankingLoss(model)
    kind = start(st.SentenceTransformerTrainer)[ours]
    keywords = {"halfstep_options": options} if ours else {}
    return kind(model=model, args=args, train_dataset=data, eval_dataset=data, loss=loss, **keywords)


def equals_stock(folder):
    expected = train(build(False, folder, "stock"))
    assert_same(train(build(True, folder, "ours")), expected)
    for source in ("ours", "stock"):
        assert_same(train(build(True, folder, "on"), folder / source / "checkpoint-2"), expected)


def test_fp32_equals_the_stock_trainer_also_resumed(ranks, tmp_path):
    ranks.run(2, offline, equals_stock, tmp_path, timeout=280)


def keeps_the_masters(folder):
    import transformers
    from sentence_transformers import SentenceTransformer

    masters = {}

    class Watch(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, optimizer, **_):
            masters[state.global_step] = optimizer.export(rank0_only=False)

    best = dict(eval_strategy="steps", eval_steps=1, save_steps=1, load_best_model_at_end=True, greater_is_better=True)
    trainer = build(True, folder, "ours", bf16=True, options=NARROW, **best)
    trainer.add_callback(Watch)
    got = train(trainer)
    assert trainer.state.best_global_step < 3 and has_low_bits(got["2.linear.weight"])
    expected = masters[trainer.state.best_global_step]
    torch.testing.assert_close({key: got[key] for key in expected}, expected, rtol=0, atol=0)
    last = SentenceTransformer(str(folder / "ours" / "checkpoint-3"), device="cpu")
    torch.testing.assert_close(dict(last.state_dict()), masters[3], rtol=0, atol=0)


def test_bf16_checkpoints_and_the_best_model_hold_the_masters(ranks, tmp_path):
    ranks.run(2, offline, keeps_the_masters, tmp_path, timeout=280)


def classifies(ours, folder, name, resume=None, **changes):
    trainer = build(ours, folder, name, classify=True, **changes)
    before = trainer.loss.classifier.weight.clone()
    result = train(trainer, resume, keys=["loss"]) | trainer.loss.classifier.state_dict()
    assert not torch.equal(result["weight"], before)
    return result


def softmax_alone(folder):
    """The stock trainer leaves the classifier out of the clip."""
    assert_same(*(classifies(ours, folder, "alone", max_grad_norm=0) for ours in (True, False)))


def softmax_on_two(folder):
    got = classifies(True, folder, "ours", bf16=True, options=NARROW)
    resumed = classifies(True, folder, "on", folder / "ours" / "checkpoint-2", bf16=True, options=NARROW)
    torch.testing.assert_close(resumed, got, rtol=0, atol=0)
    return got


def test_a_loss_with_weights_of_its_own_trains_alike_on_all_ranks_and_resumes(ranks, tmp_path):
    ranks.run(1, offline, softmax_alone, tmp_path, timeout=280)
    torch.testing.assert_close(*ranks.run(2, offline, softmax_on_two, tmp_path, timeout=280), rtol=0, atol=0)
