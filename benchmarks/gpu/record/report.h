// Reports to native.py: one JSON line, [topic, value], for each fact. Every line is flushed, so
// a crash keeps what came before it.
#pragma once

#include <cmath>
#include <cstdio>
#include <string>
#include <type_traits>

inline std::string json(const char *text) {
    if (!text) return "null";
    std::string quoted = "\"";
    for (; *text; ++text) {
        if (*text == '"' || *text == '\\') quoted += '\\';
        quoted += *text < ' ' ? '?' : *text;
    }
    return quoted + '"';
}

inline std::string json(double value) {
    if (std::isnan(value)) return "NaN";
    if (std::isinf(value)) return value > 0 ? "Infinity" : "-Infinity";
    char digits[32];
    snprintf(digits, sizeof digits, "%.17g", value);
    return digits;
}

template <class T, std::enable_if_t<std::is_integral_v<T> || std::is_enum_v<T>, int> = 0>
std::string json(T value) {
    if constexpr (std::is_signed_v<T>) return std::to_string(static_cast<long long>(value));
    else return std::to_string(static_cast<unsigned long long>(value));
}

inline void emit(const char *topic, const std::string &value) {
    // One call, as CUPTI's threads report too.
    printf("[\"%s\",%s]\n", topic, value.c_str());
    fflush(stdout);
}

class Object {
  public:
    template <class T> Object &add(const char *key, T value) {
        members += (members.empty() ? "" : ",") + json(key) + ":" + json(value);
        return *this;
    }
    void report(const char *topic) const { emit(topic, "{" + members + "}"); }

  private:
    std::string members;
};

// Reports the name of the function in `call` unless its result is 0, success in CUDA and CUPTI.
inline bool succeeded(const std::string &call, int result, const char *error) {
    if (result != 0) {
        const std::string name = call.substr(0, call.find('('));
        Object().add("call", name.c_str()).add("code", result).add("error", error).report("error");
    }
    return result == 0;
}

#ifdef __CUDACC__
inline bool cuda_ok(const char *call, cudaError_t result) {
    return succeeded(call, result, cudaGetErrorName(result));
}
#define CUDA_OK(call) cuda_ok(#call, call)
#endif
