// A strict stand-in for the Objective-C runtime and the part of Metal that the host uses.
// It records each broken rule, and runs the shaders on the CPU when the host waits for them.
#include "objects.h"

#include <dlfcn.h>
#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace {

constexpr uint64_t max_buffer = 1ull << 36, max_index = 30, max_bytes = 4096;
constexpr uint64_t max_group = 96; // under the host's preference, and no power of two
enum Status { Committed = 2, Completed = 4, Failed = 5 };

std::mutex lock;
std::string violations, failing;
std::map<std::string, long> counts;
std::set<std::string> selectors;
std::map<std::string, Object *> classes;
Object *default_device;
long macos;

// Writes the path of a shared library and returns 1, or writes the log and returns 0.
uintptr_t (*compile)(const char *source, uintptr_t length, char *result, uintptr_t room);

// The compiled library exports one of these for each kernel.
struct Kernel {
    void (*run)(void **buffers, uint32_t position);
    long needs[max_index + 1]; // the size of a constant argument, -1 for a device pointer, 0 for none
};

// Consumes the failure that a test asked for.
bool injected(const std::string &selector) {
    if (failing != selector) return false;
    failing.clear();
    return true;
}

Object *fail_with(Object **error, const std::string &text) {
    *error = autorelease(make(Error, nullptr, text));
    return nullptr;
}

Object *new_library(Object *device, Arguments &a) {
    std::string source = a.object(String)->text;
    Object *options = a.object(Options), **error = a.pointer<Object *>();
    require(options->initialised && options->language, "the language version was not set");
    require(!options->fast_math && !options->fast_functions, "fast maths was left on");
    static char result[1 << 14];
    if (!compile(source.data(), source.size(), result, sizeof result)) return fail_with(error, result);
    Object *library = make(Library, device);
    library->memory = dlopen(result, RTLD_NOW);
    require(library->memory, "the compiled shaders do not load");
    return library;
}

Object *wrap(Class is, Object *device, void *code) {
    if (!code) return nullptr;
    Object *o = make(is, device);
    o->memory = code;
    return o;
}

Object *new_pipeline(Object *device, Arguments &a) {
    Object *function = a.object(Function), **error = a.pointer<Object *>();
    require(function->parent == device, "the function belongs to another device");
    return injected("pipeline") ? fail_with(error, "injected pipeline failure") : wrap(Pipeline, device, function->memory);
}

Object *new_buffer(Object *device, Arguments &a) {
    uint64_t length = a.integer(max_buffer);
    require(length > 0, "a buffer cannot be empty");
    a.integer(0); // only shared storage
    Object *buffer = wrap(Buffer, device, map_guarded(length));
    buffer->length = length;
    return buffer;
}

Object *new_encoder(Object *commands) {
    require(!commands->open && !commands->status, "the command buffer is encoding or committed");
    Object *encoder = autorelease(make(Encoder, commands));
    commands->open = encoder->open = true;
    return encoder;
}

void set_buffer(Object *encoder, Arguments &a) {
    Object *buffer = a.object(Buffer);
    require(buffer->parent == encoder->parent->parent, "the buffer belongs to another device");
    uint64_t offset = a.integer(buffer->length - 1);
    Binding &binding = encoder->next.bindings[a.integer(max_index)];
    require(binding.buffer != buffer || binding.offset != offset, "the buffer is already bound");
    binding = {buffer, offset, ""};
}

void set_bytes(Object *encoder, Arguments &a) {
    const char *bytes = a.pointer<char>();
    uint64_t length = a.integer(max_bytes);
    encoder->next.bindings[a.integer(max_index)] = {nullptr, 0, std::string(bytes, length)};
}

void dispatch(Object *encoder, Arguments &a) {
    uint64_t groups = a.width(), group = a.width();
    Dispatch d = encoder->next;
    d.threads = groups * group;
    require(d.pipeline, "no pipeline is set");
    require(group <= max_group, "the threadgroup is larger than the pipeline allows");
    require(d.threads <= 1ull << 32, "thread positions pass 32 bits");
    for (uint64_t index = 0; index <= max_index; index++) {
        long need = ((Kernel *)d.pipeline->memory)->needs[index];
        auto bound = d.bindings.find(index);
        require((need != 0) == (bound != d.bindings.end()), "the bindings are not the kernel's arguments");
        if (need < 0) require(bound->second.buffer, "a device argument is bound to bytes");
        if (need > 0) require(long(bound->second.bytes.size()) == need, "a constant argument has the wrong size");
    }
    encoder->parent->dispatches.push_back(d);
}

