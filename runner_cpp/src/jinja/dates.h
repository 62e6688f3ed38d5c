// Dates, for chat templates that print one.
#pragma once

#include <ctime>
#include <iomanip>
#include <string>

#include "base/error.h"

namespace qnn_llama {

// strftime in English, whatever the app's locale.
inline std::string format_date(const std::tm& date, const std::string& pattern) {
  return cat(std::put_time(&date, pattern.c_str()));
}

}  // namespace qnn_llama
