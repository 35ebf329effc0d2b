import pytest
from support.lowered import converted, normal, parsed


@pytest.mark.parametrize(
    "body",
    [
        "y = com.microsoft.BiasGelu(x, b)",
        "y = com.microsoft.FastGelu(x, b)",
        "y = com.microsoft.QuickGelu(x)",
        "y = com.microsoft.FusedMatMul <alpha = 0.5, transB = 1> (x, x)",
        "y = com.microsoft.SkipLayerNormalization <epsilon = 0.1> (x, x, g, b, g)",
        "y = com.microsoft.SkipSimplifiedLayerNormalization <epsilon = 0.1> (x, x, g, b)",
        "y = SimplifiedLayerNormalization <epsilon = 0.1> (x, g)",
    ],
)
def test_onnxruntimes_fused_operators(body):
    model = parsed(f"g (float[2,4,4] x) => (float[2,4,4] y) {{ {body} }}", b=normal(4), g=normal(4, seed=1))
    model.opset_import.add(domain="com.microsoft", version=1)
    converted(model)
