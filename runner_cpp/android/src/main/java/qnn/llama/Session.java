package qnn.llama;

import java.util.Objects;
import java.util.function.Consumer;
import java.util.function.LongConsumer;
import java.util.function.LongFunction;

/**
 * A model and its cache. Requests and replies are JSON, in OpenAI's format: see docs/chat.md.
 *
 * <p>Opening and chatting block, so keep them off the main thread. Any thread may call any method.
 * Chat, reset, save and restore wait for each other. Failures throw {@link RunnerException}.
 */
public final class Session implements AutoCloseable {
  private final long handle;
  private final Object turn = new Object(); // held while the cache is in use
  private final Object lock = new Object(); // guards the two fields below
  private int calls; // running now; after close(), the last of them frees the handle
  private boolean closed;

  private Session(byte[] path, int descriptor, long offset, long length, Options options) {
    handle =
        Native.open(
            path,
            descriptor,
            offset,
            length,
            Native.name(options.system),
            Native.name(options.adapter),
            Native.name(options.performanceMode),
            options.context,
            options.think,
            options.guess,
            options.checksum,
            options.verbose,
            options.autoTruncation,
            options.cacheMb);
  }

  public static Session open(String path) {
    return open(path, new Options());
  }

  public static Session open(String path, Options options) {
    return new Session(Native.name(Objects.requireNonNull(path)), -1, 0, 0, options);
  }

  /**
   * Opens a model that lies inside a file, as an uncompressed asset does. A negative length reaches
   * to the end of the file. The descriptor may be closed afterwards.
   */
  public static Session open(int descriptor, long offset, long length) {
    return open(descriptor, offset, length, new Options());
  }

  public static Session open(int descriptor, long offset, long length, Options options) {
    return new Session(null, descriptor, offset, length, options);
  }

  /** The tokens that prompt and reply may take together. */
  public int getContext() {
    return call(Native::context);
  }

  /** A line for each slower fallback or idle option, and for raw text that got the prefix. */
  public String getNotes() {
    return Native.text(call(Native::notes));
  }

  /** Answers a request with a {@code chat.completion}. */
  public String chat(String request) {
    return chat(request, null);
  }

  /**
   * Also gives each {@code chat.completion.chunk} to {@code onChunk}, on this thread. Whatever that
   * throws ends the reply, and is thrown from here.
   */
  public String chat(String request, Consumer<String> onChunk) {
    Native.Chunks chunks = onChunk == null ? null : json -> onChunk.accept(Native.text(json));
    synchronized (turn) {
      return Native.text(call(session -> Native.chat(session, Native.bytes(request), chunks)));
    }
  }

  public int[] tokenize(String text) {
    return tokenize(text, false);
  }

  /** With {@code controls}, a control token that is spelt out becomes that token. */
  public int[] tokenize(String text, boolean controls) {
    return call(session -> Native.tokenize(session, Native.bytes(text), controls));
  }

  public String detokenize(int[] ids) {
    return detokenize(ids, false);
  }

  /** With {@code controls}, control tokens are spelt out, and otherwise left out. */
  public String detokenize(int[] ids, boolean controls) {
    Objects.requireNonNull(ids);
    return Native.text(call(session -> Native.detokenize(session, ids, controls)));
  }

  /** Ends the running reply after its step, or else one that starts within a second. */
  public void cancel() {
    synchronized (lock) {
      if (!closed) Native.cancel(handle);
    }
  }

  /** Forgets the latest request, so that a save does not hold it. */
  public void reset() {
    run(Native::reset);
  }

  /** Writes the cache of the latest request, for {@link #restore} in a later run of the app. */
  public void save(String path) {
    run(session -> Native.save(session, Native.name(path)));
  }

  public void restore(String path) {
    run(session -> Native.restore(session, Native.name(path)));
  }

  /** Cancels a running reply, and does not wait for it: the model is freed when that returns. */
  @Override
  public void close() {
    synchronized (lock) {
      if (closed) return;
      closed = true;
      if (calls == 0) {
        Native.close(handle);
      } else {
        Native.cancel(handle);
      }
    }
  }

  private <T> T call(LongFunction<T> function) {
    synchronized (lock) {
      if (closed) throw new IllegalStateException("the session is closed");
      ++calls;
    }
    try {
      return function.apply(handle);
    } finally {
      synchronized (lock) {
        if (--calls == 0 && closed) Native.close(handle);
      }
    }
  }

  private void run(LongConsumer action) {
    synchronized (turn) {
      call(
          session -> {
            action.accept(session);
            return null;
          });
    }
  }
}
