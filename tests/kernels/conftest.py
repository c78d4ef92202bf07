import numpy as np
import pytest
import torch


@pytest.fixture
def bfloat16_as_on_a_gpu(monkeypatch):
    """Patch Triton's interpreter, which multiplies bfloat16 bit patterns as is and rounds to bfloat16 towards zero."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    builder, handle, tl = interpreter.InterpreterBuilder, interpreter.TensorHandle, interpreter.tl
    original_dot, original_convert = builder.create_dot, interpreter._convert_float

    def convert_float(data, source, target, rounding):
        if (source, target) == (tl.float32, tl.bfloat16):
            return torch.tensor(data).bfloat16().view(torch.uint16).numpy()
        if (source, target) == (tl.bfloat16, tl.float32):
            return data.astype(np.uint32) << 16
        return original_convert(data, source, target, rounding)

    def widen_to_float32(value):
        if value.dtype != tl.bfloat16:
            return value
        return handle(convert_float(value.data, tl.bfloat16, tl.float32, None).view(np.float32), tl.float32)

    monkeypatch.setattr(interpreter, "_convert_float", convert_float)
    monkeypatch.setattr(
        builder,
        "create_dot",
        lambda self, a, b, *rest: original_dot(self, widen_to_float32(a), widen_to_float32(b), *rest),
    )
