from itertools import product

import pytest

gguf = pytest.importorskip("gguf")
np = pytest.importorskip("numpy")


@pytest.fixture(scope="module")
def converted_tensors(tiny_gguf):
    tensors = gguf.GGUFReader(tiny_gguf).tensors
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in tensors}


@pytest.mark.parametrize(
    ("name", "source", "tolerance"),
    [
        ("output_norm", "norm", 0),
        ("token_embd", "embed_tokens", 0.004),
        ("blk.0.attn_v", "layers.0.self_attn.v_proj", 0.1),
        ("blk.0.ffn_up", "layers.0.mlp.up_proj", 0.1),
        ("blk.0.ffn_down", "layers.0.mlp.down_proj", 0.1),
    ],
)
def test_quantization_error_is_within_tolerance(converted_tensors, weights, name, source, tolerance):
    np.testing.assert_allclose(
        converted_tensors[f"{name}.weight"], weights[f"model.{source}.weight"], atol=tolerance, rtol=0
    )


@pytest.mark.parametrize(("projection", "head_count"), [("q", 2), ("k", 1)])
def test_rotary_head_halves_are_interleaved(converted_tensors, weights, projection, head_count):
    row_order = [
        32 * head + row + half_offset for head, row, half_offset in product(range(head_count), range(16), (0, 16))
    ]
    source = weights[f"model.layers.0.self_attn.{projection}_proj.weight"]
    np.testing.assert_allclose(
        converted_tensors[f"blk.0.attn_{projection}.weight"], source[row_order], atol=0.1, rtol=0
    )
