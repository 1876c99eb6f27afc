"""What the MetaSchedule examples share: a stack of convolution, bias and ReLU layers in Relax."""

import numpy as np
import tvm
from numpy.lib.stride_tricks import sliding_window_view
from tvm import relax


class Model:
    def __init__(self, input_shape, layers):
        """Each layer is a number of 3×3 filters and a stride."""
        rng = np.random.default_rng(0)
        self.input = rng.standard_normal(input_shape, "float32")
        self.layers = []
        channels = input_shape[1]
        for filters, stride in layers:
            kernel = rng.standard_normal((filters, channels, 3, 3), "float32") / channels**0.5 / 2
            bias = rng.standard_normal((1, filters, 1, 1), "float32")
            self.layers.append((kernel, bias, stride))
            channels = filters

    def module(self):
        builder = relax.BlockBuilder()
        x = image = relax.Var("image", relax.TensorType(self.input.shape, "float32"))
        with builder.function("main", [image]):
            with builder.dataflow():
                for kernel, bias, stride in self.layers:
                    x = relax.op.nn.conv2d(x, relax.const(kernel), strides=stride, padding=1)
                    x = builder.emit(relax.op.nn.relu(x + relax.const(bias)))
                x = builder.emit_output(x)
            builder.emit_func_output(x)
        return builder.get()

    def check(self, executable):
        """Run a build of the model, and compare its output with NumPy's."""
        machine = relax.VirtualMachine(executable, tvm.cpu())
        output = machine["main"](tvm.runtime.tensor(self.input)).numpy()
        x = self.input
        for kernel, bias, stride in self.layers:
            padded = np.pad(x, [(0, 0), (0, 0), (1, 1), (1, 1)])
            windows = sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
            x = np.maximum(np.einsum("nchwij,fcij->nfhw", windows, kernel, optimize=True) + bias, 0)
        np.testing.assert_allclose(output, x, atol=1e-3)


SMALL = Model((1, 16, 28, 28), [(32, 1)])
RESNET_STAGE = Model((1, 64, 56, 56), [(64, 1), (128, 2), (128, 1)])
"""Three shapes of ResNet-18, for each of which `llvm_v0.04` has a record."""
