"""The options of ExecuTorch's QNN delegate: for compiling, and for a stock ExecuTorch that runs."""

from collections.abc import Sequence

from executorch.backends.qualcomm.serialization import qc_schema as schema
from executorch.backends.qualcomm.serialization.qc_schema_serialize import option_to_flatbuffer

from llm.base import files
from llm.qnn.packages import OpPackage
from llm.spec.socs import Soc

_Platform, _Target = schema.QnnExecuTorchOpPackagePlatform, schema.QnnExecuTorchOpPackageTarget
# The delegate takes the entries of its own platform, and to it a Linux board is an unknown one.
_DEVICES = (_Platform.AARCH64_ANDROID, _Platform.UNKNOWN)


def soc_model(name: str) -> int:
    """QNN's number for a SoC."""
    return int(schema.QcomChipset[name])


def _options(soc: Soc, **htp: int) -> schema.QnnExecuTorchOptions:
    burst = schema.QnnExecuTorchHtpPerformanceMode.kHtpBurst
    backend = schema.QnnExecuTorchBackendOptions(
        schema.QnnExecuTorchBackendType.kHtpBackend,
        schema.QnnExecuTorchHtpBackendOptions(performance_mode=burst, **htp),
    )
    return schema.QnnExecuTorchOptions(
        schema._soc_info_table[schema.QcomChipset[soc.name]], backend
    )


def compile_options(soc: Soc, shared_weights: bool, packages: Sequence[OpPackage] = ()) -> bytes:
    options = _options(soc, use_weight_sharing=shared_weights)
    # Only the debug log gives DDR traffic, and the handle of the profile with the cycle estimate.
    options.log_level = schema.QnnExecuTorchLogLevel.kLogLevelDebug
    options.profile_level = schema.QnnExecuTorchProfileLevel.kProfileDetailed
    options.op_package_options.op_package_infos = [_on_host(package) for package in packages]
    return bytes(option_to_flatbuffer(options))


def run_options(
    soc: Soc, emulator: bool, spill_fill: int, packages: Sequence[OpPackage] = ()
) -> bytes:
    """On a device all binaries share one spill-fill buffer, of the largest size that any needs."""
    spill_fill = 0 if emulator else spill_fill  # the emulator refuses to share one
    options = _options(soc, use_multi_contexts=spill_fill > 0, max_sf_buf_size=spill_fill)
    options.log_level = schema.QnnExecuTorchLogLevel.kLogLevelError
    options.shared_buffer = not emulator
    for package in packages:
        on_host = _info(package, package.libraries["host"].name, _Target.CPU, _Platform.X86_64)
        options.op_package_options.op_package_infos += [on_host, *_on_devices(package)]
    return bytes(option_to_flatbuffer(options))


def _on_host(package: OpPackage) -> schema.QnnExecuTorchOpPackageInfo:
    path = package.libraries["host"]
    info = _info(package, str(path), _Target.CPU, _Platform.X86_64)
    # The delegate ignores this field. The options are a cache key, so a rebuilt library recompiles.
    info.custom_op_name = files.digest(path)
    return info


def _on_devices(package: OpPackage) -> list[schema.QnnExecuTorchOpPackageInfo]:
    """By bare name: the libraries are sent to the runner's folder."""
    return [
        _info(package, package.libraries[kind].name, target, platform)
        for platform in _DEVICES
        for kind, target in (("cpu", _Target.CPU), ("htp", _Target.HTP))
        if kind in package.libraries
    ]


def _info(
    package: OpPackage, path: str, target: int, platform: int
) -> schema.QnnExecuTorchOpPackageInfo:
    return schema.QnnExecuTorchOpPackageInfo(
        package.name, path, package.interface, target, platform=platform
    )
