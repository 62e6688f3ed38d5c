"""What the messages of FastRPC, QNN and the system's loader mean, and what to do about them."""

import re
import signal

from llm.device.remote.links import LOST
from llm.errors import UserError

_SMALLER = "export with --scheme 16a4w or a shorter --context, or choose a smaller model"

# One fault prints a chain of errors, and many chains end alike. So the specific come first.
_KNOWN = (
    (
        r"lib[ac]dsprpc\.so.*(not found|cannot open|not accessible)",
        "the system has no FastRPC library (libcdsprpc.so)",
        "on Linux install the board's fastrpc package, and link libcdsprpc.so to its "
        "libcdsprpc.so.1; on Android this firmware does not offer the NPU",
    ),
    (
        r"version .(GLIBC|GLIBCXX|CXXABI)_[\d.]+. not found",
        "the board's C or C++ library is older than these files need",
        "build the runner with the board's toolchain, and set QNN_SDK_ROOT to an SDK made for it",
    ),
    (
        r"error while loading shared libraries|CANNOT LINK EXECUTABLE",
        "the runner needs a library or a symbol that the device lacks",
        "put that library beside the runner on this computer, and deploy again",
    ),
    (
        r"qnn_llama_runner: (can't execute: )?Permission denied|failed to map segment",
        "the device's folder does not allow programs to run",
        "choose another with LLM_DEVICE_DIR; on Android it must be under /data/local/tmp",
    ),
    (
        r"newer context binary on old SDK",
        "the device's QNN is older than the one that compiled the file",
        "set QNN_SDK_ROOT to a newer SDK",
    ),
    (
        r"(Skel|Stub|Prepare) lib id mismatch",
        "QNN's libraries on the device come from different versions",
        "check that QNN_SDK_ROOT holds one whole SDK, and that the device's own QNN, as in "
        "/usr/lib/rfsa/adsp, is not found first",
    ),
    (
        r"Unsupported SoC model|SnapdragonModel\) is unknown|Unsupported SnapdragonModel"
        r"|No Snapdragon SOC detected",
        "this QNN does not know the device's SoC",
        "set QNN_SDK_ROOT to a newer SDK",
    ),
    (
        r"Request feature (arch|vtcm size) with value|Unsupported HTP Arch",
        "the file was compiled for another NPU than the device's",
        "export again with the device's --soc",
    ),
    (
        r"Failed to find available PD",
        "the model is larger than the NPU's processes can hold",
        _SMALLER,
    ),
    (
        r"fastrpc memory map for fd.*failed|Failed to map (shared )?weights"
        r"|Could not allocate persistent weights",
        "the NPU could not map the model's weights",
        f"close other apps or restart the device; else export with more --shards, or {_SMALLER}",
    ),
    (
        r"createUnsignedPD",
        "the firmware does not let unsigned code run on the NPU",
        "use firmware that allows unsigned protection domains; only the device's maker can sign",
    ),
    (
        r"/dev/(fastrpc|adsprpc|dma_heap)\S*.*Permission denied|apps_dev_init failed",
        "the NPU's device file cannot be opened",
        "on Linux give your user access to /dev/fastrpc-cdsp and /dev/dma_heap/system; on Android "
        "restart the phone",
    ),
    (
        r"Failed in loading stub",
        "QNN cannot load its stub for this NPU",
        "check that the file was exported for this device's SoC, and that it has libcdsprpc.so",
    ),
    (
        r"Failed to load skel|Unable to load Skel|qnn_open failed|Transport layer setup failed",
        "the NPU cannot load QNN's skel library",
        "check that the file was exported for this device's SoC; on Linux, that the cdsp "
        "remoteproc is running and the board's DSP libraries are installed; `adb logcat` or "
        "`journalctl` shows where FastRPC looked",
    ),
    (
        r"Failed to register op package",
        "the NPU cannot load an op package",
        "build its libraries for this HTP version, with the QNN SDK that the device runs",
    ),
    (
        r"SSR (detected|in progress)|NPU crashed",
        "the NPU crashed and restarted",
        "run it again; if it repeats, export with more --shards",
    ),
)


def diagnose(status: int, errors: str) -> UserError | None:
    """From the exit status and the standard error of a runner that failed."""
    for pattern, cause, fix in _KNOWN:
        if re.search(pattern, errors, re.IGNORECASE):
            return UserError(cause, fix)
    if status == LOST:
        return UserError("the connection to the device was lost", "run the command again")
    if status == 128 + signal.SIGKILL:
        return UserError("the device killed the runner, most likely for want of memory", _SMALLER)
    if status == 128 + signal.SIGILL:
        return UserError("the device's processor cannot run the runner", "build it for plain ARMv8")
    return None
