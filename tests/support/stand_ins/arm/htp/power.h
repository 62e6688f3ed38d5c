// Votes for the NPU's clocks.
#pragma once

#include <algorithm>

#include "state.h"

namespace {

constexpr uint32_t kHighestVoltage = 0xA0;

// The NPU follows the highest vote.
void log_clocks_in_force() {
  uint32_t voltage = 0;
  bool fast_ddr = false;
  for (const Voter& voter : state.voters) {
    voltage = std::max(voltage, voter.voltage);
    fast_ddr |= voter.fast_ddr;
  }
  fails("in_force", voltage, fast_ddr);
}

// A device that refuses votes does so each time.
#define POWER_CALL(name, ...)                                            \
  static bool refuses = false;                                           \
  if (refuses |= fails(name, ##__VA_ARGS__)) return planted_fault(name); \
  if (const Status crash = crashes(name)) return crash

Status create_voter(uint32_t device, uint32_t core, uint32_t* voter) {
  require(state.device, "votes need the device");
  POWER_CALL("createPowerConfigId", device, core);
  state.voters.push_back({* voter = ++state.last_voter});
  return 0;
}

std::vector<Voter>::iterator live_voter(uint32_t id) {
  const auto is_it = [&](const Voter& voter) { return voter.id == id; };
  const auto found = std::find_if(state.voters.begin(), state.voters.end(), is_it);
  require(found != state.voters.end(), "only a live voter is used");
  return found;
}

Status destroy_voter(uint32_t id) {
  state.voters.erase(live_voter(id));
  CALL("destroyPowerConfigId");
  return 0;
}

Status vote(uint32_t id, const void* const* options) {
  Voter& voter = *live_voter(id);
  POWER_CALL("setPowerConfig");
  for (; *options; ++options) {
    const auto word = [&](int index) { return at<uint32_t>(*options, 4 * index); };
    if (word(0) == 2) {
      if (fails("rpc_latency", word(1))) return kFailed;
    } else if (word(0) == 3) {
      if (fails("rpc_polling", word(1))) return kFailed;
      voter.polls = word(1) > 0;
    } else if (word(0) == 7) {
      require(voter.voltage == kHighestVoltage && voter.polls,
              "DDR's performance mode follows the highest voltage and polling");
      if (fails("fast_ddr", word(1))) return kFailed;
      voter.fast_ddr = word(1);
    } else {
      require(word(0) == 1, "a power option is a known one");
      require(word(1) == id, "a vote names its voter");
      require(word(2) == 1 && word(5) == 1 && word(7) == 0 && word(9) == 1 && word(13) == 1,
              "a vote sets scaling, latency, bus and core, and leaves sleep alone");
      for (const int index : {11, 12, 14, 15, 16}) require(word(index) == word(10), "one voltage");
      fails("clocks", word(3), word(4), word(6), word(10));
      voter.voltage = word(3) ? 0 : word(10);
    }
  }
  return 0;
}

Status get_infrastructure(const void** calls) {
  static const void* table[] = {nullptr, reinterpret_cast<void*>(create_voter),
                                reinterpret_cast<void*>(destroy_voter),
                                reinterpret_cast<void*>(vote), nullptr};
  POWER_CALL("deviceGetInfrastructure");
  *calls = table;
  return 0;
}

}  // namespace
