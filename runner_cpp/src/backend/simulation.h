// The kit's simulation in the place of QNN. This hook is private: llm/pipeline/backend.py is its
// only user, and mirrors these structs.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

#include "engine/program.h"
#include "model/model.h"

namespace qnn_llama {

// A step's buffers are ids, cos, sin, the mask and the cache's entries; then their updates and the
// step's output. The opening step's lack the mask and the cache's entries. A head's are its input,
// the logits, and the query if it is rescored.
struct SimulatedCall {
  enum Kind : int32_t { kStep, kOpening, kHead };

  Kind kind;
  int32_t tokens;  // that the buffers hold
  int32_t rows;    // of them that are in use
  size_t count;    // of buffers
  char* const* buffers;
  const size_t* bytes;
  const char* error;  // the callback clears it once it has succeeded, or replaces it
};

struct Simulation {
  uint64_t identity;  // of the file that it simulates
  size_t hidden, head_dim;
  void (*run)(SimulatedCall*);  // must outlive the sessions
};

// Whether the sessions that this thread opens run on a simulation.
bool simulating();

// A program on this thread's simulation. That computes a step as a whole, so each of the model's
// steps is left with one segment.
std::shared_ptr<Program> open_simulation(Model& model);

}  // namespace qnn_llama

// Sets this thread's simulation. Null brings QNN back.
extern "C" void qnn_llama_private_simulate(const qnn_llama::Simulation* simulation);
