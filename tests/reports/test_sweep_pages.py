"""A sweep's frontier and heat maps."""

import pytest


def between(page, first, after):
    return page.texts[page.texts.index(first) + 1 : page.texts.index(after)]


def test_the_frontier_is_the_tables_own(examples, read):
    sweep = examples.wide_sweep(counts=27, prices=5)
    page = read(sweep)
    drawn = {text for text in page.texts[page.texts.index("The frontier") :] if text.startswith("count ")}
    assert drawn == {f"count {row['count']}, cents {row['cents']}" for row in sweep.pareto(minimize=["days", "cost"])}
    assert "within 0.90 to 1.20 times" in page.text
    assert page.texts[page.texts.index("8 GPUs are too few") - 1] == "100"


def test_a_cell_is_the_best_of_its_points_with_numbers_in_order(examples, read):
    speeds = {(8, "a", 1): 5, (8, "a", 2): 7, (2, "a", 1): 3, (2, "b", 1): 9, (4, "b", 1): 1}
    rows = [(point, {"tokens_per_s": speed, "vram_bytes": 1, "ram_bytes": 0}) for point, speed in speeds.items()]
    page = read(examples.sweep_of("placement", ["context", "machine", "other"], rows))
    cells = between(page, "Speed over the grid", "Memory for weights over the grid")[4:-1]
    cells = [cell.removesuffix(" tokens/s") for cell in cells]
    assert cells == ["2", "3", "9", "4", "\N{EN DASH}", "1", "8", "7", "\N{EN DASH}"]
    assert "The highest speed is 9 tokens/s, at context 2, machine b, other 1." in page.text


def test_columns_that_go_in_step_are_not_both_sides(results, read):
    page = read(results["training-sweep"])
    assert between(page, "Time to train over the grid", "Cost over the grid")[:2] == [
        "seq_len",
        "count, gpu, network, price",
    ]
    assert "56, H100, 400Gbps, 2.5" in page.texts


def test_the_page_says_what_the_spec_fixed(results, read):
    page = read(results["training-sweep"])
    assert "10 training points over gpu, count" in page.text
    assert "Fixed: model=llama-3.1-8b | global_batch=384..512 | tokens=500B" in page.text


def test_each_model_has_its_own_frontier(examples, read):
    rows = [(("small",), {"days": 1, "gpu_hours": 1}), (("large",), {"days": 9, "gpu_hours": 9})]
    assert "model large" in read(examples.sweep_of("training", ["model"], rows)).texts


def test_the_page_does_not_grow_with_the_rows(results, examples, read):
    assert len(read(examples.wide_sweep(counts=1000, prices=120)).html) < 1.3 * len(read(results["wide-sweep"]).html)


@pytest.mark.parametrize(
    ("rows", "answer"),
    [
        ([], "Of 0 points, 0 can be planned."),
        ([((1,), "too long"), ((None,), "too long")], "Of 2 points, 0 can be planned."),
        ([((1,), {"efficiency": 1, "num_bins": 3, "gap": 0})], "The lowest number of rows is 3."),
    ],
)
def test_a_table_with_little_to_compare(examples, read, rows, answer):
    assert answer in read(examples.sweep_of("batches", ["capacity"], rows)).text
