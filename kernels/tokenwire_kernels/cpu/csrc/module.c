/* The Python module: picks an instruction set, owns a pool, and runs programs without the GIL. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <errno.h>

#include "dot.h"

const char OUT_OF_MEMORY[] = "no memory left for the CPU kernels' scratch space";
static const char CAPSULE[] = "tokenwire_kernels.cpu._native.context";

struct path {
    const char *name;
    run_fn *run;
};

struct context {
    struct pool *pool;
    run_fn *run;
};

enum { MAX_PATHS = 3, MAX_THREADS = 4096 };

/* The paths that this processor can run, fastest first. */
static int find_paths(struct path paths[MAX_PATHS]) {
    int count = 0;
#if defined(__x86_64__)
    /* Every processor with AVX2 and FMA has F16C too. */
    bool avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
    if (avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq"))
        paths[count++] = (struct path){"avx512", run_avx512};
    if (avx2) paths[count++] = (struct path){"avx2", run_avx2};
#elif defined(__aarch64__)
    paths[count++] = (struct path){"neon", run_neon};
#endif
    paths[count++] = (struct path){"portable", run_portable};
    return count;
}

static PyObject *isas(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    struct path paths[MAX_PATHS];
    int count = find_paths(paths);
    PyObject *names = PyTuple_New(count);
    for (int index = 0; names && index < count; index++) {
        PyObject *name = PyUnicode_FromString(paths[index].name);
        if (!name || PyTuple_SetItem(names, index, name) < 0) Py_CLEAR(names);
    }
    return names;
}

static PyObject *has_unit(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int unit;
    return PyArg_ParseTuple(arguments, "i", &unit) ? PyBool_FromLong(can_use_unit(unit)) : NULL;
}

static void stop(struct context *context) {
    pool_stop(context->pool);
    PyMem_Free(context);
}

static void release(PyObject *capsule) { stop(PyCapsule_GetPointer(capsule, CAPSULE)); }

static PyObject *start(PyObject *Py_UNUSED(module), PyObject *arguments) {
    int threads;
    const char *isa;
    if (!PyArg_ParseTuple(arguments, "is", &threads, &isa)) return NULL;
    if (threads < 1 || threads > MAX_THREADS)
        return PyErr_Format(PyExc_ValueError, "threads must be from 1 to %d, not %d", MAX_THREADS, threads);
    struct path paths[MAX_PATHS];
    int index = find_paths(paths) - 1;
    while (index >= 0 && strcmp(paths[index].name, isa)) index--;
    if (index < 0) return PyErr_Format(PyExc_ValueError, "this processor cannot run the '%s' kernels", isa);

    struct context *context = PyMem_Malloc(sizeof *context);
    if (!context) return PyErr_NoMemory();
    *context = (struct context){pool_start(threads), paths[index].run};
    if (!context->pool) {
        PyErr_SetFromErrno(PyExc_OSError);
        PyMem_Free(context);
        return NULL;
    }
    PyObject *capsule = PyCapsule_New(context, CAPSULE, release);
    if (!capsule) stop(context);
    return capsule;
}

static PyObject *run(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    const char *program;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "Oy#", &capsule, &program, &size)) return NULL;
    struct context *context = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!context) return NULL;

    PyThreadState *state = PyEval_SaveThread();
    pool_enter(context->pool);
    failure failed = context->run(context->pool, program, size);
    pool_leave(context->pool);
    PyEval_RestoreThread(state);

    if (!failed) Py_RETURN_NONE;
    PyErr_SetString(failed == OUT_OF_MEMORY ? PyExc_MemoryError : PyExc_IndexError, failed);
    return NULL;
}

static PyObject *bind_thread(PyObject *Py_UNUSED(module), PyObject *arguments) {
    PyObject *capsule;
    int thread;
    const char *mask;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(arguments, "Oiy#", &capsule, &thread, &mask, &size)) return NULL;
    struct context *context = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!context) return NULL;
    if ((errno = pool_bind(context->pool, thread, mask, size))) return PyErr_SetFromErrno(PyExc_OSError);
    Py_RETURN_NONE;
}

static PyObject *usage(PyObject *Py_UNUSED(module), PyObject *capsule) {
    struct context *context = PyCapsule_GetPointer(capsule, CAPSULE);
    if (!context) return NULL;
    const struct pool_usage so_far = pool_usage(context->pool);
    return Py_BuildValue("Ld", (long long)so_far.jobs, so_far.nanoseconds * 1e-9);
}

static PyMethodDef methods[] = {
    {"isas", isas, METH_NOARGS, "The instruction sets that this processor can run, fastest first."},
    {"has_unit", has_unit, METH_VARARGS, "has_unit(unit): whether this machine can use a unit of dot.h."},
    {"start", start, METH_VARARGS, "start(threads, isa): a context. Its threads end when it is collected."},
    {"run", run, METH_VARARGS, "run(context, program)"},
    {"bind_thread", bind_thread, METH_VARARGS, "bind_thread(context, thread, mask of processors)"},
    {"usage", usage, METH_O, "usage(context): the jobs that its threads have shared, and their seconds."},
    {NULL, NULL, 0, NULL},
};

static struct PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "_native", .m_methods = methods};

PyMODINIT_FUNC PyInit__native(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module && (PyModule_AddIntMacro(module, PANEL) < 0 || PyModule_AddIntMacro(module, STRIP) < 0 ||
                   PyModule_AddIntMacro(module, GROUP) < 0))
        Py_CLEAR(module);
    return module;
}
