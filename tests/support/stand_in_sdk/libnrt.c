/* A stand-in for libnrt, as strict as the SDK's documents about order, sizes and statuses. It holds the
 * device's memory, and has the emulator in its own Python process compute. These variables inject faults:
 *   STAND_IN_NRT_INIT     the status of nrt_init
 *   STAND_IN_NRT_FULL_AT  from the graph of this number on, counting from 1, the last core has no room
 *   STAND_IN_NRT_ALONE    if set, that core fails before it meets the others, which go on waiting
 *   STAND_IN_NRT_NO_RUN   the graph of this number loads, and the last core finds no room to run it
 */
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#ifdef WITH_SDK_HEADERS
#include <nrt/nrt.h>
#else
typedef int NRT_STATUS, nrt_framework_type_t, nrt_tensor_placement_t;
typedef struct nrt_model nrt_model_t;
typedef struct nrt_tensor nrt_tensor_t;
typedef void nrt_tensor_set_t;
#endif

enum { OK = 0, FAILURE = 1, INVALID = 2, BAD_HANDLE = 3, RESOURCE = 4, TIMEOUT = 5, NO_CORE = 9, NO_INIT = 13 };
enum { BAD_INPUT = 1002, STUCK = 1200 };
enum { FREED, TENSOR = 0x7e50, SET, MODEL };
enum { MOST_CORES = 32, MOST_PORTS = 512, NAME = 32, PATIENCE_SECONDS = 30 };

/* No handle's own memory is ever given back, so that a use after free is seen and is no crash. */
struct nrt_tensor { int kind, core, slices; char *bytes; size_t size; nrt_tensor_t *whole; };
struct set { int kind, count; char names[MOST_PORTS][NAME]; nrt_tensor_t *tensors[MOST_PORTS]; };
struct nrt_model { int kind, core, rank, ranks, graph, number; };

extern int PyGILState_Ensure(void), PyRun_SimpleStringFlags(const char *, void *);
extern void PyGILState_Release(int);

int (*stand_in_read_neff)(const void *neff, size_t size, int ranks); /* a graph's number, or -1 */
long (*stand_in_port_size)(int graph, int is_output, int number);    /* -1 past the last */
int (*stand_in_run)(int graph, char **addresses);                    /* [rank][MOST_PORTS] */
_Atomic int stand_in_kept_rings, stand_in_runs;
_Atomic int stand_in_models, stand_in_tensors, stand_in_misuses;     /* alive; and frees that were wrong */

static int cores, loads[MOST_CORES], waiting, awaited, meetings, outcome, differs;
static char *addresses[MOST_CORES][MOST_PORTS];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t all_came = PTHREAD_COND_INITIALIZER;

static int number_in(const char *variable) { return getenv(variable) ? atoi(getenv(variable)) : 0; }
static int is(const void *handle, int kind) { return handle && *(const int *)handle == kind; }

/* Returns once every rank has come with the same graph. If `runs`, the last to come runs it for all. */
static int meet(int graph, int ranks, int runs) {
    struct timespec deadline = {time(NULL) + PATIENCE_SECONDS, 0};
    pthread_mutex_lock(&lock);
    differs = waiting && (differs || awaited != graph);
    awaited = graph;
    int own_round = meetings, status = OK;
    if (++waiting == ranks) {
        outcome = differs ? STUCK : runs ? stand_in_run(graph, &addresses[0][0]) : OK;
        waiting = 0, meetings++;
        pthread_cond_broadcast(&all_came);
    }
    while (meetings == own_round && !status)
        if (pthread_cond_timedwait(&all_came, &lock, &deadline)) status = TIMEOUT, waiting--;
    status = status ? status : outcome;
    pthread_mutex_unlock(&lock);
    return status;
}

