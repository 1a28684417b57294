"""onnxruntime, the judge of every label and witness."""

from collections.abc import Mapping, Sequence

import numpy as np
import onnx
import onnxruntime

from onnx_ops.errors import ModelError, one_line

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"


def has_cuda() -> bool:
    return CUDA in onnxruntime.get_available_providers()


class Session:
    """An onnxruntime session that gives the named tensors of a model, which need not be its outputs."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        tensors: Sequence[str],
        threads: int = 1,
        arena: bool = True,
        cuda: bool = False,
        gpu_bytes: float = 2**62,  # the most GPU memory that the session may take
    ) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        options.log_severity_level = 4
        options.enable_cpu_mem_arena = options.enable_mem_pattern = arena
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch needs the cores between runs
        declared = {output.name for output in proto.graph.output}
        extra = [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(tensors) if name not in declared]
        # Protobuf merges messages that are joined, which spares a copy of the weights.
        data = proto.SerializeToString() + onnx.ModelProto(graph=onnx.GraphProto(output=extra)).SerializeToString()
        # DEFAULT is cuDNN's plain sum of products. A search may choose an FFT or Winograd, or differ between runs.
        settings = {"use_tf32": "0", "cudnn_conv_algo_search": "DEFAULT", "gpu_mem_limit": str(int(gpu_bytes))}
        gpu = [(CUDA, settings)] if cuda else []
        if cuda:
            onnxruntime.preload_dlls()  # pip's CUDA and cuDNN are not on the system's search path
        try:
            # With its fallback on, onnxruntime would print a GPU's error and continue on the CPU, even in the middle of
            # a task.
            self._session = onnxruntime.InferenceSession(data, options, providers=[*gpu, CPU], enable_fallback=0)
        except Exception as error:  # onnxruntime's errors share no base class
            raise ModelError(f"onnxruntime cannot load the model: {one_line(error)}") from None

    @property
    def device(self) -> str:
        """`cuda` or `cpu`: where the session really runs. onnxruntime takes the CPU if CUDA's libraries do not load."""
        return "cuda" if CUDA in self._session.get_providers() else "cpu"

    def run(
        self, tensors: Sequence[str], feed: Mapping[str, np.ndarray], switch: onnxruntime.RunOptions | None = None
    ) -> dict[str, np.ndarray]:
        """The values of the named tensors for the inputs `feed`.

        Setting `switch.terminate` from another thread ends the run with an error, at its next node.
        """
        names = list(dict.fromkeys(tensors))
        try:
            return dict(zip(names, self._session.run(names, feed, switch), strict=True))
        except Exception as error:
            raise ModelError(f"onnxruntime cannot run the model: {one_line(error)}") from None
