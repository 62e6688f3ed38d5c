#include "file/methods.h"

#include "file/flatbuffer.h"

namespace qnn_llama {
namespace {

// The numbers of fields in ExecuTorch's program.fbs, which only ever appends to its tables.
enum ProgramField { kPlans = 1, kSegments = 4 };
enum PlanField { kName = 0, kValues = 2, kOperators = 6, kDelegates = 7 };
enum DelegateField { kData = 1 };
enum DataField { kSegmentIndex = 1 };
enum SegmentField { kOffset = 0, kSize = 1 };
enum OperatorField { kOpName = 0, kOverload = 1 };
enum ValueField { kContent = 1 };
enum TensorField { kScalarType = 0, kSizes = 2 };

constexpr int8_t kInt8 = 1;         // ExecuTorch's ScalarType::Char
constexpr size_t kSegmentsAt = 24;  // where the file's header says where the segments start
// ExecuTorch's QNN delegate puts a header of its own before a binary.
constexpr uint32_t kBinaryMagic = 0x5678ABCD;
constexpr size_t kBinarySizeAt = 12, kBinaryAt = 256;

void require(bool sound, std::string_view method) {
  if (!sound) throw Error(Code::kBadFile, cat("its method '", method, "' is invalid"));
}

GraphMethod read_graph(std::string_view program, const FlatTable& delegate, std::string_view name) {
  const auto part = [&](std::string_view whole, uint64_t offset, uint64_t size) {
    require(offset <= whole.size() && size <= whole.size() - offset, name);
    return whole.substr(offset, size);
  };
  const std::vector<FlatTable> segments = FlatTable::root(program).tables(kSegments);
  const auto index = delegate.table(kData).number<uint32_t>(kSegmentIndex);
  require(index < segments.size(), name);
  const auto start = load<uint64_t>(part(program, kSegmentsAt, sizeof(uint64_t)).data());
  const std::string_view segment = part(program, start + segments[index].number<uint64_t>(kOffset),
                                        segments[index].number<uint64_t>(kSize));
  const char* header = part(segment, 0, kBinaryAt).data();
  require(load<uint32_t>(header) == kBinaryMagic, name);
  return {part(segment, kBinaryAt, load<uint64_t>(header + kBinarySizeAt))};
}

// The values are the op's arguments in order: table, scales, ids, scale, zero point and output.
EmbeddingMethod read_embedding(const std::vector<FlatTable>& values, std::string_view name) {
  require(values.size() == 6, name);
  const auto value = [&](int index) { return values[index].table(kContent); };
  const std::vector<int32_t> table = value(0).integers(kSizes), ids = value(2).integers(kSizes);
  require(table.size() == 2 && ids.size() == 1 && table[0] > 0 && table[1] > 0 && ids[0] > 0, name);
  return {size_t(table[0]),
          size_t(table[1]),
          size_t(ids[0]),
          value(0).number<int8_t>(kScalarType) == kInt8 ? 1u : 2u,
          static_cast<float>(value(3).number<double>(0)),
          static_cast<float>(value(4).number<int64_t>(0))};
}

}  // namespace

Methods read_methods(std::string_view program) {
  Methods methods;
  for (const FlatTable& plan : FlatTable::root(program).tables(kPlans)) {
    const std::string name(plan.string(kName));
    std::vector<std::string> ops;
    for (const FlatTable& op : plan.tables(kOperators)) {
      ops.push_back(cat(op.string(kOpName), ".", op.string(kOverload)));
    }
    if (const std::vector<FlatTable> delegates = plan.tables(kDelegates); !delegates.empty()) {
      methods[name] = read_graph(program, delegates[0], name);
    } else if (ops.size() == 1 && ops[0] == "qnn_llama::embedding.out") {
      methods[name] = read_embedding(plan.tables(kValues), name);
    } else {
      methods[name] = CpuMethod{std::move(ops)};
    }
  }
  return methods;
}

}  // namespace qnn_llama
