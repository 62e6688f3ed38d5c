#pragma once

#include "base/json.h"

namespace qnn_llama {
using JsonValue = Json;
}  // namespace qnn_llama
