#include "file/container.h"

#include "base/bytes.h"
#include "base/error.h"
#include "base/xxh64.h"

namespace qnn_llama {
namespace {

constexpr uint32_t kFormatVersion = 3;
constexpr std::string_view kMagic = "QNNLLM\r\n";
constexpr size_t kFooterSize = 32, kVersionAt = 8, kChecksumAt = 16, kMagicAt = 24;
constexpr char kExportIt[] = "make a file for this runner with `python -m llm.export MODEL`";

// Says what a file without our footer is. It only searches for names, since no parser may see
// bytes that are not verified.
[[noreturn]] void throw_foreign(std::string_view file, const std::string& name) {
  // ExecuTorch's header: "ET" at 4 and, if there are segments, "eh" at 8 and the size of the
  // program proper at 16.
  if (file.size() < 24 || file.substr(4, 2) != "ET") {
    throw Error(Code::kBadFile, cat(name, " is not a .pte file (", file.size(), " bytes)"),
                kExportIt);
  }
  const uint64_t size = file.substr(8, 2) == "eh" ? load<uint64_t>(file.data() + 16) : file.size();
  const auto names = [&](const char* word) { return file.substr(0, size).find(word) != file.npos; };
  if (size > file.size() || names("qnn_llama::")) {
    throw_damaged(name, cat("it is truncated or its end is altered (", file.size(), " bytes)"));
  }
  if (names("QnnBackend")) {
    throw Error(Code::kIncompatible,
                cat(name,
                    " was made by another QNN exporter, such as ExecuTorch's Qualcomm "
                    "llama.py, and has no manifest"),
                cat("run it with ExecuTorch's own qnn_llama_runner, or ", kExportIt));
  }
  for (const char* op : {"llama::custom_sdpa", "llama::sdpa_with_kv_cache"}) {
    if (!names(op)) continue;
    throw Error(Code::kIncompatible, cat(name, " was made for the CPU: it asks for ", op),
                cat("run it with ExecuTorch's llama_main, or ", kExportIt));
  }
  throw Error(Code::kIncompatible,
              cat(name, " is an ExecuTorch program with no manifest and no graphs for the NPU"),
              kExportIt);
}

}  // namespace

void throw_damaged(const std::string& name, const std::string& why) {
  throw Error(Code::kBadFile, cat(name, " is damaged: ", why), "copy or export it again");
}

Container open_container(std::string_view file, const std::string& name, bool verify_checksum) {
  if (file.size() < kFooterSize) throw_foreign(file, name);
  const size_t end = file.size() - kFooterSize;
  if (file.substr(end + kMagicAt) != kMagic) throw_foreign(file, name);

  const char* footer = file.data() + end;
  const auto version = load<uint32_t>(footer + kVersionAt);
  if (version > kFormatVersion) {
    throw Error(Code::kIncompatible,
                cat(name, " has format ", version, ", newer than the format ", kFormatVersion,
                    " that this runner reads"),
                "update the runner, or export the model with this version of qnn-llm");
  }
  const auto identity = load<uint64_t>(footer + kChecksumAt);
  if (verify_checksum && xxh64(file.substr(0, end + kChecksumAt)) != identity) {
    throw_damaged(name, "its checksum does not match, so it was altered after the export");
  }
  const auto size = load<uint64_t>(footer);
  if (version == 0 || size > end) throw_damaged(name, "its footer is invalid");
  return {file.substr(0, end - size), file.substr(end - size, size), identity};
}

}  // namespace qnn_llama
