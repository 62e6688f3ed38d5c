// Ways to rewrite a history for a template that rejects it. None loses any text, and none moves a
// user's or a tool's text into a message of the system or the assistant, where marks are tokens.
#pragma once

#include "history/history.h"

namespace qnn_llama::repairs {

// In tool_repairs.cpp.
void complete_tools(History& history);       // each gets a description and parameters
void complete_parameters(History& history);  // each gets a description and a type
void simplify_types(History& history);       // a list of types, or an unusual one, becomes `anyOf`
void wrap_broken_arguments(History& history);
void name_results(History& history);
void shorten_call_ids(History& history);
void split_calls(History& history);  // each is a message of its own, followed by its result
void write_calls_as_text(History& history);

// In turn_repairs.cpp.
void join_system_prompts(History& history);
void give_later_system_messages_to_user(History& history);
void join_turns(History& history);  // of the same role, in a row
void add_missing_turns(History& history);
void give_system_prompt_to_user(History& history);

}  // namespace qnn_llama::repairs
