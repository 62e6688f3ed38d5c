// The methods of qnn.llama.Native. Each passes its arguments to the C API, and nothing here throws
// a C++ exception. A method that returns with a Java exception pending has no result.
#include <jni.h>

#include <cstdlib>
#include <cstring>

#include "qnn_llama.h"

namespace {

qnn_llama_session* session(jlong handle) { return reinterpret_cast<qnn_llama_session*>(handle); }

jbyteArray to_java(JNIEnv* env, const char* text, size_t size) {
  const jbyteArray bytes = env->NewByteArray(size);
  if (bytes) env->SetByteArrayRegion(bytes, 0, size, reinterpret_cast<const jbyte*>(text));
  return bytes;
}

jbyteArray to_java(JNIEnv* env, const char* text) { return to_java(env, text, std::strlen(text)); }

// Throws for a failure, unless a callback has thrown already. Returns whether nothing is pending.
bool succeeded(JNIEnv* env, qnn_llama_status status) {
  if (env->ExceptionCheck()) return false;
  if (status == QNN_LLAMA_OK) return true;
  const jbyteArray message = to_java(env, qnn_llama_last_error());
  const jclass type = message ? env->FindClass("qnn/llama/RunnerException") : nullptr;
  const jmethodID make = type ? env->GetMethodID(type, "<init>", "(I[B)V") : nullptr;
  const jobject failure = make ? env->NewObject(type, make, jint(status), message) : nullptr;
  if (failure) env->Throw(static_cast<jthrowable>(failure));
  return false;
}

// A copy of a Java array, followed by a NUL. `text` is null for a null array. It is null too when
// memory runs out, which the C API refuses as a missing argument.
struct Bytes {
  Bytes(JNIEnv* env, jbyteArray array)
      : size(array ? env->GetArrayLength(array) : 0),
        text(array ? static_cast<char*>(std::calloc(size + 1, 1)) : nullptr) {
    if (text) env->GetByteArrayRegion(array, 0, size, reinterpret_cast<jbyte*>(text));
  }
  Bytes(const Bytes&) = delete;
  ~Bytes() { std::free(text); }

  const size_t size;
  char* const text;
};

struct Chunks {
  JNIEnv* env;
  jobject listener;

  // An exception stays pending, and cancels. The library then calls back no more.
  static int pass(void* user, const char* json, size_t size) {
    const auto [env, listener] = *static_cast<Chunks*>(user);
    if (env->PushLocalFrame(2) != 0) return 1;
    const jmethodID accept = env->GetMethodID(env->GetObjectClass(listener), "accept", "([B)V");
    const jbyteArray chunk = accept ? to_java(env, json, size) : nullptr;
    if (chunk) env->CallVoidMethod(listener, accept, chunk);
    env->PopLocalFrame(nullptr);
    return env->ExceptionCheck();
  }
};

qnn_llama_info info(jlong handle) {
  qnn_llama_info result{};
  qnn_llama_get_info(session(handle), &result);
  return result;
}

}  // namespace

#define NATIVE(Result, name, ...)                                                                \
  extern "C" JNIEXPORT Result JNICALL Java_qnn_llama_Native_##name([[maybe_unused]] JNIEnv* env, \
                                                                   jclass, __VA_ARGS__)

NATIVE(jlong, open, jbyteArray path, jint descriptor, jlong offset, jlong length, jbyteArray system,
       jbyteArray adapter, jbyteArray mode, jint context, jboolean think, jboolean guess,
       jboolean checksum, jboolean verbose, jboolean auto_truncation, jint cache_mb) {
  const Bytes system_prompt(env, system), adapter_name(env, adapter), performance_mode(env, mode);
  qnn_llama_options options{};
  options.system_prompt = system_prompt.text;
  options.adapter = adapter_name.text;
  options.performance_mode = performance_mode.text;
  options.context = context;
  options.no_think = !think;
  options.no_guess = !guess;
  options.no_checksum = !checksum;
  options.verbose = verbose;
  options.auto_truncation = auto_truncation;
  options.cache_mb = cache_mb;
  qnn_llama_session* opened = nullptr;
  succeeded(env, path ? qnn_llama_open(Bytes(env, path).text, &options, &opened)
                      : qnn_llama_open_fd(descriptor, offset, length, &options, &opened));
  return reinterpret_cast<jlong>(opened);
}

NATIVE(void, close, jlong handle) { qnn_llama_close(session(handle)); }

NATIVE(jint, context, jlong handle) { return info(handle).context; }

NATIVE(jbyteArray, notes, jlong handle) { return to_java(env, info(handle).notes); }

NATIVE(jbyteArray, chat, jlong handle, jbyteArray json, jobject listener) {
  const Bytes request(env, json);
  Chunks chunks{env, listener};
  const char* reply = nullptr;
  const qnn_llama_status status =
      qnn_llama_chat(session(handle), request.text, request.size, listener ? Chunks::pass : nullptr,
                     &chunks, &reply);
  return succeeded(env, status) ? to_java(env, reply) : nullptr;
}

NATIVE(jintArray, tokenize, jlong handle, jbyteArray bytes, jboolean controls) {
  const Bytes text(env, bytes);
  const int32_t* ids = nullptr;
  size_t count = 0;
  const qnn_llama_status status =
      qnn_llama_tokenize(session(handle), text.text, text.size, controls, &ids, &count);
  const jintArray result = succeeded(env, status) ? env->NewIntArray(count) : nullptr;
  if (result) env->SetIntArrayRegion(result, 0, count, ids);
  return result;
}

NATIVE(jbyteArray, detokenize, jlong handle, jintArray array, jboolean controls) {
  jint* ids = env->GetIntArrayElements(array, nullptr);
  if (!ids) return nullptr;
  const char* text = nullptr;
  size_t size = 0;
  const qnn_llama_status status = qnn_llama_detokenize(
      session(handle), ids, env->GetArrayLength(array), controls, &text, &size);
  env->ReleaseIntArrayElements(array, ids, JNI_ABORT);
  return succeeded(env, status) ? to_java(env, text, size) : nullptr;
}

NATIVE(void, cancel, jlong handle) { qnn_llama_cancel(session(handle)); }

NATIVE(void, reset, jlong handle) { succeeded(env, qnn_llama_reset(session(handle))); }

NATIVE(void, save, jlong handle, jbyteArray path) {
  succeeded(env, qnn_llama_save(session(handle), Bytes(env, path).text));
}

NATIVE(void, restore, jlong handle, jbyteArray path) {
  succeeded(env, qnn_llama_restore(session(handle), Bytes(env, path).text));
}
