import java.io.PrintStream;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.concurrent.CompletableFuture;
import java.util.function.Consumer;
import qnn.llama.Options;
import qnn.llama.RunnerException;
import qnn.llama.Session;

/** Uses the binding as an app would. It prints what test_java.py compares with llm.Session. */
public final class SessionTest {
  static final String TEXT = "hello \uD83C\uDF0D \u00e9";
  static final String REQUEST =
      "{\"model\":\"" + TEXT + "\",\"max_tokens\":8,"
          + "\"messages\":[{\"role\":\"user\",\"content\":\"" + TEXT + "\"}]}";

  public static void main(String[] args) {
    String model = args[0], save = args[1] + "/" + TEXT;
    Options options = new Options();
    options.system = TEXT;
    options.context = 100;
    try (Session session = Session.open(model, options)) {
      check(session.getContext() == 100 && session.getNotes().isEmpty());
      List<String> chunks = new ArrayList<>();
      String reply = session.chat(REQUEST, chunks::add);
      check(reply.contains(TEXT));
      print(reply);
      print(chunks.toString());
      int[] ids = session.tokenize(TEXT + "\0<|im_end|>", true);
      print(Arrays.toString(ids));
      check(session.detokenize(ids, true).equals(TEXT + "\0<|im_end|>"));
      check(session.detokenize(ids).equals(TEXT + "\0") && session.tokenize("").length == 0);
      check(session.detokenize(new int[0]).isEmpty());
      session.save(save);
      session.reset();
      failures(session);
    }

    int descriptor = Integer.parseInt(args[2]);
    long offset = Long.parseLong(args[3]), length = Long.parseLong(args[4]);
    try (Session session = Session.open(descriptor, offset, length, options)) {
      session.restore(save);
      print(session.chat(REQUEST));
    }

    for (boolean elsewhere : new boolean[] {true, false}) {
      Session session = Session.open(model);
      Consumer<String> close =
          chunk -> {
            if (elsewhere) CompletableFuture.runAsync(session::close).join();
            session.close();
          };
      check(isCancelled(session.chat(REQUEST, close)));
      session.close();
      session.cancel();
      thrown(IllegalStateException.class, () -> session.chat(REQUEST));
    }
    Options adapted = new Options();
    adapted.adapter = "sql";
    String lacking = thrown(RunnerException.class, () -> Session.open(model, adapted)).getMessage();
    check(lacking.contains("the adapter is 'sql'"));
    RunnerException missing = thrown(RunnerException.class, () -> Session.open(save + "?"));
    check(missing.getStatus() == RunnerException.Status.IO_ERROR);
    check(missing.getMessage().contains(TEXT));
    thrown(IllegalArgumentException.class, () -> Session.open(model + "\0"));
  }

  /** None of them harms the next request. */
  static void failures(Session session) {
    RunnerException refusal = thrown(RunnerException.class, () -> session.chat("{\"audio\":{}}"));
    check(refusal.getStatus() == RunnerException.Status.INVALID_ARGUMENT);
    check(refusal.getMessage().contains("'audio'"));
    thrown(NullPointerException.class, () -> session.chat(null));
    thrown(RunnerException.class, () -> session.save(null));
    thrown(RunnerException.class, () -> session.detokenize(new int[] {-1}));
    thrown(RunnerException.class, () -> session.chat(REQUEST, chunk -> session.reset()));

    List<String> seen = new ArrayList<>();
    ArithmeticException mine = new ArithmeticException();
    Consumer<String> fail =
        chunk -> {
          seen.add(chunk);
          throw mine;
        };
    check(thrown(ArithmeticException.class, () -> session.chat(REQUEST, fail)) == mine);
    check(seen.size() == 1);

    Consumer<String> cancel = chunk -> CompletableFuture.runAsync(session::cancel).join();
    check(isCancelled(session.chat(REQUEST, cancel)) && !isCancelled(session.chat(REQUEST)));
  }

  static boolean isCancelled(String reply) {
    return reply.contains("\"finish_reason\":\"cancelled\"");
  }

  static <T extends Throwable> T thrown(Class<T> type, Runnable action) {
    try {
      action.run();
    } catch (RuntimeException failure) {
      return type.cast(failure);
    }
    throw new AssertionError("no " + type);
  }

  static void check(boolean holds) {
    if (!holds) throw new AssertionError();
  }

  static void print(String line) {
    new PrintStream(System.out, true, StandardCharsets.UTF_8).println(line);
  }
}
