// qnn_llama::embedding.out: rows of a quantized table, in the encoding of the first HTP segment.
#include <executorch/extension/kernel_util/make_boxed_from_unboxed_functor.h>
#include <executorch/runtime/kernel/kernel_includes.h>

#include <algorithm>
#include <cmath>

namespace qnn_llama {
namespace {

using executorch::aten::ScalarType;
using executorch::aten::Tensor;
using executorch::runtime::KernelRuntimeContext;

// In float32 and in this order, with ties to even, as the simulation computes it.
template <typename T>
void requantize(const T* row, size_t width, float row_scale, float scale, float zero_point,
                uint16_t* out) {
  for (size_t i = 0; i < width; ++i) {
    const float value = std::nearbyint(row[i] * row_scale / scale) + zero_point;
    out[i] = static_cast<uint16_t>(std::min(65535.0f, std::max(0.0f, value)));  // NaN gives 0
  }
}

Tensor& embedding_out(KernelRuntimeContext& context, const Tensor& table, const Tensor& scales,
                      const Tensor& ids, double scale, int64_t zero_point, Tensor& out) {
  const bool narrow = table.scalar_type() == ScalarType::Char;
  const bool types = (narrow || table.scalar_type() == ScalarType::Short) &&
                     scales.scalar_type() == ScalarType::Float &&
                     ids.scalar_type() == ScalarType::Int &&
                     out.scalar_type() == ScalarType::UInt16;
  ET_KERNEL_CHECK_MSG(context, types, InvalidArgument, out, "embedding: wrong types");
  const bool shapes = table.dim() == 2 && scales.numel() == table.size(0) &&
                      out.numel() == ids.numel() * table.size(1);
  ET_KERNEL_CHECK_MSG(context, shapes, InvalidArgument, out, "embedding: wrong shapes");

  const size_t width = table.size(1);
  for (ssize_t i = 0; i < ids.numel(); ++i) {
    const int32_t id = ids.const_data_ptr<int32_t>()[i];
    ET_KERNEL_CHECK_MSG(context, id >= 0 && id < table.size(0), InvalidArgument, out,
                        "embedding: no row %d", id);
    const auto write = [&](const auto* rows) {
      requantize(rows + id * width, width, scales.const_data_ptr<float>()[id], float(scale),
                 float(zero_point), out.mutable_data_ptr<uint16_t>() + i * width);
    };
    narrow ? write(table.const_data_ptr<int8_t>()) : write(table.const_data_ptr<int16_t>());
  }
  return out;
}

}  // namespace
}  // namespace qnn_llama

EXECUTORCH_LIBRARY(qnn_llama, "embedding.out", qnn_llama::embedding_out);
