#include "self_test/verdicts.h"

#include <cmath>

#include "base/error.h"

namespace qnn_llama {

std::string shape(const Step& step) {
  return cat(" of ", step.tokens, " at context ", step.context);
}

void Verdicts::loaded(double ms, const std::string& notes) const {
  on_result_(Json::object(
      {{"kind", "load"}, {"name", "load"}, {"verdict", "ok"}, {"ms", ms}, {"notes", notes}}));
}

bool Verdicts::check(const std::string& kind, const std::string& size, const std::string& needs,
                     const std::function<void()>& action) {
  Json result = Json::object({{"kind", kind}, {"name", kind + size}, {"verdict", "skip"}});
  bool sound = false;
  if (!needs.empty()) {
    result.set("needs", needs);
  } else {
    distance_ = 0, ms_ = INFINITY;
    try {
      action();
      sound = distance_ <= limit_;
      result.set("ms", ms_);
      result.set("distance", distance_);
      result.set("limit", limit_);
    } catch (const Error& error) {
      if (error.code() != Code::kBackend) throw;
      result.set("error", error.cause());
    }
    result.set("verdict", sound ? "ok" : "fail");
    if (!sound) failed_ += cat(failed_.empty() ? "the " : ", the ", kind, size);
  }
  on_result_(result);
  return sound;
}

void Verdicts::require_sound() const {
  if (all_sound()) return;
  throw Error(Code::kBackend, "the self-test fails for " + failed_,
              "run python -m llm.doctor --device, which tells a fault of the device from one of "
              "this file");
}

}  // namespace qnn_llama
