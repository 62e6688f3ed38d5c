package qnn.llama;

import static java.nio.charset.StandardCharsets.UTF_8;

/**
 * The C API. Text crosses as bytes, because JNI's own strings are in modified UTF-8, which spells
 * emoji and NUL in ways that are not UTF-8. A failure throws {@link RunnerException}.
 */
final class Native {
  static {
    System.loadLibrary("qnn_llama_jni");
  }

  interface Chunks {
    void accept(byte[] json);
  }

  private Native() {}

  static byte[] bytes(String text) {
    return text.getBytes(UTF_8);
  }

  /** For a C string, which would end at a NUL. Null stays null. */
  static byte[] name(String text) {
    if (text != null && text.indexOf('\0') >= 0) {
      throw new IllegalArgumentException("a path or an option holds a NUL character");
    }
    return text == null ? null : bytes(text);
  }

  static String text(byte[] bytes) {
    return new String(bytes, UTF_8);
  }

  /** Opens the descriptor if {@code path} is null. */
  static native long open(
      byte[] path,
      int descriptor,
      long offset,
      long length,
      byte[] system,
      byte[] adapter,
      byte[] performanceMode,
      int context,
      boolean think,
      boolean guess,
      boolean checksum,
      boolean verbose,
      boolean autoTruncation,
      int cacheMb);

  static native void close(long session);

  static native int context(long session);

  static native byte[] notes(long session);

  static native byte[] chat(long session, byte[] request, Chunks chunks);

  static native int[] tokenize(long session, byte[] text, boolean controls);

  static native byte[] detokenize(long session, int[] ids, boolean controls);

  static native void cancel(long session);

  static native void reset(long session);

  static native void save(long session, byte[] path);

  static native void restore(long session, byte[] path);
}
