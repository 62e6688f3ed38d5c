# The JNI library finds these classes and their members by name.
-keep class qnn.llama.** { *; }
