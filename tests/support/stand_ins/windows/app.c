/* A user's program: it answers a request from a model that lies at an offset in a file. */
#include <fcntl.h>
#include <io.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "qnn_llama.h"

int main(int argc, char** argv) {
  qnn_llama_session* session = NULL;
  const char* reply = NULL;
  if (argc != 4) return 2;
  const int descriptor = _open(argv[1], _O_RDONLY | _O_BINARY);
  if (qnn_llama_open_fd(descriptor < 0 ? 77 : descriptor, atoll(argv[2]), -1, NULL, &session) ||
      qnn_llama_chat(session, argv[3], strlen(argv[3]), NULL, NULL, &reply)) {
    fputs(qnn_llama_last_error(), stderr);
    return 1;
  }
  puts(reply);
  qnn_llama_close(session);
  return 0;
}
