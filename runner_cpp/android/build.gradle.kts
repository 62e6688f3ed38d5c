// An Android library with the runner and its Java binding. See docs/android.md.
plugins { id("com.android.library") }

android {
    namespace = "qnn.llama"
    compileSdk = 35

    defaultConfig {
        minSdk = 30
        consumerProguardFiles("consumer-rules.pro")
        ndk { abiFilters += "arm64-v8a" }
        externalNativeBuild {
            cmake {
                arguments += listOf(
                    "-DQNN_LLAMA_JNI=ON",
                    "-DCMAKE_BUILD_TYPE=Release", // in debug apps too: sampling is slow without it
                    "-DANDROID_SUPPORT_FLEXIBLE_PAGE_SIZES=ON",
                )
                targets += listOf("qnn_llama", "qnn_llama_jni")
            }
        }
    }
    externalNativeBuild {
        cmake {
            path = file("../CMakeLists.txt")
            version = "3.28.0+"
        }
    }
    compileOptions {
        sourceCompatibility = JavaVersion.VERSION_11
        targetCompatibility = JavaVersion.VERSION_11
    }
}

dependencies { implementation("com.qualcomm.qti:qnn-runtime:2.50.0") }
