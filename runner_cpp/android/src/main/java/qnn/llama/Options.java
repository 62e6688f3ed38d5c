package qnn.llama;

/** How a {@link Session} opens. The fields are the runner's flags of the same names. */
public final class Options {
  /** The system prompt of requests that have none. Null leaves the template's own. */
  public String system;

  /** The file's adapter for requests whose {@code model} names none. Null means the base model. */
  public String adapter;

  /** Of the NPU, such as "balanced". Null means "burst". */
  public String performanceMode;

  /** Use at most this many tokens of the model's context. Zero means all. */
  public int context;

  /** Whether requests that do not set {@code truncation} drop their oldest turns to fit. */
  public boolean autoTruncation;

  /** MiB that keep earlier prompts warm. Zero means up to 256, and a negative number none. */
  public int cacheMb;

  /** False switches off thinking in requests that do not set {@code enable_thinking}. */
  public boolean think = true;

  /** Whether to decode speculatively. */
  public boolean guess = true;

  /** False trusts the file, and opens it sooner. QNN may crash on a damaged one. */
  public boolean checksum = true;

  /** Whether to print QNN's log. */
  public boolean verbose;
}
