"""Turns segments into the objects of ExecuTorch's QNN binding."""

from typing import Any

import numpy as np
from safetensors import safe_open

from llm.qnn import sdk
from llm.qnn.ir import Filter, Op, Param, Segment, Value
from llm.quant.sums import half_precision, rounding_bias

_Spec = tuple[str, str, dict[str, Any], np.ndarray]  # data type, kind of encoding, encoding, data


class Wrappers:
    """Must outlive the compilation: QNN reads the weights from here, one copy for all graphs."""

    def __init__(self) -> None:
        self._qnn = sdk.binding()
        self._filters: dict[Filter, _Spec] = {}

    def graph(self, segment: Segment) -> list[Any]:
        # The delegate binds inputs by the index in their names, and outputs in order of creation.
        tensors: dict[Value | Filter, Any] = {}
        for i, value in enumerate(segment.inputs.values()):
            tensors[value] = self._activation(f"input_{i}_{value.name}", "APP_WRITE", value)
        for value in segment.outputs.values():
            tensors[value] = self._activation(f"output_{value.name}", "APP_READ", value)
        wrapped = []
        for op in segment.ops:
            assert isinstance(op, Op)
            for x in (*op.inputs, *op.outputs):
                if x not in tensors:
                    tensors[x] = self._inner(x)
            wrapper = self._qnn.PyQnnOpWrapper(f"{op.outputs[0].name}.op", op.package, op.type)
            wrapper.AddInputTensors([tensors[x] for x in op.inputs])
            wrapper.AddOutputTensors([tensors[x] for x in op.outputs])
            for name, param in op.params.items():
                self._add_param(wrapper, name, param)
            wrapped.append(wrapper.GetOpWrapper())
        return wrapped

    def _inner(self, x: Value | Filter) -> Any:
        if isinstance(x, Value):
            return self._activation(x.name, "NATIVE" if x.data is None else "STATIC", x)
        if x not in self._filters:
            self._filters[x] = self._read(x)
        spec = self._filters[x]
        return self._tensor(x.name, "STATIC", spec[3].shape, spec, copy=False)

    def _activation(self, name: str, kind: str, value: Value) -> Any:
        if value.encoding is None:
            flags: _Spec = "BOOL_8", "UNDEFINED", {}, np.array([])
            return self._tensor(name, kind, value.shape, flags, copy=False)
        bits = value.encoding.bits
        encoding = {"scale": value.encoding.scale, "offset": -value.encoding.zero_point}
        data = np.frombuffer(value.data or b"", f"<u{bits // 8}")
        spec = f"UFIXED_POINT_{bits}", "SCALE_OFFSET", encoding, data
        return self._tensor(name, kind, value.shape, spec, copy=value.data is not None)

    def _tensor(self, name: str, kind: str, shape: tuple[int, ...], spec: _Spec, copy: bool) -> Any:
        qnn, (dtype, style, encoding, data) = self._qnn, spec
        return qnn.TensorWrapper(
            name,
            getattr(qnn.Qnn_TensorType_t, f"QNN_TENSOR_TYPE_{kind}"),
            getattr(qnn.Qnn_DataType_t, f"QNN_DATATYPE_{dtype}"),
            getattr(qnn.Qnn_QuantizationEncoding_t, f"QNN_QUANTIZATION_ENCODING_{style}"),
            encoding,
            len(shape),
            list(shape),
            [],
            data,
            copy,
        )

    def _read(self, x: Filter) -> _Spec:
        with safe_open(x.file, "np") as file:
            stored = {
                part: file.get_slice(f"{x.layer}.{part}")[x.rows.start : x.rows.stop]
                for part in ("scales", "values", "multipliers")
                if f"{x.layer}.{part}" in set(file.keys())
            }
        raised = np.maximum(stored["scales"], np.float32(x.least_scale))
        values, faint = stored["values"].copy(), raised > stored["scales"]
        values[faint] = np.round(values[faint] * (stored["scales"] / raised)[faint, None])
        zero = np.zeros(len(raised))  # the output's zero point, where HTP adds it to the sums
        if x.input_over_output:
            factors = half_precision(raised.astype(np.float64) * x.input_over_output)
            raised, zero = factors / x.input_over_output, x.output_zero_point / factors
        scales = np.zeros(len(x.rows), [("scale", np.float32), ("offset", np.int32)])
        scales["scale"] = raised * (x.bias_unit or 1)
        if x.bias_unit:
            bias = np.round((np.frombuffer(x.bias, np.float32) if x.bias else 0) / scales["scale"])
            if x.input_zero_point is not None:
                layer, floors = stored | {"values": values}, bool(x.input_over_output)
                bias = rounding_bias(layer, x.input_zero_point, bias + zero, floors) - zero
            encoding = {"axis": 0, "scale_offset": scales}
            return "SFIXED_POINT_32", "AXIS_SCALE_OFFSET", encoding, bias.astype(np.int32)

        hwio = np.ascontiguousarray(values.T)[None, None]
        if x.bits > 4:
            encoding = {"axis": 3, "scale_offset": scales}
            return f"SFIXED_POINT_{x.bits}", "AXIS_SCALE_OFFSET", encoding, hwio
        hwio &= 0x0F  # QNN takes a 4-bit value in the low half of a byte
        if "multipliers" not in stored:
            encoding = {"axis": 3, "scale_offset": scales, "bitwidth": 4}
            return "SFIXED_POINT_8", "BW_AXIS_SCALE_OFFSET", encoding, hwio
        encoding = {
            "axis": 3,
            "block_scale_offset": scales,
            "num_blocks_per_axis": stored["multipliers"].shape[1],
            "block_scales": stored["multipliers"].flatten(),
            "block_scale_bitwidth": 4,
            "block_storage_type": self._qnn.QNN_BLOCKWISE_EXPANSION_BITWIDTH_SCALE_STORAGE_8,
        }
        return "SFIXED_POINT_8", "BLOCKWISE_EXPANSION", encoding, hwio

    def _add_param(self, wrapper: Any, name: str, param: Param) -> None:
        array = np.array(param)
        if array.dtype.kind == "b":
            dtype = "BOOL_8"
        elif array.dtype.kind == "f":
            dtype, array = "FLOAT_32", array.astype(np.float32)
        elif array.min() < 0:
            dtype, array = "INT_32", array.astype(np.int32)
        else:
            dtype, array = "UINT_32", array.astype(np.uint32)
        kind = getattr(self._qnn.Qnn_DataType_t, f"QNN_DATATYPE_{dtype}")
        if array.ndim:
            wrapper.AddTensorParam(name, kind, array.ndim, list(array.shape), array, True)
        else:
            wrapper.AddScalarParam(name, kind, {"data": array.item()})
