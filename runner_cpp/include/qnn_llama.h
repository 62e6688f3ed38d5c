/* Text generation from a .pte of qnn-llm, on Qualcomm's HTP or its emulator. See docs/runner.md.
 *
 * Use a session from one thread at a time; only cancelling, tokenizing and detokenizing may come
 * from another. Different sessions may run on different threads. All text is UTF-8, and so are
 * paths on Windows. A process that is forked while a session is open can neither use that session
 * nor open another; closing it there does nothing.
 *
 * The structs grow at their ends in later releases. The _sized functions keep programs that are
 * already compiled working. */
#ifndef QNN_LLAMA_H_
#define QNN_LLAMA_H_

#include <stddef.h>
#include <stdint.h>

#if defined(_WIN32) && defined(qnn_llama_EXPORTS)
#define QNN_LLAMA_API __declspec(dllexport)
#else
#define QNN_LLAMA_API
#endif

#ifdef __cplusplus
extern "C" {
#endif

typedef enum {
  QNN_LLAMA_OK = 0,
  QNN_LLAMA_INVALID_ARGUMENT = 1,
  QNN_LLAMA_IO_ERROR = 2,      /* a file cannot be read or written */
  QNN_LLAMA_BAD_FILE = 3,      /* a file is damaged, or is not one of ours */
  QNN_LLAMA_INCOMPATIBLE = 4,  /* a sound file, but for another runner, chip or model */
  QNN_LLAMA_BACKEND_ERROR = 5, /* QNN or ExecuTorch is missing or failed */
  QNN_LLAMA_TOO_LONG = 6,      /* the prompt does not fit the context */
  QNN_LLAMA_OUT_OF_MEMORY = 7,
  QNN_LLAMA_INTERNAL_ERROR = 8
} qnn_llama_status;

/* All zero gives the defaults. */
typedef struct {
  const char* system_prompt;    /* NULL: the chat template's own */
  const char* performance_mode; /* NULL: "burst" */
  int32_t context;              /* use at most this many tokens of the model's context */
  int32_t step_tokens;          /* use only the graphs that take this many tokens */
  int32_t raw;                  /* complete text, with no chat format */
  int32_t no_think;             /* switch off the model's thinking, if it has that switch */
  int32_t no_guess;             /* decode one token a step */
  int32_t no_checksum;          /* trust the file; QNN may crash on a damaged one */
  int32_t tokenize_only;        /* load no graphs: a reply holds only its prompt_ids */
  int32_t verbose;              /* print QNN's log */
  int32_t auto_truncation;      /* a chat request drops its oldest turns, unless it says not to */
  int32_t cache_mb;             /* MiB for earlier prompts' caches. 0: up to 256; negative: none */
  const char* adapter;          /* for turns, and for requests whose `model` names none */
} qnn_llama_options;

/* This one cannot grow, since it lies inside the request. */
typedef struct {
  float temperature;        /* 0: greedy */
  int32_t top_k;            /* 0: off */
  float top_p;              /* 1: off */
  float min_p;              /* 0: off */
  float repetition_penalty; /* 1: off */
  uint64_t seed;
} qnn_llama_sampling;

/* A callback returns 0 to go on and anything else to cancel. Its pointer lasts for the call. */
typedef int (*qnn_llama_text_callback)(void* user, const char* text, size_t size);
typedef int (*qnn_llama_logits_callback)(void* user, const float* logits, size_t count);

/* Start from qnn_llama_request_init. With neither `text` nor `ids`, the conversation so far (at
 * first, its system prompt) is read into the cache and nothing is generated. */
typedef struct {
  const char* text; /* the user's next message or, in a raw session, more text */
  size_t text_size;
  const int32_t* ids; /* in place of `text`: the whole sequence */
  size_t id_count;
  int32_t max_tokens; /* negative: until the model stops or the context is full */
  qnn_llama_sampling sampling;
  const char* const* stop_strings; /* the reply ends before the first of these */
  size_t stop_string_count;
  qnn_llama_text_callback on_text;     /* each piece of the reply: whole characters, unterminated */
  qnn_llama_logits_callback on_logits; /* the logits after each prompt token but a prefix */
  void* user;
  int64_t no_turn; /* leave the conversation and its cache as they were, as to get only logits */
} qnn_llama_request;

typedef enum {
  QNN_LLAMA_STOP_ID = 0, /* the model ended its reply */
  QNN_LLAMA_STOP_STRING = 1,
  QNN_LLAMA_STOP_MAX_TOKENS = 2,
  QNN_LLAMA_STOP_CONTEXT_FULL = 3,
  QNN_LLAMA_STOP_CANCELLED = 4
} qnn_llama_stop_reason;

/* The pointers last until the session next generates, resets, restores or closes. */
typedef struct {
  const char* text; /* followed by a NUL */
  size_t text_size;
  const int32_t* prompt_ids; /* all that the model has seen */
  size_t prompt_count;
  const int32_t* output_ids; /* with the stop id, if one came */
  size_t output_count;
  qnn_llama_stop_reason stop_reason;
  int32_t cached_tokens; /* of the prompt, those that were in the cache already */
  int32_t dropped_turns; /* old turns that left the conversation to make room for this one */
  int32_t decode_steps;  /* steps after the prompt, */
  int32_t verify_steps;  /* and those of them that checked guesses */
  double first_token_ms;
  double decode_ms; /* from the first token to the last */
} qnn_llama_reply;

typedef struct {
  int32_t context;     /* tokens that prompt and reply may take together */
  int32_t logit_count; /* in each row that on_logits gets */
  int32_t chat;        /* whether text is put in a chat format */
  int32_t emulated;    /* whether the graphs run on the emulator */
  /* A line for each slower fallback or idle option, and one more once raw text has been given a
   * token that its tokenizer may not add. It lasts until the session closes. */
  const char* notes;
} qnn_llama_info;

typedef struct qnn_llama_session qnn_llama_session;

/* The cause of this thread's latest failure and, on a second line, its fix. Control characters
 * in the names that it quotes are escaped, so it is safe to print. */
QNN_LLAMA_API const char* qnn_llama_last_error(void);

/* These tell the library how large the structs were when your program was compiled. It touches no
 * byte past that, and gives the fields that your program lacks their defaults. An older library
 * zeroes the results that it does not know, and refuses such settings unless they are zero.
 *
 * C and C++ use the inline functions below. A binding from another language calls these. */
QNN_LLAMA_API qnn_llama_status qnn_llama_open_sized(size_t options_size, const char* path,
                                                    const qnn_llama_options* options,
                                                    qnn_llama_session** session);
QNN_LLAMA_API qnn_llama_status qnn_llama_open_fd_sized(size_t options_size, int descriptor,
                                                       int64_t offset, int64_t length,
                                                       const qnn_llama_options* options,
                                                       qnn_llama_session** session);
QNN_LLAMA_API qnn_llama_status qnn_llama_get_info_sized(size_t info_size,
                                                        const qnn_llama_session* session,
                                                        qnn_llama_info* info);
QNN_LLAMA_API qnn_llama_status qnn_llama_request_init_sized(size_t request_size,
                                                            const qnn_llama_session* session,
                                                            qnn_llama_request* request);
QNN_LLAMA_API qnn_llama_status qnn_llama_generate_sized(size_t request_size, size_t reply_size,
                                                        qnn_llama_session* session,
                                                        const qnn_llama_request* request,
                                                        qnn_llama_reply* reply);
QNN_LLAMA_API qnn_llama_status qnn_llama_self_test_sized(size_t options_size, const char* path,
                                                         const qnn_llama_options* options,
                                                         qnn_llama_text_callback on_result,
                                                         void* user);

/* `options` may be NULL. Sessions on one model share its graphs, and may close in any order. */
static inline qnn_llama_status qnn_llama_open(const char* path, const qnn_llama_options* options,
                                              qnn_llama_session** session) {
  return qnn_llama_open_sized(sizeof *options, path, options, session);
}
/* The same for a model that lies inside a file, as an uncompressed asset does in an APK. A negative
 * `length` reaches to the end of the file. The caller may close `descriptor` after the call. */
static inline qnn_llama_status qnn_llama_open_fd(int descriptor, int64_t offset, int64_t length,
                                                 const qnn_llama_options* options,
                                                 qnn_llama_session** session) {
  return qnn_llama_open_fd_sized(sizeof *options, descriptor, offset, length, options, session);
}
QNN_LLAMA_API void qnn_llama_close(qnn_llama_session* session);

/* Runs each of the model's graphs, and compares its logits with those that the export stored. If
 * any is wrong it returns QNN_LLAMA_BACKEND_ERROR, and the error names it. It takes as much memory
 * as a session. `on_result` gets the JSON of each result, as in docs/runner.md; it may be NULL. */
static inline qnn_llama_status qnn_llama_self_test(const char* path,
                                                   const qnn_llama_options* options,
                                                   qnn_llama_text_callback on_result, void* user) {
  return qnn_llama_self_test_sized(sizeof *options, path, options, on_result, user);
}

static inline qnn_llama_status qnn_llama_get_info(const qnn_llama_session* session,
                                                  qnn_llama_info* info) {
  return qnn_llama_get_info_sized(sizeof *info, session, info);
}

/* Sets the model's own sampling, a random seed and no token limit. */
static inline qnn_llama_status qnn_llama_request_init(const qnn_llama_session* session,
                                                      qnn_llama_request* request) {
  return qnn_llama_request_init_sized(sizeof *request, session, request);
}

/* Runs one turn. `reply` may be NULL. After a failure the conversation is as it was before. */
static inline qnn_llama_status qnn_llama_generate(qnn_llama_session* session,
                                                  const qnn_llama_request* request,
                                                  qnn_llama_reply* reply) {
  return qnn_llama_generate_sized(sizeof *request, sizeof *reply, session, request, reply);
}

#define QNN_LLAMA_MAX_REQUEST_SIZE (4 << 20)

/* Answers a chat, text or Responses request: JSON in OpenAI's formats. See docs/chat.md, and
 * docs/embeddings.md for the requests of an embedder or a reranker.
 * It neither reads nor changes the turns of qnn_llama_generate, and is cancelled as they are.
 *
 * `on_chunk` gets the JSON of each chat.completion.chunk, and `reply` that of the chat.completion,
 * followed by a NUL. Either may be NULL. The reply lasts until the next request or the close. */
QNN_LLAMA_API qnn_llama_status qnn_llama_chat(qnn_llama_session* session, const char* request,
                                              size_t size, qnn_llama_text_callback on_chunk,
                                              void* user, const char** reply);

/* These two change nothing, and are safe in any thread and in a callback. No BOS is added. With
 * `controls`, control tokens such as <|im_end|> are recognised in a text, and spelt out from ids.
 * Without, they stay text, and are left out. A result lasts until this thread calls that function
 * again; the text is followed by a NUL. */
QNN_LLAMA_API qnn_llama_status qnn_llama_tokenize(const qnn_llama_session* session,
                                                  const char* text, size_t size, int controls,
                                                  const int32_t** ids, size_t* count);
QNN_LLAMA_API qnn_llama_status qnn_llama_detokenize(const qnn_llama_session* session,
                                                    const int32_t* ids, size_t count, int controls,
                                                    const char** text, size_t* size);

/* Ends the running turn after its current step. Safe in any thread and in a signal handler.
 *
 * With no turn running, it ends one that starts within a second. That turn runs no step, stops as
 * QNN_LLAMA_STOP_CANCELLED and stays out of the conversation. So a cancel that overtakes its turn
 * counts, and one that comes too late for its turn lapses. It ends at most one turn, and
 * qnn_llama_reset and qnn_llama_restore withdraw it. */
QNN_LLAMA_API void qnn_llama_cancel(qnn_llama_session* session);

/* Forgets all turns and all requests, and keeps the system prompt. */
QNN_LLAMA_API qnn_llama_status qnn_llama_reset(qnn_llama_session* session);

/* The conversation with its cache, and nothing that it has forgotten. The file appears whole or not
 * at all. A new one has mode 600, and one that is replaced keeps its mode. */
QNN_LLAMA_API qnn_llama_status qnn_llama_save(qnn_llama_session* session, const char* path);
QNN_LLAMA_API qnn_llama_status qnn_llama_restore(qnn_llama_session* session, const char* path);

/* "stop_id", "stop_string", "max_tokens", "context_full" or "cancelled". */
QNN_LLAMA_API const char* qnn_llama_stop_reason_name(qnn_llama_stop_reason reason);

#ifdef __cplusplus
}
#endif

#endif /* QNN_LLAMA_H_ */
