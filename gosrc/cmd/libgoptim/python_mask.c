//go:build python

#include "python_call.h"

#include "_cgo_export.h"
#include "python_mask.h"
#include "python_signals.h"

#ifdef _WIN32

/* Microsoft's std::mutex is no lock of the system's, and its layout differs between versions. */
PyObject *idle_mutex(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) { return Py_NewRef(Py_None); }

PyObject *draw_mask(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) { return Py_NewRef(Py_False); }

#else

#include <pthread.h>

/* Signals may wait for a mask of fewer elements, which takes about 0.1 ms. */
enum { BRIEF_BELOW = 1 << 17 };

/* In both libstdc++ and libc++, a std::mutex is a pthread_mutex_t and no more. */
PyObject *idle_mutex(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(args)) {
    static const pthread_mutex_t idle = PTHREAD_MUTEX_INITIALIZER;
    return PyBytes_FromStringAndSize((const char *)&idle, sizeof idle);
}

PyObject *draw_mask(PyObject *Py_UNUSED(module), PyObject *args) {
    unsigned long long data, one, mutex_address, twister;
    long long length;
    int size, status, drawn = 0;
    double probability;
    if (!PyArg_ParseTuple(args, "(KLiK)d(KK)", &data, &length, &size, &one, &probability, &mutex_address, &twister))
        return NULL;
    pthread_mutex_t *mutex = (pthread_mutex_t *)(uintptr_t)mutex_address;
    reading r = {0};
    signal_guard guard;
    begin_guard(&guard, length < BRIEF_BELOW);
    /* Torch takes the mutex both with the GIL and without, so this must never hold one while it waits for the other. */
    Py_BEGIN_ALLOW_THREADS
    pthread_mutex_lock(mutex);
    status = goptim_private_mask((void *)(uintptr_t)data, length, size, one, probability, (void *)(uintptr_t)twister,
                                 &drawn, &r.error);
    pthread_mutex_unlock(mutex);
    end_guard(&guard);
    Py_END_ALLOW_THREADS
    return finish(&r, status) ? PyBool_FromLong(drawn) : NULL;
}

#endif
