// The part of the CUDA driver that adcc's queue calls. It only keeps a log, with graphs written out as they launch.
// A record is its length in words, its kind, its stream, and what it says. With `fake_is_dry`, it only counts.
#if __has_include(<cuda.h>)
#include <cuda.h>  // so that NVIDIA's own declarations check these definitions
#else
typedef int CUresult, CUdevice, CUstreamCaptureMode;
typedef unsigned long long CUdeviceptr;
typedef struct Opaque *CUcontext, *CUfunction, *CUstream, *CUevent, *CUgraph, *CUgraphExec;
#endif
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <mutex>
#include <vector>

namespace {
using Word = unsigned long long;
enum Kind { LAUNCH, CLEAR, COPY, ORDER };
enum Count { LAUNCHES, CALLS, GRAPHS_MADE, GRAPHS_ALIVE, GRAPH_LAUNCHES };
constexpr CUresult FINE = CUresult(0), NO_CONTEXT = CUresult(201), BAD_CAPTURE = CUresult(401);

struct Log { std::vector<Word> words; Word launches = 0; };

std::mutex mutex;
Log sent, taken, *capture;
CUstream capturing, recorded_on;
thread_local int contexts;
}  // namespace

extern "C" {
Word fake_counts[5], fake_is_dry, fake_failure, fake_refuses_graphs;
void (*fake_after_sending)();

static CUresult note(Kind kind, CUstream stream, std::initializer_list<Word> words, void* more = nullptr, Word size = 0) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!contexts || fake_failure) return contexts ? CUresult(fake_failure) : NO_CONTEXT;
  const bool is_captured = capture && stream == capturing;
  Log& log = is_captured ? *capture : sent;
  (is_captured ? log.launches : fake_counts[LAUNCHES]) += kind == LAUNCH;
  fake_counts[CALLS] += !is_captured;
  if (fake_is_dry) return FINE;
  log.words.insert(log.words.end(), {3 + words.size() + size / 8, Word(kind), Word(stream)});
  log.words.insert(log.words.end(), words);
  log.words.insert(log.words.end(), static_cast<Word*>(more), static_cast<Word*>(more) + size / 8);
  return FINE;
}

// Empties the log. What it held stays valid until the next call.
Word fake_take(Word** words) {
  std::lock_guard<std::mutex> lock(mutex);
  taken.words.clear(), taken.words.swap(sent.words);
  return *words = taken.words.data(), taken.words.size();
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) { return *device = ordinal, FINE; }
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice) { return *context = CUcontext(1), FINE; }
CUresult cuGetErrorString(CUresult, const char** text) { return *text = "a planted fault", FINE; }
CUresult cuCtxPushCurrent_v2(CUcontext context) { return context ? (++contexts, FINE) : NO_CONTEXT; }
CUresult cuCtxPopCurrent_v2(CUcontext* context) {
  if (fake_after_sending) fake_after_sending();
  return *context = CUcontext(1), --contexts, FINE;
}
int fake_contexts() { return contexts; }

// A function is the address of the size of its one argument.
CUresult cuLaunchKernel(CUfunction function, unsigned blocks, unsigned grid_y, unsigned grid_z, unsigned threads,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void** arguments,
                        void** extra) {
  if (grid_y != 1 || grid_z != 1 || block_y != 1 || block_z != 1 || shared || extra) return CUresult(1);
  return note(LAUNCH, stream, {Word(function), blocks, threads}, arguments[0], *reinterpret_cast<Word*>(function));
}

CUresult cuMemsetD8Async(CUdeviceptr to, unsigned char value, size_t size, CUstream stream) {
  return note(CLEAR, stream, {to, value, size});
}

CUresult cuMemcpyDtoDAsync_v2(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  return note(COPY, stream, {to, from, size});
}

CUresult cuEventRecord(CUevent, CUstream stream) { return recorded_on = stream, FINE; }
CUresult cuStreamWaitEvent(CUstream stream, CUevent, unsigned) { return note(ORDER, stream, {Word(recorded_on)}); }

CUresult cuStreamBeginCapture_v2(CUstream stream, CUstreamCaptureMode) {
  if (!stream || capture) return BAD_CAPTURE;
  return capture = new Log, capturing = stream, FINE;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph* graph) {
  if (!capture || stream != capturing) return BAD_CAPTURE;
  return *graph = reinterpret_cast<CUgraph>(capture), capture = nullptr, FINE;
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* made, CUgraph graph, unsigned long long) {
  if (fake_refuses_graphs) return CUresult(2);
  ++fake_counts[GRAPHS_MADE], ++fake_counts[GRAPHS_ALIVE];
  return *made = reinterpret_cast<CUgraphExec>(new Log(*reinterpret_cast<Log*>(graph))), FINE;
}

CUresult cuGraphDestroy(CUgraph graph) { return delete reinterpret_cast<Log*>(graph), FINE; }
CUresult cuGraphExecDestroy(CUgraphExec made) { return --fake_counts[GRAPHS_ALIVE], delete reinterpret_cast<Log*>(made), FINE; }

// A graph has the arguments and addresses that it was captured with.
CUresult cuGraphLaunch(CUgraphExec made, CUstream stream) {
  std::lock_guard<std::mutex> lock(mutex);
  if (!contexts || fake_failure) return contexts ? CUresult(fake_failure) : NO_CONTEXT;
  Log& graph = *reinterpret_cast<Log*>(made);
  for (size_t at = 0; at < graph.words.size(); at += graph.words[at]) graph.words[at + 2] = Word(stream);
  sent.words.insert(sent.words.end(), graph.words.begin(), graph.words.end());
  return fake_counts[LAUNCHES] += graph.launches, ++fake_counts[CALLS], ++fake_counts[GRAPH_LAUNCHES], FINE;
}
}
