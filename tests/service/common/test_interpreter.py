import subprocess
import sys

SCRIPT = """
import sys
from onnxsmith_service.common.interpreter import tune_interpreter

tune_interpreter()
import onnx_ir
import onnxsmith.pipeline.optimization

print("sympy.core" in sys.modules)
print((onnx_ir.SymbolicDim("batch") * 2).evaluate({"batch": 3}))
"""


def test_tune_interpreter_defers_sympy_until_first_use():
    output = subprocess.check_output([sys.executable, "-c", SCRIPT], text=True)
    assert output.split() == ["False", "6"]
