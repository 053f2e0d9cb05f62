"""Any job, however odd its sizes, gives finite figures or a message of one line."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import loadmaster as lm

odd = st.sampled_from([0, -1, 1.5, 2**63, 10**400, math.nan, math.inf, "", "x", b"8", True, [], [[]], {}, object()])
sizes = st.sampled_from([1, 2, 3, 8, 64, 512, 4096, 2**20, 2**26])
fields = st.sampled_from([*lm.Layout.__struct_fields__, "tokens", "goodput", "overlap", "precision", "image_patches"])


@pytest.mark.filterwarnings("ignore::loadmaster.LoadmasterWarning")
@settings(derandomize=True, max_examples=300, deadline=None, database=None)
@given(
    model=st.sampled_from(["gpt2", "gemma-3-4b", "gpt-oss-20b"]),
    cluster=st.sampled_from(["1xV100", "6xMI300X", "64xGB200", "1000000xL4"]),
    framework=st.sampled_from(["megatron", "torchtitan", "nanotron", "transformers"]),
    batch=st.tuples(sizes, sizes) | st.tuples(sizes | odd, sizes | odd),
    options=st.dictionaries(fields, sizes | odd | st.lists(sizes, max_size=3), max_size=2),
    search=st.booleans(),
)
def test_any_values_give_finite_figures_or_one_line(model, cluster, framework, batch, options, search):
    job = {"seq_len": batch[0], "global_batch": batch[1], "framework": framework}
    layout = {name: value for name, value in options.items() if name in lm.Layout.__struct_fields__}
    others = {name: value for name, value in options.items() if name not in layout}
    message = None
    try:
        if search:
            result = lm.plan_training(model, cluster, **job, **options).best
        else:
            result = lm.estimate_training(model, cluster, lm.Layout(**layout), **job, **others)
    except lm.LoadmasterError as error:
        message = str(error)
    if message is None:
        assert 0 < result.step_s < math.inf
        assert 0 < result.mfu < 1
        assert "nan" not in str(result)
    else:
        assert len(message.splitlines()) == 1