/* For the next test in this process. */
void stand_in_reset(void) {
    pthread_mutex_lock(&lock);
    if (waiting) outcome = STUCK, waiting = 0, meetings++, pthread_cond_broadcast(&all_came);
    pthread_mutex_unlock(&lock);
    cores = 0, memset(loads, 0, sizeof loads);
}

NRT_STATUS nrt_init(nrt_framework_type_t framework, const char *fw_version, const char *fal_version) {
    if (cores) return FAILURE;
    if (framework != 1 || !fw_version || *fw_version || !fal_version || *fal_version) return INVALID;
    if (number_in("STAND_IN_NRT_INIT")) return number_in("STAND_IN_NRT_INIT");
    int state = PyGILState_Ensure();
    int failed = PyRun_SimpleStringFlags("__import__('tests.support.stand_in_sdk.device')", NULL);
    PyGILState_Release(state);
    fprintf(stderr, "nrt_init on %s meeting at %s\n", getenv("NEURON_RT_VISIBLE_CORES") ?: "any",
            getenv("NEURON_RT_ROOT_COMM_ID") ?: "none");
    int first, last, listed = sscanf(getenv("NEURON_RT_VISIBLE_CORES") ?: "", "%d-%d", &first, &last);
    cores = listed == 2 ? last - first + 1 : listed == 1 ? 1 : number_in("NEURON_RT_NUM_CORES");
    return failed || !cores ? FAILURE : OK; /* the real one would take every core of the host */
}

static int load(const void *neff, size_t size, int core, int count, int rank, int ranks, nrt_model_t **model) {
    if (!cores) return NO_INIT;
    if (core < 0 || core >= cores) return NO_CORE;
    int graph = stand_in_read_neff(neff, size, ranks);
    if (count != -1 || rank >= ranks || graph < 0) return INVALID;
    int full_at = number_in("STAND_IN_NRT_FULL_AT");
    int is_full = ++loads[core] >= full_at && full_at && core == cores - 1;
    int status = is_full && getenv("STAND_IN_NRT_ALONE") ? OK : meet(graph, ranks, 0);
    if (status || is_full) return status ?: RESOURCE;
    stand_in_kept_rings += number_in("NEURON_RT_IO_RING_CACHE_SIZE");
    *model = malloc(sizeof **model);
    **model = (nrt_model_t){MODEL, core, rank, ranks, graph, loads[core]};
    stand_in_models++;
    return OK;
}

NRT_STATUS nrt_load(const void *neff, size_t size, int32_t core, int32_t count, nrt_model_t **model) {
    return load(neff, size, core, count, 0, 1, model);
}

NRT_STATUS nrt_load_collectives(const void *neff, size_t size, int32_t core, int32_t count, uint32_t rank,
                                uint32_t ranks, nrt_model_t **model) {
    if (cores && !strchr(getenv("NEURON_RT_ROOT_COMM_ID") ?: "", ':')) return FAILURE;
    return load(neff, size, core, count, rank, ranks, model);
}

NRT_STATUS nrt_unload(nrt_model_t *model) {
    if (!is(model, MODEL)) {
        stand_in_misuses++;
        return BAD_HANDLE;
    }
    model->kind = FREED, stand_in_models--;
    return OK;
}

static int make_tensor(nrt_tensor_t made, nrt_tensor_t **tensor) {
    *tensor = malloc(sizeof made);
    **tensor = made;
    stand_in_tensors++;
    return OK;
}

NRT_STATUS nrt_tensor_allocate(nrt_tensor_placement_t place, int core, size_t size, const char *name,
                               nrt_tensor_t **tensor) {
    if (!cores) return NO_INIT;
    if (place != 0 || core < 0 || core >= cores || !size || !name) return INVALID;
    char *bytes = malloc(size);
    if (!bytes) return RESOURCE;
    memset(bytes, 0xff, size); /* NaN, since nothing promises zeros */
    return make_tensor((nrt_tensor_t){TENSOR, core, 0, bytes, size, NULL}, tensor);
}

