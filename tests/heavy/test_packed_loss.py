"""A packed batch trains a transformers model exactly as its samples do one by one."""

import numpy as np
import pytest

import loadmaster as lm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

LENGTHS = [9, 1, 17, 4, 2, 12]


def samples(*, masked=False):
    random = np.random.default_rng(0)
    features = [{"input_ids": random.integers(1, 50, length).tolist()} for length in LENGTHS]
    for feature in features if masked else ():
        feature["completion_mask"] = (random.random(len(feature["input_ids"])) < 0.6).astype(int).tolist()
    return features


def llama(attention):
    torch.manual_seed(0)
    shape = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=50, initializer_range=0.2, **shape)
    assert config.use_cache
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)


def with_gradient(model, loss):
    return loss.detach(), torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])


def unpacked(model, features):
    """The mean loss of the tokens, from one plain forward pass a sample."""
    losses = []
    for feature in features:
        tokens = torch.tensor(feature["input_ids"])
        each = torch.nn.functional.cross_entropy(model(tokens[None]).logits[0, :-1], tokens[1:], reduction="none")
        losses.append(each[torch.tensor(feature.get("completion_mask", [1] * len(tokens)))[1:] == 1])
    return with_gradient(model, torch.cat(losses).mean())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("options", [{}, {"multiple": 4}, {"multiple": 2, "seq_len": 20, "rows": 5}], ids=str)
def test_packed_loss_and_gradient_equal_unpacked(attention, masked, options):
    model, features = llama(attention), samples(masked=masked)
    packed = with_gradient(model, model(**lm.PackedCollator(**options)(features)).loss)
    torch.testing.assert_close(packed, unpacked(model, features), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    "leak",
    [
        pytest.param(lambda batch: {"use_cache": None}, id="the config's cache"),
        pytest.param(lambda batch: {"attention_mask": torch.ones_like(batch["labels"])}, id="an attention mask"),
        pytest.param(lambda batch: {"position_ids": None}, id="no positions"),
        pytest.param(lambda batch: {"labels": batch["input_ids"]}, id="labels across boundaries"),
    ],
)
def test_with_a_leak_between_samples_they_differ(attention, leak):
    model, batch = llama(attention), lm.PackedCollator()(samples())
    loss, gradient = with_gradient(model, model(**batch | leak(batch)).loss)
    true_loss, true_gradient = unpacked(model, samples())
    assert abs(loss - true_loss) > 1e-3
    assert (gradient - true_gradient).norm() > 0.1 * true_gradient.norm()


def test_the_megatron_form_gives_the_same_loss():
    model, features = llama("sdpa"), samples(masked=True)
    batch = lm.PackedCollator(form="megatron", multiple=4, seq_len=32)(features)
    logits = model(batch["tokens"], position_ids=batch["position_ids"], use_cache=False).logits
    losses = torch.nn.functional.cross_entropy(logits[0], batch["labels"][0].clamp(min=0), reduction="none")
    packed = with_gradient(model, (losses * batch["loss_mask"]).sum() / batch["loss_mask"].sum())
    torch.testing.assert_close(packed, unpacked(model, features), rtol=1e-4, atol=1e-5)
    assert batch["packed_seq_params"]["cu_seqlens_q_padded"].dtype == torch.int32


@pytest.mark.parametrize("labelled", [False, True])
@pytest.mark.parametrize("container", [list, np.array, torch.tensor])
@pytest.mark.parametrize("kind", ["pt", "np"])
def test_the_batch_equals_that_of_transformers_own_collator(labelled, container, kind):
    features = [{"input_ids": []}, *samples()]
    for feature in features if labelled else ():
        feature["labels"] = [-100 if token % 3 else token + 1 for token in feature["input_ids"]]
    features = [{name: container(values) for name, values in feature.items()} for feature in features]
    options = {"return_flash_attn_kwargs": True, "return_seq_idx": True, "return_tensors": kind}
    theirs = transformers.DataCollatorWithFlattening(**options)(features)
    ours = lm.PackedCollator(return_tensors=kind)(features)
    assert ours.pop("use_cache") is False
    assert {name: type(value) for name, value in ours.items()} == {name: type(value) for name, value in theirs.items()}
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_segment_ids_and_kept_tensors_give_each_sample_its_own_loss():
    model, features = llama("sdpa"), samples()
    weights = torch.arange(1.0, 7.0)
    batch = lm.PackedCollator(keep=["weight"])([each | {"weight": weights[i]} for i, each in enumerate(features)])
    assert torch.equal(batch.pop("weight"), weights[batch["seq_idx"]])
    losses = torch.nn.functional.cross_entropy(model(**batch).logits[0, :-1], batch["labels"][0, 1:], reduction="none")
    sums = torch.zeros(6).index_add(0, batch["seq_idx"][0, 1:], losses)
    for number in (0, 2, 5):
        torch.testing.assert_close(sums[number] / (LENGTHS[number] - 1), unpacked(model, [features[number]])[0])