// Apple's GPUs read and write float32 subnormals as zero, and so does this one unless a test says otherwise.
bool flushes = true;

struct FlushSubnormals {
#ifdef __x86_64__
    unsigned saved = _mm_getcsr();
    FlushSubnormals() { _mm_setcsr(flushes ? saved | 0x8040 : saved); }
    ~FlushSubnormals() { _mm_setcsr(saved); }
#else
    unsigned saved = __builtin_aarch64_get_fpcr();
    FlushSubnormals() { __builtin_aarch64_set_fpcr(flushes ? saved | 1 << 24 : saved); }
    ~FlushSubnormals() { __builtin_aarch64_set_fpcr(saved); }
#endif
};

void execute(Object *commands) {
    require(commands->status == Committed, "waiting for a command buffer that is not committed never ends");
    commands->status = injected("execution") ? Failed : Completed;
    if (commands->status == Failed) return;
    FlushSubnormals mode;
    for (Dispatch &d : commands->dispatches) {
        void *buffers[max_index + 1] = {};
        for (auto &[index, b] : d.bindings) {
            require(!b.buffer || live.count(b.buffer), "a bound buffer was released");
            buffers[index] = b.buffer ? (char *)b.buffer->memory + b.offset : b.bytes.data();
        }
        // Backwards, since a GPU promises no order.
        for (uint64_t position = d.threads; position--;) ((Kernel *)d.pipeline->memory)->run(buffers, position);
    }
}

void set_language(Object *options, Arguments &a) {
    options->language = a.integer(macos >= 15 ? 0x30002 : 0x30000);
    require(options->language >= 0x30000, "the shaders need Metal 3");
}

struct Method {
    Class of;
    const char *selector;
    uintptr_t (*body)(Object *self, Arguments &a);
    long since = 0; // macOS version
};

bool responds(Object *self, const std::string &selector);

#define RETURN(value) []([[maybe_unused]] Object *self, [[maybe_unused]] Arguments &a) { return uintptr_t(value); }
#define DO(...) RETURN((__VA_ARGS__, 0))

const Method methods[] = {
    {Any, "retain", RETURN((self->references++, self))},
    {Any, "release", DO(release(self))},
    // Only the low byte of a BOOL is defined.
    {Any, "respondsToSelector:", RETURN(0xab00 | responds(self, a.pointer<char>()))},
    {Meta, "alloc", RETURN((require(self->text == "MTLCompileOptions", "wrong class"), make(Options)))},
    {Meta, "stringWithCString:encoding:", [](Object *self, Arguments &a) {
         const char *text = a.pointer<char>();
         require(self->text == "NSString" && a.integer(4) == 4, "wrong class or encoding");
         return uintptr_t(autorelease(make(String, nullptr, text)));
     }},
    {String, "UTF8String", RETURN(self->text.c_str())},
    {Error, "localizedDescription", RETURN(autorelease(make(String, nullptr, self->text)))},
    {Options, "init", RETURN((self->initialised = true, self))},
    {Options, "setFastMathEnabled:", DO(self->fast_math = self->fast_functions = a.integer(1))},
    {Options, "setMathMode:", DO(self->fast_math = a.integer(2) != 0), 15},
    {Options, "setMathFloatingPointFunctions:", DO(self->fast_functions = a.integer(1) == 0), 15},
    {Options, "setLanguageVersion:", DO(set_language(self, a))},
    {Device, "maxBufferLength", RETURN(max_buffer)},
    {Device, "newBufferWithLength:options:", RETURN(new_buffer(self, a))},
    {Device, "newCommandQueue", RETURN(make(Queue, self))},
    {Device, "newLibraryWithSource:options:error:", RETURN(new_library(self, a))},
    {Device, "newComputePipelineStateWithFunction:error:", RETURN(new_pipeline(self, a))},
    {Buffer, "contents", RETURN(self->memory)},
    {Buffer, "device", RETURN(self->parent)},
    {Buffer, "length", RETURN(self->length)},
    {Library, "newFunctionWithName:",
     RETURN(wrap(Function, self->parent, dlsym(self->memory, ("kernel_" + a.object(String)->text).c_str())))},
    {Pipeline, "maxTotalThreadsPerThreadgroup", RETURN(max_group)},
    {Queue, "commandBuffer", RETURN(autorelease(make(Commands, self->parent)))},
    {Commands, "computeCommandEncoder", RETURN(new_encoder(self))},
    {Commands, "commit", DO(require(!self->open && !self->status, "still encoding, or committed twice"),
                            self->status = Committed)},
    {Commands, "waitUntilCompleted", DO(execute(self))},
    {Commands, "status", RETURN(self->status)},
    {Commands, "error",
     RETURN(self->status == Failed ? autorelease(make(Error, nullptr, "injected execution failure")) : nullptr)},
    {Encoder, "setComputePipelineState:", DO(self->next.pipeline = a.object(Pipeline))},
    {Encoder, "setBuffer:offset:atIndex:", DO(set_buffer(self, a))},
    {Encoder, "setBytes:length:atIndex:", DO(set_bytes(self, a))},
    {Encoder, "dispatchThreadgroups:threadsPerThreadgroup:", DO(dispatch(self, a))},
    {Encoder, "endEncoding", DO(self->open = self->parent->open = false)},
};