static int check_range(const nrt_tensor_t *tensor, size_t offset, size_t size) {
    if (!cores) return NO_INIT;
    if (!is(tensor, TENSOR)) return BAD_HANDLE;
    return offset > tensor->size || size > tensor->size - offset ? INVALID : OK;
}

NRT_STATUS nrt_tensor_allocate_slice(const nrt_tensor_t *source, size_t offset, size_t size, const char *name,
                                     nrt_tensor_t **slice) {
    int status = check_range(source, offset, size);
    if (status) return status;
    nrt_tensor_t *whole = (nrt_tensor_t *)source;
    whole->slices++;
    return make_tensor((nrt_tensor_t){TENSOR, whole->core, 0, whole->bytes + offset, size, whole}, slice);
}

NRT_STATUS nrt_tensor_read(const nrt_tensor_t *tensor, void *buffer, size_t offset, size_t size) {
    int status = check_range(tensor, offset, size);
    if (!status) memcpy(buffer, tensor->bytes + offset, size);
    return status;
}

NRT_STATUS nrt_tensor_write(nrt_tensor_t *tensor, const void *buffer, size_t offset, size_t size) {
    int status = check_range(tensor, offset, size);
    if (!status) memcpy(tensor->bytes + offset, buffer, size);
    return status;
}

void nrt_tensor_free(nrt_tensor_t **handle) {
    nrt_tensor_t *tensor = *handle;
    if (!is(tensor, TENSOR) || tensor->slices) {
        stand_in_misuses++;
        return;
    }
    if (tensor->whole) tensor->whole->slices--;
    else free(tensor->bytes);
    tensor->kind = FREED, *handle = NULL, stand_in_tensors--;
}

NRT_STATUS nrt_allocate_tensor_set(nrt_tensor_set_t **result) {
    if (!cores) return NO_INIT;
    struct set *set = *result = calloc(1, sizeof *set);
    set->kind = SET;
    return OK;
}

NRT_STATUS nrt_add_tensor_to_tensor_set(nrt_tensor_set_t *handle, const char *name, nrt_tensor_t *tensor) {
    struct set *set = handle;
    if (!is(set, SET) || !is(tensor, TENSOR)) return BAD_HANDLE;
    if (set->count == MOST_PORTS || strlen(name) >= NAME) return RESOURCE;
    strcpy(set->names[set->count], name);
    set->tensors[set->count++] = tensor;
    return OK;
}

void nrt_destroy_tensor_set(nrt_tensor_set_t **handle) {
    if (is(*handle, SET)) ((struct set *)*handle)->kind = FREED, *handle = NULL;
    else stand_in_misuses++;
}

NRT_STATUS nrt_execute(nrt_model_t *model, const nrt_tensor_set_t *inputs, nrt_tensor_set_t *outputs) {
    if (!cores) return NO_INIT;
    if (!is(model, MODEL) || !is(inputs, SET) || !is(outputs, SET)) return BAD_HANDLE;
    char **address = addresses[model->rank], name[NAME];
    for (int is_output = 0; is_output < 2; is_output++) {
        const struct set *set = is_output ? outputs : inputs;
        long size;
        for (int number = 0; (size = stand_in_port_size(model->graph, is_output, number)) >= 0; number++) {
            snprintf(name, NAME, "%s%d", is_output ? "output" : "input", number);
            const nrt_tensor_t *tensor = NULL;
            for (int at = 0; at < set->count; at++)
                if (!strcmp(set->names[at], name)) tensor = set->tensors[at];
            if (!is(tensor, TENSOR) || tensor->size != (size_t)size || tensor->core != model->core)
                return BAD_INPUT;
            *address++ = tensor->bytes;
        }
    }
    if (model->number == number_in("STAND_IN_NRT_NO_RUN")) return model->core == cores - 1 ? RESOURCE : TIMEOUT;
    stand_in_runs++;
    return meet(model->graph, model->ranks, 1);
}
