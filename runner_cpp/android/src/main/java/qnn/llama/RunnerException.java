package qnn.llama;

/** A failure of the runner. The message has the cause and, on a second line, the fix. */
public final class RunnerException extends RuntimeException {
  private static final long serialVersionUID = 1;

  /** The failures of {@code qnn_llama_status}, in its order. */
  public enum Status {
    INVALID_ARGUMENT,
    IO_ERROR,
    BAD_FILE,
    INCOMPATIBLE,
    BACKEND_ERROR,
    TOO_LONG,
    OUT_OF_MEMORY,
    INTERNAL_ERROR
  }

  private final Status status;

  /** Called by the JNI library. */
  RunnerException(int status, byte[] message) {
    super(Native.text(message));
    this.status = Status.values()[status - 1];
  }

  public Status getStatus() {
    return status;
  }
}
