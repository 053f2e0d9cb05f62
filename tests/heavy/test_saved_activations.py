"""The predicted activations of a layer against the tensors that PyTorch saves for a real transformers model."""

import pytest

import loadmaster as lm

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

ROWS, TOKENS = 2, 256
SHAPE = {"hidden_size": 256, "intermediate_size": 896, "num_attention_heads": 8, "num_key_value_heads": 8}
SHAPE |= {"head_dim": 32, "vocab_size": 512, "pad_token_id": 0}


def saved_bytes(config, attention):
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation=attention)
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        output = model.train()(torch.zeros(ROWS, TOKENS, dtype=torch.long), use_cache=False)
    assert output.logits.requires_grad
    return sum(size for address, size in storages.items() if address not in weights)


def predicted_bytes(config, attention):
    layout = lm.Layout(micro_batch=ROWS)
    job = {"seq_len": TOKENS, "global_batch": ROWS, "framework": "transformers", "attention": attention}
    return lm.estimate_training(config.to_dict(), "1xH100", layout, **job).memory[0].activations_bytes


@pytest.mark.parametrize(
    ("family", "changes", "theirs", "ours"),
    [
        ("llama", {}, "sdpa", "flash2"),
        ("llama", {"num_key_value_heads": 2}, "sdpa", "flash2"),
        ("llama", {}, "eager", "plain"),
        ("qwen3", {"num_key_value_heads": 4, "head_dim": 64}, "sdpa", "flash2"),
        ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2}, "sdpa", "flash2"),
    ],
)
def test_one_more_layer_keeps_what_pytorch_keeps(family, changes, theirs, ours):
    two, three = (transformers.AutoConfig.for_model(family, num_hidden_layers=n, **(SHAPE | changes)) for n in (2, 3))
    # transformers keeps one more copy of the routed tokens than a layer needs.
    tolerance = 0.06 if family == "mixtral" else 0.01
    measured = saved_bytes(three, theirs) - saved_bytes(two, theirs)
    assert predicted_bytes(three, ours) - predicted_bytes(two, ours) == pytest.approx(measured, rel=tolerance)
