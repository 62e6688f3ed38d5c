// Streams float32 rows into a NumPy file, which appears when it is complete.
#pragma once

#include <string>

#include "base/bytes.h"
#include "base/error.h"
#include "base/os.h"

namespace qnn_llama {

class NpyWriter {
 public:
  NpyWriter(const std::string& path, size_t columns) : file_(path), columns_(columns) {
    write_header();
  }

  void add_row(const float* values) {
    file_.write({reinterpret_cast<const char*>(values), columns_ * sizeof(float)});
    ++rows_;
  }

  void commit() {
    file_.rewind();
    write_header();
    file_.commit();
  }

 private:
  // Always 128 bytes, so that it can be rewritten once the rows are counted.
  void write_header() {
    constexpr uint16_t kSize = 118;
    std::string header =
        cat("{'descr': '<f4', 'fortran_order': False, 'shape': (", rows_, ", ", columns_, "), }");
    header.resize(kSize - 1, ' ');
    file_.write({"\x93NUMPY\x01\x00", 8});
    file_.write(bytes_of(kSize));
    file_.write(header + '\n');
  }

  AtomicFile file_;
  size_t columns_;
  size_t rows_ = 0;
};

}  // namespace qnn_llama
