"""The options that ExecuTorch's QNN delegate reads, when it compiles and when it runs."""

from executorch.backends.qualcomm.serialization import qc_schema as schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

from llm.qnn.socs import Soc


def _options(soc: Soc, **htp: int) -> schema.QnnExecuTorchOptions:
    burst = schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst
    backend = schema.QnnExecuTorchBackendOptions(
        schema.QnnExecuTorchBackendType.kHtpBackend,
        schema.QnnExecuTorchHtpBackendOptions(performance_mode=burst, **htp),
    )
    return schema.QnnExecuTorchOptions(
        schema._soc_info_table[schema.QcomChipset[soc.name]], backend
    )


def compile_options(soc: Soc, shared_weights: bool) -> bytes:
    options = _options(soc, use_weight_sharing=shared_weights)
    # Only the debug log gives DDR traffic, and the handle of the profile with the cycle estimate.
    options.log_level = schema.QnnExecuTorchLogLevel.kLogLevelDebug
    options.profile_level = schema.QnnExecuTorchProfileLevel.kProfileDetailed
    return bytes(option_to_flatbuffer(options))


def run_options(soc: Soc, emulator: bool, spill_fill: int) -> bytes:
    """On a device all contexts share one spill-fill buffer, of the largest size that any needs."""
    options = _options(soc, use_multi_contexts=spill_fill > 0, max_sf_buf_size=spill_fill)
    options.log_level = schema.QnnExecuTorchLogLevel.kLogLevelError
    options.shared_buffer = not emulator
    return bytes(option_to_flatbuffer(options))