const Method *find(Object *self, const std::string &selector) {
    for (const Method &m : methods) {
        if ((m.of == Any || m.of == self->is) && selector == m.selector && macos >= m.since) return &m;
    }
    return nullptr;
}

bool responds(Object *self, const std::string &selector) { return find(self, selector); }

template <typename Body>
uintptr_t checked(const char *name, Body body) {
    std::lock_guard held(lock);
    try {
        return uintptr_t(body());
    } catch (Violation &v) {
        violations += name + (": " + v.what) + "\n";
        return 0;
    }
}

}

extern "C" {

uintptr_t objc_msgSend(Object *self, const char *selector, ...) {
    if (!self) return 0;
    Arguments a;
    va_start(a.list, selector);
    uintptr_t result = checked(selector, [&]() -> uintptr_t {
        require(!pools.empty(), "this thread has no autorelease pool");
        require(live.count(self), "the receiver is not a live object");
        const Method *method = find(self, selector);
        require(method && selectors.find(selector)->c_str() == selector, "unrecognised selector");
        require(self->is != Encoder || self->open, "the encoder has ended");
        counts[selector]++;
        return injected(selector) ? 0 : method->body(self, a);
    });
    va_end(a.list);
    return result;
}

uintptr_t objc_getClass(const char *name) {
    return checked(name, [&] { return require(classes.count(name), "unknown class"), classes[name]; });
}

uintptr_t sel_registerName(const char *name) {
    return checked(name, [&] { return selectors.insert(name).first->c_str(); });
}

uintptr_t objc_autoreleasePoolPush() {
    pools.emplace_back();
    return uintptr_t(&pools) + pools.size();
}

void objc_autoreleasePoolPop(uintptr_t pool) {
    checked(__func__, [&] {
        require(!pools.empty() && pool == uintptr_t(&pools) + pools.size(), "not this thread's innermost pool");
        std::vector<Object *> drained = std::move(pools.back());
        pools.pop_back();
        for (; !drained.empty(); drained.pop_back()) release(drained.back());
        return 0;
    });
}

uintptr_t MTLCreateSystemDefaultDevice() {
    return checked(__func__, []() -> Object * {
        if (injected("MTLCreateSystemDefaultDevice")) return nullptr;
        default_device->references++;
        return default_device;
    });
}

// What follows serves the tests. Only standin_references may run at the same time as a message.

void standin_reset(decltype(compile) compiler, long version) {
    compile = compiler;
    macos = version;
    flushes = true;
    live.clear(), counts.clear(), violations.clear(), failing.clear();
    for (const char *name : {"NSString", "MTLCompileOptions"}) classes[name] = make(Meta, nullptr, name);
    default_device = make(Device);
}

// A buffer over the caller's memory, which lets a CPU tensor pose as an mps one. It must not be released.
Object *standin_wrap(void *memory, uint64_t length) {
    Object *buffer = wrap(Buffer, default_device, memory);
    if (buffer) buffer->length = length;
    return buffer;
}

void standin_switch_device() { default_device = make(Device); }
void standin_flush(bool on) { flushes = on; }
void standin_fail(const char *stage) { failing = stage; }
long standin_count(const char *selector) { return counts[selector]; }

const char *standin_take_violations() {
    static std::string taken;
    taken = std::move(violations);
    violations.clear();
    return taken.c_str();
}

// The references that the host holds. The system keeps one of its own to each class and device.
long standin_references() {
    std::lock_guard guarded(lock);
    long held = 0;
    for (Object *o : live) held += o->references - (o->is == Meta || o->is == Device);
    return held;
}
}
