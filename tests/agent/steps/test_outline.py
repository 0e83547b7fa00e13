from finitewatch.agent.steps.outline import outline
from finitewatch.protocol.layer_outline import Mark, decode_outline
from finitewatch.protocol.tensor_records import MAX_TEXT_CHARS


def test_a_deep_model_is_opened_only_around_the_origin_and_every_layer_is_counted():
    parts = [f"experts.{n}.{name}" for n in range(64) for name in ("up", "down")]
    names = ["embed", *(f"layers.{n}.{part}" for n in range(200) for part in parts), "head"]
    text = outline(names, "layers.90.experts.7.up", ["layers.150.experts.0.up", "head"])
    lines = decode_outline(text)
    assert len(text) <= MAX_TEXT_CHARS
    assert [line.name for line in lines if line.mark in (Mark.PARENT, Mark.ORIGIN)] == [
        *("layers", "90", "experts", "7", "up")
    ]
    assert [sum(each.layers for each in lines if each.depth == n) for n in range(5)] == [
        *(3, 200, 1, 64, 2)
    ]
    assert [line.name for line in lines if line.mark is Mark.INVALID] == ["", "head"]


def test_a_name_cannot_add_a_line():
    [line] = decode_outline(outline(["a\n0\to\t1\tb"], None, []))
    assert line.mark is Mark.NONE_SEEN
