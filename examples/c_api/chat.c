/* Streams a greedy reply to each message: chat MODEL.pte MESSAGE... */
#include <qnn_llama.h>
#include <stdio.h>
#include <string.h>

static int print_piece(void* stream, const char* text, size_t size) {
  fwrite(text, 1, size, stream);
  return fflush(stream); /* anything but 0 cancels the reply */
}

static qnn_llama_status ask(qnn_llama_session* session, const char* message) {
  qnn_llama_request request;
  qnn_llama_request_init(session, &request);
  request.text = message;
  request.text_size = strlen(message);
  request.max_tokens = 16;
  request.sampling.temperature = 0;
  request.on_text = print_piece;
  request.user = stdout;

  qnn_llama_reply reply;
  const qnn_llama_status status = qnn_llama_generate(session, &request, &reply);
  if (status == QNN_LLAMA_OK) printf(" [%s]\n", qnn_llama_stop_reason_name(reply.stop_reason));
  return status;
}

int main(int argc, char** argv) {
  if (argc < 3) {
    fprintf(stderr, "usage: %s MODEL.pte MESSAGE...\n", argv[0]);
    return 2;
  }
  qnn_llama_session* session;
  qnn_llama_status status = qnn_llama_open(argv[1], NULL, &session);
  for (int i = 2; i < argc && status == QNN_LLAMA_OK; ++i) status = ask(session, argv[i]);
  if (status != QNN_LLAMA_OK) fprintf(stderr, "error: %s\n", qnn_llama_last_error());
  qnn_llama_close(session);
  return status != QNN_LLAMA_OK;
}
